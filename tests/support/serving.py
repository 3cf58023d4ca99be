"""An inference server, simulated step by step with none of the product's code, so that each request's energy is exact.

A step with both prompts and decodes gives the decodes what it would have cost without the prompts, in equal parts.
The prompts divide the rest by their tokens.
"""

import json
from collections import deque
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from tests.support.files import EPOCH_NS, write_recording
from tests.support.simulation import IDLE_W, simulate

TIMES = ["start_s", "first_token_s", "end_s"]  # a log's columns


@dataclass(frozen=True)
class Server:
    """`budget` is the tokens in a step, which cuts prompts into chunks. Without it, they run whole and alone."""

    budget: int | None = None
    slots: int = 256  # further requests queue
    gpus: int = 1  # that run every step together
    replicas: int = 1  # that take the requests in turn
    cached: float = 0  # the share of requests whose prompt is nearly all in the prefix cache
    jitter_s: float = 0.0005  # how late a token reaches the client, on average
    cap_w: float = np.inf  # at which prompts take longer and draw less
    slowness: float = 1  # of every step, as for a larger model
    prompt_w: float = 620  # above idle. Decode draws 300 to 420

    def step(self, prompt, batch, context, rng):
        """A step's seconds and joules above idle, and the same without its prompts."""
        plain_s = 0.0065 + 3e-5 * batch + 4e-8 * context
        plain_j = plain_s * (300 + 120 * batch / (batch + 30))
        extra_s = max(3e-5 * prompt + 1e-9 * prompt**2 - 0.004, 4e-6 * prompt)
        extra_j = extra_s * self.prompt_w
        extra_s = max(extra_s, extra_j / (self.cap_w - IDLE_W))
        return (
            np.array([plain_s + extra_s, plain_j + extra_j, plain_s, plain_j]) * self.slowness * rng.lognormal(0, 0.03)
        )


def write_log(rows, path="requests.csv", digits=6):
    rows.to_csv(path, index=False, float_format=f"%.{digits}f")
    return path


@dataclass
class Served:
    requests: pd.DataFrame  # start, queue, prompt, output, replica, tokens (their times), true prefill_j and decode_j
    readings: dict

    @property
    def energy_j(self):
        return self.requests.prefill_j + self.requests.decode_j

    def recording(self, path="power.parquet", **about):
        return write_recording(self.readings, path, **about)

    def log(self, epoch_s=EPOCH_NS / 1e9):
        """The rows of a CSV of requests."""
        rows = self.requests
        columns = {
            "start_s": epoch_s + rows.start,
            "first_token_s": epoch_s + rows.tokens.str[0],
            "end_s": epoch_s + rows.tokens.str[-1],
            "input_tokens": rows.prompt,
            "output_tokens": rows.output,
        }
        return pd.DataFrame(columns)

    def csv(self, path="requests.csv", without=(), epoch_s=EPOCH_NS / 1e9):
        return write_log(self.log(epoch_s).drop(columns=list(without)), path)

    def vllm(self, path="bench.json", boot_s=1000):
        """`boot_s` is the client's steady clock at time 0. The default is that of `write_recording`."""
        rows = self.requests
        lists = {
            "input_lens": rows.prompt.tolist(),
            "output_lens": rows.output.tolist(),
            "ttfts": (rows.tokens.str[0] - rows.start).tolist(),
            "itls": [np.diff(times).round(6).tolist() for times in rows.tokens],
            "start_times": (boot_s + rows.start).tolist(),
        }
        Path(path).write_text(json.dumps({"total_input_tokens": int(rows.prompt.sum())} | lists))
        return path

    def aiperf(self, path="profile_export.jsonl"):
        def record(row):
            times = {"request_start_ns": row.start, "request_end_ns": row.tokens[-1]}
            metrics = {
                "time_to_first_token": {"value": 1e3 * (row.tokens[0] - row.start), "unit": "ms"},
                "inter_chunk_latency": {"value": (1e3 * np.diff(row.tokens)).round(3).tolist(), "unit": "ms"},
                "input_sequence_length": {"value": row.prompt, "unit": "tokens"},
                "output_sequence_length": {"value": row.output, "unit": "tokens"},
            }
            return {"metadata": {key: EPOCH_NS + round(s * 1e9) for key, s in times.items()}, "metrics": metrics}

        Path(path).write_text("".join(f"{json.dumps(record(row))}\n" for row in self.requests.itertuples()))
        return path


def serve(
    server,
    seconds=20.0,
    seed=0,
    rate=None,
    users=None,
    prompt=(500, 0.9),
    output=(100, 0.7),
    signal="power_sample",
    margin_s=0.2,
    **sensor,
):
    """Poisson traffic at `rate`, or `users` who ask again at once. Lengths are (median, log's deviation)."""
    rng, requests, replicas = np.random.default_rng(seed), [], []
    arrivals = margin_s + (np.cumsum(rng.exponential(1 / rate, int(3 * rate * seconds))) if rate else np.zeros(users))

    def ask(start):
        size, length = (int(np.clip(rng.lognormal(np.log(m), s), 2, 8 * m)) for m, s in (prompt, output))
        left = size // 10 + 1 if rng.random() < server.cached else size
        requests.append(
            {"start": start, "queue": None, "prompt": size, "output": length, "left": left, "tokens": []}
            | {"replica": len(replicas), "prefill_j": 0.0, "decode_j": 0.0}
        )
        return requests[-1]

    for replica in range(server.replicas):
        waiting = deque(ask(start) for start in arrivals[replica :: server.replicas] if start < seconds)
        replicas.append(_steps(server, waiting, rng, lambda now: ask(now) if users and now < seconds else None))
    end, readings = max(steps[-1][2] for steps, _ in replicas) + margin_s, {}
    for gpu in range(server.replicas * server.gpus):
        steps, shares = replicas[gpu // server.gpus]
        run = simulate(steps, end, rng, **({"noise_w": 8, "drift": 0.02} | sensor))
        readings[gpu, signal], step_j = (run.times, run.readings), run.kernels.energy_j.tolist()
        for request, part, step, share in shares:
            request[part] += share * step_j[step]
    rows = pd.DataFrame(requests).sort_values("start", kind="stable", ignore_index=True)
    rows["tokens"] = [np.sort(times + rng.exponential(server.jitter_s, len(times))) for times in rows.tokens]
    return Served(rows, readings)


def _steps(server, waiting, rng, ask_again):
    """Run one replica's scheduler. Return its steps as `simulate` takes them, and who shares each."""
    now, running, steps, shares = 0.0, [], [], []
    while waiting or running:
        now = now if running else max(now, waiting[0]["start"])
        decoding = [one for one in running if not one["left"]]
        room, chunks = (server.budget or 1) - len(decoding) * bool(server.budget), []
        unfinished = [one for one in running if one["left"]]
        while room > 0 and (unfinished or (waiting and waiting[0]["start"] <= now and len(running) < server.slots)):
            if not unfinished:
                running.append(waiting.popleft())
                running[-1]["queue"] = now - running[-1]["start"]
            one = unfinished.pop() if unfinished else running[-1]
            chunks.append((one, min(one["left"], room) if server.budget else one["left"]))
            room -= chunks[-1][1]
        decoding = decoding if server.budget or not chunks else []
        tokens, context = sum(n for _, n in chunks), sum(one["prompt"] + len(one["tokens"]) for one in decoding)
        time_s, excess_j, plain_s, plain_j = server.step(tokens, len(decoding), context, rng)
        steps.append(("step", now, now + time_s, excess_j / time_s, 0))
        now, decode = now + time_s, (plain_j + IDLE_W * plain_s) / (excess_j + IDLE_W * time_s) * bool(decoding)
        shares += [(one, "decode_j", len(steps) - 1, decode / len(decoding)) for one in decoding]
        for one, count in chunks:
            shares.append((one, "prefill_j", len(steps) - 1, (1 - decode) * count / tokens))
            one["left"] -= count
        for one in [*decoding, *(one for one, _ in chunks if not one["left"])]:
            one["tokens"].append(now)
            if len(one["tokens"]) == one["output"] and (again := ask_again(now + 0.001)):
                waiting.append(again)
        running = [one for one in running if len(one["tokens"]) < one["output"]]
    return steps, shares


# Each is a server, its traffic and, where they differ from an H100's, the sensor's options.
CASES = {
    "whole prompts": (Server(), {"rate": 8}),
    "one user": (Server(2048), {"users": 1}),
    "mixed steps": (Server(2048), {"rate": 8}),
    "mixed steps, 32 users": (Server(2048), {"users": 32}),
    "chunks": (Server(512), {"rate": 4, "prompt": (2000, 0.7)}),
    "long prompts in every step": (Server(1024), {"users": 32, "prompt": (6000, 0.3), "output": (60, 0.5)}),
    "a queue": (Server(2048, slots=8), {"users": 24}),
    "equal lengths": (Server(2048), {"users": 32, "prompt": (1024, 0), "output": (128, 0)}),
    "equal lengths, a queue": (Server(2048, slots=16), {"users": 48, "prompt": (1024, 0), "output": (128, 0)}),
    "a prefix cache": (Server(2048, cached=0.5), {"rate": 8, "prompt": (1500, 0.6)}),
    "late tokens": (Server(2048, jitter_s=0.005), {"users": 32}),
    "four GPUs": (Server(2048, gpus=4), {"rate": 8}),
    "two replicas": (Server(2048, replicas=2), {"rate": 16}),
    "four replicas, few requests": (Server(2048, replicas=4), {"rate": 3}),
    "a power cap": (Server(2048, cap_w=520), {"users": 32}),
    "a slow sensor": (Server(2048), {"rate": 8, "signal": "power_average", "period": 1.0, "window": 1.0}),
}

SENSORS = {
    "buffered": {},
    "polled": {"signal": "power_instant", "period": 0.1, "delay": 0.014},
    "averaging": {"signal": "power_average", "period": 1.0, "window": 1.0, "margin_s": 2.0},
}


def random_load(seed):
    """One of CASES, with another model's speed and power, other traffic and any sensor. Also returns its name."""
    rng = np.random.default_rng([seed, 1])
    name, sensor = rng.choice(list(CASES)[:-1]), rng.choice(list(SENSORS), p=[0.6, 0.2, 0.2])
    server, traffic = CASES[name]
    slowness = rng.choice([0.6, 1, 1, 2, 4])
    server = replace(server, slowness=slowness, prompt_w=rng.uniform(400, 650))
    if "rate" in traffic:
        traffic = traffic | {"rate": traffic["rate"] * np.exp(rng.uniform(-2, 0.5)) / slowness}
    options = SENSORS[sensor] | {"noise_w": rng.uniform(2, 15), "drift": rng.uniform(0, 0.04)}
    seconds = max(rng.uniform(15, 40) * max(slowness / 2, 1), 4 * server.replicas / traffic.get("rate", 1))
    return serve(server, seconds, seed, **traffic, **options), f"{name}, {sensor}"
