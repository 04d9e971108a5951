"""Lists the risk of every edge, worst first, from the reported call sites and from the retries that were seen."""

import time
from collections.abc import Callable, Mapping

from stormwatch.core import sums
from stormwatch.core.bounded import BoundedDict
from stormwatch.core.counts import CounterSet, Row, Source
from stormwatch.core.keys import Edge, Service
from stormwatch.core.policy import Level, Scope
from stormwatch.core.retry_layers import UNBOUNDED, CallSite, FaultKind, Precision
from stormwatch.core.storms import DRILL_SITE
from stormwatch.core.wire import Delivery
from stormwatch.detect.diagnosis.service_resolver import ServiceResolver
from stormwatch.detect.report import Document
from stormwatch.hub.ingest.senders import SenderRegistry
from stormwatch.hub.risks.call_sites import UNREAD_APP, SidecarFinder, current_call_sites, decoded, hosts_of, through
from stormwatch.hub.risks.report import LEVELS, risk_report
from stormwatch.hub.risks.worst_case import PASSED_UP, Chain, attempts_of, caller_chains, hop_of
from stormwatch.hub.state.monitor import MAX_NAMES, Monitor
from stormwatch.hub.state.recent import LONGEST_WINDOW
from stormwatch.hub.switches.coverage import Coverage

_KEEP_FACTOR = 20  # A list is kept for this many times as long as it took to make, if that was long.
_SLOW_SECONDS = 0.25
_TRAFFIC = (sums.ATTEMPTS, sums.CALLS, sums.RETRIES)


class RiskAssessor:
    """Makes the list of risks when it is asked for. Between those times it only watches for a change of settings."""

    def __init__(self, monitor: Monitor, senders: SenderRegistry, clock: Callable[[], float]) -> None:
        self._monitor, self._senders, self._clock = monitor, senders, clock
        self._last_reported: BoundedDict[Edge, tuple[str, CallSite]] = BoundedDict(MAX_NAMES)
        self._before_change: BoundedDict[Edge, CounterSet] = BoundedDict(MAX_NAMES)
        self._known_layers: BoundedDict[str, None] = BoundedDict(4096)
        self._kept: tuple[float, list[Document]] = (0, [])
        senders.on_layers = self._note_change

    def _note_change(self, delivery: Delivery) -> None:
        """If a new process has milder settings, set aside the retries that were seen under the old ones."""
        if delivery.layers in self._known_layers:
            return
        with self._monitor.lock:
            self._known_layers.put(delivery.layers, None)
            for edge, sites in decoded(delivery.layers).items():
                site = max(sites, key=lambda each: each.severity)
                sender, before = self._last_reported.get(edge, (delivery.sender.id, site))
                was_unreadable = before.precision is Precision.AT_LEAST and site.precision is not Precision.AT_LEAST
                is_fixed = sender != delivery.sender.id and (site.severity[0] < before.severity[0] or was_unreadable)
                if is_fixed and (running := self._monitor.totals.edges.get(edge)):
                    self._before_change.put(edge, CounterSet(dict(running.counters.sums)))
                self._last_reported.put(edge, (delivery.sender.id, site))

    def risks(self) -> list[Document]:
        if time.monotonic() >= self._kept[0]:
            began = time.thread_time()
            risks = self._assess(self._clock())
            cost = time.thread_time() - began
            self._kept = (time.monotonic() + _KEEP_FACTOR * cost if cost > _SLOW_SECONDS else 0, risks)
        return self._kept[1]

    def _assess(self, now: float) -> list[Document]:
        senders = self._senders.all()
        of_apps = current_call_sites((each for each in senders if each.sender.kind != "gateway"), now)
        of_gateways = current_call_sites(
            (each for each in senders if each.sender.kind == "gateway" and each.is_here(now)), now
        )
        totals, resolver = self._totals(int(now)), self._resolver(hosts_of(of_apps))
        for status in (each for each in senders if each.is_here(now)):
            source = Source.COUNTERS if status.sender.kind == "gateway" else Source.AGENT
            totals |= {
                edge: Row(int(now), source, edge, CounterSet()) for edge in decoded(status.layers) if edge not in totals
            }

        sidecars, sites = SidecarFinder(of_gateways, resolver), {}
        for edge, row in totals.items():
            beneath = sidecars.call_sites(edge)
            is_gateway = edge in of_gateways and row.source in (Source.COUNTERS, Source.LOG) and "|" not in edge.target
            own = of_apps.get(edge, [UNREAD_APP])
            sites[edge] = beneath if is_gateway else [through(app, each) for app in own for each in beneath] or own

        passed_up = {edge: hop_of(edge, sites[edge], row.counters, PASSED_UP) for edge, row in totals.items()}
        callers = caller_chains(passed_up, resolver)
        chains = {
            edge: (*callers.get(edge.owner, ()), hop_of(edge, sites[edge], row.counters, tuple(FaultKind)))
            for edge, row in totals.items()
        }
        coverage, further = Coverage(senders, now), _worst_through(chains)
        recent = {row.key: row for row in self._monitor.recent_rows(LONGEST_WINDOW) if row.counters[sums.ATTEMPTS]}
        risks = []
        for edge, chain in sorted(chains.items()):
            reach = coverage.of(recent.get(edge, totals[edge]), Scope(*edge[:4]), Level.NO_RETRIES)
            risks.append(risk_report(chain, sites[edge], reach, further.get(edge, ())))
        return sorted(
            risks,
            key=lambda each: (LEVELS.index(each["level"]), -(each["worst_case"] or UNBOUNDED), -len(each["missing"])),
        )

    def _resolver(self, read: Mapping[Service, set[str]]) -> ServiceResolver:
        """Join targets to services by the host names that agents have read, as well as by those in spans."""
        with self._monitor.lock:
            totals = self._monitor.totals
            hosts = {edge.owner: set[str]() for edge in totals.edges}
            hosts |= {owner: set(each.hosts) for owner, each in totals.services.items()}
        return ServiceResolver(hosts | {owner: each | hosts.get(owner, set()) for owner, each in read.items()})

    def _totals(self, now: int) -> dict[Edge, Row]:
        """What each edge has counted since the hub started, or since its settings were changed."""
        totals = {}
        with self._monitor.lock:
            for edge, running in self._monitor.totals.edges.items():
                counted, before = running.counters.sums, self._before_change.get(edge, CounterSet())
                if edge.site != DRILL_SITE and any(map(counted.get, _TRAFFIC)):
                    if before[sums.ATTEMPTS] > running.counters[sums.ATTEMPTS]:  # The edge was forgotten since then.
                        before.sums.clear()
                    since = {name: count - before[name] for name, count in counted.items() if count > before[name]}
                    totals[edge] = Row(now, running.source, edge, CounterSet(since))
        return totals


def _worst_through(chains: Mapping[Edge, Chain]) -> dict[Edge, Chain]:
    """For each edge, the worst chain that has it before its end."""
    return {hop.edge: chain for chain in sorted(chains.values(), key=attempts_of) for hop in chain[:-1]}
