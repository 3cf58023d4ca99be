"""How a sensor turns true power into readings."""

from tracemerge.attribute.response.filter import Observer, Response
from tracemerge.attribute.response.signal import Signal, sharpest
from tracemerge.attribute.response.table import candidates

__all__ = ["Observer", "Response", "Signal", "candidates", "sharpest"]
