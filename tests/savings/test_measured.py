"""Advice beside the savings that an H200 measured, once each change was made."""

import pytest

from benchmarks.savings.score import H200, measured_blocks, rows_of


@pytest.fixture(scope="module")
def blocks():
    return measured_blocks(H200)


@pytest.mark.parametrize("program", ["neural_field", "vgg", "shallow_water", "patches"])
def test_the_measured_saving_lies_within_the_bounds(program, blocks):
    rows = list(rows_of(program, blocks[blocks.program.str.endswith(program)], H200))
    assert rows and [row[-1] for row in rows] == ["yes"] * len(rows), rows
