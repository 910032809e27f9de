"""Watching launched nodes from outside."""

from contextlib import suppress
from pathlib import Path

import psutil

import swarm
from swarm.run.history import read_history
from swarm.run.run import open_run
from swarm.stores import open_store
from tests.commands import wait_for

# Each of these would do something in a shell, an sbatch script or a command's options.
AWKWARD = "-a b'c\"$(touch hacked)`id`;#100%"


def states(store):
    return {node.name: node.state for node in swarm.list_launched(store)}


def members(store):
    """By name, which is enough while a node that restarts keeps its work folder."""
    return {member.latest.node: member for member in read_history(open_run(open_store(store))).members.values()}


def wait_until_they_train(store, names):
    """Until a round from now on has accepted work from each."""
    before = {name: member.steps for name, member in members(store).items()}

    def have_trained():
        now = members(store)
        return all(
            name in now and now[name].steps > before.get(name, 0) and not now[name].latest.leaving for name in names
        )

    wait_for(have_trained)


def assert_handed_in(store, names):
    """Each node's last update says that it is leaving, which only a clean stop sends."""
    found = members(store)
    assert {name: found[name].latest.leaving for name in names} == dict.fromkeys(names, True)


def assert_learned(store):
    status = swarm.status(store)
    assert status.val_loss < status.rounds[0].val_loss - 0.5


def holders(folder):
    """The processes that hold the lock of a node launched under this folder: keepers, and their nodes."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            paths = [Path(file.path) for file in process.open_files()]
            if any(path.name == "lock" and "launched" in path.parts and path.is_relative_to(folder) for path in paths):
                found.append(process)
    return found


def joins(folder):
    """The `swarm join` processes among them, by their nodes' names."""
    found = {}
    for process in holders(folder):
        with suppress(psutil.Error):
            found |= {word.removeprefix("--name="): process for word in process.cmdline() if word.startswith("--name=")}
    return found


def assert_is_secret(secret, *folders):
    for process in psutil.process_iter(["cmdline"]):
        assert secret not in " ".join(process.info["cmdline"] or ())
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    assert files
    for path in files:
        with suppress(FileNotFoundError):
            assert secret.encode() not in path.read_bytes(), path
