"""Decide which of a log's requests were served, and how many tokens each of them got.

Logs differ in what they write for a request that went wrong: a status, no tokens, the tokens that were asked for, or
nothing at all. Its times tell more surely whether the server worked for it.
"""

import numpy as np
import pandas as pd

from tracemerge.model.columns.tables import Flags, Floats, codes_of, group_ids
from tracemerge.serving import parameters
from tracemerge.serving.traffic import or_typical


def with_outcomes(log: pd.DataFrame) -> pd.DataFrame:
    """Leave only the served requests `timed`, count the tokens of those that broke off, and mark both sorts `failed`.

    Adds `token_sd`, the standard deviation of `output_tokens`, and `lost_s`: for a request that gets no energy, how
    long the server may have worked for it all the same.
    """
    timed, failed, tokens = log.timed.to_numpy(), log.failed.to_numpy(), log.output_tokens.to_numpy()
    length_s, first_token_s = ((log.end_ns - log.start_ns) / 1e9).to_numpy(), log.first_token_s.to_numpy()
    decode_s, gaps = length_s - np.nan_to_num(first_token_s), log.gaps.to_numpy()
    sound = timed & ~failed & (tokens > 1) & (decode_s > 0)
    # NaN where a server's answers have no tokens, as embeddings do.
    token_s = _of_neighbours(log, decode_s / np.maximum(tokens - 1, 1), sound)
    per_gap = _of_neighbours(log, (tokens - 1) / np.maximum(gaps, 1), sound & (gaps > 0))

    began = first_token_s > 0
    decoded = (gaps > 0) | (began & (decode_s > token_s))
    too_quick = length_s + log.resolution_s.to_numpy() < parameters.TOO_QUICK * token_s * (or_typical(tokens) - 1)
    is_streamed = _of_neighbours(log, began.astype(float), sound) == 1
    empty = ((tokens == 0) & ~np.isnan(token_s)) | (np.isnan(tokens) & is_streamed & ~began)
    refused = timed & ~decoded & (empty | too_quick | (failed & ~(began & (tokens == 1))))

    counted = 1 + np.where(gaps > 0, gaps * np.nan_to_num(per_gap, nan=1), decode_s / token_s)
    stated_well = np.abs(tokens - counted) <= parameters.BROKEN_OFF_SD * counted
    broke_off = timed & decoded & (failed | ~(tokens > 0)) & ~stated_well & ~np.isnan(counted)
    served = timed & ~refused
    typical_s = float(np.mean(length_s[served])) if served.any() else 0
    return log.assign(
        timed=served,
        failed=failed | refused | (broke_off & empty),
        output_tokens=np.where(broke_off, counted.round(), tokens),
        token_sd=np.where(broke_off & (gaps == 0), parameters.BROKEN_OFF_SD * counted, 0).astype(np.float32),
        lost_s=np.select([refused, ~timed & ~failed & ~empty], [length_s, typical_s], 0).astype(np.float32),
    )


def _of_neighbours(log: pd.DataFrame, values: Floats, known: Flags) -> Floats:
    """Give each request the median of the known values around it in time, in its file and on its GPUs."""
    found, start_ns = np.full(len(log), np.nan), log.start_ns.to_numpy()
    server = group_ids(codes_of(log.source), codes_of(log.gpu))[0]
    for rows in np.split(np.argsort(server, kind="stable"), np.cumsum(np.bincount(server))[:-1]):
        if len(own := rows[known[rows]]):
            own = own[np.argsort(start_ns[own], kind="stable")]
            medians = pd.Series(values[own]).rolling(parameters.NEIGHBOURS, center=True, min_periods=1).median()
            found[rows] = np.interp(start_ns[rows], start_ns[own], medians)
    return found
