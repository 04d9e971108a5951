"""Defines events: the rows of the one polars frame that every log format maps its lines to.

A column that is left out, or is null, is something that the format does not show.
"""

from collections.abc import Callable, Iterable
from typing import Any, Final

import polars as pl

from stormwatch.core.bounded import BoundedDict

_REMEMBERED = 2000

# Two entries of the column `statuses` are not HTTP statuses.
NO_REPLY: Final = "0"  # The connection failed or was dropped.
UNFINISHED: Final = "-"  # The caller left before the attempt ended.

COLUMNS: Final[dict[str, Any]] = {
    "n": pl.Int64,  # The line's number.
    "time": pl.String,  # The time as the log wrote it.
    "time_is_start": pl.Boolean,
    "began": pl.String,  # When the request began, if `time` is when it ended.
    "stamp": pl.String,  # The time that a wrapper, such as a container runtime, gave the line.
    "at": pl.Int64,  # When the event ended, in epoch milliseconds. `times.TimeParser` works it out.
    "seconds": pl.Float64,
    "service": pl.String,
    # These columns describe a request that the service received.
    "inbound": pl.Boolean,
    "status": pl.Int16,
    "method": pl.String,
    "path": pl.String,  # The path includes the query, so it is never saved or sent.
    "caller": pl.String,
    "forwarded_for": pl.String,
    "agent": pl.String,
    # Which retry the caller says that this request is, or 0 for a first attempt.
    "retry_header": pl.Int32,
    "called_host": pl.String,  # The host that Envoy passed the request to, whose own sidecar may have logged it too.
    "relays": pl.Boolean,  # The log names no upstream, so a 429 in `status` is the only sign of one.
    "of_worker": pl.Boolean,  # The log would show requests but has shown none, so their number is zero.
    "route_blind": pl.String,  # What the log cannot show about this route, as a key of `notes.REMEDIES`.
    # These columns describe attempts that the service made. `calls` is 1 for a whole call, 0 for a retry that has a
    # line of its own, and null if the log shows no calls.
    "target": pl.String,
    "model": pl.String,
    "calls": pl.Int32,
    "retries": pl.Int32,
    "ordinal": pl.Int32,  # For a retry on a line of its own, which retry of its call it is.
    "statuses": pl.String,  # The statuses of the last attempts, as many as are logged, separated by commas.
    "servers": pl.String,  # The address that each attempt went to, as nginx lists them.
    "latency": pl.Float64,  # The duration of the last attempt, in seconds.
    "opaque": pl.Boolean,  # The call may have had retries that the log does not show.
    "refused": pl.Boolean,  # The gateway stopped a further retry.
    # `failover` marks a call that replaces one to another edge, and `failed_over` marks the call that was replaced.
    "failover": pl.Boolean,
    "failed_over": pl.Boolean,
    # On a line that is a single attempt, `call_key` is a hash of what all the attempts of its call have in common, and
    # `unnumbered` says that only this can tell which attempt it is. `linking.py` reads them, and works out `asked`.
    "call_key": pl.String,
    "unnumbered": pl.Boolean,
    "retry_after": pl.String,  # The reply's Retry-After header.
    "asked": pl.Float64,  # The seconds that Retry-After asked this retry to wait, if it came sooner.
    # What the log cannot show about this edge, as a key of `notes.REMEDIES`.
    "edge_blind": pl.String,
    # These columns describe a change of state in one of the target's circuit breakers.
    "breaker": pl.String,
    "state": pl.String,  # A `BreakerState`, or "opened" where closings are never logged.
}

Event = dict[str, Any]
"""One row of the frame, for the formats that must be read line by line."""

Memory = dict[str, Any]
"""What the formats remember of one file between batches. The tailer's journal saves it, so never rename a key."""


def bounded(memory: Memory, key: str) -> BoundedDict[str, Any]:
    """Put a size limit on a dictionary in the memory. The journal gives it back as a plain one."""
    kept = BoundedDict[str, Any](_REMEMBERED)
    kept.update(memory.get(key, {}))
    memory[key] = kept
    return kept


def learn(memory: Memory, fact: str, lines: pl.DataFrame, shows: pl.Expr) -> bool:
    """Remember a fact about a file from the first line that `shows` it. Return whether it is known to hold.

    A reader of many files' lines puts a dictionary in the memory as `shown_by`, to be told which lines those were.
    """
    if not memory.get(fact) and (showing := lines.filter(shows)).height:
        memory[fact] = True
        memory.get("shown_by", {})[fact] = showing["n"]
    return bool(memory.get(fact))


def event_at(line: Event) -> Event:
    """Start an event that has this line's number, time and service."""
    return {name: line[name] for name in ("n", "at", "service")}


def stack(frames: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Join frames into one, in the order of their line numbers. A column that a frame lacks is filled with nulls."""
    filled = [frame for frame in frames if frame.height]
    if not filled:
        return pl.DataFrame(schema={"n": pl.Int64})
    rows = pl.concat(filled, how="diagonal_relaxed")
    return rows if rows["n"].is_sorted() else rows.sort("n", maintain_order=True)


def column(frame: pl.DataFrame, name: str) -> pl.Expr:
    """Return an expression for a column, or for nulls of the right type if the frame lacks it."""
    return pl.col(name) if name in frame else pl.lit(None, COLUMNS.get(name, pl.String)).alias(name)


def without(lines: pl.DataFrame, taken: pl.DataFrame) -> pl.DataFrame:
    """Return the rows of `lines` whose line numbers are not in `taken`, which must be a subset of them."""
    if lines.height in (0, taken.height):
        return lines.clear()
    return lines.filter(~pl.col("n").is_in(taken["n"].implode())) if taken.height else lines


def numbered(texts: pl.Series) -> pl.Series:
    """Return the same texts as an enum, which polars can group and compare as fast as numbers."""
    return texts.cast(pl.Enum(texts.drop_nulls().unique()))


def by_distinct(values: pl.Series, convert: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """Convert a column by converting each distinct text once, since most columns of a log hold few. Nulls stay null."""
    distinct = values.drop_nulls().unique()
    # The cast gives each row the index of its text in `distinct`, and `gather` fetches the result at that index.
    return convert(distinct).gather(values.cast(pl.Enum(distinct)).to_physical())
