"""Checks and cleans what an operator asks of a switch or a silence. What is not allowed raises BadRequestError."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, fields, replace
from datetime import datetime

from stormwatch.core.addresses import target_name
from stormwatch.core.keys import MAX_NAME_LENGTH
from stormwatch.core.policy import ANY, Level, Scope
from stormwatch.detect.report import iso_time
from stormwatch.hub.errors import BadRequestError
from stormwatch.hub.switches.switch import MAX_SECONDS, SwitchRequest

MAX_REASON_LENGTH = 1000
_LATEST_START = 90 * 86_400
_START_TOLERANCE = 90  # People type whole minutes, so the start may have passed a moment ago.


def checked(request: SwitchRequest) -> SwitchRequest:
    """Validate a request, and return it with its names cleaned. The reason may be empty, as it is in a preview."""
    if request.level is not Level.SHED and (request.share is not None or request.status is not None):
        raise BadRequestError(f"A share and a status belong to the level shed, not to {request.level}.")
    if request.level is Level.SHED and not 0 < (request.share or 0) <= 1:
        raise BadRequestError("The level shed needs the share of calls to refuse, above 0% and up to 100%.")
    if request.status is not None and not 400 <= request.status <= 599:
        raise BadRequestError(f"The status must be from 400 to 599, not {request.status}.")
    check_seconds(request.seconds)
    return replace(request, scope=checked_scope(asdict(request.scope)), reason=checked_reason(request.reason))


def checked_scope(given: Mapping[str, str]) -> Scope:
    parts = [part.name for part in fields(Scope)]
    if unknown := given.keys() - parts:
        raise BadRequestError(f"A scope has no {min(unknown)[:40]!r}. Its parts are: {', '.join(parts)}.")
    names = {part: _checked_name(part, given.get(part, ANY)) for part in parts}
    return Scope(**names | {"target": target_name(names["target"])})


def checked_time(name: str, text: str) -> float:
    """Read a time in ISO 8601. It must name its zone, because the hub cannot know which one the sender is in."""
    with suppress(ValueError):
        if (time := datetime.fromisoformat(text)).tzinfo:
            return time.timestamp()
    raise BadRequestError(f"`{name}` must be a time with its zone, such as 2030-01-31T22:00:00Z, not {text[:40]!r}.")


def checked_start(text: str | None, now: float) -> float | None:
    """Read the time at which something is to start. None means that it starts now."""
    start = now if text is None else checked_time("starts_at", text)
    if not -_START_TOLERANCE <= start - now <= _LATEST_START:
        fault = "has passed" if start < now else "is more than 90 days away"
        raise BadRequestError(f"The start {fault}: the hub's time is {iso_time(now)}. To start now, give no time.")
    return start if start > now else None


def check_seconds(seconds: float) -> None:
    if not 1 <= seconds <= MAX_SECONDS:
        raise BadRequestError("A switch lasts from 1 second to 7 days. It can be extended.")


def checked_reason(reason: str, name: str = "reason") -> str:
    if len(reason) > MAX_REASON_LENGTH:
        raise BadRequestError(f"The {name} is longer than the limit of {MAX_REASON_LENGTH:,} characters.")
    return "".join(character if character.isprintable() else " " for character in reason).strip()


def _checked_name(part: str, name: str) -> str:
    if len(name) > MAX_NAME_LENGTH or not name.isprintable():
        raise BadRequestError(f"The {part} must be printable text of at most {MAX_NAME_LENGTH} characters.")
    name = name.strip()
    # A route or a client may really contain a star. In any other name it would silently match nothing.
    if ANY in name and name != ANY and part not in ("route", "client"):
        raise BadRequestError(f"The {part} must be an exact name or *, not a pattern such as {name!r}.")
    return name
