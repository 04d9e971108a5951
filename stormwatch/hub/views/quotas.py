"""Gathers what the pages show of quotas and billing: for the fleet, for one edge, and as a list of their own."""

from stormwatch.core.keys import Edge, describe
from stormwatch.detect.quotas.report import billing_reports, quota_reports
from stormwatch.detect.report import Document
from stormwatch.hub.hub import Hub
from stormwatch.hub.views.search import page_of, search
from stormwatch.web.storm_view import edge_of

_SHOWN = 6


def quota_view(hub: Hub, edge: Edge | None = None) -> Document:
    """The quotas that need attention most, and the billing refusals. With an edge, only those that it has."""
    with hub.monitor.lock:
        totals, now = hub.monitor.totals, hub.clock()
        quotas, refusals = quota_reports(totals, now, used_by=edge, most=_SHOWN + 1), billing_reports(totals, now)
    return {
        "quotas": quotas[:_SHOWN],
        "has_more": len(quotas) > _SHOWN,
        "refusals": [each for each in refusals if edge in (None, edge_of(each))][:_SHOWN],
    }


def quota_list(hub: Hub, query: str, page: int) -> Document:
    with hub.monitor.lock:
        totals, now = hub.monitor.totals, hub.clock()
        quotas, refusals = quota_reports(totals, now), billing_reports(totals, now)
    return {"page": page_of(search(quotas, query, _searched_text), page), "billing": {"refusals": refusals[:_SHOWN]}}


def _searched_text(quota: Document) -> str:
    services = (each["service"] for each in quota["services"])
    return " ".join((describe(quota["target"], None, quota["model"]), quota["name"], quota["account"] or "", *services))
