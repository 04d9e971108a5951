"""Opens and ends pages on each tick, so that they match the current storms and switches."""

import secrets
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import replace

from stormwatch.core.keys import Edge, Service
from stormwatch.core.policy import Scope
from stormwatch.core.storms import Severity, Storm
from stormwatch.hub.config.file import ConfigError
from stormwatch.hub.config.settings import Settings
from stormwatch.hub.errors import BadRequestError, NotFoundError
from stormwatch.hub.paging import causes, silencing
from stormwatch.hub.paging.causes import PageCause
from stormwatch.hub.paging.lengths import IncidentLengths
from stormwatch.hub.paging.outbox import PageOutbox
from stormwatch.hub.paging.page import PROVIDER_ALERTS, SWITCH_EXPIRING, TRIAL, Page, PageOutcome, PageResolution
from stormwatch.hub.paging.provider_warnings import ProviderWarnings
from stormwatch.hub.paging.receivers.receiver import Receiver
from stormwatch.hub.paging.sending import TIMEOUT_SECONDS, SendError
from stormwatch.hub.paging.worker import NotificationWorker
from stormwatch.hub.server.background import running_threads
from stormwatch.hub.silences.manager import SilenceManager
from stormwatch.hub.state.monitor import Monitor
from stormwatch.hub.store.database import Database, StoreError
from stormwatch.hub.switches.manager import SwitchManager

TRIAL_SECONDS = 120  # This outlasts Alertmanager's group_wait, and leaves time for a phone to ring.
# A warning waits before it is sent, because most storms are a warning for a few seconds before they turn critical.
_WARNING_WAIT = 60
_RENEW_EVERY = 120
_LAST_SEND_SECONDS = 2


class Pager:
    """Decides which pages are open, and runs a delivery worker for each receiver.

    It keeps pages even when there is no receiver, because the Prometheus rules read them from /metrics.
    """

    def __init__(
        self,
        settings: Settings,
        database: Database,
        monitor: Monitor,
        switch_manager: SwitchManager,
        silences: SilenceManager,
        clock: Callable[[], float],
        leading: Callable[[], bool],
    ) -> None:
        receivers = settings.config.receivers
        for receiver in receivers:
            try:
                receiver.check_secrets()
            except ValueError as error:
                raise ConfigError(f"The config's receiver {receiver.name!r} cannot be used: its {error}.") from None
        self.outbox = PageOutbox(database, {receiver.name for receiver in receivers}, leading)
        self.workers = [NotificationWorker(receiver, self.outbox, settings.url, clock) for receiver in receivers]
        self.lengths = IncidentLengths(monitor, clock)
        self._rules = settings.config.labels
        self._monitor = monitor
        self._switch_manager = switch_manager
        self._silences = silences
        self._receivers = receivers
        self._clock = clock
        self._wanted_since: dict[str, float] = {}
        self._provider_warnings = ProviderWarnings(monitor, clock)
        self._sends_warnings = any(Severity.WARNING in receiver.severities for receiver in receivers)

    def tick(self) -> None:
        now = self._clock()
        storms = self._monitor.open_storms()
        paged = {page.labels.get("storm_id", "") for page in self.outbox.pages.values() if not page.ending}
        self.lengths.ask_for(paged - {"", *(storm.id for storm in storms)})
        warnings = self._provider_warnings.current(now) if self._sends_warnings else []
        with self.outbox.changing():
            still_open = {page.id: page for page in self.outbox.not_ended()}
            of_switches = causes.of_switches(storms, self._switch_manager, still_open.values(), self._is_silenced, now)
            others = {cause.id: cause for cause in (*of_switches, *map(causes.of_warning, warnings))}
            wanted = {cause.id: cause for cause in silencing.unsilenced(storms, others.values(), self._is_silenced)}
            self._wanted_since = {page_id: self._wanted_since.get(page_id, now) for page_id in wanted}
            current = {cause.id for cause in wanted.values() if cause.is_current(now)}
            for cause in wanted.values():
                self._open_or_update(cause, still_open.get(cause.id), cause.id in current, now)
            open_storms = silencing.OpenStorms(storms)
            for page in map(self.outbox.latest, still_open):
                owners = others[page.id].owners if page.id in others else open_storms.silenced_owners(page)
                if page.id in wanted or owners:
                    self._silence(page, wanted.get(page.id), owners, now)
                elif ending := self._ending(page, storms, now):
                    self.outbox.put(replace(page, ending=ending))
            self._acknowledge(open_storms)
            self.outbox.confirm(current)
            self.outbox.forget_old(now)
        self._record_deliveries(wanted.values())
        for worker in self.workers:
            worker.pending = len(self.outbox.owed(worker.receiver.name))
            worker.wake.set()

    def receivers(self) -> dict[str, str | None]:
        """Return, for each receiver, why it is not accepting pages, or None if there is no sign of that."""
        errors = self.outbox.errors()
        return {each.receiver.name: each.error or errors.get(each.receiver.name) for each in self.workers}

    @contextmanager
    def delivering(self) -> Iterator[None]:
        """Run the delivery workers for as long as the block lasts."""
        jobs = (worker.run for worker in self.workers)
        # The grace lets a page that is being sent get marked as sent.
        with running_threads("stormwatch-notifications", *jobs, grace=_LAST_SEND_SECONDS) as stop:
            try:
                yield
            finally:
                stop.set()  # This comes first, or a woken worker would go back to sleep.
                for worker in self.workers:
                    worker.wake.set()

    def trial(self, actor: str, name: str | None) -> dict[str, str | None]:
        """Send a test page to one receiver, or to all.

        Return each receiver's error, or None if it accepted the page.
        """
        names = [worker.receiver.name for worker in self.workers]
        if not names:
            raise BadRequestError("The hub has no receivers. Add [[receivers]] to its --config, and start it again.")
        if name is not None and name not in names:
            raise NotFoundError(f"There is no receiver {name[:64]!r}. The hub has: {', '.join(names)}.")
        chosen = [worker for worker in self.workers if name in (None, worker.receiver.name)]
        pool = ThreadPoolExecutor(len(chosen))
        tries = {worker.receiver.name: pool.submit(self._send_trial, worker, actor) for worker in chosen}
        pool.shutdown(wait=False)
        wait(tries.values(), TIMEOUT_SECONDS + 2)
        return {name: each.result() if each.done() else "no answer in time" for name, each in tries.items()}

    def _send_trial(self, worker: NotificationWorker, actor: str) -> str | None:
        now, severities = self._clock(), worker.receiver.severities
        severity = Severity.CRITICAL if Severity.CRITICAL in severities else Severity.WARNING
        page_id = f"trial-{secrets.token_hex(4)}"
        page = Page(
            page_id,
            {"alertname": TRIAL, "severity": severity.value, "incident_id": page_id},
            "[TEST] A trial page from stormwatch. There is no storm",
            f"{actor} ran `stormwatch notify test`. This resolves by itself in {TRIAL_SECONDS // 60} minutes.",
            now,
            deadline=now + TRIAL_SECONDS,
            subject="[TEST] A trial page from stormwatch",
        )
        with self.outbox.changing():
            self.outbox.put(page)
        try:
            worker.send(page)  # A resolve is sent later only if the receiver accepts this.
        except SendError as error:
            return str(error)
        return None

    def _open_or_update(self, cause: PageCause, page: Page | None, is_current: bool, now: float) -> None:
        if page:
            if is_current:
                page = self._end_silence(page, cause, now)
                if updated := causes.updated_page(page, cause, self._rules, now):
                    self.outbox.update(page := updated)
            self._renew(page, is_current, now)
            self._address(cause)
        elif is_current and self._has_waited(cause, now):
            self.outbox.put(causes.new_page(cause, self._rules, now))
            self._address(cause)

    def _record_deliveries(self, wanted: Iterable[PageCause]) -> None:
        """Copy each page's deliveries to its storms, which are kept long after the page is."""
        errors = self.receivers()
        for cause in wanted:
            if cause.switch is None and (page := self.outbox.pages.get(cause.id)) and page.alert != SWITCH_EXPIRING:
                # A page may be waiting behind another that the receiver keeps refusing.
                deliveries = tuple(
                    each if each.accepted_at or each.error else replace(each, error=errors.get(each.receiver) or "")
                    for each in page.deliveries.values()
                )
                # A storm that has paged keeps the record of that page when it later becomes a warning.
                storms = [storm for storm in cause.storms if storm.paging or storm.paged_at is None]
                self._monitor.record_deliveries(storms, deliveries)

    def _renew(self, page: Page, is_current: bool, now: float) -> None:
        if now - max(page.opened_at, page.renewed_at) >= _RENEW_EVERY and (is_current or page.is_firing(now)):
            self.outbox.put(replace(page, renewed_at=now))

    def _has_waited(self, cause: PageCause, now: float) -> bool:
        if cause.severity is Severity.CRITICAL or cause.warning:  # A quota may run out within that wait.
            return True
        return now - self._wanted_since[cause.id] >= _WARNING_WAIT

    def _address(self, cause: PageCause) -> None:
        for receiver in self._receivers_of(cause.severity, cause.owners):
            self.outbox.address(cause.id, receiver.name)

    def _receivers_of(self, severity: Severity, owners: Collection[Service]) -> list[Receiver]:
        return [each for each in self._receivers if any(each.takes(severity, owner) for owner in owners)]

    def _is_silenced(self, edge: Edge) -> bool:
        return self._silences.silence_of(Scope(*edge)) is not None

    def _silence(self, page: Page, cause: PageCause | None, owners: Collection[Service], now: float) -> None:
        """Silence the receivers that take only `owners`' part of a page. `cause` is the part that is not silenced."""
        if cause is None:
            changed = silencing.silenced(replace(page, silenced=True), self._receivers)
        else:
            still_paged = {each.name for each in self._receivers_of(cause.severity, cause.owners)}
            quiet = [each for each in self._receivers_of(page.severity, owners) if each.name not in still_paged]
            changed = silencing.silenced(page, quiet)
        if changed != page:
            self.outbox.put(replace(changed, updated_at=now))

    def _end_silence(self, page: Page, cause: PageCause, now: float) -> Page:
        """Page again each silenced receiver that takes a storm which is not silenced."""
        paged = self._receivers_of(cause.severity, cause.owners)
        woken = [receiver for receiver in paged if page.state_of(receiver.name).silenced]
        if woken or page.silenced:
            page = silencing.paged_again(page, causes.new_page(cause, self._rules, now), woken)
            self.outbox.update(page, [receiver.name for receiver in woken])
        return page

    def _acknowledge(self, storms: silencing.OpenStorms) -> None:
        for page in self.outbox.not_ended():
            if (changed := silencing.acknowledged(page, storms.of(page), self._receivers)) is not page:
                self.outbox.put(changed)

    def _ending(self, page: Page, open_storms: list[Storm], now: float) -> PageResolution | None:
        """Return how a page that is not needed any more ends, or None if it must stay open for now."""
        if page.alert == TRIAL:
            is_over = now >= (page.deadline or 0)
            return PageResolution(now, PageOutcome.RESOLVED, "The trial is over.") if is_over else None
        if page.alert in PROVIDER_ALERTS:
            return self._provider_warnings.ending(page, now)
        if "storm_id" not in page.labels:
            text = "The switch was extended or replaced, or it is going off. If a storm follows, it has its own page."
            return PageResolution(now, PageOutcome.RESOLVED, text)
        if self.lengths.is_awaited(page.labels["storm_id"]):
            return None
        try:
            storm = self._monitor.storm(page.labels["storm_id"])
        except StoreError:
            return None  # The next tick tries again.
        return PageResolution(now, *causes.ending_of(page, storm, open_storms, self.lengths.of))
