"""The one reader of quota headers and billing codes."""

import gzip
import json
from base64 import b64encode

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stormwatch.core import wire
from stormwatch.core.counts import CountsBuffer, Source
from stormwatch.core.quota_sampler import MAX_ACCOUNTS
from stormwatch.core.semantics.billing import billing_sums, error_text
from stormwatch.core.semantics.quotas import account_of, read_quotas
from tests.support.clocked_hub import CHAT

IN_WORDS = "billing_message"
NOW = 1_790_000_000  # 2026-09-21T14:13:20Z.


def family(pattern, *values):
    return {pattern.format(part): value for part, value in zip(("limit", "remaining", "reset"), values, strict=False)}


FAMILIES = {
    "openai": (
        family("x-ratelimit-{}-requests", "500", "499", "120ms")
        | family("x-ratelimit-{}-tokens", "30000", "0", "6m0s")
        | family("x-ratelimit-{}-project-tokens", "900", "450", "1h2m3s"),
        [("requests", 500, 499, 0.12), ("tokens", 30000, 0, 360), ("project-tokens", 900, 450, 3723)],
    ),
    "azure": (
        family("x-ratelimit-{}-requests", "-1", "-1", "0") | family("x-ratelimit-{}-tokens", "1000", "900", "7"),
        [("tokens", 1000, 900, 7)],
    ),
    "no limit": ({"x-ratelimit-remaining-requests": "9"}, []),
    "groq": (family("x-ratelimit-{}-requests", "14400", "14370", "2m59.56s"), [("requests", 14400, 14370, 179.56)]),
    "anthropic": (
        family("anthropic-ratelimit-input-tokens-{}", "80000", "79000", "2026-09-21T14:13:50Z"),
        [("input-tokens", 80000, 79000, 30)],
    ),
    "another clock": (
        family("anthropic-ratelimit-requests-{}", "50", "5", "2026-09-21T15:00:30Z")
        | {"Date": "Mon, 21 Sep 2026 15:00:00 GMT"},
        [("requests", 50, 5, 30)],
    ),
    "mistral": (family("x-ratelimit-{}-req-minute", "60", "59"), [("req-minute", 60, 59, None)]),
    "github": (
        family("X-RateLimit-{}", "5000", "4990", str(NOW + 900)) | {"X-RateLimit-Resource": "core"},
        [("core", 5000, 4990, 900)],
    ),
    "ietf 6": (family("RateLimit-{}", "100, 100;w=60", "40", "9"), [("requests", 100, 40, 9)]),
    "ietf 7": (
        {"RateLimit": "limit=100, remaining=40, reset=9", "RateLimit-Policy": "100;w=60"},
        [("requests", 100, 40, 9)],
    ),
    "ietf 10": (
        {"RateLimit-Policy": '"a";q=100;w=60, "day";q=900;w=86400', "RateLimit": '"a";r=5;t=30, "day";r=800'},
        [("a", 100, 5, 30), ("day", 900, 800, None)],
    ),
    "ietf 12": ({"RateLimit-Policy": '"a";q=100;w=60', "RateLimit": '"a"; a=5; w=30'}, [("a", 100, 5, 30)]),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_of_headers_is_read(name):
    headers, expected = FAMILIES[name]

    assert [reading[1:5] for reading in read_quotas(headers.items(), "", NOW)] == expected


def delivered(counts):
    body = wire.encode_delivery(wire.Sender("one"), NOW, 0, [wire.encode_batch(1, counts.drain())])
    return body, wire.decode_delivery(body).batches[0].rows


@given(st.lists(st.text("0123456789.-,;= emsh:TZ\x00é", max_size=30) | st.text(), min_size=3, max_size=3), st.text())
def test_the_hub_accepts_whatever_is_read_from_any_headers(values, credential):
    counts = CountsBuffer(Source.AGENT)
    headers = family("x-ratelimit-{}", *values) | {"ratelimit": values[0], "ratelimit-policy": values[1]}
    counts.quotas.note(NOW, CHAT, headers, credential)

    read = read_quotas(headers.items(), credential, NOW)
    assert [reading for row in delivered(counts)[1] for reading in row.counters.quotas] == read


def test_an_account_is_its_organisation_or_else_its_key():
    organisation = {"openai-organization": "acme"}

    assert account_of(organisation, "Bearer dummy-one") == account_of(organisation, "Bearer dummy-two") != ""
    assert account_of({}, "Bearer dummy-one") == account_of({}, "dummy-one") != account_of({}, "Bearer dummy-two")
    assert len(account_of({}, "dummy-one")) == 4


def test_passwords_signatures_and_renewed_tokens_do_not_go_into_an_account():
    def basic(login):
        return account_of({}, "Basic " + b64encode(login).decode())

    assert basic(b"ann:dummy-1") == basic(b"ann:dummy-2") != basic(b"bob:dummy-1")
    assert account_of({}, "Bearer eyJdummy.dummy.dummy") == ""
    assert account_of({}, "AWS4-HMAC-SHA256 Credential=dummy/1, Signature=dummy") == ""


def test_only_the_last_reply_of_each_second_and_account_is_read_and_accounts_are_limited():
    counts = CountsBuffer(Source.AGENT)
    for left in (9, 8, 7):
        for user in range(100):
            counts.quotas.note(NOW, CHAT, family("x-ratelimit-{}", "10", str(left)), f"dummy-key-{user}")

    assert counts.drain(but_for=NOW) == []
    body, [row] = delivered(counts)
    assert [(each.remaining, each.replies) for each in row.counters.quotas] == [(7, 3)] * MAX_ACCOUNTS
    assert b"dummy-key" not in body


def test_a_quota_that_cannot_be_true_is_refused_with_its_cause():
    counts = CountsBuffer(Source.AGENT)
    counts.quotas.note(NOW, CHAT, family("x-ratelimit-{}", "10", "7"))

    with pytest.raises(ValueError, match="a limit above 0"):
        wire.decode_delivery(delivered(counts)[0].replace(b"10.0,", b"0,"))


@pytest.mark.parametrize(
    ("status", "error", "code"),
    [
        (429, {"type": "insufficient_quota", "code": "credit_balance_exhausted"}, "credit_balance_exhausted"),
        (429, {"type": "insufficient_quota", "code": None}, "insufficient_quota"),
        (
            429,
            {"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}},
            "enforced_spend_limit_reached",
        ),
        (400, {"code": "blocked_api_access"}, "blocked_api_access"),
        (400, {"type": "invalid_request_error", "message": "Your credit balance is too low to go on."}, IN_WORDS),
        (400, {"message": "You have reached your specified workspace API usage limits."}, IN_WORDS),
        (400, {"type": "invalid_request_error", "message": "Unknown role: Your credit balance is too low"}, None),
        (402, {"code": 402, "status": "RESOURCE_EXHAUSTED"}, "402"),
        (429, {"code": 429, "status": "RESOURCE_EXHAUSTED", "message": "Check your plan and billing details."}, None),
        (429, {"code": "rate_limit_exceeded", "message": "This is not insufficient_quota."}, None),
        (400, {"code": "invalid_prompt", "message": 'You wrote {"code": "insufficient_quota"}.'}, None),
    ],
)
def test_billing_goes_by_the_code_or_by_a_known_message(status, error, code):
    text = error_text(gzip.compress(json.dumps({"error": error}).encode()), "gzip")

    assert billing_sums(status, text, calls_model=True) == (("billing:errors", f"billing:{code}") if code else ())


def test_a_declined_card_is_not_the_callers_own_bill():
    assert billing_sums(402, '{"error": {"code": "card_declined"}}', calls_model=False) == ()
    assert billing_sums(402, '{"error": {"code": "402"}}', calls_model=False) == ()
