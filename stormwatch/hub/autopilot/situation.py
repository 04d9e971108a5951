"""Defines all that the autopilot's decisions may read, and the actions that they return."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from stormwatch.core.keys import Edge
from stormwatch.core.policy import ANY, Level, Scope
from stormwatch.core.storms import Storm
from stormwatch.hub.autopilot.config import AutopilotConfig
from stormwatch.hub.switches.load import ScopeLoad
from stormwatch.hub.switches.switch import Switch

HOLD_SECONDS = 1800
"""A switch that the autopilot keeps expires after this long, unless the autopilot is still there to renew it."""

ACKNOWLEDGED_SECONDS = 1800


class ActionKind(StrEnum):
    """What the autopilot does. Scripts read these as `storms[].autopilot[].action`."""

    TRIED = "tried"  # It cut the retries of a share of the calls.
    CUT = "cut"  # It cut them all at once, because the edge had collapsed.
    REPLACED = "replaced"  # It set a switch in place of a person's that expired.
    WIDENED = "widened"
    KEPT = "kept"
    UNDONE = "undone"
    RENEWED = "renewed"
    RELEASED = "released"
    WOULD_TRY = "would_try"
    WOULD_CUT = "would_cut"
    WOULD_REPLACE = "would_replace"
    STOOD_BY = "stood_by"


class AutopilotAction(NamedTuple):
    """One decision, with the figures behind it in `text`."""

    kind: ActionKind
    text: str
    subject: str  # An action that changes no switch is noted on a storm only once for each subject.
    storms: Sequence[Storm]  # It is noted on these.
    switch: Switch | None = None  # The switch as it should now be. A new one has no id.
    reason: str = ""  # The part of `text` that says why, for the audit log.


@dataclass(frozen=True, slots=True)
class Situation:
    """The fleet at one moment. The functions read counts that are already in memory."""

    now: float
    config: AutopilotConfig
    paused_by: str
    storms: Sequence[Storm]  # The open ones.
    live: Collection[Switch]
    ended: Collection[Switch]  # Those that ended since a while before the oldest critical storm began.
    load: Callable[[Scope, int], ScopeLoad]  # The traffic in a scope during its last so many complete seconds.
    load_under: Callable[[Switch, int], ScopeLoad]
    usual_load: Callable[[Scope], ScopeLoad]
    delay: Callable[[Scope], int]  # How many seconds ago a scope's last complete second was.
    edges_in: Callable[[Scope], Collection[Edge]]
    reaches: Callable[[Scope, Level, int], bool]  # Whether anything would enforce a switch, by so many seconds' counts.
    held_back: Callable[[Switch], Sequence[Edge]]  # The edges on which a switch is refusing many retries.
    is_silenced: Callable[[Edge], bool]

    @property
    def own(self) -> list[Switch]:
        return [switch for switch in self.live if switch.is_autopilots]

    def storms_under(self, switch: Switch) -> list[Storm]:
        """The open storms of the incidents that a switch bears on."""
        incidents = {storm.incident_id for storm in self.storms if switch.covers(storm)}
        return [storm for storm in self.storms if storm.incident_id in incidents]

    def bearing_on(self, switch: Switch) -> list[Storm]:
        """The storms whose acknowledgement holds a switch back. One team's does not count for another's switch."""
        storms = self.storms_under(switch)
        return [each for each in storms if switch.covers(each) or is_acknowledged_for_all(each)]

    def acknowledged_by(self, storms: Sequence[Storm]) -> str:
        """Who has acknowledged any of these storms lately, or "" if nobody has."""
        given = (storm.acknowledgement for storm in storms if storm.acknowledgement)
        return next((each.actor for each in given if self.now - each.at < ACKNOWLEDGED_SECONDS), "")


def is_acknowledged_for_all(storm: Storm) -> bool:
    """Whether a storm's acknowledgement is from someone who may act on its whole incident."""
    return bool(storm.acknowledgement and storm.acknowledgement.incident_id)


def includes(wide: Scope, narrow: Scope) -> bool:
    """Whether a switch on one scope applies to all the traffic in another."""
    edge = Edge(narrow.environment, narrow.site, narrow.service, narrow.target, narrow.model)
    callers_match = wide.route in (ANY, narrow.route) and wide.client in (ANY, narrow.client)
    return wide.covers(edge) and wide.gateway_only == narrow.gateway_only and callers_match
