"""The guard, through which every patched HTTP client sends its requests. It knows no client library itself."""

import time
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Any, ClassVar

from stormwatch.core import sums
from stormwatch.core.addresses import target_of
from stormwatch.core.keys import Edge, Service, edge_of
from stormwatch.core.policy import Level, Policy, SwitchRule
from stormwatch.guard.decision.decide import REFUSE_FOR, Allow, Refuse, Wait, decide
from stormwatch.guard.decision.limits import may_stop_first_attempts
from stormwatch.guard.runtime import waits
from stormwatch.guard.runtime.adapter import ClientAdapter
from stormwatch.guard.runtime.completion import OutcomeRecorder
from stormwatch.guard.runtime.deadlines import HEADER, current_deadline, should_send_deadline
from stormwatch.guard.runtime.decorated_call import DecoratedCall, current_call
from stormwatch.guard.runtime.in_flight import InFlightRequest, LocalAnswer, being_sent
from stormwatch.guard.runtime.limit_registry import limit_registry
from stormwatch.guard.runtime.outgoing import RECENT_URLS
from stormwatch.guard.runtime.process_limits import ProcessLimits
from stormwatch.guard.runtime.refusals import answer_refused, repeat_failure
from stormwatch.guard.runtime.retry_evidence import RetryEvidence
from stormwatch.guard.runtime.stack_witness import StackWitness
from stormwatch.guard.runtime.telemetry import GuardTelemetry

_SHORTEST_TIMEOUT = 0.001  # To a socket, a timeout of zero means "do not block".
_LONGEST_TIMEOUT = 1e6  # Sockets refuse a timeout that is much longer.
_KEY_CHANGED = "stormwatch did not send this retry, because its Idempotency-Key has changed."


class RequestGuard:
    """Gathers the facts about each request, asks `decide`, and then sends, delays or refuses the request.

    A fault in the guard never reaches the app: the request is then sent as if there were no guard.
    """

    # `stormwatch.testing` sets this. It returns what to answer in place of the target, or None to send the request.
    outage: ClassVar[Callable[[ClientAdapter, Any, Edge], Any] | None] = None

    def __init__(
        self, telemetry: GuardTelemetry, *, enforce: bool, highest: Level, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.telemetry = telemetry
        self.closed = False  # A patch cannot be undone once another library has patched over it. It then does nothing.
        self.limits = ProcessLimits(telemetry, enforce=enforce, highest=highest, clock=clock)
        self.policy = Policy()
        self.on_ended: Callable[[Edge], object] = id  # It is called in the call stack of each request that was sent.
        self._witness = StackWitness() if telemetry.counts_attempts else None
        self._outcomes = OutcomeRecorder(self.limits, telemetry)

    def apply(self, policy: Policy) -> None:
        self.policy = policy
        self.limits.apply(policy)

    def after_fork(self) -> None:
        self.limits.random.seed()

    def send(self, client: ClientAdapter, request: Any, transmit: Callable[[], Any]) -> Any:
        """Call `transmit`, which sends the request, unless the request is refused."""
        admitted = self._admit(client, request)
        if isinstance(admitted, Wait):
            waits.sleep(admitted.seconds)
            admitted = self._admit(client, request, has_waited=True)
        if not isinstance(admitted, InFlightRequest):
            return admitted.deliver() if isinstance(admitted, LocalAnswer) else transmit()
        try:
            with admitted:
                response = transmit() if admitted.stand_in is None else admitted.stand_in.deliver()
        except BaseException as error:
            self._finish(admitted, None, error)
            raise
        self._finish(admitted, response, None)
        return response

    async def send_async(self, client: ClientAdapter, request: Any, transmit: Callable[[], Awaitable[Any]]) -> Any:
        admitted = self._admit(client, request)
        if isinstance(admitted, Wait):
            await waits.sleep_async(admitted.seconds)
            admitted = self._admit(client, request, has_waited=True)
        if not isinstance(admitted, InFlightRequest):
            return await (admitted.deliver_async() if isinstance(admitted, LocalAnswer) else transmit())
        try:
            with admitted:
                response = await (transmit() if admitted.stand_in is None else admitted.stand_in.deliver_async())
        except BaseException as error:
            self._finish(admitted, None, error)
            raise
        self._finish(admitted, response, None)
        return response

    def _admit(
        self, client: ClientAdapter, request: Any, has_waited: bool = False
    ) -> InFlightRequest | LocalAnswer | Wait | None:
        """Returns the request to send, the answer to give instead, or a wait. None means to send it unguarded."""
        try:
            now = self.limits.clock()
            in_flight = None if self.closed else self._examine(client, request, now)
            if in_flight is None:
                return None
            switches = () if in_flight.context.switch_checked else self.limits.switches_on(in_flight.edge)
            if stop := self._check_limits(in_flight, switches, now, has_waited):
                return stop
            in_flight.evidence.sent(now, limited=bool(switches or in_flight.own_limits), switched=bool(switches))
            self.telemetry.count_start(in_flight.edge)
            if RequestGuard.outage and (answer := RequestGuard.outage(client, request, in_flight.edge)) is not None:
                in_flight.stand_in = LocalAnswer(answer, 0)
            return in_flight
        except Exception:
            self.telemetry.log_fault("the guard")
            return None

    def _examine(self, client: ClientAdapter, request: Any, now: float) -> InFlightRequest | None:
        """Work out the request's edge, what it repeats, and which call it belongs to."""
        outgoing = client.describe(request)
        context = self.telemetry.context_of(outgoing)
        if context is None:
            return None
        edge = _edge_at(context.service, outgoing.url, outgoing.model or context.model)
        if (outer := being_sent()) and outer.edge.target == edge.target:
            return None  # This client is the transport of another guarded client, which has dealt with the request.
        evidence = RetryEvidence(outgoing, (client, edge), context.root, now, self._witness)
        in_flight = InFlightRequest(client, request, edge, evidence, context, self.telemetry.counts_attempts)
        if evidence.looping and (call := current_call()):
            _join_call(in_flight, call)
        else:
            self._draw(in_flight)
            if limit_registry.declared and outgoing.protocol == "http":
                in_flight.own_limits = limit_registry.own_limits(edge)
        return in_flight

    def _draw(self, in_flight: InFlightRequest) -> None:
        """Give the request its call's random numbers: a retry or a redirected request reuses those drawn before."""
        evidence, redirect = in_flight.evidence, in_flight.evidence.redirect
        in_flight.ramp_draw = self.limits.random.random()
        if redirect and self.limits.switches_on(in_flight.edge) and redirect.leads_to(evidence.request):
            in_flight.ramp_draw, in_flight.shed_draw = redirect.ramp_draw, redirect.shed_draw
        if evidence.failure and evidence.refusable:
            in_flight.ramp_draw = evidence.failure.ramp_draw

    def _check_limits(
        self, in_flight: InFlightRequest, switches: tuple[SwitchRule, ...], now: float, has_waited: bool
    ) -> LocalAnswer | Wait | None:
        """Ask `decide` and act on what it says. Returns None if the request may be sent now."""
        if not switches and in_flight.evidence.request.protocol != "http":
            return None
        may_be_shed = may_stop_first_attempts(switches)
        if not (
            may_be_shed or in_flight.own_limits or (switches and in_flight.evidence.refusable) or current_deadline()
        ):
            return None  # Nothing could stop it, as is true of nearly every request.
        if in_flight.call and (answer := _check_decorated(in_flight, in_flight.call, now)):
            return answer
        if may_be_shed and in_flight.shed_draw is None:
            in_flight.shed_draw = self.limits.random.random()
        facts = in_flight.facts(now, has_waited=has_waited)
        limits = self.limits.on_edge(
            in_flight.edge, in_flight.own_limits, switches=switches, decorated=in_flight.call is not None
        )
        verdict = decide(facts, limits, now)
        if isinstance(verdict, Refuse):
            is_retry = (facts.is_retry and not facts.needs_switch) or verdict.reason == "retry"
            is_retry &= not in_flight.evidence.is_new_call  # An identical job is refused as a retry, but it is lost.
            answer = answer_refused(in_flight, verdict, now)
            self.telemetry.count_refusal(in_flight.edge, sums.REFUSED_RETRIES if is_retry else sums.REFUSED_CALLS)
            return answer
        if isinstance(verdict, Wait):
            return verdict
        if facts.is_retry and facts.is_overdue and in_flight.evidence.failure:
            in_flight.evidence.failure.at = now  # Only this one overdue retry goes out. The next is refused again.
        self._prepare(in_flight, verdict)
        return None

    def _prepare(self, in_flight: InFlightRequest, allowed: Allow) -> None:
        in_flight.permit = allowed.permit
        if allowed.would_refuse and not in_flight.paid_retry:  # The decorator has counted the retries that it pays for.
            self.telemetry.count_refusal(in_flight.edge, sums.WOULD_REFUSE)
        _apply_deadline(in_flight)
        if in_flight.call:
            in_flight.call.sending(in_flight.edge, in_flight.evidence.request)

    def _finish(self, in_flight: InFlightRequest, response: Any, error: BaseException | None) -> None:
        try:
            if in_flight.restore:
                in_flight.restore()
            self._outcomes.record(in_flight, response, error)
            if error is None or isinstance(error, Exception):  # Garbage collection can close a coroutine anywhere.
                self.on_ended(in_flight.edge)
        except Exception:
            self.telemetry.log_fault("the guard")


def _join_call(in_flight: InFlightRequest, call: DecoratedCall) -> None:
    """Make a request part of the call through the `retry` decorator that is running."""
    call.defer_to_inner_call(in_flight.edge)
    in_flight.call, in_flight.own_limits = call, call.own_limits(in_flight.edge)
    in_flight.ramp_draw, in_flight.shed_draw = call.outermost.ramp_draw, call.outermost.shed_draw
    in_flight.paid_retry = call.claim_retry(in_flight.edge, in_flight.evidence.request)


def _check_decorated(in_flight: InFlightRequest, call: DecoratedCall, now: float) -> LocalAnswer | None:
    """The decorator's own two rules: only it may retry, and a retry must keep its Idempotency-Key."""
    evidence, attempt = in_flight.evidence, call.outermost.current_attempt
    if in_flight.paid_retry and call.changes_key(evidence.request):
        attempt.key_changed = True
        return LocalAnswer(ValueError(_KEY_CHANGED), 0)
    failure = evidence.failure
    if failure and evidence.refusable and failure in attempt.failures and now - failure.at < REFUSE_FOR:
        return repeat_failure(in_flight, failure, now)
    return None


def _apply_deadline(in_flight: InFlightRequest) -> None:
    """Cap the request's timeouts at the time that is left, and pass the deadline on if the app asked for that."""
    deadline, set_deadline = current_deadline(), getattr(in_flight.client, "set_deadline", None)
    if deadline and set_deadline and (left := max(deadline.left(), _SHORTEST_TIMEOUT)) < _LONGEST_TIMEOUT:
        headers = {HEADER: str(int(left * 1000))} if should_send_deadline() else {}
        in_flight.restore = set_deadline(in_flight.request, left, headers)


@lru_cache(maxsize=RECENT_URLS)
def _edge_at(service: Service, url: str, model: str) -> Edge:
    return edge_of(service, target_of(url, was_sent=True), model)
