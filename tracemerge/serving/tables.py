"""Sum the hosts' parts of the requests' energy, and make the result's tables from them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.attribute.bounds import half_width, interval
from tracemerge.model.confidence import Z95
from tracemerge.model.errors import Caveat
from tracemerge.model.result import Result, Served
from tracemerge.model.schema.serving import BATCHES, REQUESTS
from tracemerge.serving import parameters


def add_served(one: Served, other: Served) -> Served:
    """Add up hosts that answered the same requests. They share a schedule, and so their standard deviations add."""
    if one.follows != other.follows:  # such as the host of the client
        kept, apart = (one, other) if one.follows else (other, one)
        return replace(kept, left_out=(*kept.left_out, *apart.sensors, *apart.left_out))
    joules = ["energy_j", "sd_j"]
    batches = one.batches.assign(**{name: one.batches[name] + other.batches[name] for name in joules}).dropna()
    return replace(
        one,
        requests=one.requests.add(other.requests, fill_value=0),
        phases=one.phases + other.phases,
        batches=batches if len(one.batches) and len(other.batches) else max(one.batches, other.batches, key=len),
        stretches=pd.concat([one.stretches, other.stretches], ignore_index=True),
        idle_j=one.idle_j + other.idle_j,
        sensors=one.sensors + other.sensors,
        left_out=one.left_out + other.left_out,
    )


def with_requests(result: Result, served: Served) -> Result:
    """Add `requests`, `batches`, the rows of `per_unit` and the warnings about them. The user's own units stand."""
    requests = _requests(served)
    units = _units(served, requests)
    own = [rows for rows in (result.per_unit, units[~units.unit.isin(result.per_unit.unit)]) if len(rows)]
    return replace(
        result,
        requests=requests,
        batches=result.batches if _count_without_phases(requests) else _batches(served.batches),
        per_unit=pd.concat(own, ignore_index=True) if own else result.per_unit,
        warnings=(*result.warnings, *_caveats(served, requests)),
    )


def _out_of_step(stretches: pd.DataFrame) -> bool:
    """Whether the sensors' powers rise and fall apart. GPUs that run every step together draw alike."""
    joules = stretches.dropna(axis=1).to_numpy()
    if len(joules) < 2 or not joules.sum(axis=1).all():
        return False
    shares = joules / joules.sum(axis=1, keepdims=True)
    return bool(np.abs(shares - shares.mean(axis=0)).sum(axis=1).mean() > parameters.OUT_OF_STEP / 2)


def request_figures(served: Served) -> pd.DataFrame:
    """Give each request its `energy_j`, `low_j`, `high_j`, `prefill_j` and `decode_j`."""
    log, parts, replicas = served.log, served.requests, _out_of_step(served.stretches)
    energy = (parts.prefill_j + parts.decode_j).to_numpy()
    sd = np.hypot(parts.sd_j.to_numpy(), parameters.REPLICA_SD * energy if replicas else 0)
    low, high = interval(energy, Z95 * sd, parts.missing_j.to_numpy())
    separate = (log.first_token_s.notna() | (log.output_tokens <= 1)) & (not replicas)
    phases = parts[["prefill_j", "decode_j"]].where(separate, axis=0)
    return phases.assign(energy_j=energy, low_j=low, high_j=high)


def _requests(served: Served) -> pd.DataFrame:
    log, joules = served.log, request_figures(served)
    columns = dict(joules.items()) | {
        "source": log.source,
        "request": log.groupby("source", observed=True).cumcount(),
        "id": log.name.where(log.name != ""),
        "start_ns": log.start_ns.astype("Int64").where(log.timed),
        "time_s": ((log.end_ns - log.start_ns) / 1e9).where(log.timed),
        "cost_j": joules.energy_j * (1 + served.idle_j / max(joules.energy_j.sum(), 1e-30)),
    }
    rows = pd.DataFrame({name: columns.get(name, log.get(name)) for name in REQUESTS.columns}, copy=False)
    return REQUESTS.conformed(rows)


def _count_without_phases(requests: pd.DataFrame) -> int:
    """Count the requests whose prefill is not told from their decode, unless they hardly matter."""
    energy_j = requests.energy_j[requests.prefill_j.isna()]
    return int(energy_j.count()) if energy_j.sum() > parameters.NOTABLE * requests.energy_j.sum() else 0


def _units(served: Served, requests: pd.DataFrame) -> pd.DataFrame:
    """Divide prefill by the input tokens, decode by the output tokens and both by the requests, each with its idle."""
    counted, phases = requests.energy_j.notna(), served.phases.loc[["both", "prefill", "decode"]]
    tokens = requests.loc[counted, ["input_tokens", "output_tokens"]].astype(float)
    count = np.array([counted.sum(), *tokens.sum().where(tokens.isna().mean() <= parameters.NOTABLE)], float)
    if _count_without_phases(requests):
        count[1:] = 0
    work = phases.energy_j.to_numpy()
    idle = served.idle_j * work / max(work[0], 1e-30)
    low, high = interval(work + idle, half_width(phases), phases.missing_j.to_numpy())
    totals = {"energy_j": work + idle, "low_j": low, "high_j": high, "idle_j": idle}
    totals["time_s"] = np.array([served.time_s, np.nan, np.nan])
    known = count > 0
    return pd.DataFrame(
        {"unit": np.array(["request", "input_token", "output_token"])[known], "count": count[known]}
        | {name: values[known] / count[known] for name, values in totals.items()}
        | {"spread_j": np.nan}
    )


def _batches(rows: pd.DataFrame) -> pd.DataFrame:
    energy, tokens, most = rows.energy_j.to_numpy(), rows.tokens.to_numpy(), 2 ** rows.index.to_numpy()
    low, high = interval(energy, Z95 * rows.sd_j.to_numpy())
    each = {"per_token_j": energy / tokens, "per_token_low_j": low / tokens, "per_token_high_j": high / tokens}
    rows = rows.assign(least=most // 2 + 1, most=most, **each)
    return rows[list(BATCHES.columns)].reset_index(drop=True)


def _caveats(served: Served, requests: pd.DataFrame) -> Iterator[Caveat]:
    if served.left_out:
        yield Caveat(
            "not_serving",
            f"The power of {text.listed(served.left_out)} does not rise with the requests, so they get none of its "
            "energy. Record only the server's GPUs, with `record --device`.",
        )
    if served.sensors and not served.follows:
        yield Caveat(
            "power_mismatch",
            "The power is no higher while requests are in flight than with none, so their figures are only what was "
            "drawn meanwhile. Check that these are the server's GPUs, and that the client's clock is right.",
        )
    phases = served.phases.loc[["prefill", "decode"]]
    relative = half_width(phases) / np.maximum(phases.energy_j.to_numpy(), 0.01 * phases.energy_j.sum() + 1e-30)
    if _out_of_step(served.stretches):
        yield Caveat(
            "replicas",
            "The GPUs' powers do not rise and fall together, so they seem to answer different requests. The log does "
            "not say which, so all GPUs' energy is shared among all requests, with wide bounds, and prefill is not "
            "told from decode. Merge each replica's own log with a recording of its GPUs.",
        )
    elif unstreamed := _count_without_phases(requests):
        yield Caveat(
            "phases_unresolved",
            f"The log has no time to first token for {text.count(unstreamed, 'request')}, so prefill cannot be told "
            "from decode, there are no figures per token, and the bounds are wide. Have the client stream its answers.",
        )
    elif relative.max() > parameters.UNSEPARATED:
        yield Caveat(
            "phases_unresolved",
            f"This load does not separate prefill from decode: {phases.index[int(relative.argmax())]} is known to "
            f"± {relative.max():.0%}. Their sum is not affected. Vary the prompts' lengths and the requests' arrivals, "
            "or run for longer.",
        )
    if failed := int(requests.failed.sum()):
        yield Caveat(
            "failed_requests",
            f"{failed:,} of {text.count(len(requests), 'request')} failed or did not finish. Those that gave tokens "
            "count like any other, and the rest have no energy: what the server did for them is in the others' "
            "figures. See the column `failed` of the table of requests.",
        )
