import re
import shutil
import time
import zipfile
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

import swarm
from swarm.inference.generation import Generator
from swarm.node.lifecycle import open_node
from swarm.node.live import LiveRun
from swarm.node.options import node_options
from swarm.web.dashboard import PageState, limits, serve_dashboard, serve_source
from tests import toy
from tests.commands import MICRO, wait_for
from tests.servers import free_port
from tests.web.pages import MARKUP, PATIENCE, pretend_node, still, with_history

pytestmark = pytest.mark.slow
expect.set_options(timeout=1000 * PATIENCE)

BUTTONS = ("Merge now", "Pause", "Resume", "Download the model")
PHONE = {"width": 360, "height": 740}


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
    monkeypatch.setattr(Generator, "stream", lambda *_: iter([MARKUP]))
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


def test_the_owner_admits_and_removes_a_guest_on_a_phone(dashboard, visit, idle_store):
    page = visit(dashboard(still(idle_store)), viewport=PHONE)
    open_tab(page, "Controls")
    page.locator("#guest").get_by_role("textbox").fill(str(idle_store.with_name("<b>friend")))
    for button, state in (("Admit", "admitted"), ("Remove", "removed")):
        press(page, button)
        expect(page.locator("#report .chip")).to_have_text(state)
        assert [guest.state for guest in swarm.admit(idle_store)] == [state]
    expect(page.locator("#report .name")).to_have_text("<b>friend")
    assert page.locator("#report .wide").evaluate("cell => cell.scrollWidth <= cell.clientWidth")
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_the_stop_button_ends_the_writing(dashboard, visit, idle_store, monkeypatch):
    ended = []

    def endless(_generator, _weights, prompt, _sampling):
        try:
            while prompt == "Go":
                time.sleep(0.05)
                yield " on"
        finally:
            ended.append(prompt)

    monkeypatch.setattr(Generator, "stream", endless)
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

    def answer(_generator, _weights, messages, _sampling):
        read.append([message.content for message in messages])
        try:
            yield MARKUP if messages[-1].content == MARKUP else "Yes"
            while messages[-1].content == "Go":
                time.sleep(0.05)
                yield " on"
        finally:
            ended.append(messages[-1].content)

    monkeypatch.setattr(Generator, "chat", answer)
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
    source = PageState()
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
    expect(page.locator('[data-tab="progress"]')).to_have_css("opacity", "0.45")


@pytest.mark.parametrize(
    ("ending", "state", "notice"),
    [
        ("budget", "finished", "The run finished"),
        ("stop", "stopped", "was stopped"),
        ("signal", "running", "left the run"),
    ],
)
def test_open_pages_get_the_final_figures_when_their_node_ends(visit, cli, idle_store, ending, state, notice):
    port = free_port()
    node = cli.start("join", idle_store, "--workers=1", "--name=last", f"--port={port}")
    node.until_it_says("Dashboard:")
    page, hidden = visit(f"http://127.0.0.1:{port}"), visit(f"http://127.0.0.1:{port}", locale="zh-CN")
    hidden.evaluate("Object.defineProperty(document, 'hidden', {value: true})")
    if ending == "budget":
        swarm.configure(idle_store, {"train.tokens": swarm.status(idle_store).tokens + 1000})
    elif ending == "stop":
        swarm.stop(idle_store)
    else:
        node.terminate()
    wait_for(lambda: page.wait_for_timeout(1) or node.poll() is not None)
    node.finish()
    final = swarm.status(idle_store)
    expect(page.locator(".farewell")).to_contain_text(f"{notice} at round {final.round}.")
    expect(hidden.locator(".farewell")).to_contain_text(f"第 {final.round} 轮")
    expect(page.locator(".state")).to_have_text(state + " · no active node" * (state == "running"))
    for each in (page, hidden):
        expect(each.locator("#held_out_loss b")).to_have_text(f"{final.val_loss:.3f}")
        expect(each.locator("#speed b")).to_have_text("–")
    open_tab(page, "Swarm")
    expect(panel(page, "rounds").locator("td").first).to_have_text(str(final.round))
    page.clock.install()
    page.clock.run_for(30_000)
    expect(page.get_by_text("The node does not answer")).to_be_hidden()


def test_an_outage_stays_in_sight_says_since_when_and_dims_the_figures(dashboard, visit, idle_store):
    page = visit(dashboard(LiveRun.watching(idle_store)), viewport=PHONE)
    figures, notice = page.locator('[data-tab="progress"]'), page.locator(".outage")
    away = idle_store.rename(idle_store.with_name("away"))
    expect(notice).to_contain_text(re.compile(r"since\s+\d+:\d\d\s[AP]M\s+\(\d+s ago\)"))
    for place in (0, 10_000):
        page.evaluate(f"scrollTo(0, {place})")
        expect(notice).to_be_in_viewport(ratio=1)
    expect(figures).to_have_css("opacity", "0.45")
    away.rename(idle_store)
    expect(figures).to_have_css("opacity", "1")
    expect(notice).to_have_count(0)


def test_the_figures_go_on_while_a_number_is_selected(dashboard, visit, idle_store):
    live = still(idle_store)
    node = pretend_node(live)
    page = visit(dashboard(live))
    held_out = page.locator("#held_out_loss b")
    held_out.select_text()
    node.now = live.status().tokens + 1000, 4.25
    expect(page.locator("#training_loss b")).to_have_text("4.250")
    assert page.evaluate("getSelection().toString()") == held_out.inner_text()
    page.locator("#training_loss b").select_text()
    node.now = live.status().tokens + 2000, 3.75
    expect(page.locator("#training_loss b")).to_have_text("3.750")


@pytest.mark.parametrize("locale", ["en-US", "zh-CN"])
def test_the_tables_fit_any_screen(dashboard, visit, idle_store, locale):
    live = with_history(idle_store, 10_013, name="n" * 64)
    pretend_node(live, device="cuda:1")
    page = visit(dashboard(live), locale=locale)
    page.get_by_role("tab").nth(1).click()
    expect(panel(page, "nodes")).to_contain_text("10013")
    for width in (320, 390, 768, 1000):
        page.set_viewport_size({"width": width, "height": 740})
        hidden = page.locator(".scrolls:has(table)").evaluate_all(
            "all => all.map(box => box.scrollWidth - box.clientWidth)"
        )
        assert hidden == [0] * 4, width


def test_the_chat_the_draft_the_tab_and_the_unlocking_outlast_a_reload(dashboard, visit, chat_store, monkeypatch):
    read = []
    monkeypatch.setattr(Generator, "chat", lambda *given: read.append([m.content for m in given[2]]) or iter(["Yes"]))
    page = visit(dashboard(still(chat_store), SWARM_ADMIN_KEY="the key"))
    box, turns = page.locator("#message textarea"), page.locator(".turn")
    open_tab(page, "Controls")
    page.get_by_label("Admin key").fill("the key")
    press(page, "Unlock")
    expect(page.locator("#rights")).to_contain_text("You are the owner")
    open_tab(page, "Chat")
    page.get_by_label("System message").fill("Hi")
    page.get_by_label("number input for Temperature").fill("0.25")
    box.fill("<b>")
    press(page, "Send")
    expect(page.locator("#about")).to_contain_text("from the weights")

    box.fill("Two")
    page.context.set_offline(True)
    press(page, "Send")
    expect(page.get_by_text("Connection to the server was lost")).to_be_visible()
    box.fill("Two more")
    with page.expect_event("load"):
        page.context.set_offline(False)
    for language in ("中文", None):
        expect(turns).to_have_text(["<b>", "Yes"])
        expect(box).to_be_visible()
        expect(box).to_have_value("Two more")
        expect(page.locator("#temperature input[type=number]")).to_have_value("0.25")
        if language:
            with page.expect_event("load"):
                press(page, language)
    press(page, "发送")
    expect(turns).to_have_text(["<b>", "Yes", "Two more", "Yes"])
    assert read[-1] == ["Hi", "<b>", "Yes", "Two more"]
    open_tab(page, "控制")
    expect(page.get_by_role("button", name="暂停")).to_be_enabled()
    assert "the key" not in page.evaluate("JSON.stringify(sessionStorage)")


def test_a_pasted_prompt_that_is_too_long_is_refused_and_not_cut(dashboard, visit, idle_store):
    page, prompt = visit(dashboard(still(idle_store))), "x" * (limits.LONGEST_PROMPT + 1)
    open_tab(page, "Generate")
    page.get_by_label("Prompt").fill(prompt)
    press(page, "Write")
    expect(page.get_by_text("characters at most")).to_be_visible()
    expect(page.get_by_label("Prompt")).to_have_value(prompt)
