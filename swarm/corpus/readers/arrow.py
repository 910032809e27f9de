"""The rows of an Arrow file: a stream, as `datasets` saves it, or Feather."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from swarm.corpus.readers.batches import Rows, check_expansion, has_media, is_media, is_read
from swarm.corpus.readers.file import DataFile

_FEATHER = b"ARROW1"
# Fields, by their places in Arrow's Message.fbs.
_MESSAGE_HEADER, _DICTIONARY_BATCH, _BUFFERS, _COMPRESSION = 2, 1, 2, 3


def read_arrow(file: DataFile) -> Iterator[tuple[str, Any]]:
    rows = Rows(file, "Arrow")
    with rows.explained():
        for batch in arrow_batches(file, rows):
            columns = {}
            for field, column in zip(batch.schema, batch.columns, strict=True):
                if is_media(field) or is_read(field):
                    column.validate(full=True)  # or damage could crash the process
                    columns[field.name] = has_media(column) if is_media(field) else column
            yield from rows.of(columns, batch.num_rows)


def arrow_batches(file: DataFile, rows: Rows) -> Iterator[Any]:
    """Yield the file's batches. Refuses one that could not be unpacked in little memory."""
    from pyarrow import ipc

    # pyarrow unpacks a batch as it reads it, so a second reader goes ahead and looks at the sizes.
    with _open_stream(file) as ahead, _open_stream(file) as content, rows.explained():
        batches = ipc.open_stream(content)
        for message in ipc.MessageReader.open_stream(ahead):
            if message.type != "schema":
                check_expansion(rows.ahead, message.body.size, _unpacked_bytes(message))
            if message.type == "record batch":
                yield batches.read_next_batch()


@contextmanager
def _open_stream(file: DataFile) -> Iterator[BinaryIO]:
    """Open the file at the start of its Arrow stream, which in Feather follows a padded mark."""
    head = file.head(128)
    with file.open() as content:
        if head.startswith(_FEATHER):
            content.read((len(head) - len(head.removeprefix(_FEATHER).lstrip(b"\0"))) // 8 * 8)
        yield content


def _unpacked_bytes(message: Any) -> int:
    """Return the size that a message's body unpacks to.

    In a compressed batch, each buffer starts with its true size. The buffers are listed in a FlatBuffer.
    """
    listing, body = memoryview(message.metadata), memoryview(message.body)

    def number(at: int, width: int, within: memoryview = listing) -> int:
        return int.from_bytes(within[at : at + width], "little", signed=True)

    def follow(table: int, field: int) -> int:
        """Where a table's field points, or 0 if it is absent."""
        slots, slot = table - number(table, 4), 4 + 2 * field
        offset = number(slots + slot, 2) if slot < number(slots, 2) else 0
        return offset and table + offset + number(table + offset, 4)

    batch = follow(number(0, 4), _MESSAGE_HEADER)
    if message.type == "dictionary":
        batch = follow(batch, _DICTIONARY_BATCH)
    if not follow(batch, _COMPRESSION):
        return len(body)
    buffers = follow(batch, _BUFFERS)
    spans = range(buffers + 4, len(listing), 16)[: number(buffers, 4)]  # each an offset and a length
    return sum(max(0, number(number(span, 8), 8, body)) for span in spans if number(span + 8, 8))
