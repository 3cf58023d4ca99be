"""A default merge beside Nsight Systems' time-only summary, on the corpus's ResNet capture repeated end to end.

python -m benchmarks.speed [--nsys PATH] [--copies 4 43] [--work DIR]
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import measured
from tests.support import COMMAND, DEMO, SHARED


def side_by_side(copies, nsys, work):
    inputs, out = work / f"resnet-{copies}", work / "out"
    if not inputs.exists():
        subprocess.run([sys.executable, SHARED / "tools/enlarge.py", inputs, str(copies)], check=True)
    trace = inputs / "rank0.sqlite"
    ours = measured(*COMMAND, "merge", trace, inputs / "node0.parquet", "-o", out)
    theirs = measured(nsys, "stats", "-r", "nvtx_kern_sum", trace)
    summary = json.loads((out / "summary.json").read_text())
    reference = json.loads((SHARED / "corpus/recordings/reference.json").read_text())["cases"]["resnet"]["rows"]
    errors = [
        f"{row['name']} {row['energy_j'] / (copies * reference[row['name']]['energy_j']) - 1:+.1%}"
        for row in summary["regions"]
        if row["name"] in reference
    ]
    kernels = sum(row["calls"] for row in summary["kernels"] if row["kind"] == "kernel")
    print(
        f"{kernels:,} kernels: merge {ours.wall_s:.1f} s and {ours.resident_gb:.2f} GB, "
        f"nsys stats {theirs.wall_s:.1f} s, ratio {ours.wall_s / theirs.wall_s:.2f}; {', '.join(errors)}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nsys", default=shutil.which("nsys"), required=not shutil.which("nsys"))
    parser.add_argument("--copies", type=int, nargs="*", default=[4, 43])
    parser.add_argument("--work", type=Path, help="keep the inputs here for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        brief = {
            "--help": [*COMMAND, "--help"],
            "the demo": [*COMMAND, "merge", *DEMO, "-o", f"{scratch}/demo"],
            "loading the libraries alone": [sys.executable, "-c", "import pandas, pyarrow.parquet, scipy.sparse"],
        }
        rounds = [{name: measured(*command).wall_s for name, command in brief.items()} for _ in range(9)]
        for name in brief:
            times = sorted(one[name] for one in rounds)
            print(f"{name}: {times[4]:.2f} s, the median of 9, from {times[0]:.2f} to {times[-1]:.2f}")
        for copies in options.copies:
            side_by_side(copies, options.nsys, options.work or Path(scratch))


if __name__ == "__main__":
    main()
