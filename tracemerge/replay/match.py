"""Match the classes of a trace's work to a replay's sites."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse

from tracemerge import text
from tracemerge.attribute.fit import parameters as fit_parameters
from tracemerge.attribute.fit.classes import Load
from tracemerge.attribute.fit.covariance import indicator
from tracemerge.model.columns.tables import NONE, Flags, Floats, Ints, group_ids
from tracemerge.model.confidence import RESOLVED
from tracemerge.model.errors import Caveat
from tracemerge.model.hardware import Device
from tracemerge.model.replay import Replay
from tracemerge.replay.estimate import parameters
from tracemerge.replay.estimate.power import SitePowers, power_scale, site_powers


@dataclass(frozen=True)
class Match:
    """A replay's sites, in the groups that the classes of a trace can tell apart."""

    powers: SitePowers
    group: Ints  # by class; NONE if its kernel was not repeated
    sites: sparse.csr_array  # groups by sites: shares of time
    own_sd_w: Floats  # by group: how far one of its classes may lie from it


def best_match(
    replays: Sequence[Replay], device: Device, load: Load, classes: pd.DataFrame, unlikeness: Callable[[Match], float]
) -> tuple[Match | None, list[Caveat]]:
    """Take the replay that covers most of the load under the likest conditions, and say why any other is not used.

    `classes` has a row for each of the load's, with its `symbol`, `short_name`, `shape` and `sharing`.
    `unlikeness` gives the relative error of power that a replay's clock and cap add.
    """
    matches, caveats = [], []
    for replay in replays:
        if device.name and replay.device.name and device.name != replay.device.name:
            why = f"is from a {replay.device.name}, not a {device.name}. Replay on the same model of GPU."
        elif match := _match(site_powers(replay), load, classes):
            matches.append(match)
            continue
        else:
            why = (
                "measured none of the trace's kernels. Replay the same program. If it runs CUDA graphs, trace the "
                "kernels in them, with nsys's --cuda-graph-trace=node."
            )
        caveats.append(Caveat("replay_unused", f"{replay.source} is not used: it {why}", "unlike"))
    if not matches:
        return None, caveats

    def worth_s(match: Match) -> float:
        return float(load.class_time[match.group != NONE].sum()) / (1 + (unlikeness(match) / RESOLVED) ** 2)

    best, *others = sorted(matches, key=worth_s, reverse=True)
    if others:
        unused = text.listed([match.powers.replay.source for match in others])
        message = (
            f"{best.powers.replay.source} is used, since {unused} fits the run's kernels, clock and cap no better."
        )
        caveats.append(Caveat("replay_unused", f"{message} Give one replay for each model of GPU.", "second"))
    return best, caveats


def _group_sites(powers: SitePowers, classes: pd.DataFrame, launch_s: Floats) -> tuple[Ints, sparse.csr_array, Flags]:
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


def _match(powers: SitePowers, load: Load, classes: pd.DataFrame) -> Match | None:
    """Match one replay, and judge how well its groups stand for the classes. None if they share no kernel."""
    time_s = load.class_time
    launch_s = time_s / np.bincount(load.class_id, minlength=len(time_s))
    group, seconds, has_one_shape = _group_sites(powers, classes, launch_s)
    matched = group != NONE
    if not matched.any():
        return None
    # Work that ran beside other work is a group apart, since it shared the GPU's units and so draws less.
    sharing = classes.sharing.to_numpy()[matched]
    numbers, first = group_ids(group[matched], sharing)
    used = group[matched][first]
    group[matched] = numbers
    shares = sparse.csr_array(sparse.diags_array(1 / seconds[used].sum(axis=1)) @ seconds[used])

    watts = shares @ powers.watts
    between_sites_w2 = np.maximum(shares @ powers.watts**2 - watts**2, 0)
    # A class that is all of its group has the group's mean, however the sites in it differ.
    wholeness = indicator(group, values=time_s**2).sum(axis=1) / np.maximum(indicator(group) @ time_s, 1e-30) ** 2
    doubts_w = (
        np.sqrt(between_sites_w2 * np.maximum(1 - wholeness, 0)),
        np.where(has_one_shape[used], 0, fit_parameters.CLASS_SD_W * power_scale(powers.replay)),
        np.where(sharing[first], (watts - powers.idle_w) / 2, 0),
        watts * parameters.CLASS_SD,
    )
    return Match(powers, group, shares, np.linalg.norm(doubts_w, axis=0))
