"""Read every file of a folder with the usual library for its kind, and do nothing else: a floor for a merge's time."""

import json
import os
import sqlite3
import sys
from collections import deque
from pathlib import Path

import pandas as pd


def read_database(path):
    db = sqlite3.connect(path)
    for (table,) in db.execute("select name from sqlite_master where type = 'table'").fetchall():
        deque(db.execute(f"select * from {table}"), 0)


def read_lines(path):
    with path.open() as file:
        deque(map(json.loads, file), 0)


def read_perfetto(path):
    from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace

    Trace.FromString(path.read_bytes())


def read_otf2(path):
    import otf2

    with otf2.reader.open(str(path)) as trace:
        deque(trace.events, 0)


READERS = {
    ".csv": lambda path: pd.read_csv(path, skiprows=int(path.name == "counters.csv")),  # ncu's first line is a message
    ".db": read_database,
    ".json": lambda path: json.loads(path.read_bytes()),
    ".jsonl": read_lines,
    ".otf2": read_otf2,
    ".parquet": pd.read_parquet,
    ".pb": Path.read_bytes,  # it has no usual library
    ".proto": read_perfetto,
    ".sqlite": read_database,
}

if __name__ == "__main__":
    for path in Path(sys.argv[1]).rglob("*"):
        if path.suffix in READERS:
            READERS[path.suffix](path)
    os._exit(0)  # freeing what was read is no part of reading
