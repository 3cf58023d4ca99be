"""Give the servers' figures their bounds, and make the result's tables from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.attribute.bounds import half_width, interval
from tracemerge.model.columns.intervals import union
from tracemerge.model.columns.tables import LABEL
from tracemerge.model.confidence import Z95
from tracemerge.model.errors import Caveat
from tracemerge.model.result import Result
from tracemerge.model.schema.serving import BATCHES, REQUESTS
from tracemerge.serving import parameters
from tracemerge.serving.check.verdict import Verdict, judge
from tracemerge.serving.groups import by_labels
from tracemerge.serving.server import Server, Servers
from tracemerge.serving.traffic import or_typical, traffic_of

_FIGURES = ["energy_j", "low_j", "high_j", "prefill_j", "decode_j", "cost_j"]


@dataclass(frozen=True)
class _Judged:
    """A server whose figures stand."""

    server: Server
    verdict: Verdict
    rows: pd.DataFrame  # by request: _FIGURES, and what groups.by_labels needs

    @property
    def low_factor(self) -> float:
        """That of the verdict, for all of its energy."""
        return float((self.rows.energy_j * self.verdict.low_factor).sum() / max(self.rows.energy_j.sum(), 1e-30))


def with_requests(result: Result, log: pd.DataFrame, servers: Servers) -> Result:
    """Add `requests`, `batches`, the rows of `per_unit` and `groups`, and the warnings. The user's own units stand."""
    judged, caveats = _judge_all(log, servers)
    figures = _figures(log, judged)
    requests, unphased = _requests(log, servers, figures), _count_without_phases(figures)
    units = _units(
        judged,
        log[figures.energy_j.notna() if judged else log.timed & bool(servers)],
        phased=bool(judged) and not unphased,
    )
    caveats += [
        *_unread(log, servers, judged, len(result.sensors) > 0),
        *_phases(judged, unphased),
        *_warn_of_failures(log),
    ]
    return replace(
        result,
        requests=requests,
        batches=result.batches if unphased or not judged or len(servers) > 1 else _batches(judged[0]),
        per_unit=_stack_rows(result.per_unit, units[~units.unit.isin(result.per_unit.unit)]),
        groups=_stack_rows(result.groups, by_labels(log, figures)),
        warnings=(*result.warnings, *caveats),
    )


def request_figures(log: pd.DataFrame, servers: Servers) -> pd.DataFrame:
    """Give the log's requests with _FIGURES, at their corrected times."""
    figures, shift_ns = _figures(log, _judge_all(log, servers)[0]), _shifts_ns(log, servers)
    return log.assign(start_ns=log.start_ns + shift_ns, end_ns=log.end_ns + shift_ns, **figures[_FIGURES])


def _stack_rows(rows: pd.DataFrame, more: pd.DataFrame) -> pd.DataFrame:
    filled = [frame for frame in (rows, more) if len(frame)]
    return pd.concat(filled, ignore_index=True) if filled else rows


def _judge_all(log: pd.DataFrame, servers: Servers) -> tuple[list[_Judged], list[Caveat]]:
    judged, caveats = [], list[Caveat]()
    for gpus, server in servers.items():
        own = log[log.gpu.isin(gpus)]
        verdict = judge(server, own)
        caveats += verdict.caveats
        if verdict.stands:
            judged.append(_Judged(server, verdict, _with_bounds(server, verdict, own)))
    return judged, caveats


def _with_bounds(server: Server, verdict: Verdict, log: pd.DataFrame) -> pd.DataFrame:
    """Bound one server's requests, and give them the errors that groups.by_labels sums."""
    rows, low_factor = server.requests, verdict.low_factor
    energy, missing_j = (rows.prefill_j + rows.decode_j).to_numpy(), rows.missing_j.to_numpy()
    if verdict.unequal:  # a request may have had some of the GPUs to itself, or a small part of one
        sensors, in_flight_s = server.witnesses.sensors, (log.end_ns - log.start_ns)[rows.index].to_numpy() / 1e9
        missing_j = missing_j + in_flight_s * sensors.working_w.sum()
        low_factor = np.zeros(len(rows))
    sd = np.hypot(rows.sd_j.to_numpy(), parameters.REPLICA_SD * energy if verdict.replicas else 0)
    low, high = interval(energy, Z95 * sd, missing_j)
    phased = server.about.phased & (not verdict.replicas)
    total_j, (split_sd_j, _, total_sd_j) = server.phases.energy_j.clip(lower=1e-30), half_width(server.phases) / Z95
    return rows.assign(
        prefill_j=rows.prefill_j.where(phased),
        decode_j=rows.decode_j.where(phased),
        energy_j=energy,
        low_j=low * low_factor,
        high_j=high * verdict.high_factor,
        cost_j=energy * (1 + server.idle_j / total_j["both"]),
        sd_j=sd,
        missing_j=missing_j,
        unread_j=rows.missing_j,
        bias_j=sd * (1 if verdict.replicas else np.where(phased, *parameters.GROUP_BIAS)),
        split_j=split_sd_j * (rows.prefill_j / total_j["prefill"] - rows.decode_j / total_j["decode"]),
        total_sd_j=energy * total_sd_j / total_j["both"],
        low_factor=low_factor,
        high_factor=verdict.high_factor,
    )


def _figures(log: pd.DataFrame, judged: Sequence[_Judged]) -> pd.DataFrame:
    """Give every request of the log its row, which is empty if its server has no figures."""
    if not judged:
        return pd.DataFrame(np.nan, log.index, [*_FIGURES, "server"])
    rows = pd.concat([one.rows.assign(server=number) for number, one in enumerate(judged)])
    if not rows.index.is_unique:  # hosts joined the values of `gpu` into different servers
        same = {"low_factor": "min", "high_factor": "max", "server": "first"}
        rows = rows.groupby(level=0).sum(min_count=1).assign(**rows.groupby(level=0).agg(same))
    return rows.reindex(log.index)


def _shifts_ns(log: pd.DataFrame, servers: Servers) -> "pd.Series[int]":
    shifts = pd.Series(0, log.index)
    for server in servers.values():
        shifts[server.about.index] = server.about.shift_ns
    return shifts


def _requests(log: pd.DataFrame, servers: Servers, figures: pd.DataFrame) -> pd.DataFrame:
    concurrency = pd.Series(np.nan, log.index)
    together = {gpu: gpus for gpus in servers for gpu in gpus}
    for gpus in {together.get(gpu, (gpu,)) for gpu in log.gpu[log.timed].unique()}:
        traffic = traffic_of(log[log.gpu.isin(gpus)])
        concurrency.loc[pd.Index(traffic.rows)] = traffic.concurrency()
    labels = [
        f"{column.removeprefix(LABEL)}=" + log[column].astype(str) for column in log.columns if column.startswith(LABEL)
    ]
    columns = dict(figures.items()) | {
        "request": log.position,
        "id": log.name.where(log.name != ""),
        "gpu": log.gpu.where(log.gpu != ""),
        "labels": reduce(lambda ours, more: ours + "; " + more, labels) if labels else None,
        "start_ns": (log.start_ns + _shifts_ns(log, servers)).astype("Int64").where(log.timed),
        "time_s": ((log.end_ns - log.start_ns) / 1e9).where(log.timed),
        "concurrency": concurrency,
    }
    rows = pd.DataFrame({name: columns.get(name, log.get(name)) for name in REQUESTS.columns}, copy=False)
    return REQUESTS.conform(rows.reset_index(drop=True))


def _count_without_phases(figures: pd.DataFrame) -> int:
    """Count the requests whose prefill is not told from their decode, unless they hardly matter."""
    energy_j = figures.energy_j[figures.prefill_j.isna()]
    return int(energy_j.count()) if energy_j.sum() > parameters.NOTABLE * figures.energy_j.sum() else 0


def _units(judged: Sequence[_Judged], log: pd.DataFrame, phased: bool) -> pd.DataFrame:
    """Divide prefill by the input tokens, decode by the output tokens and both by the requests, each with its idle.

    Where the check or the times' resolution leaves a unit no figure, its row is empty. It has no count either, so that
    nothing divides the whole run by that.
    """
    has_phases = phased or (log.first_token_s.notna().all() and not any(one.verdict.replicas for one in judged))
    count = np.array([len(log), *(_tokens(log[side]) * has_phases for side in ("input_tokens", "output_tokens"))])
    rows = pd.DataFrame({"unit": ["request", "input_token", "output_token"]})
    if not judged or not len(log):
        return rows[count > 0]
    totals = sum((_phase_totals(one) for one in judged[1:]), _phase_totals(judged[0]))
    count_share = np.array([0, 0, Z95 * float(log.token_sd.sum()) / max(count[2], 1)])
    start_s, end_s = union(*(np.concatenate([one.server.windows[end] for one in judged]) for end in (0, 1)))
    totals = totals.assign(
        low_j=totals.low_j / (1 + count_share),
        high_j=totals.high_j * (1 + count_share),
        time_s=[(end_s - start_s).sum(), np.nan, np.nan],
    )
    figures = totals.div(count, axis=0).assign(count=count).head(3 if phased else 1)
    return rows.join(figures)[count > 0]


def _tokens(counts: "pd.Series[float]") -> float:
    """Sum the tokens, or give 0 if too many requests lack their count."""
    return float(or_typical(counts.to_numpy()).sum()) if counts.isna().mean() <= parameters.NOTABLE else 0


def _phase_totals(judged: _Judged) -> pd.DataFrame:
    """Give the energy of both phases, of prefill and of decode, each with its part of the idle."""
    phases = judged.server.phases.loc[["both", "prefill", "decode"]]
    work = phases.energy_j.to_numpy()
    idle = judged.server.idle_j * work / max(work[0], 1e-30)
    low, high = interval(work + idle, half_width(phases), phases.missing_j.to_numpy())
    # Whatever is not in the log, its prompts included, looks like decode.
    excess = (1 - judged.low_factor) * low[[0, 1, 0]]
    return pd.DataFrame(
        {
            "energy_j": work + idle,
            "low_j": np.maximum(low - excess, 0),
            "high_j": high * judged.verdict.high_factor,
            "idle_j": idle,
        }
    )


def _batches(judged: _Judged) -> pd.DataFrame:
    """Bound one server's decode by the size of its batches. Several servers' would mix their models."""
    rows, phases, verdict = judged.server.batches, judged.server.phases.energy_j, judged.verdict
    low, high = interval(rows.energy_j.to_numpy(), Z95 * rows.sd_j.to_numpy())
    excess = (1 - verdict.low_factor.min()) * phases["both"] / max(phases["decode"], 1e-30)
    most = 2 ** rows.index.to_numpy()
    rows = rows.assign(
        least=most // 2 + 1,
        most=most,
        per_token_j=rows.energy_j / rows.tokens,
        per_token_low_j=low * max(1 - excess, 0) / rows.tokens,
        per_token_high_j=high * verdict.high_factor / rows.tokens,
    )
    return rows[list(BATCHES.columns)].reset_index(drop=True)


def _unread(log: pd.DataFrame, servers: Servers, judged: Sequence[_Judged], has_sensors: bool) -> Iterator[Caveat]:
    bound = {gpu for gpus in servers for gpu in gpus}
    if has_sensors and len(lost := log.gpu[log.timed & ~log.gpu.isin(bound)]):
        named = text.listed(f"GPU {gpu}" if gpu else "no GPU" for gpu in lost.unique())
        yield Caveat(
            "unmeasured_work",
            f"{text.count(len(lost), 'request')} have no figures, since they are bound to {named}, and so to no "
            "readings from their time. Record all of the server's GPUs, and number them as nvidia-smi or amd-smi does.",
        )
    if any(one.server.unread_j > 1e-3 * one.server.phases.energy_j["both"] for one in judged):
        yield Caveat(
            "unmeasured_work",
            "Some requests were in flight while a sensor was not being read. That energy is left out, and only the "
            "upper bounds allow for it. Start recording before the client, and stop after it.",
        )


def _phases(judged: Sequence[_Judged], unphased: int) -> Iterator[Caveat]:
    if any(one.verdict.replicas for one in judged):
        yield Caveat(
            "replicas",
            "Some GPUs seem to answer different requests, and the log or the sensors do not tell which. Their energy "
            "is shared among all their requests, with wide bounds, and prefill is not told from decode. Give the log a "
            "column `gpu`, or bind each replica's own log with --gpu FILE=0,1.",
        )
    elif unphased:
        yield Caveat(
            "phases_unresolved",
            f"The log has no time to first token, or only a coarse one, for {text.count(unphased, 'request')}. So "
            "prefill cannot be told from decode, there are no figures per token, and the bounds are wide. Have the "
            "client stream its answers, and log milliseconds.",
        )
    elif judged:
        phases = sum((one.server.phases for one in judged[1:]), judged[0].server.phases).loc[["prefill", "decode"]]
        relative = half_width(phases) / np.maximum(phases.energy_j.to_numpy(), 0.01 * phases.energy_j.sum() + 1e-30)
        if relative.max() > parameters.UNSEPARATED:
            yield Caveat(
                "phases_unresolved",
                f"This load does not separate prefill from decode: {phases.index[int(relative.argmax())]} is known to "
                f"± {relative.max():.0%}. Their sum is not affected. Vary the prompts' lengths and the requests' "
                "arrivals, or run for longer.",
            )


def _warn_of_failures(log: pd.DataFrame) -> Iterator[Caveat]:
    if failed := int(log.failed.sum()):
        broke_off = int((log.failed & log.timed).sum())
        yield Caveat(
            "failed_requests",
            f"{failed:,} of {text.count(len(log), 'request')} failed. The {broke_off:,} that broke off count, with the "
            f"tokens that they got. The {failed - broke_off:,} that got no token do not, and the lower bounds allow "
            "for any work that the server did for them. See the column `failed` of the table of requests.",
        )
