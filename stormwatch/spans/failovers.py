"""Works out what became of a failed attempt: it was retried, another edge took the call over, or neither."""

import math
from collections import deque

from stormwatch.core import sums
from stormwatch.core.attempts import NANOSECONDS, Attempt, Outcome
from stormwatch.core.bounded import BoundedDict
from stormwatch.core.counts import CountsBuffer
from stormwatch.core.keys import Edge
from stormwatch.core.semantics.likeness import Intent
from stormwatch.spans.root_state import FailedAttempt, RootSpanState, follows, kind_of

_MAX_WAIT = 30 * NANOSECONDS  # A fallback starts at most this long after the failure.
_USUAL_WAIT = 2 * NANOSECONDS  # This is enough on an edge that has never had a fallback.
_LONGEST_FALLBACK = 300 * NANOSECONDS
_MAX_UNRESOLVED = 256
_MAX_OUTLIVING = 4096
_MAX_EDGES = 20_000
_MAX_FOLLOWERS = 16


class _EdgeProfile:
    """What is normal for one edge, so that a step which always follows it is not taken for a failover.

    It holds which edges are called next after a success, and how long the edge's calls take. Old figures fade.
    """

    __slots__ = ("followers", "longest", "successes", "wait")

    def __init__(self) -> None:
        self.successes = 0.0
        self.followers: BoundedDict[Edge, float] = BoundedDict(_MAX_FOLLOWERS)
        self.longest = 0  # The nanoseconds that its slowest success or fallback took.
        self.wait = _USUAL_WAIT  # How long a failure under a root that has ended waits for a fallback.

    def succeeded(self, took: int) -> None:
        self.successes += 1
        if took > self.longest:
            self.longest = took
        if self.successes >= 256:
            self.successes /= 2
            self.longest -= self.longest // 16
            self.followers.update({edge: count / 2 for edge, count in self.followers.items()})

    def is_usual(self, follower: Edge) -> bool:
        """Whether `follower` is called after successes too, which makes it a next step and not a fallback.

        A third of the successes is enough, because calls that are made in parallel take turns at being next.
        """
        return self.followers.get(follower, 0) * 3 > self.successes


class FailoverTracker:
    """Counts failovers, and the rate limits that no failover relieved.

    A failure is *resolved* when it is known what became of it. Until then it waits in its root's `unresolved` queue.
    """

    def __init__(self, counts: CountsBuffer) -> None:
        self._counts = counts
        self._profiles: BoundedDict[Edge, _EdgeProfile] = BoundedDict(_MAX_EDGES)
        # These roots had failures after they ended. The oldest comes first, and is resolved before it is forgotten.
        self._outliving: dict[RootSpanState, None] = {}

    def called(self, root: RootSpanState, call: Attempt) -> None:
        """Note an attempt that is not a retry: it may be a step that always comes next, or a fallback."""
        kind = kind_of(call)
        previous = root.previous.get(kind)
        if previous and previous.edge != call.edge and follows(call, previous):
            profile = self._profile(previous.edge)
            if not previous.outcome.failed:
                profile.followers.put(call.edge, profile.followers.get(call.edge, 0) + 1)
            elif _could_replace(call, previous):
                profile.wait = _MAX_WAIT
        for failure in reversed(root.unresolved or ()):
            failed = failure.attempt
            if failure.resolved or failure.fallback or not _could_replace(call, failed):
                continue
            if follows(call, failed) and not (profile := self._profile(failed.edge)).is_usual(call.edge):
                failure.fallback, profile.longest = call, max(profile.longest, call.end - call.start)
                if kind == "llm" and not call.outcome.failed:
                    # The question is answered. An agent's next turn goes to the same URL, and is a new call.
                    root.drop_failure(failure)
                    self._resolve(failure, call.end)
                return

    def answered(self, root: RootSpanState, attempt: Attempt) -> None:
        (self._profiles.get(attempt.edge) or self._profile(attempt.edge)).succeeded(attempt.end - attempt.start)
        if root.unresolved:
            self._resolve_overdue(root.unresolved, attempt)

    def has_answered(self, edge: Edge) -> bool:
        return (profile := self._profiles.get(edge)) is not None and profile.successes > 0

    def failed(self, root: RootSpanState, failure: FailedAttempt) -> None:
        if root.unresolved:
            root.unresolved.append(failure)
            self._resolve_overdue(root.unresolved, failure.attempt)
        else:
            root.unresolved = deque((failure,))

    def resolve_all(self, root: RootSpanState, now: int, *, root_failed: bool = False) -> None:
        while root.unresolved:
            failure = root.unresolved.popleft()
            if root_failed and failure.fallback and failure.fallback.outcome is Outcome.OK:
                failure.fallback = None  # That call was answered and the request still failed, so it replaced nothing.
            self._resolve(failure, now)

    def abandon(self, root: RootSpanState, seen_until: float = math.inf) -> None:
        """Resolve the failures of a root whose span never came.

        A failure is left uncounted if its fallback may still have been running at `seen_until`.
        """
        failures, root.unresolved = root.unresolved or deque(), None
        for failure in failures:
            if failure.fallback or self._fallback_ends_by(failure) <= seen_until:
                self._resolve(failure, failures[-1].attempt.end)

    def outlived_root(self, root: RootSpanState, now: int) -> None:
        """Note an attempt that ended after its root. Later attempts of this kind resolve its failures."""
        waiting = self._outliving
        waiting.pop(root, None)
        if root.unresolved:
            waiting[root] = None
        while waiting:
            oldest = next(iter(waiting))
            last = oldest.unresolved[-1] if oldest.unresolved else None
            due = last is None or self._fallback_ends_by(last) + self._profile(last.attempt.edge).wait < now
            if not due and len(waiting) <= _MAX_OUTLIVING:
                return
            del waiting[oldest]
            self.abandon(oldest)

    def retried(self, failure: FailedAttempt, now: int) -> None:
        failure.fallback = None
        self._resolve(failure, now)

    def _resolve(self, failure: FailedAttempt, now: int) -> None:
        """Count what became of a failure.

        It is counted at `now` and not at the time of the failure. Otherwise, rate limits would look unrelieved for as
        long as their fallbacks run.
        """
        if failure.resolved:
            return
        failure.resolved = True
        failed, fallback = failure.attempt, failure.fallback
        if fallback is not None and not self._profile(failed.edge).is_usual(fallback.edge):
            self._counts.at(now // NANOSECONDS, fallback.edge).add(sums.FAILOVERS)
            self._counts.at(now // NANOSECONDS, failed.edge).add(sums.FAILED_OVER)
        elif failed.outcome is Outcome.RATE_LIMITED:
            self._counts.at(now // NANOSECONDS, failed.edge).add(sums.THROTTLED)

    def _resolve_overdue(self, waiting: deque[FailedAttempt], latest: Attempt) -> None:
        while waiting:
            oldest = waiting[0]
            if not oldest.resolved:
                if len(waiting) <= _MAX_UNRESOLVED and latest.start - oldest.attempt.end <= _MAX_WAIT:
                    return
                self._resolve(oldest, latest.end)
            waiting.popleft()

    def _fallback_ends_by(self, failure: FailedAttempt) -> int:
        """When a fallback would probably have ended, if it had started straight after the failure."""
        return failure.attempt.end + min(self._profile(failure.attempt.edge).longest, _LONGEST_FALLBACK)

    def _profile(self, edge: Edge) -> _EdgeProfile:
        return self._profiles.get(edge) or self._profiles.put(edge, _EdgeProfile())


def _could_replace(call: Attempt, failed: Attempt) -> bool:
    """Whether a call asks another edge for the same kind of thing. A report of the failure, for example, does not."""
    kind = kind_of(call)
    if call.edge == failed.edge or kind != kind_of(failed):
        return False
    if call.likeness is None or failed.likeness is None:
        return True
    # Every request under a model's span is given that model, so there the path must show that a model is called.
    if kind == "llm" and (call.edge.model != failed.edge.model or failed.likeness.intent is not Intent.MODEL_CALL):
        return True
    return call.likeness.purpose == failed.likeness.purpose
