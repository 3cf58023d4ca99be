"""Who waits for whom, in simulated jobs whose truth is exact. `benchmarks.waiting` scores many more of them."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tracemerge
from tests.support import ranks
from tests.support.ranks import Job
from tracemerge.savings import parameters
from tracemerge.waiting import summary

BARE = partial(ranks.torch, notes=())
NUMBERED = partial(ranks.torch, notes=("group", "number"))


@pytest.fixture(autouse=True)
def no_sample_of_the_schedule(monkeypatch):
    """Only other advice and whatif need that, and it takes a quarter of the time."""
    monkeypatch.setattr(parameters, "SAMPLED_HOSTS", 0)


def merged(job, trace=ranks.torch, step=None, **options):
    options = {"per_host": 4, "clock_error_s": 3, "drift": 2e-5} | options
    return tracemerge.merge(job.write("job", trace, **options), jobs=1, step=step)


def named(result):
    return set(result.waiting["rank"][result.waiting.is_straggler])


def blame(result):
    rows = result.waiting.set_index("rank")
    return rows.caused_j / rows.caused_j.sum()


def assert_waited(result, truth, within=0.1):
    rows = result.waiting
    assert rows.waited_j.sum() == pytest.approx(truth.waited_j.sum(), rel=within)
    assert rows.waited_low_j.sum() <= truth.waited_j.sum() <= rows.waited_high_j.sum()
    assert rows.caused_j.sum() == pytest.approx(rows.waited_j.sum(), rel=0.01)


@pytest.mark.parametrize(
    ("cause", "evidence"),
    [
        ("lower_clock", "1,523 MHz, against 1,980"),
        ("more_work", "30% more work"),
        ("late_host", "waits for its host 20% of the time"),
    ],
)
def test_a_straggler_is_named_with_its_cause_and_the_saving_comes_true(cause, evidence):
    job = ranks.data_parallel(Job(4, {3: 0.3}, cause, jitter=0.002))
    result = merged(job, step="ProfilerStep#*")
    assert_waited(result, job.truth())
    assert named(result) == {3}
    assert blame(result)[3] > 0.99

    mended = ranks.data_parallel(Job(4, dict.fromkeys(range(4), 0.075) if cause == "more_work" else {}, cause, 0.002))
    saved_j = (job.truth().drawn_j.sum() - mended.truth().drawn_j.sum()) / 12
    (advice,) = result.advice[result.advice.code == "straggler"].itertuples()
    assert advice.cause == result.waiting.cause[3] == cause
    assert advice.seen.startswith("Rank 3 on node0 makes the others wait. It came last in 12 of its 12")
    assert evidence in advice.seen
    assert advice.saving_j == pytest.approx(saved_j, rel=0.15)
    assert advice.low_j < saved_j < advice.high_j
    assert advice.saving_s == pytest.approx((job.now.max() - mended.now.max()) / 12, rel=0.1)

    (collective,) = result.collectives.itertuples()
    assert (collective.kind, collective.up_to_bytes, collective.calls) == ("all_reduce", 2**21, 48)
    assert collective.transfer_j == pytest.approx(48 * 0.02 * (ranks.IDLE_W + ranks.TRANSFER_W), rel=0.1)


@pytest.mark.parametrize("slow", [lambda step: {step % 4: 0.3}, lambda step: {1: 8.0 * (step == 5)}])
def test_a_straggler_that_moves_and_one_stall_name_nobody(slow):
    job = ranks.data_parallel(Job(4, slow, jitter=0.05))
    result = merged(job)
    assert_waited(result, job.truth(), within=0.25)
    assert not named(result)
    assert "straggler" not in set(result.advice.code)


def test_the_ranks_of_a_slow_host_are_named_together():
    result = merged(ranks.data_parallel(Job(6, {4: 0.3, 5: 0.3})))
    assert named(result) == {4, 5}
    assert "About as slow is rank" in result.advice.seen[result.advice.code == "straggler"].item()


def test_waiting_beside_compute_costs_nothing():
    job = ranks.overlapped(Job(4, {1: 0.3}))
    result = merged(job, NUMBERED)
    assert_waited(result, job.truth())
    assert named(result) == {1}
    calls = pd.DataFrame(job.rows).dropna(subset="released")
    assert result.waiting.waited_s.sum() < 0.6 * (calls.released - calls.start).sum()


def test_ranks_that_a_straggler_holds_up_are_not_blamed_in_other_groups():
    """Rank 4 shares a tensor with rank 5, so it is as late for its replica and for the next stage."""
    job = ranks.three_ways(Job(8, {5: 0.4}), steps=6, stages=2, batches=3, layers=1)
    result = merged(job, ranks.nsys)
    assert_waited(result, job.truth())
    assert named(result) == {5}
    assert blame(result)[5] > 3 * blame(result)[4]


def test_the_stages_of_an_even_pipeline_wait_and_none_is_named():
    job = ranks.three_ways(Job(3), steps=4, tensor=1)
    result = merged(job)
    assert_waited(result, job.truth())
    assert not named(result)


@pytest.mark.parametrize(
    ("program", "trace"),
    [
        (partial(ranks.stencil, sum_every=0), ranks.mpi),
        (ranks.gathered, partial(ranks.mpi, from_start=False)),
    ],
)
def test_a_wait_for_a_message_or_a_root_goes_back_to_the_rank_with_more_work(program, trace):
    job = program(Job(6, {4: 0.3}, "more_work"))
    result = merged(job, trace)
    assert_waited(result, job.truth(mpi=True), within=0.03)
    assert named(result) == {4}
    assert result.waiting.cause[4] == "more_work"
    assert blame(result)[4] > 0.9


def test_ranks_traced_over_different_steps_are_matched_in_those_that_they_share():
    job = ranks.data_parallel(Job(4, lambda step: {step % 4: 0.3 + step / 100}), steps=16)
    result = merged(job, BARE, per_host=2, traced=lambda rank, step: step >= 4 if rank < 2 else step < 12)
    shared, seen = job.truth(steps=range(4, 12)), job.truth(steps=range(4, 16)).waited_j[:2].sum()
    seen += job.truth(steps=range(12)).waited_j[2:].sum()
    assert shared.waited_j.sum() < result.waiting.waited_j.sum() < seen < result.waiting.waited_high_j.sum()
    assert (result.waiting.waited_low_j < job.truth().waited_j).all()
    assert not named(result)


def test_ranks_traced_over_no_common_step_are_not_matched():
    job = ranks.data_parallel(Job(2, {1: 0.3}, jitter=0.03), steps=20)
    result = merged(job, per_host=1, clock_error_s=0.2, traced=lambda rank, step: step // 10 == rank)
    rows = result.waiting
    assert rows.waited_j.isna().all()
    assert rows.waited_low_j[0] == 0 < job.truth(steps=range(10)).waited_j[0] < rows.waited_high_j[0]
    assert not named(result)


def test_an_untraced_straggler_is_allowed_for_and_no_other_rank_is_named():
    job = ranks.data_parallel(Job(4, {3: 0.3}))
    result = merged(job, traced=lambda rank, step: rank != 3)
    assert not named(result)
    assert job.truth().waited_j[:3].between(result.waiting.waited_low_j, result.waiting.waited_high_j).all()


def test_a_saving_is_in_doubt_while_a_rank_is_untraced():
    result = merged(ranks.data_parallel(Job(4, {1: 0.3})), traced=lambda rank, step: rank != 3)
    (advice,) = result.advice[result.advice.code == "straggler"].itertuples()
    assert named(result) == {1}
    assert advice.seen.endswith("Only 3 of 4 ranks were traced, and another may be later still.")
    assert advice.low_j == 0


def test_a_lost_kernel_does_not_shift_the_others():
    job = ranks.data_parallel(Job(2, lambda step: {step % 2: 0.2 + step / 50}), steps=16)
    truth = job.truth(steps=set(range(16)) - {6})
    job.rows = [row for row in job.rows if (row["rank"], row["step"], row["what"]) != (1, 6, "allreduce")]
    result = merged(job, per_host=1)
    assert result.waiting.waited_s.tolist() == pytest.approx(truth.waited_j / (ranks.IDLE_W + ranks.SPIN_W), rel=0.02)


def test_a_job_with_no_jitter_is_matched_in_order():
    job = Job(2, {0: 0.3}, jitter=0, end_noise_s=0)
    job.random = type("Steady", (), {"normal": lambda self, mean, sd, *size: np.full(size, float(mean))})()
    result = merged(ranks.data_parallel(job), per_host=1, clock_error_s=0.2, drift=0)
    assert result.waiting.came_last.tolist() == [12, 0]
    assert named(result) == {0}


def test_a_host_hands_on_no_more_calls_than_its_share(monkeypatch):
    monkeypatch.setattr(summary, "JOB_CALLS", 0)
    monkeypatch.setattr(summary, "LEAST_HOST_CALLS", 300)
    kept, sample = [], summary.sample

    def counted(calls, lanes, most):
        found = sample(calls, lanes, most)
        kept.append((len(found[0]), len(calls)))
        return found

    monkeypatch.setattr(summary, "sample", counted)
    job = ranks.stencil(Job(4, {2: 0.3}), steps=120)
    result = merged(job, ranks.mpi, per_host=2)
    assert all(sampled < 400 < whole for sampled, whole in kept)
    assert_waited(result, job.truth(mpi=True), within=0.15)
    assert named(result) == {2}


def test_runs_that_follow_one_another_are_kept_apart():
    for run, late in enumerate((0, 1)):
        job = Job(2, {late: 0.3}, seed=run)
        job.now += 3 * run
        for rank, own in pd.DataFrame(ranks.data_parallel(job).rows).groupby("rank"):
            place = ranks.Place(rank, 2, "node0", (0, 1), ranks.EPOCH_NS, 7, pid=100 * run + 10 + rank)
            NUMBERED(own, Path(f"run{run}-rank{rank}"), place)
    rows = tracemerge.merge(".").waiting
    assert set(rows.pid[rows.is_straggler]) == {10, 111}


def test_whatif_allows_for_a_straggler_that_its_sample_lacks(monkeypatch):
    monkeypatch.setattr(parameters, "SAMPLED_HOSTS", 1)
    before, after = (ranks.data_parallel(Job(4, {3: 1.0}), compute_s=seconds) for seconds in (0.1, 0.05))
    found = tracemerge.whatif(merged(before, per_host=3), {"matmul": 0.5})
    assert found.low_j < after.truth().drawn_j.sum() - before.truth().drawn_j.sum() < found.high_j < 0
