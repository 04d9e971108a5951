"""Counts per second. Every source is reduced to these, and the detector reads nothing else."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from stormwatch.core import sums
from stormwatch.core.keys import SeriesKey
from stormwatch.core.name_limiter import Admission, NameLimiter
from stormwatch.core.quota_sampler import QuotaSampler
from stormwatch.core.semantics.quotas import QuotaReading, merge_readings

MAX_EXAMPLES = 3
MAX_SPREAD = 10


class Source(StrEnum):
    """The kinds of source, with the most trusted first. Rows are added together only within one kind."""

    AGENT = "agent"
    OTLP = "otlp"
    OTLP_SEPARATE = "otlp-separate"  # Spans of processes that are known to run no agent. These add to the agent's.
    PROXY = "proxy"  # `stormwatch proxy`. The app's own spans of these requests are left out, so this adds to the rest.
    COUNTERS = "counters"  # A proxy's own counters, which show the retries that its default log hides.
    LOG = "log"


@dataclass(slots=True)
class CounterSet:
    """Named sums (see `sums`), and a few examples: trace ids for an edge, or the hosts that callers asked for."""

    sums: dict[str, float] = field(default_factory=dict)
    examples: list[str] = field(default_factory=list)
    quotas: tuple[QuotaReading, ...] = ()  # What an edge's replies said about its quotas.
    # If the sums cover several calm seconds, this is the traffic in each, ending with the row's own second. Every sum
    # is shared out over those seconds in the same proportions. Adding counters together ignores it.
    spread: Sequence[int] = ()

    def add(self, name: str, amount: float = 1) -> None:
        self.sums[name] = self.sums.get(name, 0) + amount

    def add_all(self, sums: Mapping[str, float]) -> None:
        own = self.sums
        for name, amount in sums.items():
            own[name] = own.get(name, 0) + amount

    def note(self, example: str) -> None:
        """Keep an example, if there is room for it."""
        if len(self.examples) < MAX_EXAMPLES and example and example not in self.examples:
            self.examples.append(example)

    def merge(self, other: "CounterSet") -> None:
        self.add_all(other.sums)
        for example in other.examples:
            self.note(example)
        if other.quotas:
            self.quotas = merge_readings(self.quotas, other.quotas)

    def first_second(self, last: int) -> int:
        """The first second that these counters cover, given their row's own."""
        return last + 1 - (len(self.spread) or 1)

    def __getitem__(self, name: str) -> float:
        """The sum, or zero if it is missing. Use `sums.get` where unknown must not be read as zero."""
        return self.sums.get(name, 0)


class Row(NamedTuple):
    """The counts of one edge, route or fan-out in one second, from one kind of source."""

    second: int
    source: Source
    key: SeriesKey
    counters: CounterSet


def total(counter_sets: Iterable[CounterSet]) -> CounterSet:
    result = CounterSet()
    for counters in counter_sets:
        result.merge(counters)
    return result


def by_second(row: Row) -> list[Row]:
    """Split a row that has a spread into one row for each second with traffic. Whole numbers stay whole."""
    counters = row.counters
    if not counters.spread:
        return [row]
    rows, whole = [], sum(counters.spread)
    for second, (before, after) in enumerate(
        pairwise([0, *accumulate(counters.spread)]), counters.first_second(row.second)
    ):
        if after > before:
            shares = {name: _share(amount, before, after, whole) for name, amount in counters.sums.items()}
            quotas = counters.quotas if after == whole else ()
            rows.append(Row(second, row.source, row.key, CounterSet(shares, counters.examples, quotas)))
    return rows


def _share(amount: float, before: int, after: int, whole: int) -> float:
    if isinstance(amount, int):
        return amount * after // whole - amount * before // whole
    return amount * (after - before) / whole


def admitted(rows: Sequence[Row], admission: Admission) -> list[Row]:
    """Give rows the names that the limiter chose. A row that met a limit is marked, so that the hub can report it."""
    result = list(rows)
    for place, row in enumerate(rows if admission.limited else ()):
        if row.key in admission.limited:
            counters = total([row.counters, CounterSet({sums.LIMITED_NAMES: 1})])
            counters.spread = row.counters.spread
            result[place] = row._replace(key=admission.renamed.get(row.key, row.key), counters=counters)
    return result


def within_limits(rows: Iterable[Row], limiter: NameLimiter) -> list[Row]:
    """Apply the limits on names to one sender's rows. Rows whose names get no place are merged under `other`."""
    result: list[Row] = []
    for second, group in groupby(sorted(rows, key=lambda row: row.second), key=lambda row: row.second):
        same_second = list(group)
        admission = limiter.admit(((row.key, row.counters.sums) for row in same_second), second)
        merged: dict[SeriesKey, Row] = {}
        for row in admitted(same_second, admission):
            if (first := merged.setdefault(row.key, row)) is not row:
                first.counters.merge(row.counters)
        result += merged.values()
    return result


class CountsBuffer:
    """Gathers counts from one kind of source until they are drained as rows. The caller does the locking."""

    def __init__(self, source: Source, limiter: NameLimiter | None = None) -> None:
        self.source = source
        self._limiter = limiter or NameLimiter()
        self._counter_sets: dict[tuple[int, SeriesKey], CounterSet] = {}
        self.quotas = QuotaSampler()

    def __len__(self) -> int:
        return len(self._counter_sets)

    def at(self, second: int, key: SeriesKey) -> CounterSet:
        """The counters of a key in a second. Their sums start at zero, so a hot path can write `sums[name] += 1`."""
        counters = self._counter_sets.get((second, key))
        if counters is None:
            counters = self._counter_sets.setdefault((second, key), CounterSet(defaultdict(int)))
        return counters

    def drain(self, but_for: int | None = None) -> list[Row]:
        """Take every row, or all but those of one second. Names are limited here, when their failures are known."""
        for second, edge, readings in self.quotas.take(but_for):
            self.at(second, edge).quotas = readings
        counter_sets = self._counter_sets
        self._counter_sets = {key: counters for key, counters in counter_sets.items() if key[0] == but_for}
        rows = [
            Row(second, self.source, series_key, CounterSet(dict(counters.sums), counters.examples, counters.quotas))
            for (second, series_key), counters in counter_sets.items()
            if second != but_for
        ]
        return within_limits(rows, self._limiter)
