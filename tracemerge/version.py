"""Name the exact code that runs. Between two releases, many commits share one version number."""

import hashlib
import os
from functools import cache
from pathlib import Path

from tracemerge import __version__

_SHIPPED = (".py", ".c", ".h", ".f90", ".ptx", ".html", ".css", ".js", ".j2", ".toml")  # as pyproject.toml lists them


@cache
def exact_version() -> str:
    """Return the version with a digest of the package's source, such as `0.2.0+3f9a1c07be42`.

    A checkout and an installed copy of the same code give the same digest.
    """
    package, digest = Path(__file__).parent, hashlib.sha256()
    for folder, below, files in os.walk(package):
        below[:] = sorted(set(below) - {"__pycache__"})
        place = Path(folder).relative_to(package).as_posix()
        for name in sorted(name for name in files if name.endswith(_SHIPPED) and not name.startswith(".")):
            source = Path(folder, name).read_bytes()
            digest.update(f"{place}/{name} {len(source)}\n".encode() + source)
    return f"{__version__}+{digest.hexdigest()[:12]}"
