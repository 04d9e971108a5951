"""Serves the status, the storms and the metrics, for scripts and for Prometheus."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import JSONResponse

from stormwatch.detect.report import storm_report
from stormwatch.hub.metrics import costs, health, quotas, state, traffic
from stormwatch.hub.metrics.families import CONTENT_TYPE, Scrape
from stormwatch.hub.routes.common import TheHub, TheStorm
from stormwatch.hub.store.documents import stored_storms
from stormwatch.hub.views.blind_spots import blind_spots
from stormwatch.hub.views.standing import fleet_standing

router = APIRouter()


@router.get("/api/v1/status")
def status(hub: TheHub) -> JSONResponse:
    receivers = [{"name": name, "error": error} for name, error in hub.pager.receivers().items()]
    spots = blind_spots(hub)
    standing = fleet_standing(hub, hub.monitor.open_storm_reports(), spots)._asdict()
    return JSONResponse(hub.monitor.status() | {"receivers": receivers, "standing": standing, "blind_spots": spots})


@router.get("/api/v1/storms")
def storms(hub: TheHub, limit: Annotated[int, Query(ge=1, le=10_000)] = 100) -> JSONResponse:
    """List storms, newest first, including those from before the hub last started."""
    with hub.database.reading() as connection:
        stored = {storm.id: storm for storm in stored_storms.latest(connection, limit)}
    with hub.monitor.lock:
        known = stored | hub.monitor.storms
    newest = sorted(known.values(), key=lambda storm: -storm.started_at)[:limit]
    return JSONResponse([storm_report(storm) for storm in newest])


@router.get("/api/v1/storms/{storm_id}")
def storm(report: TheStorm) -> JSONResponse:
    return JSONResponse(report)


@router.get("/metrics")
def metrics(hub: TheHub) -> Response:
    scrape = Scrape(hub.settings.config.labels)
    for part in (traffic, quotas, costs, state, health):
        part.collect(hub, scrape)
    return Response(scrape.encoded(), media_type=CONTENT_TYPE)
