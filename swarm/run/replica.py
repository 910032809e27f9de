"""A copy of the run's head, kept the same as every other node's, bit for bit."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from swarm.model.layout import Vector
from swarm.run import paths
from swarm.run.history import History, history_at, read_history
from swarm.run.records import Record
from swarm.run.run import DamagedRecord, Run, hash_of
from swarm.run.tensors import STATISTICS, Delta, Unusable, decode_delta, decode_state, read_delta
from swarm.stores.protocol import StoreUnavailable
from swarm.updates.codecs import spans
from swarm.updates.rule import outer_step


class MissingWeights(StoreUnavailable):
    """A step or a snapshot is lost, or was pruned while it was being read."""


@dataclass(frozen=True)
class Head:
    """The model after a round. Its arrays are never changed, so threads may share them."""

    record: Record
    weights: Vector
    momentum: Vector


class Replica:
    """A run's head and history in memory, which follow the store's records."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.head, self.history = _load(run)

    def sync(self) -> None:
        """Follow any new records."""
        try:
            while record := self.run.read_record(self.head.record.round + 1):
                self.adopt(advance(self.run, self.head, record))
        except (Unusable, DamagedRecord):  # pruned while we were away, or damaged: a later snapshot may be past it
            self.head, self.history = _load(self.run)

    def confirm(self) -> None:
        """Check, before a write, that the store still has this head. It may be away, reused or restored from a copy."""
        record = self.run.read_record(self.head.record.round)
        if record is None or record.nonce != self.head.record.nonce:
            self.run.confirm()
            lost = self.head.record.round
            self.head, self.history = _load(self.run)
            raise StoreUnavailable(f"{self.run.store.address} no longer has round {lost} as it was read here.")

    def append(self, head: Head, needs: Mapping[str, bytes], retires: Collection[str]) -> bool:
        """Create the next record and adopt its head. False if another record was first."""
        self.confirm()
        # Lost records may hide later rounds. There are none if every awaited peer sent for this one.
        plan, senders = self.head.record.plan, {sender.node_id for sender in head.record.senders.values()}
        if not (plan and len(plan.awaited) > 1 and senders.issuperset(plan.awaited)):
            self.run.check_for_gap(self.head.record.round)
        if is_created := self.run.create_record(head.record, needs, retires):
            self.adopt(head)
        return is_created

    def adopt(self, head: Head) -> None:
        self.history.add(head.record)
        self.head = head


def load_snapshot(run: Run, snapshot: paths.Snapshot) -> Head:
    content = _read_checked(run, f"{snapshot.folder}/{paths.STATE_FILE}", snapshot.sha256)
    return _checked(run.require_record(snapshot.round), *decode_state(run, content))


def _load(run: Run) -> tuple[Head, History]:
    faults = []
    snapshots = paths.snapshots(run.store.list(paths.SNAPSHOTS))
    # Steps are kept only for the two newest, and a third may be half written. Round 0 may also have rival creators'.
    usable_rounds = sorted({snapshot.round for snapshot in snapshots})[-3:]
    for snapshot in (snapshot for snapshot in reversed(snapshots) if snapshot.round in usable_rounds):
        try:
            return _replay(run, load_snapshot(run, snapshot), history_at(run, snapshot) or read_history(run))
        except (Unusable, DamagedRecord) as fault:
            faults.append(str(fault))
    history = read_history(run)
    if history.last_rollback:  # it carries a whole state, so it is the way past a lost file
        with suppress(Unusable):
            return _replay(run, _restored(run, run.require_record(history.last_rollback)), history)
    cause = faults[0] if faults else "no snapshot is listed"
    raise MissingWeights(
        f"The newest weights in {run.store.address} cannot be put together: {cause}. "
        "If nodes are training, try again after their next snapshot. If not, restore the file or use `swarm rollback`."
    )


def _replay(run: Run, head: Head, history: History) -> tuple[Head, History]:
    while record := run.read_record(head.record.round + 1):
        head = advance(run, head, record)
        if record.round > history.newest.round:
            history.add(record)
    run.check_for_gap(head.record.round)
    if head.record.round < history.newest.round:  # or the history would be given those rounds a second time
        raise StoreUnavailable(f"{run.store.address} went away while round {head.record.round + 1} was read.")
    return head, history


def advance(run: Run, head: Head, record: Record) -> Head:
    if record.step is None:
        return _checked(record, head.weights, head.momentum)
    if record.kind == "rollback":
        return _restored(run, record)
    return _checked(record, *take_step(head, read_delta(run, _read_step(run, record)), record.mu))


def take_step(head: Head, step: Delta, mu: float) -> tuple[Vector, Vector]:
    """Return the weights and momentum after a round's step."""
    weights, momentum = np.empty_like(head.weights), np.empty_like(head.momentum)
    for span, mean in zip(spans(weights.size), decode_delta(step, weights.size), strict=True):
        weights[span], momentum[span] = outer_step(head.weights[span], head.momentum[span], mean, mu)
    put_statistics(weights, step)
    return weights, momentum


def put_statistics(weights: Vector, step: Delta) -> None:
    if STATISTICS in step:
        weights[-step[STATISTICS].size :] = step[STATISTICS]


def _restored(run: Run, rollback: Record) -> Head:
    return _checked(rollback, *decode_state(run, _read_step(run, rollback)))


def _read_step(run: Run, record: Record) -> bytes:
    if record.step is None:
        raise Unusable(f"round {record.round} names no step")
    return _read_checked(run, record.step, record.step.removesuffix(".safetensors").rpartition("-")[2])


def _read_checked(run: Run, path: str, sha256: str) -> bytes:
    content = run.store.get(path)
    if content is None or hash_of(content) != sha256:
        raise Unusable(f"{path} is {'missing' if content is None else 'damaged'}")
    return content


def _checked(record: Record, weights: Vector, momentum: Vector) -> Head:
    if hash_of(weights.data) != record.weights_sha256:
        raise Unusable(f"the weights of round {record.round} do not match its record")
    return Head(record, weights, momentum)
