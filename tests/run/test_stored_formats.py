"""Runs that earlier versions stored. The fixtures and these values never change."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.numpy

import swarm
from swarm.launchers import roster
from swarm.node.lifecycle import open_node
from swarm.node.options import node_options
from swarm.run import paths
from swarm.run.opening import run_at
from tests.commands import wait_for
from tests.pretrained import question, save_chats
from tests.test_surface import RECIPE_KEYS


def copy_of(fixture, folder):
    return shutil.copytree(Path(__file__).parents[1] / "fixtures" / fixture, folder / "stored")


@pytest.fixture
def stored(tmp_path):
    """A node was killed while it and its two workers held unsent work, and another node's late update waits."""
    return copy_of("format-1", tmp_path)


def test_a_format_1_run_opens_whole(stored):
    status = swarm.status(stored / "run")
    assert (status.round, status.tokens, status.steps, status.budget) == (11, 259_328, 2026, 10**9)
    kinds = "start merge merge merge rollback pause set resume merge merge merge set"
    assert [summary.kind for summary in status.rounds] == kinds.split()
    assert [(u.node, u.reason) for u in status.rounds[8].updates if not u.accepted] == [
        ("faulty", "it is not finite (NaN or infinity)")
    ]
    assert swarm.evaluate(stored / "run").loss == pytest.approx(0.75757, rel=0.01)
    assert swarm.generate(stored / "run", "The cat", max_tokens=3, temperature=0) == " follows the "
    assert swarm.rollback(stored / "run", 3).val_loss == status.rounds[3].val_loss


def test_a_format_1_run_goes_on_from_its_checkpoints(stored):
    node = open_node(stored / "run", node_options(workers=2, name="first", workdir=stored / "work"))
    node.start()
    wait_for(lambda: all(worker.steps for worker in node.workers()))
    node.stop()
    assert node.wait(120)
    workers, merged = node.workers(), swarm.status(stored / "run").rounds[12]
    held = 198 + 5098 + 8722
    assert {(u.node, u.steps, u.accepted) for u in merged.updates} == {
        ("late", 10, True),
        ("first", held + sum(worker.steps for worker in workers), True),
    }
    assert "an optimizer 9395 steps old" in workers[1].log
    assert len(swarm.status(stored / "run").nodes) == 2


def test_a_format_1_run_goes_on_as_format_1(stored):
    swarm.configure(stored / "run", {"merge.every_steps": 50})
    status = swarm.join(stored / "run", workers=1, rounds=2, workdir=stored / "other")
    for number in range(12, status.round + 1):
        record = json.loads((stored / "run" / paths.record(number)).read_text())
        assert (record["format"], record.get("plan")) == (1, None)
        assert record["settings"]["merge"].keys() <= set(RECIPE_KEYS["merge"].split())
        if "step" in record:
            assert safetensors.numpy.load_file(stored / "run" / record["step"]).keys() == {"values", "scales"}
    assert status.round > 12
    with pytest.raises(swarm.SwarmError, match=r"merge\.codec needs a run made by swarmtrain 0\.2"):
        swarm.configure(stored / "run", {"merge.codec": "sparse"})


@pytest.fixture
def second(tmp_path):
    """Rounds in three codecs. A node was killed while it held steps, and what the codec had left of its last update."""
    return copy_of("format-2", tmp_path)


def test_a_format_2_run_opens_whole(second):
    status = swarm.status(second / "run")
    assert (status.round, status.tokens, status.steps) == (9, 1_811_456, 14_152)
    assert [(u.node, u.steps, u.bytes) for u in status.rounds[9].updates] == [("first", 2000, 1132)]
    assert swarm.evaluate(second / "run").loss == pytest.approx(0.83996, rel=0.001)


def test_a_format_2_run_goes_on_from_its_checkpoints(second):
    node = open_node(second / "run", node_options(workers=1, name="first", workdir=second / "work"))
    node.start()
    wait_for(lambda: node.workers()[0].steps)
    node.stop()
    assert node.wait(120)
    [update] = swarm.status(second / "run").rounds[10].updates
    assert update.accepted and update.steps >= 9750 + node.workers()[0].steps
    assert "an optimizer 19261 steps old" in node.workers()[0].log


@pytest.mark.slow
def test_a_format_2_run_on_images_opens_whole_and_goes_on(tmp_path):
    store = copy_of("format-2-images", tmp_path)
    status = swarm.status(store)
    assert (status.round, status.tokens, status.classes) == (2, 2496, ["across", "dots", "upright"])
    assert swarm.evaluate(store).loss == pytest.approx(0.011962, rel=0.01)
    shutil.rmtree(*store.glob("snapshots/000002-*"))  # so that the batch norms' statistics come from the steps
    assert swarm.evaluate(store).loss == pytest.approx(0.011962, rel=0.01)
    assert swarm.join(store, workers=1, rounds=1).val_loss < status.val_loss


@pytest.fixture
def mix(tmp_path):
    """A ternary model on two weighted sources and an added one, with a guest, a removed guest and launched nodes."""
    return copy_of("format-2-mix", tmp_path)


def test_a_format_2_mix_with_guests_opens_whole(mix):
    status = swarm.status(mix)
    assert [(source.name, source.weight, source.tokens) for source in status.sources] == [
        ("sentences.txt", 3, 545_728),
        ("digits.txt", 1, 181_872),
        ("chats.jsonl", 2, 363_854),
    ]
    assert [(node.name, node.guest, node.steps) for node in status.nodes] == [
        ("first", False, 5215),
        ("kept", True, 3312),
    ]
    assert [(guest.name, guest.state) for guest in swarm.admit(mix)] == [("kept", "admitted"), ("gone", "removed")]
    shutil.rmtree(*mix.glob("snapshots/000009-*"))  # so that the head comes from the steps
    assert swarm.evaluate(mix).loss == pytest.approx(1.34904, rel=0.01)


def test_a_format_2_mix_goes_on_with_its_weights(mix):
    swarm.admit(mix, "kept", remove=True)
    before = swarm.status(mix)
    after = swarm.join(mix, workers=1, rounds=1)
    gained = [new.tokens - old.tokens for old, new in zip(before.sources, after.sources, strict=True)]
    assert [each / sum(gained) for each in gained] == pytest.approx([3 / 6, 1 / 6, 2 / 6], abs=0.05)


def test_the_entries_of_nodes_placed_on_sites_open_whole(mix):
    run = run_at(mix)
    entries = [each for kind in ("hf-job", "slurm") for each in roster.slots(run.store, kind, run.info.run_id).values()]
    assert [(each.name, each.site, each.dollars_per_hour, each.moved, each.stop) for each in entries] == [
        ("me-1", "jobs", 0.03, None, False),
        ("campus-1", "campus", None, True, True),
    ]


def test_a_format_2_lora_run_on_a_4_bit_base_and_local_data_opens_whole_and_goes_on(tmp_path):
    stored = copy_of("format-2-lora", tmp_path)
    store, chats = stored / "run", save_chats(tmp_path / "chats.jsonl")
    assert swarm.evaluate(store).loss == pytest.approx(0.26316, rel=0.01)
    assert swarm.generate(store, question("snow"), temperature=0).strip() == "It is white."
    status = swarm.join(store, data=chats, workers=1, rounds=1, name="first", workdir=stored / "work")
    [node] = status.nodes
    assert node.steps > 4561 and status.rounds[3].updates[0].accepted
