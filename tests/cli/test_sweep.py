"""Settings are changed only on the stand-in libraries."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from tests.support import COMMAND, FIXTURES, environment, refusal, run
from tests.support.gpus import Gpus
from tests.support.processes import until
from tracemerge.formats import sweep

QUICK = ("sweep", "--rounds", "1", "--warm-up", "0", "--cool-down", "0")
# The second run waits to be stopped.
STALL = (
    "sh",
    "-c",
    "if [ -e first ] && [ ! -e stalled ]; then touch stalled; exec sleep 60; fi; touch first; sleep .1",
)


def runs():
    return {run.value: run for run in sweep.load(Path("sweep")).runs}


def stalled(gpus, *setting):
    process = subprocess.Popen(
        [*COMMAND, *QUICK, *setting, "--", *STALL], env=environment(**gpus.env), start_new_session=True
    )
    until(lambda: Path("stalled").exists() or process.poll() is not None)
    assert process.poll() is None
    return process


def test_an_argument_through_to_the_plots_without_warm_up_or_failed_runs():
    gpus = Gpus()
    program = ("sh", "-c", '[ {w} != 0 ] && exec "$@"', "sh", *gpus.load("{w}", 0.3))
    done = run(
        *QUICK, "--warm-up", 1, "--vary", "w=200,400,0", "--paper", "paper", "--", *program, env=gpus.env, check=False
    )
    assert done.returncode == 1 and "w=0 is left out" in done.stdout
    table = pd.read_csv("sweep.compared/runs.csv").set_index("setting").sort_index()
    assert list(table.index) == [0, 200, 400] and list(table.failed.notna()) == [True, False, False]
    assert Path("sweep.compared/energy.svg").exists()
    assert "The setting w was passed to the program." in " ".join(Path("paper/methods.txt").read_text().split())
    assert "--resume" in refusal(*QUICK, "--env", "A=1,2", "true", env=gpus.env)


@pytest.mark.parametrize(
    ("vendor", "option", "setting", "before", "number"),
    [
        ("nvidia", "--clock", "locked_max_mhz", None, signal.SIGINT),
        ("nvidia", "--power-cap", "cap_w", 650, signal.SIGTERM),
        ("amd", "--clock", "locked_max_mhz", 1700, signal.SIGHUP),
        ("amd", "--power-cap", "cap_w", 650, signal.SIGINT),
    ],
)
def test_an_interrupt_restores_what_was_there(vendor, option, setting, before, number):
    gpus = Gpus(count=2, vendor=vendor, **{setting: before})
    process = stalled(gpus, option, "510,600", "--device", "1")
    during = gpus.get(setting, 0), gpus.get(setting, 1)
    (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
    assert process.wait() == -number and gpus.get(setting, 1) == before
    first, second = sweep.load(Path("sweep")).runs
    assert during == (before, float(second.value))
    assert (first.state, first.achieved, second.state) == ("done", first.value, "waiting")
    assert len(list(Path("sweep").glob("[!.]*/*.parquet"))) == 1


def test_a_killed_sweep_is_restored_and_resumed():
    gpus = Gpus(cap_w=650)
    process = stalled(gpus, "--power-cap", "300,400")
    assert "still runs" in refusal("sweep", "--restore", "sweep", env=gpus.env)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    assert gpus.get("cap_w") != 650
    run("sweep", "--resume", "sweep", env=gpus.env)
    assert gpus.get("cap_w") == 650
    assert sorted(pd.read_csv("sweep.compared/runs.csv").setting) == [300, 400]


def test_format_1_restores_and_keeps_what_it_could_not():
    gpus = Gpus(cap_w=300, no_permission=1)
    Path("sweep").mkdir()
    shutil.copy(FIXTURES / "formats" / "sweep-1.json", "sweep/sweep.json")
    assert "may still be changed on node1" in refusal("sweep", "--restore", "sweep", env=gpus.env)
    gpus.set(no_permission=None)
    run("sweep", "--restore", "sweep", env=gpus.env)
    assert gpus.get("cap_w") == 650 and not sweep.load(Path("sweep")).changed


@pytest.mark.parametrize(
    ("vendor", "values", "words"),
    [("nvidia", "900,1200", "no permission"), ("amd", "900,1200", "no permission"), ("nvidia", "900,9000", "to 1980")],
)
def test_a_refusal_comes_before_any_run_and_undoes_the_other_gpus(vendor, values, words):
    gpus = Gpus(count=2, vendor=vendor)
    gpus.set(1, no_permission=1)
    assert words in refusal(*QUICK, "--clock", values, "touch", "ran", env=gpus.env)
    assert gpus.get("locked_max_mhz") in (None, 2100) and not Path("ran").exists() and not Path("sweep").exists()


def test_a_clock_that_did_not_hold_is_not_compared():
    gpus = Gpus(clock_mhz=1200)
    run(*QUICK, "--clock", "900,1500", "sleep", "0.1", env=gpus.env, check=False)
    assert (runs()["900"].state, runs()["900"].achieved, runs()["1500"].state) == ("not_achieved", "1200", "done")
    assert list(pd.read_csv("sweep.compared/runs.csv").setting) == [1500]
    assert "setting_not_achieved" in Path("sweep.compared/compare.json").read_text()


def test_a_sites_commands_a_launcher_and_the_environment():
    Path("set").write_text('[ "$1" = stuck ] || printf "%s\\n" "$1" > state')
    Path("state").write_text("default\n")
    value = "a b;$(touch hacked)/.."
    run(
        *(*QUICK, "--env", f"MODE={value},stuck", "--set", "sh set {MODE}", "--get", "cat state"),
        *("--reset", "sh set default", "--launcher", "env ROUND={round}"),
        *(sys.executable, "-c", "import os, json; json.dump(dict(os.environ), open('seen', 'a'))"),
        env=Gpus().env,
        check=False,
    )
    seen = json.loads(Path("seen").read_text())
    assert (seen["MODE"], seen["ROUND"], Path("state").read_text()) == (value, "1", "default\n")
    assert (runs()[value].state, runs()["stuck"].state) == ("done", "not_achieved") and not Path("hacked").exists()


def test_a_unit_with_no_amount_is_refused_before_any_run():
    assert "--work samples=N" in refusal(*QUICK, "--vary", "n=1,2", "--per", "samples", "touch", "{n}")
    assert not list(Path().iterdir())


def test_a_killed_sweep_of_clock_and_cap_restores_both_and_resumes_to_a_map():
    gpus = Gpus(cap_w=650, clock_mhz=900)
    process = stalled(gpus, "--clock", "900,1200", "--power-cap", "300,400", "--work", "jobs=2", "--per", "jobs")
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    stopped = sweep.load(Path("sweep")).runs[1]
    assert (gpus.get("locked_max_mhz"), gpus.get("cap_w")) == (float(stopped.value), float(stopped.second_value))
    done = run("sweep", "--resume", "sweep", env=gpus.env)
    assert "Restored mhz and cap_w" in done.stderr and "The best clock and power cap per job" in done.stdout
    assert (gpus.get("locked_max_mhz"), gpus.get("cap_w")) == (None, 650)
    grid = ["900 × 300", "900 × 400", "1200 × 300", "1200 × 400"]
    assert list(pd.read_csv("sweep.compared/map.csv").setting) == grid


def test_format_2_resumes_and_a_sites_command_takes_both_values():
    Path("sweep").mkdir()
    shutil.copy(FIXTURES / "formats" / "sweep-2.json", "sweep/sweep.json")
    printed = run("sweep", "--resume", "sweep", env=Gpus().env).stdout
    assert Path("log").read_text().splitlines() == ["reset", "a 1", "b 2", "a 2", "b 1", "reset"]
    assert "The best mode and N per sample" in printed
