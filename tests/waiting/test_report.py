"""What reports say of waiting."""

import json
from dataclasses import replace

import pandas as pd
import pytest

import tracemerge
from tests.support import browser, printed, ranks
from tests.support.files import Nsys
from tests.support.ranks import Job
from tracemerge.report import result as report


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("waiting")
    inputs = ranks.data_parallel(Job(4, {2: 0.3}, jitter=0.002)).write(folder / "job", ranks.torch, per_host=2)
    return tracemerge.merge(inputs, output=folder / "out", step="ProfilerStep#*", jobs=1)


def words(*arguments):
    return " ".join(printed(*arguments).split())


def test_the_slow_rank_is_named_once_and_not_called_cheaper(merged):
    said = words("report", merged.folder)
    assert "while they waited for one another. Of that, 100% goes back to rank 2 on node1." in said
    assert said.count("Rank 2 on node1 makes the others wait. It came last in 12 of its 12") == 1
    assert "the same kernels take 30% longer" in said
    assert "NCCL all_reduce 2 MiB" in said
    assert "Processes are unequal" not in said


def test_the_tables_are_stored(merged):
    summary = json.loads((merged.folder / "summary.json").read_text())
    assert [row["rank"] for row in summary["waiting"]] == [0, 1, 2, 3]
    loaded = tracemerge.load(merged.folder)
    pd.testing.assert_frame_equal(loaded.waiting, merged.waiting)
    pd.testing.assert_frame_equal(loaded.collectives, merged.collectives)


def test_one_traced_rank_gets_no_figure_but_a_remedy():
    inputs = ranks.data_parallel(Job(2, {1: 0.3})).write("job", ranks.torch, traced=lambda rank, step: rank == 0)
    assert "To tell how much, merge all ranks' traces of the same steps." in words("merge", inputs)


def test_a_process_with_two_gpus_and_no_power_has_a_row_for_each():
    trace = Nsys(3, gpus=(0, 1))
    for step in range(10):
        for gpu, arrival in enumerate((0.1, 0.15)):
            trace.kernel("work", step / 5, step / 5 + arrival, device=gpu)
            trace.kernel("ncclDevKernel_Generic", step / 5 + arrival, step / 5 + 0.19, device=gpu)
    said = words("merge", trace.write(), "-o", "out")
    rows = tracemerge.load("out").waiting
    assert rows.waited_s.tolist() == pytest.approx([0.5, 0], abs=1e-6)
    assert f"Process 4000 on node0 ({rows.gpu[1]}) makes the others wait" in said


def test_the_plot_and_the_page_keep_the_straggler_among_thousands(merged, tmp_path):
    rows = merged.waiting.iloc[[0] * 3000 + [2] + [0] * 1095].assign(rank=range(4096), pid=range(4096))
    large = replace(merged, waiting=rows.reset_index(drop=True))
    caused = report.plot(large, "waiting").axes[1].patches
    assert len(caused) == 128
    assert max(bar.get_height() for bar in caused) == merged.waiting.caused_j[2]

    (tmp_path / "page.html").write_text(report.page(large))
    with browser.chromium() as context:
        page = context.new_page()
        page.goto((tmp_path / "page.html").as_uri())
        assert page.locator("#caused-bars .straggler").get_attribute("data-tip").startswith("rank 3000 on node1")
        assert page.locator("#waited-bars rect").count() == page.locator("#caused-bars rect").count() > 100
