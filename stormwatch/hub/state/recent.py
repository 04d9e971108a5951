"""Keeps the last half minute of counts, for the UI, the gauges, and a switch's preview and verdict."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import chain, compress

import numpy as np

from stormwatch.core.counts import CounterSet, Row, Source
from stormwatch.core.keys import Edge, Fanout, Route, Service
from stormwatch.core.name_limiter import Name
from stormwatch.core.policy import ANY, Scope
from stormwatch.core.semantics import delays
from stormwatch.hub.state.edge_index import EdgeIndex

LONGEST_WINDOW = 30

# The four spare seconds are for senders whose clocks are a little ahead.
_SECONDS = LONGEST_WINDOW + delays.LONGEST_WAIT + 4
_GROWTH = 1.25
_SLOW_SOURCES = {source: wait for source, wait in delays.COMPLETE_AFTER.items() if wait > delays.SHORTEST_WAIT}
EVERYWHERE = Scope()

EdgeOrRoute = Edge | Route


class _Columns(dict[str, int]):
    """Gives each sum a column when it is first seen. Histograms' buckets all go to column 0, which is never read."""

    def __init__(self) -> None:
        self.names = [""]

    def __missing__(self, name: str) -> int:
        if ":" in name:
            return self.setdefault(name, 0)
        self.names.append(name)
        return self.setdefault(name, len(self.names) - 1)


class RecentCounts:
    """The recent counts of every edge and route, second by second.

    They are in one array of seconds × keys × sums, so adding up a window over ten thousand edges is fast. The seconds
    form a ring of slots. A second array says which sums were reported, since a missing sum is not a zero.
    """

    def __init__(self) -> None:
        self._indexes: dict[EdgeOrRoute, int] = {}
        self._by_service: dict[Service, list[EdgeOrRoute]] = {}
        self._edge_index: EdgeIndex | None = None  # It is made when it is needed.
        self._free: list[int] = []  # The indexes of keys that were forgotten, which can be used again.
        self._columns = _Columns()
        self._sources: dict[EdgeOrRoute, Source] = {}
        # For each service with a slow source: how long to wait for its counts, and the last second that it sent.
        self._slow: dict[Service, tuple[int, int]] = {}
        self._prompt: Collection[Service] | None = None
        self._slot_seconds = [-1] * _SECONDS  # The second that each slot holds.
        self._amounts = np.zeros((_SECONDS, 0, 0), np.float32)
        self._known = np.zeros(self._amounts.shape, np.bool_)

    @property
    def services(self) -> Collection[Service]:
        return self._by_service.keys()

    def routes_of(self, services: Iterable[Service]) -> list[Route]:
        return [key for service in services for key in self._by_service.get(service, ()) if isinstance(key, Route)]

    def add(self, rows: Iterable[Row], now: float) -> None:
        oldest = now - LONGEST_WINDOW - delays.LONGEST_WAIT - 1
        # Rows that cover the same seconds are added together.
        alike: defaultdict[tuple[int, int], list[tuple[int, CounterSet]]] = defaultdict(list)
        for second, source, key, counters in rows:
            if second < oldest:
                continue
            if isinstance(key, Fanout):
                key = key.edge
            else:
                self._sources[key] = source
            if source in _SLOW_SOURCES:
                self._slow[key.owner] = _SLOW_SOURCES[source], second
            if (index := self._indexes.get(key)) is None:
                index = self._add_key(key, source)
            alike[second, len(counters.spread) or 1].append((index, counters))
        for (last, length), group in alike.items():
            self._add_alike(range(last + 1 - length, last + 1), *zip(*group, strict=True))

    def expect_calm_waits(self, but_for: Collection[Service] | None) -> None:
        """Say that every service but these may keep its calm counts back. None says that no service does."""
        self._prompt = but_for

    def forget(self, names: Collection[Name]) -> None:
        keys = [name for name in names if isinstance(name, EdgeOrRoute) and name in self._indexes]
        indexes = [self._indexes.pop(key) for key in keys]
        for key in keys:
            del self._sources[key]
        self._regroup({key.owner for key in keys})
        self._amounts[:, indexes] = self._known[:, indexes] = False
        self._free += indexes
        self._slow = {service: slow for service, slow in self._slow.items() if service not in names}

    def forget_idle(self, now: float) -> None:
        """Shrink the arrays if enough keys have had no counts lately."""
        self._slow = {service: slow for service, slow in self._slow.items() if slow[1] > now - _SECONDS}
        is_known = np.zeros(self._known.shape[1:], np.bool_)
        for slot, second in enumerate(self._slot_seconds):
            if second > now - _SECONDS:
                is_known |= self._known[slot]
        is_active = np.any(is_known, axis=1)
        kept = {key: index for key, index in self._indexes.items() if is_active[index]}
        if len(kept) * _GROWTH < len(self._indexes):
            self._reallocate(list(kept.values()), len(kept), self._amounts.shape[2])
            self._indexes = {key: index for index, key in enumerate(kept)}
            self._free = []
            self._sources = {key: self._sources[key] for key in kept}
            self._regroup(list(self._by_service))

    def rows(self, now: float, seconds: int, scope: Scope = EVERYWHERE, *, with_routes: bool = True) -> list[Row]:
        """Add up the last `seconds` complete seconds, for each edge in the scope and each route of its services.

        An edge's row includes the sums of its Fanout rows, which say how many attempts each route caused. If the scope
        names a target but no service, its services are those that call the target.
        """
        keys = self._keys_in(scope)
        if not with_routes:
            keys = {service: [key for key in own if isinstance(key, Edge)] for service, own in keys.items()}
        return self._complete_rows(keys, now, seconds)

    def rows_of(self, keys: Iterable[EdgeOrRoute], now: float, seconds: int) -> list[Row]:
        """Add up the last `seconds` complete seconds, for each of these keys that has counts."""
        by_service = defaultdict(list)
        for key in filter(self._indexes.__contains__, keys):
            by_service[key.owner].append(key)
        return self._complete_rows(by_service, now, seconds)

    def latest(self, keys: Iterable[EdgeOrRoute], now: float, seconds: int) -> list[Row]:
        """The same for the `seconds` up to now, although some of their counts have not arrived yet."""
        return self._sum(list(filter(self._indexes.__contains__, keys)), int(now), seconds)

    def wait(self, now: float, scope: Scope) -> int:
        """Return how many seconds ago the window of the slowest service in the scope ends."""
        if not self._slow and self._prompt is None:
            return delays.SHORTEST_WAIT
        waits = (
            self._wait_of(service, now)
            for service, keys in self._keys_in(scope).items()
            if scope.gateway_only or any(isinstance(key, Edge) for key in keys)
        )
        return max(waits, default=delays.SHORTEST_WAIT)

    def _wait_of(self, service: Service, now: float) -> int:
        wait, second = self._slow.get(service, (0, 0))
        is_prompt = self._prompt is None or service in self._prompt
        return max(wait if second > now - _SECONDS else 0, delays.SHORTEST_WAIT if is_prompt else delays.CALM_WAIT)

    def _keys_in(self, scope: Scope) -> dict[Service, list[EdgeOrRoute]]:
        if scope == EVERYWHERE:
            return self._by_service
        self._edge_index = self._edge_index or EdgeIndex(key for key in self._indexes if isinstance(key, Edge))
        keys: defaultdict[Service, list[EdgeOrRoute]] = defaultdict(list)
        for edge in self._edge_index.within(scope):
            keys[edge.owner].append(edge)
        services: Iterable[Service] = list(keys)
        if scope.service != ANY or scope.target == ANY or scope.gateway_only:
            named = (service for service in self._by_service if scope.service in (ANY, service.service))
            services = filter(scope.covers_service, named)
        for service in services:
            keys[service] += self.routes_of([service])
        return keys

    def _complete_rows(self, by_service: dict[Service, list[EdgeOrRoute]], now: float, seconds: int) -> list[Row]:
        # A service's attempts are divided by its requests, so all of its rows must cover the same complete seconds.
        by_wait: defaultdict[int, list[EdgeOrRoute]] = defaultdict(list)
        for service, keys in by_service.items():
            by_wait[self._wait_of(service, now)] += keys
        return [row for wait, keys in by_wait.items() for row in self._sum(keys, int(now) - wait, seconds)]

    def _add_key(self, key: EdgeOrRoute, source: Source) -> int:
        self._sources[key], self._edge_index = source, None
        self._by_service.setdefault(key.owner, []).append(key)
        return self._indexes.setdefault(key, self._free.pop() if self._free else len(self._indexes))

    def _regroup(self, services: Iterable[Service]) -> None:
        """Take the keys that were forgotten out of these services' lists."""
        self._edge_index = None
        for service in services:
            if keys := [key for key in self._by_service.pop(service) if key in self._indexes]:
                self._by_service[service] = keys

    def _add_alike(self, seconds: range, indexes: Sequence[int], counter_sets: Sequence[CounterSet]) -> None:
        counted = [counters.sums for counters in counter_sets]
        widths = np.fromiter(map(len, counted), np.intp)
        columns = np.fromiter(map(self._columns.__getitem__, chain.from_iterable(counted)), np.intp)
        amounts = np.fromiter(chain.from_iterable(map(dict.values, counted)), np.float64)
        self._make_room()
        cells = np.repeat(indexes, widths) * self._amounts.shape[2] + columns
        spreads = np.array([counters.spread or (1,) for counters in counter_sets], np.float64)
        parts, wholes = np.repeat(spreads, widths, axis=0), np.repeat(spreads.sum(axis=1), widths)
        for second, part in zip(seconds, parts.T, strict=True):
            slot = second % _SECONDS
            if second > self._slot_seconds[slot]:
                self._slot_seconds[slot] = second
                self._amounts[slot] = self._known[slot] = False
            if second == self._slot_seconds[slot]:
                np.add.at(self._amounts[slot].reshape(-1), cells, (amounts * part / wholes).astype(np.float32))
                self._known[slot].reshape(-1)[cells[part > 0]] = True

    def _sum(self, keys: list[EdgeOrRoute], end: int, seconds: int) -> list[Row]:
        """One row for each of these keys that has counts in the `seconds` up to and including `end`."""
        indexes = np.array([self._indexes[key] for key in keys], np.intp)
        shape = len(indexes), self._amounts.shape[2]
        amounts, known = np.zeros(shape), np.zeros(shape, np.bool_)
        for slot, second in enumerate(self._slot_seconds):
            if end - seconds < second <= end:
                amounts += self._amounts[slot].take(indexes, axis=0)
                known |= self._known[slot].take(indexes, axis=0)
        used = [column for column in np.flatnonzero(known.any(axis=0)).tolist() if column]
        names = [self._columns.names[column] for column in used]
        return [
            Row(end, self._sources[key], key, CounterSet(dict(compress(zip(names, values, strict=True), present))))
            for key, values, present in zip(keys, amounts[:, used].tolist(), known[:, used].tolist(), strict=True)
            if any(present)
        ]

    def _make_room(self) -> None:
        _, keys, columns = self._amounts.shape
        wanted = len(self._indexes), len(self._columns.names)
        if wanted[0] > keys or wanted[1] > columns:
            room = (
                has if has >= needs else int(needs * _GROWTH)
                for has, needs in zip((keys, columns), wanted, strict=True)
            )
            self._reallocate(list(range(keys)), *room)

    def _reallocate(self, indexes: list[int], keys: int, columns: int) -> None:
        """Make new arrays with room for so many keys and columns, and copy the keys at these indexes to their start."""
        shape, width = (_SECONDS, keys, columns), self._amounts.shape[2]
        amounts, known = np.zeros(shape, np.float32), np.zeros(shape, np.bool_)
        for slot, second in enumerate(self._slot_seconds):
            if second >= 0:
                amounts[slot, : len(indexes), :width] = self._amounts[slot].take(indexes, axis=0)
                known[slot, : len(indexes), :width] = self._known[slot].take(indexes, axis=0)
        self._amounts, self._known = amounts, known
