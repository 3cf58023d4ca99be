"""Match each traced device to a measured GPU: by what the files state, or else by whose power follows its kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import log
from pathlib import PurePath

import numpy as np
import scipy  # loads its parts on first use

from tracemerge import text
from tracemerge.align.correlation import OffsetRegression, OffsetScore, activity_of, best_of, power_series_of
from tracemerge.align.devices import Inventory, TracedDevice, is_same_gpu, join_facts, measured_name, traced_name
from tracemerge.model.capture import Capture
from tracemerge.model.columns.tables import NONE, Floats, Ints, distinct, take, with_columns
from tracemerge.model.confidence import FLOOR
from tracemerge.model.errors import ONE_RUN, Caveat, TracemergeError
from tracemerge.model.hardware import Device, MatchDoubt
from tracemerge.response import Response

_Scores = dict[int, OffsetScore]  # of one traced device, by its candidates
_NO_SCORE = OffsetScore(0, Response())
_INTERCHANGEABLE = 0.1  # tied GPUs are, if their mean powers differ by no more than this share
# The costs of an assignment, in units of the logarithm of a ratio of unexplained variance.
_SHARING_COST, _IMPOSSIBLE_COST = 0.2, 1e3


@dataclass(frozen=True)
class MatchedDevices:
    captures: Sequence[Capture]  # with their columns of devices pointing into `devices`
    devices: tuple[Device, ...]  # the inventory's, and then those that no sensor measures
    doubts: dict[int, MatchDoubt]  # by position, for those that were picked among several that fit
    warnings: tuple[Caveat, ...]


def match_devices(captures: Sequence[Capture], inventory: Inventory, traced: Sequence[TracedDevice]) -> MatchedDevices:
    _require_some_measured(captures, inventory, traced)
    certain = [device for device in traced if device.certain]
    undecided = []
    for device in traced:
        taken = {other.candidates[0] for other in certain if _are_different(device, other)}
        left = tuple(candidate for candidate in device.candidates if candidate not in taken)
        if left and not device.certain:
            undecided.append(replace(device, candidates=left))

    picks: Sequence[int | None] = [device.candidates[0] for device in undecided]
    doubts: dict[int, MatchDoubt] = {}
    warnings: tuple[Caveat, ...] = ()
    if any(len(one.candidates) > 1 or any(_compete(one, other) for other in undecided) for one in undecided):
        scores = [_score_candidates(captures, inventory, device) for device in undecided]
        picks = _assign(undecided, scores, inventory)
        doubts, warnings = _check_ties(captures, inventory, undecided, scores, picks)
    chosen = {device.parts: device.candidates[0] for device in certain}
    chosen |= {device.parts: pick for device, pick in zip(undecided, picks, strict=True) if pick is not None}

    gpus = list(inventory.devices)
    positions = [np.full(max(len(capture.devices), 1), NONE, np.int16) for capture in captures]
    for device in traced:
        if (position := chosen.get(device.parts)) is None:  # no sensor measures it
            position = len(gpus)
            gpus.append(device.device)
        gpus[position] = join_facts(gpus[position], device.device)
        for file, number in device.parts:
            positions[file][number] = position
    for capture, own in zip(captures, positions, strict=True):  # one rank may sample the metrics of the others' GPUs
        for number in distinct(capture.gpu_metrics.device):
            if own[number] == NONE:
                own[number] = next((n for n, gpu in enumerate(gpus) if is_same_gpu(capture.devices[number], gpu)), NONE)
    renumbered = [_renumber_devices(capture, own) for capture, own in zip(captures, positions, strict=True)]
    return MatchedDevices(renumbered, tuple(gpus), doubts, warnings)


def _renumber_devices(capture: Capture, positions: Ints) -> Capture:
    """Give a capture's devices their positions. The metrics of one that has none are dropped."""
    work, metrics = (
        with_columns(rows, device=take(positions, rows.device.to_numpy()))
        for rows in (capture.work, capture.gpu_metrics)
    )
    return replace(capture, work=work, gpu_metrics=metrics[metrics.device != NONE])


def _require_some_measured(captures: Sequence[Capture], inventory: Inventory, traced: Sequence[TracedDevice]) -> None:
    """Refuse files of power alone that measure no traced GPU, even if a trace has power of its own."""
    power_files = [file for file, capture in enumerate(captures) if capture.sensors and not len(capture.work)]
    measured = {position for file in power_files for position in inventory.positions[file].values()}
    may_cover_any = any(s.kind == "gpu" and not s.devices for file in power_files for s in captures[file].sensors)
    if traced and measured and not may_cover_any and all(measured.isdisjoint(one.candidates) for one in traced):
        device = traced[0].device
        raise TracemergeError(
            f"{_source(captures, traced[0])} ran on {device.label}, but the power is of "
            f"{text.listed(measured_name(inventory.devices[n]) for n in sorted(measured))}. If one of those is that "
            f"GPU, say --device-map {traced_name(device)}=UUID. {ONE_RUN}"
        )


def _are_different(one: TracedDevice, other: TracedDevice) -> bool:
    """Say whether two traced devices cannot be one GPU."""
    if one is other:
        return False
    share_a_file = {file for file, _ in one.parts} & {file for file, _ in other.parts}
    if share_a_file or is_same_gpu(one.device, other.device) is False:
        return True
    # Different numbers mean different GPUs, unless the processes' lists of visible devices lead to the same one.
    numbers_differ = len({one.device.ordinal, other.device.ordinal} - {None}) == 2
    return numbers_differ and (one.listed is None or one.listed != other.listed)


def _compete(one: TracedDevice, other: TracedDevice) -> bool:
    return one.candidates == other.candidates and _are_different(one, other)


def _score_candidates(captures: Sequence[Capture], inventory: Inventory, device: TracedDevice) -> _Scores:
    """Score how each candidate's power follows the device's work, by the best of the sensors that cover it."""
    activity = activity_of([(captures[file], [number]) for file, number in device.parts]).liveliest(3600)
    around = activity.window[0] - 10**10, activity.window[1] + 10**10
    scores = dict.fromkeys(device.candidates, _NO_SCORE)
    for file, capture in enumerate(captures):
        covered = {sensor.id: scores.keys() & inventory.covered(file, sensor) for sensor in capture.sensors}
        for sensor_id, power in power_series_of(capture, [name for name in covered if covered[name]], around).items():
            score = OffsetRegression(activity, power, power.span).best_score(0)
            for candidate in covered[sensor_id]:
                if np.isnan(scores[candidate].mean_w) or score.unexplained < scores[candidate].unexplained:
                    scores[candidate] = score
    return scores


def _tied_for_best(scores: _Scores) -> list[int]:
    """List the keys whose scores the best does not clearly beat. Flat power counts only where all of them have it."""
    best = best_of(scores.values())
    tied = [key for key, score in scores.items() if not best.beats(score)]
    return [key for key in tied if not scores[key].power_is_flat] or tied


def _assign(traced: Sequence[TracedDevice], scores: Sequence[_Scores], inventory: Inventory) -> list[int | None]:
    """Pick a GPU for each device, its own if possible. None is for a device whose GPU no sensor measures."""
    cost = _assignment_costs(traced, scores, inventory)
    # Each further device on one GPU takes another copy of its column, which costs more.
    with_sharing = np.hstack([cost + _SHARING_COST * copy for copy in range(len(traced))])
    _, columns = scipy.optimize.linear_sum_assignment(with_sharing)
    picks: list[int | None] = [int(column) % len(inventory.devices) for column in columns]
    # Of different devices that land on one GPU, only the one that its power follows best keeps it.
    for row, device in enumerate(traced):
        if (pick := picks[row]) is None:
            continue
        rivals = [row, *(n for n, other in enumerate(traced) if picks[n] == pick and _are_different(device, other))]
        if row != min(_tied_for_best({n: scores[n][pick] for n in rivals}), key=lambda n: cost[n, pick]):
            picks[row] = None
    return picks


def _assignment_costs(traced: Sequence[TracedDevice], scores: Sequence[_Scores], inventory: Inventory) -> Floats:
    """Give the cost of each device (a row) on each GPU (a column). It is nearly nothing on those that are tied.

    Small costs then favour the listed GPU, next the one of the same number, and last the same order.
    """
    count = len(inventory.devices)
    cost = np.full((len(traced), count), _IMPOSSIBLE_COST)
    order = np.argsort(np.argsort([one.parts[0][0] + 1e6 * (one.device.ordinal or 0) for one in traced]))
    for row, (device, own) in enumerate(zip(traced, scores, strict=True)):
        tied, least = _tied_for_best(own), best_of(own.values()).unexplained
        for candidate, score in own.items():
            cost[row, candidate] = (
                (0 if candidate == device.listed else 0.02)
                + (0 if inventory.devices[candidate].index == device.device.ordinal else 0.002)
                + 1e-5 * (candidate - order[row]) ** 2 / count
            )
            if candidate not in tied:
                cost[row, candidate] += (
                    _SHARING_COST + log(score.unexplained / least) + (1 if score.power_is_flat else 0)
                )
    return cost


def _check_ties(
    captures: Sequence[Capture],
    inventory: Inventory,
    traced: Sequence[TracedDevice],
    scores: Sequence[_Scores],
    picks: Sequence[int | None],
) -> tuple[dict[int, MatchDoubt], tuple[Caveat, ...]]:
    """Find how far a wrong guess among tied GPUs would change the energy, for the bounds. Raise if that is much."""
    # Ranks that number all of a host's GPUs have none hidden from them, so their numbers are the host's.
    numbers = [
        (one.device.ordinal, None if at is None else inventory.devices[at].index)
        for one, at in zip(traced, picks, strict=True)
    ]
    if all(own == index for own, index in numbers) and {own for own, _ in numbers} == set(
        range(len(inventory.devices))
    ):
        return {}, ()
    guesses, doubts, is_open = [], dict[int, MatchDoubt](), False
    for device, own, pick in zip(traced, scores, picks, strict=True):
        if pick is None or pick == device.listed:
            continue
        # The dies of one sensor share one score, and which of them ran the work changes no figure.
        rivals = [n for n in _tied_for_best(own) if n != pick and (own[n] is not own[pick] or own[n] is _NO_SCORE)]
        is_contested = any(  # by a device that was left without a GPU, and fits this one as well
            other_pick is None and pick in theirs and not own[pick].beats(theirs[pick])
            for other_pick, theirs in zip(picks, scores, strict=True)
        )
        if not rivals and not is_contested:
            continue
        apart = {n: np.nan_to_num(abs(own[n].mean_w / max(own[pick].mean_w, 1e-9) - 1)) for n in rivals}
        # A GPU that another device got would only swap two ranks' figures, and leave their sums right.
        doubt = doubts[pick] = MatchDoubt(
            untraced_rival=float(max((apart[n] for n in rivals if n not in picks), default=0)),
            traced_rival=float(max((apart[n] for n in rivals if n in picks), default=0)),
        )
        source, name = _source(captures, device), traced_name(device.device)
        key = f"{PurePath(source).name}:{name}"
        if doubt.untraced_rival > _INTERCHANGEABLE:
            tied = text.listed(measured_name(inventory.devices[n]) for n in sorted([pick, *rivals]))
            raise TracemergeError(
                f"{source} does not say which GPU its device {name} is, and the power does not tell {tied} apart. "
                f"Say which with --device-map {key}=INDEX."
            )
        if is_contested or max(apart.values(), default=0) > FLOOR:
            guesses.append(f"{key} as {inventory.devices[pick].short_name}")
            is_open |= is_contested
    if not guesses:
        return doubts, ()
    message = (
        "The traces do not say which GPUs they ran on, and the power fits several choices equally, as with ranks in "
        f"lockstep. Taken: {text.listed(sorted(guesses))}. The bounds allow for the other GPUs' powers. "
        "Confirm with --device-map FILE:DEVICE=INDEX."
    )
    return doubts, (Caveat("device_tie", message, level="warning" if is_open else "note"),)


def _source(captures: Sequence[Capture], device: TracedDevice) -> str:
    return captures[device.parts[0][0]].source
