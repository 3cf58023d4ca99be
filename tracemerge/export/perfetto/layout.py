"""One host's groups, processes and threads, and their names. Each is described when it is first needed."""

import json
from collections.abc import Callable, Hashable
from itertools import count
from urllib.parse import quote

import numpy as np

from tracemerge.export.perfetto.packets import PacketWriter
from tracemerge.model.capture import Process
from tracemerge.model.columns.tables import NONE, Ints, group_ids
from tracemerge.model.timeline import Timeline

_FIRST_SPARE = 1_000_000_000  # ids in the trace have 31 bits
# A parameter for the address of Perfetto's UI, which otherwise starts with every group closed.
STARTUP = "startupCommands=" + quote(
    json.dumps(
        [
            {
                "id": "dev.perfetto.ExpandTracksByRegex",
                "args": ["^(Host|GPU|CPU|Node|Whole host|Requests|[0-9,]+ warning)"],
            }
        ]
    )
)


class TrackLayout:
    def __init__(self, packets: PacketWriter, timeline: Timeline, number: int, hosts: int) -> None:
        self._packets, self._timeline, self._alone = packets, timeline, hosts == 1
        self._host = timeline.host or f"#{number}"
        self._made: dict[Hashable, int] = {}
        self._taken: set[int] = set()
        self._spare = count(_FIRST_SPARE) if self._alone else count(number + 1, hosts)

    def _once(self, key: Hashable, make: Callable[[], int]) -> int:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def group(self, name: str, parent: int | None = None, description: str | None = None) -> int:
        """Return a group's track. With several hosts, each one's groups lie in a group of its own."""
        if parent is None and not self._alone:
            parent = self._once("host", lambda: self._packets.group(f"Host {self._host}"))
        return self._once((name, parent), lambda: self._packets.group(name, parent, description))

    def track(self, name: str, parent: int, description: str | None = None) -> int:
        return self._once((name, parent), lambda: self._packets.track(name, parent, description=description))

    def gpu(self, position: int) -> int:
        device = self._timeline.devices[position]
        name = ", ".join(filter(None, (self.gpu_name(position), device.name, device.pci_bus_id)))
        return self._once(("gpu", position), lambda: self.group(name, description=device.uuid))

    def gpu_name(self, position: int) -> str:
        device = self._timeline.devices[position]
        return f"GPU {next(number for number in (device.index, device.ordinal, position) if number is not None)}"

    def owner(self, pid: int) -> str:
        rank = self._timeline.processes.get(pid, Process()).rank
        return "the host" if pid == NONE else f"pid {pid}" if rank is None else f"rank {rank}, pid {pid}"

    def thread(self, pid: int, tid: int) -> int:
        if pid == NONE:
            return self.track(self._timeline.threads.get((pid, tid), "Ranges"), self.group("Whole host"))
        return self._once(("thread", pid, tid), lambda: self._thread(pid, tid))

    def calls(self, pid: int, tid: int) -> int:
        name = self._timeline.threads.get((pid, tid))
        return self.track(f"Runtime calls of {name}" if name else "Runtime calls", self.thread(pid, tid))

    def _thread(self, pid: int, tid: int) -> int:
        self._once(("process", pid), lambda: self._process(pid))
        name, shown = self._timeline.threads.get((pid, tid), "Thread"), self._id(pid, tid)
        if shown != tid and tid > 0:
            name += f" (tid {tid})"
        thread = {"pid": self._id(pid, pid), "tid": shown, "thread_name": name}
        # As the system's own track of that thread, it would be drawn below its calls.
        return self._packets.track(None, thread=thread, disallow_merging_with_system_tracks=True)

    def _process(self, pid: int) -> int:
        process, shown = self._timeline.processes.get(pid, Process()), self._id(pid, pid)
        words = (
            None if self._alone else self._host,
            None if process.rank is None else f"rank {process.rank}",
            process.name or "Process",
            f"(pid {pid})" if shown != pid and pid > 0 else None,
        )
        return self._packets.track(None, process={"pid": shown, "process_name": " ".join(filter(None, words))})

    def _id(self, pid: int, tid: int) -> int:
        """Map a thread into Perfetto's one space of positive ids, with a spare id where its own could clash."""

        def chosen() -> int:
            fits = self._alone and 0 < tid < _FIRST_SPARE and tid not in self._taken
            self._taken.add(tid)
            return tid if fits else next(self._spare)

        return self._once(("id", pid, tid), chosen)


def tracks(track_of: Callable[..., int], *keys: Ints) -> Ints:
    """Return each row's track, asking once for each distinct key, in the keys' order."""
    ids, first = group_ids(*keys)
    distinct = list(zip(*(key[first].tolist() for key in keys), strict=True))
    found = {key: track_of(*key) for key in sorted(distinct)}
    return np.array([found[key] for key in distinct], np.int64)[ids]
