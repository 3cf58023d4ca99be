"""What stands out in a result, in plain sentences. Each rule yields its findings, and often none."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd

from tracemerge import text
from tracemerge.model.columns.tables import NONE
from tracemerge.model.result import RegionPath, work_plus_idle
from tracemerge.model.schema.energy import GROUPS, KERNELS, PROCESSES, REGIONS, EnergyRow, RegionRow
from tracemerge.report import figures, pictures
from tracemerge.report.document import DETAIL, ESSENTIAL, Name, Paragraph, Section, Span, Words
from tracemerge.report.names import label, labels, one_line, process_names
from tracemerge.report.sections import Run, serving, steps, tree_name, waiting

Rule = Callable[[Run], Iterator[Words]]
_NOTABLE = 0.02  # of the energy or the time
_DOMINANT = 0.8  # a region this large says little, and its children say more
_UNEQUAL = 0.05
_MOST_REGIONS, _MOST_PRINTED = 500, 4


def findings(run: Run) -> Section:
    def apply(*rules: Rule) -> list[Words]:
        return [words for rule in rules for words in rule(run)]

    if run.totals.attributed:
        in_tables = apply(_costliest_region, _costliest_kernel) if run.detailed else []
        others = apply(_unequal_processes, _after_effect, _unequal_powers, _idle, _idle_in_libraries)
        others += apply(_copies, _throttling, _unexplained_energy)
    else:
        in_tables, others = apply(_longest_times) if run.detailed else [], apply(_throttling)
    # A printed report has its tables in sight, so it skips what they show, and it takes only the first of the others.
    groups = (
        (apply(serving.findings, steps.findings, waiting.findings, _spread_of_runs, _replay), ESSENTIAL),
        (in_tables, DETAIL),
        (others[:_MOST_PRINTED], ESSENTIAL),
        (others[_MOST_PRINTED:], DETAIL),
    )
    blocks = [Paragraph(words, "finding", importance) for group, importance in groups for words in group]
    return Section("findings", "", blocks, ESSENTIAL, "closing")


def _share(run: Run, joules: float) -> str:
    return figures.share(joules, run.totals.total_j).text


def _work(row: EnergyRow) -> str:
    return figures.work(row, "J").text


def _names_with_figures(pairs: Sequence[tuple[Name, str]]) -> list[Span]:
    """List names as in `“a” (3 J), “b” (2 J) and “c” (1 J)`."""
    words: list[Span] = []
    for number, (name, figure) in enumerate(pairs):
        if number:
            words.append(" and " if number == len(pairs) - 1 else ", ")
        words += [name, f" ({figure})"]
    return words


def _spread_of_runs(run: Run) -> Iterator[Words]:
    if len(runs := run.program_runs) > 1:
        spread = float(runs.energy_j.std())
        digits = max(spread, runs.energy_j.mean() / 100)
        mean, low, high = (text.rounded(joules, digits) for joules in runs.energy_j.agg(["mean", "min", "max"]))
        yield (
            f"Per run: {mean} J in {text.seconds(runs.time_s.mean())}, standard deviation "
            f"{text.rounded(spread, spread / 3)} J, from {low} to {high} J over {len(runs):,} runs."
        )


def _replay(run: Run) -> Iterator[Words]:
    kernels = run.result.kernels
    if len(replayed := kernels[kernels.resolved_by == "replay"]):
        yield (
            f"Replay resolves {replayed.energy_j.sum() / kernels.energy_j.sum():.0%} of the kernels' energy. "
            "This run's readings alone do not give those kernels to 10%."
        )


def _first_split_level(regions: list[RegionRow], size: Callable[[RegionRow], float], whole: float) -> list[RegionRow]:
    """Return the shallowest sibling regions of which none holds nearly the whole, the largest first."""

    def children(path: tuple[str, ...]) -> list[RegionRow]:
        return sorted((row for row in regions if row.path[:-1] == path and size(row) > 0), key=size, reverse=True)

    level = children(())
    while level and size(level[0]) >= _DOMINANT * whole:
        below = children(level[0].path)
        if sum(map(size, below)) < size(level[0]) / 2:
            break
        level = below
    return level


def _half_width(row: RegionRow) -> float:
    return float(figures.cost_half_width(row.cost_j, row.low_j, row.high_j))


def _cost(row: RegionRow) -> str:
    cost = text.rounded(row.cost_j, _half_width(row))
    if not row.high_j:
        return f"{cost} J, all of it idle"
    if row.idle_j > _half_width(row):
        return f"{cost} J, of which {_work(row)} is work and the rest idle"
    idle_j = row.cost_j - row.energy_j
    return f"{text.bounded(row.cost_j, row.low_j + idle_j, row.high_j + idle_j)} J"


def _costliest_region(run: Run) -> Iterator[Words]:
    regions = REGIONS.rows(pictures.costliest_regions(run.result.regions, _MOST_REGIONS))
    if not (level := _first_split_level(regions, lambda row: row.cost_j, run.totals.total_j)):
        return
    first, parent = level[0], level[0].path[:-1]
    others = [row for row in level[1:3] if row.cost_j >= _NOTABLE * run.totals.total_j]
    tied = [row for row in others if row.cost_j + _half_width(row) > first.cost_j - _half_width(first)]
    words: list[Span] = []
    if tied and figures.is_unresolved(first):
        for whole in (row for row in regions if row.path == parent):  # what is known comes before what is not
            words += [tree_name(parent), f" has {_share(run, whole.cost_j)} of the energy: {_cost(whole)}. "]
        words.append(
            f"The sensor cannot tell which {'of its parts' if parent else 'region'} costs most: the bounds of "
        )
        yield [*words, *_names_with_figures([(Name(row.name), _work(row)) for row in (first, *tied)]), " overlap."]
        return
    words = ["Within ", tree_name(parent), ", the"] if parent else ["The"]
    words += [" costliest region is ", Name(first.name), f", with {_share(run, first.cost_j)} of the energy: "]
    words.append(f"{_cost(first)}.")
    if others:
        named = _names_with_figures([(Name(row.name), _share(run, row.cost_j)) for row in others])
        words += [" Next come " if len(others) > 1 else " Next comes ", *named, "."]
    if tied:
        words.append(" The first two are too close to rank.")
    depth = len(first.path)
    inside = [row for row in regions if row.path[:depth] == first.path and len(row.path) > depth]
    if heavy := [row for row in inside if row.resolved and row.cost_j > first.cost_j / 2]:
        core = max(heavy, key=lambda row: len(row.path))
        words += [" Most of ", Name(first.name), " is ", tree_name(core.path[depth:]), f": {_cost(core)}."]
    yield words


def _charged_kernels(run: Run) -> pd.DataFrame:
    kernels = run.result.kernels
    return kernels[(kernels.energy_j > 0) & (kernels.time_s > 0)]


def _costliest_kernel(run: Run) -> Iterator[Words]:
    kernels = _charged_kernels(run)
    if not len(kernels) or (run.ranks_work and len(kernels) > 1):
        return
    (top,) = KERNELS.rows(kernels.head(1))
    rivals, power = int((kernels.high_j.iloc[1:] > top.low_j).sum()), figures.power(top, "W", run.limits)
    yield [
        f"The costliest {'kernel' if top.kind == 'kernel' else 'device work'} {'may be' if rivals else 'is'} ",
        Name(label(top.name, among=kernels.name)),
        f", with {_share(run, top.energy_j)} of the energy: {_work(top)} in {text.count(top.calls, 'call')}, ",
        f"at {power}. {power.note}".rstrip(),
        f" Its bounds overlap those of {text.count(rivals, 'other')}." if rivals else "",
    ]


def _after_effect(run: Run) -> Iterator[Words]:
    """Name the row whose after-effect surely changes its energy most: a kernel, or else a region."""
    for table, rows in ((KERNELS, run.result.kernels), (REGIONS, run.result.regions)):
        sure = (rows.induced_low_j > _NOTABLE * rows.energy_j) | (rows.induced_high_j < -_NOTABLE * rows.energy_j)
        notable = rows[sure & rows.resolved & (rows.induced_j.abs() >= _NOTABLE / 4 * run.totals.total_j)]
        if not len(notable):
            continue
        (row,) = table.rows(notable.nlargest(1, "induced_j"))
        both_j = row.energy_j + row.induced_j
        both = text.bounded(both_j, row.low_j + row.induced_low_j, row.high_j + row.induced_high_j)
        how = "more than the tables show, because it raises the power of what follows"
        if row.induced_j < 0:
            how = "less than the tables show, because earlier work raises its power"
        words: list[Span] = [
            "With its after-effect, ",
            Name(row.name),
            f" uses {abs(row.induced_j) / row.energy_j:.0%} {how}: {both} J, against {_work(row)} drawn while it ran.",
        ]
        if len(passed := rows[(rows.energy_j > row.energy_j) & (rows.energy_j + rows.induced_j < both_j)]):
            words += [" That puts it ahead of ", Name(passed.name.iloc[0]), "."]
        yield [*words, " The result's files have this part as induced_j."]
        return


def _unequal_powers(run: Run) -> Iterator[Words]:
    kernels, sensors = _charged_kernels(run), run.totals.sensors
    known = KERNELS.rows(kernels[kernels.resolved & (kernels.energy_j >= _NOTABLE * run.totals.total_j)])
    if not known:
        return
    cool, hot = min(known, key=lambda row: row.power_w), max(known, key=lambda row: row.power_w)
    if figures.power(hot).low > 1.25 * figures.power(cool).high:
        names = labels([hot.name, cool.name], 80)
        watts = [text.rounded(row.power_w, row.half_width_j / row.time_s) for row in (hot, cool)]
        # At the cap, the controller spends on one kernel what another leaves, so there time is a good guide.
        is_capped = (sensors.power_capped_s > _NOTABLE * sensors.traced_s).any()
        lead = "Kernels differ in power: " if is_capped else "Time is a poor guide to energy here: "
        words: list[Span] = [lead, Name(names[0]), f" draws {watts[0]} W, and "]
        words += [Name(names[1]), f" only {watts[1]} W."]
        if figures.power(hot).low > sensors.peak_w.max() and hot.time_s / hot.calls < sensors.period_s.min():
            words.append(" No reading is as high as the first, since each averages over several kernels.")
        yield words


def _idle(run: Run) -> Iterator[Words]:
    idle_j, digits = run.totals.idle_j, run.totals.total_j / 100
    if not idle_j >= _NOTABLE * run.totals.total_j:
        return
    words: list[Span] = [
        f"Idle time, with nothing running, cost {text.rounded(idle_j, digits)} J ({_share(run, idle_j)})."
    ]
    own = pictures.own_idle_j(run.result.regions)
    causes = [path for path in sorted(own, key=own.__getitem__, reverse=True)[:2] if own[path] >= 0.15 * idle_j]
    once_j = {path: joules for path in causes if (joules := _idle_in_one_call(run, path)) > own[path] / 2}
    if recurring := [path for path in causes if path not in once_j]:
        named = _names_with_figures([(tree_name(path), f"{text.rounded(own[path], digits)} J") for path in recurring])
        words += [" The GPU waited again and again in " if once_j else " The GPU waited most in ", *named, "."]
    for path, joules in once_j.items():
        words += [
            " A single call of ",
            tree_name(path),
            f" has {text.rounded(min(joules, own[path]), digits)} J of it.",
        ]
    if own and not causes and sum(own.values()) < idle_j / 2:
        words.append(" Most of it lies outside every region: mark more of the program to see why.")
    yield words


def _idle_in_one_call(run: Run, path: RegionPath) -> float:
    """Give the idle energy by which a region's worst call exceeds its next, in an average process, times all."""
    spans, regions = run.result.spans, run.result.regions
    calls = spans[spans.path.map(path.__eq__).astype(bool)].sort_values("idle_j", ascending=False)
    by_process = calls.groupby(["host", "pid"], dropna=False).idle_j
    excess_j = by_process.first() - by_process.agg(lambda joules: joules.iloc[1:2].sum())
    return float(excess_j.mean() * regions.processes[regions.path.map(path.__eq__)].sum()) if len(calls) else 0


def _idle_in_libraries(run: Run) -> Iterator[Words]:
    total_j = run.totals.total_j
    for row in GROUPS.rows(run.groups("library")):
        if row.idle_j >= _NOTABLE / 2 * total_j:
            yield (
                f"Of the idle energy, {text.rounded(row.idle_j, total_j / 100)} J ({_share(run, row.idle_j)} of the "
                f"total) was drawn inside {one_line(row.name)}."
            )


def _copies(run: Run) -> Iterator[Words]:
    for row in GROUPS.rows(run.groups("kind")):
        if row.name == "copy" and row.energy_j >= 2.5 * _NOTABLE * run.totals.total_j:
            yield f"Copies and memsets used {_work(row)} ({_share(run, row.energy_j)})."


def _unequal_processes(run: Run) -> Iterator[Words]:
    """Name the process whose cost lies furthest from the median. Of two, name the costlier."""
    rows = run.result.processes
    rows = rows[(rows.pid != NONE) & rows.energy_j.notna()]
    rows = rows[rows["rank"].notna()] if rows["rank"].notna().any() else rows
    if len(rows) < 2 or run.result.waiting.is_straggler.any():
        return
    cost_j = work_plus_idle(rows).to_numpy()
    usual_j, versus = (
        (cost_j.min(), "the other") if len(rows) == 2 else (np.median(cost_j), f"the median of {len(rows):,}")
    )
    # Where the costliest and the cheapest are about equally far out, the costliest matters more.
    at = int(cost_j.argmax() if cost_j.max() - usual_j > 0.99 * (usual_j - cost_j.min()) else cost_j.argmin())
    half_widths = figures.cost_half_width(cost_j, rows.low_j, rows.high_j)
    if not usual_j > 0 or abs(cost_j[at] - usual_j) < max(_UNEQUAL * usual_j, half_widths[at] + np.median(half_widths)):
        return
    (odd,) = PROCESSES.rows(rows.iloc[[at]])
    excess, gain = odd.cost_j / usual_j - 1, run.totals.gain
    if excess < 0 and waiting.may_matter(run):  # a slow rank seems cheap beside those that spin while they wait for it
        return
    words = (
        f"Processes are unequal: {process_names(rows)[at]} costs {text.rounded(odd.cost_j, half_widths[at])} J, "
        f"{abs(excess):.0%} {'more' if excess > 0 else 'less'} than {versus}."
    )
    usual_s = rows.time_s.iloc[1 - at] if len(rows) == 2 else rows.time_s.median()
    if abs(odd.time_s - usual_s) >= _UNEQUAL * usual_s:
        words += f" Its work ran for {text.seconds(odd.time_s)}, against {text.seconds(usual_s)}."
    if len(run.totals.sensors) > 1 and abs(excess) <= 3 * gain:
        words += f" Each sensor's gain may be off by {gain:.0%}, which could explain some or all of it."
    yield words


def _throttling(run: Run) -> Iterator[Words]:
    sensors = run.totals.sensors
    sensors = sensors.assign(watched_s=sensors.traced_s.where(sensors.traced_s > 0, sensors.recorded_s))
    slowed = sensors[sensors.throttled_s > _NOTABLE * sensors.watched_s]
    has_warning = any(caveat.code in ("power_cap", "throttled") for caveat in run.result.warnings)
    if not len(slowed) or (has_warning and len(slowed) == 1):
        return
    worst = slowed.iloc[int((slowed.throttled_s / slowed.watched_s).argmax())]
    who = "The GPU was" if len(sensors) == 1 else f"{len(slowed):,} of {len(sensors):,} GPUs throttled. The worst was"
    why = "at its power cap" if worst.power_capped_s >= 0.9 * worst.throttled_s else "throttled"
    yield (
        f"{who} {why} for {text.seconds(worst.throttled_s)} of {text.seconds(worst.watched_s)} "
        f"({figures.share(worst.throttled_s, worst.watched_s)})."
    )


def _unexplained_energy(run: Run) -> Iterator[Words]:
    joules, total_j = run.totals.foreign_j, run.totals.total_j
    if joules >= _NOTABLE * total_j:
        why = "by something that the trace does not show" if run.has_device_trace else "while no region was open"
        yield f"The unexplained {text.rounded(joules, total_j / 100)} J ({_share(run, joules)}) was drawn {why}."


def _longest_times(run: Run) -> Iterator[Words]:
    """Name the region and the kernel that took longest, in a result that has no joules to divide."""

    def seconds(row: RegionRow) -> float:
        return row.time_s if run.has_device_trace else row.host_s

    kernels_s = run.result.kernels.time_s.sum()
    regions = REGIONS.rows(pictures.costliest_regions(run.result.regions, _MOST_REGIONS))
    for row in _first_split_level(regions, seconds, kernels_s if run.has_device_trace else run.totals.time_s)[:1]:
        lead: list[Span] = ["Within ", tree_name(row.path[:-1]), ", the"] if len(row.path) > 1 else ["The"]
        what = "launched the most device work" if run.has_device_trace else "was open the longest"
        yield [*lead, " region ", Name(row.name), f" {what}: {text.seconds(seconds(row))}."]
    for top in KERNELS.rows(run.result.kernels.nlargest(1, "time_s")):
        calls, share = text.count(top.calls, "call"), figures.share(top.time_s, kernels_s)
        yield [
            Name(top.name),
            f" took the most time: {text.seconds(top.time_s)} in {calls}, {share} of all kernels' time.",
        ]
