"""Cutting the names of one table or plot to fit, so that different names keep different labels."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from os.path import commonprefix

from tracemerge import text
from tracemerge.report.views.wording import path_name

Name = str | tuple[str, ...]  # a name, or a region's path
_PASSES = 3  # to show one difference can hide another
_WORD = re.compile(r"[^\W_]{1,12}")


def labels(names: Iterable[Name], most: int, width: Callable[[str], int] = len) -> list[str]:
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
    places: dict[Name, list[int]] = {name: [] for name in whole}
    for _ in range(_PASSES):
        for group in _alike(cut):
            differences = _differences([whole[name] for name in group])
            for name in group:
                places[name] += differences[whole[name]]
                cut[name] = _cut(whole[name], places[name], most, width)
    for number, name in enumerate((name for group in _alike(cut) for name in group), 1):
        cut[name] = f"{_cut(whole[name], [], most - len(f' #{number}'), width)} #{number}"
    return [cut[name] for name in given]


def _alike(cut: dict[Name, str]) -> list[list[Name]]:
    groups: dict[str, list[Name]] = {}
    for name, label in cut.items():
        groups.setdefault(label, []).append(name)
    return [group for group in groups.values() if len(group) > 1]


def _differences(names: list[str]) -> dict[str, list[int]]:
    """Find, for each name, every place at which another that was equal so far departs from it."""
    ordered = sorted(set(names))
    shared = [len(commonprefix(pair)) for pair in pairwise(ordered)]  # noqa: RUF071 (these are no files)
    places: dict[str, list[int]] = {name: [] for name in ordered}
    # In sorted order, two names share as much as the least that neighbours between them do.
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
    rank = {at: min(at, 2.0 * (size - at)) for at in (*range(min(most, size)), *range(max(size - most, 0), size))}
    for word in _WORD.finditer(name) if places else ():
        if any(word.start() <= place <= word.end() for place in places):
            rank |= dict.fromkeys(range(*word.span()), 3.5)
    rank |= {min(place, size - 1): -1 for place in places}
    order = sorted(rank, key=rank.__getitem__)

    def keeping(count: int) -> str:
        kept = pairwise([-1, *sorted(order[:count]), size])
        return "".join("…" * (at - before > 1) + name[at : at + 1] for before, at in kept)

    too_many = bisect_left(range(len(order) + 1), True, key=lambda count: width(keeping(count)) > most)
    return keeping(max(too_many - 1, 0))
