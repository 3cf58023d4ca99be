import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import COMMAND, DEMO, environment, printed, refusal, run
from tests.support.programs import solver
from tests.support.results import STORED
from tracemerge.cli import console


def test_report_prints_what_merge_did():
    merged = run("merge", *solver(), "-o", "out", "--step", "step", "--full").stdout
    again = run("report", "out").stdout
    assert "Per step" in again and merged.startswith(again) and "\x1b" not in merged


def test_a_log_gets_the_stages_of_a_merge_only_once_it_is_long(monkeypatch, capsys):
    inputs = solver()
    monkeypatch.setattr(console, "_LOGGED_EVERY_S", 10**6)
    printed("merge", *inputs, "-o", "out")
    assert not capsys.readouterr().err
    monkeypatch.setattr(console, "_LOGGED_EVERY_S", 0)
    printed("merge", *inputs, "-o", "out")
    stages = ["Reading", "Aligning clocks", "Attributing energy", "Writing the trace", "Writing the report"]
    assert capsys.readouterr().err.splitlines() == [f"tracemerge: {stage}" for stage in stages]


def test_an_output_that_knows_only_ascii_gets_no_question_marks():
    shown = run("report", STORED, env={"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}).stdout
    assert shown.isascii() and "+/-" in shown and "?" not in shown
    assert len({len(line) for line in shown.splitlines() if line.startswith(("Kernel", "hot", "cool"))}) == 1


def test_markdown_and_plots():
    shutil.copytree(STORED, "out")
    shown = printed("report", "out", "--markdown", "--top", 1, "--plots", "PDF")
    assert "| hot |" in shown and "| cool |" not in shown and "Wrote" not in shown
    assert Path("out/plots/regions.pdf").read_bytes().startswith(b"%PDF")


def test_a_folder_that_is_no_result():
    assert "Name a folder that `tracemerge merge` wrote" in refusal("report", ".")


@pytest.mark.parametrize("words", [["report", STORED], ["--version"], ["--help"], ["inspect", "--json", DEMO[1]]])
def test_a_full_output_is_an_error_and_no_traceback(words):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([*COMMAND, *words], stdout=full, stderr=subprocess.PIPE, env=environment())
    assert (done.returncode, done.stderr.count(b"\n")) == (1, 1)
    assert b"No space left on device. Check that the output has room" in done.stderr


def test_another_os_error_is_not_taken_for_a_full_output():
    line = shlex.join([*COMMAND, "merge", str(DEMO[1])])
    done = subprocess.run(
        f"mkdir gone && cd gone && rmdir ../gone && {line}", shell=True, capture_output=True, text=True
    )
    assert done.returncode == 1 and "No such file or directory" in done.stderr
    assert "room" not in done.stderr and "Traceback" not in done.stderr


def test_a_merge_says_that_older_plots_are_not_its_own():
    Path("out/plots").mkdir(parents=True)
    assert "shows an earlier merge" in run("merge", STORED.with_name("recording-1.parquet"), "-o", "out").stdout
