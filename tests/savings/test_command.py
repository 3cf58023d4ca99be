"""`whatif` and the advice as users meet them, on a real model's trace."""

import json
import re
from functools import partial

import pytest

import tracemerge
from tests.support import FIXTURES, printed, refusal
from tests.support.queues import merged
from tests.support.results import STORED
from tracemerge import TracemergeError

CHANGE = FIXTURES / "change"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return tracemerge.merge(CHANGE / "before.json.xz", CHANGE / "power.parquet", step="ProfilerStep#*", output=folder)


def whatif(result, *scales):
    return json.loads(printed("whatif", result.folder, *(f"--scale={scale}" for scale in scales), "--json"))


def test_the_stored_result_predicts_as_the_one_in_memory_and_as_was_measured(llama):
    # The fused norm takes 32% of the time. Blocks of steps with no profiler saved 5.65 J and 10.05 ms.
    stored, found = whatif(llama, "LlamaRMSNorm=0.32"), tracemerge.whatif(llama, {"LlamaRMSNorm": 0.32})
    assert [stored[key] for key in ("change_j", "low_j", "high_j", "per")] == [
        found.change_j,
        found.low_j,
        found.high_j,
        "step",
    ]
    assert found.low_j < -5.65 < found.high_j and found.change_s == pytest.approx(-0.01005, rel=0.05)
    assert "less, or" in repr(found) and "runs 0.32 times as often" in repr(found)


def test_every_kind_of_name_finds_the_energy_of_its_row(llama):
    groups, layer = llama.groups.set_index(["by", "name"]).energy_j, llama.modules.iloc[5]
    rows = {
        llama.kernels.name[0]: ("kernel", llama.kernels.energy_j[0]),
        "aten::mm": ("operator", groups["operator", "aten::mm"]),
        "ProfilerStep > Optimizer.step#AdamW.step": ("region", groups["family", "optimizer"]),
        "LlamaMLP": ("module", groups["module", "LlamaMLP"]),
        " > ".join(layer.path): ("module", layer.energy_j),
        "family:attention": ("family", groups["family", "attention"]),
        "nvjet*": ("kernel", llama.kernels.energy_j[llama.kernels.name.str.startswith("nvjet")].sum()),
    }
    for name, (kind, joules) in rows.items():
        (scaled,) = tracemerge.whatif(llama, {name: 0}).scaled
        assert (scaled.kind, scaled.energy_j) == (kind, pytest.approx(joules / 12, rel=0.01)), name


def test_an_outer_operator_has_the_work_of_those_inside_it(llama):
    casts, copies = (tracemerge.whatif(llama, {name: 0}).change_j for name in ("aten::_to_copy", "aten::copy_"))
    assert copies < casts < copies / 2


def test_a_factor_of_one_changes_nothing_and_overlapping_factors_multiply(llama):
    assert whatif(llama, "matmul=1")["change_j"] == 0
    both, once = whatif(llama, "nvjet*=0.5", "nvjet_*=0.5"), whatif(llama, "nvjet*=0.25")
    assert both["change_j"] == pytest.approx(once["change_j"])


@pytest.mark.parametrize(
    ("scale", "message"),
    [
        ({"LlamaRMSnorm": 0}, "Did you mean 'LlamaRMSNorm'"),
        ({"region:matmul": 0}, "no region named 'matmul'"),
        ({"matmul": -1}, "Give one from 0"),
        ({"matmul": float("nan")}, "Give one from 0"),
        ({"matmul": "half"}, "scale= takes a mapping"),
        ({}, "Say what to change"),
    ],
)
def test_a_wrong_name_or_factor_is_refused_with_the_remedy(llama, scale, message):
    with pytest.raises(TracemergeError, match=re.escape(message)):
        tracemerge.whatif(llama, scale)


def test_the_command_refuses_without_a_traceback(llama):
    assert "NAME=FACTOR" in refusal("whatif", llama.folder, "--scale", "matmul")
    name = tracemerge.load(STORED).kernels.name[0]
    assert "Merge its inputs again" in refusal("whatif", STORED, "--scale", f"{name}=0")


def test_work_outside_the_steps_is_not_predicted_per_step():
    def step(machine, number):
        machine.launch("warm_up" if number == 0 else "solve", 0.05)
        machine.synchronize()

    with pytest.raises(TracemergeError, match="in no step that counts"):
        tracemerge.whatif(merged(step, skip=1), {"warm_up": 0})


def test_without_a_device_trace_a_region_scales_whole():
    result = tracemerge.merge(FIXTURES / "markers" / "regions.parquet")
    region = result.regions.iloc[-1]
    found = tracemerge.whatif(result, {" > ".join(region.path): 0.5})
    assert (found.change_j, found.change_s) == pytest.approx((-region.energy_j / 2, -region.time_s / 2))
    assert found.low_j < -region.high_j / 2 and result.advice.empty


def test_the_summary_ends_with_the_advice_and_its_file_has_the_same(llama):
    first, second = json.loads((llama.folder / "summary.json").read_text())["advice"]
    assert (first["code"], second["code"]) == ("unfused_elementwise", "unfused_optimizer")
    assert first["low_j"] < 15.07 < first["high_j"] and second["low_j"] < 2.06 < second["high_j"]  # as measured
    title, *advice, check = printed("report", llama.folder).splitlines()[-4:]
    assert title == "What to change" and "tracemerge diff" in check
    assert "`torch.compile`" in advice[0] and "`fused=True`" in advice[1]


def test_a_price_and_a_number_of_steps_project_a_saving(llama):
    options = "--total-steps", 36_000_000, "--price", 0.2, "--pue", 1.5
    for command, joules in (
        (["report"], llama.advice.saving_j[0]),
        (["whatif", "--scale", "matmul=0.5"], -whatif(llama, "matmul=0.5")["change_j"]),
    ):
        said = printed(*command, llama.folder, *options)
        kwh, cost = re.search(r"Over 36,000,000 steps that is ([\d.]+) .*?a cost of ([\d.]+)", said).groups()
        assert (float(kwh), float(cost)) == pytest.approx((15 * joules, 3 * joules), rel=0.05)
    with pytest.raises(TracemergeError, match="Merge with --step"):
        tracemerge.merge(CHANGE / "power.parquet", total_steps=10)


def test_the_report_says_where_energy_j_is_no_guide_to_a_saving():
    def step(machine, number, pause_s):
        for _ in range(3):
            machine.work(pause_s)
            machine.launch("sgemm_half", 0.03, 200)
        machine.work(pause_s)
        machine.synchronize()

    waiting, busy = (repr(merged(partial(step, pause_s=pause_s))) for pause_s in (0.04, 0))
    assert "the host sets the pace" in " ".join(waiting.split()) and "Halving the family" not in busy
