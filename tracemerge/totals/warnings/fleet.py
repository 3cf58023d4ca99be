"""Warnings about the hosts as a whole: who is missing, and what many of them say alike."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from tracemerge import text
from tracemerge.model.codes import Code, Level
from tracemerge.model.errors import Caveat

_SPELLED_OUT = 4  # hosts that may each give the same warning in their own words


@dataclass(frozen=True)
class Presence:
    """What one host's inputs covered."""

    host: str | None
    basis: str
    measured: bool
    ranks: frozenset[int]
    unranked: int  # processes whose rank no input gives
    world_size: int  # the job had at least this many ranks


def missing(hosts: Sequence[Presence]) -> Iterator[Caveat]:
    """Warn of ranks with no trace, and of hosts that have only power or only a trace."""
    yield from _missing_ranks(hosts)
    fullest = "launches" if any(host.basis == "launches" for host in hosts) else "spans"
    untraced = [host.host for host in hosts if host.basis != fullest]
    if 0 < len(untraced) < len(hosts):
        yield Caveat(
            "untraced_hosts",
            f"There is no trace of {len(untraced):,} of {len(hosts):,} hosts: {host_list(untraced)}. Their energy is "
            "measured, but no kernel has it, nor any region without markers. Add their traces for the job's totals.",
        )
    unmeasured = [host.host for host in hosts if not host.measured]
    if 0 < len(unmeasured) < len(hosts):
        yield Caveat(
            "unmeasured_hosts",
            f"There is no power for {len(unmeasured):,} of {len(hosts):,} hosts: {host_list(unmeasured)}. Their time "
            "counts and their energy does not, so the totals are too low. Add their recordings.",
        )


def _missing_ranks(hosts: Sequence[Presence]) -> Iterator[Caveat]:
    """Warn of ranks with no trace, unless only one rank was traced, which is common and plain to see."""
    ranks = sorted({rank for host in hosts for rank in host.ranks if rank >= 0})
    if len(ranks) < 2:
        return
    size = max(ranks[-1] + 1, *(host.world_size for host in hosts))
    absent = size - len(ranks)
    if absent > sum(host.unranked for host in hosts):
        gaps = [(before + 1, after - 1) for before, after in pairwise([-1, *ranks, size]) if after > before + 1]
        yield Caveat(
            "missing_ranks",
            f"The totals lack {text.count(absent, 'rank')} of at least {size:,}: "
            f"{','.join(_run(str(first), str(last)) for first, last in gaps)}. Add their traces for the job's totals.",
        )


def folded(said: Sequence[tuple[str | None, Sequence[Caveat]]]) -> list[Caveat]:
    """Fold the warnings that many hosts give, with one code and cause, into one that lists the hosts."""
    alike: dict[tuple[Code, str, Level], list[tuple[str | None, Caveat]]] = {}
    for host, caveats in said:
        for caveat in caveats:
            alike.setdefault((caveat.code, caveat.cause, caveat.level), []).append((host, caveat))
    found: list[Caveat] = []
    for (code, _, level), members in alike.items():
        hosts, caveats = (list(dict.fromkeys(column)) for column in zip(*members, strict=True))
        if len(hosts) > _SPELLED_OUT and (len(caveats) > 1 or len(hosts) < len(said)):
            message = f"On {len(hosts):,} hosts ({host_list(hosts)}), for example: {caveats[0].message}"
            caveats = [Caveat(code, message, level=level)]
        found += caveats
    return found


def host_list(hosts: Iterable[str | None]) -> str:
    """Write hosts as Slurm does: `login,node[08-11,15]`."""
    families: dict[tuple[str, str], list[str]] = {}
    names = []
    for host in map(str, hosts):
        if parts := re.fullmatch(r"(.*?)([0-9]{1,9})(\D*)", host):
            families.setdefault((parts[1], parts[3]), []).append(parts[2])
        else:
            names.append(host)
    for (prefix, suffix), numbers in families.items():
        runs: list[list[str]] = []
        for number in sorted(numbers, key=lambda number: (len(number), number)):
            if runs and number == str(int(runs[-1][1]) + 1).zfill(len(runs[-1][0])):
                runs[-1][1] = number
            else:
                runs.append([number, number])
        listed = ",".join(_run(*run) for run in runs)
        names.append(f"{prefix}[{listed}]{suffix}" if len(numbers) > 1 else f"{prefix}{listed}{suffix}")
    return ",".join(sorted(names))


def _run(first: str, last: str) -> str:
    return first if first == last else f"{first}-{last}"
