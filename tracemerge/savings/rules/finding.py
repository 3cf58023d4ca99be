"""What a rule gives, and the few things that several rules need."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tracemerge import text
from tracemerge.model.columns.tables import Flags, Floats, Ints
from tracemerge.savings.model import Change
from tracemerge.savings.program import Program

_LONGEST_NAME = 60


@dataclass(frozen=True, kw_only=True)
class Finding:
    """A waste, in three sentences, and its remedy as a change to the schedule."""

    seen: str  # what the trace shows
    remedy: str
    check: str  # goes on from "Afterwards, "
    changes: tuple[Change, Change, Change]  # if the remedy works poorly, as it is likely to, and at its best
    cause: str | None = None  # for a rule with several remedies: which one this is


def three_cases(change: Callable[[float], Change], values: tuple[float, float, float]) -> tuple[Change, Change, Change]:
    """Make a remedy's poor, likely and best change, from the value that says how well it works in each."""
    poor, likely, best = map(change, values)
    return poor, likely, best


def host_factor(program: Program, left: Floats | float) -> Floats:
    """Give the factor on the host's time before each event, if the share `left` remains of the part that recurs."""
    return np.asarray(1 - (1 - left) * program.recurring_host_s / np.maximum(program.host_s(), 1e-12))


def runs(program: Program, chosen: Flags) -> Ints:
    """Number the runs of chosen work that no other work and no wait interrupts. Other events have any number."""
    return np.cumsum((program.is_work & ~chosen) | program.queue.is_wait | program.events.restarts.to_numpy())


def how_many(program: Program, chosen: Flags, noun: str) -> str:
    """Count events, as in `412 kernels a step`."""
    return text.count(max(round(program.total(chosen)), 1), noun) + (" a step" if program.steps else "")


def share_of_time(program: Program, seconds: Floats) -> str:
    """Say what part of the run some events' times are, as in `31% of the time`."""
    return f"{min(program.total(seconds) / program.total(program.elapsed_s), 1):.0%} of the time"


def quoted(name: str) -> str:
    return f"“{name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + '…'}”"


def mostly_in(program: Program, amounts: Floats) -> str:
    """Name the class of module, or else the region, that has most of an amount, as in `, mostly in “Block”`."""
    modules = program.result.modules
    classes = dict(zip(modules.path, modules.module, strict=True))
    by_origin = np.bincount(program.origin, amounts * program.weight, len(program.origins))
    # A region that holds all of the work, as a step does, tells nothing.
    around_all = set.intersection(
        *(set(program.paths[origin]) for origin in np.unique(program.origin[program.is_work & (program.weight > 0)]))
    )
    places: dict[str, float] = {}
    for origin in np.flatnonzero(by_origin).tolist():
        regions = [name for name in program.paths[origin] if name not in around_all and not name.startswith("aten::")]
        place = classes.get(program.modules[origin]) or (regions[-1] if regions else "")
        places[place] = places.get(place, 0) + by_origin[origin]
    place = max(places, key=places.__getitem__, default="")
    if not place or places[place] < by_origin.sum() / 3:
        return ""
    return f", {'mostly' if places[place] > by_origin.sum() / 2 else 'above all'} in {quoted(place)}"
