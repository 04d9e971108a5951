"""Turns the text of one log into events, whose columns `events.py` lists."""

import math
import re
from collections import Counter
from datetime import tzinfo
from itertools import pairwise
from typing import NamedTuple

import polars as pl

from stormwatch.core.keys import clean_name
from stormwatch.logs.chunks import MAX_LINE
from stormwatch.logs.config import LogsConfig
from stormwatch.logs.copies import OverlapFinder, once_each, with_hashes
from stormwatch.logs.documents import DocumentReader, starts_a_document
from stormwatch.logs.events import Memory, column, stack, without
from stormwatch.logs.fields import FieldNames
from stormwatch.logs.formats import apps
from stormwatch.logs.formats.format import LogFormat, ParseContext
from stormwatch.logs.formats.generic import CSV
from stormwatch.logs.formats.known import formats_for
from stormwatch.logs.linking import linked
from stormwatch.logs.tables import DECORATION, TOTALS_ROW, out_of_table
from stormwatch.logs.times import TimeParser
from stormwatch.logs.unread import UNKNOWN_FORMAT, cause, sample
from stormwatch.logs.wrappers import UNCOLOURED, unwrapped

UNTIMED = 0
"""The time of the events of a file that has no times."""

_OPTIONS = (
    "--format takes a format's name, an nginx log_format or a regex; --config can map fields; "
    "and text that is not {encoding} needs --encoding."
)
_EXAMPLES = 20
_ENOUGH_CALLS = 20
SEAM_MS = 2000
_MAX_SEAMS = 3  # A log whose time goes back more often than this is merely out of order.
# This selects an app's lines whose time could not be read. That time was only a guess at part of the line's prefix, so
# the line is treated as having no time, and is not skipped.
_GUESSED_TIME = pl.col("says").is_not_null() & (pl.col("at") < 0)
# A format that has more lines than this in one batch becomes the file's usual format, and is tried first.
_USUAL_LINES = 5000
# A writer leaves a run of NULs after its file is truncated, and joined files may each start with a byte order mark.
_PADDING = re.compile("\0{4,}|\ufeff")


class SkippedLine(NamedTuple):
    """An example of a line that was not understood: its number, the reason, and its text with secrets masked."""

    line: int
    reason: str
    text: str


class FormatSet:
    """The formats and field names that the user's settings select. Creating one raises LogError for a bad setting."""

    def __init__(self, choice: str | None, config: LogsConfig) -> None:
        self.names = FieldNames(config.fields)
        self.formats = formats_for(choice, config, self.names)
        self.time_format = config.time_format


class LogGroup:
    """What the logs that are read together know of each other."""

    def __init__(self, overlaps: OverlapFinder | None = None, memory: Memory | None = None) -> None:
        self.overlaps = overlaps
        self.memory: Memory = {} if memory is None else memory


class LogReader:
    """Parses one log, batch by batch, and counts the lines that it understood and those that it skipped."""

    def __init__(
        self,
        format_set: FormatSet,
        zone: tzinfo | None,
        memory: Memory | None = None,
        group: LogGroup | None = None,
        name: str = "",
    ) -> None:
        """`name` tells this log from the others in its group."""
        self.memory: Memory = {} if memory is None else memory
        self.times = TimeParser(zone, format_set.time_format, self.memory)
        self.formats: Counter[LogFormat] = Counter()
        self.records = self.skipped = 0
        self.examples: list[SkippedLine] = []
        self.unread_time: str | None = None  # An example of a time that an app wrote in an unknown format.
        self.shared_lines: Counter[str] = Counter()  # The lines that were left out, by the other file that had them.
        self.written_twice = False
        self._format_set = format_set
        self._name = name
        self._group = group or LogGroup()
        self._context = ParseContext(format_set.names, self.memory, self._group.memory)
        self._calls = self._retried_calls = 0
        self._lines = 0
        self._documents: DocumentReader | None = None
        self._usual: LogFormat | None = None

    @property
    def is_of_an_app(self) -> bool:
        """Whether this is an app's own log, in which many lines are rightly about other things."""
        return "at" in self.memory or "prints_spans" in self.memory

    @property
    def is_of_documents(self) -> bool:
        return self._documents is not None

    @property
    def lost_records(self) -> bool:
        """Whether a JSON document was damaged, so that the count of skipped lines says too little."""
        return self._documents is not None and self._documents.damaged

    @property
    def looks_filtered(self) -> bool:
        """Whether every call was retried, as in a log from which someone has picked the retried ones."""
        return self._retried_calls >= self._calls >= _ENOUGH_CALLS

    def read(
        self, text: str, written: float, *, live: bool = False, untimed: int = UNTIMED, is_last: bool = False
    ) -> pl.DataFrame:
        """Return the events of these whole lines.

        `TimeParser.add_times` explains `written` and `live`. If the log has no times, events get the time `untimed`.
        `is_last` says that no more text will come.
        """
        text, first = cleaned(text), self._lines + 1
        if not self._documents and not self.records and starts_a_document(text):
            self._documents = DocumentReader(self._format_set.names)
        if self._documents:
            text = self._documents.lines(text, is_last=is_last)
        if not text:
            return stack([])
        found, lines = self.parse(text)
        events = stack(found)
        if "service" not in events:
            return events.clear()
        events = events.with_columns(row=pl.col("n") - first)
        events = self._with_times(events, written, live, untimed)
        if not live and _runs_backwards(events["at"]):
            # Put the oldest event first, and keep the line numbers ascending.
            events = events.reverse().with_columns(n=events["n"])
        if self._documents:  # A search gives its results in any order.
            events = events.sort("at", maintain_order=True).with_columns(n=events["n"])
        seen_before = self._seen_before(events, text, lines.with_columns(row=pl.col("n") - first))
        # Lines that were seen before are dropped last, since they tell what the lines after them mean.
        events = linked(events.drop("row"), self.memory)
        events = apps.joined(events, self.memory, timed=live or self.times.has_times)
        if seen_before:
            events = events.filter(~pl.col("n").is_in(pl.concat(seen_before).implode()))
        self._count_calls(events)
        return events

    def parse(self, text: str) -> tuple[list[pl.DataFrame], pl.DataFrame]:
        """Return the events that each format finds in this cleaned text, and the lines without their wrappers.

        This is the first step of `read`. The events have no column `at` yet, and have not been compared.
        """
        found: list[pl.DataFrame] = []
        lines = self._split(text, found)
        lines = out_of_table(lines, self._format_set.names, self.memory) if lines.height else lines
        # The rows that are left in such a table are records. Another format would match the message inside them.
        if lines.height and "status_column" in self.memory and CSV in self._format_set.formats:
            rows = lines.filter(pl.col("stamp").is_null())
            lines = stack([without(lines, rows), self._recognise(rows, [CSV], found)])
        # The user's own layout may start with what looks like a syslog prefix, so it is tried before prefixes are
        # removed.
        own = [format for format in self._format_set.formats if not format.marker]
        if own and lines.height:
            lines = self._recognise(unwrapped(lines, self._format_set.names, self.memory, prefixes=False), own, found)
        lines = unwrapped(lines, self._format_set.names, self.memory) if lines.height else lines
        if (rest := self._recognise(lines, self._format_set.formats, found)).height:
            self._skip(self._undecorated(rest))
        return found, lines

    def release(self, silence: float = math.inf) -> pl.DataFrame:
        """Return the events that were waiting for later lines, given that none has come for `silence` seconds."""
        return apps.held(self.memory, silence)

    def skip_warning(self, name: str, encoding: str, *, numbered: bool = True) -> str | None:
        """Return a warning for the user if most lines were not understood."""
        if self.skipped <= self.records:
            return None
        line, reason, text = next((skip for skip in self.examples if skip.reason != UNKNOWN_FORMAT), self.examples[0])
        where = f"{'record' if self._documents else 'line'} {line}" if numbered else "this"
        return (
            f"{'Most' if self.records else 'All'} lines of {name} were skipped ({self.skipped:,} of "
            f"{self.skipped + self.records:,}), such as {where} ({reason}):\n  {text}\n"
            + ("That is usual for an app's log. Otherwise: " if self.is_of_an_app else "")
            + _OPTIONS.format(encoding=encoding)
        )

    def _split(self, text: str, found: list[pl.DataFrame]) -> pl.DataFrame:
        """Split the text into numbered lines, and return those that still need to be parsed.

        As a fast path, the file's usual format parses what it can straight from the text. Its events go in `found`.
        """
        first = self._lines + 1
        skimmed, rows = self._skim(text, first)
        line = pl.Series("line", [], pl.String)
        if not rows or skimmed.height < rows:
            line = pl.Series("line", [text]).str.split("\n").explode()
            line = line.head(-1) if text.endswith("\n") else line
            # The fast path miscounted the lines, so its line numbers are wrong and its events are dropped.
            if line.len() != rows:
                skimmed, rows = skimmed.clear(), line.len()
        self._lines += rows
        if skimmed.height * 2 < rows:
            self._usual = None
        elif self._usual:
            self.formats[self._usual] += skimmed.height
        found.append(skimmed)
        lines = without(line.to_frame().with_columns(n=pl.int_range(first, first + line.len())), skimmed)
        if len(text) > MAX_LINE and (long := lines.filter(pl.col("line").str.len_bytes() > MAX_LINE)).height:
            self._skip(long, f"longer than {MAX_LINE >> 20} MB")
            lines = without(lines, long)
        return lines.with_columns(UNCOLOURED) if "\x1b" in text else lines

    def _skim(self, text: str, first: int) -> tuple[pl.DataFrame, int]:
        """Return the events of the lines in the usual format, numbered from `first`, and the number of lines seen."""
        if self._usual and self._usual.skim and "\x1b" not in text:
            return self._usual.skim(text, first)
        return stack([]), 0

    def _recognise(self, lines: pl.DataFrame, formats: list[LogFormat], found: list[pl.DataFrame]) -> pl.DataFrame:
        """Add the events of the lines that are known to `found`, and return the other lines."""
        for format in formats:
            if not lines.height:
                break
            marked = lines.filter(pl.col("line").str.contains(format.marker))
            if marked.height and (events := format.read(marked, self._context)).height:
                self.formats[format] += events.height
                if "stamp" in marked:
                    events = events.join(marked.select("n", outer="stamp"), on="n", maintain_order="left")
                    events = events.with_columns(stamp=pl.coalesce("outer", column(events, "stamp"))).drop("outer")
                elif events.height > _USUAL_LINES:
                    self._usual = format
                found.append(events)
                lines = without(lines, events)
        return lines

    def _undecorated(self, unread: pl.DataFrame) -> pl.DataFrame:
        """Leave out the lines that never held a record, such as comments and a table's title and totals."""
        line = pl.col("line")
        if "header" in self.memory or "table" in self.memory:
            unread = unread.filter(pl.col("n") > self.memory.pop("header_line", 0), ~line.str.contains(TOTALS_ROW))
        return unread.filter(~line.str.contains(DECORATION))

    def _with_times(self, events: pl.DataFrame, written: float, live: bool, untimed: int) -> pl.DataFrame:
        """Give each event its time in the column `at`, and skip the lines whose time cannot be read."""
        before = self.memory.get("last_time")
        events = self.times.add_times(events, written, live=live)
        if "says" in events and (doubtful := events.filter(_GUESSED_TIME)).height:
            self.unread_time = self.unread_time or clean_name(doubtful["time"][0])
            events = events.with_columns(at=pl.when(~_GUESSED_TIME).then("at"))
        if (unreadable := events.filter(pl.col("at") < 0)).height:
            self._skip(unreadable.select("n", line="time"), "its time cannot be read; set time_format in the config")
            events = events.filter((pl.col("at") >= 0).fill_null(True))
        # A row with no service, such as a CSV's header, was understood but is not a record.
        self.records += events.height - events["service"].null_count()
        lines, events = events.height, once_each(events, self.memory)
        self.written_twice |= events.height < lines
        if not events["at"].null_count():
            return events
        # A line with no time takes that of the line before it. Failing that, a live line takes the present, and any
        # other takes the last time of the previous batch, or the first time in this one.
        at = pl.col("at")
        if live:
            return events.with_columns(at.forward_fill().fill_null(round(written * 1000)))
        at = at.forward_fill().backward_fill() if before is None else at.forward_fill().fill_null(before)
        return events.with_columns(at.fill_null(untimed * 1000))

    def _seen_before(self, events: pl.DataFrame, text: str, opened: pl.DataFrame) -> list[pl.Series]:
        """Return the numbers of the lines that are copies. The column `row` is each event's line in `text`.

        Files that were joined, as by `cat`, are taken apart again where the time goes back.
        """
        seams = (events["at"].diff() < -SEAM_MS).sum()
        if not (self._group.overlaps or 0 < seams <= _MAX_SEAMS):
            return []
        # A header has no place in the order of the lines.
        events = events.select("n", "at", "row", "service", column(events, "time")).drop_nulls("service")
        starts = (events["at"].diff() < -SEAM_MS).arg_true().to_list() if seams <= _MAX_SEAMS else []
        events = with_hashes(events, text, opened)
        overlaps = self._group.overlaps or OverlapFinder()
        return [
            overlaps.seen_before(
                self._name + (f" (part {part})" if starts else ""), events[start:stop], self.shared_lines
            )
            for part, (start, stop) in enumerate(pairwise([0, *starts, events.height]), 1)
            if stop > start
        ]

    def _count_calls(self, events: pl.DataFrame) -> None:
        """Count the calls and those that were retried, until it is clear that many were not."""
        if "calls" in events and "retries" in events and self._calls < 2 * self._retried_calls + 1000:
            calls = pl.col("calls")
            retried = (pl.col("retries") > 0) & ((calls > 0) | (column(events, "ordinal") == 1))
            counts = events.drop_nulls("target").select(calls.sum(), retried.sum()).row(0)
            self._calls, self._retried_calls = self._calls + counts[0], self._retried_calls + counts[1]

    def _skip(self, lines: pl.DataFrame, reason: str = "") -> None:
        self.skipped += lines.height
        for number, line in lines.select("n", "line").head(_EXAMPLES - len(self.examples)).iter_rows():
            self.examples.append(SkippedLine(number, reason or cause(line), sample(line)))


def cleaned(text: str) -> str:
    """Return the text without padding, and with one kind of space and of line ending."""
    if "\0" in text or "\ufeff" in text:
        text = _PADDING.sub("", text)
    # Text that was copied from a web page has no-break spaces.
    if not text.isascii():
        text = text.replace("\xa0", " ")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _runs_backwards(at: pl.Series) -> bool:
    """Return whether the newest line comes first, as in a log viewer's export.

    Retries can only be matched oldest first.
    """
    # Time must step back between neighbouring lines more than twice as often as it steps forward.
    return at.len() > 1 and at[0] > at[-1] and 2 * (at.diff() > 0).sum() < (at.diff() < 0).sum()
