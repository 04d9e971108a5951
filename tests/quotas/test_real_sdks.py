"""Quotas, billing codes and billed failures, from the real SDKs, against a provider that counts."""

import gzip
import json
from collections import Counter
from contextlib import suppress

import httpx
import openai
import pytest
import zstandard
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.instrumentation.genai.openai import OpenAIInstrumentor
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from stormwatch.core import sums
from stormwatch.core.counts import total
from stormwatch.core.keys import Edge
from stormwatch.core.semantics.billing import probably_billed
from stormwatch.detect.report import status_report
from stormwatch.detect.traffic.totals import TrafficTotals
from stormwatch.otlp.assembler import TraceAssembler
from stormwatch.otlp.from_protobuf import decode_protobuf
from stormwatch.spans.model_spans import ModelSpanReader
from tests.support.app import CLIENTS, INSTRUMENTORS, SDK_ERRORS, SDKS, asker, run, sender
from tests.support.clocked_hub import CHAT, traffic
from tests.support.upstream import HANG, Reply

KEYS = {"dummy-key-of-team-one": 100, "dummy-key-of-team-two": 50}
SPENT = {
    "message": "You exceeded your current quota, please check your plan and billing details.",
    "type": "insufficient_quota",
    "code": "insufficient_quota",
}


class Provider:
    """Each key has a quota of its own, and every request uses some of it."""

    def __init__(self, *, names_organisation=False):
        self.used = Counter()
        self._names_organisation = names_organisation

    def __call__(self, request):
        key = request.headers.get("x-api-key") or request.headers["authorization"].removeprefix("Bearer ")
        self.used[key] += 1
        name = "anthropic-ratelimit-requests-{}" if "x-api-key" in request.headers else "x-ratelimit-{}-requests"
        headers = {name.format("limit"): KEYS[key], name.format("remaining"): KEYS[key] - self.used[key]}
        return Reply(headers=headers | ({"openai-organization": key[-3:]} if self._names_organisation else {}))

    @property
    def left(self):
        return {(KEYS[key], KEYS[key] - used) for key, used in self.used.items()}


def refusal(status, error, *, compressed=False):
    body, headers = json.dumps({"error": error}).encode(), {"retry-after-ms": "1"}
    if compressed:
        body, headers = gzip.compress(body), headers | {"content-encoding": "gzip"}
    return lambda request: Reply(status, body, headers)


def status_of(rows):
    return status_report(TrafficTotals(rows), [], lambda edge: None, records=0, skipped=0)


def quotas_in(rows):
    [edge] = status_of(rows)["edges"]
    return {(quota["limit"], quota["remaining"]) for quota in edge["quota"]}


@pytest.fixture
def traced(app, monkeypatch):
    """Trace the app in one way, and return a function that stops it and gives the rows of its edges."""

    def start(way):
        monkeypatch.setenv("OTEL_INSTRUMENTATION_HTTP_CAPTURE_HEADERS_CLIENT_RESPONSE", ".*ratelimit.*,openai-org.*")
        exporter, instrumentors = InMemorySpanExporter(), (*INSTRUMENTORS, OpenAIInstrumentor)
        if way == "guard and spans":
            app.install().trace(instrumentors=instrumentors)
        else:
            app.trace(SimpleSpanProcessor(exporter) if way == "otlp" else app.processor(), instrumentors=instrumentors)

        def rows():
            assembler = TraceAssembler()
            assembler.add(decode_protobuf(encode_spans(exporter.get_finished_spans()).SerializeToString()).spans)
            app.stop()
            return [row for row in (*assembler.finish(), *app.sink.rows) if isinstance(row.key, Edge)]

        return rows

    return start


@pytest.mark.parametrize("sdk", SDKS)
def test_the_guard_reads_each_accounts_quota_and_sends_no_key(app, upstream, sdk):
    upstream.script = provider = Provider()
    app.install()
    for key, calls in zip(KEYS, (3, 2), strict=True):
        ask = asker(sdk, upstream, api_key=key)
        for _ in range(calls):
            run(ask)
    app.stop()

    assert quotas_in(app.sink.rows) == provider.left == {(100, 97), (50, 48)}
    assert sum(each.replies for each in app.sink.total().quotas) == len(upstream.received)
    sent = [gzip.decompress(each.body) for each in app.sink.server.received if each.body]
    assert sent
    assert not any(b"dummy-key" in body for body in sent)


@pytest.mark.parametrize("client", CLIENTS)
def test_the_guard_reads_quotas_and_billing_codes_under_each_client(app, upstream, client):
    upstream.script = provider = Provider()
    app.install()
    for key in KEYS:
        sender(client)(upstream.url, headers={"Authorization": f"Bearer {key}"})
    upstream.script = refusal(400, {"code": "blocked_api_access"}, compressed=True)
    assert b"blocked_api_access" in sender(client)(upstream.url)[2]
    app.stop()

    assert quotas_in(app.sink.rows) == provider.left
    assert app.sink.total()["billing:blocked_api_access"] == 1


@pytest.mark.parametrize("client", ["httpx", "httpx2", *SDKS])
def test_a_billing_code_is_read_from_a_body_that_only_the_client_can_decompress(app, upstream, client):
    body = zstandard.compress(json.dumps({"error": SPENT}).encode())
    upstream.script = lambda request: Reply(429, body, {"content-encoding": "zstd", "retry-after-ms": "1"})
    app.install()
    if client in SDKS:
        with pytest.raises(SDK_ERRORS, match="current quota"):
            run(asker(client, upstream))
    else:
        assert b"insufficient_quota" in sender(client)(upstream.url)[2]
    app.stop()

    assert app.sink.total()["billing:insufficient_quota"] == len(upstream.received) > 0


def test_a_body_that_cannot_be_decompressed_reaches_the_app_as_it_came(app, upstream):
    upstream.script = lambda request: Reply(429, b"not compressed at all", {"content-encoding": "zstd"})
    app.install()
    with httpx.stream("GET", upstream.url) as response:
        assert b"".join(response.iter_raw()) == b"not compressed at all"


@pytest.mark.parametrize("way", ["processor", "otlp", "guard and spans"])
def test_spans_give_quotas_and_tokens(app, traced, upstream, way):
    upstream.script = provider = Provider(names_organisation=True)
    stop = traced(way)
    for key in (*KEYS, *KEYS):
        with app.request():
            asker("openai", upstream, api_key=key)()
    rows = stop()

    assert quotas_in(rows) == provider.left
    counted = total(row.counters for row in rows)
    assert counted[sums.ATTEMPTS] == len(upstream.received) == sum(each.replies for each in counted.quotas)
    assert counted[sums.INPUT_TOKENS] == counted[sums.OUTPUT_TOKENS] == counted[sums.METERED_CALLS] > 0


def test_the_proxy_reads_each_accounts_quota(proxy, upstream):
    upstream.script = provider = Provider()
    for key in (*KEYS, *KEYS):
        proxy.sdk(api_key=key).chat.completions.create(model="gpt-4o", messages=[])
    proxy.wait_for_attempts(4)

    assert {(each.limit, each.remaining) for each in proxy.counted().quotas} == provider.left


@pytest.mark.parametrize(
    ("sdk", "status", "error", "code"),
    [
        ("openai", 429, SPENT, "insufficient_quota"),
        ("openai-async", 402, {"message": "Payment required."}, "402"),
        ("anthropic", 429, {"details": {"error_code": "enforced_spend_limit_reached"}}, "enforced_spend_limit_reached"),
        ("openai", 429, SPENT | {"type": "requests", "code": "rate_limit_exceeded"}, None),
    ],
)
def test_the_guard_tells_billing_from_a_throttle(app, upstream, sdk, status, error, code):
    upstream.script = refusal(status, error)
    app.install()
    with pytest.raises(SDK_ERRORS):
        run(asker(sdk, upstream))

    assert app.counts()[sums.BILLING_ERRORS] == (len(upstream.received) if code else 0)
    [edge] = status_of(app.sink.rows)["edges"]
    assert (edge["billing"] or {}).get("code") == code
    assert any("retrying cannot help; this is billing" in note and code in note for note in edge["notes"]) == bool(code)


@pytest.mark.parametrize("way", ["processor", "otlp"])
def test_spans_show_billing_by_its_status_but_not_by_an_sdks_words(app, traced, upstream, way):
    stop = traced(way)
    for status, model in ((429, "words"), (402, "status")):
        upstream.script = refusal(status, SPENT | {"type": None, "code": None})
        with pytest.raises(openai.APIStatusError), app.request():
            asker("openai", upstream)(model=model)

    codes = {edge["model"]: edge["billing"] and edge["billing"]["code"] for edge in status_of(stop())["edges"]}
    assert codes == {"words": None, "status": "402"}


@pytest.mark.parametrize("span_is_late", [False, True])
def test_an_sdks_span_that_quotes_the_reply_gives_its_code(span_is_late):
    reader, refused = ModelSpanReader(), traffic(calls=1, failures=1)(1000)
    rows = reader.add_to(refused) if span_is_late else []
    message = f"openai.RateLimitError\nError code: 429 - { {'error': SPENT} }"
    reader.read(CHAT.owner, 1001, {"gen_ai.request.model": CHAT.model}, message)
    rows += reader.add_to([] if span_is_late else refused)

    [edge] = status_of(rows)["edges"]
    assert edge["billing"]["code"] == "insufficient_quota"


@pytest.mark.parametrize(("status", "error"), [(429, SPENT), (400, {"code": "blocked_api_access"})])
def test_the_proxy_reads_a_billing_code_and_passes_the_reply_on(proxy, upstream, status, error):
    upstream.script = refusal(status, error, compressed=True)
    with pytest.raises(openai.APIStatusError) as raised:
        proxy.sdk().chat.completions.create(model="gpt-4o", messages=[])

    assert raised.value.code == error["code"]
    assert proxy.counted()[f"billing:{error['code']}"] == len(upstream.received)


def stream(event, **more):
    return Reply(200, f"data: {json.dumps(event)}\n\n".encode(), {"content-type": "text/event-stream"}, **more)


FAILURES = {
    "throttled": (Reply(429), 0),
    "unavailable": (Reply(503), 0),
    "dropped before a reply": (Reply(None), 0),
    "timed out at a gateway": (Reply(504), 1),
    "cut off mid-stream": (stream({"choices": []}, chunked=True, then="drop"), 1),
    "an error in the stream": (stream({"error": {"type": "server_error"}}), 1),
}


def read_stream(client):
    with suppress(Exception):
        list(client.chat.completions.create(model="gpt-4o", messages=[], stream=True))


@pytest.mark.parametrize("name", FAILURES)
def test_only_a_failure_that_the_provider_worked_on_is_taken_as_billed(app, upstream, name):
    reply, billed = FAILURES[name]
    upstream.script = lambda request: reply
    app.install()
    read_stream(openai.OpenAI(base_url=upstream.url, api_key="dummy", max_retries=0))

    counted = app.counts()
    assert (len(upstream.received), counted[sums.FAILURES], probably_billed(counted.sums)) == (1, 1, billed)


@pytest.mark.parametrize("name", FAILURES)
def test_the_proxy_agrees_on_what_is_billed(proxy, upstream, name):
    reply, billed = FAILURES[name]
    upstream.script = lambda request: reply
    read_stream(proxy.sdk(max_retries=0))
    proxy.wait_for_attempts(1)

    assert probably_billed(proxy.counted().sums) == billed


def test_a_timeout_is_billed_unless_the_request_was_never_sent(app, upstream):
    upstream.script = lambda request: HANG
    app.install()
    with httpx.Client(limits=httpx.Limits(max_connections=0), timeout=0.01) as full, pytest.raises(httpx.PoolTimeout):
        full.get(upstream.url)
    with pytest.raises(httpx.ReadTimeout):
        httpx.get(upstream.url, timeout=httpx.Timeout(60, read=0.01), verify=False)

    counted = app.counts()
    assert (counted[sums.TIMEOUTS], probably_billed(counted.sums)) == (2, 1)


def test_a_failover_is_counted_on_the_edge_that_it_left(app, upstream):
    upstream.script = lambda request: 429 if request.json["model"] == "small" else 200
    app.install().trace()
    ask = asker("openai", upstream, max_retries=0)
    with app.request():
        with suppress(openai.RateLimitError):
            ask(model="small")
        ask(model="big")

    assert app.counts(model="small")[sums.FAILED_OVER] == app.counts(model="big")[sums.FAILOVERS] == 1


def test_anthropics_empty_balance_is_billing_though_it_has_no_code(app, upstream):
    message = "Your credit balance is too low to access the Anthropic API."
    upstream.script = refusal(400, {"type": "invalid_request_error", "message": message})
    app.install()
    with pytest.raises(SDK_ERRORS):
        asker("anthropic", upstream)()
    app.stop()

    [edge] = status_of(app.sink.rows)["edges"]
    assert "is used up, so retrying cannot help; this is billing" in edge["billing"]["text"]
