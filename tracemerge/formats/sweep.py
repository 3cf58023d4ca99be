"""A sweep's record: what it is to run, what has run, and what must be put back.

The file holds `format` and the fields of a `SweepRecord`, as JSON.
"""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from tracemerge.formats.atomic import replacing
from tracemerge.model import redact
from tracemerge.model.errors import Caveat, TracemergeError

FORMAT = 3
FILE = "sweep.json"
VARIABLE = "TRACEMERGE_SWEEP"  # set in each run, whose recording will be moved
CLOCK, CAP = "mhz", "cap_w"  # settings of these names are checked against each recording
_COMMANDS = ("command", "launcher", "set_command", "get_command", "reset_command")
WAITING, DONE, FAILED, NOT_ACHIEVED = "waiting", "done", "failed", "not_achieved"


@dataclass(frozen=True)
class SweepPlan:
    """What a sweep is to do. The fields are stored as they are, and most are options of `tracemerge sweep`."""

    command: list[str]
    name: str  # of the setting, and of the runs' tag
    values: list[str]
    through: str = "words"  # how a value takes effect: words (as {NAME} in the commands), environment, or driver
    rounds: int = 5
    warm_up: int = 1
    cool_down_s: float = 5
    seed: int = 0
    devices: list[str] = field(default_factory=list)
    launcher: list[str] = field(default_factory=list)
    set_command: list[str] = field(default_factory=list)
    get_command: list[str] = field(default_factory=list)
    reset_command: list[str] = field(default_factory=list)
    region: str | None = None
    max_slowdown: float | None = None
    per: str | None = None
    step: str | None = None
    skip: int = 0
    work: dict[str, str] = field(default_factory=dict)
    scope: str | None = None
    # A second setting, of which every value runs with every value of the first.
    second_name: str | None = None
    second_values: list[str] = field(default_factory=list)
    second_through: str = "words"

    def factors(self) -> list["SweepPlan"]:
        """Give a plan of one setting for each that is swept."""
        if self.second_name is None:
            return [self]
        first = replace(self, second_name=None, second_values=[])
        return [first, replace(first, name=self.second_name, values=self.second_values, through=self.second_through)]

    def values_of(self, run: "SweepRun") -> dict[str, str]:
        """Give a run's value of each setting, by name."""
        return {self.name: run.value} | ({self.second_name: str(run.second_value)} if self.second_name else {})

    def label(self, run: "SweepRun") -> str:
        return ",".join(f"{name}={value}" for name, value in self.values_of(run).items())


@dataclass
class SweepRun:
    value: str
    round: int
    state: str = WAITING
    reason: str | None = None  # why it does not count
    folder: str | None = None  # within the sweep's
    exit_code: int | None = None
    achieved: str | None = None  # the setting as it was read back or recorded
    start_temperature_c: float | None = None
    second_value: str | None = None


@dataclass
class SweepRecord:
    plan: SweepPlan
    directory: str  # where the commands run
    runs: list[SweepRun]  # in the order in which they are taken
    host: str = ""
    # What may be changed right now, and the state to go back to: by GPU, or under "site" for the site's commands.
    # The key of a second setting's GPU ends in a space and that setting's name.
    changed: dict[str, dict[str, float]] = field(default_factory=dict)
    id: str = field(default_factory=lambda: os.urandom(8).hex())
    masked: bool = False  # the commands lack their secrets, as they do in the file

    def left_out(self) -> list[Caveat]:
        """Warn of the runs that give no figures."""
        found = [
            Caveat(
                "run_left_out" if run.state == FAILED else "setting_not_achieved",
                f"Round {run.round} of {self.plan.label(run)} is left out: {run.reason}.",
            )
            for run in self.runs
            if run.state in (FAILED, NOT_ACHIEVED)
        ]
        if waiting := sum(run.state == WAITING for run in self.runs):
            message = f"{waiting} of {len(self.runs)} runs are still to be taken. Use `tracemerge sweep --resume`."
            found.append(Caveat("sweep_unfinished", message))
        return found


def fill_in(words: list[str], values: Mapping[str, str]) -> list[str]:
    """Put values where their {NAME} stands in a command."""
    return [re.sub(r"\{(\w+)\}", lambda found: values.get(found[1], found[0]), word) for word in words]


def load(folder: Path) -> SweepRecord:
    file = folder / FILE
    try:
        stored = json.loads(file.read_bytes())
        if stored["format"] > FORMAT:
            raise TracemergeError(
                f"{file} has format {stored['format']}, and this version reads up to {FORMAT}. Upgrade tracemerge."
            )
        runs = [SweepRun(**run) for run in stored["runs"]]
        plan, later = SweepPlan(**stored["plan"]), {key: stored[key] for key in ("id", "masked") if key in stored}
        return SweepRecord(plan, stored["directory"], runs, stored["host"], dict(stored["changed"]), **later)
    except OSError as problem:
        raise TracemergeError(f"Cannot read {file}: {problem.strerror}. Name the folder of a sweep.") from None
    except (ValueError, LookupError, TypeError) as problem:
        raise TracemergeError(
            f"{file} is damaged ({problem}). Check the GPUs' settings by hand, and start a new sweep."
        ) from None


def load_to_run(folder: Path) -> SweepRecord:
    """Load a sweep with the secrets that its commands need, if it has any left to run."""
    record = load(folder)
    if not record.masked or not _has_commands_to_run(record):
        return record
    try:
        plan = replace(record.plan, **json.loads(secrets_file(record).read_bytes()))
    except (OSError, ValueError, TypeError):
        raise TracemergeError(
            f"The commands of {folder} hold secrets, which only the account that began the sweep has, in "
            f"{secrets_file(record)}. Go on there, or write them in place of {redact.MASK} in {folder / FILE} and set "
            "its `masked` to false."
        ) from None
    return replace(record, plan=plan, masked=False)


def _has_commands_to_run(record: SweepRecord) -> bool:
    return bool(record.changed) or any(run.state == WAITING for run in record.runs)


def secrets_file(record: SweepRecord) -> Path:
    """Name the file, outside the sweep's folder, that holds an unfinished sweep's commands with their secrets."""
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    return Path(state, "tracemerge", f"sweep-{Path(str(record.id)).name}.json")


def _with_secrets_put_away(record: SweepRecord) -> SweepRecord:
    """Mask the commands. They stay whole, where only this user can read them, for as long as resuming needs them."""
    commands = {name: getattr(record.plan, name) for name in _COMMANDS}
    masked: dict[str, Any] = {name: redact.command(words) for name, words in commands.items()}
    if masked == commands:
        return record
    file = secrets_file(record)
    with suppress(OSError):  # the sweep runs all the same, and `load_to_run` says what to do
        if not _has_commands_to_run(record):
            file.unlink()
        elif not file.exists():
            file.parent.mkdir(0o700, parents=True, exist_ok=True)
            file.touch(0o600)
            file.write_text(json.dumps(commands), encoding="utf-8")
    return replace(record, plan=replace(record.plan, **masked), masked=True)


def save(record: SweepRecord, folder: Path) -> None:
    """Write the record whole and flush it, since a setting is changed only once it can be undone from here."""
    stored = {"format": FORMAT, **asdict(_with_secrets_put_away(record))}
    try:
        with replacing(folder / FILE) as partial:
            partial.write_text(json.dumps(stored, indent=1), encoding="utf-8")
    except OSError as problem:
        raise TracemergeError(f"Cannot write {folder / FILE}: {problem.strerror}. Make room, and resume.") from None
