"""fixtures/counters holds real runs of known.cu on an H200. Here a stand-in for `ncu` replays its counter pass."""

import json
import lzma
import os
import re
import sys
from pathlib import Path

import pandas as pd
import pytest

import tracemerge
from tests.support import FIXTURES, printed, refusal, run
from tests.support.folders import executable
from tests.support.profilers import details
from tracemerge.api.counters import _expand_groups

REAL = FIXTURES / "counters"
FLOP_PER_ROUND, STEPS = 2 * 528 * 256 * 8, 25
STAND_IN = """
import json, pathlib, subprocess, sys
arguments = sys.argv[1:]
pathlib.Path("arguments.json").write_text(json.dumps(arguments))
said = pathlib.Path("said").read_text()
if arguments == ["--query-metrics"]:
    sys.exit(print(said))
if "profiler__replayer_passes" in str(arguments):  # flops take three passes, and bytes one of their own
    asked = arguments[arguments.index("--metrics") + 1]
    passes = max(3 * ("sass" in asked) + ("dram" in asked), 1)
    sys.exit(print(f'"0","burn","Command line profiler metrics","profiler__replayer_passes","pass","{passes}"'))
pathlib.Path(arguments[arguments.index("--log-file") + 1].replace("%%", "%")).write_text(said)
sys.exit(subprocess.call(arguments[arguments.index("./app") :]))
"""


@pytest.fixture
def ncu():
    """The environment in which `ncu` is the stand-in. What it reports is the file `said`."""
    executable("bin/ncu", f"#!{sys.executable}{STAND_IN}")
    executable("app", '#!/bin/sh\necho "got $*"; exit $2')
    Path("said").write_bytes(lzma.decompress((REAL / "counters.csv.xz").read_bytes()))
    return {"PATH": f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}"}


def test_a_real_pass_of_one_step_gives_the_counts_of_the_whole_energy_run(ncu):
    done = run("counters", "--metrics", "bytes,x.sum", "--launches", 5, "--", "./app", "--list", "0", env=ncu)
    assert "got --list 0" in done.stdout and "3 kernels, profiled 36 times" in done.stdout
    arguments = " ".join(json.loads(Path("arguments.json").read_text()))
    for part in ("--clock-control none", r"(gpu__time_duration\.sum|dram__bytes\.sum)$,x.sum ", "--launch-count 5"):
        assert part in arguments

    shown = printed("merge", REAL / "run.sqlite.xz", REAL / "power.parquet", "counters.csv", "-o", "out")
    assert re.search(r"fp32_flop .* pJ/flop +173.0 Tflop +100%", shown)
    result = tracemerge.load("out")
    assert not [caveat for caveat in result.warnings if caveat.code.startswith("counters")]
    rows = result.counters.set_index(["name", "metric"])
    for name, metric, per_step, tolerance in [
        ("solve::fine", "fp32_flop", FLOP_PER_ROUND * 8 * 300_000, 1e-4),
        ("solve::coarse", "fp32_flop", FLOP_PER_ROUND * 8 * 100_000, 1e-4),
        ("fp32", "fp32_flop", FLOP_PER_ROUND * 8 * 400_000, 1e-4),
        ("step", "fp64_flop", FLOP_PER_ROUND * 4 * 300_000, 1e-4),
        ('halo, "east"', "dram__bytes.sum", 16 * 2 * 16 * 2**28, 0.005),
    ]:
        assert rows.value[name, metric] == pytest.approx(STEPS * per_step, rel=tolerance)
    copy, joules = rows.loc["copy", "dram__bytes.sum"], result.kernels.set_index("name").energy_j["copy"]
    assert copy.per_unit_low_j < joules / (STEPS * 2**37) < copy.per_unit_high_j < 1.05 * copy.per_unit_low_j
    assert "fp32_flop" in Path("out/report.html").read_text() and len(pd.read_csv("out/csv/counters.csv")) == len(rows)


def test_a_pass_is_limited_to_regions_and_merges_by_itself(ncu):
    run("counters", "--region", "halo, east", "./app", env=ncu)
    assert "--nvtx-include halo\\, east/ " in " ".join(json.loads(Path("arguments.json").read_text()))
    Path("again.csv").write_text(Path("counters.csv").read_text())
    assert re.search(r"fp32_flop +6.92\d* Tflop", printed("merge", "counters.csv", "again.csv", "-o", "out"))
    rows = tracemerge.load("out").counters.set_index(["by", "name", "metric"])
    assert rows.value["kernel", "fp32", "fp32_flop"] == pytest.approx(FLOP_PER_ROUND * 8 * 400_000, rel=1e-4)
    assert rows.value["region", "step", "fp64_flop"] == pytest.approx(FLOP_PER_ROUND * 4 * 300_000, rel=1e-4)
    assert rows.energy_j.isna().all() and "fp32_flop" in Path("out/report.html").read_text()


def test_an_earlier_file_is_kept_and_the_programs_status_is_passed_on(ncu):
    Path("counters.csv").write_text("earlier")
    assert "--force" in refusal("counters", "./app", env=ncu)
    assert Path("counters.csv").read_text() == "earlier"
    assert run("counters", "--force", "./app", "x", "3", env=ncu, check=False).returncode == 3
    assert Path("counters.csv").read_text() == Path("said").read_text()


def test_a_failed_pass_gives_its_cause_and_leaves_no_file(ncu):
    Path("said").write_text("==WARNING== Note: Running with ...\n==ERROR== ERR_NVGPUCTRPERM - The user does not ...\n")
    said = refusal("counters", "./app", env=ncu)
    assert "ERR_NVGPUCTRPERM" in said and "administrator" in said and "Note" not in said
    assert not [*Path().glob("counters.csv"), *Path().glob(".partial*")]


def test_listing_and_a_missing_ncu(ncu):
    Path("said").write_text("dram__bytes  Counter  byte")
    listed = run("counters", "--list", env=ncu).stdout
    assert "dram__bytes  Counter" in listed and "  3 passes: flops, instructions\n  1 pass: bytes\n" in listed
    assert "not on the PATH" in refusal("counters", "--list", env={"PATH": "", "CUDA_HOME": "nowhere"})


@pytest.mark.parametrize(
    ("metric", "wanted"),
    [  # from `ncu --query-metrics --chips`, for GH100, GB100 and GB202
        ("smsp__sass_thread_inst_executed_op_ffma2_pred_on", True),
        ("sm__ops_path_tensor_src_fp4_fp6_fp8_dst_fp32", True),
        ("sm__ops_path_tensor_src_fp4_fp6_dst_fp16", True),
        ("sm__ops_path_tensor_src_int8", True),
        ("sm__ops_path_tensor_src_fp8", True),
        ("gpu__time_duration", True),  # so the pattern matches even on a GB10, which has no dram__bytes
        ("sm__ops_path_tensor_src_int8_realtime", False),
        ("sm__ops_path_tensor_op_hmma_src_fp16", False),
        ("sm__ops_path_tensor_src_fp8_sparsity_on", False),
    ],
)
def test_the_groups_ask_for_whichever_of_their_metrics_a_chip_has(metric, wanted):
    (asked,) = _expand_groups(["bytes", "flops", "tensor"])
    assert bool(re.search(asked.removeprefix("regex:"), f"{metric}.sum")) == wanted


def test_paired_instructions_count_for_two_values():
    counts = {"add": 1, "mul": 10, "fma": 100, "add2": 1000, "mul2": 10_000, "fma2": 100_000}
    metrics = {f"smsp__sass_thread_inst_executed_op_f{name}_pred_on.sum": ("inst", n) for name, n in counts.items()}
    printed("merge", details([("gemm", [], metrics)]), "-o", "out")
    assert tracemerge.load("out").counters.set_index("metric").value["fp32_flop"] == 422_211
