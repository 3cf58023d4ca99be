"""Score energy per request against a simulated server's exact truth.

python -m benchmarks.serving accuracy [SEEDS] [CASE ...]   single requests, prefill and tenants, on each of CASES
python -m benchmarks.serving alarms [LOADS] [FIRST_SEED]   how often the check doubts a clean load
python -m benchmarks.serving faults [LOADS] [FIRST_SEED]   how often a spoiled log gives a figure whose bounds miss

The check's constants were chosen on other seeds than those that these use by default.
"""

import os
import sys
from dataclasses import replace
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import tracemerge
from tests.support.serving import CASES, TIMES, random_load, serve, write_log
from tests.support.simulation import IDLE_W

TRUE_OF_LOADS = {"phases_unresolved", "few_readings"}  # warnings that some clean loads deserve


def score(name, seed, form):
    server, traffic = CASES[name]
    run = serve(server, 30, seed, **traffic)
    log = run.vllm() if form == "gaps" else run.csv(without=["first_token_s"] * (form == "unstreamed"))
    result = tracemerge.merge(run.recording(), log)
    rows, units, truth = result.requests, result.per_unit.set_index("unit"), run.energy_j
    figures = {
        "error": (rows.energy_j / truth - 1).abs().median(),
        "by_tokens": (truth.sum() * rows.output_tokens / rows.output_tokens.sum() / truth - 1).abs().median(),
        "half_width": ((rows.high_j - rows.low_j) / 2 / truth).median(),
        "covered": truth.between(rows.low_j, rows.high_j).mean(),
    }
    if "input_token" in units.index:
        unit = units.loc["input_token"]
        true_j = run.requests.prefill_j.sum() / unit["count"] + unit.idle_j
        figures |= {
            "prefill_error": unit.energy_j / true_j - 1,
            "prefill_half": (unit.high_j - unit.low_j) / 2 / true_j,
            "prefill_covered": float(unit.low_j <= true_j <= unit.high_j),
        }
    if form != "gaps":
        figures |= tenants(run, form)
    return {"form": form, "case": name} | figures | {"warnings": {caveat.code for caveat in result.warnings}}


def tenants(run, form):
    """Score groups that differ in their prompts, their answers or their times, and groups chosen at random."""
    rows, log = run.requests, run.log().drop(columns=["first_token_s"] if form == "unstreamed" else [])
    labels = {name: rows[name] > rows[name].median() for name in ("prompt", "output", "start")}
    labels["random"] = pd.Series(np.random.default_rng(0).integers(4, size=len(rows)))
    groups = tracemerge.merge("power.parquet", write_log(log.assign(**labels)), label=list(labels)).groups
    truth = np.array([run.energy_j[labels[row.by].astype(str) == row.name].sum() for row in groups.itertuples()])
    return {
        "group_error": (groups.energy_j / truth - 1).abs().mean(),
        "group_half": ((groups.high_j - groups.low_j) / 2 / truth).mean(),
        "group_covered": ((groups.low_j <= truth) & (truth <= groups.high_j)).mean(),
    }


def accuracy(seeds=3, *names):
    forms = "gaps", "no gaps", "unstreamed"
    rows = [score(name, seed, form) for form in forms for name in names or CASES for seed in range(int(seeds))]
    cases = pd.DataFrame(rows).groupby(["form", "case"], sort=False)
    table = (100 * cases.mean(numeric_only=True)).round(1)
    print(table.assign(warnings=cases.warnings.agg(lambda sets: " ".join(sorted(set().union(*sets))))).to_string())


def alarms(loads=200, first_seed=5000):
    """Merge clean loads, with logs in four forms. Any warning or note that is not true of the load is an alarm."""
    count = 0
    for seed in range(int(first_seed), int(first_seed) + int(loads)):
        run, name = random_load(seed)
        forms = (
            run.vllm,
            run.csv,
            lambda run=run: write_log(run.log(), digits=3),
            lambda run=run: run.csv(without=["first_token_s"]),
        )
        result = tracemerge.merge(run.recording(), forms[seed % len(forms)]())
        true = TRUE_OF_LOADS | ({"replicas"} if "replicas" in name else set())
        if codes := {caveat.code for caveat in result.warnings} - true:
            count += 1
            print(f"seed {seed}, {name}: {' '.join(sorted(codes))}")
    print(f"{count} of {loads} clean loads raise an alarm")


def spoiled(run, seed):
    """Yield each fault's name, with the readings and the log that have it."""
    rng, log, readings = np.random.default_rng(seed), run.log(), run.readings
    since_s = log[TIMES] - log.start_s.min()
    yield "none", readings, log
    for offset_s in (0.05, -0.3, 3):
        yield f"clock {offset_s:+} s", readings, log.assign(**log[TIMES] + offset_s)
    yield "clock drifts 0.4%", readings, log.assign(**log[TIMES] + 0.004 * since_s)
    for share in (0.9, 0.5):
        yield f"{share:.0%} of the requests", readings, log[rng.random(len(log)) < share]
    other = random_load(seed + 10**6)[0].log()
    yield "another run", readings, other[other.end_s < max(log.end_s.max(), other.end_s.min() + 1)]
    yield "whole seconds", readings, log.assign(**np.floor(log[TIMES]))
    yield "every row twice", readings, pd.concat([log, log])
    yield "a fifth broke off", readings, log.assign(output_tokens=log.output_tokens.where(log.index % 5 > 0, 0))
    (_, signal), (times, _) = next(iter(readings.items()))
    job = np.where(times > times[-1] / 4, 550 + 50 * np.sin(times * 3), IDLE_W) + rng.normal(0, 5, len(times))
    yield "a job on another GPU", readings | {(len(readings), signal): (times, job)}, log


def faults(loads=100, first_seed=6000):
    """Compare the energy per request with the clean log's. Replicas are left out, as their bounds are wide."""
    rows = []
    for seed in range(int(first_seed), int(first_seed) + int(loads)):
        run, name = random_load(seed)
        for fault, readings, log in spoiled(run, seed) if "replicas" not in name else ():
            units = tracemerge.merge(replace(run, readings=readings).recording(), write_log(log)).per_unit
            units = units.set_index("unit").reindex(["request", "input_token", "output_token"])
            if fault == "none":
                clean = units
            misses = (clean.high_j < units.low_j) | (units.high_j < clean.low_j)
            misses["request"] = not units.low_j["request"] <= clean.energy_j["request"] <= units.high_j["request"]
            withheld = np.isnan(units.energy_j["request"])
            wrong = not withheld and (fault == "another run" or misses.any())
            rows.append({"fault": fault, "sensor": name.split(", ")[-1], "withheld": withheld, "wrong": wrong})
    table = pd.DataFrame(rows)
    print(table[table.fault == "none"].sensor.value_counts().to_string())
    print((100 * table.pivot_table(["wrong", "withheld"], "fault", "sensor", sort=False)).round().to_string())


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        os.chdir(folder)
        {"accuracy": accuracy, "alarms": alarms, "faults": faults}[sys.argv[1]](*sys.argv[2:])
