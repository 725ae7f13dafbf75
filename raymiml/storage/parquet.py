"""A Parquet file as an Arrow table, within the limits."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from raymiml.core import limits
from raymiml.core.errors import InputError
from raymiml.storage.location import Location


@contextmanager
def opened(source: Location, **options: object) -> Iterator[pq.ParquetFile]:
    with source.open() as file:
        try:
            parquet = pq.ParquetFile(file, **options)
            groups = [parquet.metadata.row_group(n) for n in range(parquet.num_row_groups)]
            limits.require_numbers(n_values(parquet), source, file.size())
            limits.require_unpacked(sum(g.total_byte_size for g in groups), file.size(), source)
            yield parquet
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise InputError(f"{source}: this is not a readable Parquet file: {error}") from error


def n_values(parquet: pq.ParquetFile) -> int:
    groups = (parquet.metadata.row_group(n) for n in range(parquet.num_row_groups))
    return sum(group.column(n).num_values for group in groups for n in range(group.num_columns))


def parquet_table(source: Location) -> pa.Table:
    with opened(source) as parquet:
        table = parquet.read()
        table.validate(full=True)
    return table
