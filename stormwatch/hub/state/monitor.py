"""Holds the hub's view of the fleet. Counts come in, and once a second the detector looks for storms in them."""

import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence, Set
from dataclasses import replace
from functools import partial
from typing import TypeVar

from stormwatch.core.counts import Row
from stormwatch.core.keys import OTHER, Edge, Route, Service
from stormwatch.core.name_limiter import NameLimiter
from stormwatch.core.page_delivery import PageDelivery
from stormwatch.core.policy import Scope
from stormwatch.core.semantics import delays
from stormwatch.core.storms import AutopilotNote, Storm
from stormwatch.detect.costs.ledger import WasteLedger
from stormwatch.detect.detector import Detector
from stormwatch.detect.diagnosis.service_resolver import ServiceResolver
from stormwatch.detect.report import Document, status_report, storm_report
from stormwatch.detect.traffic.series import HORIZON
from stormwatch.detect.traffic.sources import SourceChooser
from stormwatch.detect.traffic.totals import TrafficTotals
from stormwatch.detect.tuning import Tuning
from stormwatch.hub.server.background import BackgroundJob
from stormwatch.hub.server.health import HubHealth
from stormwatch.hub.state.edge_index import EdgeIndex
from stormwatch.hub.state.health_baseline import HealthBaseline
from stormwatch.hub.state.history import ChartHistory
from stormwatch.hub.state.names import HubLimiter
from stormwatch.hub.state.pace import ReportingPace
from stormwatch.hub.state.prices import PriceList
from stormwatch.hub.state.recent import EVERYWHERE, RecentCounts
from stormwatch.hub.state.shared_results import EDGES_A_SECOND, SharedResults
from stormwatch.hub.state.spending import WastedDollars
from stormwatch.hub.store import journal
from stormwatch.hub.store.baselines import load_baselines, pack_baselines, replace_baselines
from stormwatch.hub.store.database import Database
from stormwatch.hub.store.documents import stored_storms

MAX_NAMES = 100_000  # A name is a service, an edge, a route, or a pair of an edge and a route.
MAX_EDGES_OF_A_SERVICE = 5000

_SAVE_EVERY = 10
_IDLE_SECONDS = 6 * 3600  # An edge silent for this long leaves the status and the metrics.
_ENDED_STORMS_SHOWN = 200
# A restart reads back at most this many rows, even if that is less than HORIZON. No switch can be set until it ends.
_ROWS_RESTORED = 300_000
_ROWS_PER_LOCK = 2000
_AHEAD_SECONDS = 3  # A row dated further ahead than this was taken before the clock was set back.
_T = TypeVar("_T")


class Monitor:
    """Feeds counts to the detector, the totals and the charts, and keeps the storms that the detector finds.

    Hold `lock` while reading `totals`, `recent`, `health_baseline`, `detector`, `waste` or `storms`. Each Storm in
    `storms` is a copy that never changes, so it may be used after the lock is released.
    """

    def __init__(self, database: Database, clock: Callable[[], float], tuning: Tuning) -> None:
        self._database = database
        self._clock = clock
        self._tuning = tuning
        self.lock = threading.RLock()
        self.health = HubHealth(clock)
        self.totals = TrafficTotals()
        self.prices = PriceList(tuning.price, self.totals)
        self.waste = WasteLedger(self.prices.price_of)
        self.wasted_dollars = WastedDollars(self.waste)
        self.health_baseline = HealthBaseline()
        self.shared_results = SharedResults(clock)
        self.heard_at: float | None = None  # When counts last arrived.
        self.storms: dict[str, Storm] = {}  # The open storms, and those that have ended since the hub started.
        self.annotate: Callable[[Storm], None] = lambda storm: None  # It fills in a silence and an acknowledgement.
        limit = MAX_EDGES_OF_A_SERVICE
        # The limiter remembers an idle name until after `tidy` has dropped its data, so no data outlives its name.
        names = NameLimiter(
            edges=limit, routes=limit, clients=limit, overall=MAX_NAMES, idle_seconds=_IDLE_SECONDS + 300
        )
        self._limiter = HubLimiter(names, self.health)
        self._unsaved: dict[str, Storm] = {}
        self.saving = BackgroundJob(self._save_storms)
        # These were in the journal at startup. Switches can match them before they appear in `totals` again.
        self._edges_at_start: set[Edge] = set()
        self._services_at_start: set[Service] = set()
        self._index, self._indexed = EdgeIndex(()), (0, 0, 0)
        self._resolver, self._resolver_made_at = self.totals.resolver(), 0.0
        self._judged = 0
        self._read_to = 0  # The last entry of the journal that has been read.
        self.reset()
        self._restore()

    def reset(self) -> None:
        """Drop everything that is kept by the second, and reload the baselines. Call this if the clock is set back."""
        with self._database.reading() as connection:
            baselines = load_baselines(connection)
        with self.lock:
            self.recent = RecentCounts()
            self.pace = ReportingPace()
            self.history = ChartHistory(self._database)
            self.detector = Detector(self._tuning)
            self.detector.restore([], baselines)
            self._sources = SourceChooser()

    def add(self, rows: list[Row]) -> None:
        now = self._clock()
        for start in range(0, len(rows), _ROWS_PER_LOCK):
            with self.lock:
                if counted := self._feed(rows[start : start + _ROWS_PER_LOCK], now):
                    self.totals.add(counted, heard_at=int(now))
                    self.heard_at = now

    def catch_up(self) -> None:
        """Add the counts that any hub on the shared database has written to the journal since the last call."""
        for rows in self._unread():
            self.add(rows)

    def take_over(self) -> None:
        """Start leading: continue the storms that the previous leader stored."""
        now = self._clock()
        with self.lock:
            if self._database.shared:  # Another hub may have stored newer versions of these storms.
                self._unsaved.clear()
            unsaved = dict(self._unsaved)
        with self._database.reading() as connection:
            stored = {storm.id: storm for storm in stored_storms.during(connection, now - HORIZON)}
        storms = [_moved_to_present(storm, int(now)) for storm in (stored | unsaved).values()]
        self.history.forget_saved(now)
        with self.lock:
            self.detector.drop_storms()
            self.detector.restore([storm for storm in storms if (storm.ended_at or 0) <= now], [])
            self._replace_open_storms([storm for storm in storms if storm.is_open])

    def judge(self, is_switched: Callable[[Storm], bool], advise: Callable[[list[Storm]], None]) -> list[Storm]:
        """Run the detector on the last complete second, and return the storms that opened, changed or ended.

        `is_switched` says whether a switch covers a storm, and `advise` completes the incidents of the open storms.
        """
        self._judged += 1
        with self.lock:
            self._forget_displaced()
            changed = self.detector.judge(int(self._clock()) - delays.JUDGE_AFTER, is_switched)
            still_open = self.detector.open_storms()
            advise([storm for storm in (*changed, *still_open) if storm.is_open])
            for storm in changed:
                if not storm.is_open and storm.id in self.storms:
                    storm.incident = self.storms[storm.id].incident
            for storm in (*changed, *still_open):
                known = self.storms.get(storm.id, storm)
                storm.deliveries, storm.acknowledgement = known.deliveries, known.acknowledgement
                storm.autopilot, storm.was_silenced = known.autopilot, known.was_silenced
                storm.cost = self.waste.cost_of(storm, known.cost, int(self._clock()))
                self.annotate(storm)
                self.storms[storm.id] = storm
            self._limiter.protect(still_open)
            # On a shared database, storms are saved every second, because the other hubs show what is saved.
            due = self._database.shared or self._judged % _SAVE_EVERY == 0
            self._unsaved |= {storm.id: storm for storm in (*changed, *(still_open if due else ()))}
        if self._unsaved:
            self.saving.run()
        return changed

    def record_deliveries(self, storms: Iterable[Storm], deliveries: tuple[PageDelivery, ...]) -> None:
        """Record how far these storms' page has got. The next call of `judge` saves that."""
        with self.lock:
            for storm in storms:
                if (latest := self.storms.get(storm.id)) and latest.deliveries != deliveries:
                    self.storms[storm.id] = self._unsaved[storm.id] = replace(latest, deliveries=deliveries)

    def annotate_open_storms(self) -> None:
        """Bring each open storm's silence and acknowledgement up to date, without waiting for the next tick."""
        with self.lock:
            for storm in map(Storm.snapshot, self.open_storms()):
                self.annotate(storm)
                self.storms[storm.id] = storm

    def record_autopilot(self, storm_id: str, notes: tuple[AutopilotNote, ...]) -> None:
        """Replace the autopilot's notes on a storm. The next call of `judge` saves them."""
        with self.lock:
            if latest := self.storms.get(storm_id):
                self.storms[storm_id] = self._unsaved[storm_id] = replace(latest, autopilot=notes)

    def _save_storms(self) -> None:
        with self.lock:
            saved = dict(self._unsaved)
        with self.health.storing():
            with self._database.writing() as connection:
                stored_storms.save(connection, *saved.values())
            # A storm counts as saved only after the commit, which is the step that fails on a full disk.
            with self.lock:
                self._unsaved = {key: storm for key, storm in self._unsaved.items() if storm is not saved.get(key)}

    def follow(self) -> None:
        """Do a second's work while another hub leads: load its storms, and keep the detector ready to take over."""
        now = self._clock()
        with self.lock:
            self._forget_displaced()
            self.detector.observe(int(now) - delays.JUDGE_AFTER)
        with self._database.reading() as connection:
            storms = stored_storms.during(connection, now - HORIZON)
        with self.lock:
            self._replace_open_storms([storm for storm in storms if storm.is_open or storm.id in self.storms])

    def set_pace(self, switched: Iterable[Scope]) -> None:
        """Decide how often services report. Those in a storm, and those that a switch names, do so every second."""
        named = {scope.service for scope in switched}
        with self.lock:
            wanted = [storm.owner for storm in self.open_storms()]
            wanted += [service for service in self.recent.services if service.service in named] if named else ()
            self.pace.tick(self._clock(), self.recent, wanted)

    def tidy(self, *, leading: bool) -> None:
        """Drop old data from memory. The leader also saves the charts and baselines, and trims the journal."""
        now = self._clock()
        with self.lock:
            idle = int(now) - _IDLE_SECONDS
            self.totals.forget_before(idle)
            self._sources.forget_before(idle)
            gone = set(self.waste.edges()) - self.known_edges()
            self.waste.forget(gone)
            self.wasted_dollars.forget(gone)
            self.recent.forget_idle(now)
            self.health_baseline.keep_only(self.totals.edges.keys() | self.totals.services.keys())
            ended = [storm.id for storm in self.storms.values() if not storm.is_open]
            for storm_id in ended[:-_ENDED_STORMS_SHOWN]:
                del self.storms[storm_id]
            storms = list(self.storms.values())
        with self.health.storing():
            minutes = self.history.save(now, storms) if leading else self.history.forget_saved(now)
            with self.lock:
                edges = {storm.edge for storm in storms if storm.is_open}
                self.health_baseline.learn(minutes, edges | {edge.owner for edge in edges})
        if leading:
            with self.lock:
                baselines = self.detector.baselines()
            packed = pack_baselines(baselines)
            with self.health.storing(), self._database.writing() as connection:
                replace_baselines(connection, packed)
                journal.expire(connection, now)

    def status(self) -> Document:
        """The status report, with totals since the hub started."""
        with self.lock:  # The report of a large fleet takes seconds, and the detector must not wait for that.
            totals, storms = self.totals.snapshot(), list(self.storms.values())
            records, skipped = self.health["records"], self.health["skipped"]
        return status_report(
            totals,
            storms,
            partial(self._locked, self.detector.expected_ratio),
            records=records,
            skipped=skipped,
            undecided=partial(self._locked, self.detector.undecided),
            now=self._clock(),
        )

    def recent_rows(self, seconds: int, scope: Scope = EVERYWHERE, *, with_routes: bool = True) -> list[Row]:
        """The counts of the last `seconds` complete seconds, in one row for each edge and route in the scope."""
        with self.lock:
            return self.recent.rows(self._clock(), seconds, scope, with_routes=with_routes)

    def recent_rows_of(self, edges: Collection[Edge], seconds: int) -> list[Row]:
        """The same for these edges, and for the routes of their services."""
        with self.lock:
            routes = self.recent.routes_of({edge.owner for edge in edges})
            return self.recent.rows_of([*edges, *routes], self._clock(), seconds)

    def open_storms(self) -> list[Storm]:
        with self.lock:
            return [storm for storm in self.storms.values() if storm.is_open]

    def open_storm_reports(self) -> list[Document]:
        return [storm_report(storm) for storm in self.open_storms()]

    def known_edges(self) -> Set[Edge]:
        return self._edge_index().edges

    def edges_in(self, scope: Scope) -> Sequence[Edge]:
        """The known edges that a scope covers."""
        return self._edge_index().within(scope)

    def for_viewers(self, name: Hashable, work: Callable[[], _T], scope: Scope = EVERYWHERE) -> _T:
        """The result of work on every edge in a scope. If there are thousands, it may be some seconds old."""
        edges = self.totals.edges if scope == EVERYWHERE else self.edges_in(scope)
        return self.shared_results.get(name, len(edges), work)

    def known_services(self) -> set[Service]:
        with self.lock:
            return self.totals.services.keys() | self._services_at_start

    def resolver(self) -> ServiceResolver:
        """Finds the service behind a target. In a large fleet it may be some seconds old."""
        with self.lock:
            every = len(self.totals.edges) // EDGES_A_SECOND
            if abs(self._clock() - self._resolver_made_at) >= every:
                self._resolver, self._resolver_made_at = self.totals.resolver(), self._clock()
            return self._resolver

    def activity(self, edge: Edge) -> float:
        """A score of how busy and troubled an edge has been recently, for ranking edges. The caller holds `lock`."""
        return self._limiter.names.score(edge)

    def storm(self, storm_id: str) -> Storm | None:
        with self.lock:
            if storm_id in self.storms:
                return self.storms[storm_id]
        with self._database.reading() as connection:
            return stored_storms.by_id(connection, storm_id)

    def _locked(self, ask: Callable[[Edge], _T], edge: Edge) -> _T:
        with self.lock:
            return ask(edge)

    def _edge_index(self) -> EdgeIndex:
        """The index of the known edges. It is made again if an edge has come or gone."""
        with self.lock:
            if (
                state := (len(self.totals.edges), self.totals.expired_edges, len(self._edges_at_start))
            ) != self._indexed:
                self._index, self._indexed = EdgeIndex([*self.totals.edges, *self._edges_at_start]), state
            return self._index

    def _replace_open_storms(self, stored: list[Storm]) -> None:
        """Forget the storms that are open here, and use these from the database instead. The caller holds `lock`."""
        ended = [storm for storm in self.storms.values() if not storm.is_open]
        self.storms = {storm.id: storm for storm in (*ended, *stored)}
        self._limiter.protect(stored)
        self.annotate_open_storms()

    def _feed(self, rows: list[Row], now: float) -> list[Row]:
        """Apply the limits on names, choose between sources, and pass the rows on. Return the rows that count."""
        latest = now + _AHEAD_SECONDS
        rows = [row if row.second < latest else row._replace(second=int(now)) for row in rows]
        self.pace.add(rows)
        counted = self._sources.choose(self._limiter.admit_rows(rows, int(now)))
        self.recent.add(counted, now)
        self.detector.add(counted)
        self.history.add(counted)
        self.waste.add(counted)
        return counted

    def _forget_displaced(self) -> None:
        """Drop the data of names that lost their places. Everything kept by name must be here, or it has no limit."""
        if not (names := self._limiter.take_displaced()):
            return
        for service in [name for name in names if isinstance(name, Service)]:
            # The limiter does not track a service's `other` edge and route, so they go with the service.
            names |= {Edge(*service, OTHER), Route(*service, OTHER)}
        for part in (self.totals, self.detector, self.recent, self.history, self.health_baseline, self._sources):
            part.forget(names)
        self.waste.forget(names)
        self.wasted_dollars.forget(names)
        self._edges_at_start -= names
        self._services_at_start -= names

    def _unread(self) -> Iterator[list[Row]]:
        """Yield the rows of each journal entry that this hub has not read yet."""
        while True:
            with self._database.reading() as connection:
                entries = journal.entries_after(connection, self._read_to)
                if not entries:  # If the database was restored from a backup, its entry ids have gone back.
                    self._read_to = min(self._read_to, journal.last_entry(connection))
            for self._read_to, packed in entries:
                with self._database.translating_errors():
                    rows = list(journal.unpack(packed))
                yield rows
            if len(entries) < journal.ENTRIES_AT_ONCE:
                return

    def _restore(self) -> None:
        """Replay the journal after a restart. The totals do not get these rows, since they count from the start."""
        now = self._clock()
        with self._database.reading() as connection:
            self._read_to = journal.id_before_last_rows(connection, _ROWS_RESTORED)
        for rows in self._unread():
            counted = self._feed([row for row in rows if row.second < now + _AHEAD_SECONDS], now)
            lately = [row for row in counted if row.second >= now - HORIZON]
            self._edges_at_start.update(row.key for row in lately if isinstance(row.key, Edge))
            self._services_at_start.update(row.key.owner for row in lately)
            if lately:
                self.heard_at = max(self.heard_at or 0, *(row.second for row in lately))
        self.history.forget_saved(now)
        self.waste.restart_totals()


def _moved_to_present(storm: Storm, now: int) -> Storm:
    """Move an open storm back to now if it is dated in the future, as it is after the clock is set back.

    Otherwise the detector would not measure it until its start time came round again.
    """
    ahead = (storm.paged_at or storm.started_at) - now
    if ahead <= 0 or not storm.is_open:
        return storm
    return replace(storm, started_at=storm.started_at - ahead, paged_at=storm.paged_at and now)
