"""AIPerf's profile_export.jsonl: one line for each request, those of the warm-up included."""

from collections.abc import Iterator
from typing import Any

from tracemerge.model.capture import Capture
from tracemerge.model.errors import TracemergeError
from tracemerge.model.options import ReadOptions
from tracemerge.readers.source import Source, Unrecognised
from tracemerge.serving.logs import JsonStream, Request, gaps_of, number, read_requests

_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "sec": 1.0, "seconds": 1.0}


def read(source: Source, options: ReadOptions) -> list[Capture]:
    """Read the requests. AIPerf's summary is refused."""
    if b'"request_start_ns"' not in source.head:
        if b'"x_request_id"' in source.head:
            raise TracemergeError(
                f"{source.name} is from an early AIPerf, which does not record when requests begin and end. Upgrade "
                "AIPerf, and run it again."
            )
        raise Unrecognised(
            f"{source.name} is AIPerf's summary, which has no single requests. Give profile_export.jsonl, which it "
            "writes with --export-level records."
        )
    return [read_requests(source, "aiperf", "AIPerf", _requests, options)]


def _requests(stream: JsonStream) -> Iterator[Request]:
    for record in stream.records():
        about, metrics = record["metadata"], record["metrics"]
        first_token, scale = _time(metrics, "time_to_first_token")
        gaps, gap_s = gaps_of(*_time(metrics, "inter_chunk_latency"))
        yield Request(
            name=about.get("x_request_id"),
            record=about,
            start_s=number(about.get("request_start_ns")) / 1e9,
            end_s=number(about.get("request_end_ns")) / 1e9,
            first_token_s=number(first_token) * scale,
            input_tokens=(metrics.get("input_sequence_length") or {}).get("value"),
            output_tokens=(metrics.get("output_sequence_length") or {}).get("value"),
            failed=bool(record.get("error") or about.get("was_cancelled")),
            gaps=gaps,
            gap_s=gap_s,
        )


def _time(metrics: dict[str, Any], name: str) -> tuple[Any, float]:
    """Return a metric's value, and the seconds in its unit."""
    found = metrics.get(name)
    return (found["value"], _SECONDS[found["unit"]]) if found else (None, 1)
