"""The class of every figure. Importing this module loads matplotlib."""

from typing import Any
from warnings import catch_warnings, filterwarnings

from matplotlib import rc_context
from matplotlib.figure import Figure


class TrueTypeFigure(Figure):
    """Embeds TrueType fonts, whoever saves it. Publishers refuse matplotlib's default, which is Type 3."""

    def savefig(self, *arguments: Any, **keywords: Any) -> None:
        with rc_context({"pdf.fonttype": 42, "ps.fonttype": 42, "pdf.use14corefonts": False}), catch_warnings():
            filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
            super().savefig(*arguments, **keywords)
