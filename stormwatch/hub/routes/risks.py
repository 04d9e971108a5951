"""Serves the list of risks, as JSON and as a page."""

from collections import Counter
from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.responses import HTMLResponse, JSONResponse

from stormwatch.core.risk_phrases import NO_RISKS, ORIGINS, levels_sentence
from stormwatch.hub.routes.pages import Viewer
from stormwatch.hub.views.search import page_of, search

router = APIRouter()


@router.get("/api/v1/risks")
def risks(request: Request) -> JSONResponse:
    """List each service and target with the most attempts that one call can become, worst first."""
    return JSONResponse(request.app.state.risks.risks())


@router.get("/risks", include_in_schema=False)
def show_risks(viewer: Viewer, page: Annotated[int, Query(ge=1)] = 1) -> HTMLResponse:
    found = viewer.request.app.state.risks.risks()
    words = {
        "summary": levels_sentence(Counter(each["level"] for each in found)),
        "origins": ORIGINS,
        "nothing": NO_RISKS,
    }
    return viewer.show("risks.html", words | {"page": page_of(search(found, viewer.query), page)})
