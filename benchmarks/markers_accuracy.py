"""Markers and `measure` against the reference method, on one NVIDIA GPU with nvcc and PyTorch.

    python benchmarks/markers_accuracy.py FOLDER [regions] [measure]

The reference never uses the readings that it judges, nor tracemerge's attribution. It is the plain mean of the
sensor's readings while the same work runs alone, once before and once after. Recordings are left in FOLDER.
"""

import subprocess
import sys
import time
from pathlib import Path

import pandas as pd

import tracemerge
from tracemerge.recorder.markers import flags


def settled(recording, start_ns, end_ns, signal="power_sample"):
    rows = pd.read_parquet(recording)
    return rows.value[(rows.signal == signal) & rows.time.astype("int64").between(start_ns, end_ns - 2e7)].mean()


def report(rows):
    """`drift` is how far the two references differ: the comparison is no better than that."""
    rows["reference_j"] = (rows.before_j + rows.after_j) / 2
    rows["error_%"] = 100 * (rows.energy_j / rows.reference_j - 1)
    rows["bounds_%"] = 50 * (rows.high_j - rows.low_j) / rows.energy_j
    rows["drift_%"] = 100 * (rows.after_j / rows.before_j - 1)
    print(rows.drop(columns=["before_j", "after_j", "low_j", "high_j"]).to_string(float_format="{:.4g}".format))
    print(f"Error: mean {rows['error_%'].abs().mean():.2f}%, largest {rows['error_%'].abs().max():.2f}%\n", flush=True)


def regions(folder):
    program = folder / "load"
    source = Path(__file__).with_name("markers_load.cu")
    subprocess.run(["nvcc", "-O3", "-arch=native", source, "-o", program, *flags()], check=True)

    def run(name, *arguments):
        recording = folder / f"{name}.parquet"
        command = [sys.executable, "-m", "tracemerge", "record", "-o", recording, "--", program, "1", *arguments]
        lines = subprocess.check_output(command, text=True).splitlines()
        return recording, pd.DataFrame([line.split() for line in lines]).set_index(0).astype("float64")

    def solo_watts(name):
        recording, windows = run(name, "solo")
        return windows.apply(lambda row: settled(recording, row[2] + 3e8, row[3]), axis=1)

    before, (recording, timed), after = solo_watts("before"), run("regions"), solo_watts("after")
    found = tracemerge.merge(recording).regions
    rows = found.set_index(found.name.str.removeprefix("do_"))[["calls", "energy_j", "low_j", "high_j"]]
    report(rows.assign(before_j=before * timed[1], after_j=after * timed[1]))


def operators():
    import torch

    def rand(*shape, dtype=torch.float32):
        return torch.randn(*shape, device="cuda", dtype=dtype)

    a, x, z = rand(2048, 2048), rand(32768, 4096, dtype=torch.bfloat16), rand(64, 1024, 1024, dtype=torch.complex64)
    q, keys, table = rand(2, 8, 4096, 32, dtype=torch.bfloat16), rand(1 << 23), rand(1 << 20, 64)
    index, line = torch.randint(1 << 20, (1 << 21,), device="cuda"), rand(8, 1 << 20)
    return {
        "matmul": lambda: a @ a,
        "softmax": lambda: x.softmax(-1),
        "fft": lambda: torch.fft.fft2(z),
        "sort": lambda: keys.sort(),
        "attention": lambda: torch.nn.functional.scaled_dot_product_attention(q, q, q),
        "gather": lambda: table[index],
        "scan": lambda: line.cumsum(1),
    }


def measure(folder):
    import torch

    def loop(operator, calls):
        torch.cuda.synchronize()
        start_ns = time.time_ns()
        for _ in range(calls):
            operator()
        torch.cuda.synchronize()
        return start_ns, time.time_ns(), calls

    def seconds_each(start_ns, end_ns, calls):
        return (end_ns - start_ns) / 1e9 / calls

    def solo(name):
        windows = {}
        with tracemerge.record(folder / f"{name}.parquet") as recording:
            for key, operator in loads.items():
                loop(operator, 2)
                windows[key] = loop(operator, int(1.6 / seconds_each(*loop(operator, 5))))
        return pd.Series(
            {key: settled(recording.path, w[0] + 1e8, w[1]) * seconds_each(*w) for key, w in windows.items()}
        )

    loads = operators()
    before, rows = solo("operators-before"), {}
    for name, operator in loads.items():
        start = time.perf_counter()
        found = tracemerge.measure(operator)
        rows[name] = {key: getattr(found, key) for key in ("energy_j", "low_j", "high_j", "power_w")}
        rows[name] |= {"took_s": time.perf_counter() - start}
        print(name, found, flush=True)
    report(pd.DataFrame(rows).T.assign(before_j=before, after_j=solo("operators-after")))


if __name__ == "__main__":
    output = Path(sys.argv[1]).absolute()
    output.mkdir(parents=True, exist_ok=True)
    for part in sys.argv[2:] or ("regions", "measure"):
        {"regions": regions, "measure": measure}[part](output)
