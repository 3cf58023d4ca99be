"""Work through long columns a block at a time, on all cores.

A block's intermediate arrays stay small and in the cache, and NumPy and Arrow work without the interpreter's lock.
Blocks have a fixed size and are joined in order, so that no result depends on the number of cores.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import reduce
from itertools import chain, islice
from operator import add
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

BLOCK_ROWS = 1 << 18
_WORTH_THREADS = 1 << 21  # with fewer rows, a simple function is done before threads have started
_MOST_THREADS = 8  # more would only wait for the interpreter's lock

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def cores() -> int:
    """Count the cores that this process may use, which under Slurm are not all."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """Yield the function's result for each item, in order. Unlike `Executor.map`, this holds only a few at once."""
    items, threads = iter(items), min(cores(), _MOST_THREADS)
    first = list(islice(items, 2))
    if len(first) < 2 or threads < 2:
        yield from map(function, chain(first, items))
        return
    with ThreadPoolExecutor(threads) as pool:
        begun: deque[Future[_Result]] = deque()
        for item in chain((first.pop(0) for _ in range(2)), items):
            begun.append(pool.submit(function, item))
            if len(begun) > threads:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()


def blocks(rows: int, size: int | None = None) -> list[slice]:
    """Cut so many rows into blocks. No rows give one empty block."""
    size = size or BLOCK_ROWS
    return [slice(first, first + size) for first in range(0, max(rows, 1), size)]


def by_block(function: Callable[..., _Result], *columns: NDArray[Any]) -> Iterator[_Result]:
    """Yield the function's result for each block of the columns."""
    return in_threads(lambda block: function(*(column[block] for column in columns)), blocks(len(columns[0])))


def sum_blocks(function: Callable[..., _Result], *columns: NDArray[Any]) -> _Result:
    """Add up the function's results for the blocks of the columns."""
    return reduce(add, by_block(function, *columns))


def map_blocks(function: Callable[..., NDArray[Any]], *columns: NDArray[Any]) -> NDArray[Any]:
    """Compute `function(*columns)`, where each row of the result needs only that row of the columns."""
    if (rows := len(columns[0])) <= BLOCK_ROWS:
        return function(*columns)
    result = np.empty(rows, function(*(column[:1] for column in columns)).dtype)

    def fill(block: slice) -> None:
        result[block] = function(*(column[block] for column in columns))

    deque((in_threads if rows > _WORTH_THREADS else map)(fill, blocks(rows)), 0)
    return result
