"""Turn the learned prior into evidence for the fit of one sensor: the watts to expect of each class."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from tracemerge.attribute.assign.energy import SensorFit
from tracemerge.attribute.fit import parameters
from tracemerge.attribute.fit.evidence import Evidence
from tracemerge.attribute.prior.features import features, trace_variants
from tracemerge.attribute.prior.process import OFFSET, predict
from tracemerge.formats import prior as stored
from tracemerge.model.columns.tables import NONE, Floats
from tracemerge.model.gaussian import Gaussian
from tracemerge.model.prior import GpuModel, PowerPrior
from tracemerge.model.timeline import Timeline


class Expectation:
    """What a prior expects of one host's kernels. It is worked out when first asked for, and once for all GPUs."""

    def __init__(self, timeline: Timeline, activity: pd.DataFrame) -> None:
        """`activity` is from `kernel_activity`."""
        self._timeline, self._activity = timeline, activity
        self._loads: dict[str, Gaussian] = {}  # by model of GPU

    @cached_property
    def _prior(self) -> PowerPrior:
        return self._timeline.prior or stored.read(stored.SHIPPED)

    @cached_property
    def _variants(self) -> pd.DataFrame:
        return trace_variants(self._timeline, self._activity, parameters.PRIOR_VARIANTS)

    @cached_property
    def _kernels(self) -> pd.DataFrame:
        return features(self._variants).assign(kernel=pd.factorize(self._variants.name)[0])

    def evidence(self, fit: SensorFit, classes: pd.DataFrame) -> Evidence | None:
        """Give the expected watts of one sensor's classes, each of which has a row with `name`, `shape` and `sharing`.

        Two sorts of work get none. The samples each had the GPU to themselves, so they say little of work that ran
        beside other work. And a kernel whose name says nothing may do anything, unless GPU metrics show what.
        """
        is_known = ((self._kernels.operation != "other") | self._kernels.issue.notna()).to_numpy()
        variants = pd.MultiIndex.from_frame(self._variants[["name", "shape"]])
        group = variants.get_indexer(pd.MultiIndex.from_frame(classes[["name", "shape"]].astype({"name": str})))
        group[classes.sharing.to_numpy() | ~is_known[group]] = NONE
        time_s = fit.load.class_time
        if time_s[group != NONE].sum() <= parameters.PRIOR_FROM * time_s.sum():
            return None

        gpu = self._timeline.devices[fit.channel.devices[0]].name or ""
        if gpu not in self._loads:
            self._loads[gpu] = predict(self._prior, self._kernels.assign(gpu=gpu))
        loads, scale = self._loads[gpu], _scale(fit, self._prior.gpus.get(gpu))
        mean_w, size_w = loads.mean * scale.span_w + scale.offset_w, (loads.mean + OFFSET) * scale.span_w
        by_kind = scale.kind_sd**2 * (self._same("operation") + self._same("kernel")) * np.outer(size_w, size_w)
        covariance = loads.covariance * scale.span_w**2 + by_kind + scale.common_sd**2 * np.outer(mean_w, mean_w)
        return Evidence(group, Gaussian(mean_w, covariance), parameters.PRIOR_CLASS_SD * size_w)

    def _same(self, feature: str) -> Floats:
        codes = pd.factorize(self._kernels[feature])[0]
        return np.asarray(codes[:, None] == codes, float)


class _Scale(NamedTuple):
    """How loads become watts above idle in one run, and the relative errors that this adds."""

    span_w: float
    offset_w: float
    kind_sd: float  # for each operation, and again for each kernel
    common_sd: float  # for all


def _scale(fit: SensorFit, known: GpuModel | None) -> _Scale:
    """Scale to a model of GPU that the prior has met by the run's clock, and to any other by its power cap."""
    idle_w = fit.model.prior.idle_w / fit.load.devices
    if known is None:
        caps_w = fit.channel.series("power_limit")[1]
        cap_w = float(np.median(caps_w)) if len(caps_w) else fit.model.prior.peak_w
        span_w = max(cap_w / fit.load.devices - idle_w, idle_w)
        return _Scale(span_w, 0, parameters.UNMET_KIND_SD, parameters.UNMET_COMMON_SD)
    if np.isnan(clock_hz := fit.clock_hz(np.ones(len(fit.load.name), bool))):
        return _Scale(known.span_w, 0, 0, parameters.UNMET_COMMON_SD)
    factor = (clock_hz / known.clock_hz) ** parameters.CLOCK_EXPONENT
    kind_sd = parameters.CLOCK_EXPONENT_SD * abs(np.log(clock_hz / known.clock_hz))
    common_sd = float(np.hypot(parameters.PRIOR_COMMON_SD, 2 * kind_sd))
    return _Scale(known.span_w * factor, idle_w * (factor - 1), kind_sd, common_sd)
