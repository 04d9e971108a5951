"""Collects the metrics of quotas and billing. A reading that has gone stale has no sample."""

from itertools import islice

from stormwatch.core.keys import Edge
from stormwatch.core.policy import Scope
from stormwatch.detect.quotas.report import billing_reports, by_edge, quota_reports
from stormwatch.hub.hub import Hub
from stormwatch.hub.metrics.families import Scrape
from stormwatch.hub.metrics.traffic import MAX_LISTED


def collect(hub: Hub, scrape: Scrape) -> None:
    with hub.monitor.lock:
        quotas = quota_reports(hub.monitor.totals, hub.clock())
        refusals = billing_reports(hub.monitor.totals, hub.clock())
    remaining = scrape.family("quota_remaining_ratio", "The share of a provider's quota that is left.")
    used = scrape.family("quota_share_ratio", "The edge's share of the recent use of a quota.")
    low = scrape.family("quota_low", "1 while a quota is running low, and otherwise 0.")
    warned: set[Edge] = set()
    readings = ((edge, quota) for edge, of_edge in by_edge(quotas).items() for quota in of_edge)
    for edge, quota in islice(readings, MAX_LISTED):
        labels = scrape.labels(edge) | {"account": quota["account"] or "", "quota": quota["name"]}
        remaining.add(labels, quota["remaining_ratio"])
        used.add(labels, quota["share"])
        low.add(labels, quota["low"])
        if quota["low"]:
            warned.add(edge)
    refused = scrape.family("billing_refused", "1 while a provider refuses an edge's calls for want of money.")
    for refusal in refusals[:MAX_LISTED]:
        warned.add(edge := Edge(*(refusal[name] for name in Edge._fields)))
        refused.add(scrape.labels(edge) | {"code": refusal["code"]}, 1)
    silenced = scrape.family("edge_silenced", "1 for each silenced edge that has a low quota or a billing refusal.")
    for edge in warned:
        if hub.silences.silence_of(Scope(*edge)):
            silenced.add(scrape.labels(edge), 1)
