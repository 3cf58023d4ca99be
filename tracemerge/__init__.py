"""Which kernels and code regions used your GPUs' energy, and how sure that is."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tracemerge.api.compare import compare as compare
    from tracemerge.api.diff import diff as diff
    from tracemerge.api.measure import measure as measure
    from tracemerge.api.record import record as record
    from tracemerge.api.report import Report as Report
    from tracemerge.api.report import load as load
    from tracemerge.model.errors import Caveat as Caveat
    from tracemerge.model.errors import TracemergeError as TracemergeError
    from tracemerge.pipeline import merge as merge
    from tracemerge.recorder.markers.regions import region as region

__version__ = "0.1.0"

# Public name -> its module. Loaded on first use, since programs import this package only to mark regions.
_PUBLIC = {
    "Caveat": "model.errors",
    "Report": "api.report",
    "TracemergeError": "model.errors",
    "compare": "api.compare",
    "diff": "api.diff",
    "load": "api.report",
    "measure": "api.measure",
    "merge": "pipeline",
    "record": "api.record",
    "region": "recorder.markers.regions",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_PUBLIC[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_PUBLIC})
