"""Stores the audit log of who did what, when and why. The database refuses to change or delete an entry."""

from typing import Any, NamedTuple

from sqlalchemy import Connection, Select, select

from stormwatch.hub.store import schema


class AuditEntry(NamedTuple):
    """One change to a switch, a token or a service. `actor` is the name of the token that made it, or "stormwatch"."""

    at: float
    actor: str
    action: str
    subject: str  # The id of a switch, a silence or a storm, or the name of a token or a service.
    reason: str
    detail: dict[str, Any]


_ALL = select(*(schema.audit.c[name] for name in ("id", *AuditEntry._fields)))


def append(connection: Connection, entry: AuditEntry) -> None:
    connection.execute(schema.audit.insert().values(entry._asdict()))


def latest(
    connection: Connection, limit: int, before_id: int | None = None, skip: int = 0, span: tuple[int, int] | None = None
) -> list[tuple[int, AuditEntry]]:
    """The newest entries first, each with its id. `span` gives the first and last second in which they were made."""
    query = _ALL if before_id is None else _ALL.where(schema.audit.c.id < before_id)
    if span:
        query = query.where(schema.audit.c.at >= span[0], schema.audit.c.at < span[1] + 1)
    return _load(connection, query.order_by(schema.audit.c.id.desc()).offset(skip).limit(limit))


def about(connection: Connection, subjects: list[str], topic: str = "switch") -> list[tuple[int, AuditEntry]]:
    """The entries about these subjects whose action starts with `topic`, oldest first, each with its id."""
    query = _ALL.where(schema.audit.c.subject.in_(subjects), schema.audit.c.action.startswith(topic))
    return _load(connection, query.order_by(schema.audit.c.id))


def last_of(connection: Connection, subject: str, actions: tuple[str, ...]) -> AuditEntry | None:
    """The newest entry about a subject that has one of these actions."""
    query = _ALL.where(schema.audit.c.subject == subject, schema.audit.c.action.in_(actions))
    return next((entry for _, entry in _load(connection, query.order_by(schema.audit.c.id.desc()).limit(1))), None)


def _load(connection: Connection, query: Select[Any]) -> list[tuple[int, AuditEntry]]:
    return [(row.id, AuditEntry._make(row[1:])) for row in connection.execute(query)]
