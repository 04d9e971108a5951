"""The autopilot cuts where load is the cause, takes its cut back where it is not, and releases without oscillating."""

import pytest

from stormwatch.core import sums
from stormwatch.core.counts import CounterSet, Row, Source
from stormwatch.core.keys import Route
from stormwatch.core.policy import Policy
from stormwatch.core.wire import Sender
from stormwatch.hub.autopilot.config import AutopilotConfig, AutopilotMode
from stormwatch.hub.config.file import Config
from stormwatch.lab.simulator.counting import counted
from tests.support.autopilot import CALLS, ModelEdge, actions, collapsed, notes, run_until, switches, until_held
from tests.support.clocked_hub import CHAT, clocked_hub, traffic
from tests.support.simulator import run_of


def test_a_storm_of_load_is_tried_on_a_quarter_after_the_wait_and_then_widened_and_kept(hub_with):
    hub = hub_with()
    edge = ModelEdge(hub, quota=30)

    waited = run_until(hub, lambda: edge.cut, 40, edge)
    assert (edge.cut, waited > 20) == (0.25, True)
    [trial] = switches(hub)
    assert (trial["actor"], trial["level"], trial["share_of_calls"]) == ("autopilot", "no-retries", 0.25)
    assert trial["scope"] == {**CHAT._asdict(), "route": "*", "client": "*"}

    assert until_held(hub, edge) <= 45
    assert actions(hub) == ["tried", "widened", "kept"]
    assert ([each["id"] for each in switches(hub)], edge.cut) == ([trial["id"]], 1)


@pytest.mark.parametrize("failing", [0.3, 0.6, 0.8])
def test_a_trial_that_hurts_is_undone_within_30_s_and_is_not_soon_repeated(hub_with, failing):
    hub = hub_with(wait=10)
    edge = ModelEdge(hub, failing=failing)
    run_until(hub, lambda: edge.cut, 60, edge)

    run_until(hub, lambda: not edge.cut, 29, edge)
    hub.restart()
    hub.run(75, edge)

    assert actions(hub)[0] == "tried"
    assert [(each["state"], each["verdict"]["code"]) for each in switches(hub)] == [("ended", "hurting")]


def test_a_collapse_is_cut_at_once_even_after_a_trial_that_hurt(hub_with):
    hub = hub_with(wait=10)
    edge = ModelEdge(hub, failing=0.5)
    run_until(hub, lambda: edge.cut, 60, edge)
    run_until(hub, lambda: not edge.cut, 29, edge)

    assert run_until(hub, lambda: edge.cut == 1, 30, collapsed(hub)) < 15


def test_a_collapse_during_a_trial_widens_it_and_is_measured_against_the_traffic_since_it_began(hub_with):
    hub = hub_with(wait=0)
    edge = ModelEdge(hub, quota=30)
    run_until(hub, lambda: edge.cut, 60, edge)
    assert switches(hub)[0]["before"]["attempts_per_second"] > 2 * CALLS  # The hub saw nothing before the storm.

    until_held(hub, collapsed(hub))

    assert actions(hub) == ["tried", "widened", "kept"]


def test_a_trial_with_too_little_evidence_is_undone(hub_with):
    hub = hub_with(wait=10)
    edge = ModelEdge(hub, quota=30)
    run_until(hub, lambda: edge.cut, 60, edge)

    run_until(hub, lambda: not edge.cut, 29)  # The traffic stops.

    assert "too little evidence" in notes(hub)[-1]["text"]


def test_a_trial_of_long_calls_lasts_two_calls(hub_with):
    hub = hub_with(wait=10)
    edge = ModelEdge(hub, failing=0.6, latency=40)
    run_until(hub, lambda: edge.cut, 60, edge)

    assert run_until(hub, lambda: not edge.cut, 80, edge) > 40


def test_a_collapsed_edge_is_cut_without_waiting_held_while_it_fails_and_released_once_it_heals(hub_with):
    hub = hub_with(wait=120)
    edge = collapsed(hub)
    assert run_until(hub, lambda: edge.cut, 60, edge) < 15
    hub.run(20, edge)
    assert (edge.cut, edge.answered) == (1, 29)

    for _ in range(8):  # This is longer than the switch was set for.
        hub.now += 290
        hub.run(4, edge)
    assert edge.cut == 1
    assert not [page for page in hub.hub.pager.outbox.pages.values() if page.id.startswith("switch")]

    edge.quota, cuts = None, []
    run_until(hub, lambda: cuts.append(edge.cut) or not edge.cut, 100, edge)
    assert list(dict.fromkeys(cuts)) == [1, 0.9, 0.75, 0.5, 0]
    assert actions(hub) == ["cut", "kept", "released"]
    assert len(switches(hub)) == 1


def test_each_release_that_brings_the_storm_back_is_followed_by_a_longer_hold(hub_with):
    hub = hub_with()
    storm, healthy = collapsed(hub), ModelEdge(hub)
    until_held(hub, storm)

    def relapsing(second):
        return healthy(second) if healthy.cut == 1 else traffic(calls=CALLS, retries=60, failures=80)(second)

    holds = []
    for _ in range(2):
        holds.append(run_until(hub, lambda: healthy.cut < 1, 150, relapsing))
        run_until(hub, lambda: healthy.cut == 1, 10, relapsing)

    assert holds[0] < 45 < 120 < holds[1]
    assert len(switches(hub)) == 1


@pytest.mark.parametrize(
    ("fault", "least", "most"), [({"failing": 0.4}, 0, 0), ({"quota": 30, "refusal_cost": 0.4}, 0.5, 1)]
)
def test_after_a_total_outage_retries_return_only_as_far_as_they_do_no_harm(hub_with, fault, least, most):
    hub = hub_with()
    until_held(hub, ModelEdge(hub, failing=1))
    hub.now += 90
    edge = ModelEdge(hub, **fault)

    hub.run(85, edge)

    assert actions(hub)[:3] == ["cut", "kept", "released"]
    assert least <= edge.cut <= most


def test_a_chain_is_cut_one_layer_at_a_time_with_no_wait_between(hub_with):
    hub = hub_with(wait=120)
    run = run_of("overnight-429", rate=10, seconds=85, calm_seconds=5, epoch=int(hub.now))
    for second, rows in counted(run, run.steps()):
        hub.run(1, lambda _, rows=rows: rows)
        run.switches.from_hub = Policy.from_document(hub.hub.switch_manager.policy.to_document(hub.now), second)

    assert sorted((each["scope"]["service"], each["scope"]["model"], each["state"]) for each in switches(hub)) == [
        ("indexer", "large-model", "on"),
        ("llm-gateway", "large-model", "on"),
    ]
    assert actions(hub)[1] == "kept"
    assert run.truth.goodput(range(70, 85)) > 6


def test_a_hub_that_was_away_for_most_of_a_trial_waits_for_counts_before_it_judges(hub_with):
    hub = hub_with()
    edge = collapsed(hub)
    run_until(hub, lambda: edge.cut, 30, edge)
    hub.run(1, edge)
    hub.now += 40
    hub.restart()
    hub.run(3)

    until_held(hub, edge)

    assert len(switches(hub)) == 1


def test_a_new_leader_carries_on_with_the_same_switch(tmp_path, postgres):
    config = Config(autopilot=AutopilotConfig(mode=AutopilotMode.ACT))
    with clocked_hub(tmp_path / "a", database=postgres.new_database(), config=config) as first:
        run_until(first, lambda: switches(first), 30, collapsed(first))
        with clocked_hub(tmp_path / "b", database=first.settings.database, config=config, now=first.now) as second:
            edge = collapsed(second)
            second.run(2, edge)
            assert not second.hub.leading
            first.hub.cluster.leave()

            until_held(second, edge)
            # The old leader has not noticed, and decides from what it last saw.
            for _ in range(6):
                first.now += 5
                first.hub.autopilot.tick()

            assert [(each["state"], each["revision"]) for each in switches(second)] == [("on", 2)]
            assert [each["action"] for each in second.get("/api/v1/audit")][:2] == ["switch_kept", "switch_set"]


def test_when_the_hub_dies_a_trial_and_a_held_switch_expire_by_themselves(hub_with):
    hub = hub_with(wait=10)
    edge = ModelEdge(hub, quota=30)

    def released_after(seconds):
        [rule] = Policy.from_document(hub.get("/api/v1/policy"), 0).rules
        return rule.released(seconds)

    run_until(hub, lambda: edge.cut, 60, edge)
    assert (released_after(0), released_after(91)) == (0.75, 1)
    until_held(hub, edge)
    assert (released_after(1700), released_after(1850)) == (0, 1)


def test_a_restart_at_any_stage_makes_no_second_switch(hub_with):
    hub = hub_with(wait=10)
    edge = ModelEdge(hub, quota=30)
    for share in (0.25, 1):
        run_until(hub, lambda share=share: edge.cut == share, 60, edge)
        hub.run(2, edge)
        hub.restart()
    until_held(hub, edge)
    hub.run(1, edge)
    hub.restart()

    run_until(hub, lambda: not edge.cut, 100, ModelEdge(hub))

    assert len(switches(hub)) == 1
    assert actions(hub) == ["tried", "widened", "kept", "released"]


def test_a_storm_that_nothing_would_enforce_a_switch_on_is_left_alone(hub_with):
    hub = hub_with()
    hub.run(35, collapsed(hub, **{sums.GUARDED: 0}))

    assert switches(hub) == []
    assert [note["text"] for note in notes(hub)] == [
        "The autopilot stood by, because nothing would enforce a switch here."
    ]


@pytest.mark.parametrize(("unmarked", "levels"), [(0, ["no-retries"]), (80, [])])
def test_a_client_loop_is_cut_only_if_the_gateway_can_tell_its_retries_and_is_never_shed(hub_with, unmarked, levels):
    hub, route = hub_with(), Route("prod", "", "gateway", "GET /sync", "editor-plugin")
    one_second = {
        sums.INBOUND: 100,
        sums.CLIENT_FAILURES: 90,
        sums.CLIENT_RETRIES: 80,
        sums.INFERRED_CLIENT_RETRIES: unmarked,
    }

    with hub.hub.senders.polling(Sender.new("gateway", "test", route.owner, mode="enforce"), ""):
        hub.run(35, lambda second: [Row(second, Source.LOG, route, CounterSet(dict(one_second)))])

    assert [each["level"] for each in switches(hub)] == levels
    assert levels or "it never sheds" in notes(hub)[0]["text"]
