"""Trace programs, and measure each change that their advice should name. It needs one GPU for about three minutes.

    tracemerge record -o FOLDER/power.parquet -- python -m benchmarks.savings.measure FOLDER [PROGRAM ...]

Each program and its variants run in turn, in blocks with no profiler, whose times go to blocks.json. Only then are the
programs traced, since a profiler slows a process even after it has stopped. score.py does the rest, with no GPU.
"""

import argparse
import json
import random
import time
import traceback
from importlib import import_module
from pathlib import Path

import torch

from benchmarks.programs.run import repeat

CHANGES = {
    "changes.neox": ["unfused_attention", "recomputation", "unfused_optimizer"],
    "changes.neural_field": ["full_precision_products"],
    "changes.vgg": ["gpu_waits"],
    "changes.sinkhorn": ["gpu_waits"],
    "changes_arrays.shallow_water": ["unfused_elementwise", "transfers"],
    "changes_arrays.patches": ["needless_fences", "tiny_kernels"],
    "changes.rollout": ["gpu_waits", "small_batch"],
    "changes.diffusion": ["unfused_elementwise"],
}
WITH_STACKS = ("changes.neox", "changes.diffusion", "changes.vgg")  # as people trace a model, to see its modules
ROUNDS, SETTLING_S, BLOCK_S, TRACED_S, IDLE_S = 4, 0.3, 0.7, 0.6, 0.3
FEWEST_STEPS, MOST_STEPS = 6, 24
UNCHANGED = "none"


def build(program, change):
    """Build a variant and warm it up. If it fails, say why and give None, so that the others are still measured."""
    module, _, function = program.partition(".")
    try:
        torch.manual_seed(0)
        with torch.device("cuda"):
            step = getattr(import_module(f"benchmarks.programs.{module}"), function)(change)
        for _ in range(3):
            repeat(step, 0)
    except Exception:
        traceback.print_exc()
        return None
    return step


def blocks_of(program, steps):
    """Run the variants in turn, in a new order each round."""
    for number in range(ROUNDS):
        for change in random.Random(number).sample(sorted(steps), len(steps)):
            repeat(steps[change], SETTLING_S)
            start_ns, count = time.time_ns(), repeat(steps[change], BLOCK_S)
            times = {"start_ns": start_ns, "end_ns": time.time_ns()}
            yield {"program": program, "change": change, "round": number, "steps": count, **times}


def trace(step, path, with_stacks):
    time.sleep(IDLE_S)
    count = min(max(repeat(step, TRACED_S), FEWEST_STEPS), MOST_STEPS)
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=0, warmup=count // 2, active=count, repeat=1),
        on_trace_ready=lambda profile: profile.export_chrome_trace(str(path)),
        with_stack=with_stacks,
        record_shapes=with_stacks,
    ) as profile:
        for _ in range(count // 2 + count):
            step()
            torch.cuda.synchronize()
            profile.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("programs", nargs="*", default=list(CHANGES))
    parser.add_argument("--until", type=float, default=150, help="begin to measure no program after so many seconds")
    options, began = parser.parse_args(), time.monotonic()
    options.folder.mkdir(parents=True, exist_ok=True)
    blocks, bases = [], {}
    for program in options.programs:
        if time.monotonic() - began > options.until or not (base := build(program, None)):
            continue
        bases[program] = base
        variants = {change: step for change in CHANGES[program] if (step := build(program, change))}
        blocks += blocks_of(program, {UNCHANGED: base} | variants)
        (options.folder / "blocks.json").write_text(json.dumps(blocks))
        del variants
        print(f"{program}: measured at {time.monotonic() - began:.0f} s", flush=True)
    for program, step in bases.items():
        trace(step, options.folder / f"{program.partition('.')[2]}.pt.trace.json.gz", program in WITH_STACKS)
        print(f"{program}: traced at {time.monotonic() - began:.0f} s", flush=True)


if __name__ == "__main__":
    main()
