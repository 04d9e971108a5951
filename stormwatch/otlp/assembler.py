"""Puts exported spans back in order for the matcher. Children arrive first, in any batch, and sometimes twice."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable
from operator import attrgetter, itemgetter

from stormwatch.core.attempts import NANOSECONDS, Attempt, Outcome
from stormwatch.core.bounded import BoundedDict
from stormwatch.core.counts import CountsBuffer, Row, Source
from stormwatch.core.keys import Process, Service, edge_of
from stormwatch.core.name_limiter import NameLimiter
from stormwatch.core.semantics import delays
from stormwatch.otlp import sidecars
from stormwatch.otlp.model_hosts import VERCEL_AI_SDK, ModelHosts
from stormwatch.otlp.trace import SpanEntry, SpanPosition, Trace
from stormwatch.spans.inbound import InboundRequest, job_of
from stormwatch.spans.matcher import RetryMatcher
from stormwatch.spans.model_spans import ModelSpanReader, names_model
from stormwatch.spans.span import SERVER, Span

REMEMBER_SECONDS = 600.0  # A trace is kept this long, to recognise a span sent twice and to wait for a slow root.
MAX_SPANS = 300_000
_MAX_SERVICES = 5000
_MAX_UNLINKED = 16_384


class TraceAssembler:
    """Collects exported spans by trace, waits for their parents, and turns them into rows of counts."""

    def __init__(
        self, max_spans: float = MAX_SPANS, should_count: Callable[[Process, int], bool] | None = None
    ) -> None:
        """`should_count` is asked about the process and the second of each span, just before the span is counted."""
        self._should_count = should_count
        # These services have server spans that are not a proxy's.
        self._traced_apps: BoundedDict[Service, None] = BoundedDict(_MAX_SERVICES)
        self._passed_to_app: dict[Trace, set[int]] = {}  # A cache for one round of counting.
        self._counts = CountsBuffer(Source.OTLP, NameLimiter(edges=5000))
        self._matcher = RetryMatcher(self._counts, _MAX_UNLINKED)
        self._model_hosts = ModelHosts()
        self._model_spans = ModelSpanReader()
        self._max_spans = max_spans
        self._spans = 0
        self._seen_until = 0  # The latest end of a span. A file can be cut while requests are running.
        self._traces: OrderedDict[object, Trace] = OrderedDict()  # The trace that has been silent longest comes first.
        self._with_pending: dict[Trace, None] = {}

    def add(self, spans: Iterable[Span], now: float = 0.0, partition: int = 0) -> None:
        """Take in spans. Those of different partitions never meet, even if they have the same trace id."""
        traces = self._traces
        for span in spans:
            key = (partition, span.trace_id) if partition else span.trace_id
            trace = traces.get(key)
            if trace is None:
                trace = traces[key] = Trace()
            elif span.span_id in trace.entries:
                continue
            else:
                traces.move_to_end(key)
            if not trace.pending:
                self._with_pending[trace] = None
            entry = trace.add(self._model_hosts.with_host(span) if span.library == VERCEL_AI_SDK else span, now)
            if entry.kind is SERVER and not entry.proxy and entry.service not in self._traced_apps:
                self._traced_apps.put(entry.service, None)
            if names_model(span.attributes):
                self._model_spans.read(span.service, span.end // NANOSECONDS, span.attributes, span.error_text)
            self._spans += 1
        while self._spans > self._max_spans:
            self._forget_oldest()

    @property
    def has_pending(self) -> bool:
        return bool(self._with_pending)

    def release(self, now: float) -> list[Row]:
        """Count the spans that have waited long enough."""
        self._count_due(list(self._with_pending), now)
        while self._traces and now - next(iter(self._traces.values())).last_arrival > REMEMBER_SECONDS:
            self._forget_oldest()
        return self._model_spans.add_to(self._counts.drain())

    def finish(self) -> list[Row]:
        """Count every span that is still waiting, because no more will come."""
        return self.release(math.inf)

    def _count_due(self, traces: Iterable[Trace], now: float) -> None:
        """Give the matcher the spans of these traces that need wait no longer, in the order they ended."""
        due: list[tuple[int, SpanEntry, Trace, SpanPosition]] = []
        for trace in traces:
            trace.pending.sort(key=attrgetter("end_order"))
            ready = 0
            for entry in trace.pending:
                if (waited := now - entry.arrived) < delays.SPAN_REORDER_WAIT:
                    break
                top, is_rooted, _ = position = trace.locate(entry)
                if waited < delays.SPAN_PARENT_WAIT and (
                    not is_rooted or (top.proxy and self._awaits_app(trace, entry, top))
                ):
                    break
                ready += 1
                if entry.meaning is not None or top is entry or entry.broke:
                    due.append((entry.end_order, entry, trace, position))
            del trace.pending[:ready]
            if trace.orphans:
                trace.adopt_orphans()
            if not trace.pending:
                self._with_pending.pop(trace, None)
        # Spans are sorted across traces too, because the deliveries of one message need not share a trace.
        due.sort(key=itemgetter(0))
        if due:
            self._seen_until = max(self._seen_until, due[-1][1].end)
        for _, entry, trace, position in due:
            if not (entry.proxy and self._repeats_app(trace, entry)):
                self._count(trace, entry, position)
        self._passed_to_app.clear()

    def _awaits_app(self, trace: Trace, entry: SpanEntry, top: SpanEntry) -> bool:
        """Whether a proxy's span may yet turn out to belong with a span that has not arrived."""
        if entry.kind is SERVER:
            return entry.service in self._traced_apps and not self._was_passed_to_app(trace, entry)
        return trace.awaits_ingress(top)

    def _was_passed_to_app(self, trace: Trace, request: SpanEntry) -> bool:
        if trace not in self._passed_to_app:
            self._passed_to_app[trace] = sidecars.requests_passed_to_app(trace)
        return request.span_id in self._passed_to_app[trace]

    def _repeats_app(self, trace: Trace, entry: SpanEntry) -> bool:
        """Whether the app has its own span for this span of its sidecar. The sidecar's retries are counted here."""
        attempt = entry.meaning
        if not isinstance(attempt, Attempt):
            return self._was_passed_to_app(trace, entry)
        call = sidecars.app_call_above(trace, entry)
        if call is None or call.edge is None:
            return False
        if not trace.is_covered(entry):
            # The app's span has the last outcome, so each retry is counted with the outcome that caused it.
            attempt.outcome, call.sidecar_outcome = call.sidecar_outcome, attempt.outcome
            if attempt.ordinal:
                attempt.edge = call.edge._replace(model=trace.locate(call)[2] or call.edge.model)
                self._matcher.attempt(None, attempt)
        entry.meaning = None
        return True

    def _count(self, trace: Trace, entry: SpanEntry, position: SpanPosition) -> None:
        top, is_rooted, model = position
        meaning, entry.meaning = entry.meaning, None
        if self._should_count and entry.process and not self._should_count(entry.process, entry.end // NANOSECONDS):
            return
        is_root = is_rooted and top is entry
        if entry.broke and (answered := trace.answered.pop(entry.span_id, None)):
            self._matcher.reply_broke(trace.root_state(top, is_rooted), answered, entry.broke, entry.end)
        if isinstance(meaning, Attempt) and not trace.is_covered(entry):
            if model and model != meaning.edge.model:
                meaning.edge = edge_of(entry.service, meaning.edge.target, model)
            if meaning.outcome is Outcome.REJECTED and trace.was_throttled(entry):
                meaning.outcome = Outcome.RATE_LIMITED
            trace.note_attempt(entry, meaning)
            self._matcher.attempt(None if is_root else trace.root_state(top, is_rooted), meaning)
        elif is_root:
            if not isinstance(meaning, InboundRequest):
                meaning = job_of(entry.service, entry.name, entry.start, entry.end)
            self._matcher.request(state := trace.root_state(top, is_rooted), meaning)
            # The trace is kept for minutes, so let go of what only a request in progress needs.
            state.unresolved, meaning.caller = state.unresolved or None, None

    def _forget_oldest(self) -> None:
        _, trace = self._traces.popitem(last=False)
        if trace.pending or trace.orphans:
            self._count_due([trace], math.inf)
        self._spans -= len(trace.entries)
        for root in trace.orphans.values():
            self._matcher.abandon(root, self._seen_until)
