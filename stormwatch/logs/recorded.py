"""Counts whole log files for `analyze`, and makes the notes that a reader of its verdict needs about them."""

from collections.abc import Iterable, Iterator, Set
from datetime import UTC
from itertools import chain
from typing import Any

import polars as pl

from stormwatch.core import sums
from stormwatch.core.counts import Row
from stormwatch.core.keys import Service
from stormwatch.core.notes import Note, NoteCode, note_fields
from stormwatch.core.phrases import plural
from stormwatch.logs.backlog import RequestBacklog
from stormwatch.logs.chunks import MAX_LINE, whole_lines
from stormwatch.logs.config import LogsConfig, ReadOptions
from stormwatch.logs.copies import OverlapFinder
from stormwatch.logs.documents import MAX_DOCUMENT, starts_a_document
from stormwatch.logs.events import Memory
from stormwatch.logs.folding import FoldingCounter
from stormwatch.logs.reader import UNTIMED, FormatSet, LogGroup, LogReader
from stormwatch.logs.spool import Spool
from stormwatch.logs.tail.names import family
from stormwatch.logs.times import zone_named

_GIVE_UP_AFTER = 200_000  # A file is given up on if this many lines are skipped before any is understood.
_SAMPLE_LINES = 200
_CHANGE = ("at", "service", "target", "breaker", "state")
_MANY_SKIPPED = 0.01  # This is a share of a file's lines. Fewer skipped lines could not hold the retries of a storm.


class RecordedLogs:
    """The log files of one `analyze` run. Their counts wait on disk until all the files have been read."""

    def __init__(self, reading: ReadOptions, config: LogsConfig, *, several: bool) -> None:
        """`several` says that there is more than one file, so that some may overlap."""
        self._reading = reading
        self._format_set = FormatSet(reading.format, config)
        self._zone = zone_named(reading.timezone) if reading.timezone else UTC
        self._counter = FoldingCounter(reading, config)
        self._spool = Spool()
        self._files: list[tuple[str, LogReader]] = []
        self._latest: dict[str, LogReader] = {}  # For each log, the reader of the latest of its rotated files.
        self._changes: list[pl.DataFrame] = []
        self._several = several
        self._backlog: RequestBacklog | None = None
        self._group = LogGroup(OverlapFinder() if several else None)

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self._files]

    @property
    def records(self) -> int:
        return sum(reader.records for _, reader in self._files)

    @property
    def skipped_many(self) -> bool:
        """Whether so many lines of some file were skipped that they could hide a storm."""
        return any(
            reader.lost_records or (reader.skipped > _MANY_SKIPPED * reader.records and not reader.is_of_an_app)
            for _, reader in self._files
        )

    def begins_at(self, head: str, written: float) -> tuple[float, float]:
        """Return a key for sorting files: a time from the first lines, and then when the file was last written.

        The formats also learn from these lines what the other files hold, before they count any.
        """
        sampler = LogReader(self._format_set, self._zone, group=LogGroup(memory=self._group.memory))
        sampler.read("".join(head.splitlines(keepends=True)[:_SAMPLE_LINES]), written)
        return sampler.memory.get("last_time", written * 1000) / 1000, written

    def read(self, name: str, pieces: Iterable[str], written: float) -> LogReader:
        """Count one file. Give the oldest file first, since a retry or a split line may lie across a rotation."""
        reader = LogReader(self._format_set, self._zone, self._carried_to(name), self._group, name)
        self._files.append((name, reader))
        self._latest[family(name)] = reader
        pieces = iter(pieces)
        head = next(pieces, "")
        longest = MAX_DOCUMENT if starts_a_document(head.lstrip("\ufeff")) else MAX_LINE
        for text in whole_lines(chain([head], pieces), longest=longest):
            self._count(reader.read(text, written))
            if not reader.records and reader.skipped > _GIVE_UP_AFTER:
                break
        self._count(reader.read("", written, is_last=True))
        return reader

    def stretches(self, traced: Set[Service]) -> Iterator[tuple[int, list[Row]]]:
        """Yield the rows as `Spool.stretches` does.

        Lines with no time cannot be compared with spans, so they are left out for the services in `traced`.
        """
        try:
            self._finish()
            for end, rows in self._spool.stretches():
                yield end, [row for row in rows if row.second != UNTIMED or row.key.owner not in traced]
        finally:
            self._spool.close()

    def add_to(self, report: dict[str, Any], traced: Set[str]) -> None:
        """Add a summary of each file, and the notes about the files, to the report."""
        read = report["read"]
        read["logs"] = [_summary(name, reader) for name, reader in self._files]
        for key in ("records", "skipped"):
            read[key] += sum(log[key] for log in read["logs"])
        notes = [note for name, reader in self._files for note in self._notes(name, reader)]
        if report["totals"]["breaker_transitions"] is None:
            formats = (reader.formats.most_common(1)[0][0] for _, reader in self._files if reader.formats)
            notes += [NoteCode.LOG_HIDES_BREAKERS.note(remedy=format.breakers) for format in formats if format.breakers]
        if traced and (others := sorted({series_key.owner.service for series_key in self._spool.keys} - traced)):
            notes.append(NoteCode.LOG_APART_FROM_TRACES.note(services=", ".join(others[:5])))
        read |= note_fields(notes)

    def _carried_to(self, name: str) -> Memory:
        """Return the memory of this log's previous file, without its last time, which may be days earlier."""
        earlier = self._latest.get(family(name))
        return {key: kept for key, kept in earlier.memory.items() if key != "last_time"} if earlier else {}

    def _count(self, events: pl.DataFrame) -> None:
        if "state" in events:
            self._changes.append(events.drop_nulls("state").select(_CHANGE))
        # Recoveries are slow to find, and matter only after a breaker has opened, in this file or in another.
        if not self._changes and not self._several:
            events = events.drop("servers", strict=False)
        # Requests can be counted as they come only from one file that is in order.
        if not self._backlog and events.height and (self._several or _is_out_of_order(events["at"])):
            self._backlog = RequestBacklog()
        self._spool.add(self._counter.count(events.drop("state", strict=False), self._backlog))

    def _finish(self) -> None:
        for reader in self._latest.values():
            self._count(reader.release())
        for rows in self._counter.count_backlog(self._backlog) if self._backlog else ():
            self._spool.add(rows)
        for rows in self._counter.count_routes():
            self._spool.add(rows)
        # Breaker changes are counted in time order, so that one outage in four gateways' logs is not taken for three
        # flaps.
        if self._changes:
            changes = pl.concat(self._changes, how="vertical_relaxed").sort("at", maintain_order=True)
            self._spool.add(self._counter.count(changes))

    def _notes(self, name: str, reader: LogReader) -> Iterator[Note]:
        assumed = reader.times.assumed
        for original, shared in (+reader.shared_lines).items():
            yield NoteCode.LOG_MAY_BE_A_COPY.note(file=name, original=original, lines=plural(shared, "line"))
        if reader.written_twice:
            yield NoteCode.LOG_WRITTEN_TWICE.note(file=name)
        if reader.looks_filtered:
            yield NoteCode.LOG_LOOKS_FILTERED.note(file=name)
        if reader.unread_time and not reader.times.has_times:
            yield NoteCode.LOG_TIMES_UNREADABLE.note(file=name, example=reader.unread_time)
        elif reader.records and not reader.times.has_times:
            yield NoteCode.LOG_HAS_NO_TIMES.note(file=name)
        if "zone" in assumed:
            zone = self._reading.timezone
            yield (NoteCode.LOG_ZONE_GIVEN if zone else NoteCode.LOG_ZONE_ASSUMED).note(file=name, zone=zone)
        for part in sorted(assumed - {"zone"}):
            yield NoteCode.LOG_DATE_ASSUMED.note(file=name, part=part)
        if 0 < reader.skipped <= reader.records:
            line, reason, _ = reader.examples[0]
            lines = plural(reader.skipped, "line")
            yield NoteCode.LOG_LINES_SKIPPED.note(file=name, lines=lines, line=line, reason=reason)


def _is_out_of_order(at: pl.Series) -> bool:
    return (at.diff() < -1000 * sums.REPEAT_SECONDS).any()


def _summary(name: str, reader: LogReader) -> dict[str, Any]:
    return {
        "file": name,
        "formats": list(dict.fromkeys(format.names[0] for format, _ in reader.formats.most_common())),
        "records": reader.records,
        "skipped": reader.skipped,
        "has_times": reader.times.has_times,
    }
