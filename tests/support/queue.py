"""An asynchronous queue of kernels on a stand-in GPU, and as much of PyTorch as `measure` calls."""

import time
from types import SimpleNamespace


class Queue:
    """Launches return at once, and the stand-in GPU works through them in order."""

    def __init__(self, gpus):
        self.gpus, self._busy_until, self._watts = gpus, 0, gpus.watts

    def launch(self, seconds, watts):
        start = max(self._busy_until, time.time())
        self._draw(watts, start)
        self._busy_until = start + seconds

    def wait(self):
        self._draw(self.gpus.watts, self._busy_until)
        time.sleep(max(self._busy_until - time.time(), 0))

    def _draw(self, watts, at):
        if watts != self._watts:
            self.gpus.draw(watts, at=at)
        self._watts = watts

    def as_torch(self, flush):
        """A module whose `cuda.synchronize` waits for this queue, and whose large sum is the kernel `flush`."""
        cuda = SimpleNamespace(
            is_initialized=lambda: True,
            device_count=lambda: 1,
            memory_reserved=lambda gpu: 1,
            synchronize=lambda gpu: self.wait(),
        )
        filler = SimpleNamespace(sum=lambda: self.launch(*flush))
        return SimpleNamespace(Tensor=Queue, float32=None, cuda=cuda, ones=lambda *shape, **options: filler)
