"""What a merger makes of guests' updates, and of their outboxes."""

import math
import threading
from contextlib import closing

import numpy as np
import pytest

from swarm.run import paths
from swarm.run.controls import change_state
from swarm.run.guest_outboxes import MOST_UPDATES, GuestOutboxes
from swarm.run.guests import decide, guest_id
from swarm.run.inbox import Inbox
from swarm.run.merge import merge_round
from swarm.run.outboxes import Outboxes
from swarm.run.replica import Replica
from swarm.run.screening import MOST_FAILURES, NO_HELP, TOO_LONG, TOO_MANY_STEPS
from swarm.run.tensors import UpdateHeader, encode_delta, encode_update, largest_update
from swarm.stores import open_store
from swarm.stores.outbox import open_outbox
from swarm.updates.codecs import chunks_of
from tests import toy

HONEST = ["ada", "bo", "cy"]


class Club:
    """A toy run with four guests, of which `eve` is the test's to play."""

    def __init__(self, folder):
        self.folder, self.dice = folder, np.random.default_rng(0)
        self.run = toy.create(open_store(folder / "run"), train__tokens=10**6)
        self.replica = Replica(self.run)
        self.decide(*HONEST, "eve")
        self.guests = GuestOutboxes(self.run, lambda: 0.0, lambda job: job())

    def decide(self, *names, remove=False):
        decide(self.run, Replica(self.run).history, [str(self.folder / name) for name in names], remove=remove)
        self.replica.sync()

    def id_of(self, name):
        return guest_id(self.run, str(self.folder / name))

    def noise(self):
        return self.dice.standard_normal(toy.LAYOUT.size, np.float32) / 100

    def honest_delta(self):
        return (toy.TARGET - self.replica.head.weights) / 100 + self.noise()

    def put(self, name, content, node_id=None):
        update_id = paths.new_id(self.replica.head.record.round, node_id or self.id_of(name), self.dice.bytes(6).hex())
        content = content(update_id) if callable(content) else content
        open_store(self.folder / name).put({paths.update(update_id): content})

    def send(self, name, delta=None, steps=10, speed=100.0, node_id=None, **claims):
        def content(update_id):
            sender = toy.sender("the owner's laptop", speed=speed)
            header = UpdateHeader(
                id=update_id, sender=sender, **{"worker_steps": {"w": steps}, "train_loss": 1.0} | claims
            )
            values = self.honest_delta() if delta is None else delta
            return encode_update(self.run.id, header, encode_delta(2, chunks_of(values)))

        self.put(name, content, node_id)

    def merge(self, honest=HONEST):
        for name in honest:
            self.send(name)
        history = self.replica.history
        self.guests.look(history, 0.0, math.inf)
        with closing(Inbox(self.run, Outboxes(self.run, self.guests))) as inbox:
            arrivals = [*inbox.outboxes.arrivals(), *self.guests.fetched(history)]
            return merge_round(self.replica, inbox, arrivals, toy.score, lambda: 0.0, draw=lambda: losses)


def losses(weights):
    return np.array([1 + np.mean(np.square(part, dtype=float)) for part in np.array_split(weights - toy.TARGET, 4)])


def verdicts(record, name):
    return [verdict for verdict in record.updates if verdict.node == name]


@pytest.fixture
def club(tmp_path):
    return Club(tmp_path.resolve())


@pytest.mark.parametrize("kind", ["noise", "reversed", "nothing"])
def test_a_guest_that_does_not_help_is_refused_and_then_removed(club, kind):
    for _ in range(MOST_FAILURES):
        assert club.id_of("eve") in club.replica.head.record.admitted
        club.send("eve", {"noise": club.noise(), "reversed": -club.honest_delta(), "nothing": 0 * club.noise()}[kind])
        record = club.merge()
        assert {(each.node, each.reason) for each in record.updates if not each.accepted} == {("eve", NO_HELP)}
    assert NO_HELP in record.guests[club.id_of("eve")].removed
    assert record.steps == 30 * MOST_FAILURES
    club.send("eve")
    assert not verdicts(club.merge(), "eve")
    club.decide("eve")
    assert verdicts(club.merge(), "eve")[0].accepted


def test_a_guest_is_not_removed_for_failing_to_help_where_nobody_can(club):
    toy.send(club.replica, delta=toy.TARGET - club.replica.head.weights, steps={"w": 10})
    club.merge([])
    refusals = 0
    for _ in range(3 * MOST_FAILURES):
        toy.send(club.replica, delta=club.noise(), steps={"w": 10})
        club.send("eve", club.noise())
        refusals += verdicts(club.merge([]), "eve")[0].reason == NO_HELP
    assert refusals > MOST_FAILURES and club.id_of("eve") in club.replica.head.record.admitted


def test_the_few_good_steps_that_follow_a_refusal_are_accepted(club):
    club.send("eve", -club.honest_delta())
    assert not verdicts(club.merge(), "eve")[0].accepted
    club.send("eve", club.honest_delta() / 10, steps=1)
    record = club.merge()
    assert verdicts(record, "eve")[0].accepted and record.guests[club.id_of("eve")].standing < 0.2


def test_a_few_steps_are_not_judged_at_a_length_that_would_overshoot(club):
    way = toy.TARGET - club.replica.head.weights
    toy.send(club.replica, delta=way * np.float32(0.99), steps={"w": 10})
    club.merge([])
    way = toy.TARGET - club.replica.head.weights
    # The owner's many steps have mostly drifted, and are far longer than the way that is left.
    drift = club.noise()
    toy.send(club.replica, delta=way + drift * (30 * np.linalg.norm(way) / np.linalg.norm(drift)), steps={"w": 100})
    club.send("eve", way / 2, steps=10)
    assert club.merge([]).guests[club.id_of("eve")].standing > 0.4


def test_a_trusted_guest_that_turns_is_found_by_spot_checks(club):
    for _ in range(3):
        club.merge([*HONEST, "eve"])
    for _ in range(40):
        club.send("eve", -club.honest_delta())
        record = club.merge()
    assert [guest.name for guest in record.admitted.values()] == HONEST


@pytest.mark.parametrize(("times", "steps"), [(10, 10), (1e6, 10**9)])
def test_a_long_update_is_cut_to_the_others_length(club, times, steps):
    before = club.replica.head.weights
    club.send("eve", times * club.honest_delta(), steps)
    record = club.merge()
    assert all(verdict.accepted for verdict in record.updates)
    assert np.linalg.norm(club.replica.head.weights - before) < 2 * np.linalg.norm(club.honest_delta())


@pytest.mark.parametrize(("times", "steps", "reason"), [(100, 10, TOO_LONG), (1, 1000, TOO_MANY_STEPS)])
def test_a_length_and_steps_that_do_not_fit_each_other_are_refused(club, times, steps, reason):
    club.send("eve", times * club.honest_delta(), steps)
    assert {(each.node, each.reason) for each in club.merge().updates if not each.accepted} == {("eve", reason)}


def test_claimed_steps_speeds_and_names_are_not_believed(club):
    club.send("eve", steps=70, speed=1e12)
    record = club.merge()
    [verdict] = verdicts(record, "eve")
    sender = record.senders[verdict.id]
    assert (verdict.steps, record.steps) == (15, 45)
    assert (sender.node_id, sender.tokens_per_second) == (club.id_of("eve"), 150)
    assert record.plan.fastest_worker == 100 and not record.plan.mergers


def test_a_lone_guest_cannot_spend_the_budget_at_once(club):
    club.send("eve", steps=10**9)
    assert club.merge([]).tokens == 10**5


def test_a_copy_counts_once_and_nobody_is_refused(club):
    delta = club.honest_delta()
    club.send("ada", delta)
    club.send("eve", delta * np.float32(0.01) + club.noise() / 10_000)
    record = club.merge(["bo"])
    assert {verdict.node: verdict.steps for verdict in record.updates if verdict.accepted} == {
        "ada": 10,
        "bo": 10,
        "eve": 0,
    }
    club.send("eve", delta)
    later = club.merge([])
    assert [(verdict.accepted, verdict.steps) for verdict in later.updates] == [(True, 0)]
    assert (later.steps, later.weights_sha256) == (record.steps, record.weights_sha256)


def test_a_guest_cannot_send_under_another_id_or_call_a_round(club):
    club.send("eve", node_id=club.id_of("ada"))
    club.send("eve", node_id=toy.node_id("a"))
    open_store(club.folder / "eve").put({paths.call(paths.new_id(1, club.id_of("eve"), "")): b"{}"})
    assert club.merge([]) is None


def test_refusals_of_guests_never_pause_the_run(club):
    nested = b'{"__metadata__":' + b"[" * 100_000
    junk = [
        b"",
        b"junk",
        len(nested).to_bytes(8, "little") + nested,
        b"\2" + bytes(7) + b"[]",
        bytes(largest_update(club.run) + 1),
    ]
    for content in junk:
        club.put("eve", content)
        record = club.merge([])
        assert [(verdict.node, verdict.accepted) for verdict in record.updates] == [("eve", False)]
    assert record.state == "running" and club.id_of("eve") not in record.admitted


def test_a_flood_of_updates_is_taken_a_few_at_a_time_within_one_bound(club):
    for _ in range(50):
        club.send("eve")
    own = verdicts(club.merge(), "eve")
    assert len(own) == MOST_UPDATES and sum(verdict.steps for verdict in own) <= 16


def test_an_update_that_was_fetched_before_its_guests_removal_is_left_out(club):
    club.send("eve")
    club.send("ada")
    club.guests.look(club.replica.history, 0.0, math.inf)
    inbox = Inbox(club.run, Outboxes(club.run, club.guests))
    inbox.fetch(club.guests.fetched(club.replica.history), club.replica.history)
    club.decide("eve", remove=True)
    assert [each.node for each in merge_round(club.replica, inbox, [], toy.score, lambda: 0.0).updates] == ["ada"]


def test_an_outbox_that_hangs_or_fails_is_waited_for_briefly_and_only_once(club):
    now, release, threads = [0.0], threading.Event(), {}

    def open_files(address):
        if address.endswith("eve"):
            release.wait()
        if address.endswith("cy"):
            raise RuntimeError("gone")
        return open_outbox(address)

    def in_background(job):
        threads[job.args[1]] = thread = threading.Thread(target=job, daemon=True)
        thread.start()
        if not job.args[1].endswith("eve"):
            thread.join()

    club.guests = GuestOutboxes(club.run, lambda: now[0], in_background, open_files)
    assert {verdict.node for verdict in club.merge().updates} == {"ada", "bo"}
    assert club.guests.is_worth_waiting()
    now[0] = 4.0
    assert not club.guests.is_worth_waiting()
    release.set()
    threads[str(club.folder / "eve")].join()
    release.clear()
    assert {verdict.node for verdict in club.merge().updates} == {"ada", "bo"}
    assert not club.guests.is_worth_waiting()
    release.set()


def test_an_absurd_training_loss_does_not_reach_the_record(club):
    club.send("eve", train_loss=1e308)
    assert club.merge([]).train_loss == 100
    for _ in range(4):
        club.send("eve", train_loss=1e308)
    assert club.merge().train_loss == pytest.approx(1)  # a weighted mean, summed in the order of random ids


def test_a_guest_with_many_workers_is_not_taken_for_a_liar(club):
    club.send("eve", worker_steps={str(worker): 10 for worker in range(12)})
    assert all(verdict.accepted for verdict in club.merge().updates)


def test_work_that_is_claimed_as_completing_is_checked_like_any_other(club):
    club.send("eve", -club.honest_delta(), worker_steps={}, completes=10**6)
    assert verdicts(club.merge(), "eve")[0].reason == NO_HELP


@pytest.mark.parametrize("times", [0, -1e-4, 1e4])
def test_one_of_two_guests_cannot_get_the_other_refused(club, times):
    for _ in range(MOST_FAILURES):
        club.send("eve", times * club.honest_delta())
        assert verdicts(club.merge(["ada"]), "ada")[0].accepted


def test_one_guest_does_not_move_the_owners_learning_rate(club):
    toy.send(club.replica, delta=club.honest_delta(), steps=dict.fromkeys("abcd", 10))
    club.send("eve", steps=60, speed=1e6)
    assert club.merge([]).plan.fastest_worker == 100


def test_in_a_paused_run_a_guest_hands_in_its_work_once(club):
    change_state(club.run, Replica(club.run).history, "paused")
    club.replica.sync()
    assert len(club.merge().updates) == len(HONEST)
    assert club.merge() is None


def test_a_guest_that_fails_in_every_other_round_is_removed_too(club):
    for times in [100, 1] * 10:
        club.send("eve", times * club.honest_delta())
        record = club.merge()
    assert [guest.name for guest in record.admitted.values()] == HONEST


def test_a_slow_guest_does_not_set_the_gain_that_a_quick_one_must_match(club):
    for eves_steps in [100] * 3 + [1] * 20:  # she is trusted by the time that she slows down
        toy.send(club.replica, delta=club.honest_delta(), steps={"w": 100})
        club.send("ada", steps=100)
        club.send("eve", club.honest_delta() * (eves_steps / 100) ** 0.5, steps=eves_steps)
        assert club.merge([]).guests[club.id_of("ada")].standing > 0.6
