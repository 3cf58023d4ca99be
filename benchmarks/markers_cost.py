"""What a marker pair costs in C and in Python: python benchmarks/markers_cost.py [FOLDER]

The marks go to a scratch folder in FOLDER, so that file systems can be compared. Needs no GPU.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tracemerge.formats.marks import read_marks
from tracemerge.recorder import markers
from tracemerge.recorder.markers import flags

PAIRS, ROUNDS = 1_000_000, 5
# Each prints microseconds per pair, with the loop, the opening of the files and their growth.
C = r"""
#include <stdio.h>
#include <time.h>
#include <tracemerge.h>
int main(void) {
  const char *names[] = {"assemble", "exchange_halos", "solve", "Kokkos::View::initialization [temperature]"};
  struct timespec a, b;
  clock_gettime(CLOCK_MONOTONIC, &a);
  for (int i = 0; i < PAIRS; i++) tracemerge_begin(names[i % 4]), tracemerge_end();
  clock_gettime(CLOCK_MONOTONIC, &b);
  printf("%f\n", ((b.tv_sec - a.tv_sec) * 1e6 + (b.tv_nsec - a.tv_nsec) / 1e3) / PAIRS);
}
"""
PYTHON = f"""
import time, tracemerge
def main():
    names = ["assemble", "exchange_halos", "solve", "forward"] * {PAIRS // 4}
    tracemerge.region  # loads its module before the clock starts
    start = time.perf_counter()
    for name in names:
        with tracemerge.region(name):
            pass
    print((time.perf_counter() - start) * 1e6 / {PAIRS})
main()
"""


def cost(command, scratch, recorded):
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        variables = markers.environment(folder) if recorded else {}
        microseconds = float(subprocess.check_output(command, env=os.environ | variables))
        found = read_marks(folder)
        assert (len(found.ranges), found.unclosed) == (PAIRS * recorded, 0)
    return microseconds


with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else ".") as scratch:
    source, program = Path(scratch, "pairs.c"), Path(scratch, "pairs").absolute()
    source.write_text(C)
    subprocess.run(["cc", "-O2", f"-DPAIRS={PAIRS}", source, "-o", program, *flags()], check=True)
    print(f"Microseconds per pair: the median (and range) of {ROUNDS} runs of {PAIRS:,} pairs")
    for language, command in (("C", [program]), ("Python", [sys.executable, "-c", PYTHON])):
        for recorded in (True, False):
            costs = [cost(command, scratch, recorded) for _ in range(ROUNDS)]
            state = "recorded" if recorded else "no recorder"
            print(f"{language:7}{state:12}{statistics.median(costs):.3f} ({min(costs):.3f} to {max(costs):.3f})")
