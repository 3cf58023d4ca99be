"""Build the design matrix: what one unit of each unknown adds to each reading."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from tracemerge.attribute.fit import parameters
from tracemerge.attribute.fit.classes import Columns, Load
from tracemerge.model.columns.blocks import map_blocks
from tracemerge.model.columns.tables import NONE, Floats, Ints, take
from tracemerge.response import SensorFilter

# Power is not level within a call: it often falls as the last blocks finish. A fit that ignored this would charge it to
# the neighbouring kernels, in every period of a periodic program. So a column's calls share three *shapes*: a linear,
# a quadratic and a cubic polynomial over the call's four quarters. Each sums to zero, and so adds no energy.
_SHAPES = np.array([[-1.5, -0.5, 0.5, 1.5], [1, -1, -1, 1], [-0.5, 1.5, -1.5, 0.5]]).T


@dataclass(frozen=True)
class Design:
    """When each of the fit's coefficients acts, from which its matrix is built for any response of the sensor.

    The coefficients are each column's watts, and then the size of each shape, in standard deviations.
    """

    columns: Columns
    calls: tuple[Floats, Floats, Ints]  # start, end, column
    quarters: tuple[Floats, Floats, Ints]  # start, end, row of `shapes`
    shapes: Floats  # each shape's watts in each quarter

    def matrix(self, sensor: SensorFilter) -> sparse.csr_array:
        """Build the matrix of readings by coefficients."""
        level = sensor.design(*self.calls, self.columns.count)
        if not self.shapes.size:
            return level
        shaped = sensor.design(*self.quarters, len(self.shapes)) @ sparse.csr_array(self.shapes)
        return sparse.csr_array(sparse.hstack([level, shaped], format="csr"))

    def dense(self, sensor: SensorFilter) -> Floats:
        """Build `matrix` as a dense array, which suits few columns, with a last column of ones for the idle power."""
        shaped = sensor.dense(*self.quarters, len(self.shapes)) @ self.shapes
        return np.column_stack([sensor.dense(*self.calls, self.columns.count), shaped, np.ones(len(shaped))])

    def readings(self, sensor: SensorFilter, coefficients: Floats) -> Floats:
        """Compute `matrix(sensor) @ coefficients` without the matrix."""
        shape_w = self.shapes @ coefficients[self.columns.count :]
        level = sensor.readings(*self.calls[:2], coefficients, self.calls[2])
        return level + sensor.readings(*self.quarters[:2], shape_w, self.quarters[2])


def build_design(load: Load, columns: Columns, scale: float, most_shaped: int) -> Design:
    """Map calls to columns, and give shapes to the `most_shaped` columns with the most time."""
    column = take(columns.of_class.astype(np.int16), load.class_id)
    shortest, longest = parameters.SHAPED_CALL_S
    can_shape = map_blocks(
        lambda start, end: (end - start >= shortest) & (end - start <= longest), load.start, load.end
    )
    rows = np.flatnonzero(can_shape & load.are_calls)
    time = np.bincount(column[rows], load.end[rows] - load.start[rows], columns.count)
    chosen = np.argsort(-time, kind="stable")[: min(most_shaped, np.count_nonzero(time))]
    number = np.full(columns.count, NONE)  # by column: its place among the chosen
    number[chosen] = np.arange(len(chosen))
    rows = rows[number[column[rows]] != NONE]
    edges = load.start[rows, None] + (load.end[rows] - load.start[rows])[:, None] * np.linspace(0, 1, 5)
    quarters = edges[:, :-1].ravel(), edges[:, 1:].ravel(), (number[column[rows], None] * 4 + np.arange(4)).ravel()
    shapes = np.kron(np.eye(len(chosen)), _SHAPES * parameters.SHAPE_SD_W * scale)
    return Design(columns, (load.start, load.end, column), quarters, shapes)


def drift_knots(times: Floats, load: Load, period_s: float) -> sparse.csr_array:
    """Build the matrix that interpolates drift to these times, from knots spread evenly over the load."""
    first, length = load.start[0], max(float(load.busy[1][-1] - load.start[0]), 1e-9)
    steps = int(np.clip(length / max(parameters.KNOT_S, parameters.KNOT_READINGS * period_s), 1, parameters.MOST_KNOTS))
    position = np.clip((times - first) / length, 0, 1) * steps
    left = np.minimum(position.astype(np.int32), steps - 1)
    weights, at = np.column_stack([left + 1 - position, position - left]), np.column_stack([left, left + 1])
    return sparse.csr_array(
        (weights.ravel(), at.ravel(), np.arange(len(times) + 1, dtype=np.int32) * 2), (len(times), steps + 1)
    )
