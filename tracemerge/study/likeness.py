"""Check whether runs did the same work and were measured alike. Only then is less energy a saving."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.codes import LOSSES, OMISSIONS
from tracemerge.model.comparison import RUN, STEP
from tracemerge.model.errors import by_code
from tracemerge.model.result import REPEATED, Result, covered, repeats, work_plus_idle
from tracemerge.study import costs

Groups = Mapping[str, Sequence[Result]]  # the sides of a diff, or the settings of a sweep, by label
_STEP_LIKE = re.compile(r"(?i)step|iter|batch|epoch|request")
# A region's calls count the work if it has this share of the cost: as the outermost loop, or with a step's name.
_LOOP_SHARE, _STEP_SHARE = 0.5, 0.2
_KERNELS_SHARE = 0.9  # failing that, kernels' calls do, if those with this share of the time all changed one way
_COUNT_TOLERANCE = 0.005  # of counts that the user did not state
_LENGTH_TOLERANCE = 0.02  # of a request's mean number of tokens, since answers are sampled
_MOST_HIDDEN = 0.02  # of the total: the standard deviation that time with no readings may add
_READ_UP_TO_A_CUT = ("kineto", "rocprof")  # a cut-off trace of these formats loses much, and a log only its last line
_COVERS = {"traced": "a device trace", "program": "the whole program", "recorded": "the whole recording"}


class Unlike(NamedTuple):
    """One way in which groups of runs differ."""

    what: str  # as in "steps (A: 100, B: 60)"
    remedy: str
    certain: bool = False  # the runs say that their work differs. Other differences may be what was meant to be tried
    same_job: bool = True  # runs can differ so and still do one job


def differences(groups: Groups, unit: str | None) -> list[Unlike]:
    """List how the groups differ in their work and in what was measured, in ways that `unit` does not allow for."""
    runs = [run for own in groups.values() for run in own]
    found = list(_stated_work(groups, unit))
    if unit is None and not all(STEP in costs.amounts(run) for run in runs):
        found += [Unlike(what, "Merge with --step, and compare with --per step") for what in _inferred_work(groups)]
    if all(costs.served_part(run, unit) == "requests" for run in runs):
        found += _request_lengths(groups)
    if unit == RUN:
        return found
    for noun, count in (("hosts", count_hosts), ("GPUs", count_gpus)):
        if what := _describe_if_varying(noun, groups, count, between_runs=True):
            found.append(Unlike(what, "Add the files of any that are missing"))
    covers = {label: {costs.served_part(r, unit) or _COVERS[covered(r)] for r in own} for label, own in groups.items()}
    if len(set().union(*covers.values())) > 1:
        by_label = {label: " or ".join(sorted(own)) for label, own in covers.items()}
        found.append(Unlike(_describe("the time that their totals cover", by_label), "Measure all in one way"))
    return found


def message(unlike: Sequence[Unlike], who: str) -> str:
    remedies = "".join(f" {remedy}." for remedy in dict.fromkeys(one.remedy for one in unlike))
    if all(one.same_job for one in unlike):
        remedies += " If each run is the same whole job, say so with --per run."
    return f"{who} differ in {'; '.join(one.what for one in unlike)}.{remedies}"


def count_hosts(result: Result) -> int:
    return int(_sensors_in_total(result).host.nunique(dropna=False))


def count_gpus(result: Result) -> int:
    sensors = _sensors_in_total(result)
    return sum(max(len(devices), 1) for devices in sensors.devices[sensors.kind == "gpu"])


def _sensors_in_total(result: Result) -> pd.DataFrame:
    return costs.used_sensors(result) if covered(result) == "traced" else result.sensors[result.sensors.primary]


def why_incomplete(result: Result, others: Sequence[Result] = ()) -> list[str]:
    """Give the codes of the warnings by which a run's total is incomplete or disturbed.

    An omission that all of `others` share is left out, since it favours none of them.
    """
    own = set(by_code(result.warnings))
    shared = own.intersection(*(by_code(other.warnings) for other in others)) if others else set()
    codes = (own & LOSSES) | ((own & OMISSIONS) - shared)
    if "truncated_file" in own and any(given.format.startswith(_READ_UP_TO_A_CUT) for given in result.inputs):
        codes.add("truncated_file")
    total = costs.of_runs(result)
    if total.shared_sd_j.mean() > _MOST_HIDDEN * total.cost_j.mean():
        codes.add("unmeasured_work" if "unmeasured_work" in own else "gap")
    return sorted(codes)


def _stated_work(groups: Groups, unit: str | None) -> Iterator[Unlike]:
    """Find the units of work whose amounts differ: in a run, or in a step where runs are compared per step."""
    if unit not in (None, RUN, STEP):  # per unit of work, no amount matters
        return

    def amount(name: str, run: Result) -> float:
        amounts = costs.amounts(run)
        return amounts[name] / amounts[STEP] if unit == STEP else amounts[name]

    every = [costs.amounts(run) for runs in groups.values() for run in runs]
    for name in every[0]:
        if not all(name in amounts for amounts in every) or (name == STEP and unit is not None):
            continue
        noun = "steps" if name == STEP else name
        if what := _describe_if_varying(f"{noun} in a step" if unit == STEP else noun, groups, partial(amount, name)):
            yield Unlike(what, f"Compare with --per {name}", certain=True, same_job=name == STEP)


def _request_lengths(groups: Groups) -> Iterator[Unlike]:
    """Notice requests of other lengths, since shorter ones use less."""

    def mean_tokens(column: str, run: Result) -> float:
        return float(np.round(run.requests[column][run.requests.energy_j.notna()].astype(float).mean(), 1))

    for side in ("input", "output"):
        tokens = partial(mean_tokens, f"{side}_tokens")
        known = all(tokens(run) >= 0 for runs in groups.values() for run in runs)
        if known and (what := _describe_if_varying(f"{side} tokens in a request", groups, tokens, _LENGTH_TOLERANCE)):
            yield Unlike(what, "Send the same requests, or compare with --per output_token", same_job=False)


def _inferred_work(groups: Groups) -> Iterator[str]:
    """With no steps stated, compare the calls of the main loop's region, or failing that of the main kernels."""
    regions = {run: _costly_regions(run) for runs in groups.values() for run in runs}

    def calls(name: str, run: Result) -> float:
        return float(regions[run].calls[name])

    loops = dict.fromkeys(name for rows in regions.values() for name in rows.index[rows.is_loop])
    shared = [name for name in loops if all(name in rows.index for rows in regions.values())]
    for name in shared[:3]:
        noun = f"calls of the region '{name[:60]}'"
        if what := _describe_if_varying(noun, groups, partial(calls, name), _COUNT_TOLERANCE):
            yield what
    if not shared and (what := _main_kernel_calls(groups)):
        yield what


def _costly_regions(result: Result) -> pd.DataFrame:
    """Give, by name, the costly regions' `calls` in one process and run, and whether each `is_loop`.

    A loop is called repeatedly, and is either named like a step or lies in no other region that is.
    """
    rows = result.regions
    if repeats(result) > 1:
        rows = rows[[path != (REPEATED,) for path in rows.path]]
    cost_j, depth = work_plus_idle(rows), rows.path.map(len)
    share = cost_j / cost_j[depth == depth.min()].sum()
    calls = rows.calls / np.maximum(rows.processes.astype(float), repeats(result))
    rows = rows.assign(calls=calls, share=share)[share >= _STEP_SHARE / 2]
    repeated = set(rows.path[rows.calls > 1])
    is_outermost = np.array([not any(path[:n] in repeated for n in range(len(path))) for path in rows.path], bool)
    is_step = np.array([bool(_STEP_LIKE.search(name)) for name in rows.name], bool)
    is_costly = (is_step & (rows.share >= _STEP_SHARE)) | (is_outermost & (rows.share >= _LOOP_SHARE))
    by_name = rows.assign(is_loop=(rows.calls > 1) & is_costly).groupby("name", sort=False)
    return pd.DataFrame(by_name.agg(calls=("calls", "sum"), is_loop=("is_loop", "any")))


def _main_kernel_calls(groups: Groups) -> str | None:
    """Notice a group that ran nearly all of another's kernels less often. A fusion or a tuning changes only some."""
    tables = {label: _mean_kernels(runs) for label, runs in groups.items()}
    first, *others = tables.values()
    for other in others:
        both = first.join(other.add_suffix("_other"), how="inner")
        ratio = both.calls_other / both.calls
        for changed in (both[ratio < 1 - _COUNT_TOLERANCE], both[ratio > 1 + _COUNT_TOLERANCE]):
            if min(changed.share.sum(), changed.share_other.sum()) >= _KERNELS_SHARE:
                calls = {label: f"{rows.calls.reindex(changed.index).sum():,.0f}" for label, rows in tables.items()}
                return _describe("calls of their main kernels", calls)
    return None


def _mean_kernels(runs: Sequence[Result]) -> pd.DataFrame:
    """Give, by name, each kernel's `calls` in a run and its `share` of the kernels' time."""
    rows = pd.concat([run.kernels.set_index("name")[["calls", "time_s"]] / repeats(run) for run in runs])
    sums = rows.astype(float).groupby(level=0).sum()
    return pd.DataFrame({"calls": sums.calls / len(runs), "share": sums.time_s / sums.time_s.sum()})


def _describe_if_varying(
    noun: str, groups: Groups, count: Callable[[Result], float], tolerance: float = 1e-9, between_runs: bool = False
) -> str | None:
    """Describe a count if its mean differs between the groups, or with `between_runs` if it does between any runs."""
    counts = {label: [count(run) for run in runs] for label, runs in groups.items()}
    values = [value for own in counts.values() for value in (own if between_runs else [np.mean(own)])]
    if max(values) <= min(values) * (1 + tolerance):
        return None
    ends = {label: dict.fromkeys(f"{value:,.10g}" for value in (min(own), max(own))) for label, own in counts.items()}
    return _describe(noun, {label: " to ".join(own) for label, own in ends.items()})


def _describe(noun: str, by_label: Mapping[str, str]) -> str:
    return f"{noun} ({text.listed((f'{label}: {words}' for label, words in by_label.items()), 4)})"
