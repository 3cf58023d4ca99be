"""What a report says of the replay that a merge used."""

from tracemerge import text
from tracemerge.model.result import Result


def resolved(result: Result) -> str:
    """Say how much of the kernels' energy it takes the replay to resolve."""
    kernels = result.kernels
    share = kernels.energy_j[kernels.resolved_by == "replay"].sum() / kernels.energy_j.sum()
    return f"Replay resolves {share:.0%} of the kernels' energy."


def closure(result: Result) -> str:
    """Set the replayed kernels' sum beside the measured energy. Empty if no replay was used."""
    replayed_j, measured_j = result.sensors[["replayed_j", "replayed_measured_j"]].astype(float).sum()
    if not measured_j > 0:
        return ""
    return (
        f"{resolved(result)} Closure: before any scaling, its kernels add up to "
        f"{text.rounded(replayed_j)} J, and the run measured {text.rounded(measured_j)} J for them "
        f"({replayed_j / measured_j - 1:+.1%})."
    )
