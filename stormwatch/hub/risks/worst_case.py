"""Works out the most attempts that one call can become: on one edge, and along the chain of its callers."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Literal

from stormwatch.core import sums
from stormwatch.core.counts import CounterSet
from stormwatch.core.keys import Edge, Service
from stormwatch.core.retry_layers import CallSite, FaultKind, Precision
from stormwatch.detect.diagnosis import chains
from stormwatch.detect.diagnosis.service_resolver import ServiceResolver

Origin = Literal["configured", "seen", "unknown"]
# When a service's own target fails, the service still accepts connections.
PASSED_UP = (FaultKind.SERVER_ERROR, FaultKind.RATE_LIMIT, FaultKind.TIMEOUT)
_LOOSE_BUDGETS = {"botocore", "Envoy"}  # Their own budgets let every retry through while the traffic is light.
_MAX_DEPTH = 8  # A longer chain is cut short, and its figure is then a floor.


@dataclass(frozen=True)
class EdgeWorstCase:
    """The worst case of one edge by itself."""

    edge: Edge
    site: CallSite  # Its worst call site.
    faults: Collection[FaultKind]  # The ways in which its target may fail.
    seen: int  # The most attempts that one call has been seen to make, or 1.
    has_unreadable_site: bool  # Whether any call site, even a milder one, has a layer that cannot be read.
    within_budget: bool  # Whether every call site is, and no retry has been seen that the guard could not refuse.

    @cached_property
    def fault(self) -> FaultKind:
        """The fault that brings the worst case about."""
        return max(self.faults, key=self.site.under)

    @cached_property
    def configured(self) -> float:
        return self.site.under(self.fault)

    @cached_property
    def attempts(self) -> float:
        return max(self.configured, self.seen)

    @property
    def is_held_down(self) -> bool:
        """Whether stormwatch's budget keeps its retries from multiplying the load, however many one call may make."""
        libraries = {layer.library for layer in self.site.layers if layer.under(self.fault) > 1}
        return self.within_budget and self.origin == "configured" and bool(libraries - _LOOSE_BUDGETS)

    @cached_property
    def origin(self) -> Origin:
        return "seen" if self.seen > self.configured else "unknown" if self.has_unreadable_site else "configured"

    @cached_property
    def precision(self) -> Precision:
        return self.site.precision if self.origin == "configured" else Precision.AT_LEAST


Chain = tuple[EdgeWorstCase, ...]
"""Edges in which each one's target is the next one's service."""


def hop_of(edge: Edge, sites: Sequence[CallSite], counters: CounterSet, faults: Collection[FaultKind]) -> EdgeWorstCase:
    site = max(sites, key=lambda each: (max(map(each.under, faults)), each.severity))
    is_unreadable = any(each.precision is Precision.AT_LEAST for each in sites)
    seen = _seen(edge, sites, counters, is_unreadable)
    within_budget = all(each.is_within_budget for each in sites) and not counters[sums.UNREFUSABLE]
    return EdgeWorstCase(edge, site, faults, seen, is_unreadable, within_budget)


def _seen(edge: Edge, sites: Sequence[CallSite], counters: CounterSet, is_unreadable: bool) -> int:
    """Each layer's most attempts may come from another call, so their product alone cannot outweigh a setting."""
    if not counters[sums.RETRIES]:
        return 1
    by_layer = chains.worst_case(chains.layers_of(edge, counters))
    by_call = chains.most_attempts(counters, sums.RETRY_ORDINAL) * chains.most_attempts(counters, sums.QUEUE_LAYER)
    configured = max(site.severity[0] for site in sites)
    adds = any(layer.adds for site in sites for layer in site.layers)
    return by_layer if not adds and (is_unreadable or by_call > configured) else min(by_layer, by_call)


def attempts_of(chain: Chain) -> float:
    return prod(hop.attempts for hop in chain)


def unbudgeted(chain: Chain) -> Chain:
    return tuple(hop for hop in chain if not hop.is_held_down)


def precision_of(chain: Chain) -> Precision:
    return Precision.combined(hop.precision for hop in chain)


def caller_chains(hops: Mapping[Edge, EdgeWorstCase], resolver: ServiceResolver) -> dict[Service, Chain]:
    """The worst chain of callers above each service. Chains grow by an edge in each round, so a circle does no harm."""
    callers: defaultdict[Service, list[EdgeWorstCase]] = defaultdict(list)
    for edge in sorted(hops):
        if callee := resolver.callee(edge):
            callers[callee].append(hops[edge])
    worst: dict[Service, Chain] = {}
    for _ in range(_MAX_DEPTH + 1):
        before = worst
        worst = {
            callee: _worst_chain([_extended(before.get(hop.edge.owner, ()), hop, callee) for hop in incoming])
            for callee, incoming in callers.items()
        }
        if worst == before:
            break
    return worst


def _extended(above: Chain, hop: EdgeWorstCase, callee: Service) -> Chain:
    """Add an edge to a chain, and leave out what comes before the callee's own place in it."""
    chain = (*above, hop)
    chain = chain[max((nth + 1 for nth, each in enumerate(chain) if each.edge.owner == callee), default=0) :]
    return chain if len(chain) <= _MAX_DEPTH else (replace(chain[1], has_unreadable_site=True), *chain[2:])


def _worst_chain(found: Sequence[Chain]) -> Chain:
    worst = max(
        [(), *found], key=lambda each: (attempts_of(unbudgeted(each)), attempts_of(each), _is_open(each), -len(each))
    )
    if any(map(_is_open, found)) and not _is_open(worst):  # A caller that cannot be read may be worse still.
        return (*worst[:-1], replace(worst[-1], has_unreadable_site=True))
    return worst


def _is_open(chain: Chain) -> bool:
    return any(hop.precision is Precision.AT_LEAST for hop in chain)
