"""Adds and ends silences, and records acknowledgements. Each change is saved with its audit entry."""

import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace

from sqlalchemy import Connection

from stormwatch.core.policy import Scope
from stormwatch.core.storms import Storm, StormAcknowledgement, StormSilence
from stormwatch.hub.auth.fair_share import has_fair_share
from stormwatch.hub.errors import BadRequestError, ConflictError, NotFoundError
from stormwatch.hub.silences.silence import Silence, SilenceState, scope_of
from stormwatch.hub.state.monitor import Monitor
from stormwatch.hub.store import audit, silences
from stormwatch.hub.store.database import Database

MAX_SECONDS = 30 * 86_400
MAX_SILENCES = 500
_DOUBLE_CLICK_SECONDS = 10
_ACKNOWLEDGEMENTS_LOADED = 86_400  # An older one is already in its storm's own record.


class SilenceManager:
    """Owns the silences and the acknowledgements, and copies them to the open storms.

    Other code reads them from `Storm.silence` and `Storm.acknowledgement`. A silence starts and ends by the clock
    alone, so it does so on time on every hub, even while the database is down.
    """

    def __init__(self, database: Database, monitor: Monitor, clock: Callable[[], float]) -> None:
        self._database = database
        self._monitor = monitor
        self._clock = clock
        self._lock = threading.Lock()
        # These are replaced rather than changed, so readers need no lock.
        self._silences: list[Silence] = []  # The last to end comes first.
        self._by_storm: dict[str, StormAcknowledgement] = {}
        self._by_incident: dict[str, StormAcknowledgement] = {}
        monitor.annotate = self._annotate
        self.reload()

    def reload(self) -> None:
        with self._lock, self._database.reading() as connection:
            self._publish(*self._read(connection))

    def not_ended(self) -> list[Silence]:
        now = self._clock()
        return [silence for silence in self._silences if silence.state(now) is not SilenceState.ENDED]

    def silence_of(self, scope: Scope) -> Silence | None:
        """The silence that covers all of a scope now. If there are several, this is the last to end."""
        now = self._clock()
        active = (silence for silence in self._silences if silence.state(now) is SilenceState.ACTIVE)
        return next((silence for silence in active if silence.covers(scope)), None)

    def get(self, silence_id: str) -> Silence:
        with self._database.reading() as connection:
            return _stored(connection, silence_id)

    def add(
        self, scope: Scope, starts_at: float | None, seconds: float, actor: str, reason: str, *, is_scoped: bool = False
    ) -> Silence:
        """Add a silence. A request that is repeated at once gets the same one, so that ending it is enough."""
        if not reason:
            raise BadRequestError("A silence needs a reason, which goes in the audit log.")
        if not 1 <= seconds <= MAX_SECONDS:
            raise BadRequestError("A silence lasts from 1 second to 30 days.")
        with self._changing() as connection:
            now = self._clock()
            start = starts_at or now
            silence = Silence(_new_id(connection), scope, reason, actor, now, start, start + seconds)
            others = [other for other in silences.ending_after(connection, now) if not other.ended_by]
            if same := next((other for other in others if _repeats(silence, other)), None):
                return same
            if len(others) >= MAX_SILENCES:
                raise ConflictError(f"There are {MAX_SILENCES} silences, which is the limit. End one first.")
            if is_scoped and has_fair_share(actor, actors := [other.actor for other in others], MAX_SILENCES):
                raise ConflictError(
                    f"{actor} has {actors.count(actor)} silences. "
                    "The remaining places are kept for other teams, so end one first."
                )
            return self._save(connection, silence, actor, "silence_added", reason)

    def end(self, silence_id: str, actor: str, reason: str) -> Silence:
        """End a silence now, or cancel one that has not begun. One that has ended stays as it is."""
        with self._changing() as connection:
            silence, now = _stored(connection, silence_id), self._clock()
            if silence.state(now) is SilenceState.ENDED:
                return silence
            return self._save(connection, replace(silence, ends_at=now, ended_by=actor), actor, "silence_ended", reason)

    def acknowledge(self, storms: Sequence[Storm], actor: str, note: str, *, whole_incident: bool) -> None:
        """Record that `actor` has these storms, which are of one incident. This replaces any earlier word on them."""
        first = storms[0]
        with self._changing() as connection:
            acknowledgement = StormAcknowledgement(
                actor, self._clock(), note, first.incident_id if whole_incident else ""
            )
            silences.save_acknowledgement(connection, [storm.id for storm in storms], acknowledgement)
            detail = {"scope": asdict(scope_of(first)), "incident_id": first.incident_id}
            entry = audit.AuditEntry(acknowledgement.at, actor, "storm_acknowledged", first.id, note, detail)
            audit.append(connection, entry)

    def _annotate(self, storm: Storm) -> None:
        silence = self.silence_of(scope_of(storm)) if self._silences else None
        storm.silence = StormSilence(silence.id, silence.actor, silence.reason, silence.ends_at) if silence else None
        storm.was_silenced |= silence is not None
        known = self._by_storm.get(storm.id), self._by_incident.get(storm.incident_id), storm.acknowledgement
        storm.acknowledgement = max(filter(None, known), key=lambda each: each.at, default=None)

    def _save(self, connection: Connection, silence: Silence, actor: str, action: str, reason: str) -> Silence:
        detail = {"scope": asdict(silence.scope), "starts_at": silence.starts_at, "ends_at": silence.ends_at}
        silences.save(connection, silence)
        audit.append(connection, audit.AuditEntry(self._clock(), actor, action, silence.id, reason, detail))
        return silence

    @contextmanager
    def _changing(self) -> Iterator[Connection]:
        """A transaction that excludes all other hubs. What it changes takes effect only once it has committed."""
        with self._lock:
            with self._database.writing(durable=True, lock="silences") as connection:
                yield connection
                self._database.announce(connection)
                stored = self._read(connection)
            self._publish(*stored)

    def _read(self, connection: Connection) -> tuple[list[Silence], dict[str, StormAcknowledgement]]:
        now = self._clock()
        acknowledgements = silences.acknowledgements_since(connection, now - _ACKNOWLEDGEMENTS_LOADED)
        return silences.ending_after(connection, now), acknowledgements

    def _publish(self, stored: list[Silence], acknowledgements: dict[str, StormAcknowledgement]) -> None:
        self._silences, self._by_storm = stored, acknowledgements
        self._by_incident = {each.incident_id: each for each in acknowledgements.values()}
        self._monitor.annotate_open_storms()


def _stored(connection: Connection, silence_id: str) -> Silence:
    if silence := silences.by_id(connection, silence_id):
        return silence
    raise NotFoundError(f"There is no silence {silence_id[:40]!r}. See `stormwatch silence list`.")


def _repeats(silence: Silence, other: Silence) -> bool:
    apart = max(abs(silence.starts_at - other.starts_at), abs(silence.ends_at - other.ends_at))
    is_alike = (silence.scope, silence.actor, silence.reason) == (other.scope, other.actor, other.reason)
    return is_alike and apart < min(_DOUBLE_CLICK_SECONDS, (silence.ends_at - silence.starts_at) / 10)


def _new_id(connection: Connection) -> str:
    while silences.by_id(connection, silence_id := secrets.token_hex(4)):
        pass
    return silence_id
