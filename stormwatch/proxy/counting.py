"""Turns the proxy's attempts into counts per second, with the matcher that the agent and the hub use."""

import threading
import time
from dataclasses import dataclass, field

from stormwatch.core import sums
from stormwatch.core.attempts import NANOSECONDS, Attempt
from stormwatch.core.bounded import BoundedDict
from stormwatch.core.breakers import BreakerState, BreakerTracker
from stormwatch.core.counts import CountsBuffer, Row, Source
from stormwatch.core.keys import Edge
from stormwatch.core.semantics.billing import billing_sums
from stormwatch.spans.matcher import RetryMatcher
from stormwatch.spans.root_state import RootSpanState

_MAX_GROUPS = 2000
_FALLBACK_WAIT = 2 * NANOSECONDS


@dataclass(slots=True, eq=False)
class _CallGroup:
    """Calls that have one purpose, so that one may be another's fallback. It stands for the app's own root span."""

    root: RootSpanState = field(default_factory=RootSpanState)
    in_flight: int = 0


@dataclass(slots=True, eq=False)
class CountedCall:
    """A request and its repeats. The matcher pairs only the attempts that share one of these."""

    group: _CallGroup
    operation: object = field(default_factory=object)


class ProxyCounts:
    """The counts that have not been sent to the hub yet. Another thread collects them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts = CountsBuffer(Source.PROXY)
        self._matcher = RetryMatcher(self._counts)
        self._breakers = BreakerTracker()
        self._groups: BoundedDict[int, _CallGroup] = BoundedDict(_MAX_GROUPS)
        # A rate limit is not counted in full until it is known whether a fallback follows. These groups wait for that,
        # each with the time of its last attempt.
        self._awaiting_fallback: dict[_CallGroup, int] = {}

    def new_call(self, purpose: int) -> CountedCall:
        if not purpose:
            return CountedCall(_CallGroup())
        return CountedCall(self._groups.put(purpose, self._groups.get(purpose) or _CallGroup()))

    def attempt_began(self, call: CountedCall) -> None:
        call.group.in_flight += 1

    def attempt_ended(self, call: CountedCall, attempt: Attempt) -> None:
        group = call.group
        with self._lock:
            group.in_flight -= 1
            self._matcher.attempt(group.root, attempt)
            totals = self._counts.at(attempt.end // NANOSECONDS, attempt.edge).sums
            totals[sums.GUARDED] += 1
            totals[sums.UNLINKED] += 1
            if group.root.unresolved:
                self._awaiting_fallback[group] = attempt.end

    def note_reply(self, edge: Edge, headers: object, credential: str) -> None:
        self._counts.quotas.note(int(time.time()), edge, headers, credential)

    def count_billing(self, edge: Edge, status: int, body: str) -> None:
        if names := billing_sums(status, body, calls_model=bool(edge.model)):
            with self._lock:
                self._counts.at(int(time.time()), edge).add_all(dict.fromkeys(names, 1))

    def count_refusal(self, edge: Edge, name: str) -> None:
        with self._lock:
            self._counts.at(int(time.time()), edge).add(name)

    def breaker_changed(self, edge: Edge, state: BreakerState) -> None:
        now = time.time()
        with self._lock:
            if counted := self._breakers.changed(edge, "stormwatch", state, now):
                self._counts.at(int(now), edge).add_all(counted)

    def collect_due(self) -> list[Row]:
        """Take the counts of the seconds that are over."""
        now = time.time_ns()
        with self._lock:
            for group, last in list(self._awaiting_fallback.items()):
                if now - last > _FALLBACK_WAIT and not group.in_flight:
                    self._stop_waiting(group)
            return self._counts.drain(but_for=now // NANOSECONDS)

    def collect(self) -> list[Row]:
        """Take all the counts, because the proxy is stopping."""
        with self._lock:
            for group in list(self._awaiting_fallback):
                self._stop_waiting(group)
            return self._counts.drain()

    def _stop_waiting(self, group: _CallGroup) -> None:
        self._matcher.abandon(group.root)
        del self._awaiting_fallback[group]
