"""A result as text for a terminal."""

import shlex
from collections.abc import Iterator
from typing import Any

import pandas as pd
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from tracemerge.model import text
from tracemerge.model.result import Result

_MOST_SENSORS = 8


def render(result: Result, top: int = 12, depth: int = 4) -> RenderableType:
    return Group(*_sections(result, top, depth))


def plain(words: str, style: str = "") -> Text:
    """Names from traces are neither markup nor escape sequences."""
    return Text("".join(c if c.isprintable() or c == "\n" else "�" for c in words), style)


def _sections(result: Result, top: int, depth: int) -> Iterator[RenderableType]:
    primary = result.sensors[result.sensors.primary]
    traced = primary[primary.traced_s > 0]
    total_j = float((traced.attributed_j + traced.idle_j + traced.foreign_j).sum())
    hosts = sorted({given.host for given in result.inputs if given.host})
    where = f" on {hosts[0] if len(hosts) == 1 else text.count(len(hosts), 'host')}" if hosts else ""
    yield plain(f"Run of {text.span(result.start_ns, result.end_ns)}{where}", "bold")
    yield from _sensor_lines(result.sensors)
    if len(result.regions):
        yield Text()
        yield from _regions(result.regions, total_j, top, depth)
    if len(result.kernels):
        yield Text()
        yield from _kernels(result.kernels, total_j, top)
    yield Text()
    if total_j:
        yield from _books(result, traced, total_j)
    elif result.basis == "none":
        command = shlex.join(result.about.get("command") or ["./app"])
        profile = "" if "nsys " in command else "nsys profile -t cuda,nvtx --export sqlite -f true -o run "
        yield Text("To see kernels and regions, merge a trace of the same run with its recording:")
        yield plain(f"  tracemerge record -- {profile}{command}")
    for caveat in result.warnings:
        yield Text.assemble(("Warning", "bold yellow"), plain(f" [{caveat.code}] {caveat.message}"))


def _sensor_lines(sensors: pd.DataFrame) -> Iterator[Text]:
    sensor: Any
    for sensor in sensors.head(_MOST_SENSORS).itertuples():
        if sensor.traced_s:
            what, joules, seconds = "traced", sensor.attributed_j + sensor.idle_j + sensor.foreign_j, sensor.traced_s
        elif sensor.program_s > 0:
            what, joules, seconds = "program", sensor.program_j, sensor.program_s
        else:
            what, joules, seconds = "recorded", sensor.measured_j, sensor.recorded_s
        name = f"{sensor.name} ({sensor.id[:12]})" if isinstance(sensor.name, str) else sensor.id
        yield plain(
            f"{name}, {what}: {text.rounded(joules)} J in {text.seconds(seconds)}, {text.rounded(joules / seconds)} W"
        )
    if len(sensors) > _MOST_SENSORS:
        yield Text(f"and {text.count(len(sensors) - _MOST_SENSORS, 'more sensor')}")


def _table(first: str, *others: str) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold", padding=(0, 1))
    table.add_column(first, overflow="fold", max_width=60)
    for name in others:
        table.add_column(name, justify="right", no_wrap=True)
    return table


def _energy(row: Any) -> list[str]:
    """Joules with bounds, and mean watts."""
    watts = (row.energy_j / row.time_s, (row.high_j - row.low_j) / 2 / row.time_s) if row.time_s else (float("nan"), 0)
    mark = "" if row.resolved or pd.isna(row.energy_j) else "? "
    return [mark + text.bounded(row.energy_j, row.low_j, row.high_j), text.rounded(*watts)]


def _share(joules: float, total_j: float, resolved: bool = True) -> str:
    share = joules / total_j
    return "–" if pd.isna(share) else f"{share:.1%}" if resolved else f"{share:.0%}"


def _regions(regions: pd.DataFrame, total_j: float, top: int, depth: int) -> Iterator[RenderableType]:
    has_idle = bool(total_j and regions.idle_j.notna().any())
    regions = regions.assign(cost_j=regions.energy_j + regions.idle_j.fillna(0))
    # A parent costs at least as much as its child, so the costliest rows form a tree.
    shallow = regions[regions.path.map(len) <= depth]
    chosen = shallow.nlargest(2 * top, ["cost_j", "time_s", "host_s"] if total_j else ["time_s", "host_s"])
    wanted = {path[:n] for path in chosen.path for n in range(1, len(path) + 1)}
    energy = ["Cost J", "Share", "Work J (95%)", "W", "Idle J"] if has_idle else ["Share", "Joules (95%)", "W"]
    table = _table("Region", "Calls", "Time", *(energy if total_j else ["Open"]))
    row: Any
    for row in shallow[shallow.path.isin(wanted)].itertuples():
        half = max((row.high_j - row.low_j) / 2, row.cost_j / 100)
        cells = [_share(row.cost_j, total_j, row.resolved), *_energy(row)] if total_j else [text.seconds(row.host_s)]
        if has_idle:
            cells = [text.rounded(row.cost_j, half), *cells, text.rounded(row.idle_j, half)]
        name = plain("  " * (len(row.path) - 1) + row.name)
        table.add_row(name, f"{row.calls:,}", text.seconds(row.time_s), *cells)
    yield table
    if len(regions) > len(wanted):
        yield Text(f"and {text.count(len(regions) - len(wanted), 'more region')}", "dim")


def _kernels(kernels: pd.DataFrame, total_j: float, top: int) -> Iterator[RenderableType]:
    table = _table("Kernel", "Calls", "Time", *(["Share", "Joules (95%)", "W"] if total_j else []))
    row: Any
    for row in kernels.head(top).itertuples():
        cells = [_share(row.energy_j, total_j, row.resolved), *_energy(row)] if total_j else []
        table.add_row(plain(row.name), f"{row.calls:,}", text.seconds(row.time_s), *cells)
    yield table
    if len(kernels) > top:
        yield Text(f"and {text.count(len(kernels) - top, 'more kernel')}", "dim")


def _books(result: Result, traced: pd.DataFrame, total_j: float) -> Iterator[Text]:
    parts = {"Work": traced.attributed_j.sum(), "idle": traced.idle_j.sum(), "untraced": traced.foreign_j.sum()}
    if result.basis != "launches":
        del parts["idle"]
    step = total_j / 100
    yield Text(", ".join(f"{name} {text.rounded(j, step)} J ({j / total_j:.0%})" for name, j in parts.items()) + ".")
    rest = float(result.sensors.measured_j[result.sensors.primary].sum()) - total_j
    if rest > 1e-6 * total_j:
        yield Text(f"Outside the traced time and GPUs: {text.rounded(rest)} J more, untraced.")
    gain = traced.gain_uncertainty.astype(float).max()
    scale = f" Its gain may be off by {gain:.0%} more." if gain > 0 else ""
    loose = any((~rows.resolved & rows.energy_j.notna()).any() for rows in (result.regions, result.kernels))
    yield Text(f"Bounds are on the sensor's own scale.{scale}{' ? marks rows not resolved to 10%.' * loose}", "dim")
