"""The `record` command without typer, which would take longer to load and more memory than all the rest.

`parse` takes the command lines that are plainly right. Help and mistakes are left to commands/record.py.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NoReturn

from tracemerge.cli.console import say
from tracemerge.model.errors import TracemergeError

_VALUES: dict[str, Callable[[str], Any]] = {
    "output": str,
    "interval": float,
    "tail": float,
    "duration": float,
    "repeat": int,
    "threshold": float,
    "csv": str,
    "profile": str,
}
_LISTS = ("device", "tag")
_SWITCHES = {f"--{name}": (name, True) for name in ("force", "activity", "kokkos", "fence", "replay")}
_SWITCHES["--no-fence"] = ("fence", False)


def parse(arguments: Sequence[str]) -> dict[str, Any] | None:
    words, options = list(arguments), dict[str, Any]()
    while words and words[0].startswith("-") and (word := words.pop(0)) != "--":
        if word in _SWITCHES:
            options.update([_SWITCHES[word]])
            continue
        flag, equals, value = ("--output" if word == "-o" else word).partition("=")
        name = flag.removeprefix("--")
        try:
            value = value if equals else words.pop(0)
            options[name] = [*options.get(name, ()), value] if name in _LISTS else _VALUES[name](value)
        except (LookupError, ValueError):
            return None
    return {"command": words, **options}


def launch(
    command: Sequence[str] | None, device: Sequence[str] | None = None, tag: Sequence[str] | None = None, **options: Any
) -> NoReturn:
    from tracemerge.api import record_command as api
    from tracemerge.recorder.program import exit_like

    if wrong := [item for item in tag or () if item.find("=") < 1]:
        raise TracemergeError(f"--tag {wrong[0]} lacks a key or an '='. Write it as KEY=VALUE.")
    tags = dict(item.split("=", 1) for item in tag or ())
    if replay := options.pop("replay", False):
        _check_replay(command or (), options.get("profile"))
    run = api.run([*(command or ())], devices=tuple(device or ()), tags=tags, say=say, **options)
    if not (options.get("profile") and run.traces):
        exit_like(run.exit_code or int(replay))
    status, replayed = _replay([*(command or ())], run.path) if replay and not run.exit_code else (run.exit_code, [])
    merged = _merge(*run.traces, *replayed, run.path)
    exit_like(status or int(not merged))


def _check_replay(command: Sequence[str], profile: str | None) -> None:
    """Refuse before the first run what would keep the second from being replayed."""
    from tracemerge.replay.inject import library

    if profile != "nsys" or not command:
        raise TracemergeError(
            "--replay needs --profile nsys and a program. Add them, or run `tracemerge replay` apart."
        )
    library.require_alone(command)
    library.find_cupti(command, None)
    library.build()


def _replay(command: list[str], recording: Path) -> tuple[int, list[Path]]:
    """Run the program once more under replay. Return the status, and the file if anything was measured."""
    from tracemerge.cli.commands.replay import run
    from tracemerge.replay.run import ReplayOptions

    output = recording.with_name(f"{recording.stem}.replay.parquet")
    output.unlink(missing_ok=True)  # it belongs to a recording that has been replaced
    say("Running the program again, to replay its kernels.")
    try:
        status = run(command, ReplayOptions(output), table=False)
    except TracemergeError as problem:
        say(str(problem))
        status = 1
    return status, [output] * output.exists()


def _merge(*inputs: Path) -> bool:
    from tracemerge.cli.commands.merge import merge

    try:
        with redirect_stdout(sys.stderr):  # stdout is the program's
            merge(list(inputs), output=inputs[-1].with_name(f"{inputs[-1].stem}.merged"))
    except TracemergeError as problem:
        say(f"Wrote {inputs[-1]}, but could not merge it: {problem}")
        return False
    return True
