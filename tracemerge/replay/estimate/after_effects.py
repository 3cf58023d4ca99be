"""Estimate each site's after-effect from the long bursts: the watts that it adds once it has run for long.

A short burst starts from idle and ends before the after-effect has built up. A long burst starts alike, so its rise
is what the short ones lack. The tail after it shows whether that rise outlasts the kernel.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from tracemerge.attribute.fit import parameters as fit_parameters
from tracemerge.attribute.fit.covariance import indicator
from tracemerge.model.columns.tables import NONE, Flags, Floats, codes_of
from tracemerge.model.confidence import Z95
from tracemerge.model.gaussian import Gaussian
from tracemerge.model.replay import Replay
from tracemerge.replay.estimate import parameters
from tracemerge.replay.estimate.power import SitePowers, power_scale
from tracemerge.replay.estimate.trials import find_sites

_AT_CAP = "the power cap or a change of clock would hide it"
_UNSTEADY = "its repeats changed their pace"
_UNREAD = "the readings do not show its long burst"


@dataclass(frozen=True)
class AfterEffects:
    """The after-effects of a replay's sites, as a Gaussian."""

    powers: SitePowers
    bursts: pd.DataFrame  # for each long burst: `site`, `watts`, `sd_w`, and a `note` if it shows nothing
    watts: Gaussian  # by site, in the conditions of a long burst
    assumed: Floats  # the part of its covariance that no burst has narrowed

    @property
    def believed(self) -> pd.DataFrame:
        return self.bursts[self.bursts.note.isna()]

    def in_mix(self) -> Gaussian:
        """Add the doubt of whether a kernel that runs for part of the time has that part of its after-effect."""
        name, mean_w = codes_of(self.powers.sites.name), self.watts.mean
        relative = parameters.AFTER_MIX_SD**2 * np.where(name[:, None] == name, 2, 1)
        return Gaussian(mean_w, self.watts.covariance + relative * np.outer(mean_w, mean_w))


def after_effects(powers: SitePowers) -> AfterEffects:
    """Estimate them, as a Gaussian process: sites of one name are alike, the more so in one shape."""
    sites, bursts = powers.sites, _read_long_bursts(powers.replay)
    bursts = bursts.assign(site=find_sites(powers.replay.long_bursts, sites)).loc[lambda rows: rows.site != NONE]
    same_name, same_shape = (key[:, None] == key for key in (codes_of(sites.name), sites.key.to_numpy()))
    name_sd_w, shape_sd_w = fit_parameters.INDUCED_SD_W
    # A raised voltage costs in proportion to power.
    scale = np.maximum(power_scale(powers.replay), powers.watts / parameters.AFTER_REFERENCE_W)
    covariance = np.where(same_name, name_sd_w**2, 0) + np.where(same_shape, shape_sd_w**2, 0)
    prior = Gaussian(np.zeros(len(sites)), covariance * np.outer(scale, scale))
    believed = bursts[bursts.note.isna()]
    at, sd_w = believed.site.to_numpy(), believed.sd_w.to_numpy()
    posterior = prior.condition_on_values(at, believed.watts.to_numpy(), np.diag(sd_w**2))
    from_noise = posterior.covariance[at] / sd_w[:, None]  # what one deviation of each burst does to the estimate
    return AfterEffects(powers, bursts, posterior, posterior.covariance - from_noise.T @ from_noise)


def at_cap(replay: Replay, watts: Floats) -> Flags:
    """Flag the powers that the GPU would not keep up."""
    return np.asarray(watts > parameters.NEAR_CAP * (replay.power_limit_w or np.inf))


def _read_long_bursts(replay: Replay) -> pd.DataFrame:
    """Turn each long burst into an after-effect with an error, or say why it shows none."""
    rows = replay.long_bursts
    rise_w, peak_w = rows.last_w - rows.first_w, rows[["first_w", "last_w"]].max(axis=1)
    # The tail is as high as the rise if that is added to all work alike, and less if it is in proportion to power.
    # A rise that the tail does not bear out may be the kernel's own, as when its data change.
    most_w = rows.tail_w / parameters.LEAST_TAIL * np.maximum(rows.last_w / rows.idle_w, 1)
    unconfirmed_w = rise_w - rise_w.clip(np.minimum(rows.tail_w, most_w), np.maximum(rows.tail_w, most_w))
    doubts_w = rows.rise_sd_w, unconfirmed_w / 2, rows.slowing * peak_w
    notes = {
        _UNREAD: rows[["first_w", "last_w", "rise_sd_w"]].isna().any(axis=1).to_numpy(),
        _AT_CAP: (rows.throttled > 0).to_numpy() | at_cap(replay, peak_w.to_numpy()),
        _UNSTEADY: ~rows.slowing.between(*parameters.SLOWING).to_numpy(),
    }
    note = pd.Series(np.select(list(notes.values()), list(notes), ""), rows.index, object)
    columns = {"watts": rise_w - unconfirmed_w / 2, "sd_w": np.linalg.norm(doubts_w, axis=0)}
    return pd.DataFrame(columns | {"note": note.where(note != ""), "unread": notes[_UNREAD]})


def by_kernel(effects: AfterEffects) -> pd.DataFrame:
    """Make a row for each kernel that had a long burst or is too near the cap for one, the costliest first."""
    powers, bursts, sites = effects.powers, effects.bursts, effects.powers.sites
    code, names = codes_of(sites.short_name), sites.short_name.cat.categories
    seconds = indicator(code, values=sites.time_s.to_numpy()).toarray()
    shares = seconds / seconds.sum(axis=1, keepdims=True)
    by_name = effects.in_mix().transform(shares)
    watts, half_w = by_name.mean, Z95 * by_name.sd
    believed = np.bincount(code[effects.believed.site], minlength=len(names))
    note = bursts.note.groupby(code[bursts.site]).first().reindex(range(len(names))).astype(object)
    note = note.mask(at_cap(powers.replay, shares @ powers.watts) & powers.replay.long_bursts_asked, _AT_CAP)
    figures = {"after_w": watts, "after_low_w": watts - half_w, "after_high_w": watts + half_w}
    rows = pd.DataFrame(figures).where(pd.Series(believed > 0), axis=0)
    rows = rows.assign(name=names, long_bursts=believed, note=note.where(believed == 0))
    rows = rows.iloc[np.argsort(-seconds @ powers.watts, kind="stable")]
    return rows.loc[(rows.long_bursts > 0) | rows.note.notna(), ["name", *figures, "long_bursts", "note"]]
