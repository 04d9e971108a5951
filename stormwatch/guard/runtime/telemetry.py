"""The interface through which the guard learns about the app's spans, and has its requests counted."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from stormwatch.core.attempts import Attempt
from stormwatch.core.breakers import BreakerState
from stormwatch.core.keys import Edge, Service
from stormwatch.guard.runtime.failure_cache import FailureCache
from stormwatch.guard.runtime.outgoing import OutgoingRequest


class RequestContext(NamedTuple):
    """What the spans around a request say about it."""

    service: Service
    root: FailureCache | None
    model: str  # This is used if the request's body names no model.
    trace_id: int
    sampled: bool = False  # Whether the sampler dropped the span, so that the inbound requests seen are only a sample.
    switch_checked: bool = False  # Whether a router or a queue has already checked the switches for this request.
    adjust_attempt: Callable[[Attempt], None] | None = None  # An integration may change it before it is counted.


class LimitTelemetry(Protocol):
    """Where refusals and the changes of breakers are counted."""

    def count_refusal(self, edge: Edge, name: str) -> None:
        """Add 1 to the sum of that name, such as `sums.REFUSED_RETRIES`."""

    def breaker_changed(self, edge: Edge, state: BreakerState) -> None: ...


class GuardTelemetry(LimitTelemetry, Protocol):
    """What the guard needs from the agent. The guard itself knows nothing of OpenTelemetry or of the hub."""

    counts_attempts: bool  # If this is False, attempts are counted from their spans.

    def service(self) -> Service: ...

    def context_of(self, request: OutgoingRequest) -> RequestContext | None:
        """The context of a request, or None if the guard must leave the request alone."""

    def count_start(self, edge: Edge) -> None:
        """Note a request that is about to be sent."""

    def note_reply(self, edge: Edge, headers: Any, credential: str | bytes) -> None:
        """Keep a reply's headers, which may say how much of a quota is left."""

    def count_billing(self, edge: Edge, names: tuple[str, ...]) -> None:
        """Add 1 to each of these sums, for a reply whose body has shown that it is about billing."""

    def count_attempt(self, cache: FailureCache, attempt: Attempt, context: RequestContext) -> None:
        """Count an attempt under the root span, retry loop or task that the cache belongs to."""

    def log_fault(self, where: str) -> None:
        """Log the exception that is being handled, which is a bug in stormwatch and must not reach the app."""
