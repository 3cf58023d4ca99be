"""Sweeps name the right setting, and every output says the same."""

import json
import re
import shutil
from dataclasses import replace
from html import unescape
from pathlib import Path

import pandas as pd
import pytest

import tracemerge
from tests.study.test_compare import recorded
from tests.support import FIXTURES, codes, printed, said
from tests.support.studies import run_of_steps
from tracemerge import TracemergeError
from tracemerge.formats import sweep
from tracemerge.report import compare
from tracemerge.report.render import canvas, plots
from tracemerge.report.render.text import as_text

BATCHES = {16: 0.2, 32: 0.3, 64: 0.7}  # a step's seconds, at 400 W
# By clock: the seconds and watts of a kernel that computes, and of one that waits for memory.
CLOCKS = {900: ((0.4, 250), (0.2, 200)), 1300: ((0.25, 320), (0.2, 260)), 1700: ((0.2, 500), (0.2, 380))}


def batches(folder="s", tag="batch", samples=None, **plan):
    for number, (batch, seconds) in enumerate(BATCHES.items()):
        steps = [[("forward", "gemm", seconds, 400)]] * (samples // batch if samples else 3)
        run_of_steps(f"{folder}/{batch}", number, steps, tags={tag: str(batch)})
    if plan:
        plan = sweep.SweepPlan(["train"], tag, list(map(str, BATCHES)), **plan)
        sweep.save(sweep.SweepRecord(plan, ".", []), Path(folder))
    return folder


def clocks(rounds=1, **options):
    for number, (mhz, (gemm, copy)) in enumerate([*CLOCKS.items()] * rounds):
        step = (("solve", "gemm", *gemm), ("halo", "pack", *copy))
        run_of_steps(f"s/{number}", number, [step] * 3, tags={"mhz": str(mhz)}, **options)
    return "s"


def table(path, setting, settings):
    """Three runs of each setting, which is given as seconds and joules."""
    rows = [(name, s * k, j * k) for name, (s, j) in settings.items() for k in (0.99, 1, 1.01)]
    pd.DataFrame(rows, columns=[setting, "time_s", "energy_j"]).to_csv(path, index=False)
    return path


def least(found, scope="gpu"):
    return found.optima.query("objective == 'energy' and scope == @scope").best.item()


def drawn(found, name):
    figure = canvas.new_figure(5.5, 3.7)
    (plot,) = [plot for plot in compare.describe(found).blocks(compare.Plot) if plot.name == name]
    rows = plots.draw(plot, figure)
    figure.draw_without_rendering()
    return figure, rows


def test_a_sweeps_own_options_hold_until_they_are_overridden():
    batches(per="samples", step="step", skip=1, work={"samples": "{batch}"}, max_slowdown=50)
    found = tracemerge.compare("s")
    assert (found.per, found.max_slowdown, least(found)) == ("samples", 50, "32")
    assert list(found.settings.energy_j) == pytest.approx([5, 3.75, 4.375], rel=0.01)
    assert tracemerge.compare("s", max_slowdown=5).max_slowdown == 5
    assert tracemerge.compare("s", per="run").optima.best.isna().all()
    batches("t", per="step", step="step")
    with pytest.raises(TracemergeError, match=r"different --.*Give the one to use"):
        tracemerge.compare("s", "t")


def test_a_stored_sweep_of_format_3_keeps_its_scope():
    shutil.copy(FIXTURES / "formats" / "sweep-3.json", Path(clocks(rest_w=2000), sweep.FILE))
    found = tracemerge.compare("s")
    assert (set(found.optima.scope), least(found, "node")) == ({"node"}, "1700")


def test_a_region_per_step_is_without_its_warm_up():
    for number, (mode, first_s, later_s) in enumerate([("compiled", 1.5, 0.2), ("eager", 0.3, 0.3)]):
        steps = [[("solve", "gemm", s, 400), ("halo", "pack", 0.1, 200)] for s in (first_s, *[later_s] * 3)]
        run_of_steps(f"s/{mode}", number, steps, tags={"mode": mode}, rest_w=100)
    for region in ("solve", "gemm"):
        found = tracemerge.compare("s", region=region, per="step", skip=1)
        gpus = found.settings.query("scope == 'gpu'")
        assert least(found) == "compiled" and [*gpus.energy_j, *gpus.time_s] == pytest.approx(
            [80, 120, 0.2, 0.3], rel=0.01
        )
    nodes = tracemerge.compare("s", region="solve", per="step", skip=1, scope="node").settings
    assert list(nodes.energy_j) == pytest.approx([100, 150], rel=0.05)


def test_a_kokkos_kernel_is_compared_as_a_region(shared):
    run = tracemerge.merge(shared / "corpus/stand-ins/two-dies.parquet")
    later = replace(run, start_ns=run.start_ns + 10**12, end_ns=run.end_ns + 10**12, id="later")
    runs = [replace(one, about={**run.about, "tags": {"mhz": mhz}}) for one, mhz in ((run, "900"), (later, "1700"))]
    assert list(tracemerge.compare(*runs, region="hot").settings.energy_j) == pytest.approx([2799] * 2, rel=0.02)


@pytest.mark.parametrize(("tag", "samples"), [("batch", None), ("n", 128)])
def test_batch_sizes_are_not_compared_per_step(tag, samples):
    batches(tag=tag, samples=samples)
    for options in ({"step": "step"}, {"per": "step"}):
        found = tracemerge.compare("s", **options)
        (message,) = said(found, "unlike_runs")
        assert f"--work 'samples={{{tag}}}' --per samples" in message and "--per step" not in message
        assert found.optima.best.isna().all()


def test_settings_on_different_gpus_tie_within_the_gain_error():
    for folder, gpus in (("same", (0, 0)), ("apart", (0, 1))):
        for number, (gpu, watts) in enumerate(zip(gpus, (400, 416), strict=True)):
            steps = [[("solve", "gemm", 1, watts)]] * 3
            run_of_steps(f"{folder}/{number}", number, steps, gpu=gpu, tags={"mode": str(number)})
    same, apart = tracemerge.compare("same"), tracemerge.compare("apart")
    assert (same.optima.tied[0], apart.optima.tied[0], "different_sensors" in codes(apart)) == ([], ["1"], True)


def test_each_kernel_and_region_gets_its_own_best_clock():
    found = tracemerge.compare(clocks(), per="step")
    parts = found.parts.set_index(found.parts.path.str[-1])
    assert least(found) == "1300" and dict(parts.best[["gemm", "pack", "halo"]]) == {
        "gemm": "1300",
        "pack": "900",
        "halo": "900",
    }
    assert parts.low_j["pack"] < 0.2 * 60 < parts.high_j["pack"] and parts.saving_j["gemm"] == 0
    assert list(parts.index[parts.counts]) == ["halo", "pack"]
    assert re.search(
        r"own for 1 kernel \(“pack” at 900 MHz\) would save 1[12].* per step \(9\.\d%\) over 1300 MHz",
        as_text(compare.describe(found), 500),
    )


def test_the_first_line_says_when_the_node_wants_another_clock():
    shown = printed("compare", clocks(rest_w=2000), "--per", "step")
    assert shown.startswith("The best clock per step: the GPUs use least at 1300 MHz, but the whole node at 1700 MHz")
    assert set(tracemerge.compare("s", scope="node").optima.scope) == {"node"}


def test_clocks_beside_caps_keep_their_units():
    both = (
        table("c.csv", "mhz", {900: (12, 900), 1500: (10, 1000)}),
        table("p.csv", "cap_w", {300: (13, 800), 700: (10, 990)}),
    )
    found = tracemerge.compare(*both, baseline="mhz=900")
    shown = as_text(compare.describe(found), 500)
    assert "The best clock or power cap" in shown and "least energy at 300 W" in shown and "300 MHz" not in shown
    assert list(found.settings.setting[found.settings.baseline]) == ["900", "700"]
    assert [axes.get_xlabel() for axes in drawn(found, "energy")[0].axes] == ["Clock (MHz)", "Power cap (W)"]
    assert {label.get_text() for label in drawn(found, "pareto")[0].axes[0].texts} == {
        "900 MHz",
        "1500 MHz",
        "300 W",
        "700 W",
    }


def test_every_pareto_label_has_a_line_to_its_own_point():
    settings = {16: (10.4, 905), 32: (10.2, 900), 64: (10.1, 903), 128: (10, 1000), 8: (14, 1200)}
    figure, rows = drawn(tracemerge.compare(table("b.csv", "batch", settings)), "pareto")
    axes = figure.axes[0]
    ends = [axes.transData.transform(line.get_xydata()) for line in axes.lines if line.get_linewidth() == 0.5]
    assert len(axes.texts) == len(ends) == len(settings)
    for label in axes.texts:
        point, box = axes.transData.transform(settings[int(label.get_text().split()[1])]), label.get_window_extent()
        assert any(abs(line - point).sum(axis=1).min() < 1 and box.padded(4).count_contains(line) for line in ends)
    assert dict(zip(rows.setting, rows.marked, strict=True))["64"] == "Tied for least energy"


def many_ties():
    return [table("t.csv", "mhz", {900 + 50 * n: (12 - n / 5, 900 + n / 2 + 100 * (n > 9)) for n in range(12)})]


def two_settings():
    rows = [(m, c, s * k, j * k) for m, c, s, j in GRID for k in (0.99, 1, 1.01)]
    pd.DataFrame(rows, columns=["mhz", "cap_w", "time_s", "energy_j"]).to_csv("t.csv", index=False)
    return ["t.csv"]


def per_node():
    recorded("s", {"800": (2.0, 200), "1000": (1.74, 230), "1200": (1.7, 300)}, rounds=2, hosts=2)
    return ["s", "--per-node"]


GRID = [(900, 300, 12, 700), (900, 500, 11, 702), (1200, 300, 10.4, 800), (1200, 500, 10, 950)]
STUDIES = {
    "many ties": many_ties,
    "two settings": two_settings,
    "per node": per_node,
    "clocks and caps": lambda: [*many_ties(), table("p.csv", "cap_w", {300: (13, 800), 700: (10, 990)})],
    "per sample": lambda: [batches(per="samples", step="step", work={"samples": "{batch}"})],
    "a region of GPU and node": lambda: [clocks(rest_w=500), "--region", "solve", "--per", "step"],
}


def words_of(path):
    """The text of a page or of LaTeX, with plain signs and single spaces."""
    text = Path(path).read_text()
    text = unescape(re.sub(r"<(script|style).*?</\1>|<[^>]*>", "", text, flags=re.S)) if path.endswith("html") else text
    for written, plain in {
        r"\,": " ",
        r"$\pm$": "±",
        r"\%": "%",
        "~": " ",
        "$-$": "-",
        "−": "-",
        "``": "“",
        "''": "”",
    }.items():
        text = text.replace(written, plain)
    return " ".join(text.split())


@pytest.mark.parametrize("kind", STUDIES)
def test_every_output_of_a_comparison_has_the_same_winner_ties_and_figures(kind):
    terminal = printed("compare", *STUDIES[kind](), "--max-slowdown", 10, "-o", "out", "--paper", "paper")
    stated = json.loads(Path("out/compare.json").read_text())
    settings, groups = (
        pd.DataFrame(stated["settings"]),
        [row for row in stated["optima"] if row["objective"] == "energy"],
    )
    for number, optimum in enumerate(groups, 1):
        own = settings.query("series == @optimum['series'] and scope == @optimum['scope']").set_index("setting")
        by, best = own.by.iloc[0], own.loc[optimum["best"]]
        paper = f"paper/settings-{number}-table.tex" if len(groups) > 1 else "paper/settings-table.tex"
        for words in (" ".join(terminal.split()), words_of("out/compare.html"), words_of(paper)):
            name = re.escape(compare.setting_name(by, optimum["best"]))
            findings = re.findall(
                rf"east energy at “?{name}”? \(([\d,.]+) ± ([\d,.]+) J(.*?) in .*?\)(.*?)(?:;|\.(?!\d))", words
            )
            ((_, _, unit, ties),) = [
                one for one in findings if abs(float(one[0].replace(",", "")) - best.energy_j) < 0.01 * best.energy_j
            ]
            assert [s for s in own.index if re.search(rf"\b{compare.setting_name(by, s)}", ties)] == optimum["tied"]
            assert ("per node" in unit, f"per {stated['per']}" in unit) == (stated["per_node"], bool(stated["per"]))
        for path in (f"{folder}/{plot}.csv" for folder in ("out", "paper") for plot in ("energy", "pareto")):
            rows = pd.read_csv(path, dtype={"setting": str}, keep_default_na=False)
            rows = rows.query("series == @optimum['series'] and scope == @optimum['scope']").set_index("setting")
            assert dict(rows.energy_j) == pytest.approx(dict(own.energy_j))
            marks = {"Least energy": [optimum["best"]], "Tied for least": optimum["tied"]}
            marks |= {"Best within": [optimum["best_within_slowdown"]], "Tied within": optimum["tied_within_slowdown"]}
            assert {mark: list(rows.index[rows.marked.str.contains(mark)]) for mark in marks} == marks
            assert rows.per.str.contains("node").all() == stated["per_node"]
    assert kind != "many ties" or len(groups[0]["tied"]) == 9
    assert ("Energy per node (J)" in Path("out/energy.svg").read_text()) == stated["per_node"]
    assert "Limit of 10% slowdown" in Path("out/pareto.svg").read_text()


def test_every_output_of_a_diff_has_the_same_verdict_and_figures():
    clocks(rounds=2, rest_w=500)
    terminal = printed("diff", "s/[25]", "s/[03]", "--per", "step", "-o", "out", "--paper", "paper")
    rows = pd.DataFrame(json.loads(Path("out/diff.json").read_text())["rows"])
    assert list(rows.verdict[:2]) == ["less", "more"]
    for words in (" ".join(terminal.split()), words_of("out/diff.html"), words_of("paper/total-table.tex")):
        shown = [float(one) for one in re.findall(r"([-+][\d.]+) ± [\d.]+%", words)[:2]]
        assert shown == pytest.approx(list(rows.change_percent[:2]), abs=0.5)
    assert list(pd.read_csv("out/diff.csv").change_j) == pytest.approx(list(rows.change_j))
    plotted = pd.read_csv("paper/kernels.csv").set_index("path").change_j
    assert dict(plotted[["gemm", "pack"]]) == pytest.approx(dict(rows.set_index("name").change_j[["gemm", "pack"]]))
