import importlib
import pkgutil
import stat
from urllib.parse import urljoin

import pytest

from stormwatch.hub import routes
from stormwatch.hub.config.file import Config
from tests.support.clocked_hub import OPERATOR_TOKEN, clocked_hub

FLIP = {"level": "tight", "reason": "test"}
OWN_PAGE = {"X-Stormwatch-Page": "1"}


def token_for(hub, role, name=None):
    return hub.post("/api/v1/tokens", name=name or f"a {role}", role=role)["token"]


def every_route():
    """Found, not listed, so that a new one cannot be left open unnoticed."""
    modules = (
        importlib.import_module(each.name) for each in pkgutil.iter_modules(routes.__path__, f"{routes.__name__}.")
    )
    found = (route for module in modules if hasattr(module, "router") for route in module.router.routes)
    return {(method, route.path) for route in found for method in route.methods} | {("GET", "/healthz")}


def allowed(client, **headers):
    answers = {
        "send": client.post("/v1/traces", json={}, headers=headers),
        "policy": client.get("/api/v1/policy", headers=headers),
        "read": client.get("/api/v1/status", headers=headers),
        "flip": client.post("/api/v1/switches", json=FLIP, headers=headers),
        "tokens": client.get("/api/v1/tokens", headers=headers),
    }
    assert {answer.status_code for answer in answers.values()} <= {200, 201, 401, 403}
    return {name for name, answer in answers.items() if answer.is_success}


@pytest.mark.parametrize(
    ("role", "expected"),
    [
        ("agent", {"send", "policy"}),
        ("viewer", {"policy", "read"}),
        ("operator", {"send", "policy", "read", "flip", "tokens"}),
    ],
)
def test_each_role_can_do_only_its_own(hub, role, expected):
    assert allowed(hub.client(token_for(hub, role))) == expected


@pytest.mark.parametrize(
    ("role", "expected"),
    [
        ("agent", {"/api/v1/counts", "/v1/traces"}),
        ("viewer", {"/api/v1/switches/preview"}),
        (None, {"/api/v1/counts", "/v1/traces", "/api/v1/switches/preview"}),
    ],
)
def test_only_an_operator_can_change_anything(hub, role, expected):
    client = hub.client(role and token_for(hub, role))
    changes = [(method, path) for method, path in every_route() if method != "GET" and not path.startswith("/sign-")]

    assert {path for method, path in changes if client.request(method, path).status_code not in (401, 403)} == expected


def test_on_loopback_only_the_switch_and_tokens_need_a_token(hub):
    for host in ("127.0.0.1:9310", "localhost", "LOCALHOST:9310", "[::1]:9310", "[::1]"):
        assert allowed(hub.anonymous, host=host) == {"send", "policy", "read"}


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "hub.example"},
        {"host": "127.0.0.1.example:9310"},
        {"x-forwarded-for": "192.0.2.1"},
        {"x-forwarded-host": "hub.example"},
        {"forwarded": "for=192.0.2.1"},
        {"x-real-ip": "192.0.2.1"},
        {"authorization": "Bearer wrong"},
    ],
)
def test_a_request_that_may_be_from_elsewhere_needs_a_token(hub, headers):
    assert allowed(hub.anonymous, **headers) == set()


@pytest.mark.parametrize("settings", [{"host": "0.0.0.0"}, {"config": Config(public_url="https://hub.example")}])
def test_a_hub_that_others_can_reach_opens_only_the_way_in(tmp_path, settings):
    with clocked_hub(tmp_path, **settings) as hub:
        open_paths = {path for method, path in every_route() if hub.anonymous.request(method, path).status_code != 401}

        signing_in = {"/sign-in", "/sign-out", "/oidc/start", "/oidc/callback"}
        assert open_paths == {"/healthz", "/static/{name}", "/runbooks/{name}", *signing_in}
        assert "flip" in allowed(hub.api)


def test_the_first_start_makes_a_private_operator_token(hub):
    path = hub.settings.data / "operator.token"
    secret = path.read_text().strip()
    hub.restart()

    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert path.read_text().strip() == secret
    assert "flip" in allowed(hub.client(secret))


def test_deleting_the_file_gives_a_new_way_in(hub):
    path = hub.settings.data / "operator.token"
    path.unlink()
    hub.restart()

    assert "flip" in allowed(hub.client(path.read_text().strip()))


def test_no_secret_is_stored(hub):
    secret = token_for(hub, "viewer")
    hub.anonymous.post("/sign-in", json={"token": secret}, headers=OWN_PAGE)

    stored = b"".join(path.read_bytes() for path in hub.settings.data.glob("stormwatch.db*"))

    assert b"a viewer" in stored
    for each in (secret, OPERATOR_TOKEN, hub.anonymous.cookies["stormwatch_session"]):
        assert each.encode() not in stored


def test_a_revoked_token_stays_useless_and_the_log_names_its_holder(hub):
    secret = token_for(hub, "operator", "night shift")
    hub.client(secret).post("/api/v1/switches", json=FLIP)
    hub.api.delete("/api/v1/tokens/night shift").raise_for_status()

    assert allowed(hub.client(secret)) == set()
    hub.restart()
    assert allowed(hub.client(secret)) == set()
    assert [(entry["action"], entry["actor"]) for entry in hub.get("/api/v1/audit", limit=2)] == [
        ("token_revoked", "STORMWATCH_OPERATOR_TOKEN"),
        ("switch_set", "night shift"),
    ]


@pytest.mark.parametrize(
    ("name", "code"),
    [
        *((name, 409) for name in ("operator", "Operator", "\uff4fperator")),
        *(
            (name, 400)
            for name in ("stormwatch", "Stormwatch", "", "a/b", "operator ", " operator", "a  b", "a\n", "a" * 65)
        ),
        ("night shift", 201),
    ],
)
def test_a_token_needs_a_name_of_its_own(hub, name, code):
    assert hub.api.post("/api/v1/tokens", json={"name": name, "role": "agent"}).status_code == code


@pytest.mark.parametrize("role", ["agent", "viewer", None])
def test_a_refusal_names_the_role_that_would_be_enough(hub, role):
    client = hub.client(role and token_for(hub, role), base_url="http://hub.example")

    for path in ("/api/v1/switches", "/api/v1/switches/any/release", "/api/v1/tokens"):
        error = client.post(path, json=FLIP).json()["error"]

        assert ("an operator's token" in error, "a viewer's" in error) == (True, False)


def test_the_last_operators_token_is_revoked_only_if_that_is_confirmed(tmp_path):
    with clocked_hub(tmp_path, operator_token="") as hub:
        last = hub.client((tmp_path / "operator.token").read_text().strip())
        last.post("/api/v1/tokens", json={"name": "spare", "role": "operator"}).raise_for_status()
        last.delete("/api/v1/tokens/spare").raise_for_status()

        assert "the last operator's token" in last.delete("/api/v1/tokens/operator").json()["error"]
        assert "flip" in allowed(last)
        last.delete("/api/v1/tokens/operator?confirm=true").raise_for_status()
        assert allowed(last) == set()


@pytest.mark.parametrize(("asked", "meant"), [("history/", "history"), ("storms/abc/?range=1h", "storms/abc?range=1h")])
def test_a_trailing_slash_keeps_a_proxys_prefix(hub, asked, meant):
    reply = hub.api.get(f"/{asked}", follow_redirects=False)

    assert (
        urljoin(f"https://hub.example/tools/{asked}", reply.headers["location"]) == f"https://hub.example/tools/{meant}"
    )


class TestSessions:
    def browser(self, hub, secret):
        browser = hub.client(base_url="http://hub.example")
        return browser, browser.post("/sign-in", json={"token": secret}, headers=OWN_PAGE)

    def test_the_cookie_lasts_30_days_and_scripts_cannot_read_it(self, hub):
        browser, response = self.browser(hub, token_for(hub, "viewer"))
        assert {"HttpOnly", "SameSite=lax", "Max-Age=2592000"} <= set(response.headers["set-cookie"].split("; "))
        hub.now += 29 * 86_400
        assert allowed(browser, **OWN_PAGE) == {"policy", "read"}

        hub.now += 2 * 86_400

        assert allowed(browser, **OWN_PAGE) == set()

    def test_another_site_cannot_use_the_cookie_to_flip(self, hub):
        browser, _ = self.browser(hub, OPERATOR_TOKEN)

        assert browser.post("/api/v1/switches", json=FLIP).status_code == 403
        assert browser.post("/api/v1/switches", json=FLIP, headers=OWN_PAGE).status_code == 201

    def test_it_ends_with_its_token(self, hub):
        browser, _ = self.browser(hub, token_for(hub, "viewer"))
        hub.api.delete("/api/v1/tokens/a viewer")

        assert allowed(browser, **OWN_PAGE) == set()

    def test_its_holder_is_told_that_the_token_was_revoked_and_the_flip_not_made(self, hub):
        browser, _ = self.browser(hub, token_for(hub, "operator"))
        assert "revoked" not in browser.get("/sign-in").text
        hub.api.delete("/api/v1/tokens/a operator")

        refusal = browser.post("/api/v1/switches", json=FLIP, headers=OWN_PAGE).json()["error"]

        assert "your token was revoked" in refusal
        assert "was not made" in refusal
        assert refusal in browser.get("/", headers={"accept": "text/html"}).text

    def test_signing_out_ends_it_in_the_hub_too(self, hub):
        browser, _ = self.browser(hub, OPERATOR_TOKEN)
        cookie = browser.cookies["stormwatch_session"]
        browser.post("/sign-out", headers=OWN_PAGE)

        assert allowed(browser, cookie=f"stormwatch_session={cookie}", **OWN_PAGE) == set()

    def test_an_agent_cannot_sign_in(self, hub):
        assert self.browser(hub, token_for(hub, "agent"))[1].status_code == 403
