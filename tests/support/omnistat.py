"""A small cluster's telemetry, in the layouts that Omnistat and its database write."""

import json

import numpy as np
import pandas as pd

T0_MS = 1_706_708_700_000
POWER = "rocm_average_socket_power_watts"


def series(name, values, host="n1", first_s=0, step_ms=1000, **labels):
    times = [T0_MS + first_s * 1000 + step_ms * n for n in range(len(values))]
    return {"metric": {"__name__": name, "instance": host, **labels}, "values": list(values), "timestamps": times}


def lines(*every):
    return "".join(json.dumps(one) + "\n" for one in every)


def reply(*every):
    result = [
        {
            "metric": one["metric"],
            "values": [[t / 1000, str(v)] for t, v in zip(one["timestamps"], one["values"], strict=True)],
        }
        for one in every
    ]
    return json.dumps({"status": "success", "data": {"resultType": "matrix", "result": result}})


def mi250(count=11, host="n1"):
    """Two packages of 400 W and 500 W, which Cray's meters read 5% higher."""
    return [
        *(series(POWER, [watts] * count, host, card=str(card)) for card, watts in enumerate([400, 0, 500, 0])),
        *(
            series("omnistat_vendor_accel_power_watts", [w] * count, host, accel=str(n))
            for n, w in enumerate([420, 525])
        ),
        series("omnistat_vendor_power_watts", [1200] * count, host, vendor="cray"),
        series("omnistat_vendor_cpu_power_watts", [70] * count, host, vendor="cray"),
    ]


def kernel_series(calls, card=0, host="n1", bin_ms=1000):
    """Book calls of (name, start, end) in seconds as the collector does: whole, in the bin where they end."""
    rows = pd.DataFrame(calls, columns=["kernel", "start", "end"])
    rows = rows.assign(ms=(rows.end * 1000 // bin_ms + 1).astype(int) * bin_ms, ns=(rows.end - rows.start) * 1e9)
    for kernel, own in rows.groupby("kernel"):
        totals = own.groupby("ms").ns.agg(["sum", "count"]).cumsum().round()
        for name, column in ("total_duration_ns", "sum"), ("dispatch_count", "count"):
            labels = {"__name__": f"omnistat_kernel_{name}", "instance": host, "card": str(card), "kernel": kernel}
            yield {"metric": labels, "values": totals[column].tolist(), "timestamps": (T0_MS + totals.index).tolist()}


def power_series(calls, watts, rng, counter=True, card=0, idle_w=100, period_s=1.02):
    """Sample a GPU that draws `watts` more by kernel. The sampler sleeps for a bin, so it drifts against the bins."""
    names, start, end = map(np.array, zip(*calls, strict=True))
    steps_w = np.array([watts[name] for name in names])
    edges, order = np.sort(np.append(start, end)), np.argsort(np.append(start, end))
    joules = np.append(0, np.cumsum(np.cumsum(np.append(steps_w, -steps_w)[order])[:-1] * np.diff(edges)))
    times = np.arange(rng.uniform(0, 1), end.max() + 8, period_s)

    def counted(at):
        return idle_w * at + np.interp(at, edges, joules)

    values = counted(times) if counter else (counted(times) - counted(times - 0.2)) / 0.2
    labels = {"__name__": "rocm_energy_joules" if counter else POWER, "instance": "n1", "card": str(card)}
    noisy = (values + rng.normal(0, 2, len(times)) + (1e6 if counter else 0)).tolist()
    return {"metric": labels, "values": noisy, "timestamps": (T0_MS + times * 1000).astype(int).tolist()}


def phases(rng, seconds, phase_s, call_s, mixes=("ab", "bc", "c", "a")):
    """Calls of (name, start, end) from 8 s on. Each phase loops over one of the mixes, or idles."""
    calls, now, lengths = [], 8.0, dict(zip("abcd", call_s * rng.uniform(0.5, 1.5, 4), strict=True))
    while now < seconds:
        until, mix = now + phase_s * rng.uniform(0.5, 1.5), rng.choice([*mixes, ""])
        while mix and now < until:
            for name in mix:
                calls.append((name, now, now := now + lengths[name] * rng.normal(1, 0.01)))
        now = max(now, until)
    return calls
