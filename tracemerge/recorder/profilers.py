"""Profilers: how to run a program under one, and where one that the user started puts its trace."""

import glob
import itertools
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tracemerge.model.errors import TracemergeError
from tracemerge.recorder.processes import lineage

PROGRAMS = {"nsys": "nsys", "rocprof-sys": "rocprof-sys-run", "rocprofv3": "rocprofv3"}
NSYS = ("nsys", "profile", "-t", "cuda,nvtx", "--export", "sqlite", "-f", "true")
DISCARD = "--discard-environment"  # an option that nsys has only since some time after 2026.1
_TIMEOUT_S = 60
# What each writes, the best first. Only the first kind that is there is merged, since the others repeat it.
_TRACES = {
    "nsys": ("*.sqlite",),
    "rocprof-sys": tuple(
        f"**/{name}"
        for name in ("rocpd*.db", "perfetto-trace*.proto", "perfetto-trace*.pftrace", "merged.proto", "merged.pftrace")
    ),
    "rocprofv3": ("**/*_results.db", "**/*.csv", "**/*.pftrace", "**/*_results.json"),
}
_ROCPROF_SYS = {
    "ROCPROFSYS_TRACE": "ON",
    "ROCPROFSYS_TIME_OUTPUT": "OFF",
    "ROCPROFSYS_ROCM_DOMAINS": "hip_runtime_api,marker_api,kernel_dispatch,memory_copy",
    "ROCPROFSYS_ROCM_GROUP_BY_QUEUE": "ON",  # tracks by stream name no device
}


def check(profiler: str) -> None:
    if profiler not in PROGRAMS:
        raise TracemergeError(f"--profile {profiler} is not known. Give one of: {', '.join(PROGRAMS)}.")
    if not shutil.which(PROGRAMS[profiler]):
        raise TracemergeError(
            f"--profile {profiler} needs {PROGRAMS[profiler]}, which is not on the PATH. Install it or load its module."
        )


def ask_nsys(*arguments: str) -> subprocess.CompletedProcess[str]:
    """Run `nsys profile`, with all that it prints in `stdout`."""
    command = ["nsys", "profile", *arguments]
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as problem:
        return subprocess.CompletedProcess(command, 1, str(problem))


def wrap(
    profiler: str, command: Sequence[str], folder: Path, name: str, nsys_options: Sequence[str] = ()
) -> tuple[list[str], dict[str, str]]:
    """Return the command and variables that trace `command` into `folder`. `name` differs between runs and ranks."""
    if profiler == "nsys":
        output = str(folder / name).replace("%", "%%")
        options = ["-s", "none", "--cpuctxsw", "none", "--cuda-graph-trace", "node", *nsys_options]
        return [*NSYS, *options, "-o", output, *command], {}
    if profiler == "rocprofv3":
        kinds = ["--kernel-trace", "--memory-copy-trace", "--hip-runtime-trace", "--marker-trace"]
        # Its default format is the best that it has: rocpd from ROCm 7, and CSV before.
        return ["rocprofv3", *kinds, "-d", str(folder / name), "--", *command], {}
    defaults = {key: value for key, value in _ROCPROF_SYS.items() if key not in os.environ}
    return [PROGRAMS[profiler], "--", *command], {**defaults, "ROCPROFSYS_OUTPUT_PATH": str(folder / name)}


def named_in(command: Sequence[str]) -> str | None:
    """Return the profiler that a command line runs, if it runs one."""
    if _split_nsys(command)[0] is not None:
        return "nsys"
    names = {Path(word).name for word in command}
    if "rocprofv3" in names:
        return "rocprofv3"
    return "rocprof-sys" if names & {"rocprof-sys-run", "rocprof-sys-sample", "rocsys"} else None


class ExpectedTraces(NamedTuple):
    """Traces that are still to be written: the new or changed files of the first pattern that has any."""

    patterns: Sequence[str]
    before: dict[str, int]  # when each file that matches already was last changed

    @classmethod
    def matching(cls, patterns: Sequence[str]) -> "ExpectedTraces":
        return cls(patterns, {name: stamp for pattern in patterns for name, stamp in _change_times(pattern).items()})

    def written(self) -> list[Path]:
        found = (
            [Path(name) for name, stamp in sorted(_change_times(pattern).items()) if self.before.get(name) != stamp]
            for pattern in self.patterns
        )
        return next(filter(None, found), [])


def _change_times(pattern: str) -> dict[str, int]:
    return {name: os.lstat(name).st_mtime_ns for name in glob.glob(pattern, recursive=True)}  # noqa: PTH207


def patterns_in(profiler: str, folder: Path) -> list[str]:
    """Return globs for the traces that a profiler writes into a folder."""
    return [f"{glob.escape(str(folder))}/{files}" for files in _TRACES[profiler]]


def patterns_of(command: Sequence[str]) -> list[str]:
    """Return globs for the traces that the profiler in a command line will write, if it runs one."""
    if (options := _split_nsys(command)[0]) is not None:
        return [_nsys_name(options, "*", glob.escape)]
    if (profiler := named_in(command)) is None:
        return []
    flags = ("-d", "--output-directory") if profiler == "rocprofv3" else ("-o", "--output")
    own_options = itertools.takewhile(lambda pair: pair[0] != "--", itertools.pairwise(command))
    folder = next((value for flag, value in own_options if flag in flags), None)
    if profiler == "rocprofv3":
        return patterns_in(profiler, Path(folder or os.uname().nodename))
    if folder := folder or os.environ.get("ROCPROFSYS_OUTPUT_PATH"):
        return patterns_in(profiler, Path(folder))
    return [f"rocprofsys-*-output/{files}" for files in _TRACES[profiler]]


def program_of(command: Sequence[str]) -> list[str]:
    """Return a command line without the `nsys profile` in it."""
    return _split_nsys(command)[1]


def _split_nsys(command: Sequence[str]) -> tuple[dict[str, str] | None, list[str]]:
    """Return the options of the `nsys profile` in a command, or None if there is none, and the command without it.

    Each of its options takes a value.
    """
    pairs = enumerate(itertools.pairwise(command))
    start = next((at for at, (word, verb) in pairs if Path(word).name == "nsys" and verb == "profile"), None)
    if start is None:
        return None, list(command)
    options, words = dict[str, str](), iter(command[start + 2 :])
    for word in words:
        if word == "--":
            return options, [*command[:start], *words]
        if not word.startswith("-"):
            return options, [*command[:start], word, *words]
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            options[flag] = value if equals else next(words, "")
        else:
            options[word[:2]] = word[2:].removeprefix("=") or next(words, "")
    return options, list(command[:start])


def _nsys_name(options: dict[str, str], number: str, quote: Callable[[str], str] = str) -> str:
    """Work out the name of nsys's trace, with `number` for %n. A placeholder that cannot be known here becomes *."""

    def expand(part: str) -> str:
        if part.startswith("%q{"):
            return quote(os.environ[part[3:-1]]) if part[3:-1] in os.environ else "*"
        return {"%h": quote(os.uname().nodename), "%p": "*", "%n": number, "%%": "%"}.get(part) or quote(part)

    name = (options.get("-o") or options.get("--output") or "report%n").removesuffix(".nsys-rep")
    exported = "sqlite" in options.get("--export", "").split(",") or options.get("--stats") == "true"
    parts = re.split(r"(%q\{\w+\}|%[hpn%])", name)
    return "".join(map(expand, parts)) + (".sqlite" if exported else ".nsys-rep")


def outer_nsys_trace() -> str | None:
    """Return the trace that an `nsys profile` around this process will write when it ends. It may hold a *."""
    for folder, command in _outer_commands():
        # A launcher such as srun has our own arguments, and so any nsys inside us. A script's name comes second.
        if "nsys" not in (Path(word).name for word in command[:2]) or (options := _split_nsys(command)[0]) is None:
            continue
        is_numbered = _nsys_name(options, "1") != _nsys_name(options, "2")
        for number in itertools.count(1):  # nsys takes the first number that is free
            name = _nsys_name(options, str(number))
            if not is_numbered or not (folder / name).with_suffix(".nsys-rep").exists():
                return name if folder == Path.cwd() else str(folder / name)
    return None


def _outer_commands() -> Iterator[tuple[Path, list[str]]]:
    """Yield the working folder and command line of each ancestor process."""
    with suppress(OSError):
        for pid in lineage(os.getppid()):
            process = Path(f"/proc/{pid}")
            yield (process / "cwd").readlink(), os.fsdecode((process / "cmdline").read_bytes()).split("\0")
