"""Write the manual's reference pages from the code: commands, the Python API, columns and warnings.

python -m scripts.reference
"""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

import griffe
from typer.main import get_command

import tracemerge
from tracemerge.cli.app import app
from tracemerge.model import codes, schema
from tracemerge.model.schema import energy, files, waiting
from tracemerge.model.schema.table import Column, Table

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "docs" / "reference"
NOTICE = "<!-- `make docs` writes this page from the code. -->"
CALLBACKS = ("callbacks.huggingface.EnergyCallback", "callbacks.lightning.EnergyCallback")

COMMANDS = get_command(app(None)).commands

Blocks = Iterator[str]  # of Markdown, to be joined by empty lines


def prose(text: str) -> str:
    """Join a docstring's lines, and turn the pages that it names into links."""
    return re.sub(r"docs/(\w+/[\w-]+\.md)", r"[\1](../\1)", " ".join(text.split()))


def list_once(items: dict[str, str], section: str, first_seen: dict[str, str]) -> str:
    """Join list items, given by name. Where an earlier section has several of them, refer to that instead.

    `first_seen` maps each item of the page so far to the section that first had it, and is brought up to date.
    """
    by_section = {}
    for name, item in items.items():
        by_section.setdefault(first_seen.setdefault(item, section), []).append(name)
    shared = {earlier: names for earlier, names in by_section.items() if earlier != section and len(names) >= 3}
    lines = [item for item in items.values() if first_seen[item] not in shared]
    for earlier, names in shared.items():
        lines.append(f"- As for `{earlier}`: {', '.join(f'`{name}`' for name in names)}.")
    return "\n".join(lines)


def commands() -> Blocks:
    yield "# Commands"
    yield "`tracemerge COMMAND --help` prints the same. An option marked … can be given several times."
    first_seen = {}
    for name, command in COMMANDS.items():
        yield f"## {name}"
        for paragraph in inspect.cleandoc(command.help).split("\n\n"):
            if paragraph.startswith("\b"):  # click's mark for lines that keep their layout: a caption, then examples
                yield f"```sh\n{textwrap.dedent(paragraph.split(chr(10), 2)[2])}\n```"
            else:
                yield prose(paragraph)
        items = {parameter.opts[-1]: describe_parameter(parameter) for parameter in command.params}
        yield list_once(items, name, first_seen)


def describe_parameter(parameter) -> str:
    """Return the list item for one of a command's arguments or options."""
    if parameter.param_type_name == "argument":
        usage = parameter.metavar or parameter.name.upper()
    elif parameter.is_flag:
        usage = ", ".join([*parameter.opts, *parameter.secondary_opts])
    else:
        usage = f"{', '.join(parameter.opts)} {parameter.metavar or parameter.name.upper()}"
    repeats = "…" if parameter.multiple else ""
    has_default = parameter.default and not isinstance(parameter.default, bool)
    default = f" Default: {parameter.default}." if has_default else ""
    return f"- `{usage}`{repeats}: {parameter.help}{default}"


def python() -> Blocks:
    yield "# Python"
    yield (
        "These names are the whole public interface. A problem that you can fix raises `TracemergeError`. Warnings are "
        "never raised, so read a result's `warnings`. A parameter that works as its command's option does is only "
        "named here, and `help()` describes it."
    )
    package = griffe.load("tracemerge", search_paths=[ROOT], docstring_parser="google")
    functions_first = sorted(tracemerge.__all__, key=lambda name: (name[0].isupper(), name))
    first_seen = {}
    for name in [*functions_first, *CALLBACKS]:
        yield f"## {name}"
        yield from describe_object(package[name], f"tracemerge.{name}", first_seen)
        if name in tracemerge.__all__ and package[name].is_class:
            for member in package[name].all_members.values():
                if member.docstring and not member.name.startswith("_"):
                    yield from describe_object(member, f"{name}.{member.name}", first_seen)


def describe_object(found: griffe.Object, name: str, first_seen: dict[str, str]) -> Blocks:
    """Describe a function, class or property by its signature and docstring."""
    sections = found.docstring.parse(warnings=False)
    defaults = {}
    if found.is_function or any(section.kind.value == "parameters" for section in sections):
        yield f"**`{name}{signature(found)}`**"
        defaults = {one.name: f"={one.default}" for one in found.parameters if is_literal(one.default)}
    elif not found.is_class:
        yield f"**`{name}`**"
    for section in sections:
        if section.kind.value == "text":
            yield from map(prose, section.value.split("\n\n"))
        elif section.kind.value in ("returns", "yields"):
            yield f"{section.kind.value.title()}: {prose(' '.join(item.description for item in section.value))}"
        else:
            command = found.name.removesuffix("_command")
            as_options = [item.name for item in section.value if works_as_option(item, command)]
            items = {
                item.name: f"- `{item.name}{defaults.get(item.name, '')}`: {prose(item.description)}"
                for item in section.value
                if item.name not in as_options
            }
            lines = [list_once(items, name, first_seen)]
            if as_options:
                listed = ", ".join(f"`{one}{defaults.get(one, '')}`" for one in as_options)
                lines.append(f"- As the [command's options](commands.md#{command}): {listed}.")
            yield "\n".join(lines)


def works_as_option(parameter: griffe.DocstringParameter, command: str) -> bool:
    """Whether a function's parameter takes one plain value, as the same option of the command of its name does.

    `output` differs, since a command has a default for it.
    """
    if command not in COMMANDS or parameter.name == "output":
        return False
    is_plain = set(str(parameter.annotation).split(" | ")) <= {"str", "int", "float", "bool", "PathLike[str]", "None"}
    option = f"--{parameter.name.replace('_', '-')}"
    return is_plain and any(option in one.opts for one in COMMANDS[command].params)


def is_literal(default: object) -> bool:
    """Whether a default says something by itself. griffe gives literals as text; the docstring explains the others."""
    return isinstance(default, str) and default != "None"


def signature(found: griffe.Object) -> str:
    """Give the parameters that may go by position, with `...` for the keywords, and the type that is returned."""
    shown = []
    for parameter in found.parameters:
        if parameter.kind is griffe.ParameterKind.keyword_only:
            shown.append("...")
            break
        if parameter.kind is griffe.ParameterKind.var_positional:
            shown.append(f"*{parameter.name}")
        elif parameter.name != "self":
            shown.append(parameter.name)
    call = f"({', '.join(shown)})"
    if found.is_class or str(found.returns) == "None":
        return call
    if any(str(decorator.value) == "contextmanager" for decorator in found.decorators):
        return f"{call} -> ContextManager[{found.returns.slice}]"
    return f"{call} -> {found.returns}"


def columns() -> Blocks:
    yield "# Columns"
    yield (
        "A result's tables have the same columns in Python and in [every file](outputs.md). A column holds numbers "
        "unless a type is given, and its name ends in its unit: `_j` for joules, `_w` for watts, `_s` for seconds, "
        "`_ns` for nanoseconds, `_hz` for hertz and `_c` for °C. A missing figure is null or NaN, and never zero."
    )
    tables = [*schema.TABLES.values(), files.CALLS, files.INPUTS, files.WARNINGS, files.ABOUT]
    shared = {
        energy.EnergyRow: "Columns of energy",
        energy.InducedRow: "Columns of kernels and regions",
        waiting.WaitedRow: "Columns of waiting",
    }
    described = {}  # for each shared column, the title of its section
    for row, title in shared.items():
        names = {field.name for field in dataclasses.fields(row)}
        first = next(table for table in tables if issubclass(table.row, row))
        own = [column for column in first.columns.values() if column.name in names and column not in described]
        described |= dict.fromkeys(own, title)
        yield f"## {title}"
        yield prose(row.__doc__)
        yield describe_columns(own)
    for table in tables:
        if table.parquet_only:
            continue
        yield f"## {table.name}"
        links = [
            f"the [{title.lower()}](#{title.lower().replace(' ', '-')})"
            for row, title in shared.items()
            if issubclass(table.row, row)
        ]
        yield prose(table.row.__doc__) + (f" It also has {' and '.join(links)}." if links else "")
        yield describe_columns(column for column in table.columns.values() if not links or column not in described)
    yield "[about.py](../../tracemerge/model/schema/about.py) describes each key of a result's `about`."
    yield "## Internal tables"
    internal = ", ".join(link_to_source(table) for table in tables if table.parquet_only)
    yield f"`diff`, `compare` and `whatif` read these, whose source describes their columns: {internal}."


def link_to_source(table: Table) -> str:
    return f"[`{table.name}`](../../{table.row.__module__.replace('.', '/')}.py)"


def describe_columns(listed: Iterable[Column]) -> str:
    """List columns. Neighbours with the same meaning, such as two bounds, share an item."""
    items = []
    for meaning, alike in groupby(listed, key=lambda column: column.meaning):
        names = [f"`{one.name}`" if one.kind == "number" else f"`{one.name}` ({one.kind})" for one in alike]
        items.append(f"- {', '.join(names)}: {meaning}.")
    return "\n".join(items)


def warnings() -> Blocks:
    yield "# Warnings"
    yield (
        "Every output carries a result's warnings. Each has a stable `code` for scripts, a `message` that names the "
        "file or sensor and ends with the remedy, and a `level`. Act on a *warning* before you use the figures. A "
        "*note* only tells you how to read them."
    )
    yield (
        "`diff` and `compare` pass on their runs' warnings, except the *local* ones, which do not bear on the energy "
        "compared. They take a run for incomplete if it has a warning marked *loss*, or an *omission* that the others "
        "lack. When many hosts give the same warning, one message lists them and quotes the first."
    )
    in_comparisons = {"nothing": "local", "omission": "omission", "loss": "loss"}
    for topic, entries in codes.TOPICS.items():
        yield f"## {topic}"
        items = []
        for code, entry in entries.items():
            labels = [in_comparisons[entry.in_comparisons]] if entry.in_comparisons in in_comparisons else []
            if entry.level == "note":
                labels.insert(0, "note")
            marked = f" ({', '.join(labels)})" if labels else ""
            items.append(f"- `{code}`{marked}: {entry.meaning}.")
        yield "\n".join(items)


PAGES = {FOLDER / f"{page.__name__}.md": page for page in (commands, python, columns, warnings)}


def rendered(path: Path) -> str:
    return "\n\n".join([*filter(None, PAGES[path]()), NOTICE]) + "\n"


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(rendered(path), encoding="utf-8")
