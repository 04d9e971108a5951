"""Checks single sign-on: that the identity provider answers, offers what the hub needs, and knows the hub."""

from collections.abc import Mapping
from typing import Any

import anyio

from stormwatch.cli.checks.result import Check, CheckResult
from stormwatch.hub.auth.oidc.config import GOOGLE, OidcConfig, is_safe_address
from stormwatch.hub.auth.oidc.errors import SignInError
from stormwatch.hub.auth.oidc.provider import IdentityProvider

_oidc = Check("oidc")


def check_oidc(config: OidcConfig, public_url: str) -> list[CheckResult]:
    return anyio.run(_check, config, public_url)


async def _check(config: OidcConfig, public_url: str) -> list[CheckResult]:
    provider = IdentityProvider(config, public_url)
    try:
        metadata = await provider.metadata()
        knows_client = await provider.knows_client()
    except SignInError as error:
        remedy = "Check [oidc], and run doctor where the hub runs. For a private CA, set SSL_CERT_FILE."
        return [_oidc.failed(str(error), remedy)]
    register = f"The client must have the redirect URI {provider.redirect_uri}, which doctor cannot check."
    if knows_client:
        results = [_oidc.ok(f"The provider at {config.issuer} answers, and accepts the hub as its client.", register)]
    elif knows_client is None:
        text = f"The provider at {config.issuer} answers, but did not say whether it accepts the hub as its client."
        results = [_oidc.warning(text, f"Sign in once to try it. {register}")]
    else:
        text = f"The provider does not accept the client {config.client_id!r} with this secret."
        results = [_oidc.failed(text, "Copy client_id and client_secret from the provider again.")]
    if not is_safe_address(public_url):
        results.append(_oidc.warning("public_url is http://, so sessions can be read on the network.", "Use HTTPS."))
    return results + _missing_features(config, metadata)


def _missing_features(config: OidcConfig, metadata: Mapping[str, Any]) -> list[CheckResult]:
    def lacks(key: str, value: str) -> bool:
        """A provider need not list what it supports, so only a list without the value counts."""
        return isinstance(listed := metadata.get(key), list) and value not in listed

    results = []
    if lacks("response_types_supported", "code"):
        results.append(_oidc.failed("The provider does not offer the authorization code flow.", "Turn it on there."))
    if not (isinstance(metadata["jwks"], dict) and metadata["jwks"].get("keys")):
        results.append(_oidc.failed("The provider publishes no signing keys.", "Have it sign ID tokens with RS256."))
    if lacks("code_challenge_methods_supported", "S256"):
        results.append(_oidc.warning("The provider does not offer PKCE with S256.", "Turn it on there."))
    if config.uses_emails and lacks("claims_supported", "email_verified"):
        text = (
            "The provider does not list the claim email_verified, which rules with emails need. It may still send it."
        )
        remedy = "Sign in once to try it. If you are refused, use groups, or in Microsoft Entra add the claim xms_edov."
        results.append(_oidc.warning(text, remedy))
    if config.groups and config.groups_claim == "groups" and config.issuer == GOOGLE:
        results.append(_oidc.failed("Google gives no groups, so no rule with groups can apply.", "Use emails."))
    return results
