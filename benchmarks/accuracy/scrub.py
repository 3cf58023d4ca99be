"""Remove from a folder of captures what describes the machine and not the run, before you share it.

python -m benchmarks.accuracy.scrub FOLDER

Nsight Systems embeds the environment, paths and other processes. The host becomes `node0`; the GPU's UUID stays.
"""

import argparse
import json
import lzma
import sqlite3
from contextlib import closing
from pathlib import Path

import pyarrow.parquet as pq

HOST = "node0"
# Only these tables are kept, each with its columns that point into StringIds.
KEPT = {
    "CUPTI_ACTIVITY_KIND_KERNEL": ("demangledName", "shortName", "mangledName"),
    "CUPTI_ACTIVITY_KIND_RUNTIME": ("nameId",),
    "CUPTI_ACTIVITY_KIND_MEMCPY": (),
    "CUPTI_ACTIVITY_KIND_MEMSET": (),
    "CUPTI_ACTIVITY_KIND_GRAPH_TRACE": (),
    "NVTX_EVENTS": ("textId",),
    "GPU_METRICS": (),
    "TARGET_INFO_GPU_METRICS": (),
    **{f"MPI_{kind}_EVENTS": ("textId",) for kind in ("COLLECTIVES", "P2P", "START_WAIT", "OTHER")},
    "MPI_COMMUNICATORS": (),
    "MPI_RANKS": (),
    "ANALYSIS_DETAILS": (),
    "TARGET_INFO_GPU": (),
    "TARGET_INFO_CUDA_DEVICE": (),
    "TARGET_INFO_SESSION_START_TIME": (),
    "TARGET_INFO_SYSTEM_ENV": (),
    "StringIds": (),
}


def scrub_trace(path):
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
        db.deserialize(lzma.decompress(path.read_bytes()))
        tables = {name for (name,) in db.execute("select name from sqlite_master where type = 'table'")}
        for table in tables - set(KEPT):
            if not table.startswith("ENUM_"):
                db.execute(f'drop table "{table}"')
        used = [f"select coalesce({column}, -1) from {table}" for table in tables & set(KEPT) for column in KEPT[table]]
        db.executescript(f"""
            delete from StringIds where id not in ({" union ".join(used)});
            delete from TARGET_INFO_SYSTEM_ENV where name != 'Hostname';
            update TARGET_INFO_SYSTEM_ENV set value = '{HOST}';
            vacuum""")
        path.write_bytes(lzma.compress(db.serialize()))


def scrub_recording(path):
    table = pq.read_table(path)
    about = json.loads(table.schema.metadata[b"tracemerge"]) | {"host": HOST}
    pq.write_table(table.replace_schema_metadata({"tracemerge": json.dumps(about)}), path, compression="zstd")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    for trace in sorted(parser.parse_args().folder.glob("*.sqlite.xz")):
        scrub_trace(trace)
        if (recording := trace.with_name(trace.name.removesuffix(".sqlite.xz") + ".parquet")).exists():
            scrub_recording(recording)
        print(f"Scrubbed {trace}")


if __name__ == "__main__":
    main()
