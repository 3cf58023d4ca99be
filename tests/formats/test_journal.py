import resource
from pathlib import Path

import numpy as np
import pytest

from tracemerge.formats import journal, recording

PATH = Path("power.parquet")


def times():
    with PATH.open("rb") as file:
        return [time for block in journal.blocks(file, {}) for time in block.readings["time"]]


@pytest.fixture
def ends():
    """Five frames of ten readings each, and where each frame ends."""
    PATH.write_bytes(journal.HEAD)
    writer, found = journal.Writer(PATH), []
    for frame in range(5):
        for number in range(10 * frame, 10 * frame + 10):
            writer.add("gpu", "power", number, number / 2)
        writer.flush()
        found.append(PATH.stat().st_size)
    return found


def test_cut_anywhere_it_gives_every_whole_frame(ends):
    whole = PATH.read_bytes()
    for size in range(len(whole) + 1):
        PATH.write_bytes(whole[:size])
        assert times() == [*range(10 * sum(end <= size for end in ends))]


def test_a_damaged_byte_costs_one_frame(ends):
    whole = PATH.read_bytes()
    for at in range(ends[1], ends[2]):
        PATH.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        assert times() == [*range(20), *range(30, 50)]


def test_frames_after_long_damage_are_found_and_blocks_lose_none(ends, monkeypatch):
    monkeypatch.setattr(journal, "BLOCK_READINGS", 15)
    whole = PATH.read_bytes()
    for zeros in range(65_530, 65_545):
        PATH.write_bytes(whole[: ends[1]] + bytes(zeros) + whole[ends[1] :])
        with PATH.open("rb") as file:
            blocks = [rows["value"].to_pylist() for rows in recording.blocks_of(recording.opened(PATH, file))]
        assert blocks == [list(np.arange(first, min(first + 20, 50)) / 2) for first in (0, 20, 40)]


def test_what_did_not_fit_is_written_when_there_is_room_again(ends):
    writer, limits = journal.Writer(PATH), resource.getrlimit(resource.RLIMIT_FSIZE)
    writer.add("cpu", "energy", 50, 1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (ends[-1] + 40, limits[1]))
    try:
        problems = writer.flush(), writer.flush()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert all(problems)
    assert writer.flush() is None
    with PATH.open("rb") as file:
        rows = recording.opened(PATH, file).block(0)
    assert rows["device"].to_pylist() == ["gpu"] * 50 + ["cpu"]


def test_clock_pairs_are_thinned_but_keep_both_sides_of_a_step(monkeypatch):
    steady = np.arange(200) * 500_000_000
    pairs = iter(
        {"realtime": int(time + 10**18 + 10**9 * (n > 64)), "monotonic": int(time), "boottime": int(time)}
        for n, time in enumerate(steady)
    )
    monkeypatch.setattr(journal, "clock_pair", lambda: next(pairs))
    PATH.write_bytes(journal.HEAD)
    writer = journal.Writer(PATH)
    for _ in steady:
        writer.flush()
    with PATH.open("rb") as file:
        kept = [pair["monotonic"] // 500_000_000 for pair in recording.opened(PATH, file).about["clocks"]]
    assert kept == [0, 20, 40, 60, 64, 65, 85, 105, 125, 145, 165, 185, 199]
