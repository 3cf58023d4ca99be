"""Build the injected library, find the user's CUPTI, and make the environment in which a program loads both."""

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from tracemerge.formats import launcher
from tracemerge.model.errors import TracemergeError
from tracemerge.recorder import profilers
from tracemerge.recorder.compiler import build_library

_INJECTION = "CUDA_INJECTION64_PATH"
_WHEELS = ("nvidia/cu1[3-9]/lib", "nvidia/cuda_cupti/lib")
_TOOLKIT = ("extras/CUPTI/lib64", "lib64", "lib", "targets/*/lib")


def build() -> Path:
    return build_library(Path(__file__).parent / "c", "libtracemerge_replay.so", "replay", "tracemerge replay --build")


def require_alone(command: Sequence[str]) -> None:
    """Refuse to be one of several ranks, or to run beside a profiler."""
    if launcher.ranks_here(os.environ.get) > 1:
        raise TracemergeError(
            "Replay measures one GPU, and its file serves every rank. Start it once, with the launcher inside it: "
            "tracemerge replay -- mpirun ./app"
        )
    other = profilers.named_in(command) or next((word for word in command[:1] if Path(word).name == "ncu"), None)
    if other := other or os.environ.get(_INJECTION):
        raise TracemergeError(
            f"Another profiler is attached ({other}), and CUPTI serves one tool at a time. Replay the program by "
            "itself, and merge replay's file with the profiler's trace from another run."
        )


def find_cupti(command: Sequence[str], cupti: Path | None) -> Path:
    """Find libcupti, in the folder `cupti` if one is given."""
    folders = [cupti, *(found for part in _TOOLKIT for found in cupti.glob(part))] if cupti else _folders(command)
    library = next((found for folder in folders for found in sorted(folder.glob("libcupti.so*"))), None)
    if not library:
        raise TracemergeError(
            f"Replay needs NVIDIA's CUPTI library, and found no libcupti.so in {cupti or 'pip packages or a toolkit'}. "
            "Load a CUDA module, or `pip install nvidia-cuda-cupti` (for CUDA 12, nvidia-cuda-cupti-cu12), or name "
            "its folder with --cupti."
        )
    return library.absolute()


def environment(command: Sequence[str], cupti: Path | None, restore: bool, never: str) -> dict[str, str]:
    """Make the variables that inject the library. `never` is a POSIX pattern for kernels that it must not launch."""
    return {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # a full GPU makes each trial slower
        **os.environ,
        _INJECTION: str(build()),
        "TRACEMERGE_REPLAY_CUPTI": str(find_cupti(command, cupti)),
        "TRACEMERGE_REPLAY_RESTORE": "1" if restore else "",
        "TRACEMERGE_REPLAY_NEVER": never,
    }


def _folders(command: Sequence[str]) -> Iterator[Path]:
    """List where CUPTI may be. The program's own Python comes first, since its framework will load that copy."""
    programs = [Path(found).absolute() for name in (command[0], "python", "python3") if (found := shutil.which(name))]
    packages = [found for program in programs for found in program.parent.parent.glob("lib/python*/site-packages")]
    for folder in [*packages, *map(Path, sys.path)]:
        yield from (found for wheel in _WHEELS for found in folder.glob(wheel))
    yield from (Path(folder) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder)
    compiler = shutil.which("nvcc")
    roots = [
        os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CUDATOOLKIT_HOME", "CONDA_PREFIX")
    ]
    for root in filter(None, [*roots, compiler and Path(compiler).resolve().parent.parent, "/usr/local/cuda"]):
        yield from (found for part in _TOOLKIT for found in Path(root).glob(part))
    yield from Path("/usr/lib").glob("*-linux-gnu")
