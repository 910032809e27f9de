"""`--track`, read back by each tracker's own reader."""

import csv
import json
import math
import shutil
import subprocess
import sys
import threading
import time

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import swarm
from swarm.node import trackers, tracking
from tests.commands import MICRO

SETTINGS = MICRO | {"merge.round_seconds": 0.2}


@pytest.mark.slow
def test_tensorboard_and_a_table_have_the_rounds_that_status_has_also_after_a_restart(tmp_path, text_file, trained):
    track, began = [f"csv:{tmp_path}/a b.csv", f" TensorBoard:{tmp_path}/board"], time.time()
    swarm.join(shutil.copytree(trained, tmp_path / "other"), track=track[0])
    for _ in range(2):
        swarm.train(tmp_path / "run", data=text_file, settings=SETTINGS, workers=1, rounds=2, track=track)
    rounds = swarm.status(tmp_path / "run").rounds
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    for name in ("val_loss", "train_loss", "lr", "grad_norm"):
        expected = {each.round: getattr(each, name) for each in rounds if getattr(each, name) is not None}
        assert len(expected) == len(board.Scalars(name)) >= 4
        assert {event.step: event.value for event in board.Scalars(name)} == pytest.approx(expected, rel=1e-6)
    with (tmp_path / "a b.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == len(rounds) + len(swarm.status(trained).rounds)
    assert [float(row["val_loss"]) for row in rows[-len(rounds) :]] == [each.val_loss for each in rounds]
    assert began - 1 <= rounds[0].written_at <= rounds[-1].written_at <= time.time() + 1


@pytest.mark.parametrize("engine", ["native", "torch"])
@pytest.mark.slow
def test_a_round_records_the_mean_rate_and_gradient_norm_of_its_steps(tmp_path, text_file, engine):
    still = {"train.lr": 1e-9, "train.warmup_steps": 0, "train.decay_fraction": 0, "train.max_grad_norm": 1e-3}
    options = {"workers": 1, "engine": engine, "precision": "fp32"}
    last = swarm.train(tmp_path / "run", data=text_file, tokens="8K", settings=MICRO | still, **options).rounds[-1]
    assert last.lr == pytest.approx(1e-9)
    assert last.grad_norm == pytest.approx(first_gradient_norm(tmp_path / "run"), rel=0.15)


def first_gradient_norm(store):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tests.commands import sentences

    model = AutoModelForCausalLM.from_pretrained(store)
    windows = torch.tensor(AutoTokenizer.from_pretrained(store).encode(sentences(99))[: 8 * 33]).view(8, 33)
    model(windows, labels=windows).loss.backward()
    return math.hypot(*(parameter.grad.norm() for parameter in model.parameters()))


def test_trackers_that_fail_or_hang_do_not_stop_training(tmp_path, text_file, monkeypatch, caplog):
    never = threading.Event()
    monkeypatch.setitem(trackers._KINDS, "wandb", lambda *_: never.wait())
    monkeypatch.setattr(tracking, "SECONDS_TO_FINISH", 0.5)
    (tmp_path / "file").touch()
    track = ["wandb", f"csv:{tmp_path}/file/a.csv"]
    assert swarm.train(tmp_path / "run", data=text_file, tokens="10K", settings=MICRO, workers=1, track=track).finished
    assert caplog.text.count("a.csv failed") == caplog.text.count("wandb did not finish") == 1


@pytest.mark.parametrize("track", ["csv", "mlflow:x", "tensorboard: ", "csv:notes.csv"])
def test_a_mistake_shows_before_a_run_is_made(tmp_path, monkeypatch, track):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.csv").write_text("mine")
    with pytest.raises(swarm.SwarmError, match="--track"):
        swarm.train("run", track=track)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


READ_BACK = """
import json
from trackio.sqlite_storage import SQLiteStorage
[run] = SQLiteStorage.get_runs("lab")
print(json.dumps([[row["step"], row["val_loss"]] for row in SQLiteStorage.get_logs("lab", run)]))
"""


@pytest.mark.slow
def test_trackio_and_wandb_get_each_round_through_their_own_libraries(tmp_path, text_file, cli, monkeypatch):
    offline = {"WANDB_MODE": "offline", "WANDB_DIR": str(tmp_path), "WANDB_ERROR_REPORTING": "false"}
    for name, value in (offline | {"TRACKIO_DIR": str(tmp_path / "trackio"), "HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    swarm.init(tmp_path / "run", data=text_file, settings=SETTINGS)
    for more in (["--track=wandb:lab"], []):
        output = cli.run("join", tmp_path / "run", "--workers=1", "--no-ui", "--rounds=2", "--track=trackio:lab", *more)
        assert "The tracker" not in output
    expected = [[each.round, each.val_loss] for each in swarm.status(tmp_path / "run").rounds]
    assert json.loads(subprocess.check_output([sys.executable, "-c", READ_BACK]).splitlines()[-1]) == expected
    [log] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert all(repr(loss).encode() in log.read_bytes() for _, loss in expected[:3])
    assert str(text_file).encode() not in log.read_bytes()
