"""A learned prior on kernels' power, as one Parquet file. docs/reference/formats.md describes it."""

import json
from dataclasses import asdict
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tracemerge import __version__
from tracemerge.formats.atomic import replacing
from tracemerge.model.errors import TracemergeError
from tracemerge.model.prior import GpuModel, PowerPrior

FORMAT = 1
SHIPPED = Path(__file__).with_name("prior.parquet")
_KEY = b"tracemerge.prior"
_REMEDY = "Name a file that `tracemerge learn` wrote."


def write(prior: PowerPrior, path: Path) -> None:
    """Store a prior. Its features keep seven digits, far more than they are known to."""
    about = {
        "format": FORMAT,
        "version": __version__,
        "gpus": {name: asdict(gpu) for name, gpu in prior.gpus.items()},
        "spreads": prior.spreads,
        "scales": prior.scales,
    }
    samples = prior.samples.astype(dict.fromkeys(prior.samples.select_dtypes(float), "float32"))
    table = pa.Table.from_pandas(samples, preserve_index=False).replace_schema_metadata({_KEY: json.dumps(about)})
    with replacing(path) as partial, partial.open("wb") as file:
        pq.write_table(table, file, compression="zstd")


def read(path: Path) -> PowerPrior:
    """Open a stored prior, or say why the file is none."""
    try:
        with path.open("rb") as file:
            table = pq.ParquetFile(file).read(use_threads=False)
        about = json.loads((table.schema.metadata or {})[_KEY])
        if about["format"] > FORMAT:
            raise TracemergeError(
                f"{path} is a prior of format {about['format']}, and this version reads up to format {FORMAT}. "
                "Upgrade tracemerge, or learn the prior again."
            )
        samples = table.to_pandas(use_threads=False)
        samples = samples.astype(dict.fromkeys(samples.select_dtypes("float32"), float))
        gpus = {name: GpuModel(**gpu) for name, gpu in about["gpus"].items()}
        return PowerPrior(samples, gpus, about["spreads"], about["scales"])
    except OSError as problem:
        raise TracemergeError(f"Cannot read {path}: {problem.strerror or problem}. {_REMEDY}") from None
    except (pa.ArrowException, KeyError, TypeError, ValueError):
        raise TracemergeError(f"{path} is not a prior on kernels' power. {_REMEDY}") from None
