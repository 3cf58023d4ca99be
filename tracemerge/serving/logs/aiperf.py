"""AIPerf's profile_export.jsonl: one line for each request, those of the warm-up included."""

from typing import Any

from tracemerge.model.capture import Capture
from tracemerge.model.options import ReadOptions
from tracemerge.readers.source import Source, Unrecognised
from tracemerge.serving.logs.log import Log, gaps_of, number
from tracemerge.serving.logs.stream import has_keys, streamed

NAME = "AIPerf profile_export.jsonl"
_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "sec": 1.0, "seconds": 1.0}


def recognises(source: Source) -> bool:
    return has_keys(source, "metadata", "request_start_ns") or has_keys(source, "aiperf_version")


def read(source: Source, options: ReadOptions) -> list[Capture]:
    if not has_keys(source, "request_start_ns"):
        raise Unrecognised(
            f"{source.name} is AIPerf's summary, which has no single requests. Give profile_export.jsonl, which it "
            "writes with --export-level records."
        )
    log = Log()
    with streamed(source, "AIPerf") as stream:
        for record in stream.records():
            about, metrics = record["metadata"], record["metrics"]
            first_token, scale = _metric(metrics, "time_to_first_token")
            start_s, end_s = (number(about.get(key)) / 1e9 for key in ("request_start_ns", "request_end_ns"))
            log.add(
                about.get("x_request_id"),
                (start_s, end_s, number(first_token) * scale),
                (_metric(metrics, "input_sequence_length")[0], _metric(metrics, "output_sequence_length")[0]),
                failed=bool(record.get("error") or about.get("was_cancelled")),
                gaps=gaps_of(*_metric(metrics, "inter_chunk_latency")),
            )
    return [log.capture(source.name, "aiperf", stream.cut_off)]


def _metric(metrics: dict[str, Any], name: str) -> tuple[Any, float]:
    """Return a metric's value, and for a time the seconds in its unit."""
    found = metrics.get(name)
    if not found:
        return None, 1
    return found["value"], 1 if name.endswith("length") else _SECONDS[found["unit"]]
