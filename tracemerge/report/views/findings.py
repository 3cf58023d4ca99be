"""What stands out in a result, in plain sentences."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.columns.tables import NONE
from tracemerge.model.result import RegionPath, Result
from tracemerge.report import views
from tracemerge.report.views import RunTotals, replayed, serving, steps

_NOTABLE = 0.02  # of the energy or the time
_DOMINANT = 0.8  # a region this large says little, and its children say more
_UNEQUAL = 0.05


def findings(result: Result, kernels_ranked: bool = False) -> list[str]:
    """List the findings, the most useful first. They hold names from traces, which each output must escape.

    The costliest kernel is not named again if `kernels_ranked` stand beside them.
    """
    totals = views.run_totals(result)
    own = (_replay, _regions, _kernels, beyond_tables) if totals.attributed else (_recording, _runs, _times, _throttled)
    said = [*[_kernels] * kernels_ranked, *[_recording] * bool(len(result.requests))]
    return [sentence for part in (_per_unit, *own) if part not in said for sentence in part(result, totals)]


def beyond_tables(result: Result, totals: RunTotals) -> list[str]:
    """List the findings of an attributed result that its tables of regions and kernels do not already show."""
    parts = _unequal, _induced, _powers, _idle, _communication, _copies, _throttled, _untraced
    return [sentence for part in parts for sentence in part(result, totals)]


def _quoted(path: RegionPath) -> str:
    return f"“{views.path_name(path)}”"


def _percent(part: float, whole: float) -> str:
    return views.share(part, whole, half=whole)


def _listed(parts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _work(row: Any) -> str:
    return f"{text.bounded(row.energy_j, row.low_j, row.high_j)} J"


def _per_unit(result: Result, totals: RunTotals) -> Iterator[str]:
    yield from serving.sentences(result)
    yield from serving.batching(result)
    units = serving.own_units(result).dropna(subset="energy_j")
    for row in views.each_row(units[units.unit == "step"]):
        skipped = int(result.steps.skipped.sum())
        spread = f", with a standard deviation of {text.rounded(row.spread_j, row.spread_j / 3)} J between steps"
        yield (
            f"One step costs {_work(row)} and takes {text.seconds(row.time_s)}: the mean of "
            f"{text.count(int(row.count), 'traced step')}{f' after {skipped:,} of warm-up' * bool(skipped)}"
            f"{spread * bool(row.spread_j > 0)}."
        )
    if (steps.ranked(result.steps[~result.steps.skipped]).oddness > 1).any():
        yield from filter(None, [steps.costliest(result.steps)])
    for row in views.each_row(units[units.unit != "step"]):
        each = views.joules(row.energy_j, row.low_j, row.high_j)
        yield f"One {views.one_of(row.unit)} costs {each}, idle time included."


def _replay(result: Result, totals: RunTotals) -> Iterator[str]:
    if (result.kernels.resolved_by == "replay").any():
        yield f"{replayed.resolved(result)} This run's readings alone do not give those kernels to 10%."


def _first_split_level(regions: pd.DataFrame, figure: str, whole: float) -> pd.DataFrame:
    """Return the shallowest sibling regions of which none holds nearly the whole."""
    parents = regions.path.map(lambda path: path[:-1])
    level = regions[parents.map(len) == 0].sort_values(figure, ascending=False)
    while len(level) and level[figure].iloc[0] >= _DOMINANT * whole:
        children = regions[parents.map(level.path.iloc[0].__eq__)].sort_values(figure, ascending=False)
        if children[figure].sum() < level[figure].iloc[0] / 2:
            break
        level = children
    return level[level[figure] > 0]


def _cost(row: Any) -> str:
    if not row.high_j:
        return f"{text.rounded(row.cost_j, row.half_j)} J, all of it idle"
    if row.idle_j > row.half_j:
        return f"{text.rounded(row.cost_j, row.half_j)} J, of which {_work(row)} is work and the rest idle"
    idle = np.nan_to_num(row.idle_j)
    return f"{text.bounded(row.cost_j, row.low_j + idle, row.high_j + idle)} J"


def _regions(result: Result, totals: RunTotals) -> Iterator[str]:
    def portion(row: Any) -> str:
        return _percent(row.cost_j, totals.total_j)

    regions = views.ranked_regions(result, 500)
    top = views.each_row(_first_split_level(regions, "cost_j", totals.total_j).head(3))
    if not top:
        return
    first, parent = top[0], top[0].path[:-1]
    others = [row for row in top[1:] if row.cost_j >= _NOTABLE * totals.total_j]
    tied = [row for row in others if row.cost_j + row.half_j > first.cost_j - first.half_j]
    if tied and not first.resolved and first.high_j:
        # Say what is known, which is the whole, before what is not.
        whole: list[Any] = [row for row in regions.itertuples() if row.path == parent]
        known = "".join(f"{_quoted(parent)} has {portion(row)} of the energy: {_cost(row)}. " for row in whole)
        named = [f"{_quoted(row.path[-1:])} ({_work(row)})" for row in (first, *tied)]
        which = "of its parts" if parent else "region"
        yield f"{known}The sensor cannot tell which {which} costs most: the bounds of {_listed(named)} overlap."
        return
    lead = f"Within {_quoted(parent)}, the" if parent else "The"
    sentence = (
        f"{lead} costliest region is {_quoted(first.path[-1:])}, with {portion(first)} of the energy: {_cost(first)}."
    )
    if others:
        named = [f"{_quoted(row.path[-1:])} ({portion(row)})" for row in others]
        sentence += f" Next {'come' if len(named) > 1 else 'comes'} {_listed(named)}."
    sentence += " The first two are too close to rank." * bool(tied)
    depth = len(first.path)
    heavy = views.each_row(regions[regions.resolved & (regions.cost_j > first.cost_j / 2)])
    if inner := [row for row in heavy if row.path[:depth] == first.path and len(row.path) > depth]:
        core = max(inner, key=lambda row: len(row.path))
        sentence += f" Most of {_quoted(first.path[-1:])} is {_quoted(core.path[depth:])}: {_cost(core)}."
    yield sentence


def _kernels(result: Result, totals: RunTotals) -> Iterator[str]:
    kernels = result.kernels[(result.kernels.energy_j > 0) & (result.kernels.time_s > 0)]
    if not len(kernels):
        return
    top: Any = next(kernels.itertuples())
    noun = "kernel" if top.kind == "kernel" else "device work"
    rivals = int((kernels.high_j.iloc[1:] > top.low_j).sum())
    sentence = (
        f"The costliest {noun} {'may be' if rivals else 'is'} {_quoted((top.name,))}, with "
        f"{_percent(top.energy_j, totals.total_j)} of the energy: "
        f"{_work(top)} in {text.count(top.calls, 'call')}, at {views.bounded_watts(top)} W."
    )
    yield sentence + f" Its bounds overlap those of {text.count(rivals, 'other')}." * bool(rivals)


def _induced(result: Result, totals: RunTotals) -> Iterator[str]:
    """Name the row whose after-effect surely changes its cost most: a kernel, or else a region."""
    for rows in (result.kernels, result.regions):
        sure = (rows.induced_low_j > _NOTABLE * rows.energy_j) | (rows.induced_high_j < -_NOTABLE * rows.energy_j)
        notable = rows[sure & rows.resolved & (rows.induced_j.abs() >= _NOTABLE / 4 * totals.total_j)]
        for row in views.each_row(notable.nlargest(1, "induced_j")):
            whole_j, more = row.energy_j + row.induced_j, row.induced_j > 0
            whole = text.bounded(whole_j, row.low_j + row.induced_low_j, row.high_j + row.induced_high_j)
            why = "it raises the power of what follows" if more else "earlier work raises its power"
            sentence = (
                f"{_quoted((row.name,))} costs {abs(row.induced_j) / row.energy_j:.0%} {'more' if more else 'less'} "
                f"than the tables show, because {why}: {whole} J in all, against {_work(row)} drawn while it ran."
            )
            passed = rows[(rows.energy_j > row.energy_j) & (rows.energy_j + rows.induced_j < whole_j)]
            sentence += "".join(f" That puts it ahead of {_quoted((name,))}." for name in passed.name.head(1))
            yield f"{sentence} The result's files have this part as induced_j."
            return


def _powers(result: Result, totals: RunTotals) -> Iterator[str]:
    kernels = result.kernels[(result.kernels.energy_j > 0) & (result.kernels.time_s > 0)]
    known = kernels[kernels.resolved & (kernels.energy_j >= _NOTABLE * totals.total_j)]
    by_power: list[Any] = sorted(known.itertuples(), key=lambda row: row.energy_j / row.time_s)
    if by_power and by_power[-1].low_j / by_power[-1].time_s > 1.25 * by_power[0].high_j / by_power[0].time_s:
        cool, hot = by_power[0], by_power[-1]
        names = views.labels([hot.name, cool.name], 80)
        averaged = hot.low_j / hot.time_s > totals.sensors.peak_w.max()
        averaged &= hot.time_s / hot.calls < totals.sensors.period_s.min()
        yield (
            f"Time is a poor guide to energy here: “{names[0]}” draws {views.watts(hot)} W, "
            f"and “{names[1]}” only {views.watts(cool)} W."
        ) + " No reading is as high as the first, since each averages over several kernels." * bool(averaged)


def _idle(result: Result, totals: RunTotals) -> Iterator[str]:
    if not totals.idle_j >= _NOTABLE * totals.total_j:
        return
    step = totals.total_j / 100
    sentence = (
        f"Idle time, with nothing running, cost {text.rounded(totals.idle_j, step)} J "
        f"({_percent(totals.idle_j, totals.total_j)})."
    )
    own = views.own_idle_j(result.regions)
    causes = [path for path in sorted(own, key=own.__getitem__, reverse=True)[:2] if own[path] >= 0.15 * totals.idle_j]
    if causes:
        named = [f"{_quoted(path)} ({text.rounded(own[path], step)} J)" for path in causes]
        sentence += f" The GPU waited most in {_listed(named)}."
    elif own and sum(own.values()) < totals.idle_j / 2:
        sentence += " Most of it lies outside every region: mark more of the program to see why."
    yield sentence


def _group(result: Result, by: str) -> list[Any]:
    return list(result.groups[result.groups.by == by].itertuples())


def _communication(result: Result, totals: RunTotals) -> Iterator[str]:
    for row in _group(result, "kind"):
        if row.name == "communication" and row.energy_j >= _NOTABLE * totals.total_j:
            yield (
                f"Communication kernels used {_work(row)} ({_percent(row.energy_j, totals.total_j)}). They spin while "
                "they wait, so a slow rank makes its peers look costly."
            )
    for row in _group(result, "library"):
        if row.idle_j >= _NOTABLE / 2 * totals.total_j:
            yield (
                f"Of the idle energy, {text.rounded(row.idle_j, totals.total_j / 100)} J "
                f"({_percent(row.idle_j, totals.total_j)} of the total) was drawn waiting in {views.clipped(row.name)}."
            )


def _copies(result: Result, totals: RunTotals) -> Iterator[str]:
    for row in _group(result, "kind"):
        if row.name == "copy" and row.energy_j >= 2.5 * _NOTABLE * totals.total_j:
            yield f"Copies and memsets used {_work(row)} ({_percent(row.energy_j, totals.total_j)})."


def _unequal(result: Result, totals: RunTotals) -> Iterator[str]:
    rows = views.costed(result.processes[result.processes.pid != NONE]).dropna(subset="cost_j")
    rows = rows[rows["rank"].notna()] if rows["rank"].notna().any() else rows
    if len(rows) < 2 or not (median := rows.cost_j.median()) > 0:
        return
    # Of two, either is as far from the median as the other.
    reference, versus = (rows.cost_j.min(), "the other") if len(rows) == 2 else (median, f"the median of {len(rows):,}")
    distance = (rows.cost_j - reference).abs().to_numpy()
    at = int(np.lexsort((rows.cost_j, distance > 0.99 * distance.max()))[-1])
    if rows.cost_j.iloc[at] < reference:
        at = int(distance.argmax())
    odd = rows.iloc[at]
    if not reference > 0 or distance[at] < max(_UNEQUAL * reference, odd.half_j + rows.half_j.median()):
        return
    excess = odd.cost_j / reference - 1
    usual_s = rows.time_s.iloc[1 - at] if len(rows) == 2 else rows.time_s.median()
    sentence = (
        f"Processes are unequal: {views.process_names(rows)[at]} costs {text.rounded(odd.cost_j, odd.half_j)} J, "
        f"{abs(excess):.0%} {'more' if excess > 0 else 'less'} than {versus}."
    )
    if abs(odd.time_s - usual_s) >= _UNEQUAL * usual_s:
        sentence += f" Its work ran for {text.seconds(odd.time_s)}, against {text.seconds(usual_s)}."
    else:
        sentence += " Its work ran for about as long."
    if len(totals.sensors) > 1 and totals.gain > 0 and abs(excess) <= 3 * totals.gain:
        sentence += f" Each sensor's gain may be off by {totals.gain:.0%}, which could explain some or all of it."
    yield sentence


def _throttled(result: Result, totals: RunTotals) -> Iterator[str]:
    sensors = totals.sensors
    sensors = sensors.assign(watched_s=sensors.traced_s.where(sensors.traced_s > 0, sensors.recorded_s))
    slowed = sensors[sensors.throttled_s > _NOTABLE * sensors.watched_s]
    said = any(caveat.code in ("power_cap", "throttled") for caveat in result.warnings)
    if not len(slowed) or (said and len(slowed) == 1):
        return
    worst = slowed.iloc[int((slowed.throttled_s / slowed.watched_s).argmax())]
    who = "The GPU was" if len(sensors) == 1 else f"{len(slowed):,} of {len(sensors):,} GPUs throttled. The worst was"
    why = "at its power cap" if worst.power_capped_s >= 0.9 * worst.throttled_s else "throttled"
    yield (
        f"{who} {why} for {text.seconds(worst.throttled_s)} of {text.seconds(worst.watched_s)} "
        f"({_percent(worst.throttled_s, worst.watched_s)})."
    )


def _untraced(result: Result, totals: RunTotals) -> Iterator[str]:
    if totals.untraced_j >= _NOTABLE * totals.total_j:
        why = "by something that the trace does not show" if result.basis == "launches" else "while no region was open"
        yield (
            f"The untraced {text.rounded(totals.untraced_j, totals.total_j / 100)} J "
            f"({_percent(totals.untraced_j, totals.total_j)}) was drawn {why}."
        )


def _recording(result: Result, totals: RunTotals) -> Iterator[str]:
    if not totals.total_j > 0:
        return
    sensors, noun = totals.sensors, views.NOUNS[totals.sensors.kind.iloc[0]]
    what = "program" if totals.window == "program" else "recording"
    yield (
        f"Over the {what}'s {text.seconds(totals.seconds)}, {text.count(len(sensors), noun)} measured "
        f"{text.rounded(totals.total_j)} J. The highest reading was {text.rounded(sensors.peak_w.max())} W."
    )
    if len(sensors) > 1:
        mean_w = sensors.measured_j / sensors.recorded_s
        yield f"Their mean power ranges from {text.rounded(mean_w.min())} W to {text.rounded(mean_w.max())} W."


def _runs(result: Result, totals: RunTotals) -> Iterator[str]:
    joules = views.runs(result).energy_j
    if len(joules) > 1:
        spread = float(joules.std())
        yield (
            f"One run of the program used {text.rounded(joules.mean(), max(spread, joules.mean() / 100))} J: the mean "
            f"of {len(joules):,}, with a standard deviation of {text.rounded(spread, spread / 3)} J."
        )


def _times(result: Result, totals: RunTotals) -> Iterator[str]:
    """Yield the findings about time, for a result with no joules to split."""
    device_s = result.kernels.time_s.sum()
    regions = views.ranked_regions(result, 500)
    figure, whole = ("time_s", device_s) if result.basis == "launches" else ("host_s", totals.seconds)
    for row in views.each_row(_first_split_level(regions, figure, whole).head(1)):
        what = "launched the most device work" if result.basis == "launches" else "was open the longest"
        lead = f"Within {_quoted(row.path[:-1])}, the" if len(row.path) > 1 else "The"
        yield f"{lead} region {_quoted(row.path[-1:])} {what}: {text.seconds(getattr(row, figure))}."
    for row in views.each_row(result.kernels.nlargest(1, "time_s")):
        yield (
            f"{_quoted((row.name,))} took the most time: {text.seconds(row.time_s)} in "
            f"{text.count(row.calls, 'call')}, {_percent(row.time_s, device_s)} of all kernels' time."
        )
