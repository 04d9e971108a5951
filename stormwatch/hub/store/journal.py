"""Stores the journal of recent counts, and the sequence number of the last batch taken from each sender.

Each entry of the journal holds the compressed rows of one commit. A hub reads the journal after a restart, and hubs
that share a database read it to see each other's counts.
"""

import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import msgspec
from sqlalchemy import Connection, func, select

from stormwatch.core.counts import CounterSet, Row, Source
from stormwatch.core.keys import Edge, Fanout, Route, SeriesKey
from stormwatch.core.semantics.quotas import QuotaReading
from stormwatch.detect.traffic.series import HORIZON
from stormwatch.hub.store import schema
from stormwatch.hub.store.database import put

LOCK = "journal"
"""A writer holds this lock while it appends, so entries appear in the order of their ids and no reader skips one."""

_KEEP_SECONDS = HORIZON + 300  # This is enough for a restarted detector. Charts use the timeline table instead.
_KEEP_SENDERS_SECONDS = 7 * 86_400
ENTRIES_AT_ONCE = 200
_SOURCES = {source.value: source for source in Source}
_columns = schema.journal.c


class _StoredRow(msgspec.Struct, array_like=True, gc=False):
    """A row as the journal holds it. Older entries end before `quotas` or `spread`."""

    second: int
    source: str
    names: tuple[Any, ...]
    sums: dict[str, Any]
    examples: list[str]
    quotas: tuple[QuotaReading, ...] = ()
    spread: tuple[int, ...] = ()


_decoder = msgspec.msgpack.Decoder(list[_StoredRow])


def append(connection: Connection, packed: bytes, size: int, now: float) -> None:
    """Add one entry. `packed` comes from `pack`, and `size` is the number of rows in it."""
    connection.execute(schema.journal.insert(), {"at": now, "size": size, "rows": packed})


def pack(rows: Sequence[Row]) -> bytes:
    plain = [
        (second, source, key, each.sums, each.examples, each.quotas, each.spread) for second, source, key, each in rows
    ]
    return zlib.compress(msgspec.msgpack.encode(plain), 1)


def entries_after(connection: Connection, entry_id: int) -> list[tuple[int, bytes]]:
    query = (
        select(_columns.id, _columns.rows).where(_columns.id > entry_id).order_by(_columns.id).limit(ENTRIES_AT_ONCE)
    )
    return [(row.id, row.rows) for row in connection.execute(query)]


def last_entry(connection: Connection) -> int:
    return connection.scalar(select(func.max(_columns.id))) or 0


def unpack(packed: bytes) -> Iterator[Row]:
    stored = _decoder.decode(zlib.decompress(packed))
    for second, source, names, sums, examples, quotas, spread in map(msgspec.structs.astuple, stored):
        key = _series_key((tuple(names[0]), names[1]) if len(names) == len(Fanout._fields) else names)
        yield Row(second, _SOURCES[source], key, CounterSet(sums, examples, quotas, spread))


def id_before_last_rows(connection: Connection, most_rows: int) -> int:
    """The id of the entry after which the journal holds at most `most_rows` rows."""
    newer = select(_columns.id, func.sum(_columns.size).over(order_by=_columns.id.desc()).label("rows")).subquery()
    return connection.scalar(select(func.max(newer.c.id)).where(newer.c.rows > most_rows)) or 0


def sequences_of(connection: Connection, sender_ids: Collection[str]) -> dict[str, int]:
    query = select(schema.senders.c.id, schema.senders.c.sequence).where(schema.senders.c.id.in_(sender_ids))
    return {row.id: row.sequence for row in connection.execute(query)}


def set_sequences(connection: Connection, sequences: Mapping[str, int], now: float) -> None:
    rows = [{"id": sender_id, "sequence": sequence, "seen_at": now} for sender_id, sequence in sequences.items()]
    put(connection, schema.senders, rows)


def expire(connection: Connection, now: float) -> None:
    # Entries dated in the future were written before the clock was set back, so they are deleted too.
    connection.execute(schema.journal.delete().where(~_columns.at.between(now - _KEEP_SECONDS, now + 60)))
    connection.execute(schema.senders.delete().where(schema.senders.c.seen_at < now - _KEEP_SENDERS_SECONDS))


@lru_cache(maxsize=100_000)
def _series_key(names: tuple[Any, ...]) -> SeriesKey:
    """Rebuild a key from its stored names. The three kinds of key are told apart by their lengths."""
    if len(names) == len(Fanout._fields):
        return Fanout(Edge(*names[0]), names[1])
    return Edge(*names) if len(names) == len(Edge._fields) else Route(*names)
