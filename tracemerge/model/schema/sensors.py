"""The tables that say what the sensors measured, in total and over time."""

from dataclasses import dataclass

from tracemerge.model.schema.table import RegionPath, Table, column


@dataclass(frozen=True)
class SensorRow:
    """One row for each sensor. Over its whole recording, measured = attributed + idle + untraced."""

    host: str | None = column("The host's name")
    id: str = column("The sensor")
    label: str | None = column("What reports call it: `GPU 0`, as nvidia-smi or amd-smi numbers them, or else its id")
    kind: str = column("`gpu`, `cpu`, `memory` or `node`")
    name: str | None = column("Its GPU's model")
    devices: list[str] = column("The GPUs that it covers")
    inside: str | None = column("The sensor that includes this one, as a node's includes a GPU's")
    primary: bool = column("Whether it feeds `energy_j`. Each GPU has one such sensor; with none, the widest other is")
    driver: str | None = column("The GPU's driver version")
    measured_j: float = column("All that it saw, corrected for traced work between its readings")
    attributed_j: float = column("The part that was drawn while traced work ran")
    idle_j: float = column("The part that was drawn while the trace shows nothing running")
    untraced_j: float = column("The rest: drawn outside the traced time, or explained by nothing in the trace")
    foreign_j: float = column("The part of `untraced_j` inside the traced time, as from another process")
    program_j: float = column("What was drawn while the recorded program ran")
    in_trace_j: float = column("What was drawn while any GPU of its host was traced")
    integral_j: float = column("The plain integral of its readings, as a check")
    counter_j: float = column("Its energy counter's total, as a check")
    counter_ratio: float = column("The counter over `measured_j`, for the time that both cover")
    replayed_j: float = column("What a replay gives the kernels that it measured, before any scaling")
    replayed_measured_j: float = column("What the run alone gives those kernels")
    prior_share: float = column("The share of the work's time for which the learned prior on kernels' power was used")
    sampling_j: float = column("An estimate of what sampling GPU metrics added to the traced time's energy")
    sampling_sd_j: float = column("Its standard deviation")
    recorded_s: float = column("For how long it was read")
    traced_s: float = column("The part of that which was traced")
    program_s: float = column("For how long the recorded program ran")
    gap_s: float = column("Time with no readings")
    frozen_s: float = column("Time for which it gave one value while the load changed")
    throttled_s: float = column("Time with lowered clocks. With a device trace, only while work ran")
    power_capped_s: float = column("The same for time at the power cap")
    power_cap_w: float = column("The median of the GPU's power cap")
    peak_w: float = column("The highest reading. It can exceed the cap, which does not bind brief loads")
    idle_w: float = column("The fitted power with nothing running")
    noise_w: float = column("The scatter of the readings about the fit")
    busy_clock_hz: float = column("The median core clock while power was in the upper half of its range")
    utilization_mean: float = column("The GPU's utilisation, from 0 to 1, over the time that the headline is for")
    utilization_peak: float = column("Its peak")
    temperature_start_c: float = column("The GPU's temperature when that time began")
    temperature_mean_c: float = column("Its mean")
    temperature_peak_c: float = column("Its peak")
    signal: str = column("Which of the sensor's signals was used")
    period_s: float = column("The time between its readings")
    delay_s: float = column("How late they are")
    delay_sd_s: float = column("The standard deviation of that")
    lag_s: float = column("The time constant with which they follow the power")
    window_s: float = column("The time over which each is averaged")
    response_origin: str = column("Where those four come from, such as `measured`, `published` or `calibrated`")
    gain_uncertainty: float = column("How far the sensor's scale may be off, as a fraction. No bound includes it")


@dataclass(frozen=True)
class RunRow:
    """One row for each sensor in each run of the recorded program, as with `record --repeat`."""

    host: str | None = column("The host's name")
    sensor: str = column("The sensor's id")
    run: int = column("The run's number, from 0")
    time_s: float = column("Its length")
    energy_j: float = column("All that the sensor measured meanwhile")


@dataclass(frozen=True)
class PowerRow:
    """The points of the timeline. They are thinned for plotting, so do not sum them."""

    host: str | None = column("The host's name")
    sensor: str = column("The sensor's id")
    time_ns: int = column("From when the point holds, in Unix time")
    measured_w: float = column("The reading, or the mean of several")
    readings: float = column("How many")
    reconstructed_w: float = column("The power that was attributed to that time")
    utilization: float = column("The GPU's utilisation, from 0 to 1")
    temperature_c: float = column("Its temperature")


@dataclass(frozen=True)
class SpanRow:
    """The boxes of the timeline, which are calls of regions. Do not sum them either."""

    host: str | None = column("The host's name")
    pid: int = column("The process")
    tid: int = column("The thread")
    path: RegionPath = column("The region", refers_to="regions")
    start_ns: int = column("When it opened, in Unix time")
    end_ns: int = column("When it closed")
    first_ns: int = column("When its first work began on the GPU, or −1")
    last_ns: int = column("When its last work ended, or −1")
    calls: int = column("Above 1 for joined neighbours, which have the first's `path` and no figures", before=1)
    time_s: float = column("As in `regions`")
    energy_j: float = column("As in `regions`")
    low_j: float = column("As in `regions`")
    high_j: float = column("As in `regions`")
    idle_j: float = column("As in `regions`")


SENSORS = Table("sensors", SensorRow, ("host", "id"))
RUNS = Table("runs", RunRow, ("host", "sensor", "run"))
POWER = Table("power", PowerRow, summary="none")
SPANS = Table("spans", SpanRow, summary="none")
