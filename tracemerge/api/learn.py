"""Learn a prior on kernels' power from replays, for `merge --prior`."""

from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path

from tracemerge import readers
from tracemerge.align import align
from tracemerge.attribute.prior import learning
from tracemerge.formats import prior as stored
from tracemerge.model.errors import TracemergeError
from tracemerge.model.options import AlignOptions, ReadOptions
from tracemerge.model.prior import GpuModel, PowerPrior
from tracemerge.model.replay import Replay
from tracemerge.model.timeline import Timeline
from tracemerge.replay.samples import gpu_model, measured_kernels, pool_samples

MOST_SAMPLES = 2500  # learning takes time with the cube of their number, and so does every merge that uses the prior


def learn(
    inputs: Sequence[str | PathLike[str]],
    output: Path,
    *,
    alone: bool = False,
    force: bool = False,
    progress: Callable[[str], None] = lambda stage: None,
) -> PowerPrior:
    """Learn from these replays, and from the kernels of the prior that comes with tracemerge unless `alone`.

    Each input is a replay file, or a folder that holds one program's replay and perhaps its trace.
    """
    if output.exists() and not force:
        raise TracemergeError(f"{output} exists. Name another file with -o, or replace it with --force.")
    earlier = None if alone else stored.read(stored.SHIPPED)
    gpus: dict[str, GpuModel] = dict(earlier.gpus) if earlier else {}
    measured = []
    for path in dict.fromkeys(Path(given).resolve() for given in inputs):
        progress(f"Reading {path.name}")
        replays, trace = _read(path)
        for replay in replays:
            name, gpu = replay.device.name, gpu_model(replay)
            if not name or not gpu:
                raise TracemergeError(f"{replay.source} lacks its GPU's model, power cap or clock. Leave it out.")
            rows = measured_kernels(replay, gpus.setdefault(name, gpu), trace)
            measured.append(rows.assign(gpu=name, program=" ".join(replay.command)))
    samples = pool_samples(measured, earlier.samples if earlier else None)
    if not learning.FEWEST_SAMPLES <= len(samples) <= MOST_SAMPLES:
        raise TracemergeError(
            f"A prior takes {learning.FEWEST_SAMPLES} to {MOST_SAMPLES:,} measured kernels, and this one would have "
            f"{len(samples):,}. Give {'fewer' if len(samples) > MOST_SAMPLES else 'more'} replays."
        )
    progress("Learning")
    prior = learning.learn(samples, gpus)
    stored.write(prior, output)
    return prior


def _read(path: Path) -> tuple[list[Replay], Timeline | None]:
    """Read the replays in a file or folder, and the first trace beside them."""
    groups = [group for group in readers.find_groups([path])[0] if group.role == "input"]
    found = [readers.read_group(group, ReadOptions(), Path()) for group in groups]
    readers.left_out((one for one in found if isinstance(one, readers.Unread)), strict=True)
    captures = [capture for one in found if not isinstance(one, readers.Unread) for capture in one]
    if not (replays := [capture.replay for capture in captures if capture.replay]):
        raise TracemergeError(f"{path} holds no replay. Make one with `tracemerge replay -- PROGRAM`.")
    traces = [capture for capture in captures if len(capture.work)]
    return replays, align(traces[0].host, traces[:1], AlignOptions()) if traces else None
