"""What the hub's receivers hear of low quotas and of billing."""

import pytest

from tests.quotas.test_warning import BATCH, SPENT, using
from tests.support.clocked_hub import CHAT, traffic
from tests.support.paging import CALM, paging_hub, receiver

TROUBLES = {
    "StormwatchQuotaLow": lambda edge=CHAT: using(50, edge),
    "StormwatchBilling": lambda edge=CHAT: traffic(edge, calls=5, rejections=5, **SPENT),
}
each_trouble = pytest.mark.parametrize(("alert", "trouble"), TROUBLES.items(), ids=list(TROUBLES))


@pytest.fixture
def hub(tmp_path, upstream):
    warnings = {"severities": ["critical", "warning"]}
    receivers = (
        receiver("webhook", upstream, **warnings),
        receiver("webhook", upstream, "batch", url=f"{upstream.url}/batch", services=["batch"], **warnings),
        receiver("pagerduty", upstream),
    )
    with paging_hub(tmp_path, *receivers) as hub:
        yield hub


def heard(upstream, path="/webhook"):
    return [each.json["data"]["outcome"] or "warned" for each in upstream.received if each.path == path]


@each_trouble
def test_a_receiver_of_warnings_hears_once_across_a_restart_and_then_of_the_end(hub, upstream, alert, trouble):
    hub.run(12, trouble(), trouble(BATCH))
    assert heard(upstream) == heard(upstream, "/batch") == ["warned"]
    assert upstream.received[0].json["data"]["labels"]["alertname"] == alert
    assert hub.samples("page_active") == []

    hub.restart()
    hub.skim(200, trouble(), trouble(BATCH))
    assert heard(upstream) == ["warned"]

    hub.skim(80, using(900), using(900, BATCH))
    assert heard(upstream) == heard(upstream, "/batch") == ["warned", "resolved"]
    assert {each.path for each in upstream.received} == {"/webhook", "/batch"}

    hub.skim(70, using(900))
    hub.run(12, trouble())
    assert (heard(upstream)[2:], heard(upstream, "/batch")[2:]) == (["warned"], [])


@each_trouble
def test_a_warning_is_not_called_over_for_want_of_replies(hub, upstream, alert, trouble):
    hub.run(12, trouble())
    hub.skim(200, traffic(BATCH))
    assert heard(upstream) == ["warned"]

    hub.now += 4000
    hub.run(1, traffic(BATCH))
    assert heard(upstream) == ["warned", "unknown"]


@each_trouble
def test_a_silence_on_the_provider_holds_a_warning_back_until_it_ends(hub, upstream, alert, trouble):
    hub.post("/api/v1/silences", scope={"target": CHAT.target}, seconds=30, reason="Load test")
    hub.run(20, trouble())
    assert (upstream.received, hub.value("edge_silenced", service_name="chat")) == ([], 1)

    hub.run(12, trouble())
    assert (heard(upstream), hub.value("edge_silenced")) == (["warned"], None)


@each_trouble
def test_a_silence_on_one_service_leaves_the_others_warned(hub, upstream, alert, trouble):
    hub.post("/api/v1/silences", scope={"service": "batch"}, seconds=600, reason="Load test")
    hub.run(12, trouble(), trouble(BATCH))

    [warning] = upstream.received
    assert (warning.path, warning.json["data"]["labels"]["service_name"]) == ("/webhook", "chat")


def test_a_healthy_quota_sends_nothing(hub, upstream):
    hub.run(15, using(600), CALM)

    assert upstream.received == []


def test_a_low_reading_in_staging_does_not_warn_production(hub, upstream):
    hub.run(12, using(900), using(50, CHAT._replace(environment="staging")))

    assert [each.json["data"]["labels"]["environment"] for each in upstream.received] == ["staging"]
