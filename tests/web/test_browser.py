import re
import shutil
import time
import zipfile
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

import swarm
from swarm.api.generation import Writer
from swarm.api.live import LiveRun
from swarm.api.training import node_options, open_node
from swarm.web.dashboard import Source, limits, serve_dashboard, serve_source
from tests import toy
from tests.commands import MICRO, wait_for
from tests.servers import free_port
from tests.web.pages import MARKUP, PATIENCE, still, with_history

pytestmark = pytest.mark.slow
expect.set_options(timeout=1000 * PATIENCE)

BUTTONS = ("Merge now", "Pause", "Resume", "Download the model")


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or pytest.fail("These tests need `chromium` on PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser):
    """Opens a page, and fails the test if it throws or asks anything of another server."""
    faults = []
    with ExitStack() as stack:

        def open_page(url, ready="#held_out_loss", **settings):
            page = stack.enter_context(browser.new_context(**{"locale": "en-US"} | settings)).new_page()
            page.set_default_timeout(1000 * PATIENCE)
            page.on("pageerror", lambda error: faults.append(str(error)))
            page.route(
                re.compile(f"^(?!{re.escape(url)}/)"), lambda route: (faults.append(route.request.url), route.abort())
            )
            page.goto(url)
            expect(page.locator(ready)).to_be_visible()
            return page

        yield open_page
    assert faults == []


@pytest.fixture
def two_nodes(micro_corpus, tmp_path):
    """They make a round only when they are called to."""
    store = tmp_path / "run"
    settings = MICRO | {"merge.every_steps": 10**9, "merge.min_rounds": 1}
    swarm.init(store, data=micro_corpus, tokens="100B", settings=settings)
    with ExitStack() as stack:
        nodes = [open_node(store, node_options(workers=1, name=name)) for name in ("plain", MARKUP)]
        for node in nodes:
            node.start()
            stack.callback(node.wait)
            stack.callback(node.stop)
        wait_for(lambda: all(node.progress().train_loss for node in nodes))
        yield store, nodes


def open_tab(page, name):
    page.get_by_role("tab", name=name).click()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def panel(page, name):
    return page.locator(f'[data-panel="{name}"]')


def test_the_owner_watches_and_steers_two_nodes_through_every_tab(dashboard, visit, two_nodes):
    store, nodes = two_nodes
    page = visit(dashboard(LiveRun(nodes[0].replica, nodes[0])))
    expect(page.locator("#round")).to_have_text("round 0")
    expect(page.locator("#whole_run path.training")).to_have_attribute("d", re.compile(r"M\S+ \S+"))

    open_tab(page, "Controls")
    report = page.locator("#report")
    press(page, "Merge now")
    expect(report).to_contain_text("Round 1 is merged")
    start, first = swarm.status(store).rounds[:2]
    expect(report).to_contain_text(f"{start.val_loss:.3f} → {first.val_loss:.3f}")
    expect(report.locator("bdi")).to_have_text([update.node for update in first.updates])
    press(page, "Pause")
    expect(page.locator(".state")).to_have_text("paused")
    wait_for(lambda: len(swarm.status(store).nodes) == 2)  # one that was late for the merge hands in its work now

    open_tab(page, "Swarm")
    for name in ("plain", MARKUP):
        expect(panel(page, "nodes").get_by_text(name, exact=True)).to_be_visible()
    expect(panel(page, "workers")).to_contain_text(re.compile(r"worker-0\s+waiting.*\d MB", re.DOTALL))
    expect(panel(page, "rounds")).to_contain_text("pause")

    open_tab(page, "Progress")
    expect(page.locator("#sample")).to_contain_text("The")

    open_tab(page, "Controls")
    with page.expect_download() as download:
        press(page, "Download the model")
    assert any(name.endswith("/model.safetensors") for name in zipfile.ZipFile(download.value.path()).namelist())
    press(page, "Resume")
    wait_for(lambda: all(node.progress().tokens_per_second for node in nodes))

    open_tab(page, "Generate")
    page.get_by_label("Prompt").fill("The bee")
    press(page, "Write")
    expect(page.locator("#about")).to_contain_text(re.compile(r"from the weights of round [1-9]"))
    expect(page.locator("#text textarea")).to_have_value(re.compile("^The bee.", re.DOTALL))
    assert page.evaluate("window.ran") is None


def test_a_visitor_sees_markup_as_text_and_controls_locked_until_the_key(dashboard, visit, idle_store, monkeypatch):
    monkeypatch.setattr(Writer, "stream", lambda *_: iter([MARKUP]))
    page = visit(dashboard(still(idle_store), SWARM_ADMIN_KEY="the key"))
    expect(page.locator("#sample")).to_have_text(f"The{MARKUP}")
    open_tab(page, "Generate")
    press(page, "Write")
    expect(page.locator("#text textarea")).to_have_value(MARKUP)
    assert page.evaluate("window.ran") is None and page.locator("img[src=x]").count() == 0

    open_tab(page, "Controls")
    page.get_by_label("Admin key").fill("another key")
    press(page, "Unlock")
    expect(page.get_by_text("That key is not accepted")).to_be_visible()
    for name in BUTTONS:
        expect(page.get_by_role("button", name=name)).to_be_disabled()
    page.get_by_label("Admin key").fill("the key")
    press(page, "Unlock")
    press(page, "Pause")
    expect(page.locator("#report")).to_contain_text("Paused")
    assert "the key" not in page.evaluate("JSON.stringify([localStorage, sessionStorage, document.cookie])")


def test_the_stop_button_ends_the_writing(dashboard, visit, idle_store, monkeypatch):
    ended = []

    def endless(_writer, _weights, prompt, _sampling):
        try:
            while prompt == "Go":
                time.sleep(0.05)
                yield " on"
        finally:
            ended.append(prompt)

    monkeypatch.setattr(Writer, "stream", endless)
    monkeypatch.setattr(limits, "OWNER_SECONDS", 10 * PATIENCE)
    page = visit(dashboard(still(idle_store)))
    open_tab(page, "Generate")
    page.get_by_label("Prompt").fill("Go")
    press(page, "Write")
    expect(page.locator("#text textarea")).to_have_value(re.compile("^Go on on"))
    press(page, "Stop")
    wait_for(lambda: page.wait_for_timeout(1) or "Go" in ended)  # Playwright works only while it is called


def test_a_chat_streams_keeps_its_history_stops_and_starts_over(dashboard, visit, chat_store, monkeypatch):
    read, ended = [], []

    def answer(_writer, _weights, messages, _sampling):
        read.append([message.content for message in messages])
        try:
            yield MARKUP if messages[-1].content == MARKUP else "Yes"
            while messages[-1].content == "Go":
                time.sleep(0.05)
                yield " on"
        finally:
            ended.append(messages[-1].content)

    monkeypatch.setattr(Writer, "chat", answer)
    monkeypatch.setattr(limits, "OWNER_SECONDS", 10 * PATIENCE)
    live = still(chat_store)
    monkeypatch.setattr(type(live.run), "context", 2000)
    page = visit(dashboard(live))
    open_tab(page, "Chat")
    box, turns = page.get_by_label("Message", exact=True), page.locator(".turn")
    box.fill(MARKUP)
    press(page, "Send")
    expect(page.locator("#about")).to_contain_text("from the weights")
    expect(turns).to_have_text([MARKUP, MARKUP])
    expect(box).to_have_value("")
    assert page.evaluate("window.ran") is None and page.locator("img[src=x]").count() == 0

    box.fill("Go")
    box.press("Enter")
    expect(turns.last).to_contain_text("Yes on on")
    box.fill("Next")
    expect(turns.last).to_contain_text(turns.last.inner_text() + " on" * 5)
    press(page, "Stop")
    wait_for(lambda: page.wait_for_timeout(1) or "Go" in ended)
    press(page, "Send")
    expect(turns).to_have_text([MARKUP, MARKUP, "Go", re.compile("Yes( on)+"), "Next", "Yes"])
    assert [text.strip() for text in read[-1]] == turns.all_inner_texts()[:-1]
    page.set_viewport_size({"width": 1000, "height": 400})
    page.evaluate("scrollTo(0, 0)")
    expect(turns.last).to_be_in_viewport()  # the box is too small for them all now
    expect(turns.first).not_to_be_in_viewport()
    turns.first.scroll_into_view_if_needed()
    expect(turns.first).to_be_in_viewport()

    for message in ("Go", "Again"):  # the first is left in the middle of its answer
        press(page, "New chat")
        expect(turns).to_have_count(0)
        box.fill(message)
        press(page, "Send")
        expect(turns).to_have_text([message, re.compile("Yes")])
    assert read[-1] == ["Again"]


def test_a_chinese_phone_that_came_before_the_run_was_open_gets_the_chat(visit, chat_store):
    source = Source()
    with serve_source(source, "127.0.0.1", free_port()) as url:
        page = visit(url, ".state.starting", locale="zh-CN", viewport={"width": 360, "height": 740})
        expect(page.get_by_role("tab", name="生成")).to_be_visible()
        source.live = still(chat_store)
        open_tab(page, "对话")
        page.get_by_label("number input for 温度").fill("0")
        page.get_by_label("消息", exact=True).fill("What colour is grass?")
        press(page, "发送")
        expect(page.locator(".turn.answered")).to_have_text("It is green.")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_boost_button_spends_the_visitors_own_allowance(visit, zero_gpu_page):
    url, live = zero_gpu_page
    page = visit(url, extra_http_headers={"X-IP-Token": "5"})
    press(page, "GPU boost")
    expect(page.locator("#boosted")).to_contain_text("no ZeroGPU allowance left")
    page.context.set_extra_http_headers({"X-IP-Token": "120"})
    press(page, "GPU boost")
    expect(page.locator("#boosted")).to_have_text("Thank you. Your boost has been sent.")
    toy.merge(live.replica, lambda _: 1.0)
    expect(panel(page, "boost")).to_contain_text("It has been merged.")


def test_a_long_run_fits_a_dark_chinese_phone_and_says_when_its_node_is_gone(visit, idle_store, monkeypatch):
    monkeypatch.setenv("SPACE_ID", "owner/node")
    monkeypatch.delenv("SWARM_ADMIN_KEY", raising=False)
    with serve_dashboard(with_history(idle_store, 10_000, name="n" * 64), "127.0.0.1", free_port()) as url:
        page = visit(url, locale="zh-CN", color_scheme="dark", viewport={"width": 360, "height": 740})
        for tab, words in {
            "进度": "全程损失",
            "集群": "工作量占比",
            "生成": "提示词",
            "控制": "SWARM_ADMIN_KEY",
        }.items():
            open_tab(page, tab)
            expect(page.get_by_text(words).first).to_be_visible()
            assert page.evaluate("document.documentElement.scrollWidth") <= 360
        expect(page.get_by_role("button", name="立即合并")).to_be_disabled()
        press(page, "English")
        expect(page.get_by_role("tab", name="Progress")).to_be_visible()
        expect(page.locator("#round")).to_have_text("round 10000")
        open_tab(page, "Controls")
        expect(page.locator("#rights")).to_contain_text("Only the owner")
        expect(page.get_by_text("The node does not answer")).to_be_hidden()
    expect(page.get_by_text("The node does not answer")).to_be_visible()
