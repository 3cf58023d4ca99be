"""Each rule, on a simulated program that has its waste and on the same program once cured."""

import json
from functools import partial

import pytest

import tracemerge
from tests.support.queues import merged, true_change

PRODUCT = "nvjet_sm90_tst_256x128_64x4_1x2_h_bz_coopA_TNT"
GRADIENT = PRODUCT.replace("TNT", "NNT")
SOFTMAX = "void (anonymous namespace)::softmax_warp_{}<float, float, float, 10, false, false>(float*)"
FOREACH = "void at::native::multi_tensor_apply_kernel<at::native::{}Functor<float>>()"


def eager(name):
    return f"void at::native::vectorized_elementwise_kernel<4, at::native::{name}Functor<float>>(int)"


def tuned(machine, number):
    for _ in range(8):
        with machine.operator("aten::mm"):
            machine.launch(PRODUCT, 6e-3)
        machine.launch("triton_poi_fused_add_mul_0", 1e-3)
        machine.launch("triton_red_fused_sum_1", 1e-3)
    machine.launch(FOREACH.format("FusedAdamMath"), 4e-3)
    machine.synchronize()


def elementwise(machine, number, cured=False):
    for name in ["triton_poi_fused_2"] if cured else map(eager, ("Mul", "Add", "Pow", "Mul", "Add")):
        machine.launch(name, 9e-3 if cured else 6e-3)
    tuned(machine, number)


def optimizer(machine, number, cured=False):
    machine.launch(PRODUCT, 0.05)
    for name in ["FusedAdamMath"] if cured else ("BinaryOpScalar", "TernaryOpScalar", "PointwiseOpScalar", "UnaryOp"):
        machine.launch(FOREACH.format(name), 7e-3 if cured else 5e-3)
    machine.synchronize()


def attention(machine, number, cured=False):
    forward = [PRODUCT, eager("Mul"), SOFTMAX.format("forward"), eager("Copy"), PRODUCT]
    backward = [GRADIENT, GRADIENT, eager("Copy"), SOFTMAX.format("backward"), eager("Mul"), GRADIENT, GRADIENT]
    for name in (
        ["flash_fwd_kernel", "flash_bwd_kernel"] if cured else [*forward, "triton_per_loss", "gather", *backward]
    ):
        machine.launch(name, 1e-5 if name in ("triton_per_loss", "gather") else 2e-3 if cured else 4e-3)
    machine.launch("gather", 1e-5)
    tuned(machine, number)


def checkpointed(machine, number, cured=False, operators=True):
    def layer():
        for name in ("layer_norm_kernel", PRODUCT, "gelu", PRODUCT, "residual", "dropout"):
            if operators:
                with machine.operator("aten::linear" if name == PRODUCT else f"aten::{name}"):
                    machine.launch(name, 3e-3)
            else:
                machine.launch(name, 3e-3)

    layer(), layer()
    with machine.backward():
        for _ in range(2):
            if not cured:
                layer()
            for name in (GRADIENT, GRADIENT, "gelu_backward", GRADIENT, GRADIENT, "layer_norm_backward"):
                machine.launch(name, 3e-3)
    machine.synchronize()


def single_precision(machine, number, cured=False):
    machine.launch(
        "sm90_xmma_gemm_f32f32_tf32f32_f32" if cured else "cutlass_80_simt_sgemm_128x128", 0.01 if cured else 0.05
    )
    tuned(machine, number)


def loader(machine, number, cured=False):
    with machine.range("enumerate(DataLoader)"):
        machine.work(0.001 if cured else 0.04)
    tuned(machine, number)


def reads(machine, number, cured=False):
    for _ in range(100):
        machine.work(4e-4)
        with machine.operator("aten::mm"):
            machine.launch(PRODUCT, 5e-4)
        if not cured:
            with machine.operator("aten::item"):
                machine.launch("Memcpy DtoH (Device -> Pageable)", 2e-6)
    machine.synchronize()


def launches(machine, number, cured=False):
    for _ in range(300):
        machine.work(0 if cured else 2e-4)
        with machine.operator("aten::mm"):
            machine.launch(PRODUCT, 5e-5)
    machine.synchronize()


def small_batch(machine, number, cured=False):
    for _ in range(100 if cured else 200):
        with machine.operator("aten::mm"):
            machine.launch(PRODUCT, 4.4e-4 if cured else 4e-4, 270 if cured else 200, blocks=96 if cured else 48)
    machine.synchronize()


def fences(machine, number, cured=False):
    for _ in range(100):
        machine.work(3e-4)
        machine.launch("stencil", 4e-4)
        if not cured:
            machine.synchronize()
    machine.synchronize()


def transfers(machine, number, cured=False):
    machine.launch("stencil", 0.05)
    if not cured:
        machine.launch("Memcpy DtoH (Device -> Pageable)", 0.04, 30)
    machine.synchronize()


def tiny(machine, number, cured=False):
    for _ in range(150 if cured else 600):
        machine.work(8e-5)
        machine.launch("patch", 2e-5 if cured else 6e-6)
    machine.synchronize()


WASTES = [
    ("unfused_elementwise", None, elementwise),
    ("unfused_optimizer", None, optimizer),
    ("unfused_attention", None, attention),
    ("recomputation", None, checkpointed),
    ("recomputation", None, partial(checkpointed, operators=False)),
    ("full_precision_products", None, single_precision),
    ("small_batch", None, small_batch),
    ("gpu_waits", "loader", loader),
    ("gpu_waits", "synchronisation", reads),
    ("gpu_waits", "launches", launches),
    ("needless_fences", None, fences),
    ("transfers", None, transfers),
    ("tiny_kernels", None, tiny),
]


@pytest.mark.parametrize(("code", "cause", "step"), WASTES)
def test_the_saving_comes_true_and_the_advice_then_goes(code, cause, step):
    cured = partial(step, cured=True)
    advice = merged(step).advice.set_index("code").loc[code]
    joules, seconds = true_change(step, cured)
    assert cause is None or advice.cause == cause
    assert advice.low_j <= -joules <= advice.high_j and advice.high_j - advice.low_j < -1.3 * joules
    assert advice.saving_s == pytest.approx(-seconds, rel=0.2)
    assert code not in set(merged(cured).advice.code)


def test_a_tuned_program_gets_none():
    assert merged(tuned).advice.empty


@pytest.mark.parametrize("options", [{}, {"step": None}])
def test_what_does_not_recur_gets_none(options):
    def step(machine, number):
        machine.work({0: 0.8, 6: 0.4}.get(number, 0))
        if number == 0:
            machine.launch("Memcpy HtoD (Pageable -> Device)", 0.2)
            machine.launch("cutlass_80_simt_sgemm_128x128", 0.1)
        tuned(machine, number)

    assert merged(step, 12, **options).advice.empty


def test_a_loader_that_stalls_now_and_then_recurs():
    def step(machine, number):
        loader(machine, number, cured=number % 4 != 3)

    (advice,) = merged(step, 16).advice.itertuples()
    assert advice.saving_s == pytest.approx(0.01, rel=0.15) and "enumerate(DataLoader)" in advice.seen


def test_without_steps_the_saving_is_for_the_run():
    per_step, per_run = (merged(elementwise, **options).advice.iloc[0] for options in ({}, {"step": None}))
    assert per_run.saving_j == pytest.approx(10 * per_step.saving_j, rel=0.02)


def test_waiting_that_the_profiler_caused_gets_none():
    def step(machine, number, profiled=True):
        for _ in range(200):
            for _ in range(20):
                with machine.range("module.py(1): call", "python_function"):
                    machine.work(0)
            machine.work(5e-6 if profiled else 4e-5)
            machine.launch("stencil", 4.6e-5)
        machine.synchronize()

    assert merged(step).advice.empty
    assert list(merged(partial(step, profiled=False)).advice.code) == ["gpu_waits"]


def test_real_changes_are_within_the_bounds(shared):
    folder = shared / "corpus" / "changes"
    measured = json.loads((folder / "reference.json").read_text())
    result = tracemerge.merge(folder / "slow_loader.pt.trace.json.xz", folder / "power.parquet", step="ProfilerStep#*")
    cures = {"unfused_elementwise": "compiled", "gpu_waits": "slow_loader", "unfused_optimizer": "fused_adam"}
    assert set(result.advice.code) == set(cures)
    for advice in result.advice.itertuples():
        right = measured[cures[advice.code]]
        assert advice.low_j - right["error_j"] <= abs(right["change_j"]) <= advice.high_j + right["error_j"]
