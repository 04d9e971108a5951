"""Tracks the hub's own health: what it has read, what it has refused, and whether it can save."""

import logging
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stormwatch.core.counts import Source
from stormwatch.hub.store.database import StoreError

logger = logging.getLogger("stormwatch.hub")

_TROUBLE_LOGGED_EVERY = 60
_TROUBLE_SHOWN_FOR = 15
_LIMIT_SHOWN_FOR = 600
_STORE_TROUBLES = ("store_failures", "store_delays")

HUB = "hub"
LIMITED_PLACES = {
    HUB: "The hub",
    Source.AGENT: "An agent",
    Source.OTLP: "The reader of OTLP spans",
    Source.PROXY: "A stormwatch proxy",
    Source.COUNTERS: "The reader of a proxy's counters",
    Source.LOG: "The reader of a log",
}


class HubHealth:
    """Counters of the hub's own work, and warnings for the UI and the log.

    A *trouble* is an overload or a database fault, and is shown for 15 seconds after it last happened. A *limit* is a
    cap on names or a token's scope that has been reached, and is shown for 10 minutes.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._troubles: dict[str, tuple[float, str]] = {}
        self._limits: dict[str, tuple[float, str]] = {}
        self._logged_at: dict[str, float] = {}

    def __getitem__(self, name: str) -> int:
        return self._counts[name]

    def count(self, **amounts: int) -> None:
        with self._lock:
            self._counts.update(amounts)

    def shed(self) -> None:
        """Record that input was refused because the hub is overloaded."""
        self._trouble("shed", "The hub is overloaded and is turning input away, so figures may be late or low.")

    def connections_full(self, limit: int) -> None:
        self._trouble("shed", f"The hub is at its limit of {limit:,} connections, so it is closing idle ones.")

    def store_failed(self, error: StoreError) -> None:
        self._trouble("store_failures", f"{error} Nothing is being saved, and no switch can be changed.")

    def store_slow(self) -> None:
        self._trouble(
            "store_delays",
            "The database is not taking writes: another process holds its lock, or its disk is slow. "
            "Storms are still detected and paged, but a change to a switch may be refused.",
        )

    @property
    def cannot_save(self) -> bool:
        """Whether the database has failed or been slow in the last few seconds."""
        return not self._recent(self._troubles, _TROUBLE_SHOWN_FOR).keys().isdisjoint(_STORE_TROUBLES)

    def limit_reached(self, where: str, service: str, names: int) -> None:
        """Record that some names did not fit within a limit.

        `where` is a key of LIMITED_PLACES, and `service` is the service that had the most of those names.
        """
        self.count(**{f"limited_in_{where}": names})
        self._limit(
            where,
            f"{LIMITED_PLACES[where]} has reached a limit on names, most recently for the service {service!r}. "
            "Busy and failing names take the places of idle ones, and the rest are counted under `other`.",
        )

    def out_of_scope(self, token_name: str, refusal: str) -> None:
        """Record that a token sent data for a service outside its scope."""
        self._limit(f"scope of {token_name}", refusal)

    def metrics_full(self, limit: int) -> None:
        self._limit("metrics", f"/metrics has reached its limit of {limit:,} edges, so it omits the least busy.")

    def limits(self) -> list[str]:
        return list(self._recent(self._limits, _LIMIT_SHOWN_FOR).values())

    def troubles(self) -> list[str]:
        return list(self._recent(self._troubles, _TROUBLE_SHOWN_FOR).values())

    @contextmanager
    def storing(self) -> Iterator[None]:
        """Record a StoreError from the block instead of raising it. Use this for work that the hub can do without."""
        try:
            yield
        except StoreError as error:
            self.store_failed(error)

    def _recent(self, warnings: dict[str, tuple[float, str]], seconds: float) -> dict[str, str]:
        return {name: text for name, (at, text) in list(warnings.items()) if abs(self._clock() - at) < seconds}

    def _limit(self, name: str, text: str) -> None:
        self._limits[name] = self._clock(), text
        self._log(name, logging.WARNING, text, _LIMIT_SHOWN_FOR)

    def _trouble(self, name: str, text: str) -> None:
        self.count(**{name: 1})
        self._troubles[name] = self._clock(), text
        self._log(name, logging.ERROR, text, _TROUBLE_LOGGED_EVERY)

    def _log(self, name: str, level: int, text: str, every: float) -> None:
        """Log a warning at most once in `every` seconds."""
        now = self._clock()
        if abs(now - self._logged_at.get(name, -math.inf)) >= every:
            self._logged_at[name] = now
            logger.log(level, "%s", text)
