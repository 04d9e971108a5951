"""Reads the new lines of some logs, saves their counts with the file positions, and sends the counts to the hub."""

import hashlib
import logging
import math
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import polars as pl

from stormwatch.core.breakers import BreakerTracker
from stormwatch.core.counts import Row
from stormwatch.core.keys import Service
from stormwatch.core.notes import REMEDIES
from stormwatch.core.wire import LineTotals, Sender
from stormwatch.link.backoff import Backoff
from stormwatch.link.connection import HubError
from stormwatch.link.counts_exporter import HEARTBEAT
from stormwatch.logs.config import LogError, LogsConfig, TailConfig
from stormwatch.logs.copies import OverlapFinder
from stormwatch.logs.counting import LogCounter
from stormwatch.logs.formats.envoy import without_served
from stormwatch.logs.reader import FormatSet, LogGroup
from stormwatch.logs.tail.content import Position
from stormwatch.logs.tail.followed import Chunk, FollowedFile
from stormwatch.logs.tail.follower import FileFollower
from stormwatch.logs.tail.grouping import JointReader, Member, Members, grouped
from stormwatch.logs.tail.journal import TailJournal
from stormwatch.logs.tail.stdin import StdinReader
from stormwatch.logs.tail.watched import WatchedLog
from stormwatch.logs.times import zone_named

logger = logging.getLogger("stormwatch.tail")

STDIN = "-"
Send = Callable[[Sender, Sequence[bytes], int, LineTotals], int]
"""Sends encoded batches, with the totals of dropped rows and of lines. It returns the hub's highest sequence number."""

_INTERVAL = 1.0
_READING_SECONDS = 3  # After reading for this long the tailer sends, however many files are still to be read.
_SENDING_SECONDS = 2  # After sending for this long the tailer reads again, however much is still to be sent.
_LAST_TRIES = 3
_BATCHES_KEPT = 32  # New lines are compared with this many of the latest batches, to find those that two files share.
_LONGEST_WAIT = 10.0


def journal_path(data: Path, tail: TailConfig, nth: int = 0) -> Path:
    """Return where a tailer keeps its journal.

    The name depends on the service and not on the files, so that naming the files another way keeps their positions.
    """
    name = hashlib.sha256(repr((tail.environment, tail.site, tail.service, nth)).encode()).hexdigest()[:16]
    return data / "tail" / f"{name}.db"


class Tailer:
    """Follows the logs of one service, and sends their counts to the hub."""

    def __init__(
        self, tail: TailConfig, config: LogsConfig, journal: Path, send: Send, clock: Callable[[], float] = time.time
    ) -> None:
        try:
            FollowedFile.newline(tail.encoding)
        except (LookupError, UnicodeError) as error:
            raise LogError(f"--encoding {tail.encoding} is not a known text encoding.") from error
        patterns = [str(Path(name).expanduser().absolute()) for name in tail.files if name != STDIN]
        self._tail = tail
        self._format_set = FormatSet(tail.format, config)
        self._zone = zone_named(tail.timezone) if tail.timezone else None
        self._send = send
        self._clock = clock
        self._journal = TailJournal(journal if patterns else None)
        state = self._journal.state
        self._follower = FileFollower(
            patterns, self._journal.positions, state.watched, tail.encoding, from_start=tail.from_start
        )
        self._stdin = StdinReader(0, tail.encoding) if STDIN in tail.files else None
        self._only_stdin = not patterns
        self._counter = LogCounter(tail, config, BreakerTracker(state.breakers))
        overlaps = OverlapFinder(_BATCHES_KEPT)
        self._group = LogGroup(overlaps)
        self._joint_reader = JointReader(self._format_set, overlaps, self._group.memory)
        self._logs: dict[str, WatchedLog] = {}
        owner = Service(tail.environment, tail.site, tail.service or "")
        self._sender = Sender.new("tailer", socket.gethostname(), owner)  # A delivery takes the id of its own run.
        self._backoff = Backoff("Counts are kept until it is back.", longest=_LONGEST_WAIT)
        self._next_try = self._next_heartbeat = 0.0
        self._unreported_remedies = dict(REMEDIES)
        self._unsaved = True
        self._accepted = False

    def run(self, stop: threading.Event, on_ready: Callable[[], None] = lambda: None) -> None:
        """Step until `stop` is set. If standard input is the only source, also stop when it ends."""
        self.step()
        on_ready()
        while not (self._only_stdin and self._stdin and self._stdin.ended):
            behind = self._follower.behind or (self._stdin and self._stdin.behind)
            if stop.wait(0 if behind else _INTERVAL):
                break
            self.step()
        if self._only_stdin:
            self._finish(stop)

    def step(self) -> None:
        """Read what is new, and send it unless the tailer is backing off after a failure."""
        self.read()
        # A longer wait than this can only mean that the clock was set back.
        if 0 < self._next_try - self._clock() <= _LONGEST_WAIT:
            return
        try:
            self._deliver()
        except HubError as error:
            if error.status in (401, 403) and not self._accepted:
                raise
            self._next_try = self._clock() + self._backoff.failed(error)

    def read(self) -> None:
        """Count the new lines and any events that have been held for long enough, and save them in the journal."""
        now, follower = self._clock(), self._follower
        rows, behind = self._count_new_lines(now), follower.behind
        for key, log in list(self._logs.items()):
            if self._has_ended(log.position):
                self._logs.pop(key).warn_if_unreadable()
                released = log.reader.release()
            elif behind or not log.reader.is_of_an_app:  # Only an app's events are held.
                continue
            else:
                released = log.reader.release(now - log.read_at)
            if released.height:
                rows += self._counter.count(released)
                follower.changed.add(key)
        if rows or follower.changed or self._unsaved or self._journal.unsaved:
            self._journal.state.breakers = self._counter.breakers.saved()
            self._journal.save({key: follower.positions.get(key) for key in follower.changed}, rows)
            follower.changed.clear()
            self._unsaved = False
        for name in self._unreported_remedies.keys() & {name for row in rows for name in row.counters.sums}:
            logger.warning("%s", self._unreported_remedies.pop(name))

    def close(self) -> None:
        self._follower.close()
        self._journal.close()

    def _has_ended(self, position: Position) -> bool:
        if self._stdin and position is self._stdin.position:
            return self._stdin.ended
        return not self._follower.is_open(position)

    def _count_new_lines(self, now: float) -> list[Row]:
        """Read and count the new lines.

        Each call to the counter is costly, so frames with the same columns are joined.
        """
        by_schema: defaultdict[object, list[pl.DataFrame]] = defaultdict(list)
        deadline = math.inf
        chunks = chain(self._stdin.poll(now) if self._stdin else (), self._follower.poll(now))
        for group in grouped(Member(chunk, self._log_at(chunk.position)) for chunk in chunks):
            deadline = min(deadline, self._clock() + _READING_SECONDS)
            for events in self._events_of_group(group, now):
                by_schema[tuple(events.schema.items())].append(events)
            if self._clock() > deadline:
                break
        joined = (pl.concat(frames, rechunk=len(frames) > 1) for frames in by_schema.values())
        return [row for events in joined for row in self._counter.count(without_served(events, self._group.memory))]

    def _events_of_group(self, group: Members, now: float) -> list[pl.DataFrame]:
        """Parse a group's chunks together where that is safe, and the others one by one."""
        apart, frames = dict(group), []
        for files, events in self._joint_reader.read(group, now):
            self._journal.state.lines_read += sum(apart.pop(file).lines for file in files)
            frames += events
        return frames + [self._events_of(member.chunk, now) for member in apart.values()]

    def _log_at(self, position: Position) -> WatchedLog:
        if position.id not in self._logs:
            offsets = self._journal.state.offsets
            self._logs[position.id] = WatchedLog(
                position, self._format_set, self._zone, self._tail.encoding, offsets, self._group
            )
        return self._logs[position.id]

    def _events_of(self, chunk: Chunk, now: float) -> pl.DataFrame:
        log, state = self._log_at(chunk.position), self._journal.state
        before = LineTotals(log.reader.records, log.reader.skipped)
        events = log.read(chunk, now)
        state.lines_read += log.reader.records - before.read
        if not log.reader.is_of_an_app:  # An app's ordinary messages are not lost input, and must not raise that alert.
            state.lines_skipped += log.reader.skipped - before.skipped
        return events

    def _deliver(self) -> None:
        """Send the waiting batches, or a heartbeat if one is due. Raises HubError if the hub does not take them."""
        journal, started = self._journal, self._clock()
        while (journal.waiting or started >= self._next_heartbeat) and self._clock() - started < _SENDING_SECONDS:
            run, last, batches = pending = journal.oldest()
            sender = replace(self._sender, id=run.sender, trouble=self._follower.trouble)
            try:
                highest = self._send(sender, batches, run.dropped_rows, pending.lines)
            except HubError as error:
                # The hub would refuse these batches every time, and they would block all later ones.
                if batches and error.status in (400, 413) and self._accepted:
                    journal.refused(last, f"the hub refused them: {error}")
                raise
            if highest < last:
                raise HubError("The hub did not take the counts.")
            journal.delivered(pending)
            self._accepted, self._next_heartbeat = True, started + HEARTBEAT
            self._backoff.succeeded()

    def _finish(self, stop: threading.Event) -> None:
        """Send what is left, and raise if that fails: lines from a pipe cannot be read again later."""
        tries = 0
        while self._journal.waiting_bytes:
            try:
                self._deliver()
            except HubError as error:
                tries += 1
                if tries == _LAST_TRIES or stop.wait(self._backoff.failed(error)):
                    raise
