"""Which ranks waited for which, and what collectives cost."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from tracemerge import text
from tracemerge.model.schema.waiting import COLLECTIVES, WAITING
from tracemerge.report import figures
from tracemerge.report.document import DETAIL, ESSENTIAL, USEFUL, Column, Figure, Name, Plot, Section, Table
from tracemerge.report.names import process_names
from tracemerge.report.sections import Run

_NOTABLE = 0.02  # of the energy or the time
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


def waiting(run: Run) -> Section:
    rows = run.result.waiting
    if not len(rows):
        return Section("waiting", "", [])
    rows = rows.assign(label=process_names(rows))
    rows["label"] = rows.label.mask(rows.label.duplicated(keep=False) & rows.gpu.notna(), rows.label + ", " + rows.gpu)
    is_notable = may_matter(run)
    blocks: list[Plot | Table] = []
    if rows.waited_j.notna().any():
        about = "What each rank drew while it waited with nothing else to do, and what others drew waiting for it."
        blocks.append(Plot("waiting", "waiting", rows, "Waiting by rank.", about=about))
    blocks += [_ranks(run, rows[rows.waited_s.notna()]), _collectives(run)]
    return Section("waiting", "Waiting", blocks, ESSENTIAL if is_notable else DETAIL)


def may_matter(run: Run) -> bool:
    """Say whether waiting may be a notable part of the run, and so of any difference between its processes."""
    rows = run.result.waiting
    if rows.is_straggler.any() or rows.waited_high_j.sum() >= _NOTABLE * run.totals.total_j > 0:
        return True
    return (
        not run.totals.attributed and rows.waited_s.mean() >= _NOTABLE * (run.result.end_ns - run.result.start_ns) / 1e9
    )


def findings(run: Run) -> Iterator[str]:
    """Say how much ranks waited, and for whom. A straggler that the first advice names is not described twice."""
    result, rows = run.result, run.result.waiting
    if not may_matter(run):
        return
    slow = rows[rows.is_straggler].sort_values("caused_s", ascending=False)
    sentences = [_amount(run)]
    if len(slow):
        from tracemerge.waiting.advice import member_name, straggler_sentence  # most results have no waiting

        who = member_name(next(slow.itertuples())) if len(slow) == 1 else f"{len(slow):,} slow ranks"
        share = figures.share(slow.caused_s.sum(), rows.caused_s.sum())
        if "straggler" in set(result.advice.code.head(1)):
            sentences.append(f"Of that, {share} goes back to {who}.")
        else:
            sentences += [
                straggler_sentence(result, slow),
                f"{'It' if len(slow) == 1 else 'They'} caused {share} of the waiting.",
            ]
    elif rows.waited_s.notna().any():
        sentences.append("No one rank stands out as the cause.")
    yield " ".join(filter(None, [*sentences, _doubt(run)]))


def _amount(run: Run) -> str:
    rows, totals = run.result.waiting, run.totals
    if rows.waited_j.notna().any():
        waited = figures.bounded(rows.waited_j.sum(), rows.waited_low_j.sum(), rows.waited_high_j.sum(), "J")
        return f"Ranks drew {waited} ({figures.share(waited.value, totals.total_j)}) while they waited for one another."
    if rows.waited_s.notna().any():
        return f"Ranks waited for one another for {text.seconds(rows.waited_s.mean())} each, on average."
    drawn_j = rows.unmatched_j.sum()
    drawn = figures.rounded(drawn_j, drawn_j / 30, "J")
    return f"Communication drew {drawn} ({figures.share(drawn_j, totals.total_j)}) with nothing else running."


def _doubt(run: Run) -> str:
    """Say why more may be waiting than was seen."""
    rows, ranks = run.result.waiting, run.result.about.get("ranks", 0)
    if rows.waited_s.isna().all():
        return "Part of that is waiting for other ranks. To tell how much, merge all ranks' traces of the same steps."
    if ranks > len(rows):
        if rows.is_straggler.any():  # its own sentence says so
            return ""
        return f"Only {len(rows):,} of {ranks:,} ranks were traced, and waiting for the rest looks like transfer."
    unmatched_j = rows.unmatched_j.sum()
    if unmatched_j >= _NOTABLE / 2 * run.totals.total_j > 0:
        unmatched = figures.rounded(unmatched_j, unmatched_j / 30, "J")
        return f"Another {unmatched} is in calls whose partners were not found, as when ranks trace different steps."
    return ""


def _ranks(run: Run, data: pd.DataFrame) -> Table:
    shown = data.sort_values("caused_s", ascending=False).head(
        run.shown.top if run.detailed else run.shown.top // 4 + 1
    )
    rows = WAITING.rows(shown)
    least_j = data.waited_j.max() / 100
    caused = [_joules(row.caused_j, row.caused_low_j, row.caused_high_j, least_j) for row in rows]
    waited = [_joules(row.waited_j, row.waited_low_j, row.waited_high_j, least_j) for row in rows]
    times = DETAIL if data.waited_j.notna().any() else ESSENTIAL
    columns = [
        Column("Rank", list(map(Name, shown.label))),
        Column("Caused", caused, "J", hint="What others drew waiting for it, or for ranks that it held up.", bars=True),
        Column("Waited", waited, "J", hint="What it drew while it waited for others.", bars=True),
        Column("Came last", [figures.share(row.came_last, row.calls) for row in rows], hint="In so many of its calls."),
        Column(
            "Own work", [figures.excess(row.slower_by) for row in rows], hint="Its time, against the median rank's."
        ),
        Column("Time caused", [figures.seconds(row.caused_s) for row in rows], "", times, "Summed over the others."),
        Column("Time waited", [figures.seconds(row.waited_s) for row in rows], "", times),
    ]
    caption = "The ranks that made others wait most."
    return Table("waiting", columns, data, "Who made others wait", caption=caption, file="csv/waiting.csv")


def _joules(value: float, low: float, high: float, least_j: float) -> Figure:
    """Spare a negligible figure its digits."""
    figure = figures.bounded(value, low, high)
    return replace(figure, text=f"<{text.rounded(least_j, least_j)}") if high < least_j else figure


def _collectives(run: Run) -> Table:
    data = run.result.collectives
    rows = COLLECTIVES.rows(data.head(run.shown.few))
    digits = [(row.waited_high_j - row.waited_low_j) / 2 for row in rows]
    unmatched = data.unmatched_j.sum() > 0.01 * data.energy_j.sum()
    columns = [
        Column("Collective", [Name(f"{row.library} {row.kind}".removeprefix("other ")) for row in rows]),
        Column("Size up to", [_size(row.up_to_bytes) for row in rows]),
        Column(
            "Energy",
            [figures.bounded(row.energy_j, row.low_j, row.high_j) for row in rows],
            "J",
            hint="With nothing else running.",
        ),
        Column("Waiting", list(map(figures.rounded, [row.waited_j for row in rows], digits)), "J"),
        Column("Transfer", list(map(figures.rounded, [row.transfer_j for row in rows], digits)), "J"),
        Column("Unmatched", [figures.rounded(row.unmatched_j) if unmatched else "" for row in rows], "J", USEFUL),
        Column("Time", [figures.seconds(row.time_s) for row in rows], "", USEFUL, "Summed over ranks."),
        Column("Overlapped", [figures.share(row.overlapped_s, row.time_s) for row in rows], "", USEFUL),
        Column("Calls", [figures.number(row.calls) for row in rows], "", USEFUL),
    ]
    caption = "The costliest collectives and messages, by kind and size."
    return Table("collectives", columns, data, "By kind and size", caption=caption, file="csv/collectives.csv")


def _size(power_of_two: int | None) -> str:
    if power_of_two is None:
        return ""
    unit, rest = divmod(power_of_two.bit_length() - 1, 10)
    return f"{2**rest} {_UNITS[unit]}"
