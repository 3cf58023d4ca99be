"""Match each traced device to a GPU: by what the files state, or else by whose power follows its kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import log
from pathlib import PurePath

import numpy as np
import scipy  # loads its parts on first use

from tracemerge import text
from tracemerge.align.clocks.evidence import best_at
from tracemerge.align.correlation import OffsetRegression, OffsetScore, activity_of, powers_of
from tracemerge.align.devices import Inventory, TracedDevice, described, joined, number_of, same
from tracemerge.model.capture import Capture
from tracemerge.model.columns.tables import NONE, Ints, take, with_columns
from tracemerge.model.errors import ONE_RUN, Caveat, TracemergeError
from tracemerge.model.hardware import Device
from tracemerge.response import Response

_ALIKE = 0.1  # tied GPUs whose mean powers differ by more than this are not interchangeable
_SHARING, _IMPOSSIBLE = 0.2, 1e3  # costs beside the log of a ratio of unexplained variance
_NO_SCORE = OffsetScore(0, Response())


@dataclass(frozen=True)
class MatchedDevices:
    captures: Sequence[Capture]  # with `work.device` pointing into `devices`
    devices: tuple[Device, ...]  # the inventory's, then those that no sensor measures
    warnings: tuple[Caveat, ...]


def match(captures: Sequence[Capture], inventory: Inventory, traced: Sequence[TracedDevice]) -> MatchedDevices:
    _require_measured(captures, inventory, traced)
    open_ = [gpu for gpu in traced if gpu.candidates and not gpu.certain]
    taken = [gpu for gpu in traced if gpu.certain]
    open_ = [_without(gpu, {other.candidates[0] for other in taken if _differ(gpu, other)}) for gpu in open_]
    open_ = [gpu for gpu in open_ if gpu.candidates]
    chosen = {gpu.parts: gpu.candidates[0] for gpu in taken}
    warnings: tuple[Caveat, ...] = ()
    if any(len(one.candidates) > 1 or any(_compete(one, other) for other in open_) for one in open_):
        scores = [_scores(captures, inventory, gpu) for gpu in open_]
        picks = _assigned(open_, scores, inventory)
        chosen |= {gpu.parts: pick for gpu, pick in zip(open_, picks, strict=True) if pick is not None}
        warnings = _ties(captures, inventory, open_, scores, picks)
    else:
        chosen |= {gpu.parts: gpu.candidates[0] for gpu in open_}

    devices = list(inventory.devices)
    numbers = [np.full(max(len(capture.devices), 1), NONE, np.int16) for capture in captures]
    for gpu in traced:
        if (position := chosen.get(gpu.parts)) is None:
            position = len(devices)
            devices.append(gpu.device)
        devices[position] = joined(devices[position], gpu.device)
        for at, number in gpu.parts:
            numbers[at][number] = position
    placed = [_with_devices_at(capture, own) for capture, own in zip(captures, numbers, strict=True)]
    return MatchedDevices(placed, tuple(devices), warnings)


def _with_devices_at(capture: Capture, positions: Ints) -> Capture:
    """Renumber a capture's devices. The metrics of a device that has no position, since it ran no work, are dropped."""
    work, metrics = (
        with_columns(rows, device=take(positions, rows.device.to_numpy()))
        for rows in (capture.work, capture.gpu_metrics)
    )
    return replace(capture, work=work, gpu_metrics=metrics[metrics.device != NONE])


def _require_measured(captures: Sequence[Capture], inventory: Inventory, traced: Sequence[TracedDevice]) -> None:
    """Refuse files of power alone that measure no traced GPU, even if a trace has power of its own."""
    apart = [at for at, capture in enumerate(captures) if capture.sensors and not len(capture.work)]
    measured = sorted({position for at in apart for position in inventory.positions[at].values()})
    everything = any(s.kind == "gpu" and not s.devices for at in apart for s in captures[at].sensors)
    if traced and measured and not everything and not any(set(gpu.candidates) & set(measured) for gpu in traced):
        device = traced[0].device
        raise TracemergeError(
            f"{_source(captures, traced[0])} ran on {device.label}, but the power is of "
            f"{text.listed(described(inventory.devices[n]) for n in measured)}. If one of those is that GPU, say "
            f"--device-map {number_of(device)}=UUID. {ONE_RUN}"
        )


def _without(gpu: TracedDevice, excluded: set[int]) -> TracedDevice:
    return replace(gpu, candidates=tuple(candidate for candidate in gpu.candidates if candidate not in excluded))


def _differ(one: TracedDevice, other: TracedDevice) -> bool:
    """Whether two devices cannot be one GPU. Processes with different lists may give one GPU different numbers."""
    if one is other:
        return False
    if {at for at, _ in one.parts} & {at for at, _ in other.parts} or same(one.device, other.device) is False:
        return True
    ordinals = {one.device.ordinal, other.device.ordinal}
    return len(ordinals - {None}) == 2 and (one.listed is None or one.listed != other.listed)


def _compete(one: TracedDevice, other: TracedDevice) -> bool:
    return one.candidates == other.candidates and _differ(one, other)


def _scores(captures: Sequence[Capture], inventory: Inventory, gpu: TracedDevice) -> dict[int, OffsetScore]:
    """Score how each candidate's power follows the device's work."""
    activity = activity_of([(captures[at], [number]) for at, number in gpu.parts]).liveliest(3600)
    scores = dict.fromkeys(gpu.candidates, _NO_SCORE)
    for at, capture in enumerate(captures):
        covers = {sensor.id: scores.keys() & inventory.covered(at, sensor) for sensor in capture.sensors}
        within = activity.window[0] - 10**10, activity.window[1] + 10**10
        for sensor, power in powers_of(capture, [name for name in covers if covers[name]], within).items():
            score = best_at(OffsetRegression(activity, power, power.span), 0)
            for candidate in covers[sensor]:
                if np.isnan(scores[candidate].mean_w) or score.unexplained < scores[candidate].unexplained:
                    scores[candidate] = score
    return scores


def _tied(scores: dict[int, OffsetScore]) -> list[int]:
    best = min(scores.values(), key=lambda score: score.unexplained)
    tied = [candidate for candidate, score in scores.items() if not best.beats(score)]
    return [candidate for candidate in tied if not scores[candidate].power_is_flat] or tied


def _assigned(
    traced: Sequence[TracedDevice], scores: Sequence[dict[int, OffsetScore]], inventory: Inventory
) -> list[int | None]:
    """Assign a GPU to each, its own if possible. Ties go to the listed GPU, then the same number, then the order."""
    count = len(inventory.devices)
    cost = np.full((len(traced), count), _IMPOSSIBLE)
    order = np.argsort(np.argsort([gpu.parts[0][0] + 1e6 * (gpu.device.ordinal or 0) for gpu in traced]))
    for row, (gpu, own) in enumerate(zip(traced, scores, strict=True)):
        tied, least = _tied(own), min(score.unexplained for score in own.values())
        for candidate, score in own.items():
            numbered = inventory.devices[candidate].index == gpu.device.ordinal
            guess = (
                0.02 * (candidate != gpu.listed) + 0.002 * (not numbered) + 1e-5 * (candidate - order[row]) ** 2 / count
            )
            cost[row, candidate] = guess + (
                0 if candidate in tied else _SHARING + log(score.unexplained / least) + score.power_is_flat
            )
    _, columns = scipy.optimize.linear_sum_assignment(
        np.hstack([cost + _SHARING * copy for copy in range(len(traced))])
    )
    picks: list[int | None] = [int(column) % count for column in columns]
    # Of different devices that land on one GPU, all but the one that it follows best have no sensor.
    for row, gpu in enumerate(traced):
        if (pick := picks[row]) is None:
            continue
        rivals = [row, *(n for n, other in enumerate(traced) if picks[n] == pick and _differ(gpu, other))]
        level = _tied({n: scores[n][pick] for n in rivals})
        if row != min(level, key=lambda n: cost[n, pick]):
            picks[row] = None
    return picks


def _ties(
    captures: Sequence[Capture],
    inventory: Inventory,
    traced: Sequence[TracedDevice],
    scores: Sequence[dict[int, OffsetScore]],
    picks: Sequence[int | None],
) -> tuple[Caveat, ...]:
    """Guess only where a wrong guess changes little, and say so."""
    guesses, spread = [], 0.0
    for gpu, own, pick in zip(traced, scores, picks, strict=True):
        if pick is None or pick == gpu.listed:
            continue
        # The dies of one sensor share one fit, and which of them ran the work changes no figure.
        rivals = [candidate for candidate in _tied(own) if own[candidate] is not own[pick] or own[pick] is _NO_SCORE]
        rivals = [candidate for candidate in rivals if candidate != pick]
        contested = any(
            other is None and pick in theirs and not own[pick].beats(theirs[pick])
            for other, theirs in zip(picks, scores, strict=True)
        )
        if not rivals and not contested:
            continue
        watts = np.array(
            [own[candidate].mean_w for candidate in (pick, *rivals) if not np.isnan(own[candidate].mean_w)]
        )
        differs = float(np.ptp(watts) / watts.mean()) if len(watts) else 0.0
        key = f"{PurePath(_source(captures, gpu)).name}:{number_of(gpu.device)}"
        if differs > _ALIKE and not set(rivals) <= set(picks):
            raise TracemergeError(
                f"{_source(captures, gpu)} does not say which GPU its device {number_of(gpu.device)} is, and the "
                f"power does not tell {text.listed(described(inventory.devices[n]) for n in sorted([pick, *rivals]))} "
                f"apart. Say which with --device-map {key}=INDEX."
            )
        guesses.append(f"{key} as {described(inventory.devices[pick])}")
        spread = max(spread, differs)
    if not guesses:
        return ()
    message = (
        "The traces do not say which GPUs they ran on, and the power fits several choices equally, as with ranks in "
        f"lockstep. Taken: {text.listed(sorted(guesses))}. The tied GPUs' mean powers differ by up to {spread:.1%}, "
        "which the bounds do not include. Confirm with --device-map FILE:DEVICE=INDEX."
    )
    return (Caveat("device_tie", message),)


def _source(captures: Sequence[Capture], gpu: TracedDevice) -> str:
    return captures[gpu.parts[0][0]].source
