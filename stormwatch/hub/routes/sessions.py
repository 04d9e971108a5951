"""Lets an operator who has no scope see who is signed in to the web UI, and sign them out."""

import msgspec
from fastapi import APIRouter
from fastapi.responses import JSONResponse

from stormwatch.detect.report import iso_time
from stormwatch.hub.errors import BadRequestError
from stormwatch.hub.routes.body import SmallBody, parse
from stormwatch.hub.routes.callers import Operator
from stormwatch.hub.routes.common import TheHub

router = APIRouter(prefix="/api/v1/sessions")


class _EndBody(msgspec.Struct, forbid_unknown_fields=True):
    """Whose sessions to end: those of one person or token, or `all`."""

    name: str = ""
    all: bool = False


@router.get("")
def list_sessions(hub: TheHub) -> JSONResponse:
    return JSONResponse(
        [
            {"name": holder.name, "role": holder.role.value, "expires_at": iso_time(expires_at)}
            for holder, expires_at in hub.token_store.open_sessions()
        ]
    )


@router.post("/end")
def end(hub: TheHub, actor: Operator, body: SmallBody) -> JSONResponse:
    asked = parse(body, _EndBody)
    if bool(asked.name) == asked.all:
        raise BadRequestError("Give either a name, or all (--all).")
    return JSONResponse({"ended": hub.token_store.end_sessions(asked.name or None, actor)})
