import errno
import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tracemerge
from tests.support import environment, refusal
from tests.support.folders import files
from tests.support.programs import solver
from tracemerge import TracemergeError
from tracemerge.export.folder import staging_folder
from tracemerge.formats.atomic import scratch_folder
from tracemerge.formats.manifest import NAME as MANIFEST

OUT = Path("out")


def publish(contents, kind="merge"):
    with staging_folder(OUT, kind) as stage:
        for name, words in contents.items():
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            (stage / name).write_text(words)


def visible():
    return {name: content for name, content in files(OUT).items() if name != MANIFEST}


def test_a_rerun_replaces_its_own_files_and_keeps_all_others():
    publish({"a": "1", "csv/b": "1", "gone/deep/c": "1"})
    publish({"plot": "p"}, kind="plots")
    (OUT / "csv/notes").write_text("mine")
    publish({"a": "2", "csv/d": "2"})
    assert visible() == {"a": b"2", "csv": False, "csv/d": b"2", "csv/notes": b"mine", "plot": b"p"}


@pytest.mark.parametrize("blocker", ["file", "file for folder", "folder", "dangling link", "linked folder", "edit"])
def test_what_it_did_not_write_stops_it_and_nothing_changes(blocker):
    publish({"a": "1"} | ({"csv/b": "1"} if blocker == "edit" else {}))
    Path("elsewhere").mkdir()
    if blocker == "file for folder":
        (OUT / "csv").write_text("mine")
    elif blocker == "linked folder":
        (OUT / "csv").symlink_to("../elsewhere")
    else:
        (path := OUT / "csv/b").parent.mkdir(exist_ok=True)
        {"folder": path.mkdir, "dangling link": lambda: path.symlink_to("x")}.get(
            blocker, lambda: path.write_text("9")
        )()
    before = files(".")
    with pytest.raises(TracemergeError, match=r"out/csv.* is not replaced"):
        publish({"a": "2", "csv/b": "2"})
    assert files(".") == before


def test_an_edited_file_that_is_no_longer_written_stays():
    publish({"a": "1", "b": "1"})
    (OUT / "b").write_text("2")
    publish({"a": "1"})
    assert (OUT / "b").read_text() == "2"


def test_a_list_that_points_outside_the_folder_deletes_nothing():
    publish({"a": "1"})
    listed = json.loads((OUT / MANIFEST).read_text())
    Path("mine").write_text("1")
    listed["kinds"]["merge"] |= dict.fromkeys(["../mine", str(Path("mine").resolve())], listed["kinds"]["merge"]["a"])
    (OUT / MANIFEST).write_text(json.dumps(listed))
    publish({"a": "2"})
    assert Path("mine").read_text() == "1"


def test_a_failed_first_run_leaves_no_folder():
    with pytest.raises(KeyboardInterrupt), staging_folder(Path("new/out")) as stage:
        (stage / "a").write_text("1")
        raise KeyboardInterrupt
    assert files(".") == {}


@pytest.mark.parametrize("failing", range(6))
def test_a_move_that_fails_puts_the_old_files_back(failing, monkeypatch):
    publish({"a": "1", "old/b": "1"})
    before, moves, replace = visible(), iter(range(99)), Path.replace

    def full_once(source, target):
        if next(moves) == failing:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", full_once)
    with pytest.raises(TracemergeError, match="No space left"):
        publish({"a": "2", "new/c": "2"})
    assert visible() == before
    publish({"a": "3"})
    assert visible() == {"a": b"3"}


STOPPED = """
import os, signal, sys
from pathlib import Path
from tracemerge.export.folder import staging_folder
number, when = int(sys.argv[1]), sys.argv[2]
replace = Path.replace
def stopping(source, target):
    if when == "moving" and source.match("new/b"):
        os.kill(os.getpid(), number)
    return replace(source, target)
Path.replace = stopping
with staging_folder(Path("out")) as stage:
    (stage / "a").write_text("2")
    if when == "writing":
        os.kill(os.getpid(), number)
    (stage / "b").write_text("2")
"""


def stop(number, when):
    publish({"a": "1", "b": "1"})
    done = subprocess.run(
        [sys.executable, "-c", STOPPED, str(int(number)), when], env=environment(), capture_output=True
    )
    assert done.returncode in (-number, 128 + number), done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize(("when", "kept"), [("writing", b"1"), ("moving", b"2")])
def test_a_signal_leaves_all_the_old_files_or_all_the_new(number, when, kept):
    stop(number, when)
    assert visible() == {"a": kept, "b": kept}


def test_a_kill_never_mixes_two_results_and_a_rerun_recovers():
    stop(signal.SIGKILL, "moving")
    assert [path.read_text() for path in OUT.glob("[ab]")] == ["2"]
    publish({"a": "3", "b": "3"})
    assert [path.read_text() for path in OUT.glob("[ab]")] == ["3", "3"]


@pytest.mark.parametrize("most_bytes", [1000, 60_000])  # the first stops Parquet, the second only the larger files
def test_a_merge_that_runs_out_of_room_keeps_the_earlier_result(most_bytes):
    inputs = solver()
    tracemerge.merge(*inputs, output=OUT)
    before = files(OUT)
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))  # noqa: E731
    said = refusal("merge", *inputs, "-o", OUT, preexec_fn=limit, env={"PYTHONDONTWRITEBYTECODE": "1"})
    assert "Cannot write to out" in said
    assert files(OUT) == before


def test_what_a_killed_process_left_is_removed_by_the_next_and_what_is_in_use_is_not():
    code = "with scratch_folder(Path()) as folder: (folder / 'left').touch(); os.kill(os.getpid(), 9)"
    imports = "import os; from pathlib import Path; from tracemerge.formats.atomic import scratch_folder"
    with scratch_folder(Path()) as in_use:
        (in_use / "kept").touch()
        subprocess.run([sys.executable, "-c", f"{imports}\n{code}"], env=environment())
        assert len(list(Path().glob(".partial*/*"))) == 2
        with scratch_folder(Path()):
            assert [path.name for path in Path().glob(".partial*/*")] == ["kept"]
