"""Collects the metrics of storms, pages, switches and enforcers."""

from collections import Counter

from stormwatch.core.keys import Edge
from stormwatch.core.policy import Mode, Scope
from stormwatch.core.storms import Severity
from stormwatch.hub.hub import Hub
from stormwatch.hub.metrics.families import Scrape
from stormwatch.hub.paging.page import PROVIDER_ALERTS, TRIAL
from stormwatch.hub.switches.reach import count_enforcers

_LABEL_BYTES = 2000  # Mimir and Cortex refuse a longer value.


def collect(hub: Hub, scrape: Scrape) -> None:
    _storms(hub, scrape)
    _pages(hub, scrape)
    _switches(hub, scrape)
    _silences(hub, scrape)
    _enforcers(hub, scrape)


def _storms(hub: Hub, scrape: Scrape) -> None:
    active = scrape.family("storm_active", "1 for each storm that has not ended.")
    for storm in hub.monitor.open_storms():
        labels = {
            "route": storm.route or "",
            "kind": storm.kind.value,
            "severity": (Severity.CRITICAL if storm.paging else Severity.WARNING).value,
            "state": storm.state.value,
            "storm_id": storm.id,
        }
        active.add(scrape.labels(storm.edge) | labels, 1)


def _pages(hub: Hub, scrape: Scrape) -> None:
    # A resolved page reports 0, so that an alert rule can tell it from a hub that is restarting and reports nothing.
    active = scrape.family(
        "page_active", "1 while a page is open. 0 while it is silenced, and for a while after it resolves."
    )
    amplification = scrape.family("page_amplification_ratio", "Attempts per call when the page opened.")
    limited = scrape.family("page_rate_limited_ratio", "The share of attempts that got 429, when the page opened.")
    errors = scrape.family("page_error_ratio", "The service's inbound error rate, when the page opened.")
    flaps = scrape.family("page_breaker_flaps", "Circuit breaker flaps in the ten minutes before the page opened.")
    refused = scrape.family("page_refused_ratio", "The share of calls that were refused, when an outage's page opened.")
    description = scrape.family("page_description_info", "Always 1. A label gives the findings and the likely origin.")
    for page in hub.pager.outbox.pages.values():
        # Test pages are left out, so that they do not fire Prometheus alerts. Quotas have metrics of their own.
        if page.alert not in (TRIAL, *PROVIDER_ALERTS):
            active.add(page.labels, page.is_firing(hub.clock()))
            amplification.add(page.labels, page.evidence.amplification)
            limited.add(page.labels, page.evidence.rate_limited_share)
            errors.add(page.labels, page.evidence.error_rate)
            flaps.add(page.labels, page.evidence.flaps)
            refused.add(page.labels, page.evidence.refused_share)
            names = {name: page.labels.get(name, "") for name in ("incident_id", "severity", "switch_id")}
            description.add(
                names | {"description": page.description.encode()[:_LABEL_BYTES].decode(errors="ignore")}, 1
            )


def _switches(hub: Hub, scrape: Scrape) -> None:
    active = scrape.family("switch_active", "1 for each switch that has not ended. A label of * matches any name.")
    created = scrape.family("switch_created_timestamp_seconds", "When the switch was set.")
    expires = scrape.family(
        "switch_expiry_timestamp_seconds", "When the switch expires and its gradual release begins."
    )
    enforcers = scrape.family("switch_enforcers", "Processes in the switch's scope, by whether they enforce it.")
    switches, version = hub.switch_manager.live.values(), hub.switch_manager.policy.version
    present, edges = hub.senders.here(), hub.monitor.known_edges() if switches else set()
    for switch in switches:
        scope = switch.scope
        labels = scrape.labels(Edge(scope.environment, scope.site, scope.service, scope.target, scope.model))
        labels |= {"route": scope.route, "client": scope.client, "level": switch.level.value, "switch_id": switch.id}
        active.add(labels, 1)
        created.add(labels, switch.created_at)
        expires.add(labels, switch.expires_at)
        count = count_enforcers(scope, switch.level, version, present, edges, switch.id)
        enforcers.add(labels | {"state": "enforcing"}, count.enforcing)
        enforcers.add(labels | {"state": "pending"}, count.pending)
        enforcers.add(labels | {"state": "unable"}, count.total - count.enforcing - count.pending)


def _silences(hub: Hub, scrape: Scrape) -> None:
    services = scrape.family("service_silenced", "1 for each service that a silence covers in full.")
    switches = scrape.family("switch_silenced", "1 for each switch whose whole scope a silence covers.")
    if not hub.silences.not_ended():
        return
    owners = hub.monitor.known_services() | {edge.owner for edge in hub.monitor.known_edges()}
    owners |= {each.sender.owner for each in hub.senders.all()} | {each.service for each, _ in hub.roster.stopped()}
    for owner in owners:
        if hub.silences.silence_of(Scope(*owner)):
            services.add(scrape.labels(owner), 1)
    for switch in hub.switch_manager.live.values():
        if hub.silences.silence_of(switch.scope):
            switches.add({"switch_id": switch.id}, 1)


def _enforcers(hub: Hub, scrape: Scrape) -> None:
    family = scrape.family("enforcers", "Processes in enforce mode, by whether they have the current switches.")
    version = hub.switch_manager.policy.version
    counts = Counter(
        (sender_status.sender.owner, sender_status.version == version)
        for sender_status in hub.senders.here()
        if sender_status.sender.mode == Mode.ENFORCE
    )
    for owner in {owner for owner, _ in counts}:
        family.add(scrape.labels(owner) | {"policy": "current"}, counts[owner, True])
        family.add(scrape.labels(owner) | {"policy": "outdated"}, counts[owner, False])
