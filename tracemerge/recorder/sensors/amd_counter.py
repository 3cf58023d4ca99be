"""An AMD GPU's energy counter, with the times at which it was counted.

The firmware adds to the counter every millisecond. The driver stamps each reading with the time since boot at which it
fetched the value, and both it and amdsmi may answer from a cache. Only the table of metrics also has the firmware's own
time, which is exact but on another clock. Both are recorded, and `response/signal.py` joins them.
"""

import ctypes
import time
from contextlib import suppress
from typing import Any

from tracemerge.model.hardware import UNSUPPORTED
from tracemerge.recorder.sensors.base import EnergyCounter, LiveSensor, Readings

_FIRMWARE_TICK_S = 1e-8
_OLDEST_NS = 10 * 10**9  # an older stamp is on some other clock, as in a container with a boot time of its own
_TABLE_BYTES = 1 << 16  # the table grows with each version, and the library may be newer than the package


class CounterReader:
    """Reads one GPU's counter. Making one raises if the GPU has none."""

    def __init__(self, smi: Any, handle: Any, sensor: LiveSensor, with_firmware_time: bool) -> None:
        self._smi, self._handle, self._table = smi, handle, None
        self._step_j = smi.amdsmi_get_energy_count(handle)["counter_resolution"] * 1e-6
        self._counter = EnergyCounter(sensor, 2**32 * self._step_j)
        self._last_stamp_ns = 0
        if not 0 < self._read()[0] < UNSUPPORTED[-1]:
            raise ValueError("no energy counter")
        if with_firmware_time:
            with suppress(Exception):  # versions and chips lack the table, or its time, in many ways
                self._table = self._open_table()

    def poll(self) -> Readings:
        """Read the total energy, and the firmware's time if there is one. A repeat from a cache gives nothing."""
        before_ns = time.time_ns()
        count, stamp_ns, ticks = self._read() if self._table is None else self._read_table(self._table)
        age_ns, after_ns = time.clock_gettime_ns(time.CLOCK_BOOTTIME) - stamp_ns, time.time_ns()
        has_stamp = 0 <= age_ns < _OLDEST_NS
        if (has_stamp and stamp_ns == self._last_stamp_ns) or not 0 < count < UNSUPPORTED[-1]:
            return ()
        self._last_stamp_ns = stamp_ns
        if (joules := self._counter.update(count * self._step_j)) is None:
            return ()
        time_ns = after_ns - age_ns if has_stamp else (before_ns + after_ns) // 2
        energy = "energy", time_ns, joules
        return (energy, ("firmware_time", time_ns, ticks * _FIRMWARE_TICK_S)) if ticks else (energy,)

    def _read(self) -> tuple[int, int, int]:
        """Return the count, the driver's stamp, and 0 for the firmware's ticks, which this call does not give."""
        reply = self._smi.amdsmi_get_energy_count(self._handle)
        return reply.get("energy_accumulator", reply.get("power")), reply["timestamp"], 0

    def _open_table(self) -> Any:
        """Return room for the table of metrics, or None if that lacks the counter or the firmware's time.

        The package's own call unpacks the whole table, which takes too long to do every few milliseconds.
        """
        table = self._smi.amdsmi_wrapper.amdsmi_gpu_metrics_t.from_buffer(bytearray(_TABLE_BYTES))
        before, (count, _, ticks), after = self._read()[0], self._read_table(table), self._read()[0]
        return table if before <= count <= after and 0 < ticks < UNSUPPORTED[-1] else None

    def _read_table(self, table: Any) -> tuple[int, int, int]:
        if status := self._smi.amdsmi_wrapper.amdsmi_get_gpu_metrics_info(self._handle, ctypes.byref(table)):
            raise self._smi.AmdSmiLibraryException(status)
        return table.energy_accumulator, table.system_clock_counter, table.firmware_timestamp
