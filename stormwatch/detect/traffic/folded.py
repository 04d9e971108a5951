"""Defines *folded* rows, each of which holds one second of many routes. They make a long log quick to replay.

A folded row has the sums of all its routes together, and one more sum for each route: its requests in a Route's row,
and the attempts that it caused in a Fanout's. That is all the detector needs of a route whose callers do not loop.
"""

from collections.abc import Mapping

FOLDED_ROUTES = "(folded routes)"
"""The route in the key of a folded row."""

ROUTE_PREFIX = "route:"
"""The name of a route's own sum is this, followed by the route."""


def by_route(counted: Mapping[str, float]) -> list[tuple[str, float]]:
    """Return each route of a folded row, with its own sum."""
    return [(route, amount) for name, amount in counted.items() if (route := name.removeprefix(ROUTE_PREFIX)) != name]
