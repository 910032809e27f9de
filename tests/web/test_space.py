"""`space_app.py` as a process, started as a Space starts it."""

import os
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil
import pytest

import swarm
from swarm.errors import SwarmError
from swarm.node.node import Node
from swarm.node.notify import Notifier
from swarm.web import space
from swarm.web.dashboard import PageState
from tests.commands import MICRO, wait_for
from tests.servers import free_port
from tests.web.pages import PATIENCE, STAND_IN_SPACES, Refused, call, panels

APP = Path(__file__).parents[2] / "space_app.py"
TOKEN = "hf_NotARealToken0123456789"


class App:
    def __init__(self, disk, environment):
        port = free_port()
        disk.mkdir(exist_ok=True)
        self.url, self.log = f"http://127.0.0.1:{port}", disk / "log.txt"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("SWARM_", "SPACE"))}
        own = {
            "SWARM_HOME": str(disk),
            "SWARM_WORKERS": "1",
            "GRADIO_SERVER_NAME": "127.0.0.1",
            "GRADIO_SERVER_PORT": str(port),
        }
        # Only the compiled core is kept from before, to save building it again.
        cache = Path(os.environ["SWARM_HOME"]) / "cache"
        cache.mkdir(exist_ok=True)
        (disk / "cache").symlink_to(cache)
        with self.log.open("wb") as log:
            command, variables = [sys.executable, APP], inherited | own | environment
            self.process = psutil.Popen(command, cwd=disk, env=variables, stdout=log, stderr=subprocess.STDOUT)

    def shows(self, text, tab="swarm"):
        def look():
            assert self.process.poll() is None, self.log.read_text()
            with suppress(httpx.TransportError):
                page = "".join(panels(self.url, tab).values())
                return text in page and page

        return wait_for(look)

    def stop(self):
        workers = self.process.children()
        self.process.terminate()
        assert self.process.wait(PATIENCE) == 0
        assert not [worker for worker in workers if worker.is_running()]
        assert "Traceback" not in self.log.read_text()

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.process.wait()


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:

        def start_app(disk="disk", **environment):
            app = App(tmp_path / disk, {name: str(value) for name, value in environment.items()})
            stack.callback(app.kill)
            return app

        yield start_app


@pytest.fixture
def keeper(idle_store, monkeypatch):
    """The part behind the page, in this process. Call it to start it and get what the page would show."""
    monkeypatch.setenv("SWARM_STORE", str(idle_store))
    monkeypatch.setenv("SWARM_WORKERS", "1")
    monkeypatch.setattr(space, "_FIRST_RETRY", 0.05)
    source = PageState()
    kept = space.SpaceSupervisor(source)
    thread = threading.Thread(target=kept.keep, daemon=True)
    yield lambda: thread.start() or source
    kept.stop()
    thread.join()
    if source.live:
        source.live.close()


@pytest.mark.slow
def test_with_no_store_it_trains_a_demo_and_on_zero_gpu_merges_a_boost_while_its_worker_goes_on(start):
    app = start(SPACES_ZERO_GPU="true", PYTHONPATH=STAND_IN_SPACES)
    page = app.shows("<td>training</td>")
    assert "SWARM_STORE" in page and "HF_TOKEN" in page
    workers = app.process.children()
    assert "has been sent" in call(app.url, "boost", x_ip_token="120")[0]
    app.shows("It has been merged.", "progress")
    assert "✓ <bdi>GPU boost</bdi>" in app.shows("GPU boost")
    assert all(worker.is_running() for worker in workers)
    app.stop()
    assert "GPU functions at launch: 1" in app.log.read_text()


@pytest.mark.slow
def test_a_failure_to_start_shows_on_the_page_without_the_token(start, tmp_path):
    app = start(SWARM_STORE=tmp_path / TOKEN, HF_TOKEN=TOKEN, SPACE_ID="owner/node")
    assert TOKEN not in app.shows("No run in")
    with pytest.raises(Refused, match="not open"):
        call(app.url, "generate", "The", 5, 1, 1, 0, "")
    with pytest.raises(Refused, match="Only the owner"):
        call(app.url, "pause", "")
    app.stop()
    assert TOKEN not in app.log.read_text()


@pytest.mark.slow
def test_sigterm_hands_in_the_work_and_a_restart_with_an_empty_disk_goes_on_from_it(start, micro_corpus, tmp_path):
    store = tmp_path / "run"
    settings = MICRO | {"merge.every_steps": 10**9, "merge.min_rounds": 1}
    swarm.init(store, data=micro_corpus, tokens="100B", settings=settings)
    first = start(SWARM_STORE=store, SPACE_ID="owner/node-1")
    first.shows('class="now"', "progress")
    first.stop()
    before = swarm.status(store)
    assert [node.name for node in before.nodes] == ["owner/node-1"] and before.tokens > 0

    swarm.configure(store, {"train.tokens": before.tokens + 5000})
    second = start("new disk", SWARM_STORE=store, SWARM_NAME="again")
    second.shows("Nothing trains here")
    after = swarm.status(store)
    assert after.state == "finished" and after.rounds[: before.round + 1] == before.rounds
    assert {node.name for node in after.nodes} == {"owner/node-1", "again"}
    assert call(second.url, "generate", "The", 5, 1, 1, 0, "")[0].startswith("The")
    second.stop()


@pytest.mark.slow
def test_after_the_end_it_follows_and_trains_again_when_the_run_goes_on(keeper, idle_store):
    def tokens_at_the_end():
        live = source.live
        return live and not live.node and live.status().finished and live.status().tokens

    swarm.stop(idle_store)
    source = keeper()
    tokens = wait_for(lambda: tokens_at_the_end())
    for budget in (tokens + 5000, tokens + 50_000):
        swarm.configure(idle_store, {"train.tokens": budget})
        if swarm.status(idle_store).state == "stopped":
            swarm.resume(idle_store)
        wait_for(lambda budget=budget: (tokens_at_the_end() or 0) >= budget)
    assert source.failure is None


def test_a_node_that_fails_is_shown_and_replaced(keeper, monkeypatch):
    is_broken = True

    def prefetch(_):
        if is_broken:
            raise SwarmError("The disk is full.")

    monkeypatch.setattr(Node, "_prefetch", prefetch)
    source = keeper()
    wait_for(lambda: source.failure == "The disk is full." and source.live)
    is_broken = False
    wait_for(lambda: not source.failure and (node := source.live.node) and node.progress().train_loss)


def test_a_failure_that_keeps_coming_back_is_notified_once(keeper, monkeypatch, tmp_path, caplog):
    sent = []
    monkeypatch.setattr(Notifier, "send", lambda _, event, text: sent.append(event))
    monkeypatch.setattr(space.log, "handlers", [caplog.handler])
    monkeypatch.setattr(space.log, "propagate", False)
    monkeypatch.setenv("SWARM_NOTIFY", f"json://127.0.0.1:{free_port()}")
    monkeypatch.setenv("SWARM_STORE", str(tmp_path / "nothing"))
    keeper()
    wait_for(lambda: caplog.text.count("Trying again") >= 3)
    assert sent == ["failed"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SWARM_WORKERS", "two"),
        ("SWARM_NAME", "n" * 65),
        ("SWARM_NOTIFY", "?"),
        ("SWARM_THREADS", "0"),
        ("SWARM_PRECISION", "fp8"),
    ],
)
def test_a_bad_setting_is_named(keeper, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    source = keeper()
    assert name in wait_for(lambda: source.failure)


@pytest.mark.slow
def test_a_new_run_in_the_store_of_a_finished_one_is_joined(tmp_path, trained, text_file, monkeypatch):
    store = shutil.copytree(trained, tmp_path / "run")
    monkeypatch.setenv("SWARM_STORE", str(store))
    monkeypatch.setenv("SWARM_WORKERS", "1")
    swarm.init(tmp_path / "next", data=text_file, tokens="20K", settings=MICRO)
    source = PageState()
    keeper = space.SpaceSupervisor(source)
    threading.Thread(target=keeper.keep, daemon=True).start()
    try:
        wait_for(lambda: source.live and not source.live.node)
        store.rename(tmp_path / "old")
        (tmp_path / "next").rename(store)
        wait_for(lambda: swarm.status(store).finished)
    finally:
        keeper.stop()
        source.live.close()
    assert swarm.status(store).budget == 20_000
