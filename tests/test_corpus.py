"""Accuracy on real captures, by the corpus's own scorer."""

import shlex
import subprocess
import sys

import pytest

import tracemerge
from tests.support import COMMAND, environment, row


@pytest.mark.parametrize("group", ["core", "inseparable", "sources", "fleet"])
@pytest.mark.long
def test_the_group_meets_its_targets(shared, group):
    score = [sys.executable, shared / "tools" / "score.py", "--command", shlex.join(COMMAND), group]
    done = subprocess.run(score, capture_output=True, text=True, env=environment())
    assert done.returncode == 0, done.stdout + done.stderr


def test_joules_per_step_agree_with_the_total_over_the_steps(shared):
    inputs = (shared / f"corpus/recordings/transformer.{suffix}" for suffix in ("parquet", "pt.trace.json.gz"))
    result = tracemerge.merge(*inputs, step="step")
    step, region = result.per_unit.iloc[0], row(result.regions, "step")
    print(f"{step['count']} steps of {step.energy_j:.2f} J; the region {region['energy_j'] + region['idle_j']:.0f} J")
    assert step["count"] == region["calls"]
    assert step.energy_j * step["count"] == pytest.approx(region["energy_j"] + region["idle_j"], rel=0.002)
