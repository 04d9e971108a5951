"""Defines the current tables. Every change here needs a migration, and a test checks that the two agree."""

from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, Index, Integer, LargeBinary, MetaData, Table, Text

metadata = MetaData()
_SERIAL = BigInteger().with_variant(Integer, "sqlite")  # SQLite numbers rows automatically only in an INTEGER column.

journal = Table(
    "journal",
    metadata,
    Column("id", _SERIAL, primary_key=True),
    Column("at", Double, nullable=False, index=True),
    Column("size", Integer, nullable=False),  # The number of rows of counts in the entry.
    Column("rows", LargeBinary, nullable=False),  # Compressed MessagePack.
)

timeline = Table(
    "timeline",
    metadata,
    Column("id", _SERIAL, primary_key=True),
    Column("subject", Text, nullable=False),
    Column("minute", BigInteger, nullable=False, index=True),
    Column("kept", Boolean, nullable=False),  # The minute is near a storm, so it never expires.
    Column("sums", LargeBinary, nullable=False),  # Compressed JSON.
    Index("ix_timeline_subject", "subject", "minute"),
)

senders = Table(
    "senders",
    metadata,
    Column("id", Text, primary_key=True),
    Column("sequence", BigInteger, nullable=False),
    Column("seen_at", Double, nullable=False),
)

roster = Table(
    "roster",
    metadata,
    Column("id", Text, primary_key=True),  # The service's environment, site and name, as a JSON list.
    Column("document", JSON, nullable=False),
)

storms = Table(
    "storms",
    metadata,
    Column("id", Text, primary_key=True),
    Column("started_at", BigInteger, nullable=False, index=True),
    Column("ended_at", BigInteger, index=True),
    Column("document", JSON, nullable=False),
)

baselines = Table(
    "baselines",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),  # There is one row.
    Column("records", LargeBinary, nullable=False),  # Compressed JSON.
)

switches = Table(
    "switches",
    metadata,
    Column("id", Text, primary_key=True),
    Column("created_at", Double, nullable=False, index=True),
    Column("ended_at", Double, index=True),
    Column("document", JSON, nullable=False),
)

silences = Table(
    "silences",
    metadata,
    Column("id", Text, primary_key=True),
    Column("ends_at", Double, nullable=False, index=True),
    Column("document", JSON, nullable=False),
)

acknowledgements = Table(
    "acknowledgements",
    metadata,
    Column("id", Text, primary_key=True),  # The id of the storm that was acknowledged.
    Column("at", Double, nullable=False, index=True),
    Column("document", JSON, nullable=False),
)

audit = Table(
    "audit",
    metadata,
    Column("id", _SERIAL, primary_key=True),
    Column("at", Double, nullable=False),
    Column("actor", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("subject", Text, nullable=False, index=True),
    Column("reason", Text, nullable=False),
    Column("detail", JSON, nullable=False),
)

tokens = Table(
    "tokens",
    metadata,
    Column("id", Text, primary_key=True),  # The token's SHA-256.
    Column("name", Text, nullable=False, unique=True),
    Column("role", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("scope", JSON),  # Null allows every service.
    Column("expires_at", Double),
    Column("last_used_at", Double),
)

sessions = Table(
    "sessions",
    metadata,
    Column("id", Text, primary_key=True),  # The cookie's SHA-256.
    Column("token_id", Text, nullable=False),  # It is empty in the session of a person.
    Column("expires_at", Double, nullable=False),
    Column("person", JSON),  # What the identity provider said of someone who signed in through it.
)

pages = Table(
    "pages",
    metadata,
    Column("id", Text, primary_key=True),
    Column("document", JSON, nullable=False),
)

outbox = Table(
    "outbox",
    metadata,
    Column("page_id", Text, primary_key=True),
    Column("receiver", Text, primary_key=True),  # Only the name is stored, never the receiver's address or key.
    Column("told", Text),  # The last event that the receiver accepted.
)

lease = Table(
    "lease",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),  # There is one row.
    Column("holder", Text, nullable=False),
    Column("expires_at", Double, nullable=False),
)

hubs = Table(
    "hubs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("seen_at", Double, nullable=False),
    Column("senders", LargeBinary, nullable=False),
)
