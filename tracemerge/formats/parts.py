"""The names and times of a rotating recording's files, its parts. docs/reference/formats.md describes them."""

import re
import time
from pathlib import Path
from typing import NamedTuple

_NAME = re.compile(r"(.+\.\d{8}T\d{6}Z)\.(\d{5,})\.parquet(\.(gz|xz|bz2|zst))?")  # host, start and number


class Rotation(NamedTuple):
    """When each part is written. Every writer works that out by itself, from a clock that is never set."""

    began_ns: int  # monotonic
    every_ns: int

    def number_now(self) -> int:
        return (time.monotonic_ns() - self.began_ns) // self.every_ns + 1

    def seconds_left(self, number: int) -> float:
        """Return how much longer a part is written."""
        return (self.began_ns + number * self.every_ns - time.monotonic_ns()) / 1e9


def first_name(host: str, unix_s: float) -> str:
    """Name the first part of a recording that begins at this time."""
    return f"{host}.{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime(unix_s))}.00001.parquet"


def number_of(path: Path) -> int | None:
    """Return a part's number, from 1, or None if this is not the name of one."""
    return int(found[2]) if (found := _NAME.fullmatch(path.name)) else None


def sibling(path: Path, number: int) -> Path:
    """Name another part of the same recording. A file that is no part is its own only one."""
    return path.with_name(f"{found[1]}.{number:05}.parquet") if (found := _NAME.fullmatch(path.name)) else path


def existing(path: Path) -> list[Path]:
    """List the parts of this one's recording that are there, in order."""
    first = sibling(path, 1)
    found = [other for other in path.parent.iterdir() if sibling(other, 1) == first]
    return sorted(found, key=lambda part: number_of(part) or 0)


def of_other_recordings(path: Path) -> list[Path]:
    """List the parts that this one's host wrote to its folder in other recordings."""
    host, first = path.name.rsplit(".", 3)[0], sibling(path, 1)
    found = (other for other in path.parent.iterdir() if number_of(other) and sibling(other, 1) != first)
    return sorted(other for other in found if other.name.rsplit(".", 3)[0] == host)
