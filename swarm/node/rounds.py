"""A node's dealings with the store: follow, send, merge, leave. It owns no thread and reads no clock of its own."""

import itertools
import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from swarm.node.pacing import CalledRound, PlannedRound, Situation
from swarm.node.snapshot_writer import SnapshotWriter
from swarm.node.state import NodeState
from swarm.run import paths, policy
from swarm.run.controls import call_round, record_departure
from swarm.run.guest_outboxes import GuestOutboxes
from swarm.run.inbox import Inbox
from swarm.run.merge import BySource, Clock, Score, fetch_waiting, merge_round, waiting_updates
from swarm.run.outboxes import Outboxes
from swarm.run.paths import Arrival
from swarm.run.plan import LONG_STRETCH, codec_for, link_of, own_plan, store_limit, unplanned_length
from swarm.run.records import Plan, Sender
from swarm.run.replica import Replica
from swarm.run.run import DamagedRecord, to_json
from swarm.run.screening import DrawSample
from swarm.run.snapshots import save_snapshot
from swarm.stores.outbox import open_outbox
from swarm.stores.protocol import Bucket, StoreUnavailable
from swarm.updates.codecs import CODECS, FINEST, Codec

log = logging.getLogger(__name__)

_LONGEST_BACKOFF = 30.0
_SNAPSHOT_POLL, _FETCH_POLL = 2.0, 0.5
_POLLS_BETWEEN_CHECKS = 5


class Workers(Protocol):
    """What the round loop needs of a node's workers."""

    def gather(self) -> None:
        """Return once all the steps taken so far are in the node's state."""

    def hold(self) -> None:
        """Take no more steps."""


class RoundLoop:
    """A node's part in the rounds. Call `tick` and wait as long as it says, until `has_left`."""

    def __init__(
        self,
        replica: Replica,
        node_state: NodeState,
        workers: Workers,
        *,
        describe: Callable[[bool], Sender],
        score: Score | None,
        clock: Clock,
        cpus: int,
        rounds: int | None = None,
        in_background: Callable[[Callable[[], None]], None] = lambda job: job(),
        draw: DrawSample | None = None,
        by_source: BySource | None = None,
        open_files: Callable[[str], Bucket] = open_outbox,
    ) -> None:
        self.is_leaving = self.has_left = False
        self.outage: str | None = None
        self._replica, self._state, self._workers = replica, node_state, workers
        self._store, self._snapshots = replica.run.store, SnapshotWriter(in_background, clock)
        self._description, self._score, self._clock, self._cpus = describe, score, clock, cpus
        self._draw, self._guests = draw, GuestOutboxes(replica.run, clock, in_background, open_files)
        self._by_source = by_source
        self.outboxes = Outboxes(replica.run, self._guests)
        self._inbox = Inbox(replica.run, self.outboxes)
        self._last_round = None if rounds is None else replica.history.merges + rounds  # counted in merges
        self._seen_merge = replica.history.last_merge
        self._merged_at = self._sent_at = clock()
        self._round_lengths: deque[float] = deque(maxlen=5)
        self._overheads: deque[float] = deque(maxlen=5)  # from the time that updates were due to the record
        self._planned: PlannedRound | None = None
        self._length = -1, math.inf  # of a round that has no plan, with the record that it was worked out for
        self._begin_round()
        self._done_at: float | None = None  # when a leaving node had nothing more to send or wait for
        self._send_seconds: deque[float] = deque([0.0], maxlen=3)
        self._merge_seconds = self._cpu_seconds = self._backoff = 0.0
        self._paused_polls = itertools.count()

    @property
    def _id(self) -> str:
        return self._state.sender_id

    def leave(self) -> None:
        """Stop training, hand in the work, and see it merged. Any thread may ask."""
        self._workers.hold()
        self.is_leaving = True

    def timing(self, arrivals: Sequence[Arrival] = ()) -> policy.Timing:
        """Work out the intervals. A merge takes as long as the last, or as these updates' transfers if that is more."""
        run, history, own = self._replica.run, self._replica.history, self._describe()
        (up, down), size = link_of(run, own), run.size
        nodes = {name: member.latest for name, member in history.active.items()} | {own.node_id: own}
        sizes = [arrival.size for arrival in waiting_updates(history, arrivals)]
        moving = sum(sizes) / down + min(size, 4 * max(sizes, default=0)) / up
        scoring = run.info.sample_tokens / 3 / own.tokens_per_second if own.tokens_per_second else 0.0
        return policy.timing_for(
            self._store,
            history.newest.settings,
            nodes=len(nodes),
            cpus=self._cpus,
            # The others may be sending all that they kept.
            send_seconds=max(self._send_seconds[-1], size / up if self._is_urgent() and len(nodes) > 1 else 0.0),
            merge_seconds=max(self._merge_seconds, moving + (history.newest.merge_seconds or scoring)),
            cpu_seconds=self._cpu_seconds,
            store_limit=store_limit(run, history.newest, nodes.values()),
        )

    def tick(self) -> float:
        try:
            wait = self._work_past_damage()
        except (StoreUnavailable, DamagedRecord) as error:  # another node, or a rollback, may mend a record
            if self.outage is None:
                log.warning("%s Training goes on, and the node keeps trying.", error)
            self.outage = str(error)
            self._wait_again()
            self._backoff = min(_LONGEST_BACKOFF, max(self.timing().poll, 2 * self._backoff))
            return max(self._backoff, getattr(error, "retry_after", 0.0))
        if self.outage:
            log.info("The store answers again.")
        self.outage, self._backoff = None, 0.0
        return wait

    def _work_past_damage(self) -> float:
        """Do one tick's work. If the newest record that this node read is damaged in the store, put it back."""
        try:
            return self._work()
        except DamagedRecord as damage:
            record = self._replica.head.record
            if damage.path != paths.record(record.round) or self._store.get(damage.path) is None:
                raise
            self._store.put({damage.path: to_json(record)})
            log.warning("%s was damaged, and this node has restored it.", damage.path)
            return 0.0

    def _work(self) -> float:
        if self._replica.head.record.state == "paused" and next(self._paused_polls) % _POLLS_BETWEEN_CHECKS == 0:
            self._replica.confirm()  # nothing is written meanwhile, so nothing else would notice damage
        looked_at = self._clock()
        self._replica.sync()
        self._follow(looked_at)
        self._upload()
        self._snapshots.tend(self._replica)
        if self._replica.head.record.state == "finished":
            return self._depart(self.timing())
        has_peers = self._replica.history.active.keys() - {self._id} or self._replica.head.record.admitted
        if self._planned and self._replica.head.record.plan and has_peers:
            return self._work_by_plan(self._planned)
        return self._work_by_calls()

    def _work_by_plan(self, planned: PlannedRound) -> float:
        is_leaving, now, lead = self.is_leaving, self._situation(), max(self._send_seconds)
        takes_calls = planned.takes_calls(now)
        if takes_calls and self._store.get(paths.call_after(now.history.last_merge)):
            planned.bring_forward()
        if is_leaving or (self._has_something_to_send() and (now.is_urgent or planned.is_time_to_send(lead))):
            self._send()
            is_leaving, now = self.is_leaving, self._situation()
        if is_leaving and not self._state.undecided():
            return self._depart(now.timing)
        if now.is_urgent and self._state.undecided() and planned.takes_calls(now):
            call_round(self._replica.run, now.history)
            planned.bring_forward()
        if not planned.is_collecting(now):
            return planned.wait(now, lead)

        arrivals, is_fetching = self._arrivals(now.timing.quick_poll)
        if not planned.is_complete(now, arrivals):
            fetch_waiting(self._replica, self._inbox, arrivals)
            return planned.wait(now, lead)
        if is_fetching:
            return min(_FETCH_POLL, now.timing.quick_poll)
        if waiting_updates(now.history, arrivals):
            self._merge(arrivals)
        else:  # nobody has kept to the plan
            self._planned = None
        return 0.0

    def _work_by_calls(self) -> float:
        is_leaving, called, (arrivals, _) = self.is_leaving, self._called, self._arrivals()
        now = self._situation(arrivals)
        if self._length[0] != now.history.newest.round and now.backlog.unsent_steps:  # its speed is known by then
            self._length = now.history.newest.round, unplanned_length(self._replica.run, now.history, self._describe())
        if is_leaving or (
            self._has_something_to_send()
            and (now.is_urgent or called.is_time_to_send(now, arrivals, self._sent_at, self._length[1]))
        ):
            self._send()
            is_leaving, arrivals = self.is_leaving, self._with_own_updates(arrivals)
            now = self._situation(arrivals)
        if is_leaving and not self._state.undecided():
            return self._depart(now.timing)

        was_called, wait = called.called_at is not None, called.until_our_turn(now, arrivals)
        if wait <= 0:
            self._merge(arrivals)
        elif is_leaving and not was_called and now.history.expected != {self._id}:
            log.info("The work is in the store. Waiting up to %.0f s for other nodes' work.", now.timing.grace)
        return max(0.0, wait)

    def _situation(self, arrivals: Sequence[Arrival] = ()) -> Situation:
        history = self._replica.history
        return Situation(self._id, history, self.timing(arrivals), self._state.backlog(), self._is_urgent())

    def _describe(self) -> Sender:
        sender = self._description(self.is_leaving)
        return sender.model_copy(update={"lacks_bucket": True}) if self.outboxes.lacks_bucket else sender

    def _plan(self) -> Plan:
        replica = self._replica
        return replica.head.record.plan or own_plan(replica.run, replica.history, [self._describe()])

    def _begin_round(self) -> None:
        plan = self._replica.head.record.plan
        self._called = CalledRound(self._clock, self._merged_at, max(self._round_lengths, default=None))
        self._planned = PlannedRound(self._clock, self._merged_at, plan) if plan else None
        self._inbox.close()

    def _wait_again(self) -> None:
        self._called.wait_again()
        if self._planned:
            self._planned.wait_again()

    def _follow(self, seen_at: float) -> None:
        history = self._replica.history
        if history.last_merge != self._seen_merge:
            if self._planned and self._planned.is_on_schedule and seen_at > self._planned.due_at:
                self._overheads.append(seen_at - self._planned.due_at)
            self._round_lengths.append(seen_at - self._merged_at)
            self._seen_merge, self._merged_at = history.last_merge, seen_at
            self._begin_round()
            if self._missed_the_call():
                # Late, so it calls no round; but it joins the next, and from then on the others wait for this node.
                self._workers.gather()
                self._make_update()
        self._state.follow(self._replica)
        has_done_its_rounds = self._last_round is not None and history.merges >= self._last_round
        if has_done_its_rounds or history.newest.is_over:
            self.leave()

    def _missed_the_call(self) -> bool:
        history = self._replica.history
        took_part = self._id in history.members and history.members[self._id].last_round >= history.last_merge
        is_wanted = history.newest.state != "finished" and not history.why_too_late(self._state.round)
        return is_wanted and not took_part and not self._state.undecided() and self._state.backlog().unsent_steps > 0

    def _arrivals(self, poll: float | None = None) -> tuple[list[Arrival], bool]:
        """Return the updates that wait, and whether some of guests' are on their way. `poll` is for awaited guests."""
        history = self._replica.history
        if not history.newest.admitted:
            return self._with_own_updates(self.outboxes.arrivals()), False
        self._guests.look(history, poll, link_of(self._replica.run, self._describe())[1])
        arrivals, is_fetching = self._with_own_updates(self.outboxes.arrivals()), self._guests.is_worth_waiting()
        return [*arrivals, *self._guests.fetched(history)], is_fetching

    def _with_own_updates(self, arrivals: Sequence[Arrival]) -> list[Arrival]:
        """Add this node's undecided updates to a listing, which may lag behind what was sent."""
        unlisted = self._state.undecided().keys() - {arrival.id for arrival in arrivals}
        return [*arrivals, *map(self.outboxes.own, sorted(unlisted))]

    def _is_urgent(self) -> bool:
        record = self._replica.head.record
        return self.is_leaving or record.state != "running" or policy.has_spent_its_share(record, self._state.backlog())

    def _has_something_to_send(self) -> bool:
        if self._is_urgent() and self._state.has_kept_work:
            return True
        last_merge = self._replica.history.last_merge
        has_sent = any(paths.base_round(update_id) >= last_merge for update_id in self._state.undecided())
        return self._state.backlog().unsent_steps > 0 and not has_sent  # once a round

    def _send(self) -> None:
        if self._last_round is not None and self._replica.history.merges + 1 >= self._last_round:
            self.leave()  # now, or leaving would add one round more than was asked for
        started = self._clock()
        self._workers.gather()
        self._make_update()
        if self._upload():
            self._send_seconds.append(self._clock() - started)

    def _make_update(self) -> None:
        self._state.make_update(self._describe(), self._codec())
        self._sent_at = self._clock()

    def _codec(self) -> Codec:
        run, merge = self._replica.run, self._replica.head.record.settings.merge
        if run.format == 1 or self._is_urgent():
            return FINEST
        plan = self._plan()
        is_long = self._clock() - self._sent_at - self._send_seconds[-1] > LONG_STRETCH * plan.length
        return FINEST if is_long and not merge.codec else CODECS[codec_for(run, plan, merge, self._describe())]

    def _upload(self) -> bool:
        if pending := self._state.pending():
            self._replica.confirm()
            self.outboxes.send(*pending)
            self._state.mark_uploaded()
        return pending is not None

    def _merge(self, arrivals: Sequence[Arrival]) -> None:
        started, round_before = self._clock(), self._replica.head.record.round
        if self.is_leaving:
            log.info("Merging the round, which scores the model on held-out text.")
        overhead = min(self._overheads, default=None)  # the least, so that rounds are never quicker than planned
        standby = None if self.is_leaving else self._describe()
        parts = self._replica, self._inbox, arrivals, self._score, self._clock
        if record := merge_round(
            *parts, self._id, overhead, standby=standby, draw=self._draw, by_source=self._by_source
        ):
            self._merge_seconds, self._cpu_seconds = self._clock() - started, record.merge_seconds
            self._snapshots.request(self._replica.history)
            self._follow(self._clock())
            return
        # Someone was first, or the updates are gone. One of ours that vanished undecided would be awaited for ever.
        missing = [self.outboxes.own(name) for name in self._state.undecided()]
        for _ in range(2):  # a store that was away for a moment has lost nothing
            missing = [arrival for arrival, content in self.outboxes.fetch(missing) if content is None]
            self._replica.confirm()
        self._replica.sync()
        if self._replica.head.record.round == round_before:
            self._replica.run.check_for_gap(round_before)  # or its verdict may lie past a lost record
            self._state.forget([arrival.id for arrival in missing])
            raise StoreUnavailable(f"Updates that {self._store.address} lists cannot be read.")

    def _depart(self, timing: policy.Timing) -> float:
        """Take the next step in leaving, and return how long to wait.

        The last node out publishes the newest weights.
        """
        history, record, now = self._replica.history, self._replica.head.record, self._clock()
        if self._id in history.active and not record.is_over:  # its last update did not say that it was leaving
            record_departure(self._replica, self._describe())
            return 0.0
        if self._snapshots.is_busy:
            return min(_SNAPSHOT_POLL, timing.poll)
        others_go_on = record.state == "running" and (history.expected & history.writers) - {self._id}
        published = None if others_go_on else self._store.published()
        if not others_go_on and (published is None or published < history.last_merge):
            self._done_at = now if self._done_at is None else self._done_at
            present = {self._id, *(each.node_id for each in record.senders.values() if not each.guest)} - {
                record.merger
            }
            turns = (
                0 if record.merger == self._id else bool(record.merger) + policy.rank(self._id, present, record.round)
            )
            if (wait := self._done_at + turns * timing.turn - now) > 0:
                return min(wait, timing.poll)
            log.info("Writing the model to %s.", self._store.address)
            save_snapshot(self._replica)
        self._inbox.close()
        self.has_left = True
        return 0.0
