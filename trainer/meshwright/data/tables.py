"""The rows of a Parquet or Arrow file. PyArrow is imported only when there is one."""

import contextlib
import io
import json
from collections.abc import Callable, Iterator
from typing import Any

from meshwright.data.files import BadRecord, DataFile, RawReader
from meshwright.data.record_kinds import columns_to_read

_ROWS_AT_ONCE = 256


def group_sizes(file: DataFile) -> list[int]:
    """The bytes of each of a Parquet file's row groups, before compression."""
    with _parquet(file, lambda _: None) as table:
        return [table.metadata.row_group(i).total_byte_size for i in range(table.num_row_groups)]


def read_parquet(
    file: DataFile, span: tuple[int, int] | None, advance: Callable[[int], None]
) -> Iterator[tuple[int, Any]]:
    """Yields the numbered rows of the row groups in `span`, with only the columns that are used."""
    with _parquet(file, advance) as table:
        first, end = span or (0, table.num_row_groups)
        columns = columns_to_read(table.schema_arrow.names, file.options)
        batches = (
            batch
            for group in range(first, end)
            for batch in table.iter_batches(_ROWS_AT_ONCE, [group], columns, use_threads=False)
        )
        before = sum(table.metadata.row_group(i).num_rows for i in range(first))
        yield from enumerate((row for batch in batches for row in _rows(batch)), before + 1)


def read_arrow(file: DataFile, advance: Callable[[int], None]) -> Iterator[tuple[int, Any]]:
    """Yields the numbered rows of an Arrow stream, as the datasets library writes, or of a Feather file."""
    import pyarrow.ipc

    with _sound("Arrow"):
        if file.read_range(0, 6) == b"ARROW1":
            reader = pyarrow.ipc.open_file(io.BufferedReader(RawReader(file, advance)))
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pyarrow.ipc.open_stream(file.open(advance))
        columns = columns_to_read(reader.schema.names, file.options)
        slices = (
            batch.select(columns).slice(start, _ROWS_AT_ONCE)
            for batch in batches
            for start in range(0, batch.num_rows, _ROWS_AT_ONCE)
        )
        yield from enumerate((row for batch in slices for row in _rows(batch)), 1)


def _rows(batch: Any) -> list[dict[str, Any]]:
    rows = _in_microseconds(batch).to_pylist()
    for column in batch.schema:
        if (restore := _restorer(column.type)) is not None:
            for row in rows:
                row[column.name] = restore(row[column.name])
    return rows


def _in_microseconds(batch: Any) -> Any:
    """Python's times have no nanoseconds, and PyArrow refuses to drop them unless it is told to."""
    import pyarrow

    coarser = {pyarrow.duration("ns"): pyarrow.duration("us"), pyarrow.time64("ns"): pyarrow.time64("us")}
    for index, column in enumerate(batch.schema):
        if getattr(kind := column.type, "unit", None) == "ns":
            kind = coarser.get(kind) or pyarrow.timestamp("us", kind.tz)
            batch = batch.set_column(index, column.name, batch[index].cast(kind, safe=False))
    return batch


def _restorer(kind: Any) -> Callable[[Any], Any] | None:
    """A function that turns values of this Arrow type back into what was saved, or None if none is needed."""
    from pyarrow import types

    if getattr(kind, "extension_name", "") == "arrow.json":
        return _unless_null(json.loads)
    if types.is_map(kind):
        item = _restorer(kind.item_type) or _same
        return _unless_null(lambda pairs: {key: item(value) for key, value in pairs})
    if types.is_struct(kind):
        return _unless_null(_struct_restorer(kind))
    if hasattr(kind, "value_field") and (inner := _restorer(kind.value_type)):
        return _unless_null(lambda values: list(map(inner, values)))
    return None


def _unless_null(restore: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: None if value is None else restore(value)


def _struct_restorer(kind: Any) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """Drops the null keys that a table adds to an object because other objects in its column have them.

    A key that is null in every object was saved as null. It stays in the objects that have all other keys.
    """
    from pyarrow import types

    inner = {field.name: _restorer(field.type) or _same for field in kind}
    typed = [field.name for field in kind if not types.is_null(field.type)]

    def restore(value: dict[str, Any]) -> dict[str, Any]:
        is_whole = all(value[name] is not None for name in typed)
        is_message = "role" in value or "from" in value
        return {
            name: inner[name](item)
            for name, item in value.items()
            if item is not None or is_whole or (is_message and name in ("content", "value"))
        }

    return restore


def _same(value: Any) -> Any:
    return value


@contextlib.contextmanager
def _parquet(file: DataFile, advance: Callable[[int], None]) -> Iterator[Any]:
    import pyarrow.parquet

    with (
        _sound("Parquet"),
        pyarrow.parquet.ParquetFile(RawReader(file, advance), buffer_size=2**22, pre_buffer=False) as table,
    ):
        yield table


@contextlib.contextmanager
def _sound(format: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, ValueError) as error:
        raise BadRecord(0, f"this is not a sound {format} file: {error}") from None
