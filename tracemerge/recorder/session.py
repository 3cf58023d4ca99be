"""One recording, from choosing its name to writing its Parquet file.

The journal lies at the recording's own path, and the Parquet file replaces it in one step. So whenever the recorder
dies, that path holds something that merges.
"""

import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any

from tracemerge import __version__, text
from tracemerge.formats import journal, launcher
from tracemerge.model import redact
from tracemerge.model.errors import Caveat, TracemergeError
from tracemerge.recorder import naming, packing, processes
from tracemerge.recorder.rank_locks import LATE_RANK_S, RankLocks, name_for
from tracemerge.recorder.sampler import Sampler, SamplerProcess
from tracemerge.recorder.settings import Settings

DEFAULT_NAME = "power.parquet"


def _output_name(output: str | os.PathLike[str] | None, rotates: bool, force: bool) -> str:
    """Give the file or, with a slash at its end, the folder to record to. A recording that rotates needs a folder."""
    if not rotates:
        return DEFAULT_NAME if output is None else os.fspath(output)
    folder = Path(DEFAULT_NAME).stem if output is None else os.fspath(output)
    if folder.endswith(".parquet") and not Path(folder).is_dir():
        raise TracemergeError(f"--rotate writes several files, and {folder} names one. Name a folder with -o.")
    if force:
        raise TracemergeError("--rotate names its files by their time, and replaces none. Leave out --force.")
    return f"{folder}/"


class RecordingSession:
    """A recording in progress, which samples from its construction on.

    It does so in a separate process if `own_process` is set, and whenever ranks may share the recording.

    Attributes:
        wanted: The file that was asked for.
        path: The file that it got, which has a number if that name was taken.
        folder: The folder that a job's hosts share, if `output` is one.
        rotates: Whether it starts a new file every so often. `path` is then the first.
        marks: The folder for the program's markers.
        started: What the sampler reported as it started.
    """

    def __init__(
        self,
        output: str | os.PathLike[str] | None,
        settings: Settings,
        about: Mapping[str, Any],
        *,
        force: bool = False,
        own_process: bool = True,
    ) -> None:
        given = _output_name(output, rotates=bool(settings.rotate_s), force=force)
        host = os.uname().nodename
        self.folder = Path(given) if given.endswith("/") or Path(given).is_dir() else None
        self.wanted = self.folder / f"{host}.parquet" if self.folder else Path(given)
        ranks = launcher.ranks_here(os.environ.get)
        self._expected_ranks = ranks if self.folder else 1  # a file may well be one rank's own
        self._settings, self._locks, self._runs = settings, None, 0
        self._new_folders = [folder for folder in self.wanted.parents if not folder.exists()]
        self._held = ExitStack()  # keeps other recorders from this name
        try:
            self.wanted.parent.mkdir(parents=True, exist_ok=True)
            if self.folder or ranks > 1:
                self._locks = RankLocks(name_for(self.wanted))
                path = self._locks.join(lambda: self._create(force))
                naming.lock(path, self._held)
            else:
                path = self._create(force)
            self.path = self.wanted.with_name(path.name)  # as the user wrote it
            self._file = path.absolute()  # the program may change folder
            self.marks = journal.marks_folder(self._file)
            self._journal, rotation = journal.Writer(self._file), journal.rotation_of(self._file)
        except OSError as problem:
            self._held.close()
            raise TracemergeError(
                f"Cannot write {self.wanted}: {problem.strerror}. Make room, or name another place with -o."
            ) from None
        self.rotates = rotation is not None
        self.wanted = self.path if self.rotates else self.wanted
        self._packer = packing.PartPacker(self._file, rotation) if rotation else None
        self._key = os.urandom(4).hex()  # tells this rank's runs from the others' in the journal
        self._replaces = force and self.path == self.wanted
        try:
            if job := launcher.job(os.environ.get):
                about = {**about, "job": job}
            if settings.devices and settings.devices != ("visible",):
                about = {**about, "chosen": True}
            about = redact.in_about(about)
            older = naming.backups(self._file) if self._replaces else []
            self.note(version=__version__, host=host, replaced=[file.name for file in older], **about)
            self._sampler: Sampler | SamplerProcess = (
                SamplerProcess(self._file, settings, self._locks)
                if own_process or self._locks
                else Sampler(self._file, settings, os.getpid())
            )
        except BaseException:
            self._remove()
            raise
        self.started = self._sampler.started
        self._deadline_ns = time.time_ns() + round(settings.duration_s * 1e9) if settings.duration_s else None
        if settings.duration_s and isinstance(self._sampler, Sampler):
            timer = threading.Timer(settings.duration_s, self._sampler.stop)
            timer.daemon = True
            timer.start()
        if self._packer:
            self._packer.start()

    def _create(self, force: bool) -> Path:
        if self._settings.rotate_s:
            return naming.create_rotating(self.wanted, self._settings.rotate_s, self._held)
        return naming.create(self.wanted, force, self._held)

    def note(self, **facts: Any) -> None:
        self._journal.note(**facts)
        self._journal.flush()

    def warn(self, caveat: Caveat) -> None:
        self.note(warnings={caveat.message: caveat.stored()})

    def run_began(self, start_ns: int, pid: int, name: str, environment: Mapping[str, str]) -> None:
        self._runs += 1
        visible = self.started.visible_gpus
        self.note(
            runs={f"{self._key} {self._runs}": {"number": self._runs, "start_ns": start_ns}},
            processes={str(pid): processes.describe(name, environment) | {"own": True, "started": True}},
            # A process that sees one GPU must use that. In a container the driver hides its pid.
            pids={gpu: {str(pid): True} for gpu in visible if len(visible) == 1},
        )

    def run_ended(self, exit_code: int | None = None) -> None:
        end_ns = time.time_ns()
        if self._deadline_ns and end_ns > self._deadline_ns:
            end_ns = self._deadline_ns
            lasted = text.seconds(self._settings.duration_s or 0)
            message = f"The recording stopped after {lasted}, before the program did. Raise --duration to cover it all."
            self.warn(Caveat("duration_reached", message))
        status = {} if exit_code is None else {"exit_code": exit_code}
        self.note(runs={f"{self._key} {self._runs}": {"end_ns": end_ns, **status}})

    def finish(
        self, wanted: packing.Wanted, failed: bool = False, say: Callable[[str], None] = lambda line: None
    ) -> packing.Packed | None:
        """Stop, and write the file. None if other ranks go on. A rank that `failed` waits for none to start."""
        if self._packer:
            self._packer.stop()
        with self._leave(1 if failed else self._expected_ranks, say) as last, self._held:
            if not last:
                self._journal.close()
                return None
            left_s = (self._deadline_ns - time.time_ns()) / 1e9 if self._deadline_ns else self.started.tail_s
            if self._runs:
                time.sleep(max(0, min(self.started.tail_s, left_s)))
            self._sampler.stop()
            self._journal.note(ended=True)
            self._journal.close()
            packed = packing.pack_parts(self._file, wanted) if self.rotates else packing.pack(self._file, wanted)
            if packed.whole:
                naming.clean_up(self._file, self._replaces and packed.readings > 0)
            return packed

    def _leave(self, expected_ranks: int, say: Callable[[str], None]) -> AbstractContextManager[bool]:
        """Leave the recording, and give whether this is the last rank to do so."""
        return self._locks.leave(expected_ranks, _LateRanks(say)) if self._locks else nullcontext(True)

    def abandon(self) -> None:
        """Stop and remove the recording of a program that never started."""
        if self._packer:
            self._packer.stop()
        if not self._locks:
            self._sampler.stop()
        self._remove()

    def _remove(self) -> None:
        self._journal.close()
        with self._leave(1, lambda line: None) as last, self._held:
            if not last:
                return
            if self._locks:
                self._locks.release_rank()
                self._locks.wait_for_samplers()
                if journal.notes_of(self._file).get("runs"):  # other ranks did run
                    return
            naming.remove(self._file, self._replaces)
            for folder in self._new_folders:
                if folder.is_dir() and not any(folder.iterdir()):
                    folder.rmdir()


class _LateRanks:
    """Called while ranks are awaited: says whether they may still come, and tells the user of a long wait."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say, self._since, self._said = say, time.monotonic(), False

    def __call__(self) -> bool:
        if launcher.ranks_are_slurm_tasks(os.environ.get) and processes.is_last_slurm_task():
            return False
        if not self._said and time.monotonic() > self._since + 2:
            self._said = True
            self._say(
                f"Waiting up to {LATE_RANK_S} s for this host's other ranks to start recording. "
                "If only this one records, give -o a file and not a folder."
            )
        return True
