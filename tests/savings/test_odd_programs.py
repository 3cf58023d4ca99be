"""Whatever a program does, its replay gives its traced time again, and every prediction is finite and in order."""

import numpy as np
import pytest

import tracemerge
from tests.support.queues import Machine
from tracemerge.savings.program import Program

NAMES = ["sgemm", "at::native::elementwise_kernel", "softmax", "nccl", "Memcpy DtoH (Pageable)", "Memcpy HtoD (Pinned)"]


def odd_program(seed):
    """A few launches, waits and pauses at random, of which each step leaves out some."""
    rng = np.random.default_rng(seed)
    streams = [7, 8, 9][: rng.integers(1, 4)]

    def action():
        name, seconds = rng.choice(NAMES), float(rng.choice([0, 3e-6, 2e-4, 8e-3]))
        stream, other = map(int, rng.choice(streams, 2))
        return rng.choice(
            [lambda one: one.launch(name, seconds, stream=stream)] * 5
            + [Machine.synchronize, lambda one: one.work(seconds), lambda one: one.order(stream, other)]
        )

    actions = [action() for _ in range(rng.choice([1, 4, 40, 300]))]

    def step(machine, number):
        if number == 1:
            machine.launch("solve", 0.05)
        for act in actions:
            with machine.range("part"):
                if rng.random() < 0.9:
                    act(machine)

    return Machine().run(step, rng.choice([2, 3, 8])), [{}, {"step": "step"}, {"step": "step", "skip": 1}][seed % 3]


@pytest.mark.parametrize("seed", range(12))
def test_a_replay_gives_the_trace_again_and_predictions_are_in_order(seed):
    machine, options = odd_program(seed)
    result = tracemerge.merge(*machine.write(cap_w=600 if seed % 2 else None), **options)
    program = Program(result)
    if "skip" not in options:
        replayed_s = program.total(program.queue.replay(program.queue.traced)) * max(len(result.steps), 1)
        assert replayed_s == pytest.approx(machine.time_s, rel=0.01)
    for scale in ({"solve": 0}, {"step": 0}, {"step": 0.5, "solve": 30}):
        found = tracemerge.whatif(result, scale)
        assert found.low_j <= found.change_j <= found.high_j and np.isfinite([found.low_j, found.change_s]).all()
    assert tracemerge.whatif(result, {"step": 0}).change_j == pytest.approx(-found.energy_j, rel=0.1)
    assert (result.advice.low_j <= result.advice.saving_j).all() and (result.advice.low_j > 0).all()
