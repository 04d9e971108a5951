"""Keeps what each edge's replies have said about quotas and billing."""

from collections import defaultdict
from typing import NamedTuple

from stormwatch.core import sums
from stormwatch.core.counts import CounterSet
from stormwatch.core.keys import Edge
from stormwatch.detect.quotas.headroom import STALE_SECONDS, QuotaSeries

_MAX_SERIES = 32  # On one edge. An app may have an account for each of its users.
_UNANSWERED_SECONDS = 3600


class QuotaKey(NamedTuple):
    """One quota at a provider, which several services may share."""

    target: str
    model: str
    account: str
    name: str
    limit: float  # It is 0 if the account is known. Otherwise, only a different limit shows that it is another account.


class BillingRefusal(NamedTuple):
    """The latest reply on an edge that said that a balance or a spending limit is used up."""

    code: str
    at: int
    answered_since: bool = False

    def is_current(self, now: float) -> bool:
        """An app may stop calling a provider that it cannot pay, so silence does not end this as soon as an answer."""
        return abs(now - self.at) <= (STALE_SECONDS if self.answered_since else _UNANSWERED_SECONDS)


class QuotaTracker:
    """The quotas and the billing refusals of every edge that has any."""

    def __init__(self) -> None:
        self._series: dict[Edge, dict[tuple[str, str], QuotaSeries]] = {}
        self._refusals: dict[Edge, BillingRefusal] = {}

    def add(self, second: int, edge: Edge, counters: CounterSet) -> None:
        for reading in counters.quotas:
            of_edge = self._series.setdefault(edge, {})
            if series := of_edge.get((reading.account, reading.name)):
                series.add(second, reading)
                continue
            if len(of_edge) >= _MAX_SERIES:
                del of_edge[min(of_edge, key=lambda key: of_edge[key].at)]
            of_edge[reading.account, reading.name] = QuotaSeries(second, reading)
        refusal = self._refusals.get(edge)
        if code := billing_code(counters):
            self._refusals[edge] = BillingRefusal(code, max(second, refusal.at if refusal else 0))
        elif refusal and second > refusal.at and has_answers(counters):
            self._refusals[edge] = refusal._replace(answered_since=True)
        if refusal and second > refusal.at and not self._refusals[edge].is_current(second):
            del self._refusals[edge]

    def forget(self, edge: Edge) -> None:
        self._series.pop(edge, None)
        self._refusals.pop(edge, None)

    def current_refusals(self, now: float) -> dict[Edge, BillingRefusal]:
        return {edge: refusal for edge, refusal in self._refusals.items() if refusal.is_current(now)}

    def current(self, now: float) -> dict[QuotaKey, dict[Edge, QuotaSeries]]:
        """Each quota that has a current reading, with the edges that use it."""
        quotas: defaultdict[QuotaKey, dict[Edge, QuotaSeries]] = defaultdict(dict)
        for edge, of_edge in self._series.items():
            for (account, name), series in of_edge.items():
                if series.is_current(now):
                    limit = 0 if account else series.reading.limit
                    quotas[QuotaKey(edge.target, edge.model, account, name, limit)][edge] = series
        return quotas


def billing_code(counters: CounterSet) -> str:
    """The provider's commonest code for the billing errors in these counts, or an empty string if there are none."""
    return max(sums.BILLING, key=lambda code: counters[sums.BILLING[code]]) if counters[sums.BILLING_ERRORS] else ""


def has_answers(counters: CounterSet) -> bool:
    return counters[sums.ATTEMPTS] > counters[sums.FAILURES] + counters[sums.REJECTIONS]
