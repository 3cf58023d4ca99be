"""The slices of an inference server's requests, each with this host's part of its joules."""

import numpy as np
import pandas as pd

from tracemerge.export.perfetto import lanes
from tracemerge.export.perfetto.layout import TrackLayout, tracks
from tracemerge.export.perfetto.packets import Slices
from tracemerge.model.columns.tables import Ints, coded
from tracemerge.model.timeline import Timeline

SLICES_EACH = 3
_NAMES = ("request", "to first token", "decode")
_ABOUT = "Each request from its sending to its last token, with this host's part of its energy."


def chosen(timeline: Timeline, window: tuple[int, int] | None) -> Ints:
    """Return the rows of the requests in the window, by their starts."""
    log = timeline.requests
    since, until = window or timeline.span
    rows = np.flatnonzero(log.timed & (log.start_ns <= until) & (log.end_ns >= since))
    return rows[np.argsort(log.start_ns.to_numpy()[rows], kind="stable")]


def slices(timeline: Timeline, figures: pd.DataFrame, rows: Ints, layout: TrackLayout) -> Slices:
    """Lay the requests side by side, each above its two phases. `figures` is `Detail.requests`."""
    log, figures = timeline.requests.iloc[rows], figures.iloc[rows]
    start, end = log.start_ns.to_numpy(), log.end_ns.to_numpy()
    lane = lanes.side_by_side(start, np.maximum(end, start + 1))
    track = tracks(lambda lane: layout.track(f"Slot {lane}", layout.group("Requests", description=_ABOUT)), lane)
    split = np.flatnonzero(log.first_token_s.notna())
    first = np.minimum(start[split] + (log.first_token_s.to_numpy()[split] * 1e9).astype(np.int64), end[split])
    kind, absent = np.repeat([0, 1, 2], [len(rows), len(split), len(split)]), np.zeros(2 * len(split), np.int64)
    phases = (figures[name].to_numpy()[split] for name in ("prefill_j", "decode_j"))
    arguments = {
        "energy_j": np.concatenate([figures.energy_j, *phases]),
        **{name: np.append(figures[name], absent + np.nan) for name in ("low_j", "high_j")},
        **{name: np.append(log[name].fillna(0).astype(np.int64), absent) for name in ("input_tokens", "output_tokens")},
        "row": np.append(rows.astype(float), absent + np.nan),
        "id": coded(np.append(np.where(log.name == "", -1, np.arange(len(rows))), absent - 1), log.name.tolist()),
    }
    return Slices(
        np.concatenate([track, track[split], track[split]]),
        np.concatenate([start, start[split], first]),
        np.concatenate([end, first, end[split]]),
        coded(kind, _NAMES),
        coded(kind * 0, ["request"]),
        arguments,  # type: ignore[arg-type]
    )
