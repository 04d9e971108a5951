"""Parses a few lines from each of many files in one go, since a parse costs about the same for 1 line as for 1,000.

Each file must still count as it would alone. So files are joined only if their readers know the same things, and a file
is left to its own reader whenever its lines could teach that reader something, or need to be compared with each other.
"""

import json
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import polars as pl

from stormwatch.logs.copies import PAIRED_SHARE, OverlapFinder, message_of, with_hashes
from stormwatch.logs.documents import starts_a_document
from stormwatch.logs.events import Memory, column, stack
from stormwatch.logs.linking import linked, may_be_linked
from stormwatch.logs.reader import SEAM_MS, FormatSet, LogGroup, LogReader, cleaned
from stormwatch.logs.tail.followed import Chunk
from stormwatch.logs.tail.watched import LATE_SECONDS, WatchedLog

_GROUP_SIZE = 250
_MOST_APART = 10  # A group has at most this many files that are known to need their own readers.
_FEWEST_JOINED = 4
_SMALL_CHUNK = 1 << 16
# These keys of a reader's memory differ from file to file, and do not change how a line is parsed.
_OF_ONE_FILE = ("last_time", "failed_attempts")


class Member(NamedTuple):
    """One file of a group, with its new lines."""

    chunk: Chunk
    log: WatchedLog

    @property
    def lines(self) -> int:
        return self.chunk.text.count("\n")


Members = dict[str, Member]
"""Some files, by the ids of their positions."""


def grouped(members: Iterable[Member]) -> Iterator[Members]:
    """Yield the files in groups that are quick to read, in order.

    The caller may stop after any group, so no file is ever taken from `members` and held back.
    """
    group: Members = {}
    apart = 0
    for member in members:
        group[member.chunk.position.id] = member
        apart += not _can_join(member)
        if len(group) == _GROUP_SIZE or apart == _MOST_APART or len(member.chunk.text) >= _SMALL_CHUNK:
            yield group
            group, apart = {}, 0
    if group:
        yield group


class JointReader:
    """Reads the files of a group together, as far as that gives the events that their own readers would."""

    def __init__(self, format_set: FormatSet, overlaps: OverlapFinder, shared: Memory) -> None:
        self._format_set = format_set
        self._overlaps = overlaps
        self._group = LogGroup(memory=shared)

    def read(self, members: Members, now: float) -> Iterator[tuple[Members, list[pl.DataFrame]]]:
        """Yield each set of files that can be joined, with its events. The rest are left to their own readers."""
        alike: defaultdict[Hashable, Members] = defaultdict(dict)
        for file, member in members.items():
            if _can_join(member):
                alike[_learnt(member.log.reader.memory), member.log.zone, member.chunk.live][file] = member
        for same in alike.values():
            if len(same) >= _FEWEST_JOINED:
                yield from self._read_alike(same, now)

    def _read_alike(self, members: Members, now: float) -> Iterator[tuple[Members, list[pl.DataFrame]]]:
        chunk, log = next(iter(members.values()))
        known, text = _learnt(log.reader.memory), "".join(member.chunk.text for member in members.values())
        files = [file for file, member in members.items() for _ in range(member.lines)]  # The file of each line.
        reader = LogReader(self._format_set, log.zone, json.loads(known) | {"shown_by": {}}, self._group)
        found, opened = reader.parse(text)
        frames, zoneless = [], set()
        for events in (each for each in found if each.height and "service" in each):
            frames.append(reader.times.add_times(events, now, live=chunk.live))
            zoneless |= {files[number - 1] for number in reader.times.incomplete}
        lines = with_hashes(_lines(members, files, frames, now), text, opened.with_columns(row=pl.col("n") - 1))
        # In a backlog, an incomplete time is worked out from the file's earlier times.
        odd = set(lines.filter("is_odd")["file"]) | (set() if chunk.live else zoneless)
        # One file's odd line, such as a header or half a line, may have changed the next file's. So parse those again.
        if odd := odd or self._overlaps.may_share_lines(lines):
            yield from self.read({file: member for file, member in members.items() if file not in odd}, now)
        elif shown_by := reader.memory.pop("shown_by"):
            for fact, numbers in shown_by.items():
                for number in numbers:
                    members[files[number - 1]].log.reader.memory[fact] = True
            yield from self.read(members, now)
        elif _learnt(reader.memory) != known:  # It is not known which files taught it this, so look for them by halves.
            both = list(members.items())
            yield from self.read(dict(both[: len(both) // 2]), now)
            yield from self.read(dict(both[len(both) // 2 :]), now)
        else:
            self._take(members, lines, zoneless)
            yield members, [linked(events, reader.memory) for events in frames]

    def _take(self, members: Members, lines: pl.DataFrame, zoneless: set[str]) -> None:
        """Leave each file's own reader as if it had read its lines."""
        self._overlaps.remember(lines)
        for file, at in lines.select("file", "at").iter_rows():
            members[file].log.reader.records += 1
            members[file].log.reader.memory["last_time"] = at
        for file in zoneless:
            members[file].log.warn_of_zone()


def _can_join(member: Member) -> bool:
    """Return whether the chunk is a few plain, whole lines, of a log in which a line is usually one record."""
    text, reader = member.chunk.text, member.log.reader
    if reader.is_of_an_app or reader.is_of_documents or reader.skipped > reader.records:
        return False
    is_plain = len(text) < _SMALL_CHUNK and text.endswith("\n") and cleaned(text) == text
    return is_plain and bool(reader.records or not starts_a_document(text))


def _learnt(memory: Memory) -> str:
    """Return what a reader has learnt about how its file is written, as JSON."""
    return json.dumps({key: memory[key] for key in sorted(memory) if memory[key] and key not in _OF_ONE_FILE})


def _lines(members: Members, files: list[str], frames: list[pl.DataFrame], now: float) -> pl.DataFrame:
    """Return a row for each line of these files. Its column `is_odd` says that the file needs its own reader."""
    lines = pl.DataFrame({"file": files}).with_columns(n=pl.int_range(1, pl.len() + 1), row=pl.int_range(pl.len()))
    events = lines.join(stack(frames), on="n", how="left", maintain_order="left")
    events = events.with_columns(column(events, name) for name in ("at", "time", "service", "says"))
    at, message, live = pl.col("at"), message_of(events), all(member.chunk.live for member in members.values())
    follows = pl.col("file") == pl.col("file").shift()
    is_record = pl.col("service").is_not_null() & pl.col("says").is_null() & (at >= 0).fill_null(False)
    is_odd = pl.any_horizontal(
        ~is_record,
        may_be_linked(events, (member.log.reader.memory for member in members.values())),
        follows & (at.diff() < (-SEAM_MS if live else 0)),
        pl.when(follows).then(message == message.shift()).mean().over("file") >= PAIRED_SHARE,
        # A file's own reader warns about late lines, and corrects its zone.
        pl.lit(live) & ((at / 1000 - now).abs() >= LATE_SECONDS),
    )
    return events.select("file", "row", "at", "time", is_odd=is_odd.fill_null(False))
