"""diff says where a change lies, and its breakdowns add up."""

from dataclasses import replace

import numpy as np
import pytest

import tracemerge
from tests.support import FIXTURES, codes, row
from tests.support.simulation import IDLE_W
from tests.support.studies import STEP, STEP_J, run_of_steps
from tracemerge.model.comparison import PARTS

FORWARD, UPDATE = STEP


def merged(folder, number, steps, skip=0, **options):
    return tracemerge.merge(run_of_steps(folder, number, steps, **options), step="step", skip=skip)


def assert_adds_up(found):
    sums = found.rows[found.rows.scope.isin(PARTS)].groupby("scope").self_change_j.sum()
    assert list(sums) == pytest.approx([found.rows.change_j[0]] * len(sums), abs=1e-3)
    assert found.rows[["change_j", "low_j", "high_j"]].notna().all(axis=None)


def culprit(found):
    return tuple(found.rows.loc[found.explanation.culprit, ["scope", "name"]])


@pytest.fixture(scope="module")
def traced():
    """A real model as it is, with a fused norm, and compiled."""
    folder = FIXTURES / "change"
    return {
        name: tracemerge.merge(folder / f"{name}.json.xz", folder / "power.parquet", step="ProfilerStep#*")
        for name in ("before", "after", "compiled")
    }


def test_a_fused_norm_is_found_in_its_module_with_the_kernels_that_went_and_came(traced):
    found = tracemerge.diff(traced["before"], traced["after"], per="step")
    assert culprit(found) == ("module", "LlamaRMSNorm")
    assert row(found.rows, "LlamaRMSNorm")["change_j"] == pytest.approx(-5.65, rel=0.15)  # as measured unprofiled
    assert "elementwise_kernel[MulFunctor]" in found.explanation.went
    assert "Kernels that came or multiplied: “layer_norm_grad_input" in " ".join(repr(found).split())
    assert set(PARTS) <= set(found.rows.scope)
    assert_adds_up(found)


def test_modules_whose_work_a_compiled_parent_took_over_are_not_named(traced):
    *eager, compiled = traced.values()
    for before in eager:
        found = tracemerge.diff(before, compiled, per="step")
        assert culprit(found) in [("family", "elementwise"), ("module", "LlamaDecoderLayer")]
        verdicts = [row(found.rows, name)["verdict"] for name in ("Linear", "LlamaDecoderLayer")]
        assert verdicts == ["cannot tell", "less"]


def test_the_kernels_that_lost_most_are_named_though_a_few_of_their_calls_remain(traced):
    found = tracemerge.diff(traced["before"], traced["compiled"], per="step")
    assert found.explanation.went[0] == "elementwise_kernel[MulFunctor]"


def test_figures_for_a_small_unit_get_a_prefix(traced):
    found = tracemerge.diff(traced["before"], traced["compiled"], per="token", work={"token": 1e6})
    assert f"{found.rows.a_cost_j[0] * 1e6:.1f}" in repr(found) and "A µJ" in repr(found)
    assert "0.0000" not in repr(found)


def test_rows_per_step_leave_out_warm_up_and_evaluation():
    warm_up, evaluation = (("forward", "gemm", 0.9, 400), ("update", "tune", 0.1, 300)), [("eval", "gemm", 0.1, 400)]
    a = merged("a", 0, [warm_up, *[STEP] * 4], skip=1, between=evaluation)
    b = merged("b", 1, [warm_up, *[(FORWARD, ("update", "fused", 0.05, 200))] * 6], skip=1, between=evaluation)
    found = tracemerge.diff(a, b, per="step")
    rows = {name: row(found.rows, name)["a_cost_j"] for name in ("total", "step", "forward", "gemm", "adam")}
    assert rows == pytest.approx({"total": STEP_J, "step": STEP_J, "forward": 80, "gemm": 80, "adam": 20}, rel=0.01)
    assert not {"eval", "tune"} & set(found.rows.name)
    assert (culprit(found), found.explanation.went, found.explanation.came) == (
        ("region", "update"),
        ("adam",),
        ("fused",),
    )
    assert_adds_up(found)

    earlier = tracemerge.diff(replace(a, step_parts=a.step_parts[:0]), b, per="step")
    assert list(earlier.rows.scope) == ["total"] and "no_breakdown" in codes(earlier)


@pytest.mark.parametrize("replacement", [["gemm2"], ["tile", "reduce"]])
def test_a_kernel_that_was_swapped_for_an_equal_one_is_no_finding(replacement):
    swapped = [("forward", name, 0.2 / len(replacement), 400) for name in replacement]
    a = merged("a", 0, [STEP] * 5)
    assert tracemerge.diff(a, merged("b", 1, [(*swapped, UPDATE)] * 5), per="step").explanation.culprit is None
    slower = tracemerge.diff(a, merged("c", 2, [(*swapped, ("update", "adam", 0.5, 200))] * 5), per="step")
    assert culprit(slower) == ("region", "update")


def test_one_stall_is_named_and_does_not_turn_a_saving_into_a_loss():
    faster = (("forward", "gemm", 0.19, 400), UPDATE)
    stalled = (("load", None, 0.8, 0), *faster)
    found = tracemerge.diff(
        merged("a", 0, [STEP] * 12), merged("b", 1, [*[faster] * 5, stalled, *[faster] * 6]), per="step"
    )
    total, usual = found.rows.iloc[0], row(found.rows, "usual step")
    assert total.verdict == "cannot tell" and total.low_j < -4 < total.change_j < total.high_j
    assert (usual["verdict"], usual["change_j"]) == ("less", pytest.approx(-4, abs=0.3))
    assert row(found.rows, "step")["verdict"] == "cannot tell"
    assert list(found.outliers.energy_j) == pytest.approx([96 + 0.8 * IDLE_W], rel=0.01)
    assert "Step 5 of B used 18" in repr(found)


def test_steps_that_vary_alike_on_both_sides_do_not_hide_a_change():
    lengths = np.random.default_rng(0).uniform(0.1, 0.4, 10)
    a, b = (merged(str(n), n, [[("forward", "gemm", s * k, 400)] for s in lengths]) for n, k in enumerate((1, 1.08)))
    total = tracemerge.diff(a, b, per="step").rows.iloc[0]
    assert total.verdict == "more" and total.low_percent < 8 < total.high_percent


def test_a_large_unclear_change_is_named_beside_a_small_clear_one():
    def steps(seed, mean_s, update_s):
        lengths = mean_s + np.random.default_rng(seed).permutation(np.linspace(-0.2, 0.2, 4))
        return [(("forward", "gemm", seconds, 400), ("update", "adam", update_s, 200)) for seconds in lengths]

    found = tracemerge.diff(merged("a", 0, steps(0, 0.3, 0.1)), merged("b", 1, steps(1, 0.4, 0.13)), per="step")
    assert culprit(found) == ("region", "update") and found.rows.name[found.explanation.unclear] == "forward"
    assert "More may have changed in the region “step > forward”" in " ".join(repr(found).split())


def test_waiting_is_called_idle_energy():
    found = tracemerge.diff(
        merged("a", 0, [STEP] * 5), merged("b", 1, [(("load", None, 0.2, 0), *STEP)] * 5), per="step"
    )
    assert culprit(found) == ("region", "load") and found.explanation.is_idle
    kernels = found.rows[found.rows.scope == "kernel"]
    assert row(kernels, "(remainder)")["change_j"] == pytest.approx(0.2 * IDLE_W, rel=0.02)


def test_the_power_of_sampling_metrics_is_no_change():
    plain = merged("a", 0, [STEP] * 5)
    sampled = merged("b", 1, [[(*part[:3], part[3] + 25) for part in STEP]] * 5)
    assert tracemerge.diff(plain, sampled, per="step").rows.verdict[0] == "more"
    sensors = sampled.sensors
    sampled = replace(
        sampled, sensors=sensors.assign(sampling_j=22 * sensors.traced_s, sampling_sd_j=4 * sensors.traced_s)
    )
    found = tracemerge.diff(plain, sampled, per="step")
    assert set(found.rows.verdict) == {"cannot tell"} and "sampling_removed" in codes(found)
    assert found.rows.change_j[0] == pytest.approx(3 * 0.3, abs=0.3)
    assert_adds_up(found)
