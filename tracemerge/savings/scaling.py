"""Predict what would change if there were less or more of some named work. This is `tracemerge whatif`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tracemerge.model.columns.tables import Floats
from tracemerge.model.confidence import Z95
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.model.result import Result, work_plus_idle
from tracemerge.savings import names, parameters
from tracemerge.savings.advice import reason_for_difference
from tracemerge.savings.model import Change, Estimate, Model
from tracemerge.savings.program import Program

_LARGEST_FACTOR = 1000
# Scaling one of these kinds changes how often it is called. Scaling a kernel or a family changes how long calls take.
CALLED = ("operator", "region", "module")


@dataclass(frozen=True)
class Scaled:
    """One name's part in a prediction."""

    name: str
    kind: str  # kernel, operator, region, module or family
    factor: float
    energy_j: float  # what its work draws now
    also: tuple[str, ...]  # the other kinds that have this name


@dataclass(frozen=True, kw_only=True)
class Forecast(Estimate):
    """An estimate, with what was scaled and the figures to compare it with."""

    per: str  # `step` or `run`
    energy_j: float  # of one of those, as it is now
    time_s: float
    scaled: tuple[Scaled, ...]
    drawn_j: float  # the change in what the named work draws, which is what its `energy_j` would suggest
    reason: str | None  # as in the table `halved`
    warnings: tuple[Caveat, ...]


def forecast(result: Result, factors: Mapping[str, float]) -> Forecast:
    """Predict a result with the work of each name scaled by its factor. Where names overlap, factors multiply."""
    _check(result, factors)
    found = [(names.find(result, name), factor) for name, factor in factors.items()]
    kept = result.steps[~result.steps.skipped]
    if result.basis == "launches":
        model = Model(Program(result))
        estimate, energies_j, reason = _from_schedule(model, found)
        energy_j, time_s = model.energy_j, float(result.sensors.traced_s.max())
    else:
        (estimate, energies_j), reason = _from_regions(result, found), None
        energy_j = float(result.sensors.measured_j[result.sensors.primary].sum())
        time_s = (result.end_ns - result.start_ns) / 1e9
    if len(kept):
        energy_j, time_s = float(work_plus_idle(kept).mean()), float(kept.time_s.mean())
    scaled = [
        Scaled(one.name, one.kind, factor, j, one.also) for (one, factor), j in zip(found, energies_j, strict=True)
    ]
    return Forecast(
        **vars(estimate),
        per="step" if len(kept) else "run",
        energy_j=energy_j,
        time_s=time_s,
        scaled=tuple(scaled),
        drawn_j=sum((one.factor - 1) * one.energy_j for one in scaled),
        reason=reason,
        warnings=tuple(caveat for caveat in result.warnings if caveat.level == "warning"),
    )


def _check(result: Result, factors: Mapping[str, float]) -> None:
    if not factors:
        raise TracemergeError("Say what to change, as in --scale matmul=0.5.")
    for name, factor in factors.items():
        if not 0 <= factor <= _LARGEST_FACTOR:
            raise TracemergeError(
                f"The factor for {name!r} is {factor:g}. Give one from 0, for none of it, to {_LARGEST_FACTOR:,}."
            )
    if not (result.kernels.energy_j.sum() > 0 or result.regions.energy_j.sum() > 0):
        raise TracemergeError("The result gives no work any energy. Merge a trace or regions with a recording.")
    if result.basis == "launches" and not result.schedule.weight.any():
        raise TracemergeError(
            "The result has no sample of its schedule. Merge its inputs again if an earlier release made it. "
            "If it has only Omnistat's sums of kernel times, trace the program with rocprofv3."
        )


def _from_schedule(
    model: Model, found: Sequence[tuple[names.Named, float]]
) -> tuple[Estimate, list[float], str | None]:
    """Predict from the sample. Return the estimate, what each name draws, and why the two differ, if they do.

    The result's tables cover the whole run. Where they show more or less of some work than the sample, that is added.
    """
    program, error = model.program, model.power_error.copy()
    for one, _ in found:
        if not program.weight @ one.origins[program.origin]:
            _refuse_unseen(model, one)
        if one.totals.energy_j.sum() > 0:
            error[one.origins[program.origin]] = _power_error(one)
    change = _change(program, found, fewer_calls=True)
    # Less of an operator may as well mean shorter kernels, which spare the host nothing.
    is_unclear = any(one.kind in CALLED and 0 < factor < 1 for one, factor in found)
    estimate = model.predict(change, [_change(program, found, fewer_calls=False)] if is_unclear else [], error)
    reason = reason_for_difference(model, change, estimate, float(np.sum(model.drawn_j * (change.energy - 1))))

    energies_j = []
    for one, factor in found:
        energy_j = float(model.drawn_j @ one.origins[program.origin])
        if not model.sees_all and one.totals.energy_j.sum() > 0:
            missing_j, missing = _scale_unsampled(model, one, factor, energy_j)
            estimate, energy_j = _sum(estimate, missing), energy_j + missing_j
        energies_j.append(energy_j)
    return estimate, energies_j, reason


def _refuse_unseen(model: Model, named: names.Named) -> None:
    """Refuse a name that the sample lacks, unless its work may be in the steps that were not sampled."""
    if not named.totals.time_s.sum() > 0:
        raise TracemergeError(
            f"{named.name!r} launches nothing, and is too brief or too rare to predict. Name a region around it."
        )
    if model.sees_all:
        raise TracemergeError(f"{named.name!r} is in no step that counts. For the whole run, merge without --step.")


def _scale_unsampled(model: Model, named: names.Named, factor: float, sampled_j: float) -> tuple[float, Estimate]:
    """Give the joules of some work that the tables have and the sample lacks, and the effect of scaling those."""
    least_j, most_j = _range_per_step(model.program.result, named)
    missing_j = min(max(sampled_j, least_j), most_j) - sampled_j
    seconds_per_j = named.totals.time_s.sum() / named.totals.energy_j.sum()
    # If the sample has none of the work, anything up to all of it may lie in the other steps.
    likely, most = (
        model.predict_unsampled((factor - 1) * joules, (factor - 1) * joules * seconds_per_j, _power_error(named))
        for joules in (missing_j, missing_j if sampled_j else most_j)
    )
    return missing_j, replace(likely, low_j=min(likely.low_j, most.low_j), high_j=max(likely.high_j, most.high_j))


def _power_error(named: names.Named) -> float:
    """Give the relative half-width of some work's energy."""
    return float(Z95 * named.totals.sd_j.sum() / max(named.totals.energy_j.sum(), 1e-30))


def _change(program: Program, found: Sequence[tuple[names.Named, float]], fewer_calls: bool) -> Change:
    """Scale the named work. Without `fewer_calls`, a factor between 0 and 1 leaves the launches as they are."""
    # Factors by event: on its work, on its launch, on the host's time in its operator, and on all the host's time.
    work, launches, operators, host = np.ones((4, len(program.origin)))
    for one, factor in found:
        own: Floats = np.where(one.origins[program.origin], factor, 1)
        work *= own
        if factor == 0 or (one.kind in CALLED and (fewer_calls or factor > 1)):
            launches *= own
            if one.kind in ("region", "module"):
                host *= own
            else:
                operators *= own
        elif one.kind == "region":
            host *= np.where(program.among("kind", "mark"), own, 1)
    launching = 1 + program.launching_s(operators - 1) / np.maximum(program.host_s(), 1e-12)
    if program.steps > 1:  # a stall in one step is no part of every step
        host = 1 + (host - 1) * program.recurring_host_s / np.maximum(program.host_s(), 1e-12)
    return Change(time=work, energy=work, launches=launches, host=host * np.maximum(launching, 0), waits=work > 0)


def _range_per_step(result: Result, named: names.Named) -> tuple[float, float]:
    """Give the least and most that some work can draw in a step. The tables also count what lies outside steps."""
    whole_j, kept = float(named.totals.energy_j.sum()), result.steps[~result.steps.skipped]
    if not len(kept):
        return whole_j, whole_j
    outside_j = max(result.processes.energy_j.sum() - kept.energy_j.sum(), 0)
    return max(whole_j - outside_j, 0) / len(kept), whole_j / len(kept)


def _from_regions(result: Result, found: Sequence[tuple[names.Named, float]]) -> tuple[Estimate, list[float]]:
    """Without a device trace, a region has all that was drawn while it was open, and is taken to scale whole."""
    estimate, energies_j = Estimate(0, 0, 0, 0), []
    paths = [path for one, _ in found if "path" in one.totals for path in one.totals.path]
    if any(path[:depth] in paths for path in paths for depth in range(len(path))):
        raise TracemergeError(
            "Without a device trace, a region cannot be scaled together with one inside it. Name one."
        )
    for one, factor in found:
        rows, (least_j, most_j) = one.totals, _range_per_step(result, one)
        energies_j.append((least_j + most_j) / 2)
        share = energies_j[-1] / max(rows.energy_j.sum(), 1e-30)
        relative = math.hypot(_power_error(one), parameters.MODEL_ERROR)
        ends = (factor - 1) * least_j * (1 - relative), (factor - 1) * most_j * (1 + relative)
        time_s = (rows.time_s / (rows.processes if "processes" in rows else len(result.processes))).sum()
        estimate = _sum(
            estimate, Estimate((factor - 1) * energies_j[-1], min(ends), max(ends), (factor - 1) * share * time_s)
        )
    return estimate, energies_j


def _sum(first: Estimate, second: Estimate) -> Estimate:
    return Estimate(
        *(float(one + other) for one, other in zip(vars(first).values(), vars(second).values(), strict=True))
    )
