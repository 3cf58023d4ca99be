"""Switch each part of the fit off in turn, and score the rest on real captures and on simulated sensors.

python -m benchmarks.ablation [WORD ...]     Only the variants whose names hold one of the words.

Inputs are read and aligned once. The product has no switches for this: each variant patches a constant or a function.
"""

import argparse
import tempfile
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from benchmarks.accuracy import score
from tests.support.attribution import captured
from tests.support.simulation import loop, schedule, simulate, troubled, with_tails
from tracemerge.align import align
from tracemerge.attribute.assign import assign_energy
from tracemerge.attribute.bounds import interval, with_bounds
from tracemerge.attribute.fit import covariance, parameters
from tracemerge.model.gaussian import Gaussian
from tracemerge.model.options import AlignOptions, ReadOptions
from tracemerge.readers import read_file
from tracemerge.totals import regions

SEEDS = range(24)


def constants(**values):
    return [patch.object(parameters, name, value) for name, value in values.items()]


def no_edge_bounds(model, load):
    return np.full(len(load.name), 1e30)


VARIANTS = {
    "As shipped": [],
    "No shapes within calls": constants(MOST_SHAPED_COLUMNS=0, EXCERPT_SHAPED=0),
    "Constant noise variance": constants(CONSTANT_VARIANCE=1),
    "No cap on squared residuals": constants(WINSOR_QUANTILE=1),
    "No Huber weights": constants(HUBER_SD=np.inf),
    "No drift": constants(DRIFT_SD=(1e-6, 1e-6)),
    "No choice of response": constants(FIRST_LOG_ODDS=1e9, MEASURED_LOG_ODDS=1e9),
    "No refinement of response": constants(REFINEMENTS=0),
    "No retiming": constants(RETIMINGS=0),
    "No inflation for autocorrelation": constants(MOST_LAGS=0),
    "No own classes for long calls": constants(MOST_OWN_CLASSES=0),
    "No lower bound on power": [patch.object(Gaussian, "likeliest_above", lambda self, *_: self.mean)],
    "No direct bounds from edges": [patch.object(covariance, "_edge_errors", no_edge_bounds)],
    "No variance from outliers": constants(OUTLIER_SD=np.inf),
}


def powers(rng, names="abcde"):
    return dict(zip(names, rng.uniform(10, 400, len(names)), strict=True))


def random_order(seed):
    return troubled(seed), "power_sample"


def loops(seed):
    """Fixed sequences of 20 to 250 ms, in which one kernel hardly draws more than idle."""
    rng = np.random.default_rng(seed)
    rows = loop(powers(rng, "abcd") | {"wait": 2}, np.exp(rng.uniform(np.log(0.02), np.log(0.25))), 6)
    return with_tails(rows, 6, rng, noise_w=4, delay=rng.normal(4.1e-3, 7e-4), drift=0.02), "power_sample"


def other_sensors(seed):
    """Read every 100 ms, with a window that the GPU's name does not suggest."""
    return troubled(seed, 12, period=0.1, lag=0, window=(0.01, 0.025, 0.1, 1.0)[seed // 2 % 4]), "power"


def long_calls(seed):
    """A few calls of 0.1 to 2 s. Each has its own power, which also varies within it, and is scored by itself."""
    rng = np.random.default_rng(seed)
    calls = pd.DataFrame(
        schedule(rng, powers(rng, "abc"), 12, 0.1, 2), columns=["name", "start", "end", "watts", "stream"]
    )
    edges = np.linspace(calls.start, calls.end, 5)
    calls["watts"] *= rng.uniform(0.5, 1.5, len(calls))
    parts = [
        calls.assign(start=edges[n], end=edges[n + 1], watts=calls.watts * rng.uniform(0.7, 1.3, len(calls)))
        for n in range(4)
    ]
    run = simulate(list(pd.concat(parts).itertuples(index=False)), 12, rng, noise_w=4)
    run.kernels = calls.assign(energy_j=run.kernels.energy_j.to_numpy().reshape(4, -1).sum(axis=0))
    return run, "power_sample"


def wild_readings(seed):
    """Two readings are 300 to 2,000 W too high."""
    run, rng = troubled(seed), np.random.default_rng(seed)
    run.readings[rng.integers(40, len(run.readings) - 40, 2)] += rng.uniform(300, 2000, 2)
    return run, "power_sample"


def slow_noise(seed):
    """Noise that lasts for about five readings."""
    rng = np.random.default_rng(seed)
    run = simulate(schedule(rng, powers(rng), 6, 0.02, 0.2), 6, rng, noise_w=2)
    run.readings += lfilter([1], [1, -0.8], rng.normal(0, 6, len(run.readings)))
    return run, "power_sample"


def many_kernels(seed):
    """Two hundred kernels with about 30 ms each, most of which draw little."""
    rng = np.random.default_rng(seed)
    watts = {f"k{number}": power for number, power in enumerate(400 * rng.random(200) ** 2)}
    return simulate(schedule(rng, watts, 6, 0.001, 0.005, pause=0.1), 6, rng, noise_w=6), "power_sample"


REAL = {
    "H200": (score.H200, "separable"),
    "H200, dull signals": (score.H200, "dull"),
    "H100": (score.H100, "separable"),
}
SIMULATED = {
    "Random order": random_order,
    "Loops": loops,
    "Other sensors": other_sensors,
    "Long calls": long_calls,
    "Wild readings": wild_readings,
    "Slow noise": slow_noise,
    "Many kernels": many_kernels,
}


def simulated(make):
    for seed in SEEDS:
        run, signal = make(seed)
        table, joules = ("calls", run.kernels.energy_j) if make is long_calls else ("kernels", run.truth)
        truth = pd.DataFrame({"reference_j": joules, "error_j": 0.0, "interpolated_j": np.nan})
        yield align("node0", captured(run, signal), AlignOptions()), score.Case(str(seed), "", (), table, {"": truth})


def real(folder, group, scratch):
    for case in score.cases(folder, scratch):
        if case.group == group:
            captures = [capture for path in case.inputs for capture in read_file(path, ReadOptions())]
            yield align("node0", captures, AlignOptions()), case._replace(references={"": case.references["alone"]})


def attributed(timeline, case):
    """Compute only the table that the case needs, and compare it."""
    assigned = assign_energy(timeline)
    if case.table == "calls":
        (sensor,) = assigned.by_item.sensors
        low, high = interval(sensor.energy_j, sensor.half_widths())
        rows = pd.DataFrame({"name": sensor.items, "energy_j": sensor.energy_j, "low_j": low, "high_j": high})
        return score.compared(rows, case)
    if case.table == "kernels":
        rows = regions.kernels(timeline, assigned)
    else:
        rows = regions.regions(timeline, assigned, regions.region_calls(timeline, assigned))
        rows["name"] = [path[-1] for path in rows.path]
    return score.compared(with_bounds(rows, 0), case)


def cell(suite):
    figures = score.summary(pd.concat(attributed(timeline, case) for timeline, case in suite))
    return f"{100 * figures.error:.2f} / {100 * figures.covered / figures.rows:.0f} / {100 * figures.half_width:.1f}"


def print_table(title, suites, words):
    print(f"\n| {title} | {' | '.join(suites)} |\n|---|{'---|' * len(suites)}")
    for name, patches in VARIANTS.items():
        if not patches or any(word in name for word in words):
            with ExitStack() as stack:
                for one in patches:
                    stack.enter_context(one)
                print(f"| {name} | {' | '.join(map(cell, suites.values()))} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD", default=[""])
    words = parser.parse_args().words
    print("Mean error / rows covered / median half-width, all in percent")
    with tempfile.TemporaryDirectory() as scratch:
        print_table("Captures", {name: list(real(*which, scratch)) for name, which in REAL.items()}, words)
    print_table("Simulated", {name: list(simulated(make)) for name, make in SIMULATED.items()}, words)


if __name__ == "__main__":
    main()
