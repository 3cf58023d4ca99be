"""The files that `tracemerge replay` writes."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from tracemerge.model.capture import Capture
from tracemerge.model.errors import TracemergeError
from tracemerge.model.options import ReadOptions
from tracemerge.model.replay import EXTENTS, MOST_BURSTS, MOST_LONG_BURSTS, RESOURCES, Replay
from tracemerge.readers.columns import launch_shape, transfer_shape
from tracemerge.readers.demangle import demangle_names
from tracemerge.readers.source import Source
from tracemerge.replay import file as replay_file

_MOST_W = 1e6
_POSSIBLE_C = -50, 150
_DAMAGE = (pa.ArrowException, OSError, LookupError, TypeError, ValueError, OverflowError)


def read(source: Source, options: ReadOptions) -> list[Capture]:
    try:
        about = replay_file.metadata(source.path) or {}
        if about["format"] > replay_file.FORMAT:
            raise TracemergeError(
                f"{source.name} is a replay of format {about['format']}, and this version reads up to "
                f"{replay_file.FORMAT}. Upgrade tracemerge."
            )
        replay = replay_file.read(source.path, about)
        _check(replay)
    except _DAMAGE as problem:
        raise TracemergeError(f"{source.name} is damaged or cut off ({problem}). Copy it again.") from None
    replay = _demangle_leftovers(replay)
    sites = replay.sites
    of_launch = launch_shape(*sites[EXTENTS].to_numpy().T)
    shape = np.where(sites.kind == "kernel", of_launch, transfer_shape(sites["bytes"].fillna(0).to_numpy()))
    return [Capture(source.name, "replay", replay=replace(replay, sites=sites.assign(shape=shape), source=source.name))]


def _demangle_leftovers(replay: Replay) -> Replay:
    """Decode the names that the version which wrote the file left mangled, as format 1 did with long ones."""
    sites = replay.sites
    plain, _ = demangle_names(sites.name, replay.source)
    symbol = sites.symbol.astype(str).mask(sites.name.str.startswith("_Z"), sites.name.astype(str))
    renamed = dict(zip(sites.name, plain, strict=True))
    skipped = {renamed.get(name, name): why for name, why in replay.skipped.items()}
    return replace(replay, sites=sites.assign(name=plain, symbol=symbol.astype("category")), skipped=skipped)


def _check(replay: Replay) -> None:
    sites, windows, bursts = replay.sites, replay.windows, replay.bursts
    if len(bursts) > MOST_BURSTS:
        raise ValueError(f"it has over {MOST_BURSTS:,} bursts")
    long = replay.long_bursts
    if len(long) > MOST_LONG_BURSTS or (long.select_dtypes(float).abs() > _MOST_W).any(axis=None):
        raise ValueError(f"it has over {MOST_LONG_BURSTS} long bursts, or one of no possible power")
    positive = (sites.launches, sites.time_s, sites.shortest_s, sites.longest_s, bursts.repeats, bursts.kernel_s)
    once_read = (bursts.excess_sd_j, bursts.idle_w, long.rise_sd_w, long.idle_w)
    for column in (*positive, windows.busy_s, *(column.dropna() for column in once_read)):
        if not np.all(np.isfinite(column) & (column > 0)):
            raise ValueError(f"its `{column.name}` is not always a positive number")
    for column in (bursts.reset_s, bursts.other_s, *(sites[name].dropna() for name in ["bytes", *RESOURCES])):
        if not np.all(np.isfinite(column) & (column >= 0)):
            raise ValueError(f"its `{column.name}` is not always a number from 0 up")
    if not pd.concat([windows.temperature_c, bursts.temperature_c]).dropna().between(*_POSSIBLE_C).all():
        raise ValueError("it has an impossible temperature")
    if replay.power_limit_w is not None and not replay.power_limit_w >= 0:
        raise ValueError("its `power_limit_w` is negative")
    is_unnamed = sites[["kind", "name", "symbol", "refusal"]].isna().any(axis=None)
    if not len(sites) or not len(windows) or is_unnamed or bursts.duplicated(["trial", "variant"]).any():
        raise ValueError("its rows are missing or repeated")
