"""What a result's report says."""

from tracemerge.report.document import Paragraph
from tracemerge.report.result import describe


def findings(result):
    return [str(block) for block in describe(result).blocks(Paragraph) if block.role == "finding"]
