import shutil
from pathlib import Path

import pandas as pd
import pytest

import tracemerge
from tests.support.reading import rows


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
    assert rows(found.optima, "scope", "objective", "best") == [
        ("node", "E·t", "1700"),
        ("node", "E·t²", "1700"),
        ("node", "energy", "900"),
    ]
    assert found.settings[["time_s", "energy_j"]].to_numpy().tolist() == [[130, 400_000], [100, 480_000]]
    assert "energy_end_node_1.txt" in found.warnings[0].message


def test_the_frontier_layout_gives_gpu_energy_between_the_counters(shared):
    export = shared / "samples/omnistat-generated/export/omnistat-rocm.gpu.csv"
    shutil.copy(export, frontier(1700, 120, 240_000))
    table = pd.read_csv(export, header=[0, 1, 2], index_col=0)["rocm_average_socket_power_watts"]
    loaded = table.loc["2026-12-22 09:00:31":"2026-12-22 09:02:29"].mean().sum() * 120
    found = tracemerge.compare("job").settings.set_index("scope")
    assert found.energy_j["gpu"] == pytest.approx(loaded, rel=0.01)
