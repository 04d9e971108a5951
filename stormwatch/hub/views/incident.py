"""Gathers what a storm's page shows of its whole incident: the steps to take, the switches, and the diagram."""

from dataclasses import asdict

from stormwatch.core.keys import Edge
from stormwatch.core.phrases import signal
from stormwatch.core.policy import Level, Scope
from stormwatch.core.storms import DRILL_SITE, ProposedSwitch
from stormwatch.detect.costs.report import incident_cost
from stormwatch.detect.report import Document, enforceable, storm_report, switch_subject
from stormwatch.hub.hub import Hub
from stormwatch.hub.store import audit
from stormwatch.hub.store.documents import stored_storms, stored_switches
from stormwatch.hub.switches.audit_wording import worded_entry
from stormwatch.hub.switches.load import ScopeLoad
from stormwatch.hub.switches.report import switch_report
from stormwatch.hub.switches.steps import Step, StepState
from stormwatch.hub.switches.switch import Switch
from stormwatch.web.call_graph import Callee, call_graph
from stormwatch.web.render import seconds_of, standing_of
from stormwatch.web.storm_view import edge_of

NOW_SECONDS = 10
_SIBLINGS_SHOWN = 10
_CHANGES_SHOWN = 8
_CHANGES_SECONDS = 3600  # A page with no storm lists the changes to the switches of this recent time.
_LONGEST_GAP = 6 * 3600  # An incident's other storms are looked for among those that ended at most this much earlier.


def incident_view(hub: Hub, edge: Edge, storm: Document | None) -> Document:
    """Return the template's values. With no storm, they are about the switches on this edge alone."""
    stored = hub.monitor.storm(storm["id"]) if storm else None
    incident = stored.incident if stored and stored.is_open else None
    steps = hub.switch_manager.steps(incident) if incident else []
    storms = [storm] if storm else []
    if storm and incident:
        storms += [each for each in hub.monitor.open_storm_reports() if _are_siblings(each, storm)]
    changes: list[Document] = []
    with hub.health.storing():  # If the database is failing, the rest of the page still works.
        storms = storms_of_incident(hub, storm) if storm and storm["ended_at"] else storms
        start = min((seconds_of(each["started_at"]) for each in storms), default=hub.clock() - _CHANGES_SECONDS)
        end = seconds_of(storm["ended_at"]) if storm and storm["ended_at"] else hub.clock()
        changes = changes_to(hub, switches_during(hub, {edge, *map(edge_of, storms)}, start, end))
    edges, of_steps = {edge, *map(edge_of, storms)}, {step.switch.id for step in steps if step.switch}
    live = [each for each in hub.switch_manager.live.values() if each.id in of_steps or _covers_any(each, edges)]
    out_of_reach = incident.out_of_reach if incident else ()
    is_urgent = any(step.state is StepState.NEXT for step in steps) or not (live or out_of_reach)
    is_for_reading = storm is not None and bool(storm["ended_at"] or storm["kind"] == "outage")
    graph = call_graph(storms, hub.monitor.resolver()) if storms else []
    return {
        "edges": edges,
        "steps": [_step_report(step, storm) for step in steps] if len(steps) > 1 else [],
        "switches": [switch_report(hub, switch) for switch in live],
        "changes": changes[::-1][:_CHANGES_SHOWN],
        "offer": (proposal := _to_offer(edge, storm, steps)) and _offer(proposal, storm),
        # Several steps have buttons of their own. If no switch would work, the page leads with the remedy.
        "form_is_open": is_urgent and len(steps) < 2 and not is_for_reading,
        "out_of_reach": out_of_reach,
        "graph": graph,
        "incident_cost": incident_cost([*storms, *_ended_siblings(hub, storm, storms)]),
        "hop_loads": _loads(hub, graph) if incident else {},
        "siblings": storms[1 : 1 + _SIBLINGS_SHOWN],
    }


def _ended_siblings(hub: Hub, storm: Document | None, listed: list[Document]) -> list[Document]:
    """The storms of this incident that are not listed because they have ended. What they wasted still counts."""
    known = {each["id"] for each in listed}
    with hub.monitor.lock:
        siblings = [each for each in hub.monitor.storms.values() if storm and each.incident_id == storm["incident_id"]]
    return [storm_report(each) for each in siblings if each.id not in known]


def storms_of_incident(hub: Hub, storm: Document) -> list[Document]:
    """Return this storm, and then the others of its incident, whether they are open or have ended."""
    end = seconds_of(storm["ended_at"]) + _LONGEST_GAP if storm["ended_at"] else None
    with hub.database.reading() as connection:
        stored = stored_storms.during(connection, seconds_of(storm["started_at"]) - _LONGEST_GAP, end)
    with hub.monitor.lock:
        latest = {each.id: each for each in stored} | hub.monitor.storms
    others = [each for each in latest.values() if each.incident_id == storm["incident_id"] and each.id != storm["id"]]
    return [storm, *map(storm_report, sorted(others, key=lambda each: (each.started_at, each.id)))]


def switches_during(hub: Hub, edges: set[Edge], start: float, end: float) -> list[Switch]:
    with hub.database.reading() as connection:
        switches = stored_switches.during(connection, start, end)
    return [switch for switch in switches if switch.has_started and _covers_any(switch, edges)]


def changes_to(hub: Hub, switches: list[Switch]) -> list[Document]:
    """Return the audit log's entries about these switches, in words, oldest first."""
    with hub.database.reading() as connection:
        return [worded_entry(*each) for each in audit.about(connection, [switch.id for switch in switches])]


def _are_siblings(one: Document, other: Document) -> bool:
    return bool(one["incident_id"] == other["incident_id"] and one["id"] != other["id"])


def _covers_any(switch: Switch, edges: set[Edge]) -> bool:
    return any(map(switch.scope.covers, edges))


def _to_offer(edge: Edge, storm: Document | None, steps: list[Step]) -> ProposedSwitch | None:
    """Return the switch that the form is filled in with. Once every step is done, that is the next stricter level."""
    if steps:
        step = min(steps, key=lambda step: (step.state is not StepState.NEXT, step.state is StepState.DONE))
        if step.state is not StepState.DONE or step.switch is None:
            return step.proposal
        return ProposedSwitch(Level.NO_RETRIES if step.switch.level is Level.TIGHT else Level.SHED, step.proposal.scope)
    if storm and storm["route"]:
        # The callers are outside our control, so the only remedy is to refuse their requests at a gateway.
        return enforceable(ProposedSwitch(Level.SHED, Scope.of_callers(edge.owner, storm["route"], storm["client"])))
    return enforceable(ProposedSwitch(Level.NO_RETRIES, Scope(*edge)))


def _offer(proposal: ProposedSwitch, storm: Document | None) -> Document:
    """Return the values for the switch's form."""
    return {
        "level": proposal.level.value,
        "scope": asdict(proposal.scope),
        "reason": signal(storm, "latest" if standing_of(storm) == "critical" else "when_paged") if storm else "",
        "drill": proposal.scope.site == DRILL_SITE,
    }


def _step_report(step: Step, storm: Document | None) -> Document:
    return {
        "state": step.state.value,
        "subject": switch_subject(step.proposal.scope),
        "offer": _offer(step.proposal, storm),
        "switch": step.switch and {"id": step.switch.id, "actor": step.switch.actor, "level": step.switch.level},
    }


def _loads(hub: Hub, graph: list[Callee]) -> dict[Edge, ScopeLoad]:
    edges = [hop.edge for callee in graph for hop in callee.hops]
    with hub.monitor.lock:
        rows = hub.monitor.recent.rows_of(edges, hub.clock(), NOW_SECONDS)
    return {row.key: ScopeLoad.of([row], Scope(), NOW_SECONDS) for row in rows if isinstance(row.key, Edge)}
