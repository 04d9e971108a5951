"""People come first: the autopilot keeps to its config, gives way to them, and tells them what it did."""

import json
import logging

import pytest

from stormwatch.core.storms import DRILL_SITE
from stormwatch.hub.autopilot import engaging
from stormwatch.hub.config.file import ConfigError, load_config
from stormwatch.hub.store import schema
from tests.support.autopilot import ModelEdge, actions, collapsed, notes, run_until, switches, until_held
from tests.support.clocked_hub import CHAT, clocked_hub
from tests.support.paging import ORDERS, receiver, write_config
from tests.support.upstream import running_upstream

BILLING = CHAT._replace(service="billing")


def own(hub):
    return [each for each in switches(hub) if each["actor"] == "autopilot"]


def storm_id(hub):
    return hub.get("/api/v1/storms")[0]["id"]


def test_by_default_it_changes_nothing_and_notes_once_what_it_would_have_done(tmp_path):
    with clocked_hub(tmp_path) as hub:
        edge = ModelEdge(hub, quota=30)
        hub.run(115, edge)
        assert notes(hub) == []
        hub.run(15, edge)
        hub.run(15, collapsed(hub))
        hub.restart()
        hub.run(5, collapsed(hub))

        assert actions(hub) == ["would_try", "would_cut"]
        assert switches(hub) == []
        assert [each for each in hub.get("/api/v1/audit") if each["actor"] == "autopilot"] == []
        for path in (f"/storms/{storm_id(hub)}", f"/storms/{storm_id(hub)}/summary.md"):
            assert "would have set no-retries on 25% of the calls of chat" in hub.api.get(path).text


def test_off_notes_nothing(hub_with):
    hub = hub_with(mode="off")
    hub.run(30, collapsed(hub))

    assert (notes(hub), switches(hub)) == ([], [])


def test_a_calm_hub_does_not_even_gather_the_situation_and_a_fault_does_not_stop_the_tick(
    hub_with, monkeypatch, caplog
):
    hub = hub_with()
    monkeypatch.setattr(engaging, "within_cap", None)
    hub.run(5, ModelEdge(hub))
    assert not hub.get("/api/v1/autopilot")["failed"]

    hub.run(15, collapsed(hub))

    assert hub.hub.ticked_at == hub.now
    assert hub.hub.pager.outbox.pages
    assert "It has failed" in hub.api.get("/").text
    assert len([each for each in caplog.records if each.levelno >= logging.ERROR]) == 1


def test_rules_set_the_mode_and_level_and_a_switch_never_reaches_past_them(hub_with):
    rules = """
        [[autopilot.rules]]
        service = "bill*"
        mode = "shadow"
        [[autopilot.rules]]
        environment = "prod"
        target = "api.example.com"
        mode = "act"
        highest_level = "tight"
    """
    hub = hub_with(rules, mode="off")
    hub.run(35, *(collapsed(hub, edge) for edge in (CHAT, BILLING, ORDERS)))

    assert [(each["scope"]["service"], each["level"]) for each in switches(hub)] == [("chat", "tight")]
    assert [note["text"] for note in notes(hub) if "orders" in note["text"]] == []
    assert [note["action"] for note in notes(hub) if "billing" in note["text"]] == ["would_cut"]


def test_the_config_cannot_let_it_shed(tmp_path):
    with pytest.raises(ConfigError, match=r"highest_level.*no-retries"):
        load_config(write_config(tmp_path, '[autopilot]\nhighest_level = "shed"'))


def test_it_has_no_more_switches_than_its_cap(hub_with):
    hub = hub_with("max_switches = 2")
    hub.run(
        20, *(collapsed(hub, CHAT._replace(service=name, target=f"{name}:80")) for name in ("a1", "b1", "c1", "d1"))
    )

    assert len(switches(hub)) == 2
    assert "max_switches" in " ".join(note["text"] for note in notes(hub))


def test_in_a_drill_it_reaches_only_the_drill(hub_with):
    hub = hub_with()
    real, drill = ModelEdge(hub), collapsed(hub, CHAT._replace(site=DRILL_SITE))
    until_held(hub, real, drill)

    assert (real.cut, drill.cut) == (0, 1)


def test_it_leaves_a_silenced_storm_alone_beside_one_on_the_same_target(hub_with):
    hub = hub_with()
    silence = hub.post("/api/v1/silences", scope={"service": "billing"}, seconds=600, reason="maintenance")
    chat, billing = collapsed(hub), collapsed(hub, BILLING)
    hub.run(40, chat, billing)
    assert (chat.cut, billing.cut) == (1, 0)

    hub.hub.silences.end(silence["id"], "ana", "")
    run_until(hub, lambda: billing.cut, 10, chat, billing)


def test_an_acknowledgement_ends_a_small_trial_and_holds_it_for_30_minutes(hub_with):
    hub = hub_with(wait=10)
    edge = ModelEdge(hub, quota=30)
    run_until(hub, lambda: edge.cut, 60, edge)

    hub.post(f"/api/v1/storms/{storm_id(hub)}/ack")
    edge = collapsed(hub)
    hub.run(20, edge)
    hub.now += 1760
    hub.run(15, edge)
    assert (actions(hub), edge.cut) == (["tried", "undone", "stood_by"], 0)

    run_until(hub, lambda: edge.cut, 10, edge)


@pytest.mark.parametrize("action", ["acknowledge", "switch", "overrule"])
def test_an_operator_with_a_scope_holds_it_back_only_from_their_own_services(hub_with, action):
    hub = hub_with()
    team = hub.client(hub.post("/api/v1/tokens", name="chat", role="operator", services=["chat"])["token"])
    chat, billing = collapsed(hub), collapsed(hub, BILLING)
    if action == "overrule":
        run_until(hub, lambda: chat.cut, 30, chat)
        team.post(f"/api/v1/switches/{own(hub)[0]['id']}/release", json={"now": True}).raise_for_status()
    else:
        mild = [ModelEdge(hub, edge, quota=30) for edge in (CHAT, BILLING)]
        run_until(hub, lambda: len(hub.get("/api/v1/storms")) == 2, 30, *mild)
        switch = {"level": "tight", "scope": {"service": "chat"}, "reason": "test"}
        [theirs] = (storm["id"] for storm in hub.get("/api/v1/storms") if storm["service"] == "chat")
        path, body = ("switches", switch) if action == "switch" else (f"storms/{theirs}/ack", {})
        team.post(f"/api/v1/{path}", json=body).raise_for_status()

    run_until(hub, lambda: billing.cut, 40, chat, billing)
    hub.run(5, chat, billing)

    assert [each["scope"]["service"] for each in own(hub) if each["state"] == "on"] == ["billing"]


def test_it_never_touches_a_persons_switch_and_waits_again_after_its_release(hub_with):
    hub = hub_with()
    edge = collapsed(hub)
    theirs = hub.flip(scope={"service": "chat"})
    hub.run(20, edge)
    hub.post(f"/api/v1/switches/{theirs['id']}/release", now=True)
    hub.run(18, edge)
    assert (own(hub), hub.switch(theirs)["revision"]) == ([], 2)

    run_until(hub, lambda: edge.cut, 10, edge)


@pytest.mark.parametrize("at_once", [True, False])
def test_when_a_person_undoes_its_switch_it_leaves_the_incident_alone_even_after_a_restart(hub_with, at_once):
    hub = hub_with(wait=5)
    edge = ModelEdge(hub, quota=30)
    run_until(hub, lambda: edge.cut, 60, edge)

    hub.post(f"/api/v1/switches/{own(hub)[0]['id']}/release", now=at_once)
    assert edge.cut == 0
    hub.restart()
    hub.run(30, collapsed(hub))

    assert [each["state"] for each in switches(hub)] == ["ended"]
    assert "undid its switch, so it leaves this incident alone" in notes(hub)[-1]["text"]


def test_a_person_who_extends_its_trial_gets_a_whole_switch_of_their_own(hub_with):
    hub = hub_with(wait=5)
    edge = ModelEdge(hub, failing=0.6)
    run_until(hub, lambda: edge.cut, 60, edge)

    extended = hub.post(f"/api/v1/switches/{own(hub)[0]['id']}/extend", seconds=600)
    hub.run(40, edge)

    assert (edge.cut, hub.switch(extended)["revision"]) == (1, extended["revision"])


def test_a_person_who_sets_the_same_switch_takes_over_so_that_undoing_theirs_is_enough(hub_with):
    hub = hub_with()
    edge = collapsed(hub)
    until_held(hub, edge)

    theirs = hub.flip(scope=own(hub)[0]["scope"])
    hub.run(1, edge)

    assert [each["id"] for each in hub.get("/api/v1/switches")] == [theirs["id"]] != [own(hub)[0]["id"]]


@pytest.mark.parametrize(
    ("mode", "quota", "silenced", "replaced"),
    [("act", 32, False, 1), ("act", None, False, 0), ("act", 32, True, 0), ("shadow", 32, False, 0)],
)
def test_a_persons_switch_that_expires_while_the_target_fails_is_replaced(hub_with, mode, quota, silenced, replaced):
    hub = hub_with(mode=mode, wait=120)
    hub.flip("shed", share=0.1, scope={}, seconds=20)  # It was set beforehand, so no storm ever begins.
    if silenced:
        hub.post("/api/v1/silences", scope={"service": "chat"}, seconds=600, reason="maintenance")
    edge, other = ModelEdge(hub, quota=quota, refusal_cost=0.25), ModelEdge(hub, ORDERS._replace(environment="prod"))

    hub.run(22, edge, other)
    assert (edge.cut == 1, other.cut) == (replaced, 0.9)
    hub.run(10, edge, other)

    assert [(each["level"], each["scope"]["service"]) for each in own(hub)] == [("no-retries", "chat")] * replaced


def test_a_pause_needs_an_operator_with_no_scope_and_lasts_until_it_is_resumed(hub_with):
    hub = hub_with(wait=5)
    edge = ModelEdge(hub, quota=30)
    run_until(hub, lambda: edge.cut, 60, edge)
    scoped = hub.post("/api/v1/tokens", name="team", role="operator", services=["chat"])
    for client, status in ((hub.anonymous, 401), (hub.client(scoped["token"]), 403)):
        assert client.post("/api/v1/autopilot/pause", json={}).status_code == status
        assert "Pause the autopilot" not in client.get("/").text
    assert "Pause the autopilot" in hub.api.get("/").text

    for _ in range(2):
        assert hub.post("/api/v1/autopilot/pause", reason="a load test")["paused"]["reason"] == "a load test"
    hub.restart()
    edge = collapsed(hub)
    hub.run(25, edge)
    assert edge.cut == 0
    assert hub.api.get("/audit").text.count("Paused the autopilot") == 1

    assert hub.post("/api/v1/autopilot/resume")["paused"] is None
    run_until(hub, lambda: edge.cut, 5, edge)


def test_no_token_can_pass_for_it(hub_with):
    hub = hub_with()
    assert hub.api.post("/api/v1/tokens", json={"name": "AutoPilot", "role": "operator"}).status_code == 400
    secret = hub.post("/api/v1/tokens", name="old", role="operator")["token"]
    with hub.hub.database.writing() as connection:
        connection.execute(schema.tokens.update().where(schema.tokens.c.name == "old").values(name="autopilot"))
    hub.restart()

    made = hub.client(secret).post("/api/v1/switches", json={"level": "tight", "reason": "test"}).json()

    assert made["actor"] == "autopilot (token)"


def test_the_page_goes_out_and_each_action_is_told_with_its_figures(hub_with):
    with running_upstream() as server:
        hub = hub_with(receivers=receiver("webhook", server))
        edge = collapsed(hub)
        hub.run(50, edge)
        sent = [json.dumps(request.json, ensure_ascii=False) for request in server.received]

    kept = "of first attempts failed (100% before), 28% of calls got no answer (100% before)"
    assert "autopilot set" not in sent[0]
    assert "The edge has collapsed" in sent[-1]
    entries = [each for each in hub.get("/api/v1/audit") if each["actor"] == "autopilot"]
    assert [each["action"] for each in entries] == ["switch_kept", "switch_set"]
    pages = [hub.api.get(f"/storms/{storm_id(hub)}{end}").text for end in ("", "/summary.md")]
    for text in (sent[-1], entries[0]["reason"], *pages):
        assert kept in text
