"""The format in which a sender delivers its counts to the hub."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from stormwatch.core.access_scope import AccessScope
from stormwatch.core.counts import Row
from stormwatch.core.keys import Process, Service
from stormwatch.core.policy import MAX_SWITCHES, Level, Mode
from stormwatch.core.tables import count_rows, read_name, read_number, read_table, tables_of
from stormwatch.core.version import __version__

FORMAT = 1
COUNTS_PATH = "/api/v1/counts"
POLICY_PATH = "/api/v1/policy"
TOKEN_HEADER = "Stormwatch-Token"  # It carries the token when a login for a proxy takes up `Authorization`.
ENFORCER_HEADER = "Stormwatch-Enforcer"  # A request for the policy carries its Sender here, as JSON.
MAX_SHORTFALLS = 20  # Shortfalls travel in that header, so there must be few.
MAX_DELIVERY_ROWS = 200_000  # A row takes far more memory than its few bytes.
_MAX_ID_LENGTH = 32


class Shortfall(NamedTuple):
    """What a gateway does with some switches, where it cannot do exactly as they say."""

    text: str  # It is shown after the gateway's name, as in "nginx cuts all its own retries".
    enforces: bool = True  # This is false if the gateway does nothing at all for these switches.
    switches: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Sender:
    """A process that talks to the hub, as it describes itself: an agent, a proxy, a tailer or a gateway's driver."""

    id: str  # Each process has a new id, even after a fork.
    kind: str = "agent"
    host: str = ""
    version: str = ""
    environment: str = ""
    site: str = ""
    service: str = ""
    mode: str = Mode.OBSERVE.value
    highest_level: str = Level.SHED.value  # The strictest level that it will apply, whatever the hub asks.
    unguarded: str = ""  # Libraries in the app that could not be patched, with commas between them.
    gateway: str = ""  # The kind of gateway that it drives, such as "nginx".
    trouble: str = ""  # Why it cannot apply the policy to that gateway now or, for a tailer, read its log.
    shortfalls: tuple[Shortfall, ...] = ()
    instance: str = ""  # With `host` and `pid`, this lets the hub recognise the same process's exported spans.
    pid: str = ""
    sees_spans: bool = True  # This is False for an agent that has found no tracer provider to join.
    addresses: str = ""  # For a proxy, each `host:port` by which its app reaches it, with spaces between them.
    scope: AccessScope | None = None  # The scope of its token, if that has one. Only the hub sets this.

    @classmethod
    def new(cls, kind: str, host: str, owner: Service, **details: Any) -> "Sender":
        """A sender with a new id, which runs this version of stormwatch."""
        return cls(os.urandom(8).hex(), kind, host, __version__, *owner, **details)

    @property
    def owner(self) -> Service:
        return Service(self.environment, self.site, self.service)

    @property
    def process(self) -> Process:
        return Process(self.owner, self.instance, self.host, self.pid, self.scope.partition if self.scope else 0)

    def to_document(self) -> dict[str, Any]:
        """The sender as JSON, without the fields that have their default values."""
        return {part.name: value for part in fields(self) if (value := getattr(self, part.name)) != part.default}

    @classmethod
    def from_document(cls, document: Any) -> "Sender":
        return cls(**{name: read(document[name]) for name, read in _SENDER_READERS.items() if name in document})


class Batch(NamedTuple):
    """Rows that are sent together. The hub uses the sequence number to ignore a batch that it already has."""

    sequence: int
    rows: list[Row]


class LineTotals(NamedTuple):
    """A tailer's totals of lines, and how much of its totals a hub has already acknowledged.

    A hub that is new to the tailer counts only the difference.
    """

    read: int = 0
    skipped: int = 0
    acknowledged_read: int = 0
    acknowledged_skipped: int = 0
    acknowledged_dropped_rows: int = 0


class Delivery(NamedTuple):
    """One request from a sender to the hub, with the batches that the hub has not acknowledged yet."""

    sender: Sender
    clock: float  # The sender's time as it sent this. A batch may have waited, so its own times would not do.
    dropped_rows: int  # How many rows the sender has dropped since it started.
    batches: list[Batch]
    lines: LineTotals | None = None
    last: bool = False  # The sender is about to exit.
    layers: str = ""  # The sender's retry layers, as `encode_layers` writes them. Most deliveries leave them out.


def encode_batch(sequence: int, rows: Iterable[Row]) -> bytes:
    """Encode rows once. A batch never changes after it is numbered, so sending it twice is safe."""
    return _compact({"sequence": sequence, "tables": tables_of(rows)})


def encode_delivery(
    sender: Sender,
    clock: float,
    dropped_rows: int,
    batches: Sequence[bytes],
    lines: LineTotals | None = None,
    *,
    last: bool = False,
    layers: str = "",
) -> bytes:
    head = {"format": FORMAT, "sender": sender.to_document(), "clock": round(clock, 3)}
    optional = {"dropped_rows": dropped_rows, "lines": lines and lines._asdict(), "last": last}
    head |= {name: value for name, value in optional.items() if value}
    with_layers = b',"layers":%s' % layers.encode() if layers else b""
    return b'%s%s,"batches":[%s]}' % (_compact(head)[:-1], with_layers, b",".join(batches))


def decode_delivery(body: bytes) -> Delivery:
    """Read a delivery, or raise a ValueError that names the cause. Unknown keys and sums are ignored."""
    try:
        document = json.loads(body)
        if document["format"] != FORMAT:
            raise ValueError(f"counts format {document['format']!r:.20} is not known; this hub reads format {FORMAT}")
        return Delivery(
            Sender.from_document(document["sender"]),
            read_number(document["clock"]),
            int(read_number(document.get("dropped_rows", 0))),
            _batches(document["batches"]),
            _lines(document["lines"]) if "lines" in document else None,
            document.get("last") is True,
            layers=_layers(document["layers"]) if "layers" in document else "",
        )
    except KeyError as error:
        raise ValueError(f"the counts lack the key {error}") from error
    except (AttributeError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"the counts are not in the expected shape: {error}") from error


def _compact(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


def _batches(batches: Any) -> list[Batch]:
    if sum(count_rows(table) for batch in batches for table in batch["tables"]) > MAX_DELIVERY_ROWS:
        raise ValueError(f"a delivery holds at most {MAX_DELIVERY_ROWS:,} rows")
    return [
        Batch(int(read_number(batch["sequence"])), [row for table in batch["tables"] for row in read_table(table)])
        for batch in batches
    ]


def _layers(entries: Any) -> str:
    from stormwatch.core import retry_layers  # Importing it any earlier would slow the start of every app.

    return retry_layers.encode_layers(retry_layers.read_layers(entries))


def _lines(document: Any) -> LineTotals:
    return LineTotals(*(int(read_number(document.get(name, 0))) for name in LineTotals._fields))


def _shortfalls(value: Any) -> tuple[Shortfall, ...]:
    return tuple(
        Shortfall(
            read_name(text), enforces is True, tuple(read_name(each)[:_MAX_ID_LENGTH] for each in ids[:MAX_SWITCHES])
        )
        for text, enforces, ids in value[:MAX_SHORTFALLS]
    )


_SENDER_READERS: dict[str, Any] = {part.name: read_name for part in fields(Sender)} | {
    "shortfalls": _shortfalls,
    "sees_spans": bool,
    "scope": lambda _: None,
}
