"""The supervisor's end of the socket to the injected library. c/channel.c is the other end.

The library sends frames of a kind, a length and a body. Kind W holds WORK records. Kind E is one event, with tabs
between its fields:

    kernel KEY NUMBERS SYMBOL       what a key stands for. The numbers are the EXTENTS and RESOURCES of model/replay.py
    transfer KEY DIRECTION BYTES    the same for a copy, with CUPTI's number of its direction, or a memset, with 0
    device ORDINAL UUID             what a device in the records stands for
    shared                          another process or device can write to this one's GPU memory
    unable CAUSE DETAIL             the library cannot work in this process; ../problems.py words the causes

and for each order that it serves:

    holding ID KEY KEY              the program is held, at a launch that comes after these two kernels
    repeating ID, repeated ID       between these, the GPU runs what the library launches
    burst ID VARIANT AFTER LAST QUIET_START QUIET_END       its launches have the correlation ids in (AFTER, LAST]
    fault, overflow or unrestored ID ERROR                  the program cannot go on
    released ID OUTCOME

The outcome is `measured`, or one of the SKIPS of model/replay.py if the library refused. `surveyed` means that it only
watched what the program's own launch changes, and can now make the trial. After `missed` it may succeed another time,
and after `undrained` the program's earlier work did not end.

The supervisor sends orders, each a struct of a fixed size.
"""

import selectors
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntFlag
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracemerge.model.errors import TracemergeError

WORK = np.dtype(
    [(name, "i8") for name in ("start_ns", "end_ns", "key")]
    + [(name, "u4") for name in ("device", "correlation", "stream", "is_kernel")]
)
FRAME_HEAD, ORDER = struct.Struct("II"), struct.Struct("IIqqqiiidddd")
_CREDENTIALS = struct.Struct("iii")
_PATIENCE = 300  # launches of a kernel after other predecessors, before an order takes any

Records = NDArray[Any]  # of WORK


class Flag(IntFlag):
    """An order's flags, which c/replay.h explains."""

    WITH_PREVIOUS = 1
    COLD = 2
    HOST_MEMORY_ALLOWED = 4
    CANCEL = 8
    FINISH = 16
    RESET = 32
    NEEDS_MEMSET = 64


class Order(NamedTuple):
    """The library's struct of that name, which c/replay.h explains."""

    id: int = 0
    flags: int = 0
    key: int = 0
    previous_key: int = 0
    second_previous_key: int = 0
    device: int = 0
    patience: int = _PATIENCE
    skips: int = 0
    launch_s: float = 0
    lead_s: float = 0
    burst_s: float = 0
    trail_s: float = 0


@dataclass(eq=False)
class Connection:
    """One process that has loaded the library."""

    pid: int
    socket: socket.socket
    unread: bytearray = field(default_factory=bytearray)

    def send(self, order: Order) -> None:
        with suppress(OSError):  # the process has ended, which reading will show
            self.socket.sendall(ORDER.pack(*order))

    def tell(self, flag: Flag) -> None:
        self.send(Order(flags=flag))


class Listener:
    """The socket, and the processes that are connected to it."""

    def __init__(self, path: Path) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.bind(str(path))
        except OSError as problem:
            self._socket.close()
            raise TracemergeError(
                f"Cannot make the socket {path} ({problem.strerror or problem}). "
                "Set TMPDIR to a local folder with a short path, such as /tmp."
            ) from None
        self._selector = selectors.DefaultSelector()
        self._socket.listen()
        self._selector.register(self._socket, selectors.EVENT_READ)
        self.connections: list[Connection] = []

    def close(self) -> None:
        self._selector.close()
        for own in (self._socket, *(connection.socket for connection in self.connections)):
            own.close()

    def messages(self, timeout_s: float) -> Iterator[tuple[Connection, Records | list[str]]]:
        """Yield the records and events that have arrived. The events `opened` and `closed` are added."""
        for ready, _ in self._selector.select(timeout_s):
            if ready.data:
                yield from ((ready.data, message) for message in self._read(ready.data))
                continue
            accepted = self._socket.accept()[0]
            credentials = accepted.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            self.connections.append(Connection(_CREDENTIALS.unpack(credentials)[0], accepted))
            self._selector.register(accepted, selectors.EVENT_READ, self.connections[-1])
            yield self.connections[-1], ["opened"]

    def _read(self, connection: Connection) -> Iterator[Records | list[str]]:
        data, unread = b"", connection.unread
        with suppress(ConnectionError):
            data = connection.socket.recv(1 << 22)
        unread += data
        while len(unread) >= FRAME_HEAD.size:
            kind, length = FRAME_HEAD.unpack_from(unread)
            end = FRAME_HEAD.size + length
            if len(unread) < end:
                break
            body = bytes(unread[FRAME_HEAD.size : end])
            del unread[:end]
            yield np.frombuffer(body, WORK) if kind == ord("W") else body.decode(errors="replace").split("\t")
        if not data:
            self._selector.unregister(connection.socket)
            self.connections.remove(connection)
            connection.socket.close()
            yield ["closed"]
