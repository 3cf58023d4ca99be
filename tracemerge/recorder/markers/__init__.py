"""Turn markers on for a program, and build the library through which C, C++, Fortran and Kokkos set them.

Markers write to a folder that the recorder names in a variable. `formats.marks` reads what they leave.
"""

import os
from contextlib import suppress
from pathlib import Path

from tracemerge.formats import marks
from tracemerge.formats.atomic import replacing
from tracemerge.model.errors import TracemergeError

SOURCE = Path(__file__).parent / "c"
LIBRARY, HEADER = "libtracemerge.so", "tracemerge.h"
_KOKKOS_VARIABLES = ("KOKKOS_TOOLS_LIBS", "KOKKOS_PROFILE_LIBRARY")


def environment(
    folder: Path | str, *, kokkos: bool = False, fence: bool | None = None, profiler: str | None = None
) -> dict[str, str]:
    """Create the folder, and return the variables that send a program's markers to it.

    With `kokkos`, they also make Kokkos load our library as its tool, which is built if need be. That tool waits for
    each kernel, unless `fence` is False or a profiler runs: the one named in `profiler`, or one that it finds itself.
    """
    variables = {marks.ENV: _prepare_folder(folder)}
    if not kokkos:
        return variables
    connector = str(library())
    for name in _KOKKOS_VARIABLES:
        if (other := os.environ.get(name)) and Path(other).name != Path(connector).name:
            raise TracemergeError(f"{name} already names {other}, and Kokkos loads one tool only. Unset it.")
    # Kokkos 3 knows only the old name, and later ones accept both if they agree.
    variables |= dict.fromkeys(_KOKKOS_VARIABLES, connector)
    variables["TRACEMERGE_FENCE"] = "0" if fence is False else "1"
    if profiler:
        variables["TRACEMERGE_PROFILER"] = profiler
    return variables


def activate(folder: Path | str) -> None:
    """Send the markers of this process, and of those that it starts, to the folder until `deactivate`. Calls nest."""
    from tracemerge.recorder.markers import regions

    regions.stores.append(regions.Store(_prepare_folder(folder)))
    _announce(regions.stores[-1].folder)


def deactivate() -> None:
    from tracemerge.recorder.markers import regions

    if regions.stores:
        regions.stores.pop().close()
    _announce(regions.stores[-1].folder if regions.stores else None)


def _prepare_folder(folder: Path | str) -> str:
    """Create the folder, note in it which host is recorded, and return its absolute path."""
    folder = Path(folder).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    # Not truncated: other ranks write the same bytes, and one may be reading them.
    with os.fdopen(os.open(folder / marks.HOST_FILE, os.O_WRONLY | os.O_CREAT, 0o666), "w") as file:
        file.write(marks.boot_id())
    return str(folder)


def _announce(folder: str | None) -> None:
    """Tell future children, and the C library if an extension module has loaded it."""
    import ctypes

    if folder:
        os.environ[marks.ENV] = folder
    else:
        os.environ.pop(marks.ENV, None)
    with suppress(OSError):
        ctypes.CDLL(LIBRARY, os.RTLD_NOLOAD).tracemerge_restart()


def library() -> Path:
    """Return the library in this user's cache, building it if need be."""
    from tracemerge.recorder.compiler import build_library  # marking regions needs none of its imports

    return build_library(SOURCE, LIBRARY, "marker", "tracemerge flags")


def flags(into: Path | None = None) -> list[str]:
    """Return the flags that compile and link a program with markers. `into` first copies the library there."""
    import shutil

    built = library()
    include, folder = SOURCE, built.parent
    if into:
        try:
            into.mkdir(parents=True, exist_ok=True)
            for path in (built, SOURCE / HEADER):
                # Replaced, not overwritten: a running program may have the old one mapped.
                with replacing(into / path.name) as partial:
                    shutil.copy(path, partial)
        except OSError as problem:
            raise TracemergeError(f"Cannot write to {into} ({problem.strerror}). Name another folder.") from None
        include = folder = into.absolute()
    # nvcc rejects -Wl, but every compiler takes -Xlinker.
    return [f"-I{include}", f"-L{folder}", "-Xlinker", "-rpath", "-Xlinker", str(folder), "-ltracemerge"]
