"""Keeps switches that act on one target from being given each other's verdicts.

A verdict compares now with before, which is fair only while the other switches on its targets stay as they were.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from stormwatch.core.keys import Edge, Service
from stormwatch.core.policy import ANY, Scope
from stormwatch.hub.switches.switch import Switch, SwitchOverlap
from stormwatch.hub.switches.verdicts import DRAIN_SECONDS

FEWEST_SECONDS_BEFORE = 5
SETTLED_AFTER = DRAIN_SECONDS + FEWEST_SECONDS_BEFORE  # Switches set closer together than this are judged together.

EdgesIn = Callable[[Scope], Iterable[Edge]]


class Footprint:
    """The known traffic that a scope covers, and the targets that this traffic goes to."""

    def __init__(self, scope: Scope, edges_in: EdgesIn, services: Iterable[Service]) -> None:
        self._scope = scope
        # The target of the requests on a route is the service itself.
        own = filter(scope.covers, (Edge(*each, each.service) for each in services))
        self._edges = set(own if scope.gateway_only else edges_in(scope))
        self._targets = {(edge.environment, edge.site, edge.target) for edge in self._edges}

    def meets(self, other: "Footprint") -> bool:
        apart = any(ANY not in pair and pair[0] != pair[1] for pair in self._callers(other))
        return not apart and not self._targets.isdisjoint(other._targets)

    def includes(self, other: "Footprint") -> bool:
        return other._edges <= self._edges and all(mine in (ANY, theirs) for mine, theirs in self._callers(other))

    def _callers(self, other: "Footprint") -> tuple[tuple[str, str], ...]:
        return (self._scope.route, other._scope.route), (self._scope.client, other._scope.client)


def updated(
    switches: Collection[Switch], edges_in: EdgesIn, services: Collection[Service], now: float
) -> dict[str, SwitchOverlap]:
    """For each live switch, how the other live switches bear on its verdict now."""
    if len(switches) == 1:
        return {switch.id: _updated(switch, [], "", now) for switch in switches}
    footprints = {switch.id: Footprint(switch.scope, edges_in, services) for switch in switches}

    def outranks(one: Switch, other: Switch) -> bool:
        return _rank(one) > _rank(other) and footprints[one.id].includes(footprints[other.id])

    overlaps = {}
    for switch in switches:
        meeting = [
            other for other in switches if other is not switch and footprints[other.id].meets(footprints[switch.id])
        ]
        beside = [other for other in meeting if not outranks(switch, other)]
        outranked_by = next((other.id for other in beside if outranks(other, switch)), "")
        overlaps[switch.id] = _updated(switch, beside, outranked_by, now)
    return overlaps


def _updated(switch: Switch, beside: list[Switch], outranked_by: str, now: float) -> SwitchOverlap:
    overlap, ids = switch.overlap, tuple(sorted(other.id for other in beside))
    if switch.verdict is None:
        together = [other for other in beside if other.created_at > switch.created_at - SETTLED_AFTER]
        latest = max(each.created_at for each in (switch, *together))
        return SwitchOverlap(ids, tuple(other.id for other in together), outranked_by, "", latest - switch.created_at)
    if changed := set(ids) ^ set(overlap.beside):
        return replace(overlap, interrupted_by=min(changed))
    if overlap.interrupted_by:
        return replace(overlap, interrupted_by="", judged_after=now - switch.created_at)
    return overlap


def _rank(switch: Switch) -> tuple[object, ...]:
    """Order switches by how much they refuse. Of two that refuse the same, the earlier one does the work."""
    return switch.level.strictness, switch.share, -switch.created_at, switch.id
