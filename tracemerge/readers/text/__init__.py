"""Text formats."""

READERS = ()
