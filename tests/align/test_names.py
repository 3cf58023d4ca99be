import random

import pandas as pd
import pytest

from tests.support.captures import aligned, launched, paths, refused
from tracemerge.align.names import fold, short_name


def folded(name, *renames):
    timeline = aligned(launched([(name, 0, 2)], ("k", 1)), renames=renames)
    assert timeline.ranges.name.tolist() == [name]
    return paths(timeline)["k"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("aten::mul, seq = 45395, op_id = 7, sizes = [[2, 3]]", "aten::mul"),
        ("aten::to, op_id = 9", "aten::to"),
        ("ProfilerStep#12", "ProfilerStep"),
        ("execute_context_3(812)_generation_17(17)", "execute_context"),
        ("Step 12", "Step"),
        ("epoch: 3/90", "epoch"),
        ("layer 12", "layer 12"),
        ("conv2", "conv2"),
        ("#12", "#12"),
    ],
)
def test_per_call_text_is_folded_and_the_call_keeps_it(name, expected):
    assert folded(name) == expected


def test_renames_apply_in_order_after_folding():
    assert folded("block 3, seq = 1", (r"(\w+) \d+$", r"\1s"), ("blocks", "layers")) == "layers"


@pytest.mark.parametrize("rule", [("(", "x"), ("a", r"\3"), ("a", r"\g<name>")])
def test_a_bad_rename_is_refused(rule):
    assert "--rename" in refused(launched([("a", 0, 2)], ("k", 1)), renames=(rule,))


@pytest.mark.parametrize(
    ("full", "short"),
    [
        ("ampere_sgemm_128x64_nn", "ampere_sgemm_128x64_nn"),
        ("memcpy HtoD", "memcpy HtoD"),
        ("saxpy(int, float, float *)", "saxpy"),
        ("void lib::<unnamed>::scale<float, (int)4>(T1 *)", "scale"),
        ("void (anonymous namespace)::fill(double*) [clone .kd]", "fill"),
        ("void app::each<flux(int, app::Grid<double> &)::[lambda(int) (instance 2)]>(app::Range, T1)", "each[flux]"),
        ("void app::each<flux(int)::{lambda(int)#1}>(int)", "each[flux]"),
        ("void at::native::map<(int)4, at::native::Binary<float, at::MulFunctor<float>>>(int)", "map[MulFunctor]"),
        (
            "void Kokkos::Impl::launch<Kokkos::Impl::ParallelFor<app::Axpy<double>, Kokkos::RangePolicy<>>>(T1)",
            "launch[Axpy]",
        ),
        (
            "void cutlass::Kernel2<cutlass_80_tensorop_gemm_64x64>(T1::Params)",
            "Kernel2[cutlass_80_tensorop_gemm_64x64]",
        ),
        (
            "void cutlass::Kernel<cutlass::conv::kernel::ImplicitGemm<cutlass::gemm::warp::MmaTensorOp<float>>>(T1)",
            "Kernel[ImplicitGemm]",
        ),
    ],
)
def test_short_names(full, short):
    assert short_name(full) == short


def test_any_text_gets_a_name():
    rng = random.Random(0)
    parts = ["void ", "a", "::", "<", ">", ",", "(", ")", " ", "[lambda()]", "operator()", "*", "é", "FooOp"]
    texts = ["".join(rng.choices(parts, k=rng.randint(1, 14))) for _ in range(2000)]
    for text in (*texts, "void f" + "<a" * 5000 + ">" * 5000, "f" + "(" * 5000 + ")" * 5000):
        assert short_name(text), text


def test_kept_names_are_not_folded():
    names = pd.Series(["batch=8", "batch=64", "step 3", "step[DECODE bs=8]"], dtype="category")
    assert list(fold(names, ())) == ["batch", "batch", "step", "step[DECODE]"]
    assert list(fold(names, (), ["^batch", "bs="])) == ["batch=8", "batch=64", "step", "step[DECODE bs=8]"]
    drafts = pd.Series(["step[DRAFT_LOOP raw_bs=3 bs=4 topk=1]", "step[DRAFT_EXTEND_V2 bs=8]"], dtype="category")
    assert list(fold(drafts, ())) == ["step[DRAFT_LOOP]", "step[DRAFT_EXTEND_V2]"]
    assert "--keep" in refused(launched([("a", 0, 2)], ("k", 1)), keep=("(",))
