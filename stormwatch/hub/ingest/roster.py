"""Keeps the list of the services that have reported, and finds those that have stopped.

The list holds services and not processes, so a rolling deploy or a scale-down changes nothing in it.
"""

import threading
from collections.abc import Callable, Collection, Iterable

from msgspec.structs import replace

from stormwatch.core.access_scope import AccessScope
from stormwatch.core.keys import Service
from stormwatch.core.storms import DRILL_SITE
from stormwatch.core.wire import Delivery
from stormwatch.hub.ingest.senders import SenderRegistry, SenderStatus
from stormwatch.hub.server.background import BackgroundJob
from stormwatch.hub.server.health import HubHealth
from stormwatch.hub.store import audit, roster
from stormwatch.hub.store.database import Database
from stormwatch.hub.store.roster import RosterEntry

MAX_SERVICES = 5000
STOPPED_AFTER = 60
_REMEMBERED_SECONDS = 7 * 86_400
_SHORTEST_PAUSE = 20
_PAUSES_KEPT = 8
_PAUSE_MARGIN = 3
_STEADY_FACTOR = 10  # Pauses are forgotten once a service has run without one for this many times the longest.
# A stored time may be this old twice over, once for saving and once for loading. That must stay below STOPPED_AFTER.
_SYNC_EVERY = 15
_CHECKED_A_SECOND = 500  # A longer list is compared with the senders less often.
_LONGEST_UNCHECKED = 5


class ServiceRoster:
    """The services whose counts any hub has taken in the last week, each with when it last reported.

    A service reports by sending counts, or through a sender that is connected but has nothing to count.
    """

    def __init__(
        self, database: Database, senders: SenderRegistry, health: HubHealth, clock: Callable[[], float]
    ) -> None:
        self._database = database
        self._senders = senders
        self._health = health
        self._clock = clock
        self._lock = threading.Lock()
        self._storing = threading.Lock()
        self._started_at = self._synced_at = self._checked_at = clock()
        self._entries: dict[Service, RosterEntry] = {}
        self._stored: dict[Service, RosterEntry] = {}
        self.saving = BackgroundJob(self._sync)
        self._load()

    def delivered(self, delivery: Delivery) -> None:
        sender, now = delivery.sender, self._clock()
        services = {row.key.owner for batch in delivery.batches for row in batch.rows}
        with self._lock:
            for service in services:
                if known := self._entries.get(service):
                    known = self._heard(known, now)
                    self._entries[service] = replace(
                        known, kind=sender.kind, host=sender.host, sender_owner=sender.owner, sender_scope=sender.scope
                    )
                elif service.site != DRILL_SITE and len(self._entries) < 2 * MAX_SERVICES:
                    self._entries[service] = RosterEntry(
                        service, now, sender.kind, sender.host, sender.owner, now, sender_scope=sender.scope
                    )

    def tick(self) -> None:
        """Note which idle services still have a sender, and save the list if that is due."""
        now = self._clock()
        if abs(now - self._checked_at) >= min(len(self._entries) // _CHECKED_A_SECOND, _LONGEST_UNCHECKED):
            self._checked_at = now
            self._note_idle_senders()
        with self._lock:
            has_new = not self._entries.keys() <= self._stored.keys()
        if abs(now - self._synced_at) >= (1 if has_new else _SYNC_EVERY):
            self._synced_at = now
            self.saving.run()

    def shift(self, seconds: float) -> None:
        """Move the services' times after the hub's clock was stepped by this many seconds."""
        with self._lock:
            self._started_at += seconds
            self._entries = {
                service: replace(each, heard_at=each.heard_at + seconds, resumed_at=each.resumed_at + seconds)
                for service, each in self._entries.items()
            }

    def stopped(self) -> list[tuple[RosterEntry, bool]]:
        """The services that have stopped reporting, the latest first, each with whether its token was revoked."""
        now, senders = self._clock(), self._senders.all()
        revoked = _latest_by_key(each for each in senders if each.revoked)
        here = _latest_by_key(each for each in senders if each.is_here(now)) if revoked else {}
        with self._lock:
            entries = list(self._entries.values())
        found = []
        for entry in entries:
            keys = _keys_of(entry)
            revoked_at = max(revoked.get(key, 0) for key in keys)
            locked_out = revoked_at >= entry.heard_at - 1 and here.keys().isdisjoint(keys)
            if locked_out or now - entry.heard_at > _longest_silence(entry):
                found.append((entry, locked_out))
        return sorted(found, key=lambda each: (-each[0].heard_at, each[0].service))

    def forget(self, services: Collection[Service], actor: str) -> None:
        """Take services off the list, and record who did. One that reports again is listed again."""
        with self._storing:
            with self._database.writing(lock="roster") as connection:
                roster.delete(connection, services)
                for service in services:
                    detail = {"scope": service._asdict()}
                    entry = audit.AuditEntry(self._clock(), actor, "service_forgotten", service.service, "", detail)
                    audit.append(connection, entry)
            self._load(dropping=services)

    def _note_idle_senders(self) -> None:
        heard = _latest_by_key(self._senders.here())
        with self._lock:
            for service, entry in self._entries.items():
                if (heard_at := max(heard.get(key, 0) for key in _keys_of(entry))) > entry.heard_at:
                    self._entries[service] = self._heard(entry, heard_at)

    def _heard(self, entry: RosterEntry, at: float) -> RosterEntry:
        silence = at - entry.heard_at
        # While the hub was down it could hear nobody, so that silence says nothing of the service's habits.
        if silence >= _SHORTEST_PAUSE and entry.heard_at >= self._started_at:
            return replace(entry, heard_at=at, resumed_at=at, pauses=(*entry.pauses, silence)[-_PAUSES_KEPT:])
        is_steady = at - entry.resumed_at > _STEADY_FACTOR * max(entry.pauses, default=0)
        return replace(entry, heard_at=at, pauses=() if is_steady else entry.pauses)

    def _sync(self) -> None:
        """Save what has changed, and drop the oldest services. Then load what other hubs have heard or forgotten."""
        with self._storing, self._health.storing():
            with self._lock:
                entries = sorted(self._entries.values(), key=lambda each: -each.heard_at)
            oldest = self._clock() - _REMEMBERED_SECONDS
            kept = [each for each in entries[:MAX_SERVICES] if each.heard_at > oldest]
            expired = [each.service for each in entries[len(kept) :]]
            changed = [each for each in kept if each != self._stored.get(each.service)]
            if changed or expired:
                with self._database.writing(lock="roster") as connection:
                    roster.save(connection, changed)
                    roster.delete(connection, expired)
            self._load(dropping=expired)

    def _load(self, dropping: Collection[Service] = ()) -> None:
        with self._database.reading() as connection:
            stored = {each.service: each for each in roster.load(connection)}
        with self._lock:
            for service in {*dropping, *(self._stored.keys() - stored.keys())}:
                self._entries.pop(service, None)
            for service, entry in stored.items():
                if entry.heard_at >= self._entries.get(service, entry).heard_at:
                    self._entries[service] = entry
            self._stored = stored


def _longest_silence(entry: RosterEntry) -> float:
    """How long a service may be silent without having stopped.

    A scheduled job, or a quiet app that only exports spans, is often silent and comes back. Its longest pause is left
    out, because that one may have been an outage.
    """
    return max(STOPPED_AFTER, _PAUSE_MARGIN * max(sorted(entry.pauses)[:-1], default=0))


def _keys_of(entry: RosterEntry) -> tuple[object, object]:
    """The keys of the senders that would deliver this service's counts if it had any."""
    return entry.service, _sender_key(entry.kind, entry.host, entry.sender_owner, entry.sender_scope)


def _sender_key(kind: str, host: str, owner: Service, scope: AccessScope | None) -> object:
    """A key that outlasts a sender's restart. A sender that takes its names from its input is known by its host."""
    return kind, owner, "" if owner.service else host, scope


def _latest_by_key(statuses: Iterable[SenderStatus]) -> dict[object, float]:
    """When a sender was last heard, under each of the keys that `_keys_of` gives."""
    heard: dict[object, float] = {}
    for status in sorted(statuses, key=lambda each: each.heard_at):
        sender = status.sender
        heard[_sender_key(sender.kind, sender.host, sender.owner, sender.scope)] = status.heard_at
        if sender.kind != "gateway":  # A gateway's driver may run on after the log that gives its counts is lost.
            heard[sender.owner] = status.heard_at
    return heard
