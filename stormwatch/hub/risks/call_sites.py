"""Gathers the call sites that senders have reported, so that a fixed service is not judged by its old processes."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache

from stormwatch.core.keys import Edge, Service
from stormwatch.core.policy import ANY
from stormwatch.core.retry_layers import CallSite, FaultKind, Layer, Precision, read_layers
from stormwatch.detect.diagnosis.service_resolver import ServiceResolver
from stormwatch.hub.ingest.senders import SenderStatus

CallSites = Mapping[Edge, list[CallSite]]
UNREAD_APP = CallSite((Layer("app", (1,) * len(FaultKind), precision=Precision.AT_LEAST),))
"""Stands for an app that no agent has read."""


@lru_cache(maxsize=4096)
def decoded(layers: str) -> CallSites:
    return read_layers(json.loads(layers)) if layers else {}


def current_call_sites(senders: Iterable[SenderStatus], now: float) -> CallSites:
    """The call sites of connected senders. An edge that none of those has used gets the sites of senders that left.

    A service of short jobs may have no process at this moment. For each function, its latest process then counts.
    """
    connected: defaultdict[Edge, list[CallSite]] = defaultdict(list)
    gone: defaultdict[Edge, dict[str, list[CallSite]]] = defaultdict(dict)
    reporting = sorted((each for each in senders if each.layers), key=lambda each: each.heard_at)
    for layers in dict.fromkeys(each.layers for each in reporting if each.is_here(now)):
        for edge, sites in decoded(layers).items():
            connected[edge] += sites
    for status in (each for each in reporting if not each.is_here(now)):
        for edge, sites in decoded(status.layers).items():
            gone[edge] |= {site.where: [each for each in sites if each.where == site.where] for site in sites}
    earlier = {edge: [site for sites in by_function.values() for site in sites] for edge, by_function in gone.items()}
    return earlier | connected


def hosts_of(call_sites: CallSites) -> dict[Service, set[str]]:
    """The names by which each service's callers have reached it, as its agents read them."""
    hosts: defaultdict[Service, set[str]] = defaultdict(set)
    for edge, sites in call_sites.items():
        hosts[edge.owner].update(host for site in sites for host in site.hosts)
    return hosts


class SidecarFinder:
    """Finds the gateway through which a service's own requests to a target pass: its sidecar, or a mesh."""

    def __init__(self, of_gateways: CallSites, resolver: ServiceResolver) -> None:
        self._resolver = resolver
        self._sites: dict[object, list[CallSite]] = {}
        for edge, sites in of_gateways.items():
            self._sites |= {(edge.owner, name): sites for name in self._names_of(edge)}

    def call_sites(self, edge: Edge) -> list[CallSite]:
        owners = (edge.owner, edge.owner._replace(service=ANY)) if self._sites else ()
        keys = ((owner, name) for owner in owners for name in self._names_of(edge))
        return next((self._sites[key] for key in keys if key in self._sites), [])

    def _names_of(self, edge: Edge) -> list[object]:
        names: list[object] = [edge.target, self._resolver.callee(edge)]
        if len(istio := edge.target.split("|")) == 4:  # An Istio cluster is `outbound|PORT|SUBSET|HOST`.
            names.append(f"{istio[3]}:{istio[1]}")
        return list(filter(None, names))


def through(app: CallSite, gateway: CallSite) -> CallSite:
    """Put a sidecar's layer beneath an app's. A connection that the sidecar cannot make reaches the app as a 503."""

    def as_seen_through_gateway(layer: Layer) -> Layer:
        seen_as = (FaultKind.SERVER_ERROR if fault is FaultKind.CONNECTION else fault for fault in FaultKind)
        return layer._replace(attempts=tuple(map(layer.under, seen_as)))

    timeouts = [each for each in (app.timeout, gateway.timeout) if each is not None]
    layers = (*map(as_seen_through_gateway, app.layers), *gateway.layers)
    budget = (app.budget or gateway.budget) and app.is_within_budget and gateway.is_within_budget
    return CallSite(layers, app.where, min(timeouts, default=None), budget, app.hosts)
