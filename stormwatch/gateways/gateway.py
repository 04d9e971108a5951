"""Defines what the driver of every kind of gateway must do, and what it is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from stormwatch.core.counts import Row
from stormwatch.core.errors import ExplainedError
from stormwatch.core.keys import Edge, Service
from stormwatch.core.policy import ANY, TIGHT_RETRIES_PER_SUCCESS, Level, Scope, SwitchRule
from stormwatch.core.retry_layers import CallSite
from stormwatch.core.semantics.edges import target_of_upstream
from stormwatch.core.wire import Shortfall

PARTS = 10_000
"""Gateways need whole numbers, so a share is given as so many parts in this number."""


class GatewayError(ExplainedError):
    """The gateway cannot be reached, or refused a change. The message is for the user, and says which."""


@dataclass(frozen=True, slots=True)
class SwitchStep:
    """One switch at one step of its release. `released` is the share of traffic for which it has been lifted."""

    rule: SwitchRule
    released: float = 0.0

    @property
    def cut(self) -> int:
        """How many requests in `PARTS` may not be retried."""
        allowed = TIGHT_RETRIES_PER_SUCCESS if self.rule.level is Level.TIGHT else 0
        return round(PARTS * (1 - self.released) * (1 - allowed))

    @property
    def shed(self) -> int:
        """How many callers in `PARTS` are refused."""
        return round(PARTS * (1 - self.released) * self.rule.share)

    def shortfall(self, text: str, *, enforces: bool = True) -> Shortfall:
        return Shortfall(text, enforces, (self.rule.id,))


@dataclass(frozen=True, slots=True)
class GatewayIdentity:
    """The service that a gateway belongs to, and the names under which its upstreams are counted."""

    owner: Service
    aliases: Mapping[str, str] = field(default_factory=dict)

    def edge(self, upstream: str) -> Edge:
        return Edge(*self.owner, target_of_upstream(upstream, self.aliases))

    def covers(self, step: SwitchStep, upstream: str) -> bool:
        return step.rule.scope.covers(self.edge(upstream))

    def unknown_targets(self, steps: Sequence[SwitchStep], upstreams: Sequence[str]) -> list[Shortfall]:
        """Return a shortfall for each switch that covers none of these upstreams."""
        return [
            step.shortfall("has no upstream of that name", enforces=False)
            for step in steps
            if not any(self.covers(step, upstream) for upstream in upstreams)
        ]


class Gateway(Protocol):
    """The driver of one gateway, which applies switches to it and reads its counts."""

    kind: str

    def enforce(self, steps: Sequence[SwitchStep]) -> list[Shortfall]:
        """Make these the only switches in force and read them back, or raise GatewayError. Return the shortfalls.

        This is called every second, so it must be cheap when nothing has changed. Keep what must be restored in the
        gateway and not in memory, since the process that made a change may not be the one that undoes it.
        """

    def count(self, now: float) -> list[Row]:
        """Return the counts since the last call, or raise GatewayError."""

    def call_sites(self) -> Mapping[Edge, Sequence[CallSite]]:
        """Return the gateway's own retry settings for each upstream, as with no switch on, or raise GatewayError."""


def serves(owner: Service, scope: Scope) -> bool:
    """Return whether a switch's scope reaches this gateway. One whose service is `*`, such as a mesh, serves all."""
    return (replace(scope, service=ANY) if owner.service == ANY else scope).covers_service(owner)
