"""Work that runs at once on several streams of a GPU, and so may slow the rest down."""

from functools import cached_property

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import Flags, Floats


class Overlaps:
    """Some of the schedule's work, cut into the slices of time between any of its starts and ends."""

    def __init__(self, events: pd.DataFrame, chosen: Flags) -> None:
        self._chosen = chosen & (events.end_s > events.start_s).to_numpy()
        start, end = events.start_s.to_numpy()[self._chosen], events.end_s.to_numpy()[self._chosen]
        edges, places = np.unique(np.append(start, end), return_inverse=True)
        self._from, self._to = places.reshape(2, -1)
        self._slice_s, self._length_s = np.diff(edges, append=edges[-1:]), end - start
        self._running = np.maximum(self._sum_running(np.ones(len(start))), 1)

    def _sum_running(self, values: Floats) -> Floats:
        """By slice: sum the values of the work that is running."""
        slices = len(self._slice_s)
        return np.cumsum(np.bincount(self._from, values, slices) - np.bincount(self._to, values, slices))

    def _while_running(self, by_slice: Floats, otherwise: Floats) -> Floats:
        """By event: average the slices' values over the time in which its work runs. Others get `otherwise`."""
        integral, means = np.append(0, np.cumsum(by_slice * self._slice_s)), otherwise.astype(float)
        means[self._chosen] = (integral[self._to] - integral[self._from]) / self._length_s
        return means

    def mean_of(self, factor: Floats) -> Floats:
        """Average a factor on durations over all that runs with each piece. That applies if they take turns."""
        return np.maximum(self._while_running(self._sum_running(factor[self._chosen]) / self._running, factor), 0)

    @cached_property
    def own_share(self) -> Floats:
        """Each piece's part of the GPU, if all that run at once have equal parts. Other events have none."""
        return self._while_running(1 / self._running, np.zeros(len(self._chosen)))
