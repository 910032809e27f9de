"""Real nodes on either engine, with threads, and in different precisions."""

import re

import pytest

import swarm
from tests.commands import MICRO, wait_for
from tests.pretrained import save_gpt2

NODE = ("--no-ui", "--workers=1", "--device=cpu")


def senders(store):
    return [{update.node for update in summary.updates if update.accepted} for summary in swarm.status(store).rounds]


@pytest.mark.slow
def test_nodes_of_different_precisions_and_threads_share_one_run(cli, tmp_path, text_file):
    store, work = tmp_path / "run", tmp_path / "work"
    start = swarm.init(store, data=text_file, tokens="1B", settings=MICRO | {"merge.every_steps": 50})
    asked = {"fp32": 1, "int16": 2, "int8": 3}
    flags = [[f"--name={name}", f"--precision={name}", f"--threads={threads}"] for name, threads in asked.items()]
    nodes = [cli.start("join", store, "--no-ui", f"--workdir={work}", *each) for each in flags]
    wait_for(lambda: set(asked) in senders(store) and swarm.status(store).val_loss < start.val_loss / 2)
    swarm.stop(store)
    assert "1 worker(s) of 3 threads" in [" ".join(node.finish().split()) for node in nodes][-1]
    logs = "".join(log.read_text() for log in work.glob("*/node-*/worker-*/log.txt"))
    assert sorted(re.findall(r"Computing in (\w+) on (\d) thread", logs)) == sorted(
        (p, str(t)) for p, t in asked.items()
    )


@pytest.mark.slow
def test_a_native_node_and_a_node_with_no_compiler_share_one_run(cli, tmp_path, text_file):
    store = tmp_path / "run"
    start = swarm.init(store, data=text_file, tokens="1B", settings=MICRO | {"merge.every_steps": 50})
    torch = cli.start("join", store, *NODE, "--name=torch", env={"CC": "no-such-compiler"})
    torch.until_it_says("The torch engine takes its place")
    torch.until_it_says("steps from torch")
    native = cli.start("join", store, *NODE, "--name=native")
    wait_for(lambda: {"native", "torch"} in senders(store))
    libraries = {
        name: any("libtorch" in region.path for each in [node, *node.workers()] for region in each.memory_maps())
        for name, node in [("native", native), ("torch", torch)]
    }
    assert libraries == {"native": False, "torch": True}
    swarm.stop(store)
    assert "no such C compiler" in torch.finish()
    native.finish()
    assert swarm.status(store).val_loss < start.val_loss / 2


@pytest.mark.slow
def test_a_worker_keeps_its_optimizer_when_the_node_changes_engine(cli, tmp_path, text_file):
    store, work = tmp_path / "run", tmp_path / "work"
    swarm.init(store, data=text_file, tokens="1B", settings=MICRO | {"merge.every_steps": 50})
    totals = []
    for engine in ("native", "torch", "native"):
        totals.append(swarm.status(store).steps)
        cli.run("join", store, *NODE, "--rounds=1", f"--engine={engine}", f"--workdir={work}")
    [log] = work.glob("*/node-0/worker-0/log.txt")
    assert [int(age) for age in re.findall(r"optimizer (\d+) steps old", log.read_text())] == totals
    assert 0 < totals[1] < totals[2]


@pytest.mark.slow
def test_gpt2_takes_lora_on_the_torch_engine_which_says_why(cli, tmp_path, text_file):
    store, model = tmp_path / "run", save_gpt2(tmp_path / "gpt2")
    recipe = ("--model", model, "--data", text_file, "--tokens=40K", "--set=train.lr=0.01", "--set=model.lora_rank=4")
    output = cli.run("train", store, *recipe, *NODE)
    assert re.search("gpt2.* The torch engine takes its place", " ".join(output.split()))
    status = swarm.status(store)
    assert status.finished
    assert status.val_loss < status.rounds[0].val_loss - 0.3
