"""Attribute one host's energy."""

from tracemerge.attribute import caveats, rollup
from tracemerge.attribute.detail import detail
from tracemerge.attribute.ledger import ledger
from tracemerge.attribute.sensors import sensors
from tracemerge.model.result import Detail, Rows
from tracemerge.model.timeline import Timeline


def attribute(timeline: Timeline) -> tuple[Rows, Detail]:
    books = ledger(timeline)
    meters, regions, kernels = (
        sensors(timeline, books),
        rollup.regions(timeline, books),
        rollup.kernels(timeline, books),
    )
    rows = Rows(
        sensors=meters,
        regions=regions,
        kernels=kernels,
        processes=rollup.processes(timeline, books),
        basis=books.basis,
        start_ns=timeline.span[0],
        end_ns=timeline.span[1],
        inputs=timeline.inputs,
        about=timeline.about,
        warnings=(*timeline.warnings, *caveats.of_host(timeline, books, meters)),
    )
    return rows, detail(timeline, books, regions, kernels)
