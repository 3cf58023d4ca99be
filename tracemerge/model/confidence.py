"""What bounds mean, wherever they are made or shown."""

from typing import Any

Z95 = 1.96
FLOOR = 0.01  # what the model leaves out is worth at least this, as a fraction; judgement
RESOLVED = 0.10  # the widest half-width of a resolved figure; judgement


def is_resolved(value: Any, low: Any, high: Any) -> Any:
    """Say whether figures, single or in arrays, are known well enough to rank by. A missing one is not."""
    return (high - low) / 2 <= RESOLVED * value
