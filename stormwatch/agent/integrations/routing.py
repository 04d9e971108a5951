"""Follows a request through a router that picks a deployment for each attempt, as LiteLLM's does.

A second attempt on an edge is a retry, even with another API key. The first attempt on another edge is a failover, and
counts as a new call.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

from stormwatch.agent.api.breakers import report_edge_breaker
from stormwatch.agent.tracing.manual_root import ManualRoot
from stormwatch.agent.tracing.reporter import Reporter
from stormwatch.core import sums
from stormwatch.core.attempts import Attempt, Outcome
from stormwatch.core.bounded import BoundedDict
from stormwatch.core.breakers import BreakerState
from stormwatch.core.keys import Edge
from stormwatch.core.policy import SwitchRule
from stormwatch.guard.decision.decide import RequestFacts
from stormwatch.guard.runtime.request_guard import RequestGuard
from stormwatch.guard.runtime.telemetry import RequestContext
from stormwatch.spans.root_state import RootSpanState

_MAX_DEPLOYMENTS = 10_000


class DeploymentRegistry:
    """Remembers the edge that each deployment sends to, and which deployments the router has cooled down.

    A cooldown opens a deployment's breaker, its next attempt half-opens it, and only an answer closes it. If the end of
    a cooldown closed it, one long outage would page as a flapping breaker.
    """

    def __init__(self) -> None:
        self.edge_of_pool = BoundedDict[Hashable, Edge](_MAX_DEPLOYMENTS)
        self._edges = BoundedDict[str, Edge](_MAX_DEPLOYMENTS)
        self._cooled = BoundedDict[str, Edge](_MAX_DEPLOYMENTS)

    def learn(self, name: str, pool: Hashable, edge: Edge) -> None:
        """Note the edge of a deployment and of its pool, which is all the deployments that send to the same place."""
        self._edges.put(name, edge)
        if pool is not None:
            self.edge_of_pool.put(pool, edge)

    def cooled(self, name: str) -> None:
        if edge := self._edges.get(name):
            self._cooled.put(name, edge)
            report_edge_breaker(edge, BreakerState.OPEN, name)

    def is_cooled(self, name: str) -> bool:
        return name in self._cooled

    def probed(self, name: str, *, failed: bool) -> None:
        """Note how an attempt on a deployment that was cooled down has ended."""
        if edge := self._cooled.get(name):
            report_edge_breaker(edge, BreakerState.HALF_OPEN, name)
            if not failed:
                del self._cooled[name]
                report_edge_breaker(edge, BreakerState.CLOSED, name)


@dataclass(slots=True)
class _DeploymentChoice:
    """The deployment that the router picked for one attempt."""

    deployment: str
    model: str
    pool: Hashable
    switch_checked: bool  # Whether the switches were checked before the router picked it.
    probe: bool
    # Whether the next request is the attempt itself, and not one for a token, an image or a guardrail.
    sending: bool = False


# These are not kept on the `RoutedRequest`, because one request can make several calls at the same time.
_offered: ContextVar[Mapping[str, tuple[Hashable, bool]]] = ContextVar("stormwatch_offered")
_choice: ContextVar[_DeploymentChoice | None] = ContextVar("stormwatch_choice", default=None)


class RoutedRequest(ManualRoot):
    """One inbound request to the router, with the attempts that the router makes for it."""

    def __init__(
        self, reporter: Reporter, route: str, guard: RequestGuard, deployments: DeploymentRegistry, task_id: int
    ) -> None:
        super().__init__(reporter, route, RootSpanState())
        self.guard = guard
        self.task_id = task_id
        self.error = False
        self.has_routed = False
        self.last_error: Exception | None = None
        self._deployments = deployments
        self._failures: Counter[Edge] = Counter()
        # These are drawn once for the request, or it could get past a switch by retrying.
        self._ramp_draw, self._shed_draw = guard.limits.random.random(), guard.limits.random.random()
        self._shed = False

    def allow(self, pools: Mapping[str, Hashable]) -> list[str] | SwitchRule:
        """The deployments that the next attempt may go to, or the switch that leaves none.

        Refusing here and not on the wire steers a retry to another pool, and never gets a deployment cooled down.
        """
        limits = self.guard.limits
        edges = {name: self._deployments.edge_of_pool.get(pool) for name, pool in pools.items()}
        refusing = {edge: rule for edge in set(edges.values()) if edge and (rule := self._refusing_switch(edge))}
        allowed = [name for name, edge in edges.items() if edge not in refusing]
        if not allowed:
            edge, rule = next(iter(refusing.items()))
            retry = edge in self._failures or self._shed
            refused = sums.REFUSED_RETRIES if retry else sums.REFUSED_CALLS
            self.guard.telemetry.count_refusal(edge, refused if limits.enforce else sums.WOULD_REFUSE)
            if limits.enforce:
                self._shed |= not retry
                return rule
        _offered.set({name: (pool, edges[name] is not None) for name, pool in pools.items()})
        return allowed if limits.enforce else list(pools)

    def choose(self, deployment: str, model: str) -> None:
        self.has_routed, self.last_error = True, None
        if deployment:
            pool, switch_checked = _offered.get({}).get(deployment, (None, False))
            is_probe = self._deployments.is_cooled(deployment)
            _choice.set(_DeploymentChoice(deployment, model, pool, switch_checked, is_probe))

    def about_to_send(self) -> None:
        if choice := _choice.get():
            choice.sending = True

    def chosen_failed(self, error: Exception) -> None:
        self.last_error = error
        _choice.set(None)
        _offered.set({})

    def finish(self) -> None:
        if not self.root_ended:
            self.close()
            self.last_error = None
            self.count(error=self.error)

    def adjust_context(self, context: RequestContext) -> RequestContext:
        context, choice = super().adjust_context(context), _choice.get()
        if choice is None or not choice.sending:
            return context
        # A stream ends in another task, so the choice must travel with the request.
        adjust, model = partial(self._adjust_attempt, choice), context.model or choice.model
        return context._replace(model=model, switch_checked=choice.switch_checked, adjust_attempt=adjust)

    def _adjust_attempt(self, choice: _DeploymentChoice, attempt: Attempt) -> None:
        if not choice.sending:
            return
        choice.sending = False
        self._deployments.learn(choice.deployment, choice.pool, attempt.edge)
        if choice.probe:
            self._deployments.probed(choice.deployment, failed=attempt.outcome.failed)
        attempt.operation, attempt.ordinal = "deployment", self._failures[attempt.edge]
        attempt.likeness = None  # The router has said which attempts are retries, so the matcher must not guess.
        for failure in self.root_state.unresolved or ():
            if failure.fallback:  # It stays a failover, even if the router now comes back to that edge.
                self.root_state.drop_failure(failure)
        if attempt.outcome is Outcome.OK:
            self._failures.clear()  # After a success, the next request is a new call, as in a loop of tool calls.
        else:
            self._failures[attempt.edge] += 1

    def _refusing_switch(self, edge: Edge) -> SwitchRule | None:
        facts = RequestFacts(self._ramp_draw, self._shed_draw, is_retry=edge in self._failures)
        refusal = self.guard.limits.check_switches(edge, facts)
        return refusal.switch if refusal else None
