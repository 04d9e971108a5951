"""Sums up the traffic in a switch's scope: over its edges, or over its routes if it names a route or a client."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from stormwatch.core import sums
from stormwatch.core.counts import CounterSet, Row, total
from stormwatch.core.keys import Edge, Route, Service
from stormwatch.core.notes import NoteCode
from stormwatch.core.policy import ANY, Scope
from stormwatch.detect.diagnosis.service_resolver import ServiceResolver

_OFTEN = 0.1


@dataclass(frozen=True, slots=True)
class ScopeLoad:
    """The traffic in a scope during a window of `seconds`. Previews, verdicts and releases are decided from it.

    The hub stores these fields by name, so give a new one a default and never rename one.
    """

    seconds: int = 1
    attempts: float = 0
    retries: float | None = None  # This is None if no source in the scope can see retries.
    failures: float = 0
    first_failures: float = 0
    timeouts: float = 0
    refused_retries: float = 0
    refused_calls: float = 0
    inbound: bool = False  # If true, `attempts` counts the callers' requests that a gateway let through.
    unmarked_retries: float = 0  # Callers' repeats that have no retry header, so a gateway treats them as new calls.
    rejections: float = 0  # Answers such as 400 and 401. They are not in `failures`.
    unretryable: float = 0  # Retries of those answers.
    would_refuse: float = 0  # Attempts that went out only because their process is in a dry run.
    passed_on: float = 0  # Failures that only repeat a call that was lost further down a chain in the same scope.
    outcomes_unknown: bool = False  # Most of the spans do not say whether their attempt failed.
    latency_seconds: float = 0  # The time that all the attempts took.

    @classmethod
    def of(cls, rows: Sequence[Row], scope: Scope, seconds: int) -> "ScopeLoad":
        # If no inbound request is counted, the service's edges are used instead.
        if scope.gateway_only and any(isinstance(row.key, Route) for row in rows):
            return cls._of_requests(total(row.counters for row in rows if covers_route(scope, row.key)), seconds)
        counters = total(row.counters for row in rows if isinstance(row.key, Edge) and scope.covers(row.key))
        return cls(
            seconds=seconds,
            attempts=counters[sums.ATTEMPTS],
            retries=counters.sums.get(sums.RETRIES),
            failures=counters[sums.FAILURES],
            first_failures=counters[sums.FIRST_FAILURES],
            timeouts=counters[sums.TIMEOUTS],
            refused_retries=counters[sums.REFUSED_RETRIES] + counters[sums.MARKED],
            refused_calls=counters[sums.REFUSED_CALLS],
            rejections=counters[sums.REJECTIONS],
            unretryable=counters[sums.UNRETRYABLE],
            would_refuse=counters[sums.WOULD_REFUSE],
            latency_seconds=counters[sums.LATENCY_SECONDS],
            outcomes_unknown=counters[NoteCode.SPANS_LACK_STATUS] * 2 > counters[sums.ATTEMPTS]
            and not counters[sums.FAILURES],
        )

    @classmethod
    def _of_requests(cls, counters: CounterSet, seconds: int) -> "ScopeLoad":
        retries = counters.sums.get(sums.CLIENT_RETRIES)
        return cls(
            seconds=seconds,
            attempts=counters[sums.INBOUND] - counters[sums.REFUSED_RETRIES] - counters[sums.REFUSED_CALLS],
            retries=None if retries is None else max(retries - counters[sums.REFUSED_RETRIES], 0),
            failures=max(counters[sums.CLIENT_FAILURES], counters[sums.INBOUND_ERRORS]),
            timeouts=counters[sums.GAVE_UP],
            refused_retries=counters[sums.REFUSED_RETRIES],
            refused_calls=counters[sums.REFUSED_CALLS],
            inbound=True,
            unmarked_retries=counters[sums.INFERRED_CLIENT_RETRIES],
        )

    @property
    def repeats_rejections(self) -> bool:
        """Whether callers retry answers such as 400, which shows that to them those are failures."""
        return self.unretryable > _OFTEN * (self.retries or 0)

    def counting_rejections(self) -> "ScopeLoad":
        """The same traffic, with its rejections counted as failures."""
        first = self.first_failure_share * self.calls + max(self.rejections - self.unretryable, 0)
        failures = self.failures + max(self.rejections, self.unretryable)
        return replace(self, failures=failures, first_failures=first, rejections=0, unretryable=0)

    @property
    def refused(self) -> float:
        return self.refused_retries + self.refused_calls

    @property
    def calls(self) -> float:
        return self.attempts - (self.retries or 0)

    @property
    def wanted_calls(self) -> float:
        return self.calls + self.refused_calls

    @property
    def shows_answers(self) -> bool:
        """Whether `lost_share` was measured."""
        return bool(self.attempts or self.refused_calls) and not self.outcomes_unknown

    @property
    def rate(self) -> float:
        return self.attempts / self.seconds

    @property
    def amplification(self) -> float:
        """The load, in attempts per call."""
        return self.attempts / max(self.calls, 1)

    @property
    def failure_share(self) -> float:
        return min(self.failures / max(self.attempts, 1), 1)

    @property
    def first_failure_share(self) -> float:
        """The share of first attempts that fail. If the source does not count those, all attempts stand for them."""
        return (
            min(self.first_failures / self.calls, 1) if self.first_failures and self.calls > 0 else self.failure_share
        )

    @property
    def lost_share(self) -> float:
        """The share of calls that end without an answer. A call has at most one attempt that is answered."""
        answered = max(self.attempts - self.failures - self.unretryable, 0)
        return max(1 - answered / max(self.wanted_calls, 1), 0)


def passed_on(rows: Sequence[Row], scope: Scope, resolver: ServiceResolver) -> float:
    """Count the failures in a scope that only pass on a call which a service further down has lost.

    They say nothing about their own target's health, and a switch causes them whenever it refuses that lower call.
    """
    by_service: defaultdict[Service, list[Row]] = defaultdict(list)
    failures: defaultdict[Service | str, float] = defaultdict(float)
    for row in rows:
        if isinstance(row.key, Edge) and scope.covers(row.key):
            by_service[row.key.owner].append(row)
            if row.counters[sums.FAILURES]:
                failures[resolver.callee(row.key) or row.key.target] += row.counters[sums.FAILURES]
    loads = {service: ScopeLoad.of(own, scope, 1) for service, own in by_service.items()}
    lost = {service: load.lost_share * load.wanted_calls for service, load in loads.items()}
    explained = sum(
        min(count, lost.pop(callee, 0)) for callee, count in failures.items() if isinstance(callee, Service)
    )
    # A service that traces no incoming requests cannot be matched to its callers by name. But while it sheds, its
    # callers see just as many failures as it loses calls.
    shedding = {service: count for service, count in lost.items() if loads[service].refused_calls and count > 0}
    for target, count in failures.items():
        for service, calls in shedding.items() if isinstance(target, str) else ():
            calls_it = any(isinstance(row.key, Edge) and row.key.target == target for row in by_service[service])
            if not calls_it and abs(count - calls) <= math.sqrt(calls):
                explained += count
                del shedding[service]
                break
    return explained


def most_by_chance(expected: float) -> float:
    """The highest count that chance alone explains: two standard deviations above the expected one."""
    return expected + 2 * math.sqrt(max(expected, 0))


def covers_route(scope: Scope, key: object) -> bool:
    return (
        isinstance(key, Route)
        and scope.covers_service(key.owner)
        and scope.route in (ANY, key.route)
        and scope.client in (ANY, key.client)
    )
