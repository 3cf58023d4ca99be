"""guidellm's benchmarks.json. Each benchmark lists its requests by how they ended, without single tokens."""

from collections.abc import Iterator
from typing import Any

from tracemerge.model.capture import Capture
from tracemerge.model.errors import TracemergeError
from tracemerge.model.options import ReadOptions
from tracemerge.readers.source import Source
from tracemerge.serving.logs import JsonStream, Request, number, read_requests

_STATUSES = ("successful", "incomplete", "errored")


def read(source: Source, options: ReadOptions) -> list[Capture]:
    """Read the requests of every benchmark in a report. A report that lists only a sample of them is refused."""
    return [read_requests(source, "guidellm", "guidellm", _requests, options)]


def _requests(stream: JsonStream) -> Iterator[Request]:
    run, seen, made, listed = 0, set[str](), 0, 0
    for key, values in stream.lists(*_STATUSES, objects=["request_totals"]):
        if key == "request_totals":
            made += sum(int(totals.get(status) or 0) for totals in values for status in _STATUSES)
            continue
        if key in seen:  # the next benchmark's
            run, seen = run + 1, set()
        seen.add(key)
        for request in values:
            listed += 1
            yield _request(request, failed=key != "successful", run=run)
    if listed < made and not stream.cut_off:
        raise TracemergeError(
            f"{stream.name} lists a sample of {listed:,} of its {made:,} requests, which would get the energy of all. "
            "Run guidellm again with no sample size, so that it keeps every request."
        )


def _request(request: Any, failed: bool, run: int) -> Request:
    if "start_time" in request and "info" not in request:  # up to version 0.3
        times, keys = request, ("start_time", "first_token_time", "last_token_time", "end_time")
    else:
        times = request["info"]["timings"]
        keys = ("request_start", "first_token_iteration", "last_token_iteration", "request_end")
    start_s, first_token_s, last_token_s, end_s = map(times.get, keys)
    return Request(
        name=request.get("request_id"),
        record=request,
        start_s=start_s,
        end_s=last_token_s or end_s,
        first_token_s=number(first_token_s) - number(start_s),
        input_tokens=request.get("prompt_tokens"),
        output_tokens=request.get("output_tokens"),
        failed=failed,
        run=run,
    )
