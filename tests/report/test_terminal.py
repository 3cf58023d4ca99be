import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt
from rich.cells import cell_len

import tracemerge
from tests.support.programs import ALIKE, COOL_J, HOT_J, IDLE_J, STEPS, solver, training
from tests.support.results import STORED, numbers
from tracemerge.model.errors import Caveat
from tracemerge.model.timeline import Input
from tracemerge.report.render.text import as_text
from tracemerge.report.result import describe
from tracemerge.report.sections import RowFilter


def screen(result, width=80, **choice):
    return as_text(describe(result, RowFilter(**choice)), width)


def figure(pattern, shown):
    return float(re.search(pattern, shown, re.MULTILINE)[1].replace(",", ""))


def test_the_screen_gives_the_true_figures():
    shown, step_j = screen(tracemerge.load(STORED)), HOT_J + COOL_J + IDLE_J
    assert figure(r"^Per step: (\S+) ±", shown) == pytest.approx(step_j, rel=0.01)
    assert figure(r"^Per tokens: (\S+) ± \S+ J", shown) == pytest.approx(step_j / 1000, rel=0.01)
    assert figure(r"^step +(\S+)", shown) == pytest.approx(STEPS * step_j, rel=0.01)
    assert figure(r"^hot +(\S+) ±", shown) == pytest.approx(STEPS * HOT_J, rel=0.01)
    assert len(shown.splitlines()) <= 30


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({}, ["step", "solve", "halo", "hot", "cool"]),
        ({"top": 1}, ["step", "hot"]),
        ({"depth": 1}, ["step", "hot", "cool"]),
        ({"match": "HAL", "depth": 1}, ["step", "halo"]),
        ({"match": "lib::"}, ["hot"]),
        ({"match": "(none"}, []),
    ],
)
def test_choosing_rows(choice, names):
    shown = screen(tracemerge.load(STORED), **choice)
    assert re.findall(r"^ *(\w+)  .*%", shown, re.MULTILINE) == names
    assert ("No region, kernel or operator has" in shown) == (not names)


def test_long_and_hostile_names_neither_break_the_table_nor_become_markup():
    kernel, region = "first_" + "長い" * 300 + "_last", "<b>[x](y)|*z*\x1b[2J`$a$`&amp;"
    result = tracemerge.merge(*solver(hot=kernel, region=region))
    for width in (60, 80, 160):
        lines = screen(result, width).splitlines()
        table = [line for line in lines if line.startswith(("Kernel", "first_", "cool"))]
        assert {cell_len(line) for line in table} == {width} and "…" in table[1] and "±" in table[1]
        assert "\x1b" not in "".join(lines)
    tokens = MarkdownIt().enable("table").parse(result.markdown())
    parts = [part for token in tokens for part in token.children or ()]
    assert {part.type for part in parts if not part.content.startswith("tracemerge ")} <= {"text"}  # but for commands
    assert {kernel, region.replace("\x1b", "�")} <= {part.content.strip() for part in parts}


def test_commands_can_be_copied_and_warnings_reach_each_form():
    command = "tracemerge record -- " + "a-long-word " * 12 + "end"
    caveat = Caveat("some_code", f"{'Words and words. ' * 4}Try `--offset run.sqlite=2 --host a` or:\n  {command}")
    result = replace(tracemerge.load(STORED), warnings=(caveat,))
    lines = screen(result, 50).splitlines()
    continued = re.search(r"^  tracemerge record(.*\\\n)+.*", "\n".join(lines), re.MULTILINE)[0]
    assert continued.replace("\\\n", "").split() == command.split() and max(map(len, lines)) <= 50
    assert any("`--offset run.sqlite=2 --host a`" in line for line in lines)
    assert "some_code" in MarkdownIt().render(result.markdown())
    few = replace(
        result, **{name: getattr(result, name)[:0] for name in ("steps", "regions", "kernels", "region_kernels")}
    )
    assert "other warnings" in few.save_plots("plots")[0].read_text()


def test_a_warning_that_every_host_repeats_does_not_hide_the_others():
    many = (*(Caveat("gap", f"node{host} has a gap.") for host in range(64)), Caveat("throttled", "Hot."))
    lines = [line for line in screen(replace(tracemerge.load(STORED), warnings=many)).splitlines() if "Warning" in line]
    assert len(lines) == 4 and "62 more" in lines[2] and "[throttled]" in lines[3]


def test_ranks_are_compared():
    result = tracemerge.merge(*solver(), *solver(host="node1", gpu=1, scale=2))
    least, mean, most = numbers(re.search(r"^step > solve (.*) 2$", screen(result), re.M)[1])
    assert (least, mean, most) == pytest.approx(STEPS * (HOT_J + np.array([0, 45, 90])), rel=0.02)


def test_other_sensors_runs_and_shifted_clocks_get_a_line():
    result = tracemerge.load(STORED)
    gpu = result.sensors
    cpu = gpu.assign(id="package", kind="cpu", primary=False, attributed_j=300.0, idle_j=0.0, foreign_j=100.0)
    result = replace(
        result,
        sensors=pd.concat([gpu, cpu, cpu.assign(id="cores", inside="package")], ignore_index=True),
        regions=result.regions.assign(cpu_j=[300.0, 200.0, 100.0]),
        runs=pd.DataFrame(
            {"host": "node0", "sensor": gpu.id[0], "run": [0, 1], "time_s": 2.0, "energy_j": [90, 110.0]}
        ),
        inputs=(Input("meter.csv", "meter", "node0", -2_500_000_000, "correlated", 10**6),),
    )
    shown = screen(result, 160)
    assert "not added: CPU 400 J." in shown and re.search(r"^step > solve +200", shown, re.MULTILINE)
    assert "Per run: 100 J in 2 s, standard deviation 14 J, from 90 to 110 J over 2 runs." in shown
    assert "meter.csv shifted by -2.500 s" in shown


def test_kernels_that_differ_in_the_middle_keep_different_labels_on_screen_and_in_plots():
    result = tracemerge.merge(*training(steps=2, extra=ALIKE))
    table = screen(result).partition("\nKernel")[2].partition("\n\n")[0]
    plotted = [label.get_text() for label in result.plot("kernels").axes[0].get_yticklabels()]
    for labels in (re.findall(r"^sm90\S+", table, re.MULTILINE), [name for name in plotted if "sm90" in name]):
        assert len(set(labels)) == 4 and sum("128x256" in label for label in labels) == 2
