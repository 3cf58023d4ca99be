"""Energy by the phase that vLLM and SGLang name their steps with."""

from itertools import count

import pytest

import tracemerge
from tests.support import printed, row, summary
from tests.support.captures import program
from tests.support.files import Nsys

VLLM = {"gemm": "execute_context_1({})_generation_0(0)", "copy": "execute_context_0(0)_generation_8(8)"}
DETAILED = {
    "gemm": "execute_9_context_1(sq{}sk9sqsq9sqsk9)_generation_0(sq0sk0sqsq0sqsk0)",
    "copy": "execute_8_context_0(sq0sk0sqsq0sqsk0)_generation_8(sq8sk99sqsq8sqsk99)",
}
SGLANG = {"gemm": "step[EXTEND bs=1 toks={}]", "copy": "step[DECODE bs=8]", "spin": "step[MIXED bs=3]"}


def stepped(names, first=500, path="run.sqlite", host="node0", gpu=0):
    """Each kernel is launched in a region inside its step. Return the files and the prompts' tokens."""
    run, tokens = program(seconds=4.0), count(first)
    trace = Nsys(run.seconds, host, (gpu,))
    for kernel in run.kernels.itertuples():
        name = names.get(kernel.name, "execute_context_1(10)_generation_2(2)")
        trace.range(name.format(next(tokens)) if "{}" in name else name, kernel.start - 1e-6, kernel.start + 3e-6)
        trace.range("forward", kernel.start, kernel.start + 2e-6).kernel(kernel.name, kernel.start, kernel.end)
    return (trace.write(path), run.recording(f"{path}.parquet", gpu, host=host)), sum(range(first, next(tokens)))


@pytest.mark.parametrize("names", [DETAILED, SGLANG])
def test_steps_give_phases_and_joules_per_token(names):
    run, (files, prompts) = program(seconds=4.0), stepped(names)
    found, calls = summary(*files), run.kernels.name.value_counts()
    phases = [group for group in found["groups"] if group["by"] == "phase"]
    tokens = {"gemm": prompts, "copy": 8 * calls["copy"], "spin": None if names is SGLANG else 12 * calls["spin"]}
    for phase, kernel in (("prefill", "gemm"), ("decode", "copy"), ("mixed", "spin")):
        own = row(phases, phase)
        assert (own["calls"], own["tokens"]) == (calls[kernel], tokens[kernel])
        assert own["energy_j"] == pytest.approx(run.truth[kernel], rel=0.02)
        assert own["per_token_j"] == (tokens[kernel] and pytest.approx(own["energy_j"] / tokens[kernel]))
    assert len(found["regions"]) <= 6 and "Per token" in printed("report", "out")


def test_speculative_steps_are_decode_and_a_diffusion_models_are_mixed():
    names = {"gemm": "step[DRAFT_LOOP raw_bs={} bs=8 topk=1]", "copy": "step[DRAFT_EXTEND_V2 bs={}]"}
    files, _ = stepped(names | {"spin": "step[DLLM_EXTEND bs=2]"})
    groups, truth = tracemerge.merge(*files).groups, program(seconds=4.0).truth
    assert row(groups, "decode")["energy_j"] == pytest.approx(truth["gemm"] + truth["copy"], rel=0.02)
    assert row(groups, "mixed")["energy_j"] == pytest.approx(truth["spin"], rel=0.02)


@pytest.mark.parametrize(("first", "models"), [(500, 1), (900, 2)])
def test_the_ranks_of_one_model_count_its_tokens_once(first, models):
    (one, ours), (other, theirs) = stepped(VLLM), stepped(VLLM, first, "other.sqlite", "node1", 1)
    prefill = row(tracemerge.merge(*one, *other, jobs=1).groups, "prefill")
    assert prefill["tokens"] == sum([ours, theirs][:models])
    assert prefill["energy_j"] == pytest.approx(2 * program(seconds=4.0).truth["gemm"], rel=0.02)


def test_kept_names_can_be_renamed_and_keep_their_phase():
    files, _ = stepped(VLLM)
    found = summary(*files, "--keep", "^execute", "--rename", r"execute.*generation_(\d+).*=decoding \1")
    assert {region["path"][0] for region in found["regions"]} == {"decoding 0", "decoding 2", "decoding 8"}
    assert row(found["groups"], "decode")["energy_j"] == pytest.approx(row(found["regions"], "decoding 8")["energy_j"])
