"""Waiting in real traces of Open MPI and NCCL."""

import lzma
import sqlite3

import numpy as np
import pandas as pd
import pytest

import tracemerge
from tests.support import FIXTURES
from tests.support.files import write_recording


def test_open_mpi_with_a_planted_imbalance():
    """In each of 20 steps, rank 2 takes 60 ms and the others 40. The power is made up: 400 W for the four."""
    traces = sorted((FIXTURES / "mpi").glob("*.sqlite.xz"))
    start_ns = tracemerge.merge(*traces).start_ns
    power = write_recording({(0, "power_sample"): (np.arange(-1, 4, 0.02), 400)}, epoch_ns=start_ns)
    result = tracemerge.merge(*traces, power)
    rows = result.waiting.set_index("rank")
    assert rows.is_straggler.tolist() == [False, False, True, False]
    assert rows.slower_by[2] == pytest.approx(0.5, abs=0.03)
    assert rows.waited_s.drop(2).tolist() == pytest.approx([0.4] * 3, rel=0.12)
    assert rows.waited_j.tolist() == pytest.approx(100 * rows.waited_s, rel=0.01)
    assert rows.caused_j[2] > 0.9 * rows.waited_j.sum()
    (advice,) = result.advice.itertuples()
    assert advice.saving_s == pytest.approx(0.4, rel=0.1)
    assert advice.low_j < 0.4 * 400 < advice.high_j


def test_nccl_in_two_processes(shared):
    """Each has 33 all-to-alls, which the query pairs by their order."""
    export = shared / "samples/nsys/2026.2-2proc-nccl-trimmed.sqlite.xz"
    db = sqlite3.connect(":memory:")
    db.deserialize(lzma.decompress(export.read_bytes()))
    query = """select globalPid >> 24 & 0xFFFFFF pid, start, row_number() over (partition by globalPid order by start) n
        from CUPTI_ACTIVITY_KIND_KERNEL join StringIds on id = shortName where value like 'nccl%'"""
    starts = pd.read_sql(query, db).pivot(index="n", columns="pid", values="start")
    db.close()
    early_s = starts.rsub(starts.max(axis=1), axis=0).sum() / 1e9

    result = tracemerge.merge(export)
    rows = result.waiting.set_index("pid")
    assert rows.waited_s.tolist() == pytest.approx(early_s.tolist(), abs=7e-4)  # their ends differ by 20 µs
    assert rows.caused_s[145] > 0.75 * rows.waited_s.sum()
    assert rows.waited_j.isna().all()
    assert result.collectives.calls.sum() == 66
