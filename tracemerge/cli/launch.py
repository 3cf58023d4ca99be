"""The `record` command without typer, which would take longer to load and more memory than all the rest.

`parse` takes the command lines that are plainly right, and leaves help and mistakes to typer. Either way, `launch` gets
the options.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import Any, NoReturn

from tracemerge.cli import console
from tracemerge.model.errors import TracemergeError

_VALUES: dict[str, Callable[[str], Any]] = {  # the options that take one value, and its type
    "output": str,
    "interval": float,
    "tail": float,
    "duration": float,
    "rotate": float,
    "repeat": int,
    "threshold": float,
    "csv": str,
    "profile": str,
}
_REPEATABLE = ("device", "tag")
_SWITCHES = {f"--{name}": {name: True} for name in ("force", "activity", "kokkos", "fence", "replay")}
_SWITCHES |= {"--no-fence": {"fence": False}, "--gpu-metrics": {"gpu_metrics": True}}


def parse(arguments: Sequence[str]) -> dict[str, Any] | None:
    """Parse the words after `record` into the keywords of `launch`. None if typer must look at them."""
    words, options = list(arguments), dict[str, Any]()
    while words and words[0].startswith("-") and (word := words.pop(0)) != "--":
        if word in _SWITCHES:
            options |= _SWITCHES[word]
            continue
        flag, equals, value = ("--output" if word == "-o" else word).partition("=")
        name = flag.removeprefix("--")
        try:
            value = value if equals else words.pop(0)
            options[name] = [*options.get(name, ()), value] if name in _REPEATABLE else _VALUES[name](value)
        except (LookupError, ValueError):
            return None
    return {"command": words, **options}


def launch(
    command: Sequence[str] | None, device: Sequence[str] | None = None, tag: Sequence[str] | None = None, **options: Any
) -> NoReturn:
    """Record, print any merged result, and end this process as the program ended."""
    from tracemerge.api.record_command import record_command
    from tracemerge.recorder.program import exit_like

    if wrong := [item for item in tag or () if item.find("=") < 1]:
        raise TracemergeError(f"--tag {wrong[0]} lacks a key or an '='. Write it as KEY=VALUE.")
    tags = dict(item.split("=", 1) for item in tag or ())
    said: list[str] = []

    def say(message: str) -> None:
        said.extend(console.stderr_lines(message))
        console.say(message)

    done = record_command(
        command or (),
        devices=device,
        tags=tags,
        own_process=False,  # this one does nothing else
        say=say,
        progress=console.stage_printer(every_s=10),
        **options,
    )
    if done.report:
        from tracemerge.cli.commands.merge import show_merged

        with redirect_stdout(sys.stderr):  # stdout is the program's
            show_merged(done.report, done.path.with_name(f"{done.path.stem}.merged"), lines_said=len(said))
    exit_like(done.exit_code or (1 if done.problems else 0))  # the program's failure matters more than ours
