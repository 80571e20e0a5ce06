"""Streams rows from Parquet, reading only the columns that are used."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from mlxgpt.archives import require_modest_expansion
from mlxgpt.data.example import Row
from mlxgpt.data.omissions import Omissions
from mlxgpt.data.shapes import explain_columns, find_shape
from mlxgpt.data.source import Source
from mlxgpt.data_settings import DataSettings
from mlxgpt.errors import InputError

_BATCH_ROWS = 64
_PROSE_RATIO = 10
_BYTES_PER_ITEM = 4


def read_parquet_rows(source: Source, options: DataSettings, omissions: Omissions) -> Iterator[Row]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(
            f"{source.name}: reading Parquet needs pyarrow: pip install 'mlxgpt[parquet]'"
        ) from None
    with source.open() as stream:
        try:
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            yield from _rows(file, source, options, omissions)
        except (pyarrow.ArrowException, OSError, OverflowError) as error:
            raise InputError(f"{source.name}: not a readable Parquet file ({error})") from None


def _rows(file: Any, source: Source, options: DataSettings, omissions: Omissions) -> Iterator[Row]:
    columns = tuple(file.schema_arrow.names)
    shape = find_shape(columns, options)
    if shape is None:
        raise InputError(f"{source.name}: {explain_columns(columns, options)}")
    omissions.add_columns(shape.unused(columns), source.name)
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    declared = sum(group.total_byte_size for group in groups)
    require_modest_expansion(source, declared)
    _check_lists(file, source, shape.columns)
    # A file that packs far better than prose may hold one huge value, repeated in every row.
    batch_rows = _BATCH_ROWS if declared < _PROSE_RATIO * source.size else 1

    number = expanded = 0
    for batch in file.iter_batches(batch_rows, columns=shape.columns, use_threads=False):
        expanded += batch.nbytes  # A dictionary can repeat a value far beyond the declared size.
        require_modest_expansion(source, expanded)
        for row in batch.to_pylist():
            number += 1
            yield f"{source.name}, row {number}", row


def _check_lists(file: Any, source: Source, used: Sequence[str]) -> None:
    """A list in one row can repeat a long value without end, so it is measured still packed."""
    import pyarrow.parquet

    leaves = {
        index: leaf.path
        for index, leaf in enumerate(file.schema)
        if leaf.max_repetition_level and leaf.path.startswith(tuple(f"{name}." for name in used))
    }
    expanded = 0
    with source.open() as stream:
        packed = pyarrow.parquet.ParquetFile(stream, read_dictionary=list(leaves.values()))
        for group, index in product(range(file.num_row_groups), leaves):
            expanded += _BYTES_PER_ITEM * file.metadata.row_group(group).column(index).num_values
            require_modest_expansion(source, expanded)
            for column in packed.read_row_group(group, [leaves[index]], use_threads=False).columns:
                expanded += sum(map(_repeated_bytes, column.chunks))
            require_modest_expansion(source, expanded)


def _repeated_bytes(array: Any) -> int:
    import pyarrow.compute

    if isinstance(array, pyarrow.DictionaryArray):
        lengths = pyarrow.compute.binary_length(array.dictionary).take(array.indices)
        return int(pyarrow.compute.sum(lengths, min_count=0).as_py())
    if isinstance(array, pyarrow.StructArray):
        return sum(map(_repeated_bytes, array.flatten()))
    return _repeated_bytes(array.values) if array.type.num_fields else 0
