"""Image runs on several nodes."""

import numpy as np
import pytest

import swarm
from swarm.node.messages import Sent
from swarm.node.state import NodeState
from swarm.run import paths
from swarm.run.inbox import Inbox
from swarm.run.merge import merge_round
from swarm.run.opening import open_replica
from swarm.run.outboxes import Outboxes
from swarm.updates.codecs import CODECS
from tests import toy
from tests.commands import wait_for
from tests.images.samples import SHAPES, save_photos


def send(replica, state, steps, statistics):
    delta = np.random.default_rng(steps).standard_normal(replica.run.layout.size, np.float32) / 1000
    delta[replica.run.statistics] = statistics
    state.merge_workers({"worker-0": Sent("", steps, 0.0, 0, 0, state.weights()[1])}, [delta])
    state.make_update(toy.sender(state.node_id, identity=state.node_id), CODECS["1-bit"])
    Outboxes(replica.run).send(*state.pending())
    state.mark_uploaded()


def merge(replica):
    arrivals = paths.arrivals(replica.run.store.list(paths.UPDATES))
    record = merge_round(replica, Inbox(replica.run, Outboxes(replica.run)), arrivals, lambda _: 1.0, lambda: 0.0)
    assert all(verdict.accepted for verdict in record.updates)
    return replica.head.weights[replica.run.statistics]


def test_batch_norm_statistics_are_a_plain_mean_whatever_the_codec_momentum_and_delay(resnet, photos, tmp_path):
    swarm.init(
        store := tmp_path / "run", model=resnet, data=photos, tokens="1M", settings={"merge.step_codec": "1-bit"}
    )
    replica = open_replica(store)
    first, second, late = (NodeState(replica, toy.node_id(name), None, lambda *_: None) for name in "abc")
    count = replica.head.weights[replica.run.statistics].size
    a, b, c = np.random.default_rng(0).uniform(0.001, 0.01, (3, count)).astype(np.float32)
    send(replica, first, 10, c)
    send(replica, first, 20, a)
    send(replica, second, 10, b)
    np.testing.assert_allclose(merge(replica), 0.75 * a + 0.25 * b, rtol=1e-6)
    assert replica.head.record.mu > 0 and not replica.head.momentum[replica.run.statistics].any()
    first.follow(replica)
    assert np.array_equal(first.weights()[0][-count:], replica.head.weights[-count:])
    send(replica, late, 10, c)  # as a change from round 0, this would take the variances below zero
    assert np.array_equal(merge(replica), c)
    assert np.array_equal(open_replica(store).head.weights, replica.head.weights)


@pytest.mark.parametrize(("rounds", "without", "has_momentum"), [(4, 0.9, False), (4, 1.1, True), (40, 0.9, True)])
def test_a_classifier_with_few_rounds_left_drops_momentum_that_scores_worse(
    resnet, photos, tmp_path, rounds, without, has_momentum
):
    swarm.init(store := tmp_path / "run", model=resnet, data=photos, tokens=rounds * 20 * 16)
    replica, losses = open_replica(store), iter([1.0, without])
    for name in "ab":
        send(replica, NodeState(replica, toy.node_id(name), None, lambda *_: None), 10, 0.01)
    assert bool(toy.merge(replica, lambda _: next(losses)).mu) == has_momentum


@pytest.mark.slow
def test_two_nodes_with_different_classes_keep_their_images_and_learn_them_all(cli, tmp_path):
    from tests.images.samples import save_classifier

    store, validation = tmp_path / "run", save_photos(tmp_path / "validation", 5, first=100)
    own = [save_photos(tmp_path / "a", 12, SHAPES[:2]), save_photos(tmp_path / "b", 12, SHAPES[2:])]
    settings = {"data.local": True, "data.validation": validation, "merge.round_seconds": 1, "train.lr": 1e-3}
    swarm.init(store, model=save_classifier(tmp_path / "vit"), data=own[0], tokens="1B", settings=settings)
    nodes = [cli.start("join", store, "--data", data, "--workers=1", "--no-ui", "--name", data.name) for data in own]
    wait_for(lambda: len((status := swarm.status(store)).nodes) == 2 and status.val_accuracy == 1, 240)
    swarm.stop(store)
    assert all("accuracy" in node.finish() for node in nodes)
    assert all(update.accepted for summary in swarm.status(store).rounds for update in summary.updates)
    assert len([*(store / "data").iterdir()]) == 1  # the held-out images


@pytest.mark.slow
def test_a_guest_trains_a_classifier_with_batch_norms(resnet, photos, cli, tmp_path):
    store, outbox = tmp_path / "run", tmp_path / "outbox"
    swarm.init(store, model=resnet, data=photos, tokens="1B", settings={"merge.round_seconds": 1, "train.lr": 0.003})
    swarm.admit(store, str(outbox))
    cli.start("join", store, "--workers=0", "--no-ui")
    cli.start("join", store, "--workers=1", "--no-ui", "--outbox", outbox)
    wait_for(lambda: swarm.status(store).val_accuracy == 1, 240)
    assert [node.guest for node in swarm.status(store).nodes] == [True]


@pytest.mark.slow
def test_a_pipeline_trains_a_classifier_and_its_gate_is_the_accuracy(resnet, photos, tmp_path):
    (tmp_path / "p.toml").write_text(
        f'[stages.train]\nmodel = "{resnet}"\ndata = "{photos}"\ntokens = 960\ncpus = 1\nset = {{"train.lr" = 0.01}}\n'
        '[stages.eval]\nneeds = ["train"]\nmin_accuracy = 0.9\n[stages.export]\nneeds = ["eval"]\n'
    )
    status = swarm.Pipeline(tmp_path / "p.toml").run()
    assert status.finished and status.stages[1].report["accuracy"] == 1
