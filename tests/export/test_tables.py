import json
import sqlite3
from contextlib import closing
from itertools import product
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
import sqlite_utils

import tracemerge
from tests.support import DEMO, FIXTURES
from tests.support.files import EPOCH_NS, PID, Nsys, uuid
from tests.support.programs import COOL_J, HOT_J, IDLE_J, STEPS, solver
from tracemerge.export import calls
from tracemerge.export.arrow import path_text
from tracemerge.model.schema import TABLES


def query(sql, folder="out"):
    with closing(sqlite3.connect(Path(folder, "tables.sqlite"))) as database:
        return database.execute(sql).fetchall()


def test_every_form_holds_the_same_figures_and_the_keys_hold():
    inputs = *solver(), *solver(host="node1", gpu=1)
    tracemerge.merge(*inputs, output="out", step="step", calls_as=["csv", "sqlite"])
    summary = json.loads(Path("out/summary.json").read_text())
    for name in ("regions", "kernels", "processes", "steps", "per_unit"):
        expected = [row["energy_j"] for row in summary[name]]
        assert expected
        assert list(pd.read_parquet(f"out/parquet/{name}.parquet").energy_j) == expected
        assert list(pd.read_csv(f"out/csv/{name}.csv").energy_j) == pytest.approx(expected, rel=1e-12)
        assert [joules for (joules,) in query(f"select energy_j from {name} order by rowid")] == expected
    assert query("pragma foreign_key_check") == []
    assert {(key[2], key[3]) for key in query("pragma foreign_key_list(region_kernels)")} == {
        ("regions", "path"),
        ("kernels", "name"),
    }
    assert query("select name from pragma_table_info('processes') where pk order by pk") == [("host",), ("pid",)]
    step_j = pytest.approx(2 * STEPS * (HOT_J + COOL_J + IDLE_J), rel=0.01)
    assert query("select path, cost_j from region_costs limit 1") == [("step", step_j)]
    assert dict(query("select name, power_w from kernel_power")) == pytest.approx({"hot": 410, "cool": 210}, rel=0.01)
    assert [host for (host,) in query("select host from host_energy")] == ["node0", "node1"]
    each = pd.read_parquet("out/parquet/calls")
    assert len(each) == len(pd.read_csv("out/csv/calls.csv")) == query("select count(*) from calls")[0][0] == 10 * STEPS
    by_name = each[each.kind == "kernel"].groupby("name", observed=True).energy_j.sum()
    assert dict(by_name) == pytest.approx({row["name"]: row["energy_j"] for row in summary["kernels"]})


def test_single_calls_keep_their_own_names_times_and_bounds(monkeypatch):
    monkeypatch.setattr(calls, "_ROWS_AT_ONCE", 5)
    rows = tracemerge.merge(*solver(), output="out").calls()
    assert not Path("out/csv/calls.csv").exists()
    assert query("select name from sqlite_master where name = 'calls'") == []
    hot, steps = rows[rows.name == "hot"], rows[rows.name == "step"]
    assert list(hot.start_ns - EPOCH_NS) == [250_000_000 + step * 10**9 for step in range(STEPS)]
    columns = ["host", "pid", "tid", "device", "full_name", "path", "by_class"]
    assert set(hot[columns].itertuples(index=False)) == {
        ("node0", PID, PID, uuid(0), "void lib::hot<float>(float *)", "step > solve", False)
    }
    assert ((hot.low_j < HOT_J) & (hot.high_j > HOT_J) & (hot.high_j < 1.1 * HOT_J)).all()
    assert list(steps.full_name) == [f"step {step}" for step in range(STEPS)]
    assert list(steps.idle_j) == pytest.approx([IDLE_J] * STEPS, rel=0.05)
    assert steps.device.isna().all() and hot.idle_j.isna().all()


def test_names_stay_text():
    formulas, others = ["=1+1", "+1", "-2+3", "@A1", " =1"], ["x'); drop table kernels; --", 'a,"b"\nc é']
    trace = Nsys(10)
    for at, name in enumerate(formulas + others):
        trace.range(name, at, at + 0.5).kernel(name, at, at + 0.5)
    tracemerge.merge(trace.write(), output="out", calls_as=["csv", "sqlite"])
    for table in ("kernels", "regions", "region_kernels", "calls"):
        assert set(pd.read_csv(f"out/csv/{table}.csv").name) == {*(f"'{name}" for name in formulas), *others}
        assert {name for (name,) in query(f"select name from {table}")} == {*formulas, *others}
    for path in Path("out/csv").iterdir():
        assert (
            not pd.read_csv(path)
            .select_dtypes(exclude="number")
            .map(lambda cell: str(cell).startswith("="))
            .any()
            .any()
        )


def test_no_two_paths_read_alike():
    names = ["a", "a >", "> a", ">", "a > a", r"a \> a", "\\", "", "v<t>"]
    paths = [path for length in (1, 2, 3) for path in product(names, repeat=length)]
    assert len({path_text(path) for path in paths}) == len(paths)
    assert path_text(("v<t>", "a")) == "v<t> > a"


def test_warnings_reach_every_form_and_missing_is_null():
    trace = Nsys(1).range("r", 0.1, 0.2).kernel("k", 0.1, 0.2).write()
    tracemerge.merge(trace, output=(folder := Path("résultat 100%?#")), calls_as=["sqlite"])
    assert list(pd.read_csv(folder / "csv/warnings.csv").code) == ["no_power"]
    assert query("select code from warnings", folder) == [("no_power",)]
    label = pq.read_schema(folder / "parquet/kernels.parquet").metadata[b"tracemerge_result"]
    assert json.loads(label)["warnings"] == ["no_power"]
    assert query("select energy_j from kernels union select energy_j from calls", folder) == [(None,)]


def test_sqlite_has_keys_and_finds_kernels_by_a_word_of_their_name():
    result = tracemerge.merge(*DEMO, output="out")
    database = sqlite_utils.Database("out/tables.sqlite")
    assert [row["name"] for row in database["kernels"].search("tensor")] == ["tensor_mma"]
    assert (database["kernels"].pks, database["regions"].count) == (["name"], len(result.regions))
    assert {(key.column, key.other_table) for key in database["region_kernels"].foreign_keys} == {
        ("path", "regions"),
        ("name", "kernels"),
    }
    assert database.execute("pragma foreign_key_check").fetchall() == []


@pytest.mark.parametrize("stored", ["result-1", "result-1-served", "result-1-advised"])
def test_a_result_of_an_earlier_release_has_today_s_columns_and_all_of_its_own(stored):
    result = tracemerge.load(FIXTURES / "formats" / stored)
    for name, table in TABLES.items():
        rows, file = getattr(result, name), FIXTURES / "formats" / stored / f"parquet/{name}.parquet"
        assert dict(rows.dtypes) == {column: one.dtype for column, one in table.columns.items()}
        if file.exists():
            numbers = pd.read_parquet(file).select_dtypes("number")
            pd.testing.assert_frame_equal(rows[numbers.columns], numbers, check_dtype=False, check_index_type=False)
