"""Runs of any length with exact truth: one simulated round, repeated with new noise, and written as it is made."""

import json
import struct
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from tests.support.files import EPOCH_NS, PID, Nsys, ns, uuid
from tests.support.serving import Server, serve
from tests.support.simulation import LEAD_S, STEP_S, Run, simulate
from tracemerge.formats import journal, marks

# The recorder's other signals, with their readings a second and their values.
STATE = {
    "temperature": (4, 60),
    "core_clock": (4, 1.98e9),
    "throttle_reasons": (4, 0),
    "utilization": (4, 0.9),
    "memory_utilization": (4, 0.5),
    "memory_clock": (1, 2.6e9),
    "power_limit": (1, 700),
}
PHASES = {"load": (0.1, 40), "forward": (0.3, 380), "backward": (0.6, 520)}  # shares of a step, and watts above idle
_READING = [("time", "<i8"), ("series", "<u8"), ("value", "<f8")]


def training(round_s=60, step_s=1.0, seed=0):
    """A round of steps, each of PHASES with lengths that vary."""
    rng, rows, now = np.random.default_rng(seed), [], 0.2
    while now < round_s - 0.2 - 1.3 * step_s:
        for name, (share, watts) in PHASES.items():
            end = round(now + share * step_s * rng.uniform(0.7, 1.3), 4)
            rows.append((name, now, end, watts, 0))
            now = end
    return simulate(rows, round_s, rng)


@dataclass
class LongRun:
    """`rounds` times the readings (`times`, `watts`) of `round_s` seconds, on each GPU.

    `spoil(signal, seconds, values)` may return other seconds and values for a round's readings. The wall clock is
    `ahead(seconds)` ahead of the steady ones.
    """

    times: np.ndarray
    watts: np.ndarray
    round_s: int
    rounds: int
    gpus: int = 1
    spoil: object = None
    ahead: object = np.zeros_like
    epoch_ns: int = EPOCH_NS
    tags: dict = field(default_factory=dict)

    @property
    def seconds(self):
        return self.rounds * self.round_s

    def wall_ns(self, seconds):
        seconds = np.asarray(seconds, float)
        return self.epoch_ns + ns(seconds) + ns(np.atleast_1d(self.ahead(seconds))).reshape(seconds.shape)

    def journal(self, path="power.parquet"):
        """Write a finished journal, with two frames a second as the recorder does."""
        path, rng = Path(path), np.random.default_rng(0)
        journal.marks_folder(path).mkdir(exist_ok=True)
        with path.open("wb") as file:
            file.write(journal.HEAD + self._frame(0, self._notes()))
            for number in range(self.rounds):
                seconds, rows = self._round(number * self.round_s, rng)
                ends = number * self.round_s + np.arange(1, 2 * self.round_s + 1) / 2
                frames = np.split(rows, np.searchsorted(seconds, ends[:-1]))
                file.writelines(self._frame(end, {}, own) for end, own in zip(ends, frames, strict=True))
        return path

    def _signals(self):
        return ["power_sample", "power_instant", "energy", *STATE]

    def _notes(self):
        ids = [uuid(gpu) for gpu in range(self.gpus)]
        gpu = {"vendor": "nvidia", "name": "NVIDIA H100"}
        start_ns, end_ns = self.wall_ns([0.1, self.seconds - 0.1]).tolist()
        return {
            "host": "node0",
            "ended": True,
            "tags": self.tags,
            "devices": {
                name: gpu | {"id": name, "index": number, "pci_bus_id": f"0000:{number + 1:02x}:00.0"}
                for number, name in enumerate(ids)
            },
            "sensors": {name: {"id": name, "kind": "gpu", "devices": [name], "inside": None} for name in ids},
            "series": dict(enumerate([name, signal] for name in ids for signal in self._signals())),
            "runs": {"1": {"number": 1, "start_ns": start_ns, "end_ns": end_ns, "exit_code": 0}},
        }

    def _round(self, since_s, rng):
        """Give one round's readings of all GPUs in order, and their seconds."""
        within = (self.times >= 0) & (self.times < self.round_s)
        times, watts = self.times[within], self.watts[within]
        joules = np.cumsum(watts) * self.round_s / len(watts)
        polls, parts = np.arange(4 * self.round_s) / 4, []
        for _ in range(self.gpus):
            series = {
                "power_sample": (times, (watts + rng.normal(0, 5, len(watts))).round(3)),
                "power_instant": (polls, np.interp(polls, times, watts + rng.normal(0, 5, len(watts))).round(3)),
                "energy": (times[::50], (1e6 + joules[-1] * since_s / self.round_s + joules[::50]).round(3)),
            }
            for signal, (rate, value) in STATE.items():
                series[signal] = polls[:: 4 // rate], np.full(rate * self.round_s, float(value))
            for signal in self._signals():
                seconds, values = series[signal][0] + since_s, series[signal][1]
                seconds, values = self.spoil(signal, seconds, values) if self.spoil else (seconds, values)
                parts.append((seconds, np.full(len(seconds), len(parts)), values))
        seconds, series, values = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(seconds, kind="stable")
        return seconds[order], np.rec.fromarrays([self.wall_ns(seconds), series, values], _READING)[order]

    def _frame(self, seconds, notes, rows=b""):
        steady = dict.fromkeys(("monotonic", "monotonic_raw", "boottime"), 10**12 + ns(float(seconds)))
        noted = json.dumps(notes | {"clock": {"realtime": int(self.wall_ns(seconds)), **steady}}).encode()
        body = noted + bytes(rows)
        return struct.pack("<4sIII", b"\xf5TMJ", len(noted), len(body) - len(noted), zlib.crc32(body)) + body


@dataclass
class LongTraining(LongRun):
    """A long run of `training`."""

    run: Run = None

    def joules(self, since_s, until_s):
        """The true energy of one GPU."""
        first = round(LEAD_S / STEP_S)
        so_far = np.append(0, np.cumsum(self.run.true_w[first : first + round(self.round_s / STEP_S)])) * STEP_S
        whole, rest = np.divmod([since_s, until_s], self.round_s)
        return float(np.diff(whole * so_far[-1] + np.interp(rest, np.arange(len(so_far)) * STEP_S, so_far))[0])

    def mark(self, path="power.parquet", rounds=None):
        """Give the journal a marker for each phase in these rounds, by default all."""
        kernels, folder = self.run.kernels, journal.marks_folder(Path(path))
        names, distinct = pd.factorize(kernels.name)
        (folder / "a.names").write_text("".join(f"{name}\0" for name in distinct))
        with (folder / "a.spans").open("wb") as file:
            file.write(marks.HEADER.pack(marks.MAGIC, marks.FORMAT, PID, b"", 0, 0))
            for number in rounds or range(self.rounds):
                spans = np.zeros(len(kernels), "i8,i8,u4,u4,u1,u1,u1,u1,u4")
                spans["f0"], spans["f1"] = self.wall_ns(number * self.round_s + kernels[["start", "end"]].to_numpy().T)
                spans["f2"], spans["f3"], spans["f4"] = PID, names, marks.REGION
                file.write(spans.tobytes())

    def trace(self, number, path="run.sqlite", **options):
        """Write the trace of one round on the first GPU."""
        trace = Nsys(self.round_s, **{"epoch_ns": int(self.wall_ns(number * self.round_s))} | options)
        for kernel in self.run.kernels.itertuples():
            trace.range(f"do_{kernel.name}", kernel.start, kernel.start + 2e-6)
            trace.kernel(kernel.name, kernel.start, kernel.end)
        return trace.write(path)


def long_training(rounds, round_s=60, step_s=1.0, **options):
    run = training(round_s, step_s)
    return LongTraining(run.times, run.readings, round_s, rounds, run=run, **options)


def long_serving(rounds, round_s=60, rate=1.0, path="requests.csv", **options):
    """Write a server's log. Return its run, and each request's true energy on one GPU in a round."""
    served = serve(Server(2048), round_s - 8, rate=rate, noise_w=0, drift=0)
    times, watts = served.readings[0, "power_sample"]
    later = np.arange(times[-1] + 0.02, round_s, 0.02)
    with Path(path).open("w") as file:
        for number in range(rounds):
            log = served.log(EPOCH_NS / 1e9 + number * round_s)
            log.to_csv(file, index=False, header=not number, float_format="%.6f")
    run = LongRun(np.append(times, later), np.pad(watts, (0, len(later)), "edge"), round_s, rounds, **options)
    return run, served.energy_j.to_numpy()
