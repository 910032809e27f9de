import re
import tracemalloc

import numpy as np
import pytest

from swarm.run import paths
from swarm.run.controls import change_state
from swarm.run.replica import Replica
from swarm.stores import open_store
from tests import toy

SIZE = toy.LAYOUT.size


@pytest.fixture(params=[1, 2], ids="format {}".format)
def replica(request, folder):
    return Replica(toy.create(open_store(folder), run_format=request.param, train__tokens=2000 * toy.STEP_TOKENS - 1))


def constant(value):
    return np.full(SIZE, value, np.float32)


def verdicts(record):
    return {verdict.id: verdict.reason for verdict in record.updates}


def test_a_senders_updates_add_up_and_senders_count_by_their_steps(replica):
    before = replica.head.weights
    toy.send(replica, "a", delta=constant(0.01), steps=10)
    toy.send(replica, "a", delta=constant(0.03), steps=20)
    toy.send(replica, "b", delta=constant(-0.04), steps=10)
    record = toy.merge(replica)
    mu = 0.8 * (1 - (30**2 + 10**2) / 40**2)
    assert (record.mu, record.steps, record.tokens) == (pytest.approx(mu), 40, 40 * toy.STEP_TOKENS)
    np.testing.assert_allclose(replica.head.weights - before, 0.02 * (1 + mu), rtol=1 / 127)


def test_momentum_counts_workers_not_nodes(replica):
    toy.send(replica, steps={"worker-0": 5, "worker-1": 5})
    assert toy.merge(replica).mu == pytest.approx(0.4)


def test_a_late_update_joins_the_next_round(replica):
    late, content = toy.make_update(replica, "slow")
    toy.send(replica)
    toy.merge(replica)
    replica.run.store.put({paths.update(late): content})
    assert verdicts(toy.merge(replica)) == {late: None}


def test_a_resent_update_is_not_merged_again_and_is_cleared_away(replica):
    update_id, content = toy.make_update(replica)
    for _ in range(2):
        replica.run.store.put({paths.update(update_id): content})
        toy.merge(replica)
    assert replica.head.record.round == 1
    fresh = toy.send(replica)
    assert verdicts(toy.merge(replica)) == {fresh: None}
    assert replica.run.store.list("updates") == {}


@pytest.mark.parametrize(("age", "reason"), [(20, None), (21, "it is over 20 rounds old")])
def test_an_update_may_be_twenty_rounds_old(replica, age, reason):
    for _ in range(age):
        toy.send(replica)
        toy.merge(replica)
    old = toy.send(replica, base=0)
    assert verdicts(toy.merge(replica))[old] in (reason, f"{reason}, in which the run has used over 10% of its budget")


def flip_last_byte(content):
    return content[:-1] + bytes([content[-1] ^ 1])


@pytest.mark.parametrize(
    ("options", "damage", "reason"),
    [
        ({"delta": constant(np.nan)}, bytes, "not finite"),
        ({"delta": np.ones(SIZE - 1, np.float32)}, bytes, "wrong shapes"),
        ({"delta": np.random.default_rng(0).standard_normal(2**21, np.float32)}, bytes, "too large"),
        ({"delta": constant(50)}, bytes, "loss jump"),
        ({"delta": constant(1e18)}, bytes, "loss jump"),
        ({"run_id": "0" * 16}, bytes, "another run's id"),
        ({"base": 7}, bytes, "a round that this run has not had"),
        ({}, lambda content: content[:-100], "truncated"),
        ({}, lambda content: b"", "truncated"),
        ({}, lambda content: re.sub(rb'"format":"\d"', b'"format":"9"', content), "upgrade swarmtrain"),
        ({}, flip_last_byte, "checksum"),
        ({}, lambda content: content.replace(b'0\\":10', b'0\\":99'), "checksum"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_bad_update_is_refused_with_its_reason_and_the_good_one_is_merged(replica, options, damage, reason):
    loss_before = replica.head.record.val_loss
    bad, content = toy.make_update(replica, "bad", **options)
    replica.run.store.put({paths.update(bad): damage(content)})
    good = toy.send(replica, "good")
    record = toy.merge(replica)
    assert reason in verdicts(record)[bad]
    assert verdicts(record)[good] is None
    assert record.steps == 10
    assert record.val_loss < loss_before


def test_a_copy_of_an_update_under_another_name_is_refused(replica):
    original, content = toy.make_update(replica)
    replica.run.store.put({paths.update(original): content, paths.update("000000-copy"): content})
    assert verdicts(toy.merge(replica)) == {original: None, "000000-copy": "it is a copy of another update"}


def test_a_jump_that_momentum_causes_is_retried_without_it(replica):
    for name in "ab":
        toy.send(replica, name)
    losses = iter([99.0, 1.5])
    record = toy.merge(replica, lambda _: next(losses))
    assert (record.mu, record.val_loss, record.steps) == (0, 1.5, 20)


@pytest.mark.parametrize(
    ("steps_left", "without", "expected"), [(20, 1.0, (0, 1.0)), (20, 1.02, (0.4, 1.01)), (21, 1.0, (0.4, 1.01))]
)
def test_only_the_last_round_drops_momentum_that_scores_worse(folder, steps_left, without, expected):
    replica = Replica(toy.create(open_store(folder), train__tokens=steps_left * toy.STEP_TOKENS))
    for name in "ab":
        toy.send(replica, name)
    losses = iter([1.01, without])
    record = toy.merge(replica, lambda _: next(losses))
    assert (record.mu, record.val_loss) == expected


def test_of_senders_that_cannot_be_averaged_the_one_with_most_steps_is_kept_whole(replica):
    start = replica.head.weights
    kept = {toy.send(replica, "a", delta=constant(0.5)) for _ in range(2)}
    toy.send(replica, "b", delta=constant(-1), steps=15)
    record = toy.merge(replica, lambda weights: 1.0 if abs((weights - start).mean()) > 0.9 else 99.0)
    assert {verdict.id for verdict in record.updates if verdict.accepted} == kept


@pytest.mark.parametrize("base", [0, 1], ids=["late", "carried over the round"])
@pytest.mark.parametrize("others", [0, 2])
def test_work_that_repeats_what_others_brought_after_an_outage_is_shortened_and_not_lost(replica, base, others):
    all_the_way = toy.TARGET - replica.head.weights
    toy.send(replica, "first", delta=all_the_way, steps=500)
    best = toy.merge(replica).val_loss
    toy.send(replica, "last", delta=all_the_way, steps=500, base=base)
    for number in range(others):
        toy.send(replica, str(number))
    record = toy.merge(replica)
    assert record.steps == 1000 + 10 * others
    assert record.val_loss < best + 0.01


@pytest.mark.parametrize(("first", "train_loss"), [("last", 1.0), ("first", 9.0)], ids=["alone", "diverged"])
def test_a_jump_that_no_others_work_explains_is_refused(replica, first, train_loss):
    all_the_way = toy.TARGET - replica.head.weights
    toy.send(replica, first, delta=all_the_way)
    toy.merge(replica)
    update_id = toy.send(replica, "last", delta=all_the_way, train_loss=train_loss)
    assert "loss jump" in verdicts(toy.merge(replica))[update_id]


def test_three_rounds_with_everything_refused_pause_the_run_and_leave_the_weights_alone(replica):
    start, states = replica.head.weights, []
    for _ in range(3):
        toy.send(replica, delta=constant(50))
        states.append(toy.merge(replica).state)
    assert states == ["running", "running", "paused"]
    assert "held-out loss jump" in replica.head.record.pause_reason
    assert np.array_equal(Replica(replica.run).head.weights, start)


def test_a_merger_that_loses_deletes_nothing(replica):
    rival = Replica(replica.run)
    update_id = toy.send(replica)
    change_state(replica.run, replica.history, "paused")
    assert toy.merge(rival) is None
    assert list(replica.run.store.list("updates")) == [paths.update(update_id)]


def test_the_first_record_that_reaches_the_budget_finishes_the_run(folder):
    replica = Replica(toy.create(open_store(folder), train__tokens=20 * toy.STEP_TOKENS))
    states = []
    for _ in range(2):
        toy.send(replica, steps=10)
        states.append(toy.merge(replica).state)
    assert states == ["running", "finished"]


def test_in_format_2_an_old_update_counts_while_the_run_has_hardly_moved(folder):
    replica = Replica(toy.create(open_store(folder)))
    for _ in range(25):
        toy.send(replica)
        toy.merge(replica)
    old = toy.send(replica, base=0)
    assert verdicts(toy.merge(replica)) == {old: None}


def test_work_that_was_spread_over_several_rounds_counts_for_less(folder):
    replica = Replica(toy.create(open_store(folder), merge__momentum=0))
    for _ in range(3):
        toy.send(replica, "a")
        toy.merge(replica)
    before = replica.head.weights
    toy.send(replica, "a", delta=constant(0), steps=10)
    toy.send(replica, "late", delta=constant(0.05), steps=40, base=0)
    assert toy.merge(replica).steps == 80
    np.testing.assert_allclose(replica.head.weights - before, 0.05 * 2.5 / 12.5, rtol=0.02)


def test_momentum_does_not_multiply_weight_decay(folder):
    replica = Replica(toy.create(open_store(folder), train__weight_decay=0.1, train__lr=0.001))
    shrunk = 1 - (1 - 0.1 * 0.001) ** 10
    for _ in range(12):
        before = toy.LAYOUT.split(replica.head.weights)
        decay = toy.LAYOUT.flatten({name: -shrunk * tensor * (tensor.ndim > 1) for name, tensor in before.items()})
        for name in "ab":
            toy.send(replica, name, delta=decay.astype(np.float32))
        assert toy.merge(replica, lambda _: 1.0).mu >= 0.4
    moved = replica.head.weights - toy.LAYOUT.flatten(before)
    assert moved @ decay / (decay @ decay) == pytest.approx(1, abs=0.03)


def test_each_verdict_has_its_updates_bytes(replica):
    update_id, content = toy.make_update(replica)
    replica.run.store.put({paths.update(update_id): content, paths.update("000000-junk"): b"junk"})
    assert {verdict.id: verdict.bytes for verdict in toy.merge(replica).updates} == {
        update_id: len(content),
        "000000-junk": 4,
    }


def test_a_mergers_memory_does_not_grow_with_the_number_of_updates(folder, monkeypatch):
    monkeypatch.setattr("swarm.run.inbox._BYTES_IN_MEMORY", 1)
    replica = Replica(toy.create(open_store(folder), model__vocab_size=2**20, merge__codec="int8"))
    delta, peaks = np.random.default_rng(0).standard_normal(replica.run.layout.size, np.float32), []
    for nodes in (2, 12):
        for number in range(nodes):
            toy.send(replica, str(number), delta=delta)
        tracemalloc.start()
        assert len(toy.merge(replica, lambda _: 1.0).updates) == nodes
        peaks.append(tracemalloc.get_traced_memory()[1] / delta.size)
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 0.5 < 14  # bytes for each parameter, with a few chunks
