"""`swarm serve --replicas` on a real Ray."""

import json
import shutil
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress

import openai
import psutil
import pytest

import swarm
from swarm.stores import open_store
from tests.commands import is_gone, wait_for
from tests.launchers.daemons import addresses_listened_on, short_folder
from tests.launchers.nodes import assert_is_secret
from tests.launchers.ray_cluster import ray_cluster
from tests.servers import free_port
from tests.web.serve.calling import GREEDY, QUIET, add_round, connect, greedy_text, raw, refusal

pytestmark = QUIET
LATE_AGENT = "import sys, time; time.sleep(20 * any(each.endswith('dashboard/agent.py') for each in sys.orig_argv))"


def count_replicas(client):
    with raw(client) as connection:
        connection.request("GET", "/health")
        return json.load(connection.getresponse())["replicas"]


def replica_processes(command):
    found = []
    for process in command.children(recursive=True):
        with suppress(psutil.Error, IndexError):
            found += [process] * ("ServeReplica" in process.cmdline()[0])
    return found


@contextmanager
def steady_load(client, callers):
    """Yields how often each round's name came with each text, or each error came."""
    seen, has_ended = Counter(), threading.Event()

    def call(streams):
        while not has_ended.is_set():
            try:
                reply = client.completions.create(**GREEDY | {"max_tokens": 400}, stream=streams)
                pieces = list(reply) if streams else [reply]
                seen[pieces[0].system_fingerprint, "".join(piece.choices[0].text for piece in pieces)] += 1
            except openai.APIError as error:
                seen[f"{error.code} while streaming: {streams}"] += 1

    threads = [threading.Thread(target=call, args=[number % 2 == 1]) for number in range(callers)]
    for thread in threads:
        thread.start()
    try:
        yield seen
    finally:
        has_ended.set()
        for thread in threads:
            thread.join()


@pytest.mark.slow
@pytest.mark.early
def test_replicas_follow_the_load_and_the_run_and_outlast_a_kill(store, cli, tmp_path):
    store, port = shutil.copytree(store, tmp_path / "micro"), free_port()
    with short_folder() as folder:
        env = {"RAY_ADDRESS": "local", "RAY_TMPDIR": str(folder), "SWARM_API_KEY": "sesame"}
        (tmp_path / "sitecustomize.py").write_text(LATE_AGENT)  # as on a busy machine
        command = cli.start("serve", store, "--replicas=1-2", "--port", port, env=env | {"PYTHONPATH": str(tmp_path)})
        command.until_it_says("Serving micro")
        client, texts = connect(f"http://127.0.0.1:{port}/v1", "sesame"), {}
        assert count_replicas(client) == 1 and addresses_listened_on(command) == {"127.0.0.1"}
        with pytest.raises(openai.AuthenticationError):
            connect(client.base_url).models.list()
        with pytest.raises(openai.NotFoundError, match="Choose from: micro"):
            client.models.retrieve("other")
        with raw(client) as connection:
            connection.request("GET", "/v2")
            assert refusal(connection)[1]["code"] == "unknown_url"

        with steady_load(client, 6) as seen:
            wait_for(lambda: count_replicas(client) == 2)
            texts["round-1"] = swarm.generate(store, "The", temperature=0, max_tokens=400)
            add_round(store, seed=2)
            texts["round-2"] = swarm.generate(store, "The", temperature=0, max_tokens=400)
            wait_for(lambda: seen["round-2", texts["round-2"]] > 12)
            assert set(seen) == set(texts.items())
            (victim := replica_processes(command)[0]).kill()
            wait_for(lambda: is_gone(victim) and len(replica_processes(command)) == count_replicas(client) == 2)
            time.sleep(1)
        # Only a stream that has begun cannot go to another replica.
        assert seen.pop("replica_lost while streaming: True", 0) <= 3 and set(seen) == set(texts.items())
        wait_for(lambda: count_replicas(client) == 1)
        assert client.completions.create(**GREEDY).choices[0].text == greedy_text(store)
        assert addresses_listened_on(command) == {"127.0.0.1"}
        children = command.children(recursive=True)
        command.terminate()
        command.finish()
        wait_for(lambda: all(map(is_gone, children)))


@pytest.mark.slow
def test_replicas_on_a_cluster_get_the_keys_to_a_private_run_and_leave_with_the_command(store, hub, cli, monkeypatch):
    source, target, port = open_store(store), open_store(hub.address), free_port()
    target.prepare()
    target.put({path: source.get(path) for path in source.list("")})
    with ray_cluster(monkeypatch) as (folder, address):
        command = cli.start("serve", hub.address, "--replicas=2", "--port", port, env={"RAY_ADDRESS": address})
        command.until_it_says("Serving me/run")
        client = connect(f"http://127.0.0.1:{port}/v1")
        assert count_replicas(client) == 2 and not replica_processes(command)
        assert client.completions.create(**GREEDY | {"model": "me/run"}).choices[0].text == greedy_text(store)
        assert_is_secret(hub.token, folder, cli.folder)
        replicas = replica_processes(psutil.Process())
        assert len(replicas) == 2
        command.terminate()
        command.finish()
        wait_for(lambda: all(map(is_gone, replicas)))


@pytest.mark.parametrize("given", ["0", "3-2", "many", "1-", -1])
def test_a_wrong_number_of_replicas_is_refused(store, given):
    with pytest.raises(swarm.SwarmError, match="a range such as 1-8"):
        swarm.serve(store, replicas=given)
