"""Model a sensor as a linear filter: a delay, a first-order lag and an averaging window."""

from dataclasses import dataclass, replace
from functools import cached_property, reduce
from math import exp, hypot, sqrt
from operator import add
from typing import Any

import numpy as np
from scipy import sparse

from tracemerge.model.columns.blocks import by_block, sum_blocks
from tracemerge.model.columns.intervals import cut, expand
from tracemerge.model.columns.tables import Floats, Ints
from tracemerge.response.signal import Signal

_LAGS_REMEMBERED = 9  # what lies further back weighs 0.01%
_POINT_S = 1e-4  # stands for no smoothing at all


@dataclass(frozen=True)
class Response:
    delay_s: float = 0
    lag_s: float = 0
    window_s: float = 0
    delay_sd_s: float = 7e-4  # how well the delay is known
    shape_sd: float = 0.05  # and, relatively, the lag and the window
    origin: str = "assumed"  # measured, published, calibrated or assumed
    grid_s: float = 0  # readings have an unknown age of up to this, which the window and the delay allow for
    sharp: "Response | None" = None  # the response without that allowance
    shows_edges: bool = False  # it smooths so little that the steps between calls give its delay

    @property
    def memory_s(self) -> float:
        """How long work stays visible."""
        return self.window_s + 5 * self.lag_s

    def vary(self, delays: float, shapes: float) -> "Response":
        """Move the delay and the smoothing by so many of their standard deviations."""
        delay_s, factor = self.delay_s + delays * self.delay_sd_s, exp(shapes * self.shape_sd)
        return replace(self, delay_s=delay_s, lag_s=self.lag_s * factor, window_s=self.window_s * factor)

    def with_delay(self, seconds: float) -> "Response":
        return replace(self, delay_s=self.delay_s + seconds, sharp=self.sharp and self.sharp.with_delay(seconds))

    def smooth(self, rows: Floats, step_s: float) -> Floats:
        """Apply the lag and the window, but not the delay, to the means of equal steps. A row stands for its middle.

        This approximates SensorFilter at every step at once, for searches over all offsets between two clocks.
        """
        if self.lag_s:  # by doubling, since scipy.signal takes long to import
            keep, reach = exp(-step_s / self.lag_s), 1
            rows = rows * ((1 - keep) / 2)
            rows[1:] += rows[:-1].copy()
            while keep**reach > 1e-6 and reach < len(rows):
                rows[reach:] += keep**reach * rows[:-reach]
                reach *= 2
        if (width := round(self.window_s / step_s)) > 1:
            rows = (np.cumsum(rows, axis=0) - rows / 2) / width
            rows[width:] -= rows[:-width].copy()
        return rows

    def with_unknown_age(self, grid_s: float) -> "Response":
        """Allow for readings of unknown age, up to `grid_s`: on average, that is one more window."""
        window = hypot(self.window_s, grid_s)
        delay = self.delay_s + (self.window_s + grid_s - window) / 2
        delay_sd = hypot(self.delay_sd_s, grid_s / sqrt(12))
        return replace(self, delay_s=delay, window_s=window, delay_sd_s=delay_sd, grid_s=grid_s, sharp=self)


class SensorFilter:
    """Computes exactly what intervals of constant power add to a signal's readings.

    Time is cut into bins where readings open and close. Intervals map to bins and bins to readings, both sparsely.
    """

    def __init__(self, signal: Signal, response: Response) -> None:
        self.closes = signal.times - response.delay_s
        self.opens = self.closes - response.window_s if signal.opens is None else signal.opens - response.delay_s
        self._windowed = bool(np.all(self.closes - self.opens > _POINT_S))
        self._lag = response.lag_s if self._windowed else max(response.lag_s, _POINT_S)

    @cached_property
    def _edges(self) -> Floats:
        marks = np.union1d(self.opens, self.closes) if self._windowed else self.closes
        return np.concatenate([[marks[0] - _LAGS_REMEMBERED * self._lag - _POINT_S], marks])

    def cell_edges(self) -> Floats:
        """Cut true time into consecutive cells, one for each reading: the time that it says most about."""
        if np.array_equal(self.opens[1:], self.closes[:-1]):
            return np.concatenate([self.opens[:1], self.closes]) - self._lag
        first, last = self.closes[0], self.closes[-1]
        centres = (self.opens + self.closes) / 2 - self._lag
        return np.concatenate([[first], np.clip((centres[1:] + centres[:-1]) / 2, first, last), [last]])

    def _band(self, since: Floats, until: Floats) -> tuple[Ints, Ints]:
        """List (reading, bin) for the bins that end after `since` and by `until`."""
        first = np.searchsorted(self._edges[1:], since, "right")
        return expand(first, np.searchsorted(self._edges[1:], until, "right") - first)

    def _matrix(self, values: Floats, band: tuple[Ints, Ints]) -> sparse.csr_array:
        firsts = np.searchsorted(band[0], np.arange(len(self.closes) + 1))
        at = band[1].astype(np.int32), firsts.astype(np.int32)  # products keep the width of these
        return sparse.csr_array((values, *at), shape=(len(self.closes), len(self._edges) - 1))

    def _decay(self, times: Floats) -> sparse.csr_array:
        rows, bins = band = self._band(times - _LAGS_REMEMBERED * self._lag, times)
        return self._matrix(np.exp((self._edges[bins + 1] - times[rows]) / self._lag), band)

    @cached_property
    def _from_bins(self) -> list[sparse.csr_array]:
        """The matrices that give readings from each bin's occupied time, and from what it leaves in the lag."""
        if not self._windowed:
            return [self._decay(self.closes)]
        per_second, band = 1 / (self.closes - self.opens), self._band(self.opens, self.closes)
        mean = self._matrix(per_second[band[0]], band)
        if not self._lag:
            return [mean]
        # The mean of a lagged signal is the input's mean, less what the lag has yet to release.
        held = sparse.diags_array(per_second * self._lag) @ (self._decay(self.opens) - self._decay(self.closes))
        return [mean, sparse.csr_array(held)]

    def design(self, start: Floats, end: Floats, column: Ints, columns: int) -> sparse.csr_array:
        """Build the matrix of what one watt in each column's intervals adds to each reading."""
        shape = len(self._edges) - 1, columns

        def block(start: Floats, end: Floats, column: Ints) -> sparse.coo_array:
            rows, bins, terms = self._pieces(start, end)
            at = bins.astype(np.int32), column.take(rows).astype(np.int32)
            readings = self._to_readings([sparse.csr_array((values, at), shape=shape) for values in terms])
            return sparse.coo_array(readings)

        parts = list(by_block(block, start, end, column))
        values, rows, own = (np.concatenate([getattr(part, name) for part in parts]) for name in ("data", "row", "col"))
        return sparse.csr_array((values, (rows, own)), shape=(len(self.closes), columns))

    def dense(self, start: Floats, end: Floats, column: Ints, columns: int) -> Floats:
        """Build `design` for a few columns, where sparse matrices would cost more than they save."""
        shape = len(self._from_bins), len(self._edges) - 1, columns

        def block(start: Floats, end: Floats, column: Ints) -> Floats:
            rows, bins, terms = self._pieces(start, end)
            cells = bins * columns + column.take(rows)
            return np.array([np.bincount(cells, one, shape[1] * columns) for one in terms])

        return np.asarray(self._to_readings(sum_blocks(block, start, end, column).reshape(shape)))

    def readings(self, start: Floats, end: Floats, watts: Floats, column: Ints | None = None) -> Floats:
        """Compute the readings that intervals give. `watts` is by interval, or by each one's `column`."""
        bin_count = len(self._edges) - 1

        def block(start: Floats, end: Floats, column: Ints) -> Floats:
            rows, bins, terms = self._pieces(start, end)
            piece_w = watts.take(column.take(rows))
            return np.array([np.bincount(bins, one * piece_w, bin_count) for one in terms])

        column = np.arange(len(start)) if column is None else column
        return np.asarray(self._to_readings(sum_blocks(block, start, end, column)))

    def _to_readings(self, by_bin: Any) -> Any:
        return reduce(add, (weights @ values for weights, values in zip(self._from_bins, by_bin, strict=True)))

    def _pieces(self, start: Floats, end: Floats) -> tuple[Ints, Ints, list[Floats]]:
        """Give each piece's interval and bin, and what it adds to the bin for each of `_from_bins`."""
        rows, bins, since, until = cut(start, end, self._edges)
        terms = [until - since] if self._windowed else []
        if self._lag:
            # What a piece leaves in the lag, and how far that has faded by its bin's end. All is done in place.
            since -= until
            until -= self._edges[1:].take(bins)
            left, faded = np.expm1(since / self._lag, out=since), np.exp(until / self._lag, out=until)
            left *= faded
            terms.append(np.negative(left, out=left))
        return rows, bins, terms
