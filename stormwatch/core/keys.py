"""The keys that counts are kept under: services, edges, routes and fan-outs."""

from functools import lru_cache, partial
from typing import NamedTuple

from stormwatch.core.addresses import UNKNOWN_TARGET, without_addresses

OTHER = "other"
"""Stands in for every name that has no place, because a limit on distinct names has been reached."""

NO_ROUTE = "(no route)"
"""The route of a request that matched none. Its path is never used, because the caller chose it."""

MAX_NAME_LENGTH = 256


class Service(NamedTuple):
    """One service in one environment and site. A site is a region or a cluster."""

    environment: str
    site: str
    service: str


OTHER_SERVICE = Service(OTHER, OTHER, OTHER)
_service = partial(tuple.__new__, Service)  # The hub asks for the owner of every row, and this halves the cost.


class Process(NamedTuple):
    """One running process of a service, as far as it names itself. A part that it does not give is empty."""

    service: Service
    instance: str = ""  # OpenTelemetry's `service.instance.id`.
    host: str = ""
    pid: str = ""
    partition: int = 0  # Only the hub sets this, if the process is known through a token that has a scope.


class Edge(NamedTuple):
    """One service calling one target. The model is empty for calls that are not to an LLM."""

    environment: str
    site: str
    service: str
    target: str
    model: str = ""

    @property
    def owner(self) -> Service:
        return _service(self[:3])


class Route(NamedTuple):
    """The requests that a service received on one route from one kind of client, or one kind of job."""

    environment: str
    site: str
    service: str
    route: str
    client: str = ""
    # Tuples compare by content: without a sixth field, a Route could equal an Edge.
    inbound: bool = True

    @property
    def owner(self) -> Service:
        return _service(self[:3])


class Fanout(NamedTuple):
    """The attempts on one edge that the requests of one route caused."""

    edge: Edge
    route: str

    @property
    def owner(self) -> Service:
        return _service(self.edge[:3])


SeriesKey = Edge | Route | Fanout


def clean_name(value: object) -> str:
    """Make a name from outside safe to store, print and use as a label."""
    name = without_addresses(str(value))[:MAX_NAME_LENGTH]
    if name.isprintable():
        return name
    return "".join(character if character.isprintable() else "\ufffd" for character in name)


@lru_cache(maxsize=2048)
def edge_of(service: Service, target: str, model: str) -> Edge:
    """The edge from a service to a target, which must already be a clean name."""
    return Edge(*service, target or UNKNOWN_TARGET, clean_name(model))


def describe(service: str, target: str | None, model: str | None) -> str:
    """Name an edge as people read it: `chat → api.example.com:443 (gpt-4o)`."""
    return service + (f" → {target}" if target else "") + (f" ({model})" if model else "")
