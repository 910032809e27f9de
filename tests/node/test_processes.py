"""Real nodes and workers on a folder, and what happens when they are killed."""

import json
import math
import os
import random
import signal
import time

import pytest

import swarm
from swarm.model.tensor_files import load_tensors
from swarm.node import messages, pool, worker_process
from swarm.system import children
from tests.commands import MICRO, is_gone, wait_for

NO_ROUNDS = {"merge.every_steps": "1B", "merge.min_rounds": 1}


def update_ids(store):
    return [update.id for summary in swarm.status(store).rounds for update in summary.updates]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
@pytest.mark.slow
def test_a_dead_or_hung_worker_is_restarted_and_rounds_go_on(make_run, start_node, monkeypatch, number):
    if number == signal.SIGSTOP:
        monkeypatch.setattr(worker_process, "HANG_SECONDS", 5.0)
    node = start_node(make_run({"merge.every_steps": 50}), workers=2)
    victim = node.workers()[1]
    os.kill(victim.pid, number)
    wait_for(lambda: node.workers()[1].restarts and node.workers()[1].state == "training")
    then = node.progress().round, node.workers()[1].steps
    wait_for(lambda: node.progress().round > then[0] + 1 and node.workers()[1].steps > then[1])
    assert [worker.restarts for worker in node.workers()] == [0, 1]
    with pytest.raises(ProcessLookupError):
        os.kill(victim.pid, 0)


def test_a_clean_stop_merges_every_step_that_was_taken(make_run, start_node):
    store = make_run({"merge.every_steps": 50, "merge.local_steps": 7})
    node = start_node(store, workers=2)
    wait_for(lambda: node.progress().round >= 2)
    node.stop()
    assert node.wait(120)
    assert swarm.status(store).steps == sum(worker.steps for worker in node.workers())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_hands_in_the_work_and_the_same_command_resumes(make_run, cli, number):
    store, steps = make_run(NO_ROUNDS), [0]
    for _ in range(2):
        node = cli.start("train", store, "--workers=2", "--no-ui")
        node.until_it_says("Expect to finish")
        workers = node.workers()
        os.killpg(node.pid, number)
        assert "The same command resumes" in node.finish()
        assert len(workers) == 2
        assert all(map(is_gone, workers))
        steps.append(swarm.status(store).steps)
    assert steps[0] < steps[1] < steps[2]
    assert len(swarm.status(store).nodes) == 1


@pytest.mark.parametrize("local_steps", [10, "1B"], ids=["held by the node", "held by its worker"])
@pytest.mark.slow
def test_work_that_no_round_has_seen_survives_kill_9(make_run, cli, tmp_path, local_steps):
    store = make_run(NO_ROUNDS | {"merge.local_steps": local_steps})
    command = ["join", store, "--workers=1", "--no-ui", "--workdir", tmp_path / "work"]

    def saved_steps():
        notes = [json.loads(load_tensors(path)[1]) for path in tmp_path.glob("work/**/checkpoint.safetensors")]
        return max((sum(note["unsent"].values()) if "unsent" in note else note["steps"] for note in notes), default=0)

    node = cli.start(*command)
    wait_for(lambda: saved_steps() > 100)
    workers = node.workers()
    node.kill()
    wait_for(lambda: all(map(is_gone, workers)))
    saved, untrained = saved_steps(), swarm.status(store)
    assert untrained.round == 0
    node = cli.start(*command)
    node.until_it_says("Expect to finish")
    node.terminate()
    node.finish()
    assert swarm.status(store).steps > saved
    assert swarm.status(store).val_loss < 1 < untrained.val_loss


@pytest.mark.slow
def test_a_run_killed_at_random_moments_from_its_creation_on_still_finishes_whole(cli, tmp_path, text_file):
    store, dice = tmp_path / "run", random.Random(0)
    flags = [f"--set={key}={value}" for key, value in (MICRO | {"merge.every_steps": 20}).items()]
    command = ["train", store, "--data", text_file, *flags, "--workers=2", "--no-ui", "--workdir", tmp_path / "work"]
    for attempt in range(12):
        node = cli.start(*command)
        if attempt >= 5:
            node.until_it_says("joins")
        time.sleep(dice.uniform(0.2, 2.5))
        assert node.poll() is None, node.output
        workers = node.workers()
        node.kill()
        wait_for(lambda workers=workers: all(map(is_gone, workers)))
    swarm.configure(store, {"train.tokens": swarm.status(store).tokens + 200_000})  # on a busy machine, that is all
    cli.run(*command)
    status = swarm.status(store)
    assert status.finished
    assert status.val_loss < 1
    assert len(status.nodes) == 1
    assert len(set(update_ids(store))) == len(update_ids(store))
    assert all(update.accepted for summary in status.rounds for update in summary.updates)


def test_a_second_node_on_the_same_work_folder_gets_its_own_and_both_end_on_the_same_weights(
    make_run, start_node, tmp_path
):
    store = make_run({"merge.every_steps": 50})
    nodes = [start_node(store, workdir=tmp_path / "work") for _ in range(2)]
    assert sorted(path.name for path in tmp_path.glob("work/*/*")) == ["node-0", "node-1"]
    wait_for(lambda: len({update.node for update in swarm.status(store).rounds[-1].updates}) == 2)
    swarm.configure(store, {"train.tokens": swarm.status(store).tokens + 200_000})
    assert all(node.wait(120) for node in nodes)
    assert nodes[0].replica.head.record.state == "finished"
    assert nodes[0].replica.head.weights.tobytes() == nodes[1].replica.head.weights.tobytes()


def test_merge_pause_resume_and_stop_steer_a_running_node(make_run, start_node):
    store = make_run(NO_ROUNDS)
    node = start_node(store, name="steered")
    result = swarm.merge(store)
    assert (result.merged, result.round, [update.node for update in result.updates]) == (True, 1, ["steered"])
    assert result.val_loss < result.val_loss_before

    swarm.pause(store)
    wait_for(lambda: node.workers()[0].state == "waiting" and swarm.status(store).steps == node.workers()[0].steps)
    paused = swarm.status(store)
    assert (paused.state, paused.rounds[-1].kind) == ("paused", "merge")

    swarm.resume(store)
    wait_for(lambda: node.workers()[0].steps > paused.steps)
    swarm.stop(store)
    assert node.wait(120)
    stopped = swarm.status(store)
    assert (stopped.finished, stopped.steps) == (True, node.workers()[0].steps)


def test_a_learning_rate_that_wrecks_the_model_pauses_the_run_and_a_lower_one_recovers(make_run, start_node):
    store = make_run({"train.lr": 30, "train.weight_decay": 0, "merge.every_steps": 10})  # huge, but never NaN
    node = start_node(store)
    wait_for(lambda: node.progress().state == "paused")
    paused = swarm.status(store)
    assert "every update of 3 rounds in a row was refused" in paused.pause_reason
    assert paused.tokens == 0
    swarm.configure(store, {"train.lr": 0.003})
    swarm.resume(store)
    wait_for(lambda: node.progress().val_loss < paused.val_loss - 1)


def test_training_that_gives_only_nan_is_an_error_and_not_a_finished_run(make_run):
    with pytest.raises(swarm.SwarmError, match="keeps diverging"):
        swarm.join(make_run({"train.lr": 1e30} | NO_ROUNDS, tokens="10M"), workers=1)


@pytest.mark.slow
def test_the_others_go_on_merging_while_a_worker_hangs(make_run, start_node, monkeypatch):
    node = start_node(make_run({"merge.every_steps": 50}), workers=2)
    # Neither its silence nor its unread messages end it, however long the rounds take on a busy machine.
    monkeypatch.setattr(pool.WorkerPool, "_end_hung_workers", lambda _: None)
    monkeypatch.setattr(children, "_MOST_UNSENT", math.inf)
    hung = node.workers()[1].pid
    os.kill(hung, signal.SIGSTOP)
    try:
        then = node.progress().round
        wait_for(lambda: node.progress().round > then + 1)
        assert node.workers()[1].restarts == 0
    finally:
        os.kill(hung, signal.SIGKILL)


def test_a_finished_run_leaves_nothing_large_and_goes_on_where_it_stopped_reading(make_run, tmp_path):
    store, work = make_run(tokens="10K"), tmp_path / "work"
    first = swarm.join(store, workers=1, workdir=work)
    assert sum(path.stat().st_size for path in work.rglob("*") if path.is_file()) < first.parameters
    swarm.configure(store, {"train.tokens": first.tokens + 10_000})
    second = swarm.join(store, workers=1, workdir=work)
    assert second.finished and second.val_loss < first.val_loss and len(second.nodes) == 1
    assert f"Started at batch {first.steps}," in next(work.glob("*/node-0/worker-0/log.txt")).read_text()


@pytest.mark.parametrize("delay", [0, 0.2], ids=["prompt", "the last call crosses a worker's own send"])
@pytest.mark.slow
def test_rounds_stops_after_exactly_that_many(make_run, monkeypatch, delay):
    def decode_sends_late(line, decode=messages.decode):
        message = decode(line)
        time.sleep(delay * isinstance(message, messages.Sent))
        return message

    monkeypatch.setattr(messages, "decode", decode_sends_late)
    store = make_run({"merge.every_steps": 10, "merge.local_steps": 2})
    assert [swarm.join(store, rounds=2, workers=1).round for _ in range(2)] == [2, 4]


def test_a_worker_that_cannot_start_ends_the_node_with_the_reason(make_run, tmp_path, monkeypatch):
    store = make_run()
    (tmp_path / "cffi.py").write_text("raise ImportError('a broken install')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr("swarm.node.pool._MOST_FAILURES", 2)
    with pytest.raises(swarm.SwarmError, match=r"died 2 times.*a broken install"):
        swarm.join(store, workers=1)


def test_a_worker_imports_nothing_heavy(make_run, start_node):
    with open(f"/proc/{start_node(make_run()).workers()[0].pid}/maps") as maps:  # noqa: PTH123
        loaded = maps.read()
    assert "numpy" in loaded
    assert not [name for name in ("torch", "pydantic", "tokenizers", "pandas") if f"/{name}" in loaded]
