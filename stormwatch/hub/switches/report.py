"""Describes switches and previews for the API, the CLI and the UI. Scripts read these keys, so never rename one."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial

from stormwatch.core.keys import Edge, Route
from stormwatch.core.phrases import edge_name, percent
from stormwatch.core.policy import ANY, Level, Scope
from stormwatch.core.switch_phrases import duration, scope_name
from stormwatch.detect.report import Document, iso_time
from stormwatch.hub.hub import Hub
from stormwatch.hub.state.recent import LONGEST_WINDOW
from stormwatch.hub.store.audit import AuditEntry
from stormwatch.hub.switches import reach
from stormwatch.hub.switches.changes import change_sentence
from stormwatch.hub.switches.coverage import EdgeCoverage
from stormwatch.hub.switches.load import ScopeLoad
from stormwatch.hub.switches.preview import Preview, preview
from stormwatch.hub.switches.switch import Switch, SwitchChange, SwitchRequest, SwitchState, SwitchVerdict

_NOW_SECONDS = 5
_REACH_SECONDS = 20


def preview_report(hub: Hub, request: SwitchRequest) -> Document:
    scope, manager = request.scope, hub.switch_manager
    edges = hub.monitor.edges_in(scope)
    load = manager.present_load(scope)
    rows = hub.monitor.recent_rows(load.seconds, Scope(scope.environment, scope.site, target=scope.target))
    predicted = preview(request, load, rows, manager.coverage(), hub.monitor.resolver())
    beyond = _beyond_reach(hub, scope, request.level)
    if reach.is_overflow(request.scope, edges):
        predicted = Preview(0.0, 0.0, "This switch would remove no load.")
    if request.starts_at:
        start = f"It starts in {duration(request.starts_at - hub.clock())}, and does nothing until then."
        predicted = replace(predicted, text=f"{start} If it were on now: {predicted.text}")
    warnings = _warnings(hub, scope, request.level, edges, beyond) + [
        _already_on(other, request)
        for other in hub.switch_manager.live.values()
        if _overlap(other.scope, request.scope, edges) and other.expires_at > (request.starts_at or 0)
    ]
    if unsafe := reach.why_unsafe_in_a_drill(scope, hub.monitor.open_storms()):
        warnings.insert(0, unsafe)
    return {
        **asdict(predicted),
        "scope": asdict(request.scope),
        "scope_name": scope_name(asdict(request.scope)),
        "fleet_wide": request.scope.service == request.scope.target == request.scope.model == ANY,
        "edges": len(edges),
        "environments": reach.environments(request.scope, edges, hub.monitor.known_services()),
        "enforcers": _enforcers(hub, scope, request.level, edges, beyond),
        "warnings": warnings,
    }


def switch_report(hub: Hub, switch: Switch) -> Document:
    now, ended = hub.clock(), switch.state is SwitchState.ENDED
    edges = hub.monitor.edges_in(switch.scope)
    # The key has every field, so that a change to the switch is never hidden by figures that viewers share.
    beyond, verdict, load = hub.monitor.for_viewers(repr(switch), partial(_measured, hub, switch), switch.scope)
    is_idle, starts_at = ended or not switch.has_started, switch.starts_at or switch.created_at
    return {
        "id": switch.id,
        "level": switch.level.value,
        "scope": asdict(switch.scope),
        "share": switch.share if switch.level is Level.SHED else None,
        "status": switch.status if switch.level is Level.SHED else None,
        "share_of_calls": switch.share_of_calls,
        "reason": switch.reason,
        "actor": switch.actor,
        "state": switch.state.value,
        "revision": switch.revision,
        "created_at": iso_time(switch.created_at),
        "starts_at": iso_time(starts_at),
        "starts_in_seconds": 0 if ended else round(max(starts_at - now, 0)),
        "expires_at": iso_time(switch.expires_at),
        "ended_at": iso_time(switch.ended_at),
        "seconds_left": 0 if ended else round(max(switch.expires_at - max(now, starts_at), 0)),
        "released": 1.0 if ended else switch.rule.released(now),
        "note": switch.note,
        "last_change": _change_report(switch.last_change) if switch.last_change else None,
        "verdict": asdict(verdict) if verdict else None,
        "enforcers": None if is_idle else _enforcers(hub, switch.scope, switch.level, edges, beyond, switch.id),
        "before": _load_report(switch.before),
        "now": None if is_idle else _load_report(load),
        "warnings": [] if ended else _warnings(hub, switch.scope, switch.level, edges, beyond, switch.id),
    }


def entry_report(entry_id: int, entry: AuditEntry) -> Document:
    """One entry of the audit log, with its times in ISO 8601."""
    detail = {name: iso_time(value) if name.endswith("_at") else value for name, value in entry.detail.items()}
    return {"id": entry_id, **entry._asdict(), "at": iso_time(entry.at), "detail": detail}


def _measured(hub: Hub, switch: Switch) -> tuple[dict[Edge, EdgeCoverage], SwitchVerdict | None, ScopeLoad]:
    """The edges that a switch does not fully reach, its verdict, and the traffic in its scope now."""
    manager = hub.switch_manager
    if switch.state is SwitchState.ENDED:
        return {}, manager.verdict(switch), ScopeLoad()
    beyond = _beyond_reach(hub, switch.scope, switch.level)
    return beyond, manager.verdict(switch), manager.load_under(switch, _NOW_SECONDS)


def _change_report(change: SwitchChange) -> Document:
    return asdict(change) | {"at": iso_time(change.at), "text": change_sentence(change)}


def _enforcers(
    hub: Hub, scope: Scope, level: Level, edges: Sequence[Edge], beyond: dict[Edge, EdgeCoverage], switch_id: str = ""
) -> Document:
    version = hub.switch_manager.policy.version
    summary = reach.count_enforcers(scope, level, version, hub.senders.here(), edges, switch_id)
    unreached = sorted({edge.service for edge in beyond})
    missed = f" Retries from {reach.some_of(unreached)} can still go out." if unreached and summary.enforcing else ""
    return asdict(summary) | {"text": summary.text + missed, "unreached": unreached}


def _already_on(other: Switch, request: SwitchRequest) -> str:
    if other.is_same_as(request) and request.starts_at is None:
        return (
            f"{other.actor} has already set this same switch ({other.id}), so no second one is made. That one is kept "
            "fully on for at least as long as you ask."
        )
    return f"{other.actor} already has {other.level} on here (switch {other.id}); the strictest wins."


def _overlap(one: Scope, other: Scope, edges: Sequence[Edge]) -> bool:
    """Whether two scopes cover some of the same known traffic."""
    pairs = ((one.route, other.route), (one.client, other.client))
    if any(ANY not in pair and pair[0] != pair[1] for pair in pairs):
        return False
    return one == other or any(one.covers(edge) and other.covers(edge) for edge in edges)


def _warnings(
    hub: Hub, scope: Scope, level: Level, edges: Sequence[Edge], beyond: dict[Edge, EdgeCoverage], switch_id: str = ""
) -> list[str]:
    """The reasons for which a switch may do less than the operator expects."""
    in_scope = reach.enforcers_in_scope(scope, hub.senders.here(), edges)
    gateways = [each for each in in_scope if each.sender.kind == "gateway"]
    if scope.gateway_only:
        rows = hub.monitor.recent_rows(LONGEST_WINDOW)
        warning = reach.why_nothing_matches(scope, {row.key for row in rows if isinstance(row.key, Route)})
    else:
        warning = reach.why_nothing_matches(scope, edges or hub.monitor.known_edges())
    return ([warning] if warning else _reach_warnings(beyond)) + reach.gateway_warnings(
        scope, level, gateways, switch_id
    )


def _beyond_reach(hub: Hub, scope: Scope, level: Level) -> dict[Edge, EdgeCoverage]:
    """The edges in the scope on which enforcers cannot refuse all that the switch asks."""
    if scope.gateway_only:
        return {}
    coverage, rows = hub.switch_manager.coverage(), hub.monitor.recent_rows(_REACH_SECONDS, scope)
    covered = {row.key: coverage.of(row, scope, level) for row in rows if isinstance(row.key, Edge)}
    return {edge: covered[edge] for edge in sorted(covered) if covered[edge].obstacle}


def _reach_warnings(beyond: dict[Edge, EdgeCoverage]) -> list[str]:
    names: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for edge, each in beyond.items():
        names["reaches only part of" if each.is_reached else "cannot reach", each.obstacle].append(
            edge_name(edge._asdict())
        )
    return [f"The switch {verb} {reach.some_of(edges)}: {why}" for (verb, why), edges in names.items()]


def _load_report(load: ScopeLoad) -> Document | None:
    if not (load.attempts or load.refused):
        return None
    figures = {
        "attempts_per_second": load.rate,
        "retries_per_second": None if load.retries is None else load.retries / load.seconds,
        "refused_per_second": load.refused / load.seconds,
        "would_refuse_per_second": load.would_refuse / load.seconds,
        "amplification": load.amplification if load.retries is not None and load.attempts else None,
        "attempts_failing": load.failure_share,
        "first_attempts_failing": load.first_failure_share if load.calls and load.shows_answers else None,
        "calls_failing": load.lost_share if load.shows_answers else None,
    }
    dry_run = None
    if load.would_refuse:
        share = percent(min(load.would_refuse / max(load.attempts, 1), 1))
        rate = f"{load.would_refuse / load.seconds:,.1f} attempts a second"
        dry_run = f"Processes in a dry run would have refused {rate}, which is {share} of the load. They sent them."
    return {name: None if value is None else round(value, 4) for name, value in figures.items()} | {"dry_run": dry_run}
