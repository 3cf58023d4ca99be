"""Time and peak memory of every feature, at a tenth of a size and at that size, each beside a peer or a floor.

    python -m benchmarks.speed [ROW ...] [--work DIR] [--rounds N] [--nsys PATH] [--pytorch TRACE RECORDING]

It prints the table of docs/validation.md. Every merge is a first one, with all default outputs.
"""

import argparse
import json
import shutil
import sqlite3
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import median

from benchmarks import formats, shapes
from benchmarks.enlarge import end_to_end
from benchmarks.replay import resolving
from benchmarks.timing import measured
from tests.support import COMMAND, DEMO, ROOT
from tests.support.gpus import Gpus

PYTHON = [sys.executable, "-c"]
BARE = "import pandas, pyarrow"
LIBRARIES = (
    "import pandas, pyarrow.parquet, scipy.sparse, adbc_driver_sqlite.dbapi, sqlite_utils, jinja2, rich.console, "
    "typer, perfetto.protos.perfetto.trace.perfetto_trace_pb2"
)
SCALES, RANKS = (0.1, 1), 10
MOST_ERROR = 0.05  # of the work's energy, beyond which a fast merge is only a wrong one


@dataclass
class Bench:
    """The inputs and results that rows share. Each is made when it is first asked for."""

    options: argparse.Namespace
    work: Path

    def inputs(self, build, scale):
        folder = self.work / f"{build.__name__}-{scale}"
        if not truth_file(folder).exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            truth_file(folder).write_text(json.dumps(build(folder, scale)))
        return folder

    def merge(self, *inputs):
        shutil.rmtree(self.work / "out", ignore_errors=True)
        return [*COMMAND, "merge", *inputs, "-o", self.work / "out"]

    def result(self, scale, copy="a"):
        return _result(self.inputs(shapes.kernels, scale), self.work / f"result-{scale}{copy}")


@cache
def _result(inputs, folder):
    shutil.rmtree(folder, ignore_errors=True)
    measured(*COMMAND, "merge", inputs, "-o", folder)
    return folder


def truth_file(inputs):
    return inputs.with_name(f"{inputs.name}.truth")


@dataclass
class Row:
    """`command` and `peer` give a command for a bench and a scale. `check` fails if the last run was wrong."""

    title: str
    command: Callable
    peer_name: str
    peer: Callable
    scales: tuple = SCALES
    check: Callable = lambda bench, scale: None


def merging(build, peer_name="a plain read", peer=None):
    def check(bench, scale):
        if truth := json.loads(truth_file(bench.inputs(build, scale)).read_text()):
            summary = json.loads((bench.work / "out/summary.json").read_text())
            joules = sum(sensor["attributed_j"] or 0 for sensor in summary["sensors"])
            with closing(sqlite3.connect(bench.work / "out/tables.sqlite")) as db:
                joules += db.execute("select total(energy_j) from requests").fetchone()[0]
            if abs(joules / truth - 1) > MOST_ERROR:
                sys.exit(f"{build.__name__} gives {joules:,.0f} J for a true {truth:,.0f}.")

    def read_plainly(bench, scale):
        return [sys.executable, ROOT / "benchmarks/plain_read.py", bench.inputs(build, scale)]

    title = f"`merge`: {build.__doc__.rstrip('.')}"
    command = lambda bench, scale: bench.merge(bench.inputs(build, scale))  # noqa: E731
    return Row(title, command, peer_name, peer or read_plainly, check=check)


def on_result(title, command):
    """A row for something that is done to the stored result of a million kernels."""
    return Row(title, command, "their merge", lambda bench, scale: bench.merge(bench.inputs(shapes.kernels, scale)))


def rows(options):
    def capture(folder, scale):
        """A real capture repeated, ten million kernels."""
        folder.rmdir()
        end_to_end(*options.capture, round(options.copies * scale), folder)

    def python(code):
        return lambda bench, scale: [*PYTHON, code]

    def stored(*words):
        return lambda bench, scale: [*COMMAND, words[0], bench.result(scale), *words[1:]]

    def loading(more=""):
        return lambda bench, scale: [*PYTHON, f"import tracemerge; tracemerge.load('{bench.result(scale)}'){more}"]

    def browsing(page):
        return lambda bench, scale: [sys.executable, "-m", "benchmarks.open_page", page(bench, scale)]

    def nsys_stats(bench, scale):
        return [options.nsys, "stats", "-r", "nvtx_kern_sum", bench.inputs(capture, scale) / "rank0.sqlite"]

    def parse_json(bench, scale):
        return [*PYTHON, "import json, os, sys; json.load(open(sys.argv[1])); os._exit(0)", options.pytorch[0]]

    def in_python(bench, scale):
        return [*PYTHON, f"import tracemerge; tracemerge.merge('{bench.inputs(shapes.kernels, scale)}')"]

    def sweep(bench, scale):
        return [*COMMAND, "compare", bench.inputs(shapes.sweep, scale), "--by", "batch", "-o", bench.work / "compared"]

    demo = lambda bench, scale: bench.merge(*DEMO)  # noqa: E731
    found = {
        "demo": Row("`merge fixtures/demo`", demo, f"`{BARE}`", python(BARE), (1,)),
        "imports": Row(
            "Only importing the libraries that it needs", python(LIBRARIES), f"`{BARE}`", python(BARE), (1,)
        ),
    }
    found["capture"] = merging(capture, "`nsys stats`", nsys_stats) if options.nsys else merging(capture)
    found["capture-tenth"] = replace(found["capture"], title="`merge`: A tenth of that", scales=(0.1,))
    if options.pytorch:
        real = lambda bench, scale: bench.merge(*options.pytorch)  # noqa: E731
        found["real-pytorch"] = Row("`merge`: a real trace of PyTorch's", real, "`json.load`", parse_json, (1,))
    builds = [shapes.kernels, shapes.metrics, shapes.replayed, shapes.collectives, shapes.ranges, shapes.names]
    builds += [shapes.depth, shapes.gpus, shapes.modules, shapes.day, shapes.requests, *formats.BUILDS]
    return (
        found
        | {build.__name__: merging(build) for build in builds}
        | {
            "python": on_result("`tracemerge.merge()` of the million kernels, with no output", in_python),
            "inspect": on_result(
                "`inspect` of their export",
                lambda bench, scale: [*COMMAND, "inspect", bench.inputs(shapes.kernels, scale) / "run.sqlite"],
            ),
            "whatif": on_result("`whatif` on their result", stored("whatif", "--scale", "*kernel_1*=0.5")),
            "diff": on_result(
                "`diff`", lambda bench, scale: [*COMMAND, "diff", bench.result(scale), bench.result(scale, "b")]
            ),
            "report": on_result("`report`", stored("report")),
            "paper": on_result(
                "`report --paper`",
                lambda bench, scale: [*stored("report")(bench, scale), "--paper", bench.work / "paper"],
            ),
            "load": on_result("`load()`", loading()),
            "calls": on_result("`load().calls()`", loading(".calls()")),
            "browser": Row(
                "Opening their report in Chromium",
                browsing(lambda bench, scale: (bench.result(scale) / "report.html").as_uri()),
                "a blank page",
                browsing(lambda bench, scale: "about:blank"),
            ),
            "compare": Row("`compare` of 100 runs", sweep, "`merge fixtures/demo`", demo),
            "record": Row(
                "`record -- true`, on a stand-in GPU",
                recording,
                "`import pyarrow.parquet`",
                python("import pyarrow.parquet"),
                (1,),
            ),
            "ranks": Row(
                f"The same as {RANKS} ranks of one node",
                ranks,
                "as many bare starts of Python",
                lambda bench, scale: launched([*PYTHON, "pass"], round(RANKS * scale)),
            ),
        }
    )


def recording(bench, scale):
    folder = bench.work / "recorded"
    shutil.rmtree(folder, ignore_errors=True)
    settings = [f"{name}={value}" for name, value in Gpus(folder=folder).env.items()]
    return ["env", *settings, *COMMAND, "record", "-o", folder / "power.parquet", "--", "true"]


def launched(command, count):
    """Start a command as so many ranks at once, as torchrun does."""
    script = f'for rank in $(seq 0 {count - 1}); do RANK=$rank LOCAL_RANK=$rank "$@" & done; wait'
    return ["env", f"LOCAL_WORLD_SIZE={count}", f"WORLD_SIZE={count}", "sh", "-c", script, "sh", *command]


def ranks(bench, scale):
    return launched(recording(bench, scale), round(RANKS * scale))


def start_and_end(bench):
    """Time `record` until its program begins, and from the program's end on."""
    command, stamp = recording(bench, 1)[:-1], bench.work / "recorded/stamp"
    began = time.time()
    measured(*command, "sh", "-c", f"date +%s.%N > {stamp}")
    return float(stamp.read_text()) - began, time.time() - float(stamp.read_text())


def print_recorder_costs(bench):
    start_s, end_s = map(median, zip(*(start_and_end(bench) for _ in range(bench.options.rounds)), strict=True))
    print(f"`record` starts its program after {start_s:.2f} s, and ends {end_s:.2f} s after it.")
    if shutil.which("strace"):
        alone, together = file_calls(recording(bench, 1)), file_calls(ranks(bench, 1))
        floors = [file_calls([*PYTHON, code]) for code in ("import pyarrow.parquet", "pass")]
        print(
            f"It makes {alone:,} calls to the file system, and {(together - alone) // (RANKS - 1):,} for each further "
            f"rank. Importing pyarrow.parquet makes {floors[0]:,}, and a bare Python {floors[1]:,}."
        )


def file_calls(command):
    """Count a command's calls to the file system by name, which are what a parallel one is slow at."""
    with tempfile.NamedTemporaryFile("r") as log:
        measured("strace", "--follow-forks", "-qq", "--trace=%file", "--signal=none", "--output", log.name, *command)
        return sum("resumed>" not in line for line in log)


def timed(row, bench, scale, with_peer):
    """Run a row and its peer in turn, so that both meet the same load. Return median seconds, GB and their ratio."""
    own, ratios = [], []
    for _ in range(bench.options.rounds):
        own.append(measured(*row.command(bench, scale)))
        row.check(bench, scale)
        if with_peer:
            ratios.append(own[-1].wall_s / measured(*row.peer(bench, scale)).wall_s)
    return median(one.wall_s for one in own), max(one.resident_gb for one in own), ratios and median(ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="default: all")
    parser.add_argument("--nsys", default=shutil.which("nsys"), help="the peer of the repeated capture")
    parser.add_argument("--pytorch", type=Path, nargs=2, help="an unpacked PyTorch trace and its recording")
    parser.add_argument("--capture", type=Path, nargs=2, default=DEMO, help="an nsys export and its recording")
    parser.add_argument("--copies", type=int, default=1120, help="of the capture, to make ten million kernels")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", type=Path, help="keep the inputs here for the next run")
    options = parser.parse_args()
    known = rows(options)
    if unknown := set(options.rows) - set(known):
        parser.error(f"no rows {', '.join(unknown)}. There are: {', '.join(known)}")
    print("| Feature | Time | Memory | Times a tenth's time | And memory | Beside | Ratio |")
    print("|---|---:|---:|---:|---:|---|---:|")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options, (options.work or Path(scratch)).absolute())
        for row in (known[name] for name in options.rows or known):
            *tenth, (seconds, gb, ratio) = (
                timed(row, bench, scale, with_peer=scale == row.scales[-1]) for scale in row.scales
            )
            growth = f"{seconds / tenth[0][0]:.1f} | {gb / tenth[0][1]:.1f}" if tenth else "|"
            print(
                f"| {row.title} | {seconds:.1f} s | {gb:.2f} GB | {growth} | {row.peer_name} | {ratio:.2f} |",
                flush=True,
            )
        if "record" in (options.rows or known):
            print_recorder_costs(bench)
        if not options.rows:
            resolving.main()


if __name__ == "__main__":
    main()
