"""Lets all viewers share figures that take long to work out for a large fleet."""

import logging
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from stormwatch.core.bounded import BoundedDict

logger = logging.getLogger("stormwatch.hub")

EDGES_A_SECOND = 2000
"""A result is kept for one second for each this many edges that it covers. So one for fewer edges is never kept."""

_USABLE_FACTOR = 2  # While its successor is being worked out, a result may be shown up to this many times as long.
_MOST_RESULTS = 64
_T = TypeVar("_T")


@dataclass(slots=True)
class _Result:
    """The latest result of one piece of work, and when it was made."""

    value: Any = None
    at: float = 0
    is_asked_for: bool = False
    working: threading.Lock = field(default_factory=threading.Lock)


class SharedResults:
    """The latest result of each kind of slow work. A new one is worked out in the background, so no viewer waits."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._results: BoundedDict[Hashable, _Result] = BoundedDict(_MOST_RESULTS)
        self._thread = ThreadPoolExecutor(1, "stormwatch-views")

    def get(self, name: Hashable, edges: int, work: Callable[[], _T]) -> _T:
        """Return a recent result of `work`, which covers so many edges. Do not hold the monitor's lock."""
        if not (seconds := edges // EDGES_A_SECOND):
            return work()
        with self._lock:
            result = self._results.put(name, self._results.get(name) or _Result())
        if self._age(result) >= _USABLE_FACTOR * seconds:
            self._renew(result, seconds, work)
        elif self._age(result) >= seconds and not result.is_asked_for:
            result.is_asked_for = True
            self._thread.submit(self._renew_unseen, result, seconds, work)
        value: _T = result.value
        return value

    def _age(self, result: _Result) -> float:
        return abs(self._clock() - result.at)

    def _renew(self, result: _Result, seconds: int, work: Callable[[], object]) -> None:
        with result.working:
            if self._age(result) >= seconds:  # Another viewer may have just done this.
                result.value = work()
                result.at = self._clock()

    def _renew_unseen(self, result: _Result, seconds: int, work: Callable[[], object]) -> None:
        try:
            self._renew(result, seconds, work)
        except Exception:  # Nobody is waiting to see the error.
            logger.exception("The hub's background work failed.")
        finally:
            result.is_asked_for = False
