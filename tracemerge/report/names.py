"""Names as reports write them: cut to fit, in such a way that different names stay different."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from os.path import commonprefix

import pandas as pd

from tracemerge import text
from tracemerge.model.columns.tables import NONE
from tracemerge.model.schema.sensors import SensorRow

KINDS = {"gpu": "GPU", "cpu": "CPU", "memory": "memory", "node": "node"}
NameOrPath = str | tuple[str, ...]
_PASSES = 3  # making room for one difference can hide another
_WORD = re.compile(r"[^\W_]{1,12}")


def sensor_count(number: int, kind: str) -> str:
    return text.count(number, f"{KINDS[kind]} sensor")


def sensor_name(sensor: SensorRow) -> str:
    """Name a sensor. A UUID loses its middle, since those of one machine can differ at either end."""
    label = clipped(sensor.id, 18 if sensor.id.startswith("GPU-") else 40)
    return f"{clipped(sensor.name, 40)} ({label})" if sensor.name else label


def process_names(rows: pd.DataFrame) -> list[str]:
    """Name processes by rank where there is one, else by host and process id."""
    several_hosts = rows.host.nunique() > 1
    names = []
    for host, pid, rank in zip(rows.host, rows.pid, rows["rank"], strict=True):
        name = f"rank {int(rank)}" if pd.notna(rank) else "all processes" if pid == NONE else f"pid {pid}"
        names.append(f"{name} on {clipped(host, 40)}" if several_hosts and isinstance(host, str) else name)
    return names


def per(unit: str | None) -> str:
    """Write ` per UNIT`, with the unit as the user spelled it, or nothing if there is none."""
    built_in = {"input_token": "input token", "output_token": "output token"}
    return f" per {clipped(built_in.get(unit, unit), 24)}" if unit else ""


def clipped(name: str, most: int = 60) -> str:
    """Make a name one printable line. A long one loses its middle, since templates differ at both ends."""
    if len(name) > most:
        name = f"{name[: most * 2 // 3]}…{name[-(most // 3 - 1) :]}"
    return text.printable(name)


def path_name(path: Sequence[str], most: int = 80) -> str:
    """Write a path in about `most` characters, dropping the outer regions first."""
    kept = [clipped(name, most) for name in path[-most:]]
    while len(kept) > 1 and len(" > ".join(kept)) > most:
        del kept[0]
    return " > ".join(kept if len(kept) == len(path) else ["…", *kept])


def labels(names: Iterable[NameOrPath], most: int, width: Callable[[str], int] = len) -> list[str]:
    """Cut each name or path to one printable line whose `width` is at most `most`.

    A long name loses its middle. Names that would then look alike keep the words in which they differ, and are
    numbered if even those do not fit. Equal names get equal labels.
    """
    given = list(names)
    whole = {name: text.printable(name if isinstance(name, str) else " > ".join(name)) for name in given}
    cut = {
        name: _cut(words if isinstance(name, str) else path_name(name, most), [], most, width)
        for name, words in whole.items()
    }
    places: dict[NameOrPath, list[int]] = {name: [] for name in whole}
    for _ in range(_PASSES):
        for group in _same_labels(cut):
            differences = _differences([whole[name] for name in group])
            for name in group:
                places[name] += differences[whole[name]]
                cut[name] = _cut(whole[name], places[name], most, width)
    for number, name in enumerate((name for group in _same_labels(cut) for name in group), 1):
        cut[name] = f"{_cut(whole[name], [], most - len(f' #{number}'), width)} #{number}"
    return [cut[name] for name in given]


def _same_labels(cut: dict[NameOrPath, str]) -> list[list[NameOrPath]]:
    groups: dict[str, list[NameOrPath]] = {}
    for name, label in cut.items():
        groups.setdefault(label, []).append(name)
    return [group for group in groups.values() if len(group) > 1]


def _differences(names: list[str]) -> dict[str, list[int]]:
    """Find, for each name, the positions at which it first differs from each of the others."""
    ordered = sorted(set(names))
    shared = [len(commonprefix(pair)) for pair in pairwise(ordered)]  # noqa: RUF071 (these are no files)
    places: dict[str, list[int]] = {name: [] for name in ordered}
    # In sorted order, the prefix that two names share is the shortest of those shared by the neighbours between them.
    for along, lengths in ((ordered[1:], shared), (ordered[-2::-1], shared[::-1])):
        rising: list[int] = []
        for name, length in zip(along, lengths, strict=True):
            rising = [*rising[: bisect_left(rising, length)], length]
            places[name] += rising
    return places


def _cut(name: str, places: Sequence[int], most: int, width: Callable[[str], int]) -> str:
    """Keep as much as fits: first the words at `places`, then what is nearest to the start and the end."""
    if width(name) <= most:
        return name
    size = len(name)
    if not places and width is len and most > 1:  # the usual case, which needs no search
        return f"{name[: most - 1 - most // 3]}…{name[size - most // 3 :]}"
    # Letters are kept in the order of their rank, the lowest first.
    rank = {at: min(at, 2.0 * (size - at)) for at in (*range(min(most, size)), *range(max(size - most, 0), size))}
    for word in _WORD.finditer(name) if places else ():
        if any(word.start() <= place <= word.end() for place in places):
            rank |= dict.fromkeys(range(*word.span()), 3.5)
    rank |= {min(place, size - 1): -1 for place in places}
    order = sorted(rank, key=rank.__getitem__)

    def with_letters(count: int) -> str:
        kept = pairwise([-1, *sorted(order[:count]), size])
        return "".join(("…" if at - before > 1 else "") + name[at : at + 1] for before, at in kept)

    too_many = bisect_left(range(len(order) + 1), True, key=lambda count: width(with_letters(count)) > most)
    return with_letters(max(too_many - 1, 0))
