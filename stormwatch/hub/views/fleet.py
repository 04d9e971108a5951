"""Ranks every edge by its recent figures, worst first. That is slow for thousands of edges, so viewers share it."""

from collections import defaultdict
from functools import cached_property, partial

from stormwatch.core import sums
from stormwatch.core.counts import CounterSet
from stormwatch.core.keys import Edge
from stormwatch.core.phrases import edge_name
from stormwatch.detect.report import Document, breaker_report, edge_report, storm_report
from stormwatch.detect.traffic.totals import RunningTotal, TrafficTotals, quotient, share_of
from stormwatch.hub.state.monitor import Monitor
from stormwatch.hub.views.blind_spots import service_hides_retries, why_hidden
from stormwatch.hub.views.standing import SECONDS, refused_share
from stormwatch.web.render import standing_of
from stormwatch.web.storm_view import edge_of

_RANKING_PRIOR = 10  # Ranking adds these attempts to every edge, so that one retried call does not top the list.
_LOOKS = ("critical", "unknown", "contained", "easing", "warning", None)


class FleetSnapshot:
    """Every edge's recent counts at one moment. An edge's row of the table is made only when a page needs it."""

    def __init__(self, monitor: Monitor, now: float) -> None:
        self._monitor, self._now = monitor, now
        self._recent = TrafficTotals(monitor.recent_rows(SECONDS))
        self._rows: dict[Edge, Document] = {}
        with monitor.lock:
            storms, services = monitor.open_storms(), list(monitor.totals.services)
            edges = {*monitor.totals.edges, *self._recent.edges}
            self._with_breakers = {edge for edge, running in monitor.totals.edges.items() if running.breaker}
        reports = worst_first(list(map(storm_report, storms)))
        self._looks = {edge_of(storm): standing_of(storm) for storm in reversed(reports)}
        # A service has a row of its own if it has no other, or if its callers are storming.
        callers = {edge.owner for edge in edges} - {edge.owner for edge in self._looks if not edge.target}
        edges.update(Edge(*service, "") for service in services if service not in callers)
        # An edge with no target stands for the requests that a service receives.
        self.edges = sorted(edges, key=self._rank)
        self.models = _models(self._recent)  # Those with the most 429s come first.

    @cached_property
    def names(self) -> dict[Edge, str]:
        return {edge: edge_name(edge._asdict()) for edge in self.edges}

    def row(self, edge: Edge) -> Document:
        if edge not in self._rows:
            with self._monitor.lock:
                figures = (_edge if edge.target else _service)(self._monitor, self._recent, edge, self._now)
            self._rows[edge] = figures | ({"look": self._looks[edge]} if edge in self._looks else {})
        return self._rows[edge]

    def _rank(self, edge: Edge) -> tuple[int, bool, float, float, Edge]:
        """Return a sort key that puts the worst edge first: storms, then refused calls, then extra load and 429s."""
        counters = running.counters if (running := self._recent.edges.get(edge)) else CounterSet()
        counted = counters.sums
        attempts, calls = counted.get(sums.ATTEMPTS, 0), counted.get(sums.CALLS, 0)
        if sums.RETRIES in counted:
            load = quotient(calls + counted[sums.RETRIES], calls)
        else:  # The load of such an edge is estimated from its ratio.
            load = self.row(edge).get("amplification") if running else None
        excess = (load or 1) - 1 + counted.get(sums.HTTP_429, 0) / max(attempts, 1)
        breaker = self.row(edge)["breaker"] if edge in self._with_breakers else None
        is_stopped = bool(refused_share(counters) or (breaker and breaker["state"] == "open"))
        look = _LOOKS.index(self._looks.get(edge))
        return look, not is_stopped, -excess * attempts / (attempts + _RANKING_PRIOR), -attempts, edge


class FleetCache:
    """Gives viewers the latest snapshot."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def get(self, now: float) -> FleetSnapshot:
        return self._monitor.for_viewers("fleet", partial(FleetSnapshot, self._monitor, now))


def worst_first(storms: list[Document]) -> list[Document]:
    return sorted(storms, key=lambda storm: (_LOOKS.index(standing_of(storm)), -(storm["peak_amplification"] or 0)))


def _edge(monitor: Monitor, recent: TrafficTotals, edge: Edge, now: float) -> Document:
    if edge in recent.edges:
        document = edge_report(recent, edge, monitor.detector.expected_ratio(edge), monitor.detector.undecided(edge))
        document["refused_share"] = refused_share(recent.edges[edge].counters)
    else:
        silent_for = _silence(monitor.totals.edges.get(edge), now)
        document = edge._asdict() | {"silent_for": silent_for, "sampled": False, "breaker": None}
    if edge in monitor.totals.edges:  # A breaker may have last changed before the recent window.
        document["breaker"] = breaker_report(monitor.totals, edge)
    return document | {"blind": why_hidden(monitor, edge) is not None}


def _service(monitor: Monitor, recent: TrafficTotals, edge: Edge, now: float) -> Document:
    service, document = edge.owner, edge._asdict() | {"sampled": False, "breaker": None}
    if service in recent.services:
        requests = recent.requests(service)
        document["requests"] = round(requests[sums.INBOUND] + requests[sums.JOBS])
    else:
        document["silent_for"] = _silence(monitor.totals.services.get(service), now)
    return document | {"blind": service_hides_retries(monitor, service) is not None}


def _silence(running: RunningTotal | None, now: float) -> float:
    """How long nothing has been counted. The name may have been forgotten since the snapshot was taken."""
    return max(now - running.heard_at, SECONDS) if running else SECONDS


def _models(recent: TrafficTotals) -> list[Document]:
    """Return every model's attempts and 429s. Calls to no known model are one more, if any of them got a 429."""
    by_model = defaultdict[str, CounterSet](CounterSet)
    for edge, totals in recent.edges.items():
        if edge.model or totals.counters[sums.HTTP_429]:
            by_model[edge.model].add_all(totals.counters.sums)
    models: list[Document] = []
    for model, counters in sorted(by_model.items()):
        limited, attempts = counters.sums.get(sums.HTTP_429), counters[sums.ATTEMPTS]
        models.append({"model": model, "attempts": attempts, "http_429": limited, "share": share_of(limited, attempts)})
    return sorted(models, key=lambda each: (-(each["http_429"] or 0), -each["attempts"]))
