"""What a trace says of a kernel or call that communicates: with whom, and how much.

Tables of work and of ranges hold this in their column `exchange`, as text, so that the many calls which repeat one
exchange take no more room than their name. A call can take part in several, as `MPI_Waitall` does.
"""

import json
from typing import NamedTuple

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import NONE, Ints, coded, group_ids

_MOST_PARTS = 512  # a call that takes part in more is not described


class Exchange(NamedTuple):
    """One collective, or one message. Each field's default means that the trace does not say."""

    operation: str = ""  # as the library names it. For a wait, that of the call whose request it completes
    group: str = ""  # the communicator, in words that are the same on all of its ranks and on no others
    size: int = 0  # how many ranks that has
    bytes: int = 0  # rounded up to a power of two
    peer: int = NONE  # of a message: the other rank
    rank: int = NONE  # the caller, if `peer` counts within the group and not within the job


def exchange_column(events: int, event: Ints, parts: pd.DataFrame) -> pd.Categorical:
    """Make the column `exchange` for a table of so many events.

    `parts` has any of the fields of `Exchange` as columns, with nulls for what is not known. `event` gives the event
    that each of its rows describes.
    """
    known = {name: parts[name].fillna(absent) for name, absent in Exchange._field_defaults.items() if name in parts}
    if "bytes" in known:
        size = known["bytes"].to_numpy(float).clip(0, 2.0**60)
        known["bytes"] = pd.Series(np.where(size > 0, np.exp2(np.ceil(np.log2(np.maximum(size, 1)))), 0))
    types = {name: type(Exchange._field_defaults[name]) for name in known}
    columns = {name: values.to_numpy(object if types[name] is str else np.int64) for name, values in known.items()}
    part, examples = group_ids(*columns.values())
    described = [Exchange(**{name: types[name](columns[name][row]) for name in columns}) for row in examples]

    # Events with the same set of parts have the same sum of those parts' random numbers.
    once = group_ids(event, part)[1]
    event, part = event[once], part[once]
    sums = np.zeros(events, np.int64)
    np.add.at(sums, event, np.random.default_rng(0).integers(1, 2**52, len(described))[part])
    code, first = group_ids(sums)
    lists: list[list[Exchange]] = [[] for _ in first]
    for row in np.flatnonzero(np.isin(event, first)):
        lists[code[event[row]]].append(described[part[row]])
    return coded(code, [json.dumps(sorted(one)) if 0 < len(one) <= _MOST_PARTS else "" for one in lists])


def exchanges_in(text: str) -> list[Exchange]:
    """Read one value of the column `exchange`."""
    return [Exchange(*fields) for fields in json.loads(text or "[]")]
