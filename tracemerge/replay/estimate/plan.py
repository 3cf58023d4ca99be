"""Choose the trials that would narrow the kernels' bounds most, and how to make each repeat like its original."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from tracemerge.attribute.fit.covariance import indicator
from tracemerge.model.columns.tables import Flags, Floats, Ints, codes_of
from tracemerge.model.gaussian import Gaussian
from tracemerge.model.replay import SITE
from tracemerge.replay.estimate import parameters
from tracemerge.replay.estimate.after_effects import after_effects, at_cap
from tracemerge.replay.estimate.power import SitePowers
from tracemerge.replay.estimate.trials import WAY, find_sites

COLLECTIVE_LIBRARIES = "nccl|nvshmem|mscclpp|deep_ep"
# Kernels that are never launched. The library matches this against mangled names, so it is POSIX's syntax too.
_ALL = "(^|[^m]|[^s]m)all_?"  # and not "small"
COMMUNICATION = f"{COLLECTIVE_LIBRARIES}|{_ALL}(reduce|gather|to_?all)|reduce_?scatter|cross_device|multimem"
_RESETS = "init|reset|prepare|memset|zero"  # these clear the counters of the kernel that follows
_WAITS_FOR_OWN_FLAGS = "onesweep"  # CUB's sort, whose blocks hang unless their counter and flags have been cleared
_WRITES_RESULT_TO_HOST = re.compile(r"Kokkos.*Parallel(Reduce|Scan)")  # and waits for nothing there
_COPIES_TO_GPU = ("memcpy DtoD", "memcpy HtoD")
_SHORT_S = 2e-5


class Trial(NamedTuple):
    """A site to repeat, and how. inject/c/replay.h explains the flags."""

    site: tuple[int, int, int]
    launch_s: float
    skips: int = 0  # launches of the site to let pass first
    cold: bool = False
    with_previous: bool = False
    reset: bool = False
    needs_memset: bool = False
    host_memory_allowed: bool = False
    long: bool = False


def _contain(names: pd.Series, pattern: str) -> Flags:
    found = [bool(re.search(pattern, name, re.IGNORECASE)) for name in names.cat.categories]
    return np.array(found, bool)[codes_of(names)]


def skip_reasons(powers: SitePowers) -> pd.Series:
    """By site: why it is not repeated, as a key of SKIPS, or else null."""
    sites = powers.sites
    reasons = sites.name.astype(str).map(powers.replay.skipped).astype(object)
    reasons = reasons.mask(sites.refusal != "", sites.refusal.astype(object))
    reasons = reasons.mask((sites.kind == "copy") & ~sites.name.isin(_COPIES_TO_GPU), "waits")
    return reasons.mask(_contain(sites.name, COMMUNICATION), "communication")


def _expect(known: Gaussian, coming: Ints, noise_w: Floats) -> Gaussian:
    """Narrow what is known of the sites by trials that are still to be read. Their values do not matter to that."""
    return known.condition_on_values(coming, known.mean[coming], np.diag(noise_w[coming] ** 2))


def _gains(known: Gaussian, noise_w: Floats, relative: sparse.csr_array, share: Floats) -> Floats:
    """By site: how far a trial would lower the kernels' relative standard deviation, averaged over their energy.

    `relative` turns sites' watts into each kernel's energy over its expected energy, of which it has this `share`.
    """
    with_sites = relative @ known.covariance
    sd = np.sqrt(np.maximum(relative.multiply(with_sites).sum(axis=1), 0) + parameters.MIX_SD**2)
    slope = share / sd / 2 * np.where(sd < parameters.NARROW_SD, parameters.NARROW_WORTH, 1)
    return np.asarray(slope @ with_sites**2 / (known.sd**2 + noise_w**2))


def plan(powers: SitePowers, pending: Sequence[Trial], expired: Mapping[int, int], count: int) -> list[Trial]:
    """Choose up to `count` trials to follow those that are `pending`. There are none once the bounds are narrow.

    `expired` counts, by key, the orders that waited in vain because the program no longer launched that kernel.
    """
    sites, trials = powers.sites, powers.trials
    ways = _choose_ways(powers)
    current = trials[_made_in(ways, trials, WAY)]
    waiting = _find_pending(pending, sites)
    tried = np.bincount(np.append(current.site, waiting), minlength=len(sites))
    # More trials in the same way do not reduce a bias.
    bias_w = current.bias_w.groupby(current.site).min().reindex(sites.index).fillna(0).to_numpy()
    cold = ways.cold.to_numpy()
    reading_w = parameters.PLANNED_SD * powers.watts * np.where(cold, 1.5, 1)
    noise_w = np.linalg.norm([reading_w, powers.scatter_w, tried * bias_w], axis=0) + 1e-3
    unread = trials.site[trials.excess_w.isna() & ~trials.rejected]
    known = _expect(powers.excess, np.append(unread, waiting), noise_w)

    kernel = codes_of(sites.short_name)
    energy_j = np.maximum(np.bincount(kernel, sites.time_s * powers.watts), 1e-30)
    share = energy_j / energy_j.sum()
    relative = indicator(kernel, values=sites.time_s.to_numpy() / energy_j[kernel])

    hopeless = sites.index.isin(current.site[current.rejected]) & ~sites.index.isin(trials.site[~trials.rejected])
    allowed = ~hopeless & skip_reasons(powers).isna().to_numpy()
    allowed &= share[kernel] >= parameters.LEAST_SHARE
    worth = np.where(allowed, _chance_of_coming(sites, expired), 0) / np.where(cold, parameters.COLD_COST, 1)
    launches_per_step = _count_launches_per_step(powers)
    chosen: list[Trial] = []
    for _ in range(count):
        gains = np.where(tried < parameters.MOST_TRIALS, _gains(known, noise_w, relative, share) * worth, 0)
        site = int(gains.argmax())
        if gains[site] <= parameters.LEAST_GAIN:
            break
        # A site's first trial shows whether its repeats need another way. Until then, its next ones only take up room.
        if not tried[site] or site in current.site.to_numpy():
            skips = int(launches_per_step[site] * _spread_evenly(len(trials) + len(pending) + len(chosen)))
            chosen.append(_make_trial(sites.iloc[site], ways.iloc[site])._replace(skips=skips))
        tried[site] += 1
        known = _expect(known, np.array([site]), noise_w)
    return chosen


def plan_long(powers: SitePowers, pending: Sequence[Trial], expired: Mapping[int, int], count: int) -> list[Trial]:
    """Choose up to `count` long bursts, which would tell most about the kernels' induced joules.

    They are of sites whose short repeats did their work, and whose power the cap would allow.
    """
    sites, trials, effects = powers.sites, powers.trials, after_effects(powers)
    bursts, waiting = effects.bursts, _find_pending(pending, sites)
    faithful = trials[trials.excess_w.notna() & (trials.ratio >= parameters.FASTEST)].drop_duplicates("site")
    failed = sites.key.iloc[bursts.site[bursts.note.notna() & ~bursts.unread]]
    allowed = sites.index.isin(faithful.site) & ~at_cap(powers.replay, powers.watts)
    allowed &= (~sites.key.isin(failed) & skip_reasons(powers).isna()).to_numpy()
    allowed &= (sites.time_s / sites.launches).to_numpy() <= parameters.LONGEST_LAUNCH_S
    worth = np.where(allowed, _chance_of_coming(sites, expired), 0)
    tried = np.bincount(np.append(bursts.site, waiting), minlength=len(sites))
    ways = _choose_ways(powers).assign(cold=False)
    seconds = indicator(codes_of(sites.short_name), values=sites.time_s.to_numpy())
    noise_w = parameters.PLANNED_AFTER_SD * powers.watts + 1e-3
    known = _expect(effects.watts, np.append(bursts.site[bursts.unread], waiting), noise_w)
    chosen: list[Trial] = []
    while len(chosen) < count:
        gains = np.sum((seconds @ known.covariance) ** 2, axis=0) / (known.sd**2 + noise_w**2) * worth
        is_open = (worth > 0) & (tried < parameters.MOST_LONG)
        if not is_open.any():
            break
        site = int(np.argmax(np.where(is_open, gains, -1)))
        chosen.append(_make_trial(sites.iloc[site], ways.iloc[site])._replace(long=True))
        tried[site] += 1
        known = _expect(known, np.array([site]), noise_w)
    return chosen


def _find_pending(pending: Sequence[Trial], sites: pd.DataFrame) -> Ints:
    return find_sites(pd.DataFrame([trial.site for trial in pending], columns=SITE, dtype="int64"), sites)


def _count_launches_per_step(powers: SitePowers) -> Floats:
    """By site: over how many launches to spread its trials, so that they do not all fall in a model's first layers.

    The rarer kernels are taken to run once a step.
    """
    launches, windows = powers.sites.launches, powers.replay.windows
    observed_s = (windows.end_ns - windows.start_ns).sum() / 1e9
    steps = launches.groupby(powers.sites.key).sum().quantile(0.25)
    return np.asarray(launches / max(steps, observed_s / parameters.LONGEST_SKIP_S))


def _spread_evenly(number: int) -> float:
    """Give a fraction that lies far from those of the numbers just before, by the golden ratio."""
    return number * 0.6180339887 % 1


def _chance_of_coming(sites: pd.DataFrame, expired: Mapping[int, int]) -> Floats:
    """By site: how likely the program is to launch it again, given how often its orders have expired."""
    return np.asarray(0.25 ** sites.key.map(expired).fillna(0).to_numpy())


def _make_trial(site: pd.Series, way: pd.Series) -> Trial:
    return Trial(
        site=(int(site.key), int(site.previous_key), int(site.second_previous_key)),
        launch_s=float(site.time_s / site.launches),
        cold=bool(way.cold),
        with_previous=bool(way.with_previous),
        reset=bool(way.reset),
        needs_memset=bool(re.search(_WAITS_FOR_OWN_FLAGS, site["name"], re.IGNORECASE)),
        host_memory_allowed=bool(_WRITES_RESULT_TO_HOST.search(site["name"])),
    )


def _made_in(ways: pd.DataFrame, trials: pd.DataFrame, columns: list[str]) -> Flags:
    """Flag the trials that were made in their site's way, as far as these columns of it go."""
    return np.asarray((trials[columns].to_numpy() == ways[columns].to_numpy()[trials.site]).all(axis=1))


def _choose_ways(powers: SitePowers) -> pd.DataFrame:
    """Choose how to repeat each site, as the columns WAY, from what its trials so far have shown."""
    sites, trials = powers.sites, powers.trials
    launch_s: Floats = (sites.time_s / sites.launches).to_numpy()
    is_kernel = (sites.kind == "kernel").to_numpy()
    # A repeat that is many times too fast found no work to do, since the launch before it had used up a counter.
    workless = trials.site[trials.rejected & (trials.ratio < parameters.FASTEST / 2)]
    reset = sites.name.isin(sites.name.iloc[workless]).to_numpy() | _contain(sites.name, _WAITS_FOR_OWN_FLAGS)

    as_previous = sites[SITE].assign(key=sites.previous_key, previous_key=sites.second_previous_key)
    previous = find_sites(as_previous, sites)
    may_help = sites.index.isin(workless) | _contain(sites.short_name, _RESETS)[previous]
    is_short = launch_s[previous] < np.maximum(_SHORT_S, launch_s / 20)
    is_harmless = skip_reasons(powers).isna().to_numpy() & ~_contain(sites.name, _WAITS_FOR_OWN_FLAGS)
    with_previous = may_help & is_short & is_harmless[previous]
    ways = pd.DataFrame({"reset": reset & is_kernel, "with_previous": with_previous & is_kernel})

    # An eviction's noise outweighs a small saving in a short kernel.
    saved = (1 - trials.ratio) * np.minimum(launch_s[trials.site] / parameters.EVICTION_S, 1)
    spared = (saved > 1 - parameters.ALIKE) & _made_in(ways, trials, ["reset", "with_previous"])
    return ways.assign(cold=sites.index.isin(trials.site[spared]))
