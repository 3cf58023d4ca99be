"""Measure the energy of one call of a function, as timeit measures its time, or compare several functions."""

import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import overload

import pandas as pd

from tracemerge import text
from tracemerge.api import arguments
from tracemerge.api.merge import merge
from tracemerge.api.record import Devices, record
from tracemerge.export import metrics
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.result import Result
from tracemerge.report.document import Document, Paragraph, Section, Warnings
from tracemerge.report.render.html import fragment
from tracemerge.report.render.text import as_text
from tracemerge.study import paired, turns
from tracemerge.study.paired import CallCost
from tracemerge.study.turns import Call, Pace, Schedule

_NO_WAIT = (
    "Nothing waited for the GPU, so this is right only if the callable does. Otherwise pass wait=, a function that "
    "blocks until the GPU has finished."
)
_ABOUT_REGIONS = ("spans", "unresolved_regions")  # the caller never sees the regions
_FIGURES = ("energy_j", "low_j", "high_j", "time_s", "power_w", "calls")


@dataclass(frozen=True)
class Measurement:
    """What `measure` found for one function. It prints as one line and its warnings, and `diff` takes it as a run.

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
    _cost: CallCost = field(repr=False, compare=False)

    def metrics(self) -> dict[str, float]:
        """Give the figures to an experiment tracker.

        Returns:
            A flat dictionary for `wandb.log` or `mlflow.log_metrics`.
        """
        return metrics.flatten({name: getattr(self, name) for name in _FIGURES} | {"warnings": len(self.warnings)})

    def _repr_html_(self) -> str:
        return fragment(_document([_describe(self)], self.warnings))

    def __str__(self) -> str:
        return as_text(_document([_describe(self)], self.warnings))


@dataclass(frozen=True, eq=False, repr=False)
class Measurements(Mapping[str, Measurement]):
    """What `measure` found for several functions: each one's `Measurement` by its name.

    Attributes:
        differences: A DataFrame with a row for each function but the first: its `name`, the change of a call's energy
            from the first's as `change_j`, `low_j` and `high_j`, the same in percent, and the `verdict`.
        warnings: Those of all the functions.
    """

    differences: pd.DataFrame
    warnings: tuple[Caveat, ...]
    _by_name: dict[str, Measurement]

    def __getitem__(self, name: str) -> Measurement:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def _lines(self) -> list[str]:
        changes = [
            f"{row['name']} against {next(iter(self))}: {row['verdict']}, {row['change_percent']:+.1f}% "
            f"(95%: {row['low_percent']:+.1f} to {row['high_percent']:+.1f})"
            for row in self.differences.to_dict("records")
        ]
        return [*changes, *(f"{name}: {_describe(found)}" for name, found in self.items())]

    def _repr_html_(self) -> str:
        return fragment(_document(self._lines(), self.warnings))

    def __repr__(self) -> str:
        return as_text(_document(self._lines(), self.warnings))


def _describe(found: Measurement) -> str:
    return (
        f"{found.energy_j:.4g} J a call (95%: {found.low_j:.4g} to {found.high_j:.4g}), "
        f"{text.seconds(found.time_s)} at {found.power_w:.0f} W, over {text.count(found.calls, 'call')}"
    )


def _document(lines: Sequence[str], warnings: Sequence[Caveat]) -> Document:
    title, *others = lines
    return Document(title, [Section("calls", "", [*map(Paragraph, others), Warnings(warnings)], place="opening")])


@overload
def measure(function: Call, wait: Call | None = None, **options: object) -> Measurement: ...
@overload
def measure(
    function: Sequence[Call] | Mapping[str, Call], wait: Call | None = None, **options: object
) -> Measurements: ...
def measure(  # type: ignore[misc]  # the overloads only tell the type of the result
    function: Call | Sequence[Call] | Mapping[str, Call],
    wait: Call | None = None,
    *,
    precision: float = 0.02,
    max_s: float = 30,
    devices: Devices = None,
    flush_l2: bool | Call = False,
    output: str | PathLike[str] | None = None,
) -> Measurement | Measurements:
    """Find the energy of one call of a function by looping it, or compare several that take turns on the GPU.

    Args:
        function: What to measure, which is called many times with no arguments. Or a list of such, or a dict by name.
        wait: Blocks until the GPU has finished. By default, PyTorch's or CuPy's, if one is in use.
        precision: The relative half-width of the bounds at which to stop. They are never tighter than 0.01.
        max_s: No longer try starts that would end after this many seconds for each function.
        devices: The GPUs to measure, as in `record`.
        flush_l2: Whether to empty the L2 cache before each call, or a function that does. Its cost is taken off.
        output: A file in which to keep the last try's recording.

    Returns:
        The energy of one call with its bounds, and its time and power. For several functions, also their differences.
    """
    functions = _by_name(function)
    arguments.check_types(measure, locals())
    if not precision > 0:
        raise TracemergeError(f"precision={precision} is out of range. Give a fraction, such as 0.02.")
    deadline = time.monotonic() + max_s * len(functions)
    for one in functions.values():
        one()  # it may compile, or be the first to use the GPU
    wait = wait or turns.framework_wait()
    loops = list(functions.values())
    if flush_l2:
        flush = flush_l2 if callable(flush_l2) else turns.framework_flush()
        flush()
        loops = [*(turns.after(flush, one) for one in loops), flush]
    paces = [turns.find_pace(one, wait or (lambda: None)) for one in loops]

    schedule, kept = paired.first_schedule([pace.call_s for pace in paces]), None
    with tempfile.TemporaryDirectory(prefix="tracemerge-measure-") as folder:
        while True:
            calls = [pace.calls_in(schedule.counted_s) for pace in paces]
            path = kept or output or Path(folder, "power.parquet")
            tags = {"calls": ",".join(map(str, calls)), "settle_s": schedule.settle_s}
            with record(path, devices=devices, tags=tags, force=kept is not None) as recording:
                turns.take_turns(loops, paces, schedule, wait)
            kept = recording.path
            result = merge(kept, keep=[f"^{turns.FUNCTION}", f"^{turns.ROUND}"])
            costs = paired.call_costs(result, calls, schedule.settle_s)
            if flush_l2:
                costs = [cost - costs[-1] for cost in costs[:-1]]
            half_width, unsettled = _widest(costs)
            longer = paired.next_schedule(schedule, unsettled > precision / 2)
            if half_width <= precision or time.monotonic() + turns.duration_s(longer, paces) > deadline:
                break
            schedule = longer

    warnings = [*_own_warnings(half_width, precision, wait), *_recording_warnings(result)]
    found = {
        name: _measurement(cost, schedule, pace, [*(_host_bound(name, pace) if wait else []), *warnings])
        for name, cost, pace in zip(functions, costs, paces, strict=False)
    }
    if callable(function):
        return next(iter(found.values()))
    all_warnings = dict.fromkeys(caveat for one in found.values() for caveat in one.warnings)
    return Measurements(_differences(dict(zip(functions, costs, strict=True))), tuple(all_warnings), found)


def _by_name(given: object) -> dict[str, Call]:
    """Name the functions: by a dict's keys, or by their own names, which are numbered from 0 if they repeat."""
    if isinstance(given, Mapping):
        names, functions = [str(name) for name in given], list(given.values())
    else:
        functions = list(given) if isinstance(given, Sequence) else [given]
        names = [getattr(one, "__name__", "function").strip("<>") for one in functions]
    if not functions or not all(map(callable, functions)):
        raise TracemergeError("measure needs something to call, as in measure(lambda: a @ b) or measure([old, new]).")
    if len(set(names)) < len(names):
        names = [f"{name} {number}" for number, name in enumerate(names)]
    return dict(zip(names, functions, strict=True))


def _widest(costs: Sequence[CallCost]) -> tuple[float, float]:
    """Give the widest relative half-width, and the most that the power cap adds to one.

    With several functions it is their differences that count, each relative to the larger cost.
    """
    first = costs[0]
    judged = [(cost - first, max(cost.energy_j, first.energy_j)) for cost in costs[1:]] or [(first, first.energy_j)]
    if min(scale_j for _, scale_j in judged) <= 0:  # it is lost in the cost of the flush
        return float("inf"), 0
    return (
        max(cost.half_width_j(scale_j) / scale_j for cost, scale_j in judged),
        max(abs(cost.unsettled_j) / scale_j for cost, scale_j in judged),
    )


def _measurement(cost: CallCost, schedule: Schedule, pace: Pace, warnings: list[Caveat]) -> Measurement:
    half_j, energy_j = cost.half_width_j(cost.energy_j), max(cost.energy_j, 0)
    return Measurement(
        energy_j=energy_j,
        low_j=max(energy_j - half_j, 0),
        high_j=energy_j + half_j,
        time_s=max(cost.time_s, 0),
        power_w=energy_j / cost.time_s if cost.time_s > 0 else float("nan"),
        calls=schedule.rounds * pace.calls_in(schedule.counted_s),
        warnings=tuple(warnings),
        _cost=cost,
    )


def _differences(costs: Mapping[str, CallCost]) -> pd.DataFrame:
    first, *others = costs.values()
    names = ["change_j", "low_j", "high_j", "change_percent", "low_percent", "high_percent", "verdict"]
    rows = [paired.difference([first], [cost]).rows[names].iloc[0] for cost in others]
    return pd.DataFrame(rows, pd.Index(list(costs)[1:], name="name"), names).reset_index()


def _own_warnings(half_width: float, precision: float, wait: Call | None) -> Iterator[Caveat]:
    if half_width > precision * (1 + 1e-9):
        remedy = "Raise max_s, or keep other work off the GPU. Bounds are never tighter than ±1%."
        yield Caveat("imprecise", f"Time ran out with bounds of ±{half_width:.1%}, not ±{precision:.1%}. {remedy}")
    if not wait:
        yield Caveat("no_wait", _NO_WAIT)


def _host_bound(name: str, pace: Pace) -> Iterator[Caveat]:
    if pace.is_host_bound:
        yield Caveat(
            "host_bound",
            f"The GPU finishes the work of {name} as fast as the host launches it. Unless the function itself waits "
            "for the GPU, the host bounds it, and much of its energy is the GPU's idling. To measure its kernels, give "
            "them more work or capture them in a CUDA graph.",
        )


def _recording_warnings(result: Result) -> Iterator[Caveat]:
    yield from (caveat for caveat in result.warnings if caveat.code not in _ABOUT_REGIONS)
    if (charged := (result.sensors.primary & (result.sensors.attributed_j > 0)).sum()) > 1:
        message = f"This is the sum of {charged} sensors, idle ones too. To measure one GPU, pass devices=."
        yield Caveat("several_sensors", message)
