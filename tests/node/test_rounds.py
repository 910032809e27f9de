"""Round loops on a folder, with a clock that the test moves and no engine."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import swarm
from swarm.node.messages import Sent
from swarm.node.rounds import RoundLoop
from swarm.node.state import NodeState
from swarm.run import paths
from swarm.run.replica import Replica
from swarm.run.run import open_run
from swarm.stores import StoreUnavailable, open_store
from tests import toy


class Member:
    def __init__(self, folder, name, checkpoint=None, node_id=None, **options):
        self.replica, self.now = Replica(open_run(open_store(folder))), 0.0
        self.node_state = NodeState(self.replica, node_id or toy.node_id(name), checkpoint, self._write)
        self.loop = RoundLoop(
            self.replica,
            self.node_state,
            self,
            describe=lambda leaving: toy.sender(name, leaving=leaving, identity=self.node_state.node_id),
            score=toy.score,
            clock=lambda: self.now,
            cpus=1,
            **options,
        )

    def _write(self, arrays, note):
        self.checkpoint = toy.kept(arrays, note)

    def gather(self):
        pass

    def hold(self):
        pass

    def work(self):
        weights, reset_id, _ = self.node_state.weights()
        self.node_state.merge_workers({"worker-0": Sent("s", 10, 0.0, 0, 0, reset_id)}, [(toy.TARGET - weights) / 20])


def tick(*members, times=3, seconds=10):
    for _ in range(times):
        for member in members:
            member.now += seconds
            if not member.loop.has_left:
                member.loop.tick()


def play_round(*members):
    for member in members:
        member.work()
    tick(*members)


@pytest.fixture
def folder(tmp_path):
    toy.create(open_store(tmp_path / "run"), merge__every_steps=10, merge__momentum=0)
    return tmp_path / "run"


def test_copies_of_a_node_are_averaged_and_one_takes_a_new_id(folder):
    original = Member(folder, "a")
    copy = Member(folder, "copy", original.checkpoint, original.node_state.node_id)
    start = original.replica.head.weights
    play_round(original, copy)
    assert np.allclose(original.replica.head.weights, start + (toy.TARGET - start) / 20, atol=2e-3)
    assert {original.node_state.node_id, copy.node_state.node_id} > {toy.node_id("a")}
    for _ in range(3):
        play_round(original, copy)
    history = original.replica.history
    assert sorted(member.steps for member in history.members.values()) == [30, 50]
    assert all(history.accepted.values())


def test_a_copy_that_starts_later_takes_its_new_id_before_it_sends(folder):
    original = Member(folder, "a")
    play_round(original)
    checkpoint = original.checkpoint
    play_round(original)
    assert Member(folder, "copy", checkpoint, toy.node_id("a")).node_state.node_id != toy.node_id("a")
    assert Member(folder, "a", original.checkpoint).node_state.node_id == toy.node_id("a")


def test_a_node_that_leaves_with_nothing_to_send_is_not_waited_for(folder):
    staying, leaving = Member(folder, "a"), Member(folder, "b")
    play_round(staying, leaving)
    assert staying.replica.history.expected == {toy.node_id("a"), toy.node_id("b")}
    leaving.loop.leave()
    tick(leaving, staying)
    history = staying.replica.history
    assert leaving.loop.has_left and history.expected == history.active.keys() == {toy.node_id("a")}
    assert (history.newest.is_departure, history.newest.note, history.merges) == (True, "b has left", 1)
    staying.work()
    tick(staying, times=1)
    assert history.merges == 2


@pytest.mark.parametrize("trouble", ["hangs", "fails"])
def test_a_snapshot_holds_up_no_round_and_is_written_in_the_end(folder, monkeypatch, trouble):
    def fail(*_):
        raise StoreUnavailable("It is busy.")

    waiting = []
    node = Member(folder, "a", **{"in_background": waiting.append} if trouble == "hangs" else {})
    with monkeypatch.context() as patch:
        patch.setattr(node.replica.run.store, "publish", fail)
        for _ in range(23):
            play_round(node)
    assert (node.replica.history.merges, node.replica.run.store.published(), node.loop.outage) == (23, 0, None)
    for _ in range(4):
        while waiting:
            waiting.pop()()
        tick(node, times=1)
    assert node.replica.run.store.published() == (20 if trouble == "hangs" else 23)  # the round that it was begun in


def test_a_node_puts_back_the_damaged_record_that_it_holds(folder):
    node = Member(folder, "a")
    play_round(node)
    path = folder / paths.record(1)
    whole = path.read_bytes()
    path.write_bytes(whole[:-5])
    play_round(node)
    assert (path.read_bytes(), node.replica.history.merges) == (whole, 2)


def test_an_update_is_not_given_up_because_its_store_was_away_for_a_moment(folder, monkeypatch, caplog):
    member = Member(folder, "a")
    store, misses = member.replica.run.store, iter(range(2))  # the merger's fetch, and the node's look for its own
    get = store.get
    monkeypatch.setattr(
        store,
        "get",
        lambda path: None if path.endswith(".safetensors") and next(misses, None) is not None else get(path),
    )
    member.work()
    while "cannot be read" not in caplog.text and member.now < 30:
        tick(member, times=1)
    assert list(member.node_state.undecided().values()) == [10]


def test_an_update_is_not_given_up_while_a_lost_record_hides_its_verdict(folder, caplog):
    behind, other = Member(folder, "behind"), Member(folder, "other")
    behind.work()
    behind.node_state.make_update(toy.sender("behind", identity=behind.node_state.node_id))
    behind.loop.outboxes.send(*behind.node_state.pending())
    behind.node_state.mark_uploaded()
    for _ in range(3):
        play_round(other)
    assert other.replica.history.accepted.keys() > behind.node_state.undecided().keys()
    (folder / paths.record(1)).unlink()
    tick(behind, times=6)
    assert list(behind.node_state.undecided().values()) == [10]
    assert f"{paths.record(1)} in {folder} is refused: it is missing" in caplog.text


@pytest.mark.parametrize("lost", [1, 2, 3])
def test_a_node_that_was_away_writes_no_round_in_the_place_of_lost_records(folder, caplog, lost):
    away, other = Member(folder, "away"), Member(folder, "other")
    for _ in range(4):
        play_round(other)
    for number in range(1, lost + 1):
        (folder / paths.record(number)).unlink()
    away.work()
    tick(away, times=6)
    assert not (folder / paths.record(1)).exists()
    assert f"{paths.record(1)} in {folder} is refused: it is missing" in caplog.text


def test_a_paused_node_puts_it_back_too(folder):
    node = Member(folder, "a")
    swarm.pause(folder)
    tick(node)
    (folder / paths.record(1)).write_bytes(b"{")
    tick(node, times=6)
    assert swarm.resume(folder).round == 2


def test_a_node_goes_on_from_a_store_that_was_restored_from_a_copy(folder):
    node = Member(folder, "a")
    play_round(node)
    shutil.copytree(folder, folder.parent / "backup")
    play_round(node)
    play_round(node)
    shutil.rmtree(folder)
    (folder.parent / "backup").rename(folder)
    play_round(node)
    assert np.array_equal(node.node_state.weights()[0], node.replica.head.weights)
    play_round(node)
    assert Replica(open_run(open_store(folder))).history.merges == 2


@pytest.fixture
def planned(tmp_path):
    """Three nodes that have had their first round, and whose next is due in 100 s."""
    keys = {"merge__round_seconds": 100, "merge__codec": "sparse", "merge__step_codec": "int8", "merge__momentum": 0}
    toy.create(open_store(tmp_path / "run"), train__tokens=10_000, **keys)
    members = [Member(tmp_path / "run", name) for name in "abc"]
    for member in members:
        member.work()
    tick_until_merged(members)
    return members


def tick_until_merged(members):
    merges = members[0].replica.history.merges
    for ticks in range(1, 100):
        tick(*members, times=1)
        if all(member.replica.history.merges > merges for member in members):
            return ticks
    raise AssertionError("no round was made")


def first_merger(members):
    named = members[0].replica.head.record.plan.mergers[0]
    return next(member for member in members if member.node_state.node_id == named)


def test_in_a_planned_round_only_the_merger_lists_and_mergers_take_turns(planned, monkeypatch):
    listers, mergers = [], set()
    for member in planned:
        real = member.loop.outboxes.arrivals
        monkeypatch.setattr(member.loop.outboxes, "arrivals", lambda m=member, real=real: listers.append(m) or real())
    for _ in range(3):
        listers.clear()
        merger = first_merger(planned)
        for member in planned:
            member.work()
        assert 8 <= tick_until_merged(planned) <= 12
        record = merger.replica.head.record
        assert (set(listers), record.merger, len(record.updates)) == ({merger}, merger.node_state.node_id, 3)
        mergers.add(merger)
    assert len(mergers) == 3


def test_the_next_in_line_merges_when_the_merger_is_dead(planned):
    second = planned[0].replica.head.record.plan.mergers[1]
    planned.remove(first_merger(planned))
    for member in planned:
        member.work()
    tick(*planned, times=150, seconds=1)
    assert planned[0].replica.head.record.merger == second


def test_what_a_codec_kept_back_survives_a_restart_and_goes_out_at_a_clean_stop(planned, tmp_path):
    start = toy.LAYOUT.initial_weights(0)
    whole = start + (toy.TARGET - start) / 20
    assert np.abs(planned[0].replica.head.weights - whole).max() > 0.05
    for member in planned:
        member.node_state.save()
    members = [Member(tmp_path / "run", name, member.checkpoint) for name, member in zip("abc", planned, strict=True)]
    for member in members:
        member.loop.leave()
    tick(*members, times=20)
    assert all(member.loop.has_left and not member.checkpoint[0] for member in members if not member.node_state.save())
    np.testing.assert_allclose(Replica(members[0].replica.run).head.weights, whole, atol=0.003)


@pytest.mark.parametrize(("rounds_away", "is_fine"), [(1, False), (20, True)])
def test_the_work_of_a_long_outage_is_not_coded_coarsely(tmp_path, rounds_away, is_fine):
    toy.create(open_store(tmp_path / "run"), merge__round_seconds=10, merge__momentum=0)
    members = [Member(tmp_path / "run", name) for name in "ab"]
    play_round(*members)
    head = members[0].replica.head
    coarse = head.record.plan.model_copy(update={"codec": "sparse", "step_codec": "2-bit"})
    for member in members:
        member.replica.head = replace(head, record=head.record.model_copy(update={"plan": coarse}))
        member.work()
    tick(*members, times=1, seconds=10 * rounds_away)
    assert members[0].node_state.has_kept_work != is_fine


def test_a_node_that_leaves_calls_a_planned_round_that_is_far_off(planned):
    for member in planned:
        member.work()
    leaving = next(member for member in planned if member is not first_merger(planned))
    leaving.loop.leave()
    assert tick_until_merged(planned) <= 4
    assert leaving.loop.has_left and len(leaving.replica.head.record.updates) == 3


@pytest.mark.parametrize(("budget", "counts"), [(10**6, True), (10**4, False)])
def test_work_from_before_a_long_absence_counts_or_the_node_is_told_why_not(tmp_path, caplog, budget, counts):
    toy.create(open_store(tmp_path / "run"), merge__every_steps=10, train__tokens=budget)
    staying, away = Member(tmp_path / "run", "a"), Member(tmp_path / "run", "b")
    away.work()
    for _ in range(100):
        toy.send(staying.replica, "a")
        toy.merge(staying.replica)
    caplog.set_level("INFO")
    away.loop.leave()
    tick(away, times=30)
    assert away.loop.has_left
    assert (toy.node_id("b") in away.replica.history.members) == counts
    assert ("the run has used over 10% of its budget" in caplog.text) != counts


def test_a_slow_node_learns_at_a_higher_rate(planned):
    slow, fast, _ = planned
    slow.node_state.tokens_per_second, fast.node_state.tokens_per_second = 25, 100
    assert slow.node_state.learning_rate() / fast.node_state.learning_rate() == pytest.approx(4**0.65)
