"""Keeps the running totals of wasted dollars that /metrics reports."""

from collections.abc import Collection

from stormwatch.core.keys import Edge
from stormwatch.core.name_limiter import Name
from stormwatch.detect.costs.ledger import WasteLedger


class WastedDollars:
    """Each edge's wasted dollars. Waste is priced once, when a price is first known, so that a total never falls."""

    def __init__(self, ledger: WasteLedger) -> None:
        self._ledger = ledger
        self._priced: dict[Edge, tuple[float, float, float]] = {}  # The billed attempts, failovers, and their dollars.

    def of(self, edge: Edge) -> float | None:
        """What can be priced so far. The result is None, and not 0, if the only waste has an unknown price."""
        ledger = self._ledger
        waste, call, failover = ledger.total(edge), ledger.call_price(edge), ledger.failover_price(edge)
        if call is None:
            return None
        billed, failovers, dollars = self._priced.get(edge, (0, 0, 0))
        dollars += (waste.billed - billed) * call.dollars
        if failover:
            dollars, failovers = dollars + (waste.failovers - failovers) * failover.dollars, waste.failovers
        if waste.billed or waste.failovers:
            self._priced[edge] = (waste.billed, failovers, dollars)
        return dollars if dollars or failover or waste.failovers < 1 else None

    def forget(self, names: Collection[Name]) -> None:
        for name in names:
            if isinstance(name, Edge):
                self._priced.pop(name, None)
