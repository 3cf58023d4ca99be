"""Sort a host's sensors and the log's requests into servers, by the GPUs that the requests are bound to."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tracemerge.attribute.assign.channels import Channel
from tracemerge.model.gpu_lists import GpuName, parse_gpus
from tracemerge.model.timeline import Timeline


@dataclass(frozen=True)
class Binding:
    """Requests and the sensors whose energy they share."""

    gpus: tuple[str, ...]  # the values of the log's column `gpu`. "" is that of requests which are not bound
    channels: tuple[Channel, ...]
    found: frozenset[GpuName]  # those of the named GPUs that these sensors measure
    pooled: bool  # the requests are bound to different GPUs, which the sensors do not tell apart


def bind(log: pd.DataFrame, timeline: Timeline, channels: Sequence[Channel]) -> list[Binding]:
    """Join the values of `gpu` that share a sensor. Requests that are not bound get the sensors that are left."""
    devices: dict[str, frozenset[int]] = {}
    found: dict[str, set[GpuName]] = {}
    groups: list[tuple[set[str], set[int]]] = []  # values, and positions among the channels
    values = sorted(log.gpu[log.timed].unique())
    for value in filter(None, values):
        named = {name: name.positions(timeline.host, timeline.devices) for name in parse_gpus(value)}
        covering = {name: _covering(channels, positions) for name, positions in named.items()}
        found[value] = {name for name in named if covering[name]}
        devices[value] = frozenset(position for positions in named.values() for position in positions)
        if own := set().union(*covering.values()):
            joined = [group for group in groups if group[1] & own]
            groups = [group for group in groups if group not in joined]
            groups.append(({value}.union(*(one[0] for one in joined)), own.union(*(one[1] for one in joined))))
    if "" in values:
        if free := set(range(len(channels))).difference(*(own for _, own in groups)):
            groups.append(({""}, free))
        elif len(groups) == 1:
            groups[0][0].add("")
    return [
        Binding(
            gpus=tuple(sorted(gpus)),
            channels=tuple(channels[position] for position in sorted(own)),
            found=frozenset(name for value in gpus for name in found.get(value, ())),
            pooled=len({devices[value] for value in gpus if value}) > 1,
        )
        for gpus, own in groups
    ]


def _covering(channels: Sequence[Channel], devices: Sequence[int]) -> set[int]:
    """Find the sensors that measure any of these devices. A meter on a host with no known GPU measures any."""
    return {at for at, channel in enumerate(channels) if not channel.devices or np.isin(devices, channel.devices).any()}
