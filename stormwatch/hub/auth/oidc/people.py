"""Turns what the identity provider says of a person into their name, their role and their scopes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from stormwatch.core.access_scope import UNLIMITED, AccessScope
from stormwatch.hub.auth.oidc.config import GOOGLE, OidcConfig
from stormwatch.hub.auth.roles import Permission, Role

_MAX_NAME = 254
_GROUPS_NAMED = 10


@dataclass(frozen=True, slots=True)
class Identity:
    """What the identity provider vouched for. A session stores these fields by name, so never rename one."""

    issuer: str
    subject: str  # The provider's permanent id for the person.
    name: str  # The actor in the audit log.
    verified_email: str
    groups: tuple[str, ...]  # Only those that a rule names are kept, since a person may be in hundreds.


class Person(NamedTuple):
    """Someone who signed in through the identity provider, and what the config allows them."""

    name: str
    role: Role
    scopes: tuple[AccessScope, ...]

    @property
    def permissions(self) -> Permission:
        return self.role.permissions(self.scopes) & ~Permission.SEND


def identity_of(claims: Mapping[str, Any], config: OidcConfig) -> Identity:
    """Read the claims of a validated ID token."""
    subject, verified_email = str(claims["sub"]), _verified_email(claims, config)
    # No token's name has brackets, so a person can never pass for a token, the hub or the autopilot. A name that the
    # person may have chosen is followed by their id.
    if verified_email:
        name = f"{_printable(verified_email)} (SSO)"
    else:
        chosen = claims.get("preferred_username") or claims.get("name") or "someone"
        name = f"{_printable(str(chosen))} (SSO id {_printable(subject)})"
    groups = config.groups.intersection(groups_in(claims, config.groups_claim) or ())
    return Identity(config.issuer, subject, name, verified_email, tuple(sorted(groups)))


def email_flag(claims: Mapping[str, Any]) -> object:
    """The provider's word on whether the address is verified, or None. Microsoft Entra has its own claim for it."""
    return claims.get("email_verified", claims.get("xms_edov"))


def _verified_email(claims: Mapping[str, Any], config: OidcConfig) -> str:
    """The person's address, or "" unless the provider vouches for it. At many, anyone can type in any address."""
    email, flag = claims.get("email"), email_flag(claims)
    if not isinstance(email, str) or not (flag is True or flag == "true"):  # Amazon Cognito gives the flag as text.
        return ""
    # A private Google account keeps its work address after its owner has left. Only a company's accounts have `hd`.
    is_private = config.issuer == GOOGLE and not claims.get("hd") and not email.endswith("@gmail.com")
    return "" if is_private else email


def groups_in(claims: Mapping[str, Any], claim: str) -> list[str] | None:
    """The groups under this claim, or None if it is missing. Dots lead into objects, as in `realm_access.roles`."""
    value: Any = claims
    for part in [claim] if claim in claims else claim.split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    if isinstance(value, str):
        return [value]
    return [each for each in value if isinstance(each, str)] if isinstance(value, list) else None


def person_of(identity: Identity, config: OidcConfig | None) -> Person | None:
    """The person with all that the rules give them, or None if no rule applies."""
    if config is None or config.issuer != identity.issuer:
        return None
    rules = [rule for rule in config.access if rule.applies_to(identity.verified_email, identity.groups)]
    if scopes := tuple(dict.fromkeys(rule.scope for rule in rules if rule.role == "operator")):
        return Person(identity.name, Role.OPERATOR, scopes)
    return Person(identity.name, Role.VIEWER, (UNLIMITED,)) if rules else None


def why_no_access(claims: Mapping[str, Any], config: OidcConfig) -> str:
    """Sentences for someone to whom no rule applies, with what the person whom they ask will need to know."""
    identity = identity_of(claims, config)
    sentences = [f"The account {identity.name} has no access to this hub. Ask {config.contact}."]
    if config.uses_emails and not identity.verified_email:
        sentences.append("The identity provider gave no verified e-mail address for it.")
    if config.groups:
        sentences.append(groups_sentence(claims, config))
    return " ".join(sentences)


def groups_sentence(claims: Mapping[str, Any], config: OidcConfig) -> str:
    """What the provider said of a person's groups. It may write them as paths or ids, which a rule must copy."""
    if groups := groups_in(claims, config.groups_claim):
        more = f" and {len(groups) - _GROUPS_NAMED} more" if len(groups) > _GROUPS_NAMED else ""
        return f"The identity provider gave the groups {', '.join(map(_printable, groups[:_GROUPS_NAMED]))}{more}."
    elsewhere = claims.get("_claim_names")
    if isinstance(elsewhere, Mapping) and config.groups_claim in elsewhere:
        return (
            "The identity provider left out the groups, because there are too many. "
            "Its administrator can have it send only the groups that are assigned to this application."
        )
    return f"The identity provider gave no groups in the claim {config.groups_claim!r}."


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else "\ufffd" for character in text[:_MAX_NAME])
