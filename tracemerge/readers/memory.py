"""How much memory this process may use."""

import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tracemerge.model.errors import MORE_MEMORY, TracemergeError


def require(name: str, least_bytes: int) -> None:
    """Refuse a file that cannot fit. Under a job's limit the kernel would kill the process, with no message."""
    caps = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    most = min([machine_bytes(), *group_limits(), *(cap for cap in caps if cap != resource.RLIM_INFINITY)])
    if least_bytes > most:
        raise TracemergeError(
            f"There is not enough memory for {name}: it needs over {least_bytes / 2**30:,.1f} GiB, and this process "
            f"may use {most / 2**30:,.1f} GiB. {MORE_MEMORY}"
        )


def machine_bytes() -> int:
    """Return the machine's memory, in bytes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def group_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yield the memory limits of this process's control group and of those above it, in cgroup v1 or v2."""
    with suppress(OSError):
        for line in os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                with suppress(OSError, ValueError):  # no limit is written "max"
                    yield int((root / "sys/fs/cgroup" / mount / folder / name).read_bytes())
