"""Reads Parquet and Arrow files as numbered records. pyarrow is slow to import, so only they import this module."""

from collections.abc import Iterator
from typing import IO, Any

import pyarrow
import pyarrow.compute
import pyarrow.parquet

from did_megatron.data_pipeline.readers import ReadOptions, Records, damaged, missing_field, path_to
from did_megatron.data_pipeline.sources import Source
from did_megatron.errors import InputError

_BATCH_ROWS = 128


def read_columnar(file: IO[bytes], source: Source, options: ReadOptions) -> Records:
    first_row = 1
    try:
        if source.format == "parquet":
            table = pyarrow.parquet.ParquetFile(
                file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
            )
            start, stop, _ = source.share or (0, None, 0)
            first_row += sum(table.metadata.row_group(group).num_rows for group in range(start))
            groups = range(table.num_row_groups)[start:stop]
            paths = _paths_in(table.schema_arrow, source, options)
            batches = table.iter_batches(_BATCH_ROWS, groups, list(paths), use_threads=False)
        else:
            is_stream = file.read(6) != b"ARROW1"
            file.seek(0)
            table = (pyarrow.ipc.open_stream if is_stream else pyarrow.ipc.open_file)(file)
            paths = _paths_in(table.schema, source, options)
            batches = table if is_stream else map(table.get_batch, range(table.num_record_batches))
        yield from enumerate((row for batch in batches for row in _rows_of(batch, paths)), first_row)
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise damaged(source, error) from None


def row_group_sizes(file: IO[bytes], source: Source) -> list[int]:
    """The uncompressed size of each row group of a Parquet file."""
    try:
        metadata = pyarrow.parquet.read_metadata(file)
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise damaged(source, error) from None
    return [metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups)]


def _paths_in(schema: Any, source: Source, options: ReadOptions) -> dict[str, list[str]]:
    """Each field's path: its column, and then the keys through any nested structs."""
    columns = _nested_names(schema)
    paths = {field: path_to(field, columns) for field in (*options.fields, *options.optional) or columns}
    paths = {field: path for field, path in paths.items() if path or field not in options.optional}
    for field, path in paths.items():
        if not path:
            raise InputError(f"{source.name}: {missing_field(field, columns, options)}")
        if (count := schema.names.count(path[0])) > 1:
            raise InputError(f"{source.name}: {count} columns are called {path[0]!r}")
    return paths


def _nested_names(columns: Any) -> dict[str, Any]:
    return {column.name: pyarrow.types.is_struct(column.type) and _nested_names(column.type) for column in columns}


def _rows_of(batch: Any, paths: dict[str, list[str]]) -> Iterator[dict[str, Any]]:
    columns = {}
    for field, (name, *inner) in paths.items():
        batch[name].validate(full=True)  # Arrow does not check a file's offsets by itself
        columns[field] = pyarrow.compute.struct_field(batch[name], inner) if inner else batch[name]
    chosen = pyarrow.record_batch(columns)
    for start in range(0, len(batch), _BATCH_ROWS):
        yield from chosen.slice(start, _BATCH_ROWS).to_pylist()
