"""Stores silences and acknowledgements."""

from collections.abc import Iterable

import msgspec
from sqlalchemy import Connection, select

from stormwatch.core.storms import StormAcknowledgement
from stormwatch.hub.silences.silence import Silence
from stormwatch.hub.store import schema
from stormwatch.hub.store.database import put

_SILENCES = select(schema.silences.c.document).order_by(schema.silences.c.ends_at.desc(), schema.silences.c.id)


def save(connection: Connection, silence: Silence) -> None:
    row = {"id": silence.id, "ends_at": silence.ends_at, "document": msgspec.to_builtins(silence)}
    put(connection, schema.silences, [row])


def by_id(connection: Connection, silence_id: str) -> Silence | None:
    if not silence_id.isprintable():  # The id may come from a URL, and PostgreSQL fails on a NUL character.
        return None
    document = connection.scalar(_SILENCES.where(schema.silences.c.id == silence_id))
    return None if document is None else msgspec.convert(document, Silence)


def ending_after(connection: Connection, time: float, limit: int | None = None) -> list[Silence]:
    """The silences that end after `time`, with the last to end first."""
    query = _SILENCES.where(schema.silences.c.ends_at > time).limit(limit)
    return msgspec.convert(connection.scalars(query).all(), list[Silence])


def save_acknowledgement(
    connection: Connection, storm_ids: Iterable[str], acknowledgement: StormAcknowledgement
) -> None:
    row = {"at": acknowledgement.at, "document": msgspec.to_builtins(acknowledgement)}
    put(connection, schema.acknowledgements, [{"id": storm_id, **row} for storm_id in storm_ids])


def acknowledgements_since(connection: Connection, time: float) -> dict[str, StormAcknowledgement]:
    """The latest acknowledgement of each storm, by the storm's id, oldest first."""
    table = schema.acknowledgements
    rows = connection.execute(select(table).where(table.c.at >= time).order_by(table.c.at))
    return {row.id: msgspec.convert(row.document, StormAcknowledgement) for row in rows}
