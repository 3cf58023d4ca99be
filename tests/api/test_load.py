import html
import json
import shutil
from dataclasses import fields
from pathlib import Path

import pandas as pd
import pytest

import tracemerge
from tests.support import codes
from tests.support.folders import files
from tests.support.programs import COOL_J, HOT_J, IDLE_J, STEPS, solver
from tests.support.results import STORED
from tracemerge import TracemergeError


@pytest.mark.parametrize("wanted", [slice(2), slice(1), slice(1, 2)], ids=["both", "trace", "recording"])
def test_a_result_reopens_whole(wanted):
    steps = {"step": "step", "skip": 1} if wanted == slice(2) else {}
    merged = tracemerge.merge(*solver()[wanted], output="out", work={"tokens": 10}, **steps)
    loaded = tracemerge.load("out")
    for field in fields(merged):
        first, second = getattr(merged, field.name), getattr(loaded, field.name)
        if not isinstance(first, pd.DataFrame):
            assert first == second
        elif len(first.columns):
            pd.testing.assert_frame_equal(first, second, obj=field.name)
    assert repr(loaded) == repr(merged)


def test_a_result_never_reads_the_files_of_another_that_took_its_folder():
    first = tracemerge.merge(*solver(), output="out")
    loaded = tracemerge.load("out")
    assert tracemerge.merge("node0.sqlite", "node0.parquet", output="out").id == first.id
    assert first.calls().energy_j.sum() == loaded.calls().energy_j.sum()  # as when a notebook's cell is run again

    second = tracemerge.merge(*solver(scale=2), output="out")  # the same names and times, with other power
    for stale in first, loaded:
        with pytest.raises(TracemergeError, match="no longer holds this result"):
            stale.calls()
    assert second.calls().query("kind == 'kernel'").energy_j.sum() == pytest.approx(second.kernels.energy_j.sum())
    first.save_paper("paper")
    assert not Path("paper/reproduce.sh").exists() and "out/" not in Path("paper/inputs.sha256").read_text()


def test_a_result_with_no_id_notices_that_it_was_replaced():
    shutil.copytree(STORED, "copy")
    old = tracemerge.load("copy")
    edited(start_unix_ns=old.start_ns + 1)
    with pytest.raises(TracemergeError, match="no longer holds this result"):
        old.calls()


def test_format_1_still_opens_and_prints():
    result = tracemerge.load(STORED)
    assert list(result.regions.path) == [("step",), ("step", "solve"), ("step", "halo")]
    assert list(result.kernels.energy_j) == pytest.approx([STEPS * HOT_J, STEPS * COOL_J], rel=0.01)
    assert result.per_unit.energy_j[0] == pytest.approx(HOT_J + COOL_J + IDLE_J, rel=0.01)
    assert len(result.calls(["name"])) == 5 * STEPS
    assert "solve" in repr(result) and "solve" in result.markdown() and "solve" in result._repr_html_()


def edited(**changes):
    path = Path("copy/summary.json")
    summary = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in summary.items() if value is not None}))


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda: edited(format=2, version="9.0"), r"format 2, written by tracemerge 9\.0.*Upgrade"),
        (lambda: edited(basis=None), "summary.json is incomplete"),
        (lambda: edited(kernels=[]), "kernels in copy does not match"),
        (lambda: Path("copy/summary.json").write_text("[]"), "not tracemerge's"),
        (lambda: Path("copy/summary.json").write_text('{"format": 1,'), "Cannot read copy/summary.json"),
        (lambda: Path("copy/parquet/steps.parquet").write_text("PAR1"), "Cannot read copy/parquet/steps.parquet"),
        (lambda: Path("copy/parquet/runs.parquet").unlink(), "runs.parquet: No such file"),
        (lambda: shutil.rmtree("copy"), "copy is not a result"),
    ],
)
def test_what_cannot_be_reopened_is_refused(damage, said):
    shutil.copytree(STORED, "copy")
    damage()
    with pytest.raises(TracemergeError, match=said):
        tracemerge.load("copy")


def test_keys_that_a_later_version_adds_are_ignored():
    shutil.copytree(STORED, "copy")
    edited(novelty=1, warnings=[{"code": "c", "message": "m", "novelty": 1}])
    assert codes(tracemerge.load("copy")) == ["c"]


def test_a_merge_without_a_folder_writes_nothing_and_shows_in_a_notebook():
    inputs = solver(hot='"></iframe><script>')
    before = files(".")
    result = tracemerge.merge(*inputs)
    assert files(".") == before
    shown = result._repr_html_()
    assert shown.count("<") == 2 and "solve" in html.unescape(shown)
    assert result.plot("kernels")._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(TracemergeError, match="output="):
        result.calls()
    with pytest.raises(TracemergeError, match="svg, pdf or png"):
        result.save_plots("plots", "gif")
