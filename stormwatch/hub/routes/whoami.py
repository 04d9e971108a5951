"""Tells callers what they themselves may do. `stormwatch doctor` reads this."""

from dataclasses import asdict
from typing import Annotated

from fastapi import APIRouter, Depends
from fastapi.responses import JSONResponse

from stormwatch.detect.report import iso_time
from stormwatch.hub.auth.roles import Permission
from stormwatch.hub.routes.callers import ApiCaller, needs

router = APIRouter()


@router.get("/api/v1/whoami")
async def whoami(caller: Annotated[ApiCaller, Depends(needs(Permission.SEND | Permission.READ))]) -> JSONResponse:
    return JSONResponse(
        {
            "name": caller.name,
            "permissions": [str(each.name).lower() for each in caller.permissions],
            "scopes": [asdict(scope) for scope in caller.scopes],
            "expires_at": iso_time(caller.expires_at),
        }
    )
