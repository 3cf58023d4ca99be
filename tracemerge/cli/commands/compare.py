"""The commands for several runs: diff, compare and sweep."""

import os
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

from tracemerge.cli import importing, options
from tracemerge.cli.console import progress, say, show, wrote_paper
from tracemerge.formats.sweep import CAP, CLOCK, DONE, FILE, SweepPlan
from tracemerge.model.errors import TracemergeError

GATE_FAILED = 3  # 1 and 2 mean that diff itself failed
Per = Annotated[str | None, Option(metavar="UNIT", help="Compare per step, per unit of --work, or per run.")]
Step = Annotated[str | None, Option(metavar="PATTERN", help="Ranges that are steps. A stored result must agree.")]
Skip = Annotated[int | None, Option(metavar="N", help="Steps of warm-up. A stored result must agree.")]
Scope = Annotated[str | None, Option(metavar="gpu|node", help="Compare only this energy. Default: both, if measured.")]
Region = Annotated[str | None, Option(metavar="NAME", help="Compare this region or kernel, not the whole run.")]


def diff(
    a: Annotated[str, Argument(help="Before: a result, a recording, a folder of runs, or a quoted pattern.")],
    b: Annotated[str | None, Argument(help="After. Leave it out to check A alone against --budget.")] = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Write HTML, Markdown, JSON and CSV here.")] = None,
    paper: options.Paper = None,
    top: Annotated[int, Option(min=1, help="Rows of each table.")] = 15,
    as_markdown: Annotated[bool, Option("--markdown", help="Print Markdown.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    fail_above: Annotated[
        float | None, Option(metavar="PERCENT", help="Exit with 3 if GPU or node energy rose by more.")
    ] = None,
    budget: Annotated[
        float | None, Option(metavar="JOULES", help="Exit with 3 if B uses more than this for a unit, or else a run.")
    ] = None,
    per: Per = None,
    step: Step = None,
    skip: Skip = None,
    work: options.Work = None,
    scope: Scope = None,
) -> None:
    """Say whether a change saved energy, and in which part of the program.

    \b
    Example:
      tracemerge diff before/ after/ --fail-above 2
      tracemerge diff before/ after/ --per step --budget 120
    """
    if b is None and (budget is None or fail_above is not None or output or paper or as_markdown or as_json):
        raise TracemergeError("diff takes two sides. One alone can only be checked against --budget.")
    with importing():
        from tracemerge.api import diff as api
    from tracemerge.export.summary import difference_json
    from tracemerge.report.diff import describe
    from tracemerge.report.render.text import Screen, markdown
    from tracemerge.study.gate import Gate
    from tracemerge.text import printable

    gate = Gate(fail_above, budget)
    amounts = options.pairs("--work", work, "UNIT=N")
    with progress() as show_stage:
        found = api.diff(
            a,
            b,
            per=per,
            step=step,
            skip=skip,
            work=amounts,
            scope=scope,
            output=output,
            paper=paper,
            progress=show_stage,
        )
    if as_json:
        print(difference_json(found), end="")
    elif as_markdown:
        show(markdown(describe(found, top)))
    elif b is not None:
        show(Screen(describe(found, top)))
    else:
        for caveat in found.warnings:
            say(printable(f"{caveat.level} [{caveat.code}] {caveat.message}"))
    wrote_paper(paper)
    findings = list(gate.judge(found))
    for finding in findings:
        say(printable(finding.message))
    raise Exit(0 if all(finding.passes for finding in findings) else GATE_FAILED)


def compare(
    runs: Annotated[list[Path], Argument(help="Sweeps, tagged recordings or tables. Each sweep is one series.")],
    by: Annotated[
        str | None, Option(metavar="TAG[,TAG]", help="The setting. Default: the one or two tags that vary.")
    ] = None,
    region: Region = None,
    alpha: Annotated[float, Option(help="The exponent of energy in E^alpha t^beta.")] = 1,
    beta: Annotated[float, Option(help="The exponent of time.")] = 1,
    max_slowdown: Annotated[
        float | None, Option(metavar="PERCENT", help="Also find the best within this slowdown.")
    ] = None,
    baseline: Annotated[
        str | None, Option(metavar="VALUE", help="The setting to compare with. Default: the fastest.")
    ] = None,
    per_node: Annotated[bool, Option("--per-node", help="Divide energy by the number of nodes.")] = False,
    per: Per = None,
    step: Step = None,
    skip: Skip = None,
    work: options.Work = None,
    scope: Scope = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Default: named after the first sweep.")] = None,
    paper: options.Paper = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Find the setting with the least energy, or the best trade with time.

    \b
    Example:
      tracemerge compare sweep/ --by mhz --region solve --max-slowdown 5
      tracemerge compare sweep/ --step step --work 'samples={batch}' --per samples
    """
    same = options.without(locals(), "runs", "output", "as_json")
    same["work"] = options.pairs("--work", work, "UNIT=N")
    with importing():
        from tracemerge.api import compare as api
    from tracemerge.export.summary import comparison_json
    from tracemerge.report.compare import describe
    from tracemerge.report.render.text import Screen, plain

    folder = output or Path(f"{runs[0].resolve().stem or 'runs'}.compared")
    with progress() as show_stage:
        found = api.compare(*runs, **same, output=folder, progress=show_stage)
    if as_json:
        print(comparison_json(found), end="")
    else:
        wrote = f"\nWrote {folder / 'compare.html'}, and its plots."
        show(Screen(describe(found)), plain(wrote))
    wrote_paper(paper)


def sweep(
    context: Context,
    command: Annotated[
        list[str] | None, Argument(help="The program. {NAME} is the value, {round} the round, {run} the run's folder.")
    ] = None,
    clock: Annotated[str | None, Option(metavar="MHZ,...", help="Cap the GPUs' clock. Needs root.")] = None,
    power_cap: Annotated[str | None, Option(metavar="WATTS,...", help="Cap the GPUs' power. Needs root.")] = None,
    vary: Annotated[
        list[str] | None, Option(metavar="NAME=A,B,...", help="Put each value where {NAME} stands.")
    ] = None,
    env: Annotated[list[str] | None, Option(metavar="NAME=A,B,...", help="Put each value in this variable.")] = None,
    set_command: Annotated[str, Option("--set", metavar="COMMAND", help="Your site's way to set {NAME}.")] = "",
    get_command: Annotated[str, Option("--get", metavar="COMMAND", help="Prints the value in force.")] = "",
    reset_command: Annotated[str, Option("--reset", metavar="COMMAND", help="Undoes --set.")] = "",
    launcher: Annotated[str, Option(metavar="COMMAND", help="srun or mpirun, to record on every node.")] = "",
    rounds: Annotated[int, Option(metavar="N", help="Runs of each value.")] = SweepPlan.rounds,
    warm_up: Annotated[int, Option(metavar="N", help="Runs to discard first.")] = SweepPlan.warm_up,
    cool_down: Annotated[float, Option(metavar="SECONDS", help="The pause before each run.")] = SweepPlan.cool_down_s,
    seed: Annotated[int, Option(metavar="N", help="Of the order within rounds.")] = SweepPlan.seed,
    device: Annotated[list[str] | None, Option(metavar="GPU", help="The GPUs to set and record.")] = None,
    region: Region = None,
    max_slowdown: Annotated[
        float | None, Option(metavar="PERCENT", help="Also find the best within this slowdown.")
    ] = None,
    per: Per = None,
    step: Step = None,
    skip: Skip = None,
    work: options.Work = None,
    scope: Scope = None,
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="A new folder.")] = Path("sweep"),
    paper: options.Paper = None,
    resume: Annotated[Path | None, Option(metavar="DIR", help="Go on with a sweep that was stopped.")] = None,
    restore: Annotated[Path | None, Option(metavar="DIR", help="Only undo what a killed sweep left set.")] = None,
) -> None:
    """Run a program over clocks, power caps or any other setting, and find the best.

    \b
    Example:
      tracemerge sweep --clock 900,1200,1500 --max-slowdown 5 -- ./app
      tracemerge sweep --clock 900,1200,1500 --power-cap 400,500,700 -- ./app
      tracemerge sweep --vary n=16,32,64 --step step --work 'samples={n}' --per samples -- ./train {n}
      tracemerge sweep --vary mhz=900,1200 --launcher 'srun --gpu-freq={mhz}' -- ./app
    """
    from tracemerge.api import compare as api
    from tracemerge.recorder.program import exit_like
    from tracemerge.report.compare import describe
    from tracemerge.report.render.text import Screen, plain
    from tracemerge.study import sweep as machinery

    folder = resume or restore or output
    if resume or restore:
        sources = [context.get_parameter_source(name) for name in context.params if name not in ("command", "paper")]
        given = [source for source in sources if source and source.name == "COMMANDLINE"]
        if command or (restore and paper) or len(given) > 1:
            raise TracemergeError("--resume and --restore take everything from the sweep's record. Give one alone.")
        if restore:
            return machinery.restore(folder, say)
        outcome = machinery.resume(folder, say)
    else:
        first, *second = _swept_settings(clock, power_cap, vary or [], env or [])
        plan = SweepPlan(
            list(command or ()),
            *first,
            rounds=rounds,
            warm_up=warm_up,
            cool_down_s=cool_down,
            seed=seed,
            devices=list(device or ()),
            launcher=_split_command("--launcher", launcher),
            set_command=_split_command("--set", set_command),
            get_command=_split_command("--get", get_command),
            reset_command=_split_command("--reset", reset_command),
            region=region,
            max_slowdown=max_slowdown,
            per=per,
            step=step,
            skip=skip or 0,
            work=options.pairs("--work", work, "UNIT=N"),
            scope=scope,
        )
        for name, values, through in second:
            plan = replace(plan, second_name=name, second_values=values, second_through=through)
        outcome = machinery.start(plan, folder, say)
    if outcome.signal:
        advice = f" Go on with: tracemerge sweep --resume {shlex.quote(str(folder))}" if folder.exists() else ""
        say(f"Stopped.{advice}")
        exit_like(-outcome.signal)
    if not any(run.state == DONE for run in outcome.record.runs):
        raise TracemergeError(f"No run counts. {outcome.record.left_out()[0].message} {folder / FILE} lists them all.")
    pages = Path(os.path.relpath(f"{folder.resolve()}.compared"))
    with progress() as show_stage:
        found = api.compare(folder, output=pages, paper=paper, progress=show_stage)
    show(Screen(describe(found)), plain(f"\nWrote {pages / 'compare.html'}, and its plots."))
    wrote_paper(paper)
    sys.exit(1 if outcome.record.left_out() else 0)


def _swept_settings(
    clock: str | None, cap: str | None, vary: list[str], env: list[str]
) -> list[tuple[str, list[str], str]]:
    """Return each swept setting's name, its values, and how they reach the program."""
    given = [(f"{name}={values}", "driver") for name, values in ((CLOCK, clock), (CAP, cap)) if values]
    for repeated, through in ((vary, "words"), (env, "environment")):  # of one name, the last stands
        given += {words.partition("=")[0]: (words, through) for words in repeated if words}.values()
    if not 1 <= len(given) <= 2:
        raise TracemergeError("A sweep varies one setting or two. Give them by --clock, --power-cap, --vary or --env.")
    settings = []
    for words, through in given:
        name, equals, values = words.partition("=")
        if not equals:
            raise TracemergeError(f"'{name}' has no '='. Write it as NAME=A,B,C.")
        settings.append((name, [value.strip() for value in values.split(",")], through))
    return settings


def _split_command(option: str, line: str) -> list[str]:
    """Split a command into words before any value goes in. No shell sees it, so a value stays one plain word."""
    try:
        return shlex.split(line)
    except ValueError as problem:
        raise TracemergeError(f"{option} cannot be split into words: {problem}. Check its quotes.") from None
