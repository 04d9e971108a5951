"""Connects the parts of one hub, and drives them with a tick once a second."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain

from stormwatch.core.phrases import headline
from stormwatch.core.wire import Delivery
from stormwatch.detect.report import storm_report
from stormwatch.hub.auth.local import TOKEN_FILE
from stormwatch.hub.auth.tokens import TokenStore
from stormwatch.hub.autopilot.runner import Autopilot
from stormwatch.hub.config.settings import Settings
from stormwatch.hub.ingest.intake import Intake
from stormwatch.hub.ingest.processes import ProcessTracker
from stormwatch.hub.ingest.roster import ServiceRoster
from stormwatch.hub.ingest.senders import SenderRegistry
from stormwatch.hub.ingest.span_intake import SpanIntake
from stormwatch.hub.paging.pager import Pager
from stormwatch.hub.server.background import BackgroundJob, running_threads
from stormwatch.hub.server.clock import HubClock
from stormwatch.hub.server.cluster import Cluster
from stormwatch.hub.silences.manager import SilenceManager
from stormwatch.hub.state.monitor import Monitor
from stormwatch.hub.store import hubs
from stormwatch.hub.store.database import Database, StoreError
from stormwatch.hub.store.journal_queue import JournalQueue
from stormwatch.hub.store.sqlite_file import FILE_NAME
from stormwatch.hub.switches.advice import IncidentAdvisor
from stormwatch.hub.switches.manager import SwitchManager

logger = logging.getLogger("stormwatch.hub")
_STALLED_SECONDS = 30
_TIDY_EVERY = 60
_SLOW_WRITE_SECONDS = 2


class Hub:
    """One hub: its database, its intake of counts, its detector, its switches and its pager.

    Each kind of write is a background job, so a slow database cannot delay a page. The one exception is on PostgreSQL,
    where counts must be in the journal before the detector can see them.
    """

    def __init__(self, settings: Settings, clock: HubClock | None = None) -> None:
        self.settings = settings
        self.clock = clock = clock or HubClock()
        settings.data.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.database = Database(settings.database or settings.data / FILE_NAME)
        if self.database.shared:  # Switch to the database's clock before any stored time is compared with the present.
            with self.database.reading() as connection:
                clock.read(partial(hubs.time_of, connection))
            clock.adjust()
        queue = JournalQueue(self.database, settings.data)
        # Save the counts that the last hub left, since the monitor reads the journal next. Each tick retries a failure.
        with suppress(StoreError):
            queue.save()
        self.monitor = Monitor(self.database, clock, settings.config.detect)
        self.health = self.monitor.health
        self.senders = SenderRegistry(clock)
        self.roster = ServiceRoster(self.database, self.senders, self.health, clock)
        self.intake = Intake(self.database, queue, self.monitor, self.senders, self.roster, clock)
        self.switch_manager = SwitchManager(self.database, self.monitor, self.senders, clock)
        self.silences = SilenceManager(self.database, self.monitor, clock)
        self.autopilot = Autopilot(
            settings.config.autopilot, self.database, self.monitor, self.switch_manager, self.silences.silence_of, clock
        )
        self._advisor = IncidentAdvisor(self.monitor, self.switch_manager.coverage, clock)
        self.processes = ProcessTracker(self.senders, clock)
        self.spans = SpanIntake(self.intake, self.health, self.processes, clock)
        self.cluster = Cluster(self.database, clock, self.senders, self.health)
        self.pager = Pager(
            settings, self.database, self.monitor, self.switch_manager, self.silences, clock, lambda: self.leading
        )
        self.token_store = TokenStore(self.database, clock, settings.operator_token, settings.config.oidc)
        self.token_store.make_first_token(settings.data / TOKEN_FILE)
        self._ramping = BackgroundJob(self._ramp)
        self._tidying = BackgroundJob(self._tidy)
        # A slow run of one of these is reported. Tidying is not, since a large fleet needs seconds even on a good disk.
        self._quick_jobs = (self.intake.saving, self.monitor.saving, self.pager.outbox.saving, self._ramping)
        self._runs_seen_at: dict[tuple[BackgroundJob, float], float] = {}
        self._term: int | None = None  # The term as leader for which this hub has loaded the stored state.
        self._ticks = 0
        self._stepped = clock.stepped
        self.cluster.heartbeat()
        self._take_over_if_elected()
        self.ticked_at = clock()

    @property
    def leading(self) -> bool:
        """Whether this hub is the leader, which detects storms, advances switches and sends pages."""
        return self._term is not None and self._term == self.cluster.term

    @property
    def stalled(self) -> bool:
        """Whether the tick has stopped completing."""
        return self.clock() - self.ticked_at > _STALLED_SECONDS

    def take_delivery(self, delivery: Delivery) -> int:
        """Count one delivery, and return the sequence number to acknowledge to its sender."""
        return self.take_deliveries([(delivery, self.clock())])[delivery.sender.id]

    def take_deliveries(self, arrivals: Sequence[tuple[Delivery, float]]) -> Mapping[str, int]:
        """Count deliveries, each given with its time of arrival. Return the sequence to acknowledge to each sender."""
        for delivery, _ in arrivals:
            seconds = [row.second for batch in delivery.batches for row in batch.rows]
            lag = max(delivery.clock - max(seconds) - 1, 0) if seconds else 0
            new = self.senders.delivered(delivery, lag)
            if delivery.lines is None:
                self.health.count(records=len(seconds))
            # Count a tailer's lines, not its rows. One row can hold thousands, which would make skipped lines look
            # common.
            else:
                self.health.count(records=new.read, skipped=new.skipped)
        return self.intake.take([(self.processes.without_repeats(delivery), at) for delivery, at in arrivals])

    def interval_for(self, delivery: Delivery) -> int | None:
        """The seconds that this delivery's sender may leave between calm deliveries, or None if the hub is not busy."""
        services = (row.key.owner for batch in delivery.batches for row in batch.rows)
        return self.monitor.pace.interval(chain([delivery.sender.owner], services))

    def tick(self) -> None:
        """Do one second's work. A database error in one step does not stop the steps after it."""
        self._ticks += 1
        with self.health.storing():
            self._follow_clock()
        with self.health.storing():
            self.spans.tick()
            if self.database.shared:
                self.monitor.catch_up()
            self._take_over_if_elected()
        with self.health.storing():
            if self.leading:
                self._lead()
            else:
                self.monitor.follow()
                if not self.pager.outbox.saving.started_at:  # It would lose the test page that is being saved.
                    self.pager.outbox.reload()
        self.monitor.set_pace(switch.scope for switch in self.switch_manager.live.values())
        self.intake.retry_saving()
        self._report_slow_writes()
        if self._ticks % _TIDY_EVERY == 0:
            self._tidying.run()
        if self.cluster.cut_off:
            self.switch_manager.on_new_policy()  # End the polls that wait here, so that enforcers ask another hub.
        self.senders.notice_revoked({token.name for token in self.token_store.valid_tokens()})
        self.senders.forget_old()
        self.roster.tick()
        self.ticked_at = self.clock()

    def finish_writes(self) -> None:
        """Wait for the background writes that have been asked for."""
        for job in (*self._quick_jobs, self._tidying, self.roster.saving, self.pager.lengths.measuring):
            job.finish()

    def close(self) -> None:
        with self.health.storing():
            self.spans.tick(stopping=True)
        self._tidying.run()
        self.finish_writes()
        self.cluster.leave()
        self.database.close()

    @contextmanager
    def ticking(self) -> Iterator[None]:
        """Run the hub's threads until the block ends."""
        # The heartbeat has a thread of its own, so that a slow tick does not lose the lease.
        jobs = (partial(self._each_second, work) for work in (self.tick, self.cluster.heartbeat))
        with running_threads("stormwatch-hub", *jobs, self._listen), self.pager.delivering():
            yield

    def reload(self) -> None:
        """Load what other hubs have changed: switches, silences, tokens and test pages."""
        self.switch_manager.reload()
        self.silences.reload()
        self.autopilot.pause.reload()
        self.token_store.reload()
        self.pager.outbox.take_up_trials()

    def _listen(self, stop: threading.Event) -> None:
        self._each_second(partial(self.cluster.listen, self.reload, stop), stop)

    def _each_second(self, work: Callable[[], None], stop: threading.Event) -> None:
        while not stop.wait(1 - self.clock() % 1):
            try:
                work()
            except Exception:  # The thread carries on. If the tick keeps failing, /healthz reports it.
                logger.exception("The hub's background work failed.")

    def _lead(self) -> None:
        for storm in self.monitor.judge(self.switch_manager.covers, self._advisor.advise):
            logger.info("Storm %s is %s (%s): %s", storm.id, storm.state, storm.severity, headline(storm_report(storm)))
        self.pager.tick()
        self._ramping.run()

    def _ramp(self) -> None:
        with self.health.storing():
            self.switch_manager.tick()
            self.autopilot.tick()

    def _tidy(self) -> None:
        self.monitor.tidy(leading=self.leading)
        with self.health.storing():
            self.token_store.save_uses()

    def _report_slow_writes(self) -> None:
        """Warn if one run of a write job has been going on for _SLOW_WRITE_SECONDS."""
        now = self.clock.steady()
        runs = [(job, run) for job in self._quick_jobs if (run := job.started_at)]
        self._runs_seen_at = {run: self._runs_seen_at.get(run, now) for run in runs}
        if now - min(self._runs_seen_at.values(), default=now) >= _SLOW_WRITE_SECONDS:
            self.health.store_slow()

    def _take_over_if_elected(self) -> None:
        """If this hub has just become the leader, load the state that the previous leader stored."""
        term = self.cluster.term
        if term is not None and term != self._term:
            if self.database.shared:  # What is loaded next must include this hub's own last writes.
                self.finish_writes()
            self.monitor.take_over()
            if self.database.shared:  # On SQLite, the copy in memory is never older than the stored one.
                self.pager.outbox.reload()
                self.switch_manager.reload()
                self.silences.reload()
                self.autopilot.take_over()
        self._term = term

    def _follow_clock(self) -> None:
        """Adjust the hub's clock. If it was stepped, correct everything that holds a time."""
        if not self.database.shared:  # Hubs that share a database read its clock in the heartbeat instead.
            self.clock.read(self.clock.wall)
        self.clock.adjust()
        stepped = self.clock.stepped
        if step := stepped - self._stepped:
            self.switch_manager.retime()
            # Otherwise new counts would be added to old ones for the same seconds, which could hide a storm.
            if step < 0:
                self.monitor.reset()
                self._term = None
            self._stepped = stepped  # This is set last, so that the next tick retries if a step above fails.
            self.ticked_at += step
            self.senders.shift(step)
            self.roster.shift(step)
            logger.warning("The clock was stepped by %+.0f s. Switches keep the time that they had left.", step)
