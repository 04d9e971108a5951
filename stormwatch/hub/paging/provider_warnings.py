"""Works out the warnings about providers that receivers are sent: a quota runs low, or calls are refused for billing.

There is one warning for each quota or billing code in an environment, however many services it affects.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from stormwatch.core.keys import Edge, describe
from stormwatch.core.phrases import percent
from stormwatch.core.storms import Severity
from stormwatch.detect.quotas.headroom import LOW, STALE_SECONDS
from stormwatch.detect.quotas.report import billing_reports, quota_reports
from stormwatch.detect.quotas.tracker import has_answers
from stormwatch.detect.report import Document
from stormwatch.hub.paging.labels import Rules, labels_of
from stormwatch.hub.paging.page import (
    BILLING,
    EDGE_LABELS,
    HOLD_SECONDS,
    QUOTA_LOW,
    Page,
    PageOutcome,
    PageResolution,
)
from stormwatch.hub.state.monitor import Monitor

_SERVICES_NAMED = 5


class ProviderWarning(NamedTuple):
    """A quota that is running low, or a provider that refuses calls for want of money."""

    id: str
    labels: dict[str, str]
    subject: str
    problem: str
    sentences: tuple[str, ...]
    edges: list[Edge]  # The page is labelled with the first.

    def page(self, rules: Rules, now: float) -> Page:
        edge = self.edges[0]
        labels = {
            **labels_of(edge.service, rules),
            **dict(zip(EDGE_LABELS, edge, strict=True)),
            **self.labels,
            "severity": Severity.WARNING.value,
            "incident_id": self.id,
        }
        return Page(
            self.id,
            {name: value for name, value in labels.items() if value},
            f"{self.subject}: {self.problem}",
            " ".join(self.sentences),
            now,
            subject=self.subject,
            brief=self.sentences,
        )


class ProviderWarnings:
    """Finds the warnings that hold now, and decides when the page of one that has stopped holding may end."""

    def __init__(self, monitor: Monitor, clock: Callable[[], float]) -> None:
        self._monitor = monitor
        self._started_at = clock()

    def current(self, now: float) -> list[ProviderWarning]:
        with self._monitor.lock:
            quotas = quota_reports(self._monitor.totals, now, only_low=True)
            refusals = billing_reports(self._monitor.totals, now)
        return [*(warning for quota in quotas for warning in _of_quota(quota)), *_of_refusals(refusals)]

    def ending(self, page: Page, now: float) -> PageResolution | None:
        """How the page of a warning that does not hold ends, or None if it stays open.

        A lack of replies shows nothing, so a job that calls only now and then is not warned about on each run.
        """
        if abs(now - self._started_at) <= STALE_SECONDS:  # Readings are kept only in memory, so a restart loses them.
            return None
        if text := self._quota_recovery(page, now) if page.alert == QUOTA_LOW else self._billing_recovery(page):
            return PageResolution(now, PageOutcome.RESOLVED, text)
        if now - max(page.opened_at, page.renewed_at) > HOLD_SECONDS:
            return PageResolution(now, PageOutcome.UNKNOWN, "No recent reply shows whether this is over.")
        return None

    def _quota_recovery(self, page: Page, now: float) -> str:
        with self._monitor.lock:
            quotas = self._monitor.totals.quotas.current(now)
            for key, users in quotas.items():
                if _id("quota", page.labels.get("environment", ""), *key) == page.id:
                    left = min(series.headroom for series in users.values())
                    return f"The quota has recovered, and {percent(left)} of it is left." if left >= LOW else ""
        return ""

    def _billing_recovery(self, page: Page) -> str:
        edge = Edge(*(page.labels.get(name, "") for name in EDGE_LABELS))
        rows = self._monitor.recent_rows_of([edge], STALE_SECONDS)
        is_answered = any(row.key == edge and has_answers(row.counters) for row in rows)
        return "The provider is answering calls again." if is_answered else ""


def _of_quota(quota: Document) -> Iterator[ProviderWarning]:
    by_environment = defaultdict(list)
    # An environment is warned only by its own readings, so that a token for staging cannot warn production.
    low = {user["environment"] for user in quota["edges"] if user["low"]}
    for user in sorted(quota["edges"], key=lambda user: -user["share"]):
        if user["environment"] in low:
            by_environment[user["environment"]].append(_edge_of(user))
    account = quota["account"] or ""
    key = quota["target"], quota["model"], account, quota["name"], 0 if account else quota["limit"]
    for environment, edges in by_environment.items():
        yield ProviderWarning(
            _id("quota", environment, *key),
            {"alertname": QUOTA_LOW, "quota": quota["name"], "account": account},
            f"Quota “{quota['name']}” of {_provider(quota['target'], quota['model'], environment)}",
            f"running low, with {percent(quota['remaining_ratio'])} left",
            (quota["warning"], "Calls will get 429 if it runs out."),
            edges,
        )


def _of_refusals(refusals: list[Document]) -> Iterator[ProviderWarning]:
    groups = defaultdict(list)
    for refusal in refusals:
        groups[refusal["environment"], refusal["target"], refusal["code"]].append(refusal)
    for (environment, target, code), members in groups.items():
        services = list(dict.fromkeys(member["service"] for member in members))
        more = f" and {len(services) - _SERVICES_NAMED:,} more" if len(services) > _SERVICES_NAMED else ""
        yield ProviderWarning(
            _id("billing", environment, target, code),
            {"alertname": BILLING, "code": code},
            f"Billing at {_provider(target, '', environment)}",
            f"it refuses calls from {', '.join(services[:_SERVICES_NAMED])}{more}",
            (members[0]["text"],),
            [_edge_of(member) for member in members],
        )


def _provider(target: str, model: str, environment: str) -> str:
    return describe(target, None, model) + (f" in {environment}" if environment else "")


def _edge_of(document: Document) -> Edge:
    return Edge(*(document[name] for name in Edge._fields))


def _id(kind: str, *names: str | float) -> str:
    """An id that is the same on every hub, and after a restart."""
    text = repr([name if isinstance(name, str) else round(name) for name in names])
    return f"{kind}-{hashlib.sha256(text.encode()).hexdigest()[:16]}"
