"""What a merge prints: one screen, no wider than the terminal, with the answer first."""

import fcntl
import os
import pty
import re
import struct
import subprocess
import termios
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from io import BytesIO, TextIOWrapper
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest
from rich.cells import cell_len

import tracemerge
from tests.support import COMMAND, FIXTURES, environment, fleet, printed
from tests.support.programs import solver
from tests.support.results import STORED, numbers
from tracemerge.cli.commands.merge import show_merged
from tracemerge.model.codes import WARNINGS
from tracemerge.model.errors import Caveat
from tracemerge.model.hardware import Device, Sensor, sensor_label
from tracemerge.report import figures
from tracemerge.report.result import page

WIDTHS = (60, 80, 120)
HEADING = re.compile(r"^(Family|Module|Kernel|Region|Host|Phase|Decoding at once|Rank|Collective)  +\S", re.MULTILINE)
LLAMA = FIXTURES / "replay"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("screens")


@pytest.fixture(scope="module")
def results(folder):
    units = {"tokens": 32768, "epochs": 1e-5}
    return {
        "training": tracemerge.merge(FIXTURES / "training", step="step", work=units, output=folder / "training"),
        "replayed": tracemerge.merge(LLAMA, step="step"),
        "hosts": tracemerge.merge(FIXTURES / "job", jobs=1),
        "markers": tracemerge.merge(FIXTURES / "markers"),
        "power": tracemerge.merge(LLAMA / "power.parquet"),
        "served": tracemerge.load(FIXTURES / "formats" / "result-1-served"),
    }


def screen(result, width=80):
    output = TextIOWrapper(BytesIO(), "utf-8")
    with patch.dict(os.environ, COLUMNS=str(width)), redirect_stdout(output):
        show_merged(result, Path("out"))
    output.seek(0)
    return output.read()


def fits(shown, width):
    return max(map(cell_len, shown.splitlines())) <= width


def prose(shown):
    return " ".join(shown.split())


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(
    ("run", "tables"),
    [
        ("training", ["Family", "Module"]),
        ("replayed", ["Family", "Kernel"]),
        ("hosts", ["Host", "Region"]),
        ("markers", ["Region"]),
        ("power", []),
        ("served", ["Phase", "Decoding at once"]),
    ],
)
def test_one_screen_has_the_total_and_the_tables_that_the_input_calls_for(results, run, tables, width):
    shown = screen(results[run], width)
    assert len(shown.splitlines()) <= 45 and fits(shown, width)
    assert re.search(r"^GPU energy: [\d,]+ J", shown, re.MULTILINE)
    assert HEADING.findall(shown) in (tables, tables[:1] if width < 80 else tables)


@pytest.mark.parametrize("width", WIDTHS)
def test_the_advice_comes_before_the_tables(results, width):
    shown = screen(results["replayed"], width)
    assert "Fuse them with `torch.compile`. That should save" in prose(shown[: HEADING.search(shown).start()])


def test_much_advice_leaves_room_for_a_table(results):
    result = results["replayed"]
    wordy = result.advice.assign(seen="Something was seen. " * 25)
    shown = screen(replace(result, advice=pd.concat([wordy, wordy], ignore_index=True)), 60)
    assert "That should save" in prose(shown) and HEADING.search(shown)


@pytest.mark.parametrize(("name", "profiler"), [("NVIDIA H100", "nsys"), ("AMD Instinct MI250X", "rocprofv3")])
def test_power_alone_ends_with_the_command_that_gives_kernels(results, name, profiler):
    result = results["power"]
    alone = replace(result, sensors=result.sensors.assign(name=name), about=result.about | {"command": ["./solve"]})
    assert f"  tracemerge record --profile {profiler} -- ./solve" in screen(alone).splitlines()


def test_a_real_terminal_gives_the_width():
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 64, 0, 0))
    command = [*COMMAND, "merge", *solver(hot="long_" * 40), "-o", "out"]
    output = b""
    with subprocess.Popen(command, stdout=theirs, env=environment(COLUMNS="")) as process:
        os.close(theirs)
        with suppress(OSError):  # which is how a terminal ends
            while chunk := os.read(ours, 4096):
                output += chunk
    os.close(ours)
    lines = re.sub(r"\x1b\[[\d;]*m", "", output.decode()).splitlines()
    assert process.returncode == 0 and max(map(cell_len, lines)) == 64


def test_report_gives_the_rest(results, folder):
    rest = printed("report", folder / "training")
    assert {"Family", "Module", "Kernel", "Region"} <= set(HEADING.findall(rest))
    assert "`tracemerge report out` or `merge --full` prints the rest" in prose(screen(results["training"]))


def test_other_commands_fit_the_terminal(results, folder, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    for command in (
        ["report", folder / "training", "--price", "0.3"],
        ["whatif", folder / "training", "--scale", "Linear=0.5"],
        ["diff", STORED, folder / "training", "--per", "step"],
        ["compare", FIXTURES.parent / "examples" / "sweep" / "invented.csv"],
        ["inspect", LLAMA / "power.parquet"],
    ):
        assert fits(printed(*command), 60), command


def test_a_long_warning_is_cut_after_a_sentence(results):
    caveat = Caveat("gap", "It has a gap. " + "This sentence tells more about that gap. " * 20 + "The end.")
    result = replace(results["training"], warnings=(caveat,) * 3)
    lines = re.search(r"^Warning .*(\n  .*)*", screen(result), re.MULTILINE)[0]
    assert lines.count("\n") < 4 and prose(lines).endswith("about that gap. (2 more like it)")
    assert "The end." in repr(result)


def test_no_warning_is_crowded_out(results):
    codes = [code for code, entry in WARNINGS.items() if entry.level == "warning"][:30]
    shown = screen(replace(results["training"], warnings=tuple(Caveat(code, "word " * 99) for code in codes)))
    assert len(shown.splitlines()) <= 45 and "GPU energy" in shown
    assert [code for code in codes if f"[{code}]" not in shown] == []


def test_warnings_number_gpus_as_nvidia_smi_does(results):
    assert "Note [power_cap] GPU 0 on node0 was at its power cap" in repr(results["replayed"])
    result = tracemerge.merge(fleet.recording(3), fleet.trace(3))
    assert list(result.sensors.label) == ["GPU 3"]


def test_a_sensor_keeps_its_id_where_a_number_would_not_say_which_it_is():
    gpus = [Device("GPU-a", index=0), Device("GPU-b", index=1), Device("GPU-c", index=2), Device("GPU-d", index=2)]
    sensors = [Sensor("GPU-a", devices=(0, 1)), Sensor("meter", devices=(0,)), Sensor("GPU-c", devices=(2,))]
    assert [sensor_label(sensor, gpus) for sensor in sensors] == ["GPU 0+1", "meter", "GPU-c"]


def test_a_power_above_the_cap_is_explained_wherever_it_appears(results):
    result = results["replayed"]
    assert result.kernels.energy_j[0] / result.kernels.time_s[0] > 1000 and result.sensors.power_cap_w[0] == 700
    forms = {
        "screen": screen(result),
        "report": repr(result),
        "highest reading": screen(results["power"]),
        "markdown": result.markdown(),
        "notebook": result._repr_html_(),
        "page": page(result),
        "replay": printed("inspect", LLAMA / "replay.parquet"),
    }
    assert [form for form, words in forms.items() if "700 W cap limits only the mean" not in prose(words)] == []
    assert "cap limits" not in screen(results["markers"])


def test_figures_per_unit_have_a_fitting_prefix(results):
    shown = screen(results["training"])
    assert re.search(r"^Per tokens: 1\.\d+ ± \S+ mJ", shown, re.MULTILINE)
    assert re.search(r"^Per epochs: 5\.\d+ ± \S+ MJ", shown, re.MULTILINE)
    assert figures.joules(2e-8, 1.9e-8, 2.1e-8).text == "20.0 ± 1.0 nJ"


@pytest.mark.parametrize("run", ["training", "replayed", "hosts", "markers"])
def test_rows_add_up_to_the_total_or_say_why_not(results, run):
    shown = screen(results[run])
    (total_j,) = numbers(re.search(r"^GPU energy: (\S+)", shown, re.MULTILINE)[1])
    for heading in HEADING.finditer(shown):
        table = shown[heading.start() :].partition("\n\n")[0]
        joules = re.findall(r"^\S.*?  +[?~]? ?([\d,.]+) ", table, re.MULTILINE)  # an indented row is part of another
        assert "do not add up" in table or sum(numbers(" ".join(joules))) == pytest.approx(total_j, rel=0.015)
