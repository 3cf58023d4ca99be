"""The learned prior on kernels' power, GPU metrics, and `tracemerge learn`."""

import json
import lzma
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import tracemerge
from benchmarks.accuracy import reference
from benchmarks.accuracy.score import H200
from benchmarks.programs.learn import CAPTURES, HELD_OUT, judge, replayed_watts, score_held_out
from benchmarks.programs.pack import unpack
from tests.support import DEMO, FIXTURES, printed, refusal, run
from tests.support.files import Nsys
from tests.support.replay_files import loop, write_power
from tests.support.trace_processor import parsed
from tracemerge.formats import prior as stored
from tracemerge.report import methods

LLAMA = FIXTURES / "replay"  # the prior has met no Llama
ONE_RUN = LLAMA / "run.sqlite.xz", LLAMA / "power.parquet"
H100 = "NVIDIA H100 80GB HBM3"
PRODUCT, ADD = "nvjet_sm90_tst_256x128_64x4_1x2_h_bz_coopA_NNT", "vectorized_elementwise_kernel[CUDAFunctor_add]"
SOFTMAX = "cunn_SoftMaxForward"
SHAPES = {PRODUCT: (132, 384), ADD: (40_000, 128), SOFTMAX: (16_000, 1024)}
USUAL = {PRODUCT: (950, 4e-4), ADD: (520, 1e-4), SOFTMAX: (540, 2e-4)}  # watts, and seconds for each launch


def capture(name):
    (folder,) = [one for one in CAPTURES if one.match(name)]
    return folder


def simulated(launches, watts, model=H100):
    """Merge a simulated run, and give each kernel's fitted watts, its true ones, and whether its bounds hold those."""
    trace = Nsys(launches[-1][2] + 0.9)
    for name, start, end in launches:
        trace.kernel(name, start, end, grid=SHAPES[name][0], block=SHAPES[name][1])
    rows = tracemerge.merge(trace.write(), write_power(launches, watts, clock_hz=1.98e9, model=model)).kernels
    rows = rows.set_index("name").assign(
        true_w=lambda rows: rows.index.map(dict(zip(np.array(launches)[:, 0], watts, strict=True)))
    )
    true_j = rows.true_w * rows.time_s
    return rows.assign(watts=rows.energy_j / rows.time_s, holds=(rows.low_j <= true_j) & (true_j <= rows.high_j))


def half_width(rows):
    return (rows.high_j - rows.low_j).sum() / 2 / rows.energy_j.sum()


@pytest.fixture(scope="module")
def one_run(tmp_path_factory):
    return tracemerge.merge(*ONE_RUN, output=tmp_path_factory.mktemp("one") / "out")


def test_one_run_of_a_real_model_agrees_with_its_replay(one_run):
    score = judge(one_run.kernels, replayed_watts(LLAMA)[1], added_w=0)
    assert score["error"] < 7 < 20 < score["by time"] and score["covered"] > 95 and score["half-width"] < 20
    assert one_run.kernels.energy_j.sum() == pytest.approx(tracemerge.merge(LLAMA).kernels.energy_j.sum(), rel=0.005)


def test_the_result_and_the_report_say_what_rests_on_the_prior(one_run):
    families = one_run.groups[one_run.groups.by == "family"].set_index("name")
    assert families.resolved_by["matmul"] == "prior" and one_run.regions.set_index("name").resolved_by["step"] == "run"
    assert one_run.sensors.prior_share[0] > 0.95
    for page in (printed("report", one_run.folder), (one_run.folder / "report.html").read_text()):
        assert "rests on the prior" in " ".join(page.split())
    assert "Gaussian-process prior" in methods.for_result(one_run)
    assert "prior" not in methods.for_result(tracemerge.merge(*DEMO))


def test_kernels_of_one_kind_share_their_errors(one_run):
    products = one_run.kernels[one_run.kernels.name.str.startswith("nvjet")]
    others = one_run.kernels[one_run.kernels.name.str.contains("elementwise_kernel")]
    family = one_run.groups.query("by == 'family' and name == 'elementwise'").sd_j.item()
    assert len(products) > 3 and family > np.linalg.norm(others.sd_j) / 2 and family < others.sd_j.sum()


def test_a_fast_loop_of_usual_kernels_is_split_by_their_kinds():
    rows = simulated(*loop(USUAL, 3000))
    assert rows.holds.all() and list(rows.watts) == pytest.approx(list(rows.true_w), rel=0.12)


@pytest.mark.parametrize("odd", [{PRODUCT: (250, 4e-4)}, {ADD: (150, 4e-4)}, {SOFTMAX: (1000, 9e-4)}])
def test_a_kernel_unlike_its_kind_keeps_honest_bounds_in_a_fast_loop(odd):
    assert simulated(*loop(USUAL | odd, 3000)).holds.all()


def test_a_kernel_unlike_its_kind_gets_its_true_figure_where_the_run_shows_it():
    """The product runs in stretches of its own. The other two always alternate, so the prior is still in use."""
    rng, kernels, names = np.random.default_rng(0), USUAL | {PRODUCT: (250, 4e-4)}, []
    for _ in range(50):
        names += [PRODUCT] * rng.integers(20, 120) + [ADD, SOFTMAX] * rng.integers(30, 300)
    watts, seconds = np.array([kernels[name] for name in names]).T
    ends = 1 + np.cumsum(seconds)
    rows = simulated(list(zip(names, ends - seconds, ends, strict=True)), watts)
    assert rows.watts[PRODUCT] == pytest.approx(250, rel=0.02) and rows.resolved_by[PRODUCT] == "run"
    assert rows.holds.all()


@pytest.mark.parametrize(("scenario", "is_shown"), [("regions_short", True), ("loop_fast", False)])
def test_real_kernels_under_the_names_of_other_kinds(scenario, is_shown):
    """One of them only waits, at 128 W, and is called a large matrix product. First calls draw less than later ones."""
    true_w = reference.alone(H200).watts[
        ["tensor_mma", "stream_copy", "int_hash", "fp32_chain", "fp64_chain", "latency_wait"]
    ]
    names = "attention_fwd", "elementwise_kernel", "radix_sort_kernel", "sgemm_128x128", "softmax_forward", PRODUCT
    alias = dict(zip(true_w.index, names, strict=True))
    trace, recording = reference.files(H200, scenario)
    Path("run.sqlite").write_bytes(lzma.decompress(trace.read_bytes()))
    with closing(sqlite3.connect("run.sqlite")) as database, database:
        database.executemany("update StringIds set value = replace(value, ?, ?)", alias.items())
    result = tracemerge.merge("run.sqlite", recording)
    rows = result.kernels.set_index("name").loc[list(names)]
    true_j = rows.time_s * true_w.rename(alias)
    assert (rows.low_j <= 1.02 * true_j[rows.index]).all() and (0.98 * true_j[rows.index] <= rows.high_j).all()
    if is_shown:
        assert rows.energy_j[PRODUCT] == pytest.approx(true_j[PRODUCT], rel=0.02) and set(rows.resolved_by) == {"run"}
    else:
        assert result.sensors.prior_share[0] > 0.9 and not rows.resolved[PRODUCT]


def test_on_a_gpu_that_it_has_not_met_the_bounds_are_wider():
    other = {PRODUCT: (420, 4e-4), ADD: (380, 1e-4), SOFTMAX: (260, 2e-4)}
    unmet = simulated(*loop(other, 3000), model="NVIDIA B200")
    assert unmet.holds.all() and half_width(unmet) > 1.3 * half_width(simulated(*loop(USUAL, 3000)))


@pytest.fixture(scope="module")
def sampled(tmp_path_factory):
    folder = unpack(capture("h100/gemma"), tmp_path_factory.mktemp("sampled") / "in", metrics=True)
    return folder, tracemerge.merge(folder / "run.sqlite", folder / "power.parquet", output=folder.parent / "out")


def test_gpu_metrics_say_what_bounds_each_kernel(sampled):
    kernels = sampled[1].kernels.set_index("name")
    product, add = kernels.loc[PRODUCT], kernels.loc[ADD]
    assert (product.bound_by, add.bound_by) == ("compute", "memory")
    assert product.activity_tensor > 0.9 > 0.1 > add.activity_tensor and add.activity_memory_bandwidth > 0.7
    assert product.core_clock_hz < add.core_clock_hz < 2e9
    assert "Bound by" in sampled[1].markdown()


def test_gpu_metrics_are_tracks_in_perfetto(sampled):
    with parsed(sampled[1].folder / "trace.pftrace") as query:
        (tensor,) = query(
            "select max(value) as peak, count(*) as points from counter join counter_track t on t.id = track_id "
            "where t.name = 'Tensor cores'"
        )
    assert 0.9 < tensor["peak"] <= 1 and tensor["points"] > 1000


def test_the_result_says_what_sampling_added_and_a_replay_allows_for_it(sampled, one_run):
    (sensor,) = sampled[1].sensors.itertuples()
    assert sensor.sampling_j / sensor.traced_s == pytest.approx(27, abs=1.5) and one_run.sensors.sampling_j[0] == 0
    assert "Sampling GPU metrics added about" in sampled[1].markdown()
    assert ["sampled GPU metrics" in methods.for_result(one) for one in (sampled[1], one_run)] == [True, False]
    folder = capture("h100/hydro")
    with_metrics, without = (tracemerge.merge(unpack(folder, Path(f"in{n}"), n)).sensors.iloc[0] for n in (1, 0))
    assert with_metrics.replayed_j == pytest.approx(with_metrics.replayed_measured_j, rel=0.025)
    assert without.replayed_j < 0.97 * with_metrics.replayed_j  # the same readings, with no sign of the sampling


def test_a_prior_is_learned_from_replays_alone_and_used():
    replays = [capture(f"h100/{name}") / "replay.parquet" for name in ("gemma", "bert", "compiled", "gpt2")]
    assert f"kernels on {H100}" in run("learn", *replays, "--alone", "-o", "own.parquet").stderr
    own = tracemerge.merge(*ONE_RUN, prior="own.parquet")
    assert judge(own.kernels, replayed_watts(LLAMA)[1], added_w=0)["error"] < 10
    assert "own.parquet" in own.about["merge"]["options"] and len(stored.read(Path("own.parquet")).samples) < 200
    assert "--force" in refusal("learn", *replays, "-o", "own.parquet")
    assert "holds no replay" in refusal("learn", ONE_RUN[1])


def test_a_prior_names_no_program_s_own_kernel():
    samples = stored.read(stored.SHIPPED).samples
    named = samples[~samples.routine.str.isdigit()].groupby("routine").run.nunique()
    assert len(named) > 20 and named.min() > 1 and not samples.routine.str.contains("price").any()


def test_a_stored_prior_opens_and_another_file_is_refused():
    assert tracemerge.merge(*ONE_RUN, prior=FIXTURES / "formats/prior-1.parquet").sensors.prior_share[0] > 0.95
    assert "is not a prior" in refusal("merge", *ONE_RUN, "--prior", ONE_RUN[1])
    table = pq.read_table(stored.SHIPPED)
    later = json.loads(table.schema.metadata[b"tracemerge.prior"]) | {"format": 2}
    pq.write_table(table.replace_schema_metadata({"tracemerge.prior": json.dumps(later)}), "later.parquet")
    assert "Upgrade" in refusal("merge", *ONE_RUN, "--prior", "later.parquet")


@pytest.mark.parametrize("program", ["neox", "neural_field"])
def test_programs_that_nothing_was_developed_on(program):
    score = score_held_out(HELD_OUT[0].with_name(program))
    assert score["error"] < min(9, score["by time"] / 2) and score["covered"] > 95
    assert score["resolved with the replay"] > 95
