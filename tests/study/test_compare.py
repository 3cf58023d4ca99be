import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tracemerge
from tests.support import codes, printed
from tests.support.browser import chromium
from tests.support.files import EPOCH_NS, write_recording
from tests.support.programs import repetition
from tests.support.simulation import IDLE_W
from tracemerge import TracemergeError

SETTINGS = {"800": (10.0, 200), "1000": (8.0, 230), "1200": (7.0, 290), "1400": (6.9, 350)}  # seconds, watts


def best(found):
    optima = found.optima[found.optima.scope == "gpu"]
    return dict(zip(optima.objective, optima.best, strict=True))


def recorded(folder, settings=SETTINGS, rounds=3, hosts=1, **about):
    Path(folder).mkdir(exist_ok=True)
    rng, epoch = np.random.default_rng(0), EPOCH_NS + len(list(Path(folder).iterdir())) * 10**12
    for number in range(rounds):
        for mhz, (seconds, watts) in settings.items():
            epoch, seconds = epoch + 60 * 10**9, seconds * rng.normal(1, 0.005)
            times = np.arange(-0.5, seconds + 0.5, 0.02)
            known = {"tags": {"mhz": mhz, "round": str(number)}, "runs": [[epoch, epoch + int(seconds * 1e9)]]} | about
            for host in range(hosts):
                series = {(host, "power_sample"): (times, watts), (host, "core_clock"): (times[::10], int(mhz) * 1e6)}
                write_recording(series, f"{folder}/{mhz}-{number}-{host}.parquet", f"node{host}", epoch, **known)


def test_the_published_sweep_has_its_known_optima(shared):
    shown = printed("compare", *(shared / "samples/frequency-sweep").iterdir(), "--json")
    optima = {row["objective"]: row["best"] for row in json.loads(shown)["optima"]}
    assert optima == {"energy": "900", "E·t": "1100", "E·t²": "1200"}


def test_tagged_recordings_run_through_to_their_plots(tmp_path):
    recorded("sweep")
    recorded("sweep", {"900": (1.0, 100)}, rounds=1, exit_code=139)
    shown = printed("compare", "sweep", "--max-slowdown", 5)
    assert "least energy at 1000" in shown
    assert "within 5% of the baseline's time at 1200" in shown
    assert "exit status 139" in shown
    out = tmp_path / "sweep.compared"
    settings = pd.read_csv(out / "settings.csv").set_index("setting")
    assert list(settings.index) == list(settings.achieved_mhz) == [800, 1000, 1200, 1400]
    assert list(settings.energy_j) == pytest.approx([s * w for s, w in SETTINGS.values()], rel=0.01)
    assert list(settings.pareto) == [False, True, True, True]
    for name in ("time", "energy", "product", "pareto"):
        assert (out / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert len(pd.read_csv(out / f"{name}.csv")) == 4
    with chromium() as browser:
        page = browser.new_page()
        page.set_content((out / "compare.html").read_text())
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 4


def test_sweeps_overlay_and_each_run_sums_its_hosts():
    two = dict(list(SETTINGS.items())[:2])
    recorded("one", two, rounds=1)
    recorded("two", two, rounds=1, hosts=2)
    whole, per_node = (tracemerge.compare("one", "two", by="mhz", per_node=flag).settings for flag in (False, True))
    assert list(whole.series) == ["one", "one", "two", "two"]
    assert list(whole.energy_j) == pytest.approx([2000, 1840, 4000, 3680], rel=0.02)
    assert list(per_node.energy_j) == pytest.approx([2000, 1840] * 2, rel=0.02)


def test_a_region_is_compared_by_itself():
    repetition("s/slow", 0, solve_s=0.4, solve_w=100, wait_s=1, tags={"mode": "slow"})
    repetition("s/fast", 1, solve_s=0.3, solve_w=300, wait_s=0.1, tags={"mode": "fast"})
    assert best(tracemerge.compare("s"))["energy"] == "fast"
    found = tracemerge.compare("s", region="solve", baseline="mode=slow")
    assert best(found)["energy"] == "slow"
    assert found.settings.set_index("setting").energy_j["slow"] == pytest.approx(2 * (100 + IDLE_W), rel=0.02)
    with pytest.raises(TracemergeError, match="no GPU or node energy for a region or kernel 'absent'"):
        tracemerge.compare("s", region="absent")


def test_intervals_hold_and_close_settings_tie():
    rng, truth = np.random.default_rng(1), {"a": 1000, "b": 1002, "c": 1100}
    rows = [
        (n, name, 10, joules * rng.normal(1, 0.01))
        for n in range(60)
        for name, joules in truth.items()
        for _ in range(4)
    ]
    pd.DataFrame(rows, columns=["series", "mode", "time_s", "energy_j"]).to_csv("runs.csv", index=False)
    found = tracemerge.compare("runs.csv")
    assert (
        0.9
        <= found.settings.setting.map(truth).between(found.settings.energy_low_j, found.settings.energy_high_j).mean()
        < 1
    )
    optima = found.optima[found.optima.objective == "energy"]
    assert np.mean([{row.best, *row.tied} == {"a", "b"} for row in optima.itertuples()]) >= 0.85


def test_a_node_s_energy_is_that_of_the_traced_time_however_long_it_was_recorded():
    for number, lead_s in enumerate((1, 30)):
        repetition(f"runs/{number}", number, tags={"lead": str(lead_s)})
        times = np.arange(-lead_s, 4, 0.1)
        watts = np.where(times < -0.5, 200, 800) + np.arange(len(times)) % 2
        unix_s = EPOCH_NS / 1e9 + 60 * number + times
        pd.DataFrame({"time_s": unix_s, "node_power_w": watts}).to_csv(f"runs/{number}/node.csv", index=False)
    runs = tracemerge.compare("runs").runs
    assert list(runs.node_j / runs.time_s) == pytest.approx([800, 800], rel=0.01)


def test_a_table_says_what_it_lacks():
    Path("t.csv").write_text("mhz,time_s,gpu_energy_j,node_energy_j\n1,2,30,50\n1,2,0,50\n2,1,20,40\n")
    assert "t.csv, line 3" in tracemerge.compare("t.csv").warnings[0].message
    with pytest.raises(TracemergeError, match="how many nodes"):
        tracemerge.compare("t.csv", per_node=True)


def test_a_run_or_a_table_that_is_given_twice_counts_once():
    recorded("runs", {"800": (2.0, 200), "1000": (1.5, 230)}, rounds=1)
    slow, fast = "runs/800-0-0.parquet", "runs/1000-0-0.parquet"
    result = tracemerge.merge(slow, output="slow.merged")
    found = tracemerge.compare(slow, fast, "slow.merged", result, result, Path(fast).absolute())
    assert (list(found.settings.runs), codes(found)) == ([1, 1], ["spread_unknown"])
    Path("table.csv").write_text("mhz,time_s,energy_j\n800,2,400\n1000,1.5,345\n")
    found = tracemerge.compare("table.csv", "table.csv", Path("table.csv").absolute())
    assert (list(found.settings.runs), codes(found)) == ([1, 1], ["spread_unknown"])
