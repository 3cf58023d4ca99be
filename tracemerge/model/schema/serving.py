"""The tables of an inference server's requests."""

from dataclasses import dataclass

from tracemerge.model.schema.table import BOUNDS, Table, column


@dataclass(frozen=True)
class RequestRow:
    """One row for each request to an inference server, in the order of its log. A repeated row is left out."""

    source: str = column("The log")
    request: int = column("The position in it, from 0")
    id: str | None = column("The request's id, if it has one")
    gpu: str | None = column("The GPUs that its log or `--gpu` binds it to")
    labels: str | None = column("Its values for `--label`, as in `tenant=a; model=b`")
    start_ns: int | None = column("When it was sent, in Unix time")
    time_s: float = column("The time to its last token")
    first_token_s: float = column("The time to its first token")
    input_tokens: int | None = column("As the log says")
    output_tokens: int | None = column("As the log says, or for one that broke off as its stream or its time shows")
    concurrency: float = column("The mean number of requests in flight while it was, itself included")
    failed: bool = column("It was refused, or broke off. A request that got no token has no energy")
    energy_j: float = column("Its part of all that the GPUs drew while they worked for it")
    low_j: float = column(BOUNDS)
    high_j: float = column(BOUNDS)
    prefill_j: float = column("The part of `energy_j` for its prompt")
    decode_j: float = column("The part for its answer")
    cost_j: float = column("`energy_j` plus a part of the idle energy, in proportion")


@dataclass(frozen=True)
class BatchRow:
    """A server's decoding, by the number of requests that decoded at once."""

    least: int = column("The fewest requests in this row's batches")
    most: int = column("The most")
    batch: float = column("Their mean")
    time_s: float = column("The time spent on such batches")
    tokens: float = column("The tokens that they gave, estimated from the steps' times")
    energy_j: float = column("Their energy")
    per_token_j: float = column("`energy_j` over `tokens`")
    per_token_low_j: float = column(BOUNDS)
    per_token_high_j: float = column(BOUNDS)


REQUESTS = Table("requests", RequestRow, summary="none", added_with="batches")
BATCHES = Table("batches", BatchRow, ("most",), added_with="batches")
