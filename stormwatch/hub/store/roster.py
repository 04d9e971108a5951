"""Stores the services that have reported, so that one which has stopped is still missed after a restart."""

import json
from collections.abc import Iterable

import msgspec
from sqlalchemy import Connection, bindparam, select

from stormwatch.core.access_scope import AccessScope
from stormwatch.core.keys import Service
from stormwatch.hub.store import schema
from stormwatch.hub.store.database import put


class RosterEntry(msgspec.Struct, frozen=True):
    """A service that has reported. These fields are stored by name, so give a new one a default and rename none."""

    service: Service
    heard_at: float
    # These three describe the sender that last delivered its counts.
    kind: str
    host: str
    sender_owner: Service
    resumed_at: float = 0  # When its latest pause ended.
    pauses: tuple[float, ...] = ()  # The lengths of the latest silences after which it came back.
    sender_scope: AccessScope | None = None  # The scope of that sender's token.


def load(connection: Connection) -> list[RosterEntry]:
    return [msgspec.convert(each, RosterEntry) for each in connection.scalars(select(schema.roster.c.document))]


def save(connection: Connection, entries: Iterable[RosterEntry]) -> None:
    rows = [{"id": json.dumps(each.service), "document": msgspec.to_builtins(each)} for each in entries]
    put(connection, schema.roster, rows)


def delete(connection: Connection, services: Iterable[Service]) -> None:
    if rows := [{"key": json.dumps(service)} for service in services]:
        connection.execute(schema.roster.delete().where(schema.roster.c.id == bindparam("key")), rows)
