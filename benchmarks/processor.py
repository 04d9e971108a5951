"""What the span processor costs an app, against the stock BatchSpanProcessor with OTLP encoding.

Targets: at most 0.15 of its CPU a span in calm, 0.25 with 30% of attempts retried, and 1/100 of its gzipped bytes.
Run from the repository's root: python -m benchmarks.processor [--seconds N]
"""

import argparse
import gzip
import random
import time
from functools import partial
from itertools import chain, islice
from statistics import median

import httpx
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context

import stormwatch
from benchmarks.pairs import added, growth, machine, rounds, shares, spread, stand_ins
from tests.support.sink import running_sink

RETRY_SHARE = 0.3
BATCH = 200  # Requests. Their spans nearly fill one of the stock processor's batches of 512.
REQUESTS_A_SECOND = 1000
BATCHES_A_SECOND = REQUESTS_A_SECOND // BATCH
ROUTES, TARGETS = 10, 5
MILLISECOND = 1_000_000
LIBRARY = "opentelemetry.instrumentation.httpx"


class Encoding(SpanExporter):
    """The OTLP exporter's work short of the network, which flatters it."""

    def __init__(self, *, compress=False):
        self.bytes = 0
        self._compress = compress

    def export(self, spans):
        body = encode_spans(spans).SerializeToString()
        self.bytes += len(gzip.compress(body) if self._compress else body)
        return SpanExportResult.SUCCESS


def traffic(requests, seed=1, routes=ROUTES, targets=TARGETS, retry_share=RETRY_SHARE):
    """For each request its server span's attributes, and those of its attempts, as OTel's instrumentations set them."""
    chance = random.Random(seed)
    for _ in range(requests):
        route, host, item = chance.randrange(routes), f"api-{chance.randrange(targets)}.test", chance.randrange(10**6)
        inbound = {
            "http.request.method": "GET",
            "http.route": f"/shop-{route}/{{item}}",
            "url.scheme": "http",
            "url.path": f"/shop-{route}/{item}",
            "server.address": "shop.test",
            "server.port": 8000,
            "client.address": f"10.0.{chance.randrange(256)}.{chance.randrange(256)}",
            "client.port": chance.randrange(30_000, 60_000),
            "network.protocol.version": "1.1",
            "user_agent.original": "python-httpx/0.28.1",
            "http.response.status_code": 200,
        }
        outbound = {
            "http.request.method": "GET",
            "url.full": f"https://{host}/v1/items/{item}",
            "server.address": host,
            "server.port": 443,
            "network.protocol.version": "1.1",
        }
        attempts = []
        while chance.random() < retry_share:
            attempts.append(outbound | {"http.response.status_code": 503, "error.type": "503"})
        yield inbound, [*attempts, outbound | {"http.response.status_code": 200}], chance.randint(5, 90) * MILLISECOND


def play(tracer, requests, began):
    for nth, (inbound, attempts, latency) in enumerate(requests):
        now = began + nth * 10**9 // REQUESTS_A_SECOND
        root = tracer.start_span(
            f"GET {inbound['http.route']}", kind=SpanKind.SERVER, attributes=inbound, start_time=now
        )
        parent = set_span_in_context(root)
        for attributes in attempts:
            span = tracer.start_span("GET", parent, SpanKind.CLIENT, attributes, start_time=now)
            if "error.type" in attributes:
                span.set_status(StatusCode.ERROR)
            span.end(now := now + latency + nth * 7919 % MILLISECOND)
        root.end(now)


def provider(*processors, **options):
    made = TracerProvider(resource=Resource.create({"service.name": "shop"}), **options)
    for processor in processors:
        made.add_span_processor(processor)
    return made


def spans_in(requests):
    return sum(1 + len(attempts) for _, attempts, _ in requests)


def cpu(tracing, requests, began, *, flush=True):
    """Microseconds in every thread of the process, until the processor has handed over all that it holds."""
    tracer, started = tracing.get_tracer(LIBRARY), time.process_time()
    play(tracer, requests, began)
    if flush:
        tracing.force_flush()
    return (time.process_time() - started) * 1e6


def batch_costs(tracing, batches, flush_every):
    """One steady stream of new requests, so that what is done once a second is shared among a second's spans."""
    began = int(time.time()) * 10**9
    for nth, batch in enumerate(batches):
        yield cpu(tracing, batch, began + nth * 10**9 // BATCHES_A_SECOND, flush=(nth + 1) % flush_every == 0)


def by_second(amounts):
    return [sum(amounts[start : start + BATCHES_A_SECOND]) for start in range(0, len(amounts), BATCHES_A_SECOND)]


def compare_cpu(hub, seconds, retry_share):
    count, tenth = seconds * BATCHES_A_SECOND, ParentBasedTraceIdRatio(0.1)
    batches = [list(traffic(BATCH, seed, retry_share=retry_share)) for seed in range(count + 2)]  # Two warm up.
    ours = provider(stormwatch.StormwatchSpanProcessor(hub=hub, token="dummy"))
    providers = {
        "none": provider(),
        "stock": provider(BatchSpanProcessor(Encoding())),
        "ours": ours,
        "sampled": provider(sampler=tenth),
        "wrapped": provider(sampler=stormwatch.CountingSampler(tenth)),
    }
    # Each sends as often as it would at this rate: the stock processor when a batch is full, and ours once a second.
    arms = {
        name: partial(next, batch_costs(each, batches, BATCHES_A_SECOND if each is ours else 1))
        for name, each in providers.items()
    }
    spans = by_second([spans_in(batch) for batch in batches[2:]])
    costs = {name: shares(by_second(values), spans) for name, values in rounds(arms, count).items()}
    stock, own = added(costs["stock"], costs["none"]), added(costs["ours"], costs["none"])
    print(f"\nµs of CPU a span with {retry_share:.0%} of attempts retried: median and quartiles of {seconds} seconds.")
    print(f"  the SDK with no processor      {spread(costs['none'], '.1f')}")
    print(f"  added by the stock processor   {spread(stock, '.1f')}")
    print(f"  added by stormwatch's          {spread(own, '.1f')}")
    print(f"  stormwatch's ÷ stock           {spread(shares(own, stock), '.2f')}")
    print(f"  added by CountingSampler(10%)  {spread(added(costs['wrapped'], costs['sampled']), '.1f')}")
    lots = {size: list(traffic(size, retry_share=retry_share)) for size in (BATCH, 10 * BATCH)}
    times = growth(lambda size: cpu(ours, lots[size], time.time_ns(), flush=False), BATCH)
    print(f"Ten times the spans cost {times} times the CPU.")
    for each in providers.values():
        each.shutdown()


def compare_between_requests(hub, target, count=60, batch=64):
    """In an app, other work comes between spans and empties the CPU's caches. Here that work is a real request."""
    providers = {
        "none": provider(),
        "stock": provider(BatchSpanProcessor(Encoding())),
        "ours": provider(stormwatch.StormwatchSpanProcessor(hub=hub, token="dummy")),
    }

    def cost(name, requests):
        tracer, started = providers[name].get_tracer(LIBRARY), time.process_time()
        for request in islice(requests, batch):
            play(tracer, [request], time.time_ns())
            client.get(target)
        if name == "stock":
            providers[name].force_flush()
        return (time.process_time() - started) * 1e6 / (2 * batch)

    requests = list(traffic(batch * (count + 2), retry_share=0))
    with httpx.Client(trust_env=False) as client:
        costs = rounds({name: partial(cost, name, iter(requests)) for name in providers}, count)
    stock, own = (median(added(costs[name], costs["none"])) for name in ("stock", "ours"))
    print(f"\nµs added to a span in calm, with a loopback request between spans: medians of {count} rounds.")
    print(f"  the stock processor {stock:.1f}, stormwatch's {own:.1f}, or {own / stock:.2f} of it")
    for each in providers.values():
        each.shutdown()


def compare_bytes(routes, targets, seconds=10):
    """Ours in real time, so that it sends as it would in an app. The stock processor sends by the batch."""
    tenths = [list(traffic(REQUESTS_A_SECOND // 10, nth, routes, targets)) for nth in range(10 * seconds)]
    otlp = Encoding(compress=True)
    peer = provider(BatchSpanProcessor(otlp, max_queue_size=10 * seconds * REQUESTS_A_SECOND))
    play(peer.get_tracer(LIBRARY), chain(*tenths), time.time_ns())
    peer.shutdown()
    with running_sink() as sink:
        # Spans are played before the times at which they end. Sending early in a second catches none from the next.
        time.sleep((0.2 - time.time()) % 1)
        tracing = provider(stormwatch.StormwatchSpanProcessor(hub=sink.url, token="dummy"))
        began = time.time_ns()
        for nth, requests in enumerate(tenths):
            start = began + nth * 100 * MILLISECOND
            time.sleep(max(start - time.time_ns(), 0) / 1e9)
            play(tracing.get_tracer(LIBRARY), requests, start)
        tracing.shutdown()
        bodies = sum(len(request.body) for request in sink.server.received)
        assert sink.total()["inbound"] == seconds * REQUESTS_A_SECOND
    sizes = f"gzipped OTLP {otlp.bytes // seconds:,}, stormwatch {bodies // seconds:,}"
    print(f"  routes {routes:2}, targets {targets}: {sizes}, or 1/{otlp.bytes / bodies:.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=20, help="of traffic, for the CPU")
    seconds = parser.parse_args().seconds
    with stand_ins() as (hub, target, _):
        for retry_share in (0, RETRY_SHARE):
            compare_cpu(hub, seconds, retry_share)
        compare_between_requests(hub, target)
    print(f"\nBytes of body a second, at {REQUESTS_A_SECOND:,} requests a second:")
    for routes, targets in ((1, 1), (3, 2), (ROUTES, TARGETS)):
        compare_bytes(routes, targets)
    print(machine())


if __name__ == "__main__":
    main()
