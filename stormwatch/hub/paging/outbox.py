"""Holds the pages, and records what each receiver has been told about them.

This is not a queue of messages. A receiver is sent a page's current state if the last thing that it heard was
different. So a restart repeats nothing, and a receiver that was down is not paged for a storm that has ended. A
receiver that certainly never got a page's trigger is not sent its resolve.
"""

import logging
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from stormwatch.core.page_delivery import PageDelivery
from stormwatch.hub.paging.page import HOLD_SECONDS, Page, PageEvent, PageOutcome, PageResolution
from stormwatch.hub.server.background import BackgroundJob
from stormwatch.hub.store import pages as stored_pages
from stormwatch.hub.store.database import Database, StoreError
from stormwatch.hub.store.pages import Told

logger = logging.getLogger("stormwatch.hub")

_GIVE_UP_SECONDS = 86_400  # A resolve is dropped after this long. A trigger is retried for as long as its page is open.
_WITHDRAWN = "A silence has held back this page. It is not over, and is sent again if it outlasts the silence."


class PageOutbox:
    """The pages and their delivery state, kept in memory and in the database.

    Changes are saved before anything is sent. If the database is failing, pages still go out and are saved later.
    """

    def __init__(self, database: Database, receivers: Collection[str], leading: Callable[[], bool]) -> None:
        self._database = database
        self._receivers = receivers
        self._leading = leading
        self._lock = threading.RLock()
        self._failing = False
        self._current: Collection[str] = ()  # No page may be triggered until the pager has confirmed it.
        self.saving = BackgroundJob(self._save)
        self.reload()

    def reload(self) -> None:
        """Load the stored pages, which another hub may have written."""
        with self._lock, self._database.reading() as connection:
            stored = stored_pages.load(connection)
            self._pages = {page.id: page for page, _ in stored}
            self._told = {
                page.id: {name: told[name] for name in told if name in self._receivers} for page, told in stored
            }
            self._unsaved: set[str] = set()
            # This copy is replaced and never changed, so it can be read without the lock.
            self.pages: Mapping[str, Page] = dict(self._pages)

    def take_up_trials(self) -> None:
        """Load test pages that other hubs have sent. Any hub may send one, but only the leader resolves it."""
        with self._lock:
            if not self._unsaved:
                self.reload()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Hold the lock for a change, and save it afterwards.

        Call `put`, `update`, `address`, `latest`, `not_ended`, `confirm` and `forget_old` only inside this block.
        """
        with self._lock:
            yield
            self.pages = dict(self._pages)
        if self._unsaved:
            self.saving.run()

    def put(self, page: Page) -> None:
        if (old := self._pages.get(page.id)) and old.ending and not page.ending:
            # The page opens again, perhaps for other services. It keeps only the receivers that still hold it open.
            self._told[page.id] = {name: told for name, told in self._told[page.id].items() if _lacks(old, name, told)}
        self._pages[page.id] = page
        self._told.setdefault(page.id, {})
        self._unsaved.add(page.id)

    def update(self, page: Page, receivers: Collection[str] | None = None) -> None:
        """Replace an open page's text, and have these receivers told again. By default that is all of its receivers."""
        self.put(page)
        self._told[page.id] |= dict.fromkeys(self._told[page.id] if receivers is None else receivers)

    def address(self, page_id: str, receiver: str) -> None:
        """Record that a receiver should be told about a page."""
        if receiver not in self._told[page_id]:
            self._told[page_id][receiver] = None
        if receiver not in self._pages[page_id].deliveries:
            self._record(page_id, PageDelivery(receiver))

    def latest(self, page_id: str) -> Page:
        """Return a page with the changes that have been made to it in this block."""
        return self._pages[page_id]

    def not_ended(self) -> list[Page]:
        return [page for page in self._pages.values() if not page.ending]

    def confirm(self, page_ids: Collection[str]) -> None:
        """Set which pages are still true. Triggers are sent only for these."""
        self._current = page_ids

    def forget_old(self, now: float) -> None:
        """Drop pages that ended a while ago, once every receiver has their resolve or a day has passed."""
        for page in list(self._pages.values()):
            if page.ending and now - page.ending.at > HOLD_SECONDS:
                untold = [name for name, event in self._told[page.id].items() if _lacks(page, name, event)]
                if untold and now - page.ending.at < _GIVE_UP_SECONDS:
                    continue
                if untold:
                    logger.error("After a day of trying, %s never took the resolve of %s.", ", ".join(untold), page.id)
                del self._pages[page.id], self._told[page.id]
                self._unsaved.add(page.id)

    def sending(self, page: Page, receiver: str) -> None:
        """Record that a trigger is about to be sent. If the hub is killed now, the page must still be resolved."""
        with self.changing():
            if (delivery := self._delivery(page, receiver)) and delivery.accepted_at is None and _is_trigger(page):
                self._record(page.id, replace(delivery, unanswered=delivery.unanswered + 1))

    def delivered(self, page: Page, receiver: str, now: float) -> None:
        """Record that a receiver accepted `page`, in the state in which it was sent. It may have ended since."""
        with self.changing():
            if (told := self._told.get(page.id)) is not None and not self._settle(page, receiver):
                delivery = self._delivery(page, receiver) or PageDelivery(receiver)
                accepted_at = delivery.accepted_at or (None if page.ending else int(now))
                if told.get(receiver) is not page.event or delivery.error:
                    # If the page was updated while this was being sent, the receiver still lacks the update.
                    told[receiver] = page.event if page.updates == self._pages[page.id].updates else None
                    self._record(page.id, replace(delivery, accepted_at=accepted_at, error=""))

    def failed(self, page: Page, receiver: str, error: str, *, may_have_arrived: bool) -> None:
        """Record why a receiver did not accept `page`. Call it after `sending`."""
        with self.changing():
            if delivery := self._delivery(page, receiver):
                refused = _is_trigger(page) and not may_have_arrived and delivery.accepted_at is None
                self._record(page.id, replace(delivery, error=error, unanswered=delivery.unanswered - refused))

    def errors(self) -> dict[str, str]:
        """Return why each failing receiver has not accepted a message that it still needs. Any hub can tell."""
        with self._lock:
            return {
                name: delivery.error
                for page in self._pages.values()
                for name, delivery in page.deliveries.items()
                if delivery.error and name in self._told[page.id]
                if not page.ending or _lacks(page, name, self._told[page.id][name])
            }

    def owed(self, receiver: str) -> list[Page]:
        """Return the pages whose current state the receiver has not accepted yet."""
        messages = (self._message(page, receiver, told) for page, told in self._addressed_to(receiver))
        return [page for page in messages if page]

    def firing(self, receiver: str, now: float) -> list[Page]:
        """Return the open pages whose trigger the receiver has accepted."""
        triggered = [page for page, told in self._addressed_to(receiver) if told is PageEvent.TRIGGER]
        return [page for page in triggered if page.is_firing(now) and not page.state_of(receiver).silenced]

    def _message(self, page: Page, receiver: str, told: PageEvent | None) -> Page | None:
        """Return the page in the form in which a receiver must be sent it next, or None if it is owed nothing."""
        state, lacks = page.state_of(receiver), _lacks(page, receiver, told)
        if page.ending:
            return page if lacks else None
        if state.owed is PageEvent.RESOLVE:
            return replace(page, ending=PageResolution(page.updated_at, PageOutcome.UNKNOWN, _WITHDRAWN))
        if lacks and page.id in self._current and not state.silenced:
            return page
        return replace(page, acknowledging=True) if state.owed and page.may_have_reached(receiver) else None

    def _settle(self, sent: Page, receiver: str) -> bool:
        """If `sent` was an acknowledgement or a withdrawal, record that it was accepted, and return True."""
        page = self._pages[sent.id]
        state = page.state_of(receiver)
        is_withdrawal = sent.event is state.owed is PageEvent.RESOLVE and not page.ending
        if not (sent.acknowledging or is_withdrawal):
            return False
        owed = None if state.owed is sent.event else state.owed
        self.put(page.with_state(receiver, replace(state, owed=owed, withdrawn=state.withdrawn + is_withdrawal)))
        self._record(page.id, replace(page.deliveries[receiver], error=""))
        return True

    def _addressed_to(self, receiver: str) -> list[tuple[Page, PageEvent | None]]:
        """Return the receiver's pages, each with the last event that it accepted. Only the leader has any to send."""
        with self._lock:
            pages = [(self._pages[key], told[receiver]) for key, told in self._told.items() if receiver in told]
        return pages if self._leading() else []

    def _delivery(self, page: Page, receiver: str) -> PageDelivery | None:
        return self._pages[page.id].deliveries.get(receiver) if page.id in self._pages else None

    def _record(self, page_id: str, delivery: PageDelivery) -> None:
        page = self._pages[page_id]
        self.put(replace(page, deliveries=page.deliveries | {delivery.receiver: delivery}))

    def _state(self, page_id: str) -> tuple[Page, Told] | None:
        return (self._pages[page_id], dict(self._told[page_id])) if page_id in self._pages else None

    def _save(self) -> None:
        with self._lock:
            states = {page_id: self._state(page_id) for page_id in self._unsaved}
        try:
            with self._database.writing(durable=True) as connection:
                for page_id, state in states.items():
                    if state:
                        stored_pages.save(connection, *state)
                    else:
                        stored_pages.delete(connection, page_id)
        except StoreError as error:
            if not self._failing:
                logger.error("%s Pages still go out, but a restart may repeat them.", error)
            self._failing = True
        else:
            with self._lock:
                self._unsaved -= {page_id for page_id, state in states.items() if self._state(page_id) == state}
            self._failing = False


def _is_trigger(page: Page) -> bool:
    return page.event is PageEvent.TRIGGER


def _lacks(page: Page, receiver: str, told: PageEvent | None) -> bool:
    """Whether a receiver that last accepted `told` needs another message about the page."""
    delivery = page.deliveries.get(receiver)
    return told is not page.event and not (page.ending and told is None and delivery and delivery.never_arrived)
