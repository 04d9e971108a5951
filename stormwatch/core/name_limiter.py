"""Keeps the number of distinct names bounded, and gives the places to the names that matter.

Every name has a score, which grows with its traffic, grows much faster with its failures, and halves every 30 seconds.
A name that finds no free place takes that of the lowest-scoring name, once it has more than twice that name's score.
Until then it is counted under `other`. So a name that is seen once never displaces one that is in steady use.
"""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from heapq import heapify, heappop, heappush, heapreplace
from itertools import count
from typing import NamedTuple

from stormwatch.core.keys import OTHER, OTHER_SERVICE, Edge, Fanout, Route, SeriesKey, Service
from stormwatch.core.semantics.calm import TRAFFIC, TROUBLE

Name = Service | SeriesKey

_HALF_LIFE = 30
_MARGIN = 2  # Without a margin, names that are about as busy as each other would keep changing places.
_TROUBLE_WEIGHT = 10
_LONGEST_STEP = 600  # A longer jump in time counts as this long, since it may only be a wrong clock.
_SWEEP_EVERY = 600
_IS_TROUBLE = dict.fromkeys(TRAFFIC, False) | dict.fromkeys(TROUBLE, True)


class Admission(NamedTuple):
    """What the limits on names did to some counts. All three fields are empty until a limit is reached."""

    renamed: dict[SeriesKey, SeriesKey]  # The keys that got no place, and what each is counted under.
    limited: set[SeriesKey]  # The keys that got no place, and the ones that took another name's place.
    displaced: list[Name]  # The names that lost their places.


class _NamePool:
    """The names that share one limit."""

    __slots__ = ("heap", "limit", "names")

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.names: dict[Name, None] = {}  # A set has no order, and the same counts must displace the same names.
        # It is built when the pool is full. Scores only rise, so an entry is brought up to date as it reaches the top.
        self.heap: list[tuple[float, int, Name]] | None = None


class NameLimiter:
    """Decides which services, edges, routes and fan-outs keep their own names. No count is ever dropped.

    `edges`, `routes` and `clients` are limits for each service. `clients` limits the routes that name a client: callers
    choose their user agent, so they must not be able to use up the places for routes.
    """

    def __init__(
        self,
        *,
        services: int = 5000,
        edges: int = 500,
        routes: int = 500,
        clients: int = 200,
        overall: int = 200_000,
        idle_seconds: int = 600,
    ) -> None:
        self._limits = {"edges": edges, "routes": routes, "clients": clients, "fanouts": 4 * edges}
        self._services = _NamePool(services)
        self._everything = _NamePool(overall - 1)  # The last place is that of the service `other`.
        self._pools: dict[Hashable, _NamePool] = {}
        self._dependants: dict[Name, set[Name]] = {}  # A service's edges and routes, and an edge's fan-outs.
        self._scores: dict[Name, float] = {}  # The names that have a place, and the best that wait for one.
        self._most_waiting = 8 * edges
        self._protected: Collection[Name] = ()
        self._idle_seconds = idle_seconds
        self._second = 0
        self._since_sweep = 0
        self._order = count()

    def __contains__(self, name: Name) -> bool:
        return name in self._everything.names

    def score(self, name: Name) -> float:
        """How strong a name's claim to a place is. A score has a meaning only when compared with another."""
        return math.inf if name in self._protected else self._scores.get(name, 0.0)

    def protect(self, names: Collection[Name]) -> None:
        """Keep these names from being displaced, in place of those given before. Include each one's service."""
        for name in self._protected:
            if name not in names and name in self:
                for pool in self._pools_of(name):
                    pool.heap = None  # Its score falls, which a heap would not notice.
        self._protected = names

    def admit(self, counted: Iterable[tuple[SeriesKey, Mapping[str, float]]], second: int) -> Admission:
        """Score the keys of one second's counts by their sums, and decide which of them keep their names."""
        self._advance(second)
        # New counts are worth more as time passes, which comes to the same as old ones fading.
        worth = 2 ** (self._since_sweep / _HALF_LIFE)
        scores, held = self._scores, self._everything.names
        keys = []
        newcomers: dict[SeriesKey, float] = {}  # The keys that have no place, each with its weight.
        by_service: dict[tuple[str, str, str], float] = {}
        for key, amounts in counted:
            weight = worth * _weight(amounts)
            keys.append(key)
            if key not in held:
                newcomers[key] = newcomers.get(key, 0) + weight
            scores[key] = scores.get(key, 0) + weight
            owner = key.edge[:3] if isinstance(key, Fanout) else key[:3]  # `.owner` would be much slower.
            by_service[owner] = by_service.get(owner, 0) + weight
        for owner, weight in by_service.items():
            self._raise_score(Service(*owner), weight)
        admission = Admission({}, set(), [])
        if newcomers:
            self._place_all(newcomers, keys, admission)
        return admission

    def _place_all(self, newcomers: Mapping[SeriesKey, float], keys: list[SeriesKey], admission: Admission) -> None:
        def give_place(name: Name) -> bool:
            return self._give_place(name, admission)

        for key in sorted(newcomers, key=lambda each: (isinstance(each, Fanout), -self.score(each))):
            displaced = len(admission.displaced)
            chosen = _first_choice(key, give_place)
            if len(admission.displaced) > displaced:
                admission.limited.add(key)
            if chosen != key and (stand_in := _stand_in(key, chosen)):
                self._raise_score(stand_in, newcomers[key])
        # The names are final only at this point, because a later newcomer may have displaced an earlier one.
        for key in keys if admission.displaced else newcomers:
            if (chosen := _first_choice(key, self.__contains__)) != key:
                admission.renamed[key] = chosen
                admission.limited.add(key)
        if len(self._scores) > len(self._everything.names) + self._most_waiting:
            waiting = sorted((name for name in self._scores if name not in self), key=self._scores.__getitem__)
            for name in waiting[: -self._most_waiting // 2]:
                del self._scores[name]

    def _raise_score(self, name: Name, weight: float) -> None:
        self._scores[name] = self._scores.get(name, 0) + weight

    def _give_place(self, name: Name, admission: Admission) -> bool:
        """Give a name a place if it has none, displacing a weaker name if need be. Returns whether it has one."""
        if name in self:
            return True
        parent = _parent(name)
        for pool in self._pools_of(name):  # A place freed in a narrow pool is free in the wider ones too.
            if len(pool.names) >= pool.limit:
                weakest = self._weakest(pool)
                if weakest is None or weakest in (parent, parent and _parent(parent)):
                    return False
                if self.score(name) <= _MARGIN * self.score(weakest):
                    return False
                admission.displaced.extend(self._remove(weakest))
        for pool in self._pools_of(name):
            pool.names[name] = None
            if pool.heap is not None and len(pool.heap) < 2 * pool.limit:
                heappush(pool.heap, (self.score(name), next(self._order), name))
            else:
                pool.heap = None
        if parent:
            self._dependants.setdefault(parent, set()).add(name)
        return True

    def _weakest(self, pool: _NamePool) -> Name | None:
        if pool.heap is None:
            pool.heap = [(self.score(name), next(self._order), name) for name in pool.names]
            heapify(pool.heap)
        while pool.heap:
            listed, order, name = pool.heap[0]
            if name not in pool.names:
                heappop(pool.heap)
            elif listed < self.score(name):
                heapreplace(pool.heap, (self.score(name), order, name))
            else:
                return name
        return None

    def _remove(self, name: Name) -> list[Name]:
        """Take away a name's place. Returns the name, and the names that lose their places with it."""
        removed = [each for dependant in self._dependants.pop(name, ()) for each in self._remove(dependant)]
        for pool in self._pools_of(name):
            pool.names.pop(name, None)
        if isinstance(name, Service):
            for kind in self._limits:
                self._pools.pop((name, kind), None)
        elif (parent := _parent(name)) in self._dependants:
            self._dependants[parent].discard(name)
        return [*removed, name]

    def _pools_of(self, name: Name) -> list[_NamePool]:
        """The pools in which a name needs a place, from the narrowest to the widest."""
        if isinstance(name, Service):
            return [self._services, self._everything]
        if isinstance(name, Route):
            kinds = ["routes"] if name.client in ("", OTHER) else ["clients", "routes"]
        else:
            kinds = ["edges" if isinstance(name, Edge) else "fanouts"]
        owner = name.owner
        for kind in kinds:
            if (owner, kind) not in self._pools:
                self._pools[owner, kind] = _NamePool(self._limits[kind])
        return [*(self._pools[owner, kind] for kind in kinds), self._everything]

    def _advance(self, second: int) -> None:
        step = second - self._second
        if step > 0 or step < -_LONGEST_STEP:  # A small step back is only a late count.
            self._second = second
            self._since_sweep += min(max(step, 0), _LONGEST_STEP)
        if self._since_sweep >= _SWEEP_EVERY:
            self._sweep()

    def _sweep(self) -> None:
        """Scale the scores down so that they stay finite, and free the places of names that have long been idle."""
        scale, self._since_sweep = 2 ** (-self._since_sweep / _HALF_LIFE), 0
        idle = 2 ** (-self._idle_seconds / _HALF_LIFE)
        self._scores = {name: score * scale for name, score in self._scores.items() if score * scale >= idle}
        for name in [name for name in self._everything.names if not self.score(name)]:
            if name in self and not any(map(self.score, self._dependants.get(name, ()))):
                self._remove(name)
        for pool in (self._services, self._everything, *self._pools.values()):
            pool.heap = None


def _weight(amounts: Mapping[str, float]) -> float:
    """What some sums add to a score. Square roots let a quiet name that keeps failing outrank a busy, healthy one."""
    traffic = trouble = 0.0
    for name in amounts:
        if name in _IS_TROUBLE:
            if _IS_TROUBLE[name]:
                trouble += amounts[name]
            else:
                traffic += amounts[name]
    return (math.sqrt(traffic) if traffic > 1 else 1) + (_TROUBLE_WEIGHT * math.sqrt(trouble) if trouble > 0 else 0)


def _first_choice(key: SeriesKey, has_place: Callable[[Name], bool]) -> SeriesKey:
    """The key itself if it has a place, or else the nearest key that has one. `other` needs no place."""
    owner = key.owner
    known = owner != OTHER_SERVICE and has_place(owner)
    owner = owner if known else OTHER_SERVICE
    if isinstance(key, Route):
        other = Route(*owner, OTHER)
        choices = (key, key._replace(client=OTHER)) if key.client else (key,)
        return next((route for route in choices if known and (route == other or has_place(route))), other)
    edge = key.edge if isinstance(key, Fanout) else key
    if not (known and (edge[3:] == (OTHER, "") or has_place(edge))):
        edge = Edge(*owner, OTHER)
    if isinstance(key, Edge):
        return edge
    fanout = Fanout(edge, key.route)
    return fanout if known and (key.route == OTHER or has_place(fanout)) else Fanout(edge, OTHER)


def _stand_in(key: SeriesKey, chosen: SeriesKey) -> SeriesKey | None:
    """The key that holds a renamed key's counts, if it needs a place of its own. Those counts add to its score."""
    if isinstance(key, Route):
        return key._replace(client=OTHER) if key.client not in ("", OTHER) else None
    if isinstance(key, Fanout) and isinstance(chosen, Fanout) and chosen.edge != key.edge:
        return Fanout(chosen.edge, key.route)
    return None


def _parent(name: Name) -> Name | None:
    """The name without which this one cannot keep its place."""
    if isinstance(name, Service):
        return None
    return name.edge if isinstance(name, Fanout) and name.edge[3:] != (OTHER, "") else name.owner
