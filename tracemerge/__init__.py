"""Which kernels and code regions used your GPUs' energy, and how sure that is."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tracemerge.api.compare import compare as compare
    from tracemerge.api.diff import DifferenceReport as DifferenceReport
    from tracemerge.api.diff import diff as diff
    from tracemerge.api.measure import Measurement as Measurement
    from tracemerge.api.measure import Measurements as Measurements
    from tracemerge.api.measure import measure as measure
    from tracemerge.api.merge import merge as merge
    from tracemerge.api.record import Recording as Recording
    from tracemerge.api.record import record as record
    from tracemerge.api.record_command import RecordedCommand as RecordedCommand
    from tracemerge.api.record_command import record_command as record_command
    from tracemerge.api.report import Report as Report
    from tracemerge.api.report import load as load
    from tracemerge.api.whatif import Prediction as Prediction
    from tracemerge.api.whatif import whatif as whatif
    from tracemerge.model.comparison import Comparison as Comparison
    from tracemerge.model.errors import Caveat as Caveat
    from tracemerge.model.errors import TracemergeError as TracemergeError
    from tracemerge.recorder.markers.regions import region as region

__version__ = "0.2.0"

# Public name -> its module. Loaded on first use, since programs import this package only to mark regions.
_PUBLIC = {
    "Caveat": "model.errors",
    "Comparison": "model.comparison",
    "DifferenceReport": "api.diff",
    "Measurement": "api.measure",
    "Measurements": "api.measure",
    "Prediction": "api.whatif",
    "RecordedCommand": "api.record_command",
    "Recording": "api.record",
    "Report": "api.report",
    "TracemergeError": "model.errors",
    "compare": "api.compare",
    "diff": "api.diff",
    "load": "api.report",
    "measure": "api.measure",
    "merge": "api.merge",
    "record": "api.record",
    "record_command": "api.record_command",
    "region": "recorder.markers.regions",
    "whatif": "api.whatif",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_PUBLIC[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_PUBLIC})
