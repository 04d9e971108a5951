"""Builds the parts of the status that are about quotas and billing."""

from collections.abc import Mapping
from typing import Any

from stormwatch.core.keys import Edge, describe
from stormwatch.core.phrases import billing_sentence, percent
from stormwatch.detect.costs.usage import usual_call
from stormwatch.detect.quotas.headroom import QuotaSeries
from stormwatch.detect.quotas.tracker import QuotaKey
from stormwatch.detect.traffic.totals import TrafficTotals

Document = dict[str, Any]
_SERVICES_NAMED = 3


def quota_reports(
    totals: TrafficTotals, now: float, *, used_by: Edge | None = None, most: int | None = None, only_low: bool = False
) -> list[Document]:
    """The quotas that have a current reading. Those that are running low come first, then those with least left."""
    quotas = {key: users for key, users in totals.quotas.current(now).items() if used_by is None or used_by in users}
    low = {key for key, users in quotas.items() if any(series.is_low(now) for series in users.values())}

    def rank(key: QuotaKey) -> tuple[bool, float, QuotaKey]:
        return key not in low, _shown(key, quotas[key]).headroom, key

    return [
        _quota_report(totals, key, quotas[key], now) for key in sorted(low if only_low else quotas, key=rank)[:most]
    ]


def billing_reports(totals: TrafficTotals, now: float) -> list[Document]:
    """Every edge whose provider is refusing it for want of money."""
    return [
        {**edge._asdict(), "code": refusal.code, "text": billing_sentence(refusal.code)}
        for edge, refusal in sorted(totals.quotas.current_refusals(now).items())
    ]


def by_edge(quotas: list[Document]) -> dict[Edge, list[Document]]:
    """For each edge, its own latest reading of each of these quotas, with its share of the use."""
    result: dict[Edge, list[Document]] = {}
    for quota in quotas:
        for user in quota["edges"]:
            own = {name: value for name, value in user.items() if name not in Edge._fields}
            edge = Edge(*(user[name] for name in Edge._fields))
            result.setdefault(edge, []).append({"name": quota["name"], "account": quota["account"], **own})
    return result


def _quota_report(totals: TrafficTotals, key: QuotaKey, users: Mapping[Edge, QuotaSeries], now: float) -> Document:
    shares, shares_of = _shares(totals, key.name, users, now)
    by_service: dict[str, float] = {}
    for edge, share in shares.items():
        by_service[edge.service] = by_service.get(edge.service, 0) + share
    services = sorted(by_service.items(), key=lambda pair: (-pair[1], pair[0]))
    lowest = min((series.lowest for series in users.values() if series.is_low(now)), default=None)
    return {
        "target": key.target,
        "model": key.model,
        "account": key.account or None,
        "name": key.name,
        **_figures(_shown(key, users), now),
        "low": lowest is not None,
        "warning": None if lowest is None else _warning(key, lowest, services),
        "shares_of": shares_of,
        "services": [{"service": name, "share": round(share, 4)} for name, share in services],
        "edges": [
            {**edge._asdict(), **_figures(users[edge], now), "share": round(shares[edge], 4)} for edge in sorted(users)
        ],
    }


def _shown(key: QuotaKey, users: Mapping[Edge, QuotaSeries]) -> QuotaSeries:
    """The newest reading. If the account is unknown, the edges may not share one, so it is the lowest instead."""
    return min(users.values(), key=lambda series: (-series.at if key.account else 0, series.headroom))


def _figures(series: QuotaSeries, now: float) -> Document:
    reading, age = series.reading, max(now - series.at, 0)
    return {
        "limit": round(reading.limit),
        "remaining": round(reading.remaining),
        "remaining_ratio": round(series.headroom, 4),
        "reset_seconds": None if reading.reset is None else round(max(reading.reset - age, 0)),
        "age_seconds": int(age),
        "low": series.is_low(now),
    }


def _shares(
    totals: TrafficTotals, name: str, users: Mapping[Edge, QuotaSeries], now: float
) -> tuple[dict[Edge, float], str]:
    """Each edge's share of a quota's use, and whether that is a share of "tokens" or of "requests"."""
    use, shares_of = {edge: series.use(now) for edge, series in users.items()}, "requests"
    if "token" in name:
        calls = {edge: call for edge in users if (call := usual_call(totals, edge))}
        if len(calls) == len(users):
            for edge, call in calls.items():
                use[edge] *= call.input_tokens * ("output" not in name) + call.output_tokens * ("input" not in name)
            shares_of = "tokens"
    whole = sum(use.values()) or 1
    return {edge: amount / whole for edge, amount in use.items()}, shares_of


def _warning(key: QuotaKey, lowest: float, services: list[tuple[str, float]]) -> str:
    largest = ", ".join(f"{name} ({percent(share)})" for name, share in services[:_SERVICES_NAMED])
    account = f", account {key.account}," if key.account else ""
    return (
        f"The quota “{key.name}” of {describe(key.target, None, key.model)}{account} is running low: "
        f"at its lowest, {percent(lowest)} was left. It is used by {largest}."
    )
