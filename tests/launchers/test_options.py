"""What is refused before anything starts, and what a roster can and cannot make a command do."""

import inspect
import json
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import swarm
from swarm.cli.main import app
from swarm.launchers import roster, slurm
from swarm.launchers.launch import plan_launch
from swarm.launchers.options import LaunchOptions, join_options
from swarm.stores import open_store
from tests.launchers.nodes import states

pytestmark = pytest.mark.usefixtures("quick_fingerprints")


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Stands in for ssh and Slurm, which are both down. Returns the commands that were run so far."""
    folder, log = tmp_path / "bin", tmp_path / "calls"
    folder.mkdir()
    log.touch()
    for name in ("ssh", "scontrol"):
        (folder / name).write_text(
            f"#!{sys.executable} -S\nimport json, sys\nprint(json.dumps(sys.argv), file=open({str(log)!r}, 'a'))\n"
            "print('it is down', file=sys.stderr)\nsys.exit(255)\n"
        )
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setenv("RAY_ADDRESS", "no port")
    return lambda: [json.loads(line) for line in log.read_text().splitlines()]


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("space", {"hardware": "t4-small", "precision": "int8"}, "the GPU would stay idle"),
        ("ssh", {}, "Name the machines with --host"),
        ("ssh", {"hosts": "-oProxyCommand=id"}, "should be a name from your ssh config"),
        ("ssh", {"hosts": "me@-option"}, "should be a name from your ssh config"),
        ("ssh", {"hosts": "a;id"}, "should be a name from your ssh config"),
        ("ssh", {"hosts": "me:hunter2@box"}, "^A --host holds no password"),
        ("ssh", {"hosts": "box", "python": "a\nb"}, "--python is"),
        ("ssh", {"hosts": "box", "device": "tpu"}, "--device is 'tpu'"),
        ("ssh", {"hosts": "box", "partition": "gpu"}, "has no `partition`"),
        ("ssh", {"hosts": "box", "nodes": 101}, "-n is 101"),
        ("slurm", {"time_limit": "60"}, "5m or more. Give its unit"),
        ("slurm", {"memory": "8000"}, "--memory is '8000'"),
        ("slurm", {"sbatch": ["comment=a\nid"]}, "one of sbatch's long options"),
        ("slurm", {"partition": "a\nid"}, "one of sbatch's long options"),
        ("slurm", {"sbatch": ["--job-name=mine"]}, "sets sbatch's --job-name itself"),
        ("slurm", {"sbatch": ["time=2"]}, "from its own --time"),
        ("slurm", {"sbatch": ["gres=gpu:1"]}, "Also give their number with --gpus"),
        ("slurm", {"device": "cuda"}, "needs --gpus N"),
        ("slurm", {"gpus": 1, "engine": "native"}, "only on CPUs"),
        ("ray", {"gpus": "0,1"}, "how many each node gets"),
        ("ray", {"cpus": 0}, "--cpus is 0"),
        ("hf-job", {}, "is a folder on this machine, which a Job cannot reach"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_started(folder_store, calls, kind, options, cause):
    with pytest.raises(swarm.SwarmError, match=cause):
        swarm.launch(kind, folder_store, **options)
    assert not calls() and not open_store(folder_store).list("launched")


@pytest.mark.parametrize("kind", ["slurm", "ray"])
@pytest.mark.parametrize(("gpus", "device", "is_idle"), [(1, "CPU", True), (1, "auto", False), (0, "cpu", False)])
def test_a_gpu_that_is_booked_and_left_idle_gets_a_warning(folder_store, caplog, kind, gpus, device, is_idle):
    plan_launch(kind, folder_store, LaunchOptions.from_arguments({"gpus": gpus, "device": device}))
    assert ("--device cpu leaves idle" in caplog.text) == is_idle


def test_a_run_that_is_over_gets_no_nodes(folder_store, calls):
    swarm.stop(folder_store)
    with pytest.raises(swarm.SwarmError, match=r"has stopped.*swarm resume"):
        swarm.launch("ssh", folder_store, hosts="box")


def test_a_host_that_was_never_reached_is_not_listed(folder_store, calls):
    with pytest.raises(swarm.SwarmError, match=r"^me@box:2222 did not start. Cannot reach it \(it is down\)"):
        swarm.launch("ssh", folder_store, hosts="me@box:2222")
    assert calls()[0][-3:-1] == ["--", "ssh://me@box:2222"]
    assert states(folder_store) == {}


def test_a_roster_can_name_a_host_and_nothing_else(folder_store, calls):
    unfit = ["-oProxyCommand=id/1", "me@-e/1", "a b/1", "$(id)/1", "box/-1", "box/1/2", "box", "box/" + "9" * 99]
    entry = json.dumps({"run_id": "../x", "name": "--evil", "python": "/bin/evil"}).encode()
    store = open_store(folder_store)
    store.put({f"launched/ssh/{key}.json": entry for key in [*unfit, "box/1"]})
    store.put({"launched/slurm/lab/1.json": b"not JSON"})
    assert states(folder_store) == {"--evil": "unknown", "lab/1": "unknown"}
    ssh, scontrol = calls()
    assert ssh[-3:-1] == ["--", "box"] and "evil" not in str(ssh) and "-oForwardAgent=no" in ssh
    assert scontrol[1:] == ["show", "config"]
    assert [node.state for node in swarm.stop_launched(folder_store)] == ["asked to stop"] * 2


def test_what_a_newer_version_launched_is_left_alone_but_its_nodes_still_hear_a_stop(folder_store, calls):
    store, path = open_store(folder_store), "launched/ssh/box/1.json"
    store.put({path: (entry := b'{"format": 2, "run_id": "a", "name": "box", "stop": true, "more": 1}')})
    for call in (swarm.list_launched, swarm.stop_launched):
        with pytest.raises(swarm.SwarmError, match="A newer swarmtrain launched the ssh node box/1"):
            call(folder_store)
    assert store.get(path) == entry and not calls() and not roster.is_wanted(store, path)


@pytest.mark.parametrize(
    "command",
    [
        ["ssh", "--host", "a", "--host", "b", "--gpus", "0,1", "--when-idle"],
        ["slurm", "--time-limit", "1h", "--sbatch", "qos=low", "--workdir", "w"],
        ["ray", "-n", "2", "--cpus", "2"],
    ],
)
def test_each_command_hands_its_options_to_its_launcher(folder_store, calls, command):
    """Each gets as far as its cluster, which is down."""
    result = CliRunner().invoke(app, ["launch", *command, "--for", "1h", folder_store])
    assert isinstance(result.exception, swarm.SwarmError)
    result_of = {"ssh": "a did not start", "slurm": "Slurm does not answer", "ray": "Ray"}
    assert result_of[command[0]] in str(result.exception)


@pytest.mark.parametrize("own", [[], ["gres=gpu:a100:2"]])
def test_a_gpu_job_asks_slurm_for_its_resources_and_gets_torch(folder_store, calls, home, monkeypatch, own):
    """With no GPU here, this reads the script that submitit hands to an sbatch that refuses it."""
    monkeypatch.setattr(slurm, "_run", lambda *command: "")
    for name in ("srun", "sbatch"):
        (home.parent / "bin" / name).symlink_to("ssh")
    with pytest.raises(swarm.SwarmError, match="Slurm refused"):
        swarm.launch(
            "slurm", folder_store, gpus=2, cpus=8, memory="16GiB", time_limit="1d", sbatch=["Account = lab", *own]
        )
    ((_, script),) = calls()
    asked = {line.removeprefix("#SBATCH --") for line in Path(script).read_text().splitlines()}
    assert [line for line in asked if line.startswith(("gpus", "gres"))] == (own or ["gpus-per-node=2"])
    assert asked >= {"cpus-per-task=8", "mem=16384M", "time=1440", "account=lab", "requeue"}
    (pickled,) = (path.read_bytes() for path in home.rglob("*.pkl"))
    assert b'"--device=cuda"]' in pickled and b'"torch' in pickled


@pytest.mark.parametrize(
    ("kind", "given", "cpus", "flags"),
    [
        ("ssh", {"threads": 4, "precision": "INT16"}, 4, ["--threads=4", "--precision=int16"]),
        ("slurm", {"workers": 2, "threads": 3}, 6, ["--workers=2", "--threads=3", "--device=cpu"]),
        ("slurm", {"cpus": 4}, 4, ["--workers=1", "--threads=4", "--device=cpu"]),
        ("slurm", {"cpus": 4, "engine": "torch"}, 4, ["--workers=4", "--device=cpu", "--engine=torch"]),
        ("slurm", {"gpus": 4, "threads": 2}, 8, ["--threads=2", "--device=cuda"]),
        ("ray", {"cpus": 24}, 24, ["--workers=3", "--threads=8", "--device=cpu"]),
    ],
)
def test_a_launched_node_is_told_its_threads_and_given_cpus_for_them(kind, given, cpus, flags):
    defaults = {name: each.default for name, each in inspect.signature(swarm.launch).parameters.items()}
    options = LaunchOptions.from_arguments(defaults | given)
    assert (options.cpu_count, join_options(kind, options).flags) == (cpus, flags)
