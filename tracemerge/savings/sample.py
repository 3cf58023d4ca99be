"""Choose the stretches of one process's run that stand for all of it: whole steps, where it has or shows any."""

from dataclasses import dataclass, replace

import numpy as np

from tracemerge.model.columns.tables import Floats, Ints, totals_by
from tracemerge.savings import parameters

_MOST_COUNTED = 200_000  # with more launches, only every so many are counted to size the stretches
_TRIED_KERNELS, _UNEVEN = 8, 0.1  # in the search for one that marks steps; how far their spacing may vary


@dataclass(frozen=True)
class Stretches:
    """Intervals of the host's time, in order. Each is simulated from `lead_in_ns` on, to fill the GPU's queue."""

    lead_in_ns: Ints
    start_ns: Ints
    end_ns: Ints
    weight: Floats  # how many stretches each stands for
    cycle_edges_ns: Ints  # where the *cycles* end: the steps, or without several, equal slices of the launches
    is_whole: bool  # they cover the whole run

    def from_empty_queue(self, drained_ns: Ints) -> "Stretches":
        """Shorten each lead-in to begin at the last of these sorted times, at which the queue was empty anyway."""
        last = np.append(0, drained_ns)[np.searchsorted(drained_ns, self.start_ns, "right")]
        follows = self.start_ns == np.append(0, self.end_ns[:-1])
        return replace(self, lead_in_ns=np.where(follows, self.lead_in_ns, np.maximum(self.lead_in_ns, last)))


def choose_stretches(issued_ns: Ints, kernel: Ints, edges_ns: Ints, wanted: int) -> Stretches:
    """Choose about `wanted` launches, given when each was issued and its kernel's number.

    `edges_ns` holds the start of the first step and the end of each. A run with no steps is one step.
    """
    stride = len(issued_ns) // _MOST_COUNTED + 1
    times = np.sort(issued_ns[::stride])

    def launches_between(edges: Ints) -> Ints:
        return np.asarray(np.diff(np.searchsorted(times, edges, "right")) * stride)

    cycle_edges, longest = edges_ns[1:-1], parameters.MOST_LAUNCHES
    if len(edges_ns) == 2:  # one step or none, so look for the program's own
        inside = times[(times >= edges_ns[0]) & (times <= edges_ns[1])]
        cycle_edges = (
            inside[np.arange(1, parameters.SLICES) * len(inside) // parameters.SLICES] if len(inside) else inside
        )
        found = _recognised_steps(issued_ns, kernel)
        edges_ns = np.unique(np.append(edges_ns, found[(found > edges_ns[0]) & (found < edges_ns[1])]))
        if len(edges_ns) == 2 and len(inside) * stride > longest:
            longest = 2 * parameters.FEWEST_LAUNCHES

    # Join short steps and cut long ones, into the stretches from which some are chosen.
    joined = max(round(parameters.FEWEST_LAUNCHES / max(launches_between(edges_ns).mean(), 1)), 1)
    edges_ns = np.unique(np.append(edges_ns[::joined], edges_ns[-1]))
    edges_ns = _cut_long(edges_ns, times, max(longest // stride, 1))
    launches = launches_between(edges_ns)
    count = max(round(wanted / max(launches.mean(), 1)), 2 if wanted >= parameters.SAMPLED_LAUNCHES else 1)
    chosen, weight = _systematic_sample(np.diff(edges_ns), launches, count)

    start, end = edges_ns[chosen], edges_ns[chosen + 1]
    earlier = np.maximum(np.searchsorted(times, start) - parameters.QUEUE_DEPTH // stride - 1, 0)
    lead_in = np.maximum(np.minimum(times[earlier] - 1, start), np.append(0, end[:-1]))
    return Stretches(lead_in, start, end, weight, cycle_edges, is_whole=len(chosen) == len(launches))


def _recognised_steps(issued_ns: Ints, kernel: Ints) -> Ints:
    """Find a rare kernel that comes back at even intervals, and give the times just before its launches."""
    counts = totals_by(kernel, int(kernel.max()) + 1)
    repeated = np.flatnonzero(counts >= 3)
    for candidate in repeated[np.argsort(counts[repeated], kind="stable")][:_TRIED_KERNELS]:
        rows = np.flatnonzero(kernel == candidate)
        short, usual, long = np.quantile(np.diff(rows), [0.2, 0.5, 0.8])
        if long - short <= _UNEVEN * usual and usual * len(rows) >= len(kernel) / 2:
            return np.asarray(issued_ns[rows] - 1)
    return issued_ns[:0]


def _cut_long(edges: Ints, times: Ints, longest: int) -> Ints:
    """Cut each interval that holds more than `longest` of the sorted times into equal parts."""
    first = np.searchsorted(times, edges, "right")
    cuts = [edges]
    for long in np.flatnonzero(np.diff(first) > longest):
        count = first[long + 1] - first[long]
        parts = -(-count // longest)
        cuts.append(times[first[long] + np.arange(1, parts) * count // parts] - 1)
    return np.unique(np.concatenate(cuts))


def _systematic_sample(length_ns: Ints, launches: Ints, count: int) -> tuple[Ints, Floats]:
    """Choose `count` intervals evenly from short to long, each with a chance that grows with its length and launches.

    Returns them in order, with the reciprocals of their chances. A long stall is always chosen, and counts once.
    """
    if count >= 0.8 * len(launches):
        return np.arange(len(launches)), np.ones(len(launches))
    size = length_ns / max(length_ns.sum(), 1) + launches / max(launches.sum(), 1)
    order = np.argsort(size, kind="stable")
    size, sure = size[order], 0  # the `sure` largest have a chance of 1
    while sure < 2 * count and size[-1 - sure] * max(count - sure, 2) >= size[: len(size) - sure].sum():
        sure += 1
        if sure == len(size):
            return np.arange(len(size)), np.ones(len(size))
    rest, drawn = size[: len(size) - sure], max(count - sure, 1)
    picked = np.unique(np.searchsorted(np.cumsum(rest), (np.arange(drawn) + 0.5) / drawn * rest.sum()))
    chosen = order[np.append(picked, np.arange(len(rest), len(size)))]
    weight = np.append(rest.sum() / len(picked) / rest[picked], np.ones(sure))
    return np.sort(chosen), weight[np.argsort(chosen)]
