"""The power cap's controller, which lowers the clock, and with it the voltage, until the mean power is at the cap.

A lower clock makes work take longer as far as the clock bounds it, and makes every kernel cheaper. So at the cap, what
one kernel does not draw is spent by the others, and a change saves joules only as it saves time.

The controller is taken to act once in each *spell*, which is about `parameters.CONTROL_S` of the run.
"""

from dataclasses import dataclass

import numpy as np

from tracemerge.model.columns.tables import Floats
from tracemerge.savings import parameters

_NEWTON_STEPS = 5


@dataclass(frozen=True)
class Load:
    """What the GPU is asked to do in each spell, at the traced clock."""

    time_s: Floats
    clocked_s: Floats  # the part of that which takes longer at a lower clock
    excess_j: Floats  # above idle


@dataclass(frozen=True)
class Controller:
    """What limits the clock in each spell."""

    idle_w: Floats
    held_w: Floats  # the mean power that it allows; infinite with no cap
    headroom: Floats  # the highest clock that it may choose, as a ratio to the traced clock

    def settle(self, load: Load) -> tuple[Floats, Floats]:
        """Give each spell's energy and time at the highest clock at which its mean power is allowed."""
        exponent, capped = parameters.ENERGY_EXPONENT, np.isfinite(self.held_w) & (load.excess_j > 0)
        clock = np.where(np.isfinite(self.held_w), self.headroom, 1)  # as a ratio to the traced clock
        excess_j, time_s, clocked_s = load.excess_j[capped], load.time_s[capped], load.clocked_s[capped]
        allowed_w, guess = np.maximum(self.held_w - self.idle_w, 1e-9)[capped], clock[capped]
        for _ in range(_NEWTON_STEPS):  # solve power = allowed, in logarithms, where it is nearly linear
            slowed_s = np.maximum(time_s + clocked_s * (1 / guess - 1), 1e-12)
            surplus = np.log(excess_j * guess**exponent / slowed_s / allowed_w)
            guess = np.clip(
                guess * np.exp(-surplus / (exponent + clocked_s / guess / slowed_s)),
                parameters.SLOWEST,
                self.headroom[capped],
            )
        clock[capped] = guess
        time_s = load.time_s + load.clocked_s * (1 / clock - 1)
        return load.excess_j * clock**exponent + self.idle_w * time_s, time_s


def controller(traced: Load, idle_w: Floats, cap_w: Floats, clock_share: Floats) -> Controller:
    """Infer the controller from the trace. `clock_share` is each spell's clock over the top one, or NaN.

    Near the cap, a lowered clock is the controller's doing: the power that was seen is then the most that it allows,
    and the clock may rise again. Far below the cap, a low clock has another cause, and stays as it is.
    """
    power_w = idle_w + traced.excess_j / np.maximum(traced.time_s, 1e-12)
    is_near = power_w >= parameters.NEAR_CAP * cap_w
    headroom = np.where(is_near, np.maximum(1 / np.nan_to_num(clock_share, nan=0.9).clip(0.1), 1), 1)
    # If a GPU ran above its stated cap on average, its real cap is higher.
    mean_w = np.average(power_w[is_near], weights=traced.time_s[is_near] + 1e-12) if is_near.any() else 0
    held_share = max(mean_w / np.mean(cap_w[is_near]), parameters.HELD) if is_near.any() else parameters.HELD
    held_w = np.where(is_near & (clock_share < 0.95), power_w, held_share * cap_w)
    return Controller(idle_w, np.where(np.isnan(cap_w), np.inf, held_w), headroom)


def clock_bound(operation: np.ndarray, duration_s: Floats, clock_share: Floats) -> Floats:
    """Estimate how much of each piece of work's time follows the clock, given its kind as attribute.kinds names it."""
    at_top = np.nan_to_num(clock_share, nan=1)
    tensor = np.interp(at_top, parameters.TENSOR_CLOCKS, (parameters.COMPUTE_BOUND, parameters.TENSOR_AT_TOP))
    share = np.select(
        [
            np.isin(operation, ("host_copy", "communication")),
            operation == "tensor_product",
            np.isin(operation, ("plain_product", "attention", "factorisation")),
            np.isin(operation, ("other", "fft", "sort", "random", "depthwise_convolution")),
        ],
        [0, tensor, parameters.COMPUTE_BOUND, parameters.UNKNOWN_BOUND],
        parameters.MEMORY_BOUND,
    )
    latency = np.minimum(parameters.BRIEF_S / np.maximum(duration_s, 1e-12), 1)
    return np.asarray(share + np.maximum(parameters.COMPUTE_BOUND - share, 0) * latency)
