"""Pauses and resumes the autopilot. The audit log's latest entry about it is the only record, so the two agree."""

from collections.abc import Callable

from stormwatch.hub.store import audit
from stormwatch.hub.store.database import Database
from stormwatch.hub.switches.switch import AUTOPILOT

_PAUSED, _RESUMED = "autopilot_paused", "autopilot_resumed"


class AutopilotPause:
    """Whether the autopilot is paused, on all the hubs that share a database."""

    def __init__(self, database: Database, clock: Callable[[], float]) -> None:
        self._database = database
        self._clock = clock
        self.entry: audit.AuditEntry | None = None  # The entry that paused it, or None if it is not paused.
        self.reload()

    def reload(self) -> None:
        with self._database.reading() as connection:
            entry = audit.last_of(connection, AUTOPILOT, (_PAUSED, _RESUMED))
        self.entry = entry if entry and entry.action == _PAUSED else None

    def set(self, paused: bool, actor: str, reason: str) -> None:
        """Pause or resume. Asking for what is already so changes nothing."""
        action = _PAUSED if paused else _RESUMED
        with self._database.writing(durable=True, lock=AUTOPILOT) as connection:
            last = audit.last_of(connection, AUTOPILOT, (_PAUSED, _RESUMED))
            if action != (last.action if last else _RESUMED):
                audit.append(connection, audit.AuditEntry(self._clock(), actor, action, AUTOPILOT, reason, {}))
                self._database.announce(connection)
        self.reload()
