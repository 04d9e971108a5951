"""Adds up counts over time, for each edge and each service. The status is made from these totals."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from copy import deepcopy
from dataclasses import dataclass, field, replace

from stormwatch.core import sums
from stormwatch.core.bounded import BoundedDict
from stormwatch.core.breakers import is_only_of_breakers
from stormwatch.core.counts import CounterSet, Row, Source
from stormwatch.core.keys import OTHER, Edge, Fanout, Route, Service
from stormwatch.core.name_limiter import Name
from stormwatch.core.notes import HIDE_RETRIES
from stormwatch.detect.diagnosis.service_resolver import MAX_HOSTS, ServiceResolver
from stormwatch.detect.quotas.tracker import QuotaTracker

_UNCONFIRMED_SECONDS = 900
_MAX_EXPIRED_MODELS = 1000
_OTLP = Source.OTLP  # Looking up an enum's member is too slow to do for every row.


@dataclass(slots=True)
class BreakerSummary:
    """The state of all of an edge's circuit breakers. There may be one in each process, or one for each server."""

    open: int = 0  # The number of breakers that are open or half-open.
    changed_at: int = 0
    shows_closings: bool = True
    source: Source = Source.AGENT

    def update(self, row: Row) -> None:
        counters = row.counters
        still_open = 0 if self.is_unconfirmed(row.second) else self.open
        opened = counters[sums.BREAKER_OPENS] - counters[sums.BREAKER_BLIND_OPENS]
        self.open = max(int(still_open + opened - counters[sums.BREAKER_CLOSES]), 0)
        self.changed_at = max(self.changed_at, row.second)
        self.shows_closings, self.source = not counters[sums.BREAKER_BLIND_OPENS], row.source

    def is_unconfirmed(self, now: int) -> bool:
        """Whether an app's open breaker has stopped probing its target, which suggests that its process has ended."""
        return (
            self.open > 0
            and self.source in (Source.AGENT, Source.PROXY)
            and now - self.changed_at > _UNCONFIRMED_SECONDS
        )


@dataclass(slots=True)
class RunningTotal:
    """All that has been counted for one edge or service, and where and when it was last reported."""

    counters: CounterSet = field(default_factory=CounterSet)
    source: Source = Source.AGENT
    heard_at: int = 0
    blind_at: int = 0  # When its source last reported that it cannot see retries.
    breaker: BreakerSummary | None = None  # It is None until a breaker changes state.
    hosts: BoundedDict[str, None] = field(default_factory=lambda: BoundedDict(MAX_HOSTS))  # Names that callers used.

    def snapshot(self) -> "RunningTotal":
        counters, breaker = CounterSet(self.counters.sums.copy()), self.breaker and replace(self.breaker)
        copied = RunningTotal(counters, self.source, self.heard_at, self.blind_at, breaker)
        copied.hosts.update(self.hosts)
        return copied

    @property
    def lacks_attempts(self) -> bool:
        """Whether the number of attempts is unknown, because a log shows only the calls or only the retries."""
        counted = self.counters.sums
        lacking = sums.CALLS not in counted if sums.RETRIES in counted else sums.OPAQUE in counted
        return lacking and self.source is Source.LOG


class TrafficTotals:
    """The running totals of every edge and service."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self.edges: defaultdict[Edge, RunningTotal] = defaultdict(RunningTotal)
        self.services: defaultdict[Service, RunningTotal] = defaultdict(RunningTotal)
        self.expired = CounterSet()  # What the edges and services that were forgotten had counted.
        self.expired_edges = 0
        self.expired_429s: Counter[str] = Counter()
        self.spans_heard_at: dict[Service, int] = {}  # When each service last sent spans over OTLP.
        self.quotas = QuotaTracker()
        self.add(rows)

    def add(self, rows: Iterable[Row], heard_at: int | None = None) -> None:
        """Count the rows. Give `heard_at` to record when they arrived, in place of their own times."""
        for row in rows:
            second, source, key, counters = row
            counted, at = counters.sums, heard_at or second
            if isinstance(key, Route):
                running = self.services[key.owner]
                for host in counters.examples:
                    running.hosts.put(host, None)
            else:
                running = self.edges[key.edge if isinstance(key, Fanout) else key]
            running.counters.add_all(counted)
            if at > running.heard_at:
                running.heard_at = at
            if source is _OTLP:
                self.spans_heard_at[key.owner] = at
            if isinstance(key, Fanout):
                continue
            if (counters.quotas or sums.BILLING_ERRORS in running.counters.sums) and isinstance(key, Edge):
                self.quotas.add(second, key, counters)
            if not HIDE_RETRIES.isdisjoint(counted):
                running.blind_at = running.heard_at
            if counted.get(sums.BREAKER_TRANSITIONS):
                running.breaker = running.breaker or BreakerSummary()
                running.breaker.update(row)
            if sums.ATTEMPTS in counted or not running.counters.sums.get(sums.ATTEMPTS):
                running.source = source

    def snapshot(self) -> "TrafficTotals":
        """A copy that will not change, so that slow work on it does not hold up the counting."""
        copied = TrafficTotals()
        copied.expired, copied.expired_429s, copied.quotas = deepcopy((self.expired, self.expired_429s, self.quotas))
        copied.edges.update((edge, running.snapshot()) for edge, running in self.edges.items())
        copied.services.update((service, running.snapshot()) for service, running in self.services.items())
        return copied

    def forget_before(self, second: int) -> None:
        """Drop the edges and services that have been silent since this second. Their counts move to `expired`."""
        self.forget([name for name, running in (self.edges | self.services).items() if running.heard_at < second])
        self.spans_heard_at = {service: at for service, at in self.spans_heard_at.items() if at >= second}

    def forget(self, names: Collection[Name]) -> None:
        """Drop these edges and services. Their counts move to `expired`, so that the grand totals stay right."""
        for name in names:
            if isinstance(name, Edge) and name in self.edges:
                self._expire(self.edges.pop(name).counters, name.model)
                self.expired_edges += 1
                self.quotas.forget(name)
            elif isinstance(name, Service):
                self.spans_heard_at.pop(name, None)
                if name in self.services:
                    self._expire(self.services.pop(name).counters, "")

    def _expire(self, counters: CounterSet, model: str) -> None:
        self.expired.add_all(counters.sums)
        if counters[sums.HTTP_429]:
            has_room = model in self.expired_429s or len(self.expired_429s) < _MAX_EXPIRED_MODELS
            self.expired_429s[model if has_room else OTHER] += round(counters[sums.HTTP_429])

    def resolver(self) -> ServiceResolver:
        hosts = {owner: tuple(each.hosts) for owner, each in self.services.items()}
        return ServiceResolver({edge.owner: () for edge in self.edges} | hosts)

    def requests(self, service: Service) -> CounterSet:
        """Return the sums of the requests that a service has received."""
        running = self.services.get(service)
        return running.counters if running else CounterSet()

    def ratio(self, edge: Edge) -> float | None:
        """Return the attempts for each request that the service received. A redelivered message is not a request."""
        requests, running = self.requests(edge.owner), self.edges.get(edge)
        if running is None or is_only_of_breakers(running.counters.sums) or running.lacks_attempts:
            return None
        caused = running.counters[sums.CAUSED] + running.counters[sums.UNLINKED]
        return quotient(caused, requests[sums.INBOUND] - requests[sums.REDELIVERIES])

    def error_rate(self, service: Service) -> float | None:
        requests = self.requests(service)
        return share_of(requests.sums.get(sums.INBOUND_ERRORS), requests[sums.INBOUND])


def quotient(top: float | None, bottom: float | None) -> float | None:
    """Divide, or return None if either figure is unknown or there is nothing to divide by."""
    return None if top is None or bottom is None or bottom <= 0 else top / bottom


def share_of(part: float | None, whole: float | None) -> float | None:
    """Like `quotient`, but at most 1. A proxy's counters can show more outcomes than requests in a short span."""
    share = quotient(part, whole)
    return share and min(share, 1)
