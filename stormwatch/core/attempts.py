"""Attempts, which the guard and the span readers produce and the retry matcher counts."""

from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum

from stormwatch.core import sums
from stormwatch.core.keys import Edge
from stormwatch.core.notes import NoteCode
from stormwatch.core.semantics.likeness import Likeness

NANOSECONDS = 1_000_000_000


class Outcome(Enum):
    """How an attempt ended. The value of a failure is the name of the sum that counts its class."""

    OK = "ok"
    REDIRECTED = "redirected"  # A 3xx. The request that follows is not a retry.
    UNAUTHORIZED = "unauthorized"  # A demand for credentials. The first request that follows is not a retry.
    REJECTED = "rejected"  # An answer such as 400 or 404.
    CALLER_LEFT = "caller_left"  # The caller hung up first, which says nothing about the target.
    TIMEOUT = sums.TIMEOUTS
    DROPPED = sums.DROPPED
    SERVER_ERROR = sums.SERVER_ERRORS
    RATE_LIMITED = sums.HTTP_429

    def __init__(self, value: str) -> None:
        self.failed = value in sums.KNOWN


@dataclass(slots=True, eq=False)
class Attempt:
    """One outbound request on the wire, as a span or the guard saw it."""

    edge: Edge
    protocol: str  # "http", "rpc", "database", "messaging" or "other".
    operation: Hashable  # It is equal for repeats of one request. It may hold a URL's query, so it is never sent.
    start: int  # Nanoseconds since the epoch.
    end: int
    outcome: Outcome
    ordinal: int = 0  # Which retry the client says that this is, or 0.
    hidden_retries: int = 0  # Earlier attempts of the same call that this record also stands for.
    retry_after: float | None = None  # Seconds that the reply asked the client to wait.
    may_hide_retries: bool = False  # The client can be set to retry inside one span.
    hides_retries: NoteCode | None = None  # The client retries unseen by default, so seeing none says nothing.
    unrefusable: bool = False  # If it is a retry, the guard was not sure enough of that to refuse it.
    sampled: bool = False  # A sampler dropped other attempts like this one.
    trace_id: int = 0
    own_ordinal: int | None = None  # The client's own count, where `ordinal` also counts the layers around it.
    only_connects: bool = False  # It opens a connection or takes one from a pool, and asks for nothing.
    other_tracer: str = ""  # What traced this HTTP request, if it may leave out the status of a reply.
    outcome_unknown: bool = False  # Its span has neither a status code nor an error.
    query: tuple[int, str] | None = None  # For a database query, a hash of its statement and what traced it.
    hidden_outcomes: tuple[Outcome, ...] = ()  # How the attempts in `hidden_retries` ended, if that is known.
    query_redacted: bool = False  # It failed, and its tracer hid the values in its URL's query.
    likeness: Likeness | None = None  # It shows the repeats that change something, such as the address.
    conflict: bool = False  # The database undid its transaction, and expects the app to run it again.
    further_sums: tuple[str, ...] = ()  # If it failed or was rejected, it adds 1 to these. See `semantics/billing.py`.
    quota_headers: dict[str, str] | None = None  # The reply's headers about quotas, if a span captured any.
