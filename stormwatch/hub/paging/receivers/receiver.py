"""The config and behaviour that every kind of receiver shares."""

import re
from typing import ClassVar, NamedTuple

import httpx
from pydantic import Field

from stormwatch.core.keys import Service
from stormwatch.core.storms import Severity
from stormwatch.hub.config.schema import Table
from stormwatch.hub.paging.labels import matches
from stormwatch.hub.paging.page import Page
from stormwatch.hub.paging.secret import Secret


class ReceiverRequest(NamedTuple):
    """The HTTP request that delivers a page."""

    url: str
    body: bytes
    headers: tuple[tuple[str, str], ...] = ()

    def __repr__(self) -> str:
        return "ReceiverRequest(…)"  # The URL, the body and the headers may each hold a secret.


class Receiver(Table):
    """One `[[receivers]]` entry: a place to send pages to, and which pages it takes."""

    # Set this for a receiver that forgets a trigger unless it is repeated.
    repeat_seconds: ClassVar[float | None] = None
    # Clear this for a receiver that shows people every copy of a message.
    merges_copies: ClassVar[bool] = True
    # Set this for a receiver that can be sent an acknowledgement, and that rings only once for an open incident.
    tracks_incidents: ClassVar[bool] = False

    kind: str
    name: str
    url: Secret
    environments: list[str] = Field(default=["*"], min_length=1)
    services: list[str] = Field(default=["*"], min_length=1)
    severities: list[Severity] = Field(default=[Severity.CRITICAL], min_length=1)

    def model_post_init(self, context: object) -> None:
        if not re.fullmatch(r"[\w.-]{1,64}", self.name):
            raise ValueError("a receiver's name must be 1 to 64 letters, digits, dots, dashes and underscores")

    def check_secrets(self) -> None:
        """Read every secret, and raise a ValueError that names the key and the cause if one cannot be used."""
        for key, given in vars(self).items():
            try:
                if isinstance(given, Secret) and not given.value:
                    raise ValueError("is empty")
            except ValueError as error:
                raise ValueError(f"{key} {error}") from None
        if not is_web_address(self.url.value):
            raise ValueError("url must be an http:// or https:// address")

    def takes(self, severity: Severity, owner: Service) -> bool:
        return (
            severity in self.severities
            and any(matches(owner.environment, pattern) for pattern in self.environments)
            and any(matches(owner.service, pattern) for pattern in self.services)
        )

    def post(self, page: Page, hub_url: str, now: float) -> ReceiverRequest:
        """Build the request that tells the receiver of `page.event`."""
        raise NotImplementedError


def shortened(text: str, limit: int) -> str:
    """Shorten text to `limit` by cutting out its middle, because a summary ends with its figures."""
    half = (limit - 1) // 2
    return text if len(text) <= limit else f"{text[:half]}…{text[-half:]}"


def is_web_address(text: str) -> bool:
    try:
        url = httpx.URL(text)
        return url.scheme in ("http", "https") and bool(url.host) and (url.port or 0) < 65536
    except (httpx.InvalidURL, ValueError):
        return False
