"""Moved to `files`."""

from tracemerge.readers.files import newer_recordings

__all__ = ["newer_recordings"]
