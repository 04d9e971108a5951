"""The recent counts of each service and edge. Only the sums that the rules read are kept."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import ceil
from zlib import crc32

from stormwatch.core import sums
from stormwatch.core.bounded import BoundedDict
from stormwatch.core.counts import MAX_EXAMPLES, CounterSet, Source
from stormwatch.core.keys import Edge
from stormwatch.core.semantics.calm import CALM_SHARE
from stormwatch.detect.diagnosis.service_resolver import MAX_HOSTS
from stormwatch.detect.rules import excess
from stormwatch.detect.rules.excess import HANDFUL, WINDOWS, ExtraLoad, windows
from stormwatch.detect.traffic.baseline import Baseline
from stormwatch.detect.traffic.details import EdgeDetails
from stormwatch.detect.traffic.series import HORIZON, TimeSeries
from stormwatch.detect.traffic.totals import share_of
from stormwatch.detect.tuning import USUAL_ALLOWANCE, Allowances

PREVENTED = "prevented"
"""The column that counts the retries which a guard or a gateway prevented."""

FAILING_SECONDS = "failing_seconds"
"""The column that adds up the latency of rows with a failure. The failures themselves took at most this long."""

LEARN_EVERY = 15

_MINUTE = 60
_QUIET_ATTEMPTS = 1500  # An edge is quiet if it makes fewer attempts than this in HORIZON seconds.
_SEVERAL_CALLS = 1.5
_NEARLY_ALL = 0.8
_SLOW_SECONDS = "slow_seconds"  # The column that adds up the latency of successes, in the rows where it is long.
_SLOW = 1
_LOG = Source.LOG  # Looking up an enum's member is too slow to do for every row.

# The group size of retries needs the square of each call's number of retries, but sources count only first retries,
# second retries and so on. Since 1 + 3 + 5 + ... + (2n - 1) = n², giving the kth retry a weight of 2k - 1 adds up to
# those squares. A bucket that holds several values of k gets their average weight.
_SQUARES = "squares"
_ORDINAL_BUCKETS = zip(sums.RETRY_ORDINAL.names, pairwise((0, *sums.RETRY_ORDINAL.bounds, 100)), strict=True)

# For each sum that is kept, this gives the column that it is added to, and its weight there.
_COLUMNS = {
    **{name: (name, 1) for name in (sums.ATTEMPTS, sums.RETRIES, sums.INFERRED_RETRIES, sums.RETRIED_CALLS)},
    **{name: (name, 1) for name in (sums.FAILOVERS, sums.HTTP_429, sums.THROTTLED, sums.REFUSED_CALLS)},
    **{name: (name, 1) for name in (sums.SUCCESS_REPEATS, sums.LOG_PAUSE_AFTER_SUCCESS, sums.LOG_PAUSE_AFTER_FAILURE)},
    **{name: (name, 1) for name in (sums.LONGER_PAUSES, sums.SHORTER_PAUSES, sums.REOPENED, sums.BEGUN)},
    **dict.fromkeys((sums.FAILURES, sums.UNRETRYABLE, sums.ROLLED_BACK), (sums.FAILURES, 1)),
    sums.MOVED_RETRIES: (sums.MOVED_RETRIES, 1),
    **dict.fromkeys((sums.REFUSED_RETRIES, sums.MARKED), (PREVENTED, 1)),
    **{name: (_SQUARES, below + top) for name, (below, top) in _ORDINAL_BUCKETS},
}


class ServiceTraffic:
    """The requests that one service has received lately, and the traffic of each edge that it calls."""

    __slots__ = ("counts", "edges", "heard_at", "hosts", "requests")

    def __init__(self) -> None:
        self.counts: TimeSeries[str] = TimeSeries()
        # There is a column for each route, and None holds their total. Jobs count as requests, but redeliveries do not.
        self.requests: TimeSeries[str | None] = TimeSeries()
        self.heard_at = 0  # The latest second with any count, from the service or from one of its edges.
        self.hosts: BoundedDict[str, None] = BoundedDict(MAX_HOSTS)  # The host names that its callers used.
        self.edges: dict[Edge, EdgeTraffic] = {}

    def add(self, route: str, second: int, counters: CounterSet) -> None:
        counted, spread = counters.sums, counters.spread
        if second > self.heard_at:
            self.heard_at = second
        for host in counters.examples:
            self.hosts.put(host, None)
        requests = counted.get(sums.INBOUND, 0) + counted.get(sums.JOBS, 0) - counted.get(sums.REDELIVERIES, 0)
        self.requests.add(route, second, requests, spread)
        self.requests.add(None, second, requests, spread)
        for name in (sums.INBOUND, sums.INBOUND_ERRORS, sums.REQUEST_SECONDS):
            if amount := counted.get(name):
                self.counts.add(name, second, amount, spread)

    def forget_routes(self, routes: set[str]) -> None:
        """Forget these routes' requests, and their attempts too, which alone would look like a rise in the ratio."""
        self.requests.forget(routes)
        for traffic in self.edges.values():
            traffic.forget_routes(routes)

    def error_rate(self, now: int) -> float | None:
        """Return the share of the last minute's requests that failed, as an error dashboard would show it."""
        span = range(now + 1 - _MINUTE, now + 1)
        return share_of(self.counts.total(sums.INBOUND_ERRORS, span), self.counts.total(sums.INBOUND, span))

    def request_seconds(self, span: range) -> int:
        """Return how long a request takes on average, rounded up."""
        mean = self.counts.total(sums.REQUEST_SECONDS, span) / max(self.requests.total(None, span), 1)
        return ceil(min(HORIZON, mean))


@dataclass(slots=True, eq=False)
class EdgeTraffic:
    """The recent counts of one edge, and the measurements that the rules take from them."""

    edge: Edge
    service: ServiceTraffic
    baseline: Baseline
    allowances: Allowances
    counts: TimeSeries[str] = field(default_factory=TimeSeries)
    # This holds the attempts that each route's requests caused. None holds those that are linked to no request.
    caused: TimeSeries[str | None] = field(default_factory=TimeSeries)
    details: EdgeDetails | None = None  # They are kept only while the edge is in trouble.
    traces: list[str] = field(default_factory=list)
    first_heard_at: int = 0
    heard_at: int = 0
    flapped_at: int = 0
    last_storm_ended_at: int = 0  # Earlier counts must not open another storm.
    learn_at: int = 0
    sees_retries: bool = False
    misses_failures: bool = False  # A log may show a retry, but not the failure before it.
    _long_history_from: int | None = None

    def __post_init__(self) -> None:
        # Edges learn in different seconds, so that no single pass has to learn for all of them.
        self.learn_at = -crc32(repr(self.edge).encode()) % LEARN_EVERY

    def add(self, second: int, source: Source, counters: CounterSet) -> bool:
        """Count one row. Return whether it could be part of a storm; if not, the edge need not be judged."""
        counted, spread, only_successes = counters.sums, counters.spread, True
        for name in counted:
            if name in _COLUMNS and (amount := counted[name]):
                column, weight = _COLUMNS[name]
                self.counts.add(column, second, amount * weight, spread)
                only_successes = only_successes and column == sums.ATTEMPTS
        if sums.REOPENED in counted:  # These may be waits, so they are judged as calls.
            self.counts.add(sums.RETRIES, second, -min(counted[sums.REOPENED], counted.get(sums.RETRIES, 0)))
        if sums.UNLINKED in counted:
            self.caused.add(None, second, counted[sums.UNLINKED], spread)
        if counted.get(sums.LATENCY_SECONDS, 0) > _SLOW:
            self._add_slow_successes(second, counted, spread)
        if second > self.heard_at:
            self.first_heard_at = self.first_heard_at or counters.first_second(second)
            self.heard_at = second
        self.misses_failures = is_log = source is _LOG
        if not self.sees_retries and sums.RETRIES in counted:
            self.sees_retries = sums.CALLS in counted or not is_log  # Some logs show retries, but no first attempts.
        if only_successes and self.details is None:
            return False
        return self._add_trouble(second, counted, counters.examples)

    def _add_slow_successes(self, second: int, counted: Mapping[str, float], spread: Sequence[int]) -> None:
        seconds = counted[sums.LATENCY_SECONDS] - counted.get(sums.TIMEOUT_SECONDS, 0)
        if seconds > _SLOW * (counted.get(sums.ATTEMPTS, 0) - counted.get(sums.FAILURES, 0)) > 0:
            self.counts.add(_SLOW_SECONDS, second, seconds, spread)

    def _add_trouble(self, second: int, counted: Mapping[str, float], examples: Sequence[str]) -> bool:
        """Keep the evidence that a storm would need, and return whether the row could be part of one."""
        if sums.FAILURES in counted:
            self.counts.add(FAILING_SECONDS, second, counted.get(sums.LATENCY_SECONDS, 0))
        trouble = counted.get(sums.FAILURES, 0) + counted.get(sums.RETRIES, 0) + counted.get(sums.THROTTLED, 0)
        suspect = trouble > CALM_SHARE * counted.get(sums.ATTEMPTS, 0)
        if suspect or counted.get(sums.FAILOVERS):
            self.keep_details(second)
        if self.details is not None and not self.details.add(second, counted):
            self.details = None
        if suspect:
            self.traces = list(dict.fromkeys([*examples, *self.traces]))[:MAX_EXAMPLES]
        return suspect

    def keep_details(self, now: int) -> EdgeDetails:
        """Keep every sum of this edge for the next few minutes, and return what has been kept so far."""
        self.details = self.details or EdgeDetails()
        self.details.wanted_at = max(self.details.wanted_at, now)
        return self.details

    def forget_routes(self, routes: set[str]) -> None:
        self.caused.forget(routes)
        self.baseline.forget(routes)

    @property
    def history(self) -> range:
        """The seconds that the rules may read. It ends with the latest counts, so that late ones still fill windows."""
        return range(max(self.heard_at + 1 - HORIZON, self.last_storm_ended_at), self.heard_at + 1)

    @property
    def observed(self) -> range:
        """The part of the history since the edge's first count."""
        return range(max(self.history.start, self.first_heard_at), self.history.stop)

    @property
    def long_history(self) -> range:
        """The history, with the older seconds that `adjust_retention` has kept."""
        history = self.history
        if self._long_history_from is None:
            return history
        return range(max(history.stop - WINDOWS[-1], self._long_history_from, self.last_storm_ended_at), history.stop)

    def adjust_retention(self) -> None:
        """Keep counts for longer on an edge that is both quiet and failing, since it gathers evidence slowly."""
        history = self.history
        failures = self.counts.total(sums.FAILURES, history) or self.counts.total(sums.RETRIES, history)
        if not failures or not self.counts.total(sums.ATTEMPTS, history) < min(_QUIET_ATTEMPTS, failures / CALM_SHARE):
            self.counts.keep, self._long_history_from = HORIZON, None
        elif self._long_history_from is None:
            self.counts.keep, self._long_history_from = WINDOWS[-1], history.start

    def calls(self, span: range) -> float:
        return self.counts.total(sums.ATTEMPTS, span) - self.counts.total(sums.RETRIES, span)

    def successes(self, span: range) -> float:
        return self.counts.total(sums.ATTEMPTS, span) - self.counts.total(sums.FAILURES, span)

    def success_seconds(self) -> float | None:
        """Return how long a success takes on average, or None if none has been seen. Quick ones count as zero."""
        means = map(self.success_seconds_in, (self.history, self.history[-_MINUTE // 2 :]))
        return max((mean for mean in means if mean is not None), default=None)

    def success_seconds_in(self, span: range) -> float | None:
        return self.counts.total(_SLOW_SECONDS, span) / count if (count := self.successes(span)) > 0 else None

    def calls_before_failovers(self) -> float | None:
        """Return the edge's own calls a second, from the latest minute in which hardly any failed over to it."""
        seconds = self.observed
        for stop in range(len(seconds), WINDOWS[0], -WINDOWS[0]):
            minute = seconds[max(stop - _MINUTE, 0) : stop]
            calls, failovers = self.calls(minute), self.counts.total(sums.FAILOVERS, minute)
            if failovers < CALM_SHARE * calls:
                return (calls - failovers) / len(minute)
        return None

    def window_with(self, calls: int, span: range) -> range:
        """Return the shortest window at the end of `span` that holds this many calls, or else the whole span."""
        return next((window for window in windows(span) if self.calls(window) >= calls), span)

    def against_other_attempts(self, name: str, span: range) -> ExtraLoad:
        """Return one kind of attempt, such as retries, measured against all of the other attempts."""
        each_second = self.counts.each_second
        return ExtraLoad(span, each_second(name, span), each_second(sums.ATTEMPTS, span)).against_the_rest()

    def failures(self, span: range) -> ExtraLoad:
        """Return failures against successes, with an estimate of the failures that a log leaves out."""
        counts = self.counts
        failures = ExtraLoad(span, counts.each_second(sums.FAILURES, span), counts.each_second(sums.ATTEMPTS, span))
        if self.misses_failures:
            retries = counts.each_second(sums.RETRIES, span)
            failures = excess.with_unseen_failures(failures, retries, self.share_of_failures_seen())
        return failures.against_the_rest()

    def failures_as_they_began(self, window: range) -> ExtraLoad:
        """Return the window's failures, against the successes from the time when those failed attempts began."""
        seconds = self.counts.total(FAILING_SECONDS, window)
        if self.misses_failures:  # A log times only the last attempt and the whole request, so use the longer.
            seconds = max(seconds, self.service.counts.total(sums.REQUEST_SECONDS, window))
        span = excess.since_failures_began(window, self.counts.total(sums.FAILURES, window), seconds)
        return self.failures(span).against_busiest(window)

    def share_of_failures_seen(self) -> float:
        """Return failures ÷ retries. Below 1, some retries follow no failure that the source shows."""
        return self.counts.total(sums.FAILURES, self.history) / max(self.counts.total(sums.RETRIES, self.history), 1)

    def retry_group_size(self, load: ExtraLoad) -> float:
        """Return how many retries come together: those of a typical retry's call, times the calls that fail as one."""
        counts, span = self.counts, load.span
        retries = max(counts.total(sums.RETRIES, span), 1)
        if _SQUARES in counts:
            size = counts.total(_SQUARES, span) / retries
        elif sums.RETRIED_CALLS in counts:
            # Only the mean is known, so assume that every retry is equally likely to be followed by another.
            size = 2 * retries / max(counts.total(sums.RETRIED_CALLS, span), 1) - 1
        else:
            size = excess.group_size_by_scatter(load)
        return min(max(size, excess.MIN_GROUP_SIZE), excess.MAX_GROUP_SIZE) * self._calls_failing_together(load)

    def _calls_failing_together(self, load: ExtraLoad) -> float:
        """Estimate how many calls of one request fail together, both from the load itself and from the time before it.

        If there is little time before the load, the first half of the history stands in for it.
        """
        span, observed = load.span, self.observed
        most = max(self._calls_per_request(self.history), self._calls_per_request(span))
        if most < _SEVERAL_CALLS:
            return 1
        past = range(observed.start, max(span.start, observed.start + len(observed) // 2))
        return min(max(excess.failure_group_size(self.failures(past)), self._calls_in_a_burst(load), 1), most)

    def _calls_in_a_burst(self, load: ExtraLoad) -> float:
        """Return how many of the load's calls fail at once, unless successes among them show that they fail apart.

        Only the load's worst stretch is compared with its successes, because its start would look like one huge group.
        """
        firsts = sums.RETRIED_CALLS if sums.RETRIED_CALLS in self.counts else sums.FAILURES
        size = excess.burst_size(self.counts.each_second(firsts, load.span))
        failures = self.failures(load.worst_stretch(USUAL_ALLOWANCE))
        if sum(failures.extra) < _NEARLY_ALL * (sum(failures.extra) + sum(failures.base)):
            return min(size, excess.failure_group_size(failures))
        return size

    def _calls_per_request(self, span: range) -> float:
        """Return how many calls the request of a typical call makes. A route counts by its share of the attempts."""
        requests = self.service.requests
        caused = {route: self.caused.total(route, span) for route in self.caused.names() if route is not None}
        weighted = sum(made * made / max(requests.total(route, span), 1) for route, made in caused.items())
        attempts_per_request = weighted / max(sum(caused.values()), 1)
        return attempts_per_request * self.calls(span) / max(self.counts.total(sums.ATTEMPTS, span), 1)

    def may_exceed(self, name: str, allowance: float, span: range) -> bool:
        """Whether `name` could pass the test against the other attempts. This uses only totals, so it is cheap."""
        total = self.counts.total
        most = total(name, span)
        for window in windows(span) if most > HANDFUL else ():
            extra = total(name, window)
            allowed = allowance * (total(sums.ATTEMPTS, window) - extra)
            if most - allowed <= HANDFUL:  # A longer window would allow even more, so none of them can pass.
                break
            if extra - allowed > excess.excess_by_luck(allowed):
                return True
        return False
