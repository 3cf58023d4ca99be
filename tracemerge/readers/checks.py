"""The checks that every capture goes through, whichever reader made it."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass, replace

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from tracemerge import text
from tracemerge.model import limits
from tracemerge.model.capture import Capture
from tracemerge.model.codes import Code
from tracemerge.model.columns.blocks import map_blocks
from tracemerge.model.columns.tables import (
    NEVER,
    UNNAMED,
    Flags,
    Ints,
    coded,
    codes_of,
    with_columns,
)
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.folds import Folds
from tracemerge.readers.demangle import DESCRIPTOR_SUFFIX, demangle_names
from tracemerge.readers.partitions import join_partitions
from tracemerge.readers.readings import sound_readings
from tracemerge.readers.source import require_rows

_REACH_NS = 180 * 86400 * 10**9  # from the middle of a file's times; no run is that long
_NOTABLE = 0.005  # of the device time
_ABSURD = "with no time, or one far from the rest of the run"
_CHECK_CLOCK = "Check the clock of the tool that wrote the file."


def check_capture(capture: Capture) -> Capture:
    """Refuse a capture that is past a limit, drop and report the rows that cannot be true, and tidy the rest."""
    require_within_limits(capture, capture.source)
    caveats: list[Caveat] = []
    tables = {"work": capture.work, "ranges": capture.ranges, "calls": capture.calls}
    middle_ns = _median_time([rows.start_ns for rows in tables.values()] + [capture.readings.time_ns])
    # On a clock that counts from boot or from 1970, a time of 0 is a profiler's "none".
    earliest = max(middle_ns - _REACH_NS, 1) if capture.clock.kind != "zero" else middle_ns - _REACH_NS
    bounds = earliest, middle_ns + _REACH_NS
    work, ranges, calls = (
        _sound_intervals(_fill_names(rows), noun, bounds, capture.source, caveats)
        for rows, noun in zip(tables.values(), ("device event", "range", "call"), strict=True)
    )
    caveats += _warn_of_instants(work, capture.source)
    absurd = _outside(capture.readings.time_ns.to_numpy(), bounds)
    if absurd.any():
        dropped = f"{capture.source}: dropped {text.count(int(absurd.sum()), 'reading')} {_ABSURD}"
        caveats.append(Caveat("absurd_times", f"{dropped}. {_CHECK_CLOCK}"))
    readings = _without(capture.readings, absurd)
    if not capture.folds:  # readings are checked before they are folded
        readings = sound_readings(readings, capture.sensors, capture.source, caveats)
    if caveats and not any(len(rows) for rows in (work, ranges, calls, readings, capture.counters)):
        raise TracemergeError(f"Nothing in {capture.source} can be used. {' '.join(c.message for c in caveats)}")
    window, (names, mangled) = capture.window, demangle_names(work.name, capture.source)
    require_within_limits(names, capture.source)
    capture = replace(
        capture,
        window=window if window and bounds[0] <= window[0] <= window[1] <= bounds[1] else None,
        work=with_columns(work, name=names),
        launch_shapes=_with_symbols(capture.launch_shapes),
        ranges=ranges,
        calls=calls,
        readings=readings,
        warnings=(*capture.warnings, *caveats, *mangled),
    )
    return join_partitions(capture)


def _with_symbols(shapes: pd.DataFrame) -> pd.DataFrame:
    """Name launch shapes as their work is named, each once, and keep a name that was mangled as the `symbol`."""
    if not len(shapes):
        return shapes
    shapes = _fill_names(shapes)
    written = shapes.name.astype(str).str.replace(DESCRIPTOR_SUFFIX, "", regex=True)
    symbols = shapes.symbol.astype(str).mask(written.str.startswith("_Z"), written)
    shapes = shapes.assign(name=demangle_names(shapes.name, "")[0], symbol=symbols.astype("category"))
    return shapes.drop_duplicates(["name", "shape"], ignore_index=True)


def require_within_limits(part: object, source: str) -> None:
    """Refuse too many rows or too long a name anywhere in `part`. It walks every field, so new ones are covered."""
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
    elif is_dataclass(part) and not isinstance(part, Caveat | Folds):
        inner = [getattr(part, field.name) for field in fields(part)]
    for one in inner:
        require_within_limits(one, source)


def _fill_names(rows: pd.DataFrame) -> pd.DataFrame:
    names, codes = rows.name.cat.categories, codes_of(rows.name)
    if "" not in names and codes.min(initial=0) >= 0:
        return rows
    codes = np.where(codes < 0, len(names), codes.astype(np.int32))
    return rows.assign(name=coded(codes, [*(name or UNNAMED for name in names), UNNAMED]).remove_unused_categories())


def _median_time(columns: list[pd.Series]) -> int:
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
    absurd = map_blocks(lambda since, until: _outside(since, bounds) | _outside(until, bounds), start, end)
    backward = (end < start) & ~absurd
    kinds: dict[Code, tuple[Flags, str]] = {
        "absurd_times": (absurd, _ABSURD),
        "backward_intervals": (backward, "ending before starting"),
    }
    for code, (dropped, why) in kinds.items():
        if dropped.any():
            message = (
                f"{source}: dropped {text.count(int(dropped.sum()), noun)} {why}, such as "
                f"'{rows.name.iloc[int(dropped.argmax())]}'. {_CHECK_CLOCK}"
            )
            caveats.append(Caveat(code, message, noun))
    return _without(rows, absurd | backward)


def _warn_of_instants(work: pd.DataFrame, source: str) -> list[Caveat]:
    """Warn of kernels with no duration, unless others of their name are so short that a coarse clock explains it."""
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
