"""What `swarm data` does: show what would be read."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, islice

from swarm.api.opening import Address
from swarm.corpus.documents import Chat, ReadyTokens
from swarm.corpus.loading import load_tokenizer
from swarm.corpus.progress import Progress
from swarm.corpus.readers.tokens import separators
from swarm.corpus.sources import Skipped, Sources
from swarm.corpus.tokenizer import TextCodec
from swarm.recipe import gather_keys, recipe_from_keys

log = logging.getLogger(__name__)

SAMPLES = 3
SAMPLE_CHARACTERS = 2000
_QUIET_BYTES = 50_000_000  # less is read too fast to need progress lines


@dataclass(frozen=True)
class DataPreview:
    documents: int
    bytes: int  # of their text, as UTF-8
    samples: list[str]  # the first three texts, each cut at 2,000 characters; of a chat, its messages in a row
    files: list[str]
    skipped: list[Skipped]
    chats: int  # how many of the documents are chats
    read_as: dict[str, str]  # by file
    empty_records: dict[str, int]  # by file, where some have no text or no answer and are left out


def preview_data(
    data: Address | Sequence[Address] | None = None, *, settings: Mapping[str, object] | None = None
) -> DataPreview:
    """Read files, folders, globs and Hub data sets as training would, and say what is in them.

    Without `data`: the built-in text. Of `settings`, only the `data.*` keys matter.
    """
    keys = gather_keys(data=data, settings=settings)
    reading = recipe_from_keys({key: value for key, value in keys.items() if key.startswith("data.")}).data
    codec = TextCodec(load_tokenizer(reading.tokenizer)) if reading.tokenizer else None
    found = Sources(reading, codec)
    progress = Progress(lambda line: log.info("%s", line, extra={"passing": True}))
    documents = text_bytes = chats = 0
    samples: list[str] = []
    for document in found.documents():
        if isinstance(document, ReadyTokens):
            assert codec is not None
            documents += document.documents
            text_bytes += document.text_bytes
            if wanted := min(SAMPLES - len(samples), document.documents):
                samples += _openings(document, codec)[:wanted]
            continue
        documents += 1
        chats += isinstance(document, Chat)
        opening = ""
        for chunk in (message.content for message in document.messages) if isinstance(document, Chat) else document:
            text_bytes += len(chunk.encode())
            if len(samples) < SAMPLES:
                gap = "\n\n" if opening and isinstance(document, Chat) else ""
                opening += (gap + chunk)[: SAMPLE_CHARACTERS - len(opening)]
            if text_bytes > _QUIET_BYTES:
                progress.read(text_bytes)
        if len(samples) < SAMPLES:
            samples.append(opening)
    return DataPreview(
        documents=documents,
        bytes=text_bytes,
        samples=samples,
        files=list(found.files),
        skipped=found.skipped,
        chats=chats,
        read_as={name: reader.description for name, reader in found.files.items()},
        empty_records={name: reader.empty_records for name, reader in found.files.items() if reader.empty_records},
    )


def _openings(block: ReadyTokens, codec: TextCodec) -> list[str]:
    """The openings of the documents that begin in the block."""
    runs = groupby(block.tokens.tolist(), set(separators(codec)).__contains__)
    openings = [list(islice(run, SAMPLE_CHARACTERS)) for is_mark, run in runs if not is_mark][-block.documents :]
    return [codec.decode(tokens)[:SAMPLE_CHARACTERS] for tokens in openings[:SAMPLES]]
