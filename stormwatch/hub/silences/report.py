"""Describes silences for the API, the CLI and the UI. Scripts read these keys, so never rename one."""

from collections.abc import Collection
from dataclasses import asdict

from stormwatch.core.keys import Edge
from stormwatch.core.policy import ANY, Scope
from stormwatch.detect.report import Document, iso_time
from stormwatch.hub.hub import Hub
from stormwatch.hub.silences.silence import Silence, SilenceState, scope_of

_MATCHES_NOTHING = "The hub has seen no traffic in this scope. If a name is misspelt, its storms will still page."


def silence_reports(hub: Hub, silences: list[Silence]) -> list[Document]:
    """Describe these silences, with the latest to start first."""
    if not silences:
        return []
    now, edges = hub.clock(), hub.monitor.known_edges() | {Edge(*each, ANY) for each in hub.monitor.known_services()}
    storms = {storm.id: scope_of(storm) for storm in hub.monitor.open_storms()}
    return [_report(each, now, edges, storms) for each in sorted(silences, key=lambda each: (-each.starts_at, each.id))]


def _report(silence: Silence, now: float, edges: Collection[Edge], storms: dict[str, Scope]) -> Document:
    state = silence.state(now)
    is_over = state is SilenceState.ENDED
    return {
        "id": silence.id,
        "scope": asdict(silence.scope),
        "reason": silence.reason,
        "actor": silence.actor,
        "state": state.value,
        "created_at": iso_time(silence.created_at),
        "starts_at": iso_time(silence.starts_at),
        "ends_at": iso_time(silence.ends_at),
        "ended_by": silence.ended_by or None,
        "starts_in_seconds": 0 if is_over else round(max(silence.starts_at - now, 0)),
        "seconds_left": 0 if is_over else round(silence.ends_at - max(now, silence.starts_at)),
        "storms": [key for key, scope in storms.items() if state is SilenceState.ACTIVE and silence.covers(scope)],
        "warnings": [] if is_over or _matches_any(silence.scope, edges) else [_MATCHES_NOTHING],
    }


def _matches_any(scope: Scope, edges: Collection[Edge]) -> bool:
    return scope == Scope() or any(map(scope.covers, edges))
