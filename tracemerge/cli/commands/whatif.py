"""The command that predicts a change: whatif."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tracemerge.cli import importing, options
from tracemerge.cli.console import show


def whatif(
    folder: Annotated[Path, Argument(metavar="RESULT", help="A folder that merge wrote.", show_default=False)],
    scale: Annotated[
        list[str] | None,
        Option(metavar="NAME=FACTOR", help="A kernel, operator, region, module or family, and how much of it is left."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    total_steps: options.TotalSteps = None,
    price: options.Price = None,
    carbon: options.Carbon = None,
    pue: options.Pue = None,
) -> None:
    """Predict the energy and time that less or more of some work would save or cost.

    A factor of 0 removes the work, 0.5 halves it and 2 doubles it. Kernels and families take that many times as long.
    Operators, regions and modules run that many times as often. NAME may be a glob, and may say what it is, as in
    family:optimizer.

    \b
    Example:
      tracemerge whatif power.merged --scale matmul=0.5
      tracemerge whatif power.merged --scale Linear=0.3 --scale aten::_to_copy=0
    """
    amounts = options.numbers("--scale", options.pairs("--scale", scale, "NAME=FACTOR"))
    with importing():
        from tracemerge.api import whatif as api
        from tracemerge.formats.result import read
        from tracemerge.model.options import factors
        from tracemerge.report import prediction
        from tracemerge.report.render.text import Screen

    result = read(folder)
    given = factors(price, carbon, pue, total_steps, has_steps=len(result.steps) > 0)
    found = api.whatif(result, amounts)
    if as_json:
        print(prediction.as_json(found))
    else:
        show(Screen(prediction.describe(found, result.about.get("factors", {}) | given)))
