"""One host's rows for regions, kernels and processes."""

from itertools import takewhile

import numpy as np
import pandas as pd
from scipy import sparse

from tracemerge.attribute import launched
from tracemerge.attribute.ledger import BESIDE, Ledger
from tracemerge.model.tables import NONE, Floats, Ints, codes_of, group_ids
from tracemerge.model.timeline import Timeline


def descendants(parent: Ints) -> sparse.csr_array:
    """Paths by paths: one where the column is the row itself or lies below it."""
    below = above = np.arange(len(parent))
    rows, columns = [above], [below]
    while len(above):
        kept = parent[above] != NONE
        above, below = parent[above][kept], below[kept]
        rows.append(above)
        columns.append(below)
    at = np.concatenate(rows), np.concatenate(columns)
    return sparse.csr_array((np.ones(len(at[0])), at), (len(parent), len(parent)))


def regions(timeline: Timeline, ledger: Ledger) -> pd.DataFrame:
    count, opened = len(timeline.paths), timeline.ranges[timeline.ranges.role == "region"]
    tree, path = descendants(timeline.paths.parent.to_numpy()), opened.path.to_numpy()
    rows = ledger.charges.totals(ledger.path, count, tree)
    own = np.bincount(ledger.path + 1, np.nan_to_num(ledger.charges.energy_j()), count + 1)[1:]
    host_s = np.bincount(path, (opened.end_ns - opened.start_ns).to_numpy() / 1e9, count)
    beside = {
        kind: charges.totals(ledger.stretch_path, count, tree).energy_j for kind, charges in ledger.beside.items()
    }
    return rows.assign(
        path=pd.Series(timeline.path_names(), dtype=object),
        calls=np.bincount(path, minlength=count),
        self_j=np.where(rows.energy_j.isna(), np.nan, own),
        idle_j=np.bincount(path, _idle_once(timeline, ledger, opened), count),
        host_s=host_s,
        **{f"{kind}_j": beside.get(kind, np.nan) for kind in BESIDE},
    )


def idle(timeline: Timeline, ledger: Ledger, ranges: pd.DataFrame) -> Floats:
    """Each range's idle energy, where a device trace can tell it."""
    if ledger.basis != "launches" or not ledger.charges.parts:
        return np.full(len(ranges), np.nan)
    times = ranges.start_ns.to_numpy(), ranges.end_ns.to_numpy()
    return launched.idle_during(timeline, ledger.charges, ranges.pid.to_numpy(), *times)


def _idle_once(timeline: Timeline, ledger: Ledger, opened: pd.DataFrame) -> Floats:
    """Time in which a process has one path open on several threads counts for the first only."""
    ordered = (
        opened[["pid", "path", "start_ns", "end_ns"]].reset_index(drop=True).sort_values("start_ns", kind="stable")
    )
    keys = [ordered.pid, ordered.path]
    reach = ordered.end_ns.groupby(keys).cummax().groupby(keys).shift(fill_value=np.iinfo(np.int64).min)
    ordered["start_ns"] = np.clip(reach, ordered.start_ns, ordered.end_ns)
    return idle(timeline, ledger, ordered.sort_index())


def kernels(timeline: Timeline, ledger: Ledger) -> pd.DataFrame:
    """One row for each short name. `full_name` is that of the variant that ran longest."""
    if ledger.basis == "launches":
        calls = timeline.work
        name, kind, item_name = calls.short_name, calls.kind, codes_of(calls.short_name)
    else:
        timed = timeline.ranges.role.isin(["kernel", "launch"]).to_numpy()
        calls = timeline.ranges[timed]
        name, kind = calls.folded, calls.role
        item_name = np.where(timed, codes_of(timeline.ranges.folded), NONE)[ledger.range]
    code, count = codes_of(name), len(name.cat.categories)
    seconds = (calls.end_ns.to_numpy() - calls.start_ns.to_numpy()) / 1e9
    variant, first = group_ids(codes_of(calls.name), calls.path.to_numpy())
    paths = [*timeline.path_names(), ()]
    variants = pd.DataFrame(
        {
            "code": code[first],
            "full_name": calls.name.iloc[first].to_numpy(str),
            "kind": kind.iloc[first].to_numpy(str),
            "region": pd.Series([paths[path] for path in calls.path.iloc[first]], dtype=object),
            "seconds": np.bincount(variant, seconds),
        }
    )
    by_name = variants.sort_values("seconds", ascending=False, kind="stable").groupby("code")
    rows = ledger.charges.totals(item_name, count).assign(
        name=name.cat.categories,
        calls=np.bincount(code, minlength=count),
        time_s=np.bincount(code, seconds, count),
        sharing_s=np.bincount(code, seconds * ledger.sharing, count) if ledger.basis == "launches" else 0.0,
        region=by_name.region.agg(common_region),
    )
    rows = rows.join(by_name[["full_name", "kind"]].first(), how="inner")
    rows.loc[rows.kind == "launch", "energy_j"] = np.nan
    return rows.reset_index(drop=True)


def common_region(paths: pd.Series) -> tuple[str, ...]:
    levels = zip(min(paths), max(paths), strict=False)
    return tuple(name for name, _ in takewhile(lambda names: names[0] == names[1], levels))


def processes(timeline: Timeline, ledger: Ledger) -> pd.DataFrame:
    group, first = group_ids(ledger.pid)
    pids = ledger.pid[first].tolist()
    known = [timeline.processes.get(pid) for pid in pids]
    return ledger.charges.totals(group, len(first)).assign(
        host=timeline.host,
        pid=pids,
        name=[process and process.name for process in known],
        rank=pd.array([process and process.rank for process in known], "Int64"),
    )
