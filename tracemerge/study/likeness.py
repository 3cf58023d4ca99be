"""Check whether runs did the same work and were measured alike. Only then is less energy a saving."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.comparison import RUN, STEP, number
from tracemerge.model.result import REPEATED, Result, covered, repeats, work_plus_idle
from tracemerge.study import costs

Groups = Mapping[str, Sequence[Result]]  # the sides of a diff, or the settings of a sweep, by label
_STEP_LIKE = re.compile(r"(?i)step|iter|batch|epoch|request")
# A region's calls count the work if it has this share of the cost: as the outermost loop, or with a step's name.
_LOOP_SHARE, _STEP_SHARE = 0.5, 0.2
_KERNELS_SHARE = 0.9  # failing that, kernels' calls do, if those with this share of the time all changed one way
_COUNT_TOLERANCE = 0.005  # of counts that the user did not state
_LENGTH_TOLERANCE = 0.02  # of a request's mean number of tokens, since answers are sampled
_STEP_TOLERANCE = 0.02  # of a step's energy: what the ways of counting steps may differ by
_BATCH_LIKE = re.compile(r"(?i)batch|seq.?len|(?<![a-z])[gm]?bsz?(?![a-z])")  # a tag that sets the work in a step
_SAME_JOB_TOLERANCE = 0.1  # of steps times a setting, since the last batch may be short
_COVERS = {
    "traced": "a device trace",
    "program": "the whole program",
    "recorded": "the whole recording",
    "steps": "the steps",
}
_BY_STEP = "compare with --per step if all steps do the same work, or else state a step's work with --work"


class Unlike(NamedTuple):
    """One way in which groups of runs differ."""

    what: str  # as in "steps (A: 100, B: 60)"
    remedy: str
    certain: bool = False  # the runs say that their work differs. Other differences may be what was meant to be tried
    same_job: bool = True  # runs can differ so and still do one job


def differences(groups: Groups, unit: str | None) -> list[Unlike]:
    """List how the groups differ in their work and in what was measured, in ways that `unit` does not allow for."""
    runs = [run for own in groups.values() for run in own]
    found = list(_work_in_a_step(groups, unit)) or list(_stated_work(groups, unit))
    if unit is None and not all(STEP in costs.amounts(run) for run in runs) and not found:
        remedy = _remedy_for_batches(groups) or f"Merge with --step, and {_BY_STEP}"
        found += [Unlike(what, remedy) for what in _inferred_work(groups)]
    if all(costs.time_covered(run, unit) == "steps" for run in runs):
        found += _counting_of_steps(groups)
    if all(costs.served_part(run, unit) == "requests" for run in runs):
        found += _request_lengths(groups)
    if what := _describe_if_unequal("what was measured", groups, lambda run: str(costs.primary_kind(run))):
        return [*found, Unlike(what, "Record all with the same sensors", certain=True, same_job=False)]
    if unit == RUN:
        return found
    found += hardware(groups)
    if what := _describe_if_unequal("the time that their totals cover", groups, partial(_covers, unit)):
        found.append(Unlike(what, "Measure and merge all in one way", certain=True, same_job=unit is None))
    return found


def hardware(groups: Groups) -> list[Unlike]:
    """Notice runs whose totals are of more hosts or GPUs than others'."""
    counts = (("hosts", count_hosts), ("GPUs", count_gpus))
    described = [_describe_if_varying(noun, groups, count, between_runs=True) for noun, count in counts]
    return [Unlike(what, "Add the files of any that are missing") for what in described if what]


def _covers(unit: str | None, run: Result) -> str:
    covers = costs.time_covered(run, unit)
    return _COVERS.get(covers, covers)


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


def merged_with(result: Result, option: str) -> str | None:
    """Give the value of one of the options that a result was merged with, if it says."""
    words = result.about.get("merge", {}).get("options", [])
    return words[words.index(option) + 1] if option in words[:-1] else None


def _counting_of_steps(groups: Groups) -> Iterator[Unlike]:
    """Notice steps that are other ranges, that leave other work out, or that follow another warm-up."""
    runs = [run for own in groups.values() for run in own]
    patterns = {run: merged_with(run, "--step") or "" for run in runs}
    # A program may have renamed its steps. But if one run has the ranges of two patterns, they must be the same.
    if any(len({_step_ranges(run, pattern) for pattern in set(patterns.values())} - {frozenset()}) > 1 for run in runs):
        what = _describe_if_unequal("the ranges that are their steps", groups, lambda run: patterns[run] or "unknown")
        yield Unlike(str(what), "Merge all with the same --step", certain=True, same_job=False)
        return
    steps = {run: costs.counted_steps(run, STEP) for run in runs}
    least_j = _STEP_TOLERANCE * min(rows.cost_j.mean() for rows in steps.values())
    between_j = {
        label: np.mean([steps[run].between_j.dropna().median() for run in own]) for label, own in groups.items()
    }
    if np.ptp(list(between_j.values())) > least_j:
        what = _describe("the work between steps", {label: f"{text.rounded(j)} J" for label, j in between_j.items()})
        yield Unlike(what, "Mark steps so that they hold the same work", certain=True, same_job=False)
    skip = max(int(run.steps.skipped.cumprod().sum()) for run in runs)
    if any(abs(rows.cost_j.mean() - rows.cost_j[rows.step >= skip].mean()) > least_j / 2 for rows in steps.values()):
        what = _describe_if_unequal("steps of warm-up", groups, lambda run: str(run.steps.skipped.cumprod().sum()))
        yield Unlike(str(what), f"Merge all with --skip {skip}", certain=True, same_job=False)


def _step_ranges(run: Result, pattern: str) -> frozenset[str]:
    """Name the outermost regions that a pattern matches. Their names have lost any number at the end."""
    stem = pattern.rstrip("*?#_ ")
    matched = {path for path in run.regions.path if path[-1] == stem or fnmatchcase(path[-1], pattern)}
    return frozenset(path[-1] for path in matched if not any(path[:n] in matched for n in range(len(path))))


def _work_in_a_step(groups: Groups, unit: str | None) -> Iterator[Unlike]:
    """Notice a tag, such as a batch size, that changes the work in a step where no run states that work."""
    runs = [run for own in groups.values() for run in own]
    if unit not in (None, STEP) or any(set(costs.amounts(run)) - {STEP} for run in runs):
        return
    if (tag := _batch_tag(groups)) and (unit == STEP or not _is_one_job(runs, tag)):
        what = str(_describe_if_varying(f"the tag {tag}", groups, partial(_tag, tag)))
        yield Unlike(what, str(_remedy_for_batches(groups)), certain=True)


def _remedy_for_batches(groups: Groups) -> str | None:
    if tag := _batch_tag(groups):
        return f"If that sets the work in a step, compare with --step PATTERN --work 'samples={{{tag}}}' --per samples"
    return None


def _batch_tag(groups: Groups) -> str | None:
    """Find a tag that differs between the groups, and is named like a batch size or divides the number of steps."""
    runs = [run for own in groups.values() for run in own]
    for tag in runs[0].about.get("tags") or {}:
        varies = all(_tag(tag, run) > 0 for run in runs) and _describe_if_varying(tag, groups, partial(_tag, tag))
        is_large = varies and np.ptp(np.log([_tag(tag, run) for run in runs])) > 3 * _SAME_JOB_TOLERANCE
        if (varies and _BATCH_LIKE.search(tag)) or (is_large and _is_one_job(runs, tag)):
            return tag
    return None


def _is_one_job(runs: Sequence[Result], tag: str) -> bool:
    """Say whether steps times a tag is the same in all runs, as when each goes through the same data."""
    products = np.array([_tag(tag, run) * (costs.amounts(run).get(STEP) or _loop_calls(run)) for run in runs])
    return bool(products.max() <= products.min() * (1 + _SAME_JOB_TOLERANCE))


def _loop_calls(run: Result) -> float:
    rows = _costly_regions(run)
    return float(rows.calls[rows.is_loop.astype(bool)].max())


def _tag(name: str, run: Result) -> float:
    return number((run.about.get("tags") or {}).get(name))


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
            remedy = f"Compare with --per {name}"
            if name == STEP:
                stated = [f"Compare with --per {other}" for other in every[0] if other != STEP]
                remedy = next(iter(stated), _remedy_for_batches(groups) or text.sentence_case(_BY_STEP))
            yield Unlike(what, remedy, certain=True, same_job=name == STEP)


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


def _describe_if_unequal(noun: str, groups: Groups, words: Callable[[Result], str]) -> str | None:
    by_label = {label: sorted({words(run) for run in runs}) for label, runs in groups.items()}
    if len({one for own in by_label.values() for one in own}) < 2:
        return None
    return _describe(noun, {label: " or ".join(own) for label, own in by_label.items()})


def _describe(noun: str, by_label: Mapping[str, str]) -> str:
    return f"{noun} ({text.listed((f'{label}: {words}' for label, words in by_label.items()), 4)})"
