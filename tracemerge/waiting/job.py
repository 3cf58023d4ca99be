"""The hosts' summaries as one, and what is known of their clocks."""

from collections.abc import Sequence
from dataclasses import fields

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import NONE, Ints
from tracemerge.model.result import Communication

_REFERS_TO = {"member": "members", "lane": "lanes", "tally": "tallies"}


def joined(hosts: Sequence[Communication]) -> Communication:
    """Stack the hosts' tables, and keep of each channel only the calls that all of its lanes have kept.

    Lanes gain the number of their `channel`, and calls their `member`.
    """
    tables = {}
    for name in (field.name for field in fields(Communication)):
        frames = [getattr(host, name) for host in hosts]
        tables[name] = rows = pd.concat(frames, ignore_index=True)
        for column in rows.columns.intersection(list(_REFERS_TO)):
            counts = np.array([len(getattr(host, _REFERS_TO[column])) for host in hosts])
            earlier = np.repeat((np.cumsum(counts) - counts).astype(np.int32), [len(frame) for frame in frames])
            rows[column] = np.where(rows[column] == NONE, NONE, rows[column] + earlier)
    lanes, calls = tables["lanes"], tables["calls"]
    lanes["channel"] = pd.factorize(lanes.key)[0]
    lanes["kept"] = lanes.kept.groupby(lanes.channel.where(lanes.meets, NONE)).transform("min")
    if not (is_kept := calls.pop("draw").to_numpy() < lanes.kept.to_numpy()[calls.lane]).all():
        calls = calls[is_kept].reset_index(drop=True)
    calls["member"] = lanes.member.to_numpy(np.int32)[calls.lane]
    return Communication(**tables | {"calls": calls})


def lane_edges(job: Communication) -> Ints:
    """Give the row of calls at which each lane begins, and at last their number."""
    return np.searchsorted(job.calls.lane.to_numpy(), np.arange(len(job.lanes) + 1))


class Clocks:
    """How far each member's clock is ahead. Members are *linked* once that is known between them, as on one host."""

    def __init__(self, members: pd.DataFrame) -> None:
        self.host = pd.factorize(members.host)[0]
        self.host = np.where(self.host == NONE, len(members) + members.index, self.host)  # unnamed ones may differ
        self.linked = self.host.copy()  # equal for members that are linked
        self.ahead_ns = np.zeros(len(members), np.int64)

    def are_linked(self, own: int, other: int) -> bool:
        return bool(self.linked[own] == self.linked[other])

    def offset_ns(self, own: int, other: int) -> int:
        """Say how far the other's clock is ahead. Between members that are not linked, that is a guess."""
        return int(self.ahead_ns[other] - self.ahead_ns[own])

    def link(self, own: int, other: int, offset_ns: int) -> None:
        """Note an offset that was found, unless it was known."""
        if not self.are_linked(own, other):
            moved = self.linked == self.linked[own]
            self.ahead_ns[moved] += self.offset_ns(own, other) - offset_ns
            self.linked[moved] = self.linked[other]
