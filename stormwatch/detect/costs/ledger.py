"""Keeps what each edge has wasted lately, and works out from that what each storm has cost."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

from stormwatch.core import sums
from stormwatch.core.bounded import BoundedDict
from stormwatch.core.costs import Price, StormCost, Waste
from stormwatch.core.counts import Row
from stormwatch.core.keys import Edge, Service
from stormwatch.core.name_limiter import Name
from stormwatch.core.semantics.billing import probably_billed
from stormwatch.core.storms import Storm
from stormwatch.detect.traffic.pools import pool_of

_BLOCK_SECONDS = 10
_BLOCKS_KEPT = 40
_SETTLE_AFTER = 300  # It must be less than the blocks that are kept can cover.
_FAILED_LATELY = 60
_MAX_FALLBACKS = 8
_OF_WASTE = frozenset((sums.FAILURES, sums.UNRETRYABLE, sums.FAILOVERS, sums.FAILED_OVER))

PriceOf = Callable[[Edge, Edge], Price | None]
"""Gives the price of one call on the first edge. If that edge's calls have no known size, the second's stands in."""


@dataclass(slots=True)
class EdgeWaste:
    """What one edge has wasted."""

    total: Waste = field(default_factory=Waste)
    blocks: dict[int, Waste] = field(default_factory=dict)  # The key is the first second of the block.
    fallbacks: BoundedDict[Edge, float] | None = None  # How many of its calls each other edge has taken over.

    def add(self, second: int, waste: Waste) -> None:
        start = _block_of(second)
        self.total += waste
        self.blocks[start] = self.blocks[start] + waste if start in self.blocks else waste
        if len(self.blocks) > _BLOCKS_KEPT:
            del self.blocks[min(self.blocks)]

    def between(self, start: int, end: float) -> Waste:
        found = [(each.attempts, each.billed, each.failovers) for at, each in self.blocks.items() if start <= at < end]
        return Waste(*map(sum, zip(*found, strict=True)))


class WasteLedger:
    """The waste of every edge that has had any."""

    def __init__(self, price_of: PriceOf) -> None:
        self._price_of = price_of
        self._services: defaultdict[Service, defaultdict[Edge, EdgeWaste]] = defaultdict(lambda: defaultdict(EdgeWaste))

    def add(self, rows: Iterable[Row]) -> None:
        left: defaultdict[tuple[int, Service], dict[Edge, float]] = defaultdict(dict)
        taken_over = []
        for second, _, edge, counters in rows:
            # Most sources write FAILOVERS as 0, so a calm row is known by its values and not by its names.
            if counters.spread or not (isinstance(edge, Edge) and any(map(counters.sums.get, _OF_WASTE))):
                continue
            if wasted := counters[sums.FAILURES] + counters[sums.UNRETRYABLE]:
                self._services[edge.owner][edge].add(second, Waste(wasted, probably_billed(counters.sums)))
            if counters[sums.FAILED_OVER]:
                left[second, edge.owner][edge] = counters[sums.FAILED_OVER]
            if counters[sums.FAILOVERS]:
                taken_over.append((second, edge, counters[sums.FAILOVERS]))
        for second, fallback, calls in taken_over:
            self._add_failovers(second, fallback, calls, left[second, fallback.owner])

    def forget(self, names: Collection[Name]) -> None:
        for name in names:
            if isinstance(name, Edge) and (edges := self._services.get(name.owner)) is not None:
                edges.pop(name, None)
                if not edges:
                    del self._services[name.owner]

    def restart_totals(self) -> None:
        """Start each edge's total from nothing. Storms are not affected."""
        for edges in self._services.values():
            for each in edges.values():
                each.total = Waste()

    def edges(self) -> list[Edge]:
        return [edge for edges in self._services.values() for edge in edges]

    def total(self, edge: Edge) -> Waste:
        found = self._find(edge)
        return found.total if found else Waste()

    def call_price(self, edge: Edge) -> Price | None:
        fallbacks = self._fallbacks(edge)
        return self._price_of(edge, max(fallbacks, key=fallbacks.__getitem__, default=edge))

    def failover_price(self, edge: Edge) -> Price | None:
        """How much more one of an edge's calls costs at its fallbacks. A cheaper fallback costs nothing more."""
        fallbacks, own = self._fallbacks(edge), self.call_price(edge)
        prices = {fallback: price for fallback in fallbacks if (price := self._price_of(fallback, edge))}
        if own is None or not prices or len(prices) < len(fallbacks):
            return None
        extra = sum(max(price.dollars - own.dollars, 0) * fallbacks[each] for each, price in prices.items())
        return Price(extra / sum(fallbacks.values()), any(price.is_list_price for price in (own, *prices.values())))

    def cost_of(self, storm: Storm, before: StormCost | None, now: int) -> StormCost | None:
        """Bring a storm's cost up to date. A storm of a service's callers has none, since it has no target."""
        if not storm.target:
            return None
        before = before or StormCost(settled_until=_block_of(storm.started_at))
        edges = self._of_service(storm.owner)
        members = [edge for edge in edges if pool_of(edge) == pool_of(storm.edge)] if storm.pool else [storm.edge]
        found = [edges[edge] for edge in members if edge in edges]
        settled_until = max(before.settled_until, _block_of(now - _SETTLE_AFTER))
        settled = sum((each.between(before.settled_until, settled_until) for each in found), before.settled)
        waste = sum((each.between(settled_until, now + 1) for each in found), settled)
        return StormCost(
            # After a restart, the hub may have fewer of the counts than it had, and no tokens to work out a price from.
            waste if waste.attempts >= before.waste.attempts else before.waste,
            self.call_price(storm.edge) or before.call_price,
            self.failover_price(storm.edge) or before.failover_price,
            settled,
            settled_until,
        )

    def _add_failovers(self, second: int, fallback: Edge, calls: float, left: dict[Edge, float]) -> None:
        """Charge failovers to the edges that they left. If the source does not say, those that failed lately did."""
        edges = self._of_service(fallback.owner)
        weights = {edge: count for edge, count in left.items() if edge != fallback} or {
            edge: each.between(second - _FAILED_LATELY, second + 1).attempts
            for edge, each in edges.items()
            if edge != fallback and bool(edge.model) == bool(fallback.model)
        }
        whole = sum(weights.values())
        for edge in filter(weights.__getitem__, weights):
            each, share = self._services[edge.owner][edge], calls * weights[edge] / whole
            each.add(second, Waste(failovers=share))
            each.fallbacks = each.fallbacks or BoundedDict(_MAX_FALLBACKS)
            each.fallbacks.put(fallback, each.fallbacks.get(fallback, 0) + share)

    def _of_service(self, service: Service) -> Mapping[Edge, EdgeWaste]:
        return self._services.get(service) or {}

    def _find(self, edge: Edge) -> EdgeWaste | None:
        return self._of_service(edge.owner).get(edge)

    def _fallbacks(self, edge: Edge) -> dict[Edge, float]:
        found = self._find(edge)
        return (found.fallbacks if found else None) or {}


def configured_prices(price: Callable[[Edge], float | None]) -> PriceOf:
    """Prices from the config alone."""
    return lambda edge, _: None if (dollars := price(edge)) is None else Price(dollars)


def _block_of(second: int) -> int:
    return second - second % _BLOCK_SECONDS
