import subprocess
import sys

from tests.support import DEMO
from tracemerge.readers.registry import FORMATS

MERGE = "import sys, tracemerge; tracemerge.merge(*sys.argv[1:]); print(*sys.modules)"


def test_a_merge_imports_only_the_readers_of_its_files():
    loaded = subprocess.run([sys.executable, "-c", MERGE, *DEMO], capture_output=True, text=True, check=True).stdout
    readers = {f"tracemerge.{one.module}" for one in FORMATS.values()} | {"tracemerge.readers.text"}
    assert readers & set(loaded.split()) == {"tracemerge.readers.nsys", "tracemerge.readers.recording"}


def test_every_format_names_a_module_that_reads():
    for one in FORMATS.values():
        assert hasattr(one.reader, "read") or hasattr(one.reader, "read_run"), one.name
