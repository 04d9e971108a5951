"""Gathers the page for one edge, or for one storm on it: the evidence, and a switch form that is filled in."""

from collections.abc import Iterable
from typing import NamedTuple

from stormwatch.core import sums
from stormwatch.core.counts import CounterSet
from stormwatch.core.keys import NO_ROUTE, Edge
from stormwatch.core.notes import NoteCode
from stormwatch.core.phrases import percent, times
from stormwatch.core.policy import Level, Scope
from stormwatch.detect.diagnosis import chains
from stormwatch.detect.report import Document, chain_report, edge_report, storm_report
from stormwatch.detect.traffic.totals import TrafficTotals, share_of
from stormwatch.hub.hub import Hub
from stormwatch.hub.store.documents import stored_storms
from stormwatch.hub.views.blind_spots import service_hides_retries, why_hidden
from stormwatch.hub.views.incident import NOW_SECONDS, incident_view, switches_during
from stormwatch.hub.views.quotas import quota_view
from stormwatch.hub.views.standing import refused_share
from stormwatch.web.charts import ChartMarker
from stormwatch.web.course import StormCourse, course_of
from stormwatch.web.storm_view import edge_of, figures, storm_marks, storm_span

_CHAINS_DESCRIBED = 5
RANGES = {"10m": 600, "1h": 3600, "6h": 6 * 3600}
_FAILURE_CLASSES = {
    sums.HTTP_429: "with 429",
    sums.TIMEOUTS: "by timing out",
    sums.SERVER_ERRORS: "with a server error",
    sums.DROPPED: "by losing the connection",
}


class Tile(NamedTuple):
    """One headline figure on the page. `value` is None if the source cannot show it."""

    label: str
    value: float | None
    text: str
    meaning: str


class QuietState(NamedTuple):
    """What the top of the page says of an edge that has no storm."""

    look: str
    badge: str
    headline: str
    advice: str = ""


def edge_page(hub: Hub, edge: Edge, storm: Document | None, asked_range: str) -> Document:
    """Return the template's values for an edge, and for a storm on it if one is given."""
    end = complete_until(hub, edge)
    ranges = ([("storm", "Storm")] if storm else []) + [(name, name) for name in RANGES]
    chosen = asked_range if asked_range in dict(ranges) else ranges[0][0]
    span = storm_span(storm, end) if storm and chosen == "storm" else (end - RANGES[chosen], end)
    with hub.monitor.lock:
        rows = hub.monitor.recent.rows(hub.clock(), NOW_SECONDS, Scope(*edge))
        expected = hub.monitor.detector.expected_ratio(edge)
        undecided = hub.monitor.detector.undecided(edge)
        totals = edge_report(hub.monitor.totals, edge, expected) if edge in hub.monitor.totals.edges else None
    recent = TrafficTotals(row for row in rows if row.key.owner == edge.owner)
    current = edge_report(recent, edge, expected, undecided) if edge in recent.edges else None
    incident = incident_view(hub, edge, storm)
    errors = recent.error_rate(edge.owner)
    return {
        "edge": edge._asdict(),
        "storm": storm,
        "quiet": None if storm else _without_storm(hub, edge, recent, current),
        "totals": totals,
        "cause": _failure_sentence(recent.edges[edge].counters) if current else None,
        "tiles": _tiles(errors, current, storm),
        "course": _course(hub, storm, end) if storm and storm["ended_at"] else None,
        "errors": errors,
        "seconds": NOW_SECONDS,
        "charts": draw(hub, edge, *span, incident["edges"]),
        "ranges": ranges,
        "range": chosen,
        **incident,
        "chains": [] if storm else retry_chains(hub, through=edge),
        "quota_view": quota_view(hub, edge),
        "trace_url": hub.settings.config.trace_url,
    }


def retry_chains(hub: Hub, through: Edge | None = None) -> list[Document]:
    """Return the worst case of each call chain in which anything was retried, or of those through one edge.

    A page describes only the first few and counts the rest, so those are left empty.
    """
    monitor = hub.monitor

    def worst_cases() -> list[tuple[tuple[Edge, ...], chains.Chain]]:
        with monitor.lock:
            counted = {edge: CounterSet(running.counters.sums.copy()) for edge, running in monitor.totals.edges.items()}
        return chains.worst_cases(counted, monitor.resolver())

    found = [case for case in monitor.for_viewers("chains", worst_cases) if through is None or through in case[0]]
    return [chain_report(*case) if place < _CHAINS_DESCRIBED else {} for place, case in enumerate(found)]


def draw(hub: Hub, edge: Edge, start: int, end: int, related: Iterable[Edge] = ()) -> Document:
    """Return an edge's charts, marked with the switches on it and on the `related` edges of its incident.

    If the database is failing there are no charts, and the rest of the page still works.
    """
    end = min(end, complete_until(hub, edge))
    with hub.health.storing():
        with hub.database.reading() as connection:
            storms = stored_storms.during(connection, start, end)
            marks = storm_marks(storm_report(storm) for storm in storms if storm.edge == edge)
        for switch in switches_during(hub, {edge, *related}, start, end):
            marks.append(ChartMarker(switch.created_at, switch.level.value))
            if switch.ended_at:
                marks.append(ChartMarker(switch.ended_at, "switch off"))
        return figures(edge, hub.monitor.history.points(edge, start, end), marks)
    return {"story": None, "split": None}


def complete_until(hub: Hub, edge: Edge) -> int:
    """Return the second up to which all of an edge's counts have arrived. Spans take longer than an agent's counts."""
    scope = Scope(*edge) if edge.target else Scope.of_callers(edge.owner, NO_ROUTE, None)
    with hub.monitor.lock:
        return int(hub.clock()) - hub.monitor.recent.wait(hub.clock(), scope)


def storm_page(hub: Hub, storm: Document, asked_range: str) -> Document:
    return edge_page(hub, edge_of(storm), storm, asked_range)


def _without_storm(hub: Hub, edge: Edge, recent: TrafficTotals, current: Document | None) -> QuietState:
    """Return the state of an edge with no storm. It is calm only if its retries can be seen and its calls go out."""
    with hub.monitor.lock:
        undecided = hub.monitor.detector.undecided(edge)
        hidden = why_hidden(hub.monitor, edge) if edge.target else service_hides_retries(hub.monitor, edge.owner)
    if current and (share := refused_share(recent.edges[edge].counters)):
        advice = "There is no retry storm, but a switch, a limit or a breaker makes those calls fail."
        return QuietState("warning", "Calls refused", f"{percent(share)} of calls are refused.", advice)
    if sheds := [
        each for each in hub.switch_manager.live.values() if each.level is Level.SHED and each.scope.covers(edge)
    ]:
        headline = f"A switch is set to refuse {percent(max(each.share for each in sheds))} of calls."
        return QuietState("warning", "Shedding", headline)
    if not current and (edge.target or edge.owner not in recent.services):
        return QuietState("unknown", "Unknown", "Nothing has been counted lately.")
    if undecided:
        headline = "Part of a pool that has a storm." if undecided is NoteCode.PART_OF_POOL else "Too early to tell."
        return QuietState("unknown", "Unknown", headline)
    if hidden or (current and current["amplification"] is None):
        return QuietState("unknown", "Unknown", "Retries cannot be seen here.", hidden.sentence if hidden else "")
    if not current:
        return QuietState("unknown", "Unknown", "This page shows only the requests that the service receives.")
    return QuietState("calm", "No storm", f"{times(current['amplification'])} load (attempts per call).")


def _course(hub: Hub, storm: Document, now: int) -> StormCourse | None:
    with hub.health.storing():
        return course_of(storm, hub.monitor.history.points, now)
    return None


def _failure_sentence(counters: CounterSet) -> str | None:
    """Return a sentence on how many attempts fail and how, or None if none fails."""
    share = share_of(counters[sums.FAILURES], counters[sums.ATTEMPTS])
    if not share:
        return None
    commonest = max(_FAILURE_CLASSES, key=lambda name: counters[name])
    how = f", mostly {_FAILURE_CLASSES[commonest]}" if counters[commonest] * 2 > counters[sums.FAILURES] else ""
    hidden = counters[sums.RESCUED] * 2 > counters[sums.FIRST_FAILURES] > 0
    hiding = " Retries succeed in the end, which hides the failures." if hidden else ""
    return f"{percent(share)} of attempts fail{how}.{hiding}"


def _tiles(errors: float | None, current: Document | None, storm: Document | None) -> list[Tile]:
    """Return the page's main figures. Where the headline gives the same figure, the tile takes it from there."""
    error_tile = Tile("Errors", errors, percent(errors), f"of the service's requests, last {NOW_SECONDS} s")
    if current is None:
        return [] if errors is None else [error_tile]
    load, ratio, usual = current["amplification"], current["ratio"], current["expected_ratio"]
    limited, load_meaning = share_of(current["http_429"], current["attempts"]), "attempts per call; 1× means no retries"
    if storm:
        latest = storm["latest"]
        load = latest["amplification"] or load
        limited = latest["rate_limited_share"] if latest["basis"] == "429s" else limited
        load_meaning = "the usual attempts per request" if latest["basis"] == "ratio" else load_meaning
    usually = "" if usual is None else f", usually {usual:.1f}×"
    spared = share_of(current["would_refuse"], current["attempts"])
    dry_run = [Tile("Would refuse", spared, percent(spared), "of attempts, in a dry run")] if spared else []
    return [
        Tile("Load", load, times(load), load_meaning),
        error_tile,
        Tile("Attempts per request", ratio, times(ratio), f"for each one received{usually}"),
        Tile("429s", limited, percent(limited), "of attempts get “too many requests”"),
        *dry_run,
    ]
