import numpy as np
import pytest

from tracemerge.export.perfetto.packets import arrange_lanes


@pytest.mark.parametrize("seed", range(30))
def test_only_slices_that_cross_leave_the_first_lane_and_no_lane_has_a_crossing(seed):
    rng = np.random.default_rng(seed)
    start = rng.integers(0, 10 + seed * 20, 150)
    end = start + rng.geometric(rng.uniform(0.02, 0.5), 150)
    order, lane = arrange_lanes(start, end)
    assert sorted(order) == list(range(150))
    start, end = start[order], end[order]
    crosses = (start[:, None] < start) & (start < end[:, None]) & (end[:, None] < end)
    assert not (crosses & (lane[:, None] == lane)).any()
    assert ((lane > 0) == crosses.any(axis=0)).all()


def test_a_staircase_needs_few_lanes():
    start = np.arange(100_000) * 10
    assert arrange_lanes(start, start + 25)[1].max() == 3
