"""What was written against a release, or stored with one, still works. Additions never fail these tests."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import tracemerge
from tests.support import FIXTURES, ROOT, environment, run
from tests.support.files import uuid
from tests.support.gpus import Gpus
from tests.support.interface import interface
from tracemerge.formats import profile

SCRIPTS = sorted(FIXTURES.glob("interface/*.py"))
METRICS = {f"metric energy/{key}" for key in ("total_j", "work_j", "idle_j", "untraced_j", "time_s", "warnings")}
BROKEN = {"metric energy/untraced_j"}  # on purpose, each with its upgrade step in the changelog


def test_nothing_public_has_gone():
    promised = {line for path in FIXTURES.glob("interface/*.txt") for line in path.read_text().splitlines()}
    assert {"python merge(step=)", "command record --tail VALUE", "json summary.kernels[].low_j"} <= promised
    metrics = {f"metric {key}" for key in tracemerge.load(FIXTURES / "formats" / "result-1").metrics()}
    assert (promised | METRICS) - interface() - metrics == BROKEN


def test_the_changelog_names_all_that_was_broken():
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    assert [name for name in BROKEN if f"`{name.split()[-1]}`" not in changelog] == []


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_a_script_of_the_release_runs(script):
    command = [sys.executable, script, FIXTURES]
    done = subprocess.run(command, env=environment(**Gpus().env), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "absent.parquet" in done.stdout


def test_a_stored_result_still_predicts_and_can_be_compared_with_a_new_one():
    stored = tracemerge.load(FIXTURES / "formats" / "result-1-advised")
    assert list(stored.advice.code) == ["unfused_elementwise", "unfused_optimizer"]
    assert len(stored.calls()) == 52_812
    multiplying_j = stored.kernels.energy_j[stored.kernels.name.str.startswith("nvjet")].sum()
    assert tracemerge.whatif(stored, {"nvjet*": 0.5}).change_j == pytest.approx(-multiplying_j / 2, rel=0.1)
    fused = tracemerge.merge(FIXTURES / "change" / "after.json.xz", FIXTURES / "change" / "power.parquet")
    assert tracemerge.diff(stored, fused).rows.verdict[0] == "less"


def test_a_stored_profile_reaches_a_new_recording_s_merge(monkeypatch):
    gpus = Gpus().install(monkeypatch)
    stored = json.loads((FIXTURES / "formats" / "profile-1.json").read_text())
    profile.path(uuid(0)).parent.mkdir(parents=True)
    profile.path(uuid(0)).write_text(json.dumps(stored))
    gpus.record("--", *gpus.load(300, 0.2))
    sensor = tracemerge.merge("power.parquet").sensors.iloc[0]
    assert (sensor.response_origin, sensor.lag_s) == ("calibrated", stored["signals"]["power_sample"]["lag_s"])


def test_a_stored_sweep_resumes():
    gpus = Gpus(cap_w=300)
    Path("sweep").mkdir()
    shutil.copy(FIXTURES / "formats" / "sweep-1.json", "sweep/sweep.json")
    done = run("sweep", "--resume", "sweep", env=gpus.env, check=False)
    assert [one["state"] for one in json.loads(Path("sweep/sweep.json").read_text())["runs"]] == ["failed", "done"]
    assert (done.returncode, gpus.get("cap_w")) == (1, 650)  # for the run that had failed
    assert list(pd.read_csv("sweep.compared/runs.csv").setting) == [300]
