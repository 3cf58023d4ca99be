"""Over the whole product: nothing is lost or leaked, names stay text, and damaged input is mended or refused."""

import csv
import io
import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pyarrow.parquet as pq
import pytest

import tracemerge
from tests.support import codes, refusal, row, run
from tests.support.files import EPOCH_NS, Nsys, ns, write_recording
from tests.support.gpus import Gpus
from tests.support.profilers import Proto, Rocpd, event, kineto
from tests.support.simulation import LEAD_S, STEP_S, schedule, simulate
from tracemerge.model.errors import TracemergeError

SECRET = "hunter2-planted"
HOSTILE = [
    "'); drop table kernels;--",
    "$(touch pwned)`touch pwned`",
    "<img src=x onerror=alert(1)>",
    "=1+1",
    "\x1b]0;title\x07\x1b[31mred",
    "a\0b",
    r"$\frac{a$ {{7*7}} %s [bold]",
]


@pytest.fixture(scope="module")
def sound():
    random = np.random.default_rng(1)
    return simulate(schedule(random, {"hot": 350, "cool": 60}, 6, 0.02, 0.2), 6, random, noise_w=3)


def files(folder="."):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def unpacked(path):
    """A file's bytes, and the text in it that compression or a database's pages would hide."""
    data = path.read_bytes()
    assert not data.startswith((b"\x1f\x8b", b"PK", b"\x28\xb5\x2f\xfd")), f"{path} needs unpacking here"
    if data.startswith(b"PAR1"):
        data += repr(pq.read_table(path).to_pydict()).encode()
    elif data.startswith(b"SQLite"):
        with closing(sqlite3.connect(path)) as db:
            data += "".join(db.iterdump()).encode()
    return data


def holding(words, paths):
    return {path.suffix for path in paths if words.encode() in unpacked(path)}


def nsys_with_secret():
    trace = Nsys(1).range("marked", 0.1, 0.9).kernel("work", 0.2, 0.8)
    trace.insert("TARGET_INFO_SYSTEM_ENV", "DeviceEnvironment", f"TOKEN={SECRET};RANK=0")
    trace.db.execute("create table META_DATA_CAPTURE (name, value)")
    trace.insert("META_DATA_CAPTURE", "PROCESS_0:ENVIRONMENT_VARIABLE", f'TOKEN="{SECRET}"')
    trace.string(f"TOKEN={SECRET}")
    return trace.write()


def pytorch_with_secret():
    events = [
        event("user_annotation", "marked", 1e5, 8e5, environment=SECRET),
        event("cuda_runtime", "cudaLaunchKernel", 2e5, correlation=1),
        event("kernel", "work", 2e5, 6e5, device=0, stream=7, correlation=1),
    ]
    return kineto(events, env={"TOKEN": SECRET}, distributedInfo={"rank": 0, "store": SECRET}, after={"env": SECRET})


def rocprof_sys_with_secret():
    trace = Proto().slice("rocm_marker_api", "marked", ns(0.1), ns(0.9)).kernel("work", ns(0.2), ns(0.8), ns(0.15))
    trace.slice("host", "main", 0, ns(1), environment=f"TOKEN={SECRET}")
    trace.packet(track_descriptor={"uuid": 9, "process": {"pid": 9, "cmdline": ["env", f"TOKEN={SECRET}"]}})
    Path("metadata.json").write_text(json.dumps({"rocprofiler-systems": {"environment": [{"TOKEN": SECRET}]}}))
    return trace.counter("GPU [0] Power (S)", [(ns(n / 10), 100 + n) for n in range(11)]).write()


def rocpd_with_secret():
    trace = Rocpd(3, environment={"TOKEN": SECRET}).roctx("marked", ns(0.1), ns(0.9))
    return trace.kernel("work", ns(0.2), ns(0.8), ns(0.15)).write()


@pytest.mark.parametrize("make", [nsys_with_secret, pytorch_with_secret, rocprof_sys_with_secret, rocpd_with_secret])
def test_a_profilers_environment_reaches_no_output_and_inputs_stay_as_they_were(make):
    assert holding(SECRET, [make()])
    before = {path: path.read_bytes() for path in files()}
    result = tracemerge.merge(".", output="out", calls_as=["csv", "sqlite"])
    assert holding("marked", files("out")) >= {".json", ".html", ".pftrace", ".parquet", ".csv", ".sqlite"}
    assert not holding(SECRET, files("out"))
    assert SECRET not in repr(result) + result.markdown()
    assert {path: path.read_bytes() for path in files() if path.parts[0] != "out"} == before


def test_the_recorders_environment_reaches_no_output():
    done = run("record", "--tail", 0, "--csv", "power.csv", "--", "sleep", 0.3, env=Gpus().env | {"TOKEN": SECRET})
    tracemerge.merge("power.parquet", output="out")
    outputs = [Path("power.parquet"), Path("power.csv"), *files("out")]
    assert holding("sleep", outputs)
    assert not holding(SECRET, outputs)
    assert SECRET not in done.stderr


def test_hostile_names_stay_text_in_every_command():
    simulated = simulate([(name, 0.2 + n / 2, 0.6 + n / 2, 100 + 30 * n, 0) for n, name in enumerate(HOSTILE)], 4)
    trace = simulated.trace(host=HOSTILE[4]).range(b"not \xff UTF-8", 3.7, 3.8).write()
    for number, name in enumerate(HOSTILE):
        about = {"tags": {HOSTILE[4]: name}, "runs": [[EPOCH_NS, EPOCH_NS + ns(3 + number / 10)]], "command": HOSTILE}
        power = {(0, "power_sample"): (simulated.times, simulated.readings)}
        write_recording(power, f"{number}.parquet", HOSTILE[4], model=HOSTILE[2], **about)
    result = tracemerge.merge(trace, "0.parquet", output="out")
    assert {name: row(result.kernels, name)["energy_j"] for name in HOSTILE[3:]} == pytest.approx(
        simulated.truth[HOSTILE[3:]].to_dict(), rel=0.02
    )
    for arguments in (
        ["report", "out"],
        ["diff", "out", "out", "-o", "changed"],
        ["compare", *sorted(Path().glob("*.parquet")), "-o", "compared"],
        ["inspect", HOSTILE[4]],
    ):
        done = run(*arguments, check=arguments[0] != "inspect")
        assert {c for c in done.stdout + done.stderr if not c.isprintable()} == {"\n"}
    for path in files():
        data = path.read_bytes()
        assert path.name != "pwned"
        assert path.suffix not in (".html", ".md") or b"<img src=x" not in data.replace(b"\\<", b""), path
        if path.suffix == ".csv":
            assert not any(cell.startswith("=") for cells in csv.reader(io.StringIO(data.decode())) for cell in cells)
        assert path.suffix != ".svg" or ElementTree.fromstring(data).tag.endswith("svg")
    with closing(sqlite3.connect(next(Path("out").glob("*.sqlite")))) as db:
        assert {name for (name,) in db.execute("select name from kernels")} >= {HOSTILE[0], *HOSTILE[3:]}


def test_read_only_inputs_with_odd_paths_merge_in_any_locale_and_zone(sound):
    folder = Path("été 100%?#'[1]")
    folder.mkdir()
    trace, recording = sound.write()
    trace = trace.rename(folder / os.fsdecode(b"caf\xe9.sqlite"))
    recording = recording.rename(folder / "power.parquet")
    (folder / os.fsdecode(b"\xe9.txt")).write_text("a stray")
    for path in (trace, recording, folder):
        path.chmod(0o555)
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "TZ": "NPT-5:45"}
    assert "2026-09-21 14:13:20 UTC" in run("merge", folder, "-o", "résultat", env=env).stdout
    found = tracemerge.load("résultat").kernels.set_index("name").energy_j
    assert found.to_dict() == pytest.approx(sound.truth.to_dict(), rel=0.01)


def damaged(sound, kind):
    """(signal, times, values)"""
    random = np.random.default_rng(0)
    times, watts, some = sound.times, sound.readings, random.random(len(sound.times)) < 0.05
    order, hole = random.permutation(len(times)), (times > 2) & (times < 4)
    slow = times[::5]
    joules = 5000 + np.cumsum(sound.true_w)[((slow + LEAD_S) / STEP_S).astype(int)] * STEP_S
    return {
        "unsorted": ("power_sample", times[order], watts[order]),
        "repeated": ("power_sample", np.tile(times, 2), np.tile(watts, 2)),
        "nan": ("power_sample", times, np.where(some, np.nan, watts)),
        "negative": ("power_sample", times, np.where(some, -1, watts)),
        "zero": ("power_sample", times, np.where(some, 0, watts)),
        "zero for seconds": ("power_sample", times, np.where(hole, 0, watts)),
        "missing for seconds": ("power_sample", times[~hole], watts[~hole]),
        "reset": ("energy", slow[::-1], (joules - (slow > 3) * joules[slow > 3][0])[::-1]),
        "wrapped": ("energy", slow, joules % 1500),
        "leapt": ("energy", slow, joules + 1e6 * (slow > 3)),
        "stumbled": ("energy", slow, np.where(np.arange(len(slow)) == 30, 0, joules)),
    }[kind]


@pytest.mark.parametrize(
    ("kind", "warned"),
    [
        *((kind, []) for kind in ("unsorted", "repeated")),
        *((kind, ["bad_readings"]) for kind in ("nan", "negative", "zero")),
        ("zero for seconds", ["bad_readings", "gap"]),
        ("missing for seconds", ["gap"]),
        *((kind, ["counter_reset"]) for kind in ("reset", "wrapped", "leapt")),
        ("stumbled", ["counter_step"]),
    ],
)
def test_damaged_readings_give_the_true_energy_and_say_what_was_mended(sound, kind, warned):
    signal, *series = damaged(sound, kind)
    result = tracemerge.merge(sound.trace().write(), write_recording({(0, signal): series}))
    kernels = result.kernels.set_index("name").loc[sound.truth.index]
    assert codes(result) == warned
    assert list(kernels.energy_j) == pytest.approx(list(sound.truth), rel=0.02)
    assert sound.truth.between(kernels.low_j, kernels.high_j).all()


def test_a_recording_of_a_frozen_sensor_says_so(sound):
    assert codes(tracemerge.merge(write_recording({(0, "power_sample"): (sound.times, 250)}))) == ["frozen_sensor"]


def test_bad_input_gets_one_message_and_leaves_nothing(sound):
    trace, recording = sound.write()
    Path("cut.parquet").write_bytes(recording.read_bytes()[:-50])
    Path("cut.sqlite").write_bytes(trace.read_bytes()[:-5000])
    Path("words.sqlite").write_text("not a database")
    power = {(0, "power_sample"): (sound.times, sound.readings)}
    inputs = {
        "absent.sqlite": "No such file",
        "words.sqlite": "not a format",
        "cut.sqlite": "incomplete",
        "cut.parquet": "cut off",
        Nsys(1).write("empty.sqlite"): "no GPU work",
        write_recording(power, "later.parquet", format=99): "Upgrade",
        write_recording(power, "yesterday.parquet", epoch_ns=EPOCH_NS - ns(90_000)): "does not overlap",
        write_recording({(0, "power"): (sound.times, sound.readings * 1e3)}, "milliwatts.parquet"): "Check the unit",
    }
    before = sorted(Path().iterdir())
    for path, cause in inputs.items():
        with pytest.raises(TracemergeError, match=cause) as problem:
            tracemerge.merge(path, recording if str(path).endswith(".sqlite") else trace, output="out")
        assert str(path) in str(problem.value)
    assert refusal("merge", trace, "cut.parquet").count("\n") == 1
    assert sorted(Path().iterdir()) == before


@pytest.mark.parametrize("name", [None, ""])
def test_work_with_no_name_still_gets_its_energy(name):
    simulated = simulate([("k", 1, 2, 300, 0)], 3)
    trace = Nsys(3).kernel(name, 1, 2).kernel("instant", 2.5, 2.5).write("unnamed.sqlite")
    found = tracemerge.merge(trace, simulated.write()[1], output="out").kernels.set_index("name").energy_j
    assert found.to_dict() == pytest.approx({"(unnamed)": 410, "instant": 0}, rel=0.01)
