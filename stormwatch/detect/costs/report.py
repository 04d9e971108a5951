"""Puts what storms have cost into the status: for one storm, and added up for each service and incident."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from stormwatch.core.costs import StormCost
from stormwatch.core.keys import Edge
from stormwatch.core.phrases import dollars, number, plural

Document = dict[str, Any]
_COUNTS = ("wasted_attempts", "billed_attempts", "failovers")
_SOURCES = {"config": "the config's prices", "genai-prices": "list prices for a call of the usual size"}
_REMEDY = "Set `[detect.prices]` in the config to price them."


def cost_report(cost: StormCost) -> Document:
    """The dollars are None unless every price that they need is known. `priced_dollars` has the part that is."""
    waste, failovers = cost.waste, round(cost.waste.failovers)
    parts = [(waste.billed, cost.call_price), *([(waste.failovers, cost.failover_price)] if failovers else [])]
    priced = [(amount, price) for amount, price in parts if price]
    return _document(
        (round(waste.attempts), round(waste.billed), failovers),
        sum(amount * price.dollars for amount, price in priced) if priced else None,
        {"genai-prices" if price.is_list_price else "config" for _, price in priced},
        is_whole=len(priced) == len(parts),
    )


def incident_cost(storms: Sequence[Mapping[str, Any]]) -> Document | None:
    """The cost of some storms in all, and under `services` for each service, the costliest first."""
    if not (counted := _without_overlaps(storms)):
        return None
    services = [
        {"service": service, **_added([storm["cost"] for storm in counted if storm["service"] == service])}
        for service in sorted({storm["service"] for storm in counted})
    ]
    services.sort(key=lambda each: (-(each["priced_dollars"] or 0), -each["wasted_attempts"]))
    return _added([storm["cost"] for storm in counted]) | {"services": services}


def incident_costs(storms: Iterable[Mapping[str, Any]]) -> list[Document]:
    """The cost of each incident that these storms belong to."""
    incidents: dict[str, list[Mapping[str, Any]]] = {}
    for storm in storms:
        incidents.setdefault(storm["incident_id"], []).append(storm)
    return [{"incident_id": name, **cost} for name, members in incidents.items() if (cost := incident_cost(members))]


def _without_overlaps(storms: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Two kinds of storm on one edge at the same time count the same attempts, so only the costlier is kept."""
    kept: dict[tuple[str, ...], list[Mapping[str, Any]]] = {}
    costed = [storm for storm in storms if storm.get("cost")]
    for storm in sorted(costed, key=lambda storm: -storm["cost"]["wasted_attempts"]):
        on_edge = kept.setdefault(tuple(storm[name] for name in Edge._fields), [])
        if all(_ends_before(storm, other) or _ends_before(other, storm) for other in on_edge):
            on_edge.append(storm)
    return [storm for on_edge in kept.values() for storm in on_edge]


def _ends_before(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    return bool(one["ended_at"] and one["ended_at"] <= other["started_at"])


def _added(costs: Sequence[Mapping[str, Any]]) -> Document:
    priced = [cost["priced_dollars"] for cost in costs if cost["priced_dollars"] is not None]
    return _document(
        tuple(sum(cost[name] for cost in costs) for name in _COUNTS),
        sum(priced) if priced else None,
        {source for cost in costs for source in cost["prices"]},
        is_whole=all(cost["dollars"] is not None for cost in costs),
    )


def _document(counts: tuple[int, ...], priced: float | None, sources: set[str], *, is_whole: bool) -> Document:
    priced = None if priced is None else round(priced, 6)
    cost: Document = {
        **dict(zip(_COUNTS, counts, strict=True)),
        "dollars": priced if is_whole else None,
        "priced_dollars": priced,
        "estimated": priced is not None,  # Even at a known price, no reply says whether a failure was billed.
        "prices": sorted(sources),
    }
    return cost | {"amount": _amount(cost), "text": _sentences(cost)}


def _amount(cost: Document) -> str:
    if cost["dollars"] is not None:
        return f"about {dollars(cost['dollars'])}" if cost["dollars"] else "probably nothing"
    return f"about {dollars(cost['priced_dollars'])}, plus an unknown amount" if cost["priced_dollars"] else "unknown"


def _sentences(cost: Document) -> str:
    billed = {cost["wasted_attempts"]: "all", 0: "none"}.get(cost["billed_attempts"]) or number(cost["billed_attempts"])
    text = f"Wasted: {plural(cost['wasted_attempts'], 'attempt')}, of which {billed} timed out or broke off mid-reply"
    text += f", and {plural(cost['failovers'], 'call')} failed over." if cost["failovers"] else "."
    if cost["dollars"] is None and not cost["priced_dollars"]:
        if not (cost["billed_attempts"] or cost["failovers"]):
            return f"{text} Such failures are usually free. The price of a call is unknown."
        return f"{text} The cost in dollars is unknown. {_REMEDY}"
    basis = " and ".join(_SOURCES[source] for source in cost["prices"])
    return f"{text} The estimated cost is {_amount(cost)}, going by {basis}."
