"""List the public interface, one fact on each line. After a release, keep its list, from an empty folder:

PYTHONPATH=CLONE python -m tests.support.interface > CLONE/fixtures/interface/VERSION.txt
"""

import dataclasses
import inspect
import json
import re
import sqlite3
import typing
from contextlib import closing
from pathlib import Path

import pandas as pd
from typer.main import get_command

import tracemerge
from tests.support import FIXTURES, printed, run
from tests.support.gpus import Gpus
from tests.support.programs import repetition, solver
from tracemerge.cli.app import app
from tracemerge.model.codes import WARNINGS


def parameters(label, function):
    found = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    required = [one.name for one in found if one.default is one.empty and one.kind != one.VAR_POSITIONAL]
    yield f"python {label} requires ({', '.join(required)})"
    for position, one in enumerate(found):
        if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY):
            yield f"python {label}({one.name}=)"
        if one.kind != one.KEYWORD_ONLY:
            yield f"python {label} argument {position} is {'*' if one.kind == one.VAR_POSITIONAL else one.name}"


def attributes(label, kind):
    for name in {*dir(kind), *(field.name for field in dataclasses.fields(kind))}:
        if not name.startswith("_"):
            yield f"python {label}.{name}"
            if inspect.isfunction(getattr(kind, name, None)):
                yield from parameters(f"{label}.{name}", getattr(kind, name))


def columns(label, found):
    yield from attributes(label, type(found))
    for name, value in vars(found).items():
        if isinstance(value, pd.DataFrame):
            yield from (f"column {label}.{name}.{column}" for column in value)


def keys(label, value):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"json {label}.{key}"
            yield from keys(f"{label}.{key}", inner)
    elif isinstance(value, list):
        for inner in value:
            yield from keys(f"{label}[]", inner)


def files(label, folder):
    return (f"file {label}/{path.relative_to(folder)}" for path in Path(folder).rglob("*") if path.is_file())


def of_python():
    for name in tracemerge.__all__:
        yield f"python {name}"
        if name.islower():
            yield from parameters(name, getattr(tracemerge, name))
    for kind in typing.get_args(typing.get_type_hints(tracemerge.measure)["return"]):
        yield from attributes("measure()", kind)
    yield from attributes("record()", *typing.get_args(typing.get_type_hints(tracemerge.record)["return"]))
    yield from (f"warning {code}" for code in WARNINGS)
    header = next(Path(tracemerge.__file__).parent.rglob("tracemerge.h")).read_text()
    yield from (f"c {name}" for name in re.findall(r"void (tracemerge_\w+\([^)]*\));", header))


def of_commands():
    root = get_command(app(None))
    for name, command in {"tracemerge": root, **root.commands}.items():
        yield f"command {name}"
        for one in command.params:
            if one.param_type_name == "option":
                # An option that can be repeated can still be given once.
                forms = [""] if one.is_flag else [" VALUE", *[" VALUE..."] * one.multiple]
                flags = (*one.opts, *one.secondary_opts)
                yield from (f"command {name} {flag}{takes}" for flag in flags for takes in forms)


def of_results():
    journal, counted = FIXTURES / "formats" / "journal-1.parquet", FIXTURES / "counters"
    merges = {
        "steps": (solver(), {"step": "step", "work": {"tokens": 10}, "calls_as": ["csv", "sqlite"]}),
        "runs": ([FIXTURES / "formats" / "recording-1.parquet"], {}),
        "warned": ([journal], {}),
        "counters": ([counted / name for name in ("run.sqlite.xz", "power.parquet", "counters.csv.xz")], {}),
    }
    for folder, (inputs, options) in merges.items():
        result = tracemerge.merge(*inputs, output=folder, **options)
        yield from columns("merge()", result)
        yield from files("merge", folder)
        yield from keys("summary", json.loads(Path(folder, "summary.json").read_text()))
        yield from (f"column merge().calls().{column}" for column in result.calls())
        yield from (f"plot {name}" for name in result.plots)
        for name in ("inputs", "warnings"):
            for one in getattr(result, name)[:1]:
                yield from attributes(f"merge().{name}[]", type(one))
    with closing(sqlite3.connect("steps/tables.sqlite")) as database:
        query = "select m.name, c.name from sqlite_master m, pragma_table_info(m.name) c"
        yield from (f"column sqlite.{table}.{column}" for table, column in database.execute(query))
    for file in (counted / "run.sqlite.xz", journal):
        yield from keys("inspect", json.loads(printed("inspect", file, "--json")))


def of_studies():
    for number, mhz in enumerate(("900", "1200")):
        repetition(f"sweep/{mhz}", number, tags={"mhz": mhz})
    yield from columns("diff()", tracemerge.diff("sweep/900", "sweep/1200", output="diff"))
    yield from columns("compare()", tracemerge.compare("sweep", output="compare"))
    for name in ("diff", "compare"):
        yield from files(name, name)
        yield from keys(name, json.loads(Path(name, f"{name}.json").read_text()))


def of_sensors():
    gpus = Gpus(count=2)
    gpus.set(1, fail="handle")
    yield from keys("sensors", json.loads(run("sensors", "--json", env=gpus.env).stdout))
    yield from keys("calibrate", json.loads(printed("calibrate", FIXTURES / "calibration", "--no-save", "--json")))


def interface():
    return {fact for part in (of_python, of_commands, of_results, of_studies, of_sensors) for fact in part()}


if __name__ == "__main__":
    print(*sorted(interface()), sep="\n")
