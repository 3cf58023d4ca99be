"""Advice beside the savings that an H200 measured, once each change was made."""

import pytest

import tracemerge
from benchmarks.savings.score import H200, measured_blocks, rows_of
from tests.support import codes


@pytest.fixture(scope="module")
def blocks():
    return measured_blocks(H200)


@pytest.mark.parametrize("program", ["neural_field", "vgg", "shallow_water", "patches"])
def test_the_measured_saving_lies_within_the_bounds(program, blocks):
    rows = list(rows_of(program, blocks[blocks.program.str.endswith(program)], H200))
    assert rows and [row[-1] for row in rows] == ["yes"] * len(rows), rows


def test_a_steady_trace_keeps_its_clock_although_the_next_programs_swings_fit_it_too():
    result = tracemerge.merge(H200 / "neural_field.pt.trace.json.xz", H200 / "power.parquet", step="ProfilerStep#*")
    (step,) = result.per_unit.itertuples()
    assert "clock_doubt" not in codes(result) and 47 < step.low_j < step.high_j < 53
