"""Keeps a sender's calm rows for a few seconds and merges them, if a busy hub asks for that."""

import os
from collections.abc import Iterable, Sequence

from stormwatch.core import sums
from stormwatch.core.counts import MAX_SPREAD, Row, total
from stormwatch.core.semantics import delays
from stormwatch.core.semantics.calm import is_calm, traffic_of, trouble_of

# The detector needs to know the exact second of each of these, as it does for trouble.
_TIMED = (sums.FAILOVERS, sums.FAILED_OVER, sums.BEGUN, sums.REDELIVERIES, sums.BILLING_ERRORS, sums.LIMITED_NAMES)
_AMPLE_QUOTA = 0.5  # Merging keeps only a quota's lowest reading, so one that could be running low is left unmerged.


class CalmRowBuffer:
    """Decides when a sender's rows are sent.

    All rows go as soon as one of them is not calm. Otherwise they go once in each `interval`, which is the number of
    seconds that the hub asked for in its latest reply. It is None if the hub did not ask, and rows then go as they are.
    """

    def __init__(self, phase: int | None = None) -> None:
        """`phase` shifts the intervals. It is random by default, so that a fleet does not report all at once."""
        self.interval: int | None = None
        self._phase = os.urandom(1)[0] if phase is None else phase
        self._rows: list[Row] = []
        self._is_calm = True
        self._sent_at = 0

    def due(self, rows: Sequence[Row], now: float, *, can_send: bool = True) -> list[Row]:
        """Take the newest rows, and return those to send now.

        While nothing can be sent they are kept for longer, so that a hub which is overloaded gets a smaller backlog.
        """
        if not self.interval:
            return self.drain(rows, now)
        self._rows += rows
        self._is_calm = self._is_calm and all(is_calm(row.counters.sums) for row in rows)
        interval = min(self.interval, delays.CALM_INTERVAL) if can_send else MAX_SPREAD
        is_early = interval > 1 and (self._sent_at + self._phase) // interval == (int(now) + self._phase) // interval
        return [] if is_early and (self._is_calm or not can_send) else self.drain((), now)

    def drain(self, rows: Sequence[Row], now: float) -> list[Row]:
        """Take the newest rows, and return them with all that have been kept."""
        kept = [*self._rows, *rows]
        self._rows, self._is_calm, self._sent_at = [], True, int(now)
        return _merged(kept) if self.interval else kept


def _merged(rows: Sequence[Row]) -> list[Row]:
    """Merge each key's rows in which nothing went wrong into one row with a spread. The others stay as they are."""
    result: list[Row] = []
    alike: dict[object, list[Row]] = {}
    latest = max((row.second for row in rows), default=0)
    short_of_quota = {
        row.key for row in rows for each in row.counters.quotas if each.remaining < _AMPLE_QUOTA * each.limit
    }
    for row in rows:
        counted = row.counters.sums
        traffic, unlinked = traffic_of(counted), counted.get(sums.UNLINKED, 0)
        # A spread shares every sum out in step with the traffic, which must leave the unlinked attempts exact.
        is_plain = unlinked in (0, traffic) and not trouble_of(counted) and not any(map(counted.get, _TIMED))
        if traffic >= 1 and is_plain and row.key not in short_of_quota:
            alike.setdefault((row.source, row.key, bool(unlinked), (latest - row.second) // MAX_SPREAD), []).append(row)
        else:
            result.append(row)
    return result + [_with_spread(each) if len(each) > 1 else each[0] for each in alike.values()]


def _with_spread(rows: Iterable[Row]) -> Row:
    rows = sorted(rows, key=lambda row: row.second)
    first, last = rows[0], rows[-1]
    spread = [0] * (last.second + 1 - first.second)
    for row in rows:
        spread[row.second - first.second] += round(traffic_of(row.counters.sums))
    counters = total(row.counters for row in rows)
    counters.spread = spread
    return last._replace(counters=counters)
