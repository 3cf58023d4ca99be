"""What the pages of diff and compare lead with, and their plots."""

import json
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tracemerge
from tests.support import printed
from tests.support.browser import barriers, chromium
from tests.support.files import EPOCH_NS, Nsys, ns, write_recording
from tracemerge.export.summary import comparison_json
from tracemerge.report.compare import describe
from tracemerge.report.render import canvas
from tracemerge.report.render.text import markdown


def marked(folder, number, outer, solve_s, **about):
    """At 200 W, the region `outer` holds 1 s of `load` and then `solve`."""
    Path(folder).mkdir()
    epoch, end = EPOCH_NS + number * 10**11, 2 + solve_s
    Nsys(end, epoch_ns=epoch).range(outer, 1, end).range("load", 1, 2).range("solve", 2, end).write(
        f"{folder}/m.sqlite"
    )
    times = np.arange(0, end + 1, 0.02)
    series = {(0, "power_sample"): (times, 200 + np.random.default_rng(number).normal(0, 0.5, len(times)))}
    write_recording(series, f"{folder}/p.parquet", epoch_ns=epoch, runs=[[epoch + ns(1), epoch + ns(end)]], **about)
    return folder


def table(settings, spread=0.01):
    """Three runs of each setting, which is given as (seconds, joules)."""
    rows = [(name, s * k, j * k) for name, (s, j) in settings.items() for k in (1 - spread, 1, 1 + spread)]
    pd.DataFrame(rows, columns=["mhz", "time_s", "energy_j"]).to_csv("runs.csv", index=False)
    return "runs.csv"


@pytest.fixture
def drawn(monkeypatch):
    """The plots' axes, by name, as they would be saved."""
    found = {}

    def keep(figure, path, warnings):
        path.touch()
        if path.stem not in found:
            figure.draw_without_rendering()
            found[path.stem] = figure.axes[0]

    monkeypatch.setattr(canvas, "save", keep)
    return found


def test_a_diff_leads_with_the_largest_change_beneath_a_renamed_region_and_with_its_doubts():
    doubt = [{"code": "throttled", "message": "It fell silent."}]
    found = tracemerge.diff(marked("a", 0, "v1", 9), marked("b", 1, "v2", 4, warnings=doubt), output="out")
    regions = found.rows[(found.rows.scope == "region") & (found.rows.name != "(remainder)")]
    assert list(regions.path) == [("v1",), ("v1", "solve"), ("v1", "load")]
    assert list(regions.change_j) == pytest.approx([-1000, -1000, 0], abs=1)
    with chromium() as browser:
        page = browser.new_page()
        page.goto(Path("out/diff.html").absolute().as_uri())
        first = page.inner_text("#overview")
        for words in ("changed most is “v1 > solve”: -1,000 J", "It fell silent", "Change J", "“v2” is compared as"):
            assert words in first
        links = [link.get_attribute("href") for link in page.locator("footer a").all()]
        assert links == ["diff.csv", "diff.json", "diff.md"]
        assert not barriers(page)


def test_the_pick_within_the_slowdown_comes_first_with_its_ties_and_is_marked(drawn):
    settings = {"default": (10, 1000), "1400": (10.2, 902), "900": (14, 700), "1200": (10.3, 900)}
    found = tracemerge.compare(table(settings), max_slowdown=5, output="out")
    assert list(found.settings.setting) == ["900", "1200", "1400", "default"]
    first = str(describe(found).sections[0].blocks[0])
    assert "within 5% of the baseline's time at 1200 MHz (" in first and first.endswith("tied with 1400 MHz.")
    for name, point in {"time": (1, 10.3), "energy": (1, 900), "pareto": (10.3, 900)}.items():
        (mark,) = [one for one in drawn[name].collections if one.get_label() == "Best within 5% slowdown"]
        assert list(mark.get_offsets()[0]) == pytest.approx(point)


def test_a_long_sweep_shows_its_pick_and_no_label_overprints(drawn):
    settings = {str(600 + 15 * n): (10 + 400 / (n + 5), 500 + n * n / 10) for n in range(80)} | {"default": (14, 1200)}
    found = tracemerge.compare(table(settings), max_slowdown=20, output="out")
    with chromium(width=380) as browser:
        page = browser.new_page()
        page.goto(Path("out/compare.html").absolute().as_uri())
        pick = page.locator("tbody tr:visible", has_text="1410").all_inner_texts()
        assert "within 20%" in pick[0] and found.optima.best_within_slowdown[0] == "1410"
        assert not barriers(page)
    boxes = [name.get_window_extent() for name in drawn["pareto"].texts]
    assert len(boxes) > 5 and not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    ticks = [name.get_text() for name in drawn["energy"].get_xticklabels()]
    assert "default" in ticks and len(ticks) <= 16


def test_a_lopsided_interval_is_given_by_its_ends():
    found = tracemerge.compare(table({"1": (20, 2000), "2": (10, 1000)}, spread=0.3))
    row = json.loads(comparison_json(found))["settings"][0]
    low, high = (100 * (row[f"energy_ratio_{end}"] - 1) for end in ("low", "high"))
    assert high - 100 > 1.5 * (100 - low)
    assert f"+100% ({low:+.0f} to {high:+.0f})" in markdown(describe(found))


def test_two_settings_are_compared_together_and_mapped(drawn):
    grid = dict(zip(product(("900", "1200"), ("300", "default")), (4, 3, 2.5, 2), strict=True))
    watts = dict(zip(grid, (100, 110, 170, 250), strict=True))
    Path("s").mkdir()
    for number, ((mhz, cap), seconds) in enumerate(grid.items()):
        epoch, series = EPOCH_NS + number * 10**11, {(0, "power"): (np.arange(0, 5, 0.05), watts[mhz, cap])}
        about = {"tags": {"mhz": mhz, "cap_w": cap}, "runs": [[epoch, epoch + ns(seconds)]]}
        write_recording(series, f"s/{number}.parquet", epoch_ns=epoch, **about)
    halved = ("--work", "jobs=2", "--per", "jobs")
    shown = printed("compare", "s", "--max-slowdown", 30, "--baseline", "mhz=1200,cap_w=default", *halved, "-o", "out")
    assert "least energy at “900 MHz, power cap default”" in shown and "time at “1200 MHz, 300 W”" in shown
    with chromium() as browser:
        page = browser.new_page()
        page.goto(Path("out/compare.html").absolute().as_uri())
        assert not barriers(page)
    cells = drawn["map"].collections[0].get_array()
    assert np.asarray(cells) == pytest.approx(np.array([[400, 425], [330, 500]]) / 2, rel=0.01)
    assert list(tracemerge.compare("s", by="mhz").settings.series.unique()) == ["s cap_w=300", "s cap_w=default"]
