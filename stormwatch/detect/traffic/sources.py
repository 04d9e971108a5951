"""Chooses one kind of source where two may describe the same requests, so that those requests count once."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product

from stormwatch.core import sums
from stormwatch.core.breakers import is_only_of_breakers
from stormwatch.core.counts import CounterSet, Row, Source, by_second, total
from stormwatch.core.keys import Edge, SeriesKey, Service
from stormwatch.core.name_limiter import Name
from stormwatch.core.semantics import delays

_BACKLOG_SECONDS = 60  # A source that is further behind than this is sending a backlog.
_HANDOVERS_KEPT = 32
_COMPARED_SECONDS = 20
# A source with less detail takes over when it sees clearly more traffic, and hands back when it sees about as much.
# The gap between the two factors keeps the choice from swinging.
_CLEARLY_MORE, _ABOUT_AS_MUCH, _NOISE = 1.25, 1.1, 10
_RANK = {source: rank for rank, source in enumerate(Source)}
_SPAN_SOURCES = (Source.AGENT, Source.OTLP)
# These hold requests that neither span source has, so they add to whichever of the two is chosen.
_SEPARATE_SOURCES = {Source.OTLP_SEPARATE: _SPAN_SOURCES, Source.PROXY: _SPAN_SOURCES[::-1]}
_IN_CLUSTER = re.compile(r"([a-zA-Z][\w-]*)\.[\w-]+(?:\.svc(?:\.[\w.-]+)?)?(:\d+)")
_ISTIO_CLUSTER = re.compile(r"outbound\|(\d+)\|[^|]*\|(.+)")


@dataclass(slots=True)
class _Period:
    """A run of seconds for which one source is chosen. It starts after `after`, and ends where the next one starts."""

    source: Source
    after: int
    latest: int  # The latest second that was counted in it.


@dataclass(slots=True)
class _Volume:
    """How much traffic one source saw in each recent second."""

    first: int
    latest: int
    alone_at: float = -math.inf  # The latest second with rows that only this source has.
    by_second: dict[int, float] = field(default_factory=dict)

    def add(self, second: int, amount: float) -> None:
        self.first, self.latest = min(self.first, second), max(self.latest, second)
        self.by_second[second] = self.by_second.get(second, 0) + amount
        if len(self.by_second) > 2 * _BACKLOG_SECONDS:
            oldest = self.latest - _BACKLOG_SECONDS - _COMPARED_SECONDS
            self.by_second = {second: each for second, each in self.by_second.items() if second > oldest}

    def total(self, seconds: range) -> float:
        return sum(self.by_second.get(second, 0) for second in seconds)


class _SourceChoice:
    """Which source is counted for one target of a service, or for the service's own requests."""

    __slots__ = ("edges", "periods", "spread_at", "volumes")

    def __init__(self, row: Row) -> None:
        self.periods = [_Period(_SEPARATE_SOURCES.get(row.source, (row.source,))[0], -1, row.second)]
        self.edges: dict[Edge, int] = {}  # The edges that share this choice, each with its latest second.
        self.spread_at = -math.inf  # The latest second of a row with a spread, whose sender keeps calm rows back.
        self.volumes: dict[Source, _Volume] | None = None  # They are measured only if a second source appears.

    def take(self, row: Row) -> Sequence[Row]:
        """Return the row as it should be counted, without the seconds for which another source is counted."""
        second, source, key, counters = row
        current = self.periods[-1]
        if isinstance(key, Edge):
            self.edges[key] = second
        if counters.spread:
            self.spread_at = second
        if self.volumes is None and source is current.source:
            if second > current.latest:
                current.latest = second
            return (row,)
        views = _SEPARATE_SOURCES.get(source, (source,))
        return [chosen for each in by_second(row) if (chosen := self._take_second(each, views))]

    def _take_second(self, row: Row, views: Sequence[Source]) -> Row | None:
        current = self.periods[-1]
        self._measure(row, views)
        if current.source not in views and self._takes_over(views[0], row.second):
            # The change falls between two seconds, so that none is counted twice.
            after = max(current.latest, row.second - 1)
            self.periods = [*self.periods[1 - _HANDOVERS_KEPT :], _Period(views[0], after, after)]
        period = next((period for period in reversed(self.periods) if row.second > period.after), self.periods[0])
        if period.source not in views:
            return None
        period.latest = max(period.latest, row.second)
        if row.source is Source.OTLP_SEPARATE:
            return row._replace(source=Source.OTLP)
        if row.source is not Source.PROXY and self._is_in_doubt(row):
            return row._replace(counters=total((row.counters, CounterSet({sums.OVERLAPPING_SOURCES: 1}))))
        return row

    def _measure(self, row: Row, views: Iterable[Source]) -> None:
        """Add the row's traffic to the volume of each source in `views`."""
        self.volumes = self.volumes or {}
        counters = row.counters
        if isinstance(row.key, Edge):
            # A source that cannot see retries must not displace one that can, however much traffic it sees.
            amount = counters[sums.ATTEMPTS] if sums.RETRIES in counters.sums else 0
        else:
            amount = counters[sums.INBOUND] + counters[sums.JOBS] + counters[sums.CAUSED]
        for view in views:
            self.volumes.setdefault(view, _Volume(row.second, row.second)).add(row.second, amount)
        if row.source not in _SEPARATE_SOURCES:
            self.volumes[row.source].alone_at = row.second

    def _takes_over(self, challenger: Source, second: int) -> bool:
        """Whether another source should replace the current one, because that one is silent or sees less."""
        current = self.periods[-1]
        if second > current.latest + delays.SILENT_AFTER:
            return True
        if second <= current.latest - _BACKLOG_SECONDS:
            return False
        challenger_saw, current_saw = self._traffic_seen(challenger, current.source)
        if _RANK[challenger] < _RANK[current.source]:
            return current_saw <= _ABOUT_AS_MUCH * challenger_saw + _NOISE / 2
        return challenger_saw > _CLEARLY_MORE * current_saw + _NOISE

    def _traffic_seen(self, *sources: Source) -> list[float]:
        """Return what each source saw in the latest seconds that all have reported, since some run behind others."""
        volumes = [self.volumes[source] for source in sources if self.volumes and source in self.volumes]
        if len(volumes) < len(sources):
            return [0] * len(sources)
        end = min(volume.latest for volume in volumes) + 1
        if end - self.spread_at <= delays.SILENT_AFTER:  # Some processes have not reported the latest seconds yet.
            end -= delays.CALM_INTERVAL
        seconds = range(max(end - _COMPARED_SECONDS, *(volume.first for volume in volumes)), end)
        return [volume.total(seconds) for volume in volumes]

    def _is_in_doubt(self, counted: Row) -> bool:
        """Whether a source that is left out may hold other requests. A log beside spans is expected to repeat them."""
        return any(
            source is not counted.source
            and abs(counted.second - volume.alone_at) <= delays.SILENT_AFTER
            and (source in _SPAN_SOURCES or _RANK[source] < _RANK[counted.source])
            for source, volume in (self.volumes or {}).items()
        )


class SourceChooser:
    """Passes on the rows of one kind of source for each second and target.

    It prefers the agent, then OTLP, then a proxy's counters, then a log, unless a later one sees clearly more traffic.
    Spans from processes that are known to run no agent add to the agent's counts, and `stormwatch proxy` adds to both.
    """

    def __init__(self) -> None:
        self._choices: dict[tuple[Service, str | None, bool], _SourceChoice] = {}
        self._by_key: dict[SeriesKey, _SourceChoice] = {}  # A shortcut to the choices, for all but rows of breakers.

    def choose(self, rows: Iterable[Row]) -> list[Row]:
        """Return the rows that should be counted."""
        counted: list[Row] = []
        for row in rows:
            choice = None if sums.BREAKER_TRANSITIONS in row.counters.sums else self._by_key.get(row.key)
            counted += (choice or self._choice_for(row)).take(row)
        return counted

    def forget(self, names: Iterable[Name]) -> None:
        """Drop the choices that only these edges and services used."""
        self._by_key.clear()
        for name, of_breakers in product(names, (False, True)):
            if isinstance(name, Service):
                self._choices.pop((name, None, of_breakers), None)
            elif isinstance(name, Edge):
                key = (name.owner, _short_name(name.target), of_breakers)
                if choice := self._choices.get(key):
                    choice.edges.pop(name, None)
                    if not choice.edges:
                        del self._choices[key]

    def forget_before(self, second: int) -> None:
        self._by_key.clear()
        self._choices = {key: each for key, each in self._choices.items() if each.periods[-1].latest >= second}
        for choice in self._choices.values():
            choice.edges = {edge: latest for edge, latest in choice.edges.items() if latest >= second}

    def _choice_for(self, row: Row) -> _SourceChoice:
        # The choice is by target and not by edge, because only some sources see the model. A service's requests and
        # the attempts that they caused are divided by each other, so they share one choice.
        target = _short_name(row.key.target) if isinstance(row.key, Edge) else None
        key = (row.key.owner, target, of_breakers := is_only_of_breakers(row.counters.sums))
        choice = self._choices.get(key) or self._choices.setdefault(key, _SourceChoice(row))
        return choice if of_breakers else self._by_key.setdefault(row.key, choice)


@lru_cache(maxsize=65_536)
def _short_name(target: str) -> str:
    """Return one name for a target, whether an app or its Istio sidecar wrote it.

    `stock:80`, `stock.shop:80` and `outbound|80||stock.shop.svc.cluster.local` all become `stock:80`.
    """
    if cluster := _ISTIO_CLUSTER.fullmatch(target):
        target = f"{cluster[2]}:{cluster[1]}"
    match = _IN_CLUSTER.fullmatch(target)
    return match[1] + match[2] if match else target
