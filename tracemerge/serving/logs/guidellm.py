"""guidellm's benchmarks.json. Each benchmark lists its requests by how they ended, without single tokens."""

from tracemerge.model.capture import Capture
from tracemerge.model.options import ReadOptions
from tracemerge.readers.source import Source
from tracemerge.serving.logs.log import Log, number
from tracemerge.serving.logs.stream import has_keys, streamed

NAME = "guidellm report (JSON)"


def recognises(source: Source) -> bool:
    return has_keys(source, "guidellm_version") or has_keys(source, "benchmarks", "scheduler_state")


def read(source: Source, options: ReadOptions) -> list[Capture]:
    log, run = Log(), 0
    seen: set[str] = set()
    with streamed(source, "guidellm") as stream:
        for status, requests in stream.lists("successful", "incomplete", "errored"):
            if status in seen:  # the next benchmark's
                run, seen = run + 1, set()
            seen.add(status)
            for request in requests:
                times = request["info"]["timings"]
                start_s = number(times.get("request_start"))
                end_s = times.get("last_token_iteration") or times.get("request_end")
                log.add(
                    request.get("request_id"),
                    (start_s, end_s, number(times.get("first_token_iteration")) - start_s),
                    (request.get("prompt_tokens"), request.get("output_tokens")),
                    failed=status != "successful",
                    run=run,
                )
    return [log.capture(source.name, "guidellm", stream.cut_off)]
