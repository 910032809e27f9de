"""Real nodes on the loopback Hub and on an S3 server."""

import json
import os
import time

import psutil
import pytest
import safetensors.numpy
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, AutoTokenizer

import swarm
from swarm.model.tensor_files import load_tensors
from swarm.recipe import build_recipe
from swarm.run import paths
from swarm.run.policy import timing_for
from swarm.run.records import Settings
from swarm.run.run import hash_of, open_run
from swarm.run.snapshots import save_snapshot
from swarm.stores import open_store
from tests.commands import MICRO, wait_for

# With SWARM_TEST_REAL_PACE=1 the three-node test keeps the Hub's own round length, and takes about 15 minutes.
REAL_PACE = bool(os.environ.get("SWARM_TEST_REAL_PACE"))
QUICK = {"merge.every_steps": 20, "merge.min_seconds": 3}
OUTAGE_SECONDS = 120


def last_senders(store):
    return {update.node for update in swarm.status(store).rounds[-1].updates}


def usual_round_seconds(store, nodes):
    """The shortest round that nodes keep to when the user has set none."""
    recipe = build_recipe()
    settings = Settings(tokens=recipe.train.tokens, lr=recipe.train.lr, merge=recipe.merge)
    costs = {"send_seconds": 0, "merge_seconds": 0, "cpu_seconds": 0}
    return timing_for(open_store(store), settings, nodes=nodes, cpus=1, **costs).shortest_round


def batches_read(work_folder):
    """By the node's checkpoint, which moves only while its workers train."""
    account = json.loads(load_tensors(next(work_folder.glob("*/node-0/checkpoint.safetensors")))[1])
    return sum(mark["position"] for mark in account["marks"].values())


@pytest.mark.slow
@pytest.mark.early
def test_three_nodes_outlast_a_kill_a_late_join_and_a_long_outage(hub, cli, tmp_path, text_file):
    store, patience = hub.address, 900 if REAL_PACE else 180
    # This model takes as many steps in the outage as `small` does in hours, so a low rate keeps the drift comparable.
    settings = MICRO | {"train.lr": 1e-4} | ({"merge.every_steps": 20} if REAL_PACE else QUICK)
    swarm.init(store, data=text_file, tokens="1T", settings=settings)
    commits_at_start, started = hub.commits, time.monotonic()

    def join(name):
        flags = ["--workers=1", "--no-ui", "--name", name, "--workdir", tmp_path / name]
        return cli.start("join", store, *flags, prefix=["nice"])

    nodes = {name: join(name) for name in ("steady", "killed")}
    wait_for(lambda: last_senders(store) == nodes.keys(), patience)
    nodes["killed"].kill()
    round_at_kill = swarm.status(store).round
    wait_for(lambda: swarm.status(store).round > round_at_kill, patience)
    nodes |= {name: join(name) for name in ("killed", "late")}
    wait_for(lambda: last_senders(store) == nodes.keys(), patience)

    workers = {name: node.workers() for name, node in nodes.items()}
    for status, retry_after in [(429, 20), (503, None)]:
        before = {name: batches_read(tmp_path / name) for name in nodes}
        with hub.faults.outage(status, retry_after=retry_after) as outage:
            time.sleep(OUTAGE_SECONDS / 2)
            assert all(batches_read(tmp_path / name) > before[name] for name in nodes)
        assert outage.fired >= len(nodes)
    round_after_outage = swarm.status(store).round
    wait_for(lambda: swarm.status(store).round > round_after_outage and last_senders(store) == nodes.keys(), patience)
    assert workers == {name: node.workers() for name, node in nodes.items()}
    processes = [*nodes.values(), *(worker for own in workers.values() for worker in own)]
    assert not [process for process in processes if hub.token in " ".join(psutil.Process(process.pid).cmdline())]

    swarm.configure(store, {"train.tokens": swarm.status(store).tokens + 100_000})
    outputs = [node.finish() for node in nodes.values()]
    status, commits, hours = swarm.status(store), hub.commits - commits_at_start, (time.monotonic() - started) / 3600
    print(f"{status.round} rounds and {commits} commits in {hours:.2f} h: {commits / hours:.0f} an hour")
    assert status.finished
    assert sorted(node.name for node in status.nodes) == sorted(nodes)
    assert not [update for summary in status.rounds for update in summary.updates if not update.accepted]
    # These rounds are short, so the count is set against the time that they would take at the Hub's own schedule.
    paced_hours = status.round * usual_round_seconds(store, len(nodes)) / 3600
    assert commits <= status.round * (len(nodes) + 2)
    assert commits / (hours if REAL_PACE else paced_hours) < 128

    run = open_run(open_store(store))
    root = run.layout.flatten(safetensors.numpy.load(run.store.get("model.safetensors")))
    last = run.require_record(status.round)
    assert hash_of(root.data) == last.weights_sha256
    for name in nodes:
        arrays, note = load_tensors(next((tmp_path / name).glob("*/node-0/checkpoint.safetensors")))
        assert json.loads(note)["nonce"] == last.nonce  # a node follows only weights that have their record's hash
        assert not arrays or arrays["anchor"].tobytes() == root.tobytes()
    stored = [run.store.get(path) for path in run.store.list("")]
    local = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not [text for text in [*stored, *local, *map(str.encode, outputs)] if hub.token.encode() in text]


@pytest.mark.slow
def test_the_commits_of_a_real_node_stay_under_the_hubs_hourly_limit_at_the_usual_schedule(hub, text_file):
    swarm.init(hub.address, data=text_file, tokens="1T", settings=MICRO | QUICK | {"merge.min_seconds": 0.5})
    before = hub.commits
    status = swarm.join(hub.address, workers=1, rounds=4)
    assert (hub.commits - before) / (status.round * usual_round_seconds(hub.address, 1) / 3600) < 128


@pytest.mark.slow
def test_the_root_of_a_hub_run_is_a_private_model_repo_with_a_card(hub, text_file):
    swarm.train(hub.address, data=text_file, settings=MICRO | QUICK, workers=1, rounds=2, name="laptop")
    assert hub.repo("me/run").private
    model, tokenizer = AutoModelForCausalLM.from_pretrained("me/run"), AutoTokenizer.from_pretrained("me/run")
    written = model.generate(**tokenizer("The cat", return_tensors="pt"), max_new_tokens=4, do_sample=False)
    assert tokenizer.decode(written[0]) == "The cat" + swarm.generate(
        hub.address, "The cat", max_tokens=4, temperature=0
    )
    card = ModelCard.load("me/run")
    assert card.data.library_name == "transformers"
    assert f"| {swarm.status(hub.address).val_loss:.3f} |" in card.text
    assert "| laptop |" in card.text


def test_a_rate_limit_at_the_very_end_does_not_leave_an_old_model_at_the_root(hub, text_file, monkeypatch):
    swarm.init(hub.address, data=text_file, tokens="5K", settings=MICRO | QUICK)
    monkeypatch.setattr("swarm.node.outage.PATIENCE_WHEN_STOPPING", 0.0)
    limits = []

    def save_after_a_limit(replica):
        limits[:] = limits or [hub.faults.add(429, route="commit", retry_after=1)]
        save_snapshot(replica)

    monkeypatch.setattr("swarm.node.rounds.save_snapshot", save_after_a_limit)
    status = swarm.join(hub.address, workers=1)
    assert limits[0].fired == 1
    assert open_store(hub.address).published() == status.round > 0


@pytest.mark.slow
def test_two_nodes_that_both_create_share_one_run_on_s3(s3, cli, text_file):
    flags = [f"--set={key}={value}" for key, value in (MICRO | QUICK).items()]
    command = ["train", s3.address, "--data", text_file, *flags, "--workers=1", "--no-ui"]
    nodes = [cli.start(*command, "--name", name) for name in "ab"]
    nodes[0].until_it_says("steps from a, b")
    cli.run("stop", s3.address)
    assert all("The run was stopped" in node.finish() for node in nodes)
    status = swarm.status(s3.address)
    assert status.val_loss < status.rounds[0].val_loss
    assert not open_store(s3.address).list(paths.UPDATES)


@pytest.mark.parametrize(("role", "message"), [(None, "none was found"), ("read", "read-only"), ("expired", "expired")])
def test_a_token_that_will_not_do_says_so_before_any_training(hub, cli, text_file, role, message):
    swarm.init(hub.address, data=text_file, settings=MICRO)
    token = hub.add_token(role) if role else ""
    output = cli.run("join", hub.address, "--workers=1", "--no-ui", env={"HF_TOKEN": token}, code=2)
    assert message in output
    assert "joins" not in output
    assert not token or token not in output
