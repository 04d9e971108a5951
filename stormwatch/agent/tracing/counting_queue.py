"""Holds back the work of counting, so that it can be done in batches."""

from collections import deque
from collections.abc import Callable
from threading import RLock
from typing import Any, TypeVar, TypeVarTuple

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")
_BATCH = 64


class CountingQueue:
    """The spans and attempts that have ended and have not been counted yet, in the order they ended.

    An app's own work pushes our code out of the CPU's caches, so counting one request at a time costs much more
    than counting many in a row. `benchmarks/processor.py` measures that case.
    """

    def __init__(self, lock: RLock, log_fault: Callable[[str], None], after_counting: Callable[[], None]) -> None:
        self._lock = lock
        self._log_fault = log_fault
        self._after_counting = after_counting
        self._waiting: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._is_counting = False

    def add(self, count: Callable[[*Arguments], object], *arguments: *Arguments) -> None:
        """Have `count` called later, with the lock held, on any thread. The caller need not hold the lock."""
        self._waiting.append((count, arguments))
        if len(self._waiting) >= _BATCH:
            with self._lock:
                self.catch_up()
                self._after_counting()

    def run(self, count: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """Call `count` now and on this thread, after all that is waiting. The caller need not hold the lock."""
        with self._lock:
            self.catch_up()
            result = count(*arguments)
            self._after_counting()
            return result

    def catch_up(self) -> None:
        """Count all that is waiting. Hold the lock."""
        if self._is_counting:  # The garbage collector has ended a span in the middle of a batch.
            return
        self._is_counting = True
        try:
            for _ in range(len(self._waiting)):  # Other threads keep adding, and this one has the app's work to do.
                count, arguments = self._waiting.popleft()
                try:
                    count(*arguments)
                except Exception:
                    self._log_fault("the counting")
        finally:
            self._is_counting = False
