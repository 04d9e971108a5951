"""A page is one notification to the people on call. It opens with a trigger and closes with a resolve."""

from dataclasses import dataclass, field, replace
from enum import StrEnum

from stormwatch.core.page_delivery import PageDelivery
from stormwatch.core.storms import DRILL_SITE, Evidence, Severity, StormKind

HOLD_SECONDS = 900
"""Alertmanager and the shipped rules keep a page firing for this long while the hub is down, as in a restart."""

STORM_ALERTS = {
    StormKind.AMPLIFICATION: "StormwatchAmplification",
    StormKind.RATE_LIMIT: "StormwatchRateLimit",
    StormKind.CLIENT_LOOP: "StormwatchClientLoop",
    StormKind.BREAKER_FLAP: "StormwatchBreakerFlap",
    StormKind.OUTAGE: "StormwatchOutage",
}
SWITCH_EXPIRING = "StormwatchSwitchExpiring"
TRIAL = "StormwatchTrial"
QUOTA_LOW = "StormwatchQuotaLow"
BILLING = "StormwatchBilling"
PROVIDER_ALERTS = (QUOTA_LOW, BILLING)

EDGE_LABELS = ("environment", "site", "service_name", "target", "model")


class PageEvent(StrEnum):
    """The messages that a receiver gets about a page."""

    TRIGGER = "trigger"
    ACKNOWLEDGE = "acknowledge"
    RESOLVE = "resolve"


class PageOutcome(StrEnum):
    """Why a page ended."""

    RESOLVED = "resolved"
    ESCALATED = "escalated"  # Another page has taken this one's place.
    STANDING = "standing"  # The storm has been mild for an hour, so it is only a warning.
    UNKNOWN = "unknown"  # The data stopped, or the config ignores it.


@dataclass(frozen=True, slots=True)
class PageResolution:
    """When and why a page ended, with the sentence that receivers are sent."""

    at: float
    outcome: PageOutcome
    text: str


@dataclass(frozen=True, slots=True)
class ReceiverState:
    """What silences and acknowledgements have done to one receiver's copy of an open page."""

    silenced: bool = False  # It is sent no trigger.
    owed: PageEvent | None = None  # An acknowledgement, or a resolve that withdraws its copy while the page stays open.
    withdrawn: int = 0  # How often its copy has been withdrawn.
    acknowledged_at: float | None = None  # The latest acknowledgement that has been dealt with, or 0 for none.


@dataclass(frozen=True, slots=True)
class Page:
    """One notification. The hub stores these fields by name, so give a new one a default and never rename one.

    Labels are an alert's identity in Prometheus and Alertmanager, so they stay as they were when it opened.
    """

    id: str
    labels: dict[str, str]
    summary: str
    description: str
    opened_at: float
    evidence: Evidence = field(default_factory=Evidence)
    deadline: float | None = None  # This is when the switch expires, or when the test page ends.
    ending: PageResolution | None = None
    renewed_at: float = 0  # This is updated every few minutes, so a gap shows how long the hub was down.
    subject: str = ""  # What the page is about, with no figures.
    deliveries: dict[str, PageDelivery] = field(default_factory=dict)  # The key is the receiver's name.
    facts: tuple[str, ...] = ()  # The keys of the facts that its messages have told. A new one calls for an update.
    updates: int = 0  # How often its trigger has been sent again with a new summary and description.
    updated_at: float = 0
    brief: tuple[str, ...] = ()  # At most three short lines, which a chat message shows in place of the description.
    silenced: bool = False  # All of its storms are silenced.
    states: dict[str, ReceiverState] = field(default_factory=dict)  # The key is the receiver's name.
    acknowledging: bool = False  # This is set only on the copy from which an acknowledgement is sent.

    @property
    def title(self) -> str:
        """The headline of the latest message. Once the page has ended, the figures in its summary are out of date."""
        return self.subject if self.ending and self.subject else self.summary

    @property
    def alert(self) -> str:
        return self.labels["alertname"]

    @property
    def severity(self) -> Severity:
        return Severity(self.labels["severity"])

    @property
    def event(self) -> PageEvent:
        """The last message that each receiver should have been sent."""
        if self.acknowledging:
            return PageEvent.ACKNOWLEDGE
        return PageEvent.RESOLVE if self.ending else PageEvent.TRIGGER

    def state_of(self, receiver: str) -> ReceiverState:
        return self.states.get(receiver) or ReceiverState()

    def with_state(self, receiver: str, state: ReceiverState) -> "Page":
        return replace(self, states=self.states | {receiver: state})

    def may_have_reached(self, receiver: str) -> bool:
        return receiver not in self.deliveries or not self.deliveries[receiver].never_arrived

    def is_firing(self, now: float) -> bool:
        """Whether the page is open, recent and not silenced.

        Prometheus drops it after HOLD_SECONDS, and firing then would page again.
        """
        return not (self.ending or self.silenced) and now - max(self.opened_at, self.renewed_at) <= HOLD_SECONDS

    def url(self, hub_url: str) -> str:
        return f"{hub_url}/storms/{self.labels['storm_id']}" if "storm_id" in self.labels else f"{hub_url}/"

    def runbook_url(self, hub_url: str) -> str:
        return f"{hub_url}/runbooks/{self.alert}{'?drill=true' if self.labels.get('site') == DRILL_SITE else ''}"
