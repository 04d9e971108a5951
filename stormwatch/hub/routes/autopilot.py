"""Shows the autopilot's state, and lets an operator who has no scope pause and resume it."""

import msgspec
from fastapi import APIRouter, Depends
from fastapi.responses import JSONResponse

from stormwatch.hub.auth.roles import Permission
from stormwatch.hub.autopilot.report import autopilot_report
from stormwatch.hub.routes.body import SmallBody, parse
from stormwatch.hub.routes.callers import Operator, needs
from stormwatch.hub.routes.common import TheHub
from stormwatch.hub.switches.validation import checked_reason

router = APIRouter(prefix="/api/v1/autopilot")


class _PauseBody(msgspec.Struct, forbid_unknown_fields=True):
    """A request to pause or resume the autopilot."""

    reason: str = ""


@router.get("", dependencies=[Depends(needs(Permission.READ))])
def state(hub: TheHub) -> JSONResponse:
    return JSONResponse(autopilot_report(hub))


@router.post("/pause")
def pause(hub: TheHub, actor: Operator, body: SmallBody) -> JSONResponse:
    hub.autopilot.pause.set(True, actor, checked_reason(parse(body, _PauseBody).reason))
    return state(hub)


@router.post("/resume")
def resume(hub: TheHub, actor: Operator, body: SmallBody) -> JSONResponse:
    hub.autopilot.pause.set(False, actor, checked_reason(parse(body, _PauseBody).reason))
    return state(hub)
