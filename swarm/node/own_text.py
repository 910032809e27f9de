"""A node's own text: tokenized once into its work folder, which it never leaves."""

import json
import logging
import shlex
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from swarm.corpus.batches import Rows, rows_of
from swarm.corpus.shards import Prepared, Shard, read_intact
from swarm.corpus.sources import local_files
from swarm.corpus.tokenizer.codec import TextCodec
from swarm.errors import SwarmError
from swarm.run.mix import reading_settings
from swarm.run.run import Run, hash_of
from swarm.run.setup.adding import prepare_for
from swarm.system.files import explained_write, write_whole
from swarm.units import format_count

log = logging.getLogger(__name__)

_INDEX_FILE = "own-text.json"


class _Index(BaseModel):
    """The shards in a folder, and a hash of all that they were made from."""

    made_from: str
    shards: list[Shard]
    held_out: Shard | None

    @property
    def files(self) -> set[str]:
        return {shard.filename for shard in [*self.shards, self.held_out] if shard}


def no_text(run: Run) -> SwarmError:
    """Return the error for a node whose workers would have nothing to read."""
    data = "images" if run.architecture.vision else "text"
    return SwarmError(
        f"The run in {run.store.address} holds no {data} (data.local), so each node brings its own. "
        f"Name this machine's with `swarm join {shlex.quote(run.store.address)} --data PATH`. It is not uploaded."
    )


class OwnText:
    """The shards of the text that `keys` name, in `folder`."""

    def __init__(self, run: Run, keys: Mapping[str, object], folder: Path) -> None:
        self._run, self._folder = run, folder
        self._settings = reading_settings(run, keys)
        self._index = _Index(made_from=self._fingerprint(), shards=[], held_out=None)

    @property
    def shards(self) -> list[Shard]:
        return self._index.shards

    def held_out(self) -> Rows | None:
        """Return the part that is not trained on. There is none if the run has held-out text of its own."""
        shard = self._index.held_out
        return rows_of(shard, read_intact(shard, self._folder)) if shard else None

    def prepare(self) -> None:
        """Tokenize the text, unless the folder has its shards and nothing has changed since they were made."""
        with suppress(OSError, ValueError):
            index = _Index.model_validate_json((self._folder / _INDEX_FILE).read_bytes())
            if index.made_from == self._index.made_from and self._has_all(index):
                if index.held_out:  # workers check the others
                    read_intact(index.held_out, self._folder)
                self._index = index
                return
        corpus = self._tokenize()
        self._keep(corpus)
        log.info(
            "This node trains on its own %s %s. Only updates leave this machine, though they can leak some of the %s.",
            format_count(corpus.tokens),
            self._run.unit,
            "images" if self._run.architecture.vision else "text",
        )
        if not self._run.recipe.data.local:
            log.warning(
                "Updates are judged on the run's data. If yours is very different they are refused, and a guest is "
                "then removed. A run made with data.local suits different data."
            )
        for warning in corpus.warnings:
            log.warning("%s", warning)
        if corpus.chats and not self._run.is_chat:
            log.warning("The run was not created with chats, so its model answers only with `swarm generate --chat`.")

    def adopt(self, corpus: Prepared, source: Path) -> None:
        """Take over the shards that were made of this text to create the run."""
        corpus = replace(corpus, held_out=None) if self._run.info.held_out else corpus
        with explained_write(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            for name in {shard.filename for shard in [*corpus.shards, corpus.held_out] if shard}:
                shutil.move(source / name, self._folder / name)
        self._keep(corpus)

    def keep_whole(self) -> None:
        """Make the shards again if one has gone. A worker removes one that it finds damaged."""
        if not self._has_all(self._index) and self._tokenize().shards != self.shards:
            raise SwarmError("This node's text has changed, and its earlier tokens are gone. Run the command again.")

    def _has_all(self, index: _Index) -> bool:
        return all((self._folder / name).is_file() for name in index.files)

    def _tokenize(self) -> Prepared:
        return prepare_for(self._run, self._settings, self._folder, hold_out=self._run.info.held_out is None)

    def _keep(self, corpus: Prepared) -> None:
        self._index = index = _Index(made_from=self._index.made_from, shards=corpus.shards, held_out=corpus.held_out)
        write_whole(self._folder / _INDEX_FILE, index.model_dump_json().encode())
        for name in {path.name for path in self._folder.glob("*.bin")} - index.files:
            (self._folder / name).unlink(missing_ok=True)

    def _fingerprint(self) -> str:
        """Hash the settings, and each file's place, size and date. The folder is one run's, which fixes the rest."""
        stats = {str(path): path.stat() for path in self._files()}
        files = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
        on_hub = [name for name in self._settings.sources if "://" in name]
        return hash_of(json.dumps([self._settings.model_dump(exclude={"sources"}), files, on_hub]).encode())

    def _files(self) -> list[Path]:
        if not self._run.architecture.vision:
            return local_files(self._settings, TextCodec(self._run.tokenizer))
        from swarm.corpus.images.files import file_set

        found = (file_set(source) for source in self._settings.sources if "://" not in source)
        return [path.resolve() for files in found for path in map(files.fetch, files.names) if path.is_file()]
