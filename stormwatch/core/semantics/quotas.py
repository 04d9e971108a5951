"""Reads how much of a quota is left from a reply's headers, and decides which account the quota belongs to."""

import re
from base64 import b64decode
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import datetime
from hashlib import sha256
from typing import Any, NamedTuple

from stormwatch.core.semantics.retries import MAX_RETRY_AFTER, timestamp_of_date

CREDENTIAL_HEADERS = ("authorization", "x-api-key", "api-key")
"""A request names its account in one of these."""

MAX_QUOTAS = 8
"""At most this many quotas are read from one reply."""

_ACCOUNT_HEADERS = ("openai-organization", "openai-project", "anthropic-organization-id")
_DEFAULT_NAME = "requests"
_NAME = r"[\w.-]{1,40}"
_PART = "(?P<part>limit|remaining|reset)"
_FAMILIES = (
    # OpenAI, Azure, Groq and Mistral end with a name. GitHub and the early IETF drafts have none.
    rf"(?:x-)?rate-?limit-{_PART}(?:-(?P<name>{_NAME}))?",
    rf"anthropic-ratelimit-(?P<name>{_NAME})-{_PART}",
)
# The IETF drafts have named these parameters in three ways. In a policy, `w` is the window and not a reset.
_POLICY_PARAMETERS = {"q": "limit"}
_STATE_PARAMETERS = {"r": "remaining", "a": "remaining", "t": "reset", "w": "reset"}
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_NUMBER = r"[0-9]{1,15}(?:\.[0-9]{1,9})?"
_EPOCH_SECONDS = 10**9  # A reset this large is a time, and not a wait.
_MAX_VALUE = 1000


class QuotaReading(NamedTuple):
    """What a reply said about one quota."""

    account: str  # From `account_of`.
    name: str  # What the provider calls the quota, such as "requests" or "tokens".
    limit: float
    remaining: float
    reset: float | None  # The seconds until the quota is whole again, if the reply says.
    replies: float = 1  # How many of the account's replies in the same second this reading stands for.


def is_quota_header(name: str) -> bool:
    """Whether `read_quotas` may use the header with this lower-case name."""
    return "ratelimit" in name or "rate-limit" in name or name in _ACCOUNT_HEADERS


def read_quotas(headers: Iterable[tuple[str, Any]], credential: str, now: float) -> list[QuotaReading]:
    """The quotas that a reply reports. One that lacks a positive limit or a remainder is left out."""
    named = {
        lower: str(value)[:_MAX_VALUE].strip()
        for name, value in headers
        if is_quota_header(lower := str(name).lower()) or lower == "date"
    }
    if named.keys() <= {"date"}:
        return []
    account, readings = account_of(named, credential), []
    now = timestamp_of_date(named.get("date", "")) or now  # The provider's clock may differ from ours.
    for name, parts in _parts_by_quota(named).items():
        limit, remaining = _leading_number(parts.get("limit", "")), _leading_number(parts.get("remaining", ""))
        if limit and remaining is not None:
            reset = _seconds_until(parts.get("reset", ""), now)
            readings.append(QuotaReading(account, name, limit, min(remaining, limit), reset))
    return readings[:MAX_QUOTAS]


def account_of(reply: Mapping[str, str], credential: str) -> str:
    """A label of four hex digits for the account that a reply belongs to, or an empty string if that is unknown.

    The organisation that the reply names comes first, because its keys share one quota. The label is 16 bits of a hash,
    so one in every 65,536 guesses matches it, and it can neither give a key back nor confirm one.
    """
    identity = organisation_in(reply) or _lasting_part(credential)
    return sha256(identity.encode(errors="replace")).hexdigest()[:4] if identity else ""


def organisation_in(reply: Mapping[str, str]) -> str:
    """The organisation and project that a reply's headers name, or an empty string."""
    return " ".join(reply[name] for name in _ACCOUNT_HEADERS if name in reply)


def merge_readings(*groups: Iterable[QuotaReading]) -> tuple[QuotaReading, ...]:
    """Combine readings from one second. The lowest remainder of each quota stands for all of its replies."""
    merged: dict[tuple[str, str], QuotaReading] = {}
    for reading in (reading for group in groups for reading in group):
        if other := merged.get(key := (reading.account, reading.name)):
            lowest = min(other, reading, key=lambda each: each.remaining / each.limit)
            reading = lowest._replace(replies=other.replies + reading.replies)
        merged[key] = reading
    return tuple(merged.values())


def _lasting_part(credential: str) -> str:
    """The part of a credential that is the same in each of an account's requests, and is not a person's password."""
    scheme, _, token = credential.strip().rpartition(" ")
    if scheme.lower() == "basic":
        try:
            return b64decode(token).partition(b":")[0].decode("latin-1")
        except ValueError:
            return ""
    # A signature is new in each request, and a JSON Web Token in each process.
    return "" if "=" in scheme or token.startswith("eyJ") else token


def _parts_by_quota(headers: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """For each quota's name, the text of its "limit", "remaining" and "reset"."""
    quotas: defaultdict[str, dict[str, str]] = defaultdict(dict)
    unnamed = _quota_name(headers.get("x-ratelimit-resource", ""))
    for header, value in headers.items():
        if match := next(filter(None, (re.fullmatch(family, header) for family in _FAMILIES)), None):
            quotas[match["name"] or unnamed][match["part"]] = value
    state = headers.get("ratelimit", "")
    for part, value in re.findall(rf"\b{_PART}=({_NUMBER})", state):  # Draft 7 has one quota, with no name.
        quotas[unnamed][part] = value
    for items, parameters in ((headers.get("ratelimit-policy", ""), _POLICY_PARAMETERS), (state, _STATE_PARAMETERS)):
        for item in items.split(","):
            name, *pairs = item.split(";")
            for key, _, value in (pair.strip().partition("=") for pair in pairs):
                if key in parameters:
                    quotas[_quota_name(name)][parameters[key]] = value
    return quotas


def _quota_name(text: str) -> str:
    return "-".join(re.findall(_NAME, text))[:40] or _DEFAULT_NAME


def _leading_number(text: str) -> float | None:
    """The number of zero or more that starts a value. The early IETF drafts put a list of policies after it."""
    match = re.match(rf"({_NUMBER})\s*(?:[,;]|$)", text)
    return float(match[1]) if match else None


def _seconds_until(reset: str, now: float) -> float | None:
    """Read a reset that is a number of seconds, a Unix time, a duration such as `6m0s`, or an RFC 3339 time."""
    if (seconds := _leading_number(reset)) is not None:
        if seconds >= _EPOCH_SECONDS:
            seconds = (seconds / 1000 if seconds >= 1000 * _EPOCH_SECONDS else seconds) - now
    elif re.fullmatch(f"(?:{_NUMBER}(?:ms|[smhd]))+", reset):
        seconds = sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(f"({_NUMBER})(ms|[smhd])", reset))
    else:
        try:
            seconds = datetime.fromisoformat(reset).timestamp() - now
        except (ValueError, OverflowError):
            return None
    return round(min(max(seconds, 0), MAX_RETRY_AFTER), 3)
