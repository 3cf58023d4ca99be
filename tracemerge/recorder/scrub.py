"""Take the environment and the command's secrets out of the files that a profiler wrote, since people share those.

Nsight Systems stores the environment of every process that it may read, and rocprofv3 that of the program.
"""

import json
import mmap
import os
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from pathlib import Path

from tracemerge.formats import launcher
from tracemerge.formats.atomic import replacing
from tracemerge.model import redact
from tracemerge.model.errors import TracemergeError
from tracemerge.recorder.processes import VISIBLE

_KEPT = (*launcher.RANK, *VISIBLE)  # the variables that a merge reads


def scrub(written: Iterable[Path], command: Sequence[str], keep_report: bool) -> None:
    """Clean these files and folders in place. An .nsys-rep cannot be edited, so it goes once it has been exported."""
    secrets = [os.fsencode(secret) for secret in sorted(redact.secrets_in(command), key=len, reverse=True)]
    files = [file for path in written for file in (path, *path.rglob("*")) if file.is_file()]
    unclean = []
    for file in files:
        try:
            if file.suffix not in (".nsys-rep", ".qdstrm"):
                if file.suffix in (".sqlite", ".db"):
                    _scrub_database(file, command)
                _overwrite(file, secrets)
            elif not keep_report and file.with_suffix(".sqlite") in files:
                file.unlink()
            elif not keep_report:
                unclean.append(f"{file} (nsys did not export it)")
        except (OSError, sqlite3.Error) as problem:
            unclean.append(f"{file} ({problem})")
    if unclean:
        raise TracemergeError(f"The environment could not be taken out of {', '.join(unclean)}. Do not share it.")


def _scrub_database(file: Path, command: Sequence[str]) -> None:
    masked = dict(zip(command, redact.command(command), strict=True))
    line, masked_line = " ".join(command), " ".join(redact.command(command))
    with replacing(file) as copy, closing(sqlite3.connect(file)) as db:

        def rewrite(table: str, column: str, where: str, clean: Callable[[str], str]) -> None:
            rows = db.execute(f'select rowid, cast({column} as blob) from "{table}" where {where}').fetchall()
            changed = [(clean(value.decode(errors="replace")), row) for row, value in rows if value]
            db.executemany(f'update "{table}" set {column} = ? where rowid = ?', changed)

        for (table,) in db.execute("select name from sqlite_master where type = 'table'").fetchall():
            if table == "StringIds":  # a process's variables, with zero bytes between them
                is_list = "instr(cast(value as blob), x'00') and instr(value, '=')"
                rewrite(table, "value", is_list, lambda value: _kept_variables(value, "\0"))
            elif table == "TARGET_INFO_SYSTEM_ENV":
                rewrite(table, "value", "name = 'DeviceEnvironment'", lambda value: _kept_variables(value, ";"))
            elif table == "META_DATA_CAPTURE":
                rewrite(table, "value", "name like '%:ARGUMENT%'", lambda word: masked.get(word, word))
                db.execute(
                    "delete from META_DATA_CAPTURE where name like '%:ENVIRONMENT_VARIABLE' and "
                    "substr(value, 1, instr(value, '=') - 1) not in (select value from json_each(?))",
                    [json.dumps(_KEPT)],
                )
            elif table.startswith("rocpd_info_process"):
                rewrite(table, "environment", "true", _kept_of_json)
                rewrite(table, "command", "true", lambda value: value.replace(line, masked_line))
        db.commit()
        db.execute("vacuum into ?", [str(copy)])  # old text lingers in the unused parts of pages


def _kept_variables(variables: str, separator: str) -> str:
    return separator.join(one for one in variables.split(separator) if one.partition("=")[0] in _KEPT)


def _kept_of_json(variables: str) -> str:
    try:
        return json.dumps({name: value for name, value in json.loads(variables).items() if name in _KEPT})
    except (ValueError, AttributeError):
        return "{}"


def _overwrite(file: Path, secrets: Sequence[bytes]) -> None:
    """Put as many stars in the place of each secret, which leaves a file of any uncompressed format whole."""
    if not secrets or not file.stat().st_size:
        return
    with file.open("r+b") as opened, mmap.mmap(opened.fileno(), 0) as content:
        for secret in secrets:
            at = 0
            while (at := content.find(secret, at)) >= 0:
                content[at : at + len(secret)] = b"*" * len(secret)
                at += len(secret)
