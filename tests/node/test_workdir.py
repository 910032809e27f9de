"""What is removed from work folders, and what never is."""

import json
import os
import time

import pytest

from swarm.model.tensor_files import save_tensors
from swarm.node.workdir import Workdir

SHARD = f"data/{'0' * 64}.bin"
SENT = "worker-0/checkpoint.safetensors"
# The node's checkpoint, one with unsent steps, one of a newer format and a damaged one.
KEPT = {"id", "checkpoint.safetensors", *(f"worker-{number}/checkpoint.safetensors" for number in (1, 2, 3))}


def used(root, run_id, days_ago=0):
    workdir = Workdir(root, run_id)
    for number, note in enumerate([{"format": 1, "steps": 0}, {"format": 1, "steps": 3}, {"format": 2, "steps": 0}, 7]):
        save_tensors(workdir.folder / f"worker-{number}/checkpoint.safetensors", {}, json.dumps(note))
    for path in (workdir.checkpoint, workdir.weights, workdir.folder / SHARD):
        save_tensors(path, {})
    os.utime(workdir.checkpoint, (time.time() - days_ago * 86400,) * 2)
    return workdir


def files(workdir):
    return {str(path.relative_to(workdir.folder)) for path in workdir.folder.rglob("*") if path.is_file()} - {"lock"}


@pytest.mark.parametrize(("run_is_over", "also_kept"), [(False, {SHARD, SENT}), (True, set())])
def test_shards_and_optimizers_go_with_the_end_of_the_run_and_unsent_work_stays(tmp_path, run_is_over, also_kept):
    workdir = used(tmp_path, "a" * 16)
    workdir.tidy(run_is_over=run_is_over)
    assert files(workdir) == KEPT | also_kept


def test_another_runs_folder_is_tidied_once_no_node_has_used_it_for_a_week(tmp_path):
    left, recent, paused = used(tmp_path, "a" * 16, 8), used(tmp_path, "b" * 16, 6), used(tmp_path, "c" * 16, 8)
    foreign, own = used(tmp_path, "notes", 8), used(tmp_path, "d" * 16, 8)
    everything = files(left)
    for workdir in (left, recent, foreign):
        workdir.release()
    own.tidy_other_runs()
    assert files(left) == KEPT
    assert files(recent) == files(paused) == files(foreign) == files(own) == everything
