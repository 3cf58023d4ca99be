"""Record power from inside a program."""

import math
import os
import sys
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING

from tracemerge.api import arguments
from tracemerge.model.errors import TracemergeError
from tracemerge.recorder import markers
from tracemerge.recorder.packing import Wanted
from tracemerge.recorder.session import RecordingSession
from tracemerge.recorder.settings import Settings

if TYPE_CHECKING:
    from tracemerge.recorder.live import LiveEnergy

Output = str | os.PathLike[str] | None
_KEPT_NS = 600 * 10**9  # of live readings: more than a sensor can lag behind
Devices = str | int | Sequence[str | int] | None


@dataclass(frozen=True)
class Recording:
    """A recording, as `record` yields it. `merge` takes it in place of a path.

    Attributes:
        path: Its file, or with `rotate` its folder. That can be merged at any time.
    """

    path: Path
    _start_ns: int = field(default=0, repr=False, compare=False)
    _visible_gpus: tuple[str, ...] = field(default=(), repr=False, compare=False)
    _journal: Path | None = field(default=None, repr=False, compare=False)  # the first, if it rotates

    def __fspath__(self) -> str:
        return str(self.path)

    def energy_j(self, wait: bool = True) -> float:
        """Measure the energy so far, while the recording runs.

        Args:
            wait: Whether to wait for the readings up to this moment, which arrive twice a second. Otherwise the
                figure ends at the latest reading.

        Returns:
            The joules that the program's GPUs, or the `devices`, have drawn since the recording began, idle power
            included. If a sensor has failed for over 1% of that time, it is NaN, and a warning says so once.
        """
        from tracemerge.recorder.live import RecordingEndedError

        now_ns, live = time.time_ns(), self._live
        try:
            live.forget(now_ns - _KEPT_NS)
            live.update()
            live.gpus = live.own_gpus(self._visible_gpus)
            live.update(now_ns if wait else 0)
        except RecordingEndedError:
            raise
        except TracemergeError as problem:  # a training loop must go on
            warnings.warn(f"tracemerge: the energy is NaN. {problem}", stacklevel=2)
            return math.nan
        return live.total_j(min(now_ns, live.known_until_ns()))

    @cached_property
    def _live(self) -> "LiveEnergy":
        from tracemerge.recorder.live import LiveEnergy  # it loads NumPy

        return LiveEnergy(self._journal or self.path, self._start_ns)


@contextmanager
def record(
    output: Output = None,
    *,
    devices: Devices = None,
    interval: float | None = None,
    tail: float | None = None,
    rotate: float | None = None,
    tags: Mapping[str, object] | None = None,
    activity: bool = False,
    force: bool = False,
) -> Iterator[Recording]:
    """Record power, and this program's regions, while a `with` block runs.

    Args:
        output: The file to write, or a folder that a job's ranks share. By default, power.parquet.
        devices: The GPUs, each by index, UUID or PCI address, or "visible". By default all are recorded, and those
            that the program uses count.
        interval: The seconds between polls of power. By default, each sensor's own.
        tail: The seconds to go on after the block. By default, the slowest sensor's delay.
        rotate: The seconds after which to start a new file, again and again. `output` is then a folder.
        tags: Labels that `compare` can group runs by.
        activity: Whether to add SM, tensor and memory activity, which needs Hopper or later.
        force: Whether to replace an existing file, instead of taking the next free name.

    Returns:
        A context manager, which gives the `Recording`.
    """
    arguments.check_types(record, locals())
    settings = Settings(device_names(devices), interval_s=interval, tail_s=tail, rotate_s=rotate, activity=activity)
    about = {"tags": arguments.mapping("tags", tags, str, '{"mhz": 900}')}
    session = RecordingSession(output, settings, about, force=force)
    owner, file = os.getpid(), session.path.absolute()
    markers.activate(session.marks)
    session.run_began(start_ns := time.time_ns(), owner, Path(sys.argv[0]).name or "python", os.environ)
    try:
        yield Recording(file.parent if session.rotates else file, start_ns, tuple(session.started.visible_gpus), file)
    finally:
        if os.getpid() == owner:  # not a forked child on its way out
            session.run_ended()
            markers.deactivate()
            if (packed := session.finish(Wanted())) and not packed.whole:
                warnings.warn(f"tracemerge: {packed.warnings[-1]['message']}", stacklevel=3)


def device_names(devices: Devices) -> tuple[str, ...]:
    """Write GPUs as --device takes them."""
    if devices is None:
        return ()
    given = [devices] if isinstance(devices, str | Integral) else devices
    return tuple(arguments.several("devices", given, str, "[0, 1]"))
