"""Chooses the few requests whose retry layers are read."""

import sys
import time
from collections.abc import Hashable
from random import Random
from typing import TYPE_CHECKING

from stormwatch.core.bounded import BoundedDict
from stormwatch.core.keys import Edge
from stormwatch.guard.runtime.failure_cache import _loops

if TYPE_CHECKING:
    from stormwatch.agent.layers.call_sites import CallSiteStore

_ALWAYS_READ = 4  # This many requests are read at a new place in the code. Then the gaps grow.
_LONGEST_GAP = 4000
_MOST_READINGS_A_SECOND = 50  # A crawler has a new edge for nearly every request.
_MAX_PLACES = 4096
# To save a busy app's CPU, the stack is ignored for a moment after each request from a place in the code that has
# already sent this many. A request on a new edge is still looked at.
_FAMILIAR_AFTER = 500
_LONGEST_REST = 0.02


class _Place:
    """Counts the requests from one place in the app's code to one edge."""

    __slots__ = ("due", "requests")

    def __init__(self) -> None:
        self.requests = self.due = 0


class LayerRecorder:
    """The hook that sees every request end, and has the layers of a few read.

    Reading a call stack is slow, so most requests only glance at it. They look at the depth where the app's own code
    was first found, and at how many retry loops are running. That tells most new places from known ones. Threads share
    this object without a lock, because a later reading makes up for a lost update.
    """

    def __init__(self) -> None:
        self._depths: dict[Edge, int] = {}
        self._places: BoundedDict[Hashable, _Place] = BoundedDict(_MAX_PLACES)
        self._store: CallSiteStore | None = None
        self._second = self._readings = 0
        self._resting_until = 0.0
        self._random = Random()  # The app may have seeded the shared generator.

    def request_ended(self, edge: Edge) -> None:
        """Call this while the request's own call stack is still there."""
        if (now := time.monotonic()) < self._resting_until and edge in self._depths:
            return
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
        if place.requests > _FAMILIAR_AFTER:
            self._resting_until = now + self._random.random() * _LONGEST_REST
        if place.requests > place.due and self._may_read(edge, int(now)):
            if place.requests >= _ALWAYS_READ:  # A gap is random, or it could keep step with the app's own cycle.
                place.due = place.requests + self._random.randrange(min(place.requests, _LONGEST_GAP))
            self._read(edge)

    def encoded(self) -> str:
        """All the call sites, as they are sent to the hub."""
        return self._store.encoded() if self._store else ""

    def _may_read(self, edge: Edge, second: int) -> bool:
        if self._store and not self._store.has_room_for(edge):
            return False
        if second != self._second:
            self._second, self._readings = second, 0
        self._readings += 1
        return self._readings <= _MOST_READINGS_A_SECOND

    def _read(self, edge: Edge) -> None:
        from stormwatch.agent.layers.call_sites import CallSiteStore  # Any earlier, this would slow the app's start.

        self._store = self._store or CallSiteStore()
        self._depths.setdefault(edge, self._store.read(edge, sys._getframe(1)))
