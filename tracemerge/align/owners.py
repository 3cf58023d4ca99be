"""Tell the recorded program's processes and GPUs from those of others on the same host.

A recording lists the processes that the driver showed on each GPU. In a container those have the host's numbers, by
which they cannot be looked up, so there only the time at which one came says whose it is.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from tracemerge import text
from tracemerge.align.devices import Inventory, listed_gpu
from tracemerge.model.capture import Capture, Process, Span
from tracemerge.model.columns.tables import distinct
from tracemerge.model.errors import Caveat
from tracemerge.model.hardware import Device, Sensor

# These hold a GPU without working on it. Linux cuts names to 15 characters.
_PROFILERS = ("nsys", "rocprof", "rocprofv3", "rocprof-sys-run", "rocsys")
_MPS_SERVER = "nvidia-cuda-mps"
_TOOLS = (*_PROFILERS, _MPS_SERVER, "nv-hostengine")
_POLL_NS = 2 * 10**9  # a process may have come so long before it was seen


@dataclass(frozen=True)
class Owners:
    """What other processes mean for a host's figures."""

    sensors: tuple[Sensor, ...]  # with those that are not the program's marked
    neighbours: dict[str, tuple[str, ...]]  # by the label of each of the program's GPUs: the other processes on it
    warnings: tuple[Caveat, ...] = ()


def find_owners(captures: Sequence[Capture], inventory: Inventory, sensors: tuple[Sensor, ...], chosen: bool) -> Owners:
    """Go by the traces where there are any, and else by the recordings. GPUs that the user has `chosen` all count."""
    recordings = [capture for capture in captures if capture.format == "recording"]
    if traces := [capture for capture in captures if len(capture.work)]:
        return Owners(sensors, _untraced_processes(recordings, traces))
    recordings = [one for one in recordings if one.about.get("runs") and one.processes]
    # A server is seldom the recorded program, and the power shows which GPUs answer its requests.
    if not recordings or any(len(capture.requests) for capture in captures):
        return Owners(sensors, {})
    program = _Program(recordings, inventory.devices)
    chosen = chosen or any(one.about.get("chosen") for one in recordings)
    counted = range(len(inventory.devices)) if chosen else program.gpus
    neighbours = {inventory.devices[at].label: program.describe(program.neighbours(at)) for at in counted}
    neighbours = {label: others for label, others in neighbours.items() if others}

    is_gpu = [sensor.kind == "gpu" and bool(sensor.devices) for sensor in sensors]
    foreign = [of_gpu and set(counted).isdisjoint(one.devices) for one, of_gpu in zip(sensors, is_gpu, strict=True)]
    if foreign == is_gpu:  # nothing would be left
        return Owners(sensors, neighbours)
    marked = tuple(replace(sensor, foreign=is_foreign) for sensor, is_foreign in zip(sensors, foreign, strict=True))
    warnings = []
    if left_out := sorted({at for sensor in marked if sensor.foreign for at in sensor.devices}):
        message = (
            "The program did not use "
            f"{text.listed((inventory.devices[at].short_name for at in left_out), 3)}, so that energy is only in "
            "the table of sensors. To count it, name all the GPUs with --gpu."
        )
        warnings.append(Caveat("other_gpus", message))
    if not program.pids and not chosen and (users := {pid for at in counted for pid in program.users[at]}):
        message = (
            f"The program was seen on no GPU, so these figures are those of {text.listed(program.describe(users), 3)}, "
            "which it did not start. If that is meant, as with a server, name the GPUs with --gpu."
        )
        warnings.append(Caveat("other_process", message, "only others"))
    for gpu in (device for device in inventory.devices if device.label in neighbours):
        others = neighbours[gpu.label]
        message = (
            f"The program shared {gpu.short_name} with {text.listed(others, 3)}. What that drew is in the totals, "
            "which are therefore only upper limits, and the regions' bounds allow for it. Run alone on the GPU."
        )
        warnings.append(Caveat("other_process", message, "shared"))
    return Owners(marked, neighbours, tuple(warnings))


class _Program:
    """A recorded program that no trace shows. GPUs are positions in the inventory."""

    def __init__(self, recordings: Sequence[Capture], devices: Sequence[Device]) -> None:
        self._devices = devices
        self._known = {pid: process for one in recordings for pid, process in one.processes.items()}
        runs = [run for one in recordings for run in one.about["runs"]]
        self._span: Span = min(start for start, _ in runs), max(end for _, end in runs)
        started = {pid for one in recordings for pid in _started_by_record(one, set())}
        own = started | {pid for pid, process in self._known.items() if process.own}
        # By GPU: the processes that the driver showed on it while the program ran.
        # 0.1.0 did not note whose they were, so its lists say nothing.
        listed = [_listed_pids(device, started, self._span) if device.seen else [] for device in devices]
        self.users = [{pid for pid in pids if self._name(pid) not in _TOOLS} for pids in listed]
        command = [word for one in recordings for word in one.about.get("command", ())]
        visible = self._visible(own, command)
        self.pids = own & set().union(*self.users)
        used = [at for at, users in enumerate(self.users) if users & self.pids]
        if not used:  # a trainer's callback may have noted its GPUs
            noted = [at for at in visible if started & set(devices[at].pids)]
            self.pids = self._likely_pids(noted or visible, in_process=not command)
            used = noted or [at for at in visible if self.users[at] & self.pids]
        # Under MPS, the driver may show only its server.
        served = [at for at in visible if _MPS_SERVER in map(self._name, devices[at].pids)]
        self.gpus = sorted({*used, *served}) if used else visible

    def neighbours(self, gpu: int) -> set[int]:
        """List the other processes on a GPU that the program used."""
        return self.users[gpu] - self.pids if self.users[gpu] & self.pids else set()

    def describe(self, pids: Iterable[int]) -> tuple[str, ...]:
        return tuple(_describe(pid, self._name(pid)) for pid in sorted(pids))

    def _name(self, pid: int) -> str | None:
        return self._known.get(pid, Process()).name

    def _visible(self, own: set[int], command: Sequence[str]) -> list[int]:
        """List the GPUs that the program may use. That is all of them where its list is not known, or names none."""
        lists = {self._known[pid].visible_devices for pid in own}
        # CUDA's numbers for unlike GPUs are not the driver's.
        is_numbered = len({device.name for device in self._devices}) == 1
        clear = [one for one in lists if one and (is_numbered or one.startswith("GPU-"))]
        gpus = [listed_gpu(entry, self._devices) for one in clear for entry in one.split(",")]
        if not gpus or len(clear) < len(lists) or None in gpus or any("_VISIBLE_DEVICES" in word for word in command):
            return list(range(len(self._devices)))
        return sorted({at for at in gpus if at is not None})

    def _likely_pids(self, gpus: Sequence[int], in_process: bool) -> set[int]:
        """Find, on these GPUs, the program's processes under other numbers, or those that a service started for it.

        They came after it began, unless it records itself `in_process`, and so may have been there before.
        """
        users = {pid for at in gpus for pid in self.users[at]}
        visits = [visit for at in gpus for visit in self._devices[at].seen or ()]
        came = users & {pid for pid, first_ns, _ in visits if first_ns > self._span[0]}
        return came | (users - self._known.keys() if in_process else set())


def _listed_pids(device: Device, started: set[int], during: Span) -> list[int]:
    """List the processes that the driver showed on a GPU in this time. 0.1.0 kept no times, and mixed in its own."""
    if device.seen is None:
        return [pid for pid in device.pids if pid > 0 and pid not in started]
    since_ns, until_ns = during
    return [pid for pid, first_ns, gone_ns in device.seen if first_ns - _POLL_NS < until_ns and gone_ns > since_ns]


def _untraced_processes(recordings: Sequence[Capture], traces: Sequence[Capture]) -> dict[str, tuple[str, ...]]:
    """Describe, by the label of each GPU, the processes that a recording saw on it and that no trace shows."""
    working = {pid for capture in traces for pid in distinct(capture.work.pid)}
    if min(working) <= 0:  # a trace that names no process may be of any
        return {}
    traced = working | {pid for capture in traces for pid in capture.processes}
    span = min(int(one.work.start_ns.min()) for one in traces), max(int(one.work.end_ns.max()) for one in traces)
    neighbours = {}
    for recording in recordings:
        known, started = recording.processes, _started_by_record(recording, traced)
        listed = [_listed_pids(device, started, span) for device in recording.devices]
        gpus_held = Counter(pid for pids in listed for pid in pids)
        for device, pids in zip(recording.devices, listed, strict=True):
            others = [pid for pid in pids if pid not in traced]
            others = [pid for pid in others if not _only_holds_gpu(known.get(pid, Process()), gpus_held[pid])]
            # In a container, some of these are the traced ones: one for each that is not listed under its own number.
            unknown = [pid for pid in others if pid not in known]
            unlisted = working - set(gpus_held)
            aliases = min(len(unlisted & started), len(unknown)) + len(unlisted - started)
            if others := [*unknown, *(pid for pid in others if pid in known)][aliases:]:
                neighbours[device.label] = tuple(_describe(pid, known.get(pid, Process()).name) for pid in others)
    return neighbours


def _started_by_record(recording: Capture, traced: set[int]) -> set[int]:
    """Find the processes that `record` started or ran in. It lists them on their one GPU, used or not."""
    command, processes = recording.about.get("command"), recording.processes
    if not processes or not (command or recording.about.get("runs")):
        return set()
    first_pid, first = next(iter(processes.items()))
    if any(device.seen is not None for device in recording.devices):
        return {pid for pid, process in processes.items() if process.started}
    if not command or first.name in _PROFILERS:  # with --profile, `record` started the profiler and not the command
        return {first_pid}
    named = [pid for pid, process in processes.items() if process.name == PurePath(command[0]).name]
    # Where the command is the traced program, an untraced process of the same name is someone else's.
    return set(named) & traced if named and named[0] in traced else set(named)


def _only_holds_gpu(process: Process, gpus_held: int) -> bool:
    """Say whether a process is a tool, or a rank of the job that has opened other GPUs than its own."""
    return process.name in _TOOLS or (process.rank is not None and gpus_held > 1)


def _describe(pid: int, name: str | None) -> str:
    return f"process {pid} ({name})" if name else f"process {pid}"
