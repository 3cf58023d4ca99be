"""Fit a GPU's readings again, with a replay as evidence, and check that the two agree."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from tracemerge.attribute.assign.energy import SensorEnergy, sensor_energy
from tracemerge.attribute.fit.classes import Load
from tracemerge.model.columns.tables import NONE
from tracemerge.model.errors import Caveat
from tracemerge.model.timeline import Timeline
from tracemerge.replay.estimate import parameters
from tracemerge.replay.match import match


def with_replay(timeline: Timeline, alone: SensorEnergy, load: Load, classes: pd.DataFrame) -> SensorEnergy:
    """Improve on `alone`, the fit of the run by itself, which also gives the measured side of the closure."""
    channel = alone.channel
    if channel.sensor.kind != "gpu" or len(channel.devices) != 1:
        message = f"Replay is not used for {channel.sensor.id}, which measures more than one GPU. Record the GPUs' own."
        return replace(alone, warnings=(Caveat("replay_unused", message, "sensor"),))
    found, warnings = match(timeline.replays, timeline.devices[channel.devices[0]], channel, load, classes)
    if not found:
        return replace(alone, warnings=tuple(warnings))
    matched = found.group != NONE
    replayed_j = found.energy_j(alone.errors.class_time)
    measured_j = max(float(alone.energy_j[matched[alone.class_id]].sum()), 1e-30)
    ((variance_j2, shared_j),) = alone.errors.of(sparse.csr_array(matched[None].astype(float)))
    closure = replayed_j / measured_j - 1
    unexplained = float(np.sqrt(max(closure**2 - (variance_j2 + shared_j**2) / measured_j**2, 0)))
    if unexplained > parameters.POOR_CLOSURE:
        message = (
            f"The kernels of {found.powers.replay.source} add up to {closure:+.0%} from what {channel.sensor.id} "
            "measured, so the bounds are wider. Replay the same program, with the same data, on an otherwise idle GPU."
        )
        warnings.append(Caveat("replay_closure", message))
    evidence = found.evidence(min(unexplained, 1))
    both = sensor_energy(channel, replace(load, evidence=evidence), alone.items, alone.induced)
    diagnostics = both.diagnostics | {"replayed_j": replayed_j, "replayed_measured_j": measured_j}
    return replace(both, diagnostics=diagnostics, run_errors=alone.errors, warnings=tuple(warnings))
