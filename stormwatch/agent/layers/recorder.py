"""Chooses the few requests whose retry layers are read, and keeps what was found for the hub."""

import sys
import time
from collections.abc import Hashable
from importlib import import_module
from random import Random

from stormwatch.core.bounded import BoundedDict
from stormwatch.core.keys import Edge
from stormwatch.core.retry_layers import MAX_CALL_SITES, MAX_EDGES, CallSite, Precision, encode_layers
from stormwatch.guard.runtime.failure_cache import _loops

_ALWAYS_READ = 4  # This many requests are read at a new place in the code. Then the gaps grow.
_LONGEST_GAP = 4000
_MOST_READINGS_A_SECOND = 50  # A crawler has a new edge for nearly every request.
_MAX_PLACES = 4096


class _Place:
    """Counts the requests from one place in the app's code to one edge."""

    __slots__ = ("due", "requests")

    def __init__(self) -> None:
        self.requests = self.due = 0


class LayerRecorder:
    """The call sites of this process.

    Reading a call stack is slow, so most requests only glance at it. They look at the depth where the app's own code
    was first found, and at how many retry loops are running. That tells most new places from known ones. Threads share
    this object without a lock, because a later reading makes up for a lost update.
    """

    def __init__(self) -> None:
        self._depths: dict[Edge, int] = {}
        self._places: BoundedDict[Hashable, _Place] = BoundedDict(_MAX_PLACES)
        self._call_sites: dict[Edge, tuple[CallSite, ...]] = {}
        self._changes = 0
        self._encoded = (0, "")
        self._second = self._readings = 0
        self._random = Random()  # The app may have seeded the shared generator.

    def request_ended(self, edge: Edge) -> None:
        """Call this while the request's own call stack is still there."""
        try:
            frame = sys._getframe(self._depths.get(edge, 0))
            caller = frame.f_back or frame
            key: Hashable = (
                edge,
                id(frame.f_code),
                frame.f_lasti,
                id(caller.f_code),
                caller.f_lasti,
                len(_loops.get()),
            )
            del frame, caller  # At a depth of 0 this frame would refer to itself.
        except ValueError:  # The stack is not that deep.
            key = edge
        place = self._places.get(key) or self._places.put(key, _Place())
        place.requests += 1
        if place.requests > place.due and self._may_read(edge):
            if place.requests >= _ALWAYS_READ:  # A gap is random, or it could keep step with the app's own cycle.
                place.due = place.requests + self._random.randrange(min(place.requests, _LONGEST_GAP))
            self._read(edge)

    def encoded(self) -> str:
        """All the call sites, as they are sent to the hub."""
        if (changes := self._changes) != self._encoded[0]:
            self._encoded = changes, encode_layers(self._call_sites.copy())
        return self._encoded[1]

    def _may_read(self, edge: Edge) -> bool:
        if (second := int(time.monotonic())) != self._second:
            self._second, self._readings = second, 0
        has_room = edge in self._depths or len(self._depths) < MAX_EDGES
        self._readings += has_room
        return has_room and self._readings <= _MOST_READINGS_A_SECOND

    def _read(self, edge: Edge) -> None:
        stack = import_module(f"{__package__}.stack")  # Importing it any earlier would slow the app's start.
        site, depth = stack.read_call_site(edge, sys._getframe(1))
        self._depths.setdefault(edge, depth)
        known = self._call_sites.get(edge, ())
        if site not in known and (worst := _worst_of((site, *known))) != known:
            self._call_sites[edge] = worst
            self._changes += 1


def _worst_of(sites: tuple[CallSite, ...]) -> tuple[CallSite, ...]:
    """Drop the mildest call site if there are too many. One that cannot be read stays, since it may be the worst."""
    ranked = sorted(sites, key=lambda each: each.severity)
    if len(ranked) > MAX_CALL_SITES:
        unreadable = [each for each in ranked if each.precision is Precision.AT_LEAST]
        del ranked[unreadable == ranked[:1]]
    return tuple(ranked)
