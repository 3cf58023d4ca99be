"""Record a sample of one host's schedule: each launch and wait of some whole steps, in the host's order.

model/schema/savings.py describes the columns. A *mark* is an event at which the host makes no call. It divides a long
gap between calls, so that the time in it can be told apart by range.
"""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from tracemerge.attribute.assign.energy import HostEnergy
from tracemerge.model.columns.blocks import map_blocks
from tracemerge.model.columns.intervals import fair_share
from tracemerge.model.columns.tables import NONE, Flags, Floats, Ints, codes_of, group_ids, named, take
from tracemerge.model.schema.savings import SCHEDULE
from tracemerge.model.timeline import Timeline
from tracemerge.savings import parameters
from tracemerge.savings.origins import find_origins
from tracemerge.savings.sample import Stretches, choose_stretches

_WAITS = r"(cu|cuda|hip|ze)\w*Synchronize|(cudaFree|cuMemFree|hipFree)(_v\d)?$"
_WAITING_FUNCTIONS = r".*(block_until_ready|BlockHostUntilDone)"  # JAX's trace has no call of the runtime for these
_POLLS = r"(cu|cuda|hip)(Event|Stream)Query"
_AWAITS = r"(cu|cuda|hip)StreamWaitEvent"
_ENQUEUES = r"(cu|cuda|hip)(EventRecord|StreamWaitEvent)"  # they launch nothing, and yet block when the queue is full
_FEWEST_POLLS = 3  # in a row, which are then a wait
_SLOW_CALL_NS = 50_000  # one of _ENQUEUES that took longer may have been blocked
_SAME_MARK_NS = 20_000  # marks that are closer than this are one


@dataclass(frozen=True)
class CountedSteps:
    """Which of a host's work the figures per step are for."""

    items: Flags  # by row of work
    edges_ns: dict[int, Ints]  # by pid, or NONE for all: when the first counted step began, and when each one closed


@dataclass(frozen=True)
class Sample:
    """One host's rows of the three tables that model.schema.savings describes."""

    schedule: pd.DataFrame = field(default_factory=pd.DataFrame)
    origins: pd.DataFrame = field(default_factory=pd.DataFrame)
    sampled: pd.DataFrame = field(default_factory=pd.DataFrame)


def sample_share(host: int, hosts: int) -> float:
    """Give a host's share of the job's sample. A few hosts, evenly spread, divide it, and the others have none."""
    chosen = np.unique(np.linspace(0, hosts - 1, parameters.SAMPLED_HOSTS).round())
    return 1 / len(chosen) if host in chosen else 0


def record_sample(
    timeline: Timeline, assigned: HostEnergy, energy_j: Floats, steps: CountedSteps | None, share: float
) -> Sample:
    """Sample some of a host's processes, which get this `share` of the job's sample. `energy_j` is by row of work."""
    if not share or assigned.basis != "launches" or timeline.is_summed:
        return Sample()
    gpus = _gpus(timeline.work, assigned)
    pids = [pid for pid in sorted(set(gpus.pid)) if steps is None or {pid, NONE} & steps.edges_ns.keys()]
    most = max(round(share * parameters.SAMPLED_PROCESSES), 1)
    pids = [pids[n] for n in np.unique(np.linspace(0, len(pids) - 1, min(most, len(pids))).round().astype(int))]
    schedules, processes = [], []
    origins: list[pd.DataFrame] = []
    for pid in pids:
        own = gpus[gpus.pid == pid]
        wanted = int(parameters.SAMPLED_LAUNCHES * share / len(pids))
        stretches, rows, span = _choose(timeline, pid, own.device.to_numpy(), steps, wanted)
        if not np.isfinite(energy_j[rows]).any():
            continue
        launches = _launches(timeline, rows, pid).assign(
            counted=True if steps is None else steps.items[rows],
            excess_j=_excess_j(timeline.work.iloc[rows], energy_j[rows], own),
            clock_hz=_clock_hz(timeline.work.iloc[rows], assigned),
        )
        ranges = timeline.ranges.iloc[_overlapping(timeline.ranges, stretches)]
        ranges = ranges[ranges.pid.isin([pid, NONE])]
        events = _events(timeline, launches, ranges, stretches, pid)
        found, events = find_origins(timeline, assigned, events, ranges, pid)
        first = sum(map(len, origins))
        origins.append(found.assign(origin=found.index + first))
        schedules.append(_as_stored(timeline, events, ranges).assign(pid=pid, origin=events.origin + first))
        processes.append(
            {
                "pid": pid,
                "start_ns": span[0],
                "end_ns": span[1],
                "idle_w": (own.idle_w / own.users).sum(),
                "power_cap_w": (own.power_cap_w / own.users).sum(skipna=False),
                "top_clock_hz": own.top_clock_hz.max(),
                "shows_waits": _shows_waits(timeline),
                "is_whole": stretches.is_whole,
            }
        )
    if not processes:
        return Sample()
    tables = pd.concat(schedules, ignore_index=True), pd.concat(origins, ignore_index=True)
    return Sample(*(table.assign(host=timeline.host) for table in (*tables, pd.DataFrame(processes))))


def _gpus(work: pd.DataFrame, assigned: HostEnergy) -> pd.DataFrame:
    """List each process's measured devices, with their idle power, cap and top clock, and how many use each."""
    rows = []
    for part in assigned.by_item.sensors:
        limits, clocks = (part.channel.series(signal)[1] for signal in ("power_limit", "core_clock"))
        devices = part.channel.devices
        cap_w = float(np.median(limits)) if len(limits) else np.nan
        watts = part.diagnostics["idle_w"] / len(devices), cap_w / len(devices) if cap_w > 0 else np.nan
        rows += [(device, *watts, clocks.max() if len(clocks) else np.nan) for device in devices]
    measured = pd.DataFrame(rows, columns=["device", "idle_w", "power_cap_w", "top_clock_hz"]).drop_duplicates("device")
    users = assigned.bundles[["device", "pid"]].drop_duplicates().assign(users=1)
    if users.device.duplicated().any():
        # Processes share a GPU only if they use it at the same time, which the runs of `record --repeat` do not.
        lives = work.groupby(["device", "pid"], as_index=False).agg(start=("start_ns", "min"), end=("end_ns", "max"))
        pairs = lives.merge(lives, on="device", suffixes=("", "_other"))
        together = (pairs.start <= pairs.end_other) & (pairs.start_other <= pairs.end)
        users = together.groupby([pairs.device, pairs.pid]).sum().rename("users").reset_index()
    return users.merge(measured.astype({"device": users.device.dtype}), on="device")


def _choose(
    timeline: Timeline, pid: int, devices: Ints, steps: CountedSteps | None, wanted: int
) -> tuple[Stretches, Ints, tuple[int, int]]:
    """Choose a process's stretches. Also give the rows of work in them, and the time that they stand for."""
    work, calls_ns = timeline.work, timeline.calls.start_ns.to_numpy()
    own = map_blocks(
        lambda owner, device: (owner == pid) & np.isin(device, devices), work.pid.to_numpy(), work.device.to_numpy()
    )
    rows: Ints | slice = slice(None) if own.all() else np.flatnonzero(own)
    issued = map_blocks(
        lambda launch, start: np.where(launch == NONE, start, take(calls_ns, launch)),
        work.launch.to_numpy()[rows],
        work.start_ns.to_numpy()[rows],
    )
    if steps is None:
        opened = timeline.ranges[["start_ns", "end_ns"]][(timeline.ranges.pid == pid).to_numpy()].to_numpy()
        first, last = int(issued.min()) - 1, int(issued.max()) + 1
        edges = np.array([opened.min(initial=first), opened.max(initial=last)])
    else:
        edges = steps.edges_ns[pid if pid in steps.edges_ns else NONE]
    stretches = choose_stretches(issued, codes_of(work.name)[rows], edges, wanted)
    stretches = stretches.from_empty_queue(_drained_ns(timeline, pid))
    inside = np.flatnonzero(map_blocks(lambda times: _stretch_at(stretches, times) != NONE, issued))
    return stretches, inside if isinstance(rows, slice) else rows[inside], (int(edges[0]), int(edges[-1]))


def _drained_ns(timeline: Timeline, pid: int) -> Ints:
    """List in order the times at which a synchronisation left a process's queue on the GPU empty."""
    calls, streams = timeline.calls, timeline.work.stream.to_numpy()
    waited_for = "Device|Ctx|Stream" if streams.min() == streams.max() else "Device|Ctx"
    rows = np.flatnonzero(named(calls.name, rf"(cu|cuda|hip)({waited_for})Synchronize"))
    return np.sort(calls.end_ns.to_numpy()[rows[calls.pid.to_numpy()[rows] == pid]])


def _stretch_at(stretches: Stretches, times: Ints) -> Ints:
    """Give the number of the stretch that holds each time, with its lead-in, or NONE."""
    at = np.minimum(np.searchsorted(stretches.end_ns, times), len(stretches.end_ns) - 1)
    return np.where((times > stretches.lead_in_ns[at]) & (times <= stretches.end_ns[at]), at, NONE)


def _overlapping(rows: pd.DataFrame, stretches: Stretches) -> Ints:
    """List the rows whose intervals reach into a stretch or its lead-in."""

    def reaches(start: Ints, end: Ints) -> Flags:
        return np.asarray(np.searchsorted(stretches.end_ns, start) < np.searchsorted(stretches.lead_in_ns, end))

    return (
        np.flatnonzero(map_blocks(reaches, rows.start_ns.to_numpy(), rows.end_ns.to_numpy()))
        if len(rows)
        else np.zeros(0, int)
    )


def _launches(timeline: Timeline, rows: Ints, pid: int) -> pd.DataFrame:
    """Make an event of each of these rows of work. Work with no known launch was issued as it began."""
    work, calls = timeline.work.iloc[rows], timeline.calls
    launch, start = work.launch.to_numpy(), work.start_ns.to_numpy()
    issued, returned = (
        np.where(launch == NONE, start, take(calls[edge].to_numpy(), launch)) for edge in ("start_ns", "end_ns")
    )
    columns = {
        "work": rows,
        "tid": take(calls.tid.to_numpy(), launch, pid),
        "issued_ns": issued,
        "returned_ns": returned,
        "start_ns": start,
        "end_ns": work.end_ns.to_numpy(),
        "queue": group_ids(work.device.to_numpy(), work.stream.to_numpy())[0],
    }
    return pd.DataFrame(columns)


def _excess_j(work: pd.DataFrame, energy_j: Floats, gpus: pd.DataFrame) -> Floats:
    """Give each piece of work's energy above idle. Work that no reading covers gets the others' mean power."""
    start, end = ((work[edge] - work.start_ns.min()).to_numpy() / 1e9 for edge in ("start_ns", "end_ns"))
    excess = energy_j.copy()
    for device, idle_w in zip(gpus.device, gpus.idle_w, strict=True):
        own = (work.device == device).to_numpy()
        excess[own] -= idle_w * fair_share(start[own], end[own])
    known, time_s = np.isfinite(excess), end - start
    return np.where(known, excess, time_s * excess[known].sum() / max(time_s[known].sum(), 1e-12))


def _clock_hz(work: pd.DataFrame, assigned: HostEnergy) -> Floats:
    clock = np.full(len(work), np.nan)
    for channel in (part.channel for part in assigned.by_item.sensors):
        times, hertz = channel.series("core_clock")
        if len(times):
            own = work.device.isin(channel.devices).to_numpy()
            clock[own] = np.interp(channel.seconds(work.start_ns[own]), times, hertz)
    return clock


def _shows_waits(timeline: Timeline) -> bool:
    calls, ranges = timeline.calls.name.cat.categories, timeline.ranges.folded.cat.categories
    return bool(calls.str.match(f"{_WAITS}|{_POLLS}").any() or ranges.str.match(_WAITING_FUNCTIONS).any())


def _events(
    timeline: Timeline, launches: pd.DataFrame, ranges: pd.DataFrame, stretches: Stretches, pid: int
) -> pd.DataFrame:
    """Put the launches, the waits and the marks in one order, and give each its stretch and weight."""
    calls = timeline.calls.iloc[_overlapping(timeline.calls, stretches)]
    calls = calls[calls.pid == pid].sort_values("start_ns", kind="stable")
    launches = launches.sort_values(["issued_ns", "start_ns"], kind="stable", ignore_index=True)
    awaited = np.searchsorted(calls.start_ns[named(calls.name, _AWAITS)], launches.issued_ns)
    launches = launches.assign(kind="work", name="", awaits=np.diff(awaited, prepend=0) > 0)
    waits = _waits(calls, ranges, launches)
    marks = _marks(pd.concat([launches, waits])[["issued_ns", "returned_ns", "tid"]], ranges, stretches)

    others = pd.concat([waits, marks], ignore_index=True)
    others = others.assign(work=NONE, queue=NONE, awaits=False, excess_j=0.0, clock_hz=np.nan)
    # What the host does between launches counts if the launch after it does.
    following = np.minimum(np.searchsorted(launches.issued_ns, others.issued_ns), len(launches) - 1)
    others["counted"] = launches.counted.to_numpy()[following] | (others.issued_ns > launches.issued_ns.iloc[-1])
    others["start_ns"] = others["end_ns"] = others.issued_ns
    events = pd.concat([others, launches], ignore_index=True).sort_values("issued_ns", kind="stable")

    # A mark opens each lead-in that does not follow on from the stretch before.
    gaps = stretches.lead_in_ns[stretches.lead_in_ns > np.append(-1, stretches.end_ns[:-1])]
    issued = events.issued_ns.to_numpy()
    restarts = np.isin(issued, gaps) & (events.kind == "mark").to_numpy()
    stretch = _stretch_at(stretches, issued + restarts)
    counted = events.counted.to_numpy(bool) & (issued > stretches.start_ns[stretch]) & ~restarts
    events = events.assign(
        restarts=restarts,
        stretch=stretch,
        weight=np.where(counted, stretches.weight[stretch], 0),
        cycle=np.searchsorted(stretches.cycle_edges_ns, issued),
    )
    return events.iloc[np.flatnonzero(stretch != NONE)].reset_index(drop=True)


def _waits(calls: pd.DataFrame, ranges: pd.DataFrame, launches: pd.DataFrame) -> pd.DataFrame:
    """List the calls that wait for the GPU, and slow ones that may have. None counts if work was launched meanwhile."""
    issued = launches.issued_ns.to_numpy()
    polls = calls[named(calls.name, _POLLS) & calls.tid.isin(launches.tid.unique())]
    if len(polls):
        loops = polls.groupby(np.searchsorted(issued, polls.start_ns))
        polls = loops.agg({"start_ns": "min", "end_ns": "max", "tid": "first", "name": "first"})
        polls = polls[loops.size() >= _FEWEST_POLLS]
    slow = named(calls.name, _ENQUEUES) & (calls.end_ns - calls.start_ns > _SLOW_CALL_NS)
    functions = ranges[named(ranges.folded, _WAITING_FUNCTIONS)]
    parts = ("wait", calls[named(calls.name, _WAITS)]), ("wait", polls), ("wait", functions), ("call", calls[slow])
    found: pd.DataFrame = pd.concat(
        [rows[["start_ns", "end_ns", "tid"]].assign(name=rows.name.to_numpy(object), kind=kind) for kind, rows in parts]
    )
    found = found[np.searchsorted(issued, found.start_ns) == np.searchsorted(issued, found.end_ns)]
    found = found.sort_values(["start_ns", "end_ns"], ascending=[True, False])
    outermost = found.end_ns.to_numpy() > np.append(0, np.maximum.accumulate(found.end_ns.to_numpy()))[:-1]
    return pd.DataFrame(found[outermost]).rename(columns={"start_ns": "issued_ns", "end_ns": "returned_ns"})


def _marks(calls: pd.DataFrame, ranges: pd.DataFrame, stretches: Stretches) -> pd.DataFrame:
    """Mark the edges of the stretches, and of the ranges that tell what the host did between its calls.

    Those are MPI's calls, regions that hold no call, and long ranges whose edges lie in long gaps.
    """
    threads, issued, returned = calls.tid.unique(), np.sort(calls.issued_ns), np.sort(calls.returned_ns)
    ranges = ranges[(ranges.role == "region") | ((ranges.role != "other") & ranges.tid.isin(threads))]
    length_ns = (ranges.end_ns - ranges.start_ns).to_numpy()
    is_empty = np.searchsorted(issued, ranges.start_ns) == np.searchsorted(issued, ranges.end_ns)
    always = named(ranges.domain, "MPI") | (named(ranges.role, "region") & is_empty & (length_ns >= _SAME_MARK_NS))
    marked = always | (length_ns >= parameters.LONG_NS)
    times = np.append(ranges.start_ns[marked], ranges.end_ns[marked])
    tids, always = np.tile(ranges.tid[marked], 2), np.tile(always[marked], 2)

    begun, ended = np.searchsorted(issued, times), np.searchsorted(returned, times, "right")
    gap_ns = np.append(issued, stretches.end_ns[-1])[begun] - np.append(0, returned)[ended]
    kept = np.flatnonzero((begun == ended) & ((gap_ns >= parameters.LONG_NS) | always))
    kept = kept[np.argsort(times[kept], kind="stable")]
    kept = kept[(np.diff(times[kept], prepend=0) >= _SAME_MARK_NS) | always[kept]]

    edges = np.unique(np.concatenate([stretches.lead_in_ns, stretches.start_ns, stretches.end_ns]))
    kept = kept[~np.isin(times[kept], edges)]
    times = np.append(times[kept], edges)
    tids = np.append(tids[kept], np.full(len(edges), threads[0]))
    return pd.DataFrame({"issued_ns": times, "returned_ns": times, "tid": tids, "name": "", "kind": "mark"})


def _as_stored(timeline: Timeline, events: pd.DataFrame, ranges: pd.DataFrame) -> pd.DataFrame:
    """Give the stored columns: estimate the profiler's overhead, and remove the time in which it was paused."""
    is_python = (ranges.domain == "python_function").to_numpy()
    costs = np.where(is_python, parameters.PYTHON_OVERHEAD, parameters.RANGE_OVERHEAD)
    costs += parameters.SHAPES_OVERHEAD * (ranges.inputs != "").to_numpy()
    issued = events.issued_ns.to_numpy()
    in_gap = np.bincount(np.searchsorted(issued, ranges.start_ns), costs, len(events) + 1)[:-1]
    is_call = (events.kind != "mark").to_numpy() & (np.diff(issued, prepend=0) > 0)  # a graph's kernels share theirs
    call_ns = (events.returned_ns - events.issued_ns)[events.work != NONE].median()
    call_ns = min(call_ns, parameters.LONGEST_CALL_S * 1e9)
    events = events.assign(overhead_ns=(call_ns * (in_gap + parameters.LAUNCH_OVERHEAD * is_call)).astype(np.int64))
    times = ("issued_ns", "returned_ns", "entered_ns", "left_ns", "start_ns", "end_ns")
    events = events.assign(**{name: timeline.traced_ns(events[name].to_numpy()) for name in times})
    return events[[name for name in SCHEDULE.columns if name in events]]
