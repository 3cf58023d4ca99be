"""Energy by module, family and shape."""

import math

import pandas as pd
import pytest

import tracemerge
from tests.support import FIXTURES, codes, row
from tests.support.files import Nsys
from tests.support.profilers import event, kineto
from tests.support.results import STORED
from tests.support.simulation import IDLE_W, simulate
from tracemerge.align import names
from tracemerge.attribute.families import families
from tracemerge.model.operators import flop, inputs_text


def grouped(result, by):
    return result.groups[result.groups.by == by].set_index("name")


@pytest.fixture(scope="module")
def gpt(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt")
    return tracemerge.merge(FIXTURES / "training", step="step", work={"tokens": 32768}, output=folder)


def test_a_real_model_s_modules_hold_both_passes(gpt):
    """examples/training/gpt.py has 4 blocks, and runs 20 steps and 8 batches of evaluation."""
    classes, root = grouped(gpt, "module"), gpt.modules.iloc[0]
    assert classes.calls[["GPT", "Block", "LayerNorm", "Linear"]].tolist() == [28, 28 * 4, 28 * 8, 28 * 17]
    forward, backward, evaluate = (row(gpt.regions, name)["energy_j"] for name in ("forward", "backward", "evaluate"))
    assert (root.energy_j, root.backward_j) == pytest.approx((forward + backward + evaluate, backward), rel=1e-3)
    assert gpt.modules.self_j.sum() == pytest.approx(root.energy_j)
    blocks = gpt.modules[gpt.modules.module == "Block"]
    assert list(blocks.path) == [("GPT_0", f"Block_{number}") for number in range(4)]
    assert blocks.launches.nunique() == 1 and blocks.time_s.max() < 1.02 * blocks.time_s.min()
    # Every matrix product, in either pass, is a Linear's.
    assert 0.8 * classes.time_s["Linear"] < grouped(gpt, "family").time_s["matmul"] < classes.time_s["Linear"]
    pd.testing.assert_frame_equal(tracemerge.load(gpt.folder).modules, gpt.modules)


def test_a_real_model_s_families_operators_and_flop(gpt):
    found, operators = grouped(gpt, "family"), grouped(gpt, "operator")
    assert found.energy_j.sum() == pytest.approx(gpt.kernels.energy_j.sum())
    assert found.time_s["optimizer"] == pytest.approx(row(gpt.regions, "Optimizer.step#AdamW.step")["time_s"])
    assert operators.calls["aten::_cudnn_attention_backward"] == 80
    assert operators.launches["aten::_cudnn_attention_backward"] > 80
    weights = 4 * 12 * 1536**2 + 1536 * 16384
    assert gpt.shapes.flop.sum() == 32768 * weights * (6 * 20 + 2 * 8)
    first = gpt.shapes.iloc[0]
    assert first.flop_j == pytest.approx(first.energy_j / first.flop) and first.flop_low_j < first.flop_j
    page = (gpt.folder / "report.html").read_text()
    assert all(f'id="table-{name}"' in page for name in ("families", "modules", "instances", "shapes"))


FORMS = {
    "stack": ("nn.Module: Block_{}", "nn.Module: Linear_{}", "Block", "Linear"),
    "lightning": ("[pl][module]my.Block: layers.{}", "[pl][module]torch.nn.Linear: layers.{}.up", "Block", "Linear"),
    "vllm": ("{{'Module': 'm.layers.{}', 'Inputs': [[8]]}}", "{{'Module': 'm.layers.{}.up'}}", "layers", "up"),
    "forward": ("Block.forward", "torch.nn.Linear.forward", "Block", "Linear"),
}


@pytest.mark.parametrize("form", FORMS)
def test_modules_and_their_backward_pass_from_nvtx(form):
    outer, inner, outer_class, inner_class = FORMS[form]
    watts = {"add": 100, "gemm": 300, "grad": 400, "sum": 50}
    work = [("add", 0.5), ("gemm", 1), ("add", 1.5), ("gemm", 2), ("grad", 2.5), ("sum", 3)]
    run, trace = simulate([(name, at, at + 0.4, watts[name], 0) for name, at in work], 4), Nsys(4)
    for number, at in enumerate((0.5, 1.5)):
        trace.range(outer.format(number), at, at + 0.9).range(inner.format(number), at + 0.4, at + 0.8)
        trace.range(f"aten::add, seq = {number}, op_id = 1", at, at + 0.1).kernel("add", at, at + 0.4)  # makes no node
        trace.range(f"aten::mm, seq = {number}, op_id = 2, sizes = [[8, 4], [4, 2]]", at + 0.5, at + 0.6)
        trace.kernel("gemm", at + 0.5, at + 0.9)
    trace.range("autograd::engine::evaluate_function: MmBackward0, op_id = 5", 2.4, 3.1, tid=9)
    trace.range("MmBackward0, seq = 1, op_id = 6", 2.45, 2.6, tid=9)
    trace.kernel("grad", 2.5, 2.9, tid=9).kernel("sum", 3, 3.4, tid=9)
    result = tracemerge.merge(trace.write(), run.recording())
    classes, backward_j = grouped(result, "module"), 0.4 * (450 + 2 * IDLE_W)
    assert classes.calls.to_dict() == {outer_class: 2, inner_class: 2}
    inner_j = 0.8 * (300 + IDLE_W) + backward_j
    assert classes.energy_j.tolist() == pytest.approx([inner_j + 0.8 * (100 + IDLE_W), inner_j], rel=0.01)
    assert result.modules.backward_j.tolist()[-2:] == pytest.approx([backward_j] * 2, rel=0.01)
    assert result.modules.backward_j.sum() == pytest.approx(2 * backward_j, rel=0.01)
    assert result.shapes[["name", "inputs", "calls", "flop"]].to_numpy().tolist() == [
        ["aten::mm", "[8,4], [4,2]", 2, 256]
    ]


def test_a_class_within_itself_counts_its_work_once_and_hosts_add_up():
    for host in ("a", "b"):
        trace = Nsys(4, host=host, gpus=(ord(host),)).range("nn.Module: Sequential_0", 1, 2)
        trace.range("nn.Module: Sequential_1", 1.1, 1.9).kernel("k", 1.2, 1.7).write(f"{host}.sqlite")
    result = tracemerge.merge("a.sqlite", "b.sqlite", jobs=1)
    assert grouped(result, "module")[["calls", "launches", "time_s"]].to_numpy().tolist() == [[4, 2, 1]]
    assert result.modules.calls.tolist() == [2, 2]


@pytest.mark.parametrize("indent", [None, 2])
def test_shapes_of_any_depth_are_read_and_one_call_may_launch_twice(indent):
    convolution = {
        "Input Dims": [[2.0, "4", 9, 9], [6, 2, 3, 3], [], [], [], []],
        "Input type": ["c10::Half", "c10::Half", "ScalarList", "ScalarList", "ScalarList", "Scalar"],
        "Concrete Inputs": ["", "", "[1, 1]", "[2, 2]", "[1, 1]", "2"],
    }
    events = [
        event("cpu_op", "aten::cudnn_convolution", 10, 10, **convolution),
        event(
            "cpu_op", "aten::cat", 30, 10, **{"Input Dims": [[[2], [3]], []], "Input type": ["TensorList", "Scalar"]}
        ),
    ]
    for at in (11, 15, 31):
        events += [event("cuda_runtime", "cudaLaunchKernel", at, correlation=at)]
        events += [event("kernel", "sgemm", at + 100, pid=0, tid=7, correlation=at)]
    result = tracemerge.merge(kineto(events, indent=indent))
    assert result.shapes.inputs.tolist() == ["half[2,4,9,9], half[6,2,3,3], [1,1], [2,2], [1,1], 2", "2 tensors"]
    assert result.shapes.flop[0] == 2 * (2 * 6 * 5 * 5) * (2 * 3 * 3) and math.isnan(result.shapes.flop[1])
    assert grouped(result, "operator").loc["aten::cudnn_convolution", ["calls", "launches"]].tolist() == [1, 2]
    assert grouped(result, "family").calls.to_dict() == {"convolution": 2, "matmul": 1}


@pytest.mark.parametrize(
    ("operator", "sizes", "expected"),
    [
        ("aten::bmm", "[[3, 4, 5], [3, 5, 6]]", 720),
        ("aten::addmm", "[[], [4, 5], [5, 6], [], []]", 240),
        ("aten::_scaled_mm", "[[4, 5], [5, 6], [4, 1], [1, 6]]", 240),
        ("aten::mm", "[[4, 5], [6, 7]]", math.nan),
        ("aten::mm", "[[4, 5]", math.nan),
        ("aten::cudnn_convolution", "[[2, 4, 9, 9], [6, 4, 3, 3], [], [], []]", math.nan),  # no strides
    ],
)
def test_flop_are_counted_only_where_the_inputs_settle_them(operator, sizes, expected):
    assert flop(operator, inputs_text(sizes)) == pytest.approx(expected, nan_ok=True)


KERNELS = {
    "void vllm::cross_device_reduce_1stage<__half, 8>(vllm::RankData*)": "communication",
    "void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(int)": "communication",
    "two_shot_all_reduce_kernel_inplace": "communication",
    "small_reduce_kernel": "reduction",
    "void at::native::multi_tensor_apply_kernel<TensorListMetadata<4>, FusedAdamMathFunctor<float>>(int)": "optimizer",
    "void flashinfer::norm::RMSNormKernel<8u, __half>(int)": "normalization",
    "void flash::flash_fwd_kernel<Traits<128>>(Params)": "attention",
    "sm90_xmma_fprop_implicit_gemm_bf16bf16": "convolution",
    "loop_convert_multiply_fusion": "elementwise",
    "Cijk_Alik_Bljk_BBS_BH": "matmul",
    "triton_poi_fused__to_copy_1": "elementwise",
    "void at::native::CatArrayBatchedCopy<float>(float*)": "copy",
    "lambda_stencil": "other",
}


def test_kernels_fall_into_their_families():
    work = pd.DataFrame({"name": pd.Categorical(list(KERNELS)), "kind": "kernel"})
    caller = pd.Series(["my/attention.py(3): forward"] * len(work), dtype="category")
    assert list(families(work.assign(short_name=names.short_names(work.name)), caller)) == list(KERNELS.values())


def test_a_result_of_the_first_release_has_the_new_tables_and_columns(gpt):
    old = tracemerge.load(STORED)
    for name in ("modules", "shapes", "groups", "steps"):
        assert set(getattr(gpt, name)) <= set(getattr(old, name)), name
    assert old.modules.empty and old.shapes.empty and old.steps.between_j.isna().all()
    assert old.groups.launches.sum() == old.groups.calls.sum()


@pytest.mark.parametrize("later", ["layer_norm_backward", "argmax"])
def test_a_backward_pass_that_nothing_ties_to_the_modules_is_not_taken_for_none(later):
    run = simulate([("gemm", 0.2, 0.6, 300, 0), (later, 0.7, 1.5, 200, 0)], 2)
    result = tracemerge.merge(run.trace().range("GPT.forward", 0.1, 0.65, tid=5000).write(), run.recording())
    is_training = later != "argmax"
    assert ("backward_unlinked" in codes(result), math.isnan(result.modules.backward_j[0])) == (
        is_training,
        is_training,
    )
