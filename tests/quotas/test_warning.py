"""When a quota is running low, and what the hub shows of quotas and billing."""

import random

import pytest

from benchmarks.quotas import PROVIDERS, FixedWindow, peak_minute, play
from stormwatch.cli.verdict import print_verdict
from stormwatch.core import sums
from stormwatch.core.counts import CounterSet, Row, Source
from stormwatch.core.semantics.quotas import QuotaReading
from stormwatch.detect.quotas.headroom import QuotaSeries
from tests.support.clocked_hub import CHAT, traffic
from tests.support.paging import paging_hub, receiver

BATCH = CHAT._replace(service="batch")
SPENT = {sums.BILLING_ERRORS: 5, "billing:insufficient_quota": 5}


def using(left, edge=CHAT, *, account="1a2b", name="requests", limit=1000, calls=20, **more):
    def rows(second):
        made = traffic(edge, calls=calls, **more)(second)
        made[0].counters.quotas = (QuotaReading(account, name, limit, left, 30, calls),)
        return made

    return rows


@pytest.fixture
def hub(tmp_path, upstream):
    with paging_hub(tmp_path, receiver("webhook", upstream)) as hub:
        yield hub


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_quota_of_twice_the_peak_never_warns_however_bursty_the_demand(provider):
    draw = random.Random(1)
    rates = [rate for _ in range(60) for rate in [draw.choice([0, 0, 5, 20, 300])] * draw.randint(1, 40)]

    assert play(provider(2 * peak_minute(rates)), rates) == ([], None)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_growing_demand_is_warned_of_before_the_first_429(provider):
    warned, first_429 = play(provider(6000), (round(50 * 2 ** (second / 600)) for second in range(3600)))

    assert set(range(first_429 - 20, first_429)) <= set(warned)


def test_a_window_that_resets_before_it_runs_out_does_not_warn():
    assert play(FixedWindow(6000), [80] * 300) == ([], None)


def test_a_brief_dip_does_not_warn():
    series = QuotaSeries(0, QuotaReading("", "requests", 100, 90, 30))
    for second, left in enumerate([90] * 20 + [2] * 8 + [90] * 20):
        series.add(second, series.reading._replace(remaining=left))
        assert not series.is_low(second)


def test_services_share_an_accounts_quota_and_other_accounts_are_kept_apart(hub):
    hub.run(15, using(600), using(600, BATCH, calls=60), using(900, CHAT._replace(service="mail"), account="77fe"))

    status = hub.get("/api/v1/status")
    shared, own = status["quotas"]
    assert shared["services"] == [{"service": "batch", "share": 0.75}, {"service": "chat", "share": 0.25}]
    assert (shared["remaining_ratio"], own["remaining_ratio"], own["account"]) == (0.6, 0.9, "77fe")
    [quota] = next(edge["quota"] for edge in status["edges"] if edge["service"] == "chat")
    assert (quota["name"], quota["limit"], quota["remaining"], quota["share"]) == ("requests", 1000, 600, 0.25)
    assert hub.value("quota_remaining_ratio", service_name="mail", account="77fe", quota="requests") == 0.9
    assert hub.value("quota_share_ratio", service_name="batch") == 0.75
    assert status["standing"]["look"] == "calm"
    assert "77fe" in hub.api.get("/").text
    assert "77fe" not in hub.api.get("/quotas", params={"q": "batch"}).text


def test_a_quota_of_tokens_is_shared_by_tokens_where_they_are_known(hub):
    def sized(tokens, edge):
        return using(600, edge, name="tokens", **{sums.METERED_CALLS: 1, sums.INPUT_TOKENS: tokens})

    hub.run(3, sized(100, CHAT), sized(900, BATCH))

    [quota] = hub.get("/api/v1/status")["quotas"]
    assert (quota["shares_of"], quota["services"][0]) == ("tokens", {"service": "batch", "share": 0.9})


def test_a_full_quota_of_an_unknown_account_does_not_hide_an_empty_one(hub):
    hub.run(12, using(10, account=""), using(990, BATCH, account=""))
    hub.run(2, using(990, BATCH, account=""))

    [quota] = hub.get("/api/v1/status")["quotas"]
    assert (quota["remaining"], quota["low"]) == (10, True)


def test_a_low_quota_warns_everywhere_pages_nobody_and_goes_stale(hub, upstream, capsys):
    hub.run(12, using(50, CHAT._replace(model="<b>x</b>")))

    status = hub.get("/api/v1/status")
    assert (status["standing"]["look"], status["storms"], upstream.received) == ("warning", [], [])
    assert hub.value("quota_low") == 1
    page = hub.api.get("/").text
    assert "Running low" in page
    assert "<b>x" not in page
    print_verdict(status)
    assert "at its lowest, 5.0% was left" in " ".join(capsys.readouterr().out.split())

    hub.skim(70, traffic(CHAT._replace(model="<b>x</b>")))
    status = hub.get("/api/v1/status")
    assert (status["quotas"], status["edges"][0]["quota"], status["standing"]["look"]) == ([], [], "calm")
    assert hub.value("quota_remaining_ratio") is None
    assert 'id="quotas"' not in hub.api.get("/").text


def test_readings_pass_through_either_database(hub_on_either_database):
    hub_on_either_database.run(3, using(600))

    assert hub_on_either_database.get("/api/v1/status")["quotas"][0]["remaining"] == 600


def test_a_spent_balance_is_named_without_a_storm_until_calls_are_answered_again(hub):
    hub.run(3, traffic(calls=5, rejections=5, **SPENT))
    hub.now += 300
    hub.run(1, traffic(BATCH))

    assert "spending limit" in hub.get("/api/v1/status")["standing"]["headline"]
    assert hub.value("billing_refused", code="insufficient_quota") == 1
    for path in ("/", "/quotas"):
        assert "retrying cannot help; this is billing" in hub.api.get(path).text

    hub.run(2, traffic())
    assert hub.value("billing_refused") is None
    assert not any(edge["billing"] or edge["notes"] for edge in hub.get("/api/v1/status")["edges"])


def test_the_page_for_a_storm_of_billing_errors_says_so(hub, upstream):
    hub.run(12, traffic(retries=40, failures=60, http_429=60, **SPENT))

    [page] = (request.json["data"] for request in upstream.received)
    assert "insufficient_quota, so retrying cannot help; this is billing" in page["description"]


def test_a_page_about_one_model_does_not_blame_the_callers_of_another(hub, upstream):
    hub.run(12, traffic(retries=40, failures=60, http_429=60, **SPENT), traffic(BATCH._replace(model="o3"), calls=500))

    assert hub.get("/api/v1/storms")[0]["incident"]["senders"] == [{"service": "chat", "share": 1}]
    assert "batch" not in upstream.received[0].json["data"]["summary"]


def test_the_quotas_page_is_linked_before_any_quota_is_known(hub):
    assert '/quotas">Quotas</a>' in hub.api.get("/").text


def test_readings_of_replies_that_are_still_streaming_hide_neither_calm_nor_a_storm(hub):
    def streaming(second):
        reading = QuotaReading("1a2b", "requests", 1000, 600, 30)
        return [Row(second, Source.AGENT, CHAT, CounterSet(quotas=(reading,)))]

    hub.run(5, streaming)
    assert hub.get("/api/v1/status")["blind_spots"] == []
    hub.run(1, traffic())
    hub.run(5, streaming)
    assert hub.get("/api/v1/status")["standing"]["look"] == "calm"
    for _ in range(10):
        hub.run(1, traffic(retries=40))
        hub.run(1, streaming)
    assert [storm["latest"]["basis"] for storm in hub.get("/api/v1/storms")] == ["retries"]
