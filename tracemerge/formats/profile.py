"""A device's measured sensor response: saved by `tracemerge calibrate`, and carried in each recording."""

import json
import math
import os
import re
from pathlib import Path
from typing import Any

from tracemerge.formats.atomic import replacing
from tracemerge.model.errors import TracemergeError

FORMAT = 1
RESPONSE_FIELDS = ("delay_s", "lag_s", "window_s", "delay_sd_s", "shape_sd")


def path(device: str) -> Path:
    """Return where this user keeps the profile of the device with this id."""
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")  # noqa: PTH111 (HOME may be unset)
    name = re.sub(r"[^\w.-]", "_", device)
    return Path(config, "tracemerge", "profiles", f"{name}.json")


def load(device: str) -> dict[str, Any] | None:
    """Read a device's profile. None if it was never calibrated."""
    file = path(device)
    try:
        profile: dict[str, Any] = json.loads(file.read_bytes())
        responses(profile)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    except (OSError, ValueError) as problem:
        raise TracemergeError(
            f"The sensor profile {file} cannot be used: {problem}. Delete it, or run `tracemerge calibrate` again."
        ) from None
    return profile


def save(device: str, profile: dict[str, Any]) -> Path:
    file = path(device)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as partial:
            partial.write_text(json.dumps({"format": FORMAT, "device": device, **profile}, indent=1), encoding="utf-8")
    except OSError as problem:
        raise TracemergeError(
            f"Cannot write {file}: {problem.strerror}. Make room, or set XDG_CONFIG_HOME to another folder."
        ) from None
    return file


def responses(profile: Any) -> dict[str, dict[str, float]]:
    """Return each signal's response, as Sensor.profile holds them. Raises ValueError if the profile is not sound."""
    try:
        if profile["format"] > FORMAT:
            raise ValueError(f"it has format {profile['format']}, and this version reads up to {FORMAT}")
        found = {
            signal: {name: float(fields[name]) for name in RESPONSE_FIELDS if name in fields}
            for signal, fields in profile["signals"].items()
        }
    except (KeyError, TypeError, AttributeError):
        raise ValueError("it lacks `format` or `signals`") from None
    for fields in found.values():
        for name, value in fields.items():
            if not math.isfinite(value) or (value < 0 and name != "delay_s"):
                raise ValueError(f"{name} is {value}")
    return found
