"""Read an OTF2 archive's events into columns. The `otf2` package hands them over one call at a time."""

from array import array
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import _otf2  # the package's own low level, which spares an object for each event
import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import NONE

# Copies to and from a device are transfers, and not regions. They get these in place of a region's id.
TO_DEVICE, FROM_DEVICE = -2, -3
OPEN = 2**64 - 1  # the end of a region that was never left
_BATCH = 100_000  # events
_CALL_SITE, _PROCESS_ID = "callsite id", "ProcessId"  # Score-P's names of a parameter and of an attribute
_VALUE_FIELDS = {_otf2.TYPE_INT64.value: "signed_int", _otf2.TYPE_UINT64.value: "unsigned_int"}


@dataclass(frozen=True)
class Events:
    """What the locations of one host did. A location is a thread, a device's stream, or a recorder of metrics.

    visits     `location`, `region`, `start` and `end` in ticks, and the `site` that a launch shares with its kernel
    exchanges  of MPI: `visit`, a row of those; `operation`, a region; `communicator`, `peer` and `bytes`
    samples    by (location, metric): the ticks, and a row of values for each
    pids       by location, where the trace says
    """

    visits: pd.DataFrame
    exchanges: pd.DataFrame
    samples: dict[tuple[int, int], tuple[Any, Any]]
    pids: dict[int, int]


class EventReader:
    """Reads the events of an open archive, for some of its locations at a time."""

    def __init__(self, trace: Any, metrics: Collection[int]) -> None:
        """`metrics` are the ids of those to keep."""
        self._handle, definitions, self._metrics = trace.handle, trace.definitions, metrics
        self._sites = {one._ref for one in definitions.parameters if one.name == _CALL_SITE}
        self._pid_attributes = [one._ref for one in definitions.attributes if one.name == _PROCESS_ID]
        self._region_of_context = {one._ref: one.region._ref for one in definitions.calling_contexts}
        self._clear()
        for location in definitions.locations:
            _otf2.Reader_SelectLocation(self._handle, location._ref)
        _otf2.Reader_OpenDefFiles(self._handle)
        _otf2.Reader_OpenEvtFiles(self._handle)

    def _clear(self) -> None:
        self._locations, self._starts, self._ends = array("L"), array("L"), array("L")
        self._regions, self._site_of = array("l"), array("l")
        self._exchanges = array("l")
        self._samples: dict[tuple[int, int], tuple[array[int], array[float]]] = {}
        self._pids: dict[int, int] = {}
        self._open: list[int] = []  # rows of the visits that have not ended
        self._requests: dict[int, tuple[int, ...]] = {}

    def read(self, locations: Iterable[Any]) -> Events:
        """Read these locations. Raise ValueError if one has fewer events than the definitions say."""
        self._clear()
        callbacks = _otf2.EvtReaderCallbacks_New()
        # The package keeps each C callback alive as an attribute of its handler, so each event needs one of its own.
        handlers = {event: partial(method) for event, method in self._handlers().items()}
        for event, handler in handlers.items():
            getattr(_otf2, f"EvtReaderCallbacks_Set{event}Callback")(callbacks, handler)
        for location in locations:
            if location.number_of_events:
                self._read_location(location, callbacks)
        _otf2.EvtReaderCallbacks_Delete(callbacks)
        visits = {"location": self._locations, "region": self._regions, "start": self._starts, "end": self._ends}
        exchanges = np.array(self._exchanges).reshape(-1, 5)
        return Events(
            pd.DataFrame({name: np.array(column) for name, column in (visits | {"site": self._site_of}).items()}),
            pd.DataFrame(exchanges, columns=["visit", "operation", "communicator", "peer", "bytes"]),
            {
                key: (np.array(ticks), np.array(values).reshape(len(ticks), -1))
                for key, (ticks, values) in self._samples.items()
            },
            self._pids,
        )

    def _read_location(self, location: Any, callbacks: Any) -> None:
        self._open, self._requests = [], {}
        # A location's own definitions map its ids to the archive's, and its clock to the first rank's.
        if not (definitions := _otf2.Reader_GetDefReader(self._handle, location._ref)):
            raise ValueError(f"{location._ref}.def is missing")
        _otf2.Reader_ReadAllLocalDefinitions(self._handle, definitions)
        _otf2.Reader_CloseDefReader(self._handle, definitions)
        if not (events := _otf2.Reader_GetEvtReader(self._handle, location._ref)):
            raise ValueError(f"{location._ref}.evt is missing")
        _otf2.Reader_RegisterEvtCallbacks(self._handle, events, callbacks, None)
        count, read = 0, _BATCH
        with ThreadPoolExecutor(1) as thread:  # in this one, the package would take Ctrl-C for a fault of the file
            while read == _BATCH and count <= location.number_of_events:
                count += (read := thread.submit(_otf2.Reader_ReadLocalEvents, self._handle, events, _BATCH).result())
        _otf2.Reader_CloseEvtReader(self._handle, events)
        if count != location.number_of_events:
            raise ValueError(f"{location._ref}.evt does not hold the {location.number_of_events:,} events it should")

    def _handlers(self) -> dict[str, Callable[..., None]]:
        """Name a method for each kind of event. Each gets a location, a time, three things of the library's, and then
        the event's own fields.
        """
        return {
            "Enter": self._enter,
            "Leave": self._leave,
            "CallingContextEnter": self._enter_context,
            "CallingContextLeave": self._leave,
            "RmaGet": partial(self._transfer, TO_DEVICE),
            "RmaPut": partial(self._transfer, FROM_DEVICE),
            "RmaOpCompleteBlocking": self._end_transfer,
            "ParameterUnsignedInt": self._parameter,
            "ProgramBegin": self._program,
            "Metric": self._metric,
            **dict.fromkeys(("MpiSend", "MpiRecv", "MpiIsend"), self._message),
            "MpiIrecv": self._note_receipt,
            "MpiIsendComplete": self._sent,
            "MpiCollectiveEnd": self._collective,
            "NonBlockingCollectiveComplete": self._collective_completed,
            **dict.fromkeys(("MpiIrecvRequest", "NonBlockingCollectiveRequest"), self._request),
        }

    def _enter(self, location: int, ticks: int, _position: int, _data: Any, _attributes: Any, region: int) -> None:
        self._open.append(len(self._starts))
        self._locations.append(location)
        self._regions.append(region)
        self._starts.append(ticks)
        self._ends.append(OPEN)
        self._site_of.append(NONE)

    def _leave(self, _location: int, ticks: int, *_: Any) -> None:
        if self._open:
            self._ends[self._open.pop()] = ticks

    def _enter_context(self, location: int, ticks: int, *fields: Any) -> None:
        self._enter(location, ticks, 0, None, None, self._region_of_context.get(fields[3], NONE))

    def _transfer(self, direction: int, location: int, ticks: int, *_: Any) -> None:
        if not self._open:  # within a region it is a thread's own access, such as MPI_Put
            self._enter(location, ticks, 0, None, None, direction)

    def _end_transfer(self, location: int, ticks: int, *_: Any) -> None:
        if self._open and self._regions[self._open[-1]] in (TO_DEVICE, FROM_DEVICE):
            self._leave(location, ticks)

    def _parameter(self, *fields: Any) -> None:
        parameter, value = fields[5:]
        if self._open and parameter in self._sites:
            self._site_of[self._open[-1]] = value >> 1 if value >> 63 else value

    def _program(self, location: int, _ticks: int, _position: int, _data: Any, attributes: Any, *_: Any) -> None:
        for attribute in self._pid_attributes if attributes else ():
            if _otf2.AttributeList_TestAttributeByID(attributes, attribute):
                self._pids[location] = _otf2.AttributeList_GetAttributeByID(attributes, attribute)[1].uint64

    def _metric(self, location: int, ticks: int, *fields: Any) -> None:
        metric, types, values = fields[3:]
        if metric in self._metrics:
            times, numbers = self._samples.setdefault((location, metric), (array("L"), array("d")))
            times.append(ticks)
            for kind, value in zip(types, values, strict=True):
                numbers.append(getattr(value, _VALUE_FIELDS.get(kind.value, "floating_point")))

    def _exchange(self, communicator: int, peer: int, size: int, request: int | None = None) -> None:
        """Note that the open call takes part in an exchange. One that completes a request is named after its start."""
        if self._open:
            operation = self._regions[self._open[-1]]
            if request is not None:
                operation = self._requests.pop(request, (operation,))[0]
            self._exchanges.extend((self._open[-1], operation, communicator, peer, min(size, 2**62)))

    def _message(self, *fields: Any) -> None:
        peer, communicator, _tag, size, *request = fields[5:]
        self._exchange(communicator, peer, size)
        if request and self._open:
            self._requests[request[0]] = self._regions[self._open[-1]], communicator, peer, size

    def _request(self, *fields: Any) -> None:
        if self._open:
            self._requests[fields[5]] = (self._regions[self._open[-1]],)

    def _sent(self, *fields: Any) -> None:
        if len(started := self._requests.get(fields[5], ())) > 1:
            self._exchange(started[1], started[2], started[3], fields[5])

    def _note_receipt(self, *fields: Any) -> None:
        peer, communicator, _tag, size, request = fields[5:]
        self._exchange(communicator, peer, size, request)

    def _collective(self, *fields: Any) -> None:
        _operation, communicator, _root, sent, received = fields[5:]
        self._exchange(communicator, NONE, max(sent, received))

    def _collective_completed(self, *fields: Any) -> None:
        _operation, communicator, _root, sent, received, request = fields[5:]
        self._exchange(communicator, NONE, max(sent, received), request)
