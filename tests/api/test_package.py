"""The package as Python users meet it: its names, its docstrings, its objects and its errors."""

import errno
import inspect
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import tracemerge
from tests.support import FIXTURES, ROOT, environment
from tests.support.programs import solver
from tests.support.results import STORED
from tracemerge import Report, TracemergeError
from tracemerge.model.schema import TABLES

RECORDING = FIXTURES / "formats" / "recording-1.parquet"
FUNCTIONS = [getattr(tracemerge, name) for name in tracemerge.__all__ if name.islower()]
TYPES = [getattr(tracemerge, name) for name in tracemerge.__all__ if name[0].isupper()]
RETURNED = [kind for kind in TYPES if kind not in (tracemerge.Caveat, TracemergeError)]
METHODS = [
    value for kind in RETURNED for name, value in vars(kind).items() if inspect.isfunction(value) and name[0] != "_"
]


def documented(thing, section):
    lines = inspect.getdoc(thing).partition(f"\n{section}:\n")[2].partition("\n\n")[0].splitlines()
    return [line.split(":")[0].strip(" *") for line in lines if not line.startswith(" " * 5)]


def test_dir_lists_the_public_names_without_loading_them():
    code = "import sys, tracemerge as t; print(sorted(set(t.__all__) - set(dir(t))), 'pandas' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment(), text=True) == "[] False\n"


def test_the_exported_types_are_those_that_users_get():
    result = tracemerge.merge(FIXTURES / "formats" / "journal-1.parquet")
    assert type(result) is Report and {type(caveat) for caveat in result.warnings} == {tracemerge.Caveat}
    Path("table.csv").write_text("mhz,time_s,energy_j\n800,2,400\n1000,1.5,345\n")
    assert type(tracemerge.compare("table.csv")) is tracemerge.Comparison
    assert type(tracemerge.diff(STORED, STORED)) is tracemerge.DifferenceReport


@pytest.mark.parametrize("function", [*FUNCTIONS, *METHODS], ids=lambda function: function.__name__)
def test_every_parameter_is_documented_in_order_and_so_is_what_is_returned(function):
    signature = inspect.signature(function)
    assert documented(function, "Args") == [name for name in signature.parameters if name != "self"]
    assert ("\nReturns:\n" in inspect.getdoc(function)) == (signature.return_annotation is not None)


@pytest.mark.parametrize("kind", RETURNED, ids=lambda kind: kind.__name__)
def test_every_attribute_of_a_returned_type_is_documented(kind):
    tables = {*TABLES} - {"kernels"} if kind is Report else set()  # one entry stands for them all
    assert set(documented(kind, "Attributes")) == {one.name for one in fields(kind) if one.name[0] != "_"} - tables


def test_the_exact_version_follows_every_file_of_the_source_and_is_kept_in_results():
    def version_of_copy():
        command = [sys.executable, "-m", "tracemerge", "--version"]
        return subprocess.check_output(command, env=environment(PYTHONPATH="."), text=True).split()[1]

    shutil.copytree(ROOT / "tracemerge", "tracemerge", ignore=shutil.ignore_patterns("__pycache__"))
    versions = [version_of_copy()]
    for name in "tracemerge.h", "version.py":
        with next(Path("tracemerge").rglob(name)).open("a") as file:
            file.write("\n")
        versions.append(version_of_copy())
    assert len(set(versions)) == 3 and all(one.startswith(f"{tracemerge.__version__}+") for one in versions)
    result = tracemerge.merge(*solver(), output="out")
    assert tracemerge.load("out").about["merge"]["versions"]["tracemerge"] == versions[0]
    result.save_paper("paper")
    assert any(versions[0] in file.read_text() for file in Path("paper").glob("methods*"))
    assert f"\nversion: {tracemerge.__version__}\n" in (ROOT / "CITATION.cff").read_text()


def test_results_compare_and_hash_by_identity():
    Path("table.csv").write_text("mhz,time_s,energy_j\n800,2,400\n1000,1.5,345\n")
    result = tracemerge.load(STORED)
    makers = (
        lambda: tracemerge.load(STORED),
        lambda: tracemerge.diff(result, result),
        lambda: tracemerge.compare("table.csv"),
    )
    for make in makers:
        a, b = make(), make()
        assert (a == a, a == b, [b, a].index(a), len({a, b, a})) == (True, False, 1, 2)


@pytest.mark.parametrize("output", [None, "out"])
@pytest.mark.parametrize(
    "problem",
    [FileNotFoundError(errno.ENOENT, "No such file", "my.log"), BrokenPipeError(), OSError(errno.ENOSPC, "No space")],
    ids=repr,
)
def test_an_error_of_the_progress_callback_reaches_the_caller_as_it_is(output, problem):
    def progress(step):
        if step.startswith("Attributing"):
            raise problem

    with pytest.raises(OSError) as raised:
        tracemerge.merge(RECORDING, output=output, progress=progress)
    assert raised.value is problem
    assert not Path("out").exists()


def test_an_output_that_cannot_be_made_is_not_said_to_lack_room():
    Path("file").touch()
    with pytest.raises(TracemergeError, match=r"Cannot write to file/out: Not a directory\. Check it, or name another"):
        tracemerge.merge(RECORDING, output="file/out")
