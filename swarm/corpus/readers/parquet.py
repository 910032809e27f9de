"""The rows of a Parquet file."""

from collections.abc import Iterator, Sequence
from typing import Any

from swarm.corpus.readers.file import DataFile
from swarm.errors import SwarmError

_BATCH_BYTES = 1 << 22
_BATCH_ROWS = 256


def read_parquet(file: DataFile, columns: Sequence[str] | None = None) -> Iterator[tuple[str, Any]]:
    """Without `columns`, all but those that hold images, sound and other bytes."""
    import pyarrow
    import pyarrow.parquet

    row = 0
    try:
        # Writers compress inside the file, whatever they call it. The buffer keeps a huge row group on the disk.
        with (
            file.path.open("rb") as raw,
            pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False) as table,
        ):
            columns = columns or [field.name for field in table.schema_arrow if _may_hold_text(str(field.type))]
            for group in range(table.num_row_groups):
                size = table.metadata.row_group(group)
                rows = min(_BATCH_ROWS, 1 + _BATCH_BYTES * size.num_rows // max(1, size.total_byte_size))
                for batch in table.iter_batches(rows, [group], columns, use_threads=False):
                    for record in batch.to_pylist():
                        row += 1
                        yield f"{file.name}, row {row}", record
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        where = f" after row {row}" if row else ""
        raise SwarmError(
            f"Cannot read {file.name} as Parquet{where}: {str(error).strip().rstrip('.')}. Fetch or export it again."
        ) from error


def _may_hold_text(type_name: str) -> bool:
    return "string" in type_name and "binary" not in type_name
