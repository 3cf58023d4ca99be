"""What is stated once reaches every rendering: a section, a column of the schema, and a warning."""

import dataclasses
import html
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from markdown_it import MarkdownIt

import tracemerge
from tests.support import FIXTURES
from tests.support.programs import HOSTILE, training
from tests.support.results import STORED
from tracemerge.model import codes
from tracemerge.model.errors import Caveat
from tracemerge.model.schema import TABLES
from tracemerge.report import figures
from tracemerge.report import result as report
from tracemerge.report.document import (
    DETAIL,
    ESSENTIAL,
    USEFUL,
    Code,
    Column,
    Document,
    Name,
    Paragraph,
    Section,
    Table,
)
from tracemerge.report.render import latex, text
from tracemerge.report.render.html import fragment


def renderings(result):
    """A result's report in every form. The paper's is its tables, without the plots that take long to draw."""
    document = report.describe(result)
    return {
        "terminal": text.as_text(document),
        "markdown": result.markdown(),
        "notebook": fragment(document),
        "page": report.page(result),
        "paper": "".join(map(latex.table, document.down_to(USEFUL).blocks(Table))),
    }


@pytest.fixture(scope="module")
def results():
    counters = (FIXTURES / "counters" / name for name in ("run.sqlite.xz", "power.parquet", "counters.csv.xz"))
    model = tracemerge.merge(FIXTURES / "training", step="step")
    return {
        "model": replace(model, processes=pd.concat([model.processes, model.processes.assign(pid=1)])),
        "served": tracemerge.load(FIXTURES / "formats" / "result-1-served"),
        "counted": tracemerge.merge(*counters),
    }


@pytest.mark.parametrize(
    ("run", "name", "printed"),
    [
        ("model", "kernels", True),
        ("model", "regions", True),
        ("model", "groups", True),
        ("model", "shapes", True),
        ("served", "batches", True),
        ("served", "per_unit", True),
        ("counted", "counters", True),
        *(("model", name, False) for name in ("modules", "region_kernels", "processes", "steps", "sensors")),
        ("served", "requests", False),
    ],
)
def test_a_new_column_with_a_heading_is_shown_wherever_its_table_is(monkeypatch, results, run, name, printed):
    table = TABLES[name]
    row = dataclasses.make_dataclass("Row", [("wasted_j", float)], bases=(table.row,), frozen=True)
    added = replace(TABLES["kernels"].columns["energy_j"], name="wasted_j", heading="Wasted")
    monkeypatch.setitem(table.__dict__, "row", row)
    monkeypatch.setitem(table.__dict__, "columns", table.columns | {"wasted_j": added})
    result = replace(results[run], **{name: getattr(results[run], name).assign(wasted_j=98_700.0)})
    shown = {form for form, words in renderings(result).items() if "Wasted" in words and "98,700" in words}
    assert shown == ({"terminal", "markdown", "notebook", "page", "paper"} if printed else {"page"})


@pytest.mark.parametrize("level", ["warning", "note"])
def test_a_new_warning_is_shown_in_every_form(monkeypatch, level):
    entry = replace(codes.WARNINGS["throttled"], level=level)
    monkeypatch.setitem(codes.WARNINGS, "overheated", entry)
    result = tracemerge.merge(training(steps=1)[1])
    result = replace(result, warnings=(Caveat("overheated", "Open a window, or try `fan --on`."),))
    result.save_paper("paper")
    forms = renderings(result) | {"paper": Path("paper/notes.txt").read_text()}
    assert [form for form, words in forms.items() if "overheated" not in words or "Open a window" not in words] == []
    assert entry.effect.value in " ".join(Path("paper/methods.txt").read_text().split())
    assert all("<code>fan --on</code>" in page for page in (forms["page"], MarkdownIt().render(forms["markdown"])))


def queueing(importance):
    def section(run):
        columns = [
            Column("Rank", [Name(HOSTILE[0])]),
            Column("Waited", [figures.joules(4100.0, 2000.0, 6200.0)]),
            Column("Lateness", [figures.seconds(0.777)], importance=DETAIL),
        ]
        table = Table("queueing", columns, pd.DataFrame({"rank": [0]}), caption="Who waits.")
        return Section(
            "queueing", "Queueing", [table, Paragraph(["Ask ", Name("`x`"), " or ", Code("ls")])], importance
        )

    return section


def test_a_new_section_is_one_function_in_the_list(monkeypatch):
    monkeypatch.setattr(report, "SECTIONS", [*report.SECTIONS, queueing(USEFUL)])
    forms = renderings(tracemerge.load(STORED))
    assert "? 4,100 ± 2,100 J" in forms["terminal"] and "? marks" in forms["terminal"]
    assert r"4,100\,$\pm$\,2,100 J$^\dagger$" in forms["paper"] and "Not resolved" in forms["paper"]
    assert '<td data-k="4100" class="unresolved">' in forms["page"] and 'href="#queueing"' in forms["page"]
    assert [form for form, words in forms.items() if "777 ms" in words] == ["page"]
    for page in (forms["page"], MarkdownIt().enable("table").render(forms["markdown"])):
        assert html.escape(HOSTILE[0]) in page and "“`x`”" in page and "<code>ls</code>" in page


def test_importance_orders_the_sections_and_lets_a_renderer_choose(monkeypatch):
    def ids(document):
        return [section.id for section in document.sections]

    result, sections = tracemerge.load(STORED), report.SECTIONS
    for importance, printed, first in ((ESSENTIAL, True, True), (USEFUL, True, False), (DETAIL, False, False)):
        monkeypatch.setattr(report, "SECTIONS", [*sections, queueing(importance)])
        document = report.describe(result, detailed=True)
        assert ("queueing" in ids(document.down_to(USEFUL))) == printed
        assert ("queueing" in ids(document.down_to(ESSENTIAL))) == first
        assert (ids(document).index("queueing") < ids(document).index("steps")) == first


def test_a_narrow_terminal_drops_lesser_columns_before_it_cuts_names():
    columns = [Column("Kernel", [Name("n" * 24)]), *(Column(f"Lesser{n}", ["x"], "", USEFUL) for n in range(3))]
    table = Table("t", [*columns, Column("Energy", [figures.number(5)])], pd.DataFrame(index=[0]))
    heading, row = text.as_text(Document("T", [Section("s", "", [table])]), 45).splitlines()[-2:]
    assert heading.split() == ["Kernel", "Lesser0", "Energy"] and row.split() == ["n" * 24, "x", "5"]


def test_mean_power_is_over_the_time_of_the_hosts_that_count():
    result = tracemerge.merge(*training(steps=2), training("node1", 1, steps=8)[1])
    traced = result.sensors[result.sensors.traced_s > 0].iloc[0]
    watts = (traced.attributed_j + traced.idle_j + traced.foreign_j) / traced.traced_s
    assert f"Mean power: {figures.rounded(watts)} W" in repr(result)


def test_a_card_of_two_dies_is_one_card():
    result = tracemerge.load(STORED)
    card = result.sensors.assign(name="MI250X", devices=[["a", "b"]])
    both = replace(result, sensors=pd.concat([card, card.assign(id="other")], ignore_index=True))
    assert "2 × MI250X (4 devices)" in repr(both)


def test_the_sensors_of_one_host_are_compared():
    result = tracemerge.load(STORED)
    other = result.sensors.assign(id="other", attributed_j=result.sensors.attributed_j + 1000)
    shown = text.as_text(report.describe(replace(result, sensors=pd.concat([result.sensors, other]))), 160)
    first, second = shown.partition("\nSensor")[2].splitlines()[1:3]
    assert "(other)" in first and " 2,495 " in first and " 1,495 " in second and "GPU energy: 3,990 J" in shown
