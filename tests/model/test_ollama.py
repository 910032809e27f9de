"""GGUF exports and their Modelfiles, in the real Ollama."""

import os
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest

import swarm
from swarm.corpus.documents import Message
from swarm.inference.generation import Generator
from swarm.run.opening import run_at
from tests.commands import MICRO, wait_for
from tests.native.builds import installed
from tests.pretrained import COLOURS, colour_chat, question, save_chats, save_llama
from tests.servers import free_port

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="fetches a build for Linux")]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """Adds an export under a name, and returns a function that chats with it."""
    folder = tmp_path_factory.mktemp("ollama")
    create = [installed("micromamba", "micromamba, to fetch Ollama"), "create", "--yes", "--prefix", folder / "env"]
    subprocess.run([*create, "--override-channels", "--channel=conda-forge", "ollama=*=cpu*"], check=True)
    program, host = folder / "env/bin/ollama", f"127.0.0.1:{free_port()}"
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
    with (
        subprocess.Popen([program, "serve"], env=env) as server,
        httpx.Client(base_url=f"http://{host}", timeout=120, trust_env=False) as http,
    ):

        def is_up():
            assert server.poll() is None
            with suppress(httpx.TransportError):
                return http.get("/").is_success

        def add(name, exported):
            subprocess.run([program, "create", name, "-f", exported.with_name("Modelfile")], env=env, check=True)
            request = {"model": name, "stream": False, "options": {"temperature": 0, "num_thread": 1}}
            return lambda messages: (
                http.post("/api/chat", json=request | {"messages": messages}).raise_for_status().json()
            )

        try:
            wait_for(is_up)
            yield add
        finally:
            server.terminate()


@pytest.mark.parametrize(("template", "quantize"), [("chatml", "q8_0"), ("plain", None)])
def test_ollama_gives_our_greedy_answer(ollama, tmp_path, template, quantize):
    store, options = tmp_path / "run", {"settings": MICRO | {"train.seq_len": 64, "model.intermediate_size": 64}}
    if template == "plain":  # a base model's, which a tokenizer that is not ours gets
        options = {"model": save_llama(tmp_path / "base"), "settings": {"train.lr": 0.005, "train.batch_tokens": 128}}
    swarm.train(store, data=save_chats(tmp_path / "chats.jsonl"), epochs=12, workers=1, **options)
    chat = ollama(template, swarm.export(store, tmp_path / "out", format="gguf", quantize=quantize))
    for thing, colour in COLOURS.items():
        ours, theirs = swarm.generate(store, question(thing), temperature=0), chat(colour_chat(thing)[:1])
        assert theirs["message"]["content"] == ours == f"It is {colour}."
        assert theirs["prompt_eval_count"] == Generator(run_at(store)).length([Message("user", question(thing))])
