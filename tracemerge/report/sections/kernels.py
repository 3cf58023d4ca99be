"""The kernels, one by one and grouped by family, module and operator."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from tracemerge.model.schema.energy import GROUPS, KERNELS, MODULES, REGION_KERNELS, SHAPES
from tracemerge.report import figures
from tracemerge.report.document import (
    DETAIL,
    ESSENTIAL,
    FOREMOST,
    USEFUL,
    Block,
    Column,
    Name,
    Plot,
    Section,
    Table,
    Whole,
    figure_notes,
)
from tracemerge.report.sections import (
    BOUNDS,
    MANY_FAMILIES,
    Run,
    resolution_columns,
    schema_columns,
    tree_name,
    work_columns,
)
from tracemerge.report.sections.advice import halving
from tracemerge.report.sections.regions import part_of_work

_MOST_POINTS = 60
_LEAST_NAMED = 0.002  # of the energy
_WRAPPER = 0.8  # of the work: a module with more merely holds the others


def kernels(run: Run) -> Section:
    data = run.shown.matching(run.result.kernels, "name", "full_name")
    rows = KERNELS.rows(data.head(run.shown.top))
    shared = [figures.share(row.sharing_s, row.time_s) if row.sharing_s > 0 else "" for row in rows]
    heading = "Kernel launch" if (data.kind == "launch").all() else "Kernel"
    columns = [
        Column(heading, [Name(row.name, full=row.full_name) for row in rows], hint="Click a name to see it in full."),
        *work_columns(run, rows),
        Column("Kind", ["" if row.kind == "kernel" else row.kind for row in rows], "", DETAIL, "If it is no kernel."),
        Column("Shared", shared, "", DETAIL, "The part of its time beside other work, which shares the idle power."),
        *resolution_columns(rows),
        *schema_columns(KERNELS, rows),
    ]
    about = "A kernel's energy is all that its GPU drew for it, the idle power during it included."
    table = Table(
        "kernels",
        columns,
        data,
        about=about if run.totals.attributed else "",
        caption=f"The costliest kernels, with {BOUNDS}.",
        others=_share_of_others(run, data, len(rows)),
        whole=_whole(run, data, "kernel"),
        file="csv/kernels.csv",
        importance=FOREMOST if run.result.sensors.replayed_j.notna().any() else ESSENTIAL,
        ranked_rows=_ranked_rows(run, data.head(run.shown.top)),
    )
    blocks: list[Block] = [table, *_bars(table), *_by_region(run), *_power_plot(run)]
    return Section("kernels", "Kernels", blocks, ESSENTIAL)


def _whole(run: Run, data: pd.DataFrame, noun: str) -> Whole | None:
    totals, rows_j = run.totals, data.energy_j.sum()
    if not rows_j > 0:
        return None
    if not run.has_device_trace or totals.work_j - rows_j > _LEAST_NAMED * totals.total_j:
        return run.whole(rows_j, f"in no {noun}")
    return run.whole(rows_j, "idle or unexplained" if totals.foreign_j > totals.idle_j / 10 else "idle")


def _share_of_others(run: Run, data: pd.DataFrame, shown: int) -> str:
    share = figures.share(data.energy_j.iloc[shown:].sum(), run.totals.total_j)
    return f"The others have {share} of the energy." if run.totals.attributed else ""


def _ranked_rows(run: Run, rows: pd.DataFrame) -> list[int]:
    charged = np.flatnonzero(rows.energy_j > 0).tolist()
    return charged if run.ranks_work and len(charged) > 1 else []


def _bars(table: Table) -> list[Plot]:
    """Plot the rows of a table, if they have energy."""
    rows = table.data.head(table.row_count)
    plot = Plot(table.id, "bars", rows, f"{table.caption} {table.how_many}", about=table.about)
    return [plot] if rows.energy_j.notna().any() else []


def _by_region(run: Run) -> Iterator[Table]:
    result = run.result
    if not run.detailed or not len(result.regions):
        return
    rows = REGION_KERNELS.rows(result.region_kernels.head(run.shown.top // 4))
    full_names = dict(zip(result.kernels.name, result.kernels.full_name, strict=True))
    hint = "Click a name to see in full its variant that ran longest in the whole run."
    columns = [
        Column("Kernel", [Name(row.name, full=full_names.get(row.name, "")) for row in rows], hint=hint),
        Column("Launched in", [Name(" > ".join(row.path) or "(no region)") for row in rows]),
        *work_columns(run, rows),
        *schema_columns(REGION_KERNELS, rows),
    ]
    title, file = "Kernels by the region that launched them", "csv/region_kernels.csv"
    yield Table("region_kernels", columns, result.region_kernels, title, file=file, importance=DETAIL, folded=True)


def _power_plot(run: Run) -> list[Plot]:
    rows = run.result.kernels
    rows = rows[(rows.energy_j > 0) & (rows.time_s > 0)].head(_MOST_POINTS)
    rows = rows[rows.resolved | (rows.energy_j >= rows.energy_j.max() / 50)]  # the sensor says little about the rest
    caption = f"Mean power of the costliest kernels against their total time, with {BOUNDS}."
    about = "Energy is power times time, so the costliest kernels lie to the upper right. Minor kernels are left out."
    about = " ".join([about, *figure_notes(figures.power(row, limits=run.limits) for row in KERNELS.rows(rows))])
    return [Plot("power", "power", rows, caption, "Power against time", about)] if len(rows) else []


def _groups(run: Run, id: str, heading: str, groups: pd.DataFrame, most: int) -> Table:
    data = run.shown.matching(groups, "name")
    rows = GROUPS.rows(data.head(most))
    columns = [Column(heading, [Name(row.name) for row in rows]), *work_columns(run, rows)]
    if any(row.launches != row.calls for row in rows):
        launches = [figures.number(row.launches) for row in rows]
        columns.append(Column("Launches", launches, "", DETAIL, "The kernels and copies of all calls."))
    return Table(
        id,
        [*columns, *schema_columns(GROUPS, rows)],
        data,
        caption=f"Energy of the kernels by {heading.lower()}, with {BOUNDS}.",
        others=_share_of_others(run, data, len(rows)),
        whole=_whole(run, data, heading.lower()),
        file="csv/groups.csv",
    )


def families(run: Run) -> Section:
    """Group the work by family. If there are few, group it by kind too, unless one kind is nearly all of it."""
    table = _groups(run, "families", "Family", run.families, run.shown.top)
    blocks: list[Block] = [
        replace(table, ranked_rows=_ranked_rows(run, table.data.head(table.row_count))),
        *_bars(table),
    ]
    kinds = run.groups("kind")
    if len(run.families) < MANY_FAMILIES and kinds.time_s.max() < 0.999 * kinds.time_s.sum():
        by_kind = _groups(run, "kinds", "Kind", kinds, run.shown.top)
        blocks.append(replace(by_kind, title="By kind", importance=DETAIL) if len(run.families) else by_kind)
    if run.detailed and run.shown.match is None:
        blocks.append(halving(run))
    title = "Families" if len(run.families) else "Kinds of work"
    return Section("families", title, blocks, ESSENTIAL if run.is_model else USEFUL)


def modules(run: Run) -> Section:
    if not len(run.result.modules):
        return Section("modules", "", [])
    table = _groups(run, "modules", "Module", run.groups("module"), run.shown.top)
    # The whole model would head any ranking, and say nothing.
    shown, whole = table.data.head(table.row_count), run.result.modules.module[run.result.modules.path.map(len) == 1]
    is_wrapper = shown.name.isin(whole) | (shown.energy_j > _WRAPPER * run.totals.work_j)
    inner = shown.assign(energy_j=shown.energy_j.mask(is_wrapper))
    table = replace(
        table,
        note="Modules hold one another, so rows do not add up.",
        others="",
        whole=None,
        ranked_rows=_ranked_rows(run, inner) or _ranked_rows(run, shown),
        ranked_by="each with its children",
    )
    return Section("modules", "Modules", [table, *_bars(table), _instances(run)], ESSENTIAL)


def _instances(run: Run) -> Table:
    """Tabulate the tree of instances. The outer levels come first, so that one layer stands beside the next."""
    data = run.result.modules
    outermost = data.assign(depth=data.path.map(len)).sort_values(["depth", "energy_j"], ascending=[True, False])
    chosen = outermost.index[: run.shown.top]
    shown = data[data.index.isin(chosen)]
    rows = MODULES.rows(shown)
    backward = [part_of_work(row, row.backward_j) if row.backward_j else figures.MISSING for row in rows]
    columns = [
        Column("Instance", [tree_name(row.path) for row in rows]),
        *work_columns(run, rows),
        Column("Self", [part_of_work(row, row.self_j) for row in rows], "J", hint="Without its children."),
        Column("Backward", backward, "J", hint="The part of its energy that the backward pass used."),
        *schema_columns(MODULES, rows),
    ]
    first = shown.index.get_indexer(chosen).tolist()
    return Table("instances", columns, data, "By instance", file="csv/modules.csv", importance=DETAIL, first_rows=first)


def operators(run: Run) -> Section:
    groups = run.groups("operator")
    if run.shown.match is None and groups.time_s.sum() < 0.02 * run.result.kernels.time_s.sum():
        groups = groups.iloc[:0]  # a library's few ranges, which launched next to none of the work
    table = _groups(run, "operators", "Operator", groups, run.shown.few)
    table = replace(table, about="The innermost operator or library call that launched the work.")
    title = "Operators" if len(groups) else "Libraries"
    return Section("operators", title, [table, _shapes(run), _libraries(run)])


def _shapes(run: Run) -> Table:
    """Tabulate operators by the shapes of their inputs, those with a count of operations first."""
    data = run.shown.matching(run.result.shapes, "name", "inputs")
    rows = SHAPES.rows(data.iloc[np.argsort(~(data.flop_j > 0), kind="stable")[: run.shown.few]])
    energy, *others = work_columns(run, rows)
    rates = [figures.rounded(row.flop / row.time_s / 1e12) if row.time_s > 0 else figures.MISSING for row in rows]
    columns = [
        Column("Operator and shape", [Name(f"{row.name} {row.inputs}") for row in rows]),
        energy,
        Column("Per FLOP", [figures.joules(row.flop_j, row.flop_low_j, row.flop_high_j) for row in rows]),
        Column("TFLOP/s", rates, importance=USEFUL),
        *(replace(column, importance=DETAIL) for column in others),
        *schema_columns(SHAPES, rows),
    ]
    return Table(
        "shapes",
        columns,
        data,
        "Operators by shape",
        "FLOP are counted from the shapes, for matrix products and convolutions.",
        file="csv/shapes.csv",
        importance=USEFUL if (data.flop_j > 0).any() else DETAIL,
        folded=True,
    )


def _libraries(run: Run) -> Table:
    data = run.groups("library")
    rows = GROUPS.rows(data.head(run.shown.few))
    columns = [
        Column("Library", [Name(row.name) for row in rows]),
        Column("Idle", [figures.rounded(row.idle_j) for row in rows], "J"),
        Column("Calls", [figures.number(row.calls) for row in rows]),
        Column("Time inside", [figures.seconds(row.time_s) for row in rows], hint="Summed over processes."),
    ]
    about = "What the GPUs drew, with nothing running, during these calls. It is part of the idle energy."
    return Table("libraries", columns, data, "Waiting in libraries", about, importance=DETAIL)
