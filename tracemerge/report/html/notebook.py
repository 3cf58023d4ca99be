"""Fragments of HTML for a notebook's cell."""

from collections.abc import Sequence

from tracemerge.report.html import components
from tracemerge.report.text.blocks import Section


def fragment(sections: Sequence[Section]) -> str:
    """Render lines and tables plainly, for the notebook to style."""
    return components.render("notebook.html", parts=[part for section in sections for part in section])
