"""Lets operators set, extend and release switches, and serves the audit log."""

from dataclasses import replace
from typing import Annotated

import msgspec
from fastapi import APIRouter, Depends, Query
from fastapi.responses import JSONResponse

from stormwatch.core.policy import Level
from stormwatch.hub.auth.roles import Permission
from stormwatch.hub.errors import ConflictError
from stormwatch.hub.routes.body import SmallBody, parse
from stormwatch.hub.routes.callers import Reader, ScopedOperator, needs, rights_of
from stormwatch.hub.routes.common import TheHub
from stormwatch.hub.store import audit as stored_audit
from stormwatch.hub.store.documents import stored_switches
from stormwatch.hub.switches.reach import environments, why_unsafe_in_a_drill
from stormwatch.hub.switches.report import entry_report, preview_report, switch_report
from stormwatch.hub.switches.switch import SwitchRequest
from stormwatch.hub.switches.validation import checked, checked_scope, checked_start

Limit = Annotated[int, Query(ge=1, le=1000)]

# Each route asks for its own permission alone, so that a refusal names the role that would really be enough.
_FOR_READERS = [Depends(needs(Permission.READ))]

router = APIRouter(prefix="/api/v1")


# Unknown keys are refused, because ignoring a misspelt key would make a switch cover more than was meant.
class _NewSwitchBody(msgspec.Struct, forbid_unknown_fields=True):
    """A request to set or preview a switch. `confirm` allows a scope that covers several environments."""

    level: Level
    scope: dict[str, str] = {}
    reason: str = ""
    seconds: float = 3600
    share: float | None = None
    status: int | None = None
    starts_at: str | None = None
    confirm: bool = False

    def to_request(self, now: float) -> SwitchRequest:
        scope, start = checked_scope(self.scope), checked_start(self.starts_at, now)
        return checked(SwitchRequest(self.level, scope, self.reason, self.seconds, self.share, self.status, start))


class _ChangeBody(msgspec.Struct, forbid_unknown_fields=True):
    """A request to change a switch. If it gives a `revision`, it is refused once the switch has a newer one."""

    reason: str = ""
    revision: int | None = None


class _ExtendBody(_ChangeBody):
    """A request to add `seconds` to the time that a switch has left."""

    seconds: float = 3600


class _ReleaseBody(_ChangeBody):
    """A request to release a switch: gradually by default, or at once if `now` is true."""

    now: bool = False


@router.get("/switches", dependencies=_FOR_READERS)
def list_switches(hub: TheHub, ended: bool = False, limit: Limit = 100) -> JSONResponse:
    """List the switches that have not ended, newest first. With `ended`, include recent ones that have."""
    switches = hub.switch_manager.scheduled | hub.switch_manager.live
    if ended:
        with hub.database.reading() as connection:
            switches = {switch.id: switch for switch in stored_switches.latest(connection, limit)} | switches
    newest = sorted(switches.values(), key=lambda switch: -switch.created_at)
    return JSONResponse([switch_report(hub, switch) for switch in newest])


@router.post("/switches/preview")
def preview(hub: TheHub, caller: Reader, body: SmallBody) -> JSONResponse:
    """Say what a switch would do. For an operator whose scope does not allow it, `refusal` says why."""
    request, rights = parse(body, _NewSwitchBody).to_request(hub.clock()), rights_of(hub, caller)
    refusal = rights.why_not_switch(request.scope) if rights.scopes else ""
    return JSONResponse(preview_report(hub, request) | {"refusal": refusal})


@router.post("/switches")
def flip(hub: TheHub, operator: ScopedOperator, body: SmallBody) -> JSONResponse:
    asked = parse(body, _NewSwitchBody)
    request = replace(asked.to_request(hub.clock()), is_scoped=operator.is_scoped)
    operator.require_switch(request.scope)
    if unsafe := why_unsafe_in_a_drill(request.scope, hub.monitor.open_storms()):
        raise ConflictError(unsafe)
    reached = environments(request.scope, hub.monitor.known_edges(), hub.monitor.known_services())
    if len(reached) > 1 and not asked.confirm:
        names = ", ".join(map(repr, reached))
        raise ConflictError(f"This scope reaches several environments: {names}. Name one, or confirm it (--yes).")
    return JSONResponse(switch_report(hub, hub.switch_manager.flip(request, operator.name)), 201)


@router.get("/switches/{switch_id}", dependencies=_FOR_READERS)
def one_switch(hub: TheHub, switch_id: str) -> JSONResponse:
    return JSONResponse(switch_report(hub, hub.switch_manager.get(switch_id)))


@router.post("/switches/{switch_id}/extend")
def extend(hub: TheHub, operator: ScopedOperator, switch_id: str, body: SmallBody) -> JSONResponse:
    asked = parse(body, _ExtendBody)
    operator.require_switch(hub.switch_manager.get(switch_id).scope)
    switch = hub.switch_manager.extend(
        switch_id, asked.seconds, operator.name, asked.reason, asked.revision, is_scoped=operator.is_scoped
    )
    return JSONResponse(switch_report(hub, switch))


@router.post("/switches/{switch_id}/release")
def release(hub: TheHub, operator: ScopedOperator, switch_id: str, body: SmallBody) -> JSONResponse:
    asked = parse(body, _ReleaseBody)
    operator.require(hub.switch_manager.get(switch_id).scope)
    switch = hub.switch_manager.release(
        switch_id, asked.now, operator.name, asked.reason, asked.revision, is_scoped=operator.is_scoped
    )
    return JSONResponse(switch_report(hub, switch))


@router.get("/audit", dependencies=_FOR_READERS)
def audit(hub: TheHub, limit: Limit = 100, before: Annotated[int | None, Query(ge=0, lt=2**63)] = None) -> JSONResponse:
    """List audit entries, newest first. To get older ones, set `before` to the id of the last entry received."""
    with hub.database.reading() as connection:
        return JSONResponse([entry_report(*each) for each in stored_audit.latest(connection, limit, before)])
