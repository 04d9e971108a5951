"""What each kind of receiver is sent, and its part of the config."""

import html
import re
import time

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from stormwatch.core.keys import Edge
from stormwatch.hub.config.file import ConfigError, load_config
from tests.support.paging import HUB_URL, ROUTING_KEY, SLACK_PATH, STORM, WEBHOOK_SECRET, receiver, write_config
from tests.support.stacked import stacked

SUMMARY = "chat → api.example.com:443 (gpt-4o) in prod: 3.0× load from retries; errors still 0.2%"


def test_pagerduty_gets_a_trigger_and_a_resolve_under_one_key(hub_with, upstream):
    hub = hub_with(receiver("pagerduty", upstream), '[labels.chat]\nteam = "assistants"')
    storm = hub.storm()
    hub.calm_down()

    trigger, resolve = (request.json for request in upstream.received)
    key = f"stormwatch-{storm['incident_id']}"
    assert resolve == {"routing_key": ROUTING_KEY, "event_action": "resolve", "dedup_key": key}
    assert (trigger["routing_key"], trigger["event_action"], trigger["dedup_key"]) == (ROUTING_KEY, "trigger", key)
    payload = trigger["payload"]
    assert (payload["summary"], payload["source"], payload["severity"]) == (SUMMARY, "chat", "critical")
    assert payload["custom_details"]["team"] == "assistants"
    assert trigger["links"][0]["href"] == f"{HUB_URL}/storms/{storm['id']}"


def test_a_webhook_passes_the_specifications_own_verifier_at_every_try(hub_with, upstream):
    hub = hub_with(receiver("webhook", upstream))
    hub.now = int(time.time())
    upstream.script = lambda request: 500 if len(upstream.received) == 1 else 204
    hub.storm()

    first, second = upstream.received
    assert first.headers["webhook-id"] == second.headers["webhook-id"]
    assert first.headers["webhook-timestamp"] < second.headers["webhook-timestamp"]
    for request in upstream.received:
        event = Webhook(WEBHOOK_SECRET).verify(request.body, request.headers)
        assert (event["type"], event["data"]["summary"]) == ("page.triggered", SUMMARY)
    with pytest.raises(WebhookVerificationError):
        Webhook(WEBHOOK_SECRET).verify(first.body.replace(b"chat", b"chap"), first.headers)


def test_alertmanager_is_reminded_each_minute_with_the_same_labels(hub_with, upstream):
    hub = hub_with(receiver("alertmanager", upstream, url=f"{upstream.url}/prefix/"))
    hub.storm()
    hub.skim(130, STORM)

    alerts = [request.json[0] for request in upstream.received]
    assert [request.path for request in upstream.received] == ["/prefix/api/v2/alerts"] * 3
    assert all(alert | {"endsAt": ""} == alerts[0] | {"endsAt": ""} for alert in alerts)
    assert alerts[0]["startsAt"] < alerts[0]["endsAt"] < alerts[1]["endsAt"] < alerts[2]["endsAt"]


def test_names_stay_text_in_slack(hub_with, upstream):
    hub = hub_with(receiver("slack", upstream))
    storm = hub.storm(Edge("prod", "", "<!channel> *a* &lt;", "<https://example.com|b>", "@here :fire:"))

    [request] = upstream.received
    message = request.json
    assert request.path == SLACK_PATH
    assert message["mrkdwn"] is False
    assert not re.search("[<>]", message["text"])
    assert html.unescape(message["text"]).startswith("Critical: <!channel> *a* &lt; → <https://example.com|b> (@here")
    title, detail, links = message["blocks"]
    assert title["text"] == {"type": "plain_text", "text": message["text"], "emoji": False}
    assert detail["elements"][0]["type"] == "plain_text"
    assert re.findall(r"<(.*?)\|", links["text"]["text"]) == [
        f"{HUB_URL}/storms/{storm['id']}",
        f"{HUB_URL}/runbooks/StormwatchAmplification",
    ]


def test_a_slack_page_is_a_headline_three_short_lines_and_a_link(hub_with, upstream):
    hub = hub_with(receiver("slack", upstream))
    hub.run(12, *stacked(calls=100))

    _headline, detail, _links = upstream.received[-1].json["blocks"]

    assert detail["elements"][0]["text"].splitlines() == [
        "It began at 14:13:20 UTC, and shows in 3 places.",
        "Likely origin: db:5432, where failures reached 90% of requests.",
        "Try first: “Stop retries” on gateway → orders:80.",
    ]


def test_the_longest_names_fit_each_limit_and_leave_the_figures(hub_with, upstream):
    hub = hub_with(receiver("slack", upstream), receiver("pagerduty", upstream))
    hub.storm(Edge(*["&" * 256] * 5))

    slack, pagerduty = (request.json for request in upstream.received)
    for text, limit in ((slack["blocks"][0]["text"]["text"], 3000), (pagerduty["payload"]["summary"], 1024)):
        assert len(text) <= limit
        assert text.endswith("3.0× load from retries; errors still 0.2%")


def test_a_secret_may_be_in_the_environment_or_a_file(hub_with, upstream, tmp_path, monkeypatch):
    monkeypatch.setenv("PAGERDUTY_URL", f"{upstream.url}/from-the-environment")
    (tmp_path / "key").write_text(f"{ROUTING_KEY}\r\n", encoding="utf-8-sig")
    hub = hub_with(
        '[[receivers]]\nname = "on-call"\nkind = "pagerduty"',
        'url = { env = "PAGERDUTY_URL" }\nrouting_key = { file = "key" }',
    )
    hub.storm()

    [request] = upstream.received
    assert (request.path, request.json["routing_key"]) == ("/from-the-environment", ROUTING_KEY)


def test_reading_the_config_needs_no_secret(tmp_path):
    """`analyze` and `tail` take the same file."""
    path = write_config(tmp_path, '[[receivers]]\nname = "a"\nkind = "slack"\nurl = { env = "NOT_SET" }')

    assert [each.name for each in load_config(path).receivers] == ["a"]


SLACK = '[[receivers]]\nname = "a"\nkind = "slack"\n'
LOOPBACK = 'url = "http://127.0.0.1:1/hush"\n'


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        (SLACK, "receivers[0].url is missing"),
        (SLACK + 'url = "hooks/hush"', "receiver 'a' cannot be used: its url must be an http"),
        (SLACK + 'url = "http://127.0.0.1:hush/"', "its url must be an http"),
        (SLACK + 'url = " "', "its url is empty"),
        (SLACK + 'url = { env = "hush" }', "its url names an environment variable that is not set"),
        (SLACK + 'url = { file = "hush" }', "its url names a file that cannot be read: No such file"),
        (SLACK + 'url = ["hush"]', "a secret must be text, { env"),
        (SLACK + LOOPBACK + "services = []", "services must not be empty"),
        (SLACK + LOOPBACK + 'severities = ["page"]', "severities[0] cannot be 'page'"),
        (SLACK + LOOPBACK + 'service = ["chat"]', "Did you mean services?"),
        ((SLACK + LOOPBACK) * 2, "two receivers have the same name"),
        (SLACK.replace('"a"', '"on call"') + LOOPBACK, "a receiver's name must be"),
        (SLACK.replace("slack", "email") + LOOPBACK, "kind cannot be 'email'"),
        (SLACK.replace("slack", "pagerduty") + LOOPBACK + 'routing_key = "hush"', "must be the 32 characters"),
        (SLACK.replace("slack", "webhook") + LOOPBACK + 'secret = "hush"', "must be whsec_"),
        ('[labels.chat]\n"on.call" = "a"', "the label 'on.call' must be letters"),
        ('[labels.chat]\nseverity = "a"', "the label 'severity' is taken"),
        ('[labels.chat]\nnamespace = "a"', "the label 'namespace' is taken"),
    ],
)
def test_a_bad_config_stops_the_hub_with_the_cause_and_without_the_secret(hub_with, config, complaint):
    with pytest.raises(ConfigError, match=re.escape(complaint)) as refusal:
        hub_with(config)

    assert "hush" not in str(refusal.value)
