"""One call of a decorated function: every decision, and no I/O."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from stormwatch.agent.tracing.process_guard import process_guard
from stormwatch.agent.tracing.reporter import ignoring_faults
from stormwatch.core import sums
from stormwatch.core.attempts import Attempt, Outcome
from stormwatch.core.keys import Edge, edge_of
from stormwatch.core.policy import SwitchRule
from stormwatch.guard.decision.decide import Allow, Refuse, RequestFacts, Wait, decide
from stormwatch.guard.decision.limits import strictest_first
from stormwatch.guard.refused import RefusedError, refusal_behind
from stormwatch.guard.runtime.deadlines import seconds_left
from stormwatch.guard.runtime.decorated_call import AttemptState, DecoratedCall, RetryableFailure
from stormwatch.guard.runtime.errors import read_outcome, retryable_failure
from stormwatch.guard.runtime.failure_cache import running_loops
from stormwatch.guard.runtime.limit_registry import limit_registry
from stormwatch.guard.runtime.outgoing import NO_REQUEST

_UNSAFE = (
    "stormwatch did not retry, since the function made a request that may not be safe to repeat. "
    "Give it an Idempotency-Key header, or pass safe=True."
)
_NEW_KEY = "stormwatch did not retry, since the Idempotency-Key changed. Make it outside the decorated function."


@dataclass(slots=True, eq=False)
class RetrySettings:
    """The arguments of `retry` for one function, and what has been learnt from that function's calls."""

    target: str
    model: str
    also_retry: Callable[[Exception], bool]  # Made from the argument `on`.
    attempts: int
    safe: bool
    wait_initial: float
    wait_max: float
    fallback_budget: float
    yields: bool  # The function is a generator, so it is retried only until it yields its first item.
    makes_other_calls: bool  # The function is known to make calls that are not HTTP.
    is_fallback: bool = False  # A fallback has no target of its own, so only its HTTP requests are limited.
    counted_beneath: bool = False  # The guard, a client span or another decorated call has counted its attempts.
    last_edge: Edge | None = None  # The edge of the last HTTP request that the function made.


class RetryRun:
    """One call of a function under the `retry` decorator. It makes every decision, and leaves the waiting to its user.

    The methods are in the order in which they are used:

        while run.admit():
            with run:
                run.result = function()
            if (wait := run.next_wait()) is None:
                break
            sleep(wait)
        if run.may_fall_back(): ...
        return run.outcome()
    """

    def __init__(self, settings: RetrySettings) -> None:
        guard = process_guard.current()
        self._settings, self._limits, self._telemetry = settings, guard.limits, guard.telemetry
        edge, random = edge_of(guard.telemetry.service(), settings.target, settings.model), guard.limits.random.random
        self._call = DecoratedCall(edge, safe=settings.safe, ramp_draw=random(), shed_draw=random())
        self._backoff = settings.wait_initial
        self._failure: RetryableFailure | None = None  # How the last attempt failed, if a retry could help.
        self._repeatable = True
        self._started = 0
        self.result: Any = None
        self.error: Exception | None = None

    def admit(self) -> bool:
        """Whether the next attempt may be made. If the first attempt may not, `error` is set to a `RefusedError`."""
        call, failure = self._call, self._failure
        attempt = call.current_attempt = AttemptState()
        if call.outers:
            call.outers[0].defer_to_inner_call(call.edge)
        verdict = self._decide()
        if isinstance(verdict, Allow):
            attempt.permit, attempt.would_shed = verdict.permit, verdict.would_refuse and failure is None
            if failure:
                call.attempt_number += 1
                call.paid_for = failure
            return True
        if failure:  # A retry was refused, so the app gets the error of the last attempt.
            self._telemetry.count_refusal(failure.edge, sums.REFUSED_RETRIES)
        elif isinstance(verdict, Refuse) and verdict.reason != "retry":
            self.error = RefusedError(self._settings.target, verdict.reason, verdict.retry_after)
            self._telemetry.count_refusal(self._settings.last_edge or call.edge, sums.REFUSED_CALLS)
        return False

    def _decide(self) -> Allow | Wait | Refuse:
        """Decide for the decorator's target. The guard decides again for each request, on the edge that it takes."""
        call, is_retry = self._call, self._failure is not None
        facts = RequestFacts(call.outermost.ramp_draw, call.outermost.shed_draw, seconds_left=seconds_left())
        # `next_wait` has taken a retry from the budget already, but a switch may have come on during the wait.
        facts.is_retry = facts.is_paid_for = is_retry
        own_limits = None if self._settings.is_fallback else call.own_limits(call.edge)
        limits = self._limits.on_edge(call.edge, own_limits, switches=self._switches(), decorated=True)
        return decide(facts, limits, self._limits.clock())

    def _switches(self) -> Sequence[SwitchRule]:
        """The switches that apply to the next attempt."""
        on_target, last_edge = self._limits.switches_on(self._call.edge), self._settings.last_edge
        if self._failure:
            return strictest_first((*self._limits.switches_on(self._failure.edge), *on_target))
        if self._settings.is_fallback:
            return ()
        # A switch that also covers the function's HTTP requests is left to the guard, so that it applies only once.
        return [each for each in on_target if not (last_edge and each.scope.covers(last_edge))]

    def __enter__(self) -> None:
        self._started = time.time_ns()
        self._call.enter()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        """End the attempt. An ordinary error is kept in `error`, but a cancellation or an exit is let through."""
        self._call.leave()
        try:
            if error is not None and not isinstance(error, Exception):
                return False
            self._end_attempt(error)
            return True
        finally:
            self._call.current_attempt.give_back_permit()

    def _end_attempt(self, error: Exception | None) -> None:
        """Work out how the attempt ended, and whether the function may be called again."""
        settings, attempt = self._settings, self._call.current_attempt
        settings.counted_beneath |= attempt.counted_beneath
        if attempt.last:
            settings.last_edge = attempt.last.edge
        refusal = refusal_behind(error) if error else None
        if self._failure and error and (refusal or attempt.key_changed):
            # The guard stopped this retry, so the app gets the error of the attempt before it.
            self._failure = self._failure._replace(final=True)
            if attempt.key_changed:
                self._forbid_repeats(_NEW_KEY)
            return
        self.error, self._failure = refusal or error, None
        result = self.result if error is None else error
        if not refusal:
            self._failure = retryable_failure(result, self._call, settings.also_retry, yields=settings.yields)
        if attempt.unsafe:
            self._forbid_repeats(_UNSAFE if self._failure and settings.attempts > 1 else "")
        elif attempt.streamed and not settings.yields:  # The app may have passed on a part of the stream.
            self._forbid_repeats()
        if not (settings.is_fallback or refusal or self._was_recorded_beneath()):
            self._record_outcome(result)

    def _forbid_repeats(self, note: str = "") -> None:
        """Allow no retry and no fallback. `note` is added to the app's error, to say why."""
        self._repeatable = False
        if note and self.error and note not in getattr(self.error, "__notes__", ()):
            self.error.add_note(note)

    def _was_recorded_beneath(self) -> bool:
        """Whether the guard or an inner decorated call has told a budget and a breaker how the attempt ended."""
        attempt = self._call.current_attempt
        guard_saw_failure = self._failure and self._failure.endpoint
        return bool(
            attempt.refused_on or attempt.inner_failure or self._call.edge in attempt.edges or guard_saw_failure
        )

    def _record_outcome(self, result: object) -> None:
        """Tell the budget and breaker of the decorator's target how the attempt ended, and count it if need be."""
        settings, call, failure, attempt = self._settings, self._call, self._failure, self._call.current_attempt
        outcome = failure.outcome if failure else Outcome.OK if self.error is None else Outcome.REJECTED
        permit, attempt.permit = attempt.permit, None
        limits = self._limits.on_edge(call.edge, call.own_limits(call.edge), decorated=True)
        if permit is None and limits.own and limits.own.breaker:  # It was given back when an inner call began.
            permit = limits.state.breaker.admit(self._limits.clock(), limits.report_breaker)
        self._limits.record_outcome(call.edge, outcome, permit)
        if failure and not ((reading := read_outcome(result)) and reading.http):
            settings.makes_other_calls = True
        if attempt.would_shed and not attempt.edges:
            self._telemetry.count_refusal(call.edge, sums.WOULD_REFUSE)
        if settings.makes_other_calls and not settings.counted_beneath:
            with ignoring_faults("counting a decorated call"):
                self._count_attempt(outcome)

    def _count_attempt(self, outcome: Outcome) -> None:
        """Count an attempt that neither the guard nor a span has seen."""
        if (context := self._telemetry.context_of(NO_REQUEST)) is None:
            return
        call, end = self._call, max(time.time_ns(), self._started)
        loop = next(iter(running_loops()), call)  # The calls that one retry library's loop makes are its retries.
        attempt = Attempt(call.edge, "other", (self._settings, loop), self._started, end, outcome)
        attempt.ordinal, attempt.own_ordinal = call.attempt_number - 1, 0  # The decorator retries, and not a client.
        attempt.retry_after, attempt.trace_id = self._failure.retry_after if self._failure else None, context.trace_id
        self._telemetry.count_attempt(context.root if context.root and context.root.linked else loop, attempt, context)

    def next_wait(self) -> float | None:
        """Take a retry from the budget and return the seconds to wait before it, or None if there is to be no retry."""
        settings, call, failure = self._settings, self._call, self._failure
        if failure is None or failure.final or not self._repeatable:
            return None
        if call.outers or call.attempt_number >= settings.attempts:  # Only the outermost decorated call retries.
            return None
        uniform, own_limits = self._limits.random.uniform, call.own_limits(failure.edge)
        self._backoff = wait = min(uniform(settings.wait_initial, 3 * self._backoff), settings.wait_max)
        if failure.retry_after is not None and own_limits.retry_after:
            if failure.retry_after > settings.wait_max:
                return None
            # The jitter stops all the callers that got the same Retry-After from coming back at once.
            wait = failure.retry_after + uniform(0, settings.wait_initial)
        if wait >= seconds_left():
            return None
        limits = self._limits.on_edge(failure.edge, own_limits, switches=self._switches(), decorated=True)
        return wait if self._limits.grant_retry(failure.edge, limits, call.ramp_draw) else None

    def may_fall_back(self) -> bool:
        """Whether the fallback should be called. If so, that call is taken from the fallback's budget."""
        budget, now = limit_registry.open(self._settings).budget, self._limits.clock()
        budget.earn(now)  # Every call adds to this budget, because a target that is down has no successes.
        failed = self._failure is not None or isinstance(self.error, RefusedError)
        if not (failed and self._repeatable and seconds_left() > 0):
            return False
        return limit_registry.unlimited or budget.spend(now, self._settings.fallback_budget)

    def outcome(self) -> Any:
        """Return the call's result, or raise its error. A decorated call around this one is told of a failure."""
        result = self.result if self.error is None else self.error
        if self._failure and self._call.outers:
            self._call.outers[0].current_attempt.inner_failure = (result, self._failure)
        # The error's traceback holds this object and this frame, so a reference from either would make a cycle.
        error, self.error = self.error, None
        if error is None:
            return self.result
        try:
            raise error
        finally:
            del error, result
