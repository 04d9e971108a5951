"""Parses one followed file, and tells the user what had to be assumed and what cannot be read."""

import logging
from datetime import UTC, datetime, timedelta, timezone, tzinfo

import polars as pl

from stormwatch.core.notes import NoteCode
from stormwatch.logs.events import Memory
from stormwatch.logs.reader import FormatSet, LogGroup, LogReader
from stormwatch.logs.tail.content import Position
from stormwatch.logs.tail.followed import Chunk
from stormwatch.logs.tail.names import family

logger = logging.getLogger("stormwatch.tail")

# A backlog with no times is dated this many seconds ago, so that it is counted but pages nobody.
_UNTIMED_BACKLOG_AGE = 3600
_SKIPPED_BEFORE_WARNING = 5
_OF_A_HEADER = ("header", "delimiter", "table", "status_column")
LATE_SECONDS = 120
# Every time zone is a whole number of quarter hours from UTC.
_ZONE_STEP = 900
_ZONE_TOLERANCE = 15
_ZONE_CONFIRMED_AFTER = 2


class WatchedLog:
    """The `LogReader` of one followed file. It also detects the file's time zone, and logs each warning once."""

    def __init__(
        self,
        position: Position,
        format_set: FormatSet,
        zone: tzinfo | None,
        encoding: str,
        offsets: dict[str, int],
        group: LogGroup,
    ) -> None:
        """If no zone is given, the UTC offset that is detected for the log is kept in `offsets`."""
        self.position = position
        self.reader = LogReader(format_set, zone, position.memory, group, position.id)
        self.read_at = 0.0
        self._format_set = format_set
        self._encoding = encoding
        self._offsets = None if zone else offsets
        # An offset that is not yet confirmed, and when it was first seen.
        self._suspected: tuple[int, float] | None = None
        self._warned: set[str] = set()

    @property
    def zone(self) -> tzinfo | None:
        """The zone that was given or detected for the log's times, or None for this machine's."""
        offset = self._offsets.get(family(self.position.path)) if self._offsets else None
        return self.reader.times.zone if offset is None else timezone(timedelta(seconds=offset))

    def read(self, chunk: Chunk, now: float) -> pl.DataFrame:
        reader, name, self.read_at = self.reader, self.position.path, now
        # Reading began in the middle of the file, so look for a CSV header in its first lines.
        if chunk.opening and "delimiter" not in reader.memory:
            start: Memory = {}
            LogReader(self._format_set, UTC, start).read(chunk.opening, now)
            reader.memory.update({key: start[key] for key in _OF_A_HEADER if key in start})
        reader.times.zone, reader.times.latest_zoneless = self.zone, None
        events = reader.read(chunk.text, chunk.written, live=chunk.live, untimed=int(now) - _UNTIMED_BACKLOG_AGE)
        if reader.skipped >= _SKIPPED_BEFORE_WARNING:
            self.warn_if_unreadable()
        if "zone" in reader.times.assumed:
            self.warn_of_zone()
        if +reader.shared_lines:
            self._warn_once("overlap", f"{name} shares lines with another file. They are counted once.")
        if reader.written_twice:
            self._warn_once("twice", NoteCode.LOG_WRITTEN_TWICE.note(file=name).text)
        if chunk.live and "at" in events and events.height:
            self._check_clock(now, events["at"][-1] / 1000)
        return events

    def warn_of_zone(self) -> None:
        """Tell the user, once, in which zone the log's times are read."""
        zone = self.zone or f"this machine's ({datetime.now().astimezone().tzname()})"
        self._warn_once("zone", f"Times in {self.position.path} have no zone, and are read as {zone}. See --timezone.")

    def warn_if_unreadable(self) -> None:
        """Warn the user, once, if most of the lines were skipped."""
        if warning := self.reader.skip_warning(self.position.path, self._encoding, numbered=False):
            self._warn_once("skipped", warning)

    def _check_clock(self, now: float, latest: float) -> None:
        """Correct the time zone, or warn, if lines that were just written are dated far from now.

        Such lines would hide a storm. If their times have no zone and stay a whole zone offset away from now, that
        offset is taken as the log's zone.
        """
        wall, name = self.reader.times.latest_zoneless, self.position.path
        if abs(now - latest) < LATE_SECONDS:
            self._suspected = None
            return
        offset = round(((wall or 0) - now) / _ZONE_STEP) * _ZONE_STEP
        if self._offsets is None or not wall or abs(wall - now - offset) > _ZONE_TOLERANCE or abs(offset) > 14 * 3600:
            self._suspected = None
            when = f"{abs(now - latest) / 60:,.0f} minutes {'ago, too old to page' if latest < now else 'from now'}"
            self._warn_once("late", f"Lines arriving in {name} are dated {when}. Is --timezone right?")
        elif not self._suspected or self._suspected[0] != offset:
            self._suspected = (offset, now)
        # A replayed backlog would not keep the same offset for this long.
        elif now - self._suspected[1] >= _ZONE_CONFIRMED_AFTER:
            self._offsets[family(name)] = offset
            zone = timezone(timedelta(seconds=offset))
            logger.warning("The clock of %s runs at %s, so it is now read that way.", name, zone)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            logger.warning("%s", message)
