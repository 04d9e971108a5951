"""The API for planned maintenance: silences, and switches that start later."""

import pytest

from stormwatch.detect.report import iso_time
from tests.support.clocked_hub import START, clocked_hub, traffic

SILENCE = {"scope": {"service": "chat"}, "seconds": 60, "reason": "Upgrade"}


def schedule(hub, wait=100, **more):
    return hub.flip(starts_at=iso_time(hub.now + wait), **{"seconds": 600} | more)


def policy(hub):
    return hub.get("/api/v1/policy")["switches"]


def audited(hub):
    return [entry["action"] for entry in reversed(hub.get("/api/v1/audit")) if not entry["action"].startswith("token")]


def test_a_silence_is_listed_until_it_ends_and_audited(hub):
    times = {"starts_at": "2026-09-21T17:00:00+02:00", "ends_at": "2026-09-21T16:00:00Z", "seconds": None}
    made, repeated = (hub.post("/api/v1/silences", **SILENCE | times) for _ in range(2))
    hub.restart()

    assert hub.get("/api/v1/silences") == [made] == [repeated]
    assert (made["state"], made["starts_at"], made["seconds_left"]) == ("pending", "2026-09-21T15:00:00Z", 3600)
    assert "misspelt" in made["warnings"][0]

    ended = hub.api.delete(f"/api/v1/silences/{made['id']}").json()
    assert hub.post(f"/api/v1/silences/{made['id']}/end") == ended
    assert (ended["state"], ended["ended_by"]) == ("ended", made["actor"])
    assert (hub.get("/api/v1/silences"), hub.get("/api/v1/silences", ended=True)) == ([], [ended])
    assert audited(hub) == ["silence_added", "silence_ended"]
    assert f"Added the silence {made['id']}" in hub.api.get("/audit?topic=silence").text


@pytest.mark.parametrize("path", ["silences", "switches"])
def test_bad_requests_are_refused_with_their_cause(hub, path):
    faults = [
        ({"starts_at": "2026-09-22T10:00"}, "with its zone"),
        ({"starts_at": "tonight"}, "with its zone"),
        ({"starts_at": iso_time(START - 600)}, "has passed"),
        ({"starts_at": "9999-12-31T23:59-12:00"}, "90 days"),
        ({"seconds": 0}, "lasts from"),
        ({"seconds": 1e12}, "lasts from"),
        ({"reason": " "}, "needs a reason"),
        ({"scope": {"servce": "chat"}}, "no 'servce'"),
        ({"scope": {"service": "chat*"}}, "exact name"),
        ({"start": "now"}, "unknown field"),
    ]
    for fault, cause in faults:
        level = {"level": "tight"} if path == "switches" else {}
        reply = hub.api.post(f"/api/v1/{path}", json=SILENCE | level | fault)
        assert (reply.status_code, cause in reply.json()["error"]) == (400, True), reply.text
    assert audited(hub) == []


def test_only_an_operator_of_the_scope_may_add_or_end_a_silence(hub):
    viewer, ana = (
        hub.client(hub.post("/api/v1/tokens", **asked)["token"])
        for asked in ({"name": "vi", "role": "viewer"}, {"name": "ana", "role": "operator", "services": ["chat"]})
    )
    wide = hub.post("/api/v1/silences", **SILENCE | {"scope": {}})

    assert [each.post("/api/v1/silences", json=SILENCE).status_code for each in (hub.anonymous, viewer)] == [401, 403]
    assert ana.post("/api/v1/silences", json=SILENCE | {"scope": {"target": "db"}}).status_code == 403
    assert ana.post(f"/api/v1/silences/{wide['id']}/end").status_code == 403
    own = ana.post("/api/v1/silences", json=SILENCE).json()
    assert ana.post("/api/v1/silences/unknown/end").status_code == 404
    page = ana.get("/maintenance").text
    assert (f'id="end-{own["id"]}"' in page, f'id="end-{wide["id"]}"' in page) == (True, False)
    assert 'id="silence-form"' not in viewer.get("/maintenance").text


def test_every_page_says_who_has_a_storm_and_what_is_silenced(hub):
    hub.run(12, traffic(retries=40))
    [storm] = hub.get("/api/v1/storms")
    actor = hub.post(f"/api/v1/storms/{storm['id']}/ack", note="<b>On it")["acknowledged_by"]
    hub.post("/api/v1/silences", **SILENCE)

    for path in ("/", "/history", "/audit", "/sources", "/connect", "/maintenance", f"/storms/{storm['id']}"):
        page = hub.api.get(path).text
        assert (path, page.count(f"{actor} acknowledged it at"), "<b>" in page) == (path, 1, False)
        assert "ilenced" in page
        assert not any(words in page for words in ("No retry storm", "It is over", "Paged through"))
    summary = hub.api.get(f"/storms/{storm['id']}/summary.md").text
    assert "acknowledged the storm: " in summary
    assert "A silence began for service chat." in summary


def test_a_scheduled_switch_is_in_no_policy_until_it_starts_on_time_across_a_restart(hub):
    switch, repeated = schedule(hub), schedule(hub)
    hub.restart()
    hub.now += 88
    hub.run(11, traffic(retries=40))

    waiting = hub.switch(switch)
    assert (waiting["state"], waiting["enforcers"], waiting["starts_in_seconds"]) == ("scheduled", None, 1)
    assert (repeated["id"], policy(hub)) == (switch["id"], [])
    assert "stormwatch_switch_active{" not in hub.api.get("/metrics").text
    for path in ("/", "/maintenance", f"/storms/{hub.get('/api/v1/storms')[0]['id']}"):
        page = hub.api.get(path).text
        assert ("Not on yet" in page, "Enforced" in page, "Kill switches on" in page) == (True, False, False)

    hub.run(1, traffic(retries=40))
    hub.hub.finish_writes()

    started = hub.switch(switch)
    assert [rule["id"] for rule in policy(hub)] == [switch["id"]]
    assert (started["state"], started["starts_at"], started["seconds_left"]) == ("on", switch["starts_at"], 600)
    assert started["before"]["amplification"] == 3
    assert audited(hub) == ["switch_scheduled", "switch_started"]


@pytest.mark.parametrize(("down_for", "state", "left"), [(399, "on", 300), (799, "ended", 0)])
def test_a_switch_whose_start_passed_while_the_hub_was_down_keeps_its_end(hub, down_for, state, left):
    switch = schedule(hub)
    hub.now += down_for
    hub.restart()
    hub.run(1)
    hub.hub.finish_writes()

    assert (hub.switch(switch)["state"], hub.switch(switch)["seconds_left"]) == (state, left)
    assert len(policy(hub)) == (state == "on")


def test_a_scheduled_switch_can_be_extended_and_cancelled_without_starting(hub):
    switch = schedule(hub)
    extended = hub.post(f"/api/v1/switches/{switch['id']}/extend", seconds=60)
    assert (extended["state"], extended["seconds_left"], policy(hub)) == ("scheduled", 660, [])

    assert hub.post(f"/api/v1/switches/{switch['id']}/release")["state"] == "ended"
    hub.now += 100
    hub.run(1)
    hub.hub.finish_writes()

    assert (policy(hub), audited(hub)) == ([], ["switch_scheduled", "switch_extended", "switch_cancelled"])


def test_a_switch_for_now_is_not_held_up_by_the_same_one_for_later(hub):
    later, now = schedule(hub), hub.flip()

    assert [rule["id"] for rule in policy(hub)] == [now["id"]] != [later["id"]]
    assert {each["state"] for each in hub.get("/api/v1/switches")} == {"scheduled", "on"}


def test_only_the_leader_starts_a_switch_that_another_hub_scheduled(tmp_path, postgres):
    with (
        clocked_hub(tmp_path / "a", database=postgres.new_database()) as leader,
        clocked_hub(tmp_path / "b", database=leader.settings.database) as other,
    ):
        schedule(other, wait=1)
        for hub in (other, leader, other):
            hub.hub.reload()
            hub.run(1)

        assert policy(other)[0]["id"] == policy(leader)[0]["id"]
        assert audited(other) == ["switch_scheduled", "switch_started"]


def test_a_start_that_is_weeks_away_is_given_in_days(hub):
    starts_at = iso_time(hub.now + 31 * 86_400 + 18 * 3600)
    hub.post("/api/v1/silences", scope={"service": "chat"}, seconds=7200, reason="Upgrade", starts_at=starts_at)

    assert "It starts in 31 days 18 h" in hub.api.get("/maintenance").text
