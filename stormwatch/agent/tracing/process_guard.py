"""Holds the process's one guard. Without `install()`, that is a guard with no hub, for the app's own limits."""

import os
import threading
import time

from opentelemetry import context

from stormwatch.agent.api.breakers import report_edge_breaker
from stormwatch.agent.tracing.reporter import Reporter, log_fault, logger
from stormwatch.core import forks
from stormwatch.core.attempts import Attempt
from stormwatch.core.keys import Edge, Service
from stormwatch.core.policy import Level, Mode
from stormwatch.core.semantics.edges import model_in_url
from stormwatch.guard.patches.libraries import patch_libraries
from stormwatch.guard.patches.patching import PatchSet
from stormwatch.guard.runtime.failure_cache import FailureCache
from stormwatch.guard.runtime.outgoing import OutgoingRequest
from stormwatch.guard.runtime.request_guard import RequestGuard
from stormwatch.guard.runtime.telemetry import RequestContext

_UNNAMED = Service("", "", "")


def may_be_telemetry(request: OutgoingRequest) -> bool:
    """Whether a request that is made with instrumentation suppressed may be an exporter's.

    Logfire and others suppress instrumentation around an app's LLM calls too, so a request that names a model is the
    app's.
    """
    return not (request.model or model_in_url(request.url))


class _StandaloneTelemetry:
    """The `GuardTelemetry` of a guard that runs without `install()`.

    Attempts are left to be counted from their spans. Refusals make no span, so they go to the hub of any span processor
    that is running.
    """

    counts_attempts = False
    breaker_changed = staticmethod(report_edge_breaker)
    log_fault = staticmethod(log_fault)

    def service(self) -> Service:
        return next((reporter.service for reporter in Reporter.running()), _UNNAMED)

    def context_of(self, request: OutgoingRequest) -> RequestContext | None:
        if context.get_value(context._SUPPRESS_INSTRUMENTATION_KEY) and may_be_telemetry(request):
            return None
        return RequestContext(self.service(), None, "" if request.model else model_in_url(request.url), 0)

    def count_start(self, edge: Edge) -> None:
        pass

    def note_reply(self, edge: Edge, headers: object, credential: str | bytes) -> None:
        pass

    def count_billing(self, edge: Edge, names: tuple[str, ...]) -> None:
        pass

    def count_attempt(self, cache: FailureCache, attempt: Attempt, context: RequestContext) -> None:
        pass

    def count_refusal(self, edge: Edge, name: str) -> None:
        for reporter in Reporter.running():
            with reporter.lock:
                reporter.counts.at(int(time.time()), edge).add(name)


class ProcessGuard:
    """Holds the guard that is in force, and creates a standalone one if the retry API is used without `install()`."""

    def __init__(self) -> None:
        self._request_guard: RequestGuard | None = None
        self._own_patches: PatchSet | None = None
        self._lock = threading.RLock()

    def after_fork(self) -> None:
        self._lock = threading.RLock()  # Another thread of the parent may have held it.
        if self._request_guard:
            self._request_guard.after_fork()

    def current(self) -> RequestGuard:
        """The guard in force. If there is none, this creates one and patches the client libraries."""
        return self._request_guard or self._create()

    def replace(self, guard: RequestGuard | None) -> None:
        """Put another guard in force, or none. Call this before patching libraries for the new guard."""
        with self._lock:
            if self._request_guard and self._own_patches:
                self._request_guard.closed = True
                self._own_patches.undo()
            self._request_guard, self._own_patches = guard, None

    def _create(self) -> RequestGuard:
        with self._lock:
            if self._request_guard is None:
                mode = os.environ.get("STORMWATCH_MODE", "").strip().lower() or Mode.ENFORCE
                guard = RequestGuard(_StandaloneTelemetry(), enforce=mode == Mode.ENFORCE, highest=Level.SHED)
                self._own_patches = patch_libraries(guard, warn_of_unguarded)
                self._request_guard = guard
            return self._request_guard


def warn_of_unguarded(library: str, error: Exception) -> None:
    logger.warning("stormwatch: this version of %s is not guarded, since it has changed: %r", library, error)


process_guard = ProcessGuard()
forks.after_fork(process_guard.after_fork)
