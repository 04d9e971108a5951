"""Storms, with their evidence and their causes, as the detector reports them."""

from copy import copy
from dataclasses import dataclass, field, replace
from enum import StrEnum

from stormwatch.core.costs import StormCost
from stormwatch.core.keys import Edge, Service
from stormwatch.core.notes import NoteCode
from stormwatch.core.page_delivery import PageDelivery
from stormwatch.core.policy import Level, Scope

DRILL_SITE = "stormwatch-drill"
"""The site of a simulation that is played into a hub. Counts of different sites never mix, so real ones are safe."""


class StormKind(StrEnum):
    """Which rule found a storm."""

    AMPLIFICATION = "amplification"
    RATE_LIMIT = "rate_limit"
    CLIENT_LOOP = "client_loop"  # It has a route, and its target is empty.
    BREAKER_FLAP = "breaker_flap"
    OUTAGE = "outage"  # The caller's own protection is refusing calls. It is only ever a warning.


class Severity(StrEnum):
    """How urgent a storm is. Only a critical storm pages."""

    WARNING = "warning"
    CRITICAL = "critical"


class StormState(StrEnum):
    """Whether a storm is still going on."""

    ACTIVE = "active"
    CONTAINED = "contained"  # The load is back to normal, and a switch or a budget is in force.
    RESOLVED = "resolved"
    UNKNOWN = "unknown"  # Its source has stopped reporting.


@dataclass(slots=True)
class Evidence:
    """The figures behind a verdict. A figure that is None is unknown."""

    basis: str = "retries"  # "retries", "ratio", "429s", "callers", "flaps", "refusals" or "breaker".
    amplification: float | None = None
    rate_limited_share: float | None = None  # The share of attempts that got a 429 and did not fail over.
    error_rate: float | None = None  # The service's inbound errors over the last 60 s.
    note: str = ""  # Why this is only a warning, where the figures do not say.
    flaps: int | None = None  # How often the edge's breakers flapped in the last ten minutes.
    note_code: str = ""  # The `NoteCode` of `note`. Some stored storms have a note with no code.
    refused_share: float | None = None  # In an outage, the share of calls that a refusal ended.

    def with_note(self, code: NoteCode | None) -> "Evidence":
        """Return a copy that has this note, or no note."""
        return replace(self, note=code.sentence if code else "", note_code=code.value if code else "")


@dataclass(frozen=True, slots=True)
class Finding:
    """One fault in the way that a service retries, such as a lack of backoff."""

    code: str
    text: str  # The evidence, then the change that would fix it.
    figures: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class RetryLayer:
    """One place in a call chain, with the most attempts that it was seen to make of one call."""

    service: str
    target: str
    model: str
    attempts: int
    part: str = ""  # Where one process has several layers: "queue", "loop" or "client".


@dataclass(frozen=True, slots=True)
class IncidentOrigin:
    """The service or target whose trouble probably started an incident."""

    service: str  # It is empty unless the target is a service that reports.
    target: str
    model: str = ""
    failing: float | None = None  # The highest share of its requests that failed.
    targets: int = 0  # Where the service is a caller, how many of its targets went wrong together.


@dataclass(frozen=True, slots=True)
class ProposedSwitch:
    """A switch that would take load off an incident."""

    level: Level
    scope: Scope


@dataclass(frozen=True, slots=True)
class LoadShare:
    """One service's share of the attempts that a target receives."""

    service: str
    share: float


@dataclass(frozen=True, slots=True)
class Incident:
    """A summary of the storms that have one cause."""

    storms: int
    origin: IncidentOrigin
    switches: tuple[ProposedSwitch, ...]  # The one that takes off the most load comes first.
    doubts: tuple[str, ...] = ()  # Sentences on why the storms may have been grouped wrongly.
    # Only a hub fills these in, because they depend on the latest traffic and on the processes that are connected.
    senders: tuple[LoadShare, ...] = ()  # The largest senders to the origin, largest first.
    out_of_reach: tuple[str, ...] = ()  # Sentences on the storms that no switch can reach, each with its remedy.


@dataclass(frozen=True, slots=True)
class StormAcknowledgement:
    """A person's word that they are handling a storm."""

    actor: str
    at: float
    note: str = ""
    incident_id: str = ""  # Storms that join this incident share it. It is empty if it covers only some storms.


@dataclass(frozen=True, slots=True)
class StormSilence:
    """The silence that keeps a storm from paging."""

    id: str
    actor: str
    reason: str
    ends_at: float


@dataclass(frozen=True, slots=True)
class AutopilotNote:
    """One thing that the autopilot did about a storm, would have done, or held back from."""

    at: int
    action: str  # For scripts, such as "tried", "would_cut" or "stood_by".
    text: str
    subject: str = ""  # The traffic that it is about, or a code for why the autopilot stood by.
    switch_id: str = ""  # It is empty unless a switch was set or changed.


@dataclass(slots=True)
class Storm:
    """One storm, from its start to its end.

    Times are seconds since the epoch. The hub stores these fields by name, so add a field with a default, and never
    rename one.
    """

    id: str
    incident_id: str
    kind: StormKind
    environment: str
    site: str
    service: str
    target: str
    model: str
    started_at: int
    severity: Severity = Severity.WARNING  # The highest that it has reached.
    state: StormState = StormState.ACTIVE
    route: str | None = None
    client: str | None = None
    paged_at: int | None = None
    ended_at: int | None = None  # Hours of silence set this too, and leave the state unknown.
    green_when_paged: bool | None = None
    peak_amplification: float | None = None
    standing: bool = False  # It has been mild for so long that it only warns.
    standing_at: dict[str, float] = field(default_factory=dict)  # For each basis, its level when it became standing.
    latest: Evidence = field(default_factory=Evidence)
    when_paged: Evidence | None = None
    traces: list[str] = field(default_factory=list)
    findings: tuple[Finding, ...] = ()
    chain: tuple[RetryLayer, ...] = ()  # From the outermost caller down.
    incident: Incident | None = None
    # Only a hub fills this in, once the storm has a page. It is empty if no receiver takes that page.
    deliveries: tuple[PageDelivery, ...] | None = None
    pool: str = ""  # If the storm covers many addresses, their pattern. Its target is then the one that failed most.
    autopilot: tuple[AutopilotNote, ...] = ()  # Only a hub fills this in. The oldest note comes first.
    # Only a hub fills these in. A storm that has ended keeps the ones that it had at its end.
    silence: StormSilence | None = None
    acknowledgement: StormAcknowledgement | None = None
    was_silenced: bool = False  # A silence has covered it at some time.
    cost: StormCost | None = None  # A storm of a service's callers has none.

    def snapshot(self) -> "Storm":
        """A copy that will not change. It can be shallow, since the detector replaces parts and never alters them."""
        return copy(self)

    @property
    def is_drill(self) -> bool:
        return self.site == DRILL_SITE

    @property
    def edge(self) -> Edge:
        return Edge(self.environment, self.site, self.service, self.target, self.model)

    @property
    def owner(self) -> Service:
        return Service(self.environment, self.site, self.service)

    @property
    def is_open(self) -> bool:
        return self.state is not StormState.RESOLVED and self.ended_at is None

    @property
    def paging(self) -> bool:
        return self.severity is Severity.CRITICAL and self.is_open and not self.standing
