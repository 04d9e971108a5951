"""Turns the raw samples of Prometheus counters into rows of counts.

Anything that cannot be known exactly is left out, so that a guess never causes a page.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from stormwatch.core import sums
from stormwatch.core.counts import CountsBuffer, Row, Source
from stormwatch.core.keys import Edge, Route
from stormwatch.core.name_limiter import NameLimiter
from stormwatch.core.semantics.calm import CALM_SHARE
from stormwatch.gateways import counter_deltas
from stormwatch.gateways.counter_deltas import Counter, Sums

_BLIP_SECONDS = 5
_MAX_VALUE = 2**53
_FAILURE_SUMS = (sums.RETRIES, sums.FAILURES, sums.RESCUED, sums.TIMEOUTS, sums.DROPPED, sums.THROTTLED, sums.HTTP_429)


class PrometheusSeries(msgspec.Struct):
    """One series in Prometheus's reply: its labels, and its samples as pairs of a time and a value."""

    metric: dict[str, str]
    values: list[tuple[float, str]] = []

    @property
    def proxy(self) -> tuple[str | None, str | None]:
        return self.metric.get("job"), self.metric.get("instance")


class _Interval(NamedTuple):
    """The time between two scrapes of one proxy, for one edge or route."""

    end: float
    start: float
    proxy: object
    key: Edge | Route


@dataclass(slots=True)
class _FailingPeriod:
    """The first and the latest of a run of scrapes in which an edge was failing."""

    first_seen_at: float
    last_seen_at: float


class SampleConverter:
    """Remembers the last value of each series, and turns each rise since then into counts per second."""

    def __init__(self, key: Callable[[Counter, Mapping[str, str]], Edge | Route]) -> None:
        self._series_key = key
        self._counts = CountsBuffer(Source.COUNTERS, NameLimiter(edges=5000))
        self._last: dict[tuple[Counter, frozenset[tuple[str, str]]], tuple[float, float]] = {}
        self._failing: dict[Edge | Route, _FailingPeriod] = {}

    def rows(self, answers: Mapping[Counter, Iterable[PrometheusSeries]], now: float) -> list[Row]:
        """The counts that are new in these answers, which may overlap earlier ones. Query `attempts` first."""
        for interval, rises in sorted(self._rises(answers).items(), key=lambda item: item[0].end):
            whole = ("attempts" if isinstance(interval.key, Edge) else "inbound") in rises
            if whole and interval.end - interval.start <= counter_deltas.LONGEST_SPREAD:
                self._count(interval, counter_deltas.sums_of(interval.key, rises))
        oldest = now - 2 * counter_deltas.LONGEST_SPREAD
        self._last = {key: last for key, last in self._last.items() if last[0] > oldest}
        self._failing = {key: each for key, each in self._failing.items() if each.last_seen_at > oldest}
        return self._counts.drain()

    def _rises(self, answers: Mapping[Counter, Iterable[PrometheusSeries]]) -> dict[_Interval, dict[Counter, float]]:
        """How much each counter rose in each interval that has not been counted yet."""
        found: dict[_Interval, dict[Counter, float]] = defaultdict(lambda: defaultdict(float))
        restarts: set[tuple[object, float]] = set()
        # A scrape may be stored between two of our queries. It is left for the next poll, when all queries see it.
        seen_until: dict[object, float] = {}
        for series in answers["attempts"]:
            seen_until[series.proxy] = max([seen_until.get(series.proxy, 0), *(at for at, _ in series.values)])
        for counter, all_series in answers.items():
            for series in all_series:
                key, series_key = (counter, frozenset(series.metric.items())), self._series_key(counter, series.metric)
                samples = [(at, float(text)) for at, text in series.values if at <= seen_until.get(series.proxy, at)]
                samples = [(at, value) for at, value in samples if 0 <= value < _MAX_VALUE]
                # A new series starts from its last value. Its earlier samples may have been counted before a restart.
                for at, value in samples if key in self._last else samples[-1:]:
                    then, before = self._last.setdefault(key, (at, value))
                    if at > then:
                        self._last[key] = at, value
                        found[_Interval(at, then, series.proxy, series_key)][counter] += value - before
                        if value < before:
                            restarts.add((series.proxy, at))
        # A counter that fell shows a restart. The proxy's other counters were reset too, so that scrape is dropped.
        return {each: rises for each, rises in found.items() if (each.proxy, each.end) not in restarts}

    def _count(self, interval: _Interval, counted: Sums) -> None:
        """Spread an interval's counts evenly over its seconds, except for failures that have only just begun."""
        end, start, _, key = interval
        if counted.get(sums.FAILURES, 0) > CALM_SHARE * counted.get(sums.ATTEMPTS, 0):
            period = self._failing.get(key)
            if period is None or start > period.last_seen_at + _BLIP_SECONDS:
                period = self._failing[key] = _FailingPeriod(end, end)
            period.last_seen_at = max(period.last_seen_at, end)
            # Spread over a scrape, or over several that were missed, a blip would look like a storm. So it is kept
            # together until a scrape shows that it has gone on for longer than one.
            if end - start > _BLIP_SECONDS and start <= period.first_seen_at + _BLIP_SECONDS:
                burst = {name: counted[name] for name in _FAILURE_SUMS if name in counted}
                burst |= dict.fromkeys((sums.ATTEMPTS, sums.UNLINKED), counted.get(sums.RETRIES, 0))
                self._counts.at(int(period.first_seen_at), key).add_all(burst)
                counted = {name: amount - burst.get(name, 0) for name, amount in counted.items()}
        for second, part in counter_deltas.spread(counted, start, end):
            self._counts.at(second, key).add_all(part)
