"""Sum energy by the phase of an inference server's steps, which vLLM and SGLang write in their ranges' names."""

import numpy as np
import pandas as pd

from tracemerge.attribute.assign.energy import HostEnergy
from tracemerge.model.columns.tables import NONE, codes_of, take, totals_by
from tracemerge.model.timeline import Timeline

PHASES = ("prefill", "decode", "mixed")
_PREFIXES = ("execute_", "step[")
_VLLM = r"^execute(?:_\d+)?_context_\d+\((?:sq)?(\d{1,12})[^)]*\)_generation_\d+\((?:sq)?(\d{1,12})"
_SGLANG = r"^step\[([A-Z_\d]+) (?:raw_)?bs=(\d{1,12})(?: toks=(\d{1,12}))?"
# SGLang's stages, as positions in PHASES. Speculation's drafts and verification are decode, and a diffusion model's
# steps have one name whether they read a prompt or write an answer.
_STAGES = {
    "EXTEND": 0,
    **dict.fromkeys(("DECODE", "VERIFY", "TARGET_VERIFY", "DRAFT", "DRAFT_LOOP", "DRAFT_EXTEND_V2"), 1),
    **dict.fromkeys(("MIXED", "DLLM_EXTEND"), 2),
}
_SAME_STEPS = 0.95  # processes that have this share of their steps in common run one model together


def _parse_names(names: pd.Index) -> pd.DataFrame:
    """Give each name's `phase`, a position in PHASES or NONE, and its `tokens`, or NaN if it does not say."""
    text = pd.Series(names, dtype=str)
    text = text[text.str.startswith(_PREFIXES)]
    prefill, decode = (text.str.extract(_VLLM)[group].astype(float) for group in (0, 1))
    stage, batch, stated = (text.str.extract(_SGLANG)[group] for group in (0, 1, 2))
    of_vllm = pd.Series(np.select([(prefill > 0) & (decode > 0), decode > 0, prefill > 0], [2, 1, 0], NONE), text.index)
    phase = stage.map(_STAGES).astype(float).fillna(of_vllm)
    tokens = (prefill + decode).fillna(stated.astype(float)).fillna(batch.astype(float).where(stage == "DECODE"))
    found = pd.DataFrame({"phase": phase, "tokens": tokens}).reindex(range(len(names)))
    return found.fillna({"phase": NONE}).astype({"phase": np.int8})


def phases(timeline: Timeline, assigned: HostEnergy) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return rows for `groups`, and the steps of each process by name: their `phase`, `calls` and `tokens`."""
    ranges, names = timeline.ranges, timeline.ranges.name.cat.categories
    if not names.str.startswith(_PREFIXES).any():
        return pd.DataFrame(), pd.DataFrame()
    parsed, name = _parse_names(names), codes_of(ranges.name)
    phase = np.where(ranges.role == "region", parsed.phase.to_numpy()[name], NONE)
    calls = pd.DataFrame({"pid": ranges.pid, "code": name})[phase != NONE].groupby(["pid", "code"]).size()
    steps = calls.rename("calls").reset_index().join(parsed, on="code")
    steps = steps.assign(host=timeline.host or "", name=names[steps.code], tokens=steps.tokens * steps.calls)
    if not len(steps):
        return pd.DataFrame(), steps
    counts = np.bincount(phase + 1, minlength=len(PHASES) + 1)[1:]
    # A range inside a step has that step's phase.
    above, parent = ranges.parent.to_numpy().copy(), ranges.parent.to_numpy()
    while len(inside := np.flatnonzero((phase == NONE) & (above != NONE))):
        phase[inside], above[inside] = phase[above[inside]], parent[above[inside]]
    group = take(phase, assigned.range)
    rows = assigned.by_item.totals(group, len(PHASES)).assign(by="phase", name=PHASES, calls=counts, idle_j=np.nan)
    launches = totals_by(group, len(PHASES)) if assigned.basis == "launches" else 0
    return rows.assign(launches=launches)[counts > 0], steps


def with_tokens(groups: pd.DataFrame, steps: pd.DataFrame) -> pd.DataFrame:
    """Add each phase's `tokens` and `per_token_j`. The ranks of one model repeat its steps, and count once."""
    if not len(steps):
        return groups
    models: list[pd.DataFrame] = []
    for _, own in sorted(steps.groupby(["host", "pid"]), key=lambda process: -process[1].calls.sum()):
        own = own.set_index("name")
        common = (np.minimum(own.calls, other.calls.reindex(own.index, fill_value=0)).sum() for other in models)
        if not any(count >= _SAME_STEPS * own.calls.sum() for count in common):
            models.append(own)
    counted = pd.concat(models)
    sums = {name: counted.tokens[counted.phase == number].sum(skipna=False) for number, name in enumerate(PHASES)}
    tokens = groups.name.map(sums).astype(float).where(groups.by == "phase")
    return groups.assign(tokens=tokens, per_token_j=groups.energy_j / tokens.where(tokens > 0))
