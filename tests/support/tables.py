"""Text inputs, written to the test's own folder."""

from pathlib import Path

from tracemerge.model.options import ReadOptions
from tracemerge.readers import read_file


def saved(content, name="table.csv"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode())
    return path


def captures(content, name="table.csv", **options):
    return read_file(saved(content, name), ReadOptions(**options))


def capture(content, name="table.csv", **options):
    (only,) = captures(content, name, **options)
    return only
