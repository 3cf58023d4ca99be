"""Queries and builders for the tests of trace.pftrace."""

import lzma
from pathlib import Path

import pandas as pd

import tracemerge
from tests.support import DEMO

_ARGUMENTS = (
    *("energy_j", "low_j", "high_j", "idle_j", "estimate", "full_name", "region"),
    *("sharing", "calls", "time_s", "summed_over_gpus"),
)
_SLICES = f"""select s.id, s.ts, s.dur, s.name, s.category, s.depth, t.name track, g.name parent,
    thread.tid, process.pid, process.name process,
    {", ".join(f"extract_arg(s.arg_set_id, 'debug.{key}') {key}" for key in _ARGUMENTS)}
    from slice s join track t on t.id = s.track_id left join track g on g.id = t.parent_id
    left join thread_track h on h.id = t.id left join thread using (utid) left join process using (upid)"""
FLOWS = """select a.ts launched, a.name call, b.ts started, b.name work
    from flow join slice a on a.id = slice_out join slice b on b.id = slice_in"""
COUNTERS = """select t.name, u.unit, g.name parent, c.ts, c.value
    from counter c join track t on t.id = c.track_id join counter_track u on u.id = t.id
    left join track g on g.id = t.parent_id order by c.ts"""


def slices(query):
    return pd.DataFrame(query(_SLICES))


def listed(rows, *columns):
    return sorted(rows[list(columns)].itertuples(index=False, name=None))


def merge_demo(folder):
    """The demo's unpacked export and its result, merged into `folder`/out."""
    export = Path(folder) / "run.sqlite"
    export.write_bytes(lzma.decompress(DEMO[0].read_bytes()))
    return export, tracemerge.merge(export, DEMO[1], output=Path(folder) / "out")
