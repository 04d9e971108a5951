"""Tracks the storm of a *pool*: the addresses over which a client spreads its calls to one target.

Each retry goes to another address, so one edge holds only a part of the storm, and its retries follow the failures of
other edges. The counts of the pool's edges are therefore added up, and the same rules judge the sum.
"""

from stormwatch.core import sums
from stormwatch.core.counts import CounterSet, Source
from stormwatch.core.keys import Edge
from stormwatch.core.notes import NoteCode
from stormwatch.core.semantics.calm import CALM_SHARE
from stormwatch.core.storms import Evidence, Storm, StormKind
from stormwatch.detect.rules.rule import Signal
from stormwatch.detect.storms.edge_tracker import EdgeStormTracker
from stormwatch.detect.traffic.pools import pattern_of
from stormwatch.detect.traffic.recent import EdgeTraffic

_MOVING = 0.25  # A client that picks one of two addresses at random moves half of its retries.
_HARDLY_MOVING = 0.1
_MANY_RETRIES = 10
_RECENT_SECONDS = 60
_DUE_RETRIES = 5  # An address of the pool has a chance of under 1% to get no retry when this many are due to it.


class PoolStormTracker(EdgeStormTracker):
    """Judges the edges of one pool together. Its storm has the name of the edge that failed most."""

    __slots__ = ("_members",)

    def __init__(self, traffic: EdgeTraffic, green_below: float) -> None:
        super().__init__(traffic, green_below)
        self._members: set[Edge] = set()

    def add(self, member: EdgeTraffic, second: int, source: Source, counters: CounterSet) -> bool:
        """Count a row of an edge whose name fits the pool. Return whether the pool must be judged."""
        if not self._belongs(member):
            self._members.discard(member.edge)
            return False
        self._members.add(member.edge)
        return self.traffic.add(second, source, counters) and self._is_balancing()

    def covers(self, edge: Edge) -> bool:
        """Whether this edge is judged as a part of the pool, and not by itself."""
        member = self.traffic.service.edges.get(edge) if edge in self._members else None
        return member is not None and (bool(self.storm) or sums.MOVED_RETRIES in member.counts) and self._is_balancing()

    def members(self) -> list[EdgeTraffic]:
        edges = self.traffic.service.edges
        self._members &= edges.keys()
        return [edges[edge] for edge in sorted(self._members)]

    def ignore_before(self, second: int) -> None:
        super().ignore_before(second)
        for member in self.members():
            member.last_storm_ended_at = max(member.last_storm_ended_at, second)

    def _is_balancing(self) -> bool:
        total, span = self.traffic.counts.total, self.traffic.history[-_RECENT_SECONDS:]
        return bool(self.storm) or total(sums.MOVED_RETRIES, span) > _MOVING * total(sums.RETRIES, span)

    def _belongs(self, member: EdgeTraffic) -> bool:
        """Another target can have a name that fits. It keeps its retries to itself, or gets none of the pool's."""
        span = self.traffic.observed
        retries, moved = (member.counts.total(name, span) for name in (sums.RETRIES, sums.MOVED_RETRIES))
        keeps_retries = retries >= _MANY_RETRIES and moved < _HARDLY_MOVING * retries
        if keeps_retries or member.allowances != self.traffic.allowances:
            return False
        if sums.MOVED_RETRIES in member.counts:
            return True
        calls = member.calls(span)
        due = self.traffic.counts.total(sums.MOVED_RETRIES, span) * calls / max(self.traffic.calls(span), calls, 1)
        # An address that is always tried first gets no retries either, but its failures cause them.
        return due < _DUE_RETRIES or member.counts.total(sums.FAILURES, span) > min(due / 2, CALM_SHARE * calls)

    def _open_at_onset(self, signal: Signal, kind: StormKind) -> Storm:
        storm = super()._open_at_onset(signal, kind)
        members, span = self.members(), signal.stretch
        failures = {member.edge.target: member.counts.total(sums.FAILURES, span) for member in members}
        reached = [member.edge.target for member in members if member.counts.total(sums.MOVED_RETRIES, span)]
        storm.target = max(failures, key=failures.__getitem__, default=storm.target)
        storm.pool = pattern_of([storm.target, *reached])
        return storm

    def _measure(self, storm: Storm, now: int) -> Evidence:
        evidence = super()._measure(storm, now)
        return evidence if evidence.note else evidence.with_note(NoteCode.WHOLE_POOL)
