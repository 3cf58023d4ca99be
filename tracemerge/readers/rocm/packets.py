"""A Perfetto trace's packets: where they lie, and the track events in them."""

from array import array
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from tracemerge.model import limits
from tracemerge.model.columns.tables import NONE, coded, concat, take
from tracemerge.readers import columns, wire
from tracemerge.readers.wire import Bytes, Words

BEGIN, END, COUNTER = 1, 2, 4
BLOCK_PACKETS = 1 << 17
# Field numbers of TracePacket, of TrackEvent and of InternedData.
_SNAPSHOT, _TIME, _SEQUENCE, _EVENT, _INTERNED, _FLAGS, _CONFIG, _STATS = 6, 8, 10, 11, 12, 13, 33, 35
_CLEARED, _CLOCK, _DEFAULTS, _TRACK = 41, 58, 59, 60
_CATEGORY_ID, _ANNOTATION, _TYPE, _NAME_ID, _ON_TRACK = 3, 4, 9, 10, 11
_CATEGORY, _NAME, _INTEGER, _REAL = 22, 23, 30, 44
_FLOWS = (36, 42, 48, 47)
_CATEGORIES, _NAMES, _ANNOTATION_NAMES = 1, 2, 3
_PACKET_FIELDS = (_SNAPSHOT, _TIME, _SEQUENCE, _EVENT, _INTERNED, _FLAGS, _CONFIG, _STATS, _CLEARED, _CLOCK, _DEFAULTS)
_BOOTTIME = 6


def _packet_spans(data: Bytes) -> tuple[Words, Words, int]:
    """Return each packet's start and end, and how many bytes follow the last whole one.

    Omnitrace leaves stray zeros between packets, at which a strict parser stops.
    """
    view, size, at, edges = data.data, len(data), 0, array("q")
    try:
        while at < size:
            if view[at] == 0:
                at += 1
                continue
            if view[at] != 0x0A:
                break
            start, length, shift = at + 2, view[at + 1] & 0x7F, 7
            while view[start - 1] & 0x80 and shift < 64:
                length |= (view[start] & 0x7F) << shift
                start, shift = start + 1, shift + 7
            if start + length > size or length > limits.RECORD_BYTES:
                break
            at = start + length
            edges.append(start)
            edges.append(at)
    except IndexError:  # cut off inside a length
        pass
    starts, ends = np.frombuffer(edges, np.int64).reshape(-1, 2).T
    return starts, ends, size - at


@dataclass
class TracePackets:
    """A whole trace, decoded.

    `events` has a row for each track event, in file order. Its `state` says which interned strings apply to it, and its
    `session` which of the traces that were joined into the file it is from.
    """

    data: Bytes
    events: pd.DataFrame = field(init=False)
    # Packets that are few enough to leave to the protobuf library: (session, bytes).
    snapshots: list[tuple[int, bytes]] = field(default_factory=list)
    tracks: list[tuple[int, bytes]] = field(default_factory=list)
    statistics: list[tuple[int, bytes]] = field(default_factory=list)
    damaged: int = 0
    unread_bytes: int = 0
    other_clock: int = 0
    _interned: dict[int, pd.Series] = field(default_factory=dict)

    def __post_init__(self) -> None:
        start, end, self.unread_bytes = _packet_spans(self.data)
        blocks = [slice(first, first + BLOCK_PACKETS) for first in range(0, len(start) or 1, BLOCK_PACKETS)]
        packets = concat([self._packet_fields(start[block], end[block]) for block in blocks])
        cleared = pd.Series(np.where(packets.cleared, np.arange(len(packets)), NONE))
        # Strings and defaults hold from a clearing to the next one on the same sequence.
        last = cleared.groupby(packets.sequence.to_numpy()).cummax().to_numpy()
        packets["state"] = np.where(last == NONE, NONE - packets.sequence, last)
        packets["session"] = _sessions(packets)
        for kind, kept in ((_SNAPSHOT, self.snapshots), (_TRACK, self.tracks), (_STATS, self.statistics)):
            rows = packets.loc[packets.kind == kind, ["session", "start", "end"]].to_numpy().tolist()
            kept += dict.fromkeys((session, self.data[first:last].tobytes()) for session, first, last in rows)
        self._intern(packets[packets.interned_end > packets.interned_start])
        events = self._with_defaults(packets[packets.kind == _EVENT], packets[packets.defaults_end > 0])
        self.events = concat([self._events(events[block]) for block in blocks])

    def _packet_fields(self, start: Words, end: Words) -> pd.DataFrame:
        found = wire.decode(self.data, start, end, (*_PACKET_FIELDS, _TRACK))
        self.damaged += int(found.damaged.sum())
        kind, first, last = (np.zeros(len(start), np.int64) for _ in range(3))
        for number in (_SNAPSHOT, _CONFIG, _STATS, _TRACK, _EVENT):
            rows = found.fields[number]
            kind[rows.message], first[rows.message], last[rows.message] = number, rows.value, rows.end
        outline = {"kind": kind.astype(np.int8), "start": first, "end": last, "time_ns": found.values(_TIME)}
        outline |= {"clock": found.values(_CLOCK).astype(np.int32), "sequence": found.values(_SEQUENCE) & 0xFFFFFFFF}
        outline["cleared"] = (found.values(_FLAGS) & 1 | found.values(_CLEARED)) != 0
        outline["interned_start"], outline["interned_end"] = found.spans(_INTERNED)
        outline["defaults_start"], outline["defaults_end"] = found.spans(_DEFAULTS)
        return pd.DataFrame(outline, copy=False)

    def _intern(self, packets: pd.DataFrame) -> None:
        spans = packets.interned_start.to_numpy(), packets.interned_end.to_numpy()
        for number, rows in wire.decode(self.data, *spans, (_CATEGORIES, _NAMES, _ANNOTATION_NAMES)).fields.items():
            entries = wire.decode(self.data, rows.value, rows.end, (1, 2))
            keys = pd.MultiIndex.from_arrays([packets.state.to_numpy()[rows.message], entries.values(1)])
            names = pd.Series(columns.decode_names(wire.strings(self.data, *entries.spans(2))), keys)
            self._interned[number] = names[~keys.duplicated("last")]

    def _strings(self, table: int, state: Words, ids: Words, inline: tuple[Words, Words]) -> pd.Categorical:
        """Look up strings that are either interned or written out."""
        known, written = self._interned[table], columns.decode_names(wire.strings(self.data, *inline))
        at = known.index.get_indexer(pd.MultiIndex.from_arrays([state, ids]))
        interned = take(known.cat.codes.to_numpy(np.int64), at) + len(written.categories)
        return coded(np.where(at == NONE, written.codes, interned), [*written.categories, *known.cat.categories])

    def _with_defaults(self, events: pd.DataFrame, defaults: pd.DataFrame) -> pd.DataFrame:
        defaults = defaults.drop_duplicates("state", keep="last")
        spans = defaults.defaults_start.to_numpy(), defaults.defaults_end.to_numpy()
        stated = wire.decode(self.data, *spans, (_CLOCK, _EVENT))
        tracks = wire.decode(self.data, *stated.spans(_EVENT), (_ON_TRACK,)).values(_ON_TRACK)
        at = pd.Index(defaults.state).get_indexer(pd.Index(events.state))
        clock = np.where(events.clock != 0, events.clock, take(stated.values(_CLOCK), at, 0))
        usual = np.isin(clock, (0, _BOOTTIME))
        self.other_clock = int((~usual).sum())
        return events[["session", "state", "time_ns", "start", "end"]].assign(track=take(tracks, at, 0))[usual]

    def _events(self, events: pd.DataFrame) -> pd.DataFrame:
        wanted = (_CATEGORY_ID, _TYPE, _NAME_ID, _ON_TRACK, _CATEGORY, _NAME, _INTEGER, _REAL, *_FLOWS)
        found = wire.decode(self.data, events.start.to_numpy(), events.end.to_numpy(), wanted)
        self.damaged += int(found.damaged.sum())
        state, flow = events.state.to_numpy(), np.zeros(len(events), np.int64)
        for number in _FLOWS:
            flow = found.values(number, flow)
        return events.assign(
            type=found.values(_TYPE).astype(np.int8),
            track=found.values(_ON_TRACK, events.track.to_numpy()),
            name=self._strings(_NAMES, state, found.values(_NAME_ID), found.spans(_NAME)),
            category=self._strings(_CATEGORIES, state, found.values(_CATEGORY_ID), found.spans(_CATEGORY)),
            flow=flow,
            value=np.where(found.has(_REAL), found.values(_REAL).view(np.float64), found.values(_INTEGER)),
        )

    def annotations(self, events: pd.DataFrame, *names: str) -> dict[str, pd.Categorical]:
        """Return, for each name, every event's annotation as text, or "" if it has none."""
        blocks = range(0, len(events) or 1, BLOCK_PACKETS)
        found = concat([self._annotations(events[first : first + BLOCK_PACKETS], names) for first in blocks])
        return {name: pd.Categorical(found[name]) for name in names}

    def _annotations(self, events: pd.DataFrame, names: tuple[str, ...]) -> pd.DataFrame:
        name_id, unsigned, signed, string, inline = 1, 3, 4, 6, 10
        spans = events.start.to_numpy(), events.end.to_numpy()
        rows = wire.decode(self.data, *spans, (_ANNOTATION,)).fields[_ANNOTATION]
        found = wire.decode(self.data, rows.value, rows.end, (name_id, unsigned, signed, string, inline))
        state = events.state.to_numpy()[rows.message]
        keys = self._strings(_ANNOTATION_NAMES, state, found.values(name_id), found.spans(inline))
        numbers, (start, end) = found.values(unsigned, found.values(signed)), found.spans(string)
        is_text, values = found.has(string), {}
        for name in names:
            at = np.flatnonzero(keys == name)
            texts = columns.decode_names(wire.strings(self.data, start[at], end[at]))
            counts, distinct = pd.factorize(numbers[at])
            codes = np.zeros(len(events), np.int64)
            codes[rows.message[at]] = 1 + np.where(is_text[at], texts.codes, counts + len(texts.categories))
            values[name] = coded(codes, ["", *texts.categories, *map(str, distinct)])
        return pd.DataFrame(values)


def _sessions(packets: pd.DataFrame) -> Words:
    """Number the traces that were joined end to end. Each opens with clock snapshots, and then its configuration."""
    kind = packets.kind.to_numpy()
    content = np.flatnonzero(np.isin(kind, (_EVENT, _TRACK, _STATS)))
    firsts = take(content, np.searchsorted(content, np.flatnonzero(kind == _CONFIG)[1:]) - 1) + 1
    return np.searchsorted(firsts, np.arange(len(kind)), "right")
