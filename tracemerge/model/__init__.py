"""The types that the stages share, and operations on their columns. Import the module you need: some load pandas."""

import warnings


def hide_numeric_warnings(module: str = "") -> None:
    """Keep NumPy's warnings about NaN and overflow from users: a figure that is unknown is null, and says so itself.

    The filter comes last, so `python -W` and pytest still show them. `module` limits it to the code that caused them.
    """
    warnings.filterwarnings("ignore", category=RuntimeWarning, module=module, append=True)


hide_numeric_warnings(r"tracemerge\.")  # in a user's own process, the other modules' warnings are the user's
