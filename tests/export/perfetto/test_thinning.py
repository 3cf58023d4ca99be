"""The budget, --window and --ranks."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tracemerge
from tests.support import codes, said
from tests.support.files import EPOCH_NS, ns
from tests.support.simulation import schedule, simulate
from tests.support.trace_processor import parsed
from tests.support.traces import COUNTERS, FLOWS, listed, slices
from tracemerge.export import perfetto

SECONDS = 6.0


@pytest.fixture
def fleet(monkeypatch):
    """Two hosts of about 1,500 kernels, in 6 regions and with a short region around each launch."""
    monkeypatch.setattr(perfetto, "MAX_SLICES", 1000)
    monkeypatch.setattr(perfetto, "MAX_POINTS", 600)
    files, runs = [], []
    for number in range(2):
        rng = np.random.default_rng(number)
        rows = schedule(rng, {f"hot{number}": 300, f"cool{number}": 50}, SECONDS - 1, 0.0005, 0.008)
        run = simulate([*rows, (f"long{number}", 5.0, 5.8, 200, 0)], SECONDS)
        trace, recording = run.write(f"n{number}-", gpu=number, host=f"node{number}")
        phased = run.trace(gpus=(number,), host=f"node{number}")
        for second in range(6):
            phased.range("phase", second, second + 1, tid=5000)
        files += [phased.write(trace), recording]
        runs.append(run)
    return files, runs


def merged(*files, **options):
    result = tracemerge.merge(*files, output="out", **options)
    with parsed("out/trace.pftrace") as query:
        return result, slices(query), pd.DataFrame(query(COUNTERS)), pd.DataFrame(query(FLOWS))


def test_past_the_budget_the_trace_keeps_long_regions_power_and_totals_and_says_so(fleet):
    files, runs = fleet
    result, found, counters, flows = merged(*files)
    assert 200 < (found.category != "warning").sum() <= 1000
    assert len(counters) <= 600 * 1.05

    work = found[found.category.isin(["kernel", "joined"])]
    assert work.calls.fillna(1).sum() == sum(len(run.kernels) for run in runs) > 2000
    assert work.energy_j.sum() == pytest.approx(result.kernels.energy_j.sum())
    assert work.time_s.fillna(work.dur / 1e9).sum() == pytest.approx(result.kernels.time_s.sum())
    assert {"long0", "long1"} <= set(work.name)
    assert listed(flows, "started", "work") == listed(work[work.category == "kernel"], "ts", "name")
    phases = found[(found.category == "region") & (found.name == "phase")]
    assert (len(phases), phases.energy_j.sum()) == (12, pytest.approx(result.kernels.energy_j.sum()))
    joules = sum(
        power.value.to_numpy()[:-1] @ np.diff(power.ts) / 1e9
        for _, power in counters[counters.name == "Measured power"].groupby("parent")
    )
    assert joules == pytest.approx(result.sensors.measured_j.sum(), rel=0.003)

    message = said(result, "trace_thinned")[0]
    assert all(words in message for words in ("regions shorter than", "GPU work shorter than", "counters", "--window"))
    assert message in set(found.name)


def test_a_window_of_one_rank_has_full_detail_and_the_tables_have_everything(fleet):
    files, runs = fleet
    result, found, counters, flows = merged(*files, window=(2.0, 2.5), ranks=[1])
    assert "trace_thinned" not in codes(result)
    assert result.kernels.calls.sum() == sum(len(run.kernels) for run in runs)
    kernels = runs[1].kernels.query("end > 2.0 and start < 2.5")
    expected = [(EPOCH_NS + ns(kernel.start), kernel.name) for kernel in kernels.itertuples()]
    assert listed(found[found.category == "kernel"], "ts", "name") == listed(flows, "started", "work") == expected
    times = (counters[counters.name == "Measured power"].ts - EPOCH_NS) / 1e9
    assert 1.95 < times.min() <= 2.0 and 2.5 <= times.max() < 2.55


@pytest.mark.parametrize("options", [{"ranks": [2]}, {"window": (100, 200)}, {"window": (-5, -1)}])
def test_a_part_that_holds_nothing_is_refused(options):
    files = simulate([("a", 0.2, 0.6, 200, 7)], 1.0).write()
    with pytest.raises(tracemerge.TracemergeError, match="leave nothing for the trace"):
        tracemerge.merge(*files, output="out", **options)
    assert not Path("out").exists()
