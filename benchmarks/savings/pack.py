"""Make what measure.py wrote small enough to keep, and take the host's name out of it.

python -m benchmarks.savings.pack MEASURED FOLDER
"""

import gzip
import json
import lzma
import shutil
import sys
from pathlib import Path

from benchmarks.accuracy.scrub import scrub_recording

UNREAD = ("Ev Idx", "Record function id", "Python id", "Python parent id", "External id", "Input Strides", "cbid")


def thinned(trace):
    """Drop the arrows between events, and the arguments that only number them."""
    events = [event for event in trace["traceEvents"] if event["ph"] not in "sf"]
    for event in events:
        event["args"] = {name: value for name, value in event.get("args", {}).items() if name not in UNREAD}
    return trace | {"traceEvents": events, "traceName": ""}


def main(measured, folder):
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(measured / "blocks.json", folder)
    scrub_recording(shutil.copy(measured / "power.parquet", folder))
    for path in measured.glob("*.json.gz"):
        text = json.dumps(thinned(json.loads(gzip.decompress(path.read_bytes()))), separators=",:")
        (folder / path.with_suffix(".xz").name).write_bytes(lzma.compress(text.encode()))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
