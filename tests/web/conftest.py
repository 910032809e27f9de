import multiprocessing
import shutil
import sys
from contextlib import ExitStack

import gradio as gr
import pytest

import swarm
from swarm.web.dashboard import PageState, serve_dashboard, serve_source
from swarm.web.zero_gpu import zero_gpu_booster
from tests.commands import MICRO
from tests.pretrained import TEMPLATE, save_chats, save_gpt2, save_llama
from tests.servers import free_port
from tests.web.pages import STAND_IN_SPACES, pretend_node, still
from tests.web.serve.calling import add_round


@pytest.fixture(scope="session")
def micro_corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "text.txt"
    path.write_text("".join(f"The bee number {i} flies to flower {i * 7 % 31}.\n\n" for i in range(3000)))
    return path


@pytest.fixture(scope="session")
def trained_once(micro_corpus, tmp_path_factory):
    store = tmp_path_factory.mktemp("trained") / "run"
    settings = MICRO | {"merge.every_steps": 20}
    swarm.train(store, data=micro_corpus, tokens="1B", settings=settings, workers=1, name="first", rounds=1)
    return store


@pytest.fixture(scope="session")
def chat_store(tmp_path_factory):
    """A pretrained Llama with a template of its own, taught to name four colours."""
    folder = tmp_path_factory.mktemp("chat")
    model, data = save_llama(folder / "llama", chat_template=TEMPLATE), save_chats(folder / "chats.jsonl")
    settings = {"train.batch_tokens": 128, "train.lr": 0.005, "merge.min_rounds": 1}
    swarm.train(folder / "run", model=str(model), data=data, tokens="80K", settings=settings, workers=1)
    return folder / "run"


@pytest.fixture(scope="session")
def lora_store(tmp_path_factory):
    """Random adapters on a GPT-2, which only the torch engine runs, with the default template."""
    folder = tmp_path_factory.mktemp("lora")
    model, data = save_gpt2(folder / "gpt2", n_positions=128), save_chats(folder / "chats.jsonl")
    swarm.init(folder / "run", model=str(model), data=data, tokens="1M", settings={"model.lora_rank": 4})
    add_round(folder / "run", seed=1)
    return folder / "run"


@pytest.fixture(scope="session")
def chinese_store(tmp_path_factory):
    """Its tokenizer has no merges, so that each character takes three tokens."""
    folder = tmp_path_factory.mktemp("chinese")
    (folder / "书.txt").write_text("山高水长。\n" * 3000, encoding="utf-8")
    settings = MICRO | {"model.vocab_size": 259, "train.batch_tokens": 128, "merge.min_rounds": 1}
    swarm.train(folder / "run", data=folder / "书.txt", tokens="60K", settings=settings, workers=1)
    return folder / "run"


@pytest.fixture
def zero_gpu_page(idle_store, monkeypatch):
    """The page of a ZeroGPU Space, and its run. The test merges for itself."""
    monkeypatch.syspath_prepend(STAND_IN_SPACES)
    monkeypatch.setattr(gr.Blocks, "launch", gr.Blocks.launch)
    monkeypatch.setattr("swarm.web.dashboard.panels._FRESH_SECONDS", 0)
    monkeypatch.setenv("SPACE_ID", "owner/node")
    live = still(idle_store)
    pretend_node(live)
    with serve_source(PageState(live, booster=zero_gpu_booster()), "127.0.0.1", free_port()) as url:
        yield url, live
    del sys.modules["spaces"]
    for fork in multiprocessing.active_children():
        fork.kill()
        fork.join()


@pytest.fixture
def idle_store(trained_once, tmp_path):
    """A run with a round or two behind it, and no node. On a busy machine it may have only a few steps."""
    return shutil.copytree(trained_once, tmp_path / "run")


@pytest.fixture
def dashboard(monkeypatch):
    """Call it with a LiveRun, and any environment variables, to get a page's address."""
    for name in ("SWARM_ADMIN_KEY", "SPACE_ID", "SYSTEM"):
        monkeypatch.delenv(name, raising=False)
    with ExitStack() as stack:

        def serve(live, **environment):
            for name, value in environment.items():
                monkeypatch.setenv(name, value)
            stack.callback(live.close)
            return stack.enter_context(serve_dashboard(live, "127.0.0.1", free_port()))

        yield serve
