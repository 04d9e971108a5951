"""Describes retry layers as they are configured, and the form in which a sender reports them to the hub.

A *layer* is one place that retries, such as an SDK or a loop. A *call site* is one way in which a process calls a
target, with the layers around it. A layer may retry one kind of fault and not another, so it has a figure for each.
"""

import json
import math
from collections.abc import Collection, Iterable, Mapping
from enum import StrEnum
from typing import Any, NamedTuple

from stormwatch.core.keys import Edge
from stormwatch.core.tables import read_name, read_number

UNBOUNDED = math.inf
MAX_EDGES = 256
MAX_CALL_SITES = 8  # For each edge.
MAX_LAYERS = 12  # For each call site.
MAX_HOSTS = 4  # For each call site.
HAND_WRITTEN = "loop"
"""The library of a layer that is a loop in someone's own code."""
NOT_SEEN_BY_LIMITS = (HAND_WRITTEN, "LangGraph RetryPolicy", "Celery")
"""A switch stops the retries of these layers, but `limit()` may take them for new calls."""

_MOST_ATTEMPTS = 1e9  # A larger limit, such as `sys.maxsize`, is meant as no limit.


class FaultKind(StrEnum):
    """The ways in which a target fails. Where two have the same worst case, the first is named."""

    SERVER_ERROR = "server_error"
    RATE_LIMIT = "rate_limit"
    TIMEOUT = "timeout"
    CONNECTION = "connection"


class Precision(StrEnum):
    """How a figure relates to the truth. Where figures are combined, the last of these wins."""

    EXACT = "exact"
    AT_MOST = "at_most"  # A function of the app's decides what is retried, and is taken to retry everything.
    ABOUT = "about"  # A time limit ends the retries, so the figure depends on how fast the target fails.
    AT_LEAST = "at_least"  # The layer's limit cannot be read.

    @classmethod
    def combined(cls, precisions: Iterable["Precision"]) -> "Precision":
        return max(precisions, key=_PRECISIONS.index, default=cls.EXACT)


class SwitchObstacle(StrEnum):
    """Why the guard would take a layer's retries for new calls, and let them past a switch."""

    CHANGING_REQUEST = "changing_request"
    LONG_WAITS = "long_waits"
    LIBRARY_LOOP = "library_loop"


_FAULTS, _PRECISIONS = tuple(FaultKind), tuple(Precision)


class Layer(NamedTuple):
    """One place that retries."""

    library: str
    attempts: tuple[float, ...]  # The most that it makes, for each `FaultKind` in order. The first attempt is included.
    where: str = ""  # The function that it is in or around, as `module.function`.
    precision: Precision = Precision.EXACT
    jitter: bool | None = None  # Whether its waits are random. None means that this is unknown.
    seconds: float | None = None  # Its time limit, if that is what ends its retries.
    adds: bool = False  # It turns off the layers inside it when it retries, so its retries add and do not multiply.
    obstacle: SwitchObstacle | None = None

    def under(self, fault: FaultKind) -> float:
        return self.attempts[_FAULTS.index(fault)]


class CallSite(NamedTuple):
    """One way in which a process calls a target."""

    layers: tuple[Layer, ...]  # The outermost comes first.
    where: str = ""  # The innermost of the app's own functions.
    timeout: float | None = None  # The seconds that one attempt may wait. None means that this is unknown.
    budget: bool = False  # Whether something limits the retries of all its layers to a share of all calls.
    hosts: tuple[str, ...] = ()  # The names by which callers reached the service, in the requests that led here.

    def under(self, fault: FaultKind) -> float:
        """The attempts that one call becomes if the target always fails in this way."""
        total = 1.0
        for layer in reversed(self.layers):
            total = total + layer.under(fault) - 1 if layer.adds else total * layer.under(fault)
        return total

    @property
    def precision(self) -> Precision:
        return Precision.combined(layer.precision for layer in self.layers)

    @property
    def is_within_budget(self) -> bool:
        """Whether it has a budget, or is known to make no retries that would need one."""
        return self.budget or (max(map(self.under, _FAULTS)) == 1 and self.precision is not Precision.AT_LEAST)

    @property
    def severity(self) -> tuple[float, bool, float, bool]:
        """A key that sorts the worst call site last."""
        return max(map(self.under, _FAULTS)), self.precision is Precision.AT_LEAST, self.timeout or 0, not self.budget


def limit_of(attempts: float) -> float:
    """A configured number of attempts, as a layer holds it."""
    return UNBOUNDED if attempts >= _MOST_ATTEMPTS else max(math.ceil(attempts), 1)


def encode_layers(call_sites: Mapping[Edge, Collection[CallSite]]) -> str:
    """Write call sites as JSON. The same call sites always give the same text, so that a change is easy to see."""
    entries = [
        {
            "edge": edge,
            "where": site.where,
            "timeout": _finite(site.timeout),
            "budget": site.budget,
            "hosts": site.hosts,
            "layers": [
                layer._asdict() | {"attempts": dict(zip(FaultKind, map(_finite, layer.attempts), strict=True))}
                for layer in site.layers
            ],
        }
        for edge, sites in sorted(call_sites.items())
        for site in sorted(sites, key=repr)
    ]
    return json.dumps(entries, separators=(",", ":")) if entries else ""


def read_layers(entries: Any) -> dict[Edge, list[CallSite]]:
    """Read what `encode_layers` wrote, once it is parsed. Whatever is beyond the limits is left out."""
    call_sites: dict[Edge, list[CallSite]] = {}
    for entry in entries[: MAX_EDGES * MAX_CALL_SITES]:
        layers = tuple(map(_layer, entry["layers"][:MAX_LAYERS]))
        timeout = None if entry["timeout"] is None else _amount(entry["timeout"])
        hosts = tuple(map(read_name, entry["hosts"][:MAX_HOSTS]))
        site = CallSite(layers, read_name(entry["where"]), timeout, entry["budget"] is True, hosts)
        call_sites.setdefault(Edge(*map(read_name, entry["edge"])), []).append(site)
    return call_sites


def _layer(entry: Any) -> Layer:
    return Layer(
        read_name(entry["library"]),
        tuple(limit_of(_amount(entry["attempts"][fault])) for fault in FaultKind),
        read_name(entry["where"]),
        Precision(entry["precision"]) if entry["precision"] in list(Precision) else Precision.AT_LEAST,
        None if entry["jitter"] is None else entry["jitter"] is True,
        None if entry["seconds"] is None else read_number(entry["seconds"]),
        entry["adds"] is True,
        SwitchObstacle(entry["obstacle"]) if entry["obstacle"] in list(SwitchObstacle) else None,
    )


def _finite(amount: float | None) -> float | str | None:
    """JSON has no infinity."""
    return "unbounded" if amount is not None and amount >= _MOST_ATTEMPTS else amount


def _amount(value: Any) -> float:
    return UNBOUNDED if value == "unbounded" else read_number(value)
