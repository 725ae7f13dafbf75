"""Read a Parquet file, within the limits."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.storage.location import Location


@contextmanager
def opened(source: Location, **options: object) -> Iterator[pq.ParquetFile]:
    """Open a Parquet file after checking its declared sizes. A read error is an `InputError`."""
    with source.open() as file:
        try:
            parquet = pq.ParquetFile(file, **options)
            groups = [parquet.metadata.row_group(n) for n in range(parquet.num_row_groups)]
            limits.require_numbers(n_values(parquet), source, file.size())
            limits.require_decompressed(sum(g.total_byte_size for g in groups), file.size(), source)
            yield parquet
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise InputError(f"{source}: this is not a readable Parquet file: {error}") from error


def n_values(parquet: pq.ParquetFile) -> int:
    """Count the values that the file's metadata declares, over all columns."""
    groups = (parquet.metadata.row_group(n) for n in range(parquet.num_row_groups))
    return sum(group.column(n).num_values for group in groups for n in range(group.num_columns))


def as_table(batch: pa.RecordBatch) -> pa.Table:
    """Validate a batch of a file's rows, and give it as a table."""
    batch.validate(full=True)
    return pa.Table.from_batches([batch])


def parquet_table(source: Location, use_threads: bool = True) -> pa.Table:
    """Read and validate a whole Parquet file."""
    with opened(source) as parquet:
        table = parquet.read(use_threads=use_threads)
        table.validate(full=True)
    return table
