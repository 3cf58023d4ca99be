"""A writer of Nsight Compute's details page."""

import csv
from pathlib import Path

NVTX = "thread Domain:Push/Pop_Range:PL_Type:PL_Value:CLR_Type:Color:Msg_Type:Msg"


def details(launches, path="counters.csv"):
    """`launches` are (kernel, the names of its ranges, {metric: (unit, value)})."""
    with Path(path).open("w", newline="") as file:
        file.write("==PROF== Connected to process 7 (app)\n")
        rows = csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator="\n")
        rows.writerow(
            ["ID", "Process ID", NVTX, "Kernel Name", "Section Name", "Metric Name", "Metric Unit", "Metric Value"]
        )
        for number, (kernel, ranges, metrics) in enumerate(launches):
            stack = "7  " + "".join(f'"<default domain>:{name}{":none" * 6}" ' for name in ranges) if ranges else ""
            for metric, (unit, value) in metrics.items():
                rows.writerow(
                    [number, 7, stack, kernel, "s", metric, unit, value if isinstance(value, str) else f"{value:,.2f}"]
                )
    return Path(path)
