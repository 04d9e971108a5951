"""Talks to the identity provider through Authlib: the authorization code flow, with PKCE."""

import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import anyio
import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.base_client import MismatchingIssuerError
from authlib.integrations.starlette_client import StarletteIntegration, StarletteOAuth2App
from joserfc.errors import JoseError

from stormwatch.hub.auth.local import is_loopback
from stormwatch.hub.auth.oidc.config import GOOGLE, OidcConfig, is_safe_address
from stormwatch.hub.auth.oidc.errors import ProviderError, SignInError
from stormwatch.hub.auth.oidc.people import email_flag, groups_in, identity_of, person_of
from stormwatch.hub.auth.roles import Role

TIMEOUT = 15
OPTIONAL_TIMEOUT = 3
CALLBACK_PATH = "/oidc/callback"
_AT_ONCE = 20  # Anyone can begin a sign-in, so the hub limits how many connections that opens.
_ENDPOINTS = ("authorization_endpoint", "token_endpoint", "jwks_uri")
_WRONG_CLIENT = ("invalid_client", "unauthorized_client")
# Reading a reply that is not in the expected shape raises one of these.
_DAMAGE = (AttributeError, KeyError, TypeError, ValueError, RecursionError, JoseError, httpx2.InvalidURL)


class Challenge(NamedTuple):
    """The random values that tie the provider's answer to the browser that asked for it."""

    state: str
    nonce: str
    code_verifier: str


class IdentityProvider:
    """The provider that `[oidc]` names.

    Nothing is fetched at the start or kept between sign-ins. So the hub starts while the provider is down, a person is
    told so instead of being sent to it, and a change of its keys takes effect at once.
    """

    def __init__(self, config: OidcConfig, public_url: str) -> None:
        self._config = config
        self.redirect_uri = public_url.rstrip("/") + CALLBACK_PATH
        self._tls = ssl.create_default_context()  # Loading certificates is slow, so it is not done on the event loop.
        self._limiter = anyio.Semaphore(_AT_ONCE)

    async def begin(self, *, ask_again: bool = False) -> tuple[str, Challenge]:
        """Return the address to send the browser to, and what the browser must bring back.

        With `ask_again`, the provider asks who the person is, instead of using the account that they last used.
        """
        async with self._client() as client:
            # Some providers give groups only for this scope, and others refuse a scope that they do not know.
            ask_groups = self._config.groups and "groups" in client.server_metadata.get("scopes_supported", ())
            scopes = ["openid", "email", "profile", *(["groups"] if ask_groups else []), *self._config.extra_scopes]
            asked = {"scope": " ".join(dict.fromkeys(scopes))}
            if ask_again:  # Google lacks the standard `login`, and many others refuse `select_account`.
                asked["prompt"] = "select_account" if self._config.issuer == GOOGLE else "login"
            made = await client.create_authorization_url(self.redirect_uri, **asked)
            return made["url"], Challenge(made["state"], made["nonce"], made["code_verifier"])

    async def finish(self, code: str, nonce: str, code_verifier: str) -> dict[str, Any]:
        """Exchange the provider's code for the person's claims. Raises SignInError unless every check passes."""
        async with self._client() as client:
            token = await self._exchange(client, code, code_verifier)
            issuer: Any = {"iss": {"essential": True, "value": self._config.issuer}}
            claims = await client.parse_id_token(token, nonce, issuer)
            if claims is None:
                raise SignInError("The identity provider gave no ID token, so the hub cannot tell who you are.")
            return await self._completed(client, token, dict(claims))

    async def metadata(self) -> dict[str, Any]:
        """The provider's description of itself, with its signing keys under `jwks`."""
        async with self._client() as client:
            await client.fetch_jwk_set()
            return client.server_metadata

    async def knows_client(self) -> bool | None:
        """Whether the provider accepts the client's id and secret, judged by how it refuses a code that is not real."""
        async with self._client() as client:
            accepted = await self._accepts_client(client)
            if accepted and client.client_secret:
                # A provider that reads the code first gives the same answer for any secret, which proves nothing.
                client.client_secret = "stormwatch-doctor"
                return True if await self._accepts_client(client) is False else None
            return accepted

    async def _accepts_client(self, client: StarletteOAuth2App) -> bool | None:
        try:
            await self._exchange(client, "stormwatch-doctor", "v" * 43)
        except AuthlibBaseError as error:
            if error.error in ("invalid_grant", *_WRONG_CLIENT):
                return error.error == "invalid_grant"
        return None

    async def _exchange(self, client: StarletteOAuth2App, code: str, verifier: str) -> Mapping[str, Any]:
        return await client.fetch_access_token(self.redirect_uri, code=code, code_verifier=verifier)

    async def _completed(
        self, client: StarletteOAuth2App, token: Mapping[str, Any], claims: dict[str, Any]
    ) -> dict[str, Any]:
        """Add what the ID token lacks. A provider may give addresses and groups only at its UserInfo endpoint."""
        config, has_email = self._config, "email" in claims and email_flag(claims) is not None
        lacks_groups = bool(config.groups) and groups_in(claims, config.groups_claim) is None
        if (has_email and not lacks_groups) or "userinfo_endpoint" not in client.server_metadata:
            return claims
        # Authlib checks that the answer is about the same person only if it is given the claims too.
        token, person = {**token, "userinfo": claims}, person_of(identity_of(claims, config), config)
        more: Mapping[str, Any] = {}
        if (lacks_groups or config.uses_emails) and not (person and person.role is Role.OPERATOR):
            more = await client.userinfo(token=token)
        else:  # The ID token is enough, so a UserInfo endpoint that is down or slow must not keep the person out.
            with anyio.move_on_after(OPTIONAL_TIMEOUT), suppress(httpx2.HTTPError, *_DAMAGE):
                more = await client.userinfo(token=token)
        # An address and its flag must come from one source, or an unverified address could borrow another's flag.
        source = claims if has_email or "email" not in more else more
        return {**more, **claims, "email": source.get("email"), "email_verified": email_flag(source)}

    @asynccontextmanager
    async def _client(self) -> AsyncIterator[StarletteOAuth2App]:
        """A client that has the provider's metadata. The block has a deadline, and its errors become SignInError."""
        where = f"The identity provider at {self._config.issuer}"
        try:
            with anyio.fail_after(TIMEOUT):
                async with self._limiter:
                    yield await self._discovered()
        except (TimeoutError, httpx2.TimeoutException) as error:
            raise ProviderError(f"{where} did not answer within {TIMEOUT} s.") from error
        except httpx2.HTTPStatusError as error:
            status, path = error.response.status_code, error.request.url.path
            raise ProviderError(f"{where} answered {path} with the status {status}.") from error
        except httpx2.HTTPError as error:
            raise ProviderError(f"{where} cannot be reached: {str(error).rstrip('.') or 'no answer'}.") from error
        except MismatchingIssuerError as error:
            named = str(error.description).partition(" of the server")[0].removeprefix("The issuer ")[:300]
            raise ProviderError(f"{where} calls itself {named}. oidc.issuer must be exactly that.") from error
        except AuthlibBaseError as error:
            if error.error in _WRONG_CLIENT:
                raise ProviderError(
                    f"{where} does not accept the hub's client id and secret. The secret may have expired. "
                    f"Sign in with a token, and tell {self._config.contact}."
                ) from error
            raise SignInError(f"The sign-in was refused: {str(error)[:300].rstrip('.: ')}.") from error
        except _DAMAGE as error:
            raise ProviderError(f"{where} gave an answer that is not OpenID Connect.") from error

    async def _discovered(self) -> StarletteOAuth2App:
        config = self._config
        try:
            secret = config.client_secret and await anyio.to_thread.run_sync(getattr, config.client_secret, "value")
        except ValueError as error:
            raise ProviderError(f"The hub's oidc.client_secret {error}.") from error
        client = StarletteOAuth2App(
            StarletteIntegration("oidc"),
            client_id=config.client_id,
            client_secret=secret,
            server_metadata_url=config.issuer.rstrip("/") + "/.well-known/openid-configuration",
            issuer=config.issuer,
            client_kwargs={
                "code_challenge_method": "S256",
                "verify": self._tls,
                "timeout": TIMEOUT,
                "trust_env": not is_loopback(urlsplit(config.issuer).hostname or ""),
            },
        )
        metadata = await client.load_server_metadata()
        for name in (*_ENDPOINTS, *metadata.keys() & {"userinfo_endpoint"}):
            if not is_safe_address(metadata.get(name, "")):
                raise ProviderError(
                    f"The identity provider at {config.issuer} gives no https:// address as its {name}."
                )
        methods = metadata.get("token_endpoint_auth_methods_supported", ())
        if secret and "client_secret_post" in methods and "client_secret_basic" not in methods:
            client.client_kwargs["token_endpoint_auth_method"] = "client_secret_post"
        return client
