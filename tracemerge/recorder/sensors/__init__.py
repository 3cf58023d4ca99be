"""Sensors. A family is a module with `probe(settings) -> Found`, listed in FAMILIES."""

from importlib import import_module

from tracemerge.recorder.sensors.meter import Found
from tracemerge.recorder.settings import Settings

FAMILIES = {"NVIDIA": "nvidia", "AMD": "amd", "RAPL": "rapl", "Cray": "cray"}


def probe(settings: Settings) -> list[Found]:
    found = []
    for family, module in FAMILIES.items():
        try:
            found.append(import_module(f"{__name__}.{module}").probe(settings))
        except Exception as problem:  # one vendor's fault must not cost the other sensors
            found.append(Found(family, missing=[f"Probing failed ({problem!r}). Please report this."]))
    _nest(found)
    return found


def _nest(found: list[Found]) -> None:
    """Say which sensors repeat or lie inside those of another family, so that nothing is added twice."""
    nvidia, amd, rapl, cray = (family.meters for family in found)
    node = next((meter.id for meter in cray if meter.kind == "node"), None)
    socket = next((meter.id for meter in amd if "MI300A" in meter.name and meter.kind), None)
    for meter in rapl:
        whole = next((other.id for other in cray if other.kind == meter.kind), None)
        meter.inside = meter.inside or whole or socket or node
    gpus = [meter for meter in (*nvidia, *amd) if meter.kind]
    for meter in gpus:
        meter.inside = node
    if gpus:
        # Cray does not say which GPUs an accelerator's sensor covers, and the vendor's sensor is sharper.
        for meter in cray:
            meter.kind = None if meter.kind == "gpu" else meter.kind
