"""Tracks, slices and counters as one sequence of Perfetto's packets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import count, pairwise, starmap
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as proto

from tracemerge.export.perfetto import wire
from tracemerge.model.columns.blocks import blocks, in_threads
from tracemerge.model.columns.intervals import expand, overlapping
from tracemerge.model.columns.tables import Flags, Floats, Ints, codes_in_use, take

_CHUNK = 1 << 15  # rows encoded at once
_DEEPEST = 250  # the parser drops slices that are nested too deep
_Packet, _Event, _Argument, _Interned = proto.TracePacket, proto.TrackEvent, proto.DebugAnnotation, proto.InternedData
_Column = Callable[[Ints], wire.Field]


@dataclass(frozen=True)
class Slices:
    """Columns of slices. Of two with equal times on one track, the earlier row is the parent."""

    track: Ints
    start: Ints
    end: Ints
    name: pd.Categorical
    category: pd.Categorical
    # Text, floats, flags or counts. Missing text, NaN, False and a count of 0 are left out.
    arguments: Mapping[str, pd.Categorical | NDArray[Any]] = field(default_factory=dict)
    flows: tuple[Ints, Ints] | None = None  # the row and the number of each flow, sorted by row
    flows_end: bool = False


class PacketWriter:
    """One of several writers whose output is joined into one trace. Its `number` keeps its ids apart from theirs."""

    def __init__(self, file: BinaryIO, number: int, writers: int, shift_ns: int = 0) -> None:
        self._file, self._number, self._writers, self._shift_ns = file, number, writers, shift_ns
        self._sequence = 2 * number + 2  # 1 is the tracing service's
        self._tracks: dict[int, dict[str, Any]] = {}
        self._uuids, self._next_text = count(number + 1, writers), 1
        self._write(sequence_flags=_Packet.SEQ_INCREMENTAL_STATE_CLEARED, first_packet_on_sequence=True)

    def wall_clock(self, unix_ns: int) -> None:
        """State that the trace's times are Unix times."""
        clocks = (proto.BUILTIN_CLOCK_BOOTTIME, proto.BUILTIN_CLOCK_REALTIME)
        readings = [{"clock_id": clock, "timestamp": unix_ns} for clock in clocks]
        self._write(clock_snapshot={"clocks": readings, "primary_trace_clock": clocks[0]})

    def track(self, name: str | None, parent: int | None = None, **descriptor: Any) -> int:
        """Describe a track, which is shown below its earlier siblings."""
        uuid = next(self._uuids)
        descriptor = {"sibling_order_rank": len(self._tracks), **descriptor, "name": name, "parent_uuid": parent}
        self._tracks[uuid] = descriptor
        # On the events' own sequence, a thread's descriptor would tag every later slice with that thread.
        self._write(track_descriptor={"uuid": uuid, **descriptor}, trusted_packet_sequence_id=self._sequence + 1)
        return uuid

    def group(self, name: str, parent: int | None = None, description: str | None = None) -> int:
        return self.track(name, parent, child_ordering=proto.TrackDescriptor.EXPLICIT, description=description)

    def counter(self, track: int, times: Ints, values: Floats) -> None:
        def encode(part: slice) -> pa.Buffer:
            value = wire.fixed(_Event.DOUBLE_COUNTER_VALUE_FIELD_NUMBER, values[part])
            return self._events(times[part], _Event.TYPE_COUNTER, track, value)

        self._write_chunks(encode, len(times))

    def slices(self, slices: Slices) -> None:
        """Write all the slices of their tracks.

        The parser sorts by time and keeps the file's order among ties. So all ends go first, which closes a slice
        before its successor begins, and a slice of no length is an instant.
        """
        if not len(slices.start):
            return
        start, end = slices.start, np.maximum(slices.end, slices.start)
        order, lane = self._assign_lanes(slices.track, start, end)
        lasts = (end > start)[order]
        ending, ending_lane = (order, lane) if lasts.all() else (order[lasts], lane[lasts])
        self._write_chunks(
            lambda part: self._events(end[ending[part]], _Event.TYPE_SLICE_END, ending_lane[part]), len(ending)
        )

        name = self._texts(_Interned.EVENT_NAMES_FIELD_NUMBER, slices.name)
        category = self._texts(_Interned.EVENT_CATEGORIES_FIELD_NUMBER, slices.category)
        arguments = [self._argument(key, values) for key, values in slices.arguments.items()]
        flows = self._flows(slices)

        def encode(part: slice) -> pa.Buffer:
            rows = order[part]
            return self._events(
                start[rows],
                np.where(lasts[part], _Event.TYPE_SLICE_BEGIN, _Event.TYPE_INSTANT),
                lane[part],
                _optional(partial(wire.integer, _Event.NAME_IID_FIELD_NUMBER), name[rows]),
                wire.integer(_Event.CATEGORY_IIDS_FIELD_NUMBER, category[rows]),
                *(argument(rows) for argument in arguments),
                flows(rows),
            )

        self._write_chunks(encode, len(order))

    def _assign_lanes(self, track: Ints, start: Ints, end: Ints) -> tuple[Ints, Ints]:
        """Return the rows in the order of writing, and the track of each one's lane in that order."""
        order = np.argsort(track, kind="stable")
        uuids = track[order]
        for own in starmap(slice, pairwise([0, *(np.flatnonzero(uuids[1:] != uuids[:-1]) + 1), len(uuids)])):
            rows, uuid = order[own], int(uuids[own.start])
            within, lane = arrange_lanes(start[rows], end[rows])
            further = [self._lane_beside(uuid) for _ in range(lane.max())]
            order[own], uuids[own] = rows[within], np.array([uuid, *further]).take(lane)
        return order, uuids

    def _lane_beside(self, uuid: int) -> int:
        """Add a lane to a track: a twin of the same name and parent, or a child if it is a thread's own."""
        first = dict(self._tracks[uuid])
        if "thread" in first:
            return self.track("Overlapping ranges", uuid)
        return self.track(first.pop("name"), first.pop("parent_uuid"), **first)

    def _argument(self, key: str, values: pd.Categorical | NDArray[Any]) -> _Column:
        name = int(self._intern(_Interned.DEBUG_ANNOTATION_NAMES_FIELD_NUMBER, np.array([key], object))[0])
        if isinstance(values, pd.Categorical):
            column = self._texts(_Interned.DEBUG_ANNOTATION_STRING_VALUES_FIELD_NUMBER, values)
            number = _Argument.STRING_VALUE_IID_FIELD_NUMBER
        else:
            column = values
            number = _Argument.BOOL_VALUE_FIELD_NUMBER if values.dtype == bool else _Argument.INT_VALUE_FIELD_NUMBER

        def encode(chosen: NDArray[Any]) -> wire.Field:
            real = chosen.dtype.kind == "f"
            value = wire.fixed(_Argument.DOUBLE_VALUE_FIELD_NUMBER, chosen) if real else wire.integer(number, chosen)
            named = wire.integer(_Argument.NAME_IID_FIELD_NUMBER, name)
            return wire.message(_Event.DEBUG_ANNOTATIONS_FIELD_NUMBER, named, value)

        return lambda rows: _optional(encode, column[rows])

    def _flows(self, slices: Slices) -> _Column:
        if slices.flows is None:
            return lambda rows: []
        owners, numbers = slices.flows
        edges = np.bincount(owners + 1, minlength=len(slices.start) + 1)
        np.cumsum(edges, out=edges)
        number = _Event.TERMINATING_FLOW_IDS_FIELD_NUMBER if slices.flows_end else _Event.FLOW_IDS_FIELD_NUMBER

        def encode(rows: Ints) -> wire.Field:
            counts = edges[rows + 1] - (first := edges[rows])
            ids = numbers[expand(first, counts)[1]].astype(np.int64) * self._writers + self._number + 1
            return wire.repeated(wire.fixed(number, ids), counts)

        return encode

    def _texts(self, table: int, values: pd.Categorical) -> Ints:
        """Intern the texts in use, and return each row's id, or 0 where it has none."""
        used = codes_in_use(values.codes, len(values.categories))
        ids = np.zeros(len(values.categories), np.int32)
        ids[used] = self._intern(table, values.categories[used].to_numpy(object))
        return take(ids, values.codes, 0)

    def _intern(self, table: int, texts: NDArray[np.object_]) -> Ints:
        ids = self._next_text + np.arange(len(texts))
        self._next_text += len(texts)

        def encode(part: slice) -> pa.Buffer:
            # Every table's entries number their id and their text as EventName does.
            text = wire.message(proto.EventName.NAME_FIELD_NUMBER, [pa.array(texts[part], pa.large_binary())])
            entry = wire.message(table, wire.integer(proto.EventName.IID_FIELD_NUMBER, ids[part]), text)
            return self._packets(len(ids[part]), wire.message(_Packet.INTERNED_DATA_FIELD_NUMBER, entry))

        self._write_chunks(encode, len(texts))
        return ids

    def _events(self, times: Ints, kind: Ints | int, track: Ints | int, *fields: wire.Field) -> pa.Buffer:
        where = wire.integer(_Event.TYPE_FIELD_NUMBER, kind), wire.integer(_Event.TRACK_UUID_FIELD_NUMBER, track)
        event = wire.message(_Packet.TRACK_EVENT_FIELD_NUMBER, *where, *fields)
        time = wire.integer(_Packet.TIMESTAMP_FIELD_NUMBER, times + self._shift_ns)
        return self._packets(len(times), time, event)

    def _packets(self, rows: int, *fields: wire.Field) -> pa.Buffer:
        sequence = wire.integer(_Packet.TRUSTED_PACKET_SEQUENCE_ID_FIELD_NUMBER, self._sequence)
        flags = wire.integer(_Packet.SEQUENCE_FLAGS_FIELD_NUMBER, _Packet.SEQ_NEEDS_INCREMENTAL_STATE)
        packet = wire.message(proto.Trace.PACKET_FIELD_NUMBER, sequence, flags, *fields)
        return wire.pack(packet, rows)

    def _write_chunks(self, encode: Callable[[slice], pa.Buffer], rows: int) -> None:
        self._file.writelines(in_threads(encode, blocks(rows, _CHUNK) if rows else []))

    def _write(self, **packet: Any) -> None:
        trace = proto.Trace(packet=[{"trusted_packet_sequence_id": self._sequence, **packet}])
        self._file.write(trace.SerializeToString())


def _optional(encode: Callable[[NDArray[Any]], wire.Field], values: NDArray[Any]) -> wire.Field:
    """Encode a field, leaving it out where the value is NaN, False or 0."""
    present = np.isfinite(values) if values.dtype.kind == "f" else values > 0
    if present.all():
        return encode(values)
    return wire.repeated(encode(values[present]), present) if present.any() else []


def arrange_lanes(start: Ints, end: Ints) -> tuple[Ints, Ints]:
    """Return the order in which a track's slices begin, and each one's lane in that order.

    Perfetto always ends the slice that began last. So lane 0 has the slices that nest, and others those that cross.
    """
    order: Ints = np.arange(len(start))
    if np.any(start[1:] <= start[:-1]):
        order = np.lexsort((-end, start))
        start, end = start[order], end[order]
    end = np.maximum(end, start + 1)  # an instant takes a place too
    lane, rows = np.zeros(len(start), np.int32), overlapping(start, end)  # most slices touch no other
    start, end = start[rows], end[rows]
    crossing = _crossing(start, end)
    nested = ~crossing
    depth = np.arange(nested.sum()) - np.searchsorted(np.sort(end[nested]), start[nested], "right")
    lane[rows[nested]] = depth // _DEEPEST
    if crossing.any():
        lane[rows[crossing]] = lane.max() + 1 + side_by_side(start[crossing], end[crossing])
    return order, lane


def _crossing(start: Ints, end: Ints) -> Flags:
    """Flag the slices inside which an earlier one ends.

    Among the slices that end inside each, this finds the earliest start, as a range minimum over doubling widths.
    """
    by_end = np.argsort(end, kind="stable")
    ends, least = end[by_end], start[by_end]
    first, stop = np.searchsorted(ends, start, "right"), np.searchsorted(ends, end, "left")
    crossing, rows, width = np.zeros(len(start), bool), np.flatnonzero(stop > first), 1
    while len(rows):  # `least` is over `width` neighbours, and two such spans cover any shorter than twice that
        short = stop[rows] - first[rows] < 2 * width
        now, rows = rows[short], rows[~short]
        crossing[now] = np.minimum(least[first[now]], least[stop[now] - width]) < start[now]
        least, width = np.minimum(least[:-width], least[width:]), 2 * width
    return crossing


def side_by_side(start: Ints, end: Ints) -> Ints:
    """Assign the fewest lanes without overlap. With n lanes, slice n + i takes over from the i-th to end."""
    by_end, rows = np.argsort(end, kind="stable"), np.arange(len(start))
    lanes = int((rows + 1 - np.searchsorted(end[by_end], start, "right")).max())
    earlier = np.concatenate([rows[:lanes], by_end[: len(rows) - lanes]])
    while earlier.max() >= lanes:
        earlier = earlier[earlier]
    return earlier
