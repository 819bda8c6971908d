"""Parquet, read a few rows at a time."""

from collections.abc import Iterator
from pathlib import Path

from gensweep.core.errors import UserError
from gensweep.data.rows import Row, convert_arrow_row


def read_parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as table:
            for batch in table.iter_batches(batch_size=64, use_threads=False):
                yield from map(convert_arrow_row, batch.to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} cannot be read as Parquet: {error}") from error
