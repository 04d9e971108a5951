"""Decides from one edge's readings of one quota whether it is running low. *Headroom* is the share that is left."""

import math
from itertools import pairwise
from typing import NamedTuple

from stormwatch.core.semantics.quotas import QuotaReading

STALE_SECONDS = 60
"""A reading older than this is not shown, because most quotas are for one minute. A warning lasts this long too."""

LOW, LOW_SECONDS = 0.2, 10
"""A quota is running low once its headroom has stayed under LOW for LOW_SECONDS."""

FALLING_BELOW, RUNS_OUT_WITHIN = 0.45, 120
"""It is also running low if its headroom is under FALLING_BELOW, and falls steadily enough to run out this soon.

A quota of twice the peak demand always has half left, so neither test can hold for it.
"""

_MARKS, _MARK_SECONDS = 4, 3  # A fall is steady if it shows between each of these readings, so one burst is not.


class _Mark(NamedTuple):
    """One of the recent readings that a fall is measured between."""

    second: int
    headroom: float
    reset: float | None


class QuotaSeries:
    """The latest reading of one quota on one edge, and as much of the past as the warning needs."""

    __slots__ = ("_low_since", "_marks", "_use", "at", "low_at", "lowest", "reading")

    def __init__(self, second: int, reading: QuotaReading) -> None:
        self.at, self.reading = second, reading
        self.low_at = -math.inf  # The latest second in which it was running low.
        self.lowest = 1.0  # The least headroom since the warning began.
        self._low_since: int | None = None
        self._marks: tuple[_Mark, ...] = ()
        self._use = 0.0
        self.add(second, reading)

    @property
    def headroom(self) -> float:
        return self.reading.remaining / self.reading.limit

    def is_current(self, now: float) -> bool:
        return abs(now - self.at) <= STALE_SECONDS

    def is_low(self, now: float) -> bool:
        return abs(now - self.low_at) <= STALE_SECONDS

    def use(self, now: float) -> float:
        """The edge's recent replies under this quota. Older ones count for less."""
        return self._use * math.exp(-max(now - self.at, 0) / STALE_SECONDS)

    def add(self, second: int, reading: QuotaReading) -> None:
        self._use = self.use(second) + reading.replies
        if second < self.at or (second == self.at and reading.remaining > self.reading.remaining):
            return
        if second - self.at > max(STALE_SECONDS, self.reading.reset or 0):  # The quota may have been whole since.
            self._low_since, self._marks = None, ()
        self.at, self.reading = second, reading
        headroom = self.headroom
        if not self._marks or second - self._marks[-1].second >= _MARK_SECONDS:
            self._marks = (*self._marks[1 - _MARKS :], _Mark(second, headroom, reading.reset))
        if headroom >= LOW:
            self._low_since = None
        elif self._low_since is None:
            self._low_since = second
        stays_low = self._low_since is not None and second - self._low_since >= LOW_SECONDS
        if stays_low or (headroom < FALLING_BELOW and self._is_running_out()):
            self.lowest = min(headroom, self.lowest if self.is_low(second) else 1)
            self.low_at = second

    def _is_running_out(self) -> bool:
        """Whether even the slowest of its recent falls would use it up soon, and before it is whole again."""
        marks, reset = self._marks, self.reading.reset
        if len(marks) < _MARKS or reset is None:
            return False
        fall = min((old.headroom - new.headroom) / (new.second - old.second) for old, new in pairwise(marks))
        # A quota that refills steadily puts its reset off for as long as it is used, so that reset will not come.
        counts_down = reset < (marks[0].reset or 0)
        return self.headroom < fall * min(reset if counts_down else math.inf, RUNS_OUT_WITHIN)
