"""The sums that one attempt adds to its edge, once the matcher knows whether it is a retry."""

from stormwatch.core import sums
from stormwatch.core.attempts import NANOSECONDS, Attempt, Outcome
from stormwatch.core.counts import MAX_EXAMPLES, CounterSet
from stormwatch.core.notes import NoteCode
from stormwatch.core.semantics.billing import stage_sums

_REJECTIONS = (Outcome.REJECTED, Outcome.UNAUTHORIZED)


def count_attempt(counters: CounterSet, attempt: Attempt, ordinal: int) -> None:
    """Add an attempt to its edge's counters. `ordinal` is 0 for a first attempt, 1 for a first retry, and so on."""
    totals, attempts = counters.sums, 1 + attempt.hidden_retries
    seconds = (attempt.end - attempt.start) / NANOSECONDS
    if sums.ATTEMPTS not in totals:  # A sum that is left out means "unknown", so those that spans can show start at 0.
        totals[sums.CALLS] += 0
        if not attempt.outcome_unknown:
            totals[sums.FAILOVERS] += 0
            if not attempt.hides_retries:  # A 429 that was retried inside the span leaves no trace.
                totals[sums.HTTP_429] += 0
    totals[sums.ATTEMPTS] += attempts
    totals[sums.LATENCY_SECONDS] += seconds
    totals[sums.LATENCY.bucket(seconds)] += 1
    if not ordinal:
        totals[sums.CALLS] += 1
    if attempt.sampled:
        totals[sums.SAMPLED] += attempts
    if attempt.may_hide_retries or attempt.hides_retries:
        totals[sums.OPAQUE] += 1
        if attempt.hides_retries:
            totals[attempt.hides_retries.value] += 1
    if attempt.outcome_unknown and not attempt.hides_retries:
        totals[NoteCode.SPANS_LACK_STATUS.value] += 1
    elif not attempt.hides_retries and sums.RETRIES not in totals:
        totals[sums.RETRIES] = 0
    if attempt.outcome in _REJECTIONS:
        totals[sums.REJECTIONS] += 1
    for name in attempt.further_sums:
        totals[name] += 1
    if ordinal or attempt.hidden_retries or attempt.outcome.failed:
        _count_failures(totals, attempt, ordinal, seconds)
        _count_retries(totals, attempt, ordinal)
        if len(counters.examples) < MAX_EXAMPLES and attempt.trace_id:
            counters.note(f"{attempt.trace_id:032x}")


def count_late_failure(counters: CounterSet, attempt: Attempt, ordinal: int) -> None:
    """Count the failure of an attempt that has already been counted as a success."""
    totals = counters.sums
    totals[attempt.outcome.value] += 1
    totals[sums.FAILURES] += 1
    for name in stage_sums(attempt.outcome, reply_began=True):
        totals[name] += 1
    if attempt.outcome is Outcome.TIMEOUT:
        totals[sums.TIMEOUT_SECONDS] += (attempt.end - attempt.start) / NANOSECONDS
    if not ordinal:
        totals[sums.FIRST_FAILURES] += 1
    elif totals.get(sums.RESCUED):  # Counts that have been sent cannot be taken back.
        totals[sums.RESCUED] -= 1


def _count_failures(totals: dict[str, float], attempt: Attempt, ordinal: int, seconds: float) -> None:
    """Each retry that is hidden inside the attempt must have followed a failure, so those count too."""
    outcome = attempt.outcome
    if outcome.failed:
        totals[outcome._value_] += 1  # Enum documents this attribute, and it is much faster than `value`.
    for hidden in attempt.hidden_outcomes:
        if hidden.failed:
            totals[hidden.value] += 1
        if hidden is Outcome.RATE_LIMITED:  # It was retried, so it did not fail over.
            totals[sums.THROTTLED] += 1
    if attempt.query_redacted:
        totals[NoteCode.QUERIES_REDACTED.value] += 1
    if outcome is Outcome.TIMEOUT:
        totals[sums.TIMEOUT_SECONDS] += seconds
    if failures := outcome.failed + attempt.hidden_retries:
        totals[sums.FAILURES] += failures
        totals[sums.FIRST_FAILURES] += not ordinal


def _count_retries(totals: dict[str, float], attempt: Attempt, ordinal: int) -> None:
    retries = attempt.hidden_retries + (ordinal > 0)
    if not retries:
        return
    totals[sums.RETRIES] += retries
    for nth in range(ordinal or 1, ordinal + attempt.hidden_retries + 1):
        totals[sums.RETRY_ORDINAL.bucket(nth)] += 1
    totals[sums.RETRIED_CALLS] += ordinal <= 1
    totals[sums.RESCUED] += attempt.outcome is Outcome.OK
    if attempt.unrefusable:
        totals[sums.UNREFUSABLE] += retries
