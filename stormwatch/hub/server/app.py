"""Builds the FastAPI application: its routes, the permission that each needs, and its error replies."""

from http import HTTPStatus

import anyio
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from google.rpc.status_pb2 import Status
from starlette.exceptions import HTTPException

from stormwatch.core.version import __version__
from stormwatch.hub.auth.roles import Permission
from stormwatch.hub.errors import RequestError
from stormwatch.hub.hub import Hub
from stormwatch.hub.risks.assessor import RiskAssessor
from stormwatch.hub.routes import (
    assets,
    autopilot,
    counts,
    oidc,
    pages,
    paging,
    policy,
    risks,
    services,
    sessions,
    sign_in,
    silences,
    status,
    switches,
    tokens,
    traces,
    whoami,
)
from stormwatch.hub.routes.callers import needs
from stormwatch.hub.routes.common import page
from stormwatch.hub.routes.ingest_queue import IngestQueue
from stormwatch.hub.store.database import StoreError
from stormwatch.hub.views.fleet import FleetCache

_NO_SUCH_PATH = "The hub has nothing at this path. Check the hub's address, and any id that you gave."
# /healthz needs no token, so it does not name the database.
_CANNOT_SAVE = "The hub cannot save: its database is locked, slow, full or out of reach. See the hub's log."


def create_app(hub: Hub) -> FastAPI:
    app = FastAPI(title="stormwatch", version=__version__, openapi_url=None, redirect_slashes=False)
    app.state.hub = hub
    # Counts and spans are each decoded on one thread of their own, so a flood of input cannot block other routes.
    app.state.batcher = counts.DeliveryBatcher(hub)
    app.state.span_queue = IngestQueue(hub.health)
    app.state.span_threads = anyio.CapacityLimiter(1)
    app.state.fleet = FleetCache(hub.monitor)
    app.state.risks = RiskAssessor(hub.monitor, hub.senders, hub.clock)
    app.state.identity_provider = oidc.identity_provider(hub)
    app.state.waiters = policy.PolicyWaiters()
    hub.switch_manager.on_new_policy = app.state.waiters.wake
    app.router.routes.extend(counts.router.routes)  # It is the busiest route, so it is tried first.
    # Sign-in and assets are open to everyone. The others check permissions inside each route that needs one.
    for router in (
        policy.router,
        paging.router,
        switches.router,
        silences.router,
        autopilot.router,
        whoami.router,
        sign_in.router,
        oidc.router,
        assets.router,
    ):
        app.include_router(router)
    for router, permission in (
        (traces.router, Permission.SEND),
        (status.router, Permission.READ),
        (pages.router, Permission.READ),
        (risks.router, Permission.READ),
        (services.router, Permission.OPERATE),
        (tokens.router, Permission.MANAGE),
        (sessions.router, Permission.MANAGE),
    ):
        app.include_router(router, dependencies=[Depends(needs(permission))])

    @app.get("/healthz")
    async def health() -> JSONResponse:
        if hub.stalled:
            return JSONResponse({"error": "The detector has stopped running. See the hub's log."}, 503)
        # This is still a 200, because a liveness probe must not restart a hub that can page.
        if hub.health.cannot_save:
            return JSONResponse({"status": "degraded", "trouble": _CANNOT_SAVE})
        return JSONResponse({"status": "ok"})

    @app.exception_handler(HTTPException)
    async def http_error(request: Request, error: HTTPException) -> Response:
        unrouted = error.detail == HTTPStatus.NOT_FOUND.phrase
        if unrouted and request.scope["raw_path"].endswith(b"/") and request.scope["raw_path"].strip(b"/"):
            return _without_trailing_slash(request)
        response = await _error(request, error.status_code, _NO_SUCH_PATH if unrouted else error.detail)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(RequestError)
    async def request_error(request: Request, error: RequestError) -> Response:
        return await _error(request, error.status, str(error))

    @app.exception_handler(RequestValidationError)
    async def validation_error(request: Request, error: RequestValidationError) -> Response:
        faults = [f"{'.'.join(map(str, fault['loc'][1:])) or 'body'}: {fault['msg']}" for fault in error.errors()]
        return await _error(request, 400, "; ".join(faults[:5]))

    @app.exception_handler(StoreError)
    async def store_error(request: Request, error: StoreError) -> Response:
        hub.health.store_failed(error)
        return await _error(
            request, 503, str(error) + ("" if request.method == "GET" else " Try again once the database is back.")
        )

    return app


def _without_trailing_slash(request: Request) -> Response:
    """Redirect by a relative address. Starlette's own redirect is absolute, and would drop a proxy's path prefix."""
    path, query = (request.scope[part].decode("latin-1") for part in ("raw_path", "query_string"))
    stripped = path.rstrip("/")
    address = "../" * (len(path) - len(stripped)) + stripped.rpartition("/")[2]
    return RedirectResponse(f"{address}?{query}" if query else address)


async def _error(request: Request, code: int, message: str) -> Response:
    """An error in the form that the caller expects: OTLP for an exporter, HTML for a browser, and otherwise JSON."""
    if request.url.path == traces.TRACES_PATH:
        return traces.otlp_response(request, Status(message=message), code)
    if request.method == "GET" and "text/html" in request.headers.get("accept", ""):
        if code == 401:
            return await sign_in.redirect_to_form(request)
        return page(request, "problem.html", {"message": message}, code)
    return JSONResponse({"error": message}, code)
