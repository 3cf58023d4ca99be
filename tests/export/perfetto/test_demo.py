"""A real capture, read back by Perfetto's real parser and compared with the input files."""

import re
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from tests.support import DEMO, ROOT, row
from tests.support.trace_processor import parsed
from tests.support.traces import COUNTERS, FLOWS, listed, merge_demo, slices

KERNELS = "CUPTI_ACTIVITY_KIND_KERNEL k join StringIds s on s.id = k.demangledName"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    export, result = merge_demo(folder)
    with closing(sqlite3.connect(export)) as db, parsed(folder / "out" / "trace.pftrace") as query:
        found = slices(query)
        yield SimpleNamespace(
            stored=lambda sql: sorted(db.execute(sql)),
            of=lambda category: found[found.category == category],
            result=result,
            query=query,
            epoch=db.execute("select utcEpochNs from TARGET_INFO_SESSION_START_TIME").fetchone()[0],
        )


def assert_same(demo, found, stored):
    """Alignment may move the export onto the recording's clock, but only a little, and by one shift."""
    shift = found[0][0] - stored[0][0]
    assert abs(shift - demo.epoch) < 1e6
    assert [(start - shift, *rest) for start, *rest in found] == stored


def test_kernels_equal_the_export(demo):
    stored = demo.stored(f"select start, end - start, value from {KERNELS}")
    assert len(stored) > 1000
    assert_same(demo, listed(demo.of("kernel"), "ts", "dur", "full_name"), stored)
    assert demo.of("kernel").name.value_counts().to_dict() == dict(
        demo.result.kernels.query("kind == 'kernel'")[["name", "calls"]].to_numpy()
    )


def test_ranges_and_calls_equal_the_export_on_their_threads(demo):
    columns, ids = ("ts", "dur", "pid", "tid", "name"), "globalTid >> 24 & 0xFFFFFF, globalTid & 0xFFFFFF"
    ranges = demo.stored(f"select start, end - start, {ids}, text from NVTX_EVENTS where eventType = 59")
    assert_same(demo, listed(demo.of("region"), *columns), ranges)
    calls = demo.stored(
        f"select start, end - start, {ids}, value from CUPTI_ACTIVITY_KIND_RUNTIME join StringIds on id = nameId"
    )
    assert_same(demo, listed(demo.of("api"), *columns), [(*at, re.sub(r"_v\d{4,}$", "", name)) for *at, name in calls])


def test_each_kernel_has_a_flow_from_its_own_launch(demo):
    flows = pd.DataFrame(demo.query(FLOWS + " where b.category = 'kernel'"))
    stored = demo.stored(
        f"select r.start, k.start - r.start from {KERNELS} join CUPTI_ACTIVITY_KIND_RUNTIME r using (correlationId)"
    )
    assert_same(demo, listed(flows.assign(wait=flows.started - flows.launched), "launched", "wait"), stored)


def test_joules_add_up_to_the_tables(demo):
    for category, table in (("kernel", "kernels"), ("region", "regions"), ("gpu_region", "regions")):
        found = demo.of(category)
        assert ((found.low_j <= found.energy_j) & (found.energy_j <= found.high_j) & (found.low_j < found.high_j)).all()
        for name, joules in found.groupby("name").energy_j.sum().items():
            assert joules == pytest.approx(row(getattr(demo.result, table), name)["energy_j"])
    assert demo.of("kernel").estimate.str.contains("class's estimate").all()


def test_projected_regions_span_the_work_that_they_launched(demo):
    work = pd.concat([demo.of("kernel"), demo.of("memset")])
    for region in demo.of("gpu_region").sample(40, random_state=1).itertuples():
        inside = work[(work.ts >= region.ts) & (work.ts < region.ts + region.dur)]
        assert (inside.ts.min(), (inside.ts + inside.dur).max()) == (region.ts, region.ts + region.dur)
        assert inside.region.str.startswith(region.region).all()
        assert inside.energy_j.sum() == pytest.approx(region.energy_j)


def test_counters_are_the_recording(demo):
    counters, recorded = pd.DataFrame(demo.query(COUNTERS)), pd.read_parquet(DEMO[1])
    for name, signal, unit in (("Temperature", "temperature", "°C"), ("Core clock", "core_clock", "Hz")):
        drawn, stored = counters[counters.name == name], recorded[recorded.signal == signal]
        held = np.searchsorted(drawn.ts, stored.time.astype("int64") + 10**5, "right") - 1
        assert (drawn.value.to_numpy()[held] == stored.value).all()
        assert set(drawn.unit) == {unit}
    for name in ("Measured power", "Reconstructed power"):
        power = counters[counters.name == name]
        joules = power.value.to_numpy()[:-1] @ np.diff(power.ts) / 1e9
        assert joules == pytest.approx(demo.result.sensors.measured_j.sum(), rel=0.005)


def test_times_are_known_as_utc(demo):
    (first,) = demo.query("select abs_time_str(min(ts)) utc, min(ts) ts from slice")
    assert first["utc"].startswith(f"{datetime.fromtimestamp(first['ts'] // 10**9, UTC):%Y-%m-%dT%H:%M:%S}")


def test_the_manuals_queries_give_the_tables_figures(demo):
    page = (ROOT / "docs/reference/outputs.md").read_text(encoding="utf-8")
    kernels, regions, *_ = (demo.query(sql) for sql in re.findall(r"```sql\n(.*?)```", page, re.DOTALL))
    top = demo.result.kernels.iloc[0]
    assert (kernels[0]["name"], kernels[0]["calls"]) == (top["name"], top.calls)
    assert kernels[0]["joules"] == pytest.approx(top.energy_j)
    assert regions[0]["joules"] == pytest.approx(demo.result.regions.energy_j.max())
