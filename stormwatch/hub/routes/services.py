"""Lets an operator forget a service that was retired, so that the hub stops missing it."""

import msgspec
from fastapi import APIRouter
from fastapi.responses import JSONResponse

from stormwatch.core.policy import ANY, Scope
from stormwatch.hub.errors import NotFoundError
from stormwatch.hub.routes.body import SmallBody, parse
from stormwatch.hub.routes.callers import ScopedOperator
from stormwatch.hub.routes.common import TheHub

router = APIRouter(prefix="/api/v1/services")


class _ForgetBody(msgspec.Struct, forbid_unknown_fields=True):
    """The services to forget. A part that is `*` matches any name."""

    service: str
    environment: str = ANY
    site: str = ANY


@router.post("/forget")
def forget(hub: TheHub, operator: ScopedOperator, body: SmallBody) -> JSONResponse:
    """Forget the matching services that have stopped reporting, and list them."""
    asked = parse(body, _ForgetBody)
    scope = Scope(asked.environment, asked.site, asked.service)
    services = {entry.service for entry, _ in hub.roster.stopped() if scope.covers_service(entry.service)}
    if not services:
        raise NotFoundError(
            f"No service called {asked.service[:64]!r} has stopped reporting there, so nothing was forgotten. "
            "`stormwatch status` lists those that have."
        )
    operator.require(*sorted(services))
    hub.roster.forget(services, operator.name)
    with hub.monitor.lock:
        edges = [edge for edge in hub.monitor.totals.edges if edge.owner in services]
        hub.monitor.totals.forget([*edges, *services])
    return JSONResponse([service._asdict() for service in sorted(services)])
