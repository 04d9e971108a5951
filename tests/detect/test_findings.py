"""Each finding, in a storm that has the fault and in one that is as like it as can be without."""

from dataclasses import replace

import pytest

from stormwatch.core.policy import Level
from stormwatch.detect.diagnosis.findings import CODES
from stormwatch.detect.tuning import Tuning
from stormwatch.lab.simulator.incidents import BACKOFF, SDK, service
from stormwatch.lab.simulator.model import CallSpec, RetryPolicy, ServerSpec, Users, step
from tests.support.simulator import app, findings, paged, run_of, status_of

FLAKY = ServerSpec("api:443", latency=0.02, failing=0.6)
DOWN = replace(FLAKY, failing=step(0, 1, 15))
LIMITED = replace(FLAKY, failure=429, retry_after=2)
PERSISTENT = RetryPolicy(30, (0.1,), jitter=0.5)


def calling(server, *layers, **more):
    return [app(CallSpec(server, layers, **more))]


def behind_a_gateway(*layers, **more):
    orders = service("orders", CallSpec(FLAKY, (RetryPolicy(4, (0.5,), jitter=0.5),)))
    return [app(CallSpec(orders, layers, **more), name="gateway")]


def failing_over(own_rate):
    spare = CallSpec(ServerSpec("spare:443", latency=0.02), model="dear")
    primary = CallSpec(replace(FLAKY, failing=step(0, 1, 35)), (BACKOFF,), model="cheap", fallback=spare)
    chat = ServerSpec("chat:80", "chat", routes={"/": [primary], "/spare": [spare]})
    return [Users(chat, 10), Users(chat, own_rate, "/spare")]


def looping(wait):
    tokens = ServerSpec("tokens:80", "tokens", latency=0.02, failing=step(0, 0.7, 15))
    return [Users(tokens, 10, agent="plugin", retry=RetryPolicy(10, (wait,), jitter=0.5))]


CASES = {
    "stacked_layers across services": (behind_a_gateway(BACKOFF), behind_a_gateway()),
    "stacked_layers in a process": (calling(FLAKY, BACKOFF, SDK), calling(FLAKY, replace(SDK, attempts=9))),
    "synchronized_waves flat": (calling(FLAKY, RetryPolicy(3, (0.5,))), calling(FLAKY, SDK)),
    "synchronized_waves doubling": (calling(FLAKY, RetryPolicy(4, (0.1, 0.2, 0.4))), calling(FLAKY, RetryPolicy(4))),
    "no_backoff": (calling(FLAKY, RetryPolicy(3)), calling(FLAKY, RetryPolicy(3, (0.2,), jitter=1))),
    "no_backoff of callers": (looping(0), looping(0.2)),
    "ignores_retry_after": (calling(LIMITED, BACKOFF), calling(LIMITED, SDK)),
    "timeout_too_short": (
        calling(ServerSpec("api:443", latency=0.3), BACKOFF, timeout=0.3),
        calling(replace(FLAKY, failure_latency=60), BACKOFF, timeout=0.3),  # It hangs: no timeout would be enough.
    ),
    "abandoned_work": (behind_a_gateway(timeout=0.3), behind_a_gateway(BACKOFF, timeout=5)),
    "retrying_the_unretryable answers": (calling(replace(FLAKY, failure=400), SDK), calling(FLAKY, SDK)),
    "retrying_the_unretryable stuck": (
        [app(CallSpec(ServerSpec("api:443", latency=0.02, poisoned=500), (PERSISTENT,)), poisoned=0.1)],
        calling(replace(FLAKY, failing=0.9), PERSISTENT),
    ),
    "failover_flood": (failing_over(2), failing_over(30)),
    "self_sustaining": (calling(DOWN, BACKOFF), calling(FLAKY, PERSISTENT)),
}


def test_every_finding_has_a_case():
    assert {name.split()[0] for name in CASES} == set(CODES) - {"billing"}  # tests/quotas/ has that one.


@pytest.mark.parametrize("name", CASES)
def test_a_finding_appears_only_with_its_fault(name):
    seconds = 70 if name == "failover_flood" else 40
    with_it, without = (status_of(run_of(system, seconds=seconds)) for system in CASES[name])

    assert paged(with_it)
    assert paged(without)
    assert name.split()[0] in findings(with_it).keys() - findings(without).keys()


@pytest.mark.parametrize(
    ("name", "figures", "words"),
    [
        (
            "stacked_layers across services",
            {"worst_case": 12},
            "gateway ×3 → orders ×4 = 12. Keep the retries of orders",
        ),
        ("stacked_layers in a process", {"worst_case": 9}, "app retry loop ×3 → app client ×3 = 9"),
        ("synchronized_waves flat", {"wait_seconds": 0.5, "period_seconds": 0.52}, "with a period of 52"),
        ("ignores_retry_after", {"asked_seconds": 2, "share": 1}, "sooner than the 2.0 s"),
        ("timeout_too_short", {"timeout_seconds": 0.3, "share": 0.5}, "time out at 300 ms"),
        ("abandoned_work", {"timeout_seconds": 0.3}, "gateway gives up after 300 ms, but orders"),
        ("self_sustaining", {"amplification": 3, "goodput": 0, "goodput_before": 10}, "Stop retries now"),
    ],
)
def test_its_figures_are_those_of_the_mechanics(name, figures, words):
    finding = findings(status_of(run_of(CASES[name][0], seconds=60)))[name.split()[0]]

    assert {key: finding["figures"][key] for key in figures} == pytest.approx(figures, rel=0.15)
    assert words in finding["text"]


def test_a_flood_has_a_cost_only_with_a_price():
    tunings = (Tuning(prices={"spare": 1, "de*": 0.01}), Tuning(prices={"cheap": 1}))
    priced, unpriced = (
        findings(status_of(run_of(failing_over(5), seconds=75), each))["failover_flood"] for each in tunings
    )

    assert priced["figures"] == pytest.approx(
        {"failovers_per_second": 10, "multiple": 3, "cost_per_hour": 360}, rel=0.3
    )
    assert "cost" not in unpriced["text"]


def test_findings_outlast_the_switch_that_takes_their_evidence_away():
    run = run_of(calling(FLAKY, BACKOFF, RetryPolicy(3, declares=True)), seconds=120)
    run.switch_at(30, Level.NO_RETRIES)
    status = status_of(run)

    assert status["storms"][0]["state"] == "contained"
    assert findings(status).keys() == {"stacked_layers", "no_backoff"}
