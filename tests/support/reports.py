"""What a result's report says."""

from tracemerge.report.document import Paragraph
from tracemerge.report.result import describe


def findings(result):
    return [str(block) for block in describe(result, detailed=True).blocks(Paragraph) if block.role == "finding"]
