"""Keep of some captures what a merge reads, and nothing that describes the machine.

    python -m benchmarks.programs.pack CAPTURED FOLDER

CAPTURED is what capture.py wrote. This needs nsys, unless each program's folder has its run.sqlite already.
"""

import json
import lzma
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq

from benchmarks.accuracy.scrub import HOST, scrub_trace

METRICS = ("GPC Clock", "SMs Active", "SM Issue", "Tensor Active", "DRAM")
_DELTAS = {"use_dictionary": [str(n) for n in range(99)], "column_encoding": {"timestamp": "DELTA_BINARY_PACKED"}}
WORK = ("KERNEL", "MEMCPY", "MEMSET")


def slim(export, packed):
    """Drop the calls that launched nothing, the operators that are no products, and unused metrics. Return the pids."""
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
        db.deserialize(export.read_bytes())
        tables = {name for (name,) in db.execute("select name from sqlite_master")}
        work = [table for kind in WORK if (table := f"CUPTI_ACTIVITY_KIND_{kind}") in tables]
        launched = " union ".join(f"select correlationId from {table}" for table in work)
        used = " or ".join(f"metricName like '{name}%'" for name in METRICS)
        db.create_function("without_ids", 1, lambda text: re.sub(r", (op_id|seq) = \d+|, input_op_ids.*", "", text))
        db.executescript(f"""
            delete from CUPTI_ACTIVITY_KIND_RUNTIME where correlationId not in ({launched})
                and nameId not in (select id from StringIds where value like '%Synchronize%');
            delete from NVTX_EVENTS where text like '%op_id = %' and not text glob 'aten::*mm, *';
            update NVTX_EVENTS set text = without_ids(text) where text like '%op_id = %';""")
        if "GPU_METRICS" in tables:
            db.execute(f"delete from TARGET_INFO_GPU_METRICS where not ({used})")
            rows = pd.read_sql("select * from GPU_METRICS natural join TARGET_INFO_GPU_METRICS", db)
            rows["value"] = rows.value.where(rows.value < 10**6, rows.value // 10**7 * 10**7)  # clocks, to 10 MHz
            samples = rows.pivot(index=["timestamp", "typeId"], columns="metricId", values="value").rename(columns=str)
            samples.reset_index().to_parquet(packed.with_name("metrics.parquet"), compression="zstd", **_DELTAS)
            db.execute("delete from GPU_METRICS")
        pids = {pid for (pid,) in db.execute(f"select distinct globalPid >> 24 & 0xffffff from {work[0]}")}
        packed.write_bytes(lzma.compress(db.serialize(), preset=0))
    scrub_trace(packed)
    return pids


def unpack(folder, target, metrics):
    """Copy a packed capture as it was made, with or without its GPU metrics. Those are packed apart, to save room."""
    target.mkdir(parents=True)
    for name in ("power.parquet", "replay.parquet"):
        shutil.copy(folder / name, target)
    (target / "run.sqlite").write_bytes(lzma.decompress((folder / "run.sqlite.xz").read_bytes()))
    if metrics:
        rows = pd.read_parquet(folder / "metrics.parquet").melt(["timestamp", "typeId"], var_name="metricId").dropna()
        with closing(sqlite3.connect(target / "run.sqlite")) as db, db:
            rows.assign(rawTimestamp=rows.timestamp).astype("int64").to_sql(
                "GPU_METRICS", db, if_exists="append", index=False
            )
    return target


def rewrite(source, target, key, change):
    table = pq.read_table(source)
    about = json.loads(table.schema.metadata[key])
    pq.write_table(table.replace_schema_metadata({key: json.dumps(about | change(about))}), target, compression="zstd")


def pack(captured, folder):
    folder.mkdir(parents=True, exist_ok=True)
    export = captured / "run.sqlite"
    if not export.exists():
        subprocess.run(["nsys", "export", "-t", "sqlite", "-o", export, captured / "run.nsys-rep"], check=True)
    pids = slim(export, folder / "run.sqlite.xz")

    def of_recording(about):  # the capture's other programs were waiting for their turn, and did no work
        devices = [device | {"pids": sorted(pids)} for device in about["devices"]]
        return {
            "host": HOST,
            "devices": devices,
            "processes": [one for one in about["processes"] if one["pid"] in pids],
        }

    def of_replay(about):
        return {"command": ["python", *about["command"][1:4]]}

    rewrite(captured / "power.parquet", folder / "power.parquet", b"tracemerge", of_recording)
    rewrite(captured / "replay.parquet", folder / "replay.parquet", b"tracemerge.replay", of_replay)


if __name__ == "__main__":
    for replay in sorted(Path(sys.argv[1]).glob("*/replay.parquet")):
        pack(replay.parent, Path(sys.argv[2], replay.parent.name))
