"""Small OTF2 traces, written with the real package and laid out as Score-P 9 does. Times are seconds."""

from contextlib import contextmanager
from pathlib import Path

import otf2
from otf2.enums import CollectiveOp, GroupType, LocationGroupType, LocationType, Paradigm, RegionRole, Type

CYCLES = (3_700_000_000, 6 * 10**15)  # ticks a second, and the first tick


class Rank:
    """One process, with a thread and a stream on one GPU. Each location's events must be added in order."""

    def __init__(self, archive, host, gpu, model, number):
        self.archive, self.defined, trace = archive, archive.trace.definitions, archive.trace
        node = self.defined.system_tree_node(host, class_name="node", parent=archive.machine)
        name = f"MPI Rank {len(archive.ranks)}"
        self.process = self.defined.location_group(name, system_tree_parent=node)
        self.location = self.defined.location("Master thread", group=self.process)
        self.thread = trace.event_writer_from_location(self.location)
        # The package would take nodes of one name and class for one.
        device = self.defined.system_tree_node(str(number), class_name="ROCm Device" + " " * gpu, parent=node)
        facts = {"UUID": f"GPU-{gpu:016x}", "Device name": model, "PCI Domain ID": "0", "PCI Bus ID": str(gpu + 1)}
        for fact, value in (facts | {"PCI Device ID": "0"}).items():
            self.defined.system_tree_node_property(device, fact, value=value)
        context = self.defined.location_group(
            "HIP Context 0",
            location_group_type=LocationGroupType.ACCELERATOR,
            system_tree_parent=device,
            creating_location_group=self.process,
        )
        stream = self.defined.location("HIP[0:0]", type=LocationType.ACCELERATOR_STREAM, group=context)
        self.stream = trace.event_writer_from_location(stream)

    @contextmanager
    def region(self, name, start, end, paradigm="USER", role="FUNCTION", on=None):
        region = self.defined.region(name, paradigm=getattr(Paradigm, paradigm), region_role=getattr(RegionRole, role))
        (on or self.thread).enter(self.archive.ticks(start), region)
        yield
        if end is not None:
            (on or self.thread).leave(self.archive.ticks(end), region)

    def kernel(self, name, start, end, launch, site=None):
        """A `launch` of None was not recorded."""
        sides = [(self.stream, name, start, end, "KERNEL")]
        if launch is not None:
            sides.append((self.thread, "hipLaunchKernel", launch, launch + 1e-6, "WRAPPER"))
        for writer, called, since, until, role in sides:
            with self.region(called, since, until, "HIP", role, on=writer):
                if site:
                    parameter = self.defined.parameter("callsite id", parameter_type=otf2.ParameterType.UINT64)
                    writer.parameter_unsigned_int(self.archive.ticks(since), parameter, site)

    def copy_to_device(self, start, end):
        window = self.defined.rma_win("HIP_WINDOW", comm=self.archive.world())
        with self.region("hipMemcpy", start, end, "HIP", "WRAPPER"):
            self.stream.rma_get(self.archive.ticks(start), window, 0, 4096, 1)
            self.stream.rma_op_complete_blocking(self.archive.ticks(end), window, 1)

    def allreduce(self, start, end, size=1000):
        with self.region("MPI_Allreduce", start, end, "MPI", "COLL_ALL2ALL"):
            self.thread.mpi_collective_begin(self.archive.ticks(start))
            self.thread.mpi_collective_end(
                self.archive.ticks(end), CollectiveOp.ALLREDUCE, self.archive.world(), 0, size, size
            )

    def metric(self, name, times, values, unit="#"):
        recorder = self.defined.location(name, type=LocationType.METRIC, group=self.process)
        writer = self.archive.trace.event_writer_from_location(recorder)
        metric = self.defined.metric(name, unit=unit, value_type=Type.UINT64)
        for time, value in zip(times, values, strict=True):
            writer.metric(self.archive.ticks(time), metric, round(value))


class Archive:
    def __init__(self, trace, timer):
        self.trace, self.ranks, self._timer = trace, [], timer
        self.machine = trace.definitions.system_tree_node("Linux", class_name="machine")

    def ticks(self, seconds):
        return self._timer[1] + round(seconds * self._timer[0])

    def rank(self, host="node0", gpu=0, model="AMD Instinct MI300X", number=None):
        """`number` is the GPU's as ROCm SMI shows it to this rank."""
        self.ranks.append(Rank(self, host, gpu, model, gpu if number is None else number))
        return self.ranks[-1]

    def world(self):
        """MPI_COMM_WORLD, of the ranks so far."""
        defined, members = self.trace.definitions, [rank.location for rank in self.ranks]
        defined.group("", group_type=GroupType.COMM_LOCATIONS, paradigm=Paradigm.MPI, members=members)
        group = defined.group("", group_type=GroupType.COMM_GROUP, paradigm=Paradigm.MPI, members=members)
        return defined.comm("MPI_COMM_WORLD", group=group)


@contextmanager
def scorep(folder="scorep-run", timer=CYCLES):
    with otf2.writer.open(folder, timer_resolution=timer[0]) as trace:
        yield Archive(trace, timer)
        trace._realtime_timestamp = 0  # Score-P writes none
    for name in "scorep.cfg", "MANIFEST.md":
        Path(folder, name).write_text("Score-P writes this too.\n")
