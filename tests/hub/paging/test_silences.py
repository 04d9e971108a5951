"""What receivers and Prometheus hear while storms are silenced or acknowledged."""

from pathlib import Path

import pytest
import yaml

from stormwatch.detect.report import iso_time
from tests.support.clocked_hub import CHAT, clocked_hub, traffic
from tests.support.paging import CALM, CONTAINED, STORM, client_loop, receiver
from tests.support.prometheus import promtool

RULES = Path(__file__).parents[3] / "alerts" / "rules.yml"
WORKER = CHAT._replace(service="worker")
WORKER_STORM = traffic(WORKER, retries=40, errors=0.04)


@pytest.fixture
def hub(hub_with, upstream):
    return hub_with(receiver("webhook", upstream), receiver("pagerduty", upstream))


@pytest.fixture
def teams(hub_with, upstream):
    """A hub that pages chat and worker through a PagerDuty service each."""
    urls = {name: f"{upstream.url}/{name}" for name in ("chat", "worker")}
    return hub_with(*(receiver("pagerduty", upstream, name, url=url, services=[name]) for name, url in urls.items()))


def silence(hub, seconds=3600, scope=None, **more):
    return hub.post("/api/v1/silences", scope=scope or {"service": "chat"}, seconds=seconds, reason="Upgrade", **more)


def end(hub, made):
    return hub.post(f"/api/v1/silences/{made['id']}/end")


def sent(upstream, path):
    return [request.json for request in upstream.received if request.path == path]


def actions(upstream, path="/pagerduty"):
    return [event["event_action"] for event in sent(upstream, path)]


def outcomes(upstream):
    return [event["data"]["outcome"] or "paged" for event in sent(upstream, "/webhook")]


def firing(hub):
    return [sample.labels["service_name"] for sample in hub.samples("page_active") if sample.value]


def storm_of(hub, service):
    return next(storm for storm in hub.get("/api/v1/status")["storms"] if storm["service"] == service)


def test_a_silenced_storm_is_shown_sends_nothing_and_pages_when_the_silence_ends(hub, upstream):
    made = silence(hub, 60)
    storm = hub.storm()
    hub.restart()
    hub.run(47, STORM)

    assert (storm["silenced_by"], storm["severity"], storm["state"]) == (made["id"], "critical", "active")
    assert hub.get("/api/v1/status")["standing"]["look"] == "critical"
    assert hub.get("/api/v1/silences")[0]["storms"] == [storm["id"]]
    assert (upstream.received, firing(hub)) == ([], [])

    hub.run(1, STORM)

    assert (actions(upstream), outcomes(upstream), firing(hub)) == (["trigger"], ["paged"], ["chat"])
    assert storm_of(hub, "chat")["silenced_by"] is None


def test_a_storm_that_ends_within_its_silence_is_never_sent(hub, upstream):
    made = silence(hub)
    hub.storm()
    hub.calm_down()
    end(hub, made)
    hub.run(2, CALM)

    assert upstream.received == []
    assert (storm_of(hub, "chat")["state"], storm_of(hub, "chat")["silenced_by"]) == ("resolved", made["id"])


def test_a_storm_whose_data_stopped_during_its_silence_still_pages_afterwards(hub, upstream):
    made = silence(hub)
    hub.storm()
    hub.skim(300)
    end(hub, made)
    hub.run(1)

    assert (storm_of(hub, "chat")["state"], actions(upstream)) == ("unknown", ["trigger"])


@pytest.mark.parametrize("silent_for", [0, 300], ids=["data stops with the hub", "data stopped earlier"])
def test_a_storm_whose_data_stopped_pages_though_the_hub_was_down_when_its_silence_ended(hub, upstream, silent_for):
    silence(hub, 900)
    hub.storm()
    hub.skim(silent_for)
    hub.now += 1000
    hub.restart()
    hub.run(90)

    assert (storm_of(hub, "chat")["state"], actions(upstream), firing(hub)) == ("unknown", ["trigger"], ["chat"])


def test_a_silence_does_nothing_before_its_start(hub, upstream):
    silence(hub, starts_at=iso_time(hub.now + 20))

    assert hub.storm()["silenced_by"] is None
    assert firing(hub) == ["chat"]
    hub.run(8, STORM)
    assert firing(hub) == []


def test_a_page_that_went_out_is_resolved_when_its_storm_ends_and_not_before(hub, upstream):
    hub.storm()
    silence(hub)
    hub.run(25, STORM)
    assert (actions(upstream), outcomes(upstream)) == (["trigger"], ["paged"])

    hub.restart()
    hub.calm_down()

    assert (actions(upstream), outcomes(upstream)) == (["trigger", "resolve"], ["paged", "resolved"])


def test_a_page_that_outlasts_its_silence_rings_again_and_each_incident_is_resolved(hub, upstream):
    hub.storm()
    made = silence(hub)
    hub.run(2, STORM)
    end(hub, made)
    hub.run(2, STORM)
    hub.restart()
    hub.calm_down()

    first, withdrawn, second, resolved = (event["dedup_key"] for event in sent(upstream, "/pagerduty"))
    assert actions(upstream) == ["trigger", "resolve", "trigger", "resolve"]
    assert first == withdrawn != second == resolved
    assert outcomes(upstream) == ["paged", "paged", "resolved"]
    assert [event["data"]["update"] for event in sent(upstream, "/webhook")] == [0, 1, 1]


def test_alertmanager_is_not_kept_firing_during_a_silence(hub_with, upstream):
    hub = hub_with(receiver("alertmanager", upstream))
    hub.storm()
    silence(hub, 130)
    hub.skim(120, STORM)
    [opened], [withdrawn] = (request.json for request in upstream.received)
    hub.skim(10, STORM)
    [again] = upstream.received[2].json

    assert withdrawn["endsAt"] <= iso_time(hub.now - 120) < iso_time(hub.now) < again["endsAt"]
    assert "It is not over" in withdrawn["annotations"]["description"]
    assert opened["labels"] == withdrawn["labels"] == again["labels"]


def test_a_page_that_a_receiver_kept_refusing_waits_for_the_end_of_the_silence(hub_with, upstream):
    hub = hub_with(receiver("pagerduty", upstream))
    upstream.script = lambda request: 503
    hub.storm()
    made = silence(hub)
    upstream.script = lambda request: 202
    upstream.received.clear()
    hub.skim(40, STORM)
    assert upstream.received == []

    end(hub, made)
    hub.run(1, STORM)

    assert actions(upstream) == ["trigger"]


@pytest.mark.parametrize(("quiet", "other"), [("chat", "worker"), ("worker", "chat")])
def test_an_incident_that_is_partly_silenced_pages_for_the_rest(teams, upstream, quiet, other):
    made = silence(teams, scope={"service": quiet})
    teams.run(15, STORM, WORKER_STORM)

    assert storm_of(teams, "chat")["incident_id"] == storm_of(teams, "worker")["incident_id"]
    assert (actions(upstream, f"/{quiet}"), actions(upstream, f"/{other}"), firing(teams)) == ([], ["trigger"], [other])

    end(teams, made)
    teams.run(1, STORM, WORKER_STORM)
    assert actions(upstream, f"/{quiet}") == ["trigger"]


def test_a_storm_that_joins_a_silenced_page_is_paged_under_its_own_name(teams, upstream):
    teams.storm()
    silence(teams)
    teams.run(15, STORM, WORKER_STORM)

    assert storm_of(teams, "chat")["incident_id"] == storm_of(teams, "worker")["incident_id"]
    assert (actions(upstream, "/chat"), firing(teams)) == (["trigger"], ["worker"])
    assert sent(upstream, "/worker")[-1]["payload"]["source"] == "worker"

    teams.skim(340, CALM, traffic(WORKER))
    assert actions(upstream, "/chat") == ["trigger", "resolve"]
    assert actions(upstream, "/worker")[-1] == "resolve"


@pytest.mark.parametrize(
    ("scope", "silenced"),
    [
        ({"target": "API.example.com"}, {"chat"}),
        ({"environment": "prod"}, {"chat", "gateway"}),
        ({"route": "GET /sync"}, {"gateway"}),
        ({"client": "another-client"}, set()),
        ({"service": "chat", "model": "claude"}, set()),
    ],
)
def test_a_silence_covers_only_the_storms_that_lie_wholly_inside_it(hub, scope, silenced):
    silence(hub, scope=scope)
    hub.run(20, STORM, client_loop)

    assert set(firing(hub)) == {"chat", "gateway"} - silenced


def test_the_expiry_of_a_switch_on_a_silenced_storm_pages_only_after_the_silence(hub, upstream):
    made = silence(hub)
    hub.storm()
    hub.flip(seconds=30)
    hub.run(23, CONTAINED)
    assert (upstream.received, hub.value("switch_silenced"), hub.value("service_silenced")) == ([], 1, 1)

    end(hub, made)
    hub.run(1, CONTAINED)

    alerts = {event["payload"]["class"] for event in sent(upstream, "/pagerduty")}
    assert alerts == {"StormwatchAmplification", "StormwatchSwitchExpiring"}
    assert (hub.value("switch_silenced"), hub.value("service_silenced")) == (None, None)


def test_the_prometheus_rules_follow_a_silence(hub, tmp_path):
    scrapes = []

    def scrape():
        hub.run(1, STORM)
        scrapes.append({(each.name, *sorted(each.labels.items())): each.value for each in hub.samples("page_active")})

    made = silence(hub)
    hub.storm()
    for step in (lambda: None, lambda: end(hub, made), lambda: silence(hub, 2), lambda: None):
        step()
        scrape()

    def series(name, *labels):
        values = " ".join(str(each.get((name, *labels), "_")) for each in scrapes)
        return {"series": name + "{" + ",".join(f'{key}="{value}"' for key, value in labels) + "}", "values": values}

    test = {
        "interval": "1m",
        "input_series": [series(*key) for key in set().union(*scrapes)],
        "promql_expr_test": [
            {
                "expr": 'count(ALERTS{severity="critical"}) or vector(0)',
                "eval_time": f"{minute}m",
                "exp_samples": [{"labels": "{}", "value": count}],
            }
            for minute, count in enumerate((0, 1, 0, 1))
        ],
    }
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": [test]}))
    promtool("test", "rules", tmp_path / "test.yml")


def test_an_acknowledgement_is_kept_and_goes_to_pagerduty_once(hub, upstream):
    storm = hub.storm()
    answer = hub.post(f"/api/v1/storms/{storm['id']}/ack", note="Calling them")
    hub.restart()
    hub.run(2, STORM)
    hub.restart()
    hub.calm_down()

    assert actions(upstream) == ["trigger", "acknowledge", "resolve"]
    assert len({event["dedup_key"] for event in sent(upstream, "/pagerduty")}) == 1
    assert outcomes(upstream) == ["paged", "resolved"]
    entry, ended = hub.get("/api/v1/audit")[0], storm_of(hub, "chat")
    assert (entry["action"], entry["subject"], entry["reason"]) == ("storm_acknowledged", storm["id"], "Calling them")
    assert answer["acknowledged_by"] == ended["acknowledged_by"] == entry["actor"]
    assert hub.api.post(f"/api/v1/storms/{storm['id']}/ack").status_code == 409


def test_an_acknowledgement_that_pagerduty_refuses_is_sent_again(hub_with, upstream):
    hub = hub_with(receiver("pagerduty", upstream))
    hub.post(f"/api/v1/storms/{hub.storm()['id']}/ack")
    upstream.script = lambda request: 503
    hub.run(1, STORM)
    upstream.script = lambda request: 202
    hub.skim(40, STORM)

    assert actions(upstream) == ["trigger", "acknowledge", "acknowledge"]
    assert hub.get("/api/v1/status")["receivers"] == [{"name": "pagerduty", "error": None}]


def test_an_acknowledgement_never_stops_a_page_that_went_out_after_it(teams, upstream):
    teams.post(f"/api/v1/storms/{teams.storm()['id']}/ack")
    teams.run(15, STORM, WORKER_STORM)

    assert storm_of(teams, "worker")["acknowledged_by"] == storm_of(teams, "chat")["acknowledged_by"] is not None
    assert "acknowledge" in actions(upstream, "/chat")
    assert set(actions(upstream, "/worker")) == {"trigger"}


def test_one_teams_acknowledgement_leaves_the_other_teams_page_ringing(teams, upstream):
    token = teams.post("/api/v1/tokens", name="ana", role="operator", services=["chat"])["token"]
    teams.run(15, STORM, WORKER_STORM)

    replies = [
        teams.client(token).post(f"/api/v1/storms/{storm_of(teams, name)['id']}/ack") for name in ("worker", "chat")
    ]
    teams.run(1, STORM, WORKER_STORM)

    assert [reply.status_code for reply in replies] == [403, 200]
    assert [storm_of(teams, name)["acknowledged_by"] for name in ("worker", "chat")] == [None, "ana"]
    assert (actions(upstream, "/worker")[-1], actions(upstream, "/chat")[-1]) == ("trigger", "acknowledge")


def test_hubs_share_silences_and_acknowledgements(tmp_path, postgres):
    with (
        clocked_hub(tmp_path / "a", database=postgres.new_database()) as leader,
        clocked_hub(tmp_path / "b", database=leader.settings.database) as other,
    ):
        made = silence(other)
        leader.hub.reload()
        leader.run(12, STORM)
        other.now = leader.now - 1
        other.run(1)
        other.post(f"/api/v1/storms/{storm_of(other, 'chat')['id']}/ack")
        leader.hub.reload()

        assert leader.hub.pager.outbox.pages == {}
        for storm in (storm_of(leader, "chat"), storm_of(other, "chat")):
            assert (storm["silenced_by"], storm["acknowledged_by"]) == (made["id"], made["actor"])

        end(other, made)
        leader.hub.reload()
        leader.run(1, STORM)
        assert len(leader.hub.pager.outbox.pages) == 1
