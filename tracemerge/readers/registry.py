"""The formats that can be read, and how to tell them apart. A reader is imported only when a file has its signature.

A reader is a module with `read(source, options)`, which returns a capture for each host in the file. It may have:

    recognises(source)  the last word, where other formats share its signature
    outline(source)     whose the file is, from its footer or header, or None if it must be read whole
    run_name(path)      for a format that spreads a run over several files: what those have in common
    read_run(sources)   reads such files together
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import pyarrow as pa

from tracemerge.formats import journal
from tracemerge.readers.source import SQLITE, Source

Signature = Callable[[Source], object]  # true for a file that may be of the format
_JSON = rb"(?:\xef\xbb\xbf)?\s*"
_NO_TABLE = rb'PAR1|%b|%b|%b\[?\s*\{\s*"' % (SQLITE, journal.MAGIC, _JSON)
_NOT_LETTERS = bytes(set(range(256)) - set(b"abcdefghijklmnopqrstuvwxyz"))
_VARINT = rb"[\x80-\xff]{0,9}[\0-\x7f]"


@dataclass(frozen=True)
class Format:
    """One kind of input file."""

    name: str  # for messages
    module: str  # below `tracemerge`
    signature: Signature

    @property
    def reader(self) -> Any:
        """The module, which is imported on first use."""
        return import_module(f"tracemerge.{self.module}")


def _begins(pattern: bytes) -> Signature:
    return lambda source: re.match(pattern, source.head, re.DOTALL)


def _json(*keys: str) -> Signature:
    """Match JSON that has one of these keys near its beginning. Each is a regular expression."""
    return _begins(rb'%b[\[{].*?(?<!\\)"(?:%b)"\s*:' % (_JSON, "|".join(keys).encode()))


def _table(*words: str) -> Signature:
    """Match a text table that has one of these words near its beginning, in any case and however it is punctuated."""

    def signature(source: Source) -> bool:
        letters = source.head.lower().translate(None, _NOT_LETTERS)
        return not re.match(_NO_TABLE, source.head) and any(word.encode() in letters for word in words)

    return signature


def _anything(source: Source) -> bool:
    return True


def _database(pattern: str) -> Signature:
    """Match a SQLite file that has a table whose name begins so."""

    def signature(source: Source) -> bool:
        if not source.head.startswith(SQLITE):
            return False
        from tracemerge.readers.database import open_database

        with open_database(source) as db:
            return any(re.match(pattern, name) for name in db.tables)

    return signature


def _is_replay(source: Source) -> bool:
    if source.head.startswith(b"PAR1"):
        import pyarrow.parquet as pq

        with suppress(pa.ArrowException, OSError), source.path.open("rb") as file:  # the next reader names the damage
            return b"tracemerge.replay" in (pq.read_schema(file).metadata or {})
    return False


_NSYS_TABLES = "CUPTI_ACTIVITY_KIND_|NVTX_EVENTS|TARGET_INFO_|StringIds"
_ROCPROF_JSON = _JSON + rb'\{\s*"traceEvents"\s*:\s*\[\s*\{\s*\}\s*[,\]].*?"(BeginNs|sort_index)"'
_PROTON = rb'\W*(\{.*?"call_stack"\s*:\s*\[\s*"ROOT"|\[\s*\{\s*"children".*?"frame"\s*:\s*\{\s*"name")'
_UNITRACE = rb'.{0,243}"traceEvents".*?("cat"\s*:\s*"gpu_op"|"name"\s*:\s*"(RANK \d+ )?(HOST|DEVICE)<)'
_KINETO = _JSON + (
    rb'[\[{]((?=.*?"schemaVersion").*?"(traceEvents|distributedInfo)"|.*?"deviceProperties"\s*:'
    rb'|.*?"cat"\s*:\s*"(?i:kernel|cpu_op|operator|user_annotation|cuda_runtime)")'
)
_XPLANE = rb"\n%b(\x08%b)?\x12.(/host:|/device:|Task Environment)" % (_VARINT, _VARINT)  # a plane's number and name
_XLA_JSON = _JSON + rb'\{.*?"name"\s*:\s*"[^"]{0,200}/(device:[GT]PU:\d|host:CPU)'
# The tracing library's configuration, or else one of AMD's categories. The traces that tracemerge writes have neither.
_PERFETTO = (
    rb"\x0a(.{1,16384}?\x0a\x0btrack_event|.*?\x12[\x04-\x28](rocm_(hip|hsa|kernel|memory|marker|rccl|ompt)|amd_smi"
    rb"|device_(power|busy|temp)|cpu_frequency|(process|timer)_sampling))"
)
_PROMETHEUS = _JSON + rb'\[?\s*\{.*?("metric"\s*:\s*\{|"(result|error)Type"\s*:)'
_VLLM_KEYS = ("total_input_tokens", "start_times", "ttfts", "itls", "(in|out)put_lens")

# The first that fits is taken.
FORMATS = {
    "replay": Format("tracemerge replay", "replay.reader", _is_replay),
    "recording": Format("tracemerge recording", "readers.recording", _begins(b"PAR1|" + journal.MAGIC)),
    "nsys": Format("Nsight Systems export", "readers.nsys", _database(_NSYS_TABLES)),
    "nsys-report": Format("Nsight Systems report", "readers.nsys_report", _begins(b"NVIDIA Tegra Profiler Report")),
    "otf2": Format("Score-P's OTF2", "readers.otf2", _begins(rb"\x03[B#]")),
    "rocpd": Format("rocpd database", "readers.rocm.rocpd", _database("rocpd_")),
    "rocprof-db": Format(
        "legacy rocprof database", "readers.rocm.rocprof", _database("(KERN|OPS|COPY|HIP|HSA|rocTX)$")
    ),
    "rocprof-json": Format("legacy rocprof JSON", "readers.rocm.rocprof", _begins(_ROCPROF_JSON)),
    "rocprofv3-json": Format("rocprofv3 JSON", "readers.rocm.rocprofv3_json", _json("rocprofiler-sdk-tool")),
    "proton": Format("Triton Proton trace", "readers.proton", _begins(_PROTON)),
    "unitrace": Format("Intel unitrace JSON", "readers.unitrace", _begins(_UNITRACE)),
    "kineto": Format("PyTorch profiler JSON", "readers.kineto", _begins(_KINETO)),
    "xplane": Format("JAX xplane.pb", "readers.xla", _begins(_XPLANE)),
    "xla-json": Format("JAX trace.json.gz", "readers.xla", _begins(_XLA_JSON)),
    "perfetto": Format("Perfetto trace of an AMD profiler", "readers.rocm.perfetto", _begins(_PERFETTO)),
    "rocprof-csv": Format("legacy rocprof CSV", "readers.rocm.rocprof", _table("kernelname")),
    "sacct": Format("Slurm's sacct", "readers.text.sacct", _table("jobid")),
    "rocprofv3": Format(
        "rocprofv3 CSV", "readers.rocm.rocprofv3", _table("starttimestamp", "countername", "agenttype")
    ),
    "nsys-stats": Format(
        "nsys stats CSV", "readers.nsys_stats", _table("corrid", "rangestack", "stddev", "pid", "tid")
    ),
    "ncu": Format("Nsight Compute CSV", "readers.text.ncu", _table("processid", "prof")),
    "otel": Format("vLLM's OpenTelemetry spans", "serving.logs.otel", _json("resourceSpans")),
    "aiperf": Format(
        "AIPerf profile_export.jsonl",
        "serving.logs.aiperf",
        _json("request_start_ns", "x_request_id", "aiperf_version"),
    ),
    "guidellm": Format(
        "guidellm report", "serving.logs.guidellm", _json("guidellm_version", "request_totals", "scheduler_state")
    ),
    "sglang": Format(
        "SGLang request metrics", "serving.logs.sglang", _json("request_parameters", "request_received_ts")
    ),
    "vllm": Format("vllm bench serve result", "serving.logs.vllm", _json(*_VLLM_KEYS)),
    "requests": Format("CSV of requests", "serving.logs.csv", _table("input", "prompt")),
    "prometheus": Format("Prometheus or VictoriaMetrics JSON", "readers.text.omnistat", _begins(_PROMETHEUS)),
    "omnistat": Format("Omnistat CSV", "readers.text.omnistat", _table("metric")),
    "kokkos": Format("Kokkos energy profiler CSV", "readers.text.kokkos", _table("powerw", "start", "energyjoules")),
    "power-log": Format("power log of nvidia-smi or another known tool", "readers.text.power_logs", _anything),
    "intervals": Format("CSV of intervals", "readers.text.intervals", _anything),
    "meter": Format("a meter's CSV of time and power", "readers.text.meter", _anything),
}


def identify(source: Source, among: Iterable[str] = FORMATS) -> str | None:
    """Return the key in FORMATS of a file's format, or None."""
    for key in among:
        found = FORMATS[key]
        if found.signature(source) and (not hasattr(found.reader, "recognises") or found.reader.recognises(source)):
            return key
    return None
