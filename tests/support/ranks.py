"""Jobs of many ranks, simulated with none of the product's code, so that who waited for whom is known exactly."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from tests.support.files import EPOCH_NS, Nsys, ns, write_recording

IDLE_W, WORK_W, SPIN_W, TRANSFER_W = 110.0, 490.0, 60.0, 110.0  # the last three are above idle
CLOCK_HZ, START_S, GRID_S = 1.98e9, 1.0, 5e-4
KERNELS = {"allreduce": "AllReduce_Sum_bf16_RING_LL", "broadcast": "Broadcast_RING_LL", "send": "SendRecv"}


@dataclass
class Job:
    """Ranks that compute and communicate. Call its steps in any order in which they could happen.

    `slow` maps a rank to the fraction by which it is slower, for `cause`, or is a function from a step to that.
    """

    ranks: int
    slow: object = field(default_factory=dict)
    cause: str = "slower_kernels"
    jitter: float = 0.01  # of each rank's pace, from step to step
    end_noise_s: float = 1e-5  # of the ends of one collective
    seed: int = 0

    def __post_init__(self):
        self.random, self.now, self.step = np.random.default_rng(self.seed), np.full(self.ranks, START_S), -1
        self.rows, self.free, self.counts = [], {}, {}
        self.everyone = tuple(range(self.ranks))

    def steps(self, count):
        for self.step in range(count):
            self.pace = self.random.normal(1, self.jitter, self.ranks)
            self.delays = self.slow(self.step) if callable(self.slow) else self.slow
            yield self.step

    def add(self, rank, what, start, end, **more):
        self.rows.append({"rank": rank, "step": self.step, "what": what, "start": start, "end": end} | more)

    def compute(self, ranks, seconds):
        for rank in ranks:
            length, delay = seconds * self.pace[rank] * self.random.normal(1, 0.002), self.delays.get(rank, 0)
            self.now[rank] += 2e-5 + length * delay * (self.cause == "late_host")
            slower = 1 + delay * (self.cause in ("slower_kernels", "lower_clock"))
            for part in (length * slower, *([length * delay] if delay and self.cause == "more_work" else [])):
                grid = 132 if part == length * slower else 40
                self.add(rank, "compute", self.now[rank], self.now[rank] + part, watts=WORK_W / slower, grid=grid)
                self.now[rank] += part

    def meet(self, group, kind, transfer_s, name="0", blocks=True):
        """A collective on the group's own stream. One that does not block runs beside what follows, until `join`."""
        starts = np.array([max(self.now[rank], self.free.get((rank, name), 0)) + 1e-5 for rank in group])
        number = self.counts[name, group] = self.counts.get((name, group), 0) + 1
        end = starts.max() + transfer_s * self.random.normal(1, 0.01)
        for rank, start in zip(group, starts, strict=True):
            own_end = end + abs(self.random.normal(0, self.end_noise_s))
            self.add(rank, kind, start, own_end, released=starts.max(), group=group, name=name, number=number)
            self.free[rank, name] = own_end
            if blocks:
                self.now[rank] = own_end

    def join(self):
        for (rank, _), end in self.free.items():
            self.now[rank] = max(self.now[rank], end)

    def halo(self, latency_s=2e-5):
        """MPI: each rank of a ring sends to both neighbours without blocking, and waits for their messages."""
        posted = self.now + 1e-5
        for rank in self.everyone:
            peers = (rank - 1) % self.ranks, (rank + 1) % self.ranks
            released = max(posted[rank] + 1e-5, *posted[list(peers)])
            self.now[rank] = released + latency_s + abs(self.random.normal(0, 2e-6))
            self.add(rank, "halo", posted[rank] + 1e-5, self.now[rank], released=released, group=peers)

    def rooted(self, kind, root=0, latency_s=5e-5):
        """MPI: in a `Bcast` each rank waits only for the root, and in a `Reduce` only the root waits."""
        starts = self.now + 1e-5
        for rank in self.everyone:
            awaited = starts[root] if kind == "Bcast" else starts.max() if rank == root else 0
            released = max(starts[rank], awaited)
            self.now[rank] = released + latency_s * self.random.uniform(0.5, 1.5)
            self.add(rank, kind, starts[rank], self.now[rank], released=released, group=self.everyone, name="0")

    def truth(self, mpi=False, steps=None):
        """By rank: the joules drawn while it waited with nothing else to do, and all joules from the first step on."""
        rows, found = pd.DataFrame(self.rows), []
        rows = rows if steps is None else rows[rows.step.isin(steps)]
        for _, own in rows.groupby("rank"):
            work, calls = own[own.what == "compute"], own[own.what != "compute"]
            edges = np.column_stack([work.start, work.end]).ravel()
            busy = np.column_stack([np.zeros(len(work)), work.end - work.start]).ravel().cumsum()
            hidden = np.interp(calls.released, edges, busy) - np.interp(calls.start, edges, busy)
            waited_s = (calls.released - calls.start - hidden).sum()
            pieces = _power_pieces(own, mpi)
            drawn_j = ((pieces[1] - pieces[0]) * pieces[2]).sum() + IDLE_W * (self.now.max() - START_S)
            found.append((waited_s * (IDLE_W + (0 if mpi else SPIN_W)), drawn_j))
        return pd.DataFrame(found, columns=["waited_j", "drawn_j"])

    def write(self, folder, trace, per_host=4, clock_error_s=0.0, drift=0.0, traced=lambda rank, step: True):
        """Write a recording for each host, and a trace for each rank that `traced` allows in any step.

        `trace` is `torch`, `nsys` or `mpi`, or one of these functions with other options.
        """
        folder, random = Path(folder), np.random.default_rng(self.seed)
        folder.mkdir(parents=True)
        by_rank, seconds = dict(list(pd.DataFrame(self.rows).groupby("rank"))), self.now.max() + START_S
        for host, first in enumerate(range(0, self.ranks, per_host)):
            epoch_ns, rate = EPOCH_NS + ns(clock_error_s * random.uniform(-1, 1)), 1 + drift * random.uniform(-1, 1)
            series, gpus = {}, tuple(range(first, min(first + per_host, self.ranks)))
            for rank in gpus:
                own = by_rank[rank]
                own = own.assign(start=own.start * rate, end=own.end * rate, released=own.released * rate)
                series[rank, "power_sample"] = _readings(own, seconds, random, getattr(trace, "func", trace) is mpi)
                is_lowered = self.cause == "lower_clock" and rank in self.delays
                series[rank, "core_clock"] = (
                    np.arange(0, seconds, 0.25),
                    CLOCK_HZ / (1 + is_lowered * self.delays.get(rank, 0)),
                )
                if len(own := own[[traced(rank, step) for step in own.step]]):
                    trace(
                        own,
                        folder / f"rank{rank}",
                        Place(rank, self.ranks, f"node{host}", gpus, epoch_ns, seconds, 1000 + rank),
                    )
            write_recording(series, folder / f"node{host}.parquet", f"node{host}", epoch_ns)
        return folder


@dataclass
class Place:
    rank: int
    ranks: int
    host: str
    gpus: tuple
    epoch_ns: int
    seconds: float
    pid: int


def _power_pieces(own, mpi):
    work, calls = own[own.what == "compute"], own[own.what != "compute"].iloc[: 0 if mpi else None]
    watts = [work.watts, np.full(len(calls), SPIN_W), np.full(len(calls), TRANSFER_W)]
    starts, ends = [work.start, calls.start, calls.released], [work.end, calls.released, calls.end]
    return np.concatenate(starts), np.concatenate(ends), np.concatenate(watts)


def _readings(own, seconds, random, mpi):
    """Read an H100's sensor every 20 ms."""
    start, end, watts = _power_pieces(own, mpi)
    times, changes = np.append(start, end), np.append(watts, -watts)
    times, level = np.sort(times), np.cumsum(changes[np.argsort(times)])
    grid = np.arange(0, seconds, GRID_S)
    power = np.diff(np.interp(grid, times, np.append(0, np.cumsum(level[:-1] * np.diff(times))))) / GRID_S
    keep, read = np.exp(-GRID_S / 13e-3), np.arange(random.uniform(0, 0.02), seconds, 0.02)
    seen = np.interp(read - 4.1e-3, grid[1:], lfilter([1 - keep], [1, -keep], power))
    return read, IDLE_W + seen + random.normal(0, 2, len(read))


def _kernel(row):
    """Its name, its stream and its grid."""
    if row.what == "compute":
        return "nvjet_sm90_tst_256x128", 7, int(row.grid)
    return f"ncclDevKernel_{KERNELS[row.what]}", 20 + sum(map(ord, row.name)) % 50, 16


def torch(own, path, place, notes=("group", "peer")):
    """PyTorch's trace. `notes` are what its version says of a collective: `group`, `peer` and `number`."""
    events, thread = [], {"pid": place.pid, "tid": place.pid}

    def event(category, name, start, end, where, **args):
        times = {"ts": round(start * 1e6, 3), "dur": round((end - start) * 1e6, 3)}
        events.append({"ph": "X", "cat": category, "name": name, **times, **where, "args": args})

    for number, row in enumerate(own.itertuples(), 1):
        (name, stream, grid), args = _kernel(row), {}
        if row.what != "compute" and "group" in notes:
            receives = row.what == "send" and place.rank == row.group[1]
            args = {"Collective name": "recv" if receives else row.what, "In msg nelems": 10**6, "dtype": "BFloat16"}
            if row.what == "send":  # its process group is the whole pipeline
                args |= {
                    "Process Group Name": f"pipeline {place.rank % abs(row.group[1] - row.group[0])}",
                    "Group size": 3,
                }
                if "peer" in notes:
                    args |= {"Src Rank": row.group[0]} if receives else {"Dst Rank": row.group[1]}
            else:
                args |= {"Process Group Name": row.name, "Process Group Ranks": str(list(row.group[:30]))}
                args |= {"Group size": len(row.group)} | ({"Seq": int(row.number)} if "number" in notes else {})
        event("cuda_runtime", "cudaLaunchKernel", row.start - 8e-6, row.start - 4e-6, thread, correlation=number)
        device = place.gpus.index(place.rank)
        launch = {"device": device, "correlation": number, "grid": [grid, 1, 1], "block": [256, 1, 1]}
        event("kernel", name, row.start, row.end, {"pid": device, "tid": stream}, **launch, **args)
    for step, rows in own.groupby("step"):
        event("user_annotation", f"ProfilerStep#{step}", rows.start.min() - 9e-6, rows.end.max(), thread)
    trace = {"schemaVersion": 1, "host_name": place.host, "baseTimeNanoseconds": place.epoch_ns}
    trace["distributedInfo"] = {"backend": "nccl", "rank": place.rank, "world_size": place.ranks}
    trace["deviceProperties"] = [{"id": number, "name": "NVIDIA H100"} for number in range(len(place.gpus))]
    path.with_suffix(".pt.trace.json").write_text(json.dumps(trace | {"traceEvents": events}))


def _export(own, place):
    export, pid = Nsys(place.seconds, place.host, (place.rank,), place.epoch_ns), place.pid
    export.db.execute("create table MPI_RANKS (globalTid, rank)")
    export.insert("MPI_RANKS", export.thread(pid), place.rank)
    for row in own.itertuples():
        name, stream, grid = _kernel(row)
        export.kernel(name, row.start, row.end, row.start - 8e-6, pid, stream=stream, grid=grid)
    return export, pid


def nsys(own, path, place):
    """Nsight Systems' plain export, which says nothing of a collective's group."""
    _export(own, place)[0].write(path.with_suffix(".sqlite"))


def mpi(own, path, place, from_start=True):
    """Nsight Systems' export of a program whose collectives are MPI's. A trace may begin after MPI_Init."""
    export, pid = _export(own[own.what == "compute"], place)
    call = "start, end, globalTid, textId"
    export.db.executescript(f"""
        create table MPI_COMMUNICATORS (rank, timestamp, commHandle, parentHandle, localRank, size);
        create table MPI_OTHER_EVENTS ({call});
        create table MPI_COLLECTIVES_EVENTS ({call}, commHandle, size);
        create table MPI_P2P_EVENTS ({call}, commHandle, remoteRank, size, requestHandle);
        create table MPI_START_WAIT_EVENTS ({call}, requestHandle)""")

    def add(table, name, start, end, *more):
        export.insert(f"MPI_{table}_EVENTS", ns(start), ns(end), export.thread(pid), export.string(name), *more)

    export.insert("MPI_COMMUNICATORS", place.rank, 0, pid, 0, place.rank, place.ranks)
    if from_start:
        add("OTHER", "MPI_Init", 0.1, 0.5)
    for row in own[own.what != "compute"].itertuples():
        if row.what != "halo":
            add("COLLECTIVES", f"MPI_{row.what.capitalize()}", row.start, row.end, pid, 4096)
            continue
        for request, (name, peer) in enumerate(
            (name, peer) for name in ("MPI_Irecv", "MPI_Isend") for peer in row.group
        ):
            posted = row.start - 1e-5 + request * 2e-6
            add("P2P", name, posted, posted + 1e-6, pid, peer, 4096, request)
            add("START_WAIT", "MPI_Waitall", row.start, row.end, request)
    export.write(path.with_suffix(".sqlite"))


def data_parallel(job, steps=12, compute_s=0.1):
    for _ in job.steps(steps):
        job.compute(job.everyone, compute_s)
        job.meet(job.everyone, "allreduce", 0.02)
    return job


def overlapped(job, steps=12, buckets=4):
    """Each bucket's all-reduce runs beside the rest of the backward pass."""
    for _ in job.steps(steps):
        job.compute(job.everyone, 0.04)
        for _ in range(buckets):
            job.compute(job.everyone, 0.02)
            job.meet(job.everyone, "allreduce", 0.008, blocks=False)
        job.join()
    return job


def three_ways(job, steps=8, tensor=2, stages=3, batches=4, layers=2):
    """Tensor, data and pipeline parallel at once, with ranks numbered in that order."""
    ranks = np.arange(job.ranks).reshape(stages, -1, tensor)
    for _ in job.steps(steps):
        for seconds, order in ((0.004, range(stages)), (0.008, range(stages)[::-1])):
            for _ in range(batches):
                for stage, following in zip(order, [*order[1:], None], strict=True):
                    for group in ranks[stage].tolist():
                        for _ in range(layers):
                            job.compute(group, seconds)
                            if tensor > 1:
                                job.meet(tuple(group), "allreduce", 4e-4, "tensor")
                    if following is not None:
                        for pair in zip(ranks[stage].ravel().tolist(), ranks[following].ravel().tolist(), strict=True):
                            job.meet(pair, "send", 3e-4, "pipeline")
        for stage, replicas in enumerate(ranks):
            for group in replicas.T.tolist() if len(replicas) > 1 else ():
                job.meet(tuple(group), "allreduce", 0.01 + 0.004 * stage, "data")
    return job


def stencil(job, steps=30, sum_every=5):
    for step in job.steps(steps):
        job.compute(job.everyone, 0.05)
        job.halo()
        if sum_every and step % sum_every == sum_every - 1:
            job.meet(job.everyone, "allreduce", 5e-5)
    return job


def gathered(job, steps=20):
    """Rank 0 collects the results, and hands out the next step's work."""
    for _ in job.steps(steps):
        job.compute(job.everyone, 0.06)
        job.rooted("Reduce")
        job.rooted("Bcast")
    return job
