"""Compile a C library that ships as source, on first need, into the user's cache."""

import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from hashlib import sha256
from pathlib import Path

from tracemerge.model.errors import TracemergeError

_COMPILERS = ("gcc", "cc", "clang")  # on a Cray, `cc` links MPI in
_OPTIONS = ("-O2", "-std=gnu11", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread", "-Wl,-z,nodelete")


def build_library(source: Path, name: str, purpose: str, builder: str) -> Path:
    """Return the library `name`, built from a folder's C files. Any number of processes may ask at once.

    Messages call it the `purpose` library. Where there is no compiler, they suggest the command `builder`.
    """
    # One home folder may serve hosts of several kinds.
    identity = sha256(repr((_OPTIONS, platform.machine(), platform.libc_ver())).encode())
    for path in sorted(source.glob("*.[ch]")):
        identity.update(path.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "tracemerge"
    built = cache / f"{source.parent.name}-{identity.hexdigest()[:16]}" / name
    try:
        if not built.exists():
            _build(_find_compiler(purpose, builder), source, built, purpose)
    except OSError as problem:
        if not built.exists():
            raise TracemergeError(
                f"Cannot build the {purpose} library in {cache} ({problem.strerror}). "
                "Set XDG_CACHE_HOME to a folder that you can write to."
            ) from None
    return built


def _build(compiler: list[str], source: Path, built: Path, purpose: str) -> None:
    built.parent.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="building-", dir=built.parent.parent) as scratch:
        (staged := Path(scratch, "library")).mkdir()
        linking = ["-o", str(staged / built.name), f"-Wl,-soname,{built.name}", "-ldl"]
        command = [*compiler, *_OPTIONS, *map(str, sorted(source.glob("*.c"))), *linking]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
        if done.returncode or not (staged / built.name).exists():
            raise TracemergeError(
                f"{shlex.join(compiler)} could not build the {purpose} library. Set CC to GCC or Clang.\n"
                f"{done.stderr[-2000:]}".rstrip()
            )
        # This fails if another process was first, and so never replaces a library that is in use.
        staged.rename(built.parent)


def _find_compiler(purpose: str, builder: str) -> list[str]:
    named = shlex.split(os.environ.get("CC", ""))
    commands = [named] if named else [[name] for name in _COMPILERS]
    for command in commands:
        if shutil.which(command[0]):
            return command
    raise TracemergeError(
        f"The {purpose} library needs a C compiler once, and found no {named[0] if named else 'gcc'}. "
        f"Load one, or name it in CC. Where compute nodes have none, run `{builder}` on a login node first."
    )
