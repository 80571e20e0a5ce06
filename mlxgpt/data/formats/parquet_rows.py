"""Streams rows from Parquet, reading only the columns that could matter."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

from mlxgpt.archives import require_modest_expansion
from mlxgpt.data.class_names import name_classes, stored_class_names
from mlxgpt.data.example import Row
from mlxgpt.data.rows.advice import no_shape
from mlxgpt.data.rows.examples import columns_to_check
from mlxgpt.data.rows.shapes import find_shape
from mlxgpt.data.source import Reading, Source
from mlxgpt.errors import InputError
from mlxgpt.extras import install_advice
from mlxgpt.settings.data import DataSettings

_BATCH_ROWS = 64
_PROSE_RATIO = 10
_BYTES_PER_ITEM = 4


def read(source: Source, reading: Reading) -> Iterator[Row]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(
            f"{source.name}: reading Parquet needs pyarrow. {install_advice('parquet')}"
        ) from None
    with source.open() as stream:
        try:
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            yield from _rows(file, source, reading.options)
        except (pyarrow.ArrowException, OSError, OverflowError, UnicodeError) as error:
            raise InputError(f"{source.name}: not a readable Parquet file ({error})") from None


def _rows(file: Any, source: Source, options: DataSettings) -> Iterator[Row]:
    columns = tuple(file.schema_arrow.names)
    shape = find_shape(columns, options)
    if shape is None:
        # Arrow's types say enough for the advice: whether a column holds text, or an object.
        raise no_shape(columns, options, _placeholder_row(file.schema_arrow)).at(source.name)
    wanted = list(dict.fromkeys([*shape.columns, *columns_to_check(columns, options)]))
    own = [name for name in wanted if name not in source.class_names]  # A card's names are newer.
    restorers = {} if options.legacy_reading else _restorers(file.schema_arrow, own)
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    declared = sum(group.total_byte_size for group in groups)
    require_modest_expansion(source, declared)
    _check_lists(file, source, wanted)
    # A file that compresses far better than prose may hold one huge value, repeated in every row.
    batch_rows = _BATCH_ROWS if declared < _PROSE_RATIO * source.size else 1

    number = expanded = 0
    for batch in file.iter_batches(batch_rows, columns=wanted, use_threads=False):
        expanded += batch.nbytes  # A dictionary can repeat a value far beyond the declared size.
        require_modest_expansion(source, expanded)
        for row in batch.to_pylist():
            number += 1
            for column, restore in restorers.items():
                row[column] = restore(row[column])
            yield f"{source.name}, row {number}", dict.fromkeys(columns) | row


def _placeholder_row(schema: Any) -> dict[str, object]:
    import pyarrow.types

    return {
        field.name: {} if pyarrow.types.is_struct(field.type) else ""
        for field in schema
        if pyarrow.types.is_struct(field.type) or not field.type.num_fields
    }


def _restorers(schema: Any, columns: Sequence[str]) -> dict[str, Callable[[Any], Any]]:
    """For each column whose values Arrow changes in storing them, a function that undoes that."""
    restorers: dict[str, Callable[[Any], Any]] = {}
    class_names = _class_names(schema)
    for field in (field for field in schema if field.name in columns):
        if names := class_names.get(field.name):
            restorers[field.name] = partial(name_classes, names)
        elif field.type.num_fields:
            restorers[field.name] = _as_written(field.type)
    return restorers


def _class_names(schema: Any) -> dict[str, list[str]]:
    try:
        return stored_class_names(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, ValueError, LookupError, RecursionError):
        return {}


def _as_written(kind: Any) -> Callable[[Any], Any]:
    """Removes the null fields that Arrow adds to give every object in a column the same ones."""
    import pyarrow.types

    if pyarrow.types.is_struct(kind):
        inner = {field.name: _as_written(field.type) for field in kind}
        return lambda value: value and {k: inner[k](v) for k, v in value.items() if v is not None}
    if pyarrow.types.is_map(kind):  # Which comes as a list of pairs.
        item = _as_written(kind.item_type)
        return lambda pairs: None if pairs is None else {k: item(v) for k, v in pairs}
    if kind.num_fields and hasattr(kind, "value_type"):
        item = _as_written(kind.value_type)
        return lambda items: items and list(map(item, items))
    return lambda value: value


def _check_lists(file: Any, source: Source, used: Sequence[str]) -> None:
    """A list in one row can repeat a long value without end, so measure it before decoding."""
    import pyarrow.parquet

    leaves = {
        index: leaf.path
        for index, leaf in enumerate(file.schema)
        if leaf.max_repetition_level and leaf.path.startswith(tuple(f"{name}." for name in used))
    }
    expanded = 0
    with source.open() as stream:
        encoded = pyarrow.parquet.ParquetFile(stream, read_dictionary=list(leaves.values()))
        for group, index in product(range(file.num_row_groups), leaves):
            expanded += _BYTES_PER_ITEM * file.metadata.row_group(group).column(index).num_values
            require_modest_expansion(source, expanded)
            for column in encoded.read_row_group(group, [leaves[index]], use_threads=False).columns:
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
