"""Decides whether each attempt is a new call or a retry, and counts it.

An attempt is a retry if its client says so. It is also a retry if it starts after a failed attempt at the same
operation ended, under the same root. A root is the span of the request, message or job that a process is working on.

Some retries are less plain than that: see `near_repeats.py` and `transactions.py`. And some repeats of a failure are
no retries: see `waits.py` and `credentials.py`.
"""

import math
from functools import lru_cache

from stormwatch.core import sums
from stormwatch.core.attempts import NANOSECONDS, Attempt, Outcome
from stormwatch.core.counts import CounterSet, CountsBuffer
from stormwatch.core.keys import OTHER, Edge, Fanout
from stormwatch.core.notes import NoteCode
from stormwatch.core.semantics.likeness import Intent, Likeness
from stormwatch.core.semantics.quotas import organisation_in
from stormwatch.spans.attempt_sums import count_attempt, count_late_failure
from stormwatch.spans.callers import ClientRetryTracker
from stormwatch.spans.credentials import CredentialsTracker, as_demand
from stormwatch.spans.failovers import FailoverTracker
from stormwatch.spans.inbound import InboundRequest
from stormwatch.spans.layers import RetryGapTracker, count_layers, count_redelivery
from stormwatch.spans.missing_status import MissingStatusResolver
from stormwatch.spans.near_repeats import NearRepeatFinder, UnlinkedRepeatFinder
from stormwatch.spans.queries import DuplicateQueryFilter
from stormwatch.spans.redeliveries import RedeliveryTracker
from stormwatch.spans.root_state import FailedAttempt, Operation, RootSpanState, kind_of
from stormwatch.spans.span import CLIENT, CONSUMER, INTERNAL, log_pause
from stormwatch.spans.waits import WaitTracker, end_named_wait

_MAX_CAUSED_EDGES = 1024  # Past this many under one root, the edge that has been idle longest is counted as `other`.
_fanout = lru_cache(maxsize=2048)(Fanout)  # Looking a key up costs half as much as making it.
_MUCH_LONGER = math.log(1.3)  # The mildest backoffs in common use grow by half.
_OK = Outcome.OK  # Looking a member up on its enum is slow.
# Under these kinds of root, a failure and its retry need not share one. A repeated request is its caller's retry.
_UNLINKED_KINDS = frozenset({CLIENT, CONSUMER, INTERNAL})


class RetryMatcher:
    """Turns attempts and the requests that caused them into counts. Give them to it in the order they ended."""

    def __init__(self, counts: CountsBuffer, max_unlinked: int = 1024) -> None:
        """`max_unlinked` is how many requests are remembered for the retries that have another root, or none."""
        self._counts = counts
        self._failovers = FailoverTracker(counts)
        self._redeliveries = RedeliveryTracker(self._match)
        self._client_retries = ClientRetryTracker()
        self._gaps = RetryGapTracker()
        self._missing_status = MissingStatusResolver()
        self._queries = DuplicateQueryFilter()
        self._near_repeats = NearRepeatFinder()
        self._unlinked_repeats = UnlinkedRepeatFinder(max_unlinked)
        self._credentials = CredentialsTracker()
        self._waits = WaitTracker(self._failovers.has_answered)

    def attempt(self, root: RootSpanState | None, attempt: Attempt) -> None:
        """Count an attempt. `root` is None if it was made under no request, message or job."""
        if attempt.query and self._queries.is_duplicate(attempt, *attempt.query):
            return
        if headers := attempt.quota_headers:
            self._counts.quotas.note(attempt.end // NANOSECONDS, attempt.edge, headers, organisation_in(headers))
        if attempt.outcome_unknown or attempt.other_tracer:
            self._missing_status.interpret(attempt)
        if attempt.outcome.failed and attempt.likeness and attempt.likeness.intent is Intent.WAIT:
            end_named_wait(attempt)
        if root is None:
            self._match_alone(attempt)
        elif root.held is None:
            self._match(root, attempt)
        else:
            self._redeliveries.hold(root, attempt)

    def reply_broke(self, root: RootSpanState, attempt: Attempt, outcome: Outcome, end: int) -> None:
        """Make a failure of an attempt that was given as a success, because the span around it has failed."""
        attempt.outcome, attempt.end = outcome, max(end, attempt.end)
        if root.held and attempt in root.held:
            return
        operation = (attempt.edge, attempt.operation)
        if root.answers.get(operation) is attempt:
            del root.answers[operation]
        place = next((place for place, past in enumerate(root.recent) if past[0] is attempt), None)
        failure = (None if place is None else root.recent.pop(place)[1]) or FailedAttempt(attempt, 0, (0, 0))
        count_late_failure(self._counts.at(attempt.end // NANOSECONDS, attempt.edge), attempt, failure.ordinal)
        root.add_recent((attempt, failure))
        root.add_failure(operation, failure)
        self._failovers.failed(root, failure)

    def request(self, root: RootSpanState, request: InboundRequest, *, attempts_open: bool = False) -> None:
        """Count a request, message or job that has ended. `attempts_open` says that it leaves an attempt running."""
        redelivered = root.held is not None and self._redeliveries.delivery_ended(root, request)
        root.request = request
        if root.unresolved and not attempts_open:  # The open attempt may be a fallback whose reply is still streaming.
            failed = request.error or (request.caller is not None and request.caller.failed)
            self._failovers.resolve_all(root, request.end, root_failed=failed)
        if not (request.inbound or root.caused):  # A job that called nothing is of no interest.
            return
        second = request.end // NANOSECONDS
        counters = self._count_request(request, second)
        if request.inbound and (retry := root.last_retry):
            bucket = sums.LAST_RETRY.bucket((retry.start - request.start) / NANOSECONDS)
            self._counts.at(second, retry.edge).sums[bucket] += 1
        if root.failures and not redelivered:
            self._note_hidden_retries(root, request, second)
        if redelivered:
            counters.sums[sums.REDELIVERIES] += 1
            count_redelivery(self._counts, second, root)
        self._count_caused(root, request, second)

    def abandon(self, root: RootSpanState, seen_until: float = math.inf) -> None:
        """Give up on a root whose span never came. Attempts that ended after `seen_until` may be missing."""
        self._failovers.abandon(root, seen_until)

    def release_held(self, now: int) -> None:
        """Count the attempts that have waited too long for their message's span to end."""
        self._redeliveries.release_overdue(now)

    def _match_alone(self, attempt: Attempt) -> None:
        root = RootSpanState(CLIENT)
        if counters := self._match(root, attempt):
            counters.add(sums.UNLINKED, 1 + attempt.hidden_retries)
            if attempt.ordinal and attempt.outcome.failed:
                counters.add(NoteCode.NO_SPAN_AROUND_RETRIES.value)
        self._failovers.resolve_all(root, attempt.end)

    def _match(self, root: RootSpanState, attempt: Attempt) -> CounterSet | None:
        """Count an attempt as a call or a retry. Returns the counters that it was added to, if it counts at all.

        Most roots hold nothing when their first attempt ends, so each step first checks that it has work to do.
        """
        operation, likeness = (attempt.edge, attempt.operation), attempt.likeness
        repeated = root.take_failure(operation, attempt) if root.failures else None
        if attempt.only_connects and not (repeated or attempt.outcome.failed):
            return None  # A connection is taken before each query. Counting it as a call would halve the retry rate.
        counters = self._counts.at(attempt.end // NANOSECONDS, attempt.edge)
        answer = root.take_answer(operation, attempt) if root.answers and not repeated else None
        if answer and answer.outcome is not _OK:
            repeated = as_demand(root, answer)
        transaction, rerun = None, 0
        if likeness:
            if attempt.protocol == "database":
                transaction = root.transaction_on(attempt.edge)
                rerun = transaction.rerun_ordinal(likeness)
            if not (repeated or answer or rerun):
                repeated = self._take_near_failure(root, attempt, likeness)

        ordinal, excused = 0, False
        if repeated:
            repeated.repeated = True
            excused = self._is_excused(root, repeated, attempt)
            ordinal = 0 if excused else self._ordinal_after_failure(attempt, repeated, counters)
            if ordinal and self._waits.may_be_wait(root, repeated.attempt, attempt):
                counters.sums[sums.REOPENED] += 1
        elif rerun:
            ordinal = rerun
            counters.sums[sums.ROLLED_BACK] += 1
        elif answer or attempt.ordinal:
            ordinal = _declared_ordinal(root, answer, attempt, counters)
        elif root.failures and root.may_hide_retry(operation, attempt):
            counters.add(NoteCode.CLOCK_HIDES_RETRIES.value)
        count_attempt(counters, attempt, ordinal)
        layers = count_layers(counters, attempt, repeated) if ordinal or attempt.hidden_retries else (0, 0)

        record = None
        if ordinal or attempt.outcome is not _OK:
            record = FailedAttempt(attempt, ordinal + attempt.hidden_retries, layers, excused=excused)
            if ordinal and repeated:
                record.pause, record.moved = _pause(repeated.attempt, attempt), repeated.attempt.edge != attempt.edge
                if record.moved:
                    counters.sums[sums.MOVED_RETRIES] += 1
        if transaction and likeness:
            transaction.ran(attempt, likeness, ordinal)
        self._remember(root, operation, attempt, ordinal, record)
        if len(root.caused) > _MAX_CAUSED_EDGES:
            _fold_idle_edges(root.caused, Edge(*attempt.edge.owner, OTHER), counters)
        if root.request is not None:
            self._count_after_root_ended(root, root.request, attempt, ordinal, counters)
        return counters

    def _take_near_failure(self, root: RootSpanState, attempt: Attempt, likeness: Likeness) -> FailedAttempt | None:
        failure = self._near_repeats.take_failure(root, attempt, likeness)
        if failure is None and root.kind in _UNLINKED_KINDS and attempt.protocol == "http" and not attempt.ordinal:
            return self._unlinked_repeats.take_failure(attempt, likeness)
        return failure

    def _is_excused(self, root: RootSpanState, failure: FailedAttempt, repeat: Attempt) -> bool:
        """Whether the repeat of a failure is a normal step, and so counts as a call."""
        if not failure.attempt.outcome.failed:
            return self._credentials.is_protocol(root, failure, repeat)
        return self._waits.is_wait(root, failure, repeat)

    def _ordinal_after_failure(self, retry: Attempt, failure: FailedAttempt, counters: CounterSet) -> int:
        """Which retry of its call this attempt is. This also counts the wait between the two."""
        self._failovers.retried(failure, retry.end)
        pause = _pause(failure.attempt, retry)
        counters.sums[sums.RETRY_GAP.bucket(pause)] += 1
        self._gaps.count(counters, failure, pause)
        if not failure.attempt.outcome.failed:
            counters.sums[sums.UNRETRYABLE] += 1
        if not (retry.ordinal or failure.attempt.conflict):  # With a conflict, the database has asked for the retry.
            counters.sums[sums.INFERRED_RETRIES] += 1
            counters.sums[sums.LOG_PAUSE_AFTER_FAILURE] += log_pause(pause)
            if failure.pause is not None and abs(growth := log_pause(pause) - log_pause(failure.pause)) > _MUCH_LONGER:
                counters.sums[sums.LONGER_PAUSES if growth > 0 else sums.SHORTER_PAUSES] += 1
        return max(retry.ordinal, failure.ordinal + 1)

    def _remember(
        self, root: RootSpanState, operation: Operation, attempt: Attempt, ordinal: int, record: FailedAttempt | None
    ) -> None:
        """Keep what later attempts under this root will be compared with."""
        if ordinal:
            root.last_retry = attempt
        elif root.previous or root.unresolved:
            self._failovers.called(root, attempt)
        if record and attempt.outcome.failed:
            root.add_failure(operation, record)
            self._failovers.failed(root, record)
            if not (ordinal or record.excused):
                self._waits.call_failed(root, attempt)
        else:
            if record and attempt.outcome is Outcome.UNAUTHORIZED:
                root.add_failure(operation, record)  # It is no failure of the target, but it can be retried like one.
            else:
                root.add_answer(operation, attempt)
            self._failovers.answered(root, attempt)
        root.add_recent(past := (attempt, record))
        if root.kind in _UNLINKED_KINDS and attempt.likeness and attempt.protocol == "http":
            self._unlinked_repeats.remember(past, attempt.likeness)
        root.previous[kind_of(attempt)] = attempt
        root.caused[attempt.edge] = root.caused.pop(attempt.edge, 0) + 1 + attempt.hidden_retries

    def _count_after_root_ended(
        self, root: RootSpanState, request: InboundRequest, attempt: Attempt, ordinal: int, counters: CounterSet
    ) -> None:
        """Work can outlive the request that started it, and the end of that request will not come again to count it."""
        if ordinal and attempt.start > request.end:
            counters.sums[sums.ABANDONED] += 1
        self._count_caused(root, request, attempt.end // NANOSECONDS)
        self._failovers.outlived_root(root, attempt.end)

    def _note_hidden_retries(self, root: RootSpanState, request: InboundRequest, second: int) -> None:
        """Say so if a root has given up on a failure, and whatever tries it again cannot be linked to it."""
        if root.kind is CLIENT:
            note = NoteCode.NO_SPAN_AROUND_RETRIES
        elif root.kind is CONSUMER and request.error and request.message is None:
            note = NoteCode.QUEUE_HIDES_RETRIES
        else:
            return
        for edge in {edge for edge, _ in root.failures}:
            self._counts.at(second, edge).add(note.value)

    def _count_request(self, request: InboundRequest, second: int) -> CounterSet:
        counters = self._counts.at(second, request.route)
        counters.sums[sums.INBOUND if request.inbound else sums.JOBS] += 1
        counters.sums[sums.REQUEST_SECONDS] += (request.end - request.start) / NANOSECONDS
        if request.inbound:
            counters.sums[sums.INBOUND_ERRORS] += request.error
            if request.host not in counters.examples:
                counters.note(request.host)
        if request.caller:
            self._client_retries.count(counters, request.route, request.caller, request.start, request.end)
        return counters

    def _count_caused(self, root: RootSpanState, request: InboundRequest, second: int) -> None:
        """Count the root's attempts against its route, so that attempts can be divided by requests."""
        for edge, attempts in root.caused.items():
            self._counts.at(second, _fanout(edge, request.route.route)).sums[sums.CAUSED] += attempts
            if edge not in self._waits.finite:
                self._waits.finite.put(edge, None)
        root.caused.clear()


def _declared_ordinal(root: RootSpanState, answer: Attempt | None, attempt: Attempt, counters: CounterSet) -> int:
    """For an attempt that repeats no failure, which retry its client says it is. This also counts what it repeats."""
    if attempt.ordinal and not root.after_redirect(attempt):
        if answer is not None and answer.outcome is Outcome.REJECTED:
            counters.sums[sums.UNRETRYABLE] += 1
        return attempt.ordinal
    # A token loop fetches a token in each round, and that must not make it look like a loop over items.
    if answer is not None and not root.after_redirect(attempt):
        counters.sums[sums.SUCCESS_REPEATS] += 1
        counters.sums[sums.LOG_PAUSE_AFTER_SUCCESS] += log_pause(_pause(answer, attempt))
    return 0


def _fold_idle_edges(caused: dict[Edge, int], other: Edge, counters: CounterSet) -> None:
    """Move the attempts on the edges that have been idle longest to `other`, until the rest fit."""
    while len(caused) > _MAX_CAUSED_EDGES:
        counters.sums[sums.LIMITED_NAMES] += 1
        caused[other] = caused.pop(next(iter(caused))) + caused.pop(other, 0)


def _pause(earlier: Attempt, later: Attempt) -> float:
    return max(later.start - earlier.end, 0) / NANOSECONDS
