import json
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Exit, Option

from tracemerge import text
from tracemerge.cli.console import show

_UNITS = {"power": ("W", 1), "energy": ("J", 1), "temperature": ("C", 1), "clock": ("MHz", 1e-6)}


def sensors(as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False) -> None:
    """List this host's sensors, and say why others are missing. The status is 1 if there are none.

    \b
    Example:
      tracemerge sensors
    """
    from tracemerge.recorder.sensors import list_sensors

    found = list_sensors()
    if as_json:
        print(json.dumps(found, indent=1))
    else:
        show(*_lines(found))
    raise Exit(not any(sensor["kind"] for sensor in found["sensors"]))


def _lines(found: dict[str, Any]) -> Iterator[str]:
    for sensor in found["sensors"]:
        facts = [f"{sensor['kind']} sensor" if sensor["kind"] else "not counted as a sensor"]
        facts += [f"covers {len(sensor['devices'])} GPUs"] if len(sensor["devices"]) > 1 else []
        facts += [f"inside {sensor['inside']}"] if sensor["inside"] else []
        gpu = f"GPU {sensor['index']}: {sensor['name']} at {sensor['pci_bus_id']}, " if sensor["pci_bus_id"] else ""
        yield f"{gpu}{sensor['id']} ({', '.join(facts)})"
        for signal in sensor["signals"]:
            refresh = "too steady to time"
            if signal["refresh_s"]:
                refresh = f"every {text.seconds(signal['refresh_s'])}{' or faster' if signal['at_most'] else ''}"
            yield f"  {signal['signal']:<26}{_value(signal['signal'], signal['value']):>16}  {refresh}"
        yield from (f"  {warning['level'].title()}: {warning['message']}" for warning in sensor["warnings"])
    if found["missing"]:
        yield "Missing:"
        yield from (f"  {entry['family']}: {entry['reason']}" for entry in found["missing"])


def _value(signal: str, value: float) -> str:
    if signal == "throttle_reasons":
        return hex(int(value))
    unit, scale = next((unit for word, unit in _UNITS.items() if word in signal), ("%", 100))
    return f"{value * scale:,.0f} {unit}"
