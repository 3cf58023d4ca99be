"""The files of an SGLang server's --export-metrics-to-file: one line for each request."""

from tracemerge.model.capture import Capture
from tracemerge.model.options import ReadOptions
from tracemerge.readers.source import Source
from tracemerge.serving.logs.log import Log
from tracemerge.serving.logs.stream import has_keys, streamed

NAME = "SGLang request metrics (JSON Lines)"


def recognises(source: Source) -> bool:
    return has_keys(source, "request_parameters|request_received_ts")


def read(source: Source, options: ReadOptions) -> list[Capture]:
    log = Log()
    with streamed(source, "SGLang") as stream:
        for record in stream.records():
            reason = record.get("finish_reason")
            log.add(
                record.get("id"),
                (
                    record.get("request_received_ts"),
                    record.get("request_finished_ts"),
                    record.get("first_token_latency"),
                ),
                (record.get("prompt_tokens"), record.get("completion_tokens")),
                failed=isinstance(reason, dict) and reason.get("type") == "abort",
            )
    return [log.capture(source.name, "sglang_metrics", stream.cut_off)]
