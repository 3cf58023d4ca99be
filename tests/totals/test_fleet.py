from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from tests.support import row
from tests.support.fleet import joules, recording, trace
from tests.support.reading import read
from tracemerge.align import align
from tracemerge.model.errors import Caveat
from tracemerge.model.options import AlignOptions, UnitOptions
from tracemerge.model.schema import TABLES
from tracemerge.totals.combine import HostSum, combine
from tracemerge.totals.host import attribute
from tracemerge.totals.warnings import fleet


def test_sums_in_blocks_equal_the_sum_at_once_in_any_order_of_arrival(monkeypatch):
    monkeypatch.setattr(HostSum, "_AT_ONCE", 3)
    units = UnitOptions(step="solve")
    one, _ = attribute(align("node0", [read(recording(0)), read(trace(0))], AlignOptions()), units)
    named = ("sensors", "processes", "process_regions")
    hosts = [
        None if n in (3, 4, 5) else replace(one, **{name: getattr(one, name).assign(host=f"n{n}") for name in named})
        for n in range(11)
    ]
    hosts[1] = replace(hosts[1], about={"exit_code": 9})
    hosts[10] = replace(hosts[10], about={"exit_code": 0})
    totals = HostSum(len(hosts))
    for number in np.random.default_rng(1).permutation(len(hosts)).tolist():
        assert totals.rows is None
        totals.add(number, hosts[number])
    blocks, at_once = combine([totals.rows], units), combine(list(filter(None, hosts)), units)
    for name in TABLES:
        pd.testing.assert_frame_equal(getattr(blocks, name), getattr(at_once, name), rtol=1e-12)
    assert row(blocks.kernels, "k")["energy_j"] == pytest.approx(8 * joules(0), rel=0.01)
    assert blocks.about["exit_code"] == 9


def test_a_thousand_hosts_warn_once_and_the_odd_one_keeps_its_words():
    said = [
        (f"n{n:04}", [Caveat("gap", f"GPU-{n:x}0 on n{n:04} is silent for {n} {'minutes' if n % 2 else 's'}.")])
        for n in range(1000)
    ]
    said[7] = ("n0007", [Caveat("gap", "Something else.", "another cause")])
    assert [caveat.message for caveat in fleet.folded(said)] == [
        "On 999 hosts (n[0000-0006,0008-0999]), for example: GPU-00 on n0000 is silent for 0 s.",
        "Something else.",
    ]


def test_host_lists():
    assert fleet.host_list(["n10", "n9", "login", "n12", "r1n2.hpc", "r1n3.hpc"]) == "login,n[9-10,12],r1n[2-3].hpc"


@pytest.mark.parametrize(
    ("ranks", "unranked", "gaps"),
    [({0, 1}, 0, None), ({3}, 0, None), ({0, 2}, 1, None), ({1, 2, 10**12}, 1, f": 0,3-{10**12 - 1}.")],
)
def test_gaps_in_the_ranks(ranks, unranked, gaps):
    found = list(fleet.missing([fleet.Presence("a", "launches", True, frozenset(ranks), unranked, 0)]))
    assert [gaps in caveat.message for caveat in found] == [True] * bool(gaps)
