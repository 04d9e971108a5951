"""Gathers an incident's summary for a post-mortem."""

from stormwatch.core import sums
from stormwatch.core.keys import Service
from stormwatch.core.page_delivery import undelivered_sentences
from stormwatch.core.phrases import edge_name
from stormwatch.core.switch_phrases import scope_name
from stormwatch.detect.costs.report import incident_cost
from stormwatch.detect.report import Document, iso_time
from stormwatch.hub.hub import Hub
from stormwatch.hub.views.edge import complete_until
from stormwatch.hub.views.incident import changes_to, storms_of_incident, switches_during
from stormwatch.hub.views.maintenance import handling_events
from stormwatch.web.course import CLOSING_NOTES, StormCourse, course_of, lasted
from stormwatch.web.storm_view import edge_of, storm_span
from stormwatch.web.timeline import REFUSED

_MOST_STORMS = 100
_OF_SERVICES = {"requests": (sums.INBOUND,), "errors": (sums.INBOUND_ERRORS,)}
_OF_EDGES = {
    "attempts": (sums.ATTEMPTS,),
    "retries": (sums.RETRIES,),
    "failed": (sums.FAILURES,),
    "limited": (sums.HTTP_429,),
    "refused": REFUSED,
}


def summary(hub: Hub, storm: Document) -> Document:
    storms = storms_of_incident(hub, storm)
    now = min(complete_until(hub, edge_of(each)) for each in storms[:_MOST_STORMS])
    courses = [course_of(each, hub.monitor.history.points, now) for each in storms[:_MOST_STORMS]]
    start, closed = (
        min(course.started_at for course in courses),
        max(storm_span(each, hub.clock())[1] for each in storms),
    )
    end = max(course.over_at or course.points.seconds.stop for course in courses)
    switches = switches_during(hub, set(map(edge_of, storms)), start, closed)
    events = [event for course in courses for event in _storm_events(course, named=len(courses) > 1)]
    events += _delivery_events(storms)
    # What the autopilot did to a switch is in the audit log. These are the times when it did nothing, and why.
    notes = (note for each in storms for note in each["autopilot"] if not note["switch_id"])
    events += dict.fromkeys((note["at"], note["text"]) for note in notes)
    events += map(_switch_event, changes_to(hub, switches))
    events += handling_events(hub, storms[:_MOST_STORMS], start, closed)
    return {
        "storm": storm,
        "storms": storms,
        "courses": courses,
        "lasted": lasted(courses),
        "start": iso_time(start),
        "end": iso_time(end),
        **_totals(hub, courses, start, end),
        "cost": incident_cost(storms),
        "switches": switches,
        "events": sorted(events, key=lambda event: event[0]),
    }


def _totals(hub: Hub, courses: list[StormCourse], start: int, end: int) -> Document:
    """Return a row of totals for each service and each edge. A total is None if the source does not count it."""
    services: dict[Service, Document] = {}
    edges = []
    for edge in sorted({edge_of(course.storm) for course in courses}):
        points = hub.monitor.history.points(edge, start, end)
        totals = {
            key: points.total(*names) if any(map(points.has, names)) else None
            for key, names in (_OF_SERVICES | _OF_EDGES).items()
        }
        peaks = [each.peak_error_rate for each in courses if edge_of(each.storm).owner == edge.owner]
        peak = max((each for each in peaks if each is not None), default=None)
        services[edge.owner] = edge.owner._asdict() | totals | {"peak_error_rate": peak}
        if edge.target:
            edges.append(edge._asdict() | totals)
    return {"services": list(services.values()), "edges": edges}


def _storm_events(course: StormCourse, *, named: bool) -> list[tuple[str, str]]:
    storm = course.storm
    closed = storm["latest"]["note"] if storm["latest"]["note_code"] in CLOSING_NOTES else ""
    if not closed:
        was_resolved = storm["state"] == "resolved"
        closed = "The storm was closed, having stayed calm." if was_resolved else "Its data stopped for good."
    moments = [
        (storm["started_at"], "The storm started."),
        (
            storm["paged_at"],
            f"The storm became critical{', while errors were low' if storm['green_when_paged'] else ''}.",
        ),
        (iso_time(course.calm_at), f"{course.ending}."),
        (course.over_at != course.calm_at and iso_time(course.over_at), "Calls stopped failing."),
        (storm["ended_at"], closed),
    ]
    return [(at, f"{edge_name(storm)}: {what}" if named else what) for at, what in moments if at]


def _delivery_events(storms: list[Document]) -> list[tuple[str, str]]:
    """The storms of an incident share one page, so each sentence about it is given once, at its earliest time."""
    times: dict[str, str] = {}
    for storm in sorted(storms, key=lambda storm: storm["paged_at"] or storm["started_at"]):
        for each in storm["deliveries"] or ():
            if each["accepted_at"]:
                times.setdefault(f"The receiver {each['receiver']} accepted the page.", each["accepted_at"])
        for sentence in undelivered_sentences(storm):
            times.setdefault(sentence, storm["paged_at"] or storm["started_at"])
    return [(at, sentence) for sentence, at in times.items()]


def _switch_event(entry: Document) -> tuple[str, str]:
    is_new = entry["action"] in ("switch_set", "switch_tried", "switch_scheduled")
    scope = f" for {scope_name(entry['detail']['scope'])}" if is_new else ""
    return entry["at"], f"{entry['actor']}: {entry['what']}{scope}. {entry['reason']}".strip()
