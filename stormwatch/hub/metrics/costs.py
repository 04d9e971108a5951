"""Collects the metrics of wasted attempts and dollars. An amount whose price is unknown has no sample."""

from stormwatch.core import sums
from stormwatch.detect.costs.report import incident_costs
from stormwatch.detect.report import storm_report
from stormwatch.hub.hub import Hub
from stormwatch.hub.metrics.families import Scrape
from stormwatch.hub.metrics.traffic import MAX_LISTED

_EDGES_PER_LOCK = 200


def collect(hub: Hub, scrape: Scrape) -> None:
    _edges(hub, scrape)
    _incidents(hub, scrape)


def _edges(hub: Hub, scrape: Scrape) -> None:
    monitor, prices = hub.monitor, hub.settings.config.detect.prices
    attempts = scrape.family("wasted_attempts_total", "Attempts that failed, or that repeated a rejected request.")
    dollars = scrape.family(
        "wasted_cost_dollars_total", "An estimate of what failed attempts were billed, and of what failovers cost more."
    )
    with monitor.lock:
        # A calm edge is listed only if it may have a price, so that its dollars start from 0.
        calm = [edge for edge, each in monitor.totals.edges.items() if prices or each.counters[sums.METERED_CALLS]]
        edges = list(dict.fromkeys([*monitor.waste.edges(), *calm]))[:MAX_LISTED]
    for start in range(0, len(edges), _EDGES_PER_LOCK):
        with monitor.lock:
            batch = edges[start : start + _EDGES_PER_LOCK]
            figures = [(edge, monitor.waste.total(edge).attempts, monitor.wasted_dollars.of(edge)) for edge in batch]
        for edge, wasted, cost in figures:
            if wasted or cost is not None:
                attempts.add(scrape.labels(edge), wasted)
                dollars.add(scrape.labels(edge), cost)


def _incidents(hub: Hub, scrape: Scrape) -> None:
    attempts = scrape.family("incident_wasted_attempts", "The attempts that a service has wasted in an open incident.")
    dollars = scrape.family("incident_wasted_cost_dollars", "An estimate of what they and its failovers have cost.")
    with hub.monitor.lock:
        still_open = {storm.incident_id for storm in hub.monitor.open_storms()}
        storms = [storm for storm in hub.monitor.storms.values() if storm.incident_id in still_open]
    for owner in {storm.owner for storm in storms}:
        for cost in incident_costs(storm_report(storm) for storm in storms if storm.owner == owner):
            labels = scrape.labels(owner) | {"incident_id": cost["incident_id"]}
            attempts.add(labels, cost["wasted_attempts"])
            dollars.add(labels, cost["dollars"])
