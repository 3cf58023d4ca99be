"""Make a capture of requests. Every request keeps its place, and those whose times cannot be true are marked."""

import math
from array import array
from collections.abc import Sequence
from statistics import median
from typing import Any

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.capture import Capture, Clock
from tracemerge.model.columns.tables import REQUESTS, Floats, table
from tracemerge.model.errors import Caveat, TracemergeError

_REACH_S, _LATEST_S = 30 * 86400, 4e9  # from the middle of a log's times; and in any case
_SLACK_S = 0.01  # a first token may be this much later than the end, since clients round
_MOST_TOKENS = 1e9


def number(value: Any) -> float:
    return math.nan if value is None else float(value)


def gaps_of(gaps: Sequence[float] | None, scale: float = 1) -> tuple[float, float]:
    """Reduce the times between a request's tokens to their count and their median."""
    return (len(gaps), median(gaps) * scale) if gaps else (0, math.nan)


class Log:
    """Gathers requests one at a time into columns. Times are seconds, and None is a missing value."""

    _COLUMNS = (
        *("start_s", "end_s", "first_token_s", "input_tokens", "output_tokens"),
        *("queue_s", "failed", "run", "gaps", "gap_s"),
    )

    def __init__(self) -> None:
        self._numbers = array("d")
        self._ids: list[str] = []

    def add(
        self,
        id: Any,
        times: tuple[Any, Any, Any],
        tokens: tuple[Any, Any],
        queue_s: Any = None,
        failed: bool = False,
        run: int = 0,
        gaps: tuple[float, float] = (0, math.nan),
    ) -> None:
        """`times` are the start, the end and the time to the first token. `tokens` are the input's and the output's."""
        self._numbers.extend(map(number, (*times, *tokens, queue_s, failed, run, *gaps)))
        self._ids.append("" if id is None else str(id).encode(errors="replace").decode())

    def capture(self, source: str, form: str, cut_off: bool) -> Capture:
        columns = dict(zip(self._COLUMNS, np.asarray(self._numbers).reshape(-1, len(self._COLUMNS)).T, strict=True))
        message = f"{source} is cut off, so the energy of its later requests is in the others' figures. Copy it again."
        warnings = [Caveat("truncated_file", message)] * cut_off
        return capture_of(source, form, Clock(), warnings, name=pd.array(self._ids, dtype=str), **columns)


def capture_of(
    source: str, form: str, clock: Clock, warnings: Sequence[Caveat], start_s: Floats, end_s: Floats, **columns: Any
) -> Capture:
    """Build the capture from columns of REQUESTS, with times in seconds. What is missing is NaN."""
    rows = table(REQUESTS, start_ns=np.zeros(len(start_s)), end_ns=0, source=source, **{"name": ""} | columns)
    for count in ("input_tokens", "output_tokens"):
        rows[count] = rows[count].where(rows[count].between(0, _MOST_TOKENS)).round()
    with np.errstate(invalid="ignore"):
        length_s = end_s - start_s
    answered = ~rows.failed.to_numpy() | (rows.first_token_s > 0).to_numpy()
    timed = answered & (length_s > 0) & (np.abs(start_s) < _LATEST_S) & (length_s < _REACH_S)
    if not timed.any():
        cause = "all failed" if rows.failed.all() else "have no times, or end before they start"
        found = f"{text.count(len(rows), 'request')}, which {cause}" if len(rows) else "no requests"
        raise TracemergeError(f"{source} lists {found}. Check that the client reached the server, and run it again.")
    middle_s = float(np.quantile(start_s[timed], 0.5, method="lower"))
    timed &= np.abs(start_s - middle_s) < _REACH_S
    for edge, seconds in (("start_ns", start_s), ("end_ns", end_s)):
        rows[edge] = np.round(np.where(timed, seconds, middle_s) * 1e6).astype(np.int64) * 1000

    late = timed & ((rows.first_token_s > length_s + _SLACK_S) | (rows.first_token_s < 0)).to_numpy()
    if late.sum() > timed.sum() / 2:
        raise TracemergeError(f"{source}: most first tokens lie outside their requests. Check the times' units.")
    rows = rows.assign(timed=timed, first_token_s=rows.first_token_s.where(timed & ~late))
    if (wrong := (answered & ~timed & ~rows.failed.to_numpy()) | late).any():
        message = (
            f"{source} has {text.count(int(wrong.sum()), 'request')} with missing or impossible times, such as number "
            f"{int(wrong.argmax())}, counting from 0. Those with no start and end get no energy, and theirs is in the "
            "others' figures. Check the client's clock."
        )
        warnings = [*warnings, Caveat("absurd_times", message, "request")]
    return Capture(source, form, clock=clock, requests=rows, warnings=tuple(warnings))
