"""The spans that vLLM sends to --otlp-traces-endpoint, as OTLP JSON, such as the Collector's file exporter writes."""

from collections.abc import Iterator
from typing import Any

from tracemerge.model.capture import Capture
from tracemerge.model.errors import TracemergeError
from tracemerge.model.options import ReadOptions
from tracemerge.readers.source import Source
from tracemerge.serving.logs import JsonStream, Request, number, read_requests


def read(source: Source, options: ReadOptions) -> list[Capture]:
    """Read each span named llm_request once."""
    return [read_requests(source, "otel", "vLLM's OpenTelemetry exporter", _requests, options)]


def _requests(stream: JsonStream) -> Iterator[Request]:
    seen: set[int] = set()  # an exporter that retries sends a span twice
    for span, attributes in _spans(stream):
        facts = {key.removeprefix("gen_ai."): value for key, value in attributes.items()}
        if (key := hash((span.get("spanId"), span.get("startTimeUnixNano"), facts.get("request.id")))) in seen:
            continue
        seen.add(key)
        start_s, end_s = (number(span.get(key)) / 1e9 for key in ("startTimeUnixNano", "endTimeUnixNano"))
        first_token_s = number(facts.get("latency.time_to_first_token"))
        # The span itself ends only when it is exported, and its time in the queue leaves out tokenising.
        length_s, prefill_s = facts.get("latency.e2e"), facts.get("latency.time_in_model_prefill")
        yield Request(
            name=facts.get("request.id"),
            record=attributes,
            start_s=start_s,
            end_s=start_s + number(length_s) if length_s else end_s,
            first_token_s=first_token_s,
            input_tokens=facts.get("usage.prompt_tokens"),
            output_tokens=facts.get("usage.completion_tokens"),
            queue_s=first_token_s - number(prefill_s) if prefill_s else facts.get("latency.time_in_queue"),
        )
    if not seen:
        raise TracemergeError(
            f"{stream.name} has no span named llm_request. Start vLLM with --otlp-traces-endpoint, and export those."
        )


def _spans(stream: JsonStream) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield each request's span, with its attributes and those of its resource, such as `service.name`."""
    resource: dict[str, Any] = {}
    for key, values in stream.lists("spans", objects=["resource"]):
        for value in values:
            if key == "resource":
                resource = _attributes(value)
            elif value.get("name") == "llm_request":
                yield value, resource | _attributes(value)


def _attributes(owner: Any) -> dict[str, Any]:
    return {one["key"]: next(iter(one["value"].values()), None) for one in owner.get("attributes", ())}
