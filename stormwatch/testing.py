"""Helpers for an app's own tests. They need no hub, and they affect the whole process while they are in use."""

import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic
from types import FrameType, ModuleType
from typing import Any, Literal

from stormwatch.agent.api import arguments
from stormwatch.agent.tracing.process_guard import process_guard, warn_of_unguarded
from stormwatch.core.keys import Edge
from stormwatch.core.policy import ANY, Scope
from stormwatch.guard.patches.patching import Function, PatchPoint, PatchSet
from stormwatch.guard.runtime import waits
from stormwatch.guard.runtime.adapter import ClientAdapter
from stormwatch.guard.runtime.answers import RecordedError, RecordedReply
from stormwatch.guard.runtime.limit_registry import limit_registry
from stormwatch.guard.runtime.request_guard import RequestGuard

__all__ = ["at_most_attempts", "no_waits", "reset"]

# A loop that passes the limit may go on for a while, so that the test can say how many attempts it makes in all.
_EXTRA_ATTEMPTS = 1000
_EXTRA_SECONDS = 2
_BODY = b'{"type": "error", "error": {"type": "stormwatch_testing", "message": "A test made this request fail."}}'


@contextmanager
def at_most_attempts(
    attempts: int, *, target: str = ANY, model: str = ANY, failure: int | Literal["timeout"] = 503
) -> Iterator[None]:
    """Make a dependency fail, and assert that the `with` block tries it at least once and at most this often.

        with at_most_attempts(3, target="api.openai.com"), pytest.raises(openai.APIError):
            answer("Why?")

    Requests to it are answered in the process and never sent. The test sees the worst case: waits are off, budgets are
    full and breakers stay closed.

    Args:
        attempts: The most attempts that all the retrying layers together may make.
        target: A host, `host:port` or URL. By default every request fails.
        model: Only requests for this model fail.
        failure: The status of each reply, or `timeout`.
    """
    scope = Scope(target=arguments.target_name(target), model=arguments.model_name(model))
    if failure != "timeout" and not (isinstance(failure, int) and 400 <= failure <= 599):
        raise ValueError(f"failure must be a status from 400 to 599, or 'timeout', not {failure!r}")
    outage = _Outage(scope, failure, arguments.count("attempts", attempts))
    process_guard.current()
    before = RequestGuard.outage, limit_registry.unlimited, limit_registry.states
    RequestGuard.outage, limit_registry.unlimited, limit_registry.states = outage.answer, True, {}
    tracer = sys.gettrace()
    try:
        with no_waits():
            yield
    except BaseException as error:
        if outage.stopped or (outage.made and isinstance(error, Exception)):
            outage.check()
        raise
    finally:
        RequestGuard.outage, limit_registry.unlimited, limit_registry.states = before
        if outage.stopped:
            sys.settrace(tracer)
    outage.check()


@contextmanager
def no_waits() -> Iterator[None]:
    """Switch off the waits between retries in stormwatch, tenacity, stamina, backoff, urllib3 and the LLM SDKs."""
    patches = PatchSet(warn_of_unguarded)
    before, waits.off = waits.off, True
    try:
        patches.when_imported("tenacity", _tenacity_waits)
        patches.when_imported("backoff._sync", _backoff_waits)
        patches.when_imported("backoff._async", _backoff_waits)
        patches.when_imported("urllib3", lambda module: [PatchPoint(module.Retry, "sleep", ("self",), _skip)])
        patches.when_imported("openai._base_client", _sdk_waits)
        patches.when_imported("anthropic._base_client", _sdk_waits)
        yield
    finally:
        patches.undo()
        waits.off = before


def reset() -> None:
    """Forget every budget and breaker, so that one test's failures do not refuse the next test's calls."""
    limit_registry.reset()


class _EndlessLoop(BaseException):
    """Breaks out of a retry loop that never gives up. It is not an `Exception`, which the loop would retry."""


class _FailingReply(RecordedReply):
    """A failure that a test makes up. Unlike a refusal, it has no header that tells the client to stop retrying."""

    def refusal_headers(self) -> list[tuple[str, str]]:
        return [*self.headers, ("content-length", str(len(self.body)))]


class _Outage:
    """A made-up outage, which fails every request in its scope and counts them."""

    def __init__(self, scope: Scope, failure: int | str, limit: int) -> None:
        self.made = 0
        self.stopped = False
        self._limit_reached_at = monotonic()
        self._stopped_frames: list[FrameType] = []
        self._scope = scope
        self._failure = failure
        self._limit = limit
        self._other_targets: set[str] = set()
        self._lock = threading.Lock()

    def answer(self, client: ClientAdapter, request: Any, edge: Edge) -> Any:
        """The response or error to give for a request, or None if the request is out of scope and may be sent."""
        with self._lock:
            if not self._scope.covers(edge):
                self._other_targets.add(f"{edge.target} {edge.model}".strip())
                return None
            self.made += 1
            if self.made <= self._limit:
                self._limit_reached_at = monotonic()
            elif self.made > self._limit + _EXTRA_ATTEMPTS or monotonic() > self._limit_reached_at + _EXTRA_SECONDS:
                return self._stop()
        if isinstance(self._failure, int):
            return client.rebuild(
                request, _FailingReply(self._failure, "", [("content-type", "application/json")], _BODY)
            )
        timeout = RecordedError(client.timeout(request), note="A test made this request time out.")
        return client.rebuild(request, timeout)

    def _stop(self) -> _EndlessLoop:
        """Make the error that ends the loop. A loop that has already swallowed one is ended from within."""
        frames = [info.frame for info in inspect.stack(0)]
        if loop := next((frame for frame in frames if frame in self._stopped_frames), None):
            _raise_at_next_line(loop)
        self.stopped, self._stopped_frames = True, frames
        return _EndlessLoop()

    def check(self) -> None:
        """Fail the test if no attempt was made, or too many were."""
        if not self.made:
            others = f" Requests went to: {', '.join(sorted(self._other_targets))}." if self._other_targets else ""
            raise AssertionError(f"no request was made to {self._scope.target}, so nothing was tested.{others}")
        if self.stopped:
            message = f"expected at most {self._limit} attempts, but they went on past {self.made - 1}"
            raise AssertionError(message) from None
        if self.made > self._limit:
            raise AssertionError(f"expected at most {self._limit} attempts, but {self.made} were made")


def _raise_at_next_line(frame: FrameType) -> None:
    """Raise an error inside the body of a bare `except:`, which is the one place where it cannot catch it."""

    def trace(frame: FrameType, event: str, argument: object) -> Any:
        if event == "line":
            raise _EndlessLoop
        return trace

    frame.f_trace = trace
    sys.settrace(sys.gettrace() or (lambda *_: None))


def _skip(original: Function) -> Function:
    """Replace a function with one that does nothing."""
    return lambda *args, **kwargs: None


def _tenacity_waits(tenacity: ModuleType) -> list[PatchPoint]:
    def wrap(original: Function) -> Function:
        def at_once(self: Any, retry_state: Any) -> Any:
            retry_state.upcoming_sleep = 0
            return original(self, retry_state)

        return at_once

    return [PatchPoint(tenacity.BaseRetrying, "_post_stop_check_actions", ("self", "retry_state"), wrap)]


def _backoff_waits(module: ModuleType) -> list[PatchPoint]:
    # The original still runs, since a generator of waits that runs out ends the loop.
    return [PatchPoint(module, "_next_wait", ("wait",), lambda original: lambda *args: 0 * original(*args))]


def _sdk_waits(base_client: ModuleType) -> list[PatchPoint]:
    async def not_at_all(*args: Any, **kwargs: Any) -> None:
        await waits.sleep_async(0)

    return [
        PatchPoint(base_client.SyncAPIClient, "_sleep_for_retry", ("self",), _skip),
        PatchPoint(base_client.AsyncAPIClient, "_sleep_for_retry", ("self",), lambda original: not_at_all),
    ]
