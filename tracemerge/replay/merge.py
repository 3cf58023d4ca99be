"""Fit a GPU's readings again, with a replay as evidence, and check that the two agree."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from tracemerge.attribute.assign.channels import POWER_CAP, Channel
from tracemerge.attribute.assign.energy import SensorEnergy, sensor_energy
from tracemerge.attribute.fit.classes import AfterEvidence, Evidence, Load
from tracemerge.model.columns.tables import NONE
from tracemerge.model.errors import Caveat
from tracemerge.model.timeline import Timeline
from tracemerge.replay.estimate import parameters
from tracemerge.replay.estimate.after_effects import after_effects
from tracemerge.replay.estimate.power import Closure
from tracemerge.replay.estimate.trials import clock_ratio
from tracemerge.replay.match import Match, best_match

_CLOCK_CALLS = 10_007  # the run's clock is looked up at no more calls than this


def with_replay(timeline: Timeline, alone: SensorEnergy, load: Load, classes: pd.DataFrame) -> SensorEnergy:
    """Improve on `alone`, the fit of the run by itself, which also gives the measured side of the closure."""
    channel = alone.channel
    if channel.sensor.kind != "gpu" or len(channel.devices) != 1:
        message = f"Replay is not used for {channel.sensor.id}, which measures more than one GPU. Record the GPUs' own."
        return replace(alone, warnings=(Caveat("replay_unused", message, "sensor"),))
    match, warnings = best_match(timeline.replays, timeline.devices[channel.devices[0]], load, classes)
    if not match:
        return replace(alone, warnings=tuple(warnings))
    source = match.powers.replay.source

    conditions = 0.0
    for difference, words in _compare_conditions(match, channel, load):
        conditions = max(conditions, difference)
        if difference > parameters.OTHER_CONDITIONS:
            message = f"{source} was measured {words}, so the bounds are wider. Replay with the run's settings."
            warnings.append(Caveat("replay_conditions", message))

    replayed_j, measured_j, closure = _compare_energy(_evidence(match, conditions, 0), alone)
    if closure.unexplained > parameters.POOR_CLOSURE:
        message = (
            f"The kernels of {source} add up to {closure.difference:+.0%} from what {channel.sensor.id} measured, "
            "so the bounds are wider. Replay the same program, with the same data, on an otherwise idle GPU."
        )
        warnings.append(Caveat("replay_closure", message))

    evidence = _evidence(match, conditions, min(closure.unexplained, 1))
    evidence = replace(evidence, after=_after_evidence(match, conditions))
    both = sensor_energy(channel, replace(load, evidence=evidence), alone.items, alone.induced)
    diagnostics = both.diagnostics | {"replayed_j": replayed_j, "replayed_measured_j": measured_j}
    return replace(both, diagnostics=diagnostics, run_errors=alone.errors, warnings=tuple(warnings))


def _compare_conditions(match: Match, channel: Channel, load: Load) -> Iterator[tuple[float, str]]:
    """Say how far the run's clock and its cap lie from the replay's, as a relative error of power, and in words."""
    replay = match.powers.replay
    rows = np.flatnonzero(match.group[load.class_id] != NONE)
    rows = rows[:: len(rows) // _CLOCK_CALLS + 1]
    times, hertz = channel.series("core_clock")
    if len(times) and replay.clock_hz > 0:
        start, end = load.start[rows], load.end[rows]
        clock_hz = max(float(np.average(np.interp(start, times, hertz), weights=end - start + 1e-12)), 1)
        words = f"at a clock of {replay.clock_hz / 1e6:,.0f} MHz, and this run had {clock_hz / 1e6:,.0f} MHz"
        both_capped = (
            clock_ratio(replay) < 1 - parameters.STEADY_CLOCK and channel.throttled_s(POWER_CAP, load.busy) > 0
        )
        yield abs(np.log(clock_hz / replay.clock_hz)) * (parameters.CAPPED_CLOCK_WEIGHT if both_capped else 1), words
    _, limits = channel.series("power_limit")
    if len(limits) and replay.power_limit_w and (limit_w := float(np.median(limits))) > 0:
        words = f"under a power cap of {replay.power_limit_w:,.0f} W, and this run had {limit_w:,.0f} W"
        yield abs(np.log(limit_w / replay.power_limit_w)) / 2, words


def _evidence(match: Match, conditions: float, unexplained: float) -> Evidence:
    """Give the groups' power in this run. The arguments are relative errors, from its conditions and its closure."""
    powers = match.powers
    kernel_sd = float(np.hypot(unexplained, conditions))
    shared_sd = float(np.linalg.norm([parameters.RUN_SD, unexplained, 2 * conditions]))
    excess = powers.in_mix(kernel_sd, shared_sd).mapped(match.sites)
    idle_sd_w = powers.idle_w * float(np.hypot(parameters.RUN_IDLE_SD, conditions))
    return Evidence(match.group, excess.mean, excess.covariance, match.own_sd_w, powers.idle_w, idle_sd_w)


def _compare_energy(evidence: Evidence, alone: SensorEnergy) -> tuple[float, float, Closure]:
    """Sum the matched classes' joules by the replay and by the run's own fit, and compare the two."""
    matched = evidence.group != NONE
    time_s = np.bincount(evidence.group[matched], alone.errors.class_time[matched], len(evidence.excess_w))
    replayed_j = float(time_s @ (evidence.idle_w + evidence.excess_w))
    measured_j = max(float(alone.energy_j[matched[alone.class_id]].sum()), 1e-30)
    ((run_j2, shared_j),) = alone.errors.of(sparse.csr_array(matched[None].astype(float)))
    replay_j2 = time_s @ evidence.covariance @ time_s + (time_s.sum() * evidence.idle_sd_w) ** 2
    sd_j = float(np.sqrt(run_j2 + shared_j**2 + replay_j2))
    return replayed_j, measured_j, Closure(replayed_j / measured_j - 1, sd_j / measured_j)


def _after_evidence(match: Match, conditions: float) -> AfterEvidence | None:
    """Give the groups' after-effects. They hang on the voltage, so those from another clock or cap say nothing."""
    replay = match.powers.replay
    if not len(replay.long_bursts) or max(conditions, 1 - clock_ratio(replay)) > parameters.OTHER_CONDITIONS:
        return None
    effects = after_effects(match.powers)
    if not len(effects.believed):
        return None
    in_mix = effects.in_mix().mapped(match.sites)
    return AfterEvidence(in_mix.mean, in_mix.covariance, match.sites @ (match.sites @ effects.assumed).T)
