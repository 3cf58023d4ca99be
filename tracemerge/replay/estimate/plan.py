"""Choose the trials that would narrow the kernels' bounds most, and how to make each repeat like its original."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from tracemerge.attribute.fit.covariance import indicator
from tracemerge.model.columns.tables import Flags, Floats, Ints, codes_of
from tracemerge.model.replay import SITE
from tracemerge.replay.estimate import parameters
from tracemerge.replay.estimate.after_effects import after_effects, at_cap
from tracemerge.replay.estimate.power import SitePowers
from tracemerge.replay.estimate.trials import site_of

# Never launched: collectives, and CUB's sort, whose blocks wait for flags that a repeat has used up.
# The library matches this against mangled names, so it is POSIX's syntax too.
_ALL = "(^|[^m]|[^s]m)all_?"  # and not "small"
COMMUNICATION = f"nccl|nvshmem|mscclpp|deep_ep|{_ALL}(reduce|gather|to_?all)|reduce_?scatter|cross_device|multimem"
NEVER = f"{COMMUNICATION}|onesweep"
_RESETS = re.compile("init|reset|prepare|memset|zero", re.IGNORECASE)  # the counters of the kernel that follows
_WRITES_RESULT_TO_HOST = re.compile(r"Kokkos.*Parallel(Reduce|Scan)")  # and waits for nothing there
_SHORT_S = 2e-5


class Trial(NamedTuple):
    site: tuple[int, int, int]
    launch_s: float
    cold: bool
    with_previous: bool
    host_memory_allowed: bool
    long: bool = False


def never_launched(names: pd.Series) -> Flags:
    return np.array([bool(re.search(NEVER, name, re.IGNORECASE)) for name in names.cat.categories])[codes_of(names)]


class _Uncertainty:
    """How well each kernel's power will be known, relatively, once the trials that are expected have been read."""

    def __init__(self, powers: SitePowers, noise_w: Floats) -> None:
        seconds = indicator(codes_of(powers.sites.short_name), values=powers.sites.time_s.to_numpy())
        energy_j = np.maximum(seconds @ powers.watts, 1e-30)
        self.share: Floats = energy_j / energy_j.sum()  # by kernel
        self._covariance, self._noise_w = powers.covariance, noise_w
        self._with_sites = np.asarray(seconds @ powers.covariance) / energy_j[:, None]  # kernels by sites
        self._variance = np.asarray(seconds.multiply(self._with_sites).sum(axis=1)) / energy_j  # by kernel
        self._site_variance = np.diag(powers.covariance).copy()
        self._explained = np.zeros((0, len(noise_w)))  # its Gram matrix is what the trials take from the covariance

    def expect(self, site: int) -> None:
        """Condition on one more trial, whose value does not matter to the covariance."""
        spread = np.sqrt(self._site_variance[site] + self._noise_w[site] ** 2)
        of_sites = (self._covariance[site] - self._explained[:, site] @ self._explained) / spread
        of_kernels = self._with_sites[:, site] / spread
        self._with_sites -= np.outer(of_kernels, of_sites)
        self._variance -= of_kernels**2
        self._site_variance -= of_sites**2
        self._explained = np.vstack([self._explained, of_sites])

    def gains(self) -> Floats:
        """By site: how far a trial would lower the kernels' standard deviation, averaged over their energy."""
        slope = self.share / np.sqrt(np.maximum(self._variance, 0) + parameters.MIX_SD**2) / 2
        return np.asarray(slope @ self._with_sites**2 / (self._site_variance + self._noise_w**2))


def plan(powers: SitePowers, pending: Sequence[Trial], missed: Mapping[int, int], count: int) -> list[Trial]:
    """Choose up to `count` trials to follow those that are `pending`. There are none once the bounds are narrow.

    `missed` counts, by key, the orders that expired because the program no longer launched that kernel.
    """
    sites, trials = powers.sites, powers.trials
    waiting = _sites_of(pending, sites)
    unread = trials.site[trials.excess_w.isna() & ~trials.rejected].to_numpy()
    cold, with_previous, hopeless = _ways(powers)
    same_way = (trials.cold == cold[trials.site]) & (trials.with_previous == with_previous[trials.site])
    tried = np.bincount(np.append(trials.site[same_way], waiting), minlength=len(sites))
    # A site's first trial shows whether its repeats need another way.
    most = np.where(np.isin(np.arange(len(sites)), trials.site[same_way]), parameters.MOST_TRIALS, 1)
    # More trials in the same way do not reduce a bias.
    bias_w = trials.bias_w[same_way].groupby(trials.site).min().reindex(range(len(sites)), fill_value=0).fillna(0)
    noise_w = np.hypot(parameters.PLANNED_SD * powers.watts * (1 + cold / 2), tried * bias_w.to_numpy())
    uncertainty = _Uncertainty(powers, noise_w + 1e-3)
    for site in np.append(unread, waiting).tolist():
        uncertainty.expect(site)

    allowed = ~hopeless & ~sites.name.isin(powers.replay.skipped).to_numpy() & ~never_launched(sites.name)
    allowed &= uncertainty.share[codes_of(sites.short_name)] >= parameters.LEAST_SHARE
    # A cold trial takes twice as long, and a kernel whose orders expired may never come again.
    worth = allowed * 0.25 ** sites.key.map(missed).fillna(0).to_numpy() / (1 + cold)
    chosen: list[Trial] = []
    while len(chosen) < count and (gains := uncertainty.gains() * worth * (tried < most)).max() > parameters.LEAST_GAIN:
        site = int(gains.argmax())
        chosen.append(_trial(sites.iloc[site], bool(cold[site]), bool(with_previous[site])))
        tried[site] += 1
        uncertainty.expect(site)
    return chosen


def plan_long(powers: SitePowers, pending: Sequence[Trial], missed: Mapping[int, int], count: int) -> list[Trial]:
    """Choose up to `count` long bursts, which would tell most about the kernels' induced joules.

    They are of sites whose short repeats did their work, and whose power the cap would allow.
    """
    sites, trials, effects = powers.sites, powers.trials, after_effects(powers)
    bursts, waiting = effects.bursts, _sites_of(pending, sites)
    faithful = trials[trials.excess_w.notna() & (trials.ratio >= parameters.FASTEST)].drop_duplicates("site")
    failed = sites.key.iloc[bursts.site[bursts.note.notna() & ~bursts.unread]]
    allowed = sites.index.isin(faithful.site) & ~at_cap(powers.replay, powers.watts)
    allowed &= (~sites.key.isin(failed) & ~sites.name.isin(powers.replay.skipped)).to_numpy()
    allowed &= (sites.time_s / sites.launches).to_numpy() <= parameters.LONGEST_LAUNCH_S
    worth = allowed * 0.25 ** sites.key.map(missed).fillna(0).to_numpy()
    tried = np.bincount(np.append(bursts.site, waiting), minlength=len(sites))
    with_previous = sites.index.isin(faithful.site[faithful.with_previous])
    seconds = indicator(codes_of(sites.short_name), values=sites.time_s.to_numpy())
    covariance, noise_w2 = effects.covariance.copy(), (parameters.PLANNED_AFTER_SD * powers.watts) ** 2 + 1e-6

    def expect(site: int) -> None:
        covariance[:] -= np.outer(covariance[site], covariance[site] / (covariance[site, site] + noise_w2[site]))

    for site in np.append(bursts.site[bursts.unread], waiting).tolist():
        expect(site)
    chosen: list[Trial] = []
    while len(chosen) < count and (open_worth := worth * (tried < parameters.MOST_LONG)).any():
        gains = np.sum((seconds @ covariance) ** 2, axis=0) / (np.diag(covariance) + noise_w2)
        site = int(np.argmax(np.where(open_worth > 0, gains * open_worth, -1)))
        chosen.append(_trial(sites.iloc[site], False, bool(with_previous[site]))._replace(long=True))
        tried[site] += 1
        expect(site)
    return chosen


def _sites_of(pending: Sequence[Trial], sites: pd.DataFrame) -> Ints:
    return site_of(pd.DataFrame([trial.site for trial in pending], columns=SITE, dtype="int64"), sites)


def _trial(site: pd.Series, cold: bool, with_previous: bool) -> Trial:
    keys = int(site.key), int(site.previous_key), int(site.second_previous_key)
    writes_to_host = bool(_WRITES_RESULT_TO_HOST.search(site["name"]))
    return Trial(keys, float(site.time_s / site.launches), cold, with_previous, writes_to_host)


def _ways(powers: SitePowers) -> tuple[Flags, Flags, Flags]:
    """By site: whether to evict the cache, whether to repeat the previous kernel too, and whether both have failed."""
    sites, trials = powers.sites, powers.trials
    launch_s: Floats = (sites.time_s / sites.launches).to_numpy()

    def seen(flags: pd.Series) -> Flags:
        return np.bincount(trials.site[flags], minlength=len(sites)) > 0

    as_previous = sites[SITE].assign(key=sites.previous_key, previous_key=sites.second_previous_key)
    previous = sites.iloc[site_of(as_previous, sites)]
    short = (previous.time_s / previous.launches).to_numpy() < np.maximum(_SHORT_S, launch_s / 20)
    short &= ~previous.name.isin(powers.replay.skipped).to_numpy()
    resets = np.array([bool(_RESETS.search(str(name))) for name in previous.short_name], bool)
    with_previous = short & (resets | seen(trials.rejected & (trials.ratio < parameters.FASTEST / 2)))
    # An eviction's noise outweighs a small saving in a short kernel.
    saved = (1 - trials.ratio) * np.minimum(launch_s[trials.site] / parameters.EVICTION_S, 1)
    cold = seen((saved > 1 - parameters.ALIKE) & (trials.with_previous == with_previous[trials.site]))
    failed = trials.rejected & (trials.cold == cold[trials.site]) & (trials.with_previous == with_previous[trials.site])
    return cold, with_previous, seen(failed) & ~seen(~trials.rejected)
