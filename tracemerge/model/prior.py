"""The learned prior: kernels whose power replays have measured, from which that of other kernels is predicted."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd


@dataclass(frozen=True)
class GpuModel:
    """The conditions under which one model of GPU was replayed."""

    span_w: float  # its power cap above its idle power
    clock_hz: float  # its core clock during the replays' bursts, which is its highest


@dataclass(frozen=True)
class PowerPrior:
    """Measured kernels, and how far likeness in each feature means likeness in power. attribute/prior explains it.

    `samples` has a row for each kernel in each launch shape: its features, its `gpu`, its `load` and `load_sd`, and
    the numbers of its `run` and `kernel`. For privacy, it names a routine only if several programs ran it.
    """

    samples: pd.DataFrame
    gpus: Mapping[str, GpuModel]  # by name
    spreads: Mapping[str, Mapping[str, float]]  # by view and term: the term's standard deviation
    scales: Mapping[str, Mapping[str, float]]  # by view and feature: the difference over which likeness fades
