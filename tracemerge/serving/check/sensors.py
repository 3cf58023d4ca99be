"""Hold what a server's sensors say, on one host or on many, and choose those that are the server's."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from scipy.ndimage import maximum_filter1d

from tracemerge.attribute.assign.channels import THROTTLED
from tracemerge.model.columns.intervals import union
from tracemerge.model.columns.tables import Flags, Floats
from tracemerge.serving import parameters
from tracemerge.serving.check.evidence import COUNTS, Evidence, gather
from tracemerge.serving.check.expected import Expected, lies_within
from tracemerge.serving.check.pattern import Readings
from tracemerge.serving.check.unlogged import spilled_share, unlogged_nearby
from tracemerge.serving.traffic import Traffic


@dataclass(frozen=True, eq=False)
class Witnesses:
    """The evidence of the sensors that may be a server's. None of it grows with the number of readings."""

    sensors: pd.DataFrame  # a row for each, as `_summary` describes it, with its `name` and whether it is `counted`
    levels: Floats  # by sensor: its power at some sampled times, or NaN
    samples: pd.DataFrame  # by sampled time: the requests `in_flight`, and whether any was `decoding` all around it
    # The rest is of the counted sensors.
    counts: Floats  # the sums of evidence.COUNTS
    # Indexed as the log: the shares of a request's energy that may be `unlogged` traffic's, `spilled` from before its
    # run, or `stray` work's; and the `rise` of the power during its prompt, if that must show.
    requests: pd.DataFrame

    def joined(self, other: "Witnesses") -> tuple["Witnesses", bool, bool]:
        """Choose again among the sensors of both, and say whether each side still has one that counts."""
        sensors = pd.concat([self.sensors, other.sensors], ignore_index=True)
        levels = np.vstack([self.levels, other.levels])
        theirs = np.arange(len(sensors)) >= len(self.sensors)
        chosen = sensors.counted.to_numpy() & _choose(sensors, levels)
        # A host's energy is already summed over its sensors, so it is kept or dropped whole.
        we_count, they_count = bool(chosen[~theirs].any()), bool(chosen[theirs].any())
        sensors["counted"] &= np.where(theirs, they_count, we_count)
        kept = other if they_count else self
        counts, requests = kept.counts, kept.requests
        if we_count and they_count:
            counts, requests = counts + self.counts, requests.combine(self.requests, np.fmax)
        return Witnesses(sensors, levels, kept.samples, counts, requests), we_count, they_count

    @property
    def in_step(self) -> bool:
        """Whether the counted sensors rise and fall together, as GPUs do that run every step together."""
        levels = self.levels[self.sensors.counted.to_numpy()]
        return len(levels) < 2 or bool(_steps_apart(levels, _typical(levels)).mean() <= 1)

    @property
    def alike(self) -> bool:
        """Whether the counted sensors also draw about as much."""
        watts = self.sensors.working_w[self.sensors.counted]
        return self.in_step and not watts.min() < parameters.ALIKE * watts.max()

    @property
    def evenly_loaded(self) -> bool:
        """Whether the counted sensors show about equal parts of the traffic, as a balancer's replicas do."""
        parts = self.sensors.loc[self.sensors.counted, ["explained", "working_w"]]
        return bool((parts.min() >= parts.max() * np.array(parameters.EVEN)).all())

    @property
    def unsure(self) -> Flags:
        """Flag the sensors that are left out, but whose power may be the server's all the same.

        A GPU that only decodes shows no prompts. Its power is steady, though, or else the log would explain its changes
        as it does those of a sensor that follows sharply.
        """
        sensors = self.sensors
        sharp = (sensors.sds[sensors.counted] > parameters.FOLLOWS_SDS).any()
        changes = (sensors.swing > parameters.STEADY) & bool(sharp)
        return np.asarray(~sensors.counted & ~sensors.unrelated & ~_hardly_rises(sensors) & ~changes)


def witnesses_of(expected: Expected, sensors: Sequence[Readings], names: Sequence[str]) -> Witnesses:
    """Gather the evidence of a host's sensors, and choose the server's among them."""
    traffic, samples = expected.pattern.traffic, expected.samples
    each = [gather(expected, readings) for readings in sensors]
    rows, levels = pd.DataFrame(map(partial(_summary, traffic), sensors, each)), np.array([one.levels for one in each])
    rows = rows.assign(name=names, counted=_choose(rows, levels))
    counted = list(compress(each, rows.counted))

    counts = sum((one.counts for one in counted), np.zeros_like(each[0].counts))
    rise = np.full(len(traffic), np.nan)
    rise[expected.visible] = np.fmax.reduce([rise[expected.visible], *(one.rises for one in counted)])
    stray = maximum_filter1d(np.max([np.zeros(len(samples)), *(one.stray for one in counted)], axis=0), 3)
    requests = {
        "unlogged": unlogged_nearby(expected, counts / max(len(counted), 1)),
        "spilled": spilled_share(traffic, list(compress(zip(sensors, rows.working_w, strict=True), rows.counted))),
        "stray": np.max([np.interp(times, samples, stray) for times in (traffic.ready, traffic.last)], axis=0),
        "rise": rise,
    }
    in_flight = np.searchsorted(np.sort(traffic.ready), samples) - np.searchsorted(np.sort(traffic.last), samples)
    reach_s = expected.level_s / 2 + max(one.response.memory_s for one in sensors) + traffic.resolution_s
    decoding = lies_within(union(traffic.first, traffic.last), samples - reach_s, samples + reach_s)
    return Witnesses(
        sensors=rows,
        levels=levels,
        samples=pd.DataFrame({"in_flight": in_flight, "decoding": decoding}),
        counts=counts.sum(axis=0, dtype=float),
        requests=pd.DataFrame(requests, traffic.rows, dtype=np.float32),
    )


def _summary(traffic: Traffic, readings: Readings, evidence: Evidence) -> dict[str, Any]:
    """Sum up one sensor's evidence as a row of `Witnesses.sensors`."""
    agreement, levels, working_w = evidence.agreement, pd.Series(evidence.levels), max(evidence.working_w, 1e-9)
    swing = levels.std() / working_w
    return {
        "follows": agreement.follows,
        "unrelated": not agreement.follows and _speaks_against(traffic, readings, evidence, swing),
        "sds": agreement.sds,
        "explained": agreement.explained,
        "grains": agreement.grains,
        "working_w": evidence.working_w,
        "idle_w": evidence.idle_w,
        "swing": swing,  # the relative standard deviation of its levels
        "misfit": np.sqrt(pd.Series(evidence.residuals_w**2).mean()) / working_w,  # and of their residuals
        "stray": (evidence.stray * levels).sum() / max(levels.sum(), 1e-9),  # as a share of its energy
    }


def _speaks_against(traffic: Traffic, readings: Readings, evidence: Evidence, swing: float) -> bool:
    """Say whether a power that is not seen to follow the log is seen not to. A slow or steady one may be neither."""
    counts, agreement = dict(zip(COUNTS, evidence.counts.sum(axis=0), strict=True)), evidence.agreement
    has_pauses = counts["quiet"] >= parameters.LEAST_WORKING
    if np.isnan(evidence.working_w) or (has_pauses and counts["quiet_working"] > counts["quiet"] / 2):
        return True
    channel = readings.channel
    if channel.throttled_s(THROTTLED, None) > parameters.NOTABLE * np.ptp(channel.signal.times):
        return False  # its controller holds or moves the power, whatever the load
    flat = evidence.working_w < (1 + parameters.FOLLOWS) * evidence.idle_w
    if flat and (has_pauses or swing < parameters.STEADY / 3):
        return True
    if has_pauses and not counts["quiet_working"]:
        return False  # it rests whenever the log does, as a replica would
    changes_w, prompted = agreement.changes
    # With a prompt in nearly every step, the schedule's changes are not the server's.
    tells = prompted > parameters.PROMPTED and counts["clear"] > parameters.LEAST_CLEAR * counts["busy"]
    least = parameters.FAINT if tells else parameters.LIVELY
    lively = changes_w > least * evidence.working_w and counts["clear"] > 0
    least_explained = np.where(traffic.streamed, *parameters.LEAST_EXPLAINED).mean()
    unexplained = agreement.stretches >= parameters.LEAST_STRETCHES and agreement.explained < least_explained
    return bool(lively and unexplained)


def _choose(sensors: pd.DataFrame, levels: Floats) -> Flags:
    """Flag the sensors that follow the log, and those of the others that cannot be told from replicas."""
    possible = ~sensors.unrelated & ~_hardly_rises(sensors)
    if sensors.follows.any():
        # A sensor that the log explains well sees nearly all of its requests, so the others are no replicas.
        at = int(np.nanargmax((sensors.explained + sensors.sds / parameters.FOLLOWS_SDS).where(sensors.follows)))
        best = sensors.iloc[at]
        tells = best.explained > parameters.OUTDONE and best.grains >= parameters.LEAST_OUTDONE_GRAINS
        less = (sensors.explained < best.explained - parameters.OUTDONE) | (best.sds > 2 * parameters.FOLLOWS_SDS)
        outdone = tells & less & (sensors.sds < parameters.FOLLOWS_SDS / 2) & (_steps_apart(levels, levels[at]) > 1)
        return np.asarray((possible | sensors.follows) & ~outdone)
    return np.asarray(possible)


def _hardly_rises(sensors: pd.DataFrame) -> Flags:
    """Compare each sensor's rise over idle with the others'; or, where idle was never read, its power."""
    rise_w, peers = sensors.working_w - sensors.idle_w, ~sensors.unrelated
    steady = ~(sensors.swing > parameters.STEADY)  # unlike a replica that seldom works
    if (rise_w > parameters.FOLLOWS * sensors.idle_w)[peers].any():
        return np.asarray(steady & (rise_w < parameters.LEAST_RISE * rise_w[peers].max()))
    return np.asarray(steady & (sensors.working_w < parameters.LEAST_POWER * sensors.working_w[peers].max()))


def _typical(levels: Floats) -> Floats:
    """Average the sensors that were read at each time."""
    return np.asarray(pd.DataFrame(levels).mean().to_numpy())


def _steps_apart(levels: Floats, other: Floats) -> Floats:
    """Measure how far each sensor's course is from another, each relative to its own mean. Up to 1 is in step."""
    own, others = (pd.DataFrame(np.where(np.isnan(levels + other), np.nan, one).T) for one in (levels, other))
    apart = own / own.mean() - others / others.mean()
    slow = apart.rolling(len(apart) // 8, center=True, min_periods=1).mean()
    allowed = parameters.OUT_OF_STEP + parameters.SWING_SHARE * (others / others.mean() - 1).abs().mean()
    return np.nan_to_num(np.maximum((apart - slow).abs().mean() / allowed, slow.abs().mean() / parameters.DRIFT))
