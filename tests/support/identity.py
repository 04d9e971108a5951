"""Identity providers on loopback: a real one from PyPI, and one whose answers a test can spoil."""

import base64
import hashlib
import json
import threading
import time
from contextlib import contextmanager
from operator import attrgetter
from unittest.mock import patch
from urllib.parse import parse_qsl, urlsplit

import flask
from joserfc import jwt
from joserfc.jwk import ECKey, KeySet
from werkzeug.serving import make_server

from stormwatch.hub.config.file import Config

CLIENT = {"client_id": "stormwatch", "client_secret": "dummy-client-secret"}
RULES = [
    {"role": "viewer", "emails": ["*@example.com"]},
    {"role": "operator", "groups": ["chat-team"], "services": ["chat"]},
    {"role": "operator", "groups": ["payments-team"], "services": ["payments-*"], "environments": ["prod"]},
    {"role": "operator", "groups": ["platform"], "emails": ["kiosk@example.org"]},
]
ON_CALL = {"email": "on-call@example.com", "email_verified": True, "groups": ["chat-team", "book-club"]}


def oidc_config(issuer, public_url="https://hub.example", **more):
    oidc = {"issuer": issuer, **CLIENT, "access": RULES, "contact": "the platform team"} | more
    return Config.model_validate_json(json.dumps({"public_url": public_url, "oidc": oidc}))


@contextmanager
def _serving(app):
    server = make_server("127.0.0.1", 0, app, threaded=True)
    thread = threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        thread.join()


@contextmanager
def real_provider():
    """The address of PyPI's oidc-provider-mock, which knows one person, `on-call`.

    Its last release for Python 3.11 was written for an older Authlib, so this gives it what Authlib's server side has
    since renamed. The hub uses only the client side.
    """
    import oidc_provider_mock
    from authlib.integrations.flask_oauth2.requests import FlaskOAuth2Request
    from oidc_provider_mock._app import OpenIDCode

    properties = {name: property(attrgetter(f"payload.{name}")) for name in ("redirect_uri", "data")}
    signing = {
        "resolve_client_private_key": lambda self, _: self.get_jwt_config(None)["key"],
        "get_client_claims": lambda self, client: {"iss": self.get_jwt_config(None)["iss"], "aud": [client.id]},
    }
    user = oidc_provider_mock.User(sub="on-call", claims=ON_CALL)
    with (
        patch.multiple(FlaskOAuth2Request, create=True, **properties),
        patch.multiple(OpenIDCode, **signing),
        _serving(oidc_provider_mock.app(require_nonce=True, user_claims=[user])) as url,
    ):
        yield url


class ScriptedProvider:
    """It checks PKCE and the client's secret. A test sets what it answers, and None removes a key."""

    def __init__(self):
        self.key = ECKey.generate_key(auto_kid=True)
        self.url, self._asked = "", {}
        self.reset()
        self.app = flask.Flask(__name__)
        self.app.before_request(lambda: self.before_request())
        self.app.add_url_rule("/.well-known/openid-configuration", view_func=self._describe)
        self.app.add_url_rule("/keys", "keys", lambda: KeySet([self.key]).as_dict(private=False))
        self.app.add_url_rule("/userinfo", "userinfo", lambda: {"sub": "id-1"} | self.userinfo)
        self.app.add_url_rule("/token", view_func=self._issue, methods=["POST"])

    def reset(self):
        self.claims, self.userinfo, self.metadata, self.reply = dict(ON_CALL), {}, {}, {}
        self.sign = lambda claims: jwt.encode({"alg": "ES256", "kid": self.key.kid}, claims, self.key)
        self.before_request = lambda: None

    def approve(self, address):
        """Where the provider would send a browser that came to this address."""
        asked = dict(parse_qsl(urlsplit(address).query))
        self._asked[code := f"code-{asked['state']}"] = asked
        return f"{asked['redirect_uri']}?code={code}&state={asked['state']}"

    def sign_in(self, browser, destination="./history"):
        begun = browser.get("/oidc/start", params={"next": destination}, follow_redirects=False)
        if not begun.is_redirect:
            return begun
        return browser.get(self.approve(begun.headers["location"]), follow_redirects=False)

    def _describe(self):
        paths = {"authorization_endpoint": "authorize", "token_endpoint": "token", "jwks_uri": "keys"}
        addresses = {key: f"{self.url}/{path}" for key, path in (paths | {"userinfo_endpoint": "userinfo"}).items()}
        algorithms = {"id_token_signing_alg_values_supported": ["ES256", "none"]}
        return _present({"issuer": self.url} | addresses | algorithms | self.metadata)

    def _issue(self):
        form, login = flask.request.form, flask.request.authorization
        by_form = self.metadata.get("token_endpoint_auth_methods_supported") == ["client_secret_post"]
        if (form.get("client_secret") if by_form else login and login.password) != CLIENT["client_secret"]:
            return {"error": "invalid_client"}, 401
        asked = self._asked.pop(form["code"], None)
        challenge = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest()).rstrip(b"=")
        if asked is None or (asked["code_challenge"], asked["code_challenge_method"]) != (challenge.decode(), "S256"):
            return {"error": "invalid_grant"}, 400
        now = int(time.time())
        claims = {"iss": self.url, "aud": CLIENT["client_id"], "sub": "id-1", "nonce": asked["nonce"]}
        id_token = self.sign(_present(claims | {"iat": now, "exp": now + 3600} | self.claims))
        return _present({"access_token": "dummy", "token_type": "Bearer", "id_token": id_token} | self.reply)


@contextmanager
def scripted_provider():
    provider = ScriptedProvider()
    with _serving(provider.app) as provider.url:
        yield provider


def _present(document):
    return {key: value for key, value in document.items() if value is not None}
