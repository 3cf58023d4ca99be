import gzip
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import environment
from tests.support.profilers import Proto
from tests.support.reading import read_paths
from tracemerge.model.errors import TracemergeError
from tracemerge.readers import limits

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
