"""Files in which one socket looks like several GPUs, or several nodes like one."""

import json

import numpy as np
import pytest

import tracemerge
from tests.support import codes, printed
from tests.support.files import EPOCH_NS, write_recording
from tests.support.tables import capture, saved
from tracemerge.model.errors import TracemergeError

T = 1_790_000_000
LOAD = np.repeat([0, 1, 0], 10)  # a reading a second, which integrates to 10 s of load in 29 s


def total_j(*paths):
    sensors = tracemerge.merge(*paths).sensors
    return sensors.measured_j[sensors.primary].sum()


def rocm_smi(watts, buses=None, degrees=None):
    header = "timestamp,device,Current Socket Graphics Package Power (W),PCI Bus,Temperature (Sensor junction) (C)\n"
    return header + "".join(
        f"{T + second},card{card},{value},{buses[card] if buses else ''},{'' if degrees is None else degrees[card]}\n"
        for second, row in enumerate(np.transpose(watts))
        for card, value in enumerate(row)
    )


@pytest.mark.parametrize(("sockets", "size"), [(1, 8), (2, 8), (8, 2), (4, 6), (8, 1)])
def test_partitions_count_their_socket_once(sockets, size):
    watts = np.array([130 + 4 * socket + 500 * LOAD for socket in range(sockets)]).repeat(size, axis=0)
    noisy = watts + np.random.default_rng(0).integers(0, 2, watts.shape)
    right_j = np.trapezoid(watts[::size]).sum()
    assert total_j(saved(rocm_smi(noisy))) == pytest.approx(right_j, rel=0.01)


def test_gpus_at_one_steady_power_are_told_from_partitions_or_refused():
    watts = 749 + np.random.default_rng(0).integers(0, 2, (8, 10))
    with pytest.raises(TracemergeError, match="may be partitions"):
        capture(rocm_smi(watts))
    assert len(capture(rocm_smi(watts[:4])).sensors) == 4
    assert len(capture(rocm_smi(watts - 3 * np.arange(10))).sensors) == 1
    for degrees, sockets in (np.full(8, 70), 1), (70 + np.arange(8), 8):
        assert len(capture(rocm_smi(watts, degrees=degrees)).sensors) == sockets
    found = capture(rocm_smi(watts, [f"0000:0{card // 4}:00.{card % 4}" for card in range(8)]))
    assert [sensor.devices for sensor in found.sensors] == [(0, 1, 2, 3), (4, 5, 6, 7)]
    assert codes(found) == ["devices_assumed"]


def test_more_gpus_than_a_node_has_with_nearly_equal_power_are_refused():
    with pytest.raises(TracemergeError, match="may be partitions"):
        capture(rocm_smi(600 + np.random.default_rng(0).integers(0, 9, (16, 30))))


@pytest.mark.parametrize(
    "labels",
    [
        lambda n: {"Hostname": "localhost", "instance": f"node{n}:9400"},
        lambda n: {"hostname": f"node{n}", "instance": "exporter:9400"},
        lambda n: {"Hostname": "localhost", "instance": "exporter:9400"},
    ],
)
def test_nodes_that_share_a_name_are_told_apart(labels):
    metric = {"__name__": "DCGM_FI_DEV_POWER_USAGE", "gpu": "0"}
    samples = {"timestamps": [1000 * (T + second) for second in range(30)], "values": (100 + 200 * LOAD).tolist()}
    lines = [json.dumps({"metric": metric | labels(n) | {"UUID": f"GPU-a{n}"}, **samples}) + "\n" for n in range(2)]
    assert total_j(saved("".join(lines), "export.jsonl")) == pytest.approx(2 * 4900, rel=0.01)


@pytest.mark.parametrize(
    ("header", "names", "counted"),
    [
        ("time_s,node_power_w", ["node_1.csv", "node_2.csv"], 2),
        ("time_s,node_power_w", ["n001.csv", "n002.csv"], 2),
        ("timestamp,power.draw [W]", ["node1/gpu.csv", "node2/gpu.csv"], 2),
        ("time_s,node_power_w", ["node_1.csv", "node_1 (2).csv"], 1),
        ("time_s,node_power_w", ["power.csv", "power copy 2.csv"], 1),
    ],
)
def test_equal_logs_count_once_for_each_node(header, names, counted):
    log = f"{header}\n" + "".join(f"{T + second},{100 + 200 * load}\n" for second, load in enumerate(LOAD))
    assert total_j(*(saved(log, name) for name in names)) == pytest.approx(counted * 4900, rel=0.01)


@pytest.mark.parametrize(("later_s", "more_w"), [(0.2, 0), (0, 1), (0, 300)])
def test_like_logs_of_nodes_that_nothing_names_are_not_taken_for_one(later_s, more_w):
    def log(name, later_s=0, more_w=0, rows=30):
        lines = (f"{T + second + later_s},{100 + 200 * load + more_w}\n" for second, load in enumerate(LOAD[:rows]))
        return saved("timestamp,power.draw [W]\n" + "".join(lines), name)

    first, second = log("ada/gpu.csv"), log("bea/gpu.csv", later_s, more_w)
    with pytest.raises(TracemergeError, match="--host FILE=NODE"):
        tracemerge.merge(first, second)
    named = tracemerge.merge(first, second, host={first: "ada", second: "bea"}, jobs=1)
    assert named.sensors.measured_j.sum() == pytest.approx(2 * 4900 + 29 * more_w, rel=0.01)
    assert total_j(first, log("early-copy.csv", rows=25)) == pytest.approx(4900, rel=0.01)


@pytest.mark.parametrize(("booted_later_s", "hosts"), [(0, ["localhost"]), (5, ["localhost", "localhost-2"])])
def test_recordings_of_machines_with_one_name_are_told_apart_by_their_boots(booted_later_s, hosts):
    paths = [
        write_recording(
            {(gpu, "power"): (np.arange(30) - late_s, 100 + 200 * LOAD)},
            f"{gpu}.parquet",
            "localhost",
            EPOCH_NS + late_s * 10**9,
        )
        for gpu, late_s in enumerate((0, booted_later_s))
    ]
    assert sorted(set(tracemerge.merge(*paths, jobs=1).sensors.host)) == hosts


def test_runs_of_one_client_are_placed_together_on_one_log_of_power():
    rng, seconds = np.random.default_rng(0), np.arange(0, 100, 0.1)
    busy, logs = np.zeros(len(seconds), bool), []
    for run in range(3):
        starts = 10 + 30 * run + np.cumsum(rng.uniform(1.2, 3, 8))
        busy |= ((seconds[:, None] >= starts) & (seconds[:, None] < starts + 1)).any(axis=1)
        lists = {"input_lens": [50] * 8, "output_lens": [10] * 8, "ttfts": [0.1] * 8, "itls": [[0.1] * 9] * 8}
        logs.append(saved(json.dumps({"start_times": (5000 + starts).tolist(), **lists}), f"run{run}.json"))
    watts = 100 + 300 * busy + rng.normal(0, 1, len(busy))
    power = "time_s,power_w\n" + "".join(
        f"{T + time:.1f},{value:.2f}\n" for time, value in zip(seconds, watts, strict=True)
    )
    result = tracemerge.merge(*logs, saved(power), sensor="gpu")
    assert result.requests.energy_j.sum() == pytest.approx(24 * 400, rel=0.05)


def test_aiperfs_telemetry_counts_a_gpu_once_under_two_exporters():
    gpu = {"gpu_index": 0, "gpu_uuid": "GPU-ab12", "gpu_model_name": "NVIDIA L40S"}
    records = [
        {"timestamp_ns": (T + second) * 10**9 + n, "hostname": f"box{n}", **gpu}
        | {"telemetry_data": {"gpu_power_usage": 100.0 + 200 * int(load), "energy_consumption": 7.5}}
        for second, load in enumerate(LOAD)
        for n in range(2)
    ]
    path = saved("".join(json.dumps(record) + "\n" for record in records), "gpu_telemetry_export.jsonl")
    assert total_j(path) == pytest.approx(4900, rel=0.01)
    assert "hosts" not in printed("merge", path)
