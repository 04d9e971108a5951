"""Gathers what the pages show of silences, acknowledgements and scheduled switches."""

from dataclasses import asdict

from stormwatch.core.keys import OTHER, Edge
from stormwatch.core.policy import ANY, Level, Scope
from stormwatch.core.switch_phrases import scope_name
from stormwatch.detect.report import Document, iso_time, storm_report
from stormwatch.hub.auth.operators import OperatorRights
from stormwatch.hub.hub import Hub
from stormwatch.hub.silences.report import silence_reports
from stormwatch.hub.silences.silence import SilenceState, scope_of
from stormwatch.hub.store import audit
from stormwatch.hub.store.silences import ending_after
from stormwatch.hub.switches.report import switch_report

_INCIDENTS_SHOWN = 3


def notices(hub: Hub) -> Document:
    """What every page says at its top: who has which incident, and what is silenced."""
    now = hub.clock()
    incidents = {storm.incident_id: storm for storm in reversed(hub.monitor.open_storms()) if storm.acknowledgement}
    active = [each for each in hub.silences.not_ended() if each.state(now) is SilenceState.ACTIVE]
    return {
        "acknowledged": [storm_report(storm) for storm in list(incidents.values())[:_INCIDENTS_SHOWN]],
        "silences": [{"scope": asdict(each.scope), "ends_at": iso_time(each.ends_at)} for each in active],
    }


def maintenance(hub: Hub, rights: OperatorRights) -> Document:
    switches = (hub.switch_manager.scheduled | hub.switch_manager.live).values()
    scope = asdict(_first_scope(hub, rights))
    return {
        "silences": silence_reports(hub, hub.silences.not_ended()),
        "switches": [switch_report(hub, each) for each in switches],
        "scope": scope,
        "limit": "" if rights.may(Scope()) else f"{rights.limit}.",
        "offer": {"level": Level.NO_RETRIES.value, "scope": scope, "reason": "", "drill": False},
        "shown_here": ["silences"],
    }


def handling(hub: Hub, rights: OperatorRights, edge: Edge, storm_id: str | None) -> Document:
    """What the page of an edge or a storm shows and offers, apart from the switches that are on."""
    storm = hub.monitor.storm(storm_id) if storm_id else None
    scope = scope_of(storm) if storm else Scope(*edge.owner, edge.target or ANY, edge.model or ANY)
    may_handle = rights.may(edge.owner) and (storm is None or storm.is_open)
    is_many_names = OTHER in (edge.service, edge.target)  # A silence on it would hide the storms of unrelated traffic.
    scheduled = [each for each in hub.switch_manager.scheduled.values() if each.scope.covers(edge)]
    # One page can stand for the storms of several teams, so its link may lead to another team's.
    others = hub.monitor.open_storms() if storm and not may_handle else ()
    own = next(
        (each for each in others if storm and each.incident_id == storm.incident_id and rights.may(each.owner)), None
    )
    return {
        "own_storm": own and {"id": own.id, "service": own.owner.service},
        "silences": silence_reports(hub, [each for each in hub.silences.not_ended() if each.covers(scope)]),
        "silence_scope": asdict(scope) if may_handle and not is_many_names else None,
        "may_acknowledge": may_handle and storm is not None,
        "scheduled": [switch_report(hub, each) for each in scheduled],
        "shown_here": ["silences", *([storm.incident_id] if storm and storm.acknowledgement else [])],
    }


def handling_events(hub: Hub, reports: list[Document], start: float, end: float) -> list[tuple[str, str]]:
    """For a timeline: who acknowledged these storms, and which silences covered them between `start` and `end`."""
    storms = [storm for report in reports if (storm := hub.monitor.storm(report["id"]))]
    with hub.database.reading() as connection:
        silences = [each for each in ending_after(connection, start) if each.starts_at <= min(end, each.ends_at)]
        entries = audit.about(connection, [storm.id for storm in storms], "storm")
    events = [
        (entry.at, f"{entry.actor} acknowledged the storm" + (f": {entry.reason}" if entry.reason else "."))
        for _, entry in entries
    ]
    for each in silences:
        if any(each.covers(scope_of(storm)) for storm in storms):
            scope = scope_name(asdict(each.scope))
            events.append((each.starts_at, f"A silence began for {scope}. {each.actor} added it: {each.reason}"))
            if each.ends_at <= end:
                ending = f"was ended by {each.ended_by}" if each.ended_by else "expired"
                events.append((each.ends_at, f"The silence for {scope} {ending}."))
    return [(iso_time(at) or "", text) for at, text in events]


def _first_scope(hub: Hub, rights: OperatorRights) -> Scope:
    """The scope that the forms start with: everything, or else one of the operator's own services."""
    services = sorted(hub.monitor.known_services()) if rights.scopes and not rights.may(Scope()) else ()
    own = (Scope(environment=each.environment, service=each.service) for each in services if rights.may(each))
    return next(own, Scope())
