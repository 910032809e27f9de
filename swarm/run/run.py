"""An open run: its store, what run.json says, and checked reads of its files."""

import hashlib
import json
import math
import secrets
import shlex
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from swarm.corpus.shards import Shard
from swarm.corpus.tokenizer.spec import TokenizerSpec
from swarm.errors import SwarmError
from swarm.model.config import token_ids
from swarm.model.vision import IMAGE_TEXT, unit_of
from swarm.recipe import explain
from swarm.run import paths
from swarm.run.records import FORMAT, Kind, Record, RunInfo, Source, SourceFile
from swarm.stores.address import is_on_hub, whom_to_ask
from swarm.stores.protocol import Store, StoreUnavailable

Document = TypeVar("Document", bound=BaseModel)
_Found = TypeVar("_Found")

_LONGEST_INHERITED_CONTEXT = 2048  # each position costs a generator memory
_CARRIED = (
    "format",
    "run_id",
    "tokens",
    "steps",
    "val_loss",
    "val_accuracy",
    "state",
    "pause_reason",
    "settings",
    "weights_sha256",
    "guests",
    "source_tokens",
)


class NoRun(SwarmError):
    """The store holds no run."""

    def __init__(self, store: Store) -> None:
        message = f"No run in {store.address}. Check the address, or create one with `swarm train`."
        super().__init__(f"{message} {whom_to_ask(store.address)}" if is_on_hub(store.address) else message)


class Replaced(SwarmError):
    """The store holds another run now."""


class Damaged(SwarmError):
    """A file of the run is missing, or is not what was written."""

    def __init__(self, store: Store, path: str, fault: str, remedy: str = "or start a new run") -> None:
        super().__init__(f"{path} in {store.address} is refused: {fault}. Restore it from a copy, {remedy}.")
        self.path, self.fault = path, fault


class DamagedRecord(Damaged):
    """A round's record is missing or damaged."""

    def __init__(self, store: Store, path: str, fault: str) -> None:
        last = max((snapshot.round for snapshot in paths.snapshots(store.list(paths.SNAPSHOTS))), default=0)
        command = f"swarm rollback {shlex.quote(store.address)} --to {last}"
        super().__init__(store, path, fault, f"or go on from the last snapshot with `{command}`")


class DamagedData(Damaged):
    """A shard or the tokenizer is missing or damaged."""

    def __init__(self, store: Store, path: str, fault: str) -> None:
        command = f"swarm train {shlex.quote(store.address)}"
        super().__init__(store, path, fault, f"or run `{command}` with the same --data, or any `swarm add` again")


class Run:
    """An open run: its store, its RunInfo, and checked reads of its records and data."""

    def __init__(self, store: Store, info: RunInfo) -> None:
        self.store = store
        self.info = info
        self.is_stored = True  # or else it stands for a pretrained model, and its store is only an address
        self.id, self.format = info.run_id, info.format
        self.recipe = info.recipe
        self.architecture = info.base.architecture if info.base else info.recipe.architecture
        self.is_chat = bool(info.chats or (info.recipe.data.local and info.held_out and info.held_out.row_length))
        self.is_chat |= self.architecture.task == IMAGE_TEXT
        self.unit = unit_of(self.architecture.task)
        self._sources: dict[str, SourceFile] = {}
        self.layout, self.statistics = self.architecture.layout, self.architecture.statistics
        self.has_statistics = self.statistics.start < self.statistics.stop
        self.size = self.layout.size  # by which transfers are planned; benchmarks let one model stand in for another

    def read_record(self, round_number: int) -> Record | None:
        path = paths.record(round_number)
        record = read_document(self.store, path, Record, DamagedRecord)
        if record and (record.run_id, record.round) != (self.id, round_number):
            self.confirm()
            raise DamagedRecord(self.store, path, "it belongs to another run or round")
        return record

    def find_record(self, round_number: int) -> Record | None:
        """Read a record that should exist. None means that the store is there, and lacks it."""
        return self._read_surely(lambda: self.read_record(round_number))

    def require_record(self, round_number: int) -> Record:
        if record := self.find_record(round_number):
            return record
        raise DamagedRecord(self.store, paths.record(round_number), "it is missing")

    def create_record(self, record: Record, needs: Mapping[str, bytes], retires: Collection[str] = ()) -> bool:
        """Commit a round. False if another record was first."""
        if self.store.get(paths.record(record.round + 1)):  # we are behind, or this is the place of a lost record
            self.check_for_gap(record.round - 1)
            return False
        return self.store.create(paths.record(record.round), to_json(record), needs=needs, retires=retires)

    def check_for_gap(self, newest: int) -> None:
        """Raise if the record after round `newest` is lost, as a later record or snapshot shows."""
        if max(self._read_surely(lambda: self._rounds_near(newest)), default=newest) > newest:
            self.require_record(newest + 1)

    def _rounds_near(self, newest: int) -> list[int]:
        folders = {paths.record(newest + ahead).rpartition("/")[0] for ahead in (1, 2)}
        found = [number for folder in folders for number in paths.record_numbers(self.store.list(folder))]
        return found + [snapshot.round for snapshot in paths.snapshots(self.store.list(paths.SNAPSHOTS))]

    def _read_surely(self, read: Callable[[], _Found]) -> _Found:
        """Read what should be there. A store that is away may look empty, and may be back when it is checked."""
        if found := read():
            return found
        self.confirm()
        return read()

    def confirm(self) -> None:
        """Raise unless the store still holds this run."""
        info = read_document(self.store, paths.RUN_FILE, RunInfo)
        if info is None:
            raise StoreUnavailable(f"The run in {self.store.address} has gone away. If this lasts, check its store.")
        if info.run_id != self.id:
            raise Replaced(
                f"The run in {self.store.address} was removed or replaced. Run the command again for what is there now."
            )

    def read_shard(self, shard: Shard) -> bytes:
        return self.read_checked(paths.shard(shard.sha256), shard.sha256, DamagedData)

    def read_source(self, source: Source) -> SourceFile:
        if source.index not in self._sources:
            path = paths.source(source.index)
            try:
                self._sources[source.index] = SourceFile.model_validate_json(
                    self.read_checked(path, source.index, DamagedData)
                )
            except ValidationError as error:
                raise Damaged(self.store, path, explain(error)) from None
        return self._sources[source.index]

    @cached_property
    def tokenizer_json(self) -> bytes:
        if (sha256 := self.info.tokenizer_sha256) is None:
            raise SwarmError(f"The model in {self.store.address} classifies images, and neither reads nor writes text.")
        return self.read_checked(paths.tokenizer(sha256), sha256, DamagedData)

    @cached_property
    def tokenizer(self) -> TokenizerSpec:
        spec = TokenizerSpec(
            self.tokenizer_json, chat_template=self.info.chat_template, takes_parts=bool(self.architecture.vision)
        )
        return replace(spec, special_tokens=self.info.special_tokens or spec.special_tokens)

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        """The tokens that end a text. A chat template may have one more, for the end of a turn."""
        # As in Transformers, a generation config comes before the model's.
        of_base = self.info.base and self.info.base.stop_tokens
        return frozenset(
            [*(self.info.end_of_text or ())[1:], *(of_base or token_ids(self.architecture.config.get("eos_token_id")))]
        )

    @property
    def context(self) -> int:
        """How much text the model reads where memory is shared with training, and what exports suggest."""
        return max(self.recipe.train.seq_len, min(self.full_context, _LONGEST_INHERITED_CONTEXT))

    @property
    def full_context(self) -> int:
        """How much text the model can read. A pretrained one knows more positions than a fine-tune shows it."""
        return max(self.recipe.train.seq_len, self.architecture.context or 0)

    def bits_per_byte(self, val_loss: float) -> float | None:
        """Convert a round's loss. None in an image task, or if that is a mean over the nodes' own texts."""
        per_token = self.info.sample_bytes_per_token
        return val_loss / math.log(2) / per_token if per_token else None

    def read_checked(self, path: str, sha256: str, damage: type[Damaged] = Damaged) -> bytes:
        content = self._read_surely(lambda: self.store.get(path))
        if content is None or hash_of(content) != sha256:
            self.confirm()
            raise damage(self.store, path, "it is missing" if content is None else "its checksum is wrong")
        return content


def open_run(store: Store) -> Run:
    if info := read_document(store, paths.RUN_FILE, RunInfo):
        return Run(store, info)
    raise NoRun(store)


def read_document(store: Store, path: str, model: type[Document], damage: type[Damaged] = Damaged) -> Document | None:
    content = store.get(path)
    if content is None:
        return None
    try:
        document = model.model_validate_json(content)
    except ValidationError as error:
        # A newer format need not fit today's models, and deserves its own message.
        if error.errors()[0]["loc"]:  # it is a JSON object
            _check_format(store, json.loads(content).get("format"))
        if all(problem["type"] in ("extra_forbidden", "literal_error") for problem in error.errors()):
            unknown = ", ".join(".".join(map(str, problem["loc"])) for problem in error.errors())
            raise SwarmError(
                f"The run in {store.address} uses settings that this swarmtrain does not know ({unknown}). "
                "Upgrade swarmtrain to open it."
            ) from None
        raise damage(store, path, explain(error)) from None
    _check_format(store, getattr(document, "format", FORMAT))
    return document


def _check_format(store: Store, found: object) -> None:
    if isinstance(found, int) and found > FORMAT:
        raise SwarmError(
            f"The run in {store.address} has format {found}, which is newer than this swarmtrain reads "
            f"({FORMAT}). Upgrade swarmtrain to open it."
        )


def successor(previous: Record, kind: Kind, **changes: Any) -> Record:
    """The next record: it carries on what is in force, and nothing that described only the round before."""
    fields = {name: getattr(previous, name) for name in _CARRIED} | changes
    if fields["state"] != "paused":
        fields["pause_reason"] = None
    return Record(
        round=previous.round + 1, kind=kind, nonce=secrets.token_hex(8), written_at=round(time.time()), **fields
    )


def to_json(document: BaseModel) -> bytes:
    return document.model_dump_json(exclude_none=True).encode()


def hash_of(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()
