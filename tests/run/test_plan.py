"""What a run chooses for itself on the Hub. No call is made to it."""

import pytest

from swarm.run.plan import Planner, codec_for, planner_for
from swarm.run.replica import Replica
from swarm.run.run import Run
from swarm.stores import open_store
from tests import toy

SMALL, BASE = 12_600_000, 135_000_000
STEP = 2.5  # seconds


@pytest.fixture
def plan_for(folder):
    def plan_for(nodes, size=SMALL, odd_one=None, bucket=True, **settings):
        replica = Replica(toy.create(open_store(folder), train__tokens=nodes * 1440 * toy.STEP_TOKENS, **settings))
        run = Run(
            open_store("hf://me/run"), replica.run.info.model_copy(update={"bucket": bucket, "sample_tokens": 16})
        )
        run.size = size
        senders = [toy.sender(str(number), speed=toy.STEP_TOKENS / STEP) for number in range(nodes)]
        senders[0] = senders[0].model_copy(update=odd_one)
        planner = planner_for(run, replica.history, senders)
        plan = planner.plan({sender.node_id for sender in senders})
        return plan, planner.traffic(), codec_for(run, plan, run.recipe.merge, senders[0])

    return plan_for


@pytest.mark.parametrize(("nodes", "seconds"), [(2, 32), (8, 32), (30, 45), (200, 300)])
def test_rounds_are_as_quick_as_the_hub_allows(plan_for, nodes, seconds):
    plan, *_ = plan_for(nodes)
    assert plan.length == seconds
    assert 3600 / plan.length * (1 + 3 / plan.snapshot_every) < 128


def test_a_large_model_gets_a_round_in_two_minutes_for_under_two_gigabytes_an_hour(plan_for):
    plan, traffic, _ = plan_for(8, BASE, merge__min_rounds=20, merge__every_steps=10)
    assert (plan.codec, plan.step_codec) == ("sparse", "2-bit")
    assert plan.length < 120 and 3600 * (traffic.up + traffic.down) < 2e9


def test_without_a_bucket_every_update_is_a_commit(plan_for):
    assert plan_for(8, bucket=None)[0].length == 400


def test_a_node_without_the_bucket_costs_a_commit_and_merges_last(plan_for):
    plan, *_ = plan_for(4, odd_one={"lacks_bucket": True})
    assert (plan.length, plan.mergers[-1]) == (64, toy.node_id("0"))


def test_a_bad_link_slows_only_its_own_node(plan_for):
    plan, _, own_codec = plan_for(8, odd_one={"up": 50_000, "down": 200_000})
    assert (plan.length, plan.codec, own_codec) == (32, "1-bit", "sparse")
    assert toy.node_id("0") not in plan.mergers


def test_no_round_waits_for_a_node_that_may_have_no_step_to_send(plan_for):
    plan, *_ = plan_for(8, odd_one={"tokens_per_second": toy.STEP_TOKENS / 60})
    assert len(plan.awaited) == 7 and toy.node_id("0") not in plan.awaited + plan.mergers


def test_recipe_keys_override_the_choice(plan_for):
    keys = {"merge__round_seconds": 10, "merge__codec": " 4-Bit", "merge__step_codec": "INT8"}
    plan, _, own_codec = plan_for(8, BASE, **keys)
    assert (plan.length, plan.codec, plan.step_codec, own_codec) == (10, "4-bit", "int8", "4-bit")


def test_a_users_own_limits_may_make_rounds_longer(plan_for):
    assert plan_for(8, merge__every_steps=100, merge__min_rounds=2)[0].length == 100 * STEP


@pytest.mark.parametrize(("duration", "seconds"), [(3600, 40), (160, 20), (40, 8)])
def test_a_short_run_spends_more_of_its_time_on_merging_to_get_enough_rounds(folder, duration, seconds):
    replica = Replica(toy.create(open_store(folder), train__tokens=2 * duration * 10 * toy.STEP_TOKENS))
    senders = [toy.sender(name, speed=10 * toy.STEP_TOKENS) for name in "ab"]
    assert Planner(replica.run, replica.history, senders, merge_seconds=4).length == seconds
