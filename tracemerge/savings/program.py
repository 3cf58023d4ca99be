"""A result's sample of its schedule, made ready for the model and the rules: what each event is, and what recurs."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tracemerge.attribute.kinds import kind_of
from tracemerge.model.columns.tables import NONE, Flags, Floats, Ints, group_ids
from tracemerge.model.result import Result
from tracemerge.savings import parameters
from tracemerge.savings.queue import Queue

_TIMES = ("issued", "returned", "entered", "left", "start", "end")
_FEW_CYCLES = 6  # with fewer, what happens twice recurs. With more, it takes three times


class Program:
    """The sampled events of all processes, one after another. Every array is by event."""

    def __init__(self, result: Result) -> None:
        self.result, self.processes, schedule = result, result.sampled, result.schedule
        self.origins = result.origins.assign(
            operation=_by_name(result.origins, "operation"), precision=_by_name(result.origins, "precision")
        )
        # By origin: its regions, its module, and its regions and operators together.
        self.paths, self.modules = self.origins.path.tolist(), self.origins.modules.tolist()
        self.contexts = [path + labels for path, labels in zip(self.paths, self.origins.operators, strict=True)]
        self.origin = _rows_in(self.origins, schedule, "origin")
        self.process = _rows_in(self.processes, schedule, "pid")
        self.is_work = schedule.queue.to_numpy() != NONE
        self.steps = int((~result.steps.skipped).sum())
        # Figures are for one step, or else for the run.
        self.weight = schedule.weight.to_numpy() / max(self.steps, 1)
        self.events = schedule.assign(
            **_in_seconds(schedule), kind=self.categories("kind"), name=self.categories("name")
        )
        self.hides_waits: Flags = ~self.processes.shows_waits.to_numpy()[self.process]
        self.queue = Queue(self.events, self.hides_waits)
        self.work_s = self.queue.traced.work_s

    def categories(self, column: str) -> pd.Categorical:
        """Look up a text column of the origins for each event, as a categorical."""
        codes, names = pd.factorize(self.origins[column])
        return pd.Categorical.from_codes(codes[self.origin], names)

    def column(self, name: str) -> NDArray[Any]:
        """Look up a column of the origins for each event."""
        return np.asarray(self.origins[name].to_numpy()[self.origin])

    def among(self, column: str, *values: str) -> Flags:
        """Flag the events whose origin has one of these values in a column."""
        return np.asarray(self.origins[column].isin(values).to_numpy()[self.origin])

    def named(self, pattern: str) -> Flags:
        """Flag the events whose full name contains a match of a regular expression."""
        codes, names = self._full_names
        return np.asarray(names.str.contains(pattern), bool)[codes]

    def inside(self, pattern: str) -> Flags:
        """Flag the events that lie in a region or operator whose name contains a match of a regular expression."""
        codes, names = self._contexts
        return np.asarray(names.str.contains(pattern), bool)[codes]

    @cached_property
    def _full_names(self) -> tuple[Ints, pd.Index]:
        codes, names = pd.factorize(self.origins.full_name)
        return codes[self.origin], names

    @cached_property
    def _contexts(self) -> tuple[Ints, pd.Index]:
        codes, names = pd.factorize(pd.Index(["\n".join(names) for names in self.contexts]))
        return codes[self.origin], names

    def total(self, values: NDArray[Any], where: Flags | bool = True) -> float:
        """Sum some events' values, for one step of an average process, or else for its run."""
        return float(self.weight @ (values * where)) / self.processes_at_once

    @cached_property
    def processes_at_once(self) -> int:
        """How many of the sampled processes ran side by side."""
        first = self.processes.iloc[0]
        return int(((self.processes.start_ns <= first.end_ns) & (self.processes.end_ns >= first.start_ns)).sum())

    def host_s(self, overhead: float = 1, queue: Queue | None = None) -> Floats:
        """Give the host's own time before each event, less the profiler's estimated overhead times `overhead`."""
        traced_s = (queue or self.queue).traced.host_s
        overhead_s = np.minimum(self.events.overhead_ns.to_numpy() / 1e9, parameters.MOST_OVERHEAD * traced_s)
        return np.asarray(traced_s - overhead * overhead_s)

    @cached_property
    def elapsed_s(self) -> Floats:
        """The time that each event would have added to the run without the profiler."""
        return self.queue.replay(replace(self.queue.traced, host_s=self.host_s()))

    @cached_property
    def starved_s(self) -> Floats:
        """The part of that in which the GPU had nothing to do."""
        return np.asarray(np.maximum(self.elapsed_s - self.work_s - self.queue.traced.gap_s, 0))

    @cached_property
    def busy_share(self) -> float:
        return 1 - self.total(self.starved_s) / self.total(self.elapsed_s)

    @cached_property
    def other_queue(self) -> Queue | None:
        """The opposite guess to `queue`'s about waits that the trace does not show, or None if there is no doubt.

        A process that is never seen to wait, and yet falls silent with much work queued, may wait by other means.
        """
        if self.hides_waits.any():
            return Queue(self.events, np.zeros(len(self.is_work), bool))
        waits = np.bincount(self.process, self.queue.is_wait & self.recurs)[self.process] > 0
        backlog_s = np.maximum.accumulate(self.events.end_s.to_numpy()) - self.events.issued_s.to_numpy()
        doubted = ~waits & (backlog_s > parameters.LONG_NS / 1e9)
        return Queue(self.events, doubted) if doubted.any() else None

    @cached_property
    def uses_pytorch(self) -> bool:
        return bool((self.named("at::native") | self.inside("aten::")).any())

    @cached_property
    def is_neural_network(self) -> bool:
        """Whether the program has a framework and batches, unlike a simulation."""
        return self.uses_pytorch or bool(self.among("family", "attention", "normalization", "optimizer").any())

    @cached_property
    def recurs(self) -> Flags:
        """Whether events of this name come in several steps. In a run of one step, that step is what recurs."""
        return (
            self._recurring(np.ones(len(self.weight)), self._full_names[0]) > 0 if self.steps != 1 else self.weight > 0
        )

    @cached_property
    def recurring_host_s(self) -> Floats:
        """The host's time before each event, capped at what recurs between those two kernels, as a first call's is."""
        name, rows = self._full_names[0], np.arange(len(self.is_work))
        previous_work = np.append(NONE, np.maximum.accumulate(np.where(self.is_work, rows, NONE))[:-1])
        # What comes before a process's first launch follows, in every later step, its last.
        last_work = np.zeros(len(self.processes), int)
        np.maximum.at(last_work, self.process, rows * self.is_work)
        is_first = previous_work < np.searchsorted(self.process, self.process)
        previous_work[is_first] = last_work[self.process[is_first]]
        return self._recurring(self.host_s(), group_ids(name, name[previous_work])[0])

    def _recurring(self, values: Floats, group: Ints) -> Floats:
        """Cap each value at the largest that its group reaches in several cycles, which are steps if there are any."""
        cycle, stands_for = self.events.cycle.to_numpy(), self.events.weight.to_numpy()
        group = group_ids(self.process, group)[0]
        cell, first = group_ids(group, cycle)
        largest, count = np.zeros(len(first)), np.zeros(len(first))
        np.maximum.at(largest, cell, values * (stands_for > 0))
        np.maximum.at(count, cell, stands_for)
        # Go through each group's cycles from the largest value down, until enough cycles are counted.
        order = np.lexsort((-largest, group[first]))
        owner, counted = group[first][order], np.cumsum(count[order])
        counted -= (counted - count[order])[np.searchsorted(owner, owner)]
        often = counted >= (2 if 1 < self.steps < _FEW_CYCLES else 3) - 1e-9
        limit = np.zeros(len(values))
        np.maximum.at(limit, owner[often], largest[order][often])
        return np.minimum(values, limit[group])

    def launching_s(self, factor: Floats) -> Floats:
        """Give the part of the host's time before each event that lies inside operators, without the profiler.

        That is the start of the event's own operator and the end of the previous event's, each times its `factor`.
        """
        entered, issued, left = (self.events[f"{at}_s"].to_numpy() for at in ("entered", "issued", "left"))
        gap_s = self.queue.traced.host_s
        before_s = np.minimum(issued - entered, gap_s)
        after_s = np.clip(np.append(0, left[:-1]) - (issued - gap_s), 0, gap_s - before_s)
        # The profiler's overhead lies in those operators, and not in the code between them.
        own = 1 - np.minimum((gap_s - self.host_s()) / np.maximum(before_s + after_s, 1e-12), parameters.MOST_OVERHEAD)
        return np.asarray(own * (before_s * factor + after_s * np.append(0, factor[:-1])))


def _by_name(origins: pd.DataFrame, column: str) -> "pd.Series[str]":
    """Give the origins of work their kind of operation or their precision."""
    names = origins.full_name.where(origins.family != "", "")
    return names.map({name: kind_of(name, column) if name else "" for name in names.unique()})


def _rows_in(table: pd.DataFrame, schedule: pd.DataFrame, key: str) -> Ints:
    """Look up each event's row in a table whose key is the host and one more column."""
    hosts = pd.factorize(pd.concat([table.host, schedule.host]))[0]
    ids = group_ids(hosts, np.append(table[key], schedule[key]))[0]
    return ids[len(table) :]  # the table's rows come first and are distinct, so each is its own number


def _in_seconds(schedule: pd.DataFrame) -> dict[str, Floats]:
    """Lay the sample's parts, which its restarts divide, a second apart, so that times rise through all of it."""
    restarts, issued = schedule.restarts.to_numpy(), schedule.issued_ns.to_numpy()
    part, firsts = np.cumsum(restarts) - 1, np.flatnonzero(restarts)
    lengths = np.maximum.reduceat(schedule[["end_ns", "returned_ns"]].to_numpy().max(axis=1), firsts) - issued[firsts]
    shift = (np.cumsum(lengths + 10**9) - lengths - issued[firsts])[part]
    return {f"{at}_s": (schedule[f"{at}_ns"].to_numpy() + shift) / 1e9 for at in _TIMES}
