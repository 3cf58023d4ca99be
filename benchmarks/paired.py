"""Does `measure` find a difference of 3%, and none where there is none? It needs one NVIDIA GPU and PyTorch.

    python -m benchmarks.paired FOLDER [SECONDS]

It makes 20 tries of a function against itself, some against one with 3% more work, one of a function that the host
bounds, and one with the L2 cache flushed. No try begins that would end after SECONDS, by default 90.
FOLDER/paired.zip gets each try's recording, with its marks, and what was printed.
"""

import itertools
import sys
import tempfile
import time
import traceback
import zipfile
from collections import Counter
from pathlib import Path

import torch

import tracemerge

SAME, MORE = "itself", "3% more"
REPEATS = 33  # of an operator in a call, so that one more is 3%


def repeated(operator, times):
    def function():
        for _ in range(times):
            operator()

    return function


def tries():
    """Yield each try's kind, its operator's name, what to measure, and further options. The needed ones come first."""

    def random(*shape, dtype=torch.float32):
        return torch.randn(*shape, device="cuda", dtype=dtype)

    wide, single = random(8192, 4096), random(1536, 1536)
    half, cached, tiny = random(4096, 4096, dtype=torch.bfloat16), random(4 << 20), random(16)
    operators = {
        "softmax": lambda: wide.softmax(-1),
        "float32 product": lambda: single @ single,
        "sum": lambda: wide.sum(0),
        "bfloat16 product": lambda: half @ half,  # this one reaches the power cap
    }

    def pair(kind, name):
        more = REPEATS + 1 if kind == MORE else REPEATS
        return kind, name, {"a": repeated(operators[name], REPEATS), "b": repeated(operators[name], more)}, {}

    yield pair(MORE, "softmax")
    yield pair(MORE, "float32 product")
    yield "host-bound", "16 elements", lambda: tiny.mul_(1), {}
    yield "flushed", "16 MB", lambda: cached.mul_(1), {"flush_l2": True}
    yield from (pair(SAME, name) for name in itertools.islice(itertools.cycle(operators), 20))
    yield pair(MORE, "bfloat16 product")
    yield "not flushed", "16 MB", lambda: cached.mul_(1), {}
    yield from (pair(MORE, name) for name in 2 * list(operators))


def main(folder, seconds=90):
    Path(folder).mkdir(parents=True, exist_ok=True)
    archive, verdicts = Path(folder, "paired.zip"), Counter()
    archive.unlink(missing_ok=True)
    measure, planned = tracemerge.measure, list(tries())  # this loads the libraries before the clock starts
    began, shortest_s = time.monotonic(), {}
    for number, (kind, name, function, options) in enumerate(planned):
        start = time.monotonic()
        if start - began + shortest_s.get(kind, 0) > float(seconds):
            break
        with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(archive, "a") as kept:
            recording = Path(scratch, f"{number:02}.parquet")
            try:
                found = measure(function, max_s=0, output=recording, **options)  # one try, of about 3 s
                said = str(found)
                if kind in (SAME, MORE):
                    verdicts[kind, found.differences.verdict[0]] += 1
            except Exception:  # the other tries are still worth having
                said = traceback.format_exc()
                verdicts[kind, "failed"] += 1
            took_s = time.monotonic() - start
            shortest_s[kind] = min(shortest_s.get(kind, took_s), took_s)
            said = f"{number:02} {kind}, {name} ({took_s:.1f} s)\n{said}"
            kept.writestr(f"{number:02}.txt", said)
            if recording.exists():
                kept.write(recording, recording.name)
        print(*said.splitlines()[: 2 if kind == SAME else None], sep="\n   ", flush=True)
    for (kind, verdict), count in sorted(verdicts.items()):
        print(f"{kind}: {verdict} in {count}")
    print(f"{time.monotonic() - began:.0f} s in all. The recordings are in {archive}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
