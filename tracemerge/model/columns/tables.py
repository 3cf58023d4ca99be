"""The columns of a capture's tables, and the only ways to build and join them."""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike, NDArray
from pandas.api.types import union_categoricals

from tracemerge.model.columns.blocks import blocks, in_threads, map_blocks

Ints = NDArray[np.integer[Any]]
Floats = NDArray[Any]  # float64; NumPy's stubs lose that type through bincount and SciPy
Flags = NDArray[np.bool_]
Schema = Mapping[str, tuple[str, Any]]  # column -> (dtype, default)

NONE = -1  # an absent id or row number
NEVER = 2**63 - 1  # later than any time
UNNAMED = "(unnamed)"
_FEW_GROUPS = 1 << 12  # a hash table starts with room for so many, and not for every row
_FEW_NAMES = 8
_TEXT = pd.Index([], dtype=str).dtype
_SPAN: Schema = {"start_ns": ("int64", None), "end_ns": ("int64", None), "name": ("category", None)}

# What ran on a device, timed by the device.
WORK: Schema = {
    **_SPAN,  # `name` is the full name
    "kind": ("category", "kernel"),  # kernel, copy, memset, graph or interval
    "device": ("int16", 0),  # position in `devices`
    "pid": ("int32", 0),
    "stream": ("int32", 0),
    "shape": ("int64", 0),  # equal for equal launch shapes
    "correlation": ("int64", NONE),  # with `pid`, names the call that launched it
    "calls": ("int32", 1),  # that the row stands for: one, unless its device has only sums
    "scope": ("category", ""),  # JAX's name stack
    "exchange": ("category", ""),  # with whom a kernel communicates, as model.exchange writes it
    "sequence": ("int32", NONE),  # a collective's number within its group
}
# What was open on a host thread. A `pid` of NONE is a range of the whole host.
RANGES: Schema = {
    **_SPAN,
    # region: part of the region tree.  label: an operator or library call.  other: only drawn in the trace.
    # kernel: a kernel timed on the host between fences.  launch: the same without fences, so not its execution.
    "role": ("category", "region"),
    "domain": ("category", ""),
    "pid": ("int32", 0),
    "tid": ("int64", 0),
    # Tasks take turns on a thread, so time does not show how their regions nest. These have a number within their
    # process, and that of the tasks' region in which they were opened.
    "task_mark": ("int32", NONE),
    "outer_mark": ("int32", NONE),
    "sequence": ("int64", NONE),  # autograd's number, which a forward operator shares with its backward node
    "edge_sd_s": ("float32", 0),  # the error of each of its two ends, where they were only sampled
    "inputs": ("category", ""),  # an operator's, as model.operators writes them
    "exchange": ("category", ""),  # with whom a call to MPI or NCCL communicates, as model.exchange writes it
}
# How kernels were launched: one row for each distinct `name` and `shape` of work. What the trace does not say is NaN.
LAUNCH_SHAPES: Schema = {
    "name": ("category", None),
    "shape": ("int64", None),
    "symbol": ("category", ""),  # a kernel's mangled name
    "blocks": ("float64", np.nan),  # in the grid
    "threads": ("float64", np.nan),  # in one block
    "registers": ("float64", np.nan),  # of one thread
    "shared_bytes": ("float64", np.nan),  # of one block, static and dynamic
    "bytes": ("float64", np.nan),  # that a copy or a memset moves
}
# A profiler's samples of how busy a GPU's units were. Each describes the time from `time_ns` to its device's next one.
# All but the clock are shares of the peak, from 0 to 1, and NaN where the trace lacks them.
GPU_METRICS: Schema = {
    "time_ns": ("int64", None),
    "device": ("int16", 0),  # position in `devices`
    "clock_hz": ("float32", np.nan),  # of the multiprocessors
    "active": ("float32", np.nan),  # multiprocessors with a resident warp
    "issue": ("float32", np.nan),  # instructions issued
    "tensor": ("float32", np.nan),  # tensor cores
    "memory": ("float32", np.nan),  # the bandwidth of device memory, reading and writing together
}
# Calls into the GPU's runtime or driver.
CALLS: Schema = {**_SPAN, "pid": ("int32", 0), "tid": ("int64", 0), "correlation": ("int64", NONE)}
# Values in SI units. Power signals: power_sample, power_instant, power_average, power (of unknown sort), and
# energy (cumulative). Rows whose `sensor` is no sensor's id are only drawn in the trace.
READINGS: Schema = {
    "time_ns": ("int64", None),
    "sensor": ("category", None),
    "signal": ("category", None),
    "value": ("float64", None),
    "fold": ("int32", NONE),  # in a long recording: the rows of one number stand for many readings. See model.folds
}
# What an inference server was asked, in the order of its log. Durations count from `start_ns`, and may be NaN.
# Each label of --label adds a categorical column, named LABEL and then the label.
LABEL = "label:"
REQUESTS: Schema = {
    **_SPAN,  # from sending to the last token. `name` is the request's id, or ""
    "source": ("category", None),
    "position": ("int32", 0),  # in its file
    "gpu": ("category", ""),  # the GPUs that it is bound to, as model.gpu_lists spells them
    "resolution_s": ("float64", 0),  # the unit to which its file's times were rounded
    "run": ("int32", 0),  # of the client, where a file holds several
    "timed": ("bool", True),  # if not, it only keeps its place in the order, and its times mean nothing
    "failed": ("bool", False),
    "queue_s": ("float64", np.nan),  # as the server reports it
    "first_token_s": ("float64", np.nan),
    "input_tokens": ("float64", np.nan),
    "output_tokens": ("float64", np.nan),
    "gaps": ("int32", 0),  # between the streamed parts of the answer
    "gap_s": ("float64", np.nan),  # their median
}
# Hardware counters of single launches. They have no times, and join by name.
COUNTERS: Schema = {
    "launch": ("int64", None),
    "kernel": ("category", None),
    "region": ("category", ""),
    "metric": ("category", None),
    "unit": ("category", ""),
    "value": ("float64", None),
}
# The tree of a model's module instances. A parent precedes its children, and `kind` is the class.
MODULES: Schema = {
    "name": ("category", None),
    "parent": ("int32", None),
    "kind": ("category", None),
    "calls": ("int64", None),
}


def table(schema: Schema, **columns: Any) -> pd.DataFrame:
    """Build a table from arrays and scalars. Columns left out take their default."""
    if not columns:
        return _empty(tuple(schema.items())).copy(deep=False)
    if unknown := columns.keys() - schema.keys():
        raise TypeError(f"no such columns: {sorted(unknown)}")
    rows = next((len(values) for values in columns.values() if not np.isscalar(values)), 0)
    built = {name: _column(columns.get(name, default), dtype, rows) for name, (dtype, default) in schema.items()}
    return pd.DataFrame(built, copy=False)


@cache
def _empty(schema: tuple[tuple[str, tuple[str, Any]], ...]) -> pd.DataFrame:
    return table(dict(schema), **{schema[0][0]: []})


def _column(values: Any, dtype: str, rows: int) -> Any:
    if values is None and not rows:
        values = []
    if dtype != "category":
        return constant(values, dtype, rows) if np.isscalar(values) else np.asarray(values, dtype)
    if isinstance(values, str):
        return coded(constant(0, np.int8, rows), [values])
    values = pd.Categorical(values)
    if values.categories.dtype == _TEXT:
        return values
    return values.rename_categories(values.categories.astype(str))


def constant(value: Any, dtype: DTypeLike, rows: int) -> NDArray[Any]:
    """Make a read-only column of one value, which takes no memory."""
    return np.broadcast_to(np.array(value, dtype), rows)


def _is_constant(values: NDArray[Any]) -> bool:
    return len(values) > 1 and values.strides == (0,)


def compact(values: Ints) -> Ints:
    """Store ids in 32 bits if they fit, and as a `constant` if all are one, as are most traces' process and GPU."""
    if not len(values) or _is_constant(values):
        return values
    low, high = int(values.min()), int(values.max())
    kind = np.int32 if values.itemsize > 4 and -(2**31) <= low <= high < 2**31 else values.dtype
    return constant(low, kind, len(values)) if low == high else values.astype(kind, copy=False)


def _span(values: Ints) -> int:
    return 1 if _is_constant(values) else int(values.max()) - int(values.min()) + 1


def coded(codes: Ints, names: Sequence[str] | pd.Index) -> pd.Categorical:
    """Return the categorical `names[codes]`, where names may repeat and a code of NONE is a missing value."""
    merged, dtype = _few_categories(tuple(names)) if len(names) <= _FEW_NAMES else _categories(names)
    return pd.Categorical.from_codes(take(merged, np.asarray(codes)), dtype=dtype, validate=False)


def _categories(names: Sequence[str] | pd.Index) -> tuple[Ints, pd.CategoricalDtype]:
    """Give each name its code among the distinct ones, in as few bits as pandas stores it."""
    merged, unique = pd.factorize(pd.Index(names, dtype=str))
    return merged.astype(np.min_scalar_type(-len(unique) - 2)), pd.CategoricalDtype(unique)


_few_categories = lru_cache(256)(_categories)  # kinds, roles and defaults recur in every table


def with_columns(rows: pd.DataFrame, **columns: Any) -> pd.DataFrame:
    """Add or replace columns, as `DataFrame.assign` does, but without copying any. None removes a column."""
    joined = {name: column.array for name, column in rows.items()} | columns
    return pd.DataFrame({name: one for name, one in joined.items() if one is not None}, rows.index, copy=False)


def distinct(column: pd.Series) -> list[Any]:
    """List a column's values in order of appearance."""
    values = column.to_numpy()
    return list(values[:1].tolist() if _is_constant(values) else column.unique().tolist())


def codes_of(column: pd.Series) -> Ints:
    """Return each row's position among a categorical's values, or NONE where it is missing."""
    return np.asarray(column.array.codes)


def codes_in_use(codes: Ints, count: int) -> Ints:
    """List in order those of `count` codes that occur."""
    occurs = np.zeros(count + 1, bool)  # the extra one takes NONE
    for block in blocks(1 if _is_constant(codes) else len(codes)):
        occurs[codes[block].astype(np.intp)] = True
    return np.flatnonzero(occurs[:-1])


def named(column: pd.Series, pattern: str) -> Flags:
    """Return the rows of a categorical whose text begins with a match. Each distinct text is tried once."""
    return take(np.asarray(column.cat.categories.str.match(pattern), bool), codes_of(column), False)


def concat(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Stack tables of one schema. pandas' own concat would turn unequal categoricals into strings."""
    filled = [frame for frame in frames if len(frame)] or [frames[0]]
    if len(filled) == 1:
        return filled[0].reset_index(drop=True)
    stacked = {
        name: union_categoricals([frame[name] for frame in filled])
        if isinstance(dtype, pd.CategoricalDtype)
        else np.concatenate([frame[name].to_numpy() for frame in filled])
        for name, dtype in filled[0].dtypes.items()
    }
    return pd.DataFrame(stacked, copy=False)


def by_start(rows: pd.DataFrame) -> pd.DataFrame:
    """Sort rows by `start_ns`, with no copy if they already are."""
    if rows.start_ns.is_monotonic_increasing:
        return rows
    return rows.take(np.argsort(rows.start_ns.to_numpy(), kind="stable")).reset_index(drop=True)


def group_ids(*keys: NDArray[Any]) -> tuple[Ints, Ints]:
    """Number the distinct combinations of keys in order of appearance. Also return each one's first row."""
    if all(map(_is_constant, keys)):
        return np.zeros(len(keys[0]), np.int32), np.zeros(1, np.intp)
    if len(parts := blocks(len(keys[0]))) == 1:
        return _group_ids(*keys)
    ids = np.empty(len(keys[0]), np.int32)

    def number_apart(block: slice) -> Ints:
        ids[block], first = _group_ids(*(key[block] for key in keys))
        return np.asarray(first + block.start)

    firsts = list(in_threads(number_apart, parts))
    examples = np.concatenate(firsts)
    joined, first = _group_ids(*(key[examples] for key in keys))
    for block, own in zip(parts, np.split(joined, np.cumsum([len(rows) for rows in firsts[:-1]])), strict=True):
        ids[block] = own.take(ids[block])
    return ids, examples[first]


def _group_ids(*keys: NDArray[Any]) -> tuple[Ints, Ints]:
    packed, size = np.zeros(len(keys[0]), np.int64), 1
    for key in keys if len(packed) else ():
        if (count := _span(key) if key.dtype.kind in "bi" else 2**32) == 1:
            continue
        if count >= 2**31:
            key, distinct = pd.factorize(key, size_hint=_FEW_GROUPS, use_na_sentinel=False)
            count = len(distinct)
        if size * count >= 2**62:
            packed, distinct = pd.factorize(packed, size_hint=_FEW_GROUPS)
            size = len(distinct)
        packed *= count
        packed += key
        packed -= int(key.min())
        size *= count
    ids = (pd.factorize(packed, size_hint=_FEW_GROUPS)[0] if size > 1 else packed).astype(np.int32)
    # Ids are in order of appearance, so each first appears where their running maximum reaches it.
    reached = np.maximum.accumulate(ids[: ids.argmax() + 1] if len(ids) else ids)
    return ids, np.searchsorted(reached, np.arange(reached[-1] + 1 if len(ids) else 0, dtype=np.int32))


def take(values: NDArray[Any], rows: Ints, absent: Any = NONE) -> NDArray[Any]:
    """Return `values[rows]`, with `absent` where the row is NONE."""
    if _is_constant(rows):
        return np.broadcast_to(take(values, rows[:1], absent), len(rows))
    if len(values) < len(rows) // 2 or not len(values):
        return map_blocks(np.append(values, np.array(absent, values.dtype)).take, rows)

    def taken(part: Ints) -> NDArray[Any]:
        found = values.take(part) if values.flags.c_contiguous else values[part]  # `take` would copy the others
        found[part == NONE] = absent
        return np.asarray(found)

    return map_blocks(taken, rows)


def take_rows(rows: pd.DataFrame, positions: Ints) -> pd.DataFrame:
    """Return `rows.iloc[positions]` with a new index, in which a `constant` stays one."""

    def taken(column: pd.Series) -> Any:
        if isinstance(column.dtype, pd.CategoricalDtype):
            return column.array[positions]
        values = column.to_numpy()
        return constant(values[0], values.dtype, len(positions)) if _is_constant(values) else values.take(positions)

    return pd.DataFrame({name: taken(column) for name, column in rows.items()}, copy=False)


def totals_by(group: Ints, groups: int, values: NDArray[Any] | None = None) -> Floats:
    """Sum the values in each group, or count its rows. A row whose group is NONE is in none."""
    totals = np.zeros(groups + 1, np.int64 if values is None else float)  # the extra group takes NONE
    for block in blocks(len(group)):
        np.add.at(totals, group[block], 1 if values is None else values[block].astype(float, copy=False))
    return totals[:-1]
