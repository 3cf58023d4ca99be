"""What traces say of how kernels were launched, and of how busy the GPU's units were."""

import numpy as np
import pytest

from tests.support import DEMO, FIXTURES
from tests.support.files import EPOCH_NS, Nsys
from tests.support.profilers import event, kineto
from tests.support.reading import read, rows
from tests.support.tables import capture

FACTS = ("blocks", "threads", "registers", "shared_bytes")


@pytest.mark.parametrize(
    "path", [DEMO[0], *(FIXTURES / name for name in ("training/trace.json.xz", "jax/node0.xplane.pb.xz"))]
)
def test_every_shape_of_a_real_trace_is_described_once(path):
    found = read(path)
    shapes = found.launch_shapes
    assert rows(shapes, "name", "shape") == sorted(set(rows(found.work, "name", "shape")))
    kernels = shapes[shapes.name.isin(found.work.name[found.work.kind == "kernel"])]
    assert kernels.threads.between(1, 1024).all() and kernels.registers.between(1, 255).all()
    assert (kernels.blocks >= 1).all() and (kernels.shared_bytes >= 0).all() and kernels["bytes"].isna().all()


def test_an_export_with_deleted_rows_gives_each_kernel_its_own_symbol_and_size():
    trace = Nsys(9).kernel("gone", 0, 1).kernel("a", 1, 2).kernel("gone", 2, 3).kernel("b", 3, 4)
    trace.db.execute("alter table CUPTI_ACTIVITY_KIND_KERNEL add column mangledName")
    for row, name in ((2, "_Z1av"), (4, "_Z1bv")):
        update = (
            "update CUPTI_ACTIVITY_KIND_KERNEL set mangledName = ?, gridX = ?, gridY = 3, gridZ = 1 where rowid = ?"
        )
        trace.db.execute(update, (trace.string(name), row, row))
    trace.db.execute("delete from CUPTI_ACTIVITY_KIND_KERNEL where rowid in (1, 3)")
    assert rows(read(trace.write()).launch_shapes, "name", "symbol", "blocks") == [
        ("a", "_Z1av", 6),
        ("b", "_Z1bv", 12),
    ]


def test_pytorchs_launches_and_the_mean_size_of_its_copies():
    launch = {"grid": [4, 2, 1], "block": [32, 4, 1], "registers per thread": 40, "shared memory": 0}
    copies = [event("gpu_memcpy", "Memcpy HtoD", 20 + n, pid=0, bytes=size) for n, size in enumerate((5000, 7000))]
    shapes = read(kineto([*copies, event("kernel", "_Z1fv", 30, pid=0, **launch)])).launch_shapes
    assert rows(shapes[1:], "name", "symbol", *FACTS) == [("f()", "_Z1fv", 8, 128, 40, 0)]
    assert (shapes["bytes"][0], shapes.loc[0, list(FACTS)].isna().all()) == (6000, True)


def test_gpu_metrics_are_found_by_name_and_go_to_the_gpu_of_their_id():
    trace, source = Nsys(9, gpus=(0, 1)).kernel("k", 1, 2), 1 << 48 | 1
    names = {5: "GPC Clock Frequency [MHz]", 1: "SM Active", 2: "DRAM Read Bandwidth [Throughput %]"}
    names |= {3: "DRAM Write Bandwidth [Throughput %]", 4: "GR Active [Throughput %]"}
    trace.db.execute("create table TARGET_INFO_GPU_METRICS (typeId, metricId, metricName)")
    trace.db.execute("create table GPU_METRICS (timestamp, typeId, metricId, value)")
    for metric, name in names.items():
        trace.insert("TARGET_INFO_GPU_METRICS", source, metric, name)
        for time in (200, 100):
            trace.insert("GPU_METRICS", time, source, metric, 2_500_000_000 - 2**32 if metric == 5 else 10 * metric)
    found = read(trace.write()).gpu_metrics
    assert rows(found, "time_ns", "device", since=EPOCH_NS) == [(100, 1), (200, 1)]
    assert np.allclose(found[["clock_hz", "active", "memory"]], [2.5e9, 0.1, 0.5]) and found.tensor.isna().all()


def test_amds_grids_count_threads_and_become_blocks():
    sizes = ",".join(f"{size}_Size_{axis}" for size in ("Grid", "Workgroup") for axis in "XYZ")
    header = f"Kernel_Name,Correlation_Id,Start_Timestamp,End_Timestamp,VGPR_Count,LDS_Block_Size,{sizes}"
    shapes = capture(f"{header}\nk,1,100,200,12,512,1000,4,1,64,1,1\n").launch_shapes
    assert rows(shapes, *FACTS) == [(64, 64, 12, 512)]
