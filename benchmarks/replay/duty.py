"""duty.py LOAD: one or two kernels in an endless loop, so that replay's closure is its error on just those.

The loads are matrix products at the power cap, with pauses, and between additions; additions alone; products that are
bound by memory, as in decoding, with pauses; and additions of a few microseconds, which wait for the host.
"""

import sys
import time

import torch


def random(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


square, large, small = random(4096, 4096), random(2, 2**26), random(2, 2**22)
tokens, weights = random(64, 4096), random(4, 16384, 4096)


def pause(seconds):
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


LOADS = {
    "capped": lambda turn: square @ square,
    "paused": lambda turn: (square @ square, pause(4e-4)),
    "mixed": lambda turn: (square @ square, large[0] + large[1], large[0] + large[1], pause(5e-4)),
    "memory": lambda turn: large[0] + large[1],
    "decoding": lambda turn: (tokens @ weights[turn % 4].T, pause(1.5e-4)),
    "short": lambda turn: (small[0] + small[1], pause(1e-5)),
}
for turn in range(10**9):
    LOADS[sys.argv[1]](turn)
