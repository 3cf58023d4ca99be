"""Match a replay's kernels to those of a trace, as evidence for the fit of one sensor."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from tracemerge import text
from tracemerge.attribute.assign.channels import Channel
from tracemerge.attribute.fit import parameters as fit_parameters
from tracemerge.attribute.fit.classes import AfterEvidence, Evidence, Load
from tracemerge.attribute.fit.covariance import indicator
from tracemerge.model.columns.tables import NONE, Flags, Floats, Ints, codes_of, group_ids
from tracemerge.model.errors import Caveat
from tracemerge.model.hardware import Device
from tracemerge.model.replay import Replay
from tracemerge.replay.estimate import parameters
from tracemerge.replay.estimate.after_effects import after_effects
from tracemerge.replay.estimate.power import SitePowers, power_scale, site_powers
from tracemerge.replay.estimate.trials import clock_ratio

_CLOCK_CALLS = 10_007


@dataclass(frozen=True)
class Match:
    """A replay's sites, grouped as the classes of a trace can tell them apart."""

    powers: SitePowers
    group: Ints  # by class; NONE if its kernel was not repeated
    sites: sparse.csr_array  # groups by sites: shares of time
    own_sd_w: Floats  # by group: how far one of its classes may lie from it
    conditions: float  # how far the clock or the cap differs from the replay's, as a logarithm
    warnings: tuple[Caveat, ...]

    def energy_j(self, class_time_s: Floats) -> float:
        """Sum what the replay gives the matched classes, before any scaling."""
        matched = self.group != NONE
        return float(class_time_s[matched] @ (self.sites @ self.powers.watts)[self.group[matched]])

    def evidence(self, unexplained: float) -> Evidence:
        """Add the error of a burst against the real mix. `unexplained` is the closure that noise does not explain."""
        watts = self.sites @ self.powers.watts
        kernel = codes_of(self.powers.sites.short_name)[self.sites.argmax(axis=1)]
        mix_sd = np.linalg.norm([parameters.MIX_SD, unexplained, self.conditions])
        common_sd = np.linalg.norm([parameters.COMMON_SD, unexplained, 2 * self.conditions])
        relative = mix_sd**2 * (kernel[:, None] == kernel) + common_sd**2
        covariance = self.sites @ (self.sites @ self.powers.covariance).T + relative * np.outer(watts, watts)
        idle_w = self.powers.replay.idle_w
        idle_sd_w = idle_w * float(np.hypot(parameters.RUN_IDLE_SD, self.conditions))
        return Evidence(self.group, watts - idle_w, covariance, self.own_sd_w, idle_w, idle_sd_w, self._after())

    def _after(self) -> AfterEvidence | None:
        """Give the groups' after-effects. They hang on the voltage, so those from another clock or cap say nothing."""
        replay = self.powers.replay
        if not len(replay.long_bursts) or max(self.conditions, 1 - clock_ratio(replay)) > parameters.OTHER_CONDITIONS:
            return None
        effects = after_effects(self.powers)
        spreads = (self.sites @ (self.sites @ one).T for one in (effects.covariance_in_mix, effects.assumed))
        return AfterEvidence(self.sites @ effects.watts, *spreads) if len(effects.believed) else None


def match(
    replays: Sequence[Replay], device: Device, channel: Channel, load: Load, classes: pd.DataFrame
) -> tuple[Match | None, list[Caveat]]:
    """Take the replay that covers most of the load. `classes` has each one's `short_name`, `shape` and `sharing`."""
    time_s = np.bincount(load.class_id, load.end - load.start, len(classes))
    found, caveats = [], []
    for replay in replays:
        if device.name and replay.device.name and device.name != replay.device.name:
            why = f"is from a {replay.device.name}, not a {device.name}. Replay on the same model of GPU."
        elif one := _matched(site_powers(replay), channel, load, classes, time_s):
            found.append(one)
            continue
        else:
            why = (
                "measured none of the trace's kernels. Replay the same program. If it runs CUDA graphs, trace the "
                "kernels in them, with nsys's --cuda-graph-trace=node."
            )
        caveats.append(Caveat("replay_unused", f"{replay.source} is not used: it {why}", "unlike"))
    found.sort(key=lambda one: -time_s[one.group != NONE].sum())
    if unused := [one.powers.replay.source for one in found[1:]]:
        message = f"{found[0].powers.replay.source} covers more of the trace than {text.listed(unused)}, so it is used."
        caveats.append(Caveat("replay_unused", f"{message} Give one replay for each model of GPU.", "second"))
    return (found[0], [*caveats, *found[0].warnings]) if found else (None, caveats)


def _groups(powers: SitePowers, classes: pd.DataFrame, launch_s: Floats) -> tuple[Ints, sparse.csr_array, Flags]:
    """Match each class to the narrowest group of sites that has its mangled name, or else its short name.

    Returns each class's group, the groups' seconds in each site, and whether each group is of one launch shape. The
    others stand in for shapes that the replay did not see.
    """
    texts = {"symbol": str, "short_name": str}
    sites = powers.sites[powers.repeated].astype(texts)
    classes = classes.assign(symbol=classes.symbol.astype(object).fillna("")).astype(texts)
    # Launches of a very different length do other work, whatever their name.
    by_kernel = sites.groupby("short_name")
    shortest_s = by_kernel.shortest_s.min().reindex(classes.short_name).to_numpy() / parameters.UNLIKE_LENGTH
    longest_s = by_kernel.longest_s.max().reindex(classes.short_name).to_numpy() * parameters.UNLIKE_LENGTH
    is_alike = (launch_s >= shortest_s) & (launch_s <= longest_s)

    group = np.full(len(classes), NONE)
    seconds = []
    has_one_shape: list[bool] = []
    for keys in (["symbol", "shape"], ["short_name", "shape"], ["symbol"], ["short_name"]):
        named = sites[sites[keys[0]] != ""]
        site_keys = pd.MultiIndex.from_frame(named[keys])
        groups = site_keys.unique()
        found = groups.get_indexer(pd.MultiIndex.from_frame(classes[keys]))
        group = np.where((group == NONE) & (found != NONE) & is_alike, len(has_one_shape) + found, group)
        cells = groups.get_indexer(site_keys), named.index
        seconds.append(sparse.csr_array((named.time_s, cells), (len(groups), len(powers.sites))))
        has_one_shape += ["shape" in keys for _ in groups]
    return group, sparse.csr_array(sparse.vstack(seconds)), np.array(has_one_shape, bool)


def _matched(powers: SitePowers, channel: Channel, load: Load, classes: pd.DataFrame, time_s: Floats) -> Match | None:
    """Match one replay, and judge how well its groups stand for the classes. None if they share no kernel."""
    group, seconds, has_one_shape = _groups(powers, classes, time_s / np.bincount(load.class_id, minlength=len(time_s)))
    if not (matched := group != NONE).any():
        return None
    # Work that ran beside other work is a group apart, since it shared the GPU's units and so draws less.
    sharing = classes.sharing.to_numpy()[matched]
    numbers, first = group_ids(group[matched], sharing)
    used = group[matched][first]
    group[matched] = numbers
    shares = sparse.csr_array(sparse.diags_array(1 / seconds[used].sum(axis=1)) @ seconds[used])

    watts = shares @ powers.watts
    # A class that is all of its group has the group's mean, however the sites in it differ.
    wholeness = indicator(group, values=time_s**2).sum(axis=1) / np.maximum(indicator(group) @ time_s, 1e-30) ** 2
    doubts_w = (
        np.sqrt(np.maximum((shares @ powers.watts**2 - watts**2) * (1 - wholeness), 0)),
        np.where(has_one_shape[used], 0, fit_parameters.CLASS_SD_W * power_scale(powers.replay)),
        sharing[first] * (watts - powers.replay.idle_w) / 2,
        watts * parameters.CLASS_SD,
    )
    own_sd_w = np.linalg.norm(doubts_w, axis=0)
    differences = list(_differences(powers.replay, channel, load, matched))
    conditions = max((difference for difference, _ in differences), default=0)
    warnings = tuple(
        Caveat(
            "replay_conditions",
            f"{powers.replay.source} was measured {words}, so the bounds are wider. Replay with the run's settings.",
        )
        for difference, words in differences
        if difference > parameters.OTHER_CONDITIONS
    )
    return Match(powers, group, shares, own_sd_w, conditions, warnings)


def _differences(replay: Replay, channel: Channel, load: Load, matched: Flags) -> Iterator[tuple[float, str]]:
    """Compare the run's cap, and its clock during the matched classes, with the replay's."""
    rows = np.flatnonzero(matched[load.class_id])
    start, end = (times[rows[:: len(rows) // _CLOCK_CALLS + 1]] for times in (load.start, load.end))
    times, hertz = channel.series("core_clock")
    if len(times) and replay.clock_hz > 0:
        clock_hz = max(float(np.average(np.interp(start, times, hertz), weights=end - start + 1e-12)), 1)
        words = f"at a clock of {replay.clock_hz / 1e6:,.0f} MHz, and this run had {clock_hz / 1e6:,.0f} MHz"
        yield abs(np.log(clock_hz / replay.clock_hz)), words
    _, limits = channel.series("power_limit")
    if len(limits) and replay.power_limit_w and (limit_w := float(np.median(limits))) > 0:
        words = f"under a power cap of {replay.power_limit_w:,.0f} W, and this run had {limit_w:,.0f} W"
        yield abs(np.log(limit_w / replay.power_limit_w)) / 2, words
