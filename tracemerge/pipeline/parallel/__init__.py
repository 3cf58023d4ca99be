"""Where a merge's tasks run: in this process, in several on this machine, or on a Dask cluster."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path

from tracemerge.model.columns.blocks import cores
from tracemerge.model.errors import TracemergeError
from tracemerge.pipeline.parallel import memory
from tracemerge.pipeline.parallel.tasks import InProcess, Pool
from tracemerge.readers import Group

# A worker takes about a second to start, so less input than this is done sooner without.
_FEW_FILES, _FEW_BYTES = 16, 256 << 20


def pool_for(
    groups: Sequence[Group], jobs: int | None, scheduler: str | None, scratch: Path
) -> AbstractContextManager[Pool]:
    if jobs is not None and jobs < 1:
        raise TracemergeError(f"--jobs takes the number of hosts to merge at once, which is 1 or more, not {jobs}.")
    if scheduler is not None:
        if jobs is not None:
            raise TracemergeError("--jobs is for this machine, and --scheduler for a cluster. Give one of them.")
        from tracemerge.pipeline.parallel.dask import connected

        return connected(scheduler, scratch)
    if jobs is None:
        few = len(groups) <= _FEW_FILES and sum(memory.for_files(group.paths) for group in groups) <= _FEW_BYTES
        jobs = 1 if few else cores()
    if jobs == 1:
        return nullcontext(InProcess())
    from tracemerge.pipeline.parallel.local import Workers

    return closing(Workers(jobs, memory.budget()))
