"""A node's weights, and its account of which work has gone where. The pool and the round loop share it."""

import logging
import math
import secrets
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from swarm.corpus.mix import summed
from swarm.model.layout import Vector
from swarm.model.tensor_files import Arrays, Chunked, save_tensors
from swarm.node.checkpoints import CHECKPOINT_FORMAT
from swarm.node.messages import SendCursor, Sent
from swarm.node.weights import LocalWeights
from swarm.run import paths, policy
from swarm.run.history import History
from swarm.run.records import MAX_AGE, Sender, Settings
from swarm.run.replica import Replica
from swarm.run.run import DamagedRecord
from swarm.run.tensors import UpdateHeader, encode_update
from swarm.updates.codecs import FINEST, Codec, chunks_of
from swarm.updates.rule import rate_factor, weighted_mean

log = logging.getLogger(__name__)

Checkpoint = tuple[Arrays, str]

_SENT_IDS_KEPT = 2 * MAX_AGE


class _SavedState(BaseModel):
    """The part of a node's checkpoint that is not arrays."""

    format: int = CHECKPOINT_FORMAT
    round: int  # the last one followed
    nonce: str  # that round's, which tells a run from a copy of it that went another way
    lineage: str  # the id of the last reset; workers that hold another one reset too
    marks: dict[str, SendCursor] = {}  # each worker's last merged send
    unsent: Counter[str] = Counter()  # steps by worker
    loss_sum: float = 0.0
    loss_steps: int = 0
    rate_sum: float = 0.0
    norm_sum: float = 0.0
    source_rows: list[int] = []
    undecided: dict[str, int] = {}  # steps by update id
    pending: str | None = None  # the one of those that may not have reached the store
    series: str | None = None  # of the undecided updates
    sent: list[str] = []  # the ids of its latest updates, by which it knows those of a copy of itself
    incomplete: int = 0  # the steps of its last update, if the codec left some of that in the weights


class NodeState:
    """A node's weights, and its unsent and undecided work."""

    def __init__(
        self,
        replica: Replica,
        node_id: str,
        checkpoint: Checkpoint | None,
        write: Callable[[Arrays, str], None],
        take_new_id: Callable[[], str] = paths.new_node_id,
        guest_id: str | None = None,
    ):
        self.node_id, self._guest_id = node_id, guest_id
        self.tokens_per_second, self.workers, self.reads_the_runs_text = 0.0, 1, True
        self.version = 0  # counts changes to the weights
        self._run, self._write, self._take_new_id = replica.run, write, take_new_id
        self._history = replica.history
        # The first is held for as long as the weights are read or changed. The second, for the account, only briefly.
        self._using_weights, self._lock = threading.RLock(), threading.RLock()
        self._in_workers: dict[str, int] = {}  # steps that no inner merge has taken yet
        self._record, self._peers_speed = replica.head.record, 0.0
        self._pending = b""
        if not (checkpoint and self._restore(*checkpoint, replica.head.weights)):
            self._weights = LocalWeights(replica.head.weights, replica.head.weights, self._run.statistics)
            self._saved = _SavedState(round=self._record.round, nonce=self._record.nonce, lineage=secrets.token_hex(8))
            self.save()
        self.follow(replica)

    @property
    def sender_id(self) -> str:
        """The id that the run knows this node by. Machines that share an outbox share it."""
        return self._guest_id or self.node_id

    @property
    def round(self) -> int:
        return self._saved.round

    @property
    def settings(self) -> Settings:
        return self._record.settings

    @property
    def swarm_speed(self) -> float:
        return self.tokens_per_second + self._peers_speed

    @property
    def has_kept_work(self) -> bool:
        """Whether the codec left some of the last update in the weights."""
        return self._saved.incomplete > 0

    def weights(self) -> tuple[Vector, str, int]:
        """Return a copy of the node's weights, the id of its last reset, and a counter of changes."""
        with self._using_weights:
            return self._weights.values.copy(), self._saved.lineage, self.version

    def share(self, path: Path) -> int:
        """Write the weights for the workers, and return their version."""
        with self._using_weights:
            save_tensors(path, {"weights": self._weights.values}, self._saved.lineage, durable=False)
            return self.version

    def cursors(self) -> dict[str, SendCursor]:
        with self._lock:
            return dict(self._saved.marks)

    def undecided(self) -> dict[str, int]:
        with self._lock:
            return dict(self._saved.undecided)

    def backlog(self) -> policy.Backlog:
        with self._lock:
            merged, held = self._saved.unsent, self._in_workers
            steps = [merged[worker] + held.get(worker, 0) for worker in {*merged, *held}]
            own_speed = self.tokens_per_second
            per_step = self._run.recipe.train.batch_tokens * (self.swarm_speed / own_speed if own_speed else 1)
            unsent, undecided = sum(steps), sum(self._saved.undecided.values())
            return policy.Backlog(unsent, max(steps, default=0), unsent * per_step, (unsent + undecided) * per_step)

    def learning_rate(self) -> float | None:
        with self._lock:
            if self._guest_id and self._guest_id not in self._record.admitted:
                return None
            rate = policy.learning_rate(self._record, self.backlog(), self._run.recipe.train.decay_fraction)
            plan = self._record.plan
            return (
                rate * rate_factor(self.tokens_per_second / self.workers, plan.fastest_worker)
                if rate and plan
                else rate
            )

    def estimated_tokens(self) -> float:
        """The swarm's progress, between rounds."""
        with self._lock:
            return self._record.tokens + self.backlog().swarm_unmerged_tokens

    def note_steps(self, worker: str, steps: int, reset_id: str | None = None) -> None:
        """Record how many steps a worker holds. Those that it took before it heard of a reset are void."""
        with self._lock:
            self._in_workers[worker] = steps if reset_id in (None, self._saved.lineage) else 0

    def merge_workers(self, sends: Mapping[str, Sent], deltas: Iterable[Vector | Chunked]) -> None:
        """Add the workers' mean delta to the node's weights: an inner merge. `deltas` are in the order of `sends`."""
        with self._using_weights:
            saved, steps = self._saved, [sent.steps for sent in sends.values()]
            is_current = all(sent.reset_id == saved.lineage for sent in sends.values())  # no reset came in between
            if is_current:
                self._weights.add(weighted_mean(each, steps) for each in zip(*map(chunks_of, deltas), strict=True))
                self.version += 1
            with self._lock:
                saved.marks.update(
                    {worker: SendCursor(sent.id, sent.position, sent.cursors) for worker, sent in sends.items()}
                )
                for worker, sent in sends.items():
                    self._in_workers[worker] = max(0, self._in_workers.get(worker, 0) - sent.steps)
                    if is_current:
                        saved.unsent[worker] += sent.steps
                        saved.loss_sum += sent.loss_sum
                        saved.loss_steps += sent.loss_steps
                        saved.rate_sum += sent.rate_sum
                        saved.norm_sum += sent.norm_sum
                        saved.source_rows = summed(saved.source_rows, sent.source_rows)

    def make_update(self, sender: Sender, codec: Codec = FINEST) -> None:
        """Turn the unsent work into the pending update. It is on disk first, so a resend is the same update."""
        with self._using_weights:
            saved = self._saved
            completes = saved.incomplete if codec == FINEST else 0
            if saved.pending or not (saved.unsent or completes):
                return
            if not saved.undecided and all(sent in self._history.accepted for sent in saved.sent[-1:]):
                saved.series = secrets.token_hex(8)
            header = UpdateHeader(
                id=paths.new_id(saved.round, self.sender_id, secrets.token_hex(6)),
                sender=sender,
                worker_steps=saved.unsent,
                train_loss=saved.loss_sum / saved.loss_steps if saved.loss_steps else None,
                series=saved.series,
                place=len(saved.undecided) if self._run.has_statistics else None,
                completes=completes or None,
                lr=saved.rate_sum / saved.loss_steps if saved.rate_sum else None,
                grad_norm=saved.norm_sum / saved.loss_steps if 0 < saved.norm_sum < math.inf else None,
                source_rows=(saved.source_rows or None) if self.reads_the_runs_text else None,
            )
            content = encode_update(self._run.id, header, self._weights.take_unsent(self._run.format, codec))
            with self._lock:
                saved.sent = [*saved.sent[-_SENT_IDS_KEPT:], header.id]
                self._pending, saved.pending, saved.undecided[header.id] = content, header.id, header.steps
                self._clear_unsent()
                saved.incomplete = 0 if codec == FINEST else header.steps
            self.save()

    def pending(self) -> tuple[str, bytes] | None:
        with self._lock:
            return (self._saved.pending, self._pending) if self._saved.pending else None

    def mark_uploaded(self) -> None:
        with self._lock:
            self._saved.pending, self._pending = None, b""

    def forget(self, update_ids: Sequence[str]) -> None:
        with self._lock:
            for update_id in update_ids:
                del self._saved.undecided[update_id]
                if update_id == self._saved.pending:
                    self.mark_uploaded()

    def follow(self, replica: Replica) -> None:
        """Move to the head and keep the unsent work, unless the run has no more use for it."""
        head, history = replica.head, replica.history
        # A history that was read anew need not be the one that was followed so far.
        is_astray = history is not self._history and not self._is_in_history(self._saved)
        self._history = history
        with self._lock:
            self._record = head.record
            own = history.active.get(self.sender_id)
            self._peers_speed = max(0.0, history.speed - (own.latest.tokens_per_second if own else 0))
            if head.record.round == self._saved.round and not is_astray:
                return
        with self._using_weights:
            must_reset = self._settle(history, is_astray=is_astray)
            if must_reset:
                self._weights.reset(head.weights)
            else:
                self._weights.follow(head.weights, has_new_steps=bool(self._saved.unsent))
            self._saved.round, self._saved.nonce = head.record.round, head.record.nonce
            self.version += 1
            if must_reset:
                self.save()  # or a restart would reset again, and drop what the workers have done since

    def save(self) -> None:
        with self._using_weights:
            with self._lock:
                saved = self._saved
                arrays: Arrays = {
                    "weights": self._weights.values,
                    "anchor": self._weights.anchor,
                    "pending": np.frombuffer(self._pending, np.uint8),
                }
                note, holds_work = saved.model_dump_json(), saved.unsent or saved.undecided or saved.incomplete
            self._write(arrays if holds_work else {}, note)  # without work, the weights are the store's

    def _settle(self, history: History, *, is_astray: bool) -> bool:
        """Strike off the updates that rounds have decided. Return whether all the work held here is void."""
        if self._has_lost_its_id(history):
            self.node_id = self._take_new_id()
            log.warning("Another node runs on a copy of this work folder, so this one has taken a new id.")
        with self._lock:
            saved = self._saved
            decided = [update_id for update_id in saved.undecided if update_id in history.accepted]
            was_refused = not all(history.accepted[update_id] for update_id in decided)
            too_late = "the run no longer has its round" if is_astray else history.why_too_late(saved.round)
            self.forget(decided)
            if not (was_refused or too_late):
                return False
            log.info(
                "Starting afresh from round %d: %s.",
                history.newest.round,
                f"of the work held here, {too_late}" if too_late else "this node's update was refused",
            )
            self.forget(list(saved.undecided))
            self._clear_unsent()
            self._in_workers.clear()
            saved.lineage, saved.incomplete = secrets.token_hex(8), 0
            return True

    def _restore(self, arrays: Arrays, note: str, head: Vector) -> bool:
        saved = _SavedState.model_validate_json(note)
        if not self._is_in_history(saved):
            log.warning("The checkpoint here comes from another copy of this run, so this node starts from the head.")
            return False
        self._saved = saved
        saved.sent = saved.sent or list(saved.undecided)
        weights, anchor = (np.asarray(arrays.get(name, head)) for name in ("weights", "anchor"))
        self._weights = LocalWeights(weights, anchor, self._run.statistics)
        self._pending = np.asarray(arrays["pending"]).tobytes() if arrays else b""
        return True

    def _is_in_history(self, saved: _SavedState) -> bool:
        try:
            record = self._run.find_record(saved.round)
        except DamagedRecord:  # the head was put together without it
            return True
        return record is not None and record.nonce == saved.nonce

    def _has_lost_its_id(self, history: History) -> bool:
        """Whether a new round has an update with this node's id that it did not send.

        Of two copies, the one keeps the id whose update from that round, or a later one, was decided first.
        """
        saved, newest_own = self._saved, -1
        for summary in history.rounds[max(0, saved.round - 1) :]:
            for update_id in sorted(v.id for v in summary.updates if paths.is_from(self.node_id, v.id)):
                if update_id in saved.sent:
                    newest_own = max(newest_own, paths.base_round(update_id))
                elif summary.round > saved.round and paths.base_round(update_id) > newest_own:
                    return True
        return False

    def _clear_unsent(self) -> None:
        self._saved.unsent, self._saved.loss_sum, self._saved.loss_steps = Counter(), 0.0, 0
        self._saved.rate_sum, self._saved.norm_sum, self._saved.source_rows = 0.0, 0.0, []
