"""The manual's examples run, its flags exist and its links lead somewhere."""

import json
import lzma
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest
from typer.main import get_command

from tests.support import COMMAND, DEMO, FIXTURES, ROOT, environment, printed
from tests.support.browser import chromium, served
from tests.support.gpus import Gpus
from tests.support.results import numbers
from tracemerge.cli.app import app
from tracemerge.model import codes

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
COMMANDS = get_command(app(None)).commands


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    return [code for language, code in found if language in languages]


def command_lines(text):
    """What follows each `tracemerge`, up to a comment or the program that it runs."""
    for line in re.findall(r"(?:^|\s)tracemerge ([a-z]+\b.*)", text.replace("\\\n", " "), re.MULTILINE):
        yield re.split(r"\s+#| -- |\)|;", line)[0]


def shell_lines():
    return [line for page in PAGES for code in blocks(page, "", "sh", "bash") for line in command_lines(code)]


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "fixtures").symlink_to(FIXTURES)
    (tmp_path / "run.sqlite").write_bytes(lzma.decompress(DEMO[0].read_bytes()))
    shutil.copy(DEMO[1], tmp_path)


def test_every_command_s_help_has_an_example():
    assert [name for name, command in COMMANDS.items() if f"tracemerge {name}" not in command.help] == []


def test_documented_flags_exist():
    lines = [*shell_lines(), *(line for command in COMMANDS.values() for line in command_lines(command.help))]
    assert len(lines) > 30
    for line in lines:
        name, *words = re.sub("'[^']*'", "", line).split()
        known = {flag for parameter in COMMANDS[name].params for flag in (*parameter.opts, *parameter.secondary_opts)}
        assert {word.partition("=")[0] for word in words if re.match(r"--?[a-z]", word)} <= known, line


def test_examples_that_need_only_the_fixtures_run(checkout):
    lines = sorted(set(shell_lines()), key=lambda line: (not line.startswith("merge"), line))
    ran = 0
    for line in lines:
        name, *words = shlex.split(line)
        files = [word for word in words if re.fullmatch(r"[\w/.-]+(/|\.[a-z]+)", word) and not word.endswith(".md")]
        inputs = [file for file in files if words[words.index(file) - 1] != "-o"]
        usable = line.count("fixtures/") or (inputs and all(Path(file).exists() for file in inputs))
        if name in ("merge", "inspect", "report") and usable and not re.search("--(step|ranks|omnistat|offset)", line):
            # The shell expands the line, whose output is taken here rather than in a file.
            expanded = subprocess.check_output(["bash", "-c", f"printf '%s\\n' {line.partition(' > ')[0]}"], text=True)
            assert printed(*expanded.splitlines()), line
            ran += 1
    assert ran >= 5


def test_the_python_examples_run(checkout):
    examples = blocks(ROOT / "docs/reference/python.md", "python")
    for example in examples:
        exec(example, {})
    assert Path("flame.pdf").exists()


@pytest.mark.long
def test_the_tutorial_runs_and_prints_what_it_quotes(checkout):
    page, gpus = ROOT / "docs/guides/find-what-costs-most.md", Gpus()
    before, after = (shlex.join(gpus.load(watts, 0.4)) for watts in (500, 200))
    Path("app").write_text(f'#!/bin/sh\nif [ "$1" ]; then {after}; else {before}; fi\n')
    Path("app").chmod(0o755)
    script = "\n".join([f'tracemerge() {{ {shlex.join(COMMAND)} "$@"; }}', *blocks(page, "sh")])
    shown = subprocess.check_output(["bash", "-ec", script], env=environment(**gpus.env), text=True)
    for example in blocks(page, "python"):
        exec(example, {})

    def words(line):
        return tuple(re.sub(r"(?<!\w)\d[\d.,]*", "#", line).split())

    figures = {words(line): numbers(line) for line in reversed(shown.splitlines())}
    for line in "".join(blocks(page, "text")).splitlines():
        assert figures.get(words(line)) == pytest.approx(numbers(line), rel=0.03, abs=3), line
    assert "Kernels: 8,906" in shown and "B uses less energy than A" in shown
    picojoules = re.findall(r"(fp\d+)_flop.* ([\d.]+) [±(].* pJ/flop", shown.partition("Counters by region")[0])
    assert {name: float(value) for name, value in picojoules} == pytest.approx({"fp32": 8.6, "fp64": 20}, rel=0.02)


def test_the_architecture_page_names_files_and_functions_that_exist():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    named = re.findall(r"`([\w/]+(?:\.py|/))`(?: \(`(\w+)`\))?", page)
    assert len(named) > 20
    for file, function in named:
        (path,) = [path for path in (ROOT / "tracemerge" / file, ROOT / file) if path.exists()]
        assert not function or f"def {function}(" in path.read_text(encoding="utf-8"), function


def test_every_key_of_inspect_is_documented():
    found = [json.loads(printed("inspect", file, "--json")) for file in DEMO]
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/reference/inputs.md").read_text(encoding="utf-8")))
    assert {key for one in (found[0], found[0]["gpus"][0], found[1]["series"][0]) for key in one} <= documented


def test_the_site_loads_nothing_from_elsewhere_and_can_be_searched(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--quiet", "-d", tmp_path / "site"], cwd=ROOT, check=True)
    with served(tmp_path / "site") as home, chromium(home) as browser:
        page, asked = browser.new_page(), []
        page.on("request", lambda request: asked.append(request.url))
        page.goto(home)
        page.goto(f"{home}search.html?q=journal")
        page.wait_for_selector("#mkdocs-search-results a[href*=glossary]")
    assert asked and [url for url in asked if not url.startswith(home)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_warning_is_explained():
    _, by_topic = (ROOT / "docs/reference/warnings.md").read_text(encoding="utf-8").split("\n## ", 1)
    cells = re.findall(r"^\| (`.*?) \|", by_topic, re.MULTILINE)
    listed = re.findall(r"`(\w+)`(\*?)", " ".join(cells))
    assert sorted(code for code, _ in listed) == sorted(get_args(codes.Code))
    assert {code for code, marked in listed if marked} == codes.INCIDENTAL
