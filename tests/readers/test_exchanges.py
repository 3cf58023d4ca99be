"""What the readers keep of collectives and messages."""

import pytest

from tests.support import FIXTURES
from tests.support.files import Nsys, ns
from tests.support.profilers import event, kineto
from tests.support.reading import read
from tracemerge.model.exchange import Exchange, exchanges_in

NOTES = {"Collective name": "allreduce", "In msg nelems": 3000, "Out msg nelems": 3000, "dtype": "BFloat16"}
NOTES |= {"Group size": 2, "Process Group Name": "3", "Process Group Ranks": "[4, 6]", "Seq": 17}


def kernel(**args):
    return event("kernel", "ncclDevKernel_Generic", 5, 1, pid=0, tid=7, device=0, **args)


def described(rows):
    return {(name, *exchanges_in(text)) for name, text in zip(rows.name, rows.exchange, strict=True)}


@pytest.mark.parametrize(
    "changed", [{}, {"Process Group Name": 3, "Process Group Ranks": [4, 6]}, {"Group size": "2", "Seq": 17.0}]
)
def test_pytorch_notes_group_size_and_number_on_a_kernel(changed):
    work = read(kineto([kernel(**NOTES | changed), kernel()])).work
    assert list(map(exchanges_in, work.exchange)) == [[Exchange("allreduce", "3 [4, 6]", 2, 8192)], []]
    assert work.sequence.tolist() == [17, -1]


@pytest.mark.parametrize("odd", [{"dtype": {"bits": 16}}, {"dtype": 1.5}, {"Seq": "first"}, {"dtype": None}])
def test_an_event_is_kept_whose_own_arguments_have_those_names(odd):
    capture = read(kineto([kernel(**odd), kernel(**NOTES | {"Collective name": "recv", "Src Rank": 6})]))
    assert not capture.warnings
    assert [[one.peer for one in exchanges_in(text)] for text in capture.work.exchange] == [[], [6]]


def test_open_mpi_names_groups_alike_on_all_ranks_and_a_wait_has_its_requests_peers():
    first, third = (read(FIXTURES / f"mpi/rank{rank}.sqlite.xz") for rank in (0, 2))
    received, sent = Exchange("MPI_Irecv", "world", 4, 1024, 1, 0), Exchange("MPI_Isend", "world", 4, 1024, 3, 0)
    assert described(first.ranges) == {
        ("MPI_Init",),
        ("MPI_Allreduce", Exchange("MPI_Allreduce", "2.0", 2, 256, rank=1)),
        ("MPI_Irecv", received),
        ("MPI_Isend", sent),
        ("MPI_Waitall", received, sent),
        ("MPI_Allreduce", Exchange("MPI_Allreduce", "world", 4, 32, rank=0)),
        ("MPI_Finalize",),
    }
    assert ("MPI_Allreduce", Exchange("MPI_Allreduce", "2.0", 2, 256, rank=0)) in described(third.ranges)
    assert first.world_size == 4


def test_nccl_payloads_name_the_communicator_also_for_a_group_of_calls():
    """The payloads are as Nsight Systems 2025.3 exported them from NCCL's own macros."""
    header = "01000000000000000{}0000010000000018000000000000002000000000000000"
    calls = [
        ("ncclAllReduce", header.format(5) + "1032547698BADCFE00100000000000000000000000000000"),
        ("ncclSend", header.format(9) + "221100000000000000020000000000000300000000000000"),
        ("ncclGroupEnd", None),
        ("other", "0100"),
    ]
    trace = Nsys(9).kernel("k", 1, 2)
    trace.db.execute("alter table NVTX_EVENTS add column binaryData")
    trace.db.execute("create table NVTX_PAYLOAD_SCHEMA_ENTRIES (schemaId, name, offset)")
    for schema in (2**24 + 5, 2**24 + 9):
        trace.insert("NVTX_PAYLOAD_SCHEMA_ENTRIES", schema, "NCCL communicator ID", None)
        trace.insert("NVTX_PAYLOAD_SCHEMA_ENTRIES", schema, "Message size [bytes]", 8)
    for at, (name, blob) in enumerate(calls):
        trace.insert(
            "NVTX_EVENTS", ns(at), ns(at + 0.5), 59, name, None, trace.thread(), 1, blob and bytes.fromhex(blob)
        )
    sent = Exchange("ncclSend", "1122", bytes=512)
    assert described(read(trace.write()).ranges) == {
        ("ncclAllReduce", Exchange("ncclAllReduce", "fedcba9876543210", bytes=4096)),
        ("ncclSend", sent),
        ("ncclGroupEnd", sent),
        ("other",),
    }
