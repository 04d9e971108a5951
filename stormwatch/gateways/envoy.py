"""Applies the switch at Envoy by setting runtime keys, and reads its counters, both through its admin port."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import httpx

from stormwatch.core.addresses import target_of
from stormwatch.core.counts import CountsBuffer, Row, Source
from stormwatch.core.keys import Edge, Route
from stormwatch.core.policy import ANY
from stormwatch.core.retry_layers import CallSite
from stormwatch.core.wire import Shortfall
from stormwatch.gateways.counter_deltas import Counter, spread, sums_of
from stormwatch.gateways.gateway import PARTS, GatewayError, GatewayIdentity, SwitchStep
from stormwatch.gateways.retry_settings import envoy_call_sites

# The earlier value of each key is stored in Envoy, under this prefix. Any later process can then restore it, and a
# restart of Envoy forgets the change and the earlier value together.
_EARLIER_VALUE = "stormwatch.was."
_UNSET = "unset"
_RETRIES, _CALLS = "stormwatch.refuse_retries", "stormwatch.refuse_calls"
_USE_RETRY = "upstream.use_retry"
# A cut of at least this many parts is applied as a cut of all retries.
_FULL_CUT = 0.95 * PARTS

_OF_CLUSTER: Mapping[str, tuple[Counter, ...]] = {
    "upstream_rq_total": ("attempts",),
    "upstream_cx_connect_fail": ("connect_failures",),
    "upstream_rq_retry": ("retries",),
    "upstream_rq_retry_success": ("rescued",),
    "upstream_rq_retry_overflow": ("refused_retries",),
    "upstream_rq_maintenance_mode": ("refused_calls",),
    "upstream_rq_timeout": ("timeouts",),
    "upstream_rq_per_try_timeout": ("timeouts",),
    "upstream_rq_5xx": ("failed_calls",),
    "upstream_rq_408": ("failed_calls",),
    "upstream_rq_409": ("failed_calls",),
    "upstream_rq_429": ("failed_calls", "http_429"),
    "retry.upstream_rq_429": ("http_429",),
}
_FAULTS = "fault.aborts_injected"
_OF_LISTENER: Mapping[str, Counter] = {"downstream_rq_total": "inbound", "downstream_rq_5xx": "inbound_errors"}
_NAMES = "|".join(map(re.escape, (*_OF_CLUSTER, *_OF_LISTENER, _FAULTS)))
_STAT = re.compile(rf"^(cluster|http)\.(.+?);?\.({_NAMES}): (\d+)$", re.MULTILINE)
# Envoy counts each reply a second time under these names, so they are skipped.
_BREAKDOWN = re.compile(r"\.(?:external|internal|canary|retry|retry_or_shadow|zone\..+)$")
_NOT_TRAFFIC = ("admin", "async-client", "agent", "prometheus_stats", "stats", "sds-grpc", "xds-grpc")
_INBOUND_CLUSTERS = ("inbound|", "InboundPassthrough")


class _EnvoyCluster(NamedTuple):
    """One of Envoy's upstream clusters, under both of its names."""

    name: str  # The name in runtime keys.
    # The name in counters, which is also the target's name in our counts.
    counted_as: str


class EnvoyGateway:
    """The driver for Envoy. It cuts retries with runtime keys, and refuses requests with fault filters."""

    kind = "envoy"

    def __init__(self, identity: GatewayIdentity, admin: str, *, counting: bool = True) -> None:
        self._identity = identity
        self._where = target_of(admin) or "its admin port"  # The URL may hold a password.
        self._client = httpx.Client(base_url=admin, trust_env=False, timeout=5)
        self._counting = counting
        self._counts = CountsBuffer(Source.COUNTERS)
        self._reading: tuple[float, dict[tuple[str, ...], int]] | None = None
        self._traffic: dict[Edge, float] = {}  # Each edge's attempts in the last reading that had any.
        self._has_filters: bool | None = None
        self._refusing: SwitchStep | None = None  # The last switch that the fault filters applied.

    def enforce(self, steps: Sequence[SwitchStep]) -> list[Shortfall]:
        held = self._overrides()
        clusters = self._clusters() if steps else []
        if not steps or (self._has_filters and _EARLIER_VALUE + _RETRIES not in held):
            self._has_filters = None  # Envoy may have restarted with another config, so look for the filters again.
        wanted, shortfalls = self._runtime_keys(steps, clusters)
        if changes := _changes(held, wanted):
            self._ask("POST", "/runtime_modify", changes)
            if _changes(self._overrides(), wanted):
                raise GatewayError("Envoy's runtime keys do not read back as they were set.")
        if steps:
            self._check_cuts(clusters, wanted)
        return self._identity.unknown_targets(steps, [cluster.counted_as for cluster in clusters]) + shortfalls

    def count(self, now: float) -> list[Row]:
        if not self._counting:
            return []
        earlier, self._reading = self._reading, None  # What happens while Envoy cannot be read has no known time.
        stats = self._ask("GET", "/stats", filter=f"({_NAMES})$").text
        totals = {tuple(found[:3]): int(found[3]) for found in _STAT.findall(stats)}
        self._reading = now, totals
        # After a restart, nobody can tell which part of a counter is new.
        if earlier and all(totals.get(key, total) >= total for key, total in earlier[1].items()):
            rises = {key: total - earlier[1].get(key, 0) for key, total in totals.items()}
            for series_key, risen in self._by_series(rises).items():
                for second, counted in spread(sums_of(series_key, risen), earlier[0], now):
                    self._counts.at(second, series_key).add_all(counted)
        return self._counts.drain()

    def call_sites(self) -> dict[Edge, list[CallSite]]:
        sites = envoy_call_sites(self._ask("GET", "/config_dump").json())
        return {
            self._identity.edge(each.counted_as): list(sites[each.name])
            for each in self._clusters()
            if each.name in sites
        }

    def _runtime_keys(
        self, steps: Sequence[SwitchStep], clusters: Sequence[_EnvoyCluster]
    ) -> tuple[dict[str, int], list[Shortfall]]:
        """Return the runtime keys that apply these switches, and the ways in which they fall short."""
        covering = {
            cluster: [step for step in steps if self._identity.covers(step, cluster.counted_as)] for cluster in clusters
        }
        cuts = {cluster: max((step.cut for step in own), default=0) for cluster, own in covering.items()}
        # One key sets the chance of a retry for all clusters, so it gets the smallest partial cut. A cluster that needs
        # a deeper cut gets a retry budget of zero, and Envoy counts the retries that this stops.
        common = min((cut for cut in cuts.values() if cut < _FULL_CUT), default=0)
        wanted = {_USE_RETRY: round(100 * (1 - common / PARTS))} if common else {}
        shortfalls = []
        for cluster, own in covering.items():
            if cuts[cluster] > common:
                wanted |= {f"{_budget(cluster)}.{key}": 0 for key in ("budget_percent", "min_retry_concurrency")}
                held_back = "keeps its own retries off until the ramp ends, since it cannot ramp one cluster"
                shortfalls += [each.shortfall(held_back) for each in own if each.released and each.cut == cuts[cluster]]
            if shed := max((step.shed for step in own if step.rule.scope.target != ANY), default=0):
                wanted[f"upstream.maintenance_mode.{cluster.name}"] = _percent(shed)
        for step in steps:
            if step.rule.scope.target != ANY and step.shed and step.rule.status != 503:
                shortfalls.append(step.shortfall("sheds for one cluster only with the status 503"))
        if everywhere := [step for step in steps if step.rule.scope.target == ANY]:
            if self._has_fault_filters():
                self._refusing = strictest = max(everywhere, key=lambda step: (step.shed, step.cut))
                wanted[_RETRIES] = _percent(max(step.cut for step in everywhere))
                wanted |= {_CALLS: _percent(strictest.shed), "stormwatch.status": strictest.rule.status}
            else:
                lacking = "refuses no request, since it lacks the filters in exporters/envoy/switch.yaml"
                shortfalls += [step.shortfall(lacking) for step in everywhere]
        return wanted, shortfalls

    def _has_fault_filters(self) -> bool:
        """Return whether Envoy has our fault filters. It accepts any runtime key, even one that nothing reads."""
        if self._has_filters is None:
            config = self._ask("GET", "/config_dump").text
            self._has_filters = f'"{_RETRIES}"' in config and f'"{_CALLS}"' in config
        return self._has_filters

    def _check_cuts(self, clusters: Sequence[_EnvoyCluster], wanted: Mapping[str, int]) -> None:
        """Raise GatewayError if a cluster whose retry budget was set to zero may still retry."""
        listing = set(self._ask("GET", "/clusters").text.splitlines())
        for cluster in clusters:
            cut = f"{_budget(cluster)}.budget_percent" in wanted
            if cut and f"{cluster.name}::default_priority::max_retries::0" not in listing:
                raise GatewayError(f"Envoy still allows retries to {cluster.name}.")

    def _clusters(self) -> list[_EnvoyCluster]:
        names = re.findall(r"^(.+?)::observability_name::(.+?);?$", self._ask("GET", "/clusters").text, re.MULTILINE)
        return [
            _EnvoyCluster(name, re.sub(":/{0,2}", "_", alias))  # This is how Envoy spells the name in a counter.
            for name, alias in names
            if name not in _NOT_TRAFFIC and not name.startswith(_INBOUND_CLUSTERS)
        ]

    def _overrides(self) -> dict[str, str]:
        """Return the runtime keys that are set in Envoy's admin layer."""
        try:
            runtime = self._ask("GET", "/runtime").json()
            layer = ["admin" in name for name in runtime["layers"]].index(True)
            return {key: value for key, entry in runtime["entries"].items() if (value := entry["layer_values"][layer])}
        except (ValueError, LookupError, TypeError) as error:
            raise GatewayError(
                "Envoy has no runtime layer with admin in its name. Add exporters/envoy/runtime.yaml."
            ) from error

    def _by_series(self, rises: Mapping[tuple[str, ...], int]) -> dict[Edge | Route, dict[Counter, float]]:
        """Sort the increases in Envoy's counters into those of each edge and those of the service itself."""
        found: dict[Edge | Route, dict[Counter, float]] = defaultdict(lambda: defaultdict(float))
        service, faults = found[Route(*self._identity.owner, "")], 0
        sidecar = any(name.startswith(_INBOUND_CLUSTERS) for _, name, _ in rises)
        for (kind, name, stat), rise in rises.items():
            if name in _NOT_TRAFFIC or _BREAKDOWN.search(name):
                continue
            if kind == "cluster" and not name.startswith(_INBOUND_CLUSTERS):
                for counter in _OF_CLUSTER.get(stat, ()):
                    found[self._identity.edge(name)][counter] += rise
            elif kind == "cluster" and stat in ("upstream_rq_total", "upstream_rq_5xx"):
                service["inbound" if stat.endswith("total") else "inbound_errors"] += rise
            elif stat == _FAULTS:
                faults += rise
            elif stat in _OF_LISTENER and not sidecar:
                service[_OF_LISTENER[stat]] += rise
        edges = {key: risen for key, risen in found.items() if isinstance(key, Edge)}
        if not sidecar:
            service["inbound_refused"] = sum(risen.get("refused_calls", 0) for risen in edges.values())
        if busy := {edge: risen["attempts"] for edge, risen in edges.items() if risen.get("attempts")}:
            self._traffic = busy
        if faults and (step := self._refusing):
            service["inbound_refused"] += faults if step.rule.status >= 500 and not sidecar else 0
            # The filters share one counter, which names no cluster, so it is divided by each edge's attempts.
            for edge, attempts in self._traffic.items():
                part = faults * attempts / sum(self._traffic.values())
                for counter in ("refused_calls", "failed_calls") if step.shed else ("refused_retries",):
                    found[edge][counter] += part
        return found

    def _ask(self, method: str, path: str, form: Mapping[str, str] | None = None, **query: str) -> httpx.Response:
        try:
            reply = self._client.request(method, path, data=form, params=query)
        except httpx.HTTPError as error:
            self._has_filters = None
            raise GatewayError(f"Cannot reach Envoy at {self._where}: {error}.") from error
        if not reply.is_success:
            raise GatewayError(f"Envoy answered {reply.status_code} to {path}: {reply.text[:100].strip()}")
        return reply


def _changes(held: Mapping[str, str], wanted: Mapping[str, int]) -> dict[str, str]:
    """Return the keys to set so that Envoy holds `wanted`, and our other keys go back to their earlier values.

    An empty value makes Envoy delete the key, so that its lower runtime layers apply again.
    """
    changes = {key: str(value) for key, value in wanted.items() if held.get(key) != str(value)}
    changes |= {_EARLIER_VALUE + key: held.get(key, _UNSET) for key in wanted if _EARLIER_VALUE + key not in held}
    for note, before in held.items():
        if note.startswith(_EARLIER_VALUE) and (key := note.removeprefix(_EARLIER_VALUE)) not in wanted:
            changes |= {key: "" if before == _UNSET else before, note: ""}
    return changes


def _budget(cluster: _EnvoyCluster) -> str:
    return f"circuit_breakers.{cluster.name}.default.retry_budget"


def _percent(parts: int) -> int:
    """Convert parts to a whole percentage. A share above zero never rounds down to zero."""
    return max(round(100 * parts / PARTS), parts > 0)
