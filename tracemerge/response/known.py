"""Known responses of sensors. docs/method.md gives their sources."""

import re
from dataclasses import replace
from math import hypot, sqrt

from tracemerge.model.hardware import Device, Sensor
from tracemerge.response.filter import Response
from tracemerge.response.signal import Signal

HOPPER = Response(delay_s=4.1e-3, lag_s=13e-3, origin="measured")
_NVIDIA_REFRESH_S, _BUFFER_S = 0.1, 0.02
_SHOWS_EDGES_S = 0.01  # the longest period at which an energy counter shows the edges of calls
_FASTEST_REFRESH_S = 0.005  # readings that change more often than this are a physical meter's


def _published_response(window_s: float = 0, lag_s: float = 0) -> Response:
    return Response(4e-3, lag_s, window_s, delay_sd_s=4e-3 + window_s / 50, shape_sd=0.15, origin="published")


_LAG = replace(HOPPER, delay_sd_s=3e-3, shape_sd=0.15, origin="assumed")
_SECOND = _published_response(1.0)
_RISES = [replace(_published_response(lag_s=lag), shape_sd=0.7) for lag in (0.2, 0.8)]
# By model name, the likeliest first. Names mislead, so the fit may choose any of _NVIDIA.
_BY_MODEL = (
    (r"\bG?H[128]00|\bH20\b", HOPPER),
    (r"\bA(100|800|30)\b", _LAG),
    (r"\b[VP]100|\bP4|TITAN [VX]|GTX 10", _published_response(0.01)),
    (r"RTX|\b(T4|A10G?|A16|A40|L4|L40S?)\b", _published_response(0.1)),
    (r"\b[KM][1-9]0", _RISES[0]),
)
# NVML's plain power is a mean over 1 s on Ampere, except the A100's chip, and on Ada.
_AVERAGING = r"RTX [345]0[5-9]0|RTX A\d|\bAda\b|\b(A10G?|A16|A40|L4|L40S?)\b"
_AMD_COUNTER = Response(5e-4, delay_sd_s=2e-3, origin="published")  # it moves every millisecond
_AMD_FAST_COUNTER = replace(_AMD_COUNTER, lag_s=1e-4, delay_sd_s=1e-3, shape_sd=1.0, shows_edges=True)
_MI300A_POWER = Response(lag_s=0.0994, delay_sd_s=2e-3, origin="measured")
_AMD_LAGS = [Response(1e-3, lag, delay_sd_s=5e-3, shape_sd=0.7, origin="published") for lag in (0.02, 0.002, 0.2, 1.0)]
_NVIDIA = (_LAG, _published_response(0.01), _published_response(0.025), _published_response(0.1), _SECOND)


def candidates(sensor: Sensor, device: Device | None, signal: Signal) -> list[Response]:
    """List the responses that this signal may have, the likeliest first."""
    if signal.name in sensor.profile:
        return [_allow_for_staleness(Response(**{**sensor.profile[signal.name], "origin": "calibrated"}), signal)]
    if sensor.may_lag and signal.opens is None and signal.period_s > _FASTEST_REFRESH_S:
        return [
            Response(delay_sd_s=2e-3),
            *(_allow_for_staleness(response, signal) for response in (*_NVIDIA, *_RISES)),
        ]
    if sensor.external or sensor.kind != "gpu":
        return [Response(delay_sd_s=2e-3)]
    if device and device.vendor == "amd":
        return _amd(device.name or "", signal)
    if signal.opens is not None:  # NVML's counter moves in steps
        return [Response(_NVIDIA_REFRESH_S / 2, delay_sd_s=_NVIDIA_REFRESH_S / sqrt(12))]
    name = (device and device.name) or ""
    likeliest = next((response for pattern, response in _BY_MODEL if re.search(pattern, name)), _LAG)
    if signal.name == "power" and likeliest is HOPPER:  # the name does not say whether it is the 1 s mean
        likeliest = _LAG
    if signal.name == "power_average" or (signal.name == "power" and re.search(_AVERAGING, name)):
        likeliest = _SECOND
    possible = _NVIDIA if likeliest.origin == "measured" or signal.name == "power_average" else (*_NVIDIA, *_RISES)
    others = [other for other in possible if (other.lag_s, other.window_s) != (likeliest.lag_s, likeliest.window_s)]
    return [_allow_for_staleness(response, signal) for response in (likeliest, *others)]


def _amd(model: str, signal: Signal) -> list[Response]:
    if signal.name == "energy":
        return [_AMD_FAST_COUNTER if signal.period_s < _SHOWS_EDGES_S else _AMD_COUNTER]
    likeliest = _MI300A_POWER if "MI300A" in model else replace(_MI300A_POWER, shape_sd=0.3, origin="assumed")
    return [*_AMD_LAGS, likeliest] if re.search("MI[12]", model) else [likeliest, *_AMD_LAGS]


def _allow_for_staleness(response: Response, signal: Signal) -> Response:
    if signal.stale_s > _NVIDIA_REFRESH_S / 2:  # polled about as often as it refreshes
        return response.with_unknown_age(_NVIDIA_REFRESH_S)
    if signal.name != "power_sample" and response.lag_s == HOPPER.lag_s:  # the latest of the buffer's readings
        return response.with_unknown_age(_BUFFER_S)
    return replace(response, delay_sd_s=hypot(response.delay_sd_s, signal.stale_s / sqrt(12)))
