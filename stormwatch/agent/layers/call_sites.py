"""Keeps the call sites that have been read in this process, for the hub."""

from types import FrameType

from stormwatch.agent.layers.stack import read_call_site
from stormwatch.core.keys import Edge
from stormwatch.core.retry_layers import MAX_CALL_SITES, MAX_EDGES, MAX_HOSTS, CallSite, Precision, encode_layers


class CallSiteStore:
    """The worst call sites of each edge. Threads share it with no lock, as a later reading makes up for a lost one."""

    def __init__(self) -> None:
        self._call_sites: dict[Edge, tuple[CallSite, ...]] = {}
        self._changes = 0
        self._encoded = (0, "")

    def has_room_for(self, edge: Edge) -> bool:
        return edge in self._call_sites or len(self._call_sites) < MAX_EDGES

    def read(self, edge: Edge, innermost: FrameType) -> int:
        """Read a request's call site, and return how far out from this frame the app's own code begins."""
        site, depth = read_call_site(edge, innermost)
        known = self._call_sites.get(edge, ())
        same = next((each for each in known if each._replace(hosts=site.hosts) == site), site)
        site = site._replace(hosts=tuple(dict.fromkeys(same.hosts + site.hosts))[:MAX_HOSTS])
        if site not in known and (worst := _worst_of((site, *(each for each in known if each is not same)))) != known:
            self._call_sites[edge] = worst
            self._changes += 1
        return depth

    def encoded(self) -> str:
        if (changes := self._changes) != self._encoded[0]:
            self._encoded = changes, encode_layers(self._call_sites.copy())
        return self._encoded[1]


def _worst_of(sites: tuple[CallSite, ...]) -> tuple[CallSite, ...]:
    """Drop the mildest call site if there are too many. One that cannot be read stays, since it may be the worst."""
    ranked = sorted(sites, key=lambda each: each.severity)
    if len(ranked) > MAX_CALL_SITES:
        unreadable = [each for each in ranked if each.precision is Precision.AT_LEAST]
        del ranked[unreadable == ranked[:1]]
    return tuple(ranked)
