"""Compute the features by which the learned prior compares kernels.

Each variant, which is one kernel in one launch shape, gets a row of features, whether a trace or a replay shows it.
"""

import re

import numpy as np
import pandas as pd

from tracemerge.attribute.activity import UNITS
from tracemerge.attribute.kinds import kind_of
from tracemerge.model.columns.blocks import map_blocks
from tracemerge.model.columns.tables import NONE, codes_of, group_ids, take, totals_by
from tracemerge.model.operators import elements, flop
from tracemerge.model.timeline import Timeline

_PRODUCTS = ("tensor_product", "plain_product", "vector_product")  # the operations that multiply matrices
_TILE = re.compile(r"(\d{1,4})x(\d{1,4})|cute::C<(?:\(int\))?(\d{2,4})>, cute::C<(?:\(int\))?(\d{1,4})>")
_OPTIONAL_COLUMNS = ["blocks", "threads", "registers", "shared_bytes", "bytes", "flop_per_s", "elements_per_s", *UNITS]
_FULL_BLOCKS, _FULL_THREADS = 200, 200_000  # about what fills a large GPU. A larger launch runs in waves
_RAMP_S = 6e-6  # about what a kernel spends on starting and ending
_COPY_THREADS, _COPY_THREAD_BYTES = 256, 16  # a copy counts as a launch of such blocks and threads
_ELEMENT_BYTES = {"fp8": 1, "int8": 1, "half": 2, "double": 8}  # by precision; any other has 4


def _tile(name: str) -> tuple[float, float]:
    """Read the shorter and the longer side of a matrix product's tile from its name, or 1 by 1 if that has none."""
    for match in _TILE.finditer(name):
        shorter, longer = sorted(int(side) for side in match.groups() if side)
        if longer >= 16:
            return max(shorter, 1), longer
    return 1, 1


def trace_variants(timeline: Timeline, activity: pd.DataFrame, most: int) -> pd.DataFrame:
    """List the `most` variants of a trace that ran longest, with their `shape` and the columns `features` needs."""
    work = timeline.work
    variant, first = group_ids(codes_of(work.name), work["shape"].to_numpy())
    duration_ns = map_blocks(np.subtract, work.end_ns.to_numpy(), work.start_ns.to_numpy())
    rows = work[["name", "short_name", "shape", "kind"]].iloc[first]
    rows = rows.assign(
        launches=totals_by(variant, len(first)), time_s=totals_by(variant, len(first), duration_ns) / 1e9
    )
    rows = rows.nlargest(most, "time_s").astype({"name": str})
    for table in (timeline.launch_shapes, activity.drop(columns=["short_name", "time_s"]), operator_rates(timeline)):
        table = table.astype({"name": str, "shape": np.int64}).drop_duplicates(["name", "shape"])
        rows = rows.merge(table, how="left", on=["name", "shape"])
    return rows


def features(variants: pd.DataFrame) -> pd.DataFrame:
    """Compute the features of variants. Sizes are logarithms, and what the trace does not say is NaN.

    `variants` has `name`, `short_name`, `kind`, `launches` and `time_s`. It may have the columns of LAUNCH_SHAPES, of
    `kernel_activity` and of `operator_rates`.
    """
    names = variants.name.astype(str)
    operation, precision, style = (
        names.map({name: kind_of(name, column) for name in set(names)})
        for column in ("operation", "precision", "style")
    )
    routine = variants.short_name.astype(str).str.replace(r"\d+", "", regex=True)  # without its sizes and versions
    given = variants.reindex(columns=_OPTIONAL_COLUMNS).astype(float)
    is_kernel, is_product = variants.kind == "kernel", operation.isin(_PRODUCTS)
    call_s = (variants.time_s / variants.launches).clip(lower=1e-7)
    # A copy has no launch shape, so its bytes stand for one.
    block_size = given.threads.where(is_kernel, _COPY_THREADS).clip(lower=1)
    blocks = given.blocks.where(is_kernel, given["bytes"] / _COPY_THREAD_BYTES / _COPY_THREADS).clip(lower=1)
    tiles = [_tile(name) if product else (1, 1) for name, product in zip(names, is_product, strict=True)]
    sizes = {
        "blocks": blocks.clip(upper=_FULL_BLOCKS),  # this and the next say how far it fills the GPU
        "threads": (blocks * block_size).clip(upper=_FULL_THREADS),
        "brevity": call_s / (call_s + _RAMP_S),  # near 1 unless starting and ending take much of a call
        "wave_time": call_s / (blocks * block_size / _FULL_THREADS).clip(lower=1),  # of one GPU-full of threads
        "block_size": block_size,
        "block_rate": blocks / call_s,
        "registers": given.registers.where(is_kernel, 0).clip(lower=16),
        "shared": given.shared_bytes.where(is_kernel, 0) + 1024,
        "tile_short": [shorter for shorter, _ in tiles],
        "tile_long": [longer for _, longer in tiles],
        "flop_rate": given.flop_per_s.where(is_product & (given.flop_per_s > 0)),
        "byte_rate": (given.elements_per_s.where(is_product) * precision.map(_ELEMENT_BYTES).fillna(4)).clip(lower=1),
    }
    kinds = {
        "operation": operation,
        "precision": precision,
        "style": style.where(operation.isin(["tensor_product", "attention"]), "other"),
        "routine": routine,
        "stem": routine.str.replace(r"\[.*|_fused.*|__.*", "", regex=True),  # without its functor or types
    }
    return pd.DataFrame(kinds).join([pd.DataFrame(np.log(pd.DataFrame(sizes))), given[UNITS]])


def operator_rates(timeline: Timeline) -> pd.DataFrame:
    """Give each variant the `flop_per_s` and `elements_per_s` of its operators, where those state their shapes."""
    work, ranges = timeline.work, timeline.ranges
    rates = pd.DataFrame(columns=["name", "shape", "flop_per_s", "elements_per_s"])
    if not (ranges.inputs.cat.categories != "").any():
        return rates
    # Count each range's operations and elements, once for each distinct pair of operator and input shapes.
    stated = np.flatnonzero(ranges.inputs != "")
    pair, first = group_ids(codes_of(ranges.folded)[stated], codes_of(ranges.inputs)[stated])
    distinct = list(zip(ranges.folded.iloc[stated[first]], ranges.inputs.iloc[stated[first]], strict=True))
    counts = np.full((2, len(ranges)), np.nan)
    counts[0, stated] = np.array([flop(operator, inputs) for operator, inputs in distinct])[pair]
    counts[1, stated] = np.array([elements(inputs) for _, inputs in distinct])[pair]

    # An operator's counts are divided among its kernels by their time.
    operator = work.operator.to_numpy()
    work = work[(operator != NONE) & np.isfinite(take(counts[0], operator, np.nan))]
    operator, seconds = work.operator.to_numpy(), (work.end_ns - work.start_ns).to_numpy() / 1e9
    share = seconds / np.maximum(totals_by(operator, len(ranges), seconds)[operator], 1e-12)
    variant, first = group_ids(codes_of(work.name), work["shape"].to_numpy())
    time_s = np.maximum(totals_by(variant, len(first), seconds), 1e-12)
    flops, sizes = (totals_by(variant, len(first), count[operator] * share) for count in counts)
    return pd.DataFrame(work[["name", "shape"]].iloc[first]).assign(
        flop_per_s=flops / time_s, elements_per_s=sizes / time_s
    )
