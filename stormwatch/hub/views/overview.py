"""Gathers the overview page: one sentence on the state of things, then whatever needs attention."""

from collections.abc import Callable
from typing import NamedTuple

from stormwatch.core.phrases import edge_name
from stormwatch.detect.report import Document
from stormwatch.hub.hub import Hub
from stormwatch.hub.switches.report import switch_report
from stormwatch.hub.views.blind_spots import blind_spots
from stormwatch.hub.views.edge import complete_until, draw, retry_chains
from stormwatch.hub.views.fleet import FleetSnapshot, worst_first
from stormwatch.hub.views.quotas import quota_view
from stormwatch.hub.views.search import ListPage, page_of, search
from stormwatch.hub.views.standing import SECONDS, fleet_standing
from stormwatch.web.storm_view import edge_of

_STORMS_SHOWN = 10
_MODELS_SHOWN = 8
_CHART_SECONDS = 600

# Each key is the name of a figure, and the highest comes first.
_SORTS = {
    "amplification": "Attempts per call",
    "ratio": "Attempts per request",
    "retry_share": "Retry share",
    "http_429": "429s",
    "attempts": "Attempts",
}
_MODEL_SORTS = {"http_429": "429s", "share": "Share of attempts", "attempts": "Attempts"}
_BY_NAME = {"name": "Name"}
_STATES: dict[str, tuple[str, Callable[[Document], object]]] = {
    "storm": ("Any storm or warning", lambda row: row.get("look")),
    "critical": ("Critical", lambda row: row.get("look") == "critical"),
    "warning": ("Warning", lambda row: row.get("look") == "warning"),
    "contained": ("Contained", lambda row: row.get("look") == "contained"),
    "easing": ("Easing", lambda row: row.get("look") == "easing"),
    "retrying": ("Retrying", lambda row: row.get("retries")),
    "limited": ("Getting 429s", lambda row: row.get("http_429")),
    "refused": ("Calls refused", lambda row: row.get("refused_share")),
    "breaker": ("Breaker open", lambda row: row["breaker"] and row["breaker"]["state"] == "open"),
    "blind": ("Retries cannot be seen", lambda row: row["blind"]),
    "silent": ("Nothing counted", lambda row: row.get("silent_for")),
}


class ListChoice(NamedTuple):
    """What the address asks of a list. An empty or unknown filter keeps every row, and such a sort keeps the order."""

    query: str
    sort: str
    page: int
    state: str = ""
    model: str = ""


def overview(hub: Hub, fleet: FleetSnapshot, asked: ListChoice) -> Document:
    storms = worst_first(hub.monitor.open_storm_reports())
    switches = [switch_report(hub, switch) for switch in hub.switch_manager.live.values()]
    scheduled = [switch_report(hub, switch) for switch in hub.switch_manager.scheduled.values()]
    spots = blind_spots(hub)
    standing = fleet_standing(hub, storms, spots)
    charted = storms[0] if storms else next(map(fleet.row, fleet.edges), None)
    return {
        "look": standing.look,
        "sentence": standing.headline,
        "detail": standing.detail + (f" Kill switches on: {len(switches)}." if switches else ""),
        "spots": spots,
        "chains": retry_chains(hub),
        "quota_view": quota_view(hub),
        "known": hub.monitor.heard_at is not None or bool(storms),
        "storms": storms[:_STORMS_SHOWN],
        "more_storms": max(len(storms) - _STORMS_SHOWN, 0),
        "switches": switches + scheduled,
        "shown_here": [storm["incident_id"] for storm in storms[:_STORMS_SHOWN] if storm["acknowledged_by"]],
        "charted": charted,
        "charts": charted and _charts(hub, charted),
        "models": fleet.models[:_MODELS_SHOWN],
        "all_models": len(fleet.models),
        "page": _table(fleet, asked),
        "sorts": _SORTS | _BY_NAME,
        "states": {state: label for state, (label, _) in _STATES.items()},
        "seconds": SECONDS,
    }


def models(fleet: FleetSnapshot, asked: ListChoice) -> Document:
    def name(model: Document) -> str:
        return str(model["model"] or "model unknown")

    found = _sorted(search(fleet.models, asked.query, name), asked.sort, _MODEL_SORTS, name)
    return {"page": page_of(found, asked.page), "sorts": _MODEL_SORTS | _BY_NAME, "seconds": SECONDS}


def _table(fleet: FleetSnapshot, asked: ListChoice) -> ListPage[Document]:
    edges = [edge for edge in fleet.edges if edge.model == asked.model] if asked.model else fleet.edges
    if asked.query:
        edges = search(edges, asked.query, fleet.names.__getitem__)
    if asked.state in _STATES:
        edges = [edge for edge in edges if _STATES[asked.state][1](fleet.row(edge))]
    if asked.sort in _SORTS | _BY_NAME:
        return page_of(_sorted(list(map(fleet.row, edges)), asked.sort, _SORTS, edge_name), asked.page)
    page = page_of(edges, asked.page)
    return ListPage(list(map(fleet.row, page.rows)), page.number, page.pages, page.first, page.total)


def _charts(hub: Hub, charted: Document) -> Document:
    edge = edge_of(charted)
    end = complete_until(hub, edge)
    return draw(hub, edge, end - _CHART_SECONDS, end)


def _sorted(
    rows: list[Document], sort: str, figures: dict[str, str], name: Callable[[Document], str]
) -> list[Document]:
    """Sort by name, or by one of these figures with the highest first and the unknown last."""
    if sort in _BY_NAME:
        return sorted(rows, key=lambda row: name(row).casefold())
    return sorted(rows, key=lambda row: (row.get(sort) is None, -(row.get(sort) or 0))) if sort in figures else rows
