"""Asks the guard's `decide` about each request that reaches the proxy, and records how those that are sent end."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from stormwatch.core import sums
from stormwatch.core.attempts import Attempt, Outcome
from stormwatch.core.policy import Level, Mode, Policy
from stormwatch.core.semantics.billing import stage_sums
from stormwatch.guard.decision.breaker import BreakerPermit
from stormwatch.guard.decision.decide import Allow, PastFailure, Refuse, RequestFacts, Wait, decide
from stormwatch.guard.decision.limits import RetryLimits
from stormwatch.guard.runtime.answers import RecordedReply, unavailable
from stormwatch.guard.runtime.process_limits import ProcessLimits
from stormwatch.guard.runtime.retry_evidence import PAUSE
from stormwatch.proxy.counting import CountedCall, ProxyCounts
from stormwatch.proxy.history import PastRequest, RequestHistory
from stormwatch.proxy.requests import ProxiedRequest

_LONG_PAUSE = 4.0
_RETRY_REFUSED = "stormwatch refused this retry, under a kill switch or a limit."
_CAUSES = {"shed": "A kill switch is on.", "breaker": "The circuit breaker is open."}


class ProxyRefusal(NamedTuple):
    """The reply that an app gets, after a pause, in place of one from the upstream."""

    reply: RecordedReply
    pause: float


@dataclass(slots=True, eq=False)
class AdmittedRequest:
    """A request that may be sent. How it ends must be reported with `ProxyEnforcer.finish`."""

    request: ProxiedRequest
    call: CountedCall
    ramp_draw: float
    ordinal: int  # How many attempts its call has already sent.
    refusable: bool
    permit: BreakerPermit | None
    start: int = field(default_factory=time.time_ns)
    began: bool = False  # Whether a successful reply has begun.
    finished: bool = False


class ProxyEnforcer:
    """Applies the hub's switches and the standing limit. Only `apply` may be called from another thread."""

    def __init__(
        self,
        counts: ProxyCounts,
        mode: Mode,
        highest_level: Level,
        standing: RetryLimits | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._counts = counts
        self._observing = mode is Mode.OBSERVE
        self._standing = None if self._observing else standing
        self._limits = ProcessLimits(counts, enforce=mode is Mode.ENFORCE, highest=highest_level, clock=clock)
        self._history = RequestHistory()

    def apply(self, policy: Policy) -> None:
        if not self._observing:
            self._limits.apply(policy)

    def forget_old(self) -> None:
        self._history.forget_old(self._limits.clock())

    def admit(self, request: ProxiedRequest, *, has_waited: bool = False) -> AdmittedRequest | ProxyRefusal | Wait:
        limits, now = self._limits, self._limits.clock()
        past = self._history.find(request, now, switched=limits.enforce and bool(limits.switches_on(request.edge)))
        if past and not request.edge.model:  # A large body may name its model only at its end.
            request.edge = past.edge
        failure = past if past and _is_certain_repeat(request, past) else None
        ordinal = max(request.declared, past.attempts if past and past.status else 0)
        refusable = bool(request.declared or failure)
        facts = RequestFacts(
            failure.ramp_draw if failure else limits.random.random(),
            limits.random.random(),
            is_retry=refusable and ordinal > 0,
            was_shed=refusable and not ordinal,
            declared=request.declared > 0,
            failure=_past_failure(failure, now) if failure else None,
            has_waited=has_waited,
        )
        verdict: Allow | Wait | Refuse = Allow()
        if self._standing or limits.switches_on(request.edge):
            verdict = decide(facts, limits.on_edge(request.edge, self._standing), now)
        if isinstance(verdict, Wait):
            return verdict
        if isinstance(verdict, Refuse):
            is_retry = facts.is_retry or verdict.reason == "retry"
            self._counts.count_refusal(request.edge, sums.REFUSED_RETRIES if is_retry else sums.REFUSED_CALLS)
            return self._repeat(failure, request, now) if failure else self._refuse(request, facts, verdict, now)
        if verdict.would_refuse:
            self._counts.count_refusal(request.edge, sums.WOULD_REFUSE)
        if past:
            self._history.repeated(past, request)
        call = past.call if past else self._counts.new_call(request.purpose)
        self._counts.attempt_began(call)
        return AdmittedRequest(request, call, facts.ramp_draw, ordinal, refusable, verdict.permit)

    def note_reply(self, admitted: AdmittedRequest, headers: object) -> None:
        """Keep a reply's headers, which may say how much of a quota is left."""
        self._counts.note_reply(admitted.request.edge, headers, admitted.request.credential)

    def watch_for_billing(self, admitted: AdmittedRequest, reply: RecordedReply) -> None:
        """Have the body of a failure or a rejection searched for a billing code, once it has been copied."""
        reply.when_read(partial(self._counts.count_billing, admitted.request.edge, reply.status))

    def reply_began(self, admitted: AdmittedRequest) -> None:
        """Tell the budget and the breaker of a successful reply. They cannot wait for its body, which may never end."""
        admitted.began = True
        self._limits.record_outcome(admitted.request.edge, Outcome.OK, admitted.permit)

    def finish(
        self,
        admitted: AdmittedRequest,
        outcome: Outcome,
        reply: RecordedReply | None = None,
        *,
        cancelled: bool = False,
        error_name: str = "",
    ) -> None:
        """Record how an attempt ended, unless that has been done. `reply` is a copy of a failure's reply."""
        if admitted.finished:
            return
        admitted.finished = True
        request, call, start = admitted.request, admitted.call, admitted.start
        status, retry_after = (reply.status, reply.retry_after()) if reply else (status_for(outcome), None)
        if not admitted.began:
            self._limits.record_outcome(request.edge, outcome, admitted.permit, cancelled=cancelled, status=status)

        attempt = Attempt(request.edge, "http", call.operation, start, max(start, time.time_ns()), outcome)
        attempt.ordinal = attempt.own_ordinal = request.declared
        attempt.retry_after, attempt.likeness = retry_after, request.likeness
        attempt.trace_id, attempt.unrefusable = request.trace_id, not admitted.refusable
        attempt.further_sums = stage_sums(outcome, error_name, reply_began=admitted.began)
        self._counts.attempt_ended(call, attempt)
        request.credential = ""

        past = PastRequest(request, call, self._limits.clock(), admitted.ramp_draw, admitted.ordinal + 1)
        if outcome.failed:
            past.status, past.retry_after = status if status >= 400 else status_for(outcome), retry_after or 0
            past.set_cookie = bool(reply and reply.header("set-cookie"))
        self._history.add(past, reply)

    def _repeat(self, failure: PastRequest, request: ProxiedRequest, now: float) -> ProxyRefusal:
        """Answer a retry with a copy of the failure that it repeats, so that the app sees an error that it knows."""
        pause = now - (failure.refused_at if failure.refusals else failure.at)
        if not failure.refusals:
            failure.first_pause = pause
        failure.refusals, failure.refused_at = failure.refusals + 1, now
        if failure.refusals > 2 and pause >= max(_LONG_PAUSE, 2 * failure.first_pause):
            # This client ignores being told to stop, and its growing pauses would outlast the refusal. LangChain.js
            # does so. It stops at a 409, which unlike a 400 does not tell an app that its request can never work.
            reply = _made_reply(409, 0, _RETRY_REFUSED)
        else:
            reply = self._history.reply_for(failure, request) or _made_reply(failure.status, 0, _RETRY_REFUSED)
        return ProxyRefusal(reply, PAUSE if failure.refusals > 1 else 0)

    def _refuse(self, request: ProxiedRequest, facts: RequestFacts, refusal: Refuse, now: float) -> ProxyRefusal:
        """Answer a request that repeats no known failure."""
        status = refusal.switch.status if refusal.switch else 503
        reply = _made_reply(status, max(round(refusal.retry_after), 1), _CAUSES.get(refusal.reason, _RETRY_REFUSED))
        if refusal.reason != "breaker":
            # The refusal is remembered as a failure, or a call that was shed would get through by retrying.
            call, request.credential = self._counts.new_call(request.purpose), ""
            self._history.add(PastRequest(request, call, now, facts.ramp_draw, request.declared, status), reply)
        return ProxyRefusal(reply, PAUSE)


def status_for(outcome: Outcome) -> int:
    """The status that stands for a failure which has none of its own."""
    return {Outcome.TIMEOUT: 504, Outcome.RATE_LIMITED: 429}.get(outcome, 502)


def _is_certain_repeat(request: ProxiedRequest, past: PastRequest) -> bool:
    """Whether a request surely retries this one. With no body, or in another trace, it may be another user's."""
    return bool(
        past.status and (request.declared or (request.comparable and request.trace_id == past.request.trace_id))
    )


def _past_failure(failure: PastRequest, now: float) -> PastFailure:
    return PastFailure(now - failure.at, max(failure.at + failure.retry_after - now, 0), failure.refusals)


def _made_reply(status: int, retry_after: int, cause: str) -> RecordedReply:
    reply = unavailable(retry_after, cause)
    headers = [(name, value) for name, value in reply.headers if retry_after or name != "retry-after"]
    return replace(reply, status=status, reason="", headers=headers)
