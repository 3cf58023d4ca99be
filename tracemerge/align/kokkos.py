"""Kokkos's labels, where a profiler traced the kernels that they stand for."""

import numpy as np
import pandas as pd

from tracemerge.model.tables import NONE, Flags, Ints, coded, codes_of, take

_PREFIX = "kokkos: "  # the connector puts it before the labels of kernels and copies in NVTX and roctx
_DOMAIN = "Kokkos"


def labelled(ranges: pd.DataFrame, traced: bool) -> pd.DataFrame:
    """Make labels of the ranges around Kokkos's launches. Without a device trace they are only launch times."""
    names = ranges.name.cat.categories
    forwarded = np.asarray(names.str.startswith(_PREFIX), bool)[codes_of(ranges.name)]
    own = forwarded | ((ranges.role == "launch").to_numpy() & _of_kokkos(ranges))
    if not own.any():
        return ranges
    return ranges.assign(
        name=coded(codes_of(ranges.name), names.str.removeprefix(_PREFIX)),
        role=_replaced(ranges.role, own, "label" if traced else "launch"),
        domain=_replaced(ranges.domain, forwarded, _DOMAIN),
    )


def renamed(work: pd.DataFrame, ranges: pd.DataFrame, label: Ints) -> pd.DataFrame:
    """A kernel takes the label that it was launched under, in place of its template's name."""
    named = take(_of_kokkos(ranges), label, False) & (work.kind == "kernel").to_numpy()
    if not named.any():
        return work
    templates, labels = work.short_name.cat.categories, ranges.folded.cat.categories
    label_code = take(codes_of(ranges.folded).astype(np.int32), label, NONE) + len(templates)
    return work.assign(
        short_name=coded(
            np.where(named, label_code, codes_of(work.short_name)), templates.append(labels)
        ).remove_unused_categories()
    )


def _of_kokkos(ranges: pd.DataFrame) -> Flags:
    return np.asarray(ranges.domain.cat.categories.str.startswith(_DOMAIN), bool)[codes_of(ranges.domain)]


def _replaced(column: pd.Series, where: Flags, value: str) -> pd.Categorical:
    known = column.cat.categories
    return coded(np.where(where, len(known), codes_of(column).astype(np.int32)), [*known, value])
