"""Names as reports write them: cut to fit, in such a way that different names stay different."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from heapq import heappop, heappush
from itertools import accumulate, chain, groupby, islice

import pandas as pd

from tracemerge import text
from tracemerge.model.columns.tables import NONE
from tracemerge.model.schema.sensors import SensorRow

KINDS = {"gpu": "GPU", "cpu": "CPU", "memory": "memory", "node": "node"}
NameOrPath = str | tuple[str, ...]
_ABBREVIATION = re.compile("^[A-Za-z]{4}(?=[a-z]{3})")  # of a long first word
_WORD = re.compile(
    f"(?:{_ABBREVIATION.pattern}"
    r"|\d{1,5}(?:x\d{1,5})+"  # the size of a tile
    r"|[A-Z]{0,6}[a-z]{1,14}(?:\d{1,5}(?![\dx])|[A-Z](?![A-Za-z]))?"  # as in sm90 and coopA; camelCase has several
    r"|[^\W_]{1,8}|.)[\W_]{0,4}"
)
_FORK = 0.7  # a word sets a name apart if it leaves at most this part of the names that were alike so far
_BEFORE_GAP = re.compile(r"(?<=[^\W_])[\W_]+(?=…)")
_MOST_WORDS = 100  # of a label
_MOST_RIVALS = 1_000  # as many as a page's table holds


def sensor_count(number: int, kind: str) -> str:
    return text.count(number, f"{KINDS[kind]} sensor")


def sensor_name(sensor: SensorRow) -> str:
    """Name a sensor as warnings do. Lacking that, a UUID loses its middle, since they can differ at either end."""
    id = one_line(sensor.label or sensor.id, 18 if sensor.id.startswith("GPU-") and not sensor.label else 40)
    return f"{one_line(sensor.name, 40)} ({id})" if sensor.name else id


def process_names(rows: pd.DataFrame) -> list[str]:
    """Name processes by rank where there is one, else by host and process id."""
    several_hosts = rows.host.nunique() > 1
    names = []
    for host, pid, rank in zip(rows.host, rows.pid, rows["rank"], strict=True):
        name = f"rank {int(rank)}" if pd.notna(rank) else "all processes" if pid == NONE else f"pid {pid}"
        names.append(f"{name} on {one_line(host, 40)}" if several_hosts and isinstance(host, str) else name)
    return names


def per(unit: str | None) -> str:
    """Write ` per UNIT`, with the unit as the user spelled it, or nothing if there is none."""
    built_in = {"input_token": "input token", "output_token": "output token"}
    return f" per {one_line(built_in.get(unit, unit), 24)}" if unit else ""


def one_line(name: str, most: int = 60) -> str:
    """Make any text one printable line. A long one loses its middle. `labels` is for kernels and regions."""
    if len(name) > most:
        name = f"{name[: most * 2 // 3]}…{name[-(most // 3 - 1) :]}"
    return text.printable(name)


def path_name(path: Sequence[str], most: int = 80) -> str:
    return labels([tuple(path)], most)[0]


def label(name: str, among: Iterable[str]) -> str:
    """Shorten a name for a sentence, keeping what tells it from the others of its table."""
    return labels([name], 80, among=among)[0]


def labels(
    names: Iterable[NameOrPath], most: int, width: Callable[[str], int] = len, among: Iterable[NameOrPath] = ()
) -> list[str]:
    """Shorten each name or path to one printable line whose `width` is at most `most`.

    A name loses whole words, and keeps longest those that tell it from the other names and from those `among` which
    it stands. A path first loses its outer regions. Labels that are still alike are numbered.
    """
    given = list(names)
    known = (*given, *islice(among, _MOST_RIVALS))
    whole = {name: text.printable(name if isinstance(name, str) else " > ".join(name)) for name in known}
    vocabulary = cache(lambda: _Vocabulary(whole.values()))

    def shortened(name: NameOrPath, room: int) -> str:
        return whole[name] if width(whole[name]) <= max(room, 0) else vocabulary().cut(whole[name], room, width)

    def inner_regions(path: tuple[str, ...]) -> str:
        tails = (text.printable(" > ".join(("…", *path[outer:]))) for outer in range(1, len(path))[-_MOST_WORDS:])
        return next((tail for tail in chain([whole[path]], tails) if width(tail) <= most), "") or shortened(path, most)

    cut = {name: shortened(name, most) if isinstance(name, str) else inner_regions(name) for name in given}
    cut |= {name: shortened(name, most) for name in _with_same_label(cut)}
    for number, name in enumerate(_with_same_label(cut), 1):
        cut[name] = f"{shortened(name, most - width(f' #{number}'))} #{number}"
    return [cut[name] for name in given]


def _with_same_label(cut: dict[NameOrPath, str]) -> list[NameOrPath]:
    uses = Counter(cut.values())
    return [name for name in cut if uses[cut[name]] > 1]


class _Vocabulary:
    """The words of some names, and which of them tell the names apart."""

    def __init__(self, names: Iterable[str]) -> None:
        self.words: dict[str, list[str]] = {name: _WORD.findall(name) for name in names}
        self.uses = Counter(word for words in self.words.values() for word in set(words))
        # A name's first words are known by their hash, and this counts the names that begin with them.
        self.beginnings = Counter(key for words in self.words.values() for key in _beginnings(words))

    def cut(self, name: str, most: int, width: Callable[[str], int]) -> str:
        """Keep as many words as fit, or else the first letters."""
        words, order = self.words[name], self._most_telling_first(self.words[name])

        def with_words(count: int) -> str:
            runs = groupby(range(len(words)), set(order[:count]).__contains__)
            return _BEFORE_GAP.sub("", "".join("".join(words[at] for at in run) if kept else "…" for kept, run in runs))

        if count := bisect_right(range(1, len(order) + 1), most, key=lambda count: width(with_words(count))):
            return with_words(count)
        return name[: bisect_right(range(1, len(name)), most, key=lambda count: width(f"{name[:count]}…"))] + "…"

    def _most_telling_first(self, words: list[str]) -> list[int]:
        """Order a name's words: the first, those that set it apart, and then the rarest neighbours of those."""
        alike = [self.beginnings[key] for key in _beginnings(words)]
        order = [0, *(at for at in range(1, len(words)) if alike[at] <= _FORK * alike[at - 1])]
        # A kernel's functor and a path's last region say most about what it does.
        order += [at for at, word in enumerate(words[:-1], 1) if word.endswith(("[", " > "))][-1:]
        if _ABBREVIATION.match("".join(words[:2])):
            order.append(1)
        waiting = [(0, place, at) for place, at in enumerate(order)]
        heappush(waiting, (self.uses[words[-1]], len(order), len(words) - 1))
        kept: dict[int, None] = {}
        while waiting and len(kept) < _MOST_WORDS:
            at = heappop(waiting)[-1]
            kept[at] = None
            for beside in {max(at - 1, 0), min(at + 1, len(words) - 1)} - kept.keys():
                heappush(waiting, (self.uses[words[beside]], len(kept), beside))
        return list(kept)


def _beginnings(words: list[str]) -> list[int]:
    return list(accumulate(words, lambda before, word: hash((before, word)), initial=0))[1:]
