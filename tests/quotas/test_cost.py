"""What a storm has cost."""

import pytest
from genai_prices import Usage, calc_price

from stormwatch.core import sums
from stormwatch.detect.costs.report import incident_cost
from stormwatch.detect.costs.usage import usual_call
from stormwatch.detect.replay import Replay
from stormwatch.detect.report import storm_report
from stormwatch.detect.tuning import Tuning
from tests.proxy.test_in_the_hub import proxied, spans
from tests.support.app import run_python
from tests.support.clocked_hub import CHAT, traffic
from tests.support.paging import client_loop, paging_hub

PRICES = '[detect.prices]\n"gpt-4o" = 0.01\ndear = 0.05\ncheap = 0.001'
TOKENS = {sums.METERED_CALLS: 2, sums.INPUT_TOKENS: 2000, sums.OUTPUT_TOKENS: 400}
TIMING_OUT = traffic(retries=40, timeouts=30, http_429=10)
BATCH = CHAT._replace(service="batch")


@pytest.fixture
def hub(tmp_path):
    with paging_hub(tmp_path, PRICES) as hub:
        yield hub


def storm_of(hub, service="chat"):
    return next(storm for storm in hub.get("/api/v1/status")["storms"] if storm["service"] == service)


def figures(cost):
    return cost["wasted_attempts"], cost["billed_attempts"], cost["dollars"]


def test_timeouts_are_billed_at_the_configs_price_even_where_tokens_are_known(hub):
    hub.run(5, traffic(**TOKENS))
    assert hub.value("wasted_cost_dollars_total") == 0
    hub.run(20, TIMING_OUT)

    cost = storm_of(hub)["cost"]
    assert (*figures(cost), cost["prices"], cost["estimated"]) == (800, 600, 6, ["config"], True)
    assert (hub.value("wasted_attempts_total"), hub.value("wasted_cost_dollars_total")) == (800, pytest.approx(6))


def test_a_refused_429_is_free(hub):
    hub.run(20, traffic(retries=40, http_429=40))

    assert figures(storm_of(hub)["cost"]) == (800, 0, 0)


@pytest.mark.parametrize(("model", "dollars"), [("dear", 8), ("cheap", 0), ("unlisted", None)])
def test_a_failover_costs_the_difference(hub, model, dollars):
    fallback = traffic(CHAT._replace(model=model), calls=10, failovers=10)
    hub.run(20, traffic(retries=40, http_429=40), fallback)

    cost = storm_of(hub)["cost"]
    assert (cost["failovers"], cost["dollars"]) == (200, dollars)
    assert hub.value("wasted_cost_dollars_total", model="gpt-4o") == (dollars and pytest.approx(dollars))


def test_failovers_are_charged_to_the_edge_that_they_left(hub):
    leaving = traffic(CHAT._replace(model="cheap", target="other:443"), failures=1, **{sums.FAILED_OVER: 1})
    hub.run(20, TIMING_OUT, leaving, traffic(CHAT._replace(model="dear"), calls=1, failovers=1))

    assert storm_of(hub)["cost"]["failovers"] == 0
    assert hub.value("wasted_cost_dollars_total", model="cheap") == pytest.approx(20 * 0.049)


@pytest.mark.parametrize(
    ("model", "tokens", "is_priced"),
    [("claude-sonnet-4-5", TOKENS, True), ("claude-sonnet-4-5", {}, False), ("our-own-model", TOKENS, False)],
)
def test_list_prices_are_used_where_tokens_and_the_model_are_known(hub, model, tokens, is_priced):
    edge = CHAT._replace(model=model)
    hub.run(3, traffic(edge, **tokens))
    hub.run(15, traffic(edge, retries=40, timeouts=40))
    hub.hub.monitor.prices.loading.finish()
    hub.run(5, traffic(edge, retries=40, timeouts=40))

    cost = storm_of(hub)["cost"]
    if is_priced:
        each = float(calc_price(Usage(input_tokens=1000, output_tokens=200), model).total_price)
        assert cost["dollars"] == pytest.approx(800 * each) == hub.value("wasted_cost_dollars_total")
        assert (cost["prices"], "estimated" in cost["text"]) == (["genai-prices"], True)
    else:
        assert (figures(cost), hub.value("wasted_cost_dollars_total")) == ((800, 800, None), None)
        assert "$" not in cost["text"]
        assert "unknown" in cost["text"]


def test_a_proxys_edge_is_priced_from_the_tokens_in_its_apps_spans(hub):
    hub.run(3, proxied(hub), spans(**TOKENS))

    assert list(hub.hub.monitor.totals.edges) == [CHAT]
    assert usual_call(hub.hub.monitor.totals, CHAT) == (1000, 200, 0)


def test_the_list_of_prices_is_not_loaded_with_the_hub():
    assert run_python("import sys, stormwatch.hub.server.app; print('genai_prices' in sys.modules)") == "False\n"


def test_an_incident_is_added_up_by_service_on_its_page_its_post_mortem_and_the_metrics(hub):
    hub.run(20, TIMING_OUT, traffic(BATCH, retries=60, timeouts=60))

    [cost] = hub.get("/api/v1/status")["incident_costs"]
    assert figures(cost) == (2000, 1800, 18)
    assert [(each["service"], each["dollars"]) for each in cost["services"]] == [("batch", 12), ("chat", 6)]
    assert hub.value("incident_wasted_cost_dollars", incident_id=cost["incident_id"], service_name="batch") == 12
    path = f"/storms/{storm_of(hub)['id']}"
    assert all(f"about ${amount}.00" in hub.api.get(path).text for amount in (6, 12, 18))
    assert "| batch | 1,200 | 1,200 | 0 | about $12.00 |" in hub.api.get(f"{path}/summary.md").text


def test_a_total_with_an_unpriced_part_is_unknown_and_overlapping_storms_count_once(hub):
    hub.run(20, TIMING_OUT, traffic(BATCH._replace(model="unlisted"), retries=60, timeouts=60), client_loop)
    storms = hub.get("/api/v1/status")["storms"]

    cost = incident_cost([*storms, storm_of(hub) | {"kind": "breaker_flap"}])
    assert (*figures(cost), cost["priced_dollars"]) == (2000, 1800, None, 6)
    assert cost["amount"] == "about $6.00, plus an unknown amount"
    assert storm_of(hub, "gateway")["cost"] is None


def test_a_long_storm_is_counted_once_across_a_restart_and_keeps_its_cost_when_it_ends(hub):
    hub.run(15, TIMING_OUT)
    hub.skim(500, TIMING_OUT)
    hub.run(3, TIMING_OUT)
    hub.restart()
    hub.run(12, TIMING_OUT)
    assert hub.value("wasted_attempts_total") == 12 * 40
    hub.calm_down()
    hub.restart()

    [storm] = hub.get("/api/v1/storms")
    assert (storm["state"], *figures(storm["cost"])) == ("resolved", 80 * 40, 80 * 30, 24)


def test_a_file_gets_its_cost_from_the_configs_prices():
    replay = Replay(tuning=Tuning(prices={"gpt-4o": 0.01}))
    replay.play(row for second in range(1000, 1500) for row in TIMING_OUT(second))

    [storm] = replay.storms
    assert figures(storm_report(storm)["cost"]) == (500 * 40, 500 * 30, 150)
