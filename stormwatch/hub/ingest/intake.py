"""Counts each batch exactly once, however often it is sent.

A sender numbers its batches, and sends each one again until the hub acknowledges its sequence number. The hub remembers
the last number from each sender, and skips any batch at or below it.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from stormwatch.core.bounded import BoundedDict
from stormwatch.core.counts import Row, Source, total
from stormwatch.core.keys import SeriesKey, Service
from stormwatch.core.wire import Delivery
from stormwatch.hub.ingest.clock_skew import ClockSkewEstimator
from stormwatch.hub.ingest.proxies import ProxiedCallFilter
from stormwatch.hub.ingest.roster import ServiceRoster
from stormwatch.hub.ingest.senders import SenderRegistry
from stormwatch.hub.server.background import BackgroundJob
from stormwatch.hub.state.monitor import Monitor
from stormwatch.hub.store import journal
from stormwatch.hub.store.database import Database
from stormwatch.hub.store.journal_queue import JournalEntry, JournalQueue

_CLOCK_TOLERANCE = 2.0  # A sender's clock is not corrected by less than this, which may be only time in transit.
_SENDERS_REMEMBERED = 50_000
_SPILL_WAIT_SECONDS = 1.0
# The times in these sources' rows come from spans or log lines, and so not from the clock of their sender.
_FOREIGN_CLOCK_SOURCES = (Source.OTLP, Source.OTLP_SEPARATE, Source.LOG)


class Intake:
    """The one way in for all counts. It drops repeated batches, corrects clocks, merges rows and saves them.

    On SQLite, counts reach the detector first and are saved afterwards. On PostgreSQL they are saved first, and every
    hub reads them back from the journal.
    """

    def __init__(
        self,
        database: Database,
        queue: JournalQueue,
        monitor: Monitor,
        senders: SenderRegistry,
        roster: ServiceRoster,
        clock: Callable[[], float],
    ) -> None:
        self._database = database
        self._queue = queue
        self._monitor = monitor
        self._roster = roster
        self._clock = clock
        self._lock = threading.Lock()
        self._clock_skew = ClockSkewEstimator()
        self._proxied_calls = ProxiedCallFilter(senders, clock)
        # The last sequence number taken from each sender. SQLite's copy is behind while entries wait in the queue.
        self._sequences: BoundedDict[str, int] = BoundedDict(_SENDERS_REMEMBERED)
        self._sequences.update(queue.sequences())
        self.saving = BackgroundJob(self._save)
        self._spilling = BackgroundJob(queue.spill, wait_seconds=_SPILL_WAIT_SECONDS)

    def take(self, deliveries: Sequence[tuple[Delivery, float]]) -> Mapping[str, int]:
        """Take deliveries, each given with its time of arrival. Return the sequence to acknowledge to each sender."""
        sequences = dict.fromkeys((delivery.sender.id for delivery, _ in deliveries), 0)
        if not any(delivery.batches for delivery, _ in deliveries):
            return sequences
        for delivery, _ in deliveries:
            self._roster.delivered(delivery)
        with self._lock:
            deliveries = [(self._proxied_calls.without_proxied(each, at), at) for each, at in deliveries]
            if self._database.shared:
                self._append_to_journal(deliveries, sequences)
                return sequences
            self._count_and_queue(deliveries, sequences)
            self.saving.run()
            if not self._queue.can_acknowledge:
                self._spilling.run()
            # If the counts are not safe yet, nothing is acknowledged. The sender repeats them, and they are skipped.
            return sequences if self._queue.can_acknowledge else dict.fromkeys(sequences, 0)

    def retry_saving(self) -> None:
        if self._queue:
            self.saving.run()

    def _append_to_journal(self, deliveries: Sequence[tuple[Delivery, float]], sequences: dict[str, int]) -> None:
        """Save new batches to PostgreSQL, and advance `sequences`. If this fails, the sender tries another hub."""
        now = self._clock()
        with self._database.writing(lock=journal.LOCK) as connection:
            sequences |= journal.sequences_of(connection, sequences.keys())
            rows = self._merged(_unseen(deliveries, sequences), now)
            journal.set_sequences(connection, {key: value for key, value in sequences.items() if value}, now)
            if rows:
                journal.append(connection, journal.pack(rows), len(rows), now)

    def _count_and_queue(self, deliveries: Sequence[tuple[Delivery, float]], sequences: dict[str, int]) -> None:
        """Give new batches to the monitor, queue them for SQLite, and advance `sequences`."""
        now = self._clock()
        if unknown := [sender_id for sender_id in sequences if sender_id not in self._sequences]:
            # This read cannot stall, because in SQLite a reader does not wait for a writer.
            with self._monitor.health.storing(), self._database.reading() as connection:
                sequences |= journal.sequences_of(connection, unknown)
        sequences |= {sender_id: self._sequences[sender_id] for sender_id in sequences if sender_id in self._sequences}
        before = dict(sequences)
        rows = self._merged(_unseen(deliveries, sequences), now)
        if advanced := {key: value for key, value in sequences.items() if value > before[key]}:
            self._queue.add(JournalEntry(now, advanced, len(rows), journal.pack(rows)))
            for sender_id, sequence in advanced.items():
                self._sequences.put(sender_id, sequence)
            self._monitor.add(rows)

    def _save(self) -> None:
        with self._monitor.health.storing():
            self._queue.save()

    def _merged(self, batches: Sequence[tuple[list[Row], int]], now: float) -> list[Row]:
        """Move rows onto the hub's clock, and merge those that have the same second, source and key."""
        merged: dict[tuple[int, Source, SeriesKey], Row] = {}
        latest = int(now + _CLOCK_TOLERANCE)
        corrections = self._clock_skew.shifts(_seconds_on_foreign_clocks(batches), now)
        with_spreads = []  # These cover seconds of their own, so they are not merged.
        for rows, shift in batches:
            for row in rows:
                second, source, series_key, counters = row
                second += shift
                if corrections and source in _FOREIGN_CLOCK_SOURCES:
                    second += corrections.get((series_key.owner, second), 0)
                # Counts from the future are moved to the present, or the detector would not see them until then.
                if not 0 <= second <= latest:
                    second = int(now) if second > latest else 0
                moved = row if second == row.second else row._replace(second=second)
                if counters.spread:
                    with_spreads.append(moved)
                elif first := merged.get(key := (second, source, series_key)):
                    merged[key] = Row(*key, total((first.counters, counters)))
                else:
                    merged[key] = moved
        return [*merged.values(), *with_spreads]


def _unseen(deliveries: Sequence[tuple[Delivery, float]], sequences: dict[str, int]) -> list[tuple[list[Row], int]]:
    """The batches not taken before, each with the seconds that its sender's clock is behind. Advances `sequences`."""
    unseen = []
    for delivery, arrived_at in deliveries:
        skew = arrived_at - delivery.clock
        for batch in sorted(delivery.batches, key=lambda batch: batch.sequence):
            if batch.sequence > sequences[delivery.sender.id]:
                sequences[delivery.sender.id] = batch.sequence
                unseen.append((batch.rows, round(skew) if abs(skew) > _CLOCK_TOLERANCE else 0))
    return unseen


def _seconds_on_foreign_clocks(batches: Iterable[tuple[list[Row], int]]) -> dict[Service, set[int]]:
    """For each service, the seconds of its rows that come from _FOREIGN_CLOCK_SOURCES."""
    seconds = defaultdict(set)
    for rows, shift in batches:
        for row in rows:
            if row.source in _FOREIGN_CLOCK_SOURCES:
                seconds[row.key.owner].add(row.second + shift)
    return seconds
