"""The rows of a Parquet file."""

from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from swarm.corpus.readers.batches import (
    BATCH_BYTES,
    MAX_EXPANSION,
    Rows,
    check_expansion,
    has_media,
    is_media,
    is_read,
    max_row_bytes,
)
from swarm.corpus.readers.file import DataFile, too_long
from swarm.corpus.readers.parquet_pages import page_sizes

_BATCH_ROWS = 256
_LIST_ITEM_BYTES = 16  # while it is decoded, even if it is null


def read_parquet(file: DataFile) -> Iterator[tuple[str, Any]]:
    from pyarrow.parquet import ParquetFile

    rows = Rows(file, "Parquet")
    # Writers compress inside the file, whatever they call it.
    with rows.explained(), file.open_raw() as raw:
        whole = ParquetFile(raw)
        media = [field.name for field in whole.schema_arrow if is_media(field)]
        wanted = [field.name for field in whole.schema_arrow if is_read(field)]
        for number in range(whole.num_row_groups):
            group = whole.metadata.row_group(number)
            # An image's file name, which may be null, shows that there is one without loading it.
            names = [chunk for chunk in _chunks(group, media) if chunk.path_in_schema.endswith(".path")]
            selected = wanted + [chunk.path_in_schema for chunk in names]
            for batch in _group_batches(raw, whole.metadata, number, selected, rows):
                columns = dict(zip(batch.schema.names, batch.columns, strict=True))
                unread = {name: True for name in media if name not in columns}
                columns |= {name: has_media(columns[name]) for name in media if name in columns}
                for place, record in rows.of(columns, batch.num_rows):
                    yield place, record | unread


def parquet_batches(file: DataFile, rows: Rows) -> Iterator[Any]:
    """Yield the file's batches, with all of its columns."""
    from pyarrow.parquet import ParquetFile

    with file.open_raw() as raw:
        whole = ParquetFile(raw)
        for number in range(whole.num_row_groups):
            for batch in _group_batches(raw, whole.metadata, number, whole.schema_arrow.names, rows):
                yield batch.replace_schema_metadata(whole.schema_arrow.metadata)


def _group_batches(raw: BinaryIO, metadata: Any, number: int, columns: list[str], rows: Rows) -> Iterable[Any]:
    from pyarrow.parquet import ParquetFile

    group = metadata.row_group(number)
    chunks = _chunks(group, columns)
    batch_rows = _safe_batch_rows(raw, chunks, group.num_rows, rows.ahead)
    shared = [chunk.path_in_schema for chunk in chunks if _is_read_as_dictionary(chunk)]
    # The buffer keeps a huge row group on the disk.
    table = ParquetFile(raw, metadata=metadata, read_dictionary=shared, buffer_size=1 << 16, pre_buffer=False)
    batches: Iterable[Any] = table.iter_batches(batch_rows, [number], columns, use_threads=False)
    return batches


def _chunks(group: Any, columns: list[str]) -> list[Any]:
    chunks = map(group.column, range(group.num_columns))
    return [chunk for chunk in chunks if {chunk.path_in_schema, chunk.path_in_schema.split(".")[0]} & set(columns)]


def _safe_batch_rows(raw: BinaryIO, chunks: list[Any], rows: int, place: str) -> int:
    """How many rows to decode at once. Refuses what could not be decoded in little memory."""
    packed = sum(chunk.total_compressed_size for chunk in chunks)
    items = _LIST_ITEM_BYTES * sum(chunk.num_values - rows for chunk in chunks)
    row_bytes = (sum(chunk.total_uncompressed_size for chunk in chunks) + items) // max(1, rows)
    if row_bytes > max_row_bytes():
        raise too_long(place)
    check_expansion(place, packed, items)
    pages = 0
    for chunk in chunks:
        size = chunk.total_uncompressed_size
        if "DELTA_BYTE_ARRAY" in chunk.encodings:  # each value may repeat all of the one before
            row_bytes += size
        if size > max(BATCH_BYTES, MAX_EXPANSION * chunk.total_compressed_size):  # the average may hide huge rows
            pages += max(page_sizes(raw, _start(chunk), chunk.total_compressed_size), default=0)
    check_expansion(place, packed, pages)
    return int(min(_BATCH_ROWS, 1 + BATCH_BYTES // (1 + max(row_bytes, pages // 4))))


def _is_read_as_dictionary(chunk: Any) -> bool:
    """Whether to read a column chunk as a dictionary.

    That keeps a repeated value in memory once, but also keeps every other value until the chunk ends.
    """
    if not chunk.has_dictionary_page or any(name.startswith("DELTA") for name in chunk.encodings):
        return False
    is_mostly_dictionary = 2 * (chunk.data_page_offset - _start(chunk)) > chunk.total_compressed_size
    return bool(chunk.total_uncompressed_size <= (2 * max_row_bytes() if is_mostly_dictionary else 4 * BATCH_BYTES))


def _start(chunk: Any) -> int:
    return int(chunk.dictionary_page_offset or chunk.data_page_offset)
