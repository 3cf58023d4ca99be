import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from tracemerge.cli import options
from tracemerge.cli.console import progress, say, show
from tracemerge.formats.sweep import CAP, CLOCK, SweepPlan
from tracemerge.model.errors import TracemergeError

CONTEXT = {"allow_interspersed_args": False}  # what follows the program's name is the program's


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
    region: Annotated[str | None, Option(metavar="NAME", help="Compare this region, not the whole run.")] = None,
    max_slowdown: Annotated[float | None, Option(metavar="PERCENT", help="Also give the best this close.")] = None,
    per: options.Per = None,
    step: options.Step = None,
    skip: options.Skip = 0,
    work: options.Work = None,
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="A new folder.")] = Path("sweep"),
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
    from tracemerge.api import sweep as api
    from tracemerge.recorder.program import exit_like
    from tracemerge.report.study import compare as writer
    from tracemerge.report.text import terminal

    folder = resume or restore or output
    if resume or restore:
        sources = [context.get_parameter_source(name) for name in context.params if name != "command"]
        if command or sum(bool(source) and source.name == "COMMANDLINE" for source in sources) > 1:  # type: ignore[union-attr]
            raise TracemergeError("--resume and --restore take everything from the sweep's record. Give one alone.")
        if restore:
            return api.restore(folder, say)
        outcome = api.resume(folder, say)
    else:
        first, *second = _settings(clock, power_cap, vary or [], env or [])
        plan = SweepPlan(
            list(command or ()),
            *first,
            rounds=rounds,
            warm_up=warm_up,
            cool_down_s=cool_down,
            seed=seed,
            devices=list(device or ()),
            launcher=_words("--launcher", launcher),
            set_command=_words("--set", set_command),
            get_command=_words("--get", get_command),
            reset_command=_words("--reset", reset_command),
            region=region,
            max_slowdown=max_slowdown,
            per=per,
            step=step,
            skip=skip,
            work=options.pairs("--work", work, "UNIT=N"),
        )
        for name, values, through in second:
            plan = replace(plan, second_name=name, second_values=values, second_through=through)
        outcome = api.start(plan, folder, say)
    if outcome.signal:
        say("Stopped." + f" Go on with: tracemerge sweep --resume {shlex.quote(str(folder))}" * folder.exists())
        exit_like(-outcome.signal)
    with progress() as shown:
        found, pages = api.compared(outcome.record, folder, shown)
    show(terminal.Screen(writer.sections(found)), terminal.plain(f"\nWrote {pages / 'compare.html'}, and its plots."))
    sys.exit(bool(outcome.record.left_out()))


def _settings(clock: str | None, cap: str | None, vary: list[str], env: list[str]) -> list[tuple[str, list[str], str]]:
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


def _words(option: str, line: str) -> list[str]:
    """Split a command into words before any value goes in. No shell sees it, so a value stays one plain word."""
    try:
        return shlex.split(line)
    except ValueError as problem:
        raise TracemergeError(f"{option} cannot be split into words: {problem}. Check its quotes.") from None
