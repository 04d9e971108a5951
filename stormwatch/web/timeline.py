"""Keeps the few sums that charts draw, for each edge and each service, in blocks of one minute."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from stormwatch.core import sums
from stormwatch.core.counts import Row
from stormwatch.core.keys import Edge, Fanout, Service

STEP = 2
REFUSED = (sums.REFUSED_RETRIES, sums.MARKED, sums.REFUSED_CALLS)
_SLOTS = 60 // STEP
_STEPS = (STEP, 4, 10, 20, 60, 120, 300, 600, 1800, 3600)
_MOST_POINTS = 320
_CHARTED = {
    *(sums.ATTEMPTS, sums.RETRIES, sums.FAILURES, sums.HTTP_429, sums.BREAKER_OPENS),
    *REFUSED,
    *(sums.INBOUND, sums.INBOUND_ERRORS, sums.CLIENT_RETRIES),
}

Key = Edge | Service


class TimelineBlock(NamedTuple):
    """One minute of sums for one edge or service. Blocks can be added, so a late row just makes another block."""

    key: Key
    minute: int
    sums: Mapping[str, Sequence[float]]


class Timeline:
    """The blocks that are held in memory, by edge or service and by minute."""

    def __init__(self) -> None:
        self._blocks: defaultdict[Key, dict[int, dict[str, array[float]]]] = defaultdict(dict)

    def add(self, rows: Iterable[Row]) -> None:
        for second, _, key, counters in rows:
            if isinstance(key, Fanout):
                continue
            minutes, counted = self._blocks[key if isinstance(key, Edge) else key.owner], counters.sums
            spread = counters.spread or (1,)
            minute, into = divmod(second + 1 - len(spread), 60)
            whole, fitting = sum(spread), 60 - into
            _add_to_block(minutes.setdefault(minute, {}), counted, into, spread[:fitting], whole)
            if len(spread) > fitting:
                _add_to_block(minutes.setdefault(minute + 1, {}), counted, 0, spread[fitting:], whole)

    def blocks(self, *keys: Key) -> Iterator[TimelineBlock]:
        for key in keys:
            for minute, block in self._blocks.get(key, {}).items():
                yield TimelineBlock(key, minute, {name: slots[:] for name, slots in block.items()})

    def forget(self, keys: Iterable[object]) -> None:
        for key in self._blocks.keys() & keys:
            del self._blocks[key]

    def take_before(self, minute: int) -> list[TimelineBlock]:
        """Remove and return the blocks that are older than `minute`."""
        taken = []
        for key, minutes in list(self._blocks.items()):
            taken += [TimelineBlock(key, old, minutes.pop(old)) for old in list(minutes) if old < minute]
            if not minutes:
                del self._blocks[key]
        return taken


class ChartPoints:
    """The blocks of an edge and its service between two times, as evenly spaced points."""

    def __init__(self, blocks: Iterable[TimelineBlock], start: int, end: int) -> None:
        blocks = [block for block in blocks if start // 60 <= block.minute <= end // 60]
        counted = [second for block in blocks for second in _first_and_last_seconds(block)]
        self._first = min(counted, default=start)
        start = max(start, self._first)
        self.step = next((step for step in _STEPS if (end - start) / step <= _MOST_POINTS), 6 * 3600)
        self._end = end - end % STEP
        # If the counts stop before the end, as when a source is late or a file ends, their last slot may be partial.
        self._complete_until = min(max(counted, default=end), self._end)
        self.seconds = range(start - start % self.step, max(self._end, start + 1), self.step)
        self._sums: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        self._partial: dict[str, float] = defaultdict(float)
        for block in blocks:
            for name, slots in block.sums.items():
                for slot, amount in enumerate(slots):
                    if (second := block.minute * 60 + slot * STEP) < self._end:
                        self._sums[name][second - second % self.step] += amount
                        self._partial[name] += amount if second >= self._complete_until else 0

    @property
    def is_empty(self) -> bool:
        return not self._sums

    def has(self, name: str) -> bool:
        return name in self._sums

    def total(self, *names: str) -> float:
        return sum(amount or 0 for amount in self.counts(*names))

    def counts(self, *names: str) -> list[float | None]:
        """Return the sum of the named counts at each point. It is None where nothing was counted, which is not calm."""
        series = [self._sums[name] for name in names if self.has(name)]
        found = ([each[second] for each in series if second in each] for second in self.seconds)
        return [sum(amounts) if amounts else None for amounts in found]

    def rates(self, *names: str) -> list[float | None]:
        """Return the named counts for each second. Only complete slots are used, or the line's ends would droop."""
        rates: list[float | None] = []
        for second, count in zip(self.seconds, self.counts(*names), strict=True):
            span = min(second + self.step, self._complete_until) - max(second, self._first)
            is_last = second + self.step > self._complete_until
            partial = sum(self._partial[name] for name in names) if is_last else 0
            if count and span <= 0 and rates and count / self.step >= (rates[-1] or 0):
                span, partial = self.step, 0  # The last slot holds as much as the one before, so it is complete.
            rates.append(None if count is None or span <= 0 else (count - partial) / span)
        return rates


def _add_to_block(
    block: dict[str, "array[float]"], counted: Mapping[str, float], first: int, parts: Sequence[int], whole: int
) -> None:
    """Add to each second from `first` on its part of the charted sums."""
    for name, amount in counted.items():
        if name in _CHARTED:
            if name not in block:
                block[name] = array("f", [0]) * _SLOTS
            if amount:
                slots = block[name]
                for second, part in enumerate(parts, first):
                    slots[second // STEP] += amount * part / whole


def _first_and_last_seconds(block: TimelineBlock) -> list[int]:
    """Return the seconds at which a block's first and last slots with any count begin."""
    slots = [slot for amounts in block.sums.values() for slot, amount in enumerate(amounts) if amount] or [0]
    return [block.minute * 60 + STEP * slot for slot in (min(slots), max(slots))]
