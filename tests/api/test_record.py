import os
import time

import pytest

import tracemerge
from tests.support.gpus import Gpus
from tests.support.reading import read


def test_a_block_is_recorded_with_its_regions_even_if_it_raises(monkeypatch):
    gpus = Gpus().install(monkeypatch)
    with pytest.raises(KeyError), tracemerge.record(tags={"size": 4}) as recording:
        monkeypatch.chdir(".gpus")
        with tracemerge.region("solve"):
            gpus.draw(400)
            time.sleep(0.6)
            gpus.draw(100)
        raise KeyError
    assert recording.path.read_bytes().startswith(b"PAR1")
    (span,) = read(recording.path).ranges.itertuples()
    result = tracemerge.merge(recording.path)
    assert result.regions.energy_j.item() == pytest.approx(gpus.joules(span.start_ns, span.end_ns), rel=0.02)
    assert result.about["tags"] == {"size": "4"}
    assert read(recording.path).devices[0].pids == (os.getpid(),)
