"""The manual's commands run and print what it quotes, and all that it names exists."""

import json
import re
import subprocess
import sys

import pytest
from typer.main import get_command

from scripts import quotes, reference
from tests.support import DEMO, ROOT, printed
from tests.support.browser import chromium, served
from tracemerge.attribute.fit import parameters
from tracemerge.cli.app import app

DOCS = ROOT / "docs"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.rglob("*.md"))]
COMMANDS = get_command(app(None)).commands


def text_of(page):
    return page.read_text(encoding="utf-8")


def command_lines(text):
    """What follows each `tracemerge`, up to a comment, the end of the code, or the program that it runs."""
    for line in re.findall(r"(?:^|[\s`(])tracemerge ([a-z]+\b.*)", text.replace("\\\n", " "), re.MULTILINE):
        yield re.split(r"\s+#| -- |[);`]", line)[0]


@pytest.mark.parametrize("page", quotes.PAGES, ids=lambda page: page.stem)
def test_a_guide_runs_and_prints_what_it_quotes(page):
    assert quotes.BLOCK.search(text_of(page)), "a guide must give something to go on with that needs no GPU"
    old, new = text_of(page).splitlines(), quotes.refreshed(text_of(page)).splitlines()
    stale = [(quoted, now) for quoted, now in zip(old, new, strict=False) if not quotes.agree(quoted, now)]
    assert stale[:3] == [] and len(old) == len(new), "run `make docs`, and check the prose around what it changes"


def test_a_quote_follows_a_new_layout():
    output = "Total: 12 J\n\nNotes\n\nKernel  Share  Joules\ngemm  80%  9\n\nWrote it."
    quote = "Total: 10 J\n\nKernel  Joules\ngemm  7\ncopy  3\n"
    assert quotes.requote(quote, output) == "Total: 12 J\n…\nKernel  Share  Joules\ngemm  80%  9\n"
    with pytest.raises(quotes.LostExcerptError):
        quotes.requote("Hosts by their median\n", output)


def test_a_quote_may_differ_only_in_spacing_and_rounding():
    assert quotes.agree("fp32   1,379 ± 14  0.2", "fp32 1,380 ± 15 0.3")
    assert not quotes.agree("fp32 1,379", "fp32 1,479")
    assert not quotes.agree("fp32 1,379", "fp64 1,379")


def test_a_command_that_fails_fails_its_guide():
    for command in ("tracemerge inspect absent.parquet", "cat absent.parquet"):
        with pytest.raises(RuntimeError, match=r"failed:\n.*absent"):
            quotes.refreshed(f"```console\n$ {command}\n```\n")


@pytest.mark.parametrize("page", reference.PAGES, ids=lambda page: page.stem)
def test_a_generated_page_is_current(page):
    assert text_of(page).splitlines() == reference.rendered(page).splitlines(), "run `make docs`"


def test_every_command_s_help_has_an_example():
    assert [name for name, command in COMMANDS.items() if f"tracemerge {name}" not in command.help] == []


def test_documented_flags_exist():
    code = [found for page in PAGES for found in re.findall(r"(?s)```sh\n.*?```|`tracemerge [^`]+`", text_of(page))]
    lines = list(command_lines("\n".join(code)))
    assert len(lines) > 30
    for line in lines:
        name, *words = re.sub("'[^']*'", "", line).split()
        known = {flag for parameter in COMMANDS[name].params for flag in (*parameter.opts, *parameter.secondary_opts)}
        assert {word.partition("=")[0] for word in words if re.match(r"--?[a-z]", word)} <= known | {"--help"}, line


def test_every_page_that_the_source_names_exists():
    folders = ("tracemerge", "examples", "benchmarks", "tests", "scripts")
    files = [
        file
        for name in folders
        for file in (ROOT / name).rglob("*")
        if file.suffix in (".py", ".c", ".h", ".j2", ".md")
    ]
    named = {(file, page) for file in files for page in re.findall(r"\bdocs/[\w/-]+\.md", text_of(file))}
    assert len(named) > 10
    assert sorted(f"{file}: {page}" for file, page in named if not (ROOT / page).exists()) == []


def test_the_method_names_constants_that_exist():
    named = set(re.findall(r"\b[A-Z]{2,}(?:_[A-Z]+)+\b|\bEVIDENCE\b", text_of(DOCS / "method.md")))
    assert len(named) > 5 and named <= set(vars(parameters))


def test_the_architecture_page_names_files_and_functions_that_exist():
    named = re.findall(r"`([\w/]+(?:\.py|/))`(?: \(`(\w+)`\))?", text_of(DOCS / "architecture.md"))
    assert len(named) > 20
    for file, function in named:
        paths = [path for path in (ROOT / "tracemerge" / file, ROOT / file) if path.exists()]
        assert paths, file
        assert not function or f"def {function}(" in text_of(paths[0]), function


def test_every_key_of_inspect_is_documented():
    found = [json.loads(printed("inspect", file, "--json")) for file in DEMO]
    documented = set(re.findall(r"`(\w+)`", text_of(DOCS / "reference/outputs.md").partition("## inspect")[2]))
    assert {key for one in (found[0], found[0]["gpus"][0], found[1]["series"][0]) for key in one} <= documented


def test_the_site_has_no_broken_link_loads_nothing_from_elsewhere_and_can_be_searched(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--quiet", "-d", tmp_path / "site"], cwd=ROOT, check=True)
    with served(tmp_path / "site") as home, chromium(home) as browser:
        page, asked = browser.new_page(), []
        page.on("request", lambda request: asked.append(request.url))
        page.goto(home)
        page.goto(f"{home}search.html?q=journal")
        page.wait_for_selector("#mkdocs-search-results a[href*=formats]")
    assert asked and [url for url in asked if not url.startswith(home)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", text_of(page))
    assert [link for link in links if not (page.parent / link).exists()] == []
