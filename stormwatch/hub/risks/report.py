"""Describes one edge's risk as the document that the API, the page and the command all show."""

from collections.abc import Sequence
from dataclasses import replace

from stormwatch.core.keys import describe
from stormwatch.core.retry_layers import HAND_WRITTEN, UNBOUNDED, CallSite, FaultKind, Layer, Precision, SwitchObstacle
from stormwatch.detect.report import Document
from stormwatch.hub.risks import advice
from stormwatch.hub.risks.call_sites import UNREAD_APP
from stormwatch.hub.risks.worst_case import Chain, EdgeWorstCase, Origin, attempts_of, precision_of, unbudgeted
from stormwatch.hub.switches.coverage import EdgeCoverage

LEVELS = ("high", "medium", "unknown", "low")
HIGH_ATTEMPTS = advice.USUAL_ATTEMPTS**2  # Two usual layers make this many.
_QUALIFIERS = {
    Precision.EXACT: "",
    Precision.AT_MOST: "up to ",
    Precision.ABOUT: "about ",
    Precision.AT_LEAST: "at least ",
}
_ORIGINS: tuple[Origin, ...] = ("configured", "unknown", "seen")
_FAULTS = {
    FaultKind.SERVER_ERROR: "server errors",
    FaultKind.RATE_LIMIT: "429s",
    FaultKind.TIMEOUT: "timeouts",
    FaultKind.CONNECTION: "failed connections",
}
_REMEDY = "Number its attempts in the header x-retry-count, or retry with `stormwatch.retry`."
_OBSTACLES = {
    SwitchObstacle.CHANGING_REQUEST: f"puts a new id or time in each attempt, so it looks like a new call. {_REMEDY}",
    SwitchObstacle.LONG_WAITS: f"waits so long that its retries look like polling, and go out. {_REMEDY}",
    SwitchObstacle.LIBRARY_LOOP: "is run by a library, so its retries are stopped only inside a traced request or job.",
}


def risk_report(chain: Chain, sites: Sequence[CallSite], coverage: EdgeCoverage, worse: Chain) -> Document:
    """`chain` ends with the edge. `worse` is the worst chain that passes through the edge and goes on, if any."""
    hop, attempts, precision = chain[-1], attempts_of(chain), precision_of(chain)
    timeout = max((site.timeout for site in sites if site.timeout is not None), default=None)
    gaps = advice.missing(sites)
    return hop.edge._asdict() | {
        "level": _level(attempts_of(unbudgeted(chain)), precision),
        "worst_case": _whole(attempts),
        "unbounded": attempts == UNBOUNDED,
        "precision": precision,
        "origin": max((each.origin for each in chain), key=_ORIGINS.index),
        "fault": hop.fault if hop.configured > 1 else None,
        "figure": _figure(attempts, precision),
        "text": _in_words(chain),
        "layers": [_layer_report(each, layer) for each in chain for layer in _layers_of(each)],
        "seen": hop.seen if hop.seen > 1 else None,
        "timeout_seconds": None if timeout == UNBOUNDED else timeout,
        "missing": gaps,
        "notes": _notes(chain, sites, worse),
        "missing_text": _gaps_in_words(gaps, timeout),
        "switch": _reach(coverage, sites),
        "fix": advice.fix(chain, sites),
    }


def _level(attempts: float, precision: Precision) -> str:
    if attempts > advice.USUAL_ATTEMPTS:
        return "high" if attempts >= HIGH_ATTEMPTS else "medium"
    return "unknown" if precision is Precision.AT_LEAST else "low"


def _whole(attempts: float) -> int | None:
    return None if attempts == UNBOUNDED else int(attempts)


def _figure(attempts: float, precision: Precision) -> str:
    if attempts == UNBOUNDED:
        return "unbounded"
    return (
        "unknown" if precision is Precision.AT_LEAST and attempts == 1 else f"{_QUALIFIERS[precision]}{attempts:,.0f}"
    )


def _layers_of(hop: EdgeWorstCase) -> list[Layer]:
    return [layer for layer in hop.site.layers if layer.library != UNREAD_APP.layers[0].library]


def _layer_report(hop: EdgeWorstCase, layer: Layer) -> Document:
    is_read = layer.precision is not Precision.AT_LEAST
    return {
        "service": hop.edge.service,
        "library": layer.library,
        "where": layer.where,
        "attempts": _whole(layer.under(hop.fault)) if is_read else None,
        "unbounded": layer.under(hop.fault) == UNBOUNDED,
        "origin": "configured" if is_read else "unknown",
        "jitter": layer.jitter,
    }


def _in_words(chain: Chain) -> str:
    """Write out the sum, as in `tenacity 5 × OpenAI SDK 3 = 15`."""
    terms = [_terms(hop) for hop in chain]
    total = _figure(attempts_of(chain), precision_of(chain))
    if len(chain) > 1:
        return (
            " × ".join(f"{hop.edge.service} ({text})" for hop, text in zip(chain, terms, strict=True)) + f" = {total}"
        )
    is_sum = " × " in terms[0] or " + " in terms[0]
    return f"{terms[0]} = {total}" if is_sum else terms[0]


def _terms(hop: EdgeWorstCase) -> str:
    if hop.origin == "seen":
        return f"{hop.seen:,} seen in a failure"
    text = ""
    for layer in reversed(hop.site.layers):
        attempts = layer.under(hop.fault)
        if layer.precision is Precision.AT_LEAST:
            term = f"{layer.library} unknown"
        elif attempts == 1:
            continue
        elif layer.adds and text:
            text = f"({text} + {layer.library} {attempts - 1:,.0f})"
            continue
        else:
            term = f"{layer.library} {_figure(attempts, Precision.EXACT)}"
        text = f"{term} × {text}" if text else term
    if text == "app unknown":
        return "not read"
    return text[1:-1] if text.startswith("(") else text or "no retries"


def _notes(chain: Chain, sites: Sequence[CallSite], worse: Chain) -> list[str]:
    """Sentences that explain a figure which is not simply the product of its layers."""
    hop, notes = chain[-1], []
    if hop.origin == "seen" and hop.configured > 1:
        notes.append(f"The layers that could be read allow only {hop.configured:,.0f}: {_terms(replace(hop, seen=1))}.")
    elif hop.seen > 1 and hop.origin != "seen":
        notes.append(f"In a failure, one call from {hop.edge.service} has made at least {hop.seen:,} attempts.")
    for each in (each for each in chain if each.is_held_down and each.configured > advice.USUAL_ATTEMPTS):
        notes.append(f"A budget limits the retries of {each.edge.service}, so few calls can make this many attempts.")
    if hop.configured > hop.site.under(FaultKind.SERVER_ERROR):
        on_errors = _figure(hop.site.under(FaultKind.SERVER_ERROR), Precision.EXACT)
        notes.append(
            f"The worst case comes with {_FAULTS[hop.fault]}. With server errors, these layers make {on_errors}."
        )
    for layer in hop.site.layers:
        if layer.precision is Precision.ABOUT:
            notes.append(
                f"Only a time limit of {layer.seconds or 0:g} s stops {_name(layer)}, so this figure is an estimate."
            )
        elif layer.precision is Precision.AT_MOST:
            notes.append(
                f"It is unclear which failures {_name(layer)} retries, so the figure assumes that it retries all."
            )
        elif layer.precision is Precision.EXACT and layer.where and layer.under(hop.fault) == 1:
            notes.append(f"The figure leaves out {_name(layer)}, which makes no retries after {_FAULTS[hop.fault]}.")
    unreadable = (layer for site in sites for layer in site.layers if layer.precision is Precision.AT_LEAST)
    for layer in unreadable:
        is_app = layer.library == UNREAD_APP.layers[0].library
        notes.append("No agent has read these calls." if is_app else f"The limit of {_name(layer)} cannot be read.")
    if any(each.has_unreadable_site for each in chain[:-1]):
        notes.append("The retries of a service that calls this one cannot be read in full.")
    if attempts_of(worse) > attempts_of(chain):
        last = worse[-1].edge
        figure = _figure(attempts_of(worse), precision_of(worse))
        notes.append(f"Further on, at {describe(last.service, last.target, last.model)}, the worst case is {figure}.")
    return list(dict.fromkeys(notes))


def _name(layer: Layer) -> str:
    name = (
        f"the {layer.library}"
        if layer.library in (HAND_WRITTEN, "client", "httpx transport", "LangGraph edge")
        else layer.library
    )
    return f"{name} in {layer.where}" if layer.where else name


def _gaps_in_words(gaps: Sequence[str], timeout: float | None) -> str:
    long = f"a timeout under {timeout:,.0f} s" if timeout and timeout < UNBOUNDED else "a timeout"
    return ", ".join({"timeout": long, "jitter": "jitter", "budget": "a retry budget"}[gap] for gap in gaps)


def _reach(coverage: EdgeCoverage, sites: Sequence[CallSite]) -> Document:
    """Whether the switch `no-retries` would stop the edge's retries."""
    if coverage.obstacle:
        return {"reaches": False, "text": f"{'Only in part' if coverage.is_reached else 'No'}: {coverage.obstacle}"}
    layers = [layer for site in sites for layer in site.layers if advice.may_retry(layer)]
    for layer in layers:
        if layer.obstacle:
            extent = "No" if all(each.obstacle for each in layers) else "Only in part"
            return {"reaches": False, "text": f"{extent}: {_name(layer)} {_OBSTACLES[layer.obstacle]}"}
    if any(layer.library == HAND_WRITTEN for site in sites for layer in site.layers):
        return {"reaches": True, "text": "Yes, as long as the hand-written loop sends the same request again."}
    return {"reaches": True, "text": "Yes."}
