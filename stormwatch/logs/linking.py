"""Links the attempts of one call, in logs that give each attempt a line and each call a key."""

import re
from collections.abc import Iterable
from typing import Any

import polars as pl

from stormwatch.core.semantics.outcomes import FAILED_STATUS_PATTERN
from stormwatch.core.semantics.retries import retry_after_seconds
from stormwatch.logs.events import NO_REPLY, Memory, bounded, column

_FAILED = f"^(?:{FAILED_STATUS_PATTERN}|{NO_REPLY})$"
_LINKED_WITHIN_MS = 900_000
_EARLY = 0.9  # A retry is early if it waited for less than this share of what was asked.


def linked(events: pl.DataFrame, memory: Memory) -> pl.DataFrame:
    """Match each attempt that has a `call_key` with the failed attempt before it that has the same key.

    That shows whether a retry came sooner than Retry-After asked. If the log does not number its attempts, it also
    shows which ones are retries. A request that arrives with the key of a failed one is its caller's retry.
    """
    if "call_key" not in events or not events["call_key"].count():
        return events
    # Only the calls in which something failed need the loop in `_links`.
    failed = events.filter(pl.col("statuses").str.contains(_FAILED))["call_key"].drop_nulls().to_list()
    lines = events.filter(pl.col("call_key").is_in([*failed, *memory.get("failed_attempts", ())]))
    links = pl.DataFrame(
        _links(lines, memory),
        {"n": pl.Int64, "nth": pl.Int32, "asked": pl.Float64, "previous": pl.Int64},
        orient="row",
    )
    events = events.join(links.drop("previous").rename({"nth": "linked"}), on="n", how="left", maintain_order="left")
    declared = pl.when(pl.col("target").is_null()).then("linked")
    events = events.with_columns(retry_header=pl.max_horizontal(column(events, "retry_header"), declared))
    if "unnumbered" not in events:
        return events
    # With no attempt count and no sign of an upstream log, only a repeat shows that each attempt has a line.
    found = lines.join(links, on="n", how="semi")["unnumbered"].any()
    if not (found or memory.get("line_per_attempt")):
        return events
    memory["line_per_attempt"] = True
    nth = pl.col("linked").fill_null(0)
    # The last attempt stands for the request, since it has the status that the caller got. But a request whose first
    # attempt was in an earlier batch has been counted already.
    begun_earlier = lines.join(links.filter(pl.col("previous").is_null()), on="n", how="semi")["call_key"]
    counted = pl.col("n").is_in(links["previous"].implode()) | pl.col("call_key").is_in(begun_earlier.implode())
    values = {
        "calls": (nth == 0).cast(pl.Int32),
        "retries": (nth > 0).cast(pl.Int32),
        "ordinal": nth,
        "inbound": pl.col("inbound") & ~counted,
        "opaque": pl.lit(False),
        "edge_blind": pl.lit(None, pl.String),
    }
    return events.with_columns(
        pl.when("unnumbered").then(value).otherwise(column(events, name)).alias(name) for name, value in values.items()
    )


def may_be_linked(events: pl.DataFrame, memories: Iterable[Memory]) -> pl.Expr:
    """Return whether each line is a failure that `linked` would remember, or follows one in any of these memories."""
    if "call_key" not in events:
        return pl.lit(False)
    key, failed = pl.col("call_key"), [key for memory in memories for key in memory.get("failed_attempts", ())]
    return key.is_not_null() & (pl.col("statuses").str.contains(_FAILED) | key.is_in(failed))


def _links(lines: pl.DataFrame, memory: Memory) -> list[tuple[int, int, float | None, int | None]]:
    """Return a row for each retry: its line, its number, the wait that it cut short, and the line that it retries."""
    # For each key, the time of its last attempt if that failed, which retry it was, and the wait that it asked for.
    failures = bounded(memory, "failed_attempts")
    line_of: dict[str, int] = {}
    links = []
    names = ("n", "call_key", "at", "seconds", "statuses", "may_be_retry", "retry_after")
    may_be_retry = column(lines, "unnumbered") | (pl.col("calls") == 0) | pl.col("target").is_null()
    lines = lines.with_columns(may_be_retry=may_be_retry)
    for number, key, at, seconds, status, may_retry, wait in lines.select(
        column(lines, name) for name in names
    ).iter_rows():
        nth, failure = 0, failures.pop(key, None)
        if failure and 0 <= at - failure[0] <= _LINKED_WITHIN_MS and may_retry:
            nth = failure[1] + 1
            links.append((number, nth, _ignored_wait(failure, at, seconds or 0), line_of.get(key)))
        if re.match(_FAILED, status or ""):
            failures.put(key, [at, nth, _asked(wait, at)])
            line_of[key] = number
    return links


def _asked(wait: str | None, at: int) -> float | None:
    return retry_after_seconds(lambda name: wait if name == "retry-after" else "", at / 1000) if wait else None


def _ignored_wait(failure: list[Any], at: int, seconds: float) -> float | None:
    """Return the wait that a failure asked for, if the retry that ended at `at` certainly began sooner."""
    failed_at, _, asked = failure
    rounding = 0 if at % 1000 or failed_at % 1000 else 1
    return asked if asked and (at - failed_at) / 1000 - seconds + rounding < _EARLY * asked else None
