"""What all plots share: their size, colours, legends, labels and files. Importing this module loads matplotlib."""

import io
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any
from warnings import catch_warnings, filterwarnings

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.text import Text
from matplotlib.textpath import text_to_path

from tracemerge.model.errors import Caveat, at_level, effects
from tracemerge.report.names import NameOrPath, labels

AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # a name with dollar signs is no formula
BOUNDS_STYLE: dict[str, Any] = {"fmt": "none", "color": "black", "lw": 0.8, "capsize": 2, "capthick": 0.8}
COLUMN_IN = 3.25  # the narrowest of the usual columns, so that a paper never shrinks the text
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}, "png": {}}
FORMS = tuple(_UNDATED)
_MOST_CLAUSES = 4
# Text of the size "small" is then 7 pt.
_COLUMN_STYLE = {"font.size": 8.4, "axes.labelsize": 8, "xtick.labelsize": 7, "ytick.labelsize": 7}
_COLUMN_STYLE |= {"lines.markersize": 3.5, "axes.linewidth": 0.6, "xtick.major.width": 0.6, "ytick.major.width": 0.6}
_COLUMN_STYLE |= {"axes.formatter.useoffset": False}
# A label beside its point would seem to name the next one in a row of points.
_DIRECTIONS = ["north", "south", "northeast", "southwest", "northwest", "southeast"]


class _TrueTypeFigure(Figure):
    """Embeds TrueType fonts, whoever saves it. Publishers refuse matplotlib's default, which is Type 3."""

    def savefig(self, *arguments: Any, **keywords: Any) -> None:
        with rc_context({"pdf.fonttype": 42, "ps.fonttype": 42, "pdf.use14corefonts": False}), _quiet_about_glyphs():
            super().savefig(*arguments, **keywords)


def new_figure(width_in: float, height_in: float) -> Figure:
    """Make a figure that is unknown to pyplot."""
    return _TrueTypeFigure(figsize=(width_in, height_in), layout="constrained")


@contextmanager
def column_figure() -> Iterator[Figure]:
    """Yield a figure of a column's width, to draw and save within the block. The user's own style does not apply."""
    with matplotlib.style.context(["default", _COLUMN_STYLE]):
        yield new_figure(COLUMN_IN, 2.4)


def is_column(figure: Figure) -> bool:
    return figure.get_figwidth() <= COLUMN_IN


def set_height(figure: Figure, height_in: float) -> None:
    """Set a figure's height, besides that of any note below it."""
    lines = len(figure.get_supxlabel().splitlines())
    figure.set_figheight(height_in + 0.1 + 0.12 * lines if lines else height_in)


def remove_frame(figure: Figure) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)


def error_bars(value: pd.Series, low: pd.Series, high: pd.Series) -> Any:
    """Turn bounds into the lengths of error bars. Missing bounds get no bar."""
    return np.maximum(np.array([value - low, high - value], float), 0)


def _in_font(figure: Figure, words: str) -> str:
    """In a paper's figure, write each letter that the font lacks as its code point, and not as an empty box."""
    if words.isascii() or not is_column(figure):
        return words
    has = get_font(findfont(FontProperties())).get_char_index
    return "".join(letter if letter.isascii() or has(ord(letter)) else f"[U+{ord(letter):04X}]" for letter in words)


def spell_out(figure: Figure) -> None:
    """Replace the letters that the font lacks in all of a figure's text."""
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        ticks = [label.get_text() for label in axis.get_ticklabels()]
        if (spelled := [_in_font(figure, tick) for tick in ticks]) != ticks:
            axis.set_ticks(axis.get_ticklocs(), spelled, **AS_TEXT)
    for label in figure.findobj(Text):
        label.set_text(_in_font(figure, label.get_text()))


def fit_labels(figure: Figure, names: Iterable[NameOrPath], room_in: float) -> list[str]:
    """Label names or paths so that, as small text, they are no wider than this."""
    font, widths = FontProperties(size="small"), dict[str, float]()

    def tenths_of_points(words: str) -> int:
        for letter in set(words) - widths.keys():
            between = f"|{_in_font(figure, letter)}|"
            widths[letter] = text_to_path.get_text_width_height_descent(between, font, False)[0] - widths["|"] * 2
        return round(10 * sum(map(widths.__getitem__, words)))

    with _quiet_about_glyphs():
        widths["|"] = text_to_path.get_text_width_height_descent("||", font, False)[0] / 2
        return labels(names, int(720 * room_in), tenths_of_points)


def legend(figure: Figure, more: Sequence[Any] = ()) -> None:
    """Put the legend above the plot, where it hides nothing, with each label once and as many columns as fit."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, names = axes.get_legend_handles_labels()
        entries |= dict(zip(names, handles, strict=True))
    entries |= {handle.get_label(): handle for handle in more}
    style: dict[str, Any] = {"frameon": False, "fontsize": "small", "handlelength": 1.4, "handletextpad": 0.2}
    style |= {"columnspacing": 1.1, "borderpad": 0.1, "labelspacing": 0.35, "loc": "outside upper center"}
    # The space keeps a name such as `_step`, which matplotlib would take for a hidden one.
    names = [f" {_in_font(figure, label)}" for label in entries]
    for columns in range(min(len(entries), 5), 0, -1):
        made = figure.legend([*entries.values()], names, ncols=columns, **style)
        for entry in made.get_texts():
            entry.set(**AS_TEXT)
        with _quiet_about_glyphs():
            box = made.get_window_extent()
        if columns == 1 or box.width < 0.97 * figure.bbox.width:
            if is_column(figure):
                figure.set_figheight(figure.get_figheight() + box.height / figure.dpi)
            return
        made.remove()


def named_rows(figure: Figure, axes: Axes, names: Iterable[NameOrPath]) -> float:
    """Name the rows 0, 1 and so on from the top, and return the height of a bar.

    In a column each name stands above its row, which leaves both the whole width.
    """
    rows = list(names)
    if not is_column(figure):
        figure.set_figheight(1.3 + 0.26 * len(rows))
        axes.set_yticks(range(len(rows)), labels(rows, 48), size="small", **AS_TEXT)
        axes.set_ylim(len(rows) - 0.4, -0.6)
        return 0.8
    set_height(figure, 0.45 + 0.25 * len(rows))
    axes.set(yticks=[], ylim=(len(rows) - 0.6, -0.8))
    axes.spines["left"].set_visible(False)
    behind = {"facecolor": "white", "edgecolor": "none", "pad": 0.3}
    style = {"transform": axes.get_yaxis_transform(), "size": "small", "bbox": behind, "zorder": 1.8, **AS_TEXT}
    for at, label in enumerate(fit_labels(figure, rows, COLUMN_IN - 0.3)):
        axes.text(0, at - 0.33, label, in_layout=False, **style)
    return 0.38


def name_points(figure: Figure, names: Sequence[str], points: Any, others: Any, lines: Sequence[Any] = ()) -> None:
    """Label points in their order, each with a line to it. A label that finds no room is left out.

    It covers no other label, none of the `others`, and none of the `lines`, each of which has rows of x and y.
    """
    import textalloc

    (x, y), (other_x, other_y) = np.asarray(points, float).reshape(-1, 2).T, np.asarray(others, float).T
    if not len(x):
        return
    with _quiet_about_glyphs(), redirect_stdout(io.StringIO()):  # it prints if nothing has room
        textalloc.allocate(
            figure.axes[0],
            x,
            y,
            [_in_font(figure, name) for name in names],
            x_scatter=other_x,
            y_scatter=other_y,
            textsize=FontProperties(size="small").get_size_in_points(),
            x_lines=[line[:, 0] for line in lines],
            y_lines=[line[:, 1] for line in lines],
            margin=0.008,
            min_distance=0.06,
            direction=_DIRECTIONS,
            linecolor="#555b66",
            linewidth=0.5,
            draw_all=False,
            avoid_label_lines_overlap=True,
            avoid_crossing_label_lines=True,
            in_layout=False,
            **AS_TEXT,
        )


def add_note(figure: Figure, warnings: Sequence[Caveat]) -> None:
    """Write the gravest warnings below a figure, since it may be passed on by itself."""
    # Plots show by themselves what is not resolved.
    if clauses := effects(one for one in at_level(warnings, "warning") if not one.code.startswith("unresolved")):
        more = f"; and {len(clauses) - _MOST_CLAUSES} more" if len(clauses) > _MOST_CLAUSES else ""
        words = textwrap.fill(f"Note: {'; '.join(clauses[:_MOST_CLAUSES])}{more}.", int(18 * figure.get_figwidth()))
        figure.supxlabel(words, size=7, x=0.01, ha="left")


def save(figure: Figure, path: Path, warnings: Sequence[Caveat]) -> None:
    """Save a figure, with a note of the warnings."""
    add_note(figure, warnings)
    # SVG keeps text as text, so its viewer can show any script. In the others, what the font lacks is a box.
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, dpi=200, metadata=_UNDATED[path.suffix[1:]])


@contextmanager
def _quiet_about_glyphs() -> Iterator[None]:
    with catch_warnings():
        filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield
