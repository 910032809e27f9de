"""Everything that has happened in a run, short of the weights."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from pydantic import NonNegativeInt

from swarm.run import paths
from swarm.run.records import FORMAT, MAX_AGE, HexId, Record, RoundSummary, Sender, Stored
from swarm.run.run import Damaged, Run, read_document, to_json


@dataclass(frozen=True, slots=True)
class Member:
    """A node that has sent to the run."""

    latest: Sender
    steps: NonNegativeInt  # accepted
    last_round: NonNegativeInt


class _HistoryFile(Stored):
    format: int = FORMAT
    run_id: HexId
    rounds: list[RoundSummary]
    members: dict[str, Member]


class History:
    """One thread adds to it. Others may read: `rounds` only grows, and `members` is replaced whole."""

    def __init__(self, newest: Record, rounds: Iterable[RoundSummary], members: Mapping[str, Member]) -> None:
        self.newest = newest
        self.members = members
        self.rounds: list[RoundSummary] = []
        self.accepted: dict[str, bool] = {}  # by the id of every update that a record has decided
        self.last_merge = 0  # the newest round that ended a wait for updates: a merge, a rollback or the start
        self.merge_before_last = 0
        self.merges = 0
        self.last_rollback = 0
        for summary in rounds:
            self._append(summary)
        self._note_who_is_there()

    def add(self, record: Record) -> None:
        members = dict(self.members)
        for verdict in record.updates:
            if sender := record.senders.get(verdict.id):
                before = members[sender.node_id].steps if sender.node_id in members else 0
                steps = before + verdict.steps * verdict.accepted
                members[sender.node_id] = Member(latest=sender, steps=steps, last_round=record.round)
        self.members = members
        self._append(
            RoundSummary.model_construct(**{name: getattr(record, name) for name in RoundSummary.model_fields})
        )
        self._note_who_is_there()
        self.newest = record

    def why_too_late(self, base_round: int) -> str | None:
        """Why work that started from this round can no longer join the head, if it cannot."""
        if base_round < self.last_rollback:
            return f"it is from before the rollback in round {self.last_rollback}"
        if self.newest.round - base_round > MAX_AGE:
            return f"it is over {MAX_AGE} rounds old"
        return None

    def to_bytes(self) -> bytes:
        return to_json(_HistoryFile(run_id=self.newest.run_id, rounds=self.rounds, members=dict(self.members)))

    def _note_who_is_there(self) -> None:
        # Those that are probably training. Being late for one round is normal, so two rounds count.
        self.active = {
            node_id: member
            for node_id, member in self.members.items()
            if member.last_round >= self.merge_before_last and not member.latest.leaving
        }
        self.speed = sum(member.latest.tokens_per_second for member in self.active.values())
        # Those that the next merge waits for.
        self.expected = {node_id for node_id, member in self.active.items() if member.last_round >= self.last_merge}

    def _append(self, summary: RoundSummary) -> None:
        self.rounds.append(summary)
        self.accepted.update((verdict.id, verdict.accepted) for verdict in summary.updates)
        if summary.kind in ("merge", "rollback"):
            self.merge_before_last, self.last_merge = self.last_merge, summary.round
        self.merges += summary.kind == "merge"
        if summary.kind == "rollback":
            self.last_rollback = summary.round


def read_history(run: Run) -> History:
    """From the newest snapshot and the records after it, so the cost hardly grows with the run's length."""
    snapshots = reversed(paths.snapshots(run.store.list(paths.SNAPSHOTS)))
    history = next(filter(None, (history_at(run, snapshot) for snapshot in snapshots)), None)
    if history is None:
        first = run.require_record(0)
        history = History(first, [], {})
        history.add(first)
    catch_up(run, history)
    return history


def catch_up(run: Run, history: History) -> None:
    while record := run.read_record(history.newest.round + 1):
        history.add(record)


def history_at(run: Run, snapshot: paths.Snapshot) -> History | None:
    """None if it is gone or of no use: the records can always stand in for it."""
    if not snapshot.has_history:
        return None
    try:
        stored = read_document(run.store, f"{snapshot.folder}/{paths.HISTORY_FILE}", _HistoryFile)
    except Damaged:
        return None
    if stored is None or stored.run_id != run.id or len(stored.rounds) != snapshot.round + 1:
        return None
    return History(run.require_record(snapshot.round), stored.rounds, stored.members)
