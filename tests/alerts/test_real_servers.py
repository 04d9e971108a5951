"""A storm through the hub, Prometheus and Alertmanager, and every dashboard query on that Prometheus."""

import re
import time

import pytest

from stormwatch.cli.export import export
from stormwatch.core.keys import Edge
from tests.support.dashboards import DASHBOARDS, filled, panels, variables
from tests.support.ops_stack import WINDOW_SECONDS, played_story, running_receivers, shipped_alertmanager
from tests.support.paging import HUB_URL, SLACK_PATH, paging_hub, receiver
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

GPT, CLAUDE = "chat → api.example.com:443 gpt-4o prod", "chat → backup:443 claude prod"
STAGING, DB = "chat → api.example.com:443 gpt-4o staging", "search → db:5432 prod eu"
ALL = (GPT, CLAUDE, STAGING, DB)


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    with played_story(tmp_path_factory.mktemp("stack")) as story:
        yield story


def test_a_storm_pages_while_errors_are_green_and_resolves_once_across_a_restart(story):
    assert story.told_when_calm == []
    assert [event["event_action"] for event in story.told_before_the_end] == ["trigger"]

    trigger, resolve = story.received("/pagerduty")
    assert (resolve["event_action"], resolve["dedup_key"]) == ("resolve", trigger["dedup_key"])
    assert trigger["payload"]["severity"] == "critical"
    assert re.fullmatch(
        r"chat → .* in prod: \d\.\d+× load from retries; errors still 0\.\d%", trigger["payload"]["summary"]
    )
    assert story.storm["green_when_paged"] is True
    assert trigger["client_url"] == f"{HUB_URL}/storms/{story.storm['id']}"
    titles = [message["attachments"][0]["title"] for message in story.received(SLACK_PATH)]
    assert titles == [f"{state}: {trigger['payload']['summary']}" for state in ("Critical", "Resolved")]


def test_prometheus_raises_the_hubs_own_page(story):
    own, _ = (event["data"] for event in story.received("/webhook"))
    [alert] = story.prometheus.query('ALERTS{alertstate="firing"}', time=story.at)

    assert alert["metric"] == own["labels"] | {"__name__": "ALERTS", "alertstate": "firing"}
    assert own["labels"]["team"] == "ml"
    assert story.received("/pagerduty")[0]["payload"]["summary"] == own["summary"]
    rules = [rule for group in story.prometheus.get("/api/v1/rules")["data"]["groups"] for rule in group["rules"]]
    assert {rule["health"] for rule in rules} == {"ok"}


def test_the_hub_pages_through_alertmanager_by_itself_and_names_stay_text(tmp_path):
    edge = Edge("prod", "", "<!channel> & {{ .Status }}", "api:443")
    export(tmp_path / "files")
    with (
        running_receivers() as receivers,
        shipped_alertmanager(tmp_path / "files", receivers) as alertmanager,
        paging_hub(tmp_path, receiver("alertmanager", alertmanager)) as hub,
    ):
        hub.now = int(time.time()) - 400  # So that the storm's end is not in Alertmanager's future.
        hub.storm(edge)
        eventually(lambda: len(receivers.received) == 2)
        hub.restart()
        hub.calm_down(edge)
        eventually(lambda: len(receivers.received) == 4)
        assert hub.value("notification_failures_total") == 0

    actions = [request.json["event_action"] for request in receivers.received if request.path == "/pagerduty"]
    assert actions == ["trigger", "resolve"]
    [attachment] = next(request.json["attachments"] for request in receivers.received if request.path == SLACK_PATH)
    assert attachment["title"].startswith("Critical: &lt;!channel&gt; &amp; {{ .Status }} → api:443 in prod: 3.0×")
    assert "<" not in str(attachment)


def expected_values(story, name):
    """By panel, then by query: each series' value. A series is named by its legend, and a lone one need not be."""
    speed = story.speed

    def edges(*values, scale=1):
        shown = {"overview": ALL, "service": ALL[:3], "llm-providers": ALL[:3]}[name]
        return {edge: value * scale for edge, value in zip(ALL, values, strict=False) if edge in shown}

    def models(*values, scale=1):
        return {edge.removeprefix("chat → "): value for edge, value in edges(*values, scale=scale).items()}

    amplification, ratio, usual = edges(3, 1, 1, 1), edges(3, 0.25, 1, 1), edges(1, 0.25, 1, 1)
    retry_share, attempts = edges(2 / 3, 0, 0, 0), edges(60, 5, 10, 50, scale=speed)
    errors = {"chat prod": 0.002, "chat staging": 0} | ({"search prod eu": 0} if name == "overview" else {})
    shared = {
        "Worst amplification": [3],
        "Critical storms": [1],
        "Switches on": [1],
        "Outbound ÷ inbound": [ratio, usual],
        "Amplification against errors": [amplification, errors],
        "Edges, worst first": [
            *(amplification, ratio, usual, retry_share, edges(0.1, 0, 0, 0), attempts),
            *(edges(2, 0, 0, 0, scale=speed), edges(0, 0, 0, 0), edges(1)),
        ],
        "Open storms": [1],
        "Switches": [0, 1, 0],  # The hub's clock is months behind, so no time is left by Prometheus's.
        "Calls, retries and refusals": [(85 if name == "overview" else 35) * speed, 40 * speed, 2 * speed],
        "Retry share": [retry_share],
        "429s": [edges(6, scale=speed)],
        "Quota left": [{CLAUDE.removeprefix("chat → "): 0.7}],
        "Who uses the quota": [{CLAUDE: 1}],
        "Wasted dollars an hour (estimate)": [{GPT: 3600 * 10 * 0.01 * speed, STAGING: 0}],
    }
    own = {
        "overview": {
            "Outbound ÷ inbound, worst edge": [3],
            "Highest error rate": [0.002],
            "Detector's last pass": [0],
            "Lag": [0, 0],
            "Input": [12 * speed, 0, 0],
            "Enforcers": [{"current": 1, "outdated": 0}],
            "Undelivered pages": [{"webhook": 0}],
        },
        "service": {
            "Inbound": [30 * speed],
            "Outbound": [75 * speed],
            "Error rate": [0.002],
            "Inbound and outbound": [attempts, 30 * speed],
            "Breakers open": [edges(1)],
            "Callers repeating requests": [{"chat prod": 0.05}],
        },
        "llm-providers": {
            "Attempts": [75 * speed],
            "Worst 429 share": [0.1],
            "Worst retry share": [2 / 3],
            "Failovers": [5 * speed],
            "Open breakers": [1],
            "Models, most rate limited first": [
                *(models(0.1, 0, 0), models(6, 0, 0, scale=speed), models(2 / 3, 0, 0)),
                *(models(60, 5, 10, scale=speed), models(0, 5, 0, scale=speed), models(1)),
            ],
            "429s": [models(6, 0, 0, scale=speed)],
            "Retries": [models(40, 0, 0, scale=speed)],
            "Failovers in": [models(0, 5, 0, scale=speed)],
            "Breakers open": [models(1)],
            "Breaker changes a minute": [models(60, scale=speed)],
        },
    }
    return shared | own[name]


def run(story, name, query, *, ranged=False, **chosen):
    windows = dict.fromkeys(("__rate_interval", "__range"), f"{WINDOW_SECONDS}s")
    query = filled(query, DASHBOARDS[name], **{"service": "chat"} | windows | chosen)
    if not ranged:
        return [(each["metric"], float(each["value"][1])) for each in story.prometheus.query(query, time=story.at)]
    result = story.prometheus.query(query, "query_range", start=f"{story.at - 1:.3f}", end=f"{story.at:.3f}", step=1)
    return [(each["metric"], float(each["values"][-1][1])) for each in result]


def values_of(story, name, target, **chosen):
    label = next(iter(re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", ""))), "edge")
    series = run(story, name, target["expr"], ranged=target["range"], **chosen)
    values = {" ".join(labels.get(label, "").split()): value for labels, value in series}
    assert len(values) == len(series)
    return values


@pytest.mark.parametrize("name", DASHBOARDS)
def test_every_panel_shows_the_expected_values(story, name):
    assert story.speed > 0
    expected = expected_values(story, name)
    for panel in panels(DASHBOARDS[name]):
        for target, values in zip(panel["targets"], expected[panel["title"]], strict=True):
            wanted = pytest.approx(values if isinstance(values, dict) else {"": values}, rel=0.01)
            assert values_of(story, name, target) == wanted, (panel["title"], target["refId"])


@pytest.mark.parametrize(
    ("name", "chosen", "shown", "switches"),
    [
        ("overview", {"environment": "staging"}, {STAGING}, 0),
        ("overview", {"site": "eu"}, {DB}, 1),
        ("overview", {"environment": "(prod|staging)", "instance": "stormwatch-1:9310"}, set(ALL), 1),
        ("service", {"service": "search"}, {DB}, 0),
        ("llm-providers", {"model": "claude"}, {CLAUDE}, 1),
    ],
)
def test_the_variables_narrow_the_edges_and_a_switchs_star_covers_them(story, name, chosen, shown, switches):
    [table] = (panel for panel in panels(DASHBOARDS[name]) if panel["title"] == "Edges, worst first")
    storms, flips = (run(story, name, each["expr"], **chosen) for each in DASHBOARDS[name]["annotations"]["list"])

    assert values_of(story, name, table["targets"][0], **chosen).keys() == shown
    assert (len(storms), len(flips)) == (GPT in shown, switches)


@pytest.mark.parametrize("name", DASHBOARDS)
def test_variables_annotations_and_links_find_their_labels(story, name):
    dashboard = DASHBOARDS[name]
    options = {
        "job": ["stormwatch"],
        "instance": ["stormwatch-0:9310", "stormwatch-1:9310"],
        "environment": ["prod", "staging"],
        "site": ["eu"],
        "service": ["chat", "search"],
        "model": ["claude", "gpt-4o"],
        "hub": [HUB_URL],
    }
    for variable in list(variables(dashboard).values())[1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", filled(variable["query"], dashboard)).groups()
        found = story.prometheus.get(f"/api/v1/label/{label}/values", **{"match[]": selector})["data"]
        assert found == options[variable["name"]]

    titles = []
    for annotation in dashboard["annotations"]["list"]:
        [(labels, _)] = run(story, name, annotation["expr"], ranged=True)
        titles.append(annotation["titleFormat"].replace("{{", "{").replace("}}", "}").format(**labels))
    assert titles == ["amplification storm, critical", "no-retries is on"]
    [storms] = (panel for panel in panels(dashboard) if panel["title"] == "Open storms")
    assert [labels["storm_id"] for labels, _ in run(story, name, storms["targets"][0]["expr"])] == [story.storm["id"]]
