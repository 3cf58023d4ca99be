"""Ways to make large results, and to compare and read results."""

import re
from dataclasses import replace
from itertools import cycle, islice

import numpy as np
import pandas as pd

from tests.support import FIXTURES
from tracemerge.model.errors import Caveat
from tracemerge.model.schema import TABLES

STORED = FIXTURES / "formats" / "result-1"  # of programs.solver, with --step step --skip 1 --work tokens=1000


def enlarged(result, names=50_000, hosts=1_024, name="kernel_{}"):
    """A result as a huge run's would be: many kernels, regions, hosts, steps, calls and warnings."""

    def repeated(rows, count):
        return rows.iloc[np.arange(count) % len(rows)].reset_index(drop=True)

    labels = [name.format(number) for number in range(names)]
    paths = [(labels[n // 100 * 100], labels[n])[: 1 + bool(n % 100)] for n in range(names)]
    nodes = [f"node{number}" for number in range(hosts)]
    ranks = pd.DataFrame({"host": np.repeat(nodes, 4), "pid": np.tile(range(4), hosts), "rank": range(4 * hosts)})
    by_region = repeated(ranks, 20 * len(ranks)).assign(path=pd.Series(paths[:20]).repeat(len(ranks)).to_numpy())
    spans = repeated(result.spans, 20_000).assign(
        host=np.repeat(nodes[:4], 5_000), path=[*islice(cycle(paths), 20_000)]
    )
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


def numbers(words):
    return [float(found.replace(",", "")) for found in re.findall(r"(?<![\w.])\d[\d,]*(?:\.\d+)?", words)]


def assert_same(one, other):
    """Of results with folders."""
    for name in TABLES:
        pd.testing.assert_frame_equal(getattr(one, name), getattr(other, name), rtol=1e-9)
    pd.testing.assert_frame_equal(one.calls(), other.calls(), rtol=1e-9)
    assert (one.inputs, one.warnings) == (other.inputs, other.warnings)
    traces, files = zip(
        *(
            ((f / "trace.pftrace").read_bytes(), sorted(p.relative_to(f) for p in f.rglob("*")))
            for f in (one.folder, other.folder)
        ),
        strict=True,
    )
    assert traces[0] == traces[1]
    assert files[0] == files[1]
