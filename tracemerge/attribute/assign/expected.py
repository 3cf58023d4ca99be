"""Turn the learned prior into evidence for the fit of one sensor: the watts to expect of each class.

attribute/prior predicts a *load* for each *variant*, and explains both words. This module scales loads to watts.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from tracemerge.attribute.assign.energy import SensorFit
from tracemerge.attribute.fit import parameters
from tracemerge.attribute.fit.evidence import Evidence
from tracemerge.attribute.prior.features import features, trace_variants
from tracemerge.attribute.prior.process import LOAD_OFFSET, predict
from tracemerge.formats import prior as stored
from tracemerge.model.columns.tables import NONE, Floats, Ints
from tracemerge.model.gaussian import Gaussian
from tracemerge.model.prior import GpuModel, PowerPrior
from tracemerge.model.timeline import Timeline


class Expectation:
    """The learned prior's predictions for one host. They are made when first needed, once for each model of GPU."""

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
    def _features(self) -> pd.DataFrame:
        return features(self._variants).assign(kernel=pd.factorize(self._variants.name)[0])

    def evidence(self, fit: SensorFit, classes: pd.DataFrame) -> Evidence | None:
        """Give the expected watts of one sensor's classes, or None if too little of its work can be predicted.

        `classes` has each one's `name`, `shape` and `sharing`. Two sorts of work get no prediction. One is work that
        ran beside other work, since replays measure kernels alone. The other is a kernel whose name does not say what
        it does, unless GPU metrics show that.
        """
        is_known = ((self._features.operation != "other") | self._features.issue.notna()).to_numpy()
        variants = pd.MultiIndex.from_frame(self._variants[["name", "shape"]])
        group = variants.get_indexer(pd.MultiIndex.from_frame(classes[["name", "shape"]].astype({"name": str})))
        group[classes.sharing.to_numpy() | ~is_known[group]] = NONE
        time_s = fit.load.class_time
        if time_s[group != NONE].sum() <= parameters.PRIOR_FROM * time_s.sum():
            return None

        gpu = self._timeline.devices[fit.channel.devices[0]].name or ""
        if gpu not in self._loads:
            self._loads[gpu] = predict(self._prior, self._features.assign(gpu=gpu))
        return self._in_watts(group, self._loads[gpu], _scale(fit, self._prior.gpus.get(gpu)))

    def _in_watts(self, group: Ints, loads: Gaussian, scale: "_Scale") -> Evidence:
        """Scale the variants' loads to watts above idle, and add the errors of doing so."""
        mean_w = loads.mean * scale.span_w + scale.offset_w
        size_w = (loads.mean + LOAD_OFFSET) * scale.span_w  # what a variant's relative errors are relative to
        by_kind = scale.kind_sd**2 * (self._same("operation") + self._same("kernel")) * np.outer(size_w, size_w)
        covariance = loads.covariance * scale.span_w**2 + by_kind + scale.common_sd**2 * np.outer(mean_w, mean_w)
        return Evidence(group, Gaussian(mean_w, covariance), own_sd_w=parameters.PRIOR_CLASS_SD * size_w)

    def _same(self, feature: str) -> Floats:
        """Build the matrix of variants by variants that is 1 where they are equal in a feature, and else 0."""
        codes = pd.factorize(self._features[feature])[0]
        return np.asarray(codes[:, None] == codes, float)


class _Scale(NamedTuple):
    """How loads become watts above idle in one run, and the relative errors that this adds."""

    span_w: float  # watts = load × span_w + offset_w
    offset_w: float
    kind_sd: float  # an error that the variants of one operation share, and a second that those of one kernel share
    common_sd: float  # an error that all share


def _scale(fit: SensorFit, known: GpuModel | None) -> _Scale:
    """Scale by the run's clock if the prior has samples from this model of GPU (`known`), and else by its cap."""
    idle_w = fit.model.prior.idle_w / fit.load.devices
    if known is None:
        caps_w = fit.channel.series("power_limit")[1]
        cap_w = float(np.median(caps_w)) if len(caps_w) else fit.model.prior.peak_w
        span_w = max(cap_w / fit.load.devices - idle_w, idle_w)
        return _Scale(span_w, offset_w=0, kind_sd=parameters.UNMET_KIND_SD, common_sd=parameters.UNMET_COMMON_SD)
    if np.isnan(clock_hz := fit.clock_hz(np.ones(len(fit.load.name), bool))):
        return _Scale(known.span_w, offset_w=0, kind_sd=0, common_sd=parameters.UNMET_COMMON_SD)
    # The whole power follows the clock, its idle part too.
    factor = (clock_hz / known.clock_hz) ** parameters.CLOCK_EXPONENT
    kind_sd = parameters.CLOCK_EXPONENT_SD * abs(np.log(clock_hz / known.clock_hz))
    common_sd = float(np.hypot(parameters.PRIOR_COMMON_SD, 2 * kind_sd))
    return _Scale(known.span_w * factor, idle_w * (factor - 1), kind_sd, common_sd)
