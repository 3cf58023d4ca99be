"""Make a replay's tables: of its kernels for people, and of its sites to learn from."""

import numpy as np
import pandas as pd

from tracemerge.attribute.bounds import with_bounds
from tracemerge.attribute.fit.covariance import indicator
from tracemerge.model.columns.tables import codes_of
from tracemerge.model.errors import Caveat
from tracemerge.model.replay import SKIPS, KernelPowers, Replay
from tracemerge.replay.estimate import parameters
from tracemerge.replay.estimate.after_effects import after_effects, by_kernel
from tracemerge.replay.estimate.plan import skip_reasons
from tracemerge.replay.estimate.power import Closure, SitePowers, site_powers


def kernel_powers(powers: SitePowers) -> KernelPowers:
    """Make a row for each short name, the costliest first. Its `energy_j` is for the time that was observed."""
    replay, sites, trials = powers.replay, powers.sites, powers.trials
    code = codes_of(sites.short_name)
    seconds = indicator(code, values=sites.time_s.to_numpy())
    energy = powers.in_program().transform(seconds)
    energy_j, closure = energy.mean, powers.closure
    grouped = sites.assign(note=skip_reasons(powers).map(SKIPS)).groupby("short_name", observed=True)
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
            "variance_j2": energy.sd**2,
            "shared_j": 0.0,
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
    warnings = _closure_warnings(closure)
    after = by_kernel(after_effects(powers)) if replay.long_bursts_asked else None
    return KernelPowers(
        gpu=replay.device.name,
        kernels=rows,
        closure=closure.difference,
        spent_s=replay.spent_s,
        complete=replay.complete,
        warnings=warnings,
        after_effects=after,
        power_cap_w=replay.power_limit_w,
    )


def site_table(replay: Replay) -> pd.DataFrame:
    """Make a row for each site, with the columns of SITES, its `short_name`, and these.

    duration_s              of one launch
    trials                  how many of its own were believed
    power_w, sd_w           its power at the program's clock and temperature, idle included, from all trials
    own_power_w, own_sd_w   the same from its own trials alone, or NaN
    idle_w, power_limit_w, burst_clock_hz, program_clock_hz     the replay's, and so equal in all rows

    The deviations leave out how a burst differs from the program's real mix of kernels.
    """
    powers = site_powers(replay)
    sites, trials = powers.sites, powers.believed
    weight = trials.noise_w**-2
    weights = weight.groupby(trials.site).sum()
    return sites.assign(
        duration_s=sites.time_s / sites.launches,
        trials=np.bincount(trials.site, minlength=len(sites)),
        power_w=powers.watts,
        sd_w=powers.excess.sd,
        own_power_w=powers.idle_w + (weight * trials.excess_w).groupby(trials.site).sum() / weights,
        own_sd_w=np.sqrt(1 / weights + trials.bias_w.groupby(trials.site).median() ** 2),
        idle_w=powers.idle_w,
        power_limit_w=replay.power_limit_w,
        burst_clock_hz=replay.burst_clock_hz,
        program_clock_hz=replay.clock_hz,
    )


def _closure_warnings(closure: Closure) -> tuple[Caveat, ...]:
    if not closure.unexplained > parameters.POOR_CLOSURE:
        return ()
    message = (
        f"The kernels add up to {closure.difference:+.0%} from the measured energy, so repeating them changes their "
        "power, and the bounds are wider. Check that nothing else uses the GPU."
    )
    return (Caveat("replay_closure", message),)
