"""Sum a replay's sites into its table of kernels."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from tracemerge.attribute.bounds import with_bounds
from tracemerge.attribute.fit.covariance import indicator
from tracemerge.model.columns.tables import codes_of
from tracemerge.model.confidence import Z95
from tracemerge.model.errors import Caveat
from tracemerge.model.replay import SKIPS, KernelPowers
from tracemerge.replay.estimate import parameters
from tracemerge.replay.estimate.after_effects import after_effects, by_kernel
from tracemerge.replay.estimate.plan import never_launched
from tracemerge.replay.estimate.power import SitePowers


def kernel_powers(powers: SitePowers) -> KernelPowers:
    """Make a row for each short name, the costliest first. Its `energy_j` is for the time that was observed."""
    replay, sites, trials = powers.replay, powers.sites, powers.trials
    code = codes_of(sites.short_name)
    seconds = indicator(code, values=sites.time_s.to_numpy())
    energy_j, (closure, closure_sd) = seconds @ powers.watts, powers.closure
    unexplained = float(np.sqrt(np.fmax(closure**2 - (Z95 * closure_sd) ** 2, 0)))
    mix_sd = np.hypot(parameters.MIX_SD, unexplained)
    skips = sites.name.astype(str).map(replay.skipped).mask(never_launched(sites.name), "communication")
    grouped = sites.assign(note=skips.map(SKIPS)).groupby("short_name", observed=True)  # the largest site is first
    rows = pd.DataFrame(
        {
            "name": sites.short_name.cat.categories,
            "full_name": grouped.name.first().to_numpy(str),
            "launches": grouped.launches.sum().to_numpy(),
            "time_s": seconds.sum(axis=1),
            "trials": np.bincount(code[trials.site[trials.excess_w.notna()]], minlength=len(energy_j)),
            "rejected": np.bincount(code[trials.site[trials.rejected]], minlength=len(energy_j)),
            "note": grouped.note.first().to_numpy(object),
            "energy_j": energy_j,
            "variance_j2": seconds.multiply(seconds @ powers.covariance).sum(axis=1),
            "shared_j": mix_sd * energy_j,
            "unmeasured_s": 0.0,
        }
    )
    rows = with_bounds(rows, 0).sort_values("energy_j", ascending=False, ignore_index=True)
    unlike = (rows.rejected > 0) & rows.note.isna()
    joules = rows[["energy_j", "low_j", "high_j"]].to_numpy()
    rows[["power_w", "low_w", "high_w"]] = joules / rows[["time_s"]].to_numpy()
    rows[["launch_j", "launch_low_j", "launch_high_j"]] = joules / rows[["launches"]].to_numpy()
    rows["note"] = rows.note.mask(unlike, "its repeats do not behave like the original").where(rows.trials == 0)
    rows = rows.drop(columns=["unmeasured_s", "sd_j", "shared_sd_j", "low_j", "high_j", "resolved_by"])
    warnings = tuple(_warnings(closure, unexplained))
    after = by_kernel(after_effects(powers)) if replay.long_bursts_asked else None
    return KernelPowers(replay.device.name, rows, closure, replay.spent_s, replay.complete, warnings, after)


def _warnings(closure: float, unexplained: float) -> Iterator[Caveat]:
    if unexplained > parameters.POOR_CLOSURE:
        yield Caveat(
            "replay_closure",
            f"The kernels add up to {closure:+.0%} from the measured energy, so repeating them changes their power, "
            "and the bounds are wider by as much. Check that nothing else uses the GPU.",
        )
