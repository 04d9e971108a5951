"""Stores API tokens, and the browser sessions that were opened with them. Only hashes of the secrets are stored."""

import hashlib
import itertools
import logging
import re
import secrets
import threading
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import Connection, select

from stormwatch.hub.auth.roles import Role, Token
from stormwatch.hub.errors import BadRequestError, ConflictError, NotFoundError
from stormwatch.hub.store import audit, schema
from stormwatch.hub.store.atomic_file import atomic_file
from stormwatch.hub.store.database import Database
from stormwatch.hub.switches.switch import AUTOPILOT

logger = logging.getLogger("stormwatch.hub")

SESSION_SECONDS = 30 * 86_400
MAX_SESSIONS = 1000  # The limit is for each token. Past it, the oldest session is signed out.
FROM_ENVIRONMENT = "STORMWATCH_OPERATOR_TOKEN"
_NAME = re.compile(r"(?=.{1,64}$)\w(?: ?[\w.@+-])*")
_RESERVED_NAMES = ("stormwatch", AUTOPILOT, FROM_ENVIRONMENT)  # The audit log uses these names for other actors.


class TokenStore:
    """The tokens and sessions in the database, with a copy in memory.

    Lookups read only the copy, so they are safe to make on the event loop.
    """

    def __init__(self, database: Database, clock: Callable[[], float], operator_token: str = "") -> None:
        self._database = database
        self._clock = clock
        self._lock = threading.Lock()
        self._tokens: dict[str, Token] = {}
        self._sessions: dict[str, tuple[str, float]] = {}  # Maps a cookie's hash to its token's id and its expiry.
        token = Token(_hashed(operator_token), FROM_ENVIRONMENT, Role.OPERATOR, clock())
        self._from_environment = [token] if operator_token else []
        self.reload()

    def reload(self) -> None:
        with self._lock, self._database.reading() as connection:
            self._read(connection)

    def tokens(self) -> list[Token]:
        return sorted(self._tokens.values(), key=lambda token: token.created_at)

    def by_secret(self, secret: str) -> Token | None:
        return self._tokens.get(_hashed(secret))

    def by_session(self, cookie: str) -> Token | None:
        token_id, expires_at = self._sessions.get(_hashed(cookie), ("", 0))
        return self._tokens.get(token_id) if self._clock() < expires_at else None

    def was_revoked(self, cookie: str) -> bool:
        """Whether this session was opened with a token that has since been revoked."""
        session = self._sessions.get(_hashed(cookie))
        return session is not None and session[0] not in self._tokens

    def make_first_token(self, path: Path) -> None:
        """Create an operator token and write it to `path`, unless that file already belongs to this database.

        Someone who has lost every token can therefore delete the file and restart the hub. Hubs that share a database
        often start with empty data folders, so they create a token only if the database has no operator token.
        """
        if path.exists():
            with self._database.reading() as connection:
                if audit.latest(connection, 1):
                    return
            logger.warning(
                "The database is new, so the token in %s is from an earlier one and is being replaced.", path
            )
        with self._changing() as connection:
            stored = [token for token in self._tokens.values() if token not in self._from_environment]
            if self._database.shared and any(token.role is Role.OPERATOR for token in stored):
                return
            names = itertools.chain(["operator"], (f"operator-{number}" for number in itertools.count(2)))
            name = next(name for name in names if not self._named(name))
            _, secret = self._insert(connection, name, Role.OPERATOR, "stormwatch")
        with atomic_file(path, replace=True) as draft:
            draft.write_text(secret + "\n")

    def create(self, name: str, role: Role, actor: str) -> tuple[Token, str]:
        """Create a token, and return it with its secret."""
        if not _NAME.fullmatch(name):
            raise BadRequestError(
                "A token's name must be 1 to 64 letters, digits or ._@+-, with single spaces only between words."
            )
        if _as_read(name) in map(_as_read, _RESERVED_NAMES):
            raise BadRequestError(f"The audit log uses the name {name!r} for the hub itself. Choose another name.")
        with self._changing() as connection:
            if taken := next((each.name for each in self.tokens() if _as_read(each.name) == _as_read(name)), None):
                raise ConflictError(f"There is already a token called {taken!r}. Revoke it, or choose another name.")
            return self._insert(connection, name, role, actor)

    def revoke(self, name: str, actor: str, *, even_if_last: bool = False) -> Token:
        """Delete a token. Its sessions stop working too, since each one is looked up through its token."""
        with self._changing() as connection:
            token = self._named(name)
            if token is None:
                raise NotFoundError(f"There is no token called {name[:64]!r}. See `stormwatch token list`.")
            if name == FROM_ENVIRONMENT:
                raise ConflictError(f"To revoke that token, restart the hub without {FROM_ENVIRONMENT}.")
            if not even_if_last and [each for each in self.tokens() if each.role is Role.OPERATOR] == [token]:
                raise ConflictError(
                    f"{name!r} is the last operator's token, so it was not revoked. Without it nobody can change a "
                    "switch or create a token. Create another operator's token first, or confirm it (--yes)."
                )
            connection.execute(schema.tokens.delete().where(schema.tokens.c.id == token.id))
            entry = audit.AuditEntry(self._clock(), actor, "token_revoked", name, "", {"role": token.role})
            audit.append(connection, entry)
        return token

    def open_session(self, token: Token) -> str:
        """Start a browser session for this token, and return the value for its cookie."""
        cookie, now = secrets.token_urlsafe(32), self._clock()
        session = {"id": _hashed(cookie), "token_id": token.id, "expires_at": now + SESSION_SECONDS}
        with self._changing() as connection:
            own = sorted((until, key) for key, (owner, until) in self._sessions.items() if owner == token.id)
            surplus = schema.sessions.c.id.in_([key for _, key in own[: 1 - MAX_SESSIONS]])
            connection.execute(schema.sessions.delete().where(surplus | (schema.sessions.c.expires_at < now)))
            connection.execute(schema.sessions.insert().values(session))
        return cookie

    def close_session(self, cookie: str) -> None:
        if _hashed(cookie) in self._sessions:
            with self._changing() as connection:
                connection.execute(schema.sessions.delete().where(schema.sessions.c.id == _hashed(cookie)))

    @contextmanager
    def _changing(self) -> Iterator[Connection]:
        """A transaction that starts from what is stored, and tells the other hubs to reload when it commits."""
        with self._lock, self._database.writing(durable=True, lock="tokens") as connection:
            self._read(connection)
            yield connection
            self._database.announce(connection)
        self.reload()

    def _read(self, connection: Connection) -> None:
        rows = connection.execute(select(schema.tokens))
        tokens = [Token(row.id, row.name, Role(row.role), row.created_at) for row in rows]
        self._tokens = {token.id: token for token in (*tokens, *self._from_environment)}
        self._sessions = {row.id: (row.token_id, row.expires_at) for row in connection.execute(select(schema.sessions))}

    def _insert(self, connection: Connection, name: str, role: Role, actor: str) -> tuple[Token, str]:
        secret = f"sw_{secrets.token_urlsafe(32)}"
        token = Token(_hashed(secret), name, role, self._clock())
        connection.execute(schema.tokens.insert().values(token._asdict() | {"role": role.value}))
        audit.append(connection, audit.AuditEntry(token.created_at, actor, "token_created", name, "", {"role": role}))
        return token, secret

    def _named(self, name: str) -> Token | None:
        return next((token for token in self._tokens.values() if token.name == name), None)


def _as_read(name: str) -> str:
    """A name without the differences of case, spacing and letter form that a reader of the audit log would miss."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _hashed(secret: str) -> str:
    """Hash a secret for storage. Secrets are long and random, so a slow password hash would add no safety."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
