"""Updates an edge's baseline. Ratios are learnt only from calm traffic, so that a storm never becomes the usual."""

from stormwatch.core import sums
from stormwatch.core.semantics import delays
from stormwatch.core.semantics.calm import CALM_SHARE
from stormwatch.detect.traffic.recent import LEARN_EVERY, EdgeTraffic

_PART_SECONDS = 30  # A backlog is learnt in parts of this length, so that its calm parts can still be used.
_CALM_SECONDS = 60
_CALM_CALLS = 100
_MIN_SUCCESSES = 20


def learn(traffic: EdgeTraffic, now: int) -> None:
    """Learn from the calm seconds that are complete and have not been learnt yet, and schedule the next time."""
    traffic.learn_at = now + LEARN_EVERY - (now - traffic.learn_at) % LEARN_EVERY
    traffic.adjust_retention()
    baseline, observed = traffic.baseline, traffic.observed
    span = range(max(baseline.learnt_until, observed.start), observed.stop - delays.FINAL_AFTER)
    if not span:
        return
    baseline.learnt_until = span.stop
    learn_repeats(traffic)
    for start in range(0, len(span), _PART_SECONDS):
        part = span[start : start + _PART_SECONDS]
        for route in traffic.caused.names() if _was_calm(traffic, part) else ():
            requests = traffic.service.requests.each_second(route, part)
            baseline.learn(route, part, requests, traffic.caused.each_second(route, part))


def learn_repeats(traffic: EdgeTraffic) -> None:
    """Learn how the edge repeats successes. The last value is kept through an outage, which has no successes."""
    baseline, counts = traffic.baseline, traffic.counts
    if sums.SUCCESS_REPEATS not in counts and not baseline.repeat_share:
        return
    span = traffic.history
    successes = counts.total(sums.ATTEMPTS, span) - counts.total(sums.FAILURES, span)
    if successes >= (_MIN_SUCCESSES if baseline.repeat_share else 1):
        repeats = counts.total(sums.SUCCESS_REPEATS, span)
        baseline.repeat_share = repeats / successes
        baseline.log_pause = counts.total(sums.LOG_PAUSE_AFTER_SUCCESS, span) / max(repeats, 1)


def _was_calm(traffic: EdgeTraffic, span: range) -> bool:
    """Whether few attempts failed, both in the span and in the time leading up to it."""
    counts = traffic.counts
    if sums.FAILURES not in counts:
        return True
    # Requests that ended in the span made their attempts earlier, and a quiet edge needs longer to show its state.
    earliest = span.start - _CALM_SECONDS - 2 * traffic.service.request_seconds(span)
    enough = traffic.window_with(_CALM_CALLS, range(traffic.history.start, span.stop))
    return all(
        counts.total(sums.FAILURES, part) <= CALM_SHARE * counts.total(sums.ATTEMPTS, part)
        for part in (span, range(earliest, span.stop), enough)
    )
