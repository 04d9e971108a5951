"""Sums up the state of the whole fleet in one sentence. The overview and `stormwatch status` both show it."""

from collections import Counter
from dataclasses import asdict
from typing import NamedTuple

from stormwatch.core import sums
from stormwatch.core.counts import CounterSet
from stormwatch.core.keys import Edge
from stormwatch.core.notes import UNDECIDED
from stormwatch.core.phrases import edge_name, percent, plural
from stormwatch.core.policy import Level
from stormwatch.core.storms import StormKind
from stormwatch.core.switch_phrases import duration, scope_name
from stormwatch.detect.quotas.report import billing_reports, quota_reports
from stormwatch.detect.report import Document, breaker_report
from stormwatch.hub.hub import Hub
from stormwatch.hub.views.blind_spots import LATELY_SECONDS, service_of
from stormwatch.web.render import standing_of

SECONDS = 20
"""The figures on the overview cover this many seconds."""

_NOTABLE_REFUSALS = 0.01
_ENDING = "A storm ends after five calm minutes."
_OTHERS = {
    "critical": ("", "critical storm"),
    "unknown": (" with no data", "storm"),
    "contained": ("", "contained storm"),
    "easing": ("", "easing storm"),
    "warning": ("", "warning"),
}


class FleetStanding(NamedTuple):
    """The state of the fleet. `look` is calm, unknown, warning, easing, contained or critical."""

    look: str
    headline: str
    detail: str


def fleet_standing(hub: Hub, storms: list[Document], spots: list[Document]) -> FleetStanding:
    """Sum up the open storms and the blind spots. The result is calm only if a storm would be seen everywhere."""
    look, headline, detail = _of_storms(hub, storms) or _of_sight(hub, spots) or _of_traffic(hub)
    if storms and all(storm["drill"] for storm in storms):
        headline = f"Drill: {headline}"
    looks = Counter(map(standing_of, storms))
    if others := [
        plural(looks[each], noun) + end for each, (end, noun) in _OTHERS.items() if each != look and looks[each]
    ]:
        detail += f" Also open: {', '.join(others)}."
    if spots and look != "unknown":
        detail += f" A storm would be missed in {plural(len(set(map(service_of, spots))), 'service')}."
    return FleetStanding(look, headline, detail)


def refused_share(counters: CounterSet) -> float:
    """The share of an edge's calls that were refused before their first attempt, or 0 if it is too small to matter."""
    refused = counters[sums.REFUSED_CALLS]
    share = refused and refused / (refused + counters[sums.ATTEMPTS] - counters[sums.RETRIES])
    return share if share >= _NOTABLE_REFUSALS else 0


def _of_storms(hub: Hub, storms: list[Document]) -> FleetStanding | None:
    looks = Counter(map(standing_of, storms))
    if hub.stalled:
        advice = "Storms cannot be seen. Read the hub's log to find out why."
        return FleetStanding("unknown", "The detector has stopped.", advice)
    if count := looks["critical"]:
        incidents = len({storm["incident_id"] for storm in storms if standing_of(storm) == "critical"})
        grouped = f"They belong to {plural(incidents, 'incident')}. " if incidents < count else ""
        advice = "Open it to see what can be done." if count == 1 else f"{grouped}Start with the first one below."
        headline = f"{plural(count, 'retry storm')} {'needs' if count == 1 else 'need'} attention."
        return FleetStanding("critical", headline, advice)
    if count := looks["unknown"]:
        advice = "The data has stopped, which does not mean recovery. Check the service, and the Sources page."
        return FleetStanding("unknown", f"Lost sight of {plural(count, 'storm')}.", advice)
    if silent := _of_silence(hub):
        return silent
    if outages := [storm for storm in storms if storm["kind"] == StormKind.OUTAGE]:
        advice = "A limit, a breaker or a switch is holding back the load, but the calls that it refuses fail."
        return FleetStanding("warning", f"{plural(len(outages), 'outage')} behind your own protection.", advice)
    if count := looks["contained"]:
        advice = f"A switch or a retry budget is keeping the load normal. {_ENDING}"
        return FleetStanding("contained", f"{plural(count, 'storm')} contained.", advice)
    if count := looks["easing"]:
        return FleetStanding("easing", f"{plural(count, 'storm')} easing.", _ENDING)
    if count := looks["warning"]:
        headline = f"{plural(count, 'warning')}, but no critical storm."
        return FleetStanding("warning", headline, "Look at this when you have time.")
    return None


def _of_silence(hub: Hub) -> FleetStanding | None:
    heard_at = hub.monitor.heard_at
    if heard_at is None or (silence := hub.clock() - heard_at) <= SECONDS:
        return None
    advice = f"A storm would be missed now. Check the Sources page ({len(hub.senders.here()):,} connected)."
    return FleetStanding("unknown", f"Nothing counted for {duration(silence)}.", advice)


def _of_sight(hub: Hub, spots: list[Document]) -> FleetStanding | None:
    if not spots:
        advice = "Connect an app or a log."
        return None if hub.monitor.heard_at else FleetStanding("unknown", "Nothing has been counted yet.", advice)
    services = set(map(service_of, spots))
    who = edge_name(spots[0]) if len(services) == 1 else plural(len(services), "service")
    codes = {spot["code"] for spot in spots}
    if codes <= {"stopped", "revoked"}:
        headline = f"{who} {'has' if len(services) == 1 else 'have'} stopped reporting."
    elif codes == {"log_unread"} and len(services) == 1:
        headline = f"The log of {who} is not being read."
    elif codes.isdisjoint({"stopped", "revoked", "log_unread"}):
        headline = f"Retries cannot be seen in {who}."
    else:
        headline = f"A storm would be missed in {who}."
    return FleetStanding("unknown", headline, "No storm has been found in what can be seen.")


def _of_traffic(hub: Hub) -> FleetStanding:
    """The state when there is neither a storm nor a blind spot."""
    monitor, now = hub.monitor, hub.clock()
    with monitor.lock:
        edges = {edge: each for edge, each in monitor.totals.edges.items() if now - each.heard_at <= LATELY_SECONDS}
        doubted = [edge for edge in edges if monitor.detector.undecided(edge) in UNDECIDED]
        refusing = [edge for edge, each in edges.items() if each.counters[sums.REFUSED_CALLS]]
        refusals = [(refused_share(row.counters), row.key) for row in monitor.recent.rows_of(refusing, now, SECONDS)]
        with_breakers = [edge for edge, each in edges.items() if each.breaker]
        stuck = [edge for edge in with_breakers if breaker_report(monitor.totals, edge)["state"] == "open"]
        unpaid, lowest = billing_reports(monitor.totals, now), quota_reports(monitor.totals, now, most=1)
    if unpaid:
        detail = f"The provider is refusing calls on {edge_name(unpaid[0])}."
        return FleetStanding("warning", "No retry storm, but a balance or a spending limit is used up.", detail)
    if doubted:
        return FleetStanding("warning", "Too early to tell.", f"A storm may be starting on {_name(doubted[0])}.")
    share, edge = max(refusals, default=(0, None))
    if share and isinstance(edge, Edge):
        detail = f"A switch, a limit or a breaker refuses {percent(share)} of the calls on {_name(edge)}."
        return FleetStanding("warning", "No retry storm, but calls are being refused.", detail)
    if sheds := [switch for switch in hub.switch_manager.live.values() if switch.level is Level.SHED]:
        detail = f"It is set to refuse users' calls for {scope_name(asdict(sheds[0].scope))}."
        return FleetStanding("warning", "No retry storm, but a switch that sheds load is on.", detail)
    if stuck:
        detail = f"It is stopping calls on {_name(stuck[0])}."
        return FleetStanding("warning", "No retry storm, but a circuit breaker is open.", detail)
    if lowest and lowest[0]["low"]:
        return FleetStanding("warning", "No retry storm, but a quota is running low.", lowest[0]["warning"])
    if not edges:
        advice = "A retry is seen only in the calls that a service makes. Check that its HTTP client is traced."
        return FleetStanding("unknown", "No outbound call has been seen lately.", advice)
    services, targets = len({edge.owner for edge in edges}), len({edge.target for edge in edges})
    detail = f"The hub is watching the calls of {plural(services, 'service')} to {plural(targets, 'target')}."
    return FleetStanding("calm", "No retry storm.", detail)


def _name(edge: Edge) -> str:
    return edge_name(edge._asdict())
