"""Turn the evidence on one server into wider bounds, or into no figures, and say why."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.columns.tables import Floats
from tracemerge.model.confidence import Z95
from tracemerge.model.errors import Caveat
from tracemerge.model.gpu_lists import parse_gpus
from tracemerge.serving import parameters
from tracemerge.serving.check.evidence import COUNTS
from tracemerge.serving.check.sensors import Witnesses
from tracemerge.serving.check.unlogged import unlisted_prompts, unlogged_share
from tracemerge.serving.server import Server


@dataclass(frozen=True)
class Finding:
    """One reason to doubt a server's figures."""

    code: str = ""  # of its warning, which is given only if the doubt is notable
    message: str = ""
    excess: Floats | float = 0  # the share of each request's energy that may belong to something else
    lack: float = 0  # the share of each request's true energy that may be missing from its figure
    fatal: bool = False


@dataclass(frozen=True)
class Verdict:
    """What the check makes of one server's figures."""

    stands: bool  # if not, there are none
    low_factor: Floats  # by request: what its lower bound is multiplied by
    high_factor: float
    replicas: bool  # the GPUs answered different requests
    unequal: bool  # requests may have run on different models, or under different loads
    caveats: tuple[Caveat, ...]


def judge(server: Server, log: pd.DataFrame) -> Verdict:
    """Weigh all that speaks against a server's figures. `log` has its requests, those that were not served too."""
    witnesses, name = server.witnesses, _name(log)
    findings = [*_unmeasured_gpus(server, log, name)] or [*_mismatch(witnesses, name)]
    elsewhere = [] if findings else [*_elsewhere(witnesses, name), *_from_stalls(server, name)]
    # Requests that the counted GPUs did not answer may have run on any of the others, whatever their power shows.
    strayed = any(finding.lack for finding in elsewhere) and not witnesses.sensors.counted.all()
    if not findings:
        findings = [
            *_other_gpus(witnesses, log, name, strayed),
            *_other_load(server, name),
            *elsewhere,
            *_from_log(log),
        ]
    if fatal := [finding for finding in findings if finding.fatal]:
        findings = fatal[:1]
    energy_j = (server.requests.prefill_j + server.requests.decode_j).fillna(0).to_numpy() + 1e-30
    low_factor, kept, caveats = np.ones(len(energy_j)), 1.0, []
    for finding in findings:
        low_factor *= 1 - finding.excess
        kept *= 1 - min(finding.lack, parameters.MOST_LACK)
        doubt = max(float(np.sum(finding.excess * energy_j) / energy_j.sum()), finding.lack)
        if finding.code and (doubt > parameters.NOTABLE or not doubt):
            caveats.append(Caveat(finding.code, finding.message))
    replicas = server.pooled or not witnesses.in_step
    unequal = strayed or server.pooled or (replicas and not witnesses.evenly_loaded)
    return Verdict(not fatal, low_factor, 1 / kept, replicas, unequal, tuple(caveats))


def _name(log: pd.DataFrame) -> str:
    """Name a server's requests by their files and GPUs."""
    files, gpus = text.listed(log.source.unique(), 3), [gpu for gpu in log.gpu.unique() if gpu]
    return f"{files} for GPU {' and '.join(gpus)}" if gpus else files


def _unmeasured_gpus(server: Server, log: pd.DataFrame, name: str) -> Iterator[Finding]:
    named = {gpu for value in log.gpu.unique() for gpu in parse_gpus(value)}
    if missing := sorted(named - server.found):
        yield Finding(
            "unmeasured_work",
            f"The requests in {name} have no figures, since GPU {text.listed(missing)} has no readings from that time. "
            "Record all of the server's GPUs, and number them as nvidia-smi or amd-smi does.",
            fatal=True,
        )


def _mismatch(witnesses: Witnesses, name: str) -> Iterator[Finding]:
    """Find that no sensor's power is that of the log. Replicas' levels cannot be checked one by one."""
    counted = witnesses.sensors[witnesses.sensors.counted]
    wrong_levels = witnesses.alike and not counted.follows.any() and counted.misfit.mean() > parameters.MISFIT
    if wrong_levels or not len(counted):
        yield Finding(
            "power_mismatch",
            f"The power of {text.listed(witnesses.sensors.name, 3)} does not follow the requests in {name}, so they "
            "have no figures. The log may be of another run or another server, or list only a few of the requests. If "
            "its clock is off by more than some seconds, correct that with --offset.",
            fatal=True,
        )


def _other_gpus(witnesses: Witnesses, log: pd.DataFrame, name: str, strayed: bool) -> Iterator[Finding]:
    """Allow for GPUs that were left out and may be the server's, and for those that count and may not be."""
    sensors, option = witnesses.sensors, f"--gpu {log.source.iloc[0]}=NUMBERS"
    counted_w = sensors.working_w[sensors.counted].sum()
    if not sensors.counted.all():
        unsure_w = sensors.working_w[~sensors.counted if strayed else witnesses.unsure].sum()
        doubt = " That is not sure, and the upper bounds allow for it." if unsure_w else ""
        yield Finding(
            "not_serving",
            f"The power of {text.listed(sensors.name[~sensors.counted])} does not follow the requests in {name}, so "
            f"they get none of its energy.{doubt} Name the server's GPUs with {option}.",
            lack=unsure_w / (unsure_w + counted_w),
        )
    if witnesses.alike or (log.gpu[log.timed] != "").all():
        return
    unproven = sensors[sensors.counted & (sensors.sds <= parameters.FOLLOWS_SDS)]
    surely_w = max(counted_w - unproven.working_w.sum(), sensors.working_w[sensors.counted].min())
    if len(unproven):
        yield Finding(
            "replicas",
            f"The readings do not show whether {text.listed(unproven.name)} answered any of the requests in {name}. "
            f"They are charged for it, and the lower bounds allow for the opposite. Name the server's GPUs with "
            f"{option}.",
            excess=1 - surely_w / counted_w,
        )


def _other_load(server: Server, name: str) -> Iterator[Finding]:
    """Find traffic that no log lists, and other work on the server's GPUs."""
    witnesses = server.witnesses
    sensors = witnesses.sensors[witnesses.sensors.counted]
    seen = witnesses.counts / len(sensors), len(server.requests), float(witnesses.samples.in_flight.mean())
    least, share, most = (float(unlogged_share(*seen, sds)) for sds in (-Z95, 0, Z95))
    nearby = witnesses.requests.reindex(server.requests.index)
    # Work just before a run is earlier requests', or these requests' own if their clock is late.
    yield Finding(excess=nearby.spilled.to_numpy(), lack=parameters.MARGIN * float(nearby.spilled.mean()))
    remedy = "Merge the logs of all of the server's clients, whole, or else the server's own log."
    if least > parameters.MOST_UNLOGGED:
        yield Finding(
            "untraced_load",
            f"The power shows prompts or work that {name} does not list, about {share:.0%} of the traffic, so the "
            f"requests have no figures. {remedy}",
            fatal=True,
        )
    elif share:
        yield Finding(
            "untraced_load" if share > parameters.NOTABLE / 2 else "",
            f"The power shows prompts or work that {name} does not list, about {share:.0%} of the traffic. The listed "
            f"requests are charged for it, and only the lower bounds allow for that. {remedy}",
            excess=np.maximum(nearby.unlogged.to_numpy(), most) if share > parameters.NOTABLE / 2 else most,
        )
    if witnesses.alike and (stray := float(sensors.stray.mean())) > share / 2:
        yield Finding(
            "unexplained_power" if stray > parameters.NOTABLE else "",
            f"For part of the run, the power was higher than {name} explains, by {stray:.0%} of all the energy. "
            "Another process may have used the GPU. The requests are charged for it, and only the lower bounds allow "
            "for that. Measure with the server alone on its GPUs.",
            excess=np.maximum(min(parameters.MARGIN * stray, 1), nearby.stray.to_numpy()),
        )


def _elsewhere(witnesses: Witnesses, name: str) -> Iterator[Finding]:
    """Find listed requests that no GPU worked for: long prompts with no rise, and requests in flight at idle power."""
    shares = [0.0]
    rises = witnesses.requests.rise.dropna()
    if len(rises) >= parameters.LEAST_PROMPTS and (usual := rises.quantile(0.9)) > parameters.CLEAR_RISE:
        absent = int((rises < parameters.ABSENT * usual).sum())
        if absent >= max(2, parameters.LEAST_ABSENT * len(rises)):
            shares.append(parameters.MARGIN * (np.sqrt(absent) + 1) ** 2 / len(rises))

    sensors, samples = witnesses.sensors[witnesses.sensors.counted], witnesses.samples
    idle_w = sensors.idle_w.where(
        sensors.idle_w < parameters.MOST_IDLE * sensors.working_w, parameters.LEAST_POWER * sensors.working_w
    )
    below_w = (idle_w + parameters.ABSENT * (sensors.working_w - idle_w)).to_numpy()[:, None]
    idle = (witnesses.levels[sensors.index] < below_w).all(axis=0)
    decoding, in_flight = samples.decoding.to_numpy(), samples.in_flight.to_numpy()
    if (idle & decoding).sum() > parameters.NOTABLE * decoding.sum():
        shares.append(parameters.MARGIN * (in_flight * decoding)[idle].mean() / in_flight.mean())
    if max(shares):
        yield Finding(
            "requests_elsewhere",
            f"Some of the requests in {name} left no mark on the power, so other GPUs may have answered them. They "
            "share the measured energy like the rest, and only the upper bounds allow for that. Record all of the "
            "server's GPUs, or give the log a column `gpu`.",
            lack=max(shares),
        )


def _from_stalls(server: Server, name: str) -> Iterator[Finding]:
    """Allow for hold-ups that the log does not explain, as far as the power cannot say what they were.

    They may be the prompts of unlisted requests. Or some listed prompts ran elsewhere, as they do among replicas.
    """
    witnesses, stalls = server.witnesses, server.unlisted_stalls
    if not stalls or server.pooled or not witnesses.in_step:
        return
    odds = parameters.STALL_ODDS[0] + parameters.STALL_ODDS[1] * stalls
    means = witnesses.counts / witnesses.sensors.counted.sum()
    counts, seen = dict(zip(COUNTS, means, strict=True)), unlisted_prompts(means) > 0
    would_show = counts["jumps"] * counts["clear"] / max(counts["busy"], 1) * stalls / (1 + stalls)
    ruled_out = would_show >= parameters.WOULD_SHOW * (1 + counts["clear_jumps"])
    excess = 0 if seen or ruled_out else odds / (1 + odds)
    lack = odds / (1 + odds) if stalls > parameters.MANY_STALLS and not seen else excess
    if excess or lack:
        yield Finding(
            "unexplained_delays",
            f"The requests in {name} were held up at times in ways that its prompts do not explain. It may lack some "
            "of the server's traffic, or list requests that other GPUs answered, and the bounds allow for that. Merge "
            "the logs of all clients, whole, and record all of the server's GPUs.",
            excess=excess,
            lack=lack,
        )


def _from_log(log: pd.DataFrame) -> Iterator[Finding]:
    """Allow for what the log itself leaves open. The reader or the tables say why some requests got no energy."""
    in_flight_s = (log.end_ns - log.start_ns)[log.timed].sum() / 1e9
    lost_s = float(log.lost_s.sum())
    yield Finding(excess=lost_s / max(lost_s + in_flight_s, 1e-30))
    if repeats := int((log.may_repeat & log.timed).sum()):
        yield Finding(
            "repeated_requests",
            f"{text.count(repeats, 'request')} in {text.listed(log.source[log.may_repeat].unique(), 3)} may repeat "
            "others, with like times and tokens. They count, and only the upper bounds allow for their being repeats. "
            "Give each request once. If they are different requests, give them different ids.",
            lack=repeats / log.timed.sum(),
        )
