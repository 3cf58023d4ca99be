"""The one description of a result's tables and columns.

The columns' types in pandas, Parquet and SQLite come from here, and so do empty tables, the columns that results of
earlier releases lack, typed rows, and the manual's page of columns.
A missing figure is NaN in memory and null in files.
"""

from typing import Any

from tracemerge.model.schema import energy, parts, savings, sensors, serving, waiting
from tracemerge.model.schema.table import Table

# The tables that a Result has as attributes, in the manual's order.
_OF_RESULT: tuple[Table[Any], ...] = (
    energy.KERNELS,
    energy.REGIONS,
    energy.GROUPS,
    energy.MODULES,
    energy.SHAPES,
    energy.STEPS,
    energy.PER_UNIT,
    savings.ADVICE,
    savings.HALVED,
    energy.PROCESSES,
    energy.PROCESS_REGIONS,
    energy.REGION_KERNELS,
    waiting.WAITING,
    waiting.COLLECTIVES,
    energy.COUNTERS,
    serving.REQUESTS,
    serving.BATCHES,
    sensors.SENSORS,
    sensors.RUNS,
    sensors.POWER,
    sensors.SPANS,
    parts.STEP_PARTS,
    parts.GROUP_KERNELS,
    savings.SCHEDULE,
    savings.ORIGINS,
    savings.SAMPLED,
)
TABLES = {table.name: table for table in _OF_RESULT}
