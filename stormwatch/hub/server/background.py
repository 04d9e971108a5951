"""Runs the hub's work on background threads, so that a locked database or a slow disk cannot delay a page."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from threading import Event, Lock, Thread

logger = logging.getLogger("stormwatch.hub")

WAIT_SECONDS = 0.25


class BackgroundJob:
    """One function that is run on request, on its own thread. Requests made during a run share the next run.

    A caller waits for a moment, so on a healthy disk the work is done when `run` returns.
    """

    def __init__(self, work: Callable[[], None], *, wait_seconds: float = WAIT_SECONDS) -> None:
        self._work = work
        self._wait_seconds = wait_seconds
        self._thread = ThreadPoolExecutor(1, "stormwatch-store")
        self._lock = Lock()
        self._latest: Future[None] | None = None
        self.started_at: float | None = None  # When the current run began. It is None between runs.

    def run(self) -> None:
        """Ask for a run, and wait briefly for it. The caller does not wait if the current run is already slow."""
        with self._lock:
            started_at = self.started_at
            if self._latest is None or self._latest.running() or self._latest.done():
                self._latest = self._thread.submit(self._run)
            latest = self._latest
        if started_at is None or time.monotonic() - started_at < self._wait_seconds:
            wait([latest], self._wait_seconds)
            if latest.done():
                latest.result()

    def finish(self) -> None:
        """Wait for every run that has been asked for."""
        if self._latest:
            wait([self._latest])

    def _run(self) -> None:
        self.started_at = time.monotonic()
        try:
            self._work()
        except Exception:
            # The caller may no longer be waiting to see the error.
            logger.exception("The hub's background work failed.")
            raise
        finally:
            self.started_at = None


@contextmanager
def running_threads(name: str, *jobs: Callable[[Event], None], grace: float | None = None) -> Iterator[Event]:
    """Run each job on its own thread during the block. A job must return once the event that it is given is set.

    The block is given the same event. When the block ends, this sets the event and waits for each thread, for at most
    `grace` seconds if that is given.
    """
    stop = Event()
    threads = [Thread(target=job, args=(stop,), name=name, daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    try:
        yield stop
    finally:
        stop.set()
        for thread in threads:
            thread.join(grace)
