"""The rows of a Parquet file."""

from collections.abc import Iterator
from typing import Any

from swarm.corpus.readers import file as files
from swarm.corpus.readers.columns import plain_name
from swarm.corpus.readers.file import DataFile, too_long
from swarm.errors import SwarmError

_BATCH_BYTES = 1 << 22
_BATCH_ROWS = 256


def read_parquet(file: DataFile) -> Iterator[tuple[str, Any]]:
    """Only the columns that have strings or one number, and no images, sound or embeddings."""
    import pyarrow
    from pyarrow.parquet import ParquetFile

    row = 0
    try:
        # Writers compress inside the file, whatever they call it. The buffer keeps a huge row group on the disk.
        with file.path.open("rb") as raw, ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False) as table:
            columns = [field.name for field in table.schema_arrow if _is_read(field.name, str(field.type))]
            for group in range(table.num_row_groups):
                row_bytes = _bytes_per_row(table.metadata.row_group(group), columns)
                if row_bytes > 4 * files.MAX_RECORD_CHARACTERS:
                    raise too_long(f"{file.name}, at or after row {row + 1}")
                rows = min(_BATCH_ROWS, 1 + _BATCH_BYTES // (1 + row_bytes))
                for batch in table.iter_batches(rows, [group], columns, use_threads=False):
                    for record in batch.to_pylist():
                        row += 1
                        yield f"{file.name}, row {row}", record
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        where = f" after row {row}" if row else ""
        raise SwarmError(
            f"Cannot read {file.name} as Parquet{where}: {str(error).strip().rstrip('.')}. Fetch or export it again."
        ) from error


def _is_read(name: str, kind: str) -> bool:
    if plain_name(name) == "text":  # whatever it holds, so that no other column stands in for it unnoticed
        return True
    return kind.startswith(("int", "uint", "float", "double", "null")) or ("string" in kind and "binary" not in kind)


def _bytes_per_row(group: Any, columns: list[str]) -> int:
    chunks = map(group.column, range(group.num_columns))
    read = (chunk for chunk in chunks if {chunk.path_in_schema, chunk.path_in_schema.split(".")[0]} & set(columns))
    return int(sum(chunk.total_uncompressed_size for chunk in read) // max(1, group.num_rows))
