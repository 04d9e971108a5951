"""The span processor in someone else's process."""

import gzip
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import requests
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import (
    NonRecordingSpan,
    SpanContext,
    SpanKind,
    Status,
    StatusCode,
    TraceFlags,
    set_span_in_context,
)

from stormwatch import StormwatchSpanProcessor
from stormwatch.agent.tracing import reporter
from stormwatch.agent.tracing.span_tree import SpanTree
from stormwatch.core.keys import Edge, Route
from tests.support.app import SDK_ERRORS, asker, expected_fault, needs_httpx2_spans, retrying, sender
from tests.support.memory import tracing_memory
from tests.support.sink import running_sink
from tests.support.upstream import Reply
from tests.support.waiting import eventually

HTTP = {"http.request.method": "GET", "url.full": "http://stock.test/items"}


def client_span(app, attributes, *, failed=False, name="call"):
    with app.tracer.start_as_current_span(name, kind=SpanKind.CLIENT, attributes=attributes) as span:
        if failed:
            span.set_status(Status(StatusCode.ERROR))


@pytest.fixture
def traced(app):
    return app.trace(app.processor(), instrumentors=())


@pytest.mark.parametrize(
    ("request_attributes", "failure", "success", "target"),
    [
        (HTTP, {"http.response.status_code": 503}, {"http.response.status_code": 200}, "stock.test:80"),
        (
            {"http.method": "GET", "http.url": "https://stock.test/items"},
            {"http.status_code": 503},
            {"http.status_code": 404},
            "stock.test:443",
        ),
        (
            {"rpc.system": "grpc", "rpc.service": "shop.Stock", "rpc.method": "Get"},
            {"rpc.grpc.status_code": 14},
            {"rpc.grpc.status_code": 0},
            "shop.Stock",
        ),
        ({"db.system": "postgresql", "server.address": "db.test", "server.port": 5432}, {}, {}, "db.test:5432"),
        ({"gen_ai.provider.name": "openai", "gen_ai.request.model": "big"}, {}, {}, "openai"),
        ({"messaging.system": "kafka"}, {}, {}, "kafka"),
    ],
    ids=["http", "old-http", "rpc", "database", "gen_ai", "messaging"],
)
def test_each_convention_shows_its_retry(traced, request_attributes, failure, success, target):
    with traced.request():
        client_span(traced, request_attributes | failure, failed=True)
        client_span(traced, request_attributes | success)
    counts = traced.counts(target=target)
    assert (counts["attempts"], counts["failures"], counts["retries"]) == (2, 1, 1)
    assert sum(value for name, value in counts.sums.items() if name.startswith("latency:")) == 2


class PublicOnly:
    """A span of an SDK that has renamed its private fields."""

    def __init__(self, span):
        vars(self)["span"] = span

    def __getattr__(self, name):
        return getattr(self.span, "renamed" if name.startswith("_") else name)

    def __setattr__(self, name, value):
        setattr(self.span, name, value)


def test_the_sdks_private_fields_are_not_needed(app, monkeypatch):
    processor = app.processor()
    start, end = processor.on_start, processor.on_end
    monkeypatch.setattr(processor, "on_start", lambda span, parent_context: start(PublicOnly(span), parent_context))
    monkeypatch.setattr(processor, "on_end", lambda span: end(PublicOnly(span)))
    with app.trace(processor, instrumentors=()).request():
        client_span(app, HTTP, failed=True)
        client_span(app, HTTP | {"http.response.status_code": 200})
    counts = app.counts()
    assert (counts["inbound"], counts["dropped"], counts["retries"], counts["caused"]) == (1, 1, 1, 2)


@pytest.mark.parametrize("asked", [10**17, 10**400])
def test_an_absurd_retry_after_costs_no_count(traced, asked):
    with traced.request():
        for status in (429, 200):
            reply = {"http.response.status_code": status, "http.response.header.retry-after": [str(asked)]}
            client_span(traced, HTTP | reply)
    counts = traced.counts()
    assert (counts["attempts"], counts["early_retries"], counts["asked_seconds"]) == (2, 1, 31 * 86_400)


def test_a_message_delivered_again_repeats_its_attempt(traced):
    message = {"messaging.system": "rabbitmq", "messaging.message.id": "m1"}
    for status in (503, 200):
        with traced.tracer.start_as_current_span("orders process", kind=SpanKind.CONSUMER, attributes=message):
            client_span(traced, HTTP | {"http.response.status_code": status})
    counts = traced.counts()
    assert (counts["inbound"], counts["redeliveries"], counts["attempts"], counts["retries"]) == (2, 1, 2, 1)


@pytest.mark.parametrize(("remote", "retries"), [(True, 1), (False, 0)], ids=["its sender", "a polling loop"])
def test_a_message_with_no_id_is_known_by_a_parent_from_another_process(traced, remote, retries):
    parent = set_span_in_context(NonRecordingSpan(SpanContext(1, 2, remote, TraceFlags(TraceFlags.SAMPLED))))
    for status in (503, 200):
        with traced.tracer.start_as_current_span("orders process", parent, SpanKind.CONSUMER):
            client_span(traced, HTTP | {"http.response.status_code": status})
    counts = traced.counts()
    assert (counts["attempts"], counts["retries"]) == (2, retries)


def test_many_threads_lose_no_count(traced):
    def serve(_):
        with traced.request():
            for status in (503, 200):
                client_span(traced, HTTP | {"http.response.status_code": status})

    with ThreadPoolExecutor(8) as pool:
        for done, _ in enumerate(pool.map(serve, range(1000))):
            if done % 200 == 0:
                traced.provider.force_flush()
    counts = traced.counts()
    assert (counts["inbound"], counts["calls"], counts["retries"], counts["caused"]) == (1000, 1000, 1000, 2000)


def test_retries_under_a_request_that_has_not_ended_are_reported_unasked(traced):
    with traced.request():
        for _ in range(3):
            client_span(traced, HTTP | {"http.response.status_code": 503})
        eventually(lambda: traced.sink.total()["retries"] == 2)


def test_two_processors_for_two_hubs_each_count_everything(app):
    with running_sink() as other:
        app.trace(app.processor(), StormwatchSpanProcessor(hub=other.url))
        with app.request():
            client_span(app, HTTP)
        assert app.counts()["caused"] == other.total()["caused"] == 1


def test_odd_attributes_raise_nothing_and_still_count(traced):
    names = ["http.response.status_code", "url.full", "server.port", "gen_ai.request.model", "http.route", "rpc.system"]
    values = [True, -1, float("nan"), "", "\x00\ud800", "http://[", ("a", "b"), b"\xff", 2**80]
    for name in names:
        for value in values:
            with traced.tracer.start_as_current_span("", kind=SpanKind.SERVER, attributes={name: value}):
                client_span(traced, HTTP | {name: value})
    counts = traced.counts()
    assert counts["attempts"] == counts["inbound"] == len(names) * len(values)


@pytest.mark.parametrize("step", ["add", "end"])
def test_a_fault_of_ours_is_logged_once_and_never_reaches_the_app_or_its_exporter(app, monkeypatch, caplog, step):
    exporter = InMemorySpanExporter()
    app.trace(app.processor(), SimpleSpanProcessor(exporter))
    monkeypatch.setattr(SpanTree, step, lambda *args: 1 / 0)
    with expected_fault():
        for _ in range(3):
            client_span(app, HTTP)
        app.provider.force_flush()
    assert (len(exporter.get_finished_spans()), caplog.text.count("a fault in")) == (3, 1)


def test_neither_our_traffic_nor_an_exporters_is_counted_or_traced(app, upstream):
    upstream.script = lambda request: Reply(200, b"")
    seen = InMemorySpanExporter()
    exporting = BatchSpanProcessor(OTLPSpanExporter(endpoint=upstream.url + "/v1/traces"))
    app.install().trace(exporting, SimpleSpanProcessor(seen)).sink.switch("shed", share=1.0)
    with app.request():
        pass
    app.provider.force_flush()
    assert [request.path for request in upstream.received] == ["/v1/traces"]
    counts = app.counts()
    assert (counts["inbound"], counts["attempts"], counts["refused_calls"]) == (1, 0, 0)
    assert [span.name for span in seen.get_finished_spans()] == ["/ask"]


def growth(work):
    """Bytes that a second run of `work` leaves behind, once the first has filled every bounded table."""
    with tracing_memory(__file__) as held:
        work(0)
        filled = held()
        work(1)
        return held() - filled


def test_spans_that_never_end_leave_nothing_behind(traced):
    tracer = traced.tracer

    def leak(run):
        for _ in range(1000):
            root = tracer.start_span("GET", kind=SpanKind.SERVER)
            tracer.start_span("call", trace.set_span_in_context(root), SpanKind.CLIENT, HTTP)

    assert growth(leak) < 100_000  # Keeping them would take 2 MB.


def test_an_endless_request_and_an_endless_chain_of_spans_stay_bounded(app, monkeypatch):
    # Only this thread's memory is measured, so the exporter's thread must not count spans at times of its own.
    monkeypatch.setattr("stormwatch.link.counts_exporter.INTERVAL", 3600)
    traced = app.trace(app.processor(), instrumentors=())
    tracer = traced.tracer
    last = tracer.start_span("main")

    def work(run):
        nonlocal last
        for item in range(2100):
            attributes = HTTP | {"url.full": f"http://stock.test/{run}/{item}", "http.response.status_code": 503}
            last = tracer.start_span("step", trace.set_span_in_context(last))
            tracer.start_span("call", trace.set_span_in_context(last), SpanKind.CLIENT, attributes).end()
            last.end()
        traced.provider.force_flush()

    assert growth(work) < 400_000  # Keeping them would take 3 MB.
    assert traced.counts()["attempts"] == 4200


def test_unbounded_names_overflow_into_other(traced):
    for n in range(700):
        with traced.request(f"/route-{n}"):
            client_span(traced, HTTP | {"url.full": f"http://host-{n}.test/"})
    assert (traced.counts(target="other")["attempts"], traced.counts()["attempts"]) == (200, 700)
    assert (traced.counts(route="other")["inbound"], traced.counts()["inbound"]) == (200, 700)
    for kind in (Edge, Route):
        assert len({row.key for row in traced.sink.rows if isinstance(row.key, kind)}) == 501


def test_ids_in_paths_never_become_labels(traced):
    for n in range(20):
        traced.tracer.start_span(f"GET /users/{n}", kind=SpanKind.SERVER, attributes={"url.path": f"/users/{n}"}).end()
    assert traced.counts(route="(no route)")["inbound"] == 20


def test_rows_that_nothing_collects_are_dropped_and_the_hub_is_told(app, monkeypatch):
    monkeypatch.setattr(reporter, "MAX_UNCOLLECTED_ROWS", 10)
    monkeypatch.setattr("stormwatch.link.counts_exporter.INTERVAL", 3600)
    traced = app.trace(app.processor(), instrumentors=())
    for second in range(1, 1001):
        traced.tracer.start_span("GET", kind=SpanKind.SERVER, start_time=second * 10**9).end(second * 10**9)
    kept = traced.counts()["inbound"]
    assert kept <= 100
    assert kept + traced.sink.deliveries[-1].dropped_rows == 1000


def test_a_span_counts_as_it_stood_at_its_end_although_it_is_counted_later(app):
    traced = app.trace(app.processor(), instrumentors=())
    with traced.tracer.start_as_current_span("job") as job:
        first = traced.tracer.start_span("GET", kind=SpanKind.CLIENT, attributes=HTTP)
        first.end()
        job.set_attribute("gen_ai.request.model", "named-too-late")
        traced.tracer.start_span("GET", trace.set_span_in_context(first), SpanKind.CLIENT, HTTP).end()
    assert (traced.counts(model="")["attempts"], traced.counts(model="named-too-late")["attempts"]) == (1, 1)


@pytest.mark.parametrize("mode", ["observe", "enforce"])
@needs_httpx2_spans
def test_no_query_credential_prompt_or_body_leaves_the_app(app, upstream, caplog, mode):
    secret = "hunter" + "secret"
    upstream.script = lambda request: Reply(
        429, f'{{"error": "{secret}"}}'.encode(), {"retry-after-ms": "1", "x": secret}
    )
    app.install(mode=mode).trace()
    if mode == "enforce":
        app.sink.switch("no-retries")
    url = f"http://{secret}:{secret}@{upstream.target}/accounts/{secret}?key={secret}#{secret}"
    inbound = {
        "http.request.method": "GET",
        "url.path": f"/users/{secret}",
        "url.query": secret,
        "client.address": secret,
    }
    with app.tracer.start_as_current_span(f"GET /users?{secret}", kind=SpanKind.SERVER, attributes=inbound):
        for sdk in ("openai", "anthropic"):
            with suppress(*SDK_ERRORS):
                retrying(asker(sdk, upstream, api_key=secret, default_query={"key": secret}))(secret)
        for client in ("httpx", "httpx2-async", "requests", "urllib3"):
            sender(client)(url, f'{{"model": "{secret}"}}'.encode(), {"cookie": secret})
        requests.get(f"{upstream.url}?{secret}")
        client_span(app, {"db.system": "postgresql", "db.statement": f"SELECT '{secret}'"}, name=secret, failed=True)
    assert app.counts()["attempts"] == len(upstream.received) + 1
    assert all(secret in f"{request.path}{request.body}" for request in upstream.received)
    for request in app.sink.server.received:
        assert secret not in f"{request.path}{request.headers}{request.body and gzip.decompress(request.body)}"
    assert not [record for record in caplog.records if record.name == "stormwatch"]
