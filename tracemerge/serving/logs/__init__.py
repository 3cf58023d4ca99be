"""Logs of an inference server's requests. `stream` reads their JSON a value at a time, and `log` makes the capture."""

from tracemerge.serving.logs import aiperf, csv, guidellm, otel, sglang, vllm

READERS = (otel, aiperf, guidellm, sglang, vllm, csv)
