"""Simulated runs in the format of each kind of reader, for the benchmark of speed.

Each function writes a run's files into a folder, at `scale` times the size that its docstring gives, and returns the
true joules of its work where a merge can know them.
"""

import json
import sqlite3
from contextlib import chdir, closing

import numpy as np
import pandas as pd

from benchmarks.shapes import KERNEL_S, PITCH_S, program
from tests.support import omnistat as telemetry
from tests.support import profilers
from tests.support.files import EPOCH_NS, PID, ns, uuid, write_recording
from tests.support.scorep import scorep
from tests.support.serving import Server, serve, write_log

KERNELS, READINGS, REQUESTS = 200_000, 1_000_000, 100_000


def recorded(folder, scale, amd_bus=None):
    """Write a run's recording. Return the run, and its kernels with their times in nanoseconds."""
    run = program(int(KERNELS * scale))
    amd = {"id": uuid(0), "vendor": "amd", "name": "AMD Instinct MI250X", "index": 0, "pci_bus_id": amd_bus}
    run.recording(folder / "power.parquet", **({"devices": [amd]} if amd_bus else {}))
    rows = run.kernels
    return run, rows.assign(name="kernel_" + rows.name.astype(str), start=ns(rows.start), end=ns(rows.end))


def pytorch(folder, scale):
    """PyTorch's JSON, 1 GB."""
    run = program(int(950_000 * scale))
    shape = {
        "registers per thread": 32,
        "shared memory": 0,
        "blocks per SM": 7.75,
        "grid": [1024, 1, 1],
        "block": [128, 1, 1],
    }

    def event(kind, name, start, length, pid=PID, tid=PID, **args):
        times = {"ts": round(start * 1e6, 3), "dur": round(length * 1e6, 3)}
        return json.dumps(
            {"ph": "X", "cat": kind, "name": name, "pid": pid, "tid": tid, **times, "args": args}, indent=2
        )

    with (folder / "trace.json").open("w") as file:
        file.write(f'{{"schemaVersion": 1, "baseTimeNanoseconds": {EPOCH_NS}, "traceEvents": [\n')
        for number, kernel in enumerate(run.kernels.itertuples()):
            ids = {"External id": number, "correlation": number}
            name = f"void at::native::vectorized_elementwise_kernel<4, at::Functor{kernel.name}<float>>(int, float*)"
            events = [
                event(
                    "cpu_op",
                    f"aten::op_{kernel.name}",
                    kernel.start - 2e-5,
                    2e-5,
                    **ids,
                    **{"Input Dims": [[64, 512]] * 3},
                ),
                event("cuda_runtime", "cudaLaunchKernel", kernel.start - 1e-5, 5e-6, **ids, cbid=211),
                event("kernel", name, kernel.start, KERNEL_S, 0, 7, **ids, device=0, stream=7, **shape),
            ]
            if not number % 1000:
                events.append(
                    event("user_annotation", f"ProfilerStep#{number // 1000}", kernel.start - 3e-5, 1000 * PITCH_S)
                )
            file.write(",\n" * bool(number) + ",\n".join(events))
        file.write("\n]}\n")
    run.recording(folder / "power.parquet")
    return run.truth.sum()


def jax(folder, scale):
    """JAX's JSON, 200,000 kernels."""
    run, kernels = recorded(folder, scale)
    lines = ("process_name", 1, 0, "/device:GPU:0"), ("thread_name", 1, 7, "Stream #7")
    events = [
        {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}} for kind, pid, tid, name in lines
    ]
    for row in kernels.itertuples():
        where = {"ph": "X", "pid": 1, "tid": 7, "ts": row.start / 1e3, "dur": KERNEL_S * 1e6}
        events.append(where | {"name": row.name, "args": {"correlation_id": str(row.Index), "name": "jit(step)/add"}})
    (folder / "run.trace.json").write_text(json.dumps({"displayTimeUnit": "ns", "traceEvents": events}))
    return run.truth.sum()


def nsys_stats(folder, scale):
    """`nsys stats`' CSV, 200,000 kernels."""
    run, kernels = recorded(folder, scale)
    columns = {"Start (ns)": kernels.start, "Duration (ns)": kernels.end - kernels.start, "CorrId": kernels.index}
    columns |= {"GrdX": 64, "Device": "NVIDIA H100 (0)", "Strm": 7, "Name": kernels.name}
    pd.DataFrame(columns).to_csv(folder / "run_cuda_gpu_trace.csv", index=False)
    return run.truth.sum()


def _with_kernels(trace, kernels):
    for row in kernels.itertuples():
        trace.kernel(row.name, row.start, row.end, row.start - 1000)
    return trace


def rocpd(folder, scale):
    """rocpd, 200,000 kernels."""
    run, kernels = recorded(folder, scale, "0000:c1:00.0")
    _with_kernels(profilers.Rocpd(3), kernels).write(folder / "results.db")
    return run.truth.sum()


def rocprof_sys(folder, scale):
    """rocprofiler-systems' Perfetto, 200,000 kernels."""
    run, kernels = recorded(folder, scale, "0000:c1:00.0")
    _with_kernels(profilers.Proto(), kernels).write(folder / "trace.proto")
    return run.truth.sum()


def rocprofv3(folder, scale):
    """rocprofv3's CSV, 200,000 kernels."""
    run, kernels = recorded(folder, scale, "0000:01:00.0")
    rows = [(row.name, row.Index, row.start, row.end) for row in kernels.itertuples()]
    calls = [("HIP_RUNTIME_API", "hipLaunchKernel", number, start - 900, start - 100) for _, number, start, _ in rows]
    profilers.rocprofv3(f"{folder}/1_", kernels=rows, calls=calls, agent="Agent 1")
    return run.truth.sum()


def _legacy_kernels(kernels):
    start, end = profilers.BOOT_NS + kernels.start, profilers.BOOT_NS + kernels.end
    times = {"DispatchNs": start - 1000, "BeginNs": start, "EndNs": end}
    ids = {"gpu-id": 0, "queue-id": 0, "queue-index": kernels.index, "pid": PID, "tid": PID, "grd": 8192, "wgr": 256}
    return pd.DataFrame({"Index": kernels.index, "KernelName": kernels.name, **ids, **times})


def rocprof_csv(folder, scale):
    """Legacy rocprof's CSV, 200,000 kernels."""
    run, kernels = recorded(folder, scale, "0000:c1:00.0")
    _legacy_kernels(kernels).to_csv(folder / "results.csv", index=False)
    return run.truth.sum()


def rocprof_db(folder, scale):
    """Legacy rocprof's database, 200,000 kernels."""
    run, kernels = recorded(folder, scale, "0000:c1:00.0")
    with closing(sqlite3.connect(folder / "results.db")) as db:
        _legacy_kernels(kernels).to_sql("KERN", db, index=False)
    return run.truth.sum()


def rocprof_json(folder, scale):
    """Legacy rocprof's JSON, 200,000 kernels."""
    run, kernels = recorded(folder, scale, "0000:c1:00.0")
    events = [
        {"ph": "X", "name": row["KernelName"], "pid": 6, "tid": 0, "ts": row["BeginNs"] // 1000, "args": row}
        for row in _legacy_kernels(kernels).to_dict("records")
    ]
    (folder / "results.json").write_text(json.dumps({"traceEvents": [{}, *events]}))
    return run.truth.sum()


def rocprofv3_json(folder, scale):
    """rocprofv3's JSON, 200,000 kernels."""
    run, kernels = recorded(folder, scale, "0000:01:00.0")
    numbers, names = pd.factorize(kernels.name)
    kernels[["start", "end"]] += profilers.BOOT_NS
    size = {"x": 256, "y": 1, "z": 1}
    launch = {"agent_id": {"handle": 1}, "grid_size": size, "workgroup_size": size}
    dispatches = [
        {"start_timestamp": row.start, "end_timestamp": row.end, "dispatch_info": launch | {"kernel_id": number}}
        for row, number in zip(kernels.itertuples(), numbers.tolist(), strict=True)
    ]
    entry = {
        "metadata": {"pid": PID},
        "agents": [{"type": 2, "id": {"handle": 1}, "location_id": 0x100}],
        "kernel_symbols": [{"kernel_id": number, "kernel_name": name} for number, name in enumerate(names)],
        "buffer_records": {"kernel_dispatch": dispatches},
    }
    (folder / "results.json").write_text(json.dumps({"rocprofiler-sdk-tool": [entry]}))
    return run.truth.sum()


def _chrome_trace(path, kernels, first_us, more):
    """Write kernels as a Chrome trace. `more` gives each one's other keys."""
    events = [
        {"ph": "X", "name": row.name, "pid": 0, "tid": 7, "ts": first_us + row.start / 1e3, "dur": KERNEL_S * 1e6}
        | more(row)
        for row in kernels.itertuples()
    ]
    path.write_text(json.dumps({"traceEvents": events}))


def proton(folder, scale):
    """Proton's JSON, 200,000 kernels."""
    run, kernels = recorded(folder, scale)

    def scopes(row):
        return {"cat": "kernel", "args": {"call_stack": ["ROOT", "step", row.name]}}

    _chrome_trace(folder / "proton.json", kernels, 0, scopes)
    return run.truth.sum()


def unitrace(folder, scale):
    """unitrace's JSON, 200,000 kernels."""
    run = program(int(KERNELS * scale))
    kernels = run.kernels.assign(name="kernel_" + run.kernels.name.astype(str), start=ns(run.kernels.start))
    _chrome_trace(folder / "app.json", kernels, EPOCH_NS // 1000, lambda row: {"cat": "gpu_op"})
    run.recording(folder / "power.parquet", devices=[{"id": uuid(0), "vendor": "intel", "index": 0}])
    return run.truth.sum()


def _message(*fields):
    """Encode protobuf from pairs of a field's number and its value, which is a number or bytes."""

    def varint(value):
        digits = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
        return bytes([*(digit | 0x80 for digit in digits[:-1]), digits[-1]])

    def field(key, value):
        if isinstance(value, int):
            return varint(key << 3) + varint(value)
        return varint(key << 3 | 2) + varint(len(value)) + value

    return b"".join(field(*pair) for pair in fields)


def xplane(folder, scale):
    """JAX's xplane, 200,000 kernels."""
    run, kernels = recorded(folder, scale)
    numbers, names = pd.factorize(kernels.name)
    events = [
        (4, _message((1, number), (2, row.start * 1000), (3, (row.end - row.start) * 1000)))
        for row, number in zip(kernels.itertuples(), numbers.tolist(), strict=True)
    ]
    line = _message((1, 7), (2, b"Stream #7"), (3, EPOCH_NS), *events)
    entries = [(4, _message((1, number), (2, _message((2, name.encode()))))) for number, name in enumerate(names)]
    (folder / "run.xplane.pb").write_bytes(_message((1, _message((2, b"/device:GPU:0"), (3, line), *entries))))
    return run.truth.sum()


def intervals(folder, scale):
    """A CSV of 200,000 intervals."""
    run, kernels = recorded(folder, scale)
    rows = {"name": kernels.name, "start_ns": EPOCH_NS + kernels.start, "end_ns": EPOCH_NS + kernels.end}
    pd.DataFrame(rows).to_csv(folder / "kernels.csv", index=False)
    return run.truth.sum()


def ncu(folder, scale):
    """Nsight Compute's CSV, 200,000 values."""
    metrics = {"dram__bytes.sum": ("byte", 4e5), "gpu__time_duration.sum": ("nsecond", 2e5)}
    launches = [(f"kernel_{number % 20}", ["step"], metrics) for number in range(int(KERNELS * scale) // len(metrics))]
    profilers.details(launches, folder / "counters.csv")


def otf2(folder, scale):
    """Score-P's OTF2, 200,000 kernels."""
    run = program(int(KERNELS * scale))
    with scorep(str(folder / "scorep")) as archive:
        rank = archive.rank()
        for row in run.kernels.itertuples():
            rank.kernel(f"kernel_{row.name}", row.start, row.end, row.start - 1e-5)
        rank.metric("rocm_smi:::power_average:device=0:sensor=0", run.times, run.readings * 1e6)


def kokkos(folder, scale):
    """Kokkos' CSV, 200,000 kernels."""
    _, kernels = recorded(folder, scale)
    times = {"start_time_epoch_ns": EPOCH_NS + kernels.start, "end_time_epoch_ns": EPOCH_NS + kernels.end}
    rows = pd.DataFrame({"name": kernels.name, "type": "parallel_for", **times, "duration_ns": ns(KERNEL_S)})
    rows.to_csv(folder / "node0-1-kernels.csv", index=False)


def _watts(count):
    return np.random.default_rng(0).uniform(100, 400, count // 50 + 1).repeat(50)[:count].round(2)


def nvidia_smi(folder, scale):
    """nvidia-smi's log, a million readings."""
    number = np.arange(int(READINGS * scale))
    times = pd.to_datetime(EPOCH_NS + number // 4 * 10**8).strftime("%Y/%m/%d %H:%M:%S.%f").str[:-3]
    watts = pd.Series(_watts(len(number))).astype(str) + " W"
    rows = pd.DataFrame({"timestamp": times, " index": number % 4, " power.draw [W]": watts})
    rows.to_csv(folder / "smi.csv", index=False)


def meter(folder, scale):
    """A meter's CSV, a million readings."""
    watts = _watts(int(READINGS * scale))
    rows = pd.DataFrame({"time [s]": EPOCH_NS / 1e9 + np.arange(len(watts)) / 100, "power [W]": watts})
    rows.to_csv(folder / "meter.csv", index=False, float_format="%.2f")


def omnistat_csv(folder, scale):
    """Omnistat's CSV, a million readings."""
    watts = _watts(int(READINGS * scale / 4))
    times = pd.to_datetime(EPOCH_NS + np.arange(len(watts)) * 10**8).rename("timestamp")
    cards = pd.MultiIndex.from_product([[telemetry.POWER], ["n1"], range(4)], names=["metric", "instance", "card"])
    pd.DataFrame(np.tile(watts, (4, 1)).T, times, cards).to_csv(folder / "omnistat-rocm.gpu.csv")


def omnistat(folder, scale):
    """Omnistat's JSON, a million readings."""
    watts = _watts(int(READINGS * scale / 4)).tolist()
    cards = [telemetry.series(telemetry.POWER, watts, step_ms=100, card=str(card)) for card in range(4)]
    (folder / "export.jsonl").write_text(telemetry.lines(*cards))


def _served(folder, scale):
    """Write the recording of a simulated minute repeated, and return the rows of a CSV of its requests."""
    run = serve(Server(2048), 60, users=128)
    copies, (times, watts) = -(-int(REQUESTS * scale) // len(run.requests)), run.readings[0, "power_sample"]
    shifts = np.arange(copies) * len(times) * 0.02
    series = {(0, "power_sample"): ((times + shifts[:, None]).ravel(), np.tile(watts, copies))}
    write_recording(series, folder / "power.parquet")
    log = pd.concat([run.log(EPOCH_NS / 1e9 + shift) for shift in shifts], ignore_index=True)
    return log, copies * run.energy_j.sum()


def request_csv(folder, scale):
    """A CSV of 100,000 requests."""
    log, joules = _served(folder, scale)
    with chdir(folder):
        write_log(log)
    return joules


def request_spans(folder, scale):
    """OpenTelemetry's spans of 100,000 requests."""
    log, joules = _served(folder, scale)
    with (folder / "spans.jsonl").open("w") as file:
        for row in log.itertuples():
            values = {
                "latency.time_to_first_token": {"doubleValue": row.first_token_s - row.start_s},
                "latency.e2e": {"doubleValue": row.end_s - row.start_s},
                "usage.prompt_tokens": {"intValue": str(row.input_tokens)},
                "usage.completion_tokens": {"intValue": str(row.output_tokens)},
            }
            span = {"name": "llm_request", "spanId": str(row.Index)}
            span |= {"startTimeUnixNano": str(ns(row.start_s)), "endTimeUnixNano": str(ns(row.end_s))}
            span["attributes"] = [{"key": f"gen_ai.{key}", "value": value} for key, value in values.items()]
            print(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}), file=file)
    return joules


def _write_lines(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))


def aiperf(folder, scale):
    """AIPerf's log of 100,000 requests."""
    log, joules = _served(folder, scale)

    def record(row):
        metrics = {
            "time_to_first_token": {"value": row.first_token_s - row.start_s, "unit": "s"},
            "input_sequence_length": {"value": row.input_tokens},
            "output_sequence_length": {"value": row.output_tokens},
        }
        times = {"request_start_ns": int(ns(row.start_s)), "request_end_ns": int(ns(row.end_s))}
        return {"metadata": times, "metrics": metrics}

    _write_lines(folder / "profile_export.jsonl", map(record, log.itertuples()))
    return joules


def sglang(folder, scale):
    """SGLang's log of 100,000 requests."""
    log, joules = _served(folder, scale)
    keys = {"start_s": "request_received_ts", "end_s": "request_finished_ts", "first_token_s": "first_token_latency"}
    keys |= {"input_tokens": "prompt_tokens", "output_tokens": "completion_tokens"}
    rows = log.assign(first_token_s=log.first_token_s - log.start_s).rename(columns=keys)
    _write_lines(folder / "metrics.jsonl", rows.to_dict("records"))
    return joules


def guidellm(folder, scale):
    """guidellm's report of 100,000 requests."""
    log, joules = _served(folder, scale)

    def record(row):
        times = {"request_start": row.start_s, "first_token_iteration": row.first_token_s, "request_end": row.end_s}
        return {"info": {"timings": times}, "prompt_tokens": row.input_tokens, "output_tokens": row.output_tokens}

    benchmark = {"requests": {"successful": list(map(record, log.itertuples()))}}
    report = {"metadata": {"guidellm_version": "0.8"}, "benchmarks": [benchmark]}
    (folder / "benchmarks.json").write_text(json.dumps(report))
    return joules


BUILDS = [
    *(nsys_stats, pytorch, jax, xplane, rocpd, rocprof_sys, rocprofv3, rocprofv3_json, rocprof_csv, rocprof_db),
    *(rocprof_json, proton, unitrace, otf2, kokkos, intervals, ncu, nvidia_smi, meter, omnistat, omnistat_csv),
    *(request_csv, request_spans, aiperf, sglang, guidellm),
]
