"""Runs the detector over recorded counts, second by second, as a hub would have."""

from collections.abc import Callable, Iterable
from itertools import groupby

from stormwatch.core.counts import Row, Source
from stormwatch.core.storms import Storm
from stormwatch.detect.costs.ledger import WasteLedger, configured_prices
from stormwatch.detect.detector import Detector
from stormwatch.detect.traffic.sources import SourceChooser
from stormwatch.detect.traffic.totals import TrafficTotals
from stormwatch.detect.tuning import Tuning

_SILENCE_JUDGED = 30  # Only this many seconds of a silence are judged, because nothing new can be found later.
_COSTS_EVERY = 30  # The ledger keeps only some minutes, so an open storm's cost cannot wait for its end.


class Replay:
    """Plays recorded rows through a detector, and collects their totals and storms."""

    def __init__(
        self, on_counted: Callable[[list[Row]], None] = lambda rows: None, tuning: Tuning | None = None
    ) -> None:
        self._on_counted = on_counted
        self.totals = TrafficTotals()
        self.detector = Detector(tuning)
        self.first_second: int | None = None
        self.last_second: int | None = None
        self._sources = SourceChooser()
        self._storms: dict[str, Storm] = {}
        self._waste = WasteLedger(configured_prices((tuning or Tuning()).price))
        self._costs_updated_at = 0

    def play(self, rows: Iterable[Row]) -> None:
        """Play rows that may be in any order. Rows older than those of an earlier call are treated as late."""
        ranks = list(Source)
        ordered = sorted(rows, key=lambda row: (row.second, ranks.index(row.source)))
        for second, same_second in groupby(ordered, key=lambda row: row.second):
            last = second - 1 if self.last_second is None else self.last_second
            for silent in range(last + 1, min(second, last + _SILENCE_JUDGED)):
                self._judge(silent)
            counted = self._sources.choose(same_second)
            self.totals.add(counted)
            self._waste.add(counted)
            self._on_counted(counted)
            self.detector.add(counted)
            self.first_second = second if self.first_second is None else min(second, self.first_second)
            if second > last:
                self._judge(second)
                self.last_second = second

    @property
    def storms(self) -> list[Storm]:
        """Every storm so far, whether it is open or has ended."""
        self._keep(self.detector.open_storms(), self.last_second or 0)
        return list(self._storms.values())

    def _judge(self, second: int) -> None:
        self._keep(self.detector.judge(second), second)
        if second - self._costs_updated_at >= _COSTS_EVERY:
            self._costs_updated_at = second
            self._keep(self.detector.open_storms(), second)

    def _keep(self, storms: list[Storm], now: int) -> None:
        for storm in storms:
            storm.cost = self._waste.cost_of(storm, self._storms.get(storm.id, storm).cost, now)
            self._storms[storm.id] = storm
