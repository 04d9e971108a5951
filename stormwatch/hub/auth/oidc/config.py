"""Defines `[oidc]`: the identity provider, and the rules that give its people a role and scopes."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import Field

from stormwatch.core.access_scope import AccessScope
from stormwatch.core.policy import ANY
from stormwatch.hub.auth.local import is_loopback
from stormwatch.hub.config.schema import Table
from stormwatch.hub.paging.receivers.receiver import is_web_address
from stormwatch.hub.paging.secret import Secret

GOOGLE = "https://accounts.google.com"


class AccessRule(Table):
    """One `[[oidc.access]]` entry. It applies to a person who has any of its groups or e-mail addresses."""

    role: Literal["viewer", "operator"]
    groups: list[str] = []
    emails: list[str] = []  # Each may be a pattern, such as `*@example.com`.
    environments: list[str] = [ANY]
    services: list[str] = [ANY]

    def model_post_init(self, context: object) -> None:
        if not (self.groups or self.emails):
            raise ValueError("a rule needs groups or emails, or it would apply to nobody")
        if not all("@" in pattern for pattern in self.emails):
            raise ValueError('each of the emails needs an @, as in "*@example.com"')
        if not self.scope.is_unlimited and self.role == "viewer":
            raise ValueError("a viewer reads about every service, so only an operator takes environments or services")

    @property
    def scope(self) -> AccessScope:
        return AccessScope(tuple(self.environments), tuple(self.services))

    def applies_to(self, verified_email: str, groups: Collection[str]) -> bool:
        email = fold_email(verified_email)
        has_email = bool(email) and any(fnmatchcase(email, fold_email(pattern)) for pattern in self.emails)
        return has_email or any(group in groups for group in self.groups)


class OidcConfig(Table):
    """The `[oidc]` table."""

    issuer: str
    client_id: Annotated[str, Field(min_length=1)]
    client_secret: Secret | None = None  # A public client has none, and relies on PKCE.
    access: Annotated[list[AccessRule], Field(min_length=1)]
    contact: str = "whoever runs this hub"  # Whom someone with no access is told to ask.
    groups_claim: str = "groups"
    extra_scopes: list[str] = []  # These are OAuth's scopes, which some providers need before they give a claim.
    session_hours: Annotated[float, Field(gt=0, le=720)] = 12

    def model_post_init(self, context: object) -> None:
        if not is_safe_address(self.issuer) or re.search("[@?#]", self.issuer):
            raise ValueError("issuer must be an https:// address with no login or query, or http:// on loopback")

    @property
    def groups(self) -> set[str]:
        """The groups that any rule names."""
        return {group for rule in self.access for group in rule.groups}

    @property
    def uses_emails(self) -> bool:
        return any(rule.emails for rule in self.access)


def is_safe_address(url: str) -> bool:
    """Whether secrets and keys can travel to and from this address without being read or changed on the way."""
    return is_web_address(url) and (url.startswith("https:") or is_loopback(urlsplit(url).hostname or ""))


def fold_email(email: str) -> str:
    """Lower only the ASCII letters. `str.lower` would turn other characters, such as the Kelvin sign, into those."""
    return email.encode(errors="replace").lower().decode()
