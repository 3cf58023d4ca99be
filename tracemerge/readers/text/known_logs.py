"""The power logs of other tools. To add one, describe it here, and give it a test and a row in the manual."""

import re
from dataclasses import replace

import pandas as pd

from tracemerge.model.hardware import Sensor
from tracemerge.readers.text.log_layouts import Column, Headerless, Json, Lines, PowerLog, Table

_NODE, _CPU, _MEMORY = Sensor("node", "node"), Sensor("cpu", "cpu"), Sensor("memory", "memory")
_WATTS = "(_[mk]?w)?"
_RECORD = "Record with `tracemerge record -- COMMAND`."

_NVIDIA = PowerLog(
    "nvidia-smi",
    Table(),
    "Log with:\n  nvidia-smi --query-gpu=timestamp,index,uuid,name,power.draw.instant,power.draw --format=csv -lms 50",
    marks=(f"power_draw(_instant|_average)?{_WATTS}|(utilization|temperature)_gpu|memory_used_mib",),
    columns=(
        Column(f"power_draw{_WATTS}|pwr"),
        Column(f"power_draw_instant{_WATTS}", "power_instant"),
        Column(f"power_draw_average{_WATTS}", "power_average"),
        Column("temperature_gpu|g?temp", "temperature"),
        Column("utilization_gpu|sm", "utilization", 0.01),
        Column("clocks(_current)?_(sm|gr|graphics)(_mhz)?|pclk", "core_clock", 1e6),
        Column("clocks_(throttle|event)_reasons_active", "throttle_reasons"),
    ),
    identity={
        "index": "index|gpu|gpu_(id|index)",
        "uuid": "(gpu_)?uuid",
        "bus": "(pci|gpu)_bus_id",
        "serial": "(gpu_)?serial",
        "name": "(gpu_)?name",
        "driver": "driver_version",
    },
    vendor="nvidia",
    cap=f"(enforced_)?power_limit{_WATTS}",
)
_NVIDIA_TIME = r"\d{4}/\d\d/\d\d \d\d:\d\d:\d\d\.\d{3}"
_NVIDIA_CELLS = {
    "timestamp": _NVIDIA_TIME,
    "uuid": r"GPU-[\da-f-]+",
    "pci.bus_id": r"[\dA-F]{4,8}:\w\w:\w\w\.\d",
    "name": "(NVIDIA|Tesla|GeForce|Quadro) .*",
}


def _nvidia_columns(rows: pd.DataFrame) -> list[str]:
    """Name the columns of a query with no header. Power is in W and varies; an index goes round from row to row."""
    names: list[str] = []
    watts, gpus = [], 1
    for position, cells in rows.items():
        name = next((name for name, form in _NVIDIA_CELLS.items() if re.fullmatch(form, cells[0])), str(position))
        count = cells.nunique()
        in_turn = 1 < count <= len(cells) / 2 and (cells == cells.shift(count))[count:].all()
        if in_turn and "index" not in names and cells.str.fullmatch(r"1?\d").all():
            name = "index"
        gpus = max(gpus, count) if in_turn else gpus
        watts += [len(names)] if cells.str.endswith(" W").any() else []
        names.append(name)
    if len(varying := [position for position in watts if rows[position].nunique() > gpus]) == 1:
        names[varying[0]] = "power.draw"
    return names


_AMD = PowerLog(
    "amd-smi",
    Table({"^'CTRL' .*": ""}),
    "Log with:\n  amd-smi metric --power --usage --temperature -w 1 --csv",
    marks=("gpu", "((average|current)_)?socket_power|power_usage|total_energy_consumption|gfx_activity"),
    columns=(
        Column("(power_)?(current_)?socket_power|power_usage"),
        Column("(power_)?average_socket_power", "power_average"),
        Column("(energy_)?total_energy_consumption", "energy"),
        Column("(usage_)?gfx_activity|gfx|gfx_util", "utilization", 0.01),
        Column("(temperature_)?hotspot(_temperature)?", "temperature"),
        Column("(temperature_)?edge", "temperature"),
        Column("(clock_)?gfx_0_clk|gfx_clk", "core_clock", 1e6),
    ),
    identity={"index": "gpu"},
    vendor="amd",
)
_ROCM_LOOP = "Log with:\n  while sleep 1; do date +%s.%N; rocm-smi --showpower --showuse --csv; done > power.csv"
_WANDB = PowerLog(
    "Weights & Biases",
    Table(),
    'Save run.history(stream="events", samples=100000) of a run on a GPU, with its column _timestamp.',
    marks=(r"system_gpu_\d+_\w+",),
    columns=(
        Column(r"system_gpu_(?P<gpu>\d+)_powerwatts"),
        Column(r"system_gpu_(?P<gpu>\d+)_gpu", "utilization", 0.01),
        Column(r"system_gpu_(?P<gpu>\d+)_temp", "temperature"),
    ),
    time="timestamp|runtime",
    time_unit="s",
    sparse=True,
)
_MODULE = Sensor("module", "node", external=True)


def _unusable_log(tool: str, layout: str | tuple[str, ...], why: str, remedy: str) -> PowerLog:
    """Describe a file that is known by a line of it, or by its columns, and cannot be used."""
    if isinstance(layout, str):
        return PowerLog(tool, Lines(layout), remedy, refusal=why)
    return PowerLog(tool, Table(), remedy, layout, refusal=why)


# The first that fits.
KNOWN = (
    _unusable_log(
        "xpu-smi", ("deviceid", "tileid"), "lists tiles, whose power is not the card's", "Dump without --tile (-t)."
    ),
    _unusable_log(
        "Zeus",
        ("window_name", "elapsed_time", r"gpu\d+_energy"),
        "holds each window's joules, and no readings over time",
        f"Give the file of Zeus's PowerMonitor. Or: {_RECORD}",
    ),
    replace(_NVIDIA, tool="nvidia-smi dmon", marks=("gpu", "pwr", "g?temp"), may_lack_times=True),
    _AMD,
    replace(_AMD, layout=Json(r'"gpu"\s*:\s*\d+\s*,(?s:.*?)"(socket_power|gfx_activity|total_energy_con)', "gpu_data")),
    _NVIDIA,
    replace(
        _NVIDIA,
        layout=Lines(
            "^=+NVSMI LOG=+",
            r"^ {4}(GPU )?Power Readings",
            {
                "power.draw": r"^\s*Power Draw\s*: (.*(?:W|N/A))",
                "power.draw.instant": r"Instantaneous Power Draw\s*: (.*(?:W|N/A))",
                "power.draw.average": r"Average Power Draw\s*: (.*(?:W|N/A))",
                "power.limit": r"^\s*(?:Current )?Power Limit\s*: (.*(?:W|N/A))",
            },
            continued=r"^ {5}",
            above={"timestamp": r"^Timestamp\s*: (.*)", "pci.bus_id": r"^GPU (\w+:\S+)"},
        ),
    ),
    replace(
        _NVIDIA,
        layout=Headerless(rf"(.*, )?{_NVIDIA_TIME}, ", _nvidia_columns),
        remedy=f"It has no header: add the names that you queried as its first line. {_NVIDIA.remedy}",
    ),
    PowerLog(
        "rocm-smi",
        Table(),
        _ROCM_LOOP,
        marks=(r"\w+_graphics_package_power_w|gpu_use|accumulated_energy_uj",),
        columns=(
            Column("current_socket_graphics_package_power_w"),
            Column("average_graphics_package_power_w"),
            Column("accumulated_energy_uj", "energy", 1e-6),
            Column("gpu_use", "utilization", 0.01),
            Column("temperature_sensor_junction_c", "temperature"),
            Column("temperature_sensor_edge_c", "temperature"),
        ),
        identity={"index": "device|card|gpu", "bus": "pci_bus", "name": "card_series"},
        vendor="amd",
    ),
    PowerLog(
        "xpu-smi",
        Table(),
        "Log with:\n  xpu-smi dump -d -1 -m 0,1,2,3 -i 1",
        marks=("deviceid", "gpu_(power_w|utilization|energy_consumed_j)"),
        columns=(
            Column("gpu_power_w"),
            Column("gpu_energy_consumed_j", "energy"),
            Column("gpu_utilization", "utilization", 0.01),
            Column("gpu_core_temperature_(c|celsius_degree)", "temperature"),
            Column("gpu_frequency_mhz", "core_clock", 1e6),
        ),
        identity={"index": "deviceid"},
        vendor="intel",
    ),
    PowerLog(
        "dcgmi dmon",
        # An instance of a GPU repeats the card's power.
        Table({r"^\s*(ID\b|GPU-C?I |Switch |CPU ).*": "", r"^\s*GPU\s+(\d+)": r"\1"}),
        'Log with:\n  dcgmi dmon -e 155,156 -d 1000 | while read -r line; do echo "$(date +%s.%N) $line"; done',
        marks=("entity", "power|powinst|totec|gputl|smclk|tmptr|gract"),
        columns=(
            Column("power"),
            Column("powinst", "power_instant"),
            Column("totec", "energy", 1e-3),
            Column("gputl", "utilization", 0.01),
            Column("tmptr", "temperature"),
            Column("smclk", "core_clock", 1e6),
        ),
        identity={"index": "entity"},
        vendor="nvidia",
        may_lack_times=True,
    ),
    PowerLog(
        "AIPerf",
        Json(r'"telemetry_data"\s*:'),
        "Run it with --gpu-telemetry, against an exporter that has DCGM_FI_DEV_POWER_USAGE.",
        # Its counter of energy is left out, since DCGM refreshes that too seldom for a benchmark's length.
        columns=(
            Column("telemetry_data_(gpu|nvidia)_power_usage"),
            Column("telemetry_data_(nvidia_)?gpu_utilization", "utilization", 0.01),
            Column("telemetry_data_(gpu|nvidia)_temperature", "temperature"),
            Column("telemetry_data_sm_clock_frequency", "core_clock", 1e6),
        ),
        identity={"index": "gpu_index", "uuid": "gpu_uuid", "bus": "pci_bus_id", "name": "gpu_model_name"},
        vendor="nvidia",
    ),
    _WANDB,
    replace(_WANDB, layout=Json(r'"system[./]gpu\.\d+\.powerWatts"\s*:\s*[\dnN]')),
    PowerLog(
        "sh5util",
        Table(),
        "Extract with:\n  sh5util -j JOB -E -l Node:TimeSeries -s Energy",
        marks=("step", "node", "elapsedtime"),
        columns=(Column("power", sensor=_NODE),),
        time="epochtime|elapsedtime",
        time_unit="s",
        sparse=True,  # steps that run at once each list the node
    ),
    PowerLog(
        "EnergiBridge",
        Table(),
        "Run it with --gpu, or with the rights to read the CPU's counters.",
        marks=("delta", "time", r"(used|total)_memory|cpu_(usage|frequency)_0|\w+_(energy_j|power_m?watts)"),
        columns=(
            Column(r"gpu(?P<gpu>\d+)_power_mwatts", factor=1e-3),
            Column("gpu_power_watts"),
            Column(r"gpu(?P<gpu>\d+)_usage", "utilization", 0.01),
            Column(r"gpu(?P<gpu>\d+)_temp", "temperature"),
            Column("(package|cpu)_energy_j", "energy", sensor=_CPU),
            Column("cpu_power_watts", sensor=_CPU),
            Column("dram_energy_j", "energy", sensor=_MEMORY),
            Column("system_power_watts", sensor=_NODE),
        ),
    ),
    PowerLog(
        "PowerJoular",
        # Some builds write a space before each part of the time, and no zeros in front: ` 2026- 3- 7  9: 5: 3. 7`.
        Table({r"\. (\d),": r".00\1,", r"\. (\d\d),": r".0\1,", r"([-:]) (\d)\b": r"\10\2", r"([-:.]) ": r"\1"}),
        "Run it without a process to follow, so that it logs the whole machine.",
        marks=("date", "cpu_utilization", "cpu_power"),
        columns=(Column("gpu_power"), Column("cpu_power", sensor=_CPU)),  # its total is only their sum
    ),
    PowerLog(
        "PMT",
        Table({r'^M [\d.]+ ".*': ""}),
        _RECORD,
        marks=("timestamp", "gpu_(instant|average)"),
        columns=(Column("gpu_instant", "power_instant"), Column("gpu_average", "power_average")),
        vendor="nvidia",
        time_unit="s",
    ),
    PowerLog(
        "tegrastats",
        Lines(
            r"RAM \d+/\d+MB .*CPU \[",
            r"RAM \d+/\d+MB",
            {"time": r"^\W*([\d-]{10} [\d:.]+)"},
            listed=r" {} (-?\d+)(?:mW)?/-?\d+(?:mW)?(?:/\d+mW)?\b",
        ),
        "Run it as root, which some boards need for the rails.",
        columns=(
            Column("vdd_in|pom_5v_in|vin", factor=1e-3, sensor=_MODULE),
            Column("vddq_vdd2_1v8ao", factor=1e-3, sensor=replace(_MODULE, id="", inside="VIN_SYS_5V0")),
            Column(r"(?!time$|nc$)\w+", factor=1e-3, sensor=replace(_MODULE, id="", inside="module")),
        ),
        may_lack_times=True,
    ),
    PowerLog(
        "PTDaemon",
        Lines(
            r"^Time,\d\d-\d\d-\d{4} [\d:.]+,Watts,",
            "(?i),Watts,",
            {"time": "(?i)^Time,([^,]*),", "watts": "(?i),Watts,([^,]*),"},
        ),
        "Give the run's spl.txt.",
        columns=(Column("watts", sensor=replace(_NODE, external=True)),),
    ),
    _unusable_log(
        "PTDaemon",
        r'^"?Time\W+\d\d-\d\d-\d{4} [\d:.]+\W+Watts\b',
        "was saved again with other separators or quotes",
        "Give the run's spl.txt as it was written.",
    ),
    PowerLog(
        "MLPerf",
        Lines(
            "^:::MLLOG ",
            r'"key"\s*:\s*"power_reading"',
            {"time_ms": r'"time_ms"\s*:\s*"?([\d.]+)', "power_reading": r'"value"\s*:\s*"?([^,"}]*)[,"}]'},
        ),
        "Give the logs in the result's power folder.",
        columns=(Column("power_reading", sensor=_NODE),),
    ),
    _unusable_log("nvidia-smi", r"^\| NVIDIA-SMI \d|<nvidia_smi_log>", "is its screen or its XML", _NVIDIA.remedy),
    _unusable_log(
        "rocm-smi",
        r'^=+ ?ROCm System Management Interface|^GPU\[\d+\]\s*: |^\{"card\d+": \{',
        "is its screen or its JSON",
        _ROCM_LOOP,
    ),
    _unusable_log(
        "Apple's powermetrics",
        r"^\*\*\* Sampled system activity",
        "is its report in text",
        "Save its times and Combined Power as a CSV with the columns time and node_power_mw.",
    ),
    _unusable_log("amd-smi", r"^\s+SOCKET_POWER: ", "is its screen", _AMD.remedy),
    _unusable_log(
        "dcgm-exporter",
        r"^(# HELP )?DCGM_FI_\w+[ {]",
        "is one moment of its metrics",
        "Save Prometheus's reply to /api/v1/query_range for DCGM_FI_DEV_POWER_USAGE.",
    ),
    _unusable_log(
        "PMT", r"\AS [\d.]+ [\d.]+( \S+:[\d.]+)*\s*$", "is a dump of an old version, with no header", _RECORD
    ),
    _unusable_log(
        "a logger such as Zeus's PowerMonitor",
        r"\A[12]\d{9}(\.\d+)?(, ?[\d.]+)+$",
        "has no header to say what its columns are",
        "If they are Unix seconds and each GPU's watts, add a first line such as: time_s,gpu0_nvml_w,gpu1_nvml_w",
    ),
)
