import re

import pytest

from swarm.run.forecast import forecast
from swarm.run.replica import Replica
from swarm.stores import open_store
from swarm.units import format_bytes
from swarm.updates.codecs import FINEST
from tests import toy


def said(tmp_path, peers=0, peers_speed=100.0, **settings):
    replica = Replica(toy.create(open_store(tmp_path), train__tokens=360_000, **settings))
    for number in range(peers):
        toy.send(replica, f"peer-{number}", speed=peers_speed)
    if peers:
        toy.merge(replica)
    return forecast(replica.run, replica.history, toy.sender("me"))


def test_it_gives_the_time_and_the_traffic_of_the_round_length_shown(tmp_path):
    text = said(tmp_path, merge__round_seconds=10)
    assert "about 1h" in text and "a round every 10s" in text
    assert f"{format_bytes(360 * toy.LAYOUT.size * FINEST.bits / 8)} down" in text


def test_it_gives_the_long_rounds_that_slow_merging_brings(tmp_path):
    replica = Replica(toy.create(open_store(tmp_path), train__tokens=360_000))
    for name in ("me", "peer"):
        toy.send(replica, name)
    toy.merge(replica, seconds=9)
    assert replica.head.record.plan.length == 90
    assert "a round every 1m 30s" in forecast(replica.run, replica.history, toy.sender("me"))


def test_a_second_machine_helps_more_than_a_ninth(tmp_path):
    second, ninth = (int(re.search(r"(\d+)% sooner", said(tmp_path / str(n), n))[1]) for n in (0, 7))
    assert 40 < second < 50 and 3 <= ninth < 11


@pytest.mark.parametrize(
    ("options", "why"),
    [({"peers": 3, "merge__round_seconds": 900}, "too few rounds"), ({"peers": 1, "peers_speed": 1e4}, "much faster")],
)
def test_it_says_why_another_machine_would_not_help(tmp_path, options, why):
    assert re.search(f"hardly help: .*{why}", said(tmp_path, **options))
