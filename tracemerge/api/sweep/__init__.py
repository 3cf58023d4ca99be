"""Run a program over settings, and compare the runs."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tracemerge.api.compare import compare
from tracemerge.api.sweep import plans
from tracemerge.api.sweep.runner import Runner
from tracemerge.api.sweep.settings import SettingChanger
from tracemerge.export.folder import staged, writing_to
from tracemerge.formats import sweep
from tracemerge.formats.sweep import DONE, WAITING, SweepPlan, SweepRecord
from tracemerge.model.comparison import Comparison
from tracemerge.model.errors import TracemergeError
from tracemerge.recorder.program import SignalForwarder
from tracemerge.report.study import compare as writer

Say = Callable[[str], None]
_LOCK = ".lock"


@dataclass(frozen=True)
class Outcome:
    record: SweepRecord
    signal: int | None  # the one that cut it short


def start(plan: SweepPlan, folder: Path, say: Say) -> Outcome:
    plans.check(plan)
    if (folder / sweep.FILE).exists():
        raise TracemergeError(
            f"{folder} holds a sweep. Go on with `tracemerge sweep --resume {folder}`, or name a new folder with -o."
        )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise TracemergeError(f"{folder} is not an empty folder. Name a new one with -o.")
    record, new = SweepRecord(plan, str(Path.cwd()), plans.shuffled(plan)), not folder.exists()
    try:
        with _locked(folder):
            return _run(record, folder, say)
    finally:
        if not record.changed and set(folder.glob("*")) <= {folder / sweep.FILE, folder / _LOCK}:
            with suppress(OSError):  # nothing ran, so the same command can be given again
                for name in (sweep.FILE, _LOCK):
                    (folder / name).unlink(missing_ok=True)
                if new:
                    folder.rmdir()


def resume(folder: Path, say: Say) -> Outcome:
    sweep.load(folder)
    with _locked(folder):
        return _run(sweep.load(folder), folder, say)


def restore(folder: Path, say: Say) -> None:
    """Put back what a killed sweep left changed."""
    sweep.load(folder)
    with _locked(folder), SignalForwarder():
        record = sweep.load(folder)
        if not record.changed:
            say("This sweep has left nothing changed.")
        SettingChanger(record, folder, say).restore()


def compared(record: SweepRecord, folder: Path, progress: Say) -> tuple[Comparison, Path]:
    """Compare the runs that count. Return the comparison, and the folder of its page and plots."""
    plan, left_out = record.plan, record.left_out()
    if not any(run.state == DONE for run in record.runs):
        raise TracemergeError(f"No run counts. {left_out[0].message} {folder / sweep.FILE} lists them all.")
    found = compare(
        folder,
        by=",".join(factor.name for factor in plan.factors()),
        region=plan.region,
        max_slowdown=plan.max_slowdown,
        per=plan.per,
        step=plan.step,
        skip=plan.skip,
        work=plan.work,
        progress=progress,
    )
    found = replace(found, warnings=tuple(dict.fromkeys((*left_out, *found.warnings))))
    output = Path(os.path.relpath(f"{folder.resolve()}.compared"))
    with staged(output, "compare") as stage:
        writer.write(found, stage)
    return found, output


def _run(record: SweepRecord, folder: Path, say: Say) -> Outcome:
    # Signals only set a flag from here on, so none can fall between changing a setting and noting it.
    with SignalForwarder() as forwarder:
        changer = SettingChanger(record, folder, say)
        changer.restore()
        if any(run.state == WAITING for run in record.runs):
            try:
                changer.prepare()
                with writing_to(folder, "move it; then resume"):
                    Runner(record, folder, changer, forwarder, say).run()
            finally:
                changer.restore()
    return Outcome(record, forwarder.stop_signal)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Lock the sweep's folder. Runs inherit the lock, so none that outlives a killed sweep runs beside a new one."""
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        handle = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TracemergeError(f"The sweep in {folder}, or one of its runs, still runs. End that first.") from None
        except OSError:  # some cluster file systems have no locks
            pass
        os.set_inheritable(handle, True)
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_UN)
        os.close(handle)
