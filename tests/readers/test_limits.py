import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tracemerge
from tests.support import COMMAND, environment
from tests.support.files import Nsys, write_recording
from tests.support.profilers import Proto
from tests.support.reading import read_paths
from tests.support.results import STORED
from tracemerge.formats import journal
from tracemerge.model import limits
from tracemerge.model.errors import TracemergeError
from tracemerge.readers import memory

# The cap comes after the imports, whose threads reserve memory by the number of cores.
UNDER_A_CAP = """
import resource, sys
from pathlib import Path
from tracemerge.model.errors import TracemergeError
from tracemerge.model.options import ReadOptions
from tracemerge.readers import read_file

used = int(Path("/proc/self/status").read_text().split("VmData:")[1].split()[0]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (768 << 20),) * 2)
for name in sys.argv[1:]:
    try:
        print([caveat.code for capture in read_file(Path(name), ReadOptions()) for caveat in capture.warnings])
    except TracemergeError as problem:
        print(problem)
"""


def test_files_past_the_limits_are_refused_in_little_memory():
    opening = b'{"schemaVersion": 1, "traceEvents": ['
    Path("bomb").write_bytes(gzip.compress(gzip.compress(bytes(1 << 24)) * 512))  # 8 GiB
    Path("layers").write_bytes(gzip.compress(gzip.compress(gzip.compress(gzip.compress(opening)))))
    Path("deep").write_bytes(opening + b'{"args":' * 200_000)
    Path("endless").write_bytes(opening + b'{"name": "')
    Path("packet").write_bytes(Proto().kernel("k", 1, 2, 1).trace.SerializeToString() + b"\x0a\x80\x80\x80\x80\x04")
    for name in ("endless", "packet"):
        os.truncate(name, 2 << 30)  # sparse
    expected = {
        "bomb": "unpacks to over 256 MiB",
        "layers": "compressed over 3 times",
        "deep": "holds no timed events",
        "endless": "over 64 MiB without a whole event",
        "packet": "truncated_file",
    }
    done = subprocess.run(
        [sys.executable, "-c", UNDER_A_CAP, *expected], capture_output=True, text=True, env=environment()
    )
    assert done.returncode == 0, done.stderr
    for line, words in zip(done.stdout.splitlines(), expected.values(), strict=True):
        assert words in line


def test_a_folder_of_too_many_files_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "FOLDER_FILES", 2)
    for name in "abc":
        Path(name).touch()
    with pytest.raises(TracemergeError, match="over 2 files"):
        read_paths(".")


# Runs the command once for each argument, with 512 MiB to spare and 60 s of CPU for all.
COMMANDS_UNDER_A_CAP = """
import resource, sys
from pathlib import Path
import tracemerge.api.merge
from tracemerge.cli import main

used = int(Path("/proc/self/status").read_text().split("VmData:")[1].split()[0]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (512 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for name in sys.argv[1:]:
    sys.argv = ["tracemerge", "merge", name, "--jobs=1", "-o", "out"]
    try:
        main()
    except SystemExit as ended:
        assert ended.code == 1, name
"""


def refused_under_a_cap(expected):
    command = [sys.executable, "-c", COMMANDS_UNDER_A_CAP, *expected]
    done = subprocess.run(command, capture_output=True, text=True, env=environment(OMP_NUM_THREADS="1"))
    assert done.returncode == 0, done.stderr
    for line, (name, words) in zip(done.stderr.splitlines(), expected.items(), strict=True):
        assert words in line and name in line and len(line) < 400
    assert not Path("out").exists()


def nested(names, end=None):
    trace = Nsys(2).kernel("k", 1.2, 1.3)
    for number, name in enumerate(names):
        trace.range(name, number / len(names), end and end - number * 1e-6)
    return trace


def repeated_parquet(path, millions, device="GPU-0", rows=10**6):
    """A recording's million rows, many times over."""
    schema = pq.read_schema(write_recording({(0, "power"): ([0, 1], 100)}, path))
    labels = [pa.DictionaryArray.from_arrays(np.zeros(rows, np.int8), [name]) for name in (device, "power")]
    table = pa.table([np.zeros(rows, "M8[ns]"), *labels, np.zeros(rows)], schema.names)
    with pq.ParquetWriter(path, table.schema, store_schema=False, write_statistics=False) as writer:
        for _ in range(millions):
            writer.write_table(table)
        writer.add_key_value_metadata(schema.metadata)


def test_deep_nesting_and_long_names_are_refused():
    long = "x" * 20_000_000
    nested(["step"] * 5000).write("unclosed.sqlite")
    nested(["step"] * 501, end=2).write("deep.sqlite")
    wide = nested(["y" * 200_000], end=2)
    for number in range(3000):
        wide.range("".join(chr(97 + int(digit)) for digit in str(number)), 1 + number / 4000, 1 + (number + 1) / 4000)
    wide.write("wide.sqlite")
    Nsys(2).kernel(long, 0, 1).write("kernel.sqlite")
    nested([long], end=2).write("range.sqlite")
    Nsys(2, host=long).kernel("k", 0, 1).write("host.sqlite")
    write_recording({(0, "power"): ([0, 1], 100)}, "tag.parquet", tags={"note": long})
    Path("name.csv").write_text(f"start_s,end_s,name\n0,1,a\n1,2,{long[:300_000]}\n")
    events = [{"ph": "X", "cat": "kernel", "name": name, "ts": 1, "dur": 1} for name in ("a", long, "b")]
    Path("name.json").write_text(json.dumps({"schemaVersion": 1, "traceEvents": events}))
    refused_under_a_cap(
        dict.fromkeys(["unclosed.sqlite", "deep.sqlite"], "nest over 500 deep")
        | {"wide.sqlite": "the limit is 500,000,000"}
        | dict.fromkeys(
            ["kernel.sqlite", "range.sqlite", "host.sqlite", "tag.parquet", "name.csv", "name.json"], "limit is 250,000"
        )
    )


def test_what_is_too_large_is_refused_and_running_out_of_memory_says_so():
    header, rows = b"time_s,power_w\n", b"1790000000.125,250.5\n" * 500_000
    Path("log.csv.gz").write_bytes(gzip.compress(header) + gzip.compress(rows) * 480)  # 12 MB, of 5 GB
    for name, size in (("huge.csv", 5 << 30), ("large.csv", 3 << 30)):
        Path(name).write_bytes(header + rows)
        os.truncate(name, size)
    repeated_parquet("alike.parquet", 10)
    Path("journal").write_bytes(journal.HEAD)
    os.truncate("journal", 4 << 30)
    repeated_parquet("labels.parquet", 1, device="d" * 100_000, rows=50_000)
    refused_under_a_cap(
        {
            "log.csv.gz": "unpacks to over 256 MiB",
            "huge.csv": "over 4 GiB of text",
            "large.csv": "not enough memory",
            "journal": "holds no readings",
            "alike.parquet": "has 10,000,000 rows",
            "labels.parquet": "Out of memory",
        }
    )


def test_nesting_and_names_at_the_limit_merge():
    trace = nested(["step"] * limits.DEPTH, end=2).kernel("k<" * (limits.NAME_CHARS // 2), 1.4, 1.5).write()
    result = tracemerge.merge(trace, write_recording({(0, "power"): (np.arange(-1, 3, 0.02), 100)}), output="out")
    assert list(result.regions.energy_j) == pytest.approx([20] * limits.DEPTH, rel=0.01)


def test_too_many_rows_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "ROWS", 2)
    for path in (nested("abc", end=2).write(), write_recording({(0, "power"): ([0, 1, 2], 100)})):
        with pytest.raises(TracemergeError, match="3 rows, and the limit is 2"):
            read_paths(path)


def test_a_recording_that_cannot_fit_is_refused_unread(monkeypatch):
    monkeypatch.setattr(memory, "machine_bytes", lambda: 1000)
    with pytest.raises(TracemergeError, match=r"not enough memory for power\.parquet.*--mem"):
        read_paths(write_recording({(0, "power"): (np.arange(100), 100)}))


def test_closed_standard_streams_are_no_error():
    for closing, folder, status in (("<&- >&-", STORED, 0), ("2>&-", "absent", 1)):
        command = ["sh", "-c", f'"$@" {closing}', "sh", *COMMAND, "report", folder]
        done = subprocess.run(command, capture_output=True, text=True, env=environment())
        assert (done.returncode, done.stdout, done.stderr) == (status, "", "")
