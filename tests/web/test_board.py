import dataclasses
import itertools
import json
import re
import string

import numpy as np
import pytest

import swarm
from swarm.inference.generation import Generator
from swarm.node.live import LiveRun
from swarm.run.controls import record_departure
from swarm.run.records import RoundSummary
from swarm.web.dashboard import PageState, generation_thread
from swarm.web.dashboard.panels import PANELS, Panels
from swarm.web.dashboard.plot import MOST_POINTS, curves_of, plot, thin
from swarm.web.dashboard.words import LANGUAGES, WORDS, say
from tests import toy
from tests.commands import MICRO, wait_for
from tests.web.pages import MARKUP, pretend_node, still, with_history


def always_fresh(source):
    board = Panels(source, generation_thread.GenerationThread(), itertools.count(step=10).__next__)
    return lambda tab, language="en": json.loads(board.panels(tab, language))


def summary(number, tokens, loss, kind="merge"):
    train_loss = loss + 1 if kind == "merge" else None
    return RoundSummary(round=number, kind=kind, tokens=tokens, steps=tokens, val_loss=loss, train_loss=train_loss)


def test_every_phrase_has_the_same_blanks_in_each_language():
    def blanks(phrase):
        return {name for _, name, _, _ in string.Formatter().parse(phrase) if name}

    for key, phrases in WORDS.items():
        assert tuple(phrases) == LANGUAGES, key
        assert blanks(phrases["en"]) == blanks(phrases["zh"]), key


def test_thinning_keeps_both_ends_and_every_spike():
    points = np.column_stack([np.arange(10_001.0), np.linspace(5, 2, 10_001)])
    points[4321, 1], points[7777, 1] = 50, 0.1
    thinned = thin(points)
    assert len(thinned) <= MOST_POINTS
    assert {0, 4321, 7777, 10_000} <= set(thinned[:, 0])


def test_the_curves_leave_out_controls_and_what_a_rollback_undid():
    rounds = [
        summary(0, 0, 7, "start"),
        summary(1, 100, 6),
        summary(2, 200, 9),
        summary(3, 100, 6, "rollback"),
        summary(4, 300, 5),
        summary(5, 300, 5, "pause"),
    ]
    curves = curves_of(rounds)
    assert curves.held_out.tolist() == [[0, 7], [100, 6], [300, 5]]
    assert curves.training.tolist() == [[50, 7], [200, 6]]


def test_a_run_with_only_its_start_can_be_plotted():
    assert plot(curves_of([summary(0, 0, 7, "start")]), []).dots == "M0,50h0"


def test_ticks_differ_late_in_a_long_run():
    rounds = [summary(number, 10**10 + 1000 * number, 3 - number / 1e4) for number in range(30)]
    drawn = plot(curves_of(rounds), [])
    for ticks in (drawn.x_ticks, drawn.y_ticks):
        assert len({label for _, label in ticks}) == len(ticks) >= 2


def test_the_training_loss_moves_between_rounds(idle_store):
    live = still(idle_store)
    node, look = pretend_node(live), always_fresh(PageState(live))
    for step, loss in enumerate([4.25, 4.125, 3.75], 1):
        node.now = live.status().tokens + 1000 * step, loss
        shown = look("progress")
        assert f"<b>{loss:.3f}</b>" in shown["figures"]
    points = re.search(r'<path class="training" d="M([^"]*)"', shown["plots"])[1].split()[-3:]
    depths = [float(point.split(",")[1]) for point in points]
    assert depths[0] < depths[1] < depths[2]


@pytest.mark.parametrize("language", LANGUAGES)
def test_the_page_stays_small_at_ten_thousand_rounds(idle_store, language):
    look = always_fresh(PageState(with_history(idle_store, 10_000, nodes=500)))
    sizes = {tab: len("".join(look(tab, language).values())) for tab in PANELS}
    assert sizes["progress"] < 20_000
    assert sizes["swarm"] < 80_000
    assert ">10000<" in look("swarm", language)["rounds"]


def test_a_loss_on_the_nodes_own_texts_is_called_so(tmp_path, trained):
    swarm.init(tmp_path / "run", settings=MICRO | {"data.local": True, "data.tokenizer": trained})
    figures = always_fresh(PageState(still(tmp_path / "run")))("progress")["figures"]
    assert "own texts" in figures
    assert "bits/byte" not in figures


def test_refusals_show_with_their_reasons_even_when_long_ago(idle_store):
    rounds = always_fresh(PageState(with_history(idle_store, 150, name="late", refusing_every=100)))("swarm")["rounds"]
    assert "whole run: 2" in rounds
    assert rounds.count("refused: late") == 2


def test_names_notes_logs_errors_and_samples_stay_text(idle_store, monkeypatch):
    monkeypatch.setattr(Generator, "stream", lambda *_: iter([MARKUP]))
    live = with_history(idle_store, 10, name=MARKUP)
    pretend_node(live, log=MARKUP).name = MARKUP
    look = always_fresh(PageState(live, failure=MARKUP))
    wait_for(lambda: 'id="sample"' in look("progress")["sample"])
    shown = look("progress") | look("swarm")
    for name in ("header", "sample", "nodes", "workers", "logs", "rounds"):
        assert "&lt;img" in shown[name], name
    assert not any("<img" in html for html in shown.values())


@pytest.mark.parametrize(("device", "heading"), [("cpu", 0), ("cuda:1", 1)])
def test_workers_on_gpus_show_their_devices(idle_store, device, heading):
    live = still(idle_store)
    pretend_node(live, device=device)
    table = always_fresh(PageState(live))("swarm")["workers"]
    assert table.count(">Device<") == table.count(f"<td>{device}</td>") == heading
    assert len(re.findall("<th[ >]", table)) == table.count("<td")


def test_a_sample_is_written_once_for_each_set_of_weights_and_only_when_looked_at(idle_store, monkeypatch):
    written = []
    monkeypatch.setattr(Generator, "stream", lambda *_: written.append(1) or iter([f" text {len(written)}"]))
    monkeypatch.setattr(generation_thread, "_SAMPLE_SHARE", 1e9)
    live = still(idle_store)
    look = always_fresh(PageState(live))
    look("swarm")
    assert not written
    wait_for(lambda: "text 1" in look("progress")["sample"])
    swarm.pause(idle_store)
    live.replica.sync()
    assert all("text 1" in look("progress", language)["sample"] for language in LANGUAGES * 5)
    swarm.rollback(idle_store, 0)
    swarm.resume(idle_store)
    swarm.join(idle_store, workers=1, rounds=1)
    live.replica.sync()
    wait_for(lambda: "text 2" in look("progress")["sample"])
    assert len(written) == 2


def test_tabs_that_ask_at_the_same_time_share_one_answer(idle_store):
    now, live = 0.0, still(idle_store)
    board = Panels(PageState(live), generation_thread.GenerationThread(), lambda: now)
    first = board.panels("swarm", "en")
    swarm.pause(idle_store)
    live.replica.sync()
    assert board.panels("swarm", "en") is first
    now = 2.0
    assert b"paused" in board.panels("swarm", "en")


@pytest.mark.parametrize(
    ("language", "age", "idle", "away"),
    [("en", "(7m 0", "No node is training", ">Away<"), ("zh", "（7分0", "没有节点在训练", ">已离开<")],
)
def test_an_overdue_round_leaves_no_speed_and_no_active_node(idle_store, language, age, idle, away):
    seconds, replica = 0.0, still(idle_store).replica
    for _ in range(2):
        toy.send(replica, "killed", delta=0 * replica.head.weights)
        toy.merge(replica, lambda _: 1.0)
    swarm.configure(idle_store, {"merge.every_steps": 10})
    replica.sync()
    look = always_fresh(PageState(LiveRun(replica, clock=lambda: seconds)))
    shown = look("progress", language) | look("swarm", language)
    assert "<b>100</b>" in shown["figures"] and ">100<" in shown["nodes"] and idle not in shown["header"]
    assert shown["nodes"].count(away) == 1  # the node that made the run's first round
    seconds = 420.0
    shown = look("progress", language) | look("swarm", language)
    assert age in shown["header"] and idle in shown["header"]
    assert re.findall("<b>(.*)</b>", shown["figures"])[2:] == ["–", "–"]
    assert say(language, "active_nodes", count=0) in shown["figures"]
    assert shown["nodes"].count(away) == 2 and ">100<" not in shown["nodes"]


def test_a_node_that_is_back_is_not_away_on_its_own_page(idle_store):
    live = still(idle_store)
    node, look = pretend_node(live), always_fresh(PageState(live))
    assert "Away" in look("swarm")["nodes"]
    node.name = "first"
    assert "Away" not in look("swarm")["nodes"]


def test_a_departure_is_not_shown_as_new_settings(idle_store):
    live = still(idle_store)
    record_departure(live.replica, toy.sender("tired", leaving=True))
    rounds = always_fresh(PageState(live))("swarm")["rounds"]
    assert "a node left" in rounds and "tired" in rounds and "new settings" not in rounds


def test_a_nodes_page_reports_a_store_call_that_hangs(idle_store):
    live = still(idle_store)
    node, look = pretend_node(live), always_fresh(PageState(live))
    assert "slow to answer" not in look("other")["header"]
    hanging = dataclasses.replace(node.progress(), outage_seconds=12.0)
    node.progress = lambda: hanging
    assert "slow to answer" in look("other")["header"] and "(12s ago)" in look("other")["header"]


def test_commands_in_an_error_are_shown_as_code_and_stay_text():
    header = always_fresh(PageState(failure="Run `swarm init <b>`."))("other")["header"]
    assert "Run <code>swarm init &lt;b&gt;</code>." in header
