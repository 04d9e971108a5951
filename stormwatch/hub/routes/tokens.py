"""Lets operators list, create and revoke tokens."""

import msgspec
from fastapi import APIRouter
from fastapi.responses import JSONResponse

from stormwatch.core.access_scope import AccessScope
from stormwatch.core.policy import ANY
from stormwatch.detect.report import Document, iso_time
from stormwatch.hub.auth.roles import Role, Token
from stormwatch.hub.errors import BadRequestError
from stormwatch.hub.hub import Hub
from stormwatch.hub.routes.body import SmallBody, parse
from stormwatch.hub.routes.callers import Operator
from stormwatch.hub.routes.common import TheHub

router = APIRouter(prefix="/api/v1/tokens")


class _NewTokenBody(msgspec.Struct, forbid_unknown_fields=True):
    """A request to create a token. Without `seconds`, it lasts until it is revoked."""

    name: str
    role: Role
    environments: tuple[str, ...] = (ANY,)
    services: tuple[str, ...] = (ANY,)
    seconds: float | None = None


@router.get("")
def list_tokens(hub: TheHub) -> JSONResponse:
    uses = hub.token_store.last_uses()
    return JSONResponse([_report(hub, token, uses.get(token.id)) for token in hub.token_store.tokens()])


@router.post("")
def create(hub: TheHub, actor: Operator, body: SmallBody) -> JSONResponse:
    asked = parse(body, _NewTokenBody)
    try:
        scope = AccessScope(asked.environments, asked.services)
    except ValueError as error:
        raise BadRequestError(f"This scope cannot be used: {error}.") from error
    token, secret = hub.token_store.create(asked.name, asked.role, actor, scope, asked.seconds)
    return JSONResponse(_report(hub, token, None) | {"token": secret}, 201)


@router.delete("/{name}")
def revoke(hub: TheHub, actor: Operator, name: str, confirm: bool = False) -> JSONResponse:
    """Revoke a token. The last operator's token is revoked only with `confirm`."""
    uses = hub.token_store.last_uses()
    token = hub.token_store.revoke(name, actor, even_if_last=confirm)
    return JSONResponse(_report(hub, token, uses.get(token.id)))


def _report(hub: Hub, token: Token, last_used_at: float | None) -> Document:
    return {
        "name": token.name,
        "role": token.role.value,
        "environments": token.scope.environments,
        "services": token.scope.services,
        "created_at": iso_time(token.created_at),
        "expires_at": token.expires_at and iso_time(token.expires_at),
        "expired": token.has_expired(hub.clock()),
        "last_used_at": last_used_at and iso_time(last_used_at),
    }
