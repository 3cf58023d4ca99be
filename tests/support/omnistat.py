"""A small cluster's telemetry, in the layouts that Omnistat and its database write."""

import json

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
