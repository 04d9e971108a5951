"""Defines a switch, the request that creates one, and the states that it goes through."""

from dataclasses import dataclass, field
from enum import StrEnum

from stormwatch.core.policy import ANY, Level, Scope, SwitchRule
from stormwatch.core.storms import Storm
from stormwatch.hub.switches.load import ScopeLoad

MAX_SECONDS = 7 * 86_400
DEFAULT_STATUS = 503
AUTOPILOT = "autopilot"  # The name of the autopilot in switches and in the audit log.


class SwitchState(StrEnum):
    """Where a switch is in its life."""

    SCHEDULED = "scheduled"  # Its start has not come, so no enforcer has been told of it.
    ON = "on"
    # An operator released it. It lets retries back gradually, as fast as the edge's health allows.
    RELEASING = "releasing"
    EXPIRING = "expiring"  # Its time ran out. It lets retries back gradually, whatever the edge's health.
    ENDED = "ended"


@dataclass(frozen=True, slots=True)
class SwitchRequest:
    """What an operator asks for when setting a switch. `share` and `status` apply only to the level shed."""

    level: Level
    scope: Scope = field(default_factory=Scope)
    reason: str = ""
    seconds: float = 3600
    share: float | None = None
    status: int | None = None
    starts_at: float | None = None  # None means now.
    is_scoped: bool = False  # The operator may act only on some services.


@dataclass(frozen=True, slots=True)
class SwitchVerdict:
    """Whether a switch helped. `code` is for scripts, such as "helped" or "hurting", and `text` is for people."""

    code: str
    text: str


@dataclass(frozen=True, slots=True)
class SwitchChange:
    """Who changed a switch, and when. `action` is the name of the change in the audit log."""

    actor: str
    action: str
    at: float


@dataclass(frozen=True, slots=True)
class SwitchOverlap:
    """How the other switches on the same targets bear on a switch's verdict. Each is given by its id."""

    beside: tuple[str, ...] = ()  # These were on when it was first judged.
    together: tuple[str, ...] = ()  # These were set at about the same time, so their effects cannot be told apart.
    outranked_by: str = ""  # When it was first judged, this one already refused all that it would.
    interrupted_by: str = ""  # This one has been set or has ended since, so the verdict is kept as it was.
    judged_after: float = 0  # The verdict uses only the traffic from this many seconds after the switch was set.


@dataclass(frozen=True, slots=True)
class AutopilotState:
    """What the autopilot knows of a switch that it set. It is stored with the switch, so the next leader has it too."""

    share_of_calls: float = 1  # The switch applies only to this share of the calls.
    on_trial: bool = False  # The autopilot has not yet decided whether to keep it.
    widened_after: float = 0  # It has had its present share since this many seconds after it was set.
    call_seconds: float = 0  # How long a call took just before it was set.
    is_proven: bool = True  # False if it was kept only because the retries rescued nobody, as in a total outage.
    usual: ScopeLoad | None = None  # The switch's own `usual`, while that is raised to let a release go ahead.
    releases: int = 0  # How often the autopilot has begun to release a cut of this storm.
    undone_as: str = ""  # If the autopilot undid it: "hurts", "unclear" or "withdrawn".
    lost_in_trial: float = 0  # The share of calls that got no answer just before it was undone.
    taken_by: str = ""  # This person changed it, so it is theirs.
    overruled: bool = False  # That person released it.


@dataclass(frozen=True, slots=True)
class Switch:
    """One kill switch, which cuts retries or sheds calls in a scope until it is released or expires.

    Times are seconds since the epoch. The hub stores these fields by name, so give a new one a default and never rename
    one.
    """

    id: str
    scope: Scope
    level: Level
    reason: str
    actor: str
    created_at: float
    expires_at: float
    # When the gradual release begins, at `expires_at` at the latest. To pause a release, the hub moves this later.
    ramp_at: float
    share: float = 0.0
    status: int = DEFAULT_STATUS
    state: SwitchState = SwitchState.ON
    ended_at: float | None = None
    revision: int = 1  # This rises with each change of state or expiry, so an operator cannot act on an outdated view.
    before: ScopeLoad = field(default_factory=ScopeLoad)  # The scope's traffic just before the switch was set.
    usual: ScopeLoad = field(default_factory=ScopeLoad)  # The scope's traffic outside storms.
    verdict: SwitchVerdict | None = None
    note: str = ""  # Why a release is waiting, or why the switch came back.
    counts_rejections: bool = False  # Its callers were retrying answers such as 400, so those count as failures.
    overlap: SwitchOverlap = field(default_factory=SwitchOverlap)
    last_change: SwitchChange | None = None  # It is None until the switch is changed after being set.
    autopilot: AutopilotState | None = None  # It is None if a person set the switch.
    # When it is to start. Once it has started this is None, and `created_at` is the time at which it did.
    starts_at: float | None = None
    is_scoped: bool = False  # The person whose switch it is may act only on some services.

    @property
    def has_started(self) -> bool:
        return self.starts_at is None

    @property
    def is_autopilots(self) -> bool:
        """Whether the autopilot set it, and no person has changed it since."""
        return self.autopilot is not None and not self.autopilot.taken_by

    @property
    def share_of_calls(self) -> float:
        """The share of calls that it applies to while it is on. Only a trial of the autopilot leaves some out."""
        return self.autopilot.share_of_calls if self.autopilot else 1

    @property
    def rule(self) -> SwitchRule:
        if self.share_of_calls < 1:  # To an enforcer, a trial is a ramp with one step.
            ramp = ((1 - self.share_of_calls, self.expires_at - self.created_at),)
            return SwitchRule(self.id, self.scope, self.level, self.created_at, ramp=ramp)
        return SwitchRule(self.id, self.scope, self.level, self.ramp_at, self.share, self.status)

    def is_same_as(self, request: SwitchRequest) -> bool:
        """Whether the request asks to refuse exactly what this switch refuses, and this one is a person's."""
        asked = request.scope, request.level, request.share or 0, request.status or DEFAULT_STATUS
        return asked == (self.scope, self.level, self.share, self.status) and not self.is_autopilots

    def covers(self, storm: Storm) -> bool:
        scope = self.scope
        return (
            scope.covers(storm.edge)
            and (storm.route is None or scope.route in (ANY, storm.route))
            and (storm.client is None or scope.client in (ANY, storm.client))
        )
