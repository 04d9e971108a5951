"""What the guard does when a request that it let through has ended."""

import math
import time
from functools import lru_cache, partial
from typing import Any, NamedTuple

from stormwatch.core.attempts import NANOSECONDS, Attempt, Outcome
from stormwatch.core.keys import Edge
from stormwatch.core.semantics.billing import BILLING_STATUSES, billing_sums, stage_sums
from stormwatch.core.semantics.likeness import likeness_of_request
from stormwatch.core.semantics.outcomes import outcome_of_status
from stormwatch.core.semantics.streams import StreamError
from stormwatch.guard.decision.decide import PastFailure, RequestFacts, would_refuse_retry
from stormwatch.guard.runtime.adapter import count_nothing
from stormwatch.guard.runtime.answers import Answer, RecordedError, RecordedReply
from stormwatch.guard.runtime.deadlines import seconds_left
from stormwatch.guard.runtime.decorated_call import SentRequest
from stormwatch.guard.runtime.failure_cache import CachedFailure, current_task_cache
from stormwatch.guard.runtime.in_flight import InFlightRequest
from stormwatch.guard.runtime.incoming import BodyEnding, IncomingBody
from stormwatch.guard.runtime.limit_registry import limit_registry
from stormwatch.guard.runtime.outgoing import RECENT_URLS
from stormwatch.guard.runtime.process_limits import ProcessLimits
from stormwatch.guard.runtime.redirects import Redirect
from stormwatch.guard.runtime.telemetry import GuardTelemetry

_OK = Outcome.OK  # Looking a member up on its enum is slow, and this runs for every request.
_BODILESS_STATUSES = (101, 204)
_NOT_FOUND = 404
_likeness = lru_cache(maxsize=RECENT_URLS)(likeness_of_request)


class _Ending(NamedTuple):
    """How an attempt ended."""

    outcome: Outcome
    answer: Answer | None = None  # A copy of its failure or rejection, with which to answer a retry that is refused.
    cancelled: bool = False  # Whether the app gave up on it.
    in_body: bool = False  # Whether its reply began well.


_WHOLE = _Ending(_OK)


class OutcomeRecorder:
    """Remembers how each request ended, updates its edge's budget and breaker, and has it counted."""

    def __init__(self, limits: ProcessLimits, telemetry: GuardTelemetry) -> None:
        self._limits = limits
        self._telemetry = telemetry

    def record(self, in_flight: InFlightRequest, response: Any, error: BaseException | None) -> None:
        """Record a request that has got either a response or an error. A 2xx is recorded when its body ends."""
        status = in_flight.client.status(response) if error is None else 0
        outcome = outcome_of_status(status) if error is None else _outcome(in_flight, error)
        if outcome is None:
            if in_flight.permit:
                in_flight.permit.give_back()
            return
        cancelled = _is_cancellation(error)
        if status:
            self._telemetry.note_reply(in_flight.edge, response.headers, in_flight.evidence.request.credential)
        if limit_registry.states:  # Budgets and breakers cannot wait for a body, which may never end.
            self._limits.record_outcome(in_flight.edge, outcome, in_flight.permit, cancelled=cancelled, status=status)
        if outcome is _OK:
            _tell_call(in_flight, outcome, None, response.headers)
            self._follow_body(in_flight, response, status)
        else:
            may_be_retried = outcome.failed or _is_rejection(in_flight, outcome, error or status)
            answer = _answer(in_flight, response, error) if may_be_retried else None
            failure = self._end_attempt(in_flight, _Ending(outcome, answer, cancelled), response)
            _tell_call(in_flight, outcome, failure, getattr(response, "headers", {}))
            self._stop_client_retries(in_flight, response, failure)

    def _follow_body(self, in_flight: InFlightRequest, response: Any, status: int) -> None:
        headers, call = response.headers, in_flight.call
        call_attempt = call.current_attempt if call else None

        def on_end(how: BodyEnding) -> None:
            in_flight.evidence.counted_under.in_flight -= 1
            ending = _WHOLE if how is None else _ending_of_body(in_flight, status, headers, how)
            failure = self._end_attempt(in_flight, ending, None)
            if failure and call and call.current_attempt is call_attempt:
                _tell_call(in_flight, ending.outcome, failure, headers)

        if in_flight.evidence.redirect:  # It has been followed, and the app may send more while this body is open.
            current_task_cache().redirect = None
        in_flight.evidence.counted_under.in_flight += 1
        body = IncomingBody(headers, on_end, self._telemetry.log_fault)
        if status in _BODILESS_STATUSES:
            body.end()
        else:
            in_flight.client.follow(response, body)

    def _end_attempt(self, in_flight: InFlightRequest, ending: _Ending, response: Any) -> CachedFailure | None:
        outcome, answer = ending.outcome, ending.answer
        attempt, failure = _attempt(in_flight, outcome), None
        if in_flight.evidence.failure:
            in_flight.evidence.took((attempt.end - attempt.start) / NANOSECONDS)
        if answer is not None:
            self._note_billing(attempt, answer, ending)
        if answer is not None and outcome.failed:
            failure = self._remember_failure(in_flight, attempt, answer, ending)
        else:
            redirect = None if response is None else _redirect(in_flight, outcome, response)
            in_flight.evidence.answered(attempt.end, redirect)
            if answer is not None:
                self._remember_rejection(in_flight, attempt, answer)
        self._telemetry.count_attempt(in_flight.evidence.counted_under, attempt, in_flight.context)
        return failure

    def _note_billing(self, attempt: Attempt, answer: Answer, ending: _Ending) -> None:
        """Note whether a failure was probably billed, and have its body searched for a billing code."""
        error_name = answer.name if isinstance(answer, RecordedError) else ""
        attempt.further_sums = stage_sums(ending.outcome, error_name, reply_began=ending.in_body)
        if isinstance(answer, RecordedReply) and (ending.in_body or answer.status in BILLING_STATUSES):
            answer.when_read(partial(self._count_billing, attempt.edge, answer.status))

    def _count_billing(self, edge: Edge, status: int, body: str) -> None:
        try:  # This may run while the app reads the body, outside the guard's own `try`.
            if names := billing_sums(status, body, calls_model=bool(edge.model)):
                self._telemetry.count_billing(edge, names)
        except Exception:
            self._telemetry.log_fault("the guard")

    def _remember_failure(
        self, in_flight: InFlightRequest, attempt: Attempt, answer: Answer, ending: _Ending
    ) -> CachedFailure:
        """Keep a copy of the failure, so that a retry can be recognised and answered with it."""
        evidence, now = in_flight.evidence, self._limits.clock()
        if isinstance(answer, RecordedReply):
            attempt.retry_after = answer.retry_after()
        failure = CachedFailure(answer, now, evidence.ordinal + 1, in_flight.ramp_draw, evidence.operation)
        failure.needs_switch = ending.in_body or evidence.request.protocol != "http"
        if ending.cancelled:
            failure.cancelled_after = (attempt.end - attempt.start) / NANOSECONDS
        evidence.failed(failure, cancelled_since=attempt.start if ending.cancelled else math.inf)
        return failure

    def _remember_rejection(self, in_flight: InFlightRequest, attempt: Attempt, answer: Answer) -> None:
        evidence, demands_credentials = in_flight.evidence, attempt.outcome is Outcome.UNAUTHORIZED
        if demands_credentials and evidence.failure is None:
            attempt.operation = object()  # The matcher must not take the next user's 401 for a repeat of this one.
        now = self._limits.clock()
        rejection = CachedFailure(answer, now, evidence.ordinal + 1, in_flight.ramp_draw, attempt.operation)
        rejection.demands_credentials = demands_credentials
        evidence.rejected(rejection)

    def _stop_client_retries(self, in_flight: InFlightRequest, response: Any, failure: CachedFailure | None) -> None:
        """Save the client from waiting for a retry that would be refused."""
        if in_flight.call:  # The decorator is the only layer that may retry.
            in_flight.client.stop_retrying(in_flight.request, response, count_nothing)
        elif self._would_refuse_retry(in_flight, failure):
            in_flight.client.stop_retrying(
                in_flight.request, response, partial(self._telemetry.count_refusal, in_flight.edge)
            )

    def _would_refuse_retry(self, in_flight: InFlightRequest, failure: CachedFailure | None) -> bool:
        limits, edge, now = self._limits, in_flight.edge, self._limits.clock()
        last = PastFailure(retry_after_left=failure.retry_after_left(now) if failure else 0)
        retry = RequestFacts(in_flight.ramp_draw, is_retry=True, failure=last, seconds_left=seconds_left())
        if failure and last.retry_after_left > retry.seconds_left:
            return True
        # If the caller loops with no wait of its own, the client's wait is all that slows it, so that wait must stay.
        enforced = limits.enforce and (in_flight.own_limits or limits.switches_on(edge))
        if in_flight.evidence.caller_never_waits or not enforced:
            return False
        return would_refuse_retry(retry, limits.on_edge(edge, in_flight.own_limits), now)


def _answer(in_flight: InFlightRequest, response: Any, error: BaseException | None) -> Answer:
    if error is None:
        return in_flight.client.record(response)
    return RecordedError(in_flight.client.timeout(in_flight.request) if _is_cancellation(error) else error)


def _ending_of_body(in_flight: InFlightRequest, status: int, headers: Any, how: BaseException | StreamError) -> _Ending:
    """A refused retry gets the same status, and meets the same error where the app met it: in reading the body."""
    copied = [(str(name), value) for name, value in headers.items() if value.isascii()]
    reply = RecordedReply(status, "OK", copied)
    if isinstance(how, StreamError):
        outcome, reply.body = outcome_of_status(how.status), how.event
        may_be_retried = outcome.failed or _is_rejection(in_flight, outcome, how.status)
        return _Ending(outcome, reply if may_be_retried else None, in_body=True)
    if (broken := _outcome(in_flight, how)) is None:
        return _WHOLE
    if _is_cancellation(how):
        return _Ending(broken, _answer(in_flight, None, how), cancelled=True, in_body=True)
    reply.read_error = RecordedError(how)
    return _Ending(broken, reply if broken.failed or _is_rejection(in_flight, broken, how) else None, in_body=True)


def _tell_call(in_flight: InFlightRequest, outcome: Outcome, failure: CachedFailure | None, headers: Any) -> None:
    """Tell the `retry` decorator how a request went, if the request was made under it."""
    if in_flight.call:
        sent = SentRequest(in_flight.edge, in_flight.evidence.endpoint, outcome, failure, "content-length" in headers)
        in_flight.call.ended(sent, headers.get("content-type", ""))


def _outcome(in_flight: InFlightRequest, error: BaseException) -> Outcome | None:
    """How a request that raised an error ended, or None if that says nothing about its target."""
    if isinstance(error, Exception):
        return in_flight.client.outcome(error)
    return None if isinstance(error, KeyboardInterrupt | SystemExit | GeneratorExit) else Outcome.TIMEOUT


def _is_rejection(in_flight: InFlightRequest, outcome: Outcome, status_or_error: int | BaseException) -> bool:
    """Whether repeating the request would be a retry. A 404 is often "not there yet", which an app may wait out."""
    is_refused = outcome is Outcome.REJECTED or outcome is Outcome.UNAUTHORIZED
    if not (is_refused and in_flight.counted):
        return False
    if isinstance(status_or_error, int):
        return status_or_error != _NOT_FOUND
    is_rejection = getattr(in_flight.client, "is_rejection", None)
    return bool(is_rejection and is_rejection(status_or_error))


def _is_cancellation(error: BaseException | None) -> bool:
    return error is not None and not isinstance(error, Exception)


def _attempt(in_flight: InFlightRequest, outcome: Outcome) -> Attempt:
    evidence, request, start = in_flight.evidence, in_flight.evidence.request, in_flight.start
    attempt = Attempt(in_flight.edge, request.protocol, evidence.operation, start, max(start, time.time_ns()), outcome)
    if evidence.proven or in_flight.paid_retry:  # The matcher finds the other retries, and counts them as inferred.
        attempt.ordinal = max(evidence.ordinal if evidence.proven else 0, in_flight.paid_retry)
    attempt.own_ordinal = evidence.declared
    # With a likeness, the matcher could pair a new call with the last call's failure on the same thread.
    if not evidence.is_new_call or evidence.counted_under.linked:
        attempt.likeness = _likeness(request.method, request.url)
    attempt.hidden_retries = in_flight.resends
    attempt.may_hide_retries = attempt.protocol == "rpc"  # gRPC's own retry policy runs beneath the guard.
    attempt.trace_id, attempt.sampled = in_flight.context.trace_id, in_flight.context.sampled
    attempt.unrefusable = not (evidence.is_within_reach or in_flight.call)
    return attempt


def _redirect(in_flight: InFlightRequest, outcome: Outcome, response: Any) -> Redirect | None:
    if outcome not in (Outcome.REDIRECTED, Outcome.UNAUTHORIZED):
        return None
    evidence, headers = in_flight.evidence, response.headers
    lacked_credentials = "www-authenticate" in headers and evidence.fingerprint().anonymous
    url, location = evidence.endpoint[1], headers.get("location", "")
    return Redirect(url, location, lacked_credentials, in_flight.ramp_draw, in_flight.shed_draw)
