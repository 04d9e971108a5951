"""Puts the API's figures into words, so that the terminal, the web page and notifications say the same thing."""

from collections.abc import Mapping, Sequence
from typing import Any

from stormwatch.core.keys import describe
from stormwatch.core.notes import NoteCode
from stormwatch.core.storms import DRILL_SITE
from stormwatch.core.sums import BILLING_MESSAGE

UNKNOWN = "unknown"
DRILL_MARK = "[DRILL] "


def percent(share: float | None) -> str:
    if share is None:
        return UNKNOWN
    return f"{share:.1%}" if 0 < share < 0.0995 or 0.995 <= share < 1 else f"{share:.0%}"


def times(factor: float | None) -> str:
    if factor is None:
        return UNKNOWN
    return f"{factor:.2f}×" if factor < 2 else f"{factor:.1f}×"


def number(count: float | None) -> str:
    return UNKNOWN if count is None else f"{count:,.0f}"


def dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 0.01 else f"${amount:.6f}".rstrip("0")


def billing_sentence(code: str) -> str:
    """What to say of a reply that reports a spent balance or a spending limit."""
    if code == BILLING_MESSAGE:
        return NoteCode.BILLING.note(code="a message that credit or a spending limit is used up").text
    return NoteCode.BILLING.note(code=f"the status {code}" if code.isdecimal() else f"the code {code}").text


def plural(count: int | None, noun: str) -> str:
    if count is None:
        return f"{noun}s {UNKNOWN}"
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def edge_name(document: Mapping[str, Any]) -> str:
    """The name of the edge, the service or the storm that an API document describes."""
    where = "/".join(part for part in (document["environment"], document["site"]) if part)
    name = describe(document["service"], document.get("target"), document.get("model"))
    if route := document.get("route"):
        name += f" {route}"
    return name + (f" in {where}" if where else "")


def signal(storm: Mapping[str, Any], moment: str = "latest") -> str:
    """What shows that there is a storm, such as `3.4× load from retries`."""
    evidence = storm[moment] or storm["latest"]
    if evidence["basis"] == "429s":
        return f"{percent(evidence['rate_limited_share'])} of attempts get 429"
    if evidence["basis"] == "flaps":
        return f"breaker reopened {plural(evidence['flaps'], 'time')} in 10 minutes"
    if evidence["basis"] == "refusals":
        return f"{percent(evidence['refused_share'])} of calls are refused by a limit, a breaker or a switch"
    if evidence["basis"] == "breaker":
        return "a circuit breaker stays open"
    load = times(evidence["amplification"])
    if evidence["basis"] == "ratio":
        return f"{load} the usual attempts per request"
    if evidence["basis"] == "callers":
        return f"{load} load from {storm['client'] or 'callers'} repeating failed requests"
    return f"{load} load from retries"


def explanation(storms: Sequence[Mapping[str, Any]], part: str = "text") -> list[str]:
    """The sentences that explain one incident: its origin and its switch, its call chain, and each finding once.

    With the `part` "cause", the advice on switches is left out.
    """
    incident, chain = storms[0]["incident"], storms[0]["chain"]
    findings: dict[str, str] = {}
    for finding in (finding for storm in storms for finding in storm["findings"]):
        findings.setdefault(finding["code"], finding["text"])
    told = [incident and incident[part], chain["text"] if chain and "stacked_layers" not in findings else None]
    return [*filter(None, told), *findings.values()]


def drill_mark(storm: Mapping[str, Any]) -> str:
    return DRILL_MARK if storm["site"] == DRILL_SITE else ""


def headline(storm: Mapping[str, Any], moment: str = "latest") -> str:
    """A storm in one line, such as `chat → llm:443 (gpt-4o): 3.4× load from retries; errors still 0.2%`."""
    errors = (storm[moment] or storm["latest"])["error_rate"]
    ending = "" if errors is None else f"; errors {'still ' if errors < 0.01 else ''}{percent(errors)}"
    return f"{drill_mark(storm)}{edge_name(storm)}: {signal(storm, moment)}{ending}"
