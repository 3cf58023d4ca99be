import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tracemerge
from tests.support import DEMO, FIXTURES, codes
from tests.support.files import write_recording
from tests.support.reading import read, series
from tracemerge.formats import journal, marks, recording
from tracemerge.readers.files import newer_recordings
from tracemerge.recorder.packing import pack

RECORDING, JOURNAL = FIXTURES / "formats" / "recording-1.parquet", FIXTURES / "formats" / "journal-1.parquet"


def test_a_recording_with_only_the_first_keys():
    found = read(DEMO[1])
    assert [sensor.id for sensor in found.sensors] == [found.devices[0].uuid]
    assert len(series(found, "power_sample")[0]) > 100


def test_a_stored_recording():
    found = read(RECORDING)
    assert (found.about["tags"], found.about["exit_code"], len(found.about["runs"])) == ({"size": "4"}, 0, 2)
    assert found.ranges.name.tolist() == ["solve", "solve", "run", "run"]
    assert "mark" not in found.readings.signal.cat.categories
    assert series(found, "power_sample")[1].max() == pytest.approx(300, abs=1)
    assert tracemerge.merge(RECORDING).regions.calls.sum() == 4


def test_a_stored_journal():
    found = read(JOURNAL)
    assert found.ranges.name.tolist() == ["solve"]
    assert found.about["runs"][0][1] == found.clock.pairs[-1]["realtime"]
    assert series(found, "power_sample")[1].max() == pytest.approx(300, abs=1)
    assert codes(found) == ["recording_cut_short"]


def test_a_journal_that_was_copied_without_its_markers_says_so():
    shutil.copy(JOURNAL, "copy.parquet")
    assert set(codes(read("copy.parquet"))) == {"recording_cut_short", "marks_folder_missing"}


def test_a_million_marks_and_the_fencing_choice_survive_packing():
    shutil.copy(JOURNAL, "power.parquet")
    folder = journal.marks_folder(Path("power.parquet"))
    folder.mkdir()
    spans = np.zeros(10**6, "i8,i8,u4,u4,u1,u1,u1,u1,V4")
    spans["f0"] = read(JOURNAL).measured_span[0] + 1000 * np.arange(len(spans))
    spans["f1"], spans["f2"], spans["f3"] = spans["f0"] + 700, 41, np.arange(len(spans)) % 2
    spans["f4"], spans["f5"] = 1 + marks.ROLES.index("kernel"), marks.FENCED
    (folder / "a.spans").write_bytes(marks.HEADER.pack(marks.MAGIC, 1, 40, b"", 0, 0) + spans.tobytes())
    (folder / "a.names").write_bytes("axpy\0dót\0".encode())
    before = read()
    assert pack(Path("power.parquet")).whole
    after = read()
    assert after.ranges.name.value_counts().to_dict() == {"axpy": 500_000, "dót": 500_000}
    assert after.about["fenced"] is True
    assert before.ranges.dtypes.astype(str).equals(after.ranges.dtypes.astype(str))
    assert before.ranges.index.equals(after.ranges.index)
    assert all(np.array_equal(before.ranges[name], after.ranges[name]) for name in before.ranges)
    pd.testing.assert_frame_equal(before.readings, after.readings, check_categorical=False)


def rewritten(**about):
    rows = pq.read_table(RECORDING)
    stated = json.loads(rows.schema.metadata[recording.KEY]) | about
    pq.write_table(rows.replace_schema_metadata({recording.KEY: json.dumps(stated)}), "bad")


def flipped():
    data = bytearray(RECORDING.read_bytes())
    column = pq.read_metadata(RECORDING).row_group(0).column(0)
    data[column.data_page_offset + column.total_compressed_size - 9] ^= 1
    Path("bad").write_bytes(data)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: rewritten(format=3), "format 3.*Upgrade"),
        (lambda: rewritten(devices=7), "damaged"),
        (lambda: Path("bad").write_bytes(RECORDING.read_bytes()[:-50]), "cut off"),
        (flipped, "damaged"),
        (lambda: pq.write_table(pa.table({"x": [1]}), "bad"), "not a recording"),
        (lambda: Path("bad").write_bytes(b"tracemerge journal 2\n"), "format 2.*Upgrade"),
        (lambda: Path("bad").write_bytes(journal.HEAD), "holds no readings"),
    ],
)
def test_what_cannot_be_read_is_refused(make, cause):
    make()
    with pytest.raises(tracemerge.TracemergeError, match=f"bad .*{cause}"):
        read("bad")


def test_a_newer_recording_is_noticed_even_if_it_was_killed():
    older = write_recording({(0, "power"): ([0, 1], 100)}, epoch_ns=10**18)
    assert newer_recordings([older]) == []
    shutil.copy(JOURNAL, "power.2.parquet")
    assert "power.2.parquet" in newer_recordings([older])[0].message
    assert newer_recordings([Path("power.2.parquet")]) == []


def edits(value, wrong):
    """The value, with each of its parts in turn replaced or left out."""
    yield wrong
    if isinstance(value, dict):
        for key, item in value.items():
            yield from (value | {key: edited} for edited in edits(item, wrong))
            if wrong is None:
                yield {other: item for other, item in value.items() if other != key}
    elif isinstance(value, list) and value:
        yield from ([edited, *value[1:]] for edited in edits(value[0], wrong))


@pytest.mark.parametrize("wrong", [None, ["x"]], ids=repr)
def test_edited_metadata_is_merged_or_refused(wrong):
    rows = pq.read_table(RECORDING)
    rows = rows.filter(rows["end"].is_null())
    refused = 0
    for about in edits(json.loads(rows.schema.metadata[recording.KEY]) | {"repeat": 1}, wrong):
        pq.write_table(rows.replace_schema_metadata({recording.KEY: json.dumps(about)}), "bad")
        try:
            assert tracemerge.merge("bad").markdown()
        except tracemerge.TracemergeError as problem:
            assert "bad" in str(problem)
            refused += 1
    assert refused > 5
