import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tracemerge.cli import options
from tracemerge.cli.console import show, wrote_paper


def report(
    folder: Annotated[Path, Argument(help="A folder that merge wrote.", show_default=False)],
    top: Annotated[int, Option(min=1, metavar="N", help="Regions and kernels to show.")] = 12,
    depth: Annotated[int, Option(min=1, metavar="N", help="Levels of regions to show.")] = 4,
    match: Annotated[str | None, Option(metavar="TEXT", help="Show only names that hold this, in any case.")] = None,
    markdown: Annotated[bool, Option("--markdown", help="Print Markdown.")] = False,
    plots: Annotated[
        list[str] | None, Option(metavar="svg|pdf|png", help="Also save the plots so, in FOLDER/plots.")
    ] = None,
    paper: options.Paper = None,
    price: options.Price = None,
    carbon: options.Carbon = None,
    pue: options.Pue = None,
) -> None:
    """Print a saved result again, or save its plots.

    \b
    Example:
      tracemerge report power.merged --top 30 --match gemm
      tracemerge report power.merged --paper figures/
    """
    from tracemerge.api.report import as_report, load, with_factors
    from tracemerge.formats.result import PLOTS
    from tracemerge.model.options import factors
    from tracemerge.report.text import terminal

    result = as_report(with_factors(load(folder), factors(price, carbon, pue)), folder)
    saved = [path for form in plots or () for path in result.save_plots(folder / PLOTS, form.lower())]
    if paper:
        result.save_paper(paper, top)
    show(result.markdown(top, depth, match).rstrip() if markdown else terminal.render(result, top, depth, match))
    if saved:
        print(f"Wrote {', '.join(path.name for path in saved)} to {saved[0].parent}", file=sys.stderr)
    wrote_paper(paper)
