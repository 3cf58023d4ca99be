"""Print each advice's predicted saving beside the measured one: python -m benchmarks.savings.score [FOLDER]

FOLDER is what measure.py wrote, by default on an H200. The prediction uses only the unchanged program's trace and the
readings around it. The measurement uses no trace: it is the difference between blocks of the same round.
"""

import json
import sys
from pathlib import Path

import pandas as pd
from scipy import stats

import tracemerge

H200 = Path(__file__).with_name("h200")
HEADINGS = ["Program", "Advice", "Step J", "Predicted J", "Measured J", "Predicted ms", "Measured ms", "Bounds hold"]


def measured_blocks(folder):
    """Give each block its joules and seconds for one step."""
    blocks = pd.DataFrame(json.loads((folder / "blocks.json").read_text()))
    between = {str(block.Index): (block.start_ns / 1e9, block.end_ns / 1e9) for block in blocks.itertuples()}
    intervals = pd.DataFrame(tracemerge.merge(folder / "power.parquet", between=between).about["intervals"])
    joules = intervals[intervals.kind == "gpu"].astype({"name": int}).set_index("name").energy_j
    return blocks.assign(j=joules / blocks.steps, s=(blocks.end_ns - blocks.start_ns) / 1e9 / blocks.steps)


def rows_of(program, blocks, folder):
    (trace,) = folder.glob(f"{program}.pt.trace.json*")
    advice = tracemerge.merge(trace, folder / "power.parquet", step="ProfilerStep#*").advice.set_index("code")
    by_round = blocks.set_index(["change", "round"])[["j", "s"]]
    for change in blocks.change[blocks.change != "none"].unique():
        saved = by_round.loc["none"] - by_round.loc[change]
        saved_j, half_j = saved.j.mean(), stats.t.ppf(0.975, len(saved) - 1) * saved.j.sem()
        name, predicted_j, predicted_ms, holds = f"`{change}`", "not advised", "–", "–"
        if change in advice.index:
            row = advice.loc[change]
            name += f" ({row.cause})" if pd.notna(row.cause) else ""
            predicted_j = f"{row.saving_j:.3g} ({row.low_j:.3g} to {row.high_j:.3g})"
            predicted_ms = f"{row.saving_s * 1e3:.3g}"
            holds = "yes" if row.low_j <= saved_j <= row.high_j else "no"
        step_j, measured_j = f"{by_round.loc['none'].j.mean():.3g}", f"{saved_j:.3g} ± {half_j:.2g}"
        yield [program, name, step_j, predicted_j, measured_j, predicted_ms, f"{saved.s.mean() * 1e3:.3g}", holds]


def main(folder=H200):
    rows = [HEADINGS, ["---"] * len(HEADINGS)]
    for program, blocks in measured_blocks(folder).groupby("program", sort=False):
        rows += rows_of(program.partition(".")[2], blocks, folder)
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
