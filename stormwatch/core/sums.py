"""The names of the sums in a row. They are sent and stored, so add names but never rename one.

A source writes RETRIES, FAILOVERS, HTTP_429, BREAKER_TRANSITIONS and CLIENT_RETRIES as zero if it would have seen one.
It leaves them out if it cannot see them, and reports a blind spot (see `notes`) to say why. The other sums are left
out when they are zero.
"""

from bisect import bisect_left
from typing import Final

from stormwatch.core.notes import REMEDIES

# These sums belong to an Edge. They are counted in the second in which the attempt ends.
ATTEMPTS: Final = "attempts"
CALLS: Final = "calls"
RETRIES: Final = "retries"
INFERRED_RETRIES: Final = "inferred_retries"  # The rest of RETRIES were declared.
RETRIED_CALLS: Final = "retried_calls"  # First retries, so one for each call that was retried at all.
RESCUED: Final = "rescued"  # Retries that succeeded.
FAILOVERS: Final = "failovers"  # They are counted on the edge that took the call over.
MOVED_RETRIES: Final = "moved_retries"  # Retries of an attempt that failed at another address of the same pool.
FAILURES: Final = "failures"  # This includes failures whose kind the source cannot show.
FIRST_FAILURES: Final = "first_failures"  # Calls whose first attempt failed.
TIMEOUTS: Final = "timeouts"  # No reply came in time, or the reply was 408 or 504.
DROPPED: Final = "dropped"  # The connection was refused or lost.
SERVER_ERRORS: Final = "server_errors"  # 409, any other 5xx, and their like in other protocols.
HTTP_429: Final = "http_429"  # Rate limits: 429, gRPC's RESOURCE_EXHAUSTED and AWS's throttle codes.
THROTTLED: Final = "throttled"  # Rate limits that did not fail over. They are counted once that is known.
REJECTIONS: Final = "rejections"  # Answers such as 400 and 401, which are not in FAILURES.
UNRETRYABLE: Final = "unretryable"  # Retries of an answer such as 400, which is not in FAILURES.
ROLLED_BACK: Final = "rolled_back"  # Retries of a statement that succeeded, but whose transaction then failed.
REOPENED: Final = "reopened"  # Retries by a fixed set of loops, which may be the first rounds of their waits.
EARLY_RETRIES: Final = "early_retries"  # Retries that came sooner than Retry-After asked.
ABANDONED: Final = "abandoned"  # Retries begun after the request that caused them had ended.
UNLINKED: Final = "unlinked"  # Attempts under no request or job, so in no Fanout row.
SAMPLED: Final = "sampled"  # Attempts seen through a sampler that drops others.
OPAQUE: Final = "opaque"  # Attempts by a client that can retry unseen, inside one span.
UNREFUSABLE: Final = "unrefusable"  # Retries that the guard cannot tell from new calls, and so would let out.
GUARDED: Final = "guarded"  # Attempts that passed through the guard, so a switch can reach them.
LATENCY_SECONDS: Final = "latency_seconds"
# These three tell a loop over items from retries. A pause is summed as ln(seconds / MIN_PAUSE), never below 0.
SUCCESS_REPEATS: Final = "success_repeats"
LOG_PAUSE_AFTER_SUCCESS: Final = "log_pause_after_success"  # Summed over SUCCESS_REPEATS.
LOG_PAUSE_AFTER_FAILURE: Final = "log_pause_after_failure"  # Summed over INFERRED_RETRIES.
MIN_PAUSE: Final = 0.01
# These count the INFERRED_RETRIES that waited much longer, or much less, than the retry before. Only a backoff grows.
LONGER_PAUSES: Final = "longer_pauses"
SHORTER_PAUSES: Final = "shorter_pauses"
# These are evidence for findings, and are counted only for failures and retries.
TIMEOUT_SECONDS: Final = "timeout_seconds"  # The part of LATENCY_SECONDS that TIMEOUTS took.
ASKED_SECONDS: Final = "asked_seconds"  # What Retry-After asked, summed over EARLY_RETRIES.
FIRST_GAPS: Final = "first_gaps"  # Waits before a call's first retry that were long enough to compare.
STEADY_GAPS: Final = "steady_gaps"  # FIRST_GAPS that were as long as the one before on their edge.
STEADY_GAP_SECONDS: Final = "steady_gap_seconds"
STEADY_PERIOD_SECONDS: Final = "steady_period_seconds"  # From the start of a failure to the start of its retry.
STACKED_RETRIES: Final = "stacked_retries"  # Retries of calls that both a client and a loop around it retried.

# These tell which of an Edge's failures its provider probably billed. See `semantics/billing.py`.
CONNECT_TIMEOUTS: Final = "cost:connect_timeouts"  # TIMEOUTS of requests that were never sent.
BROKEN_REPLIES: Final = "cost:broken_replies"  # Failures after a status of success, other than TIMEOUTS.
FAILED_OVER: Final = "cost:failed_over"  # Calls that left this edge. Each is one of FAILOVERS on another.
# These are a sample of the tokens that calls used. Divide by METERED_CALLS to get the size of a usual call.
METERED_CALLS: Final = "cost:metered_calls"
INPUT_TOKENS: Final = "cost:input_tokens"
CACHED_TOKENS: Final = "cost:cached_tokens"  # The part of INPUT_TOKENS that was read from the provider's cache.
OUTPUT_TOKENS: Final = "cost:output_tokens"

# This counts replies that say a balance or a spending limit is used up. BILLING has a sum for each provider's code.
BILLING_ERRORS: Final = "billing:errors"
BILLING_MESSAGE: Final = "billing_message"  # This stands in for a code, where a reply says it only in words.
BILLING: Final = {
    code: f"billing:{code}"
    for code in (
        *("insufficient_quota", "credit_balance_exhausted", "organization_usage_limit_exceeded"),  # OpenAI.
        *("organization_spend_limit_exceeded", "project_spend_limit_exceeded", "api_key_spend_limit_exceeded"),
        *("billing_hard_limit_reached", "billing_not_active"),
        *("billing_error", "enforced_spend_limit_reached", "contract_spend_limit_reached"),  # Anthropic.
        "blocked_api_access",  # Groq.
        "budget_exceeded",  # LiteLLM's proxy.
        "402",  # Gemini, Mistral and others have only this status.
        BILLING_MESSAGE,
    )
}

# This counts an Edge's attempts in the second in which they begin. Only a guard can, and it does so after a 429.
BEGUN: Final = "begun"

# These count what a guard or a gateway stopped on an Edge. None of these is an attempt.
REFUSED_RETRIES: Final = "refused_retries"
MARKED: Final = "marked"  # Failures marked so that an SDK gave up: each prevented at least one retry.
REFUSED_CALLS: Final = "refused_calls"
WOULD_REFUSE: Final = "would_refuse"  # A dry run let these out, so they are attempts too.

# These describe an Edge's circuit breakers. `BreakerTracker` works out all but the last.
BREAKER_TRANSITIONS: Final = "breaker_transitions"  # Every change of state, half-open included.
BREAKER_OPENS: Final = "breaker_opens"  # Subtract BREAKER_CLOSES to get the number of breakers that are open.
BREAKER_CLOSES: Final = "breaker_closes"
BREAKER_BLIND_OPENS: Final = "breaker_blind_opens"  # BREAKER_OPENS whose closing will never be seen.
BREAKER_FLAPS: Final = "breaker_flaps"
BREAKER_CRITICAL_FLAPS: Final = "breaker_critical_flaps"  # Flaps that were at least one breaker's third in ten minutes.
SERVER_RECOVERIES: Final = "server_recoveries"  # A server answered after a gateway's log showed it passed over.

# These sums belong to a Route. They are counted in the second in which the request ends.
INBOUND: Final = "inbound"
INBOUND_ERRORS: Final = "inbound_errors"
REDELIVERIES: Final = "redeliveries"
JOBS: Final = "jobs"  # A worker's root spans. They are not inbound, but the detector treats them as requests.
REQUEST_SECONDS: Final = "request_seconds"  # Summed over INBOUND and JOBS.

# These count the callers of a Route that repeat themselves. A request repeats the one before it
# with the same address, user agent, method and URL, if it began at most REPEAT_SECONDS after that one ended (or while
# it ran). Failures and successes must be matched alike: the repeats of successes show how many are mere coincidence.
CLIENT_FAILURES: Final = "client_failures"  # Requests that failed as their caller saw it: 408, 409, 429, 5xx, GAVE_UP.
GAVE_UP: Final = "gave_up"  # The caller left before the reply, as with nginx's 499.
CLIENT_RETRIES: Final = "client_retries"  # Requests that repeat one of CLIENT_FAILURES, or have a retry count above 0.
INFERRED_CLIENT_RETRIES: Final = "inferred_client_retries"  # The rest of CLIENT_RETRIES were declared.
CLIENT_REPEATS: Final = "client_repeats"  # Requests that repeat one that did not fail, and declare no retry.
CLIENT_LOG_PAUSE_AFTER_FAILURE: Final = "client_log_pause_after_failure"  # Summed over INFERRED_CLIENT_RETRIES.
CLIENT_LOG_PAUSE_AFTER_SUCCESS: Final = "client_log_pause_after_success"  # Summed over CLIENT_REPEATS.
REPEAT_SECONDS: Final = 10

# Any row can have this. The hub left out another source, which may have seen other requests than this one did.
OVERLAPPING_SOURCES: Final = "overlapping_sources"

# This counts a Fanout's attempts, in the same second as their request so that the two can be divided.
CAUSED: Final = "caused"

# Any row can have this. It counts names that met a limit, and so became `other` or displaced a less busy name.
LIMITED_NAMES: Final = "limited_names"


class Histogram:
    """Fixed buckets, each of which is a sum of its own. They are not cumulative, and add like any other sum."""

    def __init__(self, name: str, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.names = (*(f"{name}:{bound:g}" for bound in bounds), f"{name}:inf")

    def bucket(self, value: float) -> str:
        return self.names[bisect_left(self.bounds, value)]


_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
LATENCY: Final = Histogram("latency", _SECONDS)
RETRY_GAP: Final = Histogram("gap", _SECONDS)
RETRY_ORDINAL: Final = Histogram("ordinal", (1, 2, 3, 4, 5, 8, 14, 26, 63))
# The nth retry of each layer in one process: the client that numbers its own, a loop around it, a queue around both.
CLIENT_LAYER: Final = Histogram("client_layer", tuple(range(1, 64)))
LOOP_LAYER: Final = Histogram("loop_layer", CLIENT_LAYER.bounds)
QUEUE_LAYER: Final = Histogram("queue_layer", CLIENT_LAYER.bounds)
# Seconds from the start of a request to the start of its last retry, to set against its caller's timeout.
LAST_RETRY: Final = Histogram("last_retry", tuple(float(f"{0.02 * 1.15**step:.3g}") for step in range(74)))

KNOWN: Final = frozenset(
    [value for name, value in dict(globals()).items() if name.isupper() and isinstance(value, str)]
    + [name for histogram in (LATENCY, RETRY_GAP, RETRY_ORDINAL) for name in histogram.names]
    + [name for histogram in (CLIENT_LAYER, LOOP_LAYER, QUEUE_LAYER, LAST_RETRY) for name in histogram.names]
    + [*REMEDIES, *BILLING.values()]
)
