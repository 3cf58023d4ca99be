"""The result of `vllm bench serve --save-result --save-detailed`: one list for each figure, and a line for each run."""

import json
import math
import mmap
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from tracemerge.model.capture import Capture, Clock
from tracemerge.model.columns.tables import Floats, coded
from tracemerge.model.errors import TracemergeError
from tracemerge.model.options import ReadOptions
from tracemerge.readers.source import Source
from tracemerge.serving.logs import as_text, capture_of, gaps_of, number, open_stream, sglang, with_labels

_NEEDED = ("start_times", "ttfts", "itls", "input_lens", "output_lens")
_LISTS = (*_NEEDED, "errors", "server_queue_times")


def read(source: Source, options: ReadOptions) -> list[Capture]:
    """Read the requests of every run in a result."""
    runs: dict[str, list[Floats]] = {key: [] for key in _LISTS}
    with open_stream(source, "vllm bench serve") as stream:
        for key, values in stream.lists(*_LISTS):
            runs[key].append(_column(key, values))
    if stream.cut_off:
        raise TracemergeError(f"{source.name} is cut off, so some of its lists are missing. Copy it again.")
    if not runs["output_lens"] and runs["input_lens"] and not _values(source, "total_output_tokens"):
        raise TracemergeError(
            f"{source.name} is from a benchmark of embeddings, for which vLLM does not save what is needed of each "
            "request. Give the server's spans (--otlp-traces-endpoint), or a CSV of requests."
        )
    if not runs["start_times"]:
        raise TracemergeError(
            f"{source.name} does not say when each request began, so it cannot be set against the power. Run a recent "
            "`vllm bench serve` with --save-result --save-detailed. SGLang's benchmark saves no start times: start "
            f"its server with {sglang.FLAGS} instead."
        )
    from_rust = bool(_values(source, "steady_state"))
    if from_rust and len(runs["start_times"]) > 1:
        raise TracemergeError(
            f"{source.name} holds several runs of vLLM's Rust client, each of which counts time from its own start. "
            "Give each run, which is one line, as a file of its own."
        )
    sizes = [len(run) for run in runs["start_times"]]
    if uneven := [key for key in _NEEDED if [len(run) for run in runs[key]] != sizes]:
        raise TracemergeError(
            f"{source.name}: '{uneven[0]}' does not have one entry for each of 'start_times'. Give the file as it was "
            "written, with --save-detailed for every run in it."
        )
    found = {key: np.concatenate(lists) for key, lists in runs.items() if [len(run) for run in lists] == sizes}
    start_s, first_token_s, (gaps, gap_s, decode_s) = found["start_times"], found["ttfts"], found["itls"].T
    capture = capture_of(
        source.name,
        "vllm_bench",
        Clock("zero" if from_rust else "monotonic"),  # the Python client's perf_counter counts from boot on Linux
        (),
        start_s,
        start_s + first_token_s + decode_s,
        # An answer that came in one piece has no first token of its own.
        first_token_s=np.where((gaps == 0) & (found["output_lens"] > 1), np.nan, first_token_s),
        queue_s=found.get("server_queue_times", np.nan),
        failed=found.get("errors", False),
        input_tokens=found["input_lens"],
        output_tokens=found["output_lens"],
        run=np.repeat(np.arange(len(sizes)), sizes),
        gaps=gaps,
        gap_s=gap_s,
    )
    stated = {label: _values(source, label) for label in options.labels}  # such as `model_id`, once for each run
    labels = {
        label: coded(capture.requests.run.to_numpy(), values)
        for label, values in stated.items()
        if len(values) == len(sizes)
    }
    return [with_labels(capture, labels, options)]


def _values(source: Source, key: str) -> list[str]:
    """List the texts or numbers that a key has anywhere in the file, with "" for any other value."""
    pattern = rb'"%b"\s*:\s*("(?:[^"\\]|\\.)*"|-?\d[\d.eE+-]*|)' % re.escape(
        key.encode()
    )  # in a string, quotes are escaped
    with source.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return [as_text(json.loads(value or "null")) for value in re.findall(pattern, content)]


def _column(key: str, values: Iterator[Any]) -> Floats:
    if key == "itls":
        return np.fromiter(((*gaps_of(gaps), math.fsum(gaps)) for gaps in values), (float, 3))
    return np.fromiter(map(bool if key == "errors" else number, values), float)
