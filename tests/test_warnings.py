"""Warnings that no test of their own part provokes, and the rule that every code has a test."""

import ast
import json
import re
import resource
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import tracemerge
from tests.support import FIXTURES, ROOT, codes, printed, said, summary
from tests.support.attribution import merged
from tests.support.captures import aligned, launched, power, program, ranges, trace
from tests.support.fleet import job
from tests.support.gpus import Gpus
from tests.support.omnistat import POWER, lines, reply, series
from tests.support.processes import recorder, until, waiter
from tests.support.profilers import Proto
from tests.support.reading import read
from tests.support.results import STORED
from tests.support.simulation import simulate
from tests.support.tables import capture
from tracemerge.formats import sweep
from tracemerge.model.capture import Capture, Clock
from tracemerge.model.codes import LOSSES, OMISSIONS, WARNINGS

PAIR = (("a", 0.5, 400), ("b", 0.501, 100))  # name, first start and watts of two kernels that always alternate


def expected_texts(node):
    """The texts in a test's assertions and parameters, but for those that it says are absent."""
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.NotIn | ast.NotEq):
        return
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value.strip("[]")
    for child in ast.iter_child_nodes(node):
        yield from expected_texts(child)


def reads_warnings(node):
    """Whether a statement looks at what the product warned of: through a helper, a result, or the printed code."""
    return re.search(
        r"codes\(|said\(|levels\(|doubts\(|compare\.json|warning|caveat|\.code\b|'code'|\[\w+\]'", ast.unparse(node)
    )


def test_some_test_expects_each_warning():
    expected = set()
    for path in ROOT.glob("tests/**/test_*.py"):
        for test in ast.parse(path.read_text(encoding="utf-8")).body:
            statements = [node for node in ast.walk(test) if isinstance(node, ast.Assert | ast.Assign)]
            if checks := [node for node in statements if reads_warnings(node)]:
                for part in [*checks, *getattr(test, "decorator_list", ())]:
                    expected.update(expected_texts(part))
    assert sorted(set(WARNINGS) - expected) == []


def test_every_warning_in_the_source_is_registered():
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tracemerge/**/*.py"))
    given = set(re.findall(r'Caveat\(\s*"(\w+)"', source))
    assert len(given) > 50 and given <= set(WARNINGS)


def test_a_stored_warning_is_its_code_message_and_level():
    Path("meter.csv").write_text("time_s,node_power_w\n0,50\n1\n2,50\n3,50\n")
    (dropped,) = [warning for warning in summary("meter.csv")["warnings"] if warning["code"] == "rows_dropped"]
    assert list(dropped) == ["code", "message", "level"]
    assert Path("out/csv/warnings.csv").read_text().splitlines()[0].replace('"', "") == "code,message,level"


def test_a_unix_time_with_no_unit():
    found = capture("time,node_power_w\n1706708700000,50\n1706708701000,60\n")
    assert (codes(found), found.readings.time_ns[0]) == (["unit_assumed"], 1706708700 * 10**9)


def test_a_kokkos_file_with_no_rows():
    assert codes(capture("name,type,start_time_epoch_ns,end_time_epoch_ns,duration_ns\n")) == ["no_rows"]


def test_an_export_that_does_not_say_when_the_job_ran():
    with pytest.raises(tracemerge.TracemergeError, match="does not say when job 7 ran"):
        capture(lines(series(POWER, [400, 410], card="0")), job="7")


def test_a_servers_own_warning_is_passed_on():
    answer = json.loads(reply(series(POWER, [400, 410], card="0"))) | {"warnings": ["shard 2 is down"]}
    (message,) = said(capture(json.dumps(answer)), "server_warning")
    assert "shard 2 is down" in message


def test_kernels_that_name_no_gpu():
    written = Proto().slice("rocm_hip_stream", "k", 1, 2, "HIP Activity Stream 3").write()
    assert codes(read(written)) == ["unplaced_kernels"]


def test_a_newer_recording_beside_the_one_given():
    runs = sorted(
        (FIXTURES / name / "power.parquet" for name in ("demo", "counters")), key=lambda p: read(p).measured_span
    )
    older, newer = shutil.copy(runs[0], "power.parquet"), "power.2.parquet"
    shutil.copy(runs[1], "unrelated.parquet")
    assert not said(tracemerge.merge(older), "newer_recording")
    shutil.copy(runs[1], newer)
    (message,) = said(tracemerge.merge(older), "newer_recording")
    assert message.startswith(newer)
    assert not said(tracemerge.merge(newer), "newer_recording")


def test_a_trace_with_no_unix_time_beside_another_trace():
    unplaced = trace(program(), "zero.json", origin_ns=0, clock=Clock("zero"))
    (message,) = said(aligned(trace(program()), unplaced), "clock_unknown")
    assert "--offset zero.json=" in message


def test_work_with_no_launch_beside_work_with_one():
    whole = launched([("step", 0, 10)], ("a", 1), ("b", 2))
    assert not said(merged(whole), "unlinked_work")
    (message,) = said(merged(replace(whole, calls=whole.calls[:1])), "unlinked_work")
    assert message.startswith("50%")


def test_regions_that_the_sensor_cannot_tell_apart():
    rows = [(name, n / 500 + at, n / 500 + at + 0.001, watts, 0) for n in range(1500) for name, at, watts in PAIR]
    run = simulate(rows, 4, noise_w=4)
    regions = ranges(*((f"in {name}", start, end) for name, start, end, _, _ in rows))
    (message,) = said(merged(trace(run, ranges=regions), power(run)), "unresolved_regions")
    assert message.startswith("2 regions")


def test_a_gpu_that_does_not_answer_beside_one_that_does():
    gpus = Gpus(count=2)
    gpus.set(1, fail="all")
    gpus.record(*gpus.load(200, 0.1))
    (message,) = said(read(), "gpu_missing")
    assert "GPU 1 does not answer" in message


def test_a_disk_that_is_full_for_a_while():
    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, resource.RLIM_INFINITY))

    env = Gpus().env | {"PYTHONDONTWRITEBYTECODE": "1"}  # or Python would store bytecode that is cut short
    with recorder("--", *waiter(), env=env, preexec_fn=small_files) as process:
        until(lambda: Path("go.ready").exists() and Path("power.parquet").stat().st_size == 3000)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        Path("go").touch()
        assert process.wait() == 0
    assert "disk_full" in codes(read())


def test_a_sweep_with_runs_still_to_take():
    Path("sweep").mkdir()
    stored = json.loads((FIXTURES / "formats" / "sweep-1.json").read_text())
    stored["runs"] = [stored["runs"][0] | {"state": state} for state in ("done", "waiting", "waiting")]
    Path("sweep/sweep.json").write_text(json.dumps(stored))
    (warning,) = sweep.load(Path("sweep")).left_out()
    assert (warning.code, warning.message[:6]) == ("sweep_unfinished", "2 of 3")


def test_hosts_that_fail_alike_warn_once_and_one_that_fails_otherwise_keeps_its_words():
    job(8)
    offsets = {f"node{number}.parquet": 1000 for number in range(5)} | {"node5.parquet": 1e12}
    alike, other = said(tracemerge.merge("job", offset=offsets, jobs=1), "host_failed")
    assert alike.startswith("On 5 hosts (node[0-4])")
    assert "more than a century" in other


def levels(result):
    return {caveat.code: caveat.level for caveat in result.warnings}


def test_notes_are_shown_apart_and_keep_their_level_when_stored():
    replay = FIXTURES / "replay"
    shown = printed("merge", replay / "power.parquet", replay / "run.sqlite.xz", "-o", "out")
    assert "Warning" not in shown and re.search(
        r"Note \[unresolved_kernels\] .* a learned prior .* `tracemerge replay`", shown
    )
    assert shown.count("power cap") == 1
    stored = levels(tracemerge.load("out"))
    assert {"power_cap", "unresolved_kernels"} <= set(stored) and set(stored.values()) == {"note"}


def test_a_result_of_the_first_release_gets_its_levels_from_its_codes():
    stored = Path(shutil.copytree(STORED, "old"), "summary.json")
    warnings = [{"code": code, "message": "Words."} for code in ("gap", "power_cap")]
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"warnings": warnings}))
    assert levels(tracemerge.load("old")) == {"gap": "warning", "power_cap": "note"}


def test_no_note_hides_a_loss():
    assert {WARNINGS[code].level for code in LOSSES | OMISSIONS} == {"warning"}


def test_spans_are_a_warning_only_if_nothing_shows_that_regions_wait():
    assert levels(tracemerge.merge(FIXTURES / "markers"))["spans"] == "note"  # which its readings show
    rows = [("k", 0.5 + n * 0.4, 0.8 + n * 0.4, 150 + 250 * (n % 2), 0) for n in range(10)]
    recording = power(simulate(rows, 5, noise_w=2))

    def level(late_s, **about):
        regions = ranges(*(("ab"[n % 2], start - late_s, end - late_s) for n, (_, start, end, *_) in enumerate(rows)))
        marked = Capture("marks", "test", recording.host, ranges=regions, about=about)
        return levels(merged(marked, recording))["spans"]

    assert (level(0), level(0.15), level(0.15, fenced=True)) == ("note", "warning", "note")
