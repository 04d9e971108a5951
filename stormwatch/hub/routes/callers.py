"""Identifies who sent a request, and checks that they are allowed to make it."""

from collections.abc import Awaitable, Callable
from typing import Annotated, NamedTuple

from fastapi import Depends, HTTPException, Request

from stormwatch.core.access_scope import UNLIMITED, AccessScope
from stormwatch.core.wire import TOKEN_HEADER
from stormwatch.detect.report import iso_time
from stormwatch.hub.auth.local import is_loopback
from stormwatch.hub.auth.oidc.people import Person
from stormwatch.hub.auth.operators import OperatorRights
from stormwatch.hub.auth.reporting import ReportingLimit
from stormwatch.hub.auth.roles import Permission, Token
from stormwatch.hub.hub import Hub

COOKIE = "stormwatch_session"
# Another site cannot make a browser send this header, so it proves that a request came from the hub's own UI.
PAGE_HEADER = "X-Stormwatch-Page"

# A header whose name starts with one of these shows that the request came through a proxy.
_PROXY_HEADERS = ("forwarded", "x-forwarded-", "x-real-ip", "x-envoy-", "via", "cf-connecting-ip", "true-client-ip")
# For error messages: the action that each permission allows, and the token to use for it.
_WORDING = {
    Permission.SEND: ("send counts", "an agent's token"),
    Permission.READ: ("read this", "a viewer's token to read, or an operator's token to change a switch"),
    Permission.OPERATE: ("do this", "an operator's token"),
    Permission.MANAGE: ("do this", "an operator's token that has no scope"),
}


class ApiCaller(NamedTuple):
    """Who sent a request, and what they may do."""

    name: str | None  # The name of the caller's token or of the person, or None if the caller has neither.
    permissions: Permission
    scopes: tuple[AccessScope, ...] = (UNLIMITED,)  # The services that the caller may act on, or report for.
    is_person: bool = False  # The caller signed in through the identity provider.
    expires_at: float | None = None  # When the caller's token expires.
    signed_out: str = ""  # If the caller is a browser whose sign-in has ended, a sentence that says why.


def identify(request: Request) -> ApiCaller:
    """Identify the caller by a token, or else by a session cookie. A local caller with neither may send and read."""
    hub: Hub = request.app.state.hub
    if (secret := token_secret(request)) is not None:
        return _caller(known_token(hub, secret))
    if (cookie := request.cookies.get(COOKIE)) and (signed_in := hub.token_store.by_session(cookie)):
        if request.method not in ("GET", "HEAD"):
            require_own_page(request)
        return _caller(signed_in)
    permissions = Permission.SEND | Permission.READ if _is_local(request, hub) else Permission(0)
    return ApiCaller(None, permissions, signed_out=why_signed_out(request, hub))


def why_signed_out(request: Request, hub: Hub) -> str:
    """A sentence for a browser whose sign-in has ended without its asking, or "" for any other caller."""
    cookie = request.cookies.get(COOKIE)
    if not cookie or hub.token_store.by_session(cookie):
        return ""
    why = hub.token_store.why_ended(cookie)
    return f"You were signed out, because {why}. If you have tried to change a switch since, that change was not made."


def known_token(hub: Hub, secret: str) -> Token:
    """The token that has this secret. If there is none, the request is refused with a 401."""
    if token := hub.token_store.by_secret(secret.strip()):
        return token
    if (token := hub.token_store.expired(secret.strip())) and token.expires_at:
        when = iso_time(token.expires_at)
        raise _unauthorized(f"The token {token.name!r} expired at {when}. Ask for a new one. Nothing was changed.")
    raise _unauthorized("The hub does not know this token. It may have been revoked. Nothing was changed.")


def require_own_page(request: Request) -> None:
    """Refuse a request that another site may have made the user's browser send."""
    if PAGE_HEADER not in request.headers:
        raise HTTPException(403, "This request did not come from the hub's own page.")


def needs(permissions: Permission) -> Callable[[Request], Awaitable[ApiCaller]]:
    """A FastAPI dependency that admits a caller who has any of these permissions."""

    async def allowed(request: Request) -> ApiCaller:
        return require(identify(request), permissions)

    return allowed


def require(caller: ApiCaller, permissions: Permission) -> ApiCaller:
    """Return the caller if they have any of these permissions, and otherwise refuse the request."""
    if caller.permissions & permissions:
        return caller
    action, token = _WORDING[next(iter(permissions))]
    if caller.signed_out:
        raise _unauthorized(caller.signed_out)
    if caller.name is None:
        raise _unauthorized(f"This needs {token}: set STORMWATCH_TOKEN, or send `Authorization: Bearer TOKEN`.")
    if caller.is_person:
        raise HTTPException(403, f"{caller.name} may not {action}. It needs {token}.")
    raise HTTPException(403, f"The token {caller.name!r} may not {action}. Use {token}.")


def rights_of(hub: Hub, caller: ApiCaller) -> OperatorRights:
    return OperatorRights(hub, caller.name or "", caller.scopes if Permission.OPERATE in caller.permissions else ())


def reporting_limit(hub: Hub, caller: ApiCaller) -> ReportingLimit | None:
    """The limit on what this caller may send, or None if it may report for every service."""
    [scope] = caller.scopes  # Only a person has several, and a person may not send.
    return None if scope.is_unlimited else ReportingLimit(caller.name or "", scope, hub.health)


async def _operator(request: Request) -> str:
    return require(identify(request), Permission.MANAGE).name or ""


async def _scoped_operator(request: Request) -> OperatorRights:
    return rights_of(request.app.state.hub, require(identify(request), Permission.OPERATE))


Operator = Annotated[str, Depends(_operator)]
"""The name of an operator who has no scope. Use it for a route that concerns every team."""

ScopedOperator = Annotated[OperatorRights, Depends(_scoped_operator)]
"""Any operator. The route must call `require` with the services that it acts on."""

Reader = Annotated[ApiCaller, Depends(needs(Permission.READ))]


def _caller(holder: Token | Person) -> ApiCaller:
    if isinstance(holder, Person):
        return ApiCaller(holder.name, holder.permissions, holder.scopes, is_person=True)
    return ApiCaller(holder.name, holder.permissions, holder.scopes, expires_at=holder.expires_at)


def token_secret(request: Request) -> str | None:
    """The token in the request. A client sends it in TOKEN_HEADER if `Authorization` holds its login for a proxy."""
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    return request.headers.get(TOKEN_HEADER) or (secret if scheme.lower() == "bearer" else None)


def _is_local(request: Request, hub: Hub) -> bool:
    """Whether the request certainly comes from this machine.

    A connection from loopback is not proof, because a reverse proxy or DNS rebinding lets strangers arrive that way.
    """
    if not is_loopback(hub.settings.host) or hub.settings.config.public_url:
        return False
    if any(name.startswith(_PROXY_HEADERS) for name in request.headers):
        return False
    host = request.headers.get("host", "").lower()
    name, _, port = host.rpartition(":")
    return is_loopback((name if port.isdecimal() else host).strip("[]"))


def _unauthorized(message: str) -> HTTPException:
    return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
