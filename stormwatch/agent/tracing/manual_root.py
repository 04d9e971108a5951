"""Lets an integration mark an inbound request or message that has no span, so that it can still be counted."""

import time
from collections.abc import Hashable
from contextvars import ContextVar

from stormwatch.agent.tracing.reporter import Reporter
from stormwatch.core.keys import Edge, Route, clean_name
from stormwatch.guard.runtime.failure_cache import FailureCache
from stormwatch.guard.runtime.telemetry import RequestContext
from stormwatch.spans.inbound import InboundRequest
from stormwatch.spans.root_state import RootSpanState


class ManualRoot(FailureCache):
    """An inbound request or message that takes the place of a root span, from when it is made until it is closed."""

    def __init__(self, reporter: Reporter, route: str, root_state: RootSpanState) -> None:
        super().__init__(root_state)
        self.reporter = reporter
        self.refused_on: set[Edge] = set()
        self._route = route
        self._start = time.time_ns()
        _root.set(self)

    def adjust_context(self, context: RequestContext) -> RequestContext:
        """Put a guarded request under this root. Subclasses add what they know about the request."""
        return context._replace(root=self, sampled=False)

    def count(self, *, error: bool, message: Hashable = None, earlier: int = 0, requeued: bool = False) -> None:
        """Count this as one inbound request. For a message, `earlier` is how often it was delivered before."""
        route = Route(*self.reporter.service, clean_name(self._route))
        request = InboundRequest(route, self._start, max(self._start, time.time_ns()), True, error)
        request.message, request.earlier_deliveries, request.requeued = message, earlier, requeued
        self.reporter.queue.add(self.reporter.matcher.request, self.root_state, request)

    def close(self) -> None:
        self.root_ended = True
        self.failures.clear()


_root: ContextVar[ManualRoot | None] = ContextVar("stormwatch_root", default=None)


def current_root() -> ManualRoot | None:
    """The open `ManualRoot` around the running code. A task that was started under one may outlive it."""
    root = _root.get()
    return root if root is not None and not root.root_ended else None
