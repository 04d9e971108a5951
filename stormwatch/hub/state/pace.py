"""Decides how often each service should report. A busy hub hears from calm services only every few seconds."""

from collections import deque
from collections.abc import Iterable

from stormwatch.core.counts import Row
from stormwatch.core.keys import Edge, Fanout, Route, Service
from stormwatch.core.semantics import delays
from stormwatch.core.semantics.calm import TROUBLE, is_calm, trouble_of
from stormwatch.hub.state.recent import RecentCounts

BUSY_ROWS = 2000
"""A hub is busy if it would take this many rows a second from senders that report every second."""

_SECONDS = 10  # Both the hub's load and a service's trouble are measured over this long.
_FEW = 10  # So little trouble is far from a storm, whatever share of the traffic it is.
_WATCH_SECONDS = 20  # This is short, because after a fleet-wide blip every service is watched.


class ReportingPace:
    """Whether the hub is busy, and which services it *watches*, which means that they must report every second.

    A process sends its own trouble at once. But the detector needs the successes of the service's other processes too,
    so a service is watched as soon as its trouble adds up. That happens several seconds before a storm could open.
    Hubs that share a database read the same counts, so they come to the same pace.
    """

    def __init__(self) -> None:
        self._rows = deque([0], _SECONDS)  # For each of the latest ticks, the rows that came, as if none were merged.
        self._troubled: set[Edge | Route] = set()  # The keys with trouble since the last tick.
        self._busy_at = 0.0
        self._busy = False
        self._watched: dict[Service, tuple[float, float]] = {}  # Since when, and when there last was a reason.

    def interval(self, services: Iterable[Service]) -> int | None:
        """The seconds that a sender of these services may leave between calm deliveries, or None if the hub is idle."""
        if not self._busy:
            return None
        return delays.CALM_INTERVAL if self._watched.keys().isdisjoint(services) else 1

    def add(self, rows: Iterable[Row]) -> None:
        seconds = 0
        for _, _, key, counters in rows:
            seconds += len(counters.spread) or 1
            if not counters.spread and not isinstance(key, Fanout) and any(map(counters.sums.get, TROUBLE)):
                self._troubled.add(key)
        self._rows[-1] += seconds

    def tick(self, now: float, recent: RecentCounts, wanted: Iterable[Service]) -> None:
        """Set the pace, and tell `recent` how long to wait for counts. The `wanted` services are always watched."""
        self._busy = sum(self._rows) >= BUSY_ROWS * _SECONDS
        self._busy_at = now if self._busy else self._busy_at
        self._rows.append(0)
        troubled = [
            row.key.owner
            for row in recent.latest(self._troubled, now, _SECONDS)
            if trouble_of(row.counters.sums) > _FEW and not is_calm(row.counters.sums)
        ]
        self._troubled.clear()
        watched = {service: times for service, times in self._watched.items() if now - times[1] < _WATCH_SECONDS}
        for service in (*troubled, *wanted):
            watched[service] = watched.get(service, (now,))[0], now
        self._watched = watched  # It is replaced rather than changed, so `interval` needs no lock.
        # A sender learns of a new pace from the reply to its next delivery.
        prompt = {service for service, (since, _) in watched.items() if now - since >= delays.CALM_WAIT}
        recent.expect_calm_waits(prompt if now - self._busy_at < delays.CALM_WAIT else None)
