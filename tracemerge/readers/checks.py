"""What every capture goes through. Past a limit it is refused. Rows that cannot be true are dropped and reported."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass, replace

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from tracemerge import text
from tracemerge.model import limits
from tracemerge.model.capture import Capture
from tracemerge.model.codes import Code
from tracemerge.model.columns.blocks import mapped
from tracemerge.model.columns.tables import (
    NEVER,
    UNNAMED,
    Flags,
    Floats,
    Ints,
    coded,
    codes_of,
    group_ids,
    with_columns,
)
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.hardware import POWER_SIGNALS, Sensor
from tracemerge.readers import faults
from tracemerge.readers.demangle import demangled
from tracemerge.readers.source import require_rows

_REACH_NS = 180 * 86400 * 10**9  # from the middle of a file's times; no run is that long
_MOST_W = {"gpu": 3e3, "cpu": 5e3, "memory": 5e3, "node": 5e4}  # a GPU's is for each one that the sensor covers
_MOST_GPUS = 16  # for a sensor that does not list them
_LEAST_W = 0.5
_NOTABLE = 0.005  # of the device time


def checked(capture: Capture) -> Capture:
    require_within_limits(capture, capture.source)
    caveats: list[Caveat] = []
    tables = {"work": capture.work, "ranges": capture.ranges, "calls": capture.calls}
    middle_ns = _middle([rows.start_ns for rows in tables.values()] + [capture.readings.time_ns])
    # On a clock that counts from boot or from 1970, a time of 0 is a profiler's "none".
    earliest = max(middle_ns - _REACH_NS, 1) if capture.clock.kind != "zero" else middle_ns - _REACH_NS
    bounds = earliest, middle_ns + _REACH_NS
    work, ranges, calls = (
        _sound_intervals(_named(rows), noun, bounds, capture.source, caveats)
        for rows, noun in zip(tables.values(), ("device event", "range", "call"), strict=True)
    )
    caveats += _instants(work, capture.source)
    readings = _sound_readings(capture, bounds, caveats)
    if caveats and not any(len(rows) for rows in (work, ranges, calls, readings, capture.counters)):
        raise TracemergeError(f"Nothing in {capture.source} can be used. {' '.join(c.message for c in caveats)}")
    window, (names, mangled) = capture.window, demangled(work.name, capture.source)
    require_within_limits(names, capture.source)
    return replace(
        capture,
        window=window if window and bounds[0] <= window[0] <= window[1] <= bounds[1] else None,
        work=with_columns(work, name=names),
        launch_shapes=_with_symbols(capture.launch_shapes),
        ranges=ranges,
        calls=calls,
        readings=readings,
        warnings=(*capture.warnings, *caveats, *mangled),
    )


def _with_symbols(shapes: pd.DataFrame) -> pd.DataFrame:
    """Name launch shapes as their work is named, each once, and keep a name that was mangled as the `symbol`."""
    if not len(shapes):
        return shapes
    shapes = _named(shapes)
    written = shapes.name.astype(str).str.replace(r"\.kd$| \[clone \.kd\]$", "", regex=True)
    symbols = shapes.symbol.astype(str).mask(written.str.startswith("_Z"), written)
    shapes = shapes.assign(name=demangled(shapes.name, "")[0], symbol=symbols.astype("category"))
    return shapes.drop_duplicates(["name", "shape"], ignore_index=True)


def require_within_limits(part: object, source: str) -> None:
    """Refuse too many rows or too long a name, anywhere in a capture. It knows no field, so new ones are covered."""
    inner: Iterable[object] = ()
    if isinstance(part, str) and len(part) > limits.NAME_CHARS:
        raise TracemergeError(
            f"{source} has a name of {len(part):,} characters, and the limit is {limits.NAME_CHARS:,}. It begins "
            f"{part[:40]!r}. Shorten it where the program sets it, or check that the file is sound."
        )
    if isinstance(part, pd.DataFrame):
        require_rows(source, len(part))
        inner = [column.array for _, column in part.items() if column.dtype.kind == "O"]
    elif isinstance(part, pd.Categorical):
        inner = [part.categories[int(part.categories.str.len().argmax())]] if len(part.categories) else []
    elif isinstance(part, Mapping):
        inner = [*part, *part.values()]
    elif isinstance(part, list | tuple | ExtensionArray):
        inner = part
    elif is_dataclass(part) and not isinstance(part, Caveat):
        inner = [getattr(part, field.name) for field in fields(part)]
    for one in inner:
        require_within_limits(one, source)


def _named(rows: pd.DataFrame) -> pd.DataFrame:
    names, codes = rows.name.cat.categories, codes_of(rows.name)
    if "" not in names and codes.min(initial=0) >= 0:
        return rows
    codes = np.where(codes < 0, len(names), codes.astype(np.int32))
    return rows.assign(name=coded(codes, [*(name or UNNAMED for name in names), UNNAMED]).remove_unused_categories())


def _middle(columns: list[pd.Series]) -> int:
    step = max(sum(map(len, columns)) // 10_000, 1)
    times = np.concatenate([column.to_numpy()[::step] for column in columns])
    times = np.sort(times[times != 0])
    return int(times[len(times) // 2]) if len(times) else 0


def _outside(times: Ints, bounds: tuple[int, int]) -> Flags:
    return (times < bounds[0]) | (times > min(bounds[1], NEVER))


def _without(rows: pd.DataFrame, dropped: Flags) -> pd.DataFrame:
    return rows[~dropped].reset_index(drop=True) if dropped.any() else rows


def _sound_intervals(
    rows: pd.DataFrame, noun: str, bounds: tuple[int, int], source: str, caveats: list[Caveat]
) -> pd.DataFrame:
    start, end = rows.start_ns.to_numpy(), rows.end_ns.to_numpy()
    absurd = mapped(lambda since, until: _outside(since, bounds) | _outside(until, bounds), start, end)
    backward = (end < start) & ~absurd
    kinds: dict[Code, tuple[Flags, str]] = {
        "absurd_times": (absurd, "with no time, or one far from the rest of the run"),
        "backward_intervals": (backward, "ending before starting"),
    }
    for code, (dropped, why) in kinds.items():
        if dropped.any():
            message = (
                f"{source}: dropped {text.count(int(dropped.sum()), noun)} {why}, such as "
                f"'{rows.name.iloc[int(dropped.argmax())]}'. Check the clock of the tool that wrote the file."
            )
            caveats.append(Caveat(code, message, noun))
    return _without(rows, absurd | backward)


def _instants(work: pd.DataFrame, source: str) -> list[Caveat]:
    """Warn of kernels of no length, unless their namesakes show that a coarse clock could explain it."""
    start, end = work.start_ns.to_numpy(), work.end_ns.to_numpy()
    instant = (start == end) & (work.kind == "kernel").to_numpy()
    if not instant.any():
        return []
    length, name = end - start, codes_of(work.name)
    timed = np.bincount(name, length > 0)
    usual = np.where(timed > 0, np.bincount(name, length) / np.maximum(timed, 1), length.mean())
    if usual[name[instant]].sum() < _NOTABLE * length.sum():
        return []
    example = work.name[instant].iloc[0]
    message = (
        f"{source} gives {text.count(int(instant.sum()), 'kernel')} no duration, such as '{example}'. "
        "Their energy counts as idle or as other work's, and the bounds do not allow for that. Profile again."
    )
    return [Caveat("untimed_events", message, "no duration")]


def _sound_readings(capture: Capture, bounds: tuple[int, int], caveats: list[Caveat]) -> pd.DataFrame:
    rows = capture.readings
    times, values = rows.time_ns.to_numpy(), rows.value.to_numpy(copy=True)
    dropped = _outside(times, bounds)
    if dropped.any():
        message = (
            f"{capture.source}: dropped {text.count(int(dropped.sum()), 'reading')} with no time, or one far from the "
            "rest of the run. Check the clock of the tool that wrote the file."
        )
        caveats.append(Caveat("absurd_times", message))
    sensors = {sensor.id: sensor for sensor in capture.sensors}
    at = np.flatnonzero(rows.signal.isin([*POWER_SIGNALS, "energy"]) & rows.sensor.isin(list(sensors)) & ~dropped)
    series, first = group_ids(codes_of(rows.sensor)[at], codes_of(rows.signal)[at])
    members = np.split(at[np.argsort(series, kind="stable")], np.cumsum(np.bincount(series))[:-1])
    for row, own in zip(at[first], members, strict=False):
        sensor, signal = sensors[rows.sensor.iloc[row]], rows.signal.iloc[row]
        where = f"{capture.source}: {signal} of {sensor.id}"
        dropped[own] = _unsound(times[own], values[own], signal == "energy", sensor, where, caveats)
        sound = own[~dropped[own]]
        sound = sound[np.argsort(times[sound], kind="stable")]
        found = faults.frozen(times[sound], values[sound], signal)
        if signal == "energy":
            keep, joules, found_too = faults.unwound(times[sound], values[sound], _most_w(sensor))
            dropped[sound], values[sound[keep]], found = ~keep, joules, found | found_too
        caveats += (
            Caveat(code, f"{capture.source}: {sensor.id} ({detail}) {faults.MESSAGES[code]}.", "one series")
            for code, detail in found.items()
        )
    return _without(rows.assign(value=values), dropped)


def _most_w(sensor: Sensor) -> float:
    return _MOST_W[sensor.kind] * ((len(sensor.devices) or _MOST_GPUS) if sensor.kind == "gpu" else 1)


def _unsound(times: Ints, values: Floats, cumulative: bool, sensor: Sensor, where: str, caveats: list[Caveat]) -> Flags:
    """Flag the readings of one series that cannot be true."""
    bad, most_w = ~np.isfinite(values) | (values < 0), _most_w(sensor)
    watts = _slopes(times[~bad], values[~bad]) if cumulative else values[~bad]
    typical = float(np.median(watts[watts > 0])) if (watts > 0).any() else np.nan
    remedy = "Check the unit; for a meter's CSV, give --power-unit or --sensor."
    if typical > most_w:
        message = f"{where} is typically {typical:,.0f} W, more than such hardware draws, and was dropped. {remedy}"
        caveats.append(Caveat("implausible_power", message, "too high"))
        return np.ones(len(values), bool)
    if typical < _LEAST_W:
        message = f"{where} is typically {typical:.2g} W, less than such hardware draws. {remedy}"
        caveats.append(Caveat("implausible_power", message))
    if not cumulative:
        bad |= values > most_w
        # A device that answers draws something, so a 0 among its readings is a failed one. A meter's load may be off.
        bad |= (values == 0) & (typical > 0 and not sensor.external)
    if bad.any():
        above = "" if cumulative else f", zero, over {most_w:,.0f} W"
        message = (
            f"{where}: dropped {int(bad.sum()):,} of {text.count(len(values), 'reading')} for being negative{above} "
            "or not a number. Check the sensor if they are many."
        )
        caveats.append(Caveat("bad_readings", message, "out of range"))
    return bad


def _slopes(times: Ints, joules: Floats) -> Floats:
    """Return the watts between a counter's changes."""
    order = np.argsort(times, kind="stable")
    moved = order[np.diff(joules[order], prepend=np.nan) != 0]
    watts: Floats = np.diff(joules[moved]) / np.maximum(np.diff(times[moved]), 1) * 1e9
    return watts
