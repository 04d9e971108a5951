"""Collects the counters of each service and edge, and the ratios that are worked out from them."""

from collections.abc import Callable, Collection, Iterable, Mapping
from heapq import nlargest
from itertools import islice
from typing import Any, NamedTuple

from stormwatch.core import sums
from stormwatch.core.breakers import is_only_of_breakers
from stormwatch.core.counts import CounterSet
from stormwatch.core.keys import Edge
from stormwatch.detect import notes
from stormwatch.detect.traffic.totals import TrafficTotals, quotient, share_of
from stormwatch.hub.hub import Hub
from stormwatch.hub.metrics.families import Scrape

MAX_LISTED = 10_000
"""/metrics lists at most this many edges, and this many services, so that a large fleet cannot swamp Prometheus."""

_WINDOW_SECONDS = 30
_EDGES_PER_LOCK = 200


# Each counter is the metric's name, the sum that it reports, and its HELP text.
_SERVICE_COUNTERS = (
    ("inbound_requests_total", sums.INBOUND, "Requests and messages that the service received."),
    ("inbound_errors_total", sums.INBOUND_ERRORS, "Inbound requests that ended in an error."),
    ("redeliveries_total", sums.REDELIVERIES, "Inbound messages that were delivered again."),
    ("client_retries_total", sums.CLIENT_RETRIES, "Inbound requests that repeated a failed one."),
)
_EDGE_COUNTERS = (
    ("attempts_total", sums.ATTEMPTS, "Outbound requests on the wire: first attempts and retries."),
    ("retries_total", sums.RETRIES, "Attempts that repeated a failed one."),
    ("failures_total", sums.FAILURES, "Attempts that failed, such as those that got no reply, a 429 or a 5xx."),
    ("failovers_total", sums.FAILOVERS, "Calls that this edge took over after another edge failed."),
    ("rate_limited_total", sums.HTTP_429, "Attempts that were answered with 429."),
    ("breaker_transitions_total", sums.BREAKER_TRANSITIONS, "Times that a circuit breaker on the edge changed state."),
    ("breaker_flaps_total", sums.BREAKER_FLAPS, "Times that a circuit breaker opened again soon after it closed."),
)
# A missing sum is unknown, and gets no sample. But these are 0 if the source reports the sum that they are part of.
_PART_OF = {
    sums.INBOUND_ERRORS: sums.INBOUND,
    sums.REDELIVERIES: sums.INBOUND,
    sums.FAILURES: sums.ATTEMPTS,
    sums.BREAKER_FLAPS: sums.BREAKER_TRANSITIONS,
}


class _EdgeReading(NamedTuple):
    """A copy of one edge's figures, taken under the monitor's lock so that it can be used without the lock."""

    counters: CounterSet
    expected_ratio: float | None
    breakers_open: int | None


def collect(hub: Hub, scrape: Scrape) -> None:
    monitor = hub.monitor
    with monitor.lock:
        known = monitor.totals.edges
        in_storms = dict.fromkeys(storm.edge for storm in monitor.open_storms())  # These are always listed.
        edges = [*_busiest([edge for edge in known if edge not in in_storms], monitor.activity), *in_storms]
        unlisted = len(known.keys() - edges)
    if unlisted:
        hub.health.metrics_full(MAX_LISTED)
    readings: dict[Edge, _EdgeReading] = {}
    # The lock is released between batches, so that scraping a large fleet does not hold up the detector.
    for start in range(0, len(edges), _EDGES_PER_LOCK):
        with monitor.lock:
            readings |= {edge: _read(hub, edge) for edge in edges[start : start + _EDGES_PER_LOCK] if edge in known}
    _services(hub, scrape)
    _edges(scrape, readings, TrafficTotals(monitor.recent_rows_of(readings, _WINDOW_SECONDS)))
    text = f"Edges that these metrics leave out, because only the busiest {MAX_LISTED} are listed."
    scrape.family("unlisted_edges", text).add({}, unlisted)


def _services(hub: Hub, scrape: Scrape) -> None:
    totals = hub.monitor.totals
    with hub.monitor.lock:
        owners = [*islice(totals.services, MAX_LISTED), *(storm.owner for storm in hub.monitor.open_storms())]
        copies = {owner: CounterSet(dict(totals.requests(owner).sums)) for owner in owners if owner in totals.services}
    _counters(scrape, _SERVICE_COUNTERS, copies)


def _counters(scrape: Scrape, table: Iterable[tuple[str, str, str]], by_key: Mapping[Any, CounterSet]) -> None:
    """Add each counter in the table, with a sample for each edge or service whose source can see it."""
    labelled = [(scrape.labels(key), counters) for key, counters in by_key.items()]
    for name, summed, text in table:
        family, known_with = scrape.family(name, text), _PART_OF.get(summed, summed)
        for labels, counters in labelled:
            family.add(labels, counters[summed] if known_with in counters.sums else None)


def _busiest(edges: Collection[Edge], activity: Callable[[Edge], float]) -> list[Edge]:
    """The MAX_LISTED busiest edges.

    The activity of the edges that were seen first counts double, so that a flood of new names does not push out series
    that are in use.
    """
    known = set(islice(edges, MAX_LISTED))
    if len(known) == len(edges):
        return list(edges)
    return nlargest(MAX_LISTED, edges, key=lambda edge: activity(edge) * (2 if edge in known else 1))


def _read(hub: Hub, edge: Edge) -> _EdgeReading:
    total = hub.monitor.totals.edges[edge]
    breaker = total.breaker
    is_known = breaker is not None and notes.on_breaker(breaker, True, int(hub.clock())) is None
    breakers_open = breaker.open if breaker and is_known else None
    return _EdgeReading(CounterSet(dict(total.counters.sums)), hub.monitor.detector.expected_ratio(edge), breakers_open)


def _edges(scrape: Scrape, readings: dict[Edge, _EdgeReading], recent: TrafficTotals) -> None:
    _counters(scrape, _EDGE_COUNTERS, {edge: reading.counters for edge, reading in readings.items()})
    caused = scrape.family("caused_attempts_total", "Attempts, counted when the inbound request that caused them ends.")
    refused = scrape.family("refused_total", "Retries and calls that a guard or a gateway stopped.")
    would_refuse = scrape.family("would_refuse_total", "Attempts that went out only because of a dry run.")
    breakers = scrape.family("breakers_open", "The edge's circuit breakers that are open or half-open.")
    expected = scrape.family(
        "expected_outbound_ratio", "The usual attempts per inbound request for this mix of routes."
    )
    lately = f"in the last {_WINDOW_SECONDS} s."
    outbound = scrape.family("outbound_ratio", f"Attempts per inbound request {lately}")
    retry_share = scrape.family("retry_ratio", f"The share of attempts that were retries {lately}")
    limited = scrape.family("rate_limited_ratio", f"The share of attempts answered with 429 {lately}")
    amplification = scrape.family("amplification_ratio", f"Attempts per call {lately}")
    for edge, (counter_set, expected_ratio, breakers_open) in readings.items():
        labels = scrape.labels(edge)
        if sums.ATTEMPTS in counter_set.sums:
            caused.add(labels, counter_set[sums.CAUSED] + counter_set[sums.UNLINKED])
        if not is_only_of_breakers(counter_set.sums):
            refused.add(labels | {"kind": "retry"}, counter_set[sums.REFUSED_RETRIES] + counter_set[sums.MARKED])
            refused.add(labels | {"kind": "call"}, counter_set[sums.REFUSED_CALLS])
            would_refuse.add(labels, counter_set[sums.WOULD_REFUSE])
        breakers.add(labels, breakers_open)
        expected.add(labels, expected_ratio)
        if total := recent.edges.get(edge):
            now, ratio = total.counters, recent.ratio(edge)
            retries, calls = now.sums.get(sums.RETRIES), now[sums.CALLS]
            outbound.add(labels, ratio)
            retry_share.add(labels, quotient(retries, calls + (retries or 0)))
            limited.add(labels, share_of(now.sums.get(sums.HTTP_429), now[sums.ATTEMPTS]))
            # If the source cannot see retries, the load is estimated from how far the ratio is above its usual value.
            load = quotient(ratio, expected_ratio) if retries is None else quotient(calls + retries, calls)
            amplification.add(labels, load)
