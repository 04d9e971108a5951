"""Finds what a call site lacks, and the one change that would lower its risk the most."""

from collections.abc import Sequence
from typing import NamedTuple

from stormwatch.core.retry_layers import (
    HAND_WRITTEN,
    NOT_SEEN_BY_LIMITS,
    UNBOUNDED,
    CallSite,
    Layer,
    Precision,
    SwitchObstacle,
)
from stormwatch.hub.risks.call_sites import UNREAD_APP
from stormwatch.hub.risks.worst_case import Chain, EdgeWorstCase, attempts_of, unbudgeted

USUAL_ATTEMPTS = 3
LONG_TIMEOUT = 600  # The LLM SDKs wait this long by default, which is as good as no timeout.


class _Settings(NamedTuple):
    """How to make a library try once, try three times, and wait with jitter."""

    once: str
    three: str
    jitter: str = ""


_SDK = _Settings("`max_retries=0`", "`max_retries=2`")
_LITELLM = _Settings("`num_retries=0`", "`num_retries=2`")
_SETTINGS = {
    "tenacity": _Settings(
        "`stop=stop_after_attempt(1)`", "`stop=stop_after_attempt(3)`", "`wait=wait_random_exponential()`"
    ),
    "stamina": _Settings("`attempts=1`", "`attempts=3`", "`wait_jitter=1`"),
    "backoff": _Settings("`max_tries=1`", "`max_tries=3`", "`jitter=backoff.full_jitter`"),
    "urllib3 Retry": _Settings("`total=0`", "`total=2`", "`backoff_factor=0.5, backoff_jitter=0.5`"),
    "httpx transport": _Settings("`retries=0`", "`retries=2`"),
    "botocore": _Settings(
        '`retries={"total_max_attempts": 1}`', '`retries={"mode": "standard", "total_max_attempts": 3}`'
    ),
    "LangChain with_retry": _Settings(
        "`stop_after_attempt=1`", "`stop_after_attempt=3`", "`wait_exponential_jitter=True`"
    ),
    "LangGraph RetryPolicy": _Settings("`max_attempts=1`", "`max_attempts=3`", "`jitter=True`"),
    "Celery": _Settings("`max_retries=0`", "`max_retries=2`", "`autoretry_for` with `retry_backoff=True`"),
    "LiteLLM": _LITELLM,
    "LiteLLM Router": _LITELLM,
    "stormwatch.retry": _Settings("`attempts=1`", "`attempts=3`"),
    "nginx": _Settings("`proxy_next_upstream_tries 1`", "`proxy_next_upstream_tries 3`"),
    "HAProxy": _Settings("`retries 0`", "`retries 2`"),
    "Envoy": _Settings("`num_retries: 0`", "`num_retries: 2`"),
}
_GATEWAYS = ("nginx", "HAProxy", "Envoy")


def missing(sites: Sequence[CallSite]) -> list[str]:
    """Which of `timeout`, `jitter` and `budget` one of an edge's call sites is known to lack."""
    lacks = {
        "timeout": any((site.timeout or 0) >= LONG_TIMEOUT for site in sites),
        "jitter": any(map(_without_jitter, sites)),
        "budget": any(not site.budget and any(map(_retries, site.layers)) for site in sites),
    }
    return [name for name, is_missing in lacks.items() if is_missing]


def fix(chain: Chain, sites: Sequence[CallSite]) -> str:
    """The one change to make, given the chain that ends at an edge and all that edge's call sites. It may be empty."""
    retrying = [(hop, layer) for hop in unbudgeted(chain) for layer in hop.site.layers if layer.under(hop.fault) > 1]
    for hop, layer in [(each, layer) for each in chain for layer in each.site.layers]:
        if layer.under(hop.fault) == UNBOUNDED:
            return f"Limit {_name(chain, hop, layer)} to 3 attempts{_how(layer, 'three')}."
    unreadable = [
        (chain[-1], layer) for site in sites for layer in site.layers if layer.precision is Precision.AT_LEAST
    ]
    for hop, layer in unreadable:
        if _is_own_loop(layer):
            return _replace(chain, hop, layer)
    if len(retrying) > 1:
        # Of two changes that help alike, the outer layer goes, because the inner one repeats less work.
        left, hop, layer = min(((_without(chain, *each), *each) for each in retrying), key=lambda each: each[0])
        change = f"Stop {_name(chain, hop, layer)} from retrying{_how(layer, 'once')}."
        return change if any(each.origin != "configured" for each in chain) else f"{change} That leaves {left:,.0f}."
    if chain[-1].origin != "configured":
        return _to_find_out(chain[-1], [layer for _, layer in unreadable])
    for hop, layer in retrying:
        if layer.under(hop.fault) > USUAL_ATTEMPTS:
            return f"Lower {_name(chain, hop, layer)} to 3 attempts{_how(layer, 'three')}."
    return _fill_gap(chain, sites)


def _to_find_out(hop: EdgeWorstCase, unreadable: Sequence[Layer]) -> str:
    measure = "`stormwatch check --max-attempts 3 -- COMMAND`"
    if UNREAD_APP.layers[0] in unreadable and hop.seen <= USUAL_ATTEMPTS:
        return f"In Python, `stormwatch.install()` reads HTTP clients. Otherwise, measure one call with {measure}."
    if hop.seen > USUAL_ATTEMPTS:
        return f"Retry in one place only, at most 3 times. Then measure one call with {measure}."
    return f"Measure one call with {measure}."


def _fill_gap(chain: Chain, sites: Sequence[CallSite]) -> str:
    hop, gaps = chain[-1], missing(sites)
    if "timeout" in gaps:
        site = max(sites, key=lambda each: each.timeout or 0)
        where = f" in {site.where}" if site.where else ""
        return f"Set a timeout on the request{where}, a little above its slowest normal reply."
    for layer in (layer for site in sites for layer in _without_jitter(site)):
        if layer.library == HAND_WRITTEN or _how(layer, "jitter"):
            return f"Add jitter to the waits of {_name(chain, hop, layer)}{_how(layer, 'jitter')}."
    layers = [layer for site in sites if not site.budget for layer in site.layers if _retries(layer)]
    if all(layer.library in _GATEWAYS for layer in layers):
        return ""
    for layer in layers:
        if layer.obstacle or layer.library in NOT_SEEN_BY_LIMITS:
            return _replace(chain, hop, layer)
    return f"Give the retries a budget with `stormwatch.limit(target={hop.edge.target!r})`."


def _is_own_loop(layer: Layer) -> bool:
    return layer.library == HAND_WRITTEN and layer.obstacle is not SwitchObstacle.LIBRARY_LOOP


def _replace(chain: Chain, hop: EdgeWorstCase, layer: Layer) -> str:
    name = _name(chain, hop, layer)
    return f"Replace {name} with `stormwatch.retry`, which has a budget and turns off the layers inside it."


def may_retry(layer: Layer) -> bool:
    return _retries(layer) or layer.precision is Precision.AT_LEAST


def _retries(layer: Layer) -> bool:
    return max(layer.attempts) > 1


def _without_jitter(site: CallSite) -> list[Layer]:
    return [layer for layer in site.layers if layer.jitter is False and may_retry(layer)]


def _without(chain: Chain, hop: EdgeWorstCase, layer: Layer) -> float:
    """The chain's worst case if one layer stopped retrying. LiteLLM's setting also sets the SDK's beneath it."""
    layers = hop.site.layers
    place = next(nth for nth, each in enumerate(layers) if each is layer)
    rest = layers[:place] + (() if layer.adds else layers[place + 1 :])
    left = max(map(CallSite(rest).under, hop.faults))
    return left * attempts_of(tuple(each for each in chain if each is not hop))


def _name(chain: Chain, hop: EdgeWorstCase, layer: Layer) -> str:
    is_named = layer.library[0].isupper() and not layer.library.endswith(("SDK", "Policy", "Router", "edge"))
    name = (
        layer.library
        if is_named or layer.library in ("tenacity", "stamina", "backoff", "botocore")
        else f"the {layer.library}"
    )
    where = layer.where or hop.site.where
    return name + (f" in {where}" if where else "") + (f" (service {hop.edge.service})" if len(chain) > 1 else "")


def _how(layer: Layer, change: str) -> str:
    settings = _SDK if layer.library.endswith(" SDK") else _SETTINGS.get(layer.library)
    return f", with {text}" if (text := getattr(settings, change, "")) else ""
