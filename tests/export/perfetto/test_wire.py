import numpy as np
import pyarrow as pa
import pytest
from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as proto

from tracemerge.export.perfetto import wire


@pytest.mark.parametrize("base", [0, 127, 2**35 - 9, 1_790_000_000 * 10**9])
def test_protobuf_reads_back_numbers_of_every_width_and_rows_of_any_length(base):
    draw = np.random.default_rng(0)
    for bits in range(63):
        times, counts = base + draw.integers(0, 2**bits, 30), draw.integers(0, 3, 30)
        flows, names = draw.integers(0, 2**62, counts.sum()), ["é" * count * 70 for count in counts]
        event = wire.message(
            proto.TracePacket.TRACK_EVENT_FIELD_NUMBER,
            wire.repeated(wire.fixed(proto.TrackEvent.FLOW_IDS_FIELD_NUMBER, flows), counts),
            wire.message(proto.TrackEvent.NAME_FIELD_NUMBER, [pa.array(names, pa.large_binary())]),
        )
        time = wire.integer(proto.TracePacket.TIMESTAMP_FIELD_NUMBER, times)
        encoded = wire.pack(wire.message(proto.Trace.PACKET_FIELD_NUMBER, event, time), len(times))
        packets = proto.Trace.FromString(encoded.to_pybytes()).packet
        assert [packet.timestamp for packet in packets] == times.tolist()
        assert [packet.track_event.name for packet in packets] == names
        assert [len(packet.track_event.flow_ids) for packet in packets] == counts.tolist()
        assert [flow for packet in packets for flow in packet.track_event.flow_ids] == flows.tolist()
