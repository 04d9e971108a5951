"""Signs a browser in by exchanging a token for a session cookie. These routes are open to everyone."""

from urllib.parse import urlencode

import msgspec
from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse

from stormwatch.hub.auth.roles import Permission
from stormwatch.hub.auth.tokens import SESSION_SECONDS
from stormwatch.hub.routes.body import SmallBody, parse
from stormwatch.hub.routes.callers import COOKIE, known_token, require_own_page, why_signed_out
from stormwatch.hub.routes.common import TheHub, page, root_of

router = APIRouter(include_in_schema=False)


class _SignInBody(msgspec.Struct):
    """What the sign-in form sends."""

    token: str


@router.get("/sign-in")
def form(request: Request, hub: TheHub) -> HTMLResponse:
    return page(request, "sign_in.html", {"signed_out": why_signed_out(request, hub)})


def redirect_to_form(request: Request) -> RedirectResponse:
    """Send the browser to the sign-in form, which afterwards returns it to the page that it asked for."""
    asked = b"." + request.scope["raw_path"] + b"?" + request.scope["query_string"]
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
