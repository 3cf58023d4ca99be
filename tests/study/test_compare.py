import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tracemerge
from tests.support import run
from tests.support.files import EPOCH_NS, write_recording
from tests.support.perfetto_ui import chromium
from tests.support.programs import program
from tests.support.simulation import IDLE_W
from tracemerge import TracemergeError

SETTINGS = {"800": (10.0, 200), "1000": (8.0, 230), "1200": (7.0, 290), "1400": (6.9, 350)}  # seconds, watts


def best(found, scope="gpu"):
    optima = found.optima[found.optima.scope == scope]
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
    printed = run("compare", *(shared / "samples/frequency-sweep").iterdir(), "--json").stdout
    optima = {row["objective"]: row["best"] for row in json.loads(printed)["optima"]}
    assert optima == {"energy": "900", "E·t": "1100", "E·t²": "1200"}


def test_tagged_recordings_run_through_to_their_plots(tmp_path):
    recorded("sweep")
    recorded("sweep", {"900": (1.0, 100)}, rounds=1, exit_code=139)
    done = run("compare", "sweep", "--max-slowdown", 5)
    assert "least energy at 1000" in done.stdout
    assert "Within 5% of the baseline's time: 1200" in done.stdout
    assert "exit status 139" in done.stdout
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
    program("s/slow", 0, solve_s=0.4, solve_w=100, wait_s=1, tags={"mode": "slow"})
    program("s/fast", 1, solve_s=0.3, solve_w=300, wait_s=0.1, tags={"mode": "fast"})
    assert best(tracemerge.compare("s"))["energy"] == "fast"
    found = tracemerge.compare("s", region="solve", baseline="mode=slow")
    assert best(found)["energy"] == "slow"
    assert found.settings.set_index("setting").energy_j["slow"] == pytest.approx(2 * (100 + IDLE_W), rel=0.02)
    with pytest.raises(TracemergeError, match="no GPU or node energy for a region 'absent'"):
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


@pytest.mark.parametrize(
    "table",
    [
        "cap,time_s,energy_j\n900,2.5,1800\n1000,2,2700\n",
        "\ufeffA title\r\n\r\nCap;Time (ms);Energy [kJ]\r\n900;2500;1,8\r\n1000;2000;2,7\r\n",
        "cap\tduration_s\tgpu_energy_wh\tcpu_energy_j\n900.0\t2.5\t0.5\t7\n1000\t2\t0.75\t7\n1100\t\t\t\n",
        "cap,time_s,energy_j,remarks\n-,s,-,\n900,2.5,1800,fine\n1000,2,2700,fine\n",
    ],
)
def test_tables_in_any_spelling(table, tmp_path):
    (tmp_path / "t.csv").write_bytes(table.encode())
    settings = tracemerge.compare("t.csv").settings
    assert settings[["setting", "time_s", "energy_j"]].to_numpy().tolist() == [["900", 2.5, 1800], ["1000", 2, 2700]]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("cap,time_s,energy\n1,2,3\n", "'energy' has no unit"),
        ("cap,size,time_s,energy_j\n1,1,2,3\n", "--by which column"),
        ("cap,time_s,energy_j,total_energy_j\n1,2,3,4\n", "could each be the gpu energy"),
        ("cap;time_s;energy_j\n900;2,5;9\n1.200;2,1;8\n", "'1.200' .* decimals or thousands"),
        ("a,b\n1,2\n", "neither a recording nor a table"),
    ],
)
def test_an_ambiguous_table_is_refused(table, message, tmp_path):
    (tmp_path / "t.csv").write_text(table)
    with pytest.raises(TracemergeError, match=message):
        tracemerge.compare("t.csv")


def test_a_settings_suffix_is_part_of_it(tmp_path):
    (tmp_path / "t.csv").write_text("size,time_s,energy_j\n1,2,3\n1k,4,5\n")
    assert list(tracemerge.compare("t.csv").settings.setting) == ["1", "1k"]


def frontier(mhz, seconds, joules, start_s=1797930030):
    folder = Path(f"job/maxsclk_{mhz}")
    folder.mkdir(parents=True)
    for edge, passed, used in (("start", 0, 0), ("end", seconds, joules)):
        (folder / f"time_{edge}.txt").write_text(f"2026-12-22 04:{passed // 60:02}:{passed % 60:02}.123456789\n")
        for node in range(2):
            line = f"{4709337659 + node + used} J {(start_s + passed) * 10**6} us\n"
            (folder / f"energy_{edge}_node_{node}.txt").write_text(line)
    return folder


def test_the_frontier_layout_gives_node_energy():
    frontier(900, 130, 200_000), frontier(1700, 100, 240_000)
    (frontier(1300, 110, 1) / "energy_end_node_1.txt").unlink()
    found = tracemerge.compare("job")
    assert best(found, "node") == {"energy": "900", "E·t": "1700", "E·t²": "1700"}
    assert found.settings[["time_s", "energy_j"]].to_numpy().tolist() == [[130, 400_000], [100, 480_000]]
    assert "energy_end_node_1.txt" in found.warnings[0].message


def test_the_frontier_layout_gives_gpu_energy_between_the_counters(shared):
    export = shared / "samples/omnistat-generated/export/omnistat-rocm.gpu.csv"
    shutil.copy(export, frontier(1700, 120, 240_000))
    table = pd.read_csv(export, header=[0, 1, 2], index_col=0)["rocm_average_socket_power_watts"]
    loaded = table.loc["2026-12-22 09:00:31":"2026-12-22 09:02:29"].mean().sum() * 120
    found = tracemerge.compare("job").settings.set_index("scope")
    assert found.energy_j["gpu"] == pytest.approx(loaded, rel=0.01)
