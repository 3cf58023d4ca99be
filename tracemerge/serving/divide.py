"""Take one server on one host from its requests to their joules: correct the clocks, check the log, and fit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from tracemerge.model.confidence import Z95
from tracemerge.model.hardware import sensor_label
from tracemerge.model.timeline import Timeline
from tracemerge.serving import errors, parameters, timing
from tracemerge.serving.binding import Binding
from tracemerge.serving.check.clock import Skew, find_skew
from tracemerge.serving.check.expected import Expected
from tracemerge.serving.check.pattern import Pattern, Readings, grain_of, readings_of
from tracemerge.serving.check.sensors import Witnesses, witnesses_of
from tracemerge.serving.power import CellEnergy, cell_energy
from tracemerge.serving.schedule import Schedule
from tracemerge.serving.server import Server
from tracemerge.serving.traffic import Traffic, sum_cells, traffic_of


def divide_energy(timeline: Timeline, binding: Binding, log: pd.DataFrame) -> tuple[Server, dict[str, Skew]]:
    """Divide a server's energy among the requests in `log`. Also return the large skews of its files' clocks.

    A file whose offset the user gave is checked at the clock that fits, but divided at the given one.
    """
    pattern = Pattern(traffic_of(log))
    sensors = [readings_of(channel, pattern) for channel in binding.channels]
    skews = dict(_find_skews(log, pattern, sensors))
    pinned = {given.source for given in timeline.inputs if given.method == "given"}
    movable = {source: skew for source, skew in skews.items() if not (skew.is_large and source in pinned)}
    if skews:
        pattern = Pattern(traffic_of(_correct(log, skews)))
    sensors = [readings.for_traffic(pattern.traffic) for readings in sensors]
    where = f" on {timeline.host}" if timeline.host else ""
    names = [sensor_label(one.sensor, timeline.devices) + where for one in binding.channels]
    witnesses = witnesses_of(Expected(pattern, grain_of(pattern.traffic, sensors)), sensors, names)

    server = _fit(pattern, binding, witnesses)
    if movable.keys() != skews.keys():
        server = _widen_to(_fit(Pattern(traffic_of(_correct(log, movable))), binding, witnesses), server)
    large = {source: skew for source, skew in skews.items() if skew.is_large}
    shown = _correct(log, {source: skew for source, skew in large.items() if source in movable})
    return replace(server, about=server.about.assign(shift_ns=shown.start_ns - log.start_ns)), large


def _find_skews(log: pd.DataFrame, whole: Pattern, sensors: Sequence[Readings]) -> Iterator[tuple[str, Skew]]:
    """Search for each file's skew, since each client has its own clock."""
    files = log.groupby("source", observed=True)
    for source, own in files:
        if skew := find_skew(whole if files.ngroups == 1 else Pattern(traffic_of(own)), sensors):
            yield str(source), skew


def _correct(log: pd.DataFrame, skews: dict[str, Skew]) -> pd.DataFrame:
    if not skews:
        return log
    files = log.groupby("source", observed=True)
    return pd.concat(skews[str(source)].correct_times(own) if source in skews else own for source, own in files)


def _fit(pattern: Pattern, binding: Binding, witnesses: Witnesses) -> Server:
    """Fit the counted sensors to the schedule, and give each request its part."""
    traffic, schedule = pattern.traffic, pattern.schedule
    counted = [channel for channel, counts in zip(binding.channels, witnesses.sensors.counted, strict=True) if counts]
    cells = cell_energy(counted, traffic, schedule)
    prefill_j, decode_j = schedule.divide(cells.energy_j)
    sd_j, split_sd_j = errors.standard_deviations(traffic, pattern.timing, schedule, cells)
    figures = pd.DataFrame({"prefill_j": prefill_j, "decode_j": decode_j, "sd_j": sd_j}, traffic.rows)
    figures.loc[schedule.while_in_flight(cells.measured_s) == 0] = np.nan
    blur_sd_j, blur_j = errors.from_coarse_times(traffic, schedule, cells)
    missing_j = cells.missing_j + blur_j
    figures["missing_j"] = np.add(*schedule.divide(missing_j))

    missing = [missing_j[~schedule.is_decode].sum(), missing_j[schedule.is_decode].sum()]
    phases = {
        "energy_j": [prefill_j.sum(), decode_j.sum(), cells.energy_j.sum()],
        "variance_j2": cells.errors[:, 0],
        # The split's error cancels in the sum of the two.
        "shared_j": np.hypot(cells.errors[:, 1], [split_sd_j, np.hypot(split_sd_j, blur_sd_j), blur_sd_j]),
        "missing_j": [*missing, sum(missing)],
    }
    start_s, end_s = traffic.windows
    return Server(
        requests=figures,
        about=pd.DataFrame({"phased": traffic.streamed}, traffic.rows),
        phases=pd.DataFrame(phases, ["prefill", "decode", "both"]),
        batches=_by_batch(traffic, pattern.timing, schedule, cells, split_sd_j / max(decode_j.sum(), 1e-30)),
        idle_j=cells.idle_j,
        unread_j=max(float(cells.missing_j.sum()) - 2 * Z95 * blur_sd_j, 0),
        windows=(start_s + traffic.origin_ns / 1e9, end_s + traffic.origin_ns / 1e9),
        witnesses=witnesses,
        unlisted_stalls=pattern.timing.unlisted_stalls,
        found=binding.found,
        pooled=binding.pooled,
    )


def _widen_to(server: Server, other: Server) -> Server:
    """Widen a server's errors so that its bounds reach the figures of another way to divide its energy."""

    def distance(ours: "pd.Series[float]", theirs: "pd.Series[float]") -> "pd.Series[float]":
        return (ours - theirs.reindex(ours.index)).abs().fillna(0) / Z95

    ours, theirs = (one.requests.prefill_j + one.requests.decode_j for one in (server, other))
    phases = distance(server.phases.energy_j, other.phases.energy_j) + abs(server.idle_j - other.idle_j) / Z95
    return replace(
        server,
        requests=server.requests.assign(sd_j=server.requests.sd_j + distance(ours, theirs)),
        phases=server.phases.assign(shared_j=np.maximum(server.phases.shared_j, other.phases.shared_j) + phases),
        batches=server.batches.assign(
            sd_j=server.batches.sd_j + distance(server.batches.energy_j, other.batches.energy_j)
        ),
    )


def _by_batch(
    traffic: Traffic, times: timing.Timing, schedule: Schedule, cells: CellEnergy, split_sd: float
) -> pd.DataFrame:
    """Sum decode by the number of requests in the batch, in bins that double. A request's tokens follow the steps."""
    claim, lengths = schedule.decode, np.diff(schedule.edges) * schedule.is_decode
    context = schedule.total(traffic.prompt + traffic.decoded / 2, claim)
    steps = lengths / times.step_s(claim.count.astype(float), context)
    own_steps = sum_cells(steps, claim.since, claim.until)
    per_step = np.divide(traffic.decoded, own_steps, out=np.zeros(len(traffic)), where=own_steps > 1e-6)
    kept = schedule.is_decode & (cells.missing_j == 0) & (cells.measured_s > 0)
    level = np.ceil(np.log2(claim.count[kept])).astype(np.int64)
    sums = {
        "time_s": lengths,
        "batch": lengths * claim.count,
        "tokens": steps * schedule.total(per_step, claim),
        "energy_j": cells.energy_j,
        "sd_j": np.hypot(cells.sd_j, np.hypot(split_sd, parameters.DECODE_SD) * cells.energy_j),
    }
    rows = pd.DataFrame({name: np.bincount(level, values[kept]) for name, values in sums.items()}, dtype=float)
    rows = rows[rows.tokens >= parameters.LEAST_STEPS * 2.0**rows.index]
    return rows.assign(batch=rows.batch / rows.time_s)
