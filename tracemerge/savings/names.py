"""Find the work that a name stands for: a kernel, an operator, a region, a module or a family."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.columns.tables import Flags
from tracemerge.model.errors import TracemergeError
from tracemerge.model.result import RegionPath, Result

KINDS = ("kernel", "operator", "region", "module", "family")  # a name that is several is taken for the first


@dataclass(frozen=True)
class Named:
    """What a name stands for."""

    kind: str
    name: str
    origins: Flags  # by row of the result's origins
    totals: pd.DataFrame  # its rows in a table, none inside another. Empty for an operator that calls other operators
    also: tuple[str, ...]  # the other kinds that have this name


def find(result: Result, given: str) -> Named:
    """Look up NAME or KIND:NAME. A name that nothing has is tried as a glob."""
    prefix, _, rest = given.partition(":")
    kinds, name = ((prefix,), rest) if prefix in KINDS and rest and not rest.startswith(":") else (KINDS, given)
    known = {kind: _names(result, kind) for kind in kinds}
    tests: tuple[Callable[[str], bool], ...] = (name.__eq__, lambda one: fnmatchcase(one, name.replace("[", "[[]")))
    for matches in tests:
        found = {kind: set(filter(matches, names)) for kind, names in known.items()}
        if having := [kind for kind in kinds if found[kind]]:
            kind, *also = having
            if kind == "operator":  # under NVTX every operator is a region too, with the same work
                also = [other for other in also if other != "region"]
            return Named(kind, name, *_select(result, kind, found[kind]), tuple(also))
    everything = sorted({one for names in known.values() for one in names if len(one) < 200})
    close = [one for one in everything if name.lower() in one.lower()] or get_close_matches(name, everything)
    hint = f"Did you mean {text.listed((f'{one!r}' for one in sorted(close, key=len)), 5)}?" if close else ""
    any_kind = f"{', '.join(kinds[:-1])} or {kinds[-1]}" if len(kinds) > 1 else kinds[0]
    raise TracemergeError(
        f"The result has no {any_kind} named {name!r}. "
        + (hint or "`tracemerge report` lists them, and * stands for any text.")
    )


def _groups(result: Result, by: str) -> pd.DataFrame:
    return result.groups[result.groups.by == by]


def _spellings(path: RegionPath) -> set[str]:
    """Give the ways to name the last of a path: by itself, or from the root down."""
    return {path[-1], " > ".join(path)}


def _names(result: Result, kind: str) -> set[str]:
    if kind == "kernel":
        return {*result.kernels.name, *_groups(result, "full_name").name}
    if kind == "operator":
        launched = result.origins.operators[result.origins.family != ""] if len(result.origins) else ()
        return {*_groups(result, "operator").name, *(name for names in set(launched) for name in names)}
    if kind == "family":
        return set(_groups(result, "family").name)
    paths = result.regions.path if kind == "region" else result.modules.path
    return {name for path in paths for name in _spellings(path)} | set(
        result.modules.module if kind == "module" else ()
    )


def _select(result: Result, kind: str, names: set[str]) -> tuple[Flags, pd.DataFrame]:
    """Find the origins and the totals of these names of one kind, as `Named` holds them."""
    origins = result.origins
    is_work = (origins.family != "").to_numpy(bool)
    if kind == "kernel":
        rows = result.kernels[result.kernels.name.isin(names)]
        variants = _groups(result, "full_name")
        chosen = is_work & (origins.name.isin(names) | origins.full_name.isin(names)).to_numpy()
        return chosen, rows if len(rows) else variants[variants.name.isin(names)]
    if kind == "family":
        return origins.family.isin(names).to_numpy(), _groups(result, kind).query("name in @names")
    if kind == "operator":
        chosen = _flags(
            not names.isdisjoint(path + labels) for path, labels in zip(origins.path, origins.operators, strict=True)
        )
        # The tables have only what an operator launched by itself.
        is_outer = any(not labels or labels[-1] not in names for labels in origins.operators[chosen & is_work])
        rows = _groups(result, kind)
        return chosen, rows.iloc[:0] if is_outer else rows[rows.name.isin(names)]
    table, column = (result.regions, origins.path) if kind == "region" else (result.modules, origins.modules)
    is_named = _flags(not names.isdisjoint(_spellings(path)) for path in table.path)
    if kind == "module":
        is_named |= table.module.isin(names).to_numpy()
    paths = set(table.path[is_named])

    def is_inside(path: RegionPath) -> bool:
        return any(path[:depth] in paths for depth in range(1, len(path) + 1))

    return _flags(map(is_inside, column)), table[is_named & ~_flags(is_inside(path[:-1]) for path in table.path)]


def _flags(values: Iterable[bool]) -> Flags:
    return np.fromiter(values, bool)
