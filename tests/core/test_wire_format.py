"""What released agents and hubs send each other. It may grow, but nothing here may be removed, renamed or changed.

The names and documents are written out in full, so that they cannot follow a change in the code.
"""

import json

import pytest

from stormwatch.core import sums, wire
from stormwatch.core.counts import Source
from stormwatch.core.keys import Edge, Fanout, Route
from stormwatch.core.policy import Level, Mode, Policy

SUMS = """
    abandoned asked_seconds attempts breaker_blind_opens breaker_closes breaker_critical_flaps breaker_flaps
    breaker_opens breaker_transitions calls caused client_failures client_log_pause_after_failure
    client_log_pause_after_success client_repeats client_retries dropped early_retries failovers failures
    first_failures first_gaps gave_up guarded http_429 inbound inbound_errors inferred_client_retries inferred_retries
    jobs latency_seconds log_pause_after_failure log_pause_after_success marked opaque redeliveries refused_calls
    refused_retries request_seconds rescued retried_calls retries sampled server_errors server_recoveries
    stacked_retries
    steady_gap_seconds steady_gaps steady_period_seconds success_repeats throttled timeout_seconds timeouts unlinked
    rejections unrefusable unretryable would_refuse
    longer_pauses moved_retries rolled_back shorter_pauses
    cost:broken_replies cost:cached_tokens cost:connect_timeouts cost:input_tokens cost:metered_calls cost:output_tokens
    billing:billing_message
    billing:errors billing:402 billing:api_key_spend_limit_exceeded billing:billing_error billing:billing_not_active
    billing:billing_hard_limit_reached billing:blocked_api_access billing:budget_exceeded billing:insufficient_quota
    billing:contract_spend_limit_reached billing:credit_balance_exhausted billing:enforced_spend_limit_reached
    billing:organization_spend_limit_exceeded billing:organization_usage_limit_exceeded
    billing:project_spend_limit_exceeded cost:failed_over
"""
BLIND_SPOTS = """
    blind:attempts:python blind:callers:haproxy blind:calls:litellm blind:calls:python blind:retries:envoy
    blind:retries:fields blind:retries:litellm blind:retries:nginx blind:retries:python blind:retries:spans
    blind:retries:traefik blind:retries:balancer blind:retries:constant
    blind:retries:apache-httpclient blind:retries:model-call blind:retries:otelaws blind:retries:wrapped
    blind:retries:browser blind:retries:clock blind:retries:loop blind:retries:queue
"""

_SECONDS = "0.005 0.01 0.025 0.05 0.1 0.25 0.5 1 2.5 5 10 25 50 100 250 inf"
_ONE_TO_63 = " ".join(map(str, range(1, 64))) + " inf"
BUCKETS = {
    "latency": _SECONDS,
    "gap": _SECONDS,
    "ordinal": "1 2 3 4 5 8 14 26 63 inf",
    "client_layer": _ONE_TO_63,
    "loop_layer": _ONE_TO_63,
    "queue_layer": _ONE_TO_63,
    "last_retry": """
        0.02 0.023 0.0264 0.0304 0.035 0.0402 0.0463 0.0532 0.0612 0.0704 0.0809 0.093 0.107 0.123 0.142 0.163 0.187
        0.215 0.248 0.285 0.327 0.376 0.433 0.498 0.573 0.658 0.757 0.871 1 1.15 1.32 1.52 1.75 2.01 2.32 2.66 3.06
        3.52 4.05 4.66 5.36 6.16 7.08 8.15 9.37 10.8 12.4 14.3 16.4 18.8 21.7 24.9 28.7 33 37.9 43.6 50.1 57.7 66.3
        76.2 87.7 101 116 133 153 176 203 233 268 308 355 408 469 539 inf
    """,
}

DELIVERY = b"""{
  "format": 1,
  "sender": {
    "id": "4be1a9", "kind": "gateway", "host": "edge-1", "version": "0.1.0",
    "environment": "prod", "site": "eu", "service": "chat", "mode": "enforce", "highest_level": "no-retries",
    "unguarded": "aiohttp", "gateway": "nginx", "trouble": "nginx did not reload",
    "shortfalls": [["does nothing", false, ["s1"]]]
  },
  "clock": 1790000001.25,
  "dropped_rows": 3,
  "lines": {"read": 40, "skipped": 2},
  "batches": [{"sequence": 7, "tables": [
    {"second": 1790000000, "source": "agent", "owner": ["prod", "eu", "chat"], "kind": "edge",
     "target": ["api.example.com:443", "search:9200"], "model": ["gpt-4o", ""],
     "sums": {"attempts": [30, 8], "failures": [12], "latency:0.25": [null, 8], "latency_seconds": [4.5, 1.25]},
     "examples": [["0af7651916cd43dd8448eb211c80319c"], []]},
    {"second": 1790000000, "source": "log", "owner": ["prod", "eu", "chat"], "kind": "route",
     "route": ["POST /chat"], "client": ["curl"], "sums": {"inbound": [20], "inbound_errors": [0]}},
    {"second": 1790000000, "source": "otlp", "owner": ["prod", "eu", "chat"], "kind": "fanout",
     "target": ["search:9200"], "model": [""], "route": ["POST /chat"], "sums": {"caused": [8]}}
  ]}]
}"""

POLICY = b"""{
  "format": 1,
  "version": "9f2c41d0",
  "switches": [{
    "id": "s1",
    "scope": {"environment": "prod", "site": "eu", "service": "chat", "target": "api.example.com", "model": "gpt-4o",
              "route": "POST /chat", "client": "curl"},
    "level": "shed", "share": 0.3, "status": 429, "retry_after": 20,
    "ramp_starts_in": 600.5,
    "ramp": [{"released": 0.1, "seconds": 15.0}, {"released": 0.5, "seconds": 30.0}]
  }]
}"""


def without_added_keys(document, released):
    """The document, less every key that the released one does not have."""
    if isinstance(document, dict) and isinstance(released, dict):
        return {key: without_added_keys(value, released[key]) for key, value in document.items() if key in released}
    if isinstance(document, list) and isinstance(released, list) and len(document) == len(released):
        return list(map(without_added_keys, document, released))
    return document


def test_every_released_sum_is_still_known():
    assert {*SUMS.split(), *BLIND_SPOTS.split()} - sums.KNOWN == set()


@pytest.mark.parametrize("histogram", BUCKETS)
def test_a_histogram_keeps_exactly_its_buckets(histogram):
    """Even a new bucket is a break, since it would narrow the range that the next bucket's name stands for."""
    known = {name for name in sums.KNOWN if name.startswith(f"{histogram}:")}

    assert known == {f"{histogram}:{bound}" for bound in BUCKETS[histogram].split()}


def test_the_released_paths_and_choices_remain():
    assert (wire.COUNTS_PATH, wire.POLICY_PATH) == ("/api/v1/counts", "/api/v1/policy")
    assert wire.ENFORCER_HEADER == "Stormwatch-Enforcer"
    assert {"agent", "otlp", "counters", "log"} <= set(Source)
    assert {"tight", "no-retries", "shed"} <= set(Level)
    assert {"observe", "dry-run", "enforce"} <= set(Mode)


def test_a_released_delivery_is_read_with_its_meaning():
    delivery = wire.decode_delivery(DELIVERY)

    [batch] = delivery.batches
    owner = ("prod", "eu", "chat")
    assert [(row.second, row.source) for row in batch.rows] == [
        (1790000000, source) for source in ("agent", "agent", "log", "otlp")
    ]
    assert {key: counts.sums for _, _, key, counts in batch.rows} == {
        Edge(*owner, "api.example.com:443", "gpt-4o"): {"attempts": 30, "failures": 12, "latency_seconds": 4.5},
        Edge(*owner, "search:9200", ""): {"attempts": 8, "latency:0.25": 8, "latency_seconds": 1.25},
        Route(*owner, "POST /chat", "curl"): {"inbound": 20, "inbound_errors": 0},
        Fanout(Edge(*owner, "search:9200", ""), "POST /chat"): {"caused": 8},
    }
    assert (delivery.sender.owner, delivery.clock, batch.sequence) == (owner, 1790000001.25, 7)


def test_a_delivery_is_written_as_it_was_released():
    delivery = wire.decode_delivery(DELIVERY)

    batches = [wire.encode_batch(batch.sequence, batch.rows) for batch in delivery.batches]
    written = wire.encode_delivery(delivery.sender, delivery.clock, delivery.dropped_rows, batches, delivery.lines)

    assert without_added_keys(json.loads(written), json.loads(DELIVERY)) == json.loads(DELIVERY)


def test_a_released_policy_is_read_with_its_meaning():
    [rule] = Policy.from_document(json.loads(POLICY), now=1000).rules

    assert (rule.level, rule.share, rule.status, rule.retry_after) == ("shed", 0.3, 429, 20)
    assert [rule.released(now) for now in (1600, 1601, 1616, 1646)] == [0, 0.1, 0.5, 1]


def test_a_policy_is_written_as_it_was_released():
    released = json.loads(POLICY)

    written = Policy.from_document(released, now=1000).to_document(now=1000)

    assert without_added_keys(written, released) == released
