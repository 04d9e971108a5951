"""Tokens, their roles, and what each role allows."""

import math
from collections.abc import Sequence
from enum import Flag, StrEnum, auto
from typing import NamedTuple

from stormwatch.core.access_scope import UNLIMITED, AccessScope

EXPIRY_NOTICE = 7 * 86_400


class Permission(Flag):
    """One kind of thing that a caller of the API may do."""

    SEND = auto()  # Send counts and traces, and be listed as an enforcer.
    READ = auto()  # See the UI, the status and the metrics.
    OPERATE = auto()  # Act on services, as by changing a switch.
    MANAGE = auto()  # Do what concerns every team: manage tokens and sessions, and send test pages.


class Role(StrEnum):
    """The set of permissions that a token or a person is given."""

    AGENT = "agent"
    VIEWER = "viewer"
    OPERATOR = "operator"

    def permissions(self, scopes: Sequence[AccessScope]) -> Permission:
        if self is not Role.OPERATOR:
            return Permission.SEND if self is Role.AGENT else Permission.READ
        return ~Permission(0) if any(scope.is_unlimited for scope in scopes) else ~Permission.MANAGE


class Token(NamedTuple):
    """What the hub stores about an API token. The secret itself is shown once, and is never stored."""

    id: str  # The SHA-256 of the secret.
    name: str
    role: Role
    created_at: float
    scope: AccessScope = UNLIMITED
    expires_at: float | None = None

    @property
    def scopes(self) -> tuple[AccessScope, ...]:
        return (self.scope,)

    @property
    def permissions(self) -> Permission:
        return self.role.permissions(self.scopes)

    @property
    def ends_at(self) -> float:
        return math.inf if self.expires_at is None else self.expires_at

    def has_expired(self, now: float) -> bool:
        return now >= self.ends_at

    def expires_soon(self, now: float) -> bool:
        """Whether it is in its last week. One that was made to last under a month gets a quarter of its life."""
        return self.ends_at - now < min(EXPIRY_NOTICE, (self.ends_at - self.created_at) / 4)
