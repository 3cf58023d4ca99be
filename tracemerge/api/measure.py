"""Measure the energy of one call of a function, as timeit measures its time."""

import math
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from scipy.special import stdtrit

from tracemerge import text
from tracemerge.api import arguments
from tracemerge.api.merge import merge
from tracemerge.api.record import Devices, record
from tracemerge.export import metrics
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.result import Result
from tracemerge.recorder.markers.regions import region
from tracemerge.report.document import Document, Section, Warnings
from tracemerge.report.render.html import fragment
from tracemerge.report.render.text import as_text

Call = Callable[[], object]
_FIRST_ROUND_S, _WARM_UP_S = 1.5, 0.4
# A round is timed in parts, whose scatter widens the bounds. Letters name them, since a merge folds numbers away.
_PARTS, _FEWEST_PARTS = "abcdefghij", 3
_LOOP = "measured loop"
_NO_WAIT = (
    "Nothing waited for the GPU, so this is right only if the callable does. Otherwise pass wait=, a function that "
    "blocks until the GPU has finished."
)
_ABOUT_REGIONS = ("spans", "unresolved_regions")  # the caller never sees the regions


@dataclass(frozen=True)
class Measurement:
    """What `measure` found. It prints as one line and its warnings, and shows so in a notebook.

    Attributes:
        energy_j: The energy of one call, idle power included.
        low_j: Its lower 95% bound. The bounds leave out the sensor's gain error.
        high_j: Its upper bound.
        time_s: The time of one call.
        power_w: The mean power during the calls.
        calls: The number of calls that the figures rest on.
        warnings: What to know before using the figures, each as a `Caveat`.
    """

    energy_j: float
    low_j: float
    high_j: float
    time_s: float
    power_w: float
    calls: int
    warnings: tuple[Caveat, ...]

    def metrics(self) -> dict[str, float]:
        """Give the figures to an experiment tracker.

        Returns:
            A flat dictionary for `wandb.log` or `mlflow.log_metrics`.
        """
        figures = {name: getattr(self, name) for name in ("energy_j", "low_j", "high_j", "time_s", "power_w", "calls")}
        return metrics.flatten(figures | {"warnings": len(self.warnings)})

    def _describe(self) -> Document:
        line = (
            f"{self.energy_j:.4g} J a call (95%: {self.low_j:.4g} to {self.high_j:.4g}), "
            f"{text.seconds(self.time_s)} at {self.power_w:.0f} W, over {text.count(self.calls, 'call')}"
        )
        return Document(line, [Section("warnings", "", [Warnings(self.warnings)], place="opening")])

    def _repr_html_(self) -> str:
        return fragment(self._describe())

    def __str__(self) -> str:
        return as_text(self._describe())


def measure(
    function: Call, wait: Call | None = None, *, precision: float = 0.02, max_s: float = 30, devices: Devices = None
) -> Measurement:
    """Find the energy of one call of a function, by looping it alone on the GPU in rounds of growing length.

    Args:
        function: What to measure. It is called many times, with no arguments.
        wait: Blocks until the GPU has finished. By default, PyTorch's or CuPy's, if one is in use.
        precision: The relative half-width of the bounds at which to stop. They are never tighter than 0.01.
        max_s: No further round starts that would end after this many seconds.
        devices: The GPUs to measure, as in `record`.

    Returns:
        The energy of one call with its bounds, and its time and power.
    """
    if not callable(function):
        raise TracemergeError("measure needs something to call, as in measure(lambda: a @ b).")
    arguments.check_types(measure, locals())
    if not precision > 0:
        raise TracemergeError(f"precision={precision} is out of range. Give a fraction, such as 0.02.")
    deadline = time.monotonic() + max_s
    function()  # it may compile, or be the first to use the GPU
    wait = wait or _framework_wait()
    call_s, round_s = _time_one_call(function, wait), _FIRST_ROUND_S
    while True:
        began = time.monotonic()
        found = _measure_round(function, wait, call_s, round_s, devices)
        half_width, took_s = (found.high_j - found.low_j) / 2 / found.energy_j, time.monotonic() - began
        if half_width <= precision or time.monotonic() + 2 * took_s > deadline:
            break
        call_s, round_s = found.time_s, 2 * max(round_s, found.time_s * found.calls)
    caveats = [] if wait else [Caveat("no_wait", _NO_WAIT)]
    if not half_width <= precision:
        remedy = "Raise max_s, or keep other work off the GPU. Bounds are never tighter than ±1%."
        message = f"Time ran out with bounds of ±{half_width:.1%}, not ±{precision:.1%}. {remedy}"
        caveats.insert(0, Caveat("imprecise", message))
    return replace(found, warnings=(*caveats, *found.warnings))


def _framework_wait() -> Call | None:
    """Find the function that waits for the GPU in PyTorch or CuPy, if the program uses one of them."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and torch.cuda.is_initialized():
        used = [gpu for gpu in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(gpu)]
        return lambda: [torch.cuda.synchronize(gpu) for gpu in used or [torch.cuda.current_device()]]
    return cupy.cuda.runtime.deviceSynchronize if cupy else None


def _loop(function: Call, calls: int) -> None:
    for _ in range(calls):
        function()


def _time_one_call(function: Call, wait: Call | None) -> float:
    """Estimate a call's seconds, from a loop that is doubled until it can be timed."""
    finish, calls = wait or (lambda: None), 1
    while True:
        finish()
        began = time.perf_counter()
        _loop(function, calls)
        finish()
        if (took_s := time.perf_counter() - began) >= 0.05:
            return took_s / calls
        calls *= 2


def _measure_round(function: Call, wait: Call | None, call_s: float, round_s: float, devices: Devices) -> Measurement:
    """Record a loop of about `round_s` seconds, and merge it."""
    parts = _PARTS[: max(_FEWEST_PARTS, int(round_s / call_s))]
    calls = max(1, round(round_s / len(parts) / call_s))
    with tempfile.TemporaryDirectory(prefix="tracemerge-measure-") as folder:
        with record(Path(folder, "power.parquet"), devices=devices) as recording:
            # The clocks ramp up meanwhile. As a region, its power is not mistaken for idle.
            with region("warm-up", wait):
                _loop(function, math.ceil(_WARM_UP_S / call_s))
            with region(_LOOP, wait):
                for part in parts:
                    with region(part, wait):
                        _loop(function, calls)
        return _per_call(merge(recording.path), calls)


def _per_call(result: Result, calls_each: int) -> Measurement:
    """Divide the loop's energy among its calls. The bounds join the loop's own with the scatter between its parts."""
    warnings = [caveat for caveat in result.warnings if caveat.code not in _ABOUT_REGIONS]
    rows = result.regions[[path[0] == _LOOP for path in result.regions.path]]
    if not len(rows) or not rows.energy_j.iloc[0] > 0:
        reasons = " ".join(caveat.message for caveat in warnings)
        raise TracemergeError(f"No power was recorded during the loop. {reasons or 'Check `tracemerge sensors`.'}")
    loop, parts = rows.iloc[0], rows.energy_j[rows.path.map(len) == 2]
    scatter = stdtrit(len(parts) - 1, 0.975) * parts.std() * math.sqrt(len(parts))
    low = loop.energy_j - math.hypot(loop.energy_j - loop.low_j, scatter)
    high = loop.energy_j + math.hypot(loop.high_j - loop.energy_j, scatter)
    calls = calls_each * len(parts)
    if (charged := (result.sensors.primary & (result.sensors.attributed_j > 0)).sum()) > 1:
        message = f"This is the sum of {charged} sensors, idle ones too. To measure one GPU, pass devices=."
        warnings.append(Caveat("several_sensors", message))
    return Measurement(
        energy_j=float(loop.energy_j / calls),
        low_j=float(max(low, 0) / calls),
        high_j=float(high / calls),
        time_s=float(loop.host_s / calls),
        power_w=float(loop.energy_j / loop.host_s),
        calls=calls,
        warnings=tuple(warnings),
    )
