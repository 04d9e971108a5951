"""Fits the detector's account of an incident to the fleet: who sends the load, and which switches can be enforced."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from stormwatch.core import sums
from stormwatch.core.counts import Row
from stormwatch.core.keys import Edge
from stormwatch.core.policy import Scope
from stormwatch.core.storms import Incident, LoadShare, ProposedSwitch, Storm
from stormwatch.detect.storms.tracker import REVIEW_SECONDS
from stormwatch.hub.state.monitor import Monitor
from stormwatch.hub.switches.coverage import NO_GATEWAY, Coverage
from stormwatch.hub.switches.reach import some_of

_SECONDS = 10
_SENDERS_NAMED = 5


class IncidentAdvisor:
    """Completes each storm's incident. The work is done once for an incident, and again every few seconds."""

    def __init__(self, monitor: Monitor, coverage: Callable[[], Coverage], clock: Callable[[], float]) -> None:
        self._monitor = monitor
        self._coverage = coverage
        self._clock = clock
        self._advised: dict[tuple[str, Incident], Incident] = {}
        self._advised_at = 0.0

    def advise(self, storms: Sequence[Storm]) -> None:
        """Update the incidents of these open storms in place. The caller holds the monitor's lock."""
        if abs(self._clock() - self._advised_at) >= REVIEW_SECONDS:
            self._advised, self._advised_at = {}, self._clock()
        coverage = None
        for storm in storms:
            if storm.incident is None:
                continue
            key = storm.incident_id, storm.incident
            if key not in self._advised:
                coverage = coverage or self._coverage()
                self._advised[key] = self._advice(storm, storm.incident, coverage)
            storm.incident = self._advised[key]

    def _advice(self, storm: Storm, incident: Incident, coverage: Coverage) -> Incident:
        switches = []
        missed: defaultdict[str, set[str]] = defaultdict(set)
        for proposal in incident.switches:
            scope = proposal.scope
            if scope.gateway_only:
                works = bool(coverage.gateways(scope, proposal.level))
                if not works:
                    missed[NO_GATEWAY].add(f"the callers of {scope.service}")
            else:
                works = _works(proposal, self._rows(self._monitor.edges_in(scope)), coverage, missed)
            if works:
                switches.append(proposal)
        target, model = incident.origin.target, incident.origin.model
        nearby = self._monitor.edges_in(Scope(storm.environment, storm.site, target=target))
        # A source that cannot see models may be sending to this one.
        at_origin = [edge for edge in nearby if edge.target == target and (not model or edge.model in (model, ""))]
        return replace(
            incident,
            switches=tuple(switches),
            senders=_senders(self._monitor.recent.rows_of(at_origin, self._clock(), _SECONDS)),
            out_of_reach=tuple(f"No switch can stop {some_of(sorted(names))}: {why}" for why, names in missed.items()),
        )

    def _rows(self, edges: Iterable[Edge]) -> list[Row]:
        """The recent counts of these edges. If all are silent, everything that they have counted is used."""
        chosen, totals = list(edges), self._monitor.totals.edges
        return self._monitor.recent.rows_of(chosen, self._clock(), _SECONDS) or [
            Row(0, totals[edge].source, edge, totals[edge].counters) for edge in chosen if edge in totals
        ]


def _works(proposal: ProposedSwitch, rows: list[Row], coverage: Coverage, missed: defaultdict[str, set[str]]) -> bool:
    """Whether a switch would reach any of the edges that retry. Those that it would not are added to `missed`."""
    names = (sums.RETRIES, sums.REFUSED_RETRIES, sums.MARKED)
    retrying = [
        row for row in rows if sums.RETRIES not in row.counters.sums or any(row.counters[name] for name in names)
    ]
    works = not rows
    for row in retrying or rows:
        covered = coverage.of(row, proposal.scope, proposal.level)
        works |= covered.is_reached
        if not covered.is_reached:
            missed[covered.obstacle].add(row.key.owner.service)
    return works


def _senders(rows: Iterable[Row]) -> tuple[LoadShare, ...]:
    attempts: defaultdict[str, float] = defaultdict(float)
    for row in rows:
        attempts[row.key.owner.service] += row.counters[sums.ATTEMPTS]
    total = sum(attempts.values())
    largest = sorted(attempts, key=lambda service: (-attempts[service], service))[:_SENDERS_NAMED]
    return tuple(LoadShare(service, attempts[service] / total) for service in largest if attempts[service])
