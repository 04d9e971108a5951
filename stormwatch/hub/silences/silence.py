"""Defines a silence, and decides what it covers."""

from dataclasses import dataclass
from enum import StrEnum

from stormwatch.core.keys import Edge
from stormwatch.core.policy import ANY, Scope
from stormwatch.core.storms import Storm


class SilenceState(StrEnum):
    """Where a silence is in its life."""

    PENDING = "pending"
    ACTIVE = "active"
    ENDED = "ended"


@dataclass(frozen=True, slots=True)
class Silence:
    """A span of time in which the storms in a scope page nobody.

    Times are seconds since the epoch. The hub stores these fields by name, so give a new one a default and never rename
    one.
    """

    id: str
    scope: Scope
    reason: str
    actor: str
    created_at: float
    starts_at: float
    ends_at: float
    ended_by: str = ""  # Who ended it early. `ends_at` is then the time at which they did.

    def state(self, now: float) -> SilenceState:
        if self.ended_by or now >= self.ends_at:
            return SilenceState.ENDED
        return SilenceState.ACTIVE if now >= self.starts_at else SilenceState.PENDING

    def covers(self, scope: Scope) -> bool:
        """Whether all of `scope` is silenced. Whatever lies partly outside a silence must still page."""
        own, edge = self.scope, Edge(scope.environment, scope.site, scope.service, scope.target, scope.model)
        return own.covers(edge) and own.route in (ANY, scope.route) and own.client in (ANY, scope.client)


def scope_of(storm: Storm) -> Scope:
    """The narrowest scope that holds all of a storm. A storm on a pool of addresses has no one target."""
    target = ANY if storm.pool else storm.target or ANY
    return Scope(*storm.owner, target, storm.model or ANY, storm.route or ANY, storm.client or ANY)
