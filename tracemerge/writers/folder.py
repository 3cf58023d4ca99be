"""An output folder whose files appear whole or not at all, and in which only our own files are ever replaced."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tracemerge.model.errors import TracemergeError

MANIFEST = ".tracemerge-files.json"


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield an empty folder. What is written to it moves into `folder` if the block succeeds."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as stage:
            yield Path(stage)
            _publish(Path(stage), folder)
    except OSError as problem:
        raise TracemergeError(
            f"Cannot write to {folder}: {problem.strerror or problem}. Make room, or name another folder with -o."
        ) from None
    finally:
        for path in created:
            with suppress(OSError):  # it holds the results
                path.rmdir()


def _publish(stage: Path, folder: Path) -> None:
    names, earlier = sorted(path.name for path in stage.iterdir()), _written_before(folder)
    if foreign := [name for name in names if name not in earlier and (folder / name).exists()]:
        raise TracemergeError(
            f"{folder / foreign[0]} exists and tracemerge did not write it. Move it, or name another folder with -o."
        )
    # Claim the names first, so that a rerun can still replace them if this one is cut short.
    _claim(stage, folder, sorted(earlier.union(names)))
    for name in names:
        (stage / name).replace(folder / name)
    for name in earlier.difference(names):
        (folder / name).unlink(missing_ok=True)
    _claim(stage, folder, names)


def _claim(stage: Path, folder: Path, names: list[str]) -> None:
    (stage / MANIFEST).write_text(json.dumps(names), encoding="utf-8")
    (stage / MANIFEST).replace(folder / MANIFEST)


def _written_before(folder: Path) -> set[str]:
    try:
        return {Path(name).name for name in json.loads((folder / MANIFEST).read_text(encoding="utf-8"))}
    except (FileNotFoundError, ValueError, TypeError):
        return set()
