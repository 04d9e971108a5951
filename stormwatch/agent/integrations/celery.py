"""Applies switches to Celery's task retries.

Refusing a task's retry would lose the task, so a switch puts the retry back on its queue without running it. No held
retry is let through now and then, because the backlog grows for as long as the outage lasts, and so would that load.
"""

import functools
import importlib
import json
import sys
import zlib
from datetime import UTC, datetime
from types import ModuleType
from typing import Any

from opentelemetry import trace

from stormwatch.agent.tracing.manual_root import ManualRoot, current_root
from stormwatch.agent.tracing.reporter import Reporter, ignoring_faults
from stormwatch.core import sums
from stormwatch.core.attempts import Outcome
from stormwatch.core.keys import Edge, edge_of
from stormwatch.guard.decision.decide import RequestFacts
from stormwatch.guard.patches.patching import Function, PatchPoint, PatchSet
from stormwatch.guard.runtime.request_guard import RequestGuard
from stormwatch.guard.runtime.telemetry import RequestContext
from stormwatch.spans.root_state import RootSpanState
from stormwatch.spans.span import SpanKind

LONGEST_HOLD = 60.0
# This header lists the edges that a task failed on, because its retry may reach another worker.
HEADER = "stormwatch_failed_on"
_MAX_EDGES = 8
_SQS_VISIBILITY_TIMEOUT = 30.0  # This is AWS's default, which applies to queues that Celery did not make.
_EXIT_TIMEOUT = 1.0


class _TaskDelivery(ManualRoot):
    """One run of a task in a worker. The task's requests are counted under it."""

    def __init__(self, reporter: Reporter, task: Any) -> None:
        node = reporter.node_of(trace.get_current_span())
        root = node and (node.root or node)
        traced = root.state if root and root.kind is SpanKind.CONSUMER else None
        super().__init__(reporter, f"run/{task.name}", traced or RootSpanState(message=True))
        self.traced = traced is not None  # If the task has a span, that span counts the delivery.
        self.request = task.request

    def adjust_context(self, context: RequestContext) -> RequestContext:
        context = context if self.traced else super().adjust_context(context)
        # A retry that was allowed to run must not then be shed. That would use up one of the task's tries, perhaps its
        # last.
        already_allowed = self.request.retries and context.root is not None and not context.root.failures
        return context._replace(switch_checked=True) if already_allowed else context

    def failed_on(self) -> set[Edge]:
        """The edges on which this run's requests have failed or were refused."""
        with self.reporter.lock:
            self.reporter.queue.catch_up()
            held = {attempt.edge for attempt in self.root_state.held or () if attempt.outcome.failed}
            return held | {edge for edge, _ in self.root_state.failures} | self.refused_on


class CeleryGuard:
    """Wraps each task's `run`, to count its deliveries and to postpone its retries while a switch is on."""

    def __init__(self, guard: RequestGuard, reporter: Reporter, patches: PatchSet) -> None:
        self._request_guard = guard
        self._reporter = reporter
        # For each task, this holds the `run` that was set on the instance, if any, and our wrapper.
        self._wrapped: dict[Any, tuple[Function | None, Function]] = {}
        self._shutdown_signal: Any = None
        patches.when_imported("celery.app.trace", self._patch_points)
        patches.when_imported("celery.app.trace", self._join_worker)

    def close(self) -> None:
        if self._shutdown_signal is not None:
            self._shutdown_signal.disconnect(self._flush)
        for task, (own, ours) in self._wrapped.items():
            if vars(task).get("run") is ours:
                del task.run
                if own is not None:
                    task.run = own
        self._wrapped.clear()

    def _patch_points(self, tracing: ModuleType) -> list[PatchPoint]:
        self._errors = importlib.import_module("celery.exceptions")

        def before_tracer(original: Function) -> Function:
            """A worker calls `task_has_custom` just before it takes a reference to a task's `run`."""

            def has_custom(task: Any, attr: str) -> Any:
                self._wrap(task)
                return original(task, attr)

            return has_custom

        def mark_retry(original: Function) -> Function:
            def signature(task: Any, *args: Any, **options: Any) -> Any:
                retry = original(task, *args, **options)
                with ignoring_faults("marking a task's retry"):
                    if "retries" in options:
                        self._add_failed_edges(task, retry.options)
                return retry

            return signature

        return [
            PatchPoint(tracing, "task_has_custom", ("task", "attr"), before_tracer),
            PatchPoint(tracing.BaseTask, "signature_from_request", ("self", "request", "args", "kwargs"), mark_retry),
        ]

    def _join_worker(self, tracing: ModuleType) -> list[PatchPoint]:
        """Rebuild the tasks' tracers. An `install()` in `worker_process_init` comes after the worker built them."""
        if hasattr(tracing.task_has_custom, "__wrapped__"):
            self._shutdown_signal = tracing.signals.worker_process_shutdown
            self._shutdown_signal.connect(self._flush, weak=False)
            hostname = tracing._localized[2] if tracing._localized else None
            for app in list(sys.modules["celery._state"]._get_active_apps()):
                for name, task in list(app._tasks.items()):
                    if task.__trace__ is not None:
                        task.__trace__ = tracing.build_tracer(name, task, app.loader, hostname, app=app)
        return []

    def _flush(self, **signal: Any) -> None:
        """Send the last counts, because a pool's process ends without running exit hooks."""
        self._reporter.flush(_EXIT_TIMEOUT)

    def _wrap(self, task: Any) -> None:
        with ignoring_faults("guarding a task"):
            if not self._request_guard.closed and task not in self._wrapped:
                ours = self._guard(task, task.run)
                self._wrapped[task] = (vars(task).get("run"), ours)
                task.run = ours

    def _guard(self, task: Any, original: Function) -> Function:
        @functools.wraps(original)
        def run(*args: Any, **kwargs: Any) -> Any:
            admitted = None
            with ignoring_faults("guarding a task"):
                admitted = self._admit(task)
            if admitted is None:
                return original(*args, **kwargs)
            if isinstance(admitted, Exception):
                raise admitted
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                self._end(task, admitted, error)
                raise
            self._end(task, admitted, None)
            return result

        return run

    def _admit(self, task: Any) -> _TaskDelivery | Exception | None:
        """Return the delivery to count, or the error that postpones it. None means to run the task unguarded."""
        request = task.request
        if self._request_guard.closed or request.called_directly or request.is_eager or current_root():
            return None
        return (self._postpone(task) if request.retries else None) or _TaskDelivery(self._reporter, task)

    def _end(self, task: Any, delivery: _TaskDelivery, error: BaseException | None) -> None:
        with ignoring_faults("counting a task"):
            delivery.close()
            if error is None:
                self._request_guard.limits.record_outcome(self._task_edge(task), Outcome.OK, None)
            if not delivery.traced:
                request = delivery.request
                requeued = isinstance(error, self._errors.Retry) or getattr(error, "requeue", False) is True
                delivery.count(
                    error=not (error is None or requeued or isinstance(error, self._errors.Ignore)),
                    message=(task.name, request.id),
                    earlier=request.retries or int(bool((request.delivery_info or {}).get("redelivered"))),
                    requeued=requeued,
                )

    def _add_failed_edges(self, task: Any, options: dict[str, Any]) -> None:
        """List in a retry's headers the edges that the task failed on, if a switch covers them."""
        delivery = current_root()
        if isinstance(delivery, _TaskDelivery) and delivery.request is task.request:
            edges = sorted(filter(self._request_guard.limits.switches_on, delivery.failed_on()))[:_MAX_EDGES]
            headers = options.get("headers") or {}
            if edges:
                options["headers"] = {**headers, HEADER: json.dumps([(edge.target, edge.model) for edge in edges])}
            elif HEADER in headers:
                options["headers"] = {name: value for name, value in headers.items() if name != HEADER}

    def _postpone(self, task: Any) -> Exception | None:
        """If a switch refuses this retry, queue it again without using up a try, and return the error to raise."""
        if (edge := self._refusing_edge(task)) is None or (wait := self._wait(task)) is None:
            return None
        if not self._request_guard.limits.enforce:
            self._request_guard.telemetry.count_refusal(edge, sums.WOULD_REFUSE)
            return None
        again = task.signature_from_request(countdown=wait)
        postponed: Exception = self._errors.Retry("postponed by a stormwatch switch", when=wait, sig=again)
        self._request_guard.telemetry.count_refusal(edge, sums.REFUSED_RETRIES)
        again.apply_async()  # This comes last, because an error after it would make the task run twice.
        return postponed

    def _refusing_edge(self, task: Any) -> Edge | None:
        """The edge on which a switch refuses this retry, if there is one."""
        limits, request, own = self._request_guard.limits, task.request, self._task_edge(task)
        ramp_draw = zlib.crc32(str(request.id).encode()) / 2**32  # Every worker gets the same number for a task.
        named = json.loads((request.headers or {}).get(HEADER, "[]"))[:_MAX_EDGES]
        failed = [edge_of(self._reporter.service, target, model) for target, model in named]
        for edge in (*failed, own):
            # A retry is taken from one budget only: that of the edge it failed on, if that is known.
            facts = RequestFacts(ramp_draw, is_retry=True, is_paid_for=edge is own and bool(failed))
            if limits.check_switches(edge, facts):
                return edge
        return None

    def _wait(self, task: Any) -> float | None:
        """The seconds to postpone a retry for, or None if the task might expire meanwhile and be dropped.

        The wait stays within the broker's visibility timeout, after which the broker would deliver the task again.
        """
        options = task.app.conf.broker_transport_options or {}
        unknown = _SQS_VISIBILITY_TIMEOUT if options.get("predefined_queues") else 2 * LONGEST_HOLD
        longest = min(LONGEST_HOLD, float(options.get("visibility_timeout") or unknown) / 2)
        if expires := task.request.expires:
            expires = datetime.fromisoformat(expires) if isinstance(expires, str) else expires
            if (expires.replace(tzinfo=expires.tzinfo or UTC) - datetime.now(UTC)).total_seconds() < 2 * longest:
                return None
        return longest * self._request_guard.limits.random.uniform(0.5, 1)

    def _task_edge(self, task: Any) -> Edge:
        """The edge that stands for the task itself. Retries whose cause was not seen are judged on it."""
        return edge_of(self._reporter.service, f"celery:{task.name}", "")
