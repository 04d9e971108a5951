"""Stores API tokens, and the sessions of browsers that have signed in. Only hashes of the secrets are stored."""

import hashlib
import itertools
import logging
import re
import secrets
import threading
import unicodedata
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec
from sqlalchemy import Connection, select

from stormwatch.core.access_scope import UNLIMITED, AccessScope
from stormwatch.core.switch_phrases import duration
from stormwatch.hub.auth.oidc.config import OidcConfig, fold_email
from stormwatch.hub.auth.oidc.people import Identity, Person, person_of
from stormwatch.hub.auth.roles import Permission, Role, Token
from stormwatch.hub.errors import BadRequestError, ConflictError, NotFoundError
from stormwatch.hub.store import audit, schema
from stormwatch.hub.store.atomic_file import atomic_file
from stormwatch.hub.store.database import Database
from stormwatch.hub.switches.switch import AUTOPILOT

logger = logging.getLogger("stormwatch.hub")

SESSION_SECONDS = 30 * 86_400
MAX_SESSIONS = 1000  # The limit is for each token or person. Past it, the oldest session is signed out.
FROM_ENVIRONMENT = "STORMWATCH_OPERATOR_TOKEN"
_NAME = re.compile(r"(?=.{1,64}$)\w(?: ?[\w.@+-])*")
_RESERVED_NAMES = ("stormwatch", AUTOPILOT, FROM_ENVIRONMENT)  # The audit log uses these names for other actors.
_LONGEST_LIFE = 3650 * 86_400


class _Session(NamedTuple):
    """A browser's sign-in, made either with a token or through the identity provider."""

    token_id: str
    expires_at: float
    identity: Identity | None = None

    @property
    def owner(self) -> tuple[str, str]:
        return self.token_id, self.identity.subject if self.identity else ""


class TokenStore:
    """The tokens and sessions in the database, with a copy in memory.

    Lookups read only the copy, so they are safe to make on the event loop.
    """

    def __init__(
        self, database: Database, clock: Callable[[], float], operator_token: str = "", oidc: OidcConfig | None = None
    ) -> None:
        self._oidc = oidc
        self._database = database
        self._clock = clock
        self._lock = threading.Lock()
        self._tokens: dict[str, Token] = {}
        self._sessions: dict[str, _Session] = {}  # The key is the hash of the cookie.
        self._used_at: dict[str, float] = {}  # When this hub last accepted each token, by its id.
        self._saved_uses: dict[str, float] = {}
        token = Token(_hashed(operator_token), FROM_ENVIRONMENT, Role.OPERATOR, clock())
        self._from_environment = [token] if operator_token else []
        self.reload()

    def reload(self) -> None:
        with self._lock, self._database.reading() as connection:
            self._read(connection)

    def tokens(self) -> list[Token]:
        return sorted(self._tokens.values(), key=lambda token: token.created_at)

    def valid_tokens(self) -> list[Token]:
        return [token for token in self.tokens() if not token.has_expired(self._clock())]

    def by_secret(self, secret: str) -> Token | None:
        """The token that has this secret, unless it has expired. This counts as a use of it."""
        return self._use(_hashed(secret))

    def expired(self, secret: str) -> Token | None:
        """The token that has this secret, if it has expired."""
        token = self._tokens.get(_hashed(secret))
        return token if token and token.has_expired(self._clock()) else None

    def by_session(self, cookie: str) -> Token | Person | None:
        session = self._sessions.get(_hashed(cookie))
        holder = session and self._holder(session)
        return self._use(holder.id) if isinstance(holder, Token) else holder

    def find_session(self, cookie: str) -> Token | Person | None:
        """Like `by_session`, but it also looks in the database, for a session that another hub has just opened."""
        if self._database.shared and (key := _hashed(cookie)) not in self._sessions:
            with self._database.reading() as connection:
                is_stored = connection.scalar(select(schema.sessions.c.id).where(schema.sessions.c.id == key))
            if is_stored:
                self.reload()
        return self.by_session(cookie)

    def open_sessions(self) -> list[tuple[Token | Person, float]]:
        """The holder and the expiry of each session that is valid, in order of name."""
        found = [(holder, each.expires_at) for each in self._sessions.values() if (holder := self._holder(each))]
        return sorted(found, key=lambda each: (each[0].name, each[1]))

    def why_ended(self, cookie: str) -> str:
        """Why a session that is not valid has ended, as a clause for its holder."""
        if (session := self._sessions.get(_hashed(cookie))) and session.token_id:
            if (token := self._tokens.get(session.token_id)) is None:
                return "your token was revoked"
            if token.has_expired(self._clock()):
                return "your token expired"
        return "your sign-in expired or was revoked"

    def expiry_warnings(self, senders_use: Callable[[], Container[str]]) -> list[str]:
        """A warning for each token whose coming expiry would cut off senders, or leave nobody to manage the hub."""
        warnings: list[str] = []
        soon = [token for token in self.valid_tokens() if token.expires_soon(self._clock())]
        in_use = senders_use() if soon else ()
        for token in soon:
            opening = f"The token {token.name!r} expires in {duration(token.ends_at - self._clock())}."
            if token.name in in_use:
                harm = "The apps that use it will then stop reporting, and will not hear of new switches."
                warnings.append(f"{opening} {harm} Give them a new token before then.")
            elif self._outlasts_other_managers(token):
                warnings.append(f"{opening} No token will then be able to create another, so create one before then.")
        return warnings

    def last_uses(self) -> dict[str, float]:
        """When each token was last used, by its id. A use on another hub is seen once that hub has saved it."""
        with self._database.reading() as connection:
            stored = {row.id: row.last_used_at for row in connection.execute(select(schema.tokens)) if row.last_used_at}
        return stored | {key: max(at, stored.get(key, 0)) for key, at in self._used_at.copy().items()}

    def save_uses(self) -> None:
        """Store the uses since the last call. Requests only note them in memory, so that they cost no write."""
        uses, column = self._used_at.copy(), schema.tokens.c.last_used_at
        if new := sorted(uses.items() - self._saved_uses.items()):
            with self._database.writing(lock="tokens") as connection:
                for token_id, at in new:
                    is_older = (schema.tokens.c.id == token_id) & (column.is_(None) | (column < at))
                    connection.execute(schema.tokens.update().where(is_older).values(last_used_at=at))
            self._saved_uses = uses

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
            if self._database.shared and any(token not in self._from_environment for token in self._managers()):
                return
            names = itertools.chain(["operator"], (f"operator-{number}" for number in itertools.count(2)))
            name = next(name for name in names if not self._named(name))
            _, secret = self._insert(connection, name, Role.OPERATOR, "stormwatch")
        with atomic_file(path, replace=True) as draft:
            draft.write_text(secret + "\n")

    def create(
        self, name: str, role: Role, actor: str, scope: AccessScope = UNLIMITED, seconds: float | None = None
    ) -> tuple[Token, str]:
        """Create a token that lasts for `seconds`, or else until it is revoked. Return it with its secret."""
        if role is Role.VIEWER and not scope.is_unlimited:
            raise BadRequestError("A viewer reads about every service, so only an agent or an operator takes a scope.")
        if seconds is not None and not 1 <= seconds <= _LONGEST_LIFE:
            raise BadRequestError("A token lasts from 1 second to 3650 days, or until it is revoked.")
        if not _NAME.fullmatch(name):
            raise BadRequestError(
                "A token's name must be 1 to 64 letters, digits or ._@+-, with single spaces only between words."
            )
        if _as_read(name) in map(_as_read, _RESERVED_NAMES):
            raise BadRequestError(f"The audit log uses the name {name!r} for the hub itself. Choose another name.")
        with self._changing() as connection:
            if taken := next((each.name for each in self.tokens() if _as_read(each.name) == _as_read(name)), None):
                raise ConflictError(f"There is already a token called {taken!r}. Revoke it, or choose another name.")
            return self._insert(connection, name, role, actor, scope, seconds)

    def revoke(self, name: str, actor: str, *, even_if_last: bool = False) -> Token:
        """Delete a token. Its sessions stop working too, since each one is looked up through its token."""
        with self._changing() as connection:
            token = self._named(name)
            if token is None:
                raise NotFoundError(f"There is no token called {name[:64]!r}. See `stormwatch token list`.")
            if name == FROM_ENVIRONMENT:
                raise ConflictError(f"To revoke that token, restart the hub without {FROM_ENVIRONMENT}.")
            if not even_if_last and self._outlasts_other_managers(token):
                others = " once the others expire" if len(self._managers()) > 1 else ""
                raise ConflictError(
                    f"{name!r} is the last operator's token with no scope{others}, so it was not revoked. Without it "
                    "no token can change every switch or create a token. Create another first, or confirm it (--yes)."
                )
            connection.execute(schema.tokens.delete().where(schema.tokens.c.id == token.id))
            entry = audit.AuditEntry(self._clock(), actor, "token_revoked", name, "", {"role": token.role})
            audit.append(connection, entry)
        return token

    def open_session(self, holder: Token | Identity, seconds: float = SESSION_SECONDS) -> str:
        """Start a browser session for this token or person, and return the value for its cookie."""
        cookie, now = secrets.token_urlsafe(32), self._clock()
        new = _Session(holder.id, now + seconds) if isinstance(holder, Token) else _Session("", now + seconds, holder)
        session = {"id": _hashed(cookie), "token_id": new.token_id, "expires_at": new.expires_at}
        session["person"] = msgspec.to_builtins(new.identity)
        with self._changing() as connection:
            own = sorted((each.expires_at, key) for key, each in self._sessions.items() if each.owner == new.owner)
            surplus = schema.sessions.c.id.in_([key for _, key in own[: 1 - MAX_SESSIONS]])
            connection.execute(schema.sessions.delete().where(surplus | (schema.sessions.c.expires_at < now)))
            connection.execute(schema.sessions.insert().values(session))
        return cookie

    def close_session(self, cookie: str) -> None:
        if _hashed(cookie) in self._sessions:
            with self._changing() as connection:
                connection.execute(schema.sessions.delete().where(schema.sessions.c.id == _hashed(cookie)))

    def end_sessions(self, name: str | None, actor: str) -> int:
        """End the sessions of whoever has this name or e-mail address, or all with None. Return how many there were."""

        def is_meant(session: _Session) -> bool:
            if session.identity is None:
                return session.token_id in self._tokens and self._tokens[session.token_id].name == name
            # The provider may not have verified the address, but the person who has left must still be signed out.
            shown = session.identity.name
            return name == shown or fold_email(name or "") == fold_email(shown.partition(" (SSO")[0])

        with self._changing() as connection:
            meant = {key: each for key, each in self._sessions.items() if name is None or is_meant(each)}
            valid = sum(self._holder(each) is not None for each in meant.values())
            if name is not None and not meant:
                raise NotFoundError(f"Nobody called {name[:300]!r} is signed in. See `stormwatch session list`.")
            every = schema.sessions.delete()
            connection.execute(every if name is None else every.where(schema.sessions.c.id.in_(meant)))
            entry = audit.AuditEntry(self._clock(), actor, "sessions_ended", name or "everyone", "", {"count": valid})
            audit.append(connection, entry)
        return valid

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
        tokens = [
            Token(
                row.id, _stored_name(row.name), Role(row.role), row.created_at, _stored_scope(row.scope), row.expires_at
            )
            for row in rows
        ]
        self._tokens = {token.id: token for token in (*tokens, *self._from_environment)}
        self._sessions = {
            row.id: _Session(row.token_id, row.expires_at, row.person and msgspec.convert(row.person, Identity))
            for row in connection.execute(select(schema.sessions))
        }

    def _holder(self, session: _Session) -> Token | Person | None:
        """Who a session belongs to, if it is valid. A person's rights follow the config that the hub has now."""
        if self._clock() >= session.expires_at:
            return None
        if session.identity:
            return person_of(session.identity, self._oidc)
        token = self._tokens.get(session.token_id)
        return None if token is None or token.has_expired(self._clock()) else token

    def _insert(
        self,
        connection: Connection,
        name: str,
        role: Role,
        actor: str,
        scope: AccessScope = UNLIMITED,
        seconds: float | None = None,
    ) -> tuple[Token, str]:
        secret, now = f"sw_{secrets.token_urlsafe(32)}", self._clock()
        token = Token(_hashed(secret), name, role, now, scope, None if seconds is None else now + seconds)
        patterns = msgspec.to_builtins(scope)
        connection.execute(schema.tokens.insert().values(token._asdict() | {"role": role.value, "scope": patterns}))
        detail = {"role": role, **patterns} | ({"expires_at": token.expires_at} if token.expires_at else {})
        audit.append(connection, audit.AuditEntry(now, actor, "token_created", name, "", detail))
        return token, secret

    def _use(self, token_id: str) -> Token | None:
        token, now = self._tokens.get(token_id), self._clock()
        if token is None or token.has_expired(now):
            return None
        self._used_at[token_id] = now
        return token

    def _managers(self) -> list[Token]:
        return [token for token in self.valid_tokens() if Permission.MANAGE in token.permissions]

    def _outlasts_other_managers(self, token: Token) -> bool:
        """Whether this token can manage the hub, and every other one that can will expire before it does."""
        managers = self._managers()
        return token in managers and all(each.ends_at < token.ends_at for each in managers if each != token)

    def _named(self, name: str) -> Token | None:
        return next((token for token in self._tokens.values() if token.name == name), None)


def _stored_scope(document: object) -> AccessScope:
    return UNLIMITED if document is None else msgspec.convert(document, AccessScope)


def _stored_name(name: str) -> str:
    """The name of a stored token. An old one may have the autopilot's name, and must not pass for it."""
    return f"{name} (token)" if _as_read(name) == AUTOPILOT else name


def _as_read(name: str) -> str:
    """A name without the differences of case, spacing and letter form that a reader of the audit log would miss."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _hashed(secret: str) -> str:
    """Hash a secret for storage. Secrets are long and random, so a slow password hash would add no safety."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
