"""Simulate the launch queue: infer what waits for what, and find how long a schedule takes once durations change.

The host issues its events one after another. Work begins once it has been issued, the work before it on its stream has
ended, and so has any on another stream that it awaits. The host stops where it waits for the GPU, or the queue is full.
A trace states the times but not these dependencies, so they are inferred from what ended just before something went on.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import NONE, Flags, Floats, Ints, group_ids, take
from tracemerge.savings import parameters

_USUAL_GAP_S = 1.5e-6  # between queued kernels, where the trace has none
_PROMPT_S = 30e-6  # what goes on this soon after some work has ended had been waiting for it
_BACKLOG_S = 1e-3  # a slow call with so much work still ahead of its own found the queue full
_LONGEST_CHAIN = 128  # events that are advanced at once, which is how closely the queue's depth is kept


@dataclass(frozen=True)
class Durations:
    """What a change can change, by event."""

    host_s: Floats  # the host's own time before it
    work_s: Floats
    gap_s: Floats  # on the GPU, between the work that it follows and its own
    waits: Flags  # whether the host still waits there, if it did


class Queue:
    """The dependencies of a schedule's events. `traced` holds the durations with which `replay` gives the trace again.

    `events` has the schedule's columns, with times in seconds that rise through all of it, and its origins' `kind` and
    `name`. After events with `hidden_waits`, the host is taken to have waited if the GPU ran dry before the next.
    """

    def __init__(self, events: pd.DataFrame, hidden_waits: Flags) -> None:
        issued, returned, start, end = (events[f"{at}_s"].to_numpy() for at in ("issued", "returned", "start", "end"))
        self._is_work = is_work = events.queue.to_numpy() != NONE
        self._restarts = events.restarts.to_numpy()
        self._start, self._end, self._rows = start, np.where(is_work, end, -np.inf), np.arange(len(events))
        self._first = np.maximum.accumulate(
            np.where(self._restarts, self._rows, 0)
        )  # the row at which it last restarted
        self._by_end = np.flatnonzero(is_work)[np.argsort(end[is_work], kind="stable")]
        latest_work = np.maximum.accumulate(np.where(is_work, self._rows, 0))
        self._stream = group_ids(self._first, events.queue.to_numpy())[0][latest_work]

        # The GPU is `ready` for a piece of work once the one before it on its stream has ended, and any that it awaits.
        previous = self._previous_on_stream()
        self._awaited = self._awaited_work(previous, issued, events.awaits.to_numpy())
        ready = np.maximum(take(end, previous, -np.inf), take(end, self._awaited, -np.inf))
        call_s = min(_median((returned - issued)[is_work], 0), parameters.LONGEST_CALL_S)
        usual_gap_s = _median((start - ready)[is_work & (returned + _PROMPT_S < ready)], _USUAL_GAP_S)
        latency_s = _median((start - issued)[is_work & (issued > ready) & np.isfinite(ready)], call_s)

        # Work that began late, and was still being launched when the GPU was ready, was held up by the host.
        starved = is_work & (start - ready > 2 * abs(usual_gap_s)) & (returned + latency_s > ready)
        sent = np.where(starved, np.maximum(issued, np.minimum(returned, start) - latency_s), issued)
        sent = np.maximum.accumulate(sent)  # when each launch left the host, which may be late in its call
        self._latency_s = np.where(starved & np.isfinite(ready), start - sent, np.minimum(latency_s, start - sent))
        gap_s = np.where(starved, usual_gap_s, np.maximum(start - ready, start - end))

        # Find when the host went on after each event. Time that it spent blocked is not its own.
        resumed = self._find_waits(events, sent, call_s)
        is_full = (returned - issued > 3 * call_s) & (start[latest_work] - returned > _BACKLOG_S) & ~self.is_wait
        resumed = np.where(is_full, returned - call_s, resumed)
        all_done, following = np.maximum.accumulate(self._end), np.append(sent[1:], np.inf)
        ran_dry = hidden_waits & (all_done > resumed) & (all_done <= following + latency_s)
        self._drains |= ran_dry
        resumed = np.where(ran_dry, np.minimum(all_done, following), resumed)

        host_s = np.where(self._restarts, 0, np.maximum(sent - np.append(0, resumed[:-1]), 0))
        work_s = np.where(is_work, end - start, 0)
        self.traced = Durations(host_s, work_s, np.where(is_work, gap_s, 0), np.ones(len(events), bool))
        self._find_chains(np.cumsum(is_work & (np.diff(issued, prepend=-1) > 0)))

    @property
    def is_wait(self) -> Flags:
        """By event: whether the host waits there for the GPU."""
        return np.asarray(self._drains | (self._waited != NONE))

    def _previous_on_stream(self) -> Ints:
        order = np.flatnonzero(self._is_work)
        order = order[np.argsort(self._stream[order], kind="stable")]
        previous = np.full(len(self._rows), NONE)
        previous[order[1:]] = np.where(np.diff(self._stream[order]) == 0, order[:-1], NONE)
        return previous

    def _last_ended(self, times: Floats) -> Ints:
        """Find the place in the order of ends of the work that had last ended at each time, or NONE."""
        return np.searchsorted(self._end[self._by_end], times, "right") - 1

    def _if_issued(self, work: Ints) -> Ints:
        """Given a row of work for each event, keep it only if it was issued by then, and since the last restart."""
        return np.where((work >= self._first) & (work <= self._rows), work, NONE)

    def _awaited_work(self, previous: Ints, issued: Floats, awaits: Flags) -> Ints:
        """Find the work on another stream that each piece began right after, or else was told to wait for."""
        streams, places = self._stream[self._by_end], np.arange(len(self._by_end))
        before_own = np.maximum.accumulate(np.where(np.diff(streams, prepend=NONE) != 0, places, 0)) - 1
        place = self._last_ended(self._start)
        place = np.where(take(streams, place) == self._stream, take(before_own, place), place)
        other = self._if_issued(take(self._by_end, place))
        other_end = take(self._end, other, -np.inf)
        held_up = (other_end > np.maximum(take(self._end, previous, -np.inf), issued)) & (
            self._start - other_end < _PROMPT_S
        )
        return np.where(self._is_work & (held_up | awaits), other, NONE)

    def _find_waits(self, events: pd.DataFrame, sent: Floats, call_s: float) -> Floats:
        """Find what each wait was for: all work (`_drains`), or one piece (`_waited`). Return when the host went on."""
        issued, returned, end = events.issued_s.to_numpy(), events.returned_s.to_numpy(), self._end
        is_call, all_done = (events.kind == "wait").to_numpy(), np.maximum.accumulate(end)
        last = self._if_issued(take(self._by_end, self._last_ended(returned)))
        # A wait for a CUDA event that did not block may have been for an old event, so it need not drain the queue.
        for_cuda_event = events.name.str.contains("Event").to_numpy(bool)
        self._drains = is_call & (all_done <= returned + parameters.SKEW_S) & ~(for_cuda_event & (all_done < issued))
        self._waited = np.where(is_call & ~self._drains & (take(end, last, -np.inf) > issued), last, NONE)

        # A copy from or to pageable memory blocks until it is nearly done. So does any launch, if launches block.
        is_copy = (events.kind == "copy").to_numpy()
        alone = (np.diff(issued, prepend=-1) > 0) & (np.diff(issued, append=np.inf) > 0)
        is_read = is_copy & events.name.str.contains(r"(?i)DtoH|D2H|DEVICE_?TO_?HOST").to_numpy(bool)
        done = returned >= np.where(is_copy, (self._start + end) / 2, end)
        blocks = self._is_work & alone & done & (is_read | (np.minimum(end, returned) - sent > _PROMPT_S + call_s))
        self._waited = np.where(blocks, self._rows, self._waited)

        released = np.clip(
            np.where(self._drains, all_done, take(end, self._waited, -np.inf)), sent, np.maximum(returned, sent)
        )
        self._waking_s = np.where(self.is_wait, np.clip(returned - released, 0, _PROMPT_S), 0)
        # A wait for work that lies before the sample has nothing to wait for, and must not pass for the host's work.
        for_earlier = is_call & ~self.is_wait & (last == NONE)
        return np.asarray(np.where(for_earlier, returned, released + self._waking_s))

    def _find_chains(self, launches: Ints) -> None:
        """Cut the events into *chains*: neighbours on one stream, of which only the first and last depend on others.

        A chain's times are running sums, so only the chains, and not the events, need a loop in Python.
        """
        begins = self._restarts | (self._awaited != NONE) | (self._rows % _LONGEST_CHAIN == 0)
        begins[1:] |= (np.diff(self._stream) != 0) | self.is_wait[:-1]
        needed = np.concatenate([self._awaited, self._waited])
        begins[needed[(needed != NONE) & (needed < len(begins) - 1)] + 1] = True
        self._chain, self._begins = np.cumsum(begins) - 1, np.flatnonzero(begins)
        self._grouper = pd.Series(pd.Categorical.from_codes(self._chain, pd.RangeIndex(len(self._begins))))
        self._lasts = lasts = np.append(self._begins[1:], len(begins)) - 1
        # The chain that must have ended for the queue to have room for this one.
        room = np.searchsorted(launches[lasts], launches[self._begins] - parameters.QUEUE_DEPTH, "right") - 1
        columns = (
            self._restarts[self._begins],
            self._stream[self._begins],
            room,
            take(self._chain, self._awaited[self._begins]),
            self._drains[lasts],
            take(self._chain, self._waited[lasts]),
        )
        self._chains = list(zip(*(column.tolist() for column in columns), strict=True))

    def replay(self, durations: Durations) -> Floats:
        """Give the time that each event adds to the run with these durations, on the host or on the GPU."""
        host_s = durations.host_s + np.append(0, (self._waking_s * durations.waits)[:-1])
        issued, worked = self._within_chains(host_s), self._within_chains(durations.gap_s + durations.work_s)
        # Where the GPU has to wait for a launch, the chain's work ends this much later than the sum of its durations.
        late = issued + self._latency_s + durations.work_s - worked
        late = (
            pd.Series(np.where(durations.work_s > 0, late, -np.inf))
            .groupby(self._grouper, observed=False)
            .cummax()
            .to_numpy()
        )

        sums = zip(*(values[self._lasts].tolist() for values in (issued, worked, late, durations.waits)), strict=True)
        host_from, gpu_from = (np.array(times)[self._chain] for times in self._advance(sums))
        ends = worked + np.maximum(gpu_from, host_from + late)
        return np.diff(np.maximum.accumulate(np.maximum(ends, host_from + issued)), prepend=0)

    def _within_chains(self, values: Floats) -> Floats:
        """Sum the values from the beginning of each event's chain."""
        total = np.cumsum(values)
        return np.asarray(total - (total - values)[self._begins][self._chain])

    def _advance(self, sums: "zip[tuple[float, float, float, bool]]") -> tuple[list[float], list[float]]:
        """Go through the chains in order, and list when the host and the stream are ready for each."""
        host = all_done = 0.0
        stream_ends = [0.0] * (int(self._stream.max()) + 1)
        chain_ends = [0.0] * (len(self._chains) + 1)  # the extra one answers for NONE
        host_from, gpu_from = [], []
        for chain, (links, own) in enumerate(zip(self._chains, sums, strict=True)):
            restarts, stream, room, awaited, drains, waited = links
            issued_s, worked_s, late_s, waits = own
            host = max(host, all_done if restarts else chain_ends[room])
            ready = max(stream_ends[stream], chain_ends[awaited])
            host_from.append(host)
            gpu_from.append(ready)
            stream_ends[stream] = chain_ends[chain] = end = worked_s + max(ready, host + late_s)
            all_done = max(all_done, end)
            host += issued_s
            if waits:
                host = max(host, all_done if drains else chain_ends[waited])
        return host_from, gpu_from


def _median(values: Floats, otherwise: float) -> float:
    return float(np.median(values)) if len(values) else otherwise
