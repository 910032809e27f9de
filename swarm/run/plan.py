"""Choosing a round's length, its codecs and its merger, from the budget, the nodes' links and the store's limits."""

import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from swarm.recipe import MergeSettings
from swarm.recipe.schema import CodecName
from swarm.run import paths
from swarm.run.history import History
from swarm.run.policy import MERGING_SHARE, SNAPSHOT_EVERY, poll_seconds, quick_poll_seconds
from swarm.run.records import Plan, Record, Sender
from swarm.run.run import Run
from swarm.stores.address import is_folder
from swarm.updates.codecs import CODECS

# For updates and for steps, finest first. What an update leaves out is sent later, so it can be the coarser.
_LADDER: Sequence[tuple[CodecName, CodecName]] = (
    ("int8", "int8"),
    ("4-bit", "4-bit"),
    ("2-bit", "4-bit"),
    ("2-bit", "3-bit"),
    ("1-bit", "3-bit"),
    ("1-bit", "2-bit"),
    ("sparse", "2-bit"),
)
_USUAL_LINK, _LOCAL_LINK = (2_500_000, 12_500_000), (10**9, 10**9)  # bytes a second, up and down, until measured
# The share of a round that its transfers should take, and may take. A late head costs more loss than a coarse codec.
_GOOD_DELAY, _LONGEST_DELAY = 0.15, 1 / 3
_MOST_TRAFFIC = 1.75e9 / 3600  # bytes a second of each node, without snapshots
_FEWEST_STEPS, _ENOUGH_ROUNDS, _QUICK_ENOUGH = 8, 200, 60.0
# With fewer rounds the nodes drift too far apart to average, so merging may then take this share of their time.
_FEWEST_ROUNDS, _SHORT_RUN_MERGING_SHARE = 8, 0.25
_SECONDS_PER_PARAMETER = 5e-7  # of a round, so that coding and saving weights stay a small part of it
_ROUNDS_TO_HALVE_PACE = 1000  # a repo slows after a few thousand commits
_QUICKEST_ROUND = 0.5  # seconds: polling and merging take about that, however small the model
_UNKNOWN_NODES = 8  # that the first round allows for
# Rounds. A coarse code of more work than that, as after an outage, would raise the loss enough to be refused.
LONG_STRETCH = 8
_NAMED_MERGERS = 4
_STEPS_TO_MEASURE = 35  # after which batch norms have forgotten all but a few percent of older statistics
_ROUNDS_BETWEEN_CHANCES = 5
_SNAPSHOT_BYTES = 12  # for each parameter: weights, momentum and the root model


@dataclass(frozen=True)
class Traffic:
    """A node's mean bytes a second."""

    up: float
    down: float


class Planner:
    """Works out the round after a history's newest, for a swarm of these nodes."""

    def __init__(self, run: Run, history: History, senders: Collection[Sender], merge_seconds: float = 0.0) -> None:
        self._run, self._record, self._merge_seconds = run, history.newest, merge_seconds
        self._merge, self._is_remote = history.newest.settings.merge, not is_folder(run.store.address)
        self._senders = sorted({each.node_id: each for each in senders}.values(), key=lambda each: each.node_id)
        self._nodes = max(len(self._senders), 2 if history.newest.admitted else 1)
        # It sets everyone's learning rate, so no one guest may move it.
        guests = [each.worker_speed for each in self._senders if each.guest and each.worker_speed]
        writers = [each.worker_speed for each in self._senders if not each.guest]
        self._fastest = max(
            [*writers, statistics.median_low(guests) if guests and (guests[2:] or not any(writers)) else 0.0]
        )
        self._step_seconds = run.recipe.train.batch_tokens / self._fastest if self._fastest else math.inf
        self._speed = sum(each.tokens_per_second for each in self._senders)
        self._duration = self._record.settings.tokens / self._speed if self._speed else math.inf
        self.length = max(self._wanted(), self.shortest(), _QUICKEST_ROUND)
        self._mergers = self._quick_mergers()
        self.codecs = self._choose_codecs()
        if run.format > 1 and self._merge.min_seconds is None and self._merge.round_seconds is None:
            self.length = max(self.length, self._needed(self.codecs, _LONGEST_DELAY))

    def shortest(self) -> float:
        """Return the shortest round that the settings, the store and the cost of merging allow."""
        merge, run = self._merge, self._run
        if merge.round_seconds is not None:
            return max(merge.round_seconds, merge.min_seconds or 0.0)
        cost = self._merge_seconds / self._nodes  # they take turns
        affordable = min(cost / MERGING_SHARE, max(self._duration / _FEWEST_ROUNDS, cost / _SHORT_RUN_MERGING_SHARE))
        if merge.min_seconds is not None:
            return max(merge.min_seconds, affordable)
        return max(store_limit(self._run, self._record, self._senders), affordable, run.size * _SECONDS_PER_PARAMETER)

    def leave_a_last_stretch(self, tokens: int) -> None:
        """Time the round so that the run's last one is short, but long enough to measure batch norms on its head."""
        if not (self._run.has_statistics and self._speed) or self._merge.round_seconds is not None:
            return
        left, last = (self._record.settings.tokens - tokens) / self._speed, _STEPS_TO_MEASURE * self._step_seconds
        if self.length > left - 1.5 * last:
            shortest = max(last / 2, store_limit(self._run, self._record, self._senders), _QUICKEST_ROUND)
            self.length = left - last if left - last >= shortest else max(self.length, 2 * left)

    def plan(self, on_time: Collection[str], overhead: float | None = None) -> Plan:
        """Make the plan. Nodes that are not `on_time` are neither waited for nor asked to merge."""
        record, length, every = self._record, self.length, self.snapshot_every()
        slowest = 4 * self._run.recipe.train.batch_tokens / length  # it may have no step to send
        awaited = [each.node_id for each in self._senders if each.node_id in on_time and each.worker_speed >= slowest]
        quick = [each for each in self._mergers if each.node_id in on_time] or self._mergers
        # Snapshots have turns of their own, or one node might get them all.
        number = record.round + 2
        turn = (number // every if number % every == 0 else number) % len(quick)
        others = sorted(
            (each for each in self._senders if each not in quick and not each.guest), key=self._seconds_to_merge
        )
        mergers = [*quick[turn:], *quick[:turn], *others][:_NAMED_MERGERS]
        poll = quick_poll_seconds(poll_seconds(self._run.store, record.settings, self._nodes), self._nodes)
        merging = self._seconds_to_merge(mergers[0], self.codecs)
        overhead = merging if overhead is None else overhead
        return Plan(
            length=round(length, 2),
            due=round(length - min(overhead, length / 2), 2),
            grace=round(2 * poll + length / 10 + min(self._step_seconds, length) + 0.5, 2),
            turn=round(2 * max(overhead, merging) + 4 * poll + 0.5, 2),
            mergers=[each.node_id for each in mergers if not each.guest],
            awaited=awaited or [each.node_id for each in self._senders if each.node_id in on_time],
            codec=self.codecs[0],
            step_codec=self.codecs[1],
            fastest_worker=self._fastest,
            snapshot_every=every,
        )

    def snapshot_every(self) -> int:
        """Return the rounds between snapshots, which take at most a tenth of the time and of the store's writes."""
        if self._run.format == 1 or self._nodes == 1:
            return SNAPSHOT_EVERY
        upload = _SNAPSHOT_BYTES * self._run.size / usual_link(self._run)[0]
        seconds = max(
            10 * upload,
            30 * store_limit(self._run, self._record, self._senders) if self._merge.min_seconds is None else 0.0,
        )
        return SNAPSHOT_EVERY * max(1, math.ceil(seconds / self.length / SNAPSHOT_EVERY))

    def traffic(self, *, merges: bool = True) -> Traffic:
        """Return the traffic of a node that takes its turns to merge, snapshots included, or of one that does not."""
        if not merges:
            return Traffic(*(size / self.length for size in self._sizes(self.codecs)))
        up, down = self._bytes_moved(self.codecs)
        up += _SNAPSHOT_BYTES * self._run.size / self.snapshot_every() / len(self._mergers)
        return Traffic(up / self.length, down / self.length)

    def _wanted(self) -> float:
        merge, duration = self._merge, self._duration
        if merge.round_seconds is not None:
            return merge.round_seconds
        limit = min(merge.every_steps * self._step_seconds, duration / merge.min_rounds, merge.max_minutes * 60)
        if self._run.format == 1 or self._nodes == 1 or _has_own_limits(merge):
            return limit
        return min(limit, max(_FEWEST_STEPS * self._step_seconds, min(duration / _ENOUGH_ROUNDS, _QUICK_ENOUGH)))

    def _quick_mergers(self) -> list[Sender]:
        """List the nodes that would merge about as soon as any. Only one that has the bucket sees every update."""
        writers = [each for each in self._senders if not each.guest] or self._senders
        able = [each for each in writers if not each.lacks_bucket] or writers
        limit = 1.25 * min(map(self._seconds_to_merge, able)) + 0.03 * self.length
        return [each for each in able if self._seconds_to_merge(each) <= limit]

    def _choose_codecs(self) -> tuple[CodecName, CodecName]:
        if self._run.format == 1:
            return _LADDER[0]
        choices = [(self._merge.codec or update, self._merge.step_codec or step) for update, step in _LADDER]
        if self._nodes == 1:
            choices = [(update, update) for update, _ in choices]  # its update is the step
        return next((each for each in choices if self._needed(each, _GOOD_DELAY) <= self.length), choices[-1])

    def _needed(self, codecs: tuple[CodecName, CodecName], delay: float) -> float:
        """Return the shortest round in which these codecs keep to a delay, and to the limit on traffic."""
        by_traffic = sum(self._bytes_moved(codecs)) / _MOST_TRAFFIC if self._is_remote else 0.0
        if self._nodes == 1:  # nobody waits for it
            return by_traffic
        update, step = self._sizes(codecs)
        up, down = (statistics.median(rates) for rates in zip(*map(self._link, self._mergers), strict=True))
        return max(by_traffic, ((update + step) / up + (self._nodes * update + step) / down) / delay)

    def _bytes_moved(self, codecs: tuple[CodecName, CodecName]) -> tuple[float, float]:
        """Return a merging node's mean bytes up and down in a round."""
        (update, step), turns = self._sizes(codecs), 1 / len(self._mergers)
        return update + turns * step, turns * self._nodes * update + (1 - turns) * step

    def _seconds_to_merge(self, sender: Sender, codecs: tuple[CodecName, CodecName] = _LADDER[-1]) -> float:
        (update, step), (up, down) = self._sizes(codecs), self._link(sender)
        speed = max(sender.tokens_per_second, 1.0) if sender.workers else math.inf
        scoring = self._run.info.sample_tokens / 3 / speed  # a forward pass
        return self._nodes * update / down + step / up + max(scoring, self._merge_seconds)

    def _sizes(self, codecs: tuple[CodecName, CodecName]) -> tuple[float, float]:
        update, step = (self._run.size * CODECS[name].bits / 8 for name in codecs)
        return update, step

    def _link(self, sender: Sender) -> tuple[float, float]:
        return link_of(self._run, sender)


def store_limit(run: Run, record: Record, senders: Collection[Sender]) -> float:
    """Return the shortest round that keeps these nodes within the store's limits."""
    writers = sum(bool(each.lacks_bucket if run.info.bucket else not each.guest) for each in senders)
    nodes = len(senders) + len(record.admitted) // 4  # each outbox is listed, even an idle one
    if not run.info.bucket:
        return run.store.shortest_round(nodes, writers)
    return run.store.shortest_round(nodes, writers) * max(1, record.round / _ROUNDS_TO_HALVE_PACE)


def usual_link(run: Run) -> tuple[int, int]:
    return _LOCAL_LINK if is_folder(run.store.address) else _USUAL_LINK


def link_of(run: Run, sender: Sender) -> tuple[int, int]:
    """Return a node's bytes a second, up and down."""
    up, down = usual_link(run)
    return sender.up or up, sender.down or down


def codec_for(run: Run, plan: Plan, merge: MergeSettings, sender: Sender) -> CodecName:
    """Return the plan's codec, or a coarser one if this node could not send that in time."""
    affordable = 8 * link_of(run, sender)[0] * _LONGEST_DELAY * plan.length / run.size
    fitting = (name for name, _ in _LADDER if CODECS[name].bits <= min(affordable, CODECS[plan.codec].bits))
    return merge.codec or next(fitting, _LADDER[-1][0])


def planner_for(run: Run, history: History, senders: Collection[Sender]) -> Planner:
    """Plan for the active nodes together with these, allowing for a merge as the plan in force does."""
    merge_seconds = history.newest.merge_seconds if history.newest.plan else 0.0
    return Planner(run, history, [*(each.latest for each in history.active.values()), *senders], merge_seconds)


def own_plan(run: Run, history: History, senders: Collection[Sender]) -> Plan:
    """Make a plan where the newest record has none."""
    known = list(senders)
    if not history.newest.steps:  # nobody has been heard of yet
        known += [
            known[0].model_copy(update={"node_id": f"{number:012}"}) for number in range(len(known), _UNKNOWN_NODES)
        ]
    return planner_for(run, history, known).plan({each.node_id for each in senders})


def unplanned_length(run: Run, history: History, own: Sender) -> float:
    """Return the time after which a node calls a round that has no plan, beside the limits in the settings."""
    has_peers = run.format > 1 and (history.active.keys() - {own.node_id} or history.newest.admitted)
    may_have_peers = run.info.bucket and not history.newest.steps and not _has_own_limits(history.newest.settings.merge)
    return own_plan(run, history, [own]).length if has_peers or may_have_peers else math.inf


def next_plan(
    run: Run,
    history: History,
    senders: Mapping[str, Sender],
    *,
    merge_seconds: float,
    overhead: float | None,
    standby: Sender | None = None,
    tokens: int = 0,
) -> Plan | None:
    """Make the plan for the record that decides updates with these senders, by id, and has that many `tokens`.

    A lone node needs none.
    """
    latest = {name: history.members[name].latest for name in history.expected}
    latest |= {sender.node_id: sender for sender in senders.values()}
    left = {sender.node_id for sender in senders.values() if sender.leaving}
    staying = [sender for name, sender in latest.items() if name not in left]
    has_guests = history.newest.admitted and any(sender.tokens_per_second for sender in staying)
    if run.format == 1 or (not has_guests and (len(staying) < 2 or history.newest.admitted)):
        return None
    if standby and all(sender.guest for sender in staying):
        staying.append(standby)
    # A merger does not look at guests often enough to see one that is just in time, so they get a chance to show it.
    gives_chance = history.merges % _ROUNDS_BETWEEN_CHANCES == 0
    on_time = {
        sender.node_id
        for update_id, sender in senders.items()
        if paths.base_round(update_id) >= history.last_merge
        or (sender.guest and (gives_chance or sender.node_id not in history.active))
    }
    planner = Planner(run, history, staying, merge_seconds)
    planner.leave_a_last_stretch(tokens)
    return planner.plan(on_time, overhead)


def _has_own_limits(merge: MergeSettings) -> bool:
    usual = MergeSettings()
    return any(getattr(merge, key) != getattr(usual, key) for key in ("every_steps", "min_rounds", "max_minutes"))
