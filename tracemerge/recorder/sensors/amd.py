from tracemerge.recorder.sensors.meter import Found
from tracemerge.recorder.settings import Settings


def probe(settings: Settings) -> Found:
    return Found("AMD", missing=["AMD GPUs are not read yet."])
