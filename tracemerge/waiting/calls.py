"""Find one host's kernels and MPI calls that communicate, and say of each with which others it may belong."""

import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tracemerge.attribute.families import families
from tracemerge.model.columns.tables import NONE, Flags, coded, codes_of, group_ids, named, take
from tracemerge.model.exchange import Exchange, exchanges_in
from tracemerge.model.timeline import Timeline

# The first pattern that is found in a name gives its kind.
_KINDS = {
    "other": "neighbor",
    "barrier": "barrier",
    "reduce_scatter": "reduce_?scatter",
    "all_reduce": "all_?reduce|cross_device_reduce|quickreduce",
    "all_gather": "all_?gather",
    "all_to_all": "all_?(to|2)_?all",
    "send_recv": "send_?recv",
    "send": "send",
    "recv": "recv|probe",
    "broadcast": "broadcast|bcast",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
    "scan": "scan",
}
_MESSAGES = ("send", "recv", "send_recv")
_ROOTED = ("broadcast", "reduce", "gather", "scatter", "scan")  # a rank may leave these before another has joined
_MPI_CALL = (
    r"(?i)P?MPI_(Wait|Start|I?(neighbor_)?(barrier|bcast|(all)?(reduce|gather)|alltoall|scatter|(ex)?scan"
    r"|[brs]?send|m?recv)|m?probe)(?!\w*_(init|local))"
)
_RETURNS_AT_ONCE = r"(?i)P?MPI_(I|Start)"
_COMPLETES_OTHERS = r"(?i)P?MPI_(Wait|Start)"


class Channel(NamedTuple):
    """Calls that may belong together. An empty `key` means that the trace gives no way to tell."""

    key: str = ""
    meets: bool = False  # its calls end together. Otherwise each waits only for those that began before it ended
    is_stated: bool = False  # the trace names the group
    size: int = 0  # how many members it has, if that is known
    is_pairwise: bool = False


class Calls(NamedTuple):
    """One host's communication."""

    # `item` (a row of work, or NONE for an MPI call), `pid`, `device`, `stream`, `start_ns`, `end_ns`, `sequence`, and
    # `variant`, a row of `variants`
    events: pd.DataFrame
    variants: pd.DataFrame  # `library`, `kind`, `up_to_bytes`, whether it `blocks`, and `channels`, a list
    communicates: Flags  # by row of work


def find_calls(timeline: Timeline) -> Calls:
    """Find the calls, and describe each distinct one once."""
    work, ranges = timeline.work, timeline.ranges
    communicates = _communicates(work)
    kernels = work[communicates]
    # Nsight Systems describes NCCL's call, and PyTorch the kernel.
    of_call = coded(take(codes_of(ranges.exchange), kernels.operator.to_numpy()), ranges.exchange.cat.categories)
    kernels = kernels.assign(item=np.flatnonzero(communicates), of_call=of_call)
    mpi = ranges[(ranges.role == "label").to_numpy() & named(ranges.name, _MPI_CALL)]
    mpi = mpi.assign(item=NONE, device=NONE, stream=0, sequence=NONE)

    def variants(rows: pd.DataFrame, keys: list[str]) -> tuple[Any, list[Any]]:
        columns = (codes_of(rows[key]) if rows[key].dtype == "category" else rows[key].to_numpy() for key in keys)
        variant, first = group_ids(*columns)
        return variant, list(rows.iloc[first][keys].itertuples())

    def rank(pid: int) -> int | None:
        return process.rank if (process := timeline.processes.get(pid)) else None

    of_kernel, kernel_examples = variants(kernels, ["pid", "name", "shape", "label", "exchange", "of_call"])
    of_mpi, mpi_examples = variants(mpi, ["pid", "name", "exchange"])
    described = [_describe_kernel(row, rank(row.pid)) for row in kernel_examples]
    described += [_describe_mpi_call(row, rank(row.pid)) for row in mpi_examples]
    columns = ["item", "pid", "device", "stream", "start_ns", "end_ns", "sequence"]
    events = pd.DataFrame({name: np.append(kernels[name], mpi[name]).astype(np.int64) for name in columns})
    events["variant"] = np.append(of_kernel, of_mpi + len(kernel_examples))
    return Calls(events, pd.DataFrame(described), communicates)


def _communicates(work: pd.DataFrame) -> Flags:
    """Go by a kernel's own name, since a collective's operator also launches kernels that wait for nobody."""
    name, first = group_ids(codes_of(work.name))
    examples = work.iloc[first].reset_index(drop=True)
    no_operator = pd.Series(coded(np.full(len(first), NONE), []))
    return take(np.asarray(families(examples, no_operator) == "communication"), name, False)


def _kind(*names: str) -> str:
    found = (kind for name in names for kind, pattern in _KINDS.items() if re.search(pattern, name, re.IGNORECASE))
    return next(found, "other")


def _describe_kernel(row: Any, rank: int | None) -> dict[str, Any]:
    stated = exchanges_in(row.exchange) or exchanges_in(row.of_call if isinstance(row.of_call, str) else "")
    exchange = stated[0] if stated else Exchange()
    # RCCL runs every collective in one kernel, and NCCL several as sends, so the call that launched it says more.
    label = row.label if isinstance(row.label, str) and re.match("nccl|c10d", row.label) else ""
    kind = _kind(exchange.operation, label, row.name)
    if kind not in _MESSAGES:
        alike = f"{kind} {row.name} {row.shape}"  # all ranks of a collective launch the same kernel in the same shape
        is_stated = bool(exchange.group)
        key = f"{exchange.group} {kind}" if is_stated else f"{exchange.size} {alike}"
        channel = Channel(f"gpu {key}", not (is_stated and kind in _ROOTED), is_stated, exchange.size)
    elif exchange.peer != NONE and rank is not None:
        source, target = (exchange.peer, rank) if kind == "recv" else (rank, exchange.peer)
        channel = Channel(f"gpu {exchange.group} {source} to {target}", True, True, size=2, is_pairwise=True)
    else:
        is_pair = bool(exchange.group) and exchange.size == 2
        channel = Channel(f"gpu {exchange.group} messages", True, is_pair, 2 if is_pair else 0, is_pairwise=True)
    library = "NCCL" if re.search("[nr]ccl", row.name, re.IGNORECASE) else "other"
    return {"library": library, "kind": kind, "up_to_bytes": exchange.bytes, "blocks": True, "channels": [channel]}


def _describe_mpi_call(row: Any, rank: int | None) -> dict[str, Any]:
    blocks, is_wait = not re.match(_RETURNS_AT_ONCE, row.name), bool(re.match(_COMPLETES_OTHERS, row.name))
    parts = exchanges_in(row.exchange) or [Exchange()]
    kinds = [_kind(part.operation or row.name) for part in parts]
    channels = {
        _mpi_channel(part, kind, rank, meets=blocks and not is_wait) for part, kind in zip(parts, kinds, strict=True)
    }
    kind = kinds[0] if len(set(kinds)) == 1 else "send_recv" if set(kinds) <= set(_MESSAGES) else "other"
    size = max(part.bytes for part in parts)
    return {"library": "MPI", "kind": kind, "up_to_bytes": size, "blocks": blocks, "channels": sorted(channels)}


def _mpi_channel(part: Exchange, kind: str, rank: int | None, meets: bool) -> Channel:
    own = rank if part.rank == NONE else part.rank
    if kind in _MESSAGES:
        if part.peer < 0 or own is None:
            return Channel()
        ends = sorted({own, part.peer})
        return Channel(f"mpi {part.group} between {ends}", False, True, len(ends), is_pairwise=True)
    if kind == "other" or not (part.group or meets):
        return Channel()
    meets = meets and not (part.group and kind in _ROOTED)
    return Channel(f"mpi {part.group} {kind} {meets}", meets, bool(part.group), part.size)
