"""`swarm launch ssh` through OpenSSH's client and server."""

import os
import shutil
import subprocess
import sys

import pytest

import swarm
from swarm.stores import open_store
from tests.commands import is_gone, wait_for
from tests.launchers import nodes
from tests.launchers.daemons import short_folder
from tests.launchers.nodes import AWKWARD, joins, states
from tests.launchers.sshd import ssh_hosts

pytestmark = pytest.mark.slow

HOSTS = ("one", "two")
QUICKLY = {"python": sys.executable, "workers": 1}  # this Python has the requirements


@pytest.fixture(autouse=True)
def homes(tmp_path, home, monkeypatch):
    homes = {host: tmp_path / f"{host} 100%" for host in HOSTS}
    for folder in homes.values():
        shutil.copytree(home, folder, symlinks=True)
    with short_folder() as folder, ssh_hosts(folder, homes) as programs:
        monkeypatch.setenv("PATH", f"{programs}:{os.environ['PATH']}")
        yield homes


def test_two_hosts_train_a_run_on_the_hub_and_hand_in_their_work(hub, new_run, cli, homes, tmp_path):
    store = new_run(hub.address)
    command = ["launch", "ssh", store, "--host", "one,two", "--workers", 1, "--python", sys.executable]
    output = cli.run(*command)
    assert f"two:{homes['two']}/launched/" in output
    running = joins(tmp_path)
    assert running.keys() == set(HOSTS)
    assert running["one"].environ()["PYTHONPATH"].startswith(f"{homes['one']}/launched/source/")
    nodes.training(tmp_path, HOSTS)
    assert cli.run(*command).count("is up to date") == 2
    assert joins(tmp_path) == running
    nodes.assert_is_secret(hub.token, tmp_path, cli.folder)
    assert not any(hub.token.encode() in open_store(store).get(path) for path in open_store(store).list("launched"))

    elsewhere = {"SWARM_HOME": str(tmp_path / "another machine")}
    assert cli.run("launch", "list", store, env=elsewhere).count("running") == 2
    assert cli.run("launch", "stop", store, env=elsewhere).count("stopped") == 2
    assert all(map(is_gone, running.values()))
    nodes.assert_handed_in(store, HOSTS)


def test_a_host_that_is_down_holds_up_no_other_and_awkward_text_stays_text(folder_store, tmp_path, monkeypatch):
    python = tmp_path / f"python{AWKWARD}"
    python.symlink_to(sys.prefix)
    monkeypatch.chdir(tmp_path)
    options = {"python": f"{python}/bin/python", "workers": 1, "name": AWKWARD, "workdir": tmp_path / f"w{AWKWARD}"}
    with pytest.raises(swarm.SwarmError, match=r"(?s)Cannot reach it \(.*Connection refused.*1 of 2 did start"):
        swarm.launch("ssh", AWKWARD, hosts=["one", "down"], **options)
    assert states(folder_store) == {AWKWARD: "running"}
    nodes.training(tmp_path, [AWKWARD])
    assert options["workdir"].is_dir()

    first = joins(tmp_path)[AWKWARD]
    swarm.launch("ssh", AWKWARD, hosts="one", engine="native", **options)
    assert is_gone(first) and "--engine=native" in joins(tmp_path)[AWKWARD].cmdline()

    monkeypatch.setenv("PATH", str(tmp_path))  # a machine that cannot reach the host
    assert states(folder_store) == {AWKWARD: "unknown"}
    assert [node.state for node in swarm.stop_launched(folder_store, delete=True)] == ["asked to stop"]
    wait_for(lambda: not nodes.holders(tmp_path))
    assert states(folder_store) == {}


def test_a_node_that_cannot_start_says_why_and_where_its_log_is(folder_store, homes, tmp_path, monkeypatch):
    with pytest.raises(swarm.SwarmError, match=r"one did not start. Cannot run Python there.*--python"):
        swarm.launch("ssh", folder_store, hosts="one", python="-nothing")

    # This path leads to the store only in a process whose working folder this is.
    monkeypatch.chdir(tmp_path)
    with pytest.raises(swarm.SwarmError, match=r"(?s)does not see this run in /proc/self.*\nLog: one:") as refusal:
        swarm.launch("ssh", f"/proc/self/cwd/{AWKWARD}", hosts="one", **QUICKLY)
    (listed,) = swarm.list_launched(folder_store)
    assert listed.state == "failed" and listed.note in str(refusal.value) and listed.log in str(refusal.value)

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    with pytest.raises(swarm.SwarmError, match=r"(?s)Installing its requirements failed.*No matching distribution"):
        swarm.launch("ssh", folder_store, hosts="two", python=str(tmp_path / "bare/bin/python"))
