import subprocess
import sys
from contextlib import chdir
from io import BytesIO
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import tracemerge
from tests.support import FIXTURES, environment
from tests.support.files import Nsys
from tests.support.programs import HOSTILE, training
from tracemerge.report.render.canvas import save


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("run")):
        files = *training(extra=HOSTILE, steps=4), *training("node1", 1, solve_s=0.4, steps=4)
        return tracemerge.merge(*files, step="step", skip=1)


@pytest.mark.parametrize(
    "name",
    ["timeline", "regions", "kernels", "families", "flame", "power", "ranks", "steps", "concurrency", "requests"],
)
def test_every_plot_draws_though_names_look_like_formulas(result, name):
    if name in ("concurrency", "requests"):  # which only a server has
        result = tracemerge.merge(FIXTURES / "serving/power.parquet", FIXTURES / "serving/bench.json.xz")
    figure = result.plot(name)
    figure.savefig(saved := BytesIO(), format="svg")
    assert b"<svg" in saved.getvalue() and figure.axes[0].has_data()
    assert figure.canvas.manager is None  # pyplot does not hold it


def test_bars_are_the_figures_and_save_in_every_format(result):
    figure = result.plot("kernels")
    (axes,) = figure.axes
    bars = sorted(axes.patches, key=lambda bar: bar.get_y())
    assert [bar.get_width() for bar in bars] == pytest.approx(list(result.kernels.energy_j))
    assert [label.get_text() for label in axes.get_yticklabels()] == list(result.kernels.name)
    whiskers = np.array(axes.collections[0].get_segments())[:, :, 0]
    assert whiskers == pytest.approx(result.kernels[["low_j", "high_j"]].to_numpy())
    for form, magic in (("pdf", b"%PDF"), ("png", b"\x89PNG")):
        figure.savefig(saved := BytesIO(), format=form)
        assert saved.getvalue().startswith(magic)


def test_a_plot_with_no_figures_is_refused():
    trace, recording = (tracemerge.merge(file) for file in training(steps=2))
    assert (trace.plots, recording.plots) == (["timeline", "flame"], ["timeline"])
    for alone in (trace, recording):
        assert all(alone.plot(name).axes[0].has_data() for name in alone.plots)
    with pytest.raises(tracemerge.TracemergeError, match=r"nothing to draw .* Choose from: timeline\."):
        recording.plot("kernels")


def test_a_merge_loads_neither_matplotlib_nor_the_paper_nor_the_reports_of_studies():
    code = "import sys, tracemerge; repr(tracemerge.merge(*sys.argv[1:], output='out')); print(*sys.modules)"
    command = [sys.executable, "-c", code, *training(steps=1)]
    loaded = set(subprocess.check_output(command, env=environment(), text=True).split())
    reports = {f"tracemerge.report.{name}" for name in ("paper", "diff", "compare", "render.latex")}
    assert "tracemerge.report.result" in loaded and not loaded & {"matplotlib", "tracemerge.study", *reports}


@pytest.mark.filterwarnings("error")
def test_a_name_in_any_script_is_saved_as_text_without_complaint():
    named = tracemerge.merge(*training(steps=2), rename={"step": "訓練ステップ"})
    save(named.plot("regions"), Path("regions.pdf"), ())
    save(named.plot("regions"), Path("regions.svg"), ())
    assert "訓練ステップ" in [text.text for text in ElementTree.parse("regions.svg").iterfind(".//{*}text")]


def test_a_trace_of_no_length_can_be_plotted():
    assert tracemerge.merge(Nsys(3).range("r", 1, 1).write()).plot().axes
