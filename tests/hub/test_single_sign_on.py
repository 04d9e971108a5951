import base64
import html
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from urllib.parse import parse_qs, urlsplit

import flask
import httpx
import pytest
from joserfc import jwt
from joserfc.jwk import ECKey
from pydantic import ValidationError

from stormwatch.cli.checks.oidc import _missing_features, check_oidc
from stormwatch.hub.auth.oidc import provider as provider_module
from stormwatch.hub.auth.oidc.config import GOOGLE
from stormwatch.hub.auth.oidc.people import identity_of
from stormwatch.hub.config.file import Config
from tests.support.browser import served
from tests.support.clocked_hub import OPERATOR_TOKEN, clocked_hub
from tests.support.identity import RULES, oidc_config, scripted_provider

HUB = "https://hub.example"
NOBODY_THERE = "http://127.0.0.1:1"
OWN_PAGE = {"X-Stormwatch-Page": "1"}


@pytest.fixture(scope="module")
def running_provider():
    with scripted_provider() as provider:
        yield provider


@pytest.fixture
def provider(running_provider, monkeypatch):
    monkeypatch.setattr(provider_module, "TIMEOUT", 300)  # A busy machine must not pass for a slow provider.
    running_provider.reset()
    return running_provider


@pytest.fixture(scope="module")
def running_hub(tmp_path_factory, running_provider):
    with clocked_hub(tmp_path_factory.mktemp("hub"), config=oidc_config(running_provider.url)) as hub:
        yield hub


@pytest.fixture
def hub(running_hub, provider):
    """The tests share one hub, which is put back as it was after each."""
    hub, settings = running_hub, running_hub.settings
    yield hub
    if hub.settings is not settings:
        hub.settings = settings
        hub.restart()
    hub.hub.token_store.end_sessions(None, "test")
    for switch_id in hub.hub.switch_manager.live:
        hub.hub.switch_manager.release(switch_id, True, "test", "", None)


@pytest.fixture
def browser(hub):
    return hub.client(base_url=HUB)


def who(browser):
    reply = browser.get("/api/v1/whoami")
    return reply.json() if reply.is_success else None


def flip(browser, headers=OWN_PAGE, **scope):
    return browser.post("/api/v1/switches", json={"level": "tight", "reason": "test", "scope": scope}, headers=headers)


def restarted(hub, browser, config):
    hub.settings = replace(hub.settings, config=config)
    hub.restart()
    again = hub.client(base_url=HUB)
    again.cookies = browser.cookies
    return again


def test_a_person_arrives_where_they_were_going_and_is_named_in_the_audit_log(hub, provider, browser):
    reply = provider.sign_in(browser, "./storms/abc?range=1h")

    assert reply.headers["location"] == f"{HUB}/storms/abc?range=1h"
    assert {"HttpOnly", "Secure", "SameSite=lax"} <= set(reply.headers.get_list("set-cookie")[0].split("; "))
    assert list(browser.cookies) == ["stormwatch_session"]
    assert flip(browser, {}, service="chat").status_code == 403
    assert "Ask someone who can: the group platform, " in flip(browser, service="search").text
    assert flip(browser, service="chat").status_code == 201
    assert hub.get("/api/v1/audit")[0]["actor"] == "on-call@example.com (SSO)"


def test_the_scopes_of_two_groups_are_not_mixed(provider, browser):
    provider.claims["groups"] = ["chat-team", "payments-team"]
    provider.sign_in(browser)

    asked = [("staging", "chat"), ("prod", "payments-api"), ("staging", "payments-api")]
    assert [flip(browser, environment=where, service=name).status_code for where, name in asked] == [201, 201, 403]


@pytest.mark.parametrize(
    ("claims", "userinfo", "permissions"),
    [
        ({"groups": []}, {}, ["read"]),
        ({"groups": "platform"}, {}, ["read", "operate", "manage"]),
        ({"email": "KIOSK@example.org", "email_verified": "true"}, {}, ["read", "operate", "manage"]),
        ({"groups": None}, {"groups": ["chat-team"]}, ["read", "operate"]),
        ({"groups": [], "email": None}, {"email": "a@example.com", "email_verified": True}, ["read"]),
        ({"groups": [], "email_verified": None, "xms_edov": True}, {}, ["read"]),
        ({"groups": [], "email_verified": None, "xms_edov": False}, {}, None),
        ({"groups": [], "email_verified": False, "xms_edov": True}, {}, None),
        ({"groups": [], "email": None, "email_verified": None, "xms_edov": True}, {"email": "a@example.com"}, None),
        ({"groups": [], "email_verified": False}, {}, None),
        ({"groups": [], "email_verified": "false"}, {}, None),
        ({"groups": [], "email_verified": None}, {}, None),
        ({"groups": [], "email_verified": None}, {"email": "a@example.net", "email_verified": True}, None),
        ({"groups": [], "email_verified": None}, {"email_verified": True}, None),
        ({"groups": [], "email": "a@example.com.example.net"}, {}, None),
        ({"groups": ["platform-fans"], "email": "\u212aiosk@example.org"}, {}, None),
    ],
)
def test_groups_and_verified_addresses_decide_the_role(provider, browser, claims, userinfo, permissions):
    provider.claims |= claims
    provider.userinfo = userinfo

    reply = provider.sign_in(browser)

    assert (who(browser) or {}).get("permissions") == permissions
    assert ("has no access to this hub. Ask the platform team." in reply.text) == (permissions is None)


@pytest.mark.parametrize(
    ("claims", "counts"),
    [
        ({"email": "a@example.com", "hd": "example.com"}, True),
        ({"email": "a@gmail.com"}, True),
        ({"email": "a@example.com"}, False),
    ],
)
def test_a_private_google_account_with_a_work_address_does_not_pass_for_the_companys(claims, counts):
    identity = identity_of({"sub": "1", "email_verified": True} | claims, oidc_config(GOOGLE).oidc)

    assert bool(identity.verified_email) == counts


@pytest.mark.parametrize(
    ("claims", "cause"),
    [
        ({"groups": ["/platform", "/book-club"]}, "gave the groups /platform, /book-club."),
        ({"groups": None, "_claim_names": {"groups": "src1"}}, "because there are too many"),
        ({"groups": None}, "gave no groups"),
    ],
)
def test_someone_with_no_access_sees_their_groups_and_can_try_another_account(provider, browser, claims, cause):
    provider.claims |= claims | {"email": "private@example.net"}

    page = provider.sign_in(browser).text
    link = html.unescape(page.partition('">Try another account')[0].rpartition('"')[2])
    address = browser.get(link, follow_redirects=False).headers["location"]

    assert cause in page
    assert parse_qs(urlsplit(address).query)["prompt"] == ["login"]


def test_the_log_says_why_someone_is_only_a_viewer_if_their_groups_are_missing(provider, browser, caplog):
    provider.claims["groups"] = None
    provider.sign_in(browser)

    assert "No rule with groups applies to on-call@example.com (SSO)" in caplog.text


def test_a_change_of_the_providers_key_needs_no_restart(provider, browser):
    provider.sign_in(browser)
    provider.key = ECKey.generate_key(auto_kid=True)

    assert provider.sign_in(browser).status_code == 303


def test_someone_whose_address_is_not_verified_can_be_signed_out_by_it(hub, provider, browser):
    provider.claims |= {"email_verified": None, "preferred_username": "On-Call@example.com"}
    provider.sign_in(browser)

    assert hub.post("/api/v1/sessions/end", name="on-call@example.com") == {"ended": 1}


def test_the_cookie_outlasts_the_session_so_that_an_open_tab_is_told_why_it_ended(provider, browser):
    assert f"Max-Age={13 * 3600};" in provider.sign_in(browser).headers.get_list("set-cookie")[0]


def test_groups_can_be_in_a_nested_claim(hub, provider, browser):
    provider.claims |= {"realm_access": {"roles": ["platform"]}}
    browser = restarted(hub, browser, oidc_config(provider.url, groups_claim="realm_access.roles"))
    provider.sign_in(browser)

    assert "manage" in who(browser)["permissions"]


@pytest.mark.parametrize(
    ("claims", "name"),
    [
        ({"email": None, "sub": "autopilot", "name": "autopilot"}, "autopilot (SSO id autopilot)"),
        ({"email": "autopilot"}, "autopilot (SSO)"),
        ({"email_verified": False, "preferred_username": "a@example.com\n"}, "a@example.com\ufffd (SSO id id-1)"),
    ],
)
def test_a_person_cannot_pass_for_another_actor(provider, browser, claims, name):
    provider.claims |= claims
    provider.userinfo = {"sub": provider.claims.get("sub", "id-1")}
    provider.sign_in(browser)

    assert flip(browser, service="chat").json()["actor"] == name


@pytest.mark.parametrize(
    ("claims", "cause"),
    [
        ({"iss": "https://other.example"}, "iss"),
        ({"aud": "another-client"}, "aud"),
        ({"aud": "another-client", "azp": "stormwatch"}, "aud"),
        ({"nonce": "another"}, "nonce"),
        ({"nonce": None}, "nonce"),
        ({"iat": 1_000_000_000, "exp": 1_000_003_600}, "expired"),
        ({"exp": None}, "exp"),
    ],
)
def test_a_wrong_id_token_is_refused(provider, browser, claims, cause):
    provider.claims |= claims

    reply = provider.sign_in(browser)

    assert (reply.status_code, who(browser)) == (400, None)
    assert cause in reply.text.partition("The sign-in was refused: ")[2].partition("</p>")[0]


def unsigned(claims):
    parts = (json.dumps(part).encode() for part in ({"alg": "none"}, claims))
    return ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts) + "."


@pytest.mark.parametrize("fault", ["another key", "no signature", "no ID token", "another subject's UserInfo"])
def test_an_answer_that_the_provider_has_not_vouched_for_is_refused(provider, browser, fault):
    if fault == "another key":
        header = {"alg": "ES256", "kid": provider.key.kid}
        provider.sign = lambda claims: jwt.encode(header, claims, ECKey.generate_key())
    elif fault == "no signature":
        provider.sign = unsigned
    elif fault == "no ID token":
        provider.reply = {"id_token": None}
    else:
        provider.claims["groups"], provider.userinfo = None, {"sub": "id-2", "groups": ["platform"]}

    assert (provider.sign_in(browser).status_code, who(browser)) == (400, None)


def test_an_answer_is_taken_only_once_and_only_in_the_browser_that_asked(hub, provider, browser):
    stranger = hub.client(base_url=HUB)
    answer = provider.approve(browser.get("/oidc/start", follow_redirects=False).headers["location"])
    pending = dict(browser.cookies)

    assert "not begun in this browser" in stranger.get(answer).text
    assert "not begun in this browser" in browser.get(answer + "x").text
    assert (who(browser), who(stranger)) == (None, None)
    assert browser.get(answer, follow_redirects=False).status_code == 303
    stranger.cookies = pending
    assert (stranger.get(answer).status_code, who(stranger)) == (400, None)


def test_a_code_is_useless_without_the_verifier_of_the_browser_that_asked(hub, provider, browser):
    stranger = hub.client(base_url=HUB)
    stolen, own = (
        provider.approve(each.get("/oidc/start", follow_redirects=False).headers["location"])
        for each in (browser, stranger)
    )

    assert "invalid_grant" in stranger.get(f"{stolen.partition('&')[0]}&{own.partition('&')[2]}").text


def test_the_providers_own_refusal_is_shown_as_text(provider, browser):
    answer = provider.approve(browser.get("/oidc/start", follow_redirects=False).headers["location"])

    reply = browser.get(answer + "&error=access_denied&error_description=<b>Not assigned")

    assert ("did not sign you in: &lt;b&gt;Not assigned." in reply.text, who(browser)) == (True, None)


def test_a_redirect_to_another_site_or_out_of_the_prefix_is_refused(hub, provider, browser):
    browser = restarted(hub, browser, oidc_config(provider.url, f"{HUB}/tools"))
    elsewhere = ["https://other.example/", "//other.example", "/\\other.example", "/\t/other.example", "//["]
    elsewhere += [f"{HUB}@other.example/", f"{HUB}/tools.other/", "javascript:alert(1)", "http://hub.example/tools/"]
    elsewhere += ["../other", "%2e%2e/other", f"{HUB}/tools/../other", "..\\other", "/other"]

    for destination in elsewhere:
        reply = browser.get("/oidc/start", params={"next": destination}, follow_redirects=False)
        assert (destination, reply.status_code, "outside the hub" in reply.text) == (destination, 400, True)


def test_a_sign_in_that_one_hub_began_is_finished_by_another(hub, provider, browser):
    answer = provider.approve(browser.get("/oidc/start", follow_redirects=False).headers["location"])
    browser = restarted(hub, browser, hub.settings.config)

    browser.get(answer)

    assert who(browser)


def test_a_session_works_at_once_on_a_hub_that_has_not_been_told_of_it(tmp_path, postgres, provider):
    shared = {"config": oidc_config(provider.url), "database": postgres.new_database()}
    with clocked_hub(tmp_path / "a", **shared) as one, clocked_hub(tmp_path / "b", **shared) as other:
        browser, elsewhere = one.client(base_url=HUB), other.client(base_url=HUB)
        provider.sign_in(browser)
        elsewhere.cookies = browser.cookies

        page = elsewhere.get("/history?day=", headers={"accept": "text/html"})

        assert (str(page.url), "on-call@example.com (SSO)" in page.text) == (f"{HUB}/history?day=", True)
        assert other.post("/api/v1/sessions/end", name="on-call@example.com") == {"ended": 1}
        one.hub.reload()
        assert who(browser) is None


def test_sign_ins_that_are_never_finished_do_not_pile_up(browser):
    for _ in range(5):
        browser.get("/oidc/start", follow_redirects=False)

    assert len(browser.cookies) == 3


@pytest.mark.parametrize(
    ("listed", "scope"), [(["groups"], "openid email profile groups"), ([], "openid email profile")]
)
def test_groups_are_asked_for_only_where_the_provider_has_that_scope(provider, browser, listed, scope):
    provider.metadata = {"scopes_supported": listed}

    address = browser.get("/oidc/start", follow_redirects=False).headers["location"]

    assert parse_qs(urlsplit(address).query)["scope"] == [scope]


def test_the_secret_goes_in_the_form_if_the_provider_takes_it_only_there(provider, browser):
    provider.metadata = {"token_endpoint_auth_methods_supported": ["client_secret_post"]}

    assert provider.sign_in(browser).status_code == 303


class TestSessions:
    @pytest.fixture(autouse=True)
    def signed_in(self, provider, browser):
        provider.sign_in(browser)

    def test_one_lasts_12_hours(self, hub, browser):
        hub.now += 12 * 3600 - 1
        assert who(browser)

        hub.now += 1

        assert "your sign-in expired" in flip(browser, service="chat").text

    def test_its_rights_follow_the_config(self, hub, provider, browser):
        assert who(restarted(hub, browser, oidc_config(provider.url)))["permissions"] == ["read", "operate"]
        assert who(restarted(hub, browser, oidc_config(provider.url, access=RULES[:1])))["permissions"] == ["read"]
        for config in (oidc_config(provider.url, access=RULES[2:]), oidc_config(NOBODY_THERE), Config(public_url=HUB)):
            assert who(restarted(hub, browser, config)) is None

    @pytest.mark.parametrize(
        ("name", "left"), [("On-Call@example.com", 1), ("on-call@example.com (SSO)", 1), ("--all", 0)]
    )
    def test_an_operator_ends_it(self, hub, browser, stormwatch_command, monkeypatch, name, left):
        hub.client(base_url=HUB).post("/sign-in", json={"token": OPERATOR_TOKEN}, headers=OWN_PAGE)
        monkeypatch.setenv("STORMWATCH_TOKEN", OPERATOR_TOKEN)
        with served(hub.app) as url:
            assert "operator  on-call@example.com (SSO)" in stormwatch_command("session", "list", "--hub", url).out
            assert "Nobody called" in stormwatch_command("session", "end", "other@example.com", "--hub", url).err
            assert "Give either" in stormwatch_command("session", "end", "--hub", url).err
            assert stormwatch_command("session", "end", name, "--hub", url).status == 0

        assert (who(browser), len(hub.get("/api/v1/sessions"))) == (None, left)
        assert f"Signed out {name.replace('--all', 'everyone')}" in hub.api.get("/audit").text


class TestWhenTheProviderFails:
    @pytest.mark.parametrize(
        ("settings", "cause"),
        [({}, "cannot be reached"), ({"client_secret": {"env": "NOT_SET_ANYWHERE"}}, "oidc.client_secret names")],
    )
    def test_the_hub_starts_and_offers_the_token_instead(self, tmp_path, settings, cause):
        with clocked_hub(tmp_path, config=oidc_config(NOBODY_THERE, **settings)) as hub:
            browser = hub.client(base_url=HUB)
            reply = browser.get("/oidc/start?next=./history", follow_redirects=False)
            browser.post("/sign-in", json={"token": OPERATOR_TOKEN}, headers=OWN_PAGE)

            assert (reply.status_code, cause in reply.text) == (502, True)
            assert f'data-next="{HUB}/history"' in reply.text
            assert flip(browser).status_code == 201

    @pytest.mark.parametrize(
        ("answer", "cause"),
        [(("", 503), "with the status 503"), ("<html>", "not OpenID Connect"), (["list"], "not OpenID Connect")],
    )
    def test_a_useless_answer_is_explained(self, provider, browser, answer, cause):
        provider.before_request = lambda: answer

        assert cause in provider.sign_in(browser).text

    @pytest.mark.parametrize("fault", ["down", "slow", "not JSON"])
    def test_an_operator_gets_in_without_userinfo(self, provider, browser, monkeypatch, fault):
        released = threading.Event()
        answers = {"down": lambda: ("", 503), "slow": lambda: released.wait() and None, "not JSON": lambda: "a.b.c"}
        provider.before_request = lambda: answers[fault]() if flask.request.path == "/userinfo" else None
        provider.claims["email_verified"] = None
        monkeypatch.setattr(provider_module, "OPTIONAL_TIMEOUT", 0.05 if fault == "slow" else 300)
        try:
            provider.sign_in(browser)
        finally:
            released.set()

        assert "operate" in who(browser)["permissions"]

    def test_a_client_secret_that_has_expired_is_explained(self, hub, provider, browser):
        browser = restarted(hub, browser, oidc_config(provider.url, client_secret="dummy-old-secret"))

        assert "may have expired. Sign in with a token, and tell the platform team." in provider.sign_in(browser).text

    def test_the_hub_gives_up_on_a_slow_one(self, provider, browser, monkeypatch):
        released = threading.Event()
        provider.before_request = lambda: released.wait() and None
        monkeypatch.setattr(provider_module, "TIMEOUT", 0.05)
        try:
            assert "did not answer within" in provider.sign_in(browser).text
        finally:
            released.set()

    def test_a_switch_is_flipped_while_a_sign_in_waits(self, hub, provider):
        asked, released = threading.Event(), threading.Event()
        provider.before_request = lambda: asked.set() or (released.wait() and None)
        with served(hub.app) as url, httpx.Client(base_url=url, timeout=120) as client, ThreadPoolExecutor(1) as thread:
            waiting = thread.submit(client.get, "/oidc/start")
            try:
                assert asked.wait(120)
                assert flip(client, {"Authorization": f"Bearer {OPERATOR_TOKEN}"}).status_code == 201
                assert not waiting.done()
            finally:
                released.set()
            assert waiting.result().status_code == 303


@pytest.mark.parametrize(
    ("metadata", "settings", "expected"),
    [
        ({}, {}, "ok: The provider at"),
        ({}, {}, f"redirect URI {HUB}/oidc/callback"),
        ({}, {"client_secret": "wrong"}, "failed: The provider does not accept the client"),
        ({"issuer": "https://other.example/"}, {}, "calls itself 'https://other.example/'"),
        ({"token_endpoint": None}, {}, "no https:// address as its token_endpoint"),
        ({"response_types_supported": ["id_token"]}, {}, "failed: The provider does not offer the authorization"),
        ({"code_challenge_methods_supported": ["plain"]}, {}, "warning: The provider does not offer PKCE"),
        ({"claims_supported": ["email"]}, {}, "warning: The provider does not list the claim email_verified"),
    ],
)
def test_doctor_checks_the_set_up(provider, metadata, settings, expected):
    provider.metadata = metadata

    results = check_oidc(oidc_config(provider.url, **settings).oidc, HUB)

    assert expected in "\n".join(f"{each.status}: {each.text} {each.remedy}" for each in results)


def test_doctor_does_not_vouch_for_a_secret_that_the_provider_never_looked_at(provider):
    provider.before_request = lambda: ({"error": "invalid_grant"}, 400) if flask.request.path == "/token" else None

    assert (
        "did not say whether it accepts"
        in check_oidc(oidc_config(provider.url, client_secret="wrong").oidc, HUB)[0].text
    )


def test_doctor_says_that_google_has_no_groups():
    [result] = _missing_features(oidc_config(GOOGLE).oidc, {"jwks": {"keys": ["dummy"]}})

    assert "Google gives no groups" in result.text


@pytest.mark.parametrize(
    ("settings", "mistake"),
    [
        ({"issuer": "http://login.example"}, "issuer must be an https://"),
        ({"public_url": ""}, "needs public_url"),
        ({"access": [{"role": "operator"}]}, "needs groups or emails"),
        ({"access": [{"role": "operator", "emails": ["example.com"]}]}, "needs an @"),
        ({"access": [{"role": "operator", "groups": ["a"], "services": []}]}, "services must list"),
        ({"access": [{"role": "viewer", "groups": ["a"], "services": ["a"]}]}, "only an operator"),
    ],
)
def test_a_config_that_would_not_do_what_it_seems_to_is_refused(settings, mistake):
    with pytest.raises(ValidationError, match=mistake):
        oidc_config(**{"issuer": "https://login.example"} | settings)
