"""Loop functions in turn on the GPU, and mark each turn for the recorder. `paired` says what they cost."""

import math
import random
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tracemerge.model.errors import TracemergeError
from tracemerge.recorder.markers.regions import region

Call = Callable[[], object]
FUNCTION, ROUND = "function ", "round "  # with their numbers, these name the regions that count
_FLUSH_BYTES = 256 << 20  # twice the largest L2 cache
_TIMED_S = 0.03
_BURST_S, _BURST_CALLS = 4e-3, 4  # a loop this short does not fill the GPU's queue, which would hold the host up
_HOST_BOUND = 0.8  # the share of a call's time on the host from which the GPU runs out of work; judgement


@dataclass(frozen=True)
class Schedule:
    """Each function has one turn in each round. A turn first lets what ran before it fade, and then counts."""

    rounds: int
    settle_s: float
    counted_s: float


class Pace(NamedTuple):
    """The seconds of one call in a loop, and the share of them in which the host was still launching."""

    call_s: float
    host_share: float

    @property
    def is_host_bound(self) -> bool:
        return self.host_share > _HOST_BOUND

    def calls_in(self, seconds: float) -> int:
        return math.ceil(seconds / self.call_s)


def framework_wait() -> Call | None:
    """Find the function that waits for the GPU in PyTorch or CuPy, if the program uses one of them."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and torch.cuda.is_initialized():
        used = [gpu for gpu in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(gpu)]
        return lambda: [torch.cuda.synchronize(gpu) for gpu in used or [torch.cuda.current_device()]]
    return cupy.cuda.runtime.deviceSynchronize if cupy else None


def framework_flush() -> Call:
    """Make a function that empties the current GPU's L2 cache. It only reads, so it leaves nothing to write back."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and torch.cuda.is_initialized():
        filler = torch.ones(_FLUSH_BYTES // 4, dtype=torch.float32, device="cuda")
    elif cupy:
        filler = cupy.ones(_FLUSH_BYTES // 4, dtype=cupy.float32)
    else:
        raise TracemergeError("flush_l2=True needs PyTorch or CuPy in use. Pass a function that flushes the cache.")
    flush: Call = filler.sum
    return flush


def after(flush: Call, function: Call) -> Call:
    """Make a function that flushes, and then calls."""
    return lambda: (flush(), function())


def find_pace(function: Call, wait: Call) -> Pace:
    """Time a loop that is doubled until it is long enough."""
    calls, host_share = 1, None
    while True:
        wait()
        began = time.perf_counter()
        _loop(function, calls)
        launching_s = time.perf_counter() - began
        wait()
        took_s = time.perf_counter() - began
        if took_s >= _TIMED_S:
            return Pace(took_s / calls, host_share or launching_s / took_s)
        if host_share is None and took_s >= _BURST_S and calls >= _BURST_CALLS:
            host_share = launching_s / took_s
        calls *= 2


def _loop(function: Call, calls: int) -> None:
    for _ in range(calls):
        function()


def duration_s(schedule: Schedule, paces: Sequence[Pace]) -> float:
    """Estimate how long `take_turns` takes."""
    settles = schedule.rounds if len(paces) > 1 else 1
    return sum(
        pace.call_s * (settles * pace.calls_in(schedule.settle_s) + schedule.rounds * pace.calls_in(schedule.counted_s))
        for pace in paces
    )


def take_turns(functions: Sequence[Call], paces: Sequence[Pace], schedule: Schedule, wait: Call | None) -> None:
    """Run the rounds. Every other one reverses the order, so that a steady drift cancels.

    The order is otherwise random, so that no function keeps step with the power cap's controller.
    """
    order = list(range(len(functions)))
    for number in range(schedule.rounds):
        order = order[::-1] if number % 2 else random.SystemRandom().sample(order, len(order))
        for at in order:
            if len(functions) > 1 or number == 0:
                with region(f"settling {at}", wait):  # as a region, its power is not mistaken for idle
                    _loop(functions[at], paces[at].calls_in(schedule.settle_s))
            with region(f"{FUNCTION}{at}", wait), region(f"{ROUND}{number}", wait):
                _loop(functions[at], paces[at].calls_in(schedule.counted_s))
