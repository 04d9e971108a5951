"""Sends pages to PagerDuty's Events API v2."""

from typing import ClassVar, Literal

import msgspec
from pydantic import Field

from stormwatch.detect.report import iso_time
from stormwatch.hub.paging.page import Page, PageEvent
from stormwatch.hub.paging.receivers.receiver import Receiver, ReceiverRequest, shortened
from stormwatch.hub.paging.secret import Secret

_KEY_LENGTH = 32
_SUMMARY_LENGTH = 1024


class PagerDuty(Receiver):
    """A receiver that triggers, acknowledges and resolves PagerDuty incidents."""

    kind: Literal["pagerduty"] = "pagerduty"
    tracks_incidents: ClassVar[bool] = True
    routing_key: Secret
    url: Secret = Field(default_factory=lambda: Secret(lambda: "https://events.pagerduty.com/v2/enqueue"))

    def check_secrets(self) -> None:
        super().check_secrets()
        if len(self.routing_key.value) != _KEY_LENGTH:
            raise ValueError(f"routing_key must be the {_KEY_LENGTH} characters of an Events v2 key")

    def post(self, page: Page, hub_url: str, now: float) -> ReceiverRequest:
        # PagerDuty queues events. With a new key, the resolve that withdrew one incident cannot close the next.
        withdrawn = page.state_of(self.name).withdrawn
        event: dict[str, object] = {
            "routing_key": self.routing_key.value,
            "event_action": page.event,
            "dedup_key": f"stormwatch-{page.id}" + (f"-again-{withdrawn}" if withdrawn else ""),
        }
        if page.event is PageEvent.TRIGGER:
            event |= {
                "payload": {
                    "summary": shortened(page.summary, _SUMMARY_LENGTH),
                    "source": shortened(page.labels.get("service_name", "stormwatch"), 255),
                    "severity": page.severity,
                    "timestamp": iso_time(page.opened_at),
                    "class": page.alert,
                    "custom_details": {"description": page.description, **page.labels},
                },
                "client": "stormwatch",
                "client_url": page.url(hub_url),
                "links": [
                    {"href": page.url(hub_url), "text": "Open in stormwatch"},
                    {"href": page.runbook_url(hub_url), "text": "Runbook"},
                ],
            }
        return ReceiverRequest(self.url.value, msgspec.json.encode(event))
