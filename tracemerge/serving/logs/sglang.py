"""The files of an SGLang server's --export-metrics-to-file: one line for each request."""

import json
from collections.abc import Iterator
from functools import partial

from tracemerge.model.capture import Capture
from tracemerge.model.errors import TracemergeError
from tracemerge.model.options import ReadOptions
from tracemerge.readers.source import Source
from tracemerge.serving.logs import JsonStream, Request, read_requests

FLAGS = "--enable-metrics --export-metrics-to-file --export-metrics-to-file-dir FOLDER"


def read(source: Source, options: ReadOptions) -> list[Capture]:
    """Read the requests that the server answered or aborted."""
    return [
        read_requests(source, "sglang_metrics", "SGLang", partial(_requests, labelled=bool(options.labels)), options)
    ]


def _requests(stream: JsonStream, labelled: bool) -> Iterator[Request]:
    timed = False
    for record in stream.records():
        timed |= "request_received_ts" in record
        reason = record.get("finish_reason")
        if labelled and isinstance(parameters := record.get("request_parameters"), str):  # JSON within a string
            record["request_parameters"] = json.loads(parameters)
        yield Request(
            name=record.get("id"),
            record=record,
            start_s=record.get("request_received_ts"),
            end_s=record.get("request_finished_ts"),
            first_token_s=record.get("first_token_latency"),
            input_tokens=record.get("prompt_tokens"),
            output_tokens=record.get("completion_tokens"),
            failed=isinstance(reason, dict) and reason.get("type") == "abort",
        )
    if not timed:
        raise TracemergeError(
            f"{stream.name} does not say when each request began. Start SGLang's server with {FLAGS}."
        )
