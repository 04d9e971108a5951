"""Lets operators silence a scope, and acknowledge a storm."""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Depends, Query
from fastapi.responses import JSONResponse

from stormwatch.core.policy import Scope
from stormwatch.detect.report import storm_report
from stormwatch.hub.auth.roles import Permission
from stormwatch.hub.errors import BadRequestError, ConflictError, ForbiddenError, NotFoundError
from stormwatch.hub.routes.body import SmallBody, parse
from stormwatch.hub.routes.callers import ScopedOperator, needs
from stormwatch.hub.routes.common import TheHub
from stormwatch.hub.silences.report import silence_reports
from stormwatch.hub.store import silences as stored_silences
from stormwatch.hub.switches.reach import environments
from stormwatch.hub.switches.validation import checked_reason, checked_scope, checked_start, checked_time

_FOR_READERS = [Depends(needs(Permission.READ))]

router = APIRouter(prefix="/api/v1")


# Unknown keys are refused, because ignoring a misspelt key would make a silence cover more than was meant.
class _NewSilenceBody(msgspec.Struct, forbid_unknown_fields=True):
    """A request to add a silence. `confirm` allows a scope that covers several environments."""

    scope: dict[str, str] = {}
    reason: str = ""
    starts_at: str | None = None
    seconds: float | None = None
    ends_at: str | None = None
    confirm: bool = False

    def length(self, start: float) -> float:
        if self.ends_at is not None and self.seconds is None:
            return checked_time("ends_at", self.ends_at) - start
        if self.ends_at is not None or self.seconds is None:
            raise BadRequestError("A silence needs one end. Give either `seconds` or `ends_at`.")
        return self.seconds


class _EndSilenceBody(msgspec.Struct, forbid_unknown_fields=True):
    """A request to end a silence."""

    reason: str = ""


class _AcknowledgeBody(msgspec.Struct, forbid_unknown_fields=True):
    """A request to acknowledge a storm."""

    note: str = ""


@router.get("/silences", dependencies=_FOR_READERS)
def list_silences(hub: TheHub, ended: bool = False, limit: Annotated[int, Query(ge=1, le=1000)] = 100) -> JSONResponse:
    """List the silences that have not ended. With `ended`, include recent ones that have."""
    silences = hub.silences.not_ended()
    if ended:
        with hub.database.reading() as connection:
            silences = stored_silences.ending_after(connection, 0, len(silences) + limit)
    return JSONResponse(silence_reports(hub, silences))


@router.post("/silences")
def add(hub: TheHub, operator: ScopedOperator, body: SmallBody) -> JSONResponse:
    asked = parse(body, _NewSilenceBody)
    scope, starts_at = checked_scope(asked.scope), checked_start(asked.starts_at, hub.clock())
    seconds, reason = asked.length(starts_at or hub.clock()), checked_reason(asked.reason)
    operator.require(scope)
    reached = environments(scope, hub.monitor.known_edges(), hub.monitor.known_services())
    if len(reached) > 1 and not asked.confirm:
        names = ", ".join(map(repr, reached))
        raise ConflictError(f"This scope reaches several environments: {names}. Name one, or confirm it (--yes).")
    silence = hub.silences.add(scope, starts_at, seconds, operator.name, reason, is_scoped=operator.is_scoped)
    return JSONResponse(silence_reports(hub, [silence])[0], 201)


@router.get("/silences/{silence_id}", dependencies=_FOR_READERS)
def one_silence(hub: TheHub, silence_id: str) -> JSONResponse:
    return JSONResponse(silence_reports(hub, [hub.silences.get(silence_id)])[0])


@router.delete("/silences/{silence_id}")
@router.post("/silences/{silence_id}/end")
def end(hub: TheHub, operator: ScopedOperator, silence_id: str, body: SmallBody) -> JSONResponse:
    reason = checked_reason(parse(body, _EndSilenceBody).reason)
    operator.require(hub.silences.get(silence_id).scope)
    return JSONResponse(silence_reports(hub, [hub.silences.end(silence_id, operator.name, reason)])[0])


@router.post("/storms/{storm_id}/ack")
def acknowledge(hub: TheHub, operator: ScopedOperator, storm_id: str, body: SmallBody) -> JSONResponse:
    """Acknowledge a storm, and the other storms of its incident that the operator may act on."""
    note = checked_reason(parse(body, _AcknowledgeBody).note, "note")
    if (storm := hub.monitor.storm(storm_id)) is None:
        raise NotFoundError(f"There is no storm {storm_id[:40]!r}. See `stormwatch status`.")
    # The person on call has the id that the page names. That storm may have closed, or may be another team's.
    incident = [each for each in hub.monitor.open_storms() if each.incident_id == storm.incident_id]
    own = sorted((each for each in incident if operator.may(each.owner)), key=lambda each: each.id != storm.id)
    if own and storm.is_open and (refusal := operator.why_not(storm.owner)):
        yours = f"To acknowledge your own part of the incident, run `stormwatch ack {own[0].id}`."
        raise ForbiddenError(f"{refusal} Nothing was changed. {yours}")
    if not own:
        operator.require(storm.owner)
        raise ConflictError(f"Storm {storm.id} has already closed, so there is nothing to acknowledge.")
    hub.silences.acknowledge(
        own, operator.name, note, whole_incident=operator.may(Scope(storm.environment, storm.site))
    )
    return JSONResponse(storm_report(hub.monitor.storm(own[0].id) or storm))
