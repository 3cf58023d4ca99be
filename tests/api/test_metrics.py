"""Results, differences and measurements in a notebook and in an experiment tracker."""

import json
import re
import subprocess
import sys

import pytest

import tracemerge
from tests.support import environment
from tests.support.files import Nsys
from tests.support.simulation import IDLE_W, simulate

NAME = "<b>a/b$"


def merged(watts):
    trace = Nsys(3).range(NAME, 1, 2).kernel("gemm", 1, 2).write(f"{watts}.sqlite")
    recording = simulate([("gemm", 1, 2, watts, 0)], 3).recording(f"{watts}.parquet")
    return tracemerge.merge(trace, recording, step=NAME, work={"tokens": 10})


def checked(metrics):
    assert all(type(value) is float and re.fullmatch(r"energy/[\w/ -]+", key) for key, value in metrics.items())
    return json.loads(json.dumps(metrics, allow_nan=False))


def test_a_result_and_a_difference_give_flat_metrics():
    before, after = merged(300), merged(200)
    keys = ["total_j", "per_unit/tokens/energy_j", "family/matmul/energy_j", "region/_b_a_b_/energy_j"]
    expected = [300 + 3 * IDLE_W, (300 + IDLE_W) / 10, 300 + IDLE_W, 300 + IDLE_W]
    assert [checked(before.metrics())[f"energy/{key}"] for key in keys] == pytest.approx(expected, rel=0.01)
    change = tracemerge.diff(before, after)
    assert checked(change.metrics())["energy/change_j"] == pytest.approx(-100, rel=0.02)
    assert repr(change).startswith("B uses less energy than A")
    shown = change._repr_html_()
    assert "B uses less energy" in shown and "&lt;b&gt;a/b$</td>" in shown and NAME not in shown


def test_no_framework_is_imported_until_its_callback_is():
    code = "import sys, tracemerge.callbacks; print({'torch', 'transformers', 'lightning', 'numpy'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment(), text=True) == "set()\n"
