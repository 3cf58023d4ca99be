"""In a job of many hosts, keep the timelines of the few that are most worth a look."""

import pickle
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile

import pandas as pd

from tracemerge.model.result import HostTotals, Result
from tracemerge.pipeline.discover import Host
from tracemerge.totals import plotted
from tracemerge.totals.combine import stacked


def set_aside(scratch: Path, number: int, totals: HostTotals) -> HostTotals:
    """Keep a host's timeline for `with_notable`. All hosts' would fill the memory."""
    with NamedTemporaryFile(dir=scratch, delete=False) as file:  # an attempt that lingers may write it again
        pickle.dump((totals.power, totals.spans), file)
    Path(file.name).replace(scratch / f"timeline-{number}.pickle")
    return replace(totals, power=pd.DataFrame(), spans=pd.DataFrame())


def with_notable(result: Result, hosts: Sequence[Host], scratch: Path) -> Result:
    """Add the timelines of the hosts that stand out, as only the sum of all hosts shows."""
    if len(hosts) <= plotted.HOSTS:
        return result
    files = {host.name or "": scratch / f"timeline-{host.number}.pickle" for host in hosts}
    chosen = [files[name] for name in plotted.notable_hosts(result) if name in files][: plotted.HOSTS]
    kept = [(result.power, result.spans), *(pickle.loads(file.read_bytes()) for file in chosen)]
    power, spans = map(stacked, zip(*kept, strict=True))
    return replace(result, power=power, spans=spans)
