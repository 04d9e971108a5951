"""Works out how long incidents lasted, for their resolves. That reads stored charts, so it is kept out of the tick."""

from collections.abc import Callable, Collection

from stormwatch.core.storms import Storm
from stormwatch.detect.report import storm_report
from stormwatch.hub.server.background import BackgroundJob
from stormwatch.hub.state.monitor import Monitor
from stormwatch.hub.store.database import StoreError
from stormwatch.web.course import course_of, lasted

_STORMS_MEASURED = 20
_LONGEST_WAIT = 10  # After this many seconds, a resolve goes out without the length.


class IncidentLengths:
    """The lengths of the incidents whose storms have ended, and whose pages are still open."""

    def __init__(self, monitor: Monitor, clock: Callable[[], float]) -> None:
        self._monitor = monitor
        self._clock = clock
        self._asked_at: dict[str, float] = {}  # The keys are the ids of storms.
        self._lengths: dict[str, int | None] = {}
        self.measuring = BackgroundJob(self._measure)

    def ask_for(self, storm_ids: Collection[str]) -> None:
        """Measure the incidents of these storms, which have ended, and forget any others."""
        self._asked_at = {storm_id: self._asked_at.get(storm_id, self._clock()) for storm_id in storm_ids}
        if not self._asked_at.keys() <= self._lengths.keys():
            self.measuring.run()

    def is_awaited(self, storm_id: str) -> bool:
        asked_at = self._asked_at.get(storm_id)
        return asked_at is not None and storm_id not in self._lengths and abs(self._clock() - asked_at) < _LONGEST_WAIT

    def of(self, storm: Storm) -> int | None:
        """How long a storm's incident lasted, as its post-mortem gives it, or None if that is not known."""
        return self._lengths.get(storm.id)

    def _measure(self) -> None:
        asked = self._asked_at
        self._lengths = {storm_id: length for storm_id, length in self._lengths.items() if storm_id in asked}
        for storm_id in asked.keys() - self._lengths.keys():
            try:
                self._lengths[storm_id] = self._length_of(storm) if (storm := self._monitor.storm(storm_id)) else None
            except StoreError:
                self._lengths[storm_id] = None

    def _length_of(self, storm: Storm) -> int | None:
        with self._monitor.lock:
            others = [each for each in self._monitor.storms.values() if each.incident_id == storm.incident_id]
        members = [storm, *(each for each in others if each.id != storm.id and not each.is_open)][:_STORMS_MEASURED]
        points_of, now = self._monitor.history.points, int(self._clock())
        return lasted([course_of(storm_report(each), points_of, now) for each in members])
