"""The detector takes counts and returns storms. It has no I/O and no clock, so a live hub and a file agree.

Each pass has four steps:

1. It hands the waiting rows to the traffic of their edge or route, and notes the *suspects*: the trackers whose new
   counts could be part of a storm. Healthy traffic costs no more than this.
2. It updates the baselines whose turn has come.
3. Each suspect, and each tracker with an open storm, opens, updates or ends its storm.
4. It groups the open storms into incidents, and works out their findings.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from stormwatch.core import sums
from stormwatch.core.breakers import is_only_of_breakers
from stormwatch.core.counts import CounterSet, Row
from stormwatch.core.keys import Edge, Fanout, Route
from stormwatch.core.name_limiter import Name
from stormwatch.core.notes import NoteCode
from stormwatch.core.storms import Storm, StormKind
from stormwatch.detect.diagnosis.dependencies import DependencyGraph
from stormwatch.detect.diagnosis.explain import explain
from stormwatch.detect.rules.outage import OutageTracker
from stormwatch.detect.rules.ratio import expected_ratio, has_risen
from stormwatch.detect.storms.edge_tracker import EdgeStormTracker
from stormwatch.detect.storms.registry import TrackerRegistry
from stormwatch.detect.storms.tracker import REVIEW_SECONDS, StormTracker
from stormwatch.detect.traffic.baseline import FORMAT, Baseline
from stormwatch.detect.traffic.folded import FOLDED_ROUTES, by_route
from stormwatch.detect.traffic.learning import learn
from stormwatch.detect.traffic.pools import pool_of
from stormwatch.detect.traffic.recent import EdgeTraffic
from stormwatch.detect.traffic.series import HORIZON
from stormwatch.detect.tuning import Tuning

_FORGET_EVERY = 300
_DRILL_SILENCE = 15
_REFUSALS = (sums.REFUSED_CALLS, sums.REFUSED_RETRIES, sums.MARKED)
_OF_PROTECTION = frozenset((*_REFUSALS, sums.BREAKER_TRANSITIONS, sums.BREAKER_FLAPS, sums.SERVER_RECOVERIES))

_Sums = dict[str, float]


class Detector:
    """Finds storms in rows of counts. Give it rows with `add`, and call `judge` once for each second."""

    def __init__(self, tuning: Tuning | None = None) -> None:
        self._tuning = tuning or Tuning()
        self._trackers = TrackerRegistry(self._tuning)
        self._waiting: defaultdict[int, list[Row]] = defaultdict(list)
        # These four are ordered sets, so that the same counts are always judged in the same order.
        self._with_storms: dict[StormTracker, None] = {}
        self._suspects: dict[StormTracker, None] = {}
        self._due_to_learn: dict[EdgeStormTracker, None] = {}
        self._explained_at = self._judging_since = 0
        self._with_open_breakers: dict[OutageTracker, None] = {}  # Time alone can make these an outage.
        self._forgot_at: int | None = None

    def add(self, rows: Iterable[Row]) -> None:
        """Take rows in any order, however late or split. For each edge they must come from one kind of source.

        They are kept until their second is judged, so do not change them afterwards.
        """
        for row in rows:
            self._waiting[row.second].append(row)

    def judge(self, now: int, is_switched: Callable[[Storm], bool] = lambda storm: True) -> list[Storm]:
        """Judge every second up to and including `now`.

        Return copies of the storms that opened, ended, or changed kind, severity, state, standing or incident.
        `is_switched` says whether a switch covers a storm now. A file does not say, so by default whatever has been
        seen to refuse retries is taken to stay in force.
        """
        self._judging_since = self._judging_since or now
        self.observe(now)
        trackers = self._with_storms | self._suspects
        changed = [storm for tracker in trackers for storm in self._update(tracker, now, is_switched)]
        if self._with_storms and (changed or now - self._explained_at >= REVIEW_SECONDS):
            changed += self._explain(now)
        distinct = {id(storm): storm.snapshot() for storm in changed}
        return sorted(distinct.values(), key=lambda storm: (storm.edge, storm.route or ""))

    def observe(self, now: int) -> None:
        """Take in the counts up to `now` and learn from them, but judge nothing. A hub on standby does only this."""
        if self._forgot_at is None or now - self._forgot_at >= _FORGET_EVERY:
            self._forgot_at = now
            self._trackers.forget_idle(now)
        self._suspects, self._due_to_learn = {}, {}
        for second in sorted(second for second in self._waiting if second <= now):
            self._take_second(second, now)
        for tracker in self._due_to_learn:
            learn(tracker.traffic, now)
            if has_risen(tracker.traffic):
                self._suspect_edge(tracker)
        outages = self._trackers.outages
        self._with_open_breakers = {
            each: None
            for each in self._with_open_breakers
            if each.traffic.edge in outages and each.has_open_breaker(now)
        }
        if now % REVIEW_SECONDS == 0:
            self._suspects.update(self._with_open_breakers.items())

    def open_storms(self) -> list[Storm]:
        """Return copies of the storms that have not ended."""
        return [storm.snapshot() for storm in self._storms()]

    def expected_ratio(self, edge: Edge) -> float | None:
        """Return the attempts per request that this edge makes when it is calm, if that has been learnt."""
        tracker = self._trackers.edges.get(edge)
        return expected_ratio(tracker.traffic) if tracker else None

    def undecided(self, edge: Edge) -> NoteCode | None:
        """Return why this edge has no verdict of its own, or None if it has one."""
        tracker = self._trackers.pool_covering(edge) or self._trackers.edges.get(edge)
        if tracker and tracker.storm and tracker.storm.edge != edge:
            return NoteCode.PART_OF_POOL
        return tracker.undecided() if tracker else None

    def baselines(self) -> list[dict[str, Any]]:
        """Return one JSON-safe record for each edge that has learnt anything, with the edge's five names as keys."""
        return [baseline.to_record(edge) for edge, baseline in self._trackers.baselines.items() if baseline.has_learnt]

    def restore(self, storms: Iterable[Storm], baselines: Iterable[Mapping[str, Any]]) -> None:
        """Carry on after a restart, given the open storms and those that ended in the last 15 minutes."""
        for record in baselines:
            if record.get("format") == FORMAT:  # A baseline in a newer format is simply learnt again.
                self._trackers.baselines[Edge(*(record[name] for name in Edge._fields))] = Baseline.from_record(record)
        for storm in sorted(storms, key=lambda storm: storm.started_at):
            tracker = self._trackers.for_storm(storm)
            if storm.is_open:
                tracker.track(storm.snapshot())
                self._with_storms[tracker] = None
            else:
                tracker.ignore_before(storm.ended_at or 0)

    def drop_storms(self) -> None:
        """Drop the open storms without ending them, before `restore` brings those of another detector."""
        for tracker in self._with_storms:
            tracker.track(None)
        self._with_storms.clear()

    def forget(self, names: Collection[Name]) -> None:
        """Free all that is kept for these names, unless an open storm needs it."""
        for rows in self._waiting.values():
            rows[:] = [
                row
                for row in rows
                if row.key not in names and not (isinstance(row.key, Fanout) and row.key.edge in names)
            ]
        self._trackers.forget(names, {storm.owner for storm in self._storms()})

    # Taking in counts.

    def _take_second(self, second: int, now: int) -> None:
        rows, trackers = self._waiting.pop(second), self._trackers
        if second <= now - HORIZON:
            return
        for row in rows:
            _, _, key, counters = row
            if isinstance(key, Fanout):
                tracker = trackers.edges.get(key.edge) or trackers.for_edge(key.edge)
                pool = trackers.pools.get(pool_of(key.edge)) if trackers.pools else None
                counted, folded = counters.sums, key.route == FOLDED_ROUTES
                for route, caused in by_route(counted) if folded else [(key.route, counted.get(sums.CAUSED, 0))]:
                    tracker.traffic.caused.add(route, second, caused, counters.spread)
                    if pool:
                        pool.traffic.caused.add(route, second, caused, counters.spread)
            elif isinstance(key, Edge):
                self._take_edge_row(key, row, now)
            else:
                self._take_route_row(key, second, counters)

    def _take_edge_row(self, edge: Edge, row: Row, now: int) -> None:
        second, source, _, counters = row
        tracker = self._trackers.edges.get(edge) or self._trackers.for_edge(edge)
        traffic, counted = tracker.traffic, counters.sums
        if second > traffic.service.heard_at:
            traffic.service.heard_at = second
        if sums.ATTEMPTS in counted or not is_only_of_breakers(counted):
            if now >= traffic.learn_at:
                self._due_to_learn[tracker] = None
            is_suspect = traffic.add(second, source, counters)
            pools = self._trackers.pools
            if counted.get(sums.MOVED_RETRIES):
                self._trackers.for_pool(edge)
            if pools and (pool := pools.get(pool_of(edge))) and pool.add(traffic, second, source, counters):
                self._suspects[pool] = None
            if is_suspect:
                self._suspect_edge(tracker)
        if not _OF_PROTECTION.isdisjoint(counted):
            self._take_protection(traffic, row)

    def _suspect_edge(self, tracker: EdgeStormTracker) -> None:
        if not self._trackers.pool_covering(tracker.traffic.edge):
            self._suspects[tracker] = None

    def _take_protection(self, traffic: EdgeTraffic, row: Row) -> None:
        """Take in what breakers, limits and switches did on an edge."""
        edge, counters, ignores = traffic.edge, row.counters, self._tuning.ignores
        traffic.service.counts.add(sums.SERVER_RECOVERIES, row.second, counters[sums.SERVER_RECOVERIES])
        may_flap = counters[sums.BREAKER_FLAPS] or counters[sums.BREAKER_BLIND_OPENS]
        if may_flap and not ignores(StormKind.BREAKER_FLAP, edge):
            self._take_flaps(traffic, row.second, counters.sums)
        changed, refused = counters[sums.BREAKER_TRANSITIONS], any(counters[name] for name in _REFUSALS)
        if (changed or refused) and not ignores(StormKind.OUTAGE, edge):
            tracker = self._trackers.for_outage(edge)
            tracker.add(row)
            if changed:
                self._with_open_breakers[tracker] = None
            self._suspects[tracker] = None

    def _take_flaps(self, traffic: EdgeTraffic, second: int, counted: _Sums) -> None:
        # Where closings are never logged, one dead server opens again and again, and would keep a storm open for ever.
        if not counted.get(sums.BREAKER_BLIND_OPENS):
            traffic.flapped_at = max(traffic.flapped_at, second)
        tracker = self._trackers.for_breakers(traffic.edge)
        tracker.add(second, counted)
        self._suspects[tracker] = None

    def _take_route_row(self, route: Route, second: int, counters: CounterSet) -> None:
        service, counted = self._trackers.services[route.owner], counters.sums
        service.add(route.route, second, counters)
        if route.route == FOLDED_ROUTES:
            for name, requests in by_route(counted):
                service.requests.add(name, second, requests)
        elif sums.CLIENT_RETRIES in counted and not self._tuning.ignores_caller(route):
            tracker = self._trackers.for_route(route)
            tracker.add(route.client, second, counted, counters.spread)
            if counted[sums.CLIENT_RETRIES]:
                self._suspects[tracker] = None

    # Judging.

    def _update(self, tracker: StormTracker, now: int, is_switched: Callable[[Storm], bool]) -> list[Storm]:
        """Let one tracker judge, and return the storms that changed."""
        switched = tracker.storm is not None and is_switched(tracker.storm)
        changed = tracker.judge(now, suspect=tracker in self._suspects, switched=switched)
        if tracker.storm and (reason := self._reason_to_end_early(tracker.storm, now)):
            changed.append(tracker.resolve(tracker.storm, now, reason))
        if tracker.storm:
            self._with_storms[tracker] = None
        else:
            self._with_storms.pop(tracker, None)
        return changed

    def _reason_to_end_early(self, storm: Storm, now: int) -> NoteCode | None:
        # Silence ends no real storm, but a drill ends by going silent. It could not be heard while the hub was down.
        heard_at = max(self._trackers.services[storm.owner].heard_at, self._judging_since)
        if storm.is_drill and now - heard_at > _DRILL_SILENCE:
            return NoteCode.DRILL_OVER
        if self._tuning.ignores(storm.kind, storm.edge, storm.route or "", storm.client or ""):
            return NoteCode.IGNORED
        return None

    def _explain(self, now: int) -> list[Storm]:
        """Give each open storm its incident and findings. Return the storms that moved to another incident."""
        self._explained_at, storms = now, self._storms()
        return explain(storms, DependencyGraph(self._trackers, storms, now), self._tuning)

    def _storms(self) -> list[Storm]:
        return [tracker.storm for tracker in self._with_storms if tracker.storm]
