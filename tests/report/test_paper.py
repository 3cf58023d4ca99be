"""The folder for a paper, checked by pdflatex, poppler and its own script."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tracemerge
from tests.support import COMMAND, FIXTURES, ROOT, environment, printed
from tests.support.files import EPOCH_NS, ns, write_recording
from tests.support.programs import ALIKE, HOSTILE, repetition, training
from tracemerge.model.codes import INCIDENTAL, WARNINGS
from tracemerge.model.errors import Caveat, effects

ODD = [r"[a]_{b}#%&~^\input{x}", "*größe--λ訓練"]


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr
    return done.stdout


def require_true_type(pdf):
    fonts = output("pdffonts", pdf).splitlines()[2:]
    assert fonts and all(re.search(r"TrueType +\S+ +yes", font) for font in fonts), fonts


def compiled(folder):
    """Check what every folder must be, and return the text of its document."""
    for pdf in Path(folder).glob("*.pdf"):
        require_true_type(pdf)
        assert re.search(r"Page size: +234 x", output("pdfinfo", pdf)) and len(pd.read_csv(pdf.with_suffix(".csv")))
        assert not re.search(r"_(j|s|w)\b|cap_w|mhz|spread_unknown", output("pdftotext", pdf, "-"))
    built = shutil.copytree(folder, f"{folder}-built")
    log = output("pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper", cwd=built)
    assert not re.search("Overfull|Float too large", log), log
    assert "Warning" not in output("bibtex", "paper", cwd=built)
    assert "Type 3" not in output("pdffonts", f"{built}/paper.pdf")
    return " ".join(output("pdftotext", "-raw", f"{built}/paper.pdf", "-").replace("-\n", "").split())


def reproduced(folder):
    Path("bin").mkdir(exist_ok=True)
    Path("bin/tracemerge").write_text(f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@"\n')
    Path("bin/tracemerge").chmod(0o755)
    env = environment(PATH=f"{Path('bin').absolute()}:{environment()['PATH']}")
    return subprocess.run(["sh", f"{folder}/reproduce.sh", "again"], capture_output=True, text=True, env=env)


def require_the_same_again(folder):
    done = reproduced(folder)
    assert done.returncode == 0, done.stderr
    for file in (file for form in ("pdf", "tex", "csv") for file in Path(folder).glob(f"*.{form}")):
        assert file.read_bytes() == Path("again", file.name).read_bytes(), file


@pytest.mark.long
def test_a_report_compiles_with_any_names_and_is_reproduced_elsewhere_from_its_inputs(monkeypatch):
    Path("home/my inputs").mkdir(parents=True)
    monkeypatch.chdir("home/my inputs")
    files = *training(extra=[*HOSTILE, *ALIKE[:2], *ODD], steps=3), *training("node1", 1, steps=3)
    options = "--step", "step", "--skip", 1, "--work", "tokens=8", "--rename", "sync=it's $ync"
    printed("merge", *files, *options, "-o", "../result")
    monkeypatch.chdir("..")
    printed("report", "result", "--top", 20, "--price", 0.3, "--paper", "out/paper")
    text = compiled("out/paper")
    for words in ("it’s $ync", "#%&~^\\input{x}", "[U+8A13][U+7DF4]", "{{ 7*7 }}", "on 2 hosts", "first-order lag"):
        assert words.replace(" ", "") in text.replace(" ", "")
    assert "[U+8A13]" in output("pdftotext", "out/paper/kernels.pdf", "-")
    kernels, table = tracemerge.load("result").kernels, Path("out/paper/kernels-table.tex").read_text()
    assert list(pd.read_csv("out/paper/kernels.csv").high_j) == pytest.approx(list(kernels.high_j))
    assert set(ALIKE[:2]) <= set(pd.read_csv("out/paper/kernels-table.csv").name)
    names = [line.partition(" & ")[0] for line in table.splitlines() if r"\pm" in line and " & " in line]
    assert len(set(names)) == len(kernels)

    monkeypatch.chdir("..")
    shutil.rmtree("home/result")
    Path("home").rename("away")
    monkeypatch.chdir("away")
    require_the_same_again("out/paper")
    with Path("my inputs", files[1]).open("ab") as file:
        file.write(b" ")
    done = reproduced("out/paper")
    assert done.returncode and f"{files[1]}: FAILED" in done.stdout


def test_replay_and_unresolved_rows_are_marked():
    result = tracemerge.merge(FIXTURES / "replay")
    result.save_paper("paper", top=24)
    text, shown = compiled("paper"), result.kernels.head(24)
    body = Path("paper/kernels-table.tex").read_text().partition(r"\hline")[2]
    assert body.count(r"^\dagger") == (~shown.resolved).sum() > 0
    assert body.count(r"^\ddagger") == (shown.resolved_by == "replay").sum() > 0
    for words in (f"driver version was {result.sensors.driver[0]}", "measured by replay", "reached its power cap"):
        assert words in text
    assert "There is no script" in Path("paper/notes.txt").read_text()
    cited = dict(re.findall(r"^ *-? ?(name|version): (.*)", (ROOT / "CITATION.cff").read_text(), re.MULTILINE))
    assert len(cited) == 2 and all(value in Path("paper/tracemerge.bib").read_text() for value in cited.values())


def test_a_served_load_has_its_figures_per_token():
    printed("merge", FIXTURES / "serving/power.parquet", FIXTURES / "serving/bench.json.xz", "-o", "result")
    printed("report", "result", "--paper", "paper")
    assert re.search(r"Prefill, by input token \d+ ?± ?\d+ mJ ?† ?160,923", compiled("paper"))
    assert len(pd.read_csv("paper/requests.csv")) == 236


def test_a_result_of_the_release_says_what_it_lacks():
    shutil.copytree(FIXTURES / "formats/result-1", "old")
    printed("report", "old", "--paper", "paper")
    assert "The driver version is not known" in compiled("paper")
    notes = Path("paper/notes.txt").read_text()
    assert "did not keep its command" in notes and "power cap is not known" in notes
    assert "old/parquet/kernels.parquet" in output("sha256sum", "--check", "paper/inputs.sha256")
    assert "tracemerge merge" not in Path("paper/reproduce.sh").read_text()


@pytest.mark.long
def test_a_diff_of_results_and_recordings_is_reproduced():
    for number in range(2):
        tracemerge.merge(*repetition(f"inputs/{number}", number), output=f"a/{number}")
        repetition(f"b/{number}", 2 + number, solve_s=0.2, extra="new_kernel")
    printed("diff", "a", "b/*", "--work", "cells=5", "--per", "cells", "--paper", "paper")
    text, total = compiled("paper"), pd.read_csv("paper/total-table.csv").iloc[0]
    assert all(words in text for words in ("2 runs of A and 2 runs of B", "Welch", "only in B", "energy per cells"))
    assert f"−{-total.change_percent:.0f}"[:2] in text.partition("GPUs ")[2][:30]
    means = pd.read_csv("paper/runs.csv").groupby("side").energy_j.mean()
    assert list(means) == pytest.approx([total.a_cost_j, total.b_cost_j])
    shutil.rmtree("a")
    require_the_same_again("paper")


@pytest.mark.long
def test_a_sweep_of_two_settings_is_reproduced_and_keeps_each_run_s_conditions():
    Path("s").mkdir()
    for number in range(8):
        turn, mhz, cap = 1 + number // 4, (900, 1200)[number % 2], (300, 500)[number // 2 % 2]
        epoch, times = EPOCH_NS + number * 10**11, np.arange(0, 3, 0.05)
        signals = {"power": cap - 50 + np.sin(times * 99), "temperature": 40 + number, "power_limit": cap}
        about = {
            "tags": {"mhz": mhz, "cap_w": cap, "round": turn},
            "runs": [[epoch, epoch + ns(2000 / mhz + turn / 99)]],
        }
        about["tags"] = {name: str(value) for name, value in about["tags"].items()}
        series = {(0, name): (times, values) for name, values in signals.items()}
        write_recording(series, f"s/{number}.parquet", epoch_ns=epoch, **about)
    printed("compare", "s", "--max-slowdown", 5, "--baseline", "900,500", "--beta", 2, "--paper", "paper")
    text, runs = compiled("paper"), pd.read_csv("paper/runs.csv")
    assert all(words in text for words in ("in 2 rounds", "Least energy at “1200 MHz, 300 W”", "Power cap (W)"))
    assert list(runs["round"]) == [1] * 4 + [2] * 4 and list(runs.power_cap_w) == [300, 300, 500, 500] * 2
    assert list(runs.start_temperature_c) == list(range(40, 48))
    require_true_type("s.compared/map.pdf")
    require_the_same_again("paper")


def test_a_long_table_of_another_tool_fits_and_claims_no_sensor():
    rows = [(600 + 15 * n, 10 + 400 / (n + 5), 500 + (n - 33) ** 2) for n in range(80)]
    pd.DataFrame(rows, columns=["mhz", "time_s", "energy_j"]).to_csv("runs.csv", index=False)
    tracemerge.compare("runs.csv", paper="paper")
    text = compiled("paper")
    assert all(words in text for words in ("of 80 are shown", "spread between runs is unknown", "other tools"))
    assert "Power was read" not in text and "\n1095 & " in Path("paper/settings-table.tex").read_text()
    assert output("sha256sum", "--check", "paper/inputs.sha256") == "runs.csv: OK\n"


def test_plots_outside_a_paper_have_true_type_fonts_too_and_a_trace_alone_is_refused():
    trace, recording = training(steps=1)
    tracemerge.merge(trace, recording).plot("kernels").savefig("own.pdf")
    require_true_type("own.pdf")
    with pytest.raises(tracemerge.TracemergeError, match="no energy to put in a paper"):
        tracemerge.merge(trace).save_paper("paper")
    assert not Path("paper").exists()


def test_no_warning_that_bears_on_the_figures_is_dropped():
    assert [code for code in WARNINGS.keys() - INCIDENTAL if not effects([Caveat(code, "")])] == []
