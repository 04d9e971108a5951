"""Signs a browser in by exchanging a token for a session cookie. These routes are open to everyone."""

from contextlib import suppress
from urllib.parse import unquote, urlencode, urljoin

import anyio
import msgspec
from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse

from stormwatch.hub.auth.roles import Permission
from stormwatch.hub.auth.tokens import SESSION_SECONDS
from stormwatch.hub.hub import Hub
from stormwatch.hub.routes.body import SmallBody, parse
from stormwatch.hub.routes.callers import COOKIE, known_token, require_own_page, token_secret, why_signed_out
from stormwatch.hub.routes.common import TheHub, page, root_of
from stormwatch.hub.store.database import StoreError

_LONGEST_DESTINATION = 2000  # It must fit in a cookie.

router = APIRouter(include_in_schema=False)


class _SignInBody(msgspec.Struct):
    """What the sign-in form sends."""

    token: str


@router.get("/sign-in")
def form(request: Request, hub: TheHub) -> HTMLResponse:
    return sign_in_page(request, hub, why_signed_out(request, hub), request.query_params.get("next", ""))


def sign_in_page(
    request: Request, hub: Hub, problem: str, destination: str, status: int = 200, *, wrong_account: bool = False
) -> HTMLResponse:
    """The form, which leads on to `destination` after the sign-in."""
    oidc, single_sign_on = hub.settings.config.oidc, ""
    if oidc:  # The sign-in must begin where the provider will end it, or the browser would withhold its cookie.
        asked = {"next": own_address(hub, destination) or ""} | ({"again": "true"} if wrong_account else {})
        single_sign_on = f"{hub.settings.url}/oidc/start?{urlencode(asked)}"
    values = {"signed_out": problem, "destination": destination, "single_sign_on": single_sign_on}
    return page(request, "sign_in.html", values | {"wrong_account": wrong_account}, status)


def own_address(hub: Hub, asked: str) -> str | None:
    """The full address for `asked`, or None unless every browser will take it for one under the hub's own."""
    root = hub.settings.url + "/"
    try:
        address = urljoin(root, asked)
    except ValueError:
        return None
    path = unquote(address.partition("?")[0])
    is_plain = asked.isascii() and asked.isprintable() and "\\" not in path and ".." not in path.split("/")
    return address if is_plain and address.startswith(root) and len(address) <= _LONGEST_DESTINATION else None


async def redirect_to_form(request: Request) -> RedirectResponse:
    """Send the browser to the sign-in form, which afterwards returns it to the page that it asked for."""
    asked = b"." + request.scope["raw_path"] + b"?" + request.scope["query_string"]
    # A load balancer can bring the browser here before this hub has heard of the session that another just opened.
    cookie, store = request.cookies.get(COOKIE), request.app.state.hub.token_store
    if cookie and token_secret(request) is None:
        with suppress(StoreError):
            if await anyio.to_thread.run_sync(store.find_session, cookie):
                return RedirectResponse(root_of(request) + asked[1:].removesuffix(b"?").decode("latin-1"), 303)
    return RedirectResponse(f"{root_of(request)}/sign-in?{urlencode({'next': asked.removesuffix(b'?')})}", 303)


@router.post("/sign-in")
def sign_in(request: Request, hub: TheHub, body: SmallBody) -> JSONResponse:
    require_own_page(request)
    token = known_token(hub, parse(body, _SignInBody).token)
    if Permission.READ not in token.permissions:
        raise HTTPException(403, "This is an agent's token. Sign in with a viewer's or an operator's.")
    response = JSONResponse({"name": token.name, "role": token.role.value})
    secure = request.url.scheme == "https" or hub.settings.config.public_url.startswith("https:")
    # SameSite is Lax, so that someone who follows the link in a page arrives signed in. The cookie has no path, so the
    # browser limits it to the prefix under which a proxy serves the hub.
    cookie = hub.token_store.open_session(token)
    response.set_cookie(COOKIE, cookie, SESSION_SECONDS, path=None, secure=secure, httponly=True, samesite="lax")
    return response


@router.post("/sign-out")
def sign_out(request: Request, hub: TheHub) -> JSONResponse:
    require_own_page(request)
    hub.token_store.close_session(request.cookies.get(COOKIE, ""))
    response = JSONResponse({})
    response.set_cookie(COOKIE, "", 0, path=None, httponly=True)
    return response
