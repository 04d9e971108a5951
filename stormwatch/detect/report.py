"""Builds the status document that `analyze --json`, `status --json` and the hub's API share.

A figure that the source cannot show is None, and never zero. Keys may be added, but never renamed.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime
from typing import Any

from stormwatch.core import sums
from stormwatch.core.breakers import is_only_of_breakers
from stormwatch.core.counts import CounterSet, Source, total
from stormwatch.core.keys import OTHER_SERVICE, Edge, Service, describe
from stormwatch.core.notes import NoteCode, note_fields
from stormwatch.core.page_delivery import PageDelivery
from stormwatch.core.phrases import percent
from stormwatch.core.policy import ANY, Level, Scope
from stormwatch.core.storms import Evidence, Incident, LoadShare, ProposedSwitch, RetryLayer, Storm
from stormwatch.detect import notes
from stormwatch.detect.costs.report import cost_report, incident_costs
from stormwatch.detect.diagnosis import chains
from stormwatch.detect.quotas.report import billing_reports, by_edge, quota_reports
from stormwatch.detect.traffic.totals import TrafficTotals, quotient

SCHEMA = 1
Document = dict[str, Any]
_NO_SWITCH = "No switch is suggested, because this traffic is past a limit on names and has no name of its own."


def status_report(
    totals: TrafficTotals,
    storms: Iterable[Storm],
    expected_ratio: Callable[[Edge], float | None],
    *,
    records: int,
    skipped: int,
    undecided: Callable[[Edge], NoteCode | None] = lambda edge: None,
    now: float | None = None,
) -> Document:
    """`now` says which readings of quotas are current. By default it is the latest second that has counts."""
    now = now or max((running.heard_at for running in totals.edges.values()), default=0)
    quotas, billing = quota_reports(totals, now), billing_reports(totals, now)
    quotas_of, billing_of = by_edge(quotas), {Edge(*map(each.__getitem__, Edge._fields)): each for each in billing}
    plain = {edge: edge_report(totals, edge, expected_ratio(edge), undecided(edge)) for edge in sorted(totals.edges)}
    edges = [_with_quotas(each, quotas_of.get(edge, []), billing_of.get(edge)) for edge, each in plain.items()]
    reports = [storm_report(storm) for storm in sorted(storms, key=lambda storm: (storm.started_at, storm.id))]
    return {
        "schema": SCHEMA,
        "read": {"records": records, "skipped": skipped},
        "totals": _totals(totals),
        "edges": sorted(edges, key=lambda edge: -(edge["amplification"] or 0)),
        "services": [_service_report(totals, service) for service in sorted(totals.services)],
        "storms": reports,
        "chains": chain_reports(totals),
        "quotas": quotas,
        "incident_costs": incident_costs(reports),
    }


def _with_quotas(edge: Document, quotas: list[Document], billing: Document | None) -> Document:
    if billing:
        edge["notes"].insert(0, billing["text"])
        edge["note_codes"].insert(0, NoteCode.BILLING.value)
    return edge | {"quota": quotas, "billing": billing and {"code": billing["code"], "text": billing["text"]}}


def edge_report(
    totals: TrafficTotals, edge: Edge, expected_ratio: float | None, undecided: NoteCode | None = None
) -> Document:
    running = totals.edges[edge]
    counters, ratio = _without_unseen_retries(running.counters), totals.ratio(edge)
    calls, retries = counters[sums.CALLS], counters.sums.get(sums.RETRIES)
    attempts_unknown = is_only_of_breakers(counters.sums) or (running.lacks_attempts and retries is None)
    failures_unknown = attempts_unknown or (counters[NoteCode.SPANS_LACK_STATUS] and not counters[sums.FAILURES])
    rescues_unknown = retries is None or (retries and sums.RETRIED_CALLS not in counters.sums)
    amplification = quotient(ratio, expected_ratio) if retries is None else quotient(calls + retries, calls)
    timed_attempts = sum(counters[name] for name in sums.LATENCY.names)
    return {
        **edge._asdict(),
        "source": running.source.value,
        "attempts": None if attempts_unknown else round(counters[sums.ATTEMPTS]),
        **_known(counters, sums.CALLS, sums.RETRIES, sums.FAILOVERS),
        "ratio": _rounded(ratio),
        "expected_ratio": _rounded(expected_ratio),
        "retry_share": None if running.lacks_attempts else _rounded(quotient(retries, calls + (retries or 0))),
        "amplification": _rounded(amplification),
        "rescued": None if rescues_unknown else round(counters[sums.RESCUED]),
        "failures": None if failures_unknown else round(counters[sums.FAILURES]),
        **_known(counters, sums.HTTP_429),
        "refused": round(counters[sums.REFUSED_RETRIES] + counters[sums.MARKED] + counters[sums.REFUSED_CALLS]),
        "would_refuse": round(counters[sums.WOULD_REFUSE]),
        "mean_latency_seconds": _rounded(quotient(counters[sums.LATENCY_SECONDS], timed_attempts)),
        "retries_are": _how_known(counters, sums.RETRIES, sums.INFERRED_RETRIES),
        "sampled": counters[sums.SAMPLED] > 0,
        "breaker": breaker_report(totals, edge),
        **note_fields([*([undecided.note()] if undecided else []), *notes.on_edge(counters, running.source)]),
    }


def storm_report(storm: Storm) -> Document:
    silence, acknowledged = storm.silence, storm.acknowledgement
    return {
        "id": storm.id,
        "incident_id": storm.incident_id,
        "kind": storm.kind.value,
        "severity": storm.severity.value,
        "state": storm.state.value,
        **storm.edge._asdict(),
        "route": storm.route,
        "client": storm.client,
        "pool": storm.pool or None,
        "started_at": iso_time(storm.started_at),
        "paged_at": iso_time(storm.paged_at),
        "ended_at": iso_time(storm.ended_at),
        "green_when_paged": storm.green_when_paged,
        "peak_amplification": _rounded(storm.peak_amplification),
        "standing": storm.standing,
        "latest": _evidence(storm.latest),
        "when_paged": _evidence(storm.when_paged),
        "example_trace_ids": list(storm.traces),
        "findings": [asdict(finding) for finding in storm.findings],
        "chain": _chain(storm.chain) if storm.chain else None,
        "incident": _incident(storm.incident) if storm.incident else None,
        "cost": cost_report(storm.cost) if storm.cost else None,
        "drill": storm.is_drill,
        "deliveries": None if storm.deliveries is None else list(map(_delivery, storm.deliveries)),
        "autopilot": [
            {"at": iso_time(note.at), "action": note.action, "text": note.text, "switch_id": note.switch_id or None}
            for note in storm.autopilot
        ],
        "silenced_by": silence and silence.id,
        "silence": silence and asdict(silence) | {"ends_at": iso_time(silence.ends_at)},
        "acknowledged_by": acknowledged and acknowledged.actor,
        "acknowledged_at": acknowledged and iso_time(acknowledged.at),
        "acknowledgement_note": acknowledged and acknowledged.note,
    }


def _delivery(delivery: PageDelivery) -> Document:
    return {
        "receiver": delivery.receiver,
        "accepted_at": iso_time(delivery.accepted_at),
        "error": delivery.error or None,
    }


def chain_reports(totals: TrafficTotals) -> list[Document]:
    """Return the worst case of each call chain in which anything was retried, worst first."""
    counted = {edge: running.counters for edge, running in totals.edges.items()}
    return [chain_report(path, layers) for path, layers in chains.worst_cases(counted, totals.resolver())]


def chain_report(path: Sequence[Edge], layers: Sequence[RetryLayer]) -> Document:
    return {"environment": path[0].environment, "site": path[0].site, **_chain(layers)}


def iso_time(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def is_real_time(iso: str) -> bool:
    """Whether this is a time that was really read. Records that have none are counted at the start of 1970."""
    return iso >= "1971"


def _totals(totals: TrafficTotals) -> Document:
    """Return the totals over all edges and services, including those that have been forgotten."""
    all_running = (*totals.edges.values(), *totals.services.values())
    counters = total([totals.expired, *(_without_unseen_retries(running.counters) for running in all_running)])
    # Spans would have shown any request. A log shows only what its format holds.
    if not all_running or any(running.source is not Source.LOG for running in all_running):
        if not counters[sums.ATTEMPTS] and not counters[sums.INBOUND]:
            counters.add_all(dict.fromkeys((sums.CALLS, sums.RETRIES, sums.FAILOVERS, sums.HTTP_429), 0))
        counters.add_all(dict.fromkeys((sums.INBOUND, sums.ATTEMPTS), 0))
    elif sums.OPAQUE in counters.sums and sums.RETRIES not in counters.sums:
        del counters.sums[sums.ATTEMPTS]  # Only the calls were logged.
    if sums.INBOUND in counters.sums:
        counters.add_all(dict.fromkeys((sums.INBOUND_ERRORS, sums.REDELIVERIES), 0))
    by_model = Counter(totals.expired_429s)
    for edge, running in totals.edges.items():
        by_model[edge.model] += round(running.counters[sums.HTTP_429])
    for running in totals.services.values():  # These 429s name no target, and so no model.
        by_model[""] += round(running.counters[sums.HTTP_429])
    return {
        **_known(counters, sums.INBOUND, sums.INBOUND_ERRORS, sums.REDELIVERIES, sums.ATTEMPTS),
        **_known(counters, sums.CALLS, sums.RETRIES, sums.FAILOVERS),
        "http_429_by_model": dict(sorted((+by_model).items())) if sums.HTTP_429 in counters.sums else None,
        **_known(counters, sums.BREAKER_TRANSITIONS, sums.CLIENT_RETRIES),
    }


def _without_unseen_retries(counters: CounterSet) -> CounterSet:
    """Withdraw a count of zero retries once an app's log has shown, by failing in silence, that it leaves them out."""
    if counters[sums.RETRIES] or not counters[NoteCode.APP_LOG_HIDES_RETRIES]:
        return counters
    return CounterSet({name: amount for name, amount in counters.sums.items() if name != sums.RETRIES})


def _service_report(totals: TrafficTotals, service: Service) -> Document:
    counters = totals.requests(service)
    names = (sums.INBOUND, sums.INBOUND_ERRORS, sums.REDELIVERIES, sums.JOBS)
    return {
        **service._asdict(),
        **{name: round(counters[name]) for name in names},
        "error_rate": _rounded(totals.error_rate(service)),
        **_known(counters, sums.CLIENT_RETRIES),
        "client_retries_are": _how_known(counters, sums.CLIENT_RETRIES, sums.INFERRED_CLIENT_RETRIES),
        "gave_up": round(counters[sums.GAVE_UP]) if sums.CLIENT_RETRIES in counters.sums else None,
        **note_fields(notes.on_service(counters)),
    }


def breaker_report(totals: TrafficTotals, edge: Edge) -> Document:
    running, service = totals.edges[edge], totals.services.get(edge.owner)
    counters, breaker = running.counters, running.breaker
    watched = sums.BREAKER_TRANSITIONS in counters.sums
    unknown = notes.on_breaker(breaker, watched, max(running.heard_at, service.heard_at if service else 0))
    return {
        "state": None if unknown or not breaker else "open" if breaker.open else "closed",
        "changed_at": iso_time(breaker.changed_at) if breaker else None,
        "transitions": round(counters[sums.BREAKER_TRANSITIONS]) if watched else None,
        "flaps": round(counters[sums.BREAKER_FLAPS]) if watched and not counters[sums.BREAKER_BLIND_OPENS] else None,
        "note": unknown and unknown.sentence,
        "note_code": unknown and unknown.value,
    }


def _chain(layers: Sequence[RetryLayer]) -> Document:
    kept = chains.layer_to_keep(layers)
    return {
        "worst_case": chains.worst_case(layers),
        "text": chains.in_words(layers),
        "layers": [{**asdict(layer), "name": chains.name(layer), "keeps_retries": layer is kept} for layer in layers],
    }


def enforceable(proposal: ProposedSwitch) -> ProposedSwitch | None:
    """Return a switch that would work in place of this one, or None if there is none.

    Traffic past a limit on names is counted under `other`, and a switch on that name would do nothing. Stopping all of
    the service's retries works. Shedding all of its calls, or switching every service, is too wide to suggest.
    """
    scope = proposal.scope
    if not scope.names_overflow:
        return proposal
    wider = replace(scope, target=ANY, model=ANY)
    if proposal.level is Level.SHED or wider.names_overflow or wider.service in (ANY, OTHER_SERVICE.service):
        return None
    return ProposedSwitch(proposal.level, wider)


def _incident(incident: Incident) -> Document:
    origin = incident.origin
    proposals = list(dict.fromkeys(filter(None, map(enforceable, incident.switches))))
    switches: list[Document] = [{"level": each.level.value, "scope": asdict(each.scope)} for each in proposals]
    words = list(map(_switch_in_words, proposals))
    advice = f"Switch to try first: {words[0]}." if words else _NO_SWITCH if incident.switches else ""
    if further := words[1:]:
        advice += f" If the load stays: {', then '.join(further)}."
    name = describe(origin.service or origin.target, None, origin.model)
    failing = f", where failures reached {percent(origin.failing)} of requests" if origin.failing else ""
    shared = f", or something that {origin.targets} of its targets share" if origin.targets else ""
    senders = f"Its largest senders are {shares(incident.senders)}." if len(incident.senders) > 1 else ""
    likely = f"Likely origin: {name}{failing}{shared}."
    sentences = (likely, senders, advice, *incident.out_of_reach, *incident.doubts)
    return {
        "storms": incident.storms,
        "origin": asdict(origin) | {"failing": _rounded(origin.failing), "name": name, "text": likely},
        "switches": switches,
        "senders": [{"service": each.service, "share": _rounded(each.share)} for each in incident.senders],
        "out_of_reach": list(incident.out_of_reach),
        "cause": " ".join(filter(None, (likely, senders, *incident.doubts))),
        "text": " ".join(filter(None, sentences)),
    }


def shares(senders: Iterable[LoadShare]) -> str:
    """List senders with their shares of the load, such as `worker (55%), chat (30%)`."""
    return ", ".join(f"{each.service} ({percent(each.share)})" for each in senders)


def _switch_in_words(switch: ProposedSwitch) -> str:
    return f"{switch.level} on {switch_subject(switch.scope)}"


def switch_subject(scope: Scope) -> str:
    """Say what a suggested switch is on. The environment and site are left out, because they are the storm's."""
    if scope.gateway_only:
        return f"{scope.service} {scope.route}" + ("" if scope.client == ANY else f" for {scope.client}")
    service = "every service" if scope.service == ANY else scope.service
    target = "every target" if scope.target == ANY else scope.target
    return describe(service, target, None if scope.model == ANY else scope.model)


def _known(counters: CounterSet, *names: str) -> Document:
    """Return each of these sums by name, or None for one that the source does not report."""
    return {name: round(counters[name]) if name in counters.sums else None for name in names}


def _how_known(counters: CounterSet, retries: str, inferred: str) -> str | None:
    """Say whether the retries were all declared by the client, or some were inferred."""
    if retries not in counters.sums:
        return None
    if not counters[retries]:
        return "none"
    return "inferred" if counters[inferred] else "declared"


def _evidence(evidence: Evidence | None) -> Document | None:
    if evidence is None:
        return None
    return {name: _rounded(value) if isinstance(value, float) else value for name, value in asdict(evidence).items()}


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 4)
