"""Sum one host's energy by the parts of a model: its modules, and its operators' shapes."""

import numpy as np
import pandas as pd
from scipy import sparse

from tracemerge.attribute.assign.energy import HostEnergy
from tracemerge.model.columns.tables import NONE, Ints, codes_of, group_ids, take
from tracemerge.model.operators import flop
from tracemerge.model.timeline import Timeline, path_names
from tracemerge.totals.regions import descendants


def _column(assigned: HostEnergy, name: str, absent: int) -> Ints:
    """Return a column of the bundles. With no device trace there is no such column, and every value is `absent`."""
    return assigned.bundles[name].to_numpy() if name in assigned.bundles else np.full(len(assigned.bundles), absent)


def _sum_instances(assigned: HostEnergy, members: sparse.csr_array) -> pd.DataFrame:
    """Sum energy and launches by row of `members`, whose columns are the module instances."""
    module, count = _column(assigned, "module", NONE).astype(np.int32), members.shape[1]
    launches = members @ np.bincount(module + 1, assigned.bundles.calls, count + 1)[1:]
    return assigned.by_bundle.totals(module, count, members).assign(launches=launches.astype(np.int64))


def instances(timeline: Timeline, assigned: HostEnergy) -> pd.DataFrame:
    """Sum each module instance with its children."""
    modules, module = timeline.modules, _column(assigned, "module", NONE).astype(np.int32)
    tree, joules = descendants(modules.parent.to_numpy()), np.nan_to_num(assigned.by_bundle.energy_j())
    own, backward = (
        np.bincount(module + 1, joules * counted, len(modules) + 1)[1:]
        for counted in (1, _column(assigned, "backward", 0))
    )
    rows, is_unlinked = (
        _sum_instances(assigned, tree),
        any(one.code == "backward_unlinked" for one in timeline.warnings),
    )
    return rows.assign(
        path=pd.Series(path_names(modules), dtype=object),
        name=modules.name.astype(str),
        module=modules.kind.astype(str),
        calls=modules.calls,
        self_j=np.where(rows.energy_j.isna(), np.nan, own),
        backward_j=np.where(rows.energy_j.isna() | is_unlinked, np.nan, tree @ backward),
    )


def classes(timeline: Timeline, assigned: HostEnergy) -> pd.DataFrame:
    """Sum each module class with its children, as rows of `groups`. A class within itself counts once."""
    modules = timeline.modules
    kind, names = codes_of(modules.kind).astype(np.int32), modules.kind.cat.categories
    own = sparse.csr_array((np.ones(len(kind)), (kind, np.arange(len(kind)))), (len(names), len(kind)))
    rows = _sum_instances(assigned, sparse.csr_array((own @ descendants(modules.parent.to_numpy())).sign()))
    calls = np.bincount(kind, modules.calls, len(names)).astype(np.int64)
    return rows.assign(by="module", name=names, calls=calls, idle_j=np.nan)


def operator_calls(timeline: Timeline) -> Ints:
    """List the ranges that are calls of an operator and launched work themselves."""
    launched = np.zeros(len(timeline.ranges) + 1, bool)
    launched[timeline.work.operator.to_numpy()] = True
    return np.flatnonzero(launched[:-1])


def shapes(timeline: Timeline, assigned: HostEnergy) -> pd.DataFrame:
    """Sum by operator and inputs, where the trace gives those, with the FLOP of all calls."""
    ranges, calls = timeline.ranges, operator_calls(timeline)
    calls = calls[(ranges.inputs.iloc[calls] != "").to_numpy()]
    group, first = group_ids(codes_of(ranges.folded)[calls], codes_of(ranges.inputs)[calls])
    by_range = np.full(len(ranges), NONE, np.int32)
    by_range[calls] = group
    names, inputs = (ranges[column].iloc[calls[first]].astype(str).to_numpy() for column in ("folded", "inputs"))
    counts = np.bincount(group, minlength=len(first))
    rows = assigned.by_bundle.totals(take(by_range, _column(assigned, "operator", NONE)), len(first))
    each = np.array([flop(*pair) for pair in zip(names, inputs, strict=True)], float)
    return rows.assign(name=pd.array(names, str), inputs=pd.array(inputs, str), calls=counts, flop=counts * each)
