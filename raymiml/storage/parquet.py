"""Read a Parquet file, within the limits."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from raymiml.core import limits
from raymiml.core.errors import refusing
from raymiml.storage.location import Location


@contextmanager
def open_parquet(source: Location, **options: object) -> Iterator[pq.ParquetFile]:
    """Open a Parquet file after checking its declared sizes. A read error is an `InputError`."""
    errors = pa.ArrowException, OSError, UnicodeDecodeError
    readable = refusing(f"{source}: this is not a readable Parquet file", "", *errors)
    with source.open() as file, readable:
        parquet = pq.ParquetFile(file, **options)
        groups = [parquet.metadata.row_group(n) for n in range(parquet.num_row_groups)]
        limits.require_numbers(_n_values(parquet), source, file.size())
        limits.require_decompressed(sum(g.total_byte_size for g in groups), file.size(), source)
        yield parquet


def _n_values(parquet: pq.ParquetFile) -> int:
    """Count the values that the file's metadata declares, over all columns."""
    groups = (parquet.metadata.row_group(n) for n in range(parquet.num_row_groups))
    return sum(group.column(n).num_values for group in groups for n in range(group.num_columns))


def parquet_table(source: Location, use_threads: bool = True) -> pa.Table:
    """Read and validate a whole Parquet file."""
    with open_parquet(source) as parquet:
        table = parquet.read(use_threads=use_threads)
        table.validate(full=True)
    return table


def parquet_batches(source: Location, n_numbers: int, max_rows: int) -> Iterator[pa.Table]:
    """Yield a Parquet file's rows in tables of about `n_numbers` values, without reading ahead."""
    with open_parquet(source, buffer_size=2**20, pre_buffer=False) as file:
        n_rows = n_numbers * file.metadata.num_rows // max(1, _n_values(file))
        for batch in file.iter_batches(max(1, min(n_rows, max_rows)), use_threads=False):
            batch.validate(full=True)
            yield pa.Table.from_batches([batch])
