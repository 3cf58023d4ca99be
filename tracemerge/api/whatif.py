"""`whatif`, which predicts what a change would save. The package `savings` does the work."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from tracemerge.api import arguments
from tracemerge.formats import result as stored
from tracemerge.model.errors import TracemergeError
from tracemerge.model.result import Result
from tracemerge.savings.scaling import Forecast, forecast


@dataclass(frozen=True, repr=False, kw_only=True)
class Prediction(Forecast):
    """What `whatif` predicts, for one step or else for the run. It prints as the command's summary.

    Attributes:
        change_j: The change in the GPUs' energy, which is negative for a saving.
        low_j: The lower end of its 95% interval.
        high_j: The upper end.
        change_s: The change in time.
        per: What every figure is for: "step" if the result has steps, and else "run".
        energy_j: The energy of one of those as it was traced.
        time_s: Its time.
        scaled: For each name, its `name`, `kind` and `factor`, the `energy_j` that its work draws now, and the kinds
            that `also` have this name.
        drawn_j: The change in what the named work draws, which is what its `energy_j` would suggest.
        reason: Why `change_j` clearly differs from that: "power_cap", "host", "overlap" or "ranks". Else None.
        warnings: Those of the result that call for action, each as a `Caveat`.
    """

    def __repr__(self) -> str:
        from tracemerge.report import prediction
        from tracemerge.report.render.text import as_text

        return as_text(prediction.describe(self, {}))


def whatif(result: Result | str | PathLike[str], scale: Mapping[str, float]) -> Prediction:
    """Predict the change in energy and time if some work were a number of times as much.

    The kernels of a kernel's or a family's name take that many times as long. An operator, region or module is called
    that many times as often, so the host's time for it changes too.

    Args:
        result: What `merge` returned, or a folder that it wrote.
        scale: A factor for each name, such as {"matmul": 0.5}: 0 removes the work, and 2 doubles it. A name is looked
            for among the kernels, operators, regions, modules and families, in that order, unless it says which, as
            "family:optimizer" does. It may be a glob.

    Returns:
        The change, with its bounds.
    """
    factors = arguments.mapping("scale", scale, float, '{"matmul": 0.5}')
    if isinstance(result, str | PathLike):
        result = stored.read(Path(result))
    if not isinstance(result, Result):
        raise TracemergeError(f"whatif takes one result or its folder, not a {type(result).__name__}.")
    return Prediction(**vars(forecast(result, factors)))
