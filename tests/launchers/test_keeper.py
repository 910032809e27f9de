"""One node's life on its machine, whichever launcher put it there."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from swarm.launchers import bundle, roster
from swarm.launchers.remote import install
from swarm.launchers.remote.batch import needs_requeue
from swarm.launchers.remote.node_folder import NodeFolder
from swarm.launchers.remote.order import Order, Report
from swarm.launchers.remote.supervisor import NodeSupervisor
from swarm.run.run import open_run
from swarm.stores import open_store
from tests.commands import wait_for
from tests.launchers import nodes

ENTRY = "launched/ssh/box/1.json"


@pytest.fixture
def order(folder_store, home):
    run = open_run(open_store(folder_store))
    roster.add(run.store, {ENTRY: roster.Entry(run_id=run.id, name="box")})
    return Order(folder_store, run.id, ENTRY, "first", ["--no-ui", "--name=box", "--workers=1"], None, None, [])


def keeper_of(order):
    return NodeSupervisor(order, bundle.source_archive(), {})


def test_what_runs_before_the_install_needs_only_the_standard_library(tmp_path):
    (tmp_path / "source.zip").write_bytes(bundle.source_archive())
    program = "from swarm.launchers.remote import agent, batch, container, install; print(install.missing(['numpy']))"
    command, env = [sys.executable, "-S", "-P", "-c", program], {"PYTHONPATH": str(tmp_path / "source.zip")}
    assert subprocess.check_output(command, env=env) == b"['numpy']\n"


def test_only_what_is_absent_or_of_the_wrong_version_is_missing():
    wanted = ["numpy>=2", "numpy<1", "nothing-by-this-name", "nor-this; sys_platform == 'amiga'"]
    assert install.missing(wanted) == ["numpy<1", "nothing-by-this-name"]


@pytest.mark.slow
def test_a_node_that_someone_else_signals_hands_in_its_work_and_does_not_count_as_finished(order, tmp_path):
    keeper = keeper_of(replace(order, seconds=3600))
    with ThreadPoolExecutor() as pool:
        life = pool.submit(keeper.run)
        try:
            node = nodes.training(tmp_path, ["box"])["box"]
            wait_for(lambda: NodeFolder(order.run_id, ENTRY).look().state == "running")
            # Already now, in case the keeper is killed.
            wait_for(lambda: keeper_of(replace(order, seconds=3600))._seconds_left() < 3600)
            node.terminate()
            assert life.result(120).state == "stopped" and keeper.was_signalled
        finally:
            keeper.stop()
    nodes.assert_handed_in(order.store, ["box"])
    # Its next life gets what is left of --for, and one that a new launch starts gets it all.
    assert 3000 < keeper_of(replace(order, seconds=3600))._seconds_left() < 3600
    assert keeper_of(replace(order, seconds=3600, launch_id="second"))._seconds_left() == 3600


def test_a_node_that_was_stopped_while_it_waited_does_not_join(order):
    open_store(order.store).delete([ENTRY])
    keeper = keeper_of(order)
    assert keeper.run().state == "stopped" and not keeper.was_signalled
    assert "joins" not in keeper.node_folder.log.read_text()


def test_a_mistake_that_only_its_machine_can_see_is_reported_in_the_nodes_own_words(order):
    report = keeper_of(replace(order, options=["--no-ui", f"--workdir={os.devnull}/work"])).run()
    assert report.state == "failed" and report.note.startswith(f"Cannot write {os.devnull}/work")


def test_a_node_whose_machine_restarted_is_not_taken_for_running(home):
    slot = NodeFolder("0" * 16, ENTRY)
    with slot.take():
        slot.write(Report("running"))
        assert slot.look().state == "running"
    assert slot.look().state == "failed"


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        ("JobState=RUNNING Reason=None\n PreemptEligibleTime=2026-01-01T00:00:00 PreemptTime=None", True),
        ("JobState=COMPLETING Reason=TimeLimit", True),
        ("JobState=COMPLETING Reason=None\n PreemptTime=2026-01-01T00:00:00", True),
        ("JobState=COMPLETING Reason=None\n PreemptEligibleTime=2026-01-01T00:00:00 PreemptTime=None", False),
        ("", False),
    ],
)
def test_a_slurm_job_is_requeued_unless_someone_cancelled_it(shown, expected):
    assert needs_requeue(shown) == expected
