"""The span processor, which turns OpenTelemetry's spans into counts.

It runs on the app's threads, so it does no I/O.
"""

import os
import time
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor

from stormwatch.agent.sampler import drops_spans
from stormwatch.agent.tracing.reporter import EXIT_TIMEOUT, Reporter, log_fault
from stormwatch.agent.tracing.span_tree import SpanNode
from stormwatch.core.attempts import NANOSECONDS, Attempt
from stormwatch.core.forks import notice_fork
from stormwatch.guard.runtime.decorated_call import current_call
from stormwatch.guard.runtime.in_flight import InFlightRequest, being_sent
from stormwatch.guard.runtime.limit_registry import limit_registry
from stormwatch.link.connection import HubAddress
from stormwatch.spans.model_spans import names_model
from stormwatch.spans.span import CLIENT, RAISED_STATUS, Span, SpanKind, exception_text, first

_KINDS = {kind._value_: SpanKind[kind.name] for kind in trace.SpanKind}
_ERROR = trace.StatusCode.ERROR
_TRACE_ID, _SPAN_ID, _IS_REMOTE = range(3)  # A SpanContext is a tuple.


class StormwatchSpanProcessor(SpanProcessor):
    """Counts attempts, retries and requests from spans, and reports them to the hub each second.

    It never raises or blocks, and changes no span. Arguments left out come from `STORMWATCH_HUB`, `STORMWATCH_TOKEN`,
    `STORMWATCH_ENVIRONMENT` and `STORMWATCH_SITE`; the names then fall back to the provider's resource.
    """

    def __init__(
        self,
        *,
        hub: str | None = None,
        token: str | None = None,
        service: str | None = None,
        environment: str | None = None,
        site: str | None = None,
    ) -> None:
        self._names = (
            environment or os.environ.get("STORMWATCH_ENVIRONMENT"),
            site or os.environ.get("STORMWATCH_SITE"),
            service,
        )
        self._reporter = Reporter.acquire(HubAddress.resolve(hub, token))
        self._running = True
        self._sampler: object = None
        self._sampled = False
        self._fork_checked = 0

    def on_start(self, span: Any, parent_context: Context | None = None) -> None:
        try:
            ids, parent_ids, kind, attributes = _fields_at_start(span)
            reporter, parent = self._reporter, None
            tree = reporter.tree
            if not self._running or ids[_SPAN_ID] in tree.open:  # A second processor of ours may have added the span.
                return
            if parent_ids and not parent_ids[_IS_REMOTE]:
                reference = tree.open.get(parent_ids[_SPAN_ID])
                parent = reference() if reference else reporter.node_of(trace.get_current_span(parent_context))
            node = SpanNode(_KINDS[kind._value_], attributes, parent)
            if node.kind is CLIENT:
                if in_flight := being_sent():
                    node.covered = _counted_by_guard(in_flight, node, parent)
                if call := current_call():
                    call.current_attempt.counted_beneath = True
            if node.root is None:
                reporter.identify(span.resource, self._names)  # The guard may count under this root before it ends.
                # The SDK has no public way from a span to its sampler.
                if (sampler := getattr(span, "_sampler", None)) is not self._sampler:
                    self._sampler, self._sampled = sampler, drops_spans(sampler)
            setattr(span, reporter.node_attribute, node)
            tree.add(ids[_SPAN_ID], node)
        except Exception:
            log_fault("the span processor")

    def on_end(self, span: Any) -> None:
        try:
            # A stopped processor stays on the provider, and must leave the span to the one that replaced it.
            if not self._running:
                return
            reporter = self._reporter
            span_id, end, attributes, failed = _fields_at_end(span)
            if names_model(attributes):
                reporter.queue.add(self._read_model_span, span)
            if (node := reporter.tree.take(span_id, failed)) is None:
                return
            reporter.protect_counts()
            if node.kind is CLIENT and (limit_registry.states or limit_registry.declared):
                self._count_for_limits(node, span)
            else:
                reporter.queue.add(self._count, node, span)
            if abs(end - self._fork_checked) >= NANOSECONDS:
                self._fork_checked = end
                notice_fork()  # `opentelemetry-instrument` loads us before uWSGI offers its fork hook.
        except Exception:
            log_fault("the span processor")

    def _read_model_span(self, span: Any) -> None:
        _, end, attributes, failed = _fields_at_end(span)
        service, error = self._reporter.identify(span.resource, self._names), _error_text(span) if failed else ""
        self._reporter.model_spans.read(service, end // NANOSECONDS, attributes, error)

    def _count_for_limits(self, node: SpanNode, span: Any) -> None:
        """Count a client span at once, because it feeds the budget that `may_retry` may be about to ask."""
        attempt = self._reporter.queue.run(self._count, node, span)
        if attempt and (state := limit_registry.find(attempt.edge)) and not (being_sent() or current_call()):
            state.ended(attempt.outcome, time.monotonic())

    def _count(self, node: SpanNode, span: Any) -> Attempt | None:
        ids, parent_ids, name, start, end, attributes, resource, status, library = _fields_to_count(span)
        service = self._reporter.identify(resource, self._names)
        # The arguments are positional, because keywords make this call cost twice as much.
        finished = Span(service, node.kind, name, start, end if end > start else start, attributes, ids[_TRACE_ID])
        finished.library, finished.sampled = library, self._sampled
        if parent_ids:
            finished.parent_id, finished.remote_parent = parent_ids[_SPAN_ID], parent_ids[_IS_REMOTE]
        if status is _ERROR:
            says_little = attributes.get("error.type") in (None, "", RAISED_STATUS)
            finished.error, finished.error_text = True, _error_text(span) if says_little else ""
        return self._reporter.tree.end(node, finished)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        """Send the counts now, and always return True.

        The provider stops flushing at the first False, and an unreachable hub must not hold back the app's exporters.
        """
        self._reporter.flush(min(timeout_millis / 1000, 5.0))
        return True

    def shutdown(self) -> None:
        self._stop(EXIT_TIMEOUT)

    def _stop(self, timeout: float) -> None:
        if self._running:
            self._running = False
            self._reporter.release(timeout)


# These functions read the SDK's private fields, because its public properties make the whole processor cost over
# half as much again. Each property is a Python call, and `attributes` is a view that raises an exception inside for
# every key that is missing. The properties are used only for a span that lacks one of the fields.


def _fields_at_start(span: Any) -> tuple[Any, ...]:
    try:
        return span._context, span._parent, span._kind, span._attributes._dict
    except AttributeError:
        return span.context, span.parent, span.kind, span.attributes or {}


def _fields_at_end(span: Any) -> tuple[Any, ...]:
    try:
        return span._context[_SPAN_ID], span._end_time, span._attributes._dict, span._status._status_code is _ERROR
    except AttributeError:
        return span.context[_SPAN_ID], span.end_time, span.attributes or {}, span.status.status_code is _ERROR


def _fields_to_count(span: Any) -> tuple[Any, ...]:
    try:
        return (
            span._context, span._parent, span._name, span._start_time, span._end_time, span._attributes._dict,
            span._resource, span._status._status_code, span._instrumentation_scope._name,
        )  # fmt: skip
    except AttributeError:
        return (
            span.context, span.parent, span.name, span.start_time, span.end_time, span.attributes or {},
            span.resource, span.status.status_code, getattr(span.instrumentation_scope, "name", ""),
        )  # fmt: skip


def _counted_by_guard(in_flight: InFlightRequest, node: SpanNode, parent: SpanNode | None) -> bool:
    """Whether a client span that starts inside a guarded request describes that request, which the guard counts."""
    if not in_flight.counted or (url := first(node.attributes, "url.full", "http.url")) is None:
        return False
    if parent is None or not any(parent.attributes.get(name) == url for name in ("url.full", "http.url")):
        in_flight.saw_span(url)  # A span with its parent's URL comes from a second instrumentor, and is no resend.
    return True


def _error_text(span: ReadableSpan) -> str:
    """The type of the exception that a span recorded, or else the description of its status."""
    for event in span.events:
        if event.name == "exception" and event.attributes:
            return exception_text(event.attributes)
    return span.status.description or ""
