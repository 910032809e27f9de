"""Steering from the page and from the command line: what each control does, and what it says that it did."""

import io
import re
import shlex
import zipfile

import pytest
from typer.testing import CliRunner

import swarm
from swarm.cli.main import app
from swarm.run import steering
from swarm.run.opening import run_at
from swarm.run.replica import Replica
from tests import toy
from tests.commands import MICRO
from tests.web.pages import call, get, panels, still

# From the state that the step before left: the control, the state after it, and the page's reply in each language.
STEPS = [
    ("resume", "running", "was running already", "本来就在运行"),
    ("pause", "paused", "Paused at round", "轮暂停"),
    ("pause", "paused", "was paused already", "本来就已暂停"),
    ("resume", "running", "Running again", "轮继续"),
    ("stop", "stopped", None, None),
    ("pause", "stopped", "is stopped", "训练已停止"),
    ("resume", "running", "start them again", "请重新启动"),
]


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def test_each_reply_on_the_page_says_what_happened(dashboard, idle_store):
    store = idle_store.rename(idle_store.with_name("my <b> run"))
    url, shown = dashboard(still(store)), f"&#39;{store.parent}/my &lt;b&gt; run&#39;"
    for language in ("en", "zh"):
        for control, state, english, chinese in STEPS:
            before = swarm.status(store)
            if control == "stop":
                swarm.stop(store)
                continue
            reply, after = call(url, control, "", accept_language=language)[0], swarm.status(store)
            assert (english if language == "en" else chinese) in reply
            assert (after.state, after.round) == (state, before.round + (state != before.state))
        assert f"<code>swarm join {shown}</code>" in reply
    swarm.configure(store, {"train.tokens": 256})
    for control in ("pause", "resume"):
        reply = call(url, control, "", accept_language="zh")[0]
        assert "预算已用完" in reply and f"<code>swarm set {shown} train.tokens=...</code>" in reply


def test_no_larger_budget_is_suggested_once_the_loss_has_risen(dashboard, idle_store):
    replica = Replica(run_at(idle_store))
    for loss in (1.0, 1.1):
        toy.send(replica, delta=0 * replica.head.weights)
        toy.merge(replica, lambda _, loss=loss: loss)
    swarm.configure(idle_store, {"train.tokens": 256})
    reply = call(dashboard(still(idle_store)), "resume", "")[0]
    assert f"risen since round {replica.head.record.round - 1}," in reply and "train.tokens" not in reply


def test_each_command_says_what_happened(idle_store):
    replies = ["running already", "and wait", "paused already", "go on", "and exit", "stopped already", "swarm join"]
    for (control, state, *_), reply in zip(STEPS, replies, strict=True):
        output = command(control, idle_store)
        assert f"the run is {state}" in output and reply in output
    assert "train.tokens = 256." in command("set", idle_store, "train.tokens=256")
    assert "nothing changed" in command("set", idle_store, "train.tokens=256")
    assert "finished already" in command("stop", idle_store)
    for control in (swarm.pause, swarm.resume):
        with pytest.raises(swarm.SwarmError) as refusal:
            control(idle_store)
        assert f"swarm set {shlex.quote(str(idle_store))} train.tokens" in str(refusal.value)


def test_a_pause_that_loses_a_race_with_a_stop_leaves_the_run_stopped(idle_store, monkeypatch):
    read_before_the_stop = steering.open_history(idle_store)
    swarm.stop(idle_store)
    monkeypatch.setattr(steering, "open_history", lambda _: read_before_the_stop)
    assert not steering.steer(idle_store, "paused").is_made
    assert swarm.status(idle_store).state == "stopped"


@pytest.mark.parametrize("service", ["hub", "s3"])
def test_the_controls_work_on_a_remote_store(service, request, dashboard, micro_corpus, monkeypatch):
    store = request.getfixturevalue(service).address
    swarm.init(store, data=micro_corpus, tokens="1B", settings=MICRO | {"merge.min_seconds": 0})
    monkeypatch.setattr(steering, "_call_and_wait", lambda *_: None)  # no node runs that could answer a call
    live = still(store)
    url, sender = dashboard(live), Replica(run_at(store))
    toy.send(sender, "far away", delta=0 * sender.head.weights)
    report = call(url, "merge", "")[0]
    assert "Round 1 is merged" in report and "far away" in report
    assert "Paused at round 2" in call(url, "pause", "")[0]
    assert swarm.status(store).state == "paused"
    assert "Running again from round 3" in call(url, "resume", "")[0]
    live.replica.sync()
    assert f"{store} ·" in (header := panels(url, "other")["header"]) and "round 3" in header
    link = re.search('href="([^"]+)"', call(url, "download", "")[0])[1]
    assert "model-round-3/model.safetensors" in zipfile.ZipFile(io.BytesIO(get(url, link).content)).namelist()


def test_the_owner_admits_and_removes_guests_on_the_page(dashboard, idle_store):
    url, outbox = dashboard(still(idle_store)), idle_store.with_name("<b>friend")
    assert "no guests" in call(url, "list_guests", "")[0]
    assert "name or outbox first" in call(url, "admit", " ", "")[0]
    report = call(url, "admit", str(outbox), "")[0]
    assert "&lt;b&gt;friend" in report and "<b>friend" not in report
    assert [guest.state for guest in swarm.admit(idle_store)] == ["admitted"]
    assert "已移除" in call(url, "remove", "<b>friend", "", accept_language="zh")[0]
    assert [guest.state for guest in swarm.admit(idle_store)] == ["removed"]
