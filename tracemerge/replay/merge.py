"""Turn a replay into evidence for the fit of one GPU's readings, and check that the two agree."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from tracemerge.attribute.assign import sampling
from tracemerge.attribute.assign.channels import POWER_CAP
from tracemerge.attribute.assign.device_work import Replayed
from tracemerge.attribute.assign.energy import SensorEnergy, SensorFit, energy_from
from tracemerge.attribute.fit.evidence import AfterEvidence, Evidence
from tracemerge.model.columns.tables import NONE
from tracemerge.model.errors import Caveat
from tracemerge.model.gaussian import Gaussian
from tracemerge.model.hardware import sensor_label
from tracemerge.model.timeline import Timeline
from tracemerge.replay.estimate import parameters
from tracemerge.replay.estimate.after_effects import after_effects
from tracemerge.replay.estimate.power import Closure
from tracemerge.replay.estimate.trials import clock_ratio
from tracemerge.replay.match import Match, best_match


def with_replay(timeline: Timeline, fit: SensorFit, classes: pd.DataFrame) -> Replayed:
    """Choose the replay that best matches a GPU's run, and turn it into evidence. `fit` has used no evidence yet.

    The evidence is widened if the replay had another clock or cap, and if its *closure* is poor: if its kernels do not
    add up to the energy that the run measured.
    """
    channel = fit.channel
    name = sensor_label(channel.sensor, timeline.devices)
    if channel.sensor.kind != "gpu" or len(channel.devices) != 1:
        message = f"Replay is not used for {name}, which measures more than one GPU. Record the GPUs' own."
        return Replayed(None, {}, (Caveat("replay_unused", message, "sensor"),))
    classes = classes.merge(timeline.launch_shapes.drop_duplicates(["name", "shape"]), "left", ["name", "shape"])

    def conditions_error(match: Match) -> float:
        return max((difference for difference, _ in _compare_conditions(match, fit)), default=0)

    match, warnings = best_match(
        timeline.replays, timeline.devices[channel.devices[0]], fit.load, classes, conditions_error
    )
    if not match:
        return Replayed(None, {}, tuple(warnings))
    source, sampled = match.powers.replay.source, sampling.sampled_share(timeline, fit)

    conditions = conditions_error(match)
    for difference, words in _compare_conditions(match, fit):
        if difference > parameters.OTHER_CONDITIONS:
            message = f"{source} was measured {words}, so the bounds are wider. Replay with the run's settings."
            warnings.append(Caveat("replay_conditions", message))

    replayed_j, measured_j, closure = _compare_energy(
        _evidence(match, sampled, conditions, unexplained=0), energy_from(fit)
    )
    if closure.unexplained > parameters.POOR_CLOSURE:
        message = (
            f"The kernels of {source} add up to {closure.difference:+.0%} from what {name} measured, "
            "so the bounds are wider. Replay the same program, with the same data, on an otherwise idle GPU."
        )
        warnings.append(Caveat("replay_closure", message))

    evidence = _evidence(match, sampled, conditions, min(closure.unexplained, 1))
    evidence = replace(evidence, after=_after_evidence(match, conditions))
    return Replayed(evidence, {"replayed_j": replayed_j, "replayed_measured_j": measured_j}, tuple(warnings))


def _compare_conditions(match: Match, fit: SensorFit) -> Iterator[tuple[float, str]]:
    """Say how far the run's clock and its cap lie from the replay's, as a relative error of power, and in words."""
    replay, channel, clock_hz = match.powers.replay, fit.channel, fit.clock_hz(match.group != NONE)
    if clock_hz > 0 and replay.clock_hz > 0:
        words = f"at a clock of {replay.clock_hz / 1e6:,.0f} MHz, and this run had {clock_hz / 1e6:,.0f} MHz"
        both_capped = (
            clock_ratio(replay) < 1 - parameters.STEADY_CLOCK and channel.throttled_s(POWER_CAP, fit.load.busy) > 0
        )
        yield abs(np.log(clock_hz / replay.clock_hz)) * (parameters.CAPPED_CLOCK_WEIGHT if both_capped else 1), words
    _, limits = channel.series("power_limit")
    if len(limits) and replay.power_limit_w and (limit_w := float(np.median(limits))) > 0:
        words = f"under a power cap of {replay.power_limit_w:,.0f} W, and this run had {limit_w:,.0f} W"
        yield abs(np.log(limit_w / replay.power_limit_w)) / 2, words


def _evidence(match: Match, sampled: float, conditions: float, unexplained: float) -> Evidence:
    """Give the power in this run of each group of classes that the replay measured.

    `sampled` is the share of the run in which a profiler sampled GPU metrics, which draws power. `conditions` and
    `unexplained` are relative errors: from another clock or cap, and from the closure.
    """
    powers = match.powers
    kernel_sd = float(np.hypot(unexplained, conditions))
    shared_sd = float(np.linalg.norm([parameters.RUN_SD, unexplained, 2 * conditions]))
    excess = powers.in_mix(kernel_sd, shared_sd).transform(match.sites)
    excess = Gaussian(excess.mean + sampled * (sampling.BUSY_W - sampling.IDLE_W), excess.covariance)
    idle_sd_w = np.hypot(powers.idle_w * np.hypot(parameters.RUN_IDLE_SD, conditions), sampled * sampling.SD_W)
    idle = Gaussian.independent(np.array([powers.idle_w + sampled * sampling.IDLE_W]), idle_sd_w)
    return Evidence(match.group, excess, match.own_sd_w, idle)


def _compare_energy(evidence: Evidence, alone: SensorEnergy) -> tuple[float, float, Closure]:
    """Sum the matched classes' joules by the replay and by the run's own fit, and compare the two."""
    matched = evidence.group != NONE
    time_s = np.bincount(evidence.group[matched], alone.errors.class_time[matched], len(evidence.own_sd_w))
    parts = [evidence.excess.transform(time_s[None])]
    if evidence.idle:
        parts.append(evidence.idle.transform(np.array([[time_s.sum()]])))
    replayed_j, replay_j2 = sum(float(one.mean[0]) for one in parts), sum(one.sd[0] ** 2 for one in parts)
    measured_j = max(float(alone.energy_j[matched[alone.class_id]].sum()), 1e-30)
    ((run_j2, shared_j),) = alone.errors.for_rows(sparse.csr_array(matched[None].astype(float)))
    sd_j = float(np.sqrt(run_j2 + shared_j**2 + replay_j2))
    return replayed_j, measured_j, Closure(replayed_j / measured_j - 1, sd_j / measured_j)


def _after_evidence(match: Match, conditions: float) -> AfterEvidence | None:
    """Give the groups' after-effects. They depend on the voltage, so those from another clock or cap say nothing."""
    replay = match.powers.replay
    if not len(replay.long_bursts) or max(conditions, 1 - clock_ratio(replay)) > parameters.OTHER_CONDITIONS:
        return None
    effects = after_effects(match.powers)
    if not len(effects.believed):
        return None
    in_mix = effects.in_mix().transform(match.sites)
    return AfterEvidence(in_mix.mean, in_mix.covariance, match.sites @ (match.sites @ effects.assumed).T)
