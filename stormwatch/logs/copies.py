"""Finds the lines that were logged twice. Identical lines are often the storm itself, so a copy must be proven."""

from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from stormwatch.logs.events import Memory, column

PAIRED_SHARE = 0.4
"""An access log may be written twice if this share of its lines repeat the message before them."""

_ENOUGH_DISTINCT = 20
_BATCHES_COMPARED = 64
_PLACES_TRIED = 50
# These are the columns that hold an app's message, as opposed to the prefix that a handler puts before it.
_MESSAGE = (
    "says",
    "url",
    "origin",
    "name",
    "code",
    "wait",
    "nth",
    "cause",
    "function",
    "caller",
    "path",
    "status",
    "method",
    "agent",
    "seconds",
    "target",
    "statuses",
    "ordinal",
)
_SAMPLE = 200
_RUNS_KEPT = 64
_ENOUGH_RUNS = 16


class _Batch(NamedTuple):
    """A batch of one file's lines: a hash of each, and their earliest and latest time."""

    file: str
    hashes: pl.Series
    first: int
    last: int


class OverlapFinder:
    """Finds the runs of lines that a file shares with another, as an export does with an earlier one.

    Two pieces of one log agree line for line, from where one of them starts to where one of them ends. The logs of two
    servers may have lines in common, but do not agree in that way.
    """

    def __init__(self, batches_kept: int | None = None) -> None:
        self._batches: deque[_Batch] = deque(maxlen=batches_kept)
        self._mixed: deque[pl.DataFrame] = deque(maxlen=batches_kept)  # Each has a few lines from each of many files.
        self._proven: set[tuple[str, str]] = set()

    def seen_before(self, file: str, events: pl.DataFrame, shared: Counter[str]) -> pl.Series:
        """Return the numbers of the lines that another file has had. `shared` counts them, by that file.

        The events must be oldest first, with a hash of each one's line in the column `hash`.
        """
        at = events["at"]
        batch = _batch(file, events)
        others = [
            each
            for each in (*self._batches, *self._mixed_in_with(batch.hashes))
            if each.file != file and each.first <= batch.last and batch.first <= each.last
        ]
        self._batches.append(batch)
        is_new = pl.repeat(True, events.height, eager=True)
        for other in others[-_BATCHES_COMPARED:]:
            rows = max(_agreements(batch.hashes, other.hashes), key=len, default=None)
            if rows is None:
                continue
            # A rotation in the middle of a storm can leave a few identical lines on each side, all with one time.
            if at.gather(rows).n_unique() > 1 or batch.hashes.gather(rows).n_unique() >= _ENOUGH_DISTINCT:
                self._proven |= {(file, other.file), (other.file, file)}
            if (file, other.file) in self._proven:
                shared[other.file] += int(is_new.gather(rows).sum())
                is_new = is_new.scatter(rows, False)
        return events["n"].filter(~is_new)

    def may_share_lines(self, lines: pl.DataFrame) -> set[str]:
        """Return the files that need `seen_before`, given some lines of each as the columns `file` and `hash`."""
        ours = lines.select("file", "hash").unique()
        alone = (batch.hashes.to_frame().select(file=pl.lit(batch.file), hash="hash") for batch in self._batches)
        known = pl.concat([ours, *alone, *(mixed.drop("at") for mixed in self._mixed)])
        pairs = ours.join(known.rename({"file": "other"}), on="hash").filter(pl.col("file") != pl.col("other"))
        shared = pairs.group_by("file", "other").agg(pl.n_unique("hash"))
        # One line in common proves nothing, and is usual: a health check may reach many servers in the same second.
        proven = pl.col("file").is_in([file for file, _ in self._proven])
        return set(shared.filter((pl.col("hash") > 1) | proven)["file"])

    def remember(self, lines: pl.DataFrame) -> None:
        """Keep the lines of files that need no `seen_before`, since a copy of them may come later."""
        self._mixed.append(lines.select("file", "hash", "at"))

    def _mixed_in_with(self, hashes: pl.Series) -> Iterator[_Batch]:
        """Yield the batches that `remember` has kept, and that have any of these lines."""
        if self._mixed:
            lines = pl.concat(mixed.with_columns(nth=nth) for nth, mixed in enumerate(self._mixed))
            alike = lines.filter(pl.col("hash").is_in(hashes.implode())).select("nth", "file").unique()
            for nth, file in alike.sort("nth", "file").tail(_BATCHES_COMPARED).iter_rows():
                yield _batch(file, self._mixed[nth].filter(file=file))


def _batch(file: str, events: pl.DataFrame) -> _Batch:
    return _Batch(file, events["hash"], *events.select(first=pl.min("at"), last=pl.max("at")).row(0))


def with_hashes(events: pl.DataFrame, text: str, opened: pl.DataFrame) -> pl.DataFrame:
    """Add a hash of each event's line. The column `row` is that line's place in `text`.

    `opened` has the lines without their wrappers, since two exports may wrap one line in different ways.
    """
    hashes = pl.Series([text]).str.split("\n").explode().str.strip_chars_end(" \t,").hash()
    events = events.with_columns(hash=hashes.gather(events["row"]))
    if "stamp" not in opened:
        return events
    inner = opened.select("row", inner=pl.col("line").str.strip_chars_end(" \t,").hash())
    events = events.join(inner, on="row", how="left", maintain_order="left")
    # A line with no time of its own is told from its like only by its wrapper.
    return events.with_columns(hash=pl.coalesce(pl.when(pl.col("time") != "").then("inner"), "hash"))


def _agreements(ours: pl.Series, theirs: pl.Series) -> Iterator[pl.Series]:
    """Yield our rows that are theirs too, for each way of laying one batch over the other in which they agree.

    The first and last line may differ, since a copy can start or end in the middle of a line.
    """
    shifts = set()  # A shift is how many rows later a line comes in their batch than in ours.
    for sign, starting, other in ((1, ours, theirs), (-1, theirs, ours)):
        for row, line in enumerate(starting.head(2)):
            places = (other == line).arg_true()
            shifts |= {sign * (place - row) for place in (*places.head(_PLACES_TRIED), *places.tail(_PLACES_TRIED))}
    for shift in sorted(shifts):
        start, stop = max(-shift, 0), min(ours.len(), theirs.len() - shift)
        same = ours[start:stop] == theirs[start + shift : stop + shift]
        if same[1:-1].all():
            yield same.arg_true() + start


def message_of(events: pl.DataFrame) -> pl.Expr:
    """Return a hash of each line's message, which is the same whichever handler wrote it."""
    parts = (pl.col(name).cast(pl.String) for name in _MESSAGE if name in events)
    return pl.concat_str(pl.col("service"), *parts, ignore_nulls=True).hash().cast(pl.String)


def once_each(events: pl.DataFrame, memory: Memory) -> pl.DataFrame:
    """Drop the copies of an app's messages or access lines that a second or third handler wrote.

    The proof is that nearly all of a logger's messages come in twos, or in threes. Failed requests are no part of the
    proof, since a client that retries at once leaves such pairs too.
    """
    message, writer = message_of(events), column(events, "writer")
    # A gateway's log can be very large, so a sample must first show that its lines come in pairs.
    if "status" in events and events.head(_SAMPLE).select((message == message.shift()).mean() >= PAIRED_SHARE).item():
        writer = writer.fill_null(pl.when(pl.col("status").is_not_null()).then(pl.lit("access")))
    elif "writer" not in events:
        memory.get("runs", {}).pop("access", None)
        return events
    failed = (column(events, "status") >= 400).fill_null(False)
    lines = events.select("n", writer=writer, message=message, failed=failed, at=pl.when(pl.col("at") >= 0).then("at"))
    copies = []
    for (name,), written in lines.drop_nulls("writer").group_by("writer"):
        recent = memory.setdefault("runs", {}).setdefault(name, {"lengths": []})
        handlers = _handlers(written.filter(~pl.col("failed")), recent)
        if handlers > 1:
            # Other threads' lines may come between two copies, so each message's copies are numbered by themselves.
            written = written.with_columns(copy=pl.int_range(pl.len()).over("message") % handlers)
            timed = written.group_by("copy").agg(pl.count("at")).sort("at", "copy", descending=[True, False])
            copies.append(written.filter(pl.col("copy") != timed["copy"][0])["n"])
    return events.filter(~pl.col("n").is_in(pl.concat(copies).implode())) if copies else events


def _handlers(lines: pl.DataFrame, recent: Memory) -> int:
    """Return how many handlers write a logger's lines, from the lengths of its runs of equal lines.

    `recent` keeps the last of those lengths, and the line with which the last run may go on.
    """
    lengths: list[int] = recent["lengths"]
    last, last_at = recent.get("line", (None, 0))
    for message, at in lines.select("message", pl.col("at").fill_null(0)).iter_rows():
        # Only a time with milliseconds ends a run, since a steady app can well write two equal lines in each second.
        if message != last or (at % 1000 and last_at % 1000 and at != last_at):
            lengths.append(0)
        lengths[-1] += 1
        last, last_at = message, at
    recent.update(lengths=lengths[-_RUNS_KEPT:], line=[last, last_at])
    if len(lengths) < _ENOUGH_RUNS:
        return 1
    for handlers in (2, 3):
        whole = sum(length % handlers == 0 for length in lengths)
        if whole >= 0.9 * len(lengths) and lengths.count(handlers) >= 0.2 * len(lengths):
            return handlers
    return 1
