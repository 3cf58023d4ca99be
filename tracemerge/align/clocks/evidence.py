"""What the power says about the offset between some traces and one file of readings."""

from collections.abc import Sequence
from dataclasses import dataclass

from tracemerge.align.clocks.placement import Placement
from tracemerge.align.correlation import Activity, Fit, Pairing, activity_of, powers_of
from tracemerge.align.devices import Claim, Inventory
from tracemerge.model.capture import Span
from tracemerge.model.hardware import PRIMARY_FIRST

LARGEST_SKEW_NS = 40 * 10**9  # above TAI's 37 s. Further away, a match is likelier to be another run
_MOST_SENSORS = 16
# What a match may leave unexplained: with at least so many swings, or for one burst that is seen to begin and end.
_MATCHES, _BURST = ((30, 0.5), (12, 0.15), (6, 0.06), (4, 0.03)), 0.06


@dataclass(frozen=True)
class Hardware:
    inventory: Inventory
    claims: Sequence[Claim]


def pairings(
    placements: Sequence[Placement], hardware: Hardware, traces: Sequence[int], power: int, near_ns: int | None
) -> list[Pairing]:
    """The busiest traced device, beside each sensor that may cover it. `near_ns` is the offset, roughly, if known."""
    meter = placements[power]
    found = []
    for activity, ids in _activities(placements, hardware, traces, power):
        within: Span | None = None
        readings: Span | None = None
        if near_ns is not None and meter.measured:
            within = meter.measured[0] + near_ns, meter.measured[1] + near_ns
            activity = activity.liveliest(3600, within) if activity.seconds > 3600 else activity
            reach = LARGEST_SKEW_NS + 10**10
            readings = activity.window[0] - near_ns - reach, activity.window[1] - near_ns + reach
        found += [Pairing(activity, series, within) for series in powers_of(meter.capture, ids, readings).values()]
    return found[:_MOST_SENSORS]


def _activities(
    placements: Sequence[Placement], hardware: Hardware, traces: Sequence[int], power: int
) -> list[tuple[Activity, list[str]]]:
    sensors = placements[power].capture.sensors
    kind = min((sensor.kind for sensor in sensors), key=PRIMARY_FIRST.index)
    covers = {
        s.id: set(hardware.inventory.covered(power, s)) if kind == "gpu" else set() for s in sensors if s.kind == kind
    }
    claims = [claim for claim in hardware.claims if any(at in traces for at, _ in claim.parts)]
    if not claims:
        return [(activity_of([(placements[at].capture, ()) for at in traces]), list(covers))]
    for claim in claims:
        groups: dict[tuple[Claim, ...], list[str]] = {}
        for sensor, covered in covers.items():
            if not covered or covered.intersection(claim.options):
                beside = (c for c in claims if c is claim or not covered or (c.certain and c.options[0] in covered))
                groups.setdefault(tuple(beside), []).append(sensor)
        if groups:
            return [(_activity(placements, traces, group), ids) for group, ids in groups.items()]
    return []


def _activity(placements: Sequence[Placement], traces: Sequence[int], claims: Sequence[Claim]) -> Activity:
    devices: dict[int, list[int]] = {}
    for at, number in (part for claim in claims for part in claim.parts if part[0] in traces):
        devices.setdefault(at, []).append(number)
    return activity_of([(placements[at].capture, numbers) for at, numbers in devices.items()])


def is_match(fit: Fit) -> bool:
    """Any two runs share a rise and a fall, so the fewer the swings, the closer the fit must be."""
    close = any(fit.swings >= swings and fit.unexplained < most for swings, most in _MATCHES)
    return fit.follows and (close or (fit.whole and fit.unexplained < _BURST))


def is_conclusive(fits: Sequence[Fit]) -> bool:
    return bool(fits) and is_match(fits[0]) and all(fits[0].beats(rival) for rival in fits[1:])
