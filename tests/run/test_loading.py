"""Loading a head from a store that changes meanwhile."""

import shutil
from pathlib import Path

import pytest

from swarm.run import paths, replica
from swarm.run.opening import run_at
from swarm.run.run import DamagedRecord
from swarm.stores import open_store
from swarm.stores.protocol import StoreUnavailable


def test_a_head_is_never_loaded_behind_its_history(tmp_path, monkeypatch):
    store = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-2/run", tmp_path / "run")
    run, read_history = run_at(store), replica.read_history

    def read_and_lose_the_records(run):
        history = read_history(run)
        shutil.move(store / "rounds", tmp_path / "away")
        return history

    with monkeypatch.context() as patch:
        patch.setattr(replica, "history_at", lambda *_: None)  # as when a snapshot's has been pruned
        patch.setattr(replica, "read_history", read_and_lose_the_records)
        with pytest.raises(StoreUnavailable, match="went away"):
            replica.Replica(run)
    shutil.move(tmp_path / "away", store / "rounds")
    assert replica.Replica(run).head.record.round == 9


def test_a_folder_that_goes_away_is_not_the_end_of_the_history(tmp_path):
    run = run_at(store := shutil.copytree(Path(__file__).parents[1] / "fixtures/format-2/run", tmp_path / "run"))
    for path in [*store.iterdir()]:
        shutil.move(path, tmp_path)
    with pytest.raises(StoreUnavailable, match="gone away"):
        run.check_for_gap(3)


@pytest.fixture
def briefly_away(tmp_path, monkeypatch):
    """A run that has lost its record 5. Its store looks empty until something checks on it."""
    run = run_at(store := shutil.copytree(Path(__file__).parents[1] / "fixtures/format-2/run", tmp_path / "run"))
    (store / paths.record(5)).unlink()
    real, confirm = run.store, run.confirm
    run.store = open_store(tmp_path / "empty")

    def come_back():
        run.store = real
        confirm()

    monkeypatch.setattr(run, "confirm", come_back)
    return run


def test_a_store_that_was_away_for_a_moment_has_lost_no_record(briefly_away):
    assert briefly_away.require_record(0).kind == "start"


def test_a_store_that_was_away_for_a_moment_has_lost_no_shard(briefly_away):
    assert len(briefly_away.read_shard(briefly_away.info.held_out)) == 962


def test_a_store_that_was_away_for_a_moment_hides_no_gap(briefly_away):
    with pytest.raises(DamagedRecord, match=r"000005\.json"):
        briefly_away.check_for_gap(4)
