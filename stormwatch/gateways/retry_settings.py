"""Reads each gateway's own retry settings from its config, as call sites for the list of risks."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from stormwatch.core.retry_layers import UNBOUNDED, CallSite, FaultKind, Layer, Precision

# For each gateway, these are the conditions in its config that make it retry each kind of fault.
_NGINX_CONDITIONS = {
    FaultKind.SERVER_ERROR: r"http_5\d\d",
    FaultKind.RATE_LIMIT: "http_429",
    FaultKind.TIMEOUT: "timeout",
    FaultKind.CONNECTION: "error",
}
_HAPROXY_CONDITIONS = {
    FaultKind.SERVER_ERROR: r"5\d\d|all-retryable-errors",
    FaultKind.RATE_LIMIT: "429",
    FaultKind.TIMEOUT: "response-timeout|all-retryable-errors",
    FaultKind.CONNECTION: "conn-failure|empty-response|all-retryable-errors",
}
_ENVOY_CONDITIONS = {
    FaultKind.SERVER_ERROR: r"5xx|5\d\d|gateway-error|unavailable|internal",
    FaultKind.RATE_LIMIT: "429|envoy-ratelimited|resource-exhausted",
    FaultKind.TIMEOUT: "5xx|gateway-error|reset|deadline-exceeded",
    FaultKind.CONNECTION: "5xx|gateway-error|reset|reset-before-request|connect-failure|refused-stream",
}
_HAPROXY_SECTIONS = "global|defaults|frontend|backend|listen|peers|resolvers|cache|program|ring|log-forward"
_ONE_ADDRESS = re.compile(r"[\d.]+(:\d+)?|\[.*|unix:.*")


def unreadable(gateway: str) -> CallSite:
    return CallSite((Layer(gateway, (1,) * len(FaultKind), precision=Precision.AT_LEAST),))


def nginx_call_site(name: str, own_file: str, config: str) -> CallSite:
    """Read one upstream, given its file of the switch and all that `nginx -T` prints.

    nginx tries each server at most once. What it retries is taken from the whole config, whichever block says it.
    """
    own_file, config = (re.sub(r"(?m)(^|\s)#.*", "", text) for text in (own_file, config))
    passed_to = re.findall(rf"upstreams/{re.escape(name)}\.conf\"?;[^{{}}]*?_pass\s+(?:\w+://)?([^/;\s]+)", config)
    groups = dict(re.findall(r"\bupstream\s+(\S+)\s*\{([^}]*)\}", config))
    tries = max(
        (int(each) or UNBOUNDED for each in re.findall(r"_next_upstream_tries\s+(\d+)", own_file)), default=UNBOUNDED
    )
    servers = max(_servers_in(groups.get(each, f"server {each};")) for each in passed_to or [name])
    if min(tries, servers) == UNBOUNDED:
        return unreadable("nginx")
    choices = {frozenset(each.split()) for each in re.findall(r"_next_upstream\s+([^;]+);", config)}
    attempts = _attempts(min(tries, servers), {"error", "timeout"}.union(*choices), _NGINX_CONDITIONS)
    is_exact = servers < UNBOUNDED and len(choices) <= 1 and all({"error", "timeout"} <= each for each in choices)
    return CallSite((Layer("nginx", attempts, precision=Precision.EXACT if is_exact else Precision.AT_MOST),))


def _servers_in(group: str) -> float:
    """A host name may stand for any number of servers."""
    servers = [each.split() for each in re.findall(r"\bserver\s+([^;]+);", group)]
    addresses = [address for address, *options in servers if "down" not in options]
    return len(addresses) if all(map(_ONE_ADDRESS.fullmatch, addresses)) else UNBOUNDED


def haproxy_call_sites(config: str) -> dict[str, CallSite]:
    """Read each backend. It starts with the settings of the last `defaults`, or of the one that it names."""
    built_in = {"retries": ["3"], "retry-on": ["conn-failure"]}
    defaults: dict[str, dict[str, list[str]]] = {}
    backends: dict[str, dict[str, list[str]]] = {}
    latest, settings = built_in, dict(built_in)
    for keyword, *words in filter(None, (line.partition("#")[0].split() for line in config.splitlines())):
        if re.fullmatch(_HAPROXY_SECTIONS, keyword):
            named = defaults.get(words[-1]) if words[-2:-1] == ["from"] else None
            settings = dict(named or (built_in if keyword == "defaults" else latest))
            if keyword == "defaults":
                latest = defaults["".join(words[:1])] = settings
            elif keyword in ("backend", "listen") and words:
                backends[words[0]] = settings
        elif keyword == "timeout" and words:
            settings[f"timeout {words[0]}"] = words[1:]
        else:
            settings["set-retries" if "set-retries" in words else keyword] = words
    return {name: _haproxy_backend(each) for name, each in backends.items()}


def _haproxy_backend(settings: Mapping[str, list[str]]) -> CallSite:
    retries = "".join(settings["retries"])
    if not retries.isdecimal() or "set-retries" in settings:
        return unreadable("HAProxy")
    layer = Layer("HAProxy", _attempts(int(retries) + 1, settings["retry-on"], _HAPROXY_CONDITIONS))
    return CallSite((layer,), timeout=None if "timeout server" in settings else UNBOUNDED)


def envoy_call_sites(config_dump: object) -> dict[str, set[CallSite]]:
    """Read the routes to each cluster. A route's retry policy replaces that of its virtual host."""
    objects = list(_objects_in(config_dump))
    budgeted = {each.get("name") for each in objects if "retry_budget" in str(each.get("circuit_breakers"))}
    sites = defaultdict(set)
    for host in (host for each in objects for host in each.get("virtual_hosts", ())):
        for route in (each["route"] for each in host.get("routes", ()) if "route" in each):
            policy = route.get("retry_policy") or host.get("retry_policy") or {}
            conditions = {each.strip() for each in policy.get("retry_on", "").split(",")}
            if "retriable-status-codes" in conditions:
                conditions |= set(map(str, policy.get("retriable_status_codes", ())))
            attempts = list(_attempts(policy.get("num_retries", 1) + 1, conditions, _ENVOY_CONDITIONS))
            if "per_try_timeout" not in policy:  # The route's own timeout covers all the attempts.
                attempts[list(FaultKind).index(FaultKind.TIMEOUT)] = 1
            limits = (policy.get("per_try_timeout", "0s"), route.get("timeout", "15s"))
            timeout = min(float(each.removesuffix("s")) or UNBOUNDED for each in limits)
            weighted = [each.get("name") for each in route.get("weighted_clusters", {}).get("clusters", ())]
            for cluster in filter(None, (route.get("cluster"), *weighted)):
                layer = Layer("Envoy", tuple(attempts), jitter=True)
                sites[cluster].add(CallSite((layer,), timeout=timeout, budget=cluster in budgeted))
    return sites


def _objects_in(document: object) -> Iterator[dict[str, Any]]:
    if isinstance(document, dict):
        yield document
    for part in document.values() if isinstance(document, dict) else document if isinstance(document, list) else ():
        yield from _objects_in(part)


def _attempts(limit: float, conditions: Collection[str], patterns: Mapping[FaultKind, str]) -> tuple[float, ...]:
    return tuple(
        max(limit, 1) if any(re.fullmatch(patterns[fault], each) for each in conditions) else 1 for fault in FaultKind
    )
