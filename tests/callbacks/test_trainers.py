"""Real trainers on stand-in GPUs. `make test-callbacks` runs these."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tracemerge
from tests.support import COMMAND, ROOT, environment
from tests.support.gpus import Gpus
from tracemerge.callbacks.meter import StepMeter

PROGRAM = Path(__file__).with_name("training.py")
TRAINERS = ["huggingface", "lightning"]
TOKENS = 16  # of one batch


def train(gpus, trainer, launcher=(sys.executable,), status=0, env=None, **options):
    command = [*launcher, PROGRAM, trainer, json.dumps(options)]
    variables = environment(**gpus.env | {"HF_HUB_OFFLINE": "1"} | (env or {}))
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=400)
    assert done.returncode == status, done.stderr
    return done.stderr


def logged(name):
    """What reached TensorBoard's files under this name, by step."""
    files = [EventAccumulator(str(file)).Reload() for file in Path("run").rglob("events.out.*")]
    tags = [(file, tag) for file in files for tag in file.Tags()["scalars"] if tag.removeprefix("train/") == name]
    events = [event for file, tag in tags for event in file.Scalars(tag)]
    return pd.Series([event.value for event in events], [event.step for event in events], float)


def marks(recording, name):
    rows = pd.read_parquet(recording).query("name == @name")
    return rows.assign(start_ns=rows.time.astype("int64"), end_ns=rows.end.astype("int64"))


@pytest.mark.parametrize("trainer", TRAINERS)
def test_steps_are_marked_and_their_joules_logged_without_the_evaluation(trainer):
    gpus = Gpus()
    train(gpus, trainer, steps=45, accumulate=2)
    (recording,) = Path("run").rglob("power/*.parquet")
    steps, whole = marks(recording, "step"), marks(recording, "train").iloc[0]
    assert len(steps) == 45 and len(marks(recording, "evaluate")) >= 1
    assert len(marks(recording, "checkpoint")) >= 1
    assert len(logged("loss")) == 9

    step_j, counts = logged("energy/step_j"), logged("energy/steps")
    assert len(step_j) >= 2 and logged("energy/power_w").to_numpy() == pytest.approx(400, rel=0.06)
    # A step lasts from the end of the one before, unless an evaluation came between.
    truth = [
        gpus.joules(*span)
        for span in zip(steps.end_ns.shift(fill_value=steps.start_ns.iloc[0]), steps.end_ns, strict=True)
    ]
    truth[30] = gpus.joules(steps.start_ns.iloc[30], steps.end_ns.iloc[30])
    assert step_j.to_numpy() @ counts.to_numpy() == pytest.approx(sum(truth[: int(counts.sum())]), rel=0.04)
    assert logged("energy/token_j").to_numpy() == pytest.approx(step_j.to_numpy() / (2 * TOKENS))
    assert logged("energy/total_j").iloc[-1] == pytest.approx(gpus.joules(whole.start_ns, steps.end_ns.max()), rel=0.03)
    assert set(step_j.index) <= set(logged("loss").index)
    if trainer == "huggingface":
        history = json.loads(Path("run/trainer_state.json").read_text())["log_history"]
        assert [row["energy/step_j"] for row in history if "energy/step_j" in row] == pytest.approx(list(step_j))


@pytest.mark.parametrize("tensor", [1, 2])
@pytest.mark.parametrize("trainer", TRAINERS)
def test_two_ranks_log_the_whole_job_and_count_each_gpu_and_token_once(trainer, tensor):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    launcher = torchrun if trainer == "huggingface" else [sys.executable]  # Lightning starts its own ranks
    env = {"CUDA_VISIBLE_DEVICES": "0,1", "GLOO_SOCKET_IFNAME": "lo"}
    train(Gpus(count=3), trainer, launcher, env=env, ranks=2, tensor=tensor)
    assert set(logged("energy/gpus")) == {2}
    assert logged("energy/power_w").median() == pytest.approx(400 + 500, rel=0.06)
    tokens = logged("energy/step_j") / logged("energy/token_j")
    assert tokens.to_numpy() == pytest.approx(2 * TOKENS / tensor)
    (recording,) = Path("run").rglob("power/*.parquet")
    steps = tracemerge.merge(recording).process_regions
    assert steps[steps.path == ("train", "step")].set_index("rank").calls.to_dict() == {0: 60, 1: 60}


def test_a_recording_that_runs_already_is_joined_also_by_the_other_lightning_package():
    train(Gpus(), "pytorch_lightning", [*COMMAND, "record", "--", sys.executable])
    assert not list(Path("run").rglob("*.parquet")) and len(marks("power.parquet", "step")) == 60
    assert logged("energy/power_w").median() == pytest.approx(400, rel=0.06)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_an_exception_leaves_a_whole_recording(trainer):
    assert "the model failed" in train(Gpus(), trainer, status=1, fail_at=8)
    (recording,) = Path("run").rglob("power/*.parquet")
    assert len(marks(recording, "step")) >= 6 and "recording_cut_short" not in str(tracemerge.merge(recording).warnings)


def test_a_step_that_is_cut_in_two_is_left_out_and_an_interrupted_run_is_closed_by_the_next(monkeypatch):
    Gpus(watts=300).install(monkeypatch)
    interrupted = StepMeter("first", None)
    interrupted.begin_step()
    meter = StepMeter("second", None)
    for cut in (False, True, False):
        meter.begin_step()
        time.sleep(0.6)
        if cut:
            meter.pause("evaluate")
            meter.resume()
        meter.end_step(10)
    figures = meter.metrics(last=True)
    meter.close()
    assert figures["energy/steps"] == 2 and figures["energy/step_j"] == pytest.approx(0.6 * 300, rel=0.15)
    assert (len(marks(interrupted.path, "step")), len(marks(meter.path, "step"))) == (1, 3)


def test_on_amd_a_rank_counts_the_gpu_that_hip_s_list_names(monkeypatch):
    gpus = Gpus(count=2, watts=300, vendor="amd").install(monkeypatch)
    gpus.set(0, hip_id=1)
    gpus.set(1, hip_id=0)
    gpus.draw(500, gpu=1)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0")
    meter = StepMeter("power", None)
    meter.begin_step()
    time.sleep(1.5)
    meter.end_step(10)
    figures = meter.metrics(last=True)
    meter.close()
    assert (figures["energy/gpus"], figures["energy/power_w"]) == (1, pytest.approx(500, rel=0.1))


@pytest.mark.parametrize("fault", [{"fail": "all"}, {"power": "0 65000"}], ids=str)
def test_steps_with_a_faulty_sensor_are_left_out_and_the_total_is_withheld(fault, monkeypatch):
    gpus = Gpus(count=2, watts=300).install(monkeypatch)
    meter = StepMeter("power", None)
    for step in range(9):
        meter.begin_step()
        time.sleep(0.5)
        meter.end_step(10)
        if step == 4:
            gpus.set(1, **fault)
    with pytest.warns(UserWarning, match="no sound readings"):
        figures = meter.metrics(last=True)
    meter.path.unlink()
    with pytest.warns(UserWarning, match="was lost"):
        meter.close()
    assert figures["energy/power_w"] == pytest.approx(600, rel=0.01) and figures["energy/steps"] <= 5
    assert "energy/total_j" not in figures


def test_training_goes_on_without_a_sensor():
    said = train(Gpus(unsupported="all"), "lightning", steps=10)
    assert "training goes on, but no energy is logged. No power sensor was found" in said
    assert len(logged("loss")) == 2 and logged("energy/total_j").empty


def test_the_benchmark_runs():
    command = [sys.executable, ROOT / "benchmarks/callbacks.py", "--seconds", "1.5", "--width", "64"]
    shown = subprocess.check_output(command, env=environment(**Gpus(watts=250).env), text=True)
    assert shown.count("callback:") == 2 and shown.count("power_w 2") >= 2
