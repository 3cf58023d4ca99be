"""Mark a training loop's steps, and measure their energy while it runs. The callbacks of all trainers share this."""

import atexit
import math
import os
import time
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import distributed

from tracemerge.api.record import Devices, record
from tracemerge.formats import journal
from tracemerge.model.errors import TracemergeError
from tracemerge.model.hardware import canonical_bus, canonical_uuid
from tracemerge.model.power import Floats
from tracemerge.recorder import selection
from tracemerge.recorder.live import LiveEnergy
from tracemerge.recorder.markers import regions
from tracemerge.recorder.sensors.base import Gpu

_LEAST_S = 1  # of steps behind one figure: some sensors give a mean over a second


class _Step(NamedTuple):
    start_ns: int  # the end of the step before, so that the wait for data counts
    end_ns: int
    tokens: float


class _RankFigures(NamedTuple):
    """One rank's figures for the steps that its readings have reached. Sensors are named by host and id."""

    step_s: float  # the median of its latest steps, reached or not
    seconds: Floats
    tokens: Floats
    joules: dict[tuple[str, str], Floats]  # NaN for a step with a gap in its readings
    total_j: dict[tuple[str, str], Floats]  # NaN while the gaps so far matter to it
    gpus: set[tuple[str, str]]


class StepMeter:
    """One rank's meter, from the start of training until `close`. It never waits for the GPU between steps.

    It joins the recording that the process runs under, or else starts one in `folder`, which all ranks share.
    """

    _latest: ClassVar["StepMeter | None"] = None

    def __init__(self, folder: str | os.PathLike[str], devices: Devices) -> None:
        if StepMeter._latest:  # still open if its run was interrupted, as in a notebook
            StepMeter._latest.close()
        self._whole = ExitStack()  # holds the recording, and the region of all training
        self._part = ExitStack()  # holds the region of the current step or pause
        self._waiting: list[_Step] = []  # those that no figures have covered yet
        self._steps, self._next_exchange, self._warned = 0, 0, False  # the first two count steps
        self._live: LiveEnergy | None = None
        self.path: Path | None = None
        try:
            if regions.stores:
                self.path = journal.recording_of(Path(regions.stores[-1].folder))
            else:
                self.path = self._whole.enter_context(record(f"{os.fspath(folder)}/", devices=devices)).path
            self._live = LiveEnergy(self.path, time.time_ns())
            self._live.update()
            if self._live.notes.get("host") != os.uname().nodename:
                raise TracemergeError(f"{self.path} is another host's. Start `tracemerge record` on every host.")
        except TracemergeError as problem:
            self._give_up(problem)
        self._whole.enter_context(regions.region("train"))
        self._since_ns: int | None = None  # when the time that counts for the current step began
        self._in_step = False
        StepMeter._latest = self
        atexit.register(self.close)  # not every trainer tells its callbacks of an exception

    def begin_step(self) -> None:
        self._mark("step")
        self._in_step = True
        self._since_ns = self._since_ns or time.time_ns()

    def end_step(self, tokens: float) -> None:
        """Close a step. `tokens` is this rank's part of all ranks' tokens, or NaN."""
        self._part.close()
        now_ns = time.time_ns()
        if self._in_step:  # a step that a pause cut in two would lower the means
            self._waiting.append(_Step(self._since_ns or now_ns, now_ns, tokens))
        self._since_ns, self._in_step = now_ns, False
        self._steps += 1
        if self._steps == 1:  # only now does the model surely hold memory
            self._note_own_gpus()

    def pause(self, name: str) -> None:
        """Begin a region that is no part of any step. It lasts until `resume`, another pause or the next step."""
        self._finish_work()
        self._mark(name)
        self._since_ns, self._in_step = None, False

    def resume(self) -> None:
        _wait_for_gpus()
        self._part.close()
        self._since_ns = time.time_ns()

    def metrics(self, last: bool = False) -> dict[str, float]:
        """Give the whole job's figures for the steps since the previous figures, or nothing if it is too early.

        All ranks must call this after the same steps. They exchange figures about once a second at most.
        The `last` call waits for the readings of every step.
        """
        if not self._waiting or (self._steps < self._next_exchange and not last):
            return {}
        if last:
            self._finish_work()
            self._note_own_gpus()  # again, since the sampler notes what the environment says of a rank
        ranks = _from_all_ranks(self._own_figures(last))
        count = min(len(rank.seconds) for rank in ranks)
        seconds = ranks[0].seconds[:count]
        ready = count and (last or seconds.sum() >= _LEAST_S)
        # All ranks go by the first one's times, so that they agree on the step of the next exchange.
        pause_s = _LEAST_S if ready else _LEAST_S / 2
        self._next_exchange = self._steps + math.ceil(pause_s / max(ranks[0].step_s, 1e-4))
        if not ready:
            return {}
        if self._live:
            self._live.forget(self._waiting[count - 1].end_ns)
        del self._waiting[:count]
        if not all(rank.joules for rank in ranks):
            return {}
        # Ranks that share a sensor count it once.
        joules = sum({key: own[:count] for rank in ranks for key, own in rank.joules.items()}.values(), np.zeros(1))
        totals = {key: own[count - 1] for rank in ranks for key, own in rank.total_j.items()}
        known = np.isfinite(joules)
        if not known.all() and not self._warned:
            self._warned = True
            message = "Some steps have no sound readings. The means leave them out, and energy/total_j is withheld."
            warnings.warn(f"tracemerge: {message} Merge {self.path} to see why.", stacklevel=2)
        gpus = set().union(*(rank.gpus for rank in ranks))
        figures = {"total_j": sum(totals.values()), "gpus": len(gpus)} if known.any() else {}
        if seconds[known].sum() >= _LEAST_S:
            energy_j, tokens = joules[known].sum(), sum(rank.tokens[:count][known].sum() for rank in ranks)
            figures |= {"step_j": energy_j / known.sum(), "power_w": energy_j / seconds[known].sum()}
            figures["steps"] = known.sum()
            if tokens > 0:
                figures["token_j"] = energy_j / tokens
        return {f"energy/{name}": float(value) for name, value in figures.items() if not math.isnan(value)}

    def close(self) -> None:
        atexit.unregister(self.close)
        self._part.close()
        try:
            self._whole.close()
        except TracemergeError as problem:  # the trainer has its model still to save
            warnings.warn(f"tracemerge: {problem}", stacklevel=2)

    def _mark(self, name: str) -> None:
        self._part.close()
        self._part.enter_context(regions.region(name))

    def _finish_work(self) -> None:
        """Wait for the GPU, and extend the latest step over the work that it had left in the queue."""
        _wait_for_gpus()
        if self._waiting and self._waiting[-1].end_ns == self._since_ns and not self._in_step:
            self._since_ns = time.time_ns()
            self._waiting[-1] = self._waiting[-1]._replace(end_ns=self._since_ns)

    def _note_own_gpus(self) -> None:
        """Count only this rank's GPUs, and tell the recording of them, since a container hides pids from the driver."""
        self._update()
        if not (self._live and self.path):
            return
        try:
            self._live.gpus = _own_gpus(self._live.notes.get("devices", {}))
        except TracemergeError as problem:
            self._give_up(problem)
            return
        pid = str(os.getpid())
        with suppress(OSError), closing(journal.Writer(self.path)) as writer:  # another user may be recording
            writer.note(pids={gpu: {pid: True} for gpu in self._live.gpus})
            writer.note(processes={pid: {"own": True, "started": True}})
            if (rank := _rank()) is not None:
                writer.note(processes={pid: {"rank": rank}})

    def _update(self, until_ns: int = 0) -> None:
        try:
            if self._live:
                self._live.update(until_ns)
        except TracemergeError as problem:
            self._give_up(problem)

    def _give_up(self, problem: TracemergeError) -> None:
        """Stop measuring. The rank still takes part in the exchanges, for which the others wait."""
        self._live = None
        warnings.warn(f"tracemerge: training goes on, but no energy is logged. {problem}", stacklevel=3)

    def _own_figures(self, last: bool) -> _RankFigures:
        """Compute this rank's figures for the waiting steps that the readings of every running sensor reach."""
        self._update(self._waiting[-1].end_ns if last else 0)
        times = np.array([step[:2] for step in self._waiting], np.int64)
        seconds, live, host = np.diff(times)[:, 0] / 1e9, self._live, os.uname().nodename
        reached_ns = live.known_until_ns() if live and not last else times[-1, 1]
        count = int(np.searchsorted(times[:, 1], reached_ns, "right"))
        tokens = np.array([step.tokens for step in self._waiting[:count]], float)
        own = _RankFigures(float(np.median(seconds[-9:])), seconds[:count], tokens, {}, {}, set())
        if live is None:
            return own
        for sensor, gpus in live.sensors.items():
            joules, gap_s = live.joules_until(sensor, times[:count])
            own.joules[host, sensor] = np.where(np.diff(gap_s) > 0, np.nan, np.diff(joules))[:, 0]
            own.total_j[host, sensor] = np.where(live.is_whole(gap_s, times[:count]), joules, np.nan)[:, 1]
            own.gpus.update((host, gpu) for gpu in gpus)
        return own


def _rank() -> int | None:
    return distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else None


def _from_all_ranks(own: _RankFigures) -> list[_RankFigures]:
    """Exchange figures with all ranks, each of which must make this call."""
    if _rank() is None:
        return [own]
    values = [own] * distributed.get_world_size()
    distributed.all_gather_object(values, own)
    return values


def _used_gpus() -> list[int]:
    """List PyTorch's numbers of the GPUs on which this process holds memory."""
    if not torch.cuda.is_initialized():
        return []
    return [gpu for gpu in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(gpu)]


def _wait_for_gpus() -> None:
    for gpu in _used_gpus():
        torch.cuda.synchronize(gpu)


def _own_gpus(recorded: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Pick from a journal's devices those on which this process holds memory, or failing that those that it sees."""
    gpus, used = [Gpu.from_notes(notes) for notes in recorded.values()], list[Gpu]()
    for held in map(torch.cuda.get_device_properties, _used_gpus()):
        uuid, bus = canonical_uuid(str(getattr(held, "uuid", ""))), None
        if hasattr(held, "pci_bus_id"):
            bus = canonical_bus(f"{held.pci_domain_id:x}:{held.pci_bus_id:02x}:{held.pci_device_id:02x}.0")
        found = [gpu for gpu in gpus if {gpu.uuid, gpu.pci_bus_id} & ({uuid, bus} - {None})]
        if bus and gpus and not found:
            raise TracemergeError(f"This rank uses the GPU at {bus}, which is not recorded. Record all GPUs.")
        used += found
    return [gpu.id for gpu in used or selection.visible(sorted(gpus, key=lambda gpu: gpu.index), os.environ)]
