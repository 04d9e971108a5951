"""Finds the edges in a scope without looking at every edge of a large fleet."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

from stormwatch.core.keys import Edge
from stormwatch.core.policy import ANY, Scope

_SCOPES_REMEMBERED = 256


class EdgeIndex:
    """A fixed set of edges, by the name of their service and by their target."""

    def __init__(self, edges: Iterable[Edge]) -> None:
        self.edges = dict.fromkeys(edges).keys()
        self._by_service: defaultdict[str, list[Edge]] = defaultdict(list)
        self._by_target: defaultdict[str, list[Edge]] = defaultdict(list)
        self.within = lru_cache(_SCOPES_REMEMBERED)(self._within)
        for edge in self.edges:
            self._by_service[edge.service].append(edge)
            target = edge.target.lower()
            for name in {target, target.rpartition(":")[0]}:  # A scope may leave the port out.
                self._by_target[name].append(edge)

    def _within(self, scope: Scope) -> Sequence[Edge]:
        candidates: Iterable[Edge] = self.edges
        if scope.service != ANY:
            candidates = self._by_service.get(scope.service, [])
        elif scope.target != ANY:
            candidates = self._by_target.get(scope.target.lower(), [])
        return list(filter(scope.covers, candidates))
