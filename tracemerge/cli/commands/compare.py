from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tracemerge.cli import options
from tracemerge.cli.console import progress, show, wrote_paper


def compare(
    runs: Annotated[list[Path], Argument(help="Sweeps, tagged recordings or tables. Each sweep is one series.")],
    by: Annotated[
        str | None, Option(metavar="TAG[,TAG]", help="The setting. Default: the one or two tags that vary.")
    ] = None,
    region: Annotated[str | None, Option(metavar="NAME", help="Compare this region, not the whole run.")] = None,
    alpha: Annotated[float, Option(help="The exponent of energy in E^alpha t^beta.")] = 1,
    beta: Annotated[float, Option(help="The exponent of time.")] = 1,
    max_slowdown: Annotated[float | None, Option(metavar="PERCENT", help="Also give the best this close.")] = None,
    baseline: Annotated[
        str | None, Option(metavar="VALUE", help="The setting to compare with. Default: the fastest.")
    ] = None,
    per_node: Annotated[bool, Option("--per-node", help="Divide energy by the number of nodes.")] = False,
    per: options.Per = None,
    step: options.Step = None,
    skip: options.Skip = 0,
    work: options.Work = None,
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
    from tracemerge.api.compare import compare as comparison
    from tracemerge.report.study import compare as writer
    from tracemerge.report.text import terminal

    folder = output or Path(f"{runs[0].resolve().stem or 'runs'}.compared")
    with progress() as shown:
        found = comparison(*runs, **same, output=folder, progress=shown)
    if as_json:
        print(writer.as_json(found), end="")
    else:
        wrote = f"\nWrote {folder / 'compare.html'}, and its plots."
        show(terminal.Screen(writer.sections(found)), terminal.plain(wrote))
    wrote_paper(paper)
