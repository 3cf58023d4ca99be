"""Test the injected library by itself: a program on the stand-in GPU that does as it is told, and no supervisor."""

import functools
import hashlib
import os
import struct
import subprocess
import sys
import time
from pathlib import Path

from tests.support import STRICT_C, environment
from tests.support.replay import CACHE, LIBRARY_SOURCES
from tracemerge.replay.estimate.plan import COMMUNICATION
from tracemerge.replay.inject.protocol import Listener, Order

_PROGRAM = """
import ctypes, os, sys
from cuda_driver import *
start()
for line in sys.stdin:
    print(repr(eval(line)), flush=True)
"""
# While FAIL_ALLOCATION is set, it counts the library's allocations down, and the one at which it is 0 fails.
_FAILING_ALLOCATOR = """
#include <stdio.h>
#include <stdlib.h>
void *__real_calloc(size_t, size_t), *__real_realloc(void *, size_t), *__real_tsearch(void *, void *, void *);
static int fails(void) {
    static _Atomic int made;
    return getenv("FAIL_ALLOCATION") && made++ == atoi(getenv("FAIL_ALLOCATION"));
}
void *__wrap_calloc(size_t count, size_t bytes) { return fails() ? NULL : __real_calloc(count, bytes); }
void *__wrap_realloc(void *old, size_t bytes) { return fails() ? NULL : __real_realloc(old, bytes); }
void *__wrap_tsearch(void *key, void *root, void *by) { return fails() ? NULL : __real_tsearch(key, root, by); }
"""


@functools.cache
def sanitized_library():
    """The library with warnings as errors and with sanitizers, built once for each state of its source."""
    sources = sorted(LIBRARY_SOURCES.glob("*.[ch]"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in [*sources, Path(__file__)])).hexdigest()[:16]
    built = CACHE / f"sanitized-{digest}.so"
    if not built.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = built.with_suffix(f".{os.getpid()}")
        linking = "-shared", "-fPIC", "-pthread", "-Wl,--wrap=calloc,--wrap=realloc,--wrap=tsearch", "-o", partial
        command = ["gcc", *STRICT_C, *linking, *LIBRARY_SOURCES.glob("*.c"), "-xc", "-"]
        subprocess.run(command, input=_FAILING_ALLOCATOR, text=True, check=True)
        partial.replace(built)
    return built


def _key(data):
    value = 0xCBF29CE484222325
    for byte in data:
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return value >> 1 | 1


def kernel_key(name):
    return _key(name.encode() + struct.pack("6I", 132, 1, 1, 256, 1, 1))


def transfer_key(direction, size_bytes):
    return _key(struct.pack("=IQ", direction, size_bytes))


def changed(times, value=0):
    """What a cell holds after so many launches of a plain kernel."""
    for _ in range(times):
        value = (value * 31 + 7) % 2**64
    return value


class Program:
    """A process with the library injected, which evaluates expressions over the names of cuda_driver.py."""

    def __init__(self, gpu, socket, **variables):
        self.events, self.records = [], []
        self._listener = Listener(socket)
        variables |= {
            "CUDA_INJECTION64_PATH": str(sanitized_library()),
            "LD_PRELOAD": subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip(),
            "ASAN_OPTIONS": "detect_leaks=0",  # Python leaks
            "PYTHONPATH": str(Path(__file__).parent),
            "TRACEMERGE_REPLAY_SOCKET": str(socket),
            "TRACEMERGE_REPLAY_CUPTI": str(gpu.cuda / "libcupti.so.13"),
            "TRACEMERGE_REPLAY_RESTORE": "1",
            "TRACEMERGE_REPLAY_NEVER": COMMUNICATION,
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        command = [sys.executable, "-S", "-c", _PROGRAM]
        self._process = subprocess.Popen(command, env=environment(**gpu.env, **variables), **pipes)
        self.wait_for("opened")

    def close(self):
        self._process.kill()
        self._process.wait()
        self._listener.close()

    def __call__(self, *expressions):
        """Have the program evaluate these, and return the last one's value."""
        for expression in expressions:
            print(expression, file=self._process.stdin)
            answer = self._process.stdout.readline()
            assert answer, f"the program ended at {expression}"
        return None if answer.startswith("<") else eval(answer)

    def take(self, *kinds, timeout_s=0):
        """Remove and return the first event of one of these kinds, if one has come."""
        for _, message in self._listener.messages(timeout_s):
            (self.events if isinstance(message, list) else self.records).append(message)
        found = next((event for event in self.events if event[0] in kinds), None)
        if found:
            self.events.remove(found)
        return found

    def wait_for(self, *kinds):
        deadline = time.monotonic() + 60
        while not (found := self.take(*kinds, timeout_s=0.05)):
            assert time.monotonic() < deadline, f"no {kinds} among {self.events}"
        return found

    def order(self, what, flags=0, before=(0, 0), skips=0):
        """Order a trial of a kernel's name or of a key, with bursts of three repeats, and no wait for predecessors."""
        key = kernel_key(what) if isinstance(what, str) else what
        self._listener.connections[0].send(Order(1, flags, key, *before, patience=0, skips=skips, launch_s=5e-4))

    def send(self, expression):
        """Have the program evaluate this, and do not wait for it."""
        print(expression, file=self._process.stdin)

    def trial(self, what, step, flags=0, before=(0, 0)):
        """Run `step` until the order has been served, after a survey if need be. Return the outcome and the steps."""
        steps, deadline = 0, time.monotonic() + 60
        self.order(what, flags, before)
        while time.monotonic() < deadline:
            self(step)
            steps += 1
            if event := self.take("released", "unable", timeout_s=0.01):
                if event[-1] != "surveyed":
                    return event[1] if event[0] == "unable" else event[2], steps
                self.order(what, flags, before)
        raise AssertionError(f"the order was never served: {self.events}")

    def is_passed_over(self, what, step):
        """Whether an order is still not begun after many steps."""
        self.events.clear()
        self.order(what)
        for _ in range(20):
            self(step)
            if self.take("holding", timeout_s=0.01):
                return False
        return True
