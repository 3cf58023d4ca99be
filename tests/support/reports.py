"""Runs to report on, and a way to read a report's tables."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

import tracemerge
from tests.support.files import Nsys
from tests.support.simulation import simulate
from tracemerge.model.errors import Caveat

HOSTILE = ["<script>alert(1)</script>", "=1+1", '"><img src=x onerror=alert(2)>', "{{ 7*7 }} $a_{$ <!--"]
TEMPLATE = "void cutlass::Kernel<" + "cutlass::gemm::Shape<128,256,64>," * 25 + "Last>(Params)"


def training(host="node0", gpu=0, solve_s=0.2, solve_w=400, extra=(), steps=8):
    """Files of a run of steps. Each waits 0.15 s in `load`, then runs `gemm` in `solve` and `ncclAllReduce` in `sync`.

    The kernels named in `extra` each run once in a region of their name, after the last step.
    """
    rows, trace, now = [], [], 0.3
    for _ in range(steps):
        solved = now + 0.15 + solve_s
        rows += [("gemm", now + 0.15, solved, solve_w, 0), ("ncclAllReduce", solved, solved + 0.1, 60, 0)]
        trace += [("step", now, solved + 0.1), ("load", now, now + 0.15), ("solve", now + 0.15, solved)]
        trace += [("sync", solved, solved + 0.1)]
        now = solved + 0.1
    for name in extra:
        rows.append((name, now + 0.02, now + 0.08, 150, 0))
        trace.append((name, now + 0.02, now + 0.08))
        now += 0.08
    run = simulate(rows, now + 0.1, noise_w=1.0)
    _, recording = run.write(f"{host}-", host=host, gpu=gpu)
    nsys = Nsys(run.seconds, host=host, gpus=(gpu,))
    for name, start, end in trace:
        nsys.range(name, start, end)
    for name, start, end, *_ in rows:
        nsys.kernel(name, start, end, launch=start + 1e-6)
    return nsys.write(f"{host}-run.sqlite"), recording


def enlarged(result, names=50_000, hosts=1_024, name="kernel_{}"):
    """A result as a huge run's would be: many kernels, regions, hosts, steps, calls and warnings."""

    def repeated(rows, count):
        return rows.iloc[np.arange(count) % len(rows)].reset_index(drop=True)

    labels = [name.format(number) for number in range(names)]
    paths = [(labels[n // 100 * 100], labels[n])[: 1 + bool(n % 100)] for n in range(names)]
    nodes = [f"node{number}" for number in range(hosts)]
    ranks = pd.DataFrame({"host": np.repeat(nodes, 4), "pid": np.tile(range(4), hosts), "rank": range(4 * hosts)})
    by_region = repeated(ranks, 20 * len(ranks)).assign(path=pd.Series(paths[:20]).repeat(len(ranks)).to_numpy())
    spans = repeated(result.spans, 20_000).assign(host=np.repeat(nodes[:4], 5_000), path=(paths * 20_000)[:20_000])
    times = result.start_ns + np.arange(12_000) * 10**6
    return replace(
        result,
        kernels=repeated(result.kernels, names).assign(name=labels, full_name=[label * 9 for label in labels]),
        regions=repeated(result.regions, names).assign(name=labels, path=paths),
        region_kernels=repeated(result.region_kernels, names).assign(name=labels, path=paths),
        groups=repeated(result.groups, names).assign(name=labels, by="operator"),
        sensors=repeated(result.sensors, hosts).assign(host=nodes),
        processes=repeated(result.processes, len(ranks)).assign(**ranks),
        process_regions=repeated(result.process_regions, len(by_region)).assign(**by_region),
        steps=repeated(result.steps, 100_000).assign(step=range(100_000), skipped=False),
        power=repeated(result.power, 48_000).assign(host=np.repeat(nodes[:4], 12_000), time_ns=np.tile(times, 4)),
        spans=spans,
        inputs=tuple(replace(result.inputs[0], host=node) for node in nodes),
        warnings=tuple(Caveat("gap", f"A sensor on {node} has no readings for a while.") for node in nodes),
    )


def fleet(**last):
    """Three hosts alike, and a fourth that differs by these arguments of `training`."""
    runs = [training(f"node{number}", number, steps=4, **(last if number == 3 else {})) for number in range(4)]
    return tracemerge.merge(*(file for files in runs for file in files))


def cells(page, table):
    """The rows that a table shows, each as {column: text}."""
    script = """box => {
        const titles = [...box.querySelectorAll("th")].map((head) => head.textContent);
        const shown = (cell) => (cell.querySelector("summary") ?? cell.lastChild)?.textContent ?? "";
        return [...box.querySelectorAll("tbody tr:not([hidden])")]
            .map((row) => Object.fromEntries([...row.cells].map((cell, n) => [titles[n], shown(cell)])));
    }"""
    return page.locator(f"#table-{table}").evaluate(script)


def numbers(words):
    return [float(found.replace(",", "")) for found in re.findall(r"(?<![\w.])\d[\d,]*(?:\.\d+)?", words)]
