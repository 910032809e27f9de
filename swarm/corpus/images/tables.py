"""The records of a table that has images: by their files' names, or as bytes in Parquet and Arrow."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from swarm.corpus.readers import chats
from swarm.corpus.readers.arrow import arrow_batches
from swarm.corpus.readers.batches import Rows
from swarm.corpus.readers.columns import plain_name
from swarm.corpus.readers.delimited import Table
from swarm.corpus.readers.file import DataFile
from swarm.corpus.readers.json_values import only_object, read_json, read_wrapped, wrapper_key
from swarm.corpus.readers.parquet import parquet_batches
from swarm.recipe.schema import DataSettings

IMAGE_COLUMNS = (
    *("image", "images", "img", "file_name", "file_names", "filename", "file", "image_path", "img_path", "file_path"),
    *("filepath", "path", "image_file", "image_name", "image_url", "photo", "picture", "image_id"),
)
LABEL_COLUMNS = ("label", "labels", "class", "class_name", "category", "target")


def column_key(name: str) -> str:
    return plain_name(name).replace(" ", "_").replace("-", "_")


def read_table(file: DataFile, settings: DataSettings) -> Iterator[tuple[str, Any]]:
    """Yield each record with its place."""
    if file.suffix in (".parquet", ".arrow", ".feather"):
        return _read_columnar(file)
    if file.suffix in (".json", ".jsonl", ".ndjson"):
        whole = only_object(file) if file.suffix == ".json" else None
        return read_wrapped(file, key) if whole and (key := wrapper_key(whole)) else read_json(file)
    if not file.head(1):
        return iter(())
    names = [*IMAGE_COLUMNS, *LABEL_COLUMNS, *chats.HEADER_KEYS, settings.image_column, settings.label_column]
    return Table(file, {plain_name(name).replace("_", gap) for name in names if name for gap in "_ "}).records()


def _read_columnar(file: DataFile) -> Iterator[tuple[str, Any]]:
    form, batches = ("Parquet", parquet_batches) if file.suffix == ".parquet" else ("Arrow", arrow_batches)
    rows, classes = Rows(file, form), None
    with rows.explained():
        for batch in batches(file, rows):
            classes = _class_names(batch.schema.metadata or {}) if classes is None else classes
            batch.validate(full=True)  # or damage could crash the process
            for place, record in rows.of(dict(zip(batch.schema.names, batch.columns, strict=True)), batch.num_rows):
                # `datasets` gives an example with no label the number -1.
                yield place, record | {key: names.get(record[key]) for key, names in classes.items() if key in record}


def _class_names(metadata: Mapping[bytes, bytes]) -> dict[str, dict[object, str]]:
    """Return the names behind each column of class numbers, as `datasets` records them."""
    with suppress(LookupError, ValueError, TypeError, AttributeError):
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        labels = {key: each for key, each in features.items() if isinstance(each, dict) and "names" in each}
        return {key: dict(enumerate(each["names"])) for key, each in labels.items()}
    return {}
