"""Joins the guard to the app's spans, to the counts, and to the hub's policy."""

import time
from dataclasses import replace
from functools import lru_cache

from opentelemetry import context, trace

from stormwatch.agent.api.breakers import report_edge_breaker, watch_breakers
from stormwatch.agent.integrations.celery import CeleryGuard
from stormwatch.agent.tracing.manual_root import current_root
from stormwatch.agent.tracing.process_guard import may_be_telemetry, process_guard, warn_of_unguarded
from stormwatch.agent.tracing.reporter import END_OF_TIME, Reporter, log_fault
from stormwatch.agent.tracing.span_tree import SpanNode
from stormwatch.core import sums
from stormwatch.core.attempts import NANOSECONDS, Attempt, Outcome
from stormwatch.core.bounded import BoundedDict
from stormwatch.core.keys import Edge, Service
from stormwatch.core.policy import Level, Mode
from stormwatch.core.semantics.edges import model_in_url
from stormwatch.core.wire import Sender
from stormwatch.guard.patches.libraries import patch_libraries
from stormwatch.guard.runtime.failure_cache import FailureCache
from stormwatch.guard.runtime.incoming import end_open_bodies
from stormwatch.guard.runtime.outgoing import RECENT_URLS, OutgoingRequest
from stormwatch.guard.runtime.request_guard import RequestGuard
from stormwatch.guard.runtime.telemetry import RequestContext
from stormwatch.link.policy_poller import PolicyPoller
from stormwatch.spans.root_state import RootSpanState
from stormwatch.spans.span import CLIENT, CONSUMER, SERVER

FIRST_POLICY_TIMEOUT = 0.5
_FALLBACK_WAIT = 2 * NANOSECONDS
_COUNT_STARTS_FOR = 300 * NANOSECONDS
_MAX_RATE_LIMITED = 256
_RATE_LIMITED = Outcome.RATE_LIMITED
_FAILURE_CACHE = "_stormwatch_failure_cache"


@lru_cache(maxsize=RECENT_URLS)
def _context_without_span(service: Service, url: str) -> RequestContext:
    """The context of a request that is made under no span."""
    return RequestContext(service, None, model_in_url(url), 0)


def _is_client_call(root: SpanNode) -> bool:
    """Whether a root span is an SDK's span for one call, and so is not an inbound request or a job.

    OpenInference does not give such a span the kind CLIENT.
    """
    return root.kind is CLIENT or root.attributes.get("openinference.span.kind") in ("LLM", "EMBEDDING")


class InstalledGuard:
    """The guard that `install()` sets up, with its patches and its policy poller.

    It is the guard's `GuardTelemetry` and the reporter's `ReporterHooks`.
    """

    counts_attempts = True
    breaker_changed = staticmethod(report_edge_breaker)
    log_fault = staticmethod(log_fault)

    def __init__(self, reporter: Reporter, mode: Mode, highest_level: Level) -> None:
        self._reporter = reporter
        self._mode = mode
        self._highest_level = highest_level
        self._unguarded: tuple[str, ...] = ()
        # A failure is not counted in full until it is known whether a failover follows. With no root span, nothing ends
        # to show that none will. So these caches wait here, each with the time of its last attempt.
        self._awaiting_failover: dict[FailureCache, int] = {}
        self._rate_limited_at: BoundedDict[Edge, int] = BoundedDict(_MAX_RATE_LIMITED)
        self._poller: PolicyPoller | None = None
        self.guard = RequestGuard(self, enforce=mode is Mode.ENFORCE, highest=highest_level)
        process_guard.replace(self.guard)
        self._patches = patch_libraries(self.guard, self._left_unguarded)
        self._tasks: CeleryGuard | None = None
        reporter.enforcer = self
        if not self.only_observes:
            watch_breakers(self._patches)
            self._tasks = CeleryGuard(self.guard, reporter, self._patches)
            self._start_polling().wait_for_first_try(FIRST_POLICY_TIMEOUT)

    @property
    def only_observes(self) -> bool:
        """Whether it only counts the requests of clients, and never asks the hub for a policy."""
        return self._mode is Mode.OBSERVE

    def close(self) -> None:
        self.guard.closed = True
        self._patches.undo()
        if self._tasks:
            self._tasks.close()
        if self._poller:
            self._poller.close()
        with self._reporter.lock:
            self.count_pending(END_OF_TIME)

    def service(self) -> Service:
        return self._reporter.service

    def context_of(self, request: OutgoingRequest) -> RequestContext | None:
        self._reporter.protect_counts()
        if current := context.get_current():
            found = self._context_from_spans(request, current)
        else:
            found = _context_without_span(self._reporter.service, request.url)
        return root.adjust_context(found) if found and (root := current_root()) else found

    def _context_from_spans(self, request: OutgoingRequest, current: context.Context) -> RequestContext | None:
        if current.get(context._SUPPRESS_INSTRUMENTATION_KEY) and may_be_telemetry(request):
            return None  # A switch must not cut off the telemetry that shows what it does.
        reporter, span = self._reporter, trace.get_current_span(current)
        basic, ids = _context_without_span(reporter.service, request.url), span.get_span_context()
        if (node := reporter.node_of(span)) is None:
            if ids.is_remote or not ids.is_valid:
                return basic
            # We have not seen this span, usually because the sampler dropped it, so its root is unknown. Failures are
            # kept on the span itself, since anything wider might mix up users.
            cache = vars(span).get(_FAILURE_CACHE) or vars(span).setdefault(_FAILURE_CACHE, FailureCache())
            dropped = not (ids.trace_flags.sampled or span.is_recording())
            return RequestContext(basic.service, cache, basic.model, 0, dropped)
        root = node.root or node
        node.cover()
        if root.failure_cache is None and not _is_client_call(root):
            with reporter.lock:  # Two threads under one root must end up with the same cache.
                root.failure_cache = root.failure_cache or FailureCache(root.state)
                root.failure_cache.is_inbound = root.kind in (SERVER, CONSUMER)
        if root.ended and root.failure_cache:
            root.failure_cache.root_ended = True
        model = request.model or node.model() or basic.model
        return RequestContext(basic.service, root.failure_cache, model, ids.trace_id)

    def count_start(self, edge: Edge) -> None:
        """After a 429, count requests as they begin too, so that quick 429s can be set against long calls."""
        if self._rate_limited_at and (limited_at := self._rate_limited_at.get(edge)):
            with self._reporter.lock:
                if (now := time.time_ns()) - limited_at < _COUNT_STARTS_FOR:
                    self._reporter.counts.at(now // NANOSECONDS, edge).add(sums.BEGUN)
                else:
                    self._rate_limited_at.pop(edge, None)

    def note_reply(self, edge: Edge, headers: object, credential: str | bytes) -> None:
        self._reporter.counts.quotas.note(int(time.time()), edge, headers, credential)

    def count_billing(self, edge: Edge, names: tuple[str, ...]) -> None:
        with self._reporter.lock:
            self._reporter.counts.at(int(time.time()), edge).add_all(dict.fromkeys(names, 1))

    def count_attempt(self, cache: FailureCache, attempt: Attempt, context: RequestContext) -> None:
        queue = self._reporter.queue
        if context.adjust_attempt:
            queue.run(context.adjust_attempt, attempt)
        if attempt.outcome.failed:  # A 429 changes how the next request is counted.
            queue.run(self._count, cache, attempt)
        else:
            queue.add(self._count, cache, attempt)

    def _count(self, cache: FailureCache, attempt: Attempt) -> None:
        reporter = self._reporter
        if cache.root_state is None:
            cache.root_state = RootSpanState()
        reporter.matcher.attempt(cache.root_state, attempt)
        totals = reporter.counts.at(attempt.end // NANOSECONDS, attempt.edge).sums
        if attempt.outcome is _RATE_LIMITED:
            self._rate_limited_at.put(attempt.edge, attempt.end)
        totals[sums.GUARDED] += 1 + attempt.hidden_retries
        if not cache.linked:
            totals[sums.UNLINKED] += 1 + attempt.hidden_retries
            if cache.root_state.unresolved:
                self._awaiting_failover[cache] = attempt.end

    def count_refusal(self, edge: Edge, name: str) -> None:
        with self._reporter.lock:
            if root := current_root():
                root.refused_on.add(edge)
            self._reporter.counts.at(int(time.time()), edge).add(name)

    def describe(self, sender: Sender) -> Sender:
        unguarded = ", ".join(self._unguarded)
        return replace(sender, mode=self._mode.value, highest_level=self._highest_level.value, unguarded=unguarded)

    def announce(self) -> None:
        if self._poller:
            self._poller.announce()

    def count_pending(self, now: int) -> None:
        """Count the queued attempts, and the failures that have waited long enough for a failover. Hold the lock."""
        if now == END_OF_TIME:
            end_open_bodies()
        self._reporter.queue.catch_up()
        for cache, last in list(self._awaiting_failover.items()):
            waited_enough = now == END_OF_TIME or (now - last > _FALLBACK_WAIT and not cache.in_flight)
            if waited_enough or not cache.root_state.unresolved:
                self._reporter.matcher.abandon(cache.root_state)
                del self._awaiting_failover[cache]

    def after_fork(self) -> None:
        """Start again in a forked child, which keeps the policy, and polls under an id of its own."""
        for cache in self._awaiting_failover:
            cache.root_state = None  # The parent counts these failures.
        self._awaiting_failover = {}
        if not (self.guard.closed or self.only_observes):
            self._start_polling()

    def _start_polling(self) -> PolicyPoller:
        reporter = self._reporter
        self._poller = PolicyPoller(reporter.address, reporter.sender, self.guard.apply, self.guard.policy.version)
        return self._poller

    def _left_unguarded(self, library: str, error: Exception) -> None:
        if library not in self._unguarded:
            self._unguarded += (library,)
            warn_of_unguarded(library, error)
            self.announce()
