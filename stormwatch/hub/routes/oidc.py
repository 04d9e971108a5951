"""Signs a browser in through the identity provider. These routes are open to everyone.

The browser keeps each sign-in's random values in a cookie until the provider sends it back. So any hub can finish a
sign-in that another began, and beginning one stores nothing.
"""

import base64
import logging
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import anyio
import msgspec
from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import RedirectResponse

from stormwatch.hub.auth.oidc.config import OidcConfig
from stormwatch.hub.auth.oidc.errors import NoAccessError, SignInError
from stormwatch.hub.auth.oidc.people import groups_in, groups_sentence, identity_of, person_of, why_no_access
from stormwatch.hub.hub import Hub
from stormwatch.hub.routes.callers import COOKIE
from stormwatch.hub.routes.common import TheHub
from stormwatch.hub.routes.sign_in import own_address, sign_in_page

if TYPE_CHECKING:
    from stormwatch.hub.auth.oidc.provider import IdentityProvider

logger = logging.getLogger("stormwatch.hub")

_PENDING_COOKIE = "stormwatch_sign_in_"  # The state follows, so that each tab of a browser can have a sign-in.
_PENDING_SECONDS = 1800
_MOST_PENDING = 3
# A cookie outlasts its session by this long, so that a tab that is still open can be told why it was signed out.
_COOKIE_GRACE = 3600
_NO_STORE = {"Cache-Control": "no-store", "Referrer-Policy": "no-referrer"}
_ELSEWHERE = "This link would have sent you on to an address outside the hub, so it was refused."
_Text = Annotated[str, msgspec.Meta(min_length=1)]

router = APIRouter(prefix="/oidc", include_in_schema=False)


class _PendingSignIn(msgspec.Struct, array_like=True):
    """A sign-in that is waiting for the provider. It is not signed: it proves only which browser began the sign-in."""

    nonce: _Text
    code_verifier: _Text
    destination: str


def identity_provider(hub: Hub) -> "IdentityProvider | None":
    config = hub.settings.config
    if config.oidc is None:
        return None
    from stormwatch.hub.auth.oidc.provider import IdentityProvider  # Authlib is slow to import.

    return IdentityProvider(config.oidc, config.public_url)


@router.get("/start")
async def start(
    request: Request, hub: TheHub, asked: Annotated[str, Query(alias="next")] = "", again: bool = False
) -> Response:
    provider, _ = _set_up(request, hub)
    destination = own_address(hub, asked)
    try:
        if destination is None:
            raise SignInError(_ELSEWHERE)
        address, challenge = await provider.begin(ask_again=again)
    except SignInError as error:
        return _failure(request, hub, error, destination)
    response = RedirectResponse(address, 303, _NO_STORE)
    for name in [name for name in request.cookies if name.startswith(_PENDING_COOKIE)][: 1 - _MOST_PENDING]:
        _set_cookie(response, hub, name, "", 0, router.prefix)
    pending = msgspec.json.encode(_PendingSignIn(challenge.nonce, challenge.code_verifier, destination))
    value = base64.urlsafe_b64encode(pending).decode().rstrip("=")
    _set_cookie(response, hub, _PENDING_COOKIE + challenge.state, value, _PENDING_SECONDS, router.prefix)
    return response


@router.get("/callback")
async def callback(request: Request, hub: TheHub, state: str = "", code: str = "", error: str = "") -> Response:
    provider, config = _set_up(request, hub)
    try:
        value = base64.urlsafe_b64decode(request.cookies.get(_PENDING_COOKIE + state, "") + "==")
        pending = msgspec.json.decode(value, type=_PendingSignIn)
    except ValueError:
        refusal = SignInError("This sign-in was not begun in this browser, or it took too long. Try again.")
        return _failure(request, hub, refusal, None)
    destination = own_address(hub, pending.destination)
    try:
        if destination is None:
            raise SignInError(_ELSEWHERE)
        if error or not code:
            why = request.query_params.get("error_description") or error or "it gave no code"
            raise SignInError(f"The identity provider did not sign you in: {why[:300].rstrip('.')}.")
        claims = await provider.finish(code, pending.nonce, pending.code_verifier)
        identity = identity_of(claims, config)
        if person_of(identity, config) is None:
            raise NoAccessError(why_no_access(claims, config))
        if config.groups and groups_in(claims, config.groups_claim) is None:
            logger.warning("No rule with groups applies to %s. %s", identity.name, groups_sentence(claims, config))
    except SignInError as refusal:
        response = _failure(request, hub, refusal, destination)
    else:
        seconds = config.session_hours * 3600
        cookie = await anyio.to_thread.run_sync(hub.token_store.open_session, identity, seconds)
        response = RedirectResponse(destination, 303, _NO_STORE)
        _set_cookie(response, hub, COOKIE, cookie, round(seconds) + _COOKIE_GRACE)
    _set_cookie(response, hub, _PENDING_COOKIE + state, "", 0, router.prefix)
    return response


def _set_up(request: Request, hub: Hub) -> tuple["IdentityProvider", OidcConfig]:
    if hub.settings.config.oidc is None:
        raise HTTPException(404, "This hub has no single sign-on. Sign in with a token.")
    return request.app.state.identity_provider, hub.settings.config.oidc


def _failure(request: Request, hub: Hub, error: SignInError, destination: str | None) -> Response:
    """The sign-in form again, so that the person can try once more or use a token."""
    logger.warning("A single sign-on failed: %r", str(error))
    return sign_in_page(
        request, hub, str(error), destination or "", error.status, wrong_account=isinstance(error, NoAccessError)
    )


def _set_cookie(response: Response, hub: Hub, name: str, value: str, seconds: int, under: str = "") -> None:
    # SameSite is Lax, because the browser comes back from the provider's site.
    public = urlsplit(hub.settings.config.public_url)
    path, secure = public.path.rstrip("/") + under or "/", public.scheme == "https"
    if name.isascii() and name.replace("_", "").isalnum():  # The name may be one that the browser made up.
        response.set_cookie(name, value, seconds, path=path, secure=secure, httponly=True, samesite="lax")
