"""Accuracy on real captures, by the corpus's own scorer."""

import shlex
import subprocess
import sys

import pytest

from tests.support import COMMAND, environment


@pytest.mark.parametrize("group", ["core", "inseparable", "sources", "fleet"])
def test_the_group_meets_its_targets(shared, group):
    score = [sys.executable, shared / "tools" / "score.py", "--command", shlex.join(COMMAND), group]
    done = subprocess.run(score, capture_output=True, text=True, env=environment())
    assert done.returncode == 0, done.stdout + done.stderr
