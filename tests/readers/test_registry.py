import subprocess
import sys

from tests.support import DEMO
from tracemerge.readers.registry import FORMATS

MERGE = "import sys, tracemerge; tracemerge.merge(*sys.argv[1:]); print(*sys.modules)"


def test_a_merge_imports_only_what_its_files_need():
    loaded = subprocess.run([sys.executable, "-c", MERGE, *DEMO], capture_output=True, text=True, check=True).stdout
    readers = {f"tracemerge.{one.module}" for one in FORMATS.values()} | {"tracemerge.readers.text"}
    assert readers & set(loaded.split()) == {"tracemerge.readers.nsys", "tracemerge.readers.recording"}
    assert "tracemerge.waiting" not in loaded


def test_every_format_names_a_module_that_reads():
    for one in FORMATS.values():
        assert hasattr(one.reader, "read") or hasattr(one.reader, "read_run"), one.name


def test_numpys_warnings_about_our_arithmetic_are_hidden_and_the_users_own_are_not():
    divide = "exec('numpy.ones(1) / 0', {{'numpy': numpy, '__name__': '{}'}})"
    for module, shown in (("tracemerge.attribute", False), ("mine", True)):
        code = f"import numpy, tracemerge.readers; {divide.format(module)}"
        run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
        assert ("RuntimeWarning" in run.stderr) == shown
