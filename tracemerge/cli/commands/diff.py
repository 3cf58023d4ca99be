from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from tracemerge.cli import options
from tracemerge.cli.console import progress, say, show, wrote_paper
from tracemerge.model.errors import TracemergeError

GATE_FAILED = 3  # 1 and 2 mean that diff itself failed


def diff(
    a: Annotated[str, Argument(help="Before: a result, a recording, a folder of runs, or a quoted pattern.")],
    b: Annotated[str | None, Argument(help="After. Leave it out to check A alone against --budget.")] = None,
    output: Annotated[Path | None, Option("-o", "--output", help="Write HTML, Markdown, JSON and CSV here.")] = None,
    paper: options.Paper = None,
    top: Annotated[int, Option(min=1, help="Rows of each table.")] = 15,
    as_markdown: Annotated[bool, Option("--markdown", help="Print Markdown.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    fail_above: Annotated[
        float | None, Option(metavar="PERCENT", help="Exit with 3 if the total is more, by over this much.")
    ] = None,
    budget: Annotated[
        float | None, Option(metavar="JOULES", help="Exit with 3 if B uses more than this for a unit, or else a run.")
    ] = None,
    per: options.Per = None,
    step: options.Step = None,
    skip: options.Skip = 0,
    work: options.Work = None,
) -> None:
    """Say whether a change saved energy, in total and for each region and kernel.

    \b
    Example:
      tracemerge diff before/ after/ --fail-above 2
      tracemerge diff before/ after/ --per step --budget 120
    """
    if b is None and (budget is None or fail_above is not None or output or paper or as_markdown or as_json):
        raise TracemergeError("diff takes two sides. One alone can only be checked against --budget.")
    from tracemerge.api.diff import diff as difference
    from tracemerge.report.study import diff as writer
    from tracemerge.report.text import markdown, terminal
    from tracemerge.study import gate
    from tracemerge.text import printable

    gate.check_limits(fail_above, budget)
    amounts = options.pairs("--work", work, "UNIT=N")
    with progress() as shown:
        found = difference(
            a,
            a if b is None else b,
            per=per,
            step=step,
            skip=skip,
            work=amounts,
            output=output,
            paper=paper,
            progress=shown,
        )
    if as_json:
        print(writer.as_json(found), end="")
    elif as_markdown:
        show(markdown.of(writer.sections(found, top)))
    elif b is not None:
        show(terminal.Screen(writer.sections(found, top)))
    wrote_paper(paper)
    outcomes = list(gate.outcomes(found, fail_above, budget))
    for outcome in outcomes:
        say(printable(outcome.message))
    raise Exit(0 if all(outcome.passes for outcome in outcomes) else GATE_FAILED)
