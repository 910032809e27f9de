import gc
import io
import re
import socket
import tempfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from gradio.state_holder import SessionState
from gradio.utils import get_upload_folder
from tokenizers import Tokenizer

import swarm
from swarm.errors import SwarmError
from swarm.inference.generation import Generator
from swarm.node.live import LiveRun
from swarm.stores import StoreUnavailable
from swarm.web.dashboard import limits, serve_dashboard
from swarm.web.dashboard.request_filter import LARGEST_BODY
from tests.commands import wait_for
from tests.servers import free_port
from tests.web.pages import CONTROLS, PATIENCE, Refused, call, client, get, panels, still

KEY = "a-key-for-the-owner"


def generate(url, prompt="The", tokens=20, key="", seed=1):
    return call(url, "generate", prompt, tokens, 0.8, 0.95, seed, key)


def test_serving_prints_nothing_and_frees_its_port(idle_store, capfd):
    port = free_port()
    with serve_dashboard(still(idle_store), "127.0.0.1", port) as url:
        assert url == f"http://127.0.0.1:{port}"
        assert get(url, "/").status_code == 200
    assert capfd.readouterr() == ("", "")
    socket.create_server(("127.0.0.1", port)).close()


def test_a_port_in_use_is_explained(idle_store):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SwarmError, match="in use"):
        serve_dashboard(still(idle_store), "127.0.0.1", taken.getsockname()[1]).__enter__()


def test_a_visitors_direct_call_to_any_control_is_refused(dashboard, idle_store):
    url, before = dashboard(still(idle_store), SWARM_ADMIN_KEY=KEY), swarm.status(idle_store)
    handlers = {event["api_name"] for event in get(url, "/config").json()["dependencies"] if event["backend_fn"]}
    controls = dict.fromkeys((*CONTROLS, "list_guests"), ()) | dict.fromkeys(("admit", "remove"), ("outbox",))
    # Loading, suiting the run, unlocking, writing, chatting, a new chat, and looking at an image.
    assert len(handlers - controls.keys()) == 7
    for control, given in controls.items():
        with pytest.raises(Refused, match="Only the owner"):
            call(url, control, *given, "")
        with pytest.raises(Refused, match="not accepted"):
            call(url, control, *given, KEY[:-1])
        with client(url) as http:
            assert http.post(f"/gradio_api/run/{control}", json={"data": [*given, ""]}).status_code == 404
    assert swarm.status(idle_store) == before
    assert KEY not in get(url, "/").text + get(url, "/config").text + get(url, "/gradio_api/info").text
    assert "Paused" in call(url, "pause", KEY)[0]
    assert swarm.status(idle_store).state == "paused"


def test_on_loopback_only_the_page_itself_may_steer(dashboard, idle_store):
    url = dashboard(still(idle_store))
    for headers in ({"origin": "https://site.example"}, {"host": "site.example"}, {"x_forwarded_for": "192.0.2.1"}):
        with pytest.raises(Refused, match="Only the owner"):
            call(url, "pause", "", **headers)
    assert swarm.status(idle_store).state == "running"
    call(url, "pause", "", origin=url)
    assert swarm.status(idle_store).state == "paused"
    assert get(url, "/").headers["content-security-policy"] == "frame-ancestors 'self'"


def test_a_control_that_cannot_work_says_why(dashboard, idle_store):
    url = dashboard(still(idle_store))
    swarm.configure(idle_store, {"train.tokens": 256})
    assert "reached its budget" in call(url, "resume", "")[0]
    assert "No node had anything to merge" in call(url, "merge", "")[0]


def test_the_download_is_the_exported_model_and_leaves_nothing_on_disk(dashboard, idle_store, tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    url = dashboard(still(idle_store), GRADIO_TEMP_DIR=str(scratch))
    link = re.search('href="([^"]+)"', call(url, "download", "")[0])[1]
    archive = zipfile.ZipFile(io.BytesIO(get(url, link).content))
    assert not [path for path in scratch.rglob("*") if path.is_file()]
    exported = swarm.export(idle_store, tmp_path / "export")
    assert {Path(name).name: archive.read(name) for name in archive.namelist()} == {
        path.name: path.read_bytes() for path in exported.iterdir()
    }
    assert get(url, link[:-1]).status_code == 403


def test_no_file_is_served_or_taken(dashboard, idle_store, tmp_path):
    url = dashboard(still(idle_store), GRADIO_TEMP_DIR=str(tmp_path / "cache"), GRADIO_ALLOWED_PATHS=str(idle_store))
    cached = Path(get_upload_folder()) / "another-app.txt"  # Gradio itself would serve both of these
    cached.parent.mkdir(exist_ok=True)
    cached.write_text("run_id")
    for file in (cached, idle_store / "run.json"):
        climbing = "%2e%2e/" * 20 + str(file)
        routes = ["gradio_api/file=", "gradio_api/file/", "file="]
        paths = [f"/{route}{file}" for route in routes]
        paths += [f"/{route}/{climbing}" for route in ("download", "static", "assets", "svelte", "panels")]
        for path in paths:
            reply = get(url, path)
            assert reply.status_code in (403, 404) and "run_id" not in reply.text, path
    with client(url) as http:
        assert http.post("/gradio_api/upload", files={"files": b"content"}).status_code == 404
        assert http.post("/gradio_api/queue/join", json={"data": ["x" * LARGEST_BODY]}).status_code == 413


def test_an_input_dressed_as_a_file_is_not_fetched(dashboard, idle_store, monkeypatch):
    fetched = []

    async def note_fetch(url, *_, **__):
        fetched.append(url)

    monkeypatch.setattr("gradio.processing_utils.async_ssrf_protected_download", note_fetch)
    url = dashboard(still(idle_store))
    with pytest.raises(Refused, match="Only text and numbers"):
        call(url, "pause", {"path": f"{url}/config", "meta": {"_type": "gradio.FileData"}})
    assert not fetched


def test_it_starts_where_a_proxy_is_set(dashboard, idle_store):
    url = dashboard(still(idle_store), http_proxy=f"http://127.0.0.1:{free_port()}", no_proxy="", NO_PROXY="")
    assert get(url, "/").status_code == 200


def test_ten_tabs_ask_nothing_of_the_store(dashboard, idle_store, monkeypatch):
    live, asked = still(idle_store), []
    assert live.run.tokenizer_json  # read once in a run's life, by whoever needs it first
    for method in ("get", "list", "published"):
        real = getattr(type(live.run.store), method)
        monkeypatch.setattr(type(live.run.store), method, lambda *given, real=real: asked.append(given) or real(*given))
    url = dashboard(live)

    def visit(_):
        get(url, "/")
        wait_for(lambda: 'id="sample"' in panels(url, "progress")["sample"])
        assert "first" in panels(url, "swarm")["nodes"]
        generate(url)

    with ThreadPoolExecutor(10) as tabs:
        list(tabs.map(visit, range(10)))
    assert asked == []
    live.replica.sync()
    assert asked


def test_the_node_forgets_earlier_visits_and_a_forgotten_page_still_works(dashboard, idle_store, monkeypatch):
    def remembered():
        gc.collect()
        return sum(type(thing) is SessionState for thing in gc.get_objects())

    monkeypatch.setattr("swarm.web.dashboard.server._PAGES_KEPT", 2)
    url, before = dashboard(still(idle_store)), remembered()
    for _ in range(6):
        assert generate(url)[0].startswith("The")  # each call is a page that the node has no copy of
    assert remembered() - before <= 3


@pytest.mark.slow
def test_a_watched_run_is_followed_through_an_outage(dashboard, idle_store, monkeypatch):
    def unavailable(_):
        raise StoreUnavailable("It is down.")

    live = LiveRun.watching(idle_store)
    url = dashboard(live)
    with monkeypatch.context() as patch:
        patch.setattr(live.run.store, "get", unavailable)
        wait_for(lambda: "It is down." in panels(url, "other")["header"])
    swarm.pause(idle_store)
    wait_for(lambda: "paused" in (header := panels(url, "other")["header"]) and "It is down." not in header)


def test_the_language_is_the_browsers_unless_the_address_names_one(dashboard, idle_store):
    url = dashboard(still(idle_store))
    assert "运行中" in panels(url, "other", accept_language="fr, zh-CN;q=0.9, en;q=0.8")["header"]
    assert "运行中" not in panels(url, "other?lang=en", accept_language="zh")["header"]
    assert "运行中" not in panels(url, "other?lang=xx", accept_language="fr")["header"]


def test_visitors_generate_within_limits_and_the_owner_at_any_rate(dashboard, idle_store):
    url = dashboard(still(idle_store), SWARM_ADMIN_KEY=KEY)
    with pytest.raises(Refused, match="characters"):
        generate(url, "x" * (limits.LONGEST_PROMPT + 1))
    with pytest.raises(Refused, match=str(limits.MOST_TOKENS)):
        generate(url, tokens=limits.MOST_TOKENS + 1)
    with pytest.raises(Refused, match="seed"):
        generate(url, seed=-1)
    expected = "The" + swarm.generate(idle_store, "The", max_tokens=20, seed=1)
    assert [generate(url)[0] for _ in range(limits.TEXTS_EACH)] == [expected] * limits.TEXTS_EACH
    with pytest.raises(Refused, match="in a minute"):
        generate(url)
    assert generate(url, key=KEY)[0] == expected


def test_a_slow_text_is_cut_short(dashboard, idle_store, monkeypatch):
    monkeypatch.setattr(limits, "VISITOR_SECONDS", 0.0)
    about = generate(dashboard(still(idle_store), SWARM_ADMIN_KEY=KEY))[1]
    assert "1 tokens" in about and "cut short" in about


def test_text_arrives_while_it_is_being_written(dashboard, idle_store, monkeypatch):
    has_arrived = threading.Event()

    def stream(*_):
        yield " early"
        yield " late" if has_arrived.wait(PATIENCE / 2) else " unseen"

    monkeypatch.setattr(Generator, "stream", stream)
    last = ""
    with client(dashboard(still(idle_store))) as http:
        event = http.post("/gradio_api/call/generate", json={"data": ["The", 5, 1, 1, 0, ""]}).json()["event_id"]
        with http.stream("GET", f"/gradio_api/call/generate/{event}") as reply:
            for line in reply.iter_lines():
                if '"The early"' in line:
                    has_arrived.set()
                last = line or last
    assert '"The early late"' in last


def test_a_prompt_longer_than_the_context_is_said_to_be_cut(dashboard, idle_store, caplog, monkeypatch):
    monkeypatch.setattr("swarm.inference.generation.log.handlers", [caplog.handler])
    live, prompt = still(idle_store), "The bee flies. " * 30
    url, length = dashboard(live), len(Tokenizer.from_buffer(live.run.tokenizer_json).encode(prompt).ids)
    assert "read only" not in generate(url, "The bee")[1]
    assert f"has {length} tokens, and the model read only the last 32." in generate(url, prompt)[1]
    assert "只读到最后 32 个" in call(url, "generate", prompt, 5, 1, 1, 0, "", accept_language="zh")[1]
    swarm.generate(idle_store, "The bee", max_tokens=1)
    assert not caplog.text
    swarm.generate(idle_store, prompt, max_tokens=1)
    assert f"has {length} tokens, and the model reads only the last 32." in caplog.text


def test_only_unlock_counts_as_a_try_and_an_unlocked_owner_stays_so(dashboard, idle_store):
    def unlock(key):
        """What the key's box holds afterwards."""
        return call(url, "_unlock", key)[2]["value"]

    url = dashboard(still(idle_store), SWARM_ADMIN_KEY=KEY)
    assert unlock("wrong") == ""
    for _ in range(limits.WRONG_KEYS_EACH):
        with suppress(Refused):  # for writing too often
            generate(url, tokens=1, key="wrong")
    owners_pass = unlock(KEY)
    assert owners_pass and KEY not in owners_pass
    for _ in range(limits.WRONG_KEYS_EACH):
        unlock("wrong")
    assert unlock(KEY) == ""
    assert "Paused" in call(url, "pause", owners_pass)[0]
    assert generate(url, key=owners_pass)[0].startswith("The")
    with pytest.raises(Refused, match="not accepted"):
        call(url, "resume", owners_pass[:-1])
