"""Nodes that run the real node's state, round loop and run code, on a fake clock and a trivial engine."""

import json
import logging
import os
import random
import tempfile
from bisect import bisect
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from unittest import mock

import numpy as np

from swarm.corpus.batches import Batches, NoShard
from swarm.errors import SwarmError
from swarm.node.messages import Sent
from swarm.node.pool import UNSAVED_SECONDS
from swarm.node.rounds import RoundLoop
from swarm.node.shard_cache import ShardCache
from swarm.node.state import NodeState
from swarm.run import controls, paths
from swarm.run.history import read_history
from swarm.run.outboxes import Outboxes
from swarm.run.records import Record
from swarm.run.recovery import roll_back_past_damage
from swarm.run.replica import Replica
from swarm.run.run import Damaged, DamagedRecord, NoRun, hash_of, open_run
from swarm.run.setup.repair import damaged_data, restore_data
from swarm.run.setup.upload import find_run
from swarm.run.snapshots import NotKept, kept_rounds, load_kept, save_snapshot
from swarm.stores import StoreUnavailable
from tests import toy
from tests.simulation.clock import Clock
from tests.simulation.referee import Referee
from tests.simulation.store import HUB, Backend, Client, Crash, Inspector

FASTEST = 2.0  # steps a second
LEAST_WAIT = 2.0
UP, DOWN = 400, 2000  # bytes a second: an update of the toy takes as long as one of `small` does on a good link
NOISE = np.random.default_rng(2).standard_normal((64, toy.LAYOUT.size), dtype=np.float32) / 300
TEXTS = [np.arange(start, start + 100, dtype="<u2").tobytes() for start in (0, 50, 100)]


@dataclass(frozen=True)
class Scenario:
    seed: int
    nodes: int
    rounds: int  # the budget is sized for about this many
    spread: float = 1.0  # the fastest node's speed over the slowest's
    latency: float = 0.3
    crash: float = 0.0  # chances, at each point where one can happen
    lost: float = 0.0
    stale: float = 0.0
    crash_at: int | None = None
    outages: bool = False
    churn: bool = False  # nodes come late, leave and return, or die for good
    meddling: bool = False  # bad updates, controls and long absences, all of which throw work away on purpose
    clones: bool = False  # a node's work folder is copied, and both copies run
    vanishing: bool = False  # the store looks empty for a while
    damage: bool = False  # to records and shards, which someone puts right as the messages say
    polls_like_the_hub: bool = False  # otherwise less often, which is harder on the protocol and quicker to simulate
    run_format: int = 2
    bucket: bool = True
    link_spread: float = 1.0  # the best link's speed over the worst's

    @property
    def has_bucket(self):
        return self.bucket and self.run_format > 1

    @property
    def loses_work(self):
        return self.meddling or self.damage


@dataclass
class Outcome:
    rounds: int = 0
    survivors_steps: int = 0
    survivors_merged: int = 0
    most_commits_in_an_hour: int = 0  # once the run exists: all the nodes race to create it
    held_share: float = 0.0
    crash_points: int = 0
    seen: Counter = field(default_factory=Counter)


class SimulatedNode:
    def __init__(self, world, name, speed):
        self.world, self.name, self.speed = world, name, speed
        self.node_id, self.data = toy.node_id(name), world.disk / name  # its work folder, with the checkpoint
        self.clock, self.random = world.clock, world.random
        slower = world.scenario.link_spread ** self.random.random()
        self.store = Client(world.backend, link=(UP / slower, DOWN / slower))
        self.checkpoint = self.loop = None
        self.steps, self.seconds_up, self.seconds_held = 0, 0.0, 0.0
        self.is_dead = self.is_done = self.diverges = False
        self.reset_id_at_send, self.joined_at = {}, float("inf")
        # Monotonic clocks start anywhere, and run a little fast or slow.
        self.epoch, self.rate = self.random.uniform(0, 1e6), self.random.uniform(0.98, 1.02)

    def live(self):
        while not self.is_dead:
            with suppress(Crash, StoreUnavailable, NoRun, Damaged if self.world.scenario.damage else Crash):
                self._run_process()
                if self.is_done:
                    return
            self.loop = None
            self.clock.sleep(self.random.uniform(1, 60))

    def gather(self):
        """Credit the steps that a worker would have taken by now."""
        now = self.clock.now
        elapsed, self.trained_to = now - self.trained_to, now
        self.seconds_up += elapsed
        if self.is_held or self.node_state.learning_rate() is None:
            self.seconds_held += elapsed
            return
        steps, self.part_step = divmod(self.part_step + elapsed * self.speed, 1)
        if steps := int(steps):
            weights, reset_id, _ = self.node_state.weights()
            delta = (toy.TARGET - weights) * np.float32(min(0.1, steps / 5000)) + NOISE[self.steps % 64]
            if self.diverges:
                delta[0], self.diverges = np.nan, False
            self.steps += steps
            self.node_state.tokens_per_second = self.speed * toy.STEP_TOKENS
            self.node_state.merge_workers({"worker-0": Sent("", steps, 0.0, 0, self.steps, reset_id)}, [delta])
            if now - self.saved_at >= UNSAVED_SECONDS:
                self.node_state.save()

    def hold(self):
        self.is_held = True

    def _run_process(self):
        run = open_run(self.store) if self.world.referee.is_created else find_run(self.store) or self._create()
        replica = Replica(run)
        self.joined_at = min(self.joined_at, self.clock.now)
        self.node_state = NodeState(replica, self.node_id, self.checkpoint, self._write_checkpoint, self._take_new_id)
        shards = ShardCache(run, self, lambda: self.clock.now)
        self.trained_to, self.saved_at, self.part_step, self.is_held = self.clock.now, self.clock.now, 0.0, False
        self.loop = RoundLoop(
            replica,
            self.node_state,
            self,
            describe=lambda leaving: toy.sender(
                self.name, leaving=leaving, speed=self.speed * toy.STEP_TOKENS, identity=self.node_id
            ),
            score=self._score,
            clock=lambda: self.epoch + self.clock.now * self.rate,
            cpus=2,
        )
        checked = None
        while not self.loop.has_left and not self.is_dead:
            if self.clock.now - self.trained_to >= UNSAVED_SECONDS or self.world.scenario.polls_like_the_hub:
                self.gather()
            wait = self.loop.tick()
            if wait and not self.world.scenario.polls_like_the_hub:
                wait = max(wait, LEAST_WAIT)
            if checked != self.node_state.round:
                checked = self.node_state.round
                self.world.referee.check_node(replica)
                self._check_resets(replica)
                if self.world.scenario.damage:
                    self._read_a_batch(run, shards)
            self.reset_id_at_send |= dict.fromkeys(self.node_state.undecided(), self.node_state.weights()[1])
            self.clock.sleep(wait / self.rate + 1e-3)
        self.node_state.save()
        self.is_done = self.loop.has_left and replica.head.record.state == "finished"

    def _take_new_id(self):
        self.node_id = paths.new_node_id()
        self.world.backend.faults["new id"] += 1
        return self.node_id

    def _read_a_batch(self, run, shards):
        with suppress(StoreUnavailable, NoShard):
            shards.keep_ahead(self.node_state.settings, [(self.steps, ())])
            batches = Batches(run.info.shards, self.data, seq_len=toy.STEP_TOKENS, rows=1, seed=self.node_id)
            inputs, targets = batches.batch(self.steps)
            assert (targets == inputs + 1).all(), "a node trained on a damaged shard"

    def _create(self):
        run_id = self.random.randbytes(8).hex()
        while True:
            with suppress(StoreUnavailable):
                return toy.create(self.store, run_id, TEXTS, self.world.scenario.run_format, **self.world.settings)

    def _check_resets(self, replica):
        for update_id in self.reset_id_at_send.keys() - self.node_state.undecided().keys():
            reset_id = self.reset_id_at_send.pop(update_id)
            if replica.history.accepted.get(update_id) is False:
                assert self.node_state.weights()[1] != reset_id, "a node went on as if its update had not been refused"
                self.world.backend.faults["reset"] += 1

    def _score(self, weights):
        self.clock.sleep(min(20, 1 / self.speed))
        return toy.score(weights)

    def _write_checkpoint(self, arrays, note):
        self.checkpoint, self.saved_at = toy.kept(arrays, note), self.clock.now


class World:
    def __init__(self, scenario, disk):
        self.disk = disk
        self.scenario, self.random, self.clock = scenario, random.Random(scenario.seed), Clock()
        self.referee = Referee()
        self.backend = Backend(scenario, self.clock, self.random, self.referee)
        speeds = [FASTEST / scenario.spread ** (i / max(1, scenario.nodes - 1)) for i in range(scenario.nodes)]
        self.nodes = [SimulatedNode(self, f"node-{i}", speed) for i, speed in enumerate(speeds)]
        self.round_seconds = 40 * (scenario.nodes + 2) * 1.2
        if scenario.has_bucket:
            self.round_seconds = HUB.shortest_round(scenario.nodes, 0) * 1.2
        self.seconds = self.round_seconds * scenario.rounds
        self.settings = {
            "train__tokens": round(self.seconds * sum(speeds)) * toy.STEP_TOKENS,
            "merge__every_steps": round(FASTEST * self.round_seconds / 2),
        }

    def play(self):
        scenario, clock = self.scenario, self.clock
        for node in self.nodes:
            is_late = scenario.churn and node is not self.nodes[0] and self.random.random() < 0.2
            clock.spawn(node.live, after=self.random.uniform(0, self.seconds / 3 if is_late else 2))
        for wanted, mischief, every in [
            (scenario.outages, self._outage, 25),
            (scenario.churn, self._departure, 15),
            (scenario.meddling, self._meddle, 5),
            (scenario.clones, self._clone, 30),
            (scenario.vanishing, self._vanish, 25),
            (scenario.damage, self._damage_a_record, 25),
            (scenario.damage, self._damage_a_shard, 15),
        ]:
            if wanted:
                clock.spawn(lambda mischief=mischief, every=every: self._repeat(mischief, every))
        clock.run(self._is_over, limit=20 * self.seconds + 20_000)
        self.referee.check_end(self.backend)
        if not scenario.damage:  # which can cut the way to it
            run = open_run(Inspector(self.backend))
            history = read_history(run)
            self.referee.check_best_is_kept(load_kept(run, history, history.best_round).weights)
        return self._outcome()

    def _is_finished(self):
        return bool(self.referee.records) and self.referee.records[-1]["state"] == "finished"

    def _is_over(self):
        return self._is_finished() and all(node.is_done or node.is_dead for node in self.nodes)

    def _repeat(self, mischief, rounds_between):
        while True:
            self.clock.sleep(self.random.expovariate(1 / rounds_between) * self.round_seconds)
            if self._is_finished():
                return
            mischief()

    def _outage(self):
        until = self.clock.now + self.random.uniform(0.1, 4) * self.round_seconds
        if self.random.random() < 0.5:
            self.backend.down_until = until
        else:
            self.random.choice(self.nodes).store.cut_off_until = until

    def _departure(self):
        node = self.random.choice(self.nodes)
        if node is not self.nodes[0] and self.random.random() < 0.1:
            node.is_dead = True
            self.backend.faults["death"] += 1
        elif node.loop:
            node.loop.leave()
            self.backend.faults["clean stop"] += 1

    def _clone(self):
        original = self.random.choice(self.nodes)
        if len(self.nodes) >= self.scenario.nodes + 2 or not original.checkpoint:
            return
        if json.loads(original.checkpoint[1])["undecided"]:  # the copies' next updates would build on one
            return
        copy = SimulatedNode(self, f"copy-{len(self.nodes)}", original.speed)
        copy.node_id, copy.checkpoint = original.node_id, original.checkpoint
        copy.steps = sum(json.loads(copy.checkpoint[1])["unsent"].values())
        self.nodes.append(copy)
        self.clock.spawn(copy.live)
        self.backend.faults["clone"] += 1

    def _vanish(self):
        if self.referee.is_created:
            self.backend.gone_until = self.clock.now + self.random.uniform(0.1, 4) * self.round_seconds
            self.backend.faults["vanished"] += 1

    def _damage_a_record(self):
        records = self.referee.records
        if len(records) < 6 or records[-1]["tokens"] > 0.6 * self.settings["train__tokens"]:
            return None  # nodes that have seen the run finish are gone, and nobody would train it after a rollback
        age = self.random.randrange(5)
        path = paths.record(len(records) - 1 - age)
        is_lost = age > 2 and self.random.random() < 0.5  # nothing shows that the newest record ever was
        self.backend.damage(path, None if is_lost else (self.backend.read(path) or b"")[:-20])
        self.backend.faults["lost record" if is_lost else "truncated record"] += 1
        self.clock.sleep(2 * self.round_seconds)
        while True:
            with suppress(StoreUnavailable, NoRun, NotKept):
                run = open_run(Client(self.backend, may_crash=False))
                with suppress(DamagedRecord):
                    Replica(run)
                    return Replica(open_run(Inspector(self.backend)))  # a stale listing may have hidden the damage
                roll_back_past_damage(run, max(kept_rounds(run), default=0))
                self.backend.faults["rollback past damage"] += 1
                with suppress(DamagedRecord):
                    save_snapshot(Replica(run))
            self.clock.sleep(self.round_seconds / 4)

    def _damage_a_shard(self):
        text = self.random.choice(TEXTS)
        path = paths.shard(hash_of(text))
        for copy in self.disk.glob(f"*/{hash_of(text)}.bin"):
            copy.write_bytes(bytes(len(text)))
            self.backend.faults["damaged local shard"] += 1
        if self.referee.is_created and self.random.random() < 0.5:
            self.backend.damage(path, bytes(len(text)))
            self.clock.sleep(5 * self.round_seconds)
            self.backend.faults["shard reported"] += self.backend.read(paths.damage_report(hash_of(text))) is not None
            run = open_run(Inspector(self.backend))
            (self.disk / f"{hash_of(text)}.bin").write_bytes(text)
            restore_data(run, damaged_data(run), self.disk)
            assert self.backend.read(path) == text

    def _meddle(self):
        store = Client(self.backend, may_crash=False)
        act = self.random.choice([self._send_junk, self._send_junk, self._control, self._cut_off, self._derail])
        with suppress(SwarmError):  # an outage, or a run that finished meanwhile
            if run := find_run(store):
                act(run)
        while self.referee.records and self.referee.records[-1]["state"] == "paused":
            self.clock.sleep(self.round_seconds)
            with suppress(SwarmError):
                run = open_run(store)
                controls.change_state(run, read_history(run), "running")

    def _send_junk(self, run):
        replica, size = Replica(run), run.layout.size
        kind, options = self.random.choice(
            [
                ("NaN", {"delta": np.full(size, np.nan, np.float32)}),
                ("wrong shape", {"delta": np.ones(size + 1, np.float32)}),
                ("foreign", {"run_id": "0" * 16}),
                ("wrecking", {"delta": np.full(size, 1e5, np.float32)}),
                ("truncated", {}),
            ]
        )
        update_id, content = toy.make_update(replica, "vandal", leaving=True, **options)
        self.referee.bad.add(update_id)
        self.backend.faults[kind] += 1
        Outboxes(run).send(update_id, content[:-9] if kind == "truncated" else content)

    def _control(self, run):
        history, kind = read_history(run), self.random.choice(["pause", "set", "rollback", "call"])
        if history.newest.tokens > 0.9 * history.newest.settings.tokens:
            return  # nodes that have seen the run finish are gone, and nobody would train it after a rollback
        self.backend.faults[kind] += 1
        if kind == "pause":
            controls.change_state(run, history, "paused")
        elif kind == "set":
            controls.change_settings(run, history, lambda now: now.model_copy(update={"lr": self.random.random()}))
        elif kind == "call":
            controls.call_round(run, history)
        elif kept := kept_rounds(run):
            controls.roll_back(run, history, kept[-1])

    def _cut_off(self, _run):
        node = self.random.choice(self.nodes)
        if node is not self.nodes[0]:
            node.store.cut_off_until = self.clock.now + 30 * self.round_seconds
            self.backend.faults["long absence"] += 1

    def _derail(self, _run):
        self.random.choice(self.nodes).diverges = True

    def _outcome(self):
        referee, survivors = self.referee, [node for node in self.nodes if not node.is_dead]
        for node in self.nodes:
            assert referee.merged_steps[node.name] <= node.steps, "more steps were merged than were taken"
        ids = [node.node_id for node in survivors if referee.merged_updates[node.name] > 3]
        assert len(set(ids)) == len(ids), "two copies of a node kept one id"
        commits = [time for time in self.backend.commit_times if time > min(node.joined_at for node in self.nodes)]
        refused = sum(not accepted for accepted in referee.decided.values())
        return Outcome(
            rounds=len(referee.records) - 1,
            survivors_steps=sum(node.steps for node in survivors),
            survivors_merged=sum(referee.merged_steps[node.name] for node in survivors),
            most_commits_in_an_hour=max(bisect(commits, time + 3600) - place for place, time in enumerate(commits)),
            held_share=sum(node.seconds_held for node in survivors) / sum(node.seconds_up for node in survivors),
            crash_points=self.backend.crash_points,
            seen=self.backend.faults + Counter({"late update": referee.late, "refused update": refused}),
        )


@contextmanager
def _seeded_ids_and_wrong_dates(seed):
    ids, dates = random.Random(seed), random.Random(seed)
    logging.disable()
    try:
        with (
            mock.patch("secrets.token_hex", lambda size: ids.randbytes(size).hex()),
            # Records are immutable, and 64 nodes parsing the same bytes is most of the cost.
            mock.patch.object(Record, "model_validate_json", lru_cache(64)(Record.model_validate_json)),
            mock.patch("time.time", lambda: dates.uniform(0, 4e9)),
        ):
            yield
    finally:
        logging.disable(logging.NOTSET)


def simulate(scenario):
    with (
        _seeded_ids_and_wrong_dates(scenario.seed),
        tempfile.TemporaryDirectory() as disk,
        mock.patch.dict(os.environ, SWARM_HOME=disk),  # the wrong dates would clear out a real cache
    ):
        return World(scenario, Path(disk)).play()
