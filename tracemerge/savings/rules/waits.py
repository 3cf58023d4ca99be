"""Rules for the time in which the GPU waits: for the host's own work, its synchronisations, launches and transfers."""

from collections import Counter

import numpy as np

from tracemerge import text
from tracemerge.model.columns.tables import Flags, Ints
from tracemerge.savings.model import Change, Model
from tracemerge.savings.program import Program
from tracemerge.savings.ranks import WAITS_FOR_RANKS
from tracemerge.savings.rules.finding import (
    Finding,
    host_factor,
    how_many,
    mostly_in,
    quoted,
    share_of_time,
    three_cases,
)

_PAUSE_S = 1e-3  # between two launches, which is more than launching takes
_TRANSFER_S = 50e-6  # a shorter copy costs by its synchronisation, and not by its size
_PROFILERS = r"(?i)profiler\.py\(\d+\): (?:step|_transit_action)|Profile Tool Fence"
_LOADERS = r"(?i)loader|dataset|fetch|next_batch|get_batch"
_READS, _UPLOADS = r"(?i)DtoH|D2H|DEVICE_?TO_?HOST", r"(?i)HtoD|H2D|HOST_?TO_?DEVICE"
_NEARLY_AS_GOOD = 0.6  # of the best remedy's saving, from which an easier one is advised


def gpu_waits(model: Model) -> Finding | None:
    """Find a GPU that waits for the host, and name the easiest remedy that saves nearly as much as the best."""
    program = model.program
    if program.busy_share > 0.98:
        return None
    found = [one for one in (_pauses(program), _synchronisations(program), _launches(program)) if one]
    savings_j = [-model.likely_j(one.changes[1]) for one in found]
    return next((one for one, j in zip(found, savings_j, strict=True) if j >= _NEARLY_AS_GOOD * max(savings_j)), None)


def needless_fences(program: Program) -> Finding | None:
    """Find fences after which the host reads nothing, and only launches again. A stream keeps that order anyway."""
    chosen = bare_fences(program)
    if not chosen.any():
        return None
    return Finding(
        seen=f"The host passes {how_many(program, chosen, 'fence')} and then only launches more work"
        f"{mostly_in(program, chosen * 1.0)}.",
        remedy="Remove those after which the host reads no result: work on one stream stays in order without them.",
        check="there should be less idle energy, and the same results.",
        changes=three_cases(lambda kept: fewer_waits(program, chosen, kept), (0.5, 0.05, 0)),
    )


def transfers(program: Program) -> Finding | None:
    """Find long copies between host and GPU. Avoiding one saves its time and energy, and hiding it only its time."""
    chosen = program.among("operation", "host_copy") & (program.work_s > _TRANSFER_S) & program.recurs
    if not chosen.any():
        return None

    def after_avoiding(share: float) -> Change:
        left = np.where(chosen, share, 1)
        # The host's time before such a copy goes to staging it.
        return Change(time=left, energy=np.where(chosen, min(2 * share, 1), 1), host=host_factor(program, left**0.5))

    taken_s = np.maximum(program.work_s, program.elapsed_s) * chosen
    return Finding(
        seen=f"Copies between the host and the GPU, with the waits before them, take {share_of_time(program, taken_s)}"
        f"{mostly_in(program, taken_s)}.",
        remedy="Keep the data on the GPU, or copy it from pinned memory on a stream of its own while other work runs.",
        check="the copies should be gone, or lie beside kernels in the trace.",
        changes=three_cases(after_avoiding, (0.5, 0.1, 0)),
    )


def long_pauses(program: Program) -> Flags:
    """Flag the events in the gaps between launches in which the host does something else than launching."""
    gap = _gaps(program)
    return np.asarray(np.bincount(gap, program.host_s())[gap] >= _PAUSE_S)


def _gaps(program: Program) -> Ints:
    """Number the events by the launch that comes next, which has that number too."""
    return np.asarray(np.cumsum(program.is_work) - program.is_work)


def _is_programs_own(program: Program) -> Flags:
    """Flag the events whose waiting is neither the profiler's doing, nor for another rank."""
    return ~program.inside(_PROFILERS) & ~program.inside(WAITS_FOR_RANKS)


def _pauses(program: Program) -> Finding | None:
    chosen = long_pauses(program) & _is_programs_own(program)
    waited_s = np.minimum(program.starved_s, program.recurring_host_s) * chosen
    if not program.total(waited_s) > 0:
        return None
    gap, cycle = _gaps(program), program.events.cycle.to_numpy()
    begins_step = np.append(True, np.diff(cycle[program.is_work]) != 0) & (program.steps > 1)
    brings_data = np.append(begins_step | program.named(_UPLOADS)[program.is_work], False)[gap]
    is_loader = program.total(waited_s, brings_data | program.inside(_LOADERS)) > program.total(waited_s) / 2
    longest = program.origins.iloc[np.bincount(program.origin, waited_s * program.weight).argmax()]
    inside = longest["name"] if longest.kind == "mark" else ""
    where = mostly_in(program, waited_s) or (f", mostly in {quoted(inside)}" if inside else "")
    return Finding(
        cause="loader" if is_loader else "host_code",
        seen=f"The GPU waits for {share_of_time(program, waited_s)} while the host "
        f"{'prepares the next data' if is_loader else 'does work of its own'}{where}.",
        remedy="Load the data ahead in other processes, as with a DataLoader's `num_workers`."
        if is_loader
        else "Shorten that work, or do it while the GPU still has some queued.",
        check="there should be less idle energy.",
        changes=three_cases(
            lambda left: Change(host=host_factor(program, np.where(chosen, left, 1))),
            (0.3, 0.03, 0) if is_loader else (0.6, 0.2, 0),
        ),
    )


def _synchronisations(program: Program) -> Finding | None:
    chosen = program.queue.is_wait & program.recurs & _is_programs_own(program) & ~bare_fences(program)
    chosen &= ~program.is_work | (program.work_s < _TRANSFER_S)
    if not chosen.any() or program.hides_waits.any():
        return None
    calls = chosen & ~program.is_work if (chosen & ~program.is_work).any() else chosen
    origins = program.origins.iloc[program.origin[calls]]
    names = [
        next((one for one in names if one.startswith("aten::")), name)
        for names, name in zip(origins.operators, origins.name, strict=True)
    ]
    return Finding(
        cause="synchronisation",
        seen=f"The GPU waits for {share_of_time(program, program.starved_s)}, since the host drains its queue "
        f"with {how_many(program, calls, 'synchronisation')}, as in {quoted(Counter(names).most_common(1)[0][0])}"
        f"{mostly_in(program, calls * 1.0)}.",
        remedy="Keep such values on the GPU, and read them or test for the end only now and then.",
        check="there should be less idle energy.",
        changes=three_cases(lambda kept: fewer_waits(program, chosen, kept), (0.5, 0.05, 0)),
    )


def _launches(program: Program) -> Finding | None:
    chosen = ~long_pauses(program) & _is_programs_own(program)
    is_launch = program.is_work & (program.queue.traced.host_s > 0)  # a graph's kernels have one between them
    if program.total(is_launch) < 5 * program.total(program.queue.is_wait & ~program.is_work):
        return None
    each_s = program.total(program.host_s(), chosen) / max(program.total(is_launch), 1e-12)
    how = " with `torch.cuda.graph`, or `torch.compile(mode='reduce-overhead')`" if program.uses_pytorch else ""
    return Finding(
        cause="launches",
        seen=f"The GPU waits for {share_of_time(program, program.starved_s * chosen)} for the host, which "
        f"takes {text.seconds(each_s)} to launch each of {how_many(program, is_launch, 'kernel')}.",
        remedy=f"Capture them in a CUDA graph{how}.",
        check="there should be less idle energy.",
        changes=three_cases(
            lambda left: Change(host=host_factor(program, np.where(chosen, left, 1)), launches=0.6 + left),
            (0.4, 0.05, 0.01),
        ),
    )


def bare_fences(program: Program) -> Flags:
    """Flag the fences that nothing seems to need, in a program that is no neural network.

    One is needed after a copy to the host, at the end of a step, and before the host's own work or a message.
    """
    if program.is_neural_network:
        return np.zeros(len(program.is_work), bool)
    gap, cycle = _gaps(program), program.events.cycle.to_numpy()
    after_read = np.append(False, program.named(_READS)[program.is_work])[gap]
    ends_step = np.append(np.diff(cycle[program.is_work], prepend=0) != 0, True)[gap] & (program.steps > 1)
    is_needed = after_read | ends_step | long_pauses(program) | np.isin(gap, gap[~_is_programs_own(program)])
    is_fence = program.queue.is_wait & ~program.is_work & ~program.named("Free")
    return np.asarray(is_fence & ~is_needed & program.recurs)


def fewer_waits(program: Program, chosen: Flags, kept: float) -> Change:
    """Keep the share `kept` of these waits, evenly. A read and the synchronisation after it stay or go together."""
    place = np.cumsum(program.is_work)
    number = np.searchsorted(np.unique(place[chosen]), place)
    return Change(waits=~chosen | (np.floor((number + 1) * kept) > np.floor(number * kept)))
