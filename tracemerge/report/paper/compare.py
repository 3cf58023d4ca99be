"""A comparison's plots, tables and methods."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd

from tracemerge import __version__, text
from tracemerge.model.comparison import CROSS, RUN, Comparison
from tracemerge.model.result import Result
from tracemerge.report import views
from tracemerge.report.paper import contents
from tracemerge.report.paper.contents import MOST_ROWS, Contents, Plot, Table, left_out
from tracemerge.report.study import compare as writer
from tracemerge.report.study import diff, plots, wording
from tracemerge.report.text.blocks import Listing, Row
from tracemerge.report.views import methods

_MOST_TIES = 3


def of(found: Comparison, results: Sequence[Result], covers: Sequence[str], per_node: bool) -> Contents:
    """`results` are those of the runs that count. Tables and Frontier's folders have none."""
    each, subject = wording.per(found.per) + " per node" * per_node, wording.subject(found.by)
    each += f" of the region “{views.clipped(found.region)}”" if found.region else ""
    product = wording.objective(list(found.objectives.values())[-1])[0]
    bars = _intervals(found.settings)
    maps = found.settings.groupby(["series", "scope"]).ngroups
    captions = {
        "map": f"Mean energy{each} over {subject}.{left_out(min(maps, plots.MOST_MAPS), maps)}",
        "time": f"Time{each} against {subject}. {bars}",
        "energy": f"Energy{each} against {subject}. {bars}",
        "product": f"{product.capitalize()}{each} against {subject}. {bars}",
        "pareto": f"Energy against time{each}. No setting is both faster and cheaper than those on a line. {bars}",
    }
    drawn = [Plot(name, captions[name], partial(plots.draw, found, name)) for name in plots.names(found)]
    counted = found.runs[found.runs.failed.isna()]
    foreign = int(counted.sensors.isna().sum())
    sentences = list(methods.measurement(results)) if results else []
    lacks = list(contents.lacking(results))
    if foreign:
        sentences.append(
            f"The times and energies of {text.count(foreign, 'run')} were taken from other tools' files, and compared "
            f"with tracemerge {__version__}."
        )
        lacks.append(
            f"The sensor, its response and the driver are not known for {text.count(foreign, 'run')} from other "
            "tools. Add them to the methods yourself."
        )
    if covers and not found.region:
        sentences.append(f"A run's energy covers {' or '.join(diff.COVERS[name] for name in covers)}.")
    sentences += [f"Figures are the energy and time{each}."] * bool(
        each and (found.per != RUN or per_node or found.region)
    )
    sentences += _statistics(found, counted)
    sentences += [methods.gain(results), *contents.software(results)] if results else []
    return Contents(drawn, list(_tables(found, each)), sentences, found.warnings, lacks, {"runs": found.runs})


def _intervals(settings: pd.DataFrame) -> str:
    repeated = settings.groupby(["series", "scope"]).runs.max() > 1
    if repeated.all():
        return "Intervals are 95%, of the mean."
    where = "Where each setting ran only once" if repeated.any() else "Since each setting ran only once"
    return (
        "Intervals are 95%, of the mean. " * bool(repeated.any())
        + f"{where}, any interval covers only the measurement."
    )


def _statistics(found: Comparison, counted: pd.DataFrame) -> Iterator[str]:
    runs, rounds = found.settings.runs, counted["round"].nunique()
    often = "once" if runs.max() == 1 else methods.extent(runs, "times")
    yield (
        f"Each of {text.count(counted.setting.nunique(), 'setting')} of the {wording.subject(found.by)} ran {often}"
        + f", in {rounds:,} rounds" * (rounds > 1)
        + "."
    )
    if failed := len(found.runs) - len(counted):
        yield f"{text.count(failed, 'further run')} failed or could not be compared, and did not count."
    yield _intervals(found.settings)
    if runs.max() > 1:
        yield (
            "The mean's interval is Student's on the logarithms, and no setting's spread is taken to be below that "
            "pooled over its series. Settings are tied if the interval of their ratio includes 1, with no correction "
            "for multiple comparisons."
        )


def _tables(found: Comparison, each: str) -> Iterator[Table]:
    groups = found.settings.groupby(["series", "scope"], sort=False)
    for number, ((series, scope), settings) in enumerate(groups, 1):
        optima = plots.optima(found, series, scope).dropna(subset="best")
        picks = [*optima.best, *optima.best_within_slowdown]
        pinned = settings.baseline | settings.setting.isin(picks)
        step = math.ceil(len(settings) / (MOST_ROWS - pinned.sum())) if len(settings) > MOST_ROWS else 1
        shown = settings[pinned | (np.arange(len(settings)) % step == 0)]
        rows = []
        for row, label in zip(views.each_row(shown), views.labels(shown.setting, 40), strict=True):
            cells = writer.cells(row)
            figures = {"Runs": cells["Runs"], "Time (s)": cells["Time s"], "Energy (J)": cells["Energy J"]}
            rows.append(Row(label, figures | {"Energy change": cells["Energy change"]}))
        caption = f"Time and energy{each} ({wording.label(found, series, scope)}). {_intervals(settings)}"
        caption += "".join(_best(found, optima)) + left_out(len(rows), len(settings))
        name = "settings" + f"-{number}" * (groups.ngroups > 1)
        yield Table(name, caption, Listing(CROSS.join(wording.headings(found.by)), rows), settings)


def _best(found: Comparison, optima: pd.DataFrame) -> Iterator[str]:
    def at(setting: str, tied: Sequence[str]) -> str:
        best, *rivals = (views.clipped(wording.value(found.by, one)) for one in (setting, *tied[:_MOST_TIES]))
        more = [f"and {len(tied) - len(rivals):,} more"] * (len(tied) > len(rivals))
        return best + f" (tied with {'; '.join([*rivals, *more])})" * bool(rivals)

    if not len(optima):
        yield " No setting can be called best, since they did unequal work."
    for row in views.each_row(optima):
        if row.objective in ("energy", list(found.objectives)[-1]):
            yield f" The least {wording.objective(found.objectives[row.objective])[0]} is at {at(row.best, row.tied)}."
        if row.objective == "energy" and found.max_slowdown is not None:
            pick = at(row.best_within_slowdown, row.tied_within_slowdown)
            yield f" Within {found.max_slowdown:g}% of the baseline's time, it is at {pick}."
