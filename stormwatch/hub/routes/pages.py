"""Serves the web UI. Each page stays up to date by fetching its own address again."""

from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query, Request
from fastapi.responses import HTMLResponse, PlainTextResponse

from stormwatch.core.keys import Edge, clean_name
from stormwatch.core.page_delivery import FAILING_RECEIVER_REMEDY, failing_receiver_sentence
from stormwatch.detect.report import Document, storm_report
from stormwatch.hub.auth.roles import Permission
from stormwatch.hub.autopilot.report import autopilot_report
from stormwatch.hub.routes.callers import Reader, rights_of
from stormwatch.hub.routes.common import TheHub, TheStorm, page
from stormwatch.hub.views.connect import snippets
from stormwatch.hub.views.edge import edge_page, storm_page
from stormwatch.hub.views.history import audit_log, history
from stormwatch.hub.views.maintenance import handling, maintenance, notices
from stormwatch.hub.views.overview import ListChoice, models, overview
from stormwatch.hub.views.post_mortem import summary
from stormwatch.hub.views.quotas import quota_list
from stormwatch.hub.views.rights import PageRights
from stormwatch.hub.views.sources import sources
from stormwatch.web.render import render
from stormwatch.web.storm_view import edge_of

_Skip = Annotated[int, Query(ge=0, lt=2**31)]
_Page = Annotated[int, Query(ge=1)]
_Range = Annotated[str, Query(alias="range")]

router = APIRouter(include_in_schema=False)


class _Viewer:
    """One request for a page of the UI. It renders a template with the values that every page shows."""

    def __init__(
        self, request: Request, hub: TheHub, caller: Reader, q: Annotated[str, Query(max_length=500)] = ""
    ) -> None:
        self.request, self.hub, self.caller, self.query = request, hub, caller, q
        self.rights = rights_of(hub, caller)

    def show(self, template: str, values: Document) -> HTMLResponse:
        failing = [
            f"{failing_receiver_sentence(name, error)} {FAILING_RECEIVER_REMEDY}"
            for name, error in self.hub.pager.receivers().items()
            if error
        ]
        # Only the browser knows the path prefix of a proxy, so a page gives its own root when it refreshes itself.
        seen_as = self.request.headers.get("x-stormwatch-root") or str(self.request.base_url)
        address = (self.hub.settings.config.public_url or seen_as).rstrip("/")
        expiring = self.hub.token_store.expiry_warnings(lambda: {each.token for each in self.hub.senders.here()})
        params = dict(self.request.query_params)
        shared = {
            "visitor": self.caller,
            "rights": PageRights(self.rights),
            "may_pause": Permission.MANAGE in self.caller.permissions,
            "autopilot": autopilot_report(self.hub),
            "here": self.request.url.path.lstrip("/"),
            "snippets": snippets(address, params.get("service", "")),
            "params": params,
            "query": self.query,
            "troubles": self.hub.health.troubles() + failing,
            "limits": self.hub.health.limits() + expiring,
            "notices": notices(self.hub),
            "shown_here": [],
            "now": self.hub.clock(),
        }
        return page(self.request, template, shared | values)


Viewer = Annotated[_Viewer, Depends()]


@router.get("/")
def show_overview(viewer: Viewer, sort: str = "", page: _Page = 1, state: str = "", model: str = "") -> HTMLResponse:
    fleet = viewer.request.app.state.fleet.get(viewer.hub.clock())
    return viewer.show("overview.html", overview(viewer.hub, fleet, ListChoice(viewer.query, sort, page, state, model)))


@router.get("/models")
def show_models(viewer: Viewer, sort: str = "", page: _Page = 1) -> HTMLResponse:
    fleet = viewer.request.app.state.fleet.get(viewer.hub.clock())
    return viewer.show("models.html", models(fleet, ListChoice(viewer.query, sort, page)))


@router.get("/quotas")
def show_quotas(viewer: Viewer, page: _Page = 1) -> HTMLResponse:
    return viewer.show("quotas.html", quota_list(viewer.hub, viewer.query, page))


@router.get("/storms/{storm_id}")
def show_storm(viewer: Viewer, storm: TheStorm, asked_range: _Range = "") -> HTMLResponse:
    values = handling(viewer.hub, viewer.rights, edge_of(storm), storm["id"])
    return viewer.show("edge.html", storm_page(viewer.hub, storm, asked_range) | values)


@router.get("/storms/{storm_id}/summary.md")
def show_summary(hub: TheHub, storm: TheStorm) -> PlainTextResponse:
    return PlainTextResponse(render("summary.md", **summary(hub, storm)), headers={"X-Content-Type-Options": "nosniff"})


@router.get("/edge")
def show_edge(viewer: Viewer, asked_range: _Range = "") -> HTMLResponse:
    edge = Edge(*(clean_name(viewer.request.query_params.get(part, "")) for part in Edge._fields))
    if not edge.service:
        raise HTTPException(404, "This link does not name a service.")
    storms = [storm for storm in viewer.hub.monitor.open_storms() if storm.edge == edge]
    storm = storm_report(max(storms, key=lambda storm: storm.paging)) if storms else None
    values = handling(viewer.hub, viewer.rights, edge, storm["id"] if storm else None)
    return viewer.show("edge.html", edge_page(viewer.hub, edge, storm, asked_range) | values)


@router.get("/maintenance")
def show_maintenance(viewer: Viewer) -> HTMLResponse:
    return viewer.show("maintenance.html", maintenance(viewer.hub, viewer.rights))


@router.get("/history")
def show_history(viewer: Viewer, day: str = "", kind: str = "", skip: _Skip = 0) -> HTMLResponse:
    return viewer.show("history.html", history(viewer.hub, viewer.query, day, kind, skip))


@router.get("/audit")
def show_audit_log(viewer: Viewer, day: str = "", topic: str = "", skip: _Skip = 0) -> HTMLResponse:
    return viewer.show("audit.html", audit_log(viewer.hub, viewer.query, day, topic, skip))


@router.get("/sources")
def show_sources(viewer: Viewer, page: _Page = 1) -> HTMLResponse:
    return viewer.show("sources.html", sources(viewer.hub, viewer.query, page))


@router.get("/connect")
def show_connect(viewer: Viewer) -> HTMLResponse:
    return viewer.show("connect.html", {})
