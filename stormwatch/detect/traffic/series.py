"""Stores recent counts as one number for each second. Throughout the detector, a *span* is a `range` of seconds."""

from array import array
from collections.abc import Container, Sequence
from typing import Generic, TypeVar

HORIZON = 900
"""A series keeps this many seconds of history, unless its `keep` is raised."""

_SLACK = 100  # A column may grow this many seconds too long, so that it is trimmed only now and then.

Name = TypeVar("Name")


def _zeros(count: int) -> "array[float]":
    return array("f", bytes(4 * count))


class _Column:
    """The values of one count, for each second from `start` on."""

    __slots__ = ("start", "values")

    def __init__(self, start: int) -> None:
        self.start = start
        self.values = _zeros(0)

    def add(self, second: int, amount: float, keep: int) -> None:
        index = second - self.start
        missing = index - len(self.values)
        if missing >= keep:  # Everything that the column holds is too old to keep.
            self.start, self.values = second, array("f", [amount])
        elif missing >= 0:  # This second is later than any so far.
            if missing:
                self.values += _zeros(missing)
            self.values.append(amount)
            if index > keep + _SLACK:
                del self.values[:-keep]
                self.start = second + 1 - keep
        elif index >= 0:  # The column already has this second.
            self.values[index] += amount
        else:  # This second is earlier than any so far.
            self.values[:0] = _zeros(-index)
            self.values[0] = amount
            self.start = second

    def add_spread(self, second: int, amount: float, spread: Sequence[int], keep: int) -> None:
        whole, first = sum(spread), second + 1 - len(spread)
        amounts = spread if amount == whole else [amount * part / whole for part in spread]
        if first - self.start == len(self.values) <= keep + _SLACK:
            self.values.extend(amounts)
        else:
            for each, part in enumerate(amounts, first):
                self.add(each, part, keep)

    def within(self, span: range) -> "array[float]":
        start, stop = span.start - self.start, span.stop - self.start
        return self.values[start if start > 0 else 0 : stop if stop > 0 else 0]


class TimeSeries(Generic[Name]):
    """Named columns of counts. A column exists only while it holds something, so a calm edge stores little."""

    __slots__ = ("_columns", "keep")

    def __init__(self) -> None:
        self._columns: dict[Name, _Column] = {}
        self.keep = HORIZON

    def __contains__(self, name: Name) -> bool:
        return name in self._columns

    def names(self) -> list[Name]:
        return list(self._columns)

    def add(self, name: Name, second: int, amount: float, spread: Sequence[int] = ()) -> None:
        """Add to one second. With the `spread` of a CounterSet, share the amount out over the seconds up to it."""
        if amount:
            column = self._columns.get(name)
            if column is None:
                column = self._columns[name] = _Column(second)
            if spread:
                column.add_spread(second, amount, spread, self.keep)
            # Nearly every count is for the very next second, so that case skips a method call.
            elif second - column.start == len(column.values) <= self.keep + _SLACK:
                column.values.append(amount)
            else:
                column.add(second, amount, self.keep)

    def total(self, name: Name, span: range) -> float:
        column = self._columns.get(name)
        return sum(column.within(span)) if column else 0.0

    def each_second(self, name: Name, span: range) -> Sequence[float]:
        """Return one value for each second of the span, with zero where nothing was counted."""
        column = self._columns.get(name)
        if column is None or not (values := column.within(span)):
            return [0.0] * len(span)
        before = max(column.start - span.start, 0)
        return [0.0] * before + values.tolist() + [0.0] * (len(span) - before - len(values))

    def forget(self, names: Container[Name]) -> None:
        self._columns = {name: column for name, column in self._columns.items() if name not in names}

    def forget_idle(self, now: int) -> None:
        """Drop the columns that have had no count for `keep` seconds."""
        second = now - self.keep
        self._columns = {
            name: column for name, column in self._columns.items() if column.start + len(column.values) > second
        }
