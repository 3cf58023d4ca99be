"""Programs with markers, built once for all tests."""

import atexit
import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from textwrap import dedent
from unittest.mock import patch

from tests.support import ROOT, environment
from tracemerge.formats.marks import read_marks
from tracemerge.recorder import markers

EXAMPLES = ROOT / "examples"
COMPILERS = {".c": "gcc", ".cpp": "g++", ".f90": "gfortran"}


@cache
def scratch():
    folder = Path(tempfile.mkdtemp(prefix="tracemerge-markers-"))
    atexit.register(shutil.rmtree, folder)
    return folder


def own_cache():
    return {"XDG_CACHE_HOME": str(scratch() / "cache")}


@cache
def flags():
    with patch.dict(os.environ, own_cache()):
        return markers.flags()


def loaded():
    """The marker library, in this process."""
    return ctypes.CDLL(f"{flags()[1].removeprefix('-L')}/libtracemerge.so")


@cache
def compiled(source, *options):
    """A program from a path or from C text. By default it is linked with the markers."""
    output = Path(tempfile.mkdtemp(dir=scratch())) / "program"
    if isinstance(source, str):
        output.with_suffix(".c").write_text(dedent(source))
        source = output.with_suffix(".c")
    subprocess.run([COMPILERS[source.suffix], source, "-o", output, "-pthread", *(options or flags())], check=True)
    return output


def heat():
    return compiled(EXAMPLES / "kokkos" / "heat.cpp", "-I/usr/include/trilinos", "-ltrilinos_kokkoscore", "-ldl")


def python(program):
    return [sys.executable, "-c", dedent(program)]


def marked(command, *, env=None, status=0, folder="marks", until_ns=None, **options):
    """Run a program as a recorder would. Return its marks, and the finished process."""
    with patch.dict(os.environ, own_cache()):
        variables = markers.environment(folder, **options)
    done = subprocess.run(command, env=environment(**variables, **(env or {})), capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return read_marks(folder, until_ns), done


def counts(ranges):
    return {name: count for name, count in ranges.name.value_counts().items() if count}


def span(ranges, name):
    (found,) = ranges[ranges.name == name].itertuples()
    return found


def holds(outer, inner):
    return outer.start_ns <= inner.start_ns <= inner.end_ns <= outer.end_ns
