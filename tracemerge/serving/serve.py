"""Compute one host's part of each request's energy."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.attribute.assign.channels import Channel
from tracemerge.model.errors import Caveat
from tracemerge.model.result import Served
from tracemerge.model.timeline import Timeline
from tracemerge.serving import errors, parameters, timing
from tracemerge.serving.power import CellEnergy, cell_energy, serving_sensors
from tracemerge.serving.schedule import Schedule, schedule_of
from tracemerge.serving.traffic import Traffic, sum_cells, traffic_of


def serve(timeline: Timeline, channels: Sequence[Channel]) -> tuple[Served, list[Caveat]]:
    """Compute this host's part of the energy of each of the timeline's requests."""
    log = timeline.requests
    traffic = traffic_of(log)
    times = timing.estimate(traffic)
    schedule = schedule_of(traffic, times.prefill_s)
    span_ns = traffic.origin_ns + (schedule.edges[[0, -1]] * 1e9).astype(np.int64)
    read = [one for one in channels if one.primary and one.signal.overlaps(*one.seconds(span_ns)[:, None])]
    used, follows = serving_sensors(read, traffic) if read else ([], True)
    cells = cell_energy(used, traffic, schedule)

    prefill_j, decode_j = schedule.divide(cells.energy_j)
    sd_j, split_sd_j = errors.standard_deviations(traffic, times, schedule, cells)
    figures = pd.DataFrame({"prefill_j": prefill_j, "decode_j": decode_j, "sd_j": sd_j}, traffic.rows)
    figures.loc[schedule.while_in_flight(cells.measured_s) == 0] = np.nan
    figures["missing_j"] = np.add(*schedule.divide(cells.missing_j))
    lengths = np.diff(schedule.edges)
    concurrency = pd.Series(schedule.while_in_flight(schedule.in_flight * lengths), traffic.rows)
    concurrency /= pd.Series(schedule.while_in_flight(lengths), traffic.rows)

    missing = [cells.missing_j[~schedule.is_decode].sum(), cells.missing_j[schedule.is_decode].sum()]
    phases = {
        "energy_j": [prefill_j.sum(), decode_j.sum(), cells.energy_j.sum()],
        "variance_j2": cells.errors[:, 0],
        "shared_j": np.hypot(cells.errors[:, 1], [split_sd_j, split_sd_j, 0]),  # it cancels in their sum
        "missing_j": [*missing, sum(missing)],
    }
    apart = [one.sensor.id for one in read if not any(one is other for other in used)]
    served = Served(
        log=log.assign(concurrency=concurrency),
        requests=figures.reindex(log.index),
        phases=pd.DataFrame(phases, ["prefill", "decode", "both"]),
        batches=_by_batch(traffic, times, schedule, cells, split_sd_j / max(decode_j.sum(), 1e-30)),
        stretches=pd.DataFrame(cells.stretches_j),
        idle_j=cells.idle_j,
        time_s=float((traffic.windows[1] - traffic.windows[0]).sum()),
        sensors=tuple(_sensor_on_host(timeline, one.sensor.id) for one in used),
        left_out=tuple(_sensor_on_host(timeline, sensor) for sensor in apart),
        follows=follows and bool(used),
    )
    return served, list(_caveats(timeline, cells))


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


def _sensor_on_host(timeline: Timeline, sensor: str) -> str:
    return f"{sensor} on {timeline.host}" if timeline.host else sensor


def _caveats(timeline: Timeline, cells: CellEnergy) -> Iterator[Caveat]:
    where, total_j = f" on {timeline.host}" if timeline.host else "", cells.energy_j.sum()
    if cells.foreign_j > parameters.NOTABLE * total_j:
        yield Caveat(
            "untraced_load",
            f"{text.rounded(cells.foreign_j)} J were drawn above idle{where} with no request in flight. If the server "
            "had other clients, their energy is also in your requests' figures: merge their logs too. If not, the "
            "client's clock is off: correct it with --offset.",
            "requests",
        )
    if cells.missing_j.sum() > 1e-3 * total_j:
        yield Caveat(
            "unmeasured_work",
            f"Some requests were in flight while a sensor{where} was not being read. That energy is left out, and only "
            "the upper bounds allow for it. Start recording before the client, and stop after it.",
            "requests",
        )
