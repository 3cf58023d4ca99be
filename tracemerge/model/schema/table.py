"""How a table of a result is declared, and what follows from that: its types, its empty form and its typed rows."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, Literal, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa

RegionPath = tuple[str, ...]  # names from the root down
Row = TypeVar("Row")
BOUNDS = "Its 95% bounds"  # the meaning of both columns of bounds that follow a figure

_TEXT = pd.Index([], dtype=str).dtype  # pandas' own type for text, which is `object` before pandas 3
_NAMES = pa.list_(pa.string())
# By annotation: the type's name in the manual, and its form in pandas and in Arrow.
_TYPES: dict[Any, tuple[str, Any, pa.DataType]] = {
    float: ("number", np.dtype(float), pa.float64()),
    int: ("integer", np.dtype(np.int64), pa.int64()),
    int | None: ("integer", pd.Int64Dtype(), pa.int64()),
    bool: ("boolean", np.dtype(bool), pa.bool_()),
    bool | None: ("boolean", pd.BooleanDtype(), pa.bool_()),
    str: ("text", _TEXT, pa.string()),
    str | None: ("text", _TEXT, pa.string()),
    list[str]: ("list", np.dtype(object), _NAMES),
    RegionPath: ("path", np.dtype(object), _NAMES),
    RegionPath | None: ("path", np.dtype(object), _NAMES),
}
_UNITS = {"j": "J", "w": "W", "s": "s", "ns": "ns", "hz": "Hz", "c": "°C"}  # by the last word of a column's name


def column(meaning: str, *, heading: str = "", refers_to: str = "", before: Any = None) -> Any:
    """Declare a column, as a field of a row's dataclass. Its type is its annotation, and its unit ends its name.

    Args:
        meaning: What the manual says of it.
        heading: If given, reports add the column to their table of these rows, under this heading.
        refers_to: The table whose key it holds.
        before: Its value in a result that was stored without it, or a function that computes that from the stored
            table. By default it is missing there.
    """
    return dataclasses.field(
        metadata={"meaning": meaning, "heading": heading, "refers_to": refers_to, "before": before}
    )


@dataclass(frozen=True)
class Column:
    """One column of a table. `column` explains the last four fields."""

    name: str
    kind: str  # number, integer, boolean, text, list or path
    dtype: Any
    arrow_type: pa.DataType
    meaning: str
    heading: str
    refers_to: str
    before: Callable[[pd.DataFrame], Any] | Any

    @property
    def unit(self) -> str:
        return _UNITS.get(self.name.rpartition("_")[2], "")


@dataclass(frozen=True)
class Table(Generic[Row]):
    """One table of a result. The docstring of `row`, a dataclass, says what a row stands for."""

    name: str
    row: type[Row]
    key: tuple[str, ...] = ()  # the columns that tell its rows apart
    summary: Literal["all", "some", "none"] = "all"  # which of its rows summary.json holds too
    searched: tuple[str, ...] = ()  # the columns that SQLite's full-text search covers
    added_with: str = ""  # if earlier releases lack the table: a key of summary.json that they lack too
    parquet_only: bool = False  # it is for tracemerge itself to read, and too large to store three times

    @cached_property
    def columns(self) -> dict[str, Column]:
        """The columns by name: the key, and then the others as declared."""
        fields = {field.name: field for field in dataclasses.fields(self.row)}  # type: ignore[arg-type]
        names = dict.fromkeys([*self.key, *fields])
        return {name: Column(name, *_TYPES[fields[name].type], **fields[name].metadata) for name in names}

    @cached_property
    def arrow_schema(self) -> pa.Schema:
        return pa.schema({name: one.arrow_type for name, one in self.columns.items()})

    def empty(self) -> pd.DataFrame:
        return self._empty.copy(deep=False)

    @cached_property
    def _empty(self) -> pd.DataFrame:
        return pd.DataFrame({name: pd.array([], one.dtype) for name, one in self.columns.items()})

    def conform(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Give a frame exactly this table's columns, with their types. Those that it lacks are filled with nulls."""
        names = frame.columns.tolist()
        if unknown := [name for name in names if name not in self.columns]:
            raise TypeError(f"the schema of {self.name} has no columns {unknown}")
        if not len(frame):
            return self.empty()
        if names == list(self.columns) and frame.dtypes.tolist() == [one.dtype for one in self.columns.values()]:
            return frame
        given, columns = dict(frame.items()), {}
        for name, one in self.columns.items():
            values = given[name] if name in given else pd.Series(None, frame.index, one.dtype)
            columns[name] = (values if values.dtype == one.dtype else values.astype(one.dtype)).array
        return pd.DataFrame(columns, frame.index)  # the copy joins columns of one type, so rows are selected faster

    def from_stored(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Conform a table that another release stored: add the columns that it lacks, and drop unknown ones."""
        lacking = {name: one.before for name, one in self.columns.items() if name not in frame}
        return self.conform(frame.assign(**lacking)[list(self.columns)])

    def rows(self, frame: pd.DataFrame) -> list[Row]:
        """List a frame's rows as typed objects. A missing number is NaN, and anything else that is missing is None."""
        if not len(frame):
            return []
        position = {name: number for number, name in enumerate(frame.columns.tolist())}
        cells = frame.to_numpy(object)[:, [position[name] for name in self.columns]]
        cells[pd.isna(cells) & np.array([one.kind != "number" for one in self.columns.values()])] = None
        return [self.row(**dict(zip(self.columns, values, strict=True))) for values in cells.tolist()]
