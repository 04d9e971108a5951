import json
from pathlib import Path

import pytest
from sqlalchemy import event

from stormwatch.cli.checks.hub import check_hubs
from stormwatch.core.wire import ENFORCER_HEADER, Sender
from stormwatch.hub.auth.tokens import _hashed
from stormwatch.link.connection import HubAddress
from tests.faults.test_database import execute, restored
from tests.support import paging
from tests.support.browser import served
from tests.support.clocked_hub import CHAT, OPERATOR_TOKEN, clocked_hub, traffic

OWN_PAGE = {"X-Stormwatch-Page": "1"}
PAYMENTS = {"environment": "prod", "service": "payments-api"}


def holder(hub, name="payments", role="operator", **limits):
    return hub.client(hub.post("/api/v1/tokens", name=name, role=role, **limits)["token"])


def flip(client, /, **scope):
    return client.post("/api/v1/switches", json={"level": "tight", "reason": "test", "scope": scope, "confirm": True})


def listed(hub, name):
    return next(token for token in hub.get("/api/v1/tokens") if token["name"] == name)


@pytest.fixture
def team(hub):
    return holder(hub, services=["payments-*", "?"], environments=["prod", "eu-*"])


@pytest.mark.parametrize(
    ("scope", "code"),
    [
        (PAYMENTS, 201),
        (PAYMENTS | {"environment": "eu-1", "target": "db:5432"}, 201),
        (PAYMENTS | {"route": "GET /cart"}, 201),
        (PAYMENTS | {"service": " payments-api "}, 201),
        (PAYMENTS | {"service": "chat"}, 403),
        (PAYMENTS | {"service": "Payments-api"}, 403),
        (PAYMENTS | {"service": "*"}, 403),
        (PAYMENTS | {"service": " * "}, 403),
        (PAYMENTS | {"environment": "staging"}, 403),
        (PAYMENTS | {"environment": ""}, 403),
        ({"service": "payments-api"}, 403),
        ({"environment": "prod", "target": "payments-db"}, 403),
        ({"environment": "prod", "client": "payments-api"}, 403),
        ({}, 403),
    ],
)
def test_a_scoped_operator_flips_only_what_lies_wholly_inside_the_scope(hub, team, scope, code):
    assert flip(team, **scope).status_code == code
    assert len(hub.get("/api/v1/switches")) == (code == 201)


def test_an_operator_of_one_environment_may_switch_all_of_it(hub):
    staging = holder(hub, environments=["staging"])

    assert flip(staging, environment="staging", target="db").status_code == 201
    assert flip(staging, target="db").status_code == 403


@pytest.mark.parametrize("action", ["extend", "release"])
def test_a_scoped_operator_changes_only_the_switches_inside_the_scope(hub, team, action):
    own, wider = hub.flip(scope=PAYMENTS), hub.flip(scope={"environment": "prod"})

    assert team.post(f"/api/v1/switches/{own['id']}/{action}", json={}).status_code == 200
    assert team.post(f"/api/v1/switches/{wider['id']}/{action}", json={}).status_code == 403
    assert hub.switch(wider)["revision"] == 1


def test_a_refusal_gives_the_scope_and_names_who_can(hub, team):
    holder(hub, "chat on call", services=["chat"])
    holder(hub, "search on call", services=["search"])

    error = flip(team, environment="prod", service="chat").json()["error"]

    assert "may act only on payments-* or ? in prod or eu-*, and this covers chat in prod" in error
    assert "Ask someone who can: the holder of the token “chat on call”, " in error
    assert "search" not in error


@pytest.mark.parametrize(
    ("scope", "advice"),
    [
        ({"service": "payments-api"}, "the environment to 'prod'."),
        ({"environment": "prod", "target": CHAT.target}, "the service to 'payments-api'."),
        ({"target": CHAT.target}, "the service to 'payments-api' and the environment to 'prod'."),
        ({"target": "elsewhere"}, ""),
    ],
)
def test_a_refusal_says_how_to_cover_only_ones_own_part(hub, team, scope, advice):
    hub.run(3, traffic(), traffic(CHAT._replace(service="payments-api")))

    error = flip(team, **scope).json()["error"]

    assert error.partition("what is yours, set ")[2].partition(" Ask")[0] == advice


def test_a_switch_that_a_mesh_would_apply_to_other_teams_is_refused(hub, team):
    hub.run(3, traffic(CHAT._replace(model="")))
    assert flip(team, **PAYMENTS, target="api.example.com").status_code == 201
    mesh = Sender("mesh", "gateway", environment="prod", service="*", mode="enforce")
    hub.api.get("/api/v1/policy", headers={ENFORCER_HEADER: json.dumps(mesh.to_document())})

    assert "all callers of api.example.com, including chat" in flip(team, **PAYMENTS, target="api.example.com").text
    for same_host in ("API.example.com:8443", "outbound|443||api.example.com"):
        assert flip(team, **PAYMENTS, target=same_host).status_code == 403
    assert flip(team, **PAYMENTS, target="payments-db").status_code == 201
    assert flip(team, **PAYMENTS).status_code == 201


@pytest.mark.parametrize(
    "wrong",
    [
        {"services": []},
        {"services": [""]},
        {"environments": ["a\n"]},
        {"seconds": 0},
        {"seconds": 1e300},
        {"role": "viewer", "services": ["chat"]},
        {"name": "autopilot"},
        {"name": "AutoPilot"},
    ],
)
def test_a_token_that_makes_no_sense_is_not_created(hub, wrong):
    assert hub.api.post("/api/v1/tokens", json={"name": "new", "role": "operator"} | wrong).status_code == 400


def test_a_scope_outlasts_a_restart(hub):
    secret = hub.post("/api/v1/tokens", name="payments", role="operator", services=["payments-*"])["token"]
    hub.restart()

    assert [flip(hub.client(secret), service=name).status_code for name in ("payments-api", "chat")] == [201, 403]


def test_a_scoped_token_does_not_count_as_a_spare_for_the_last_operators(tmp_path):
    with clocked_hub(tmp_path, operator_token="") as hub:
        last = hub.client((tmp_path / "operator.token").read_text().strip())
        last.post("/api/v1/tokens", json={"name": "team", "role": "operator", "services": ["chat"]})
        last.post("/api/v1/tokens", json={"name": "brief", "role": "operator", "seconds": 1})
        hub.now += 2

        assert last.delete("/api/v1/tokens/operator").status_code == 409


def test_a_token_that_expires_first_is_no_spare_and_the_last_ones_expiry_is_announced(tmp_path):
    with clocked_hub(tmp_path, operator_token="") as hub:
        first = hub.client((tmp_path / "operator.token").read_text().strip())
        made = first.post("/api/v1/tokens", json={"name": "spare", "role": "operator", "seconds": 30 * 86_400})
        spare = hub.client(made.json()["token"])
        assert "once the others expire" in spare.delete("/api/v1/tokens/operator").text
        hub.now += 24 * 86_400
        assert "expires in" not in spare.get("/audit").text

        spare.delete("/api/v1/tokens/operator?confirm=true").raise_for_status()

        assert "No token will then be able to create another" in spare.get("/audit").text


def test_the_pages_warn_before_a_token_that_apps_use_expires(hub):
    apps, _ = (holder(hub, name, "agent", seconds=30 * 86_400) for name in ("apps", "unused"))
    warnings = []
    for days in (22, 2):
        hub.now += days * 86_400
        apps.get("/api/v1/policy", headers={ENFORCER_HEADER: json.dumps(Sender("a", service="chat").to_document())})
        warnings.append(hub.api.get("/audit").text.count("will then stop reporting"))

    assert warnings == [0, 1]


def test_doctor_accepts_a_token_at_a_hub_that_cannot_describe_it(hub):
    async def older(scope, receive, send):
        await hub.app(scope | {"path": scope.get("path", "").replace("whoami", "missing")}, receive, send)

    with served(older) as url:
        good, bad = (check_hubs(HubAddress(url, secret))[1][1] for secret in (OPERATOR_TOKEN, "dummy-unknown"))

    assert (good.status, "too old" in good.text, bad.status) == ("ok", True, "failed")


def test_a_token_and_its_sessions_stop_when_it_expires(hub):
    secret = hub.post("/api/v1/tokens", name="brief", role="operator", seconds=60)["token"]
    browser = hub.client(base_url="http://hub.example")
    browser.post("/sign-in", json={"token": secret}, headers=OWN_PAGE)
    hub.now += 59
    assert [each.get("/api/v1/status").status_code for each in (hub.client(secret), browser)] == [200, 200]

    hub.now += 1

    assert f"'brief' expired at {listed(hub, 'brief')['expires_at']}" in flip(hub.client(secret)).json()["error"]
    assert "your token expired" in browser.get("/api/v1/status").json()["error"]
    assert browser.post("/sign-in", json={"token": secret}, headers=OWN_PAGE).status_code == 401
    assert listed(hub, "brief")["expired"]


def test_a_last_use_is_shown_at_once_and_saved_later_in_one_write(hub):
    viewer, writes = holder(hub, "screen", "viewer"), []
    assert listed(hub, "screen")["last_used_at"] is None
    event.listen(hub.hub.database._writer, "before_cursor_execute", lambda *call: writes.append(call[2]))
    hub.now += 100
    for _ in range(5):
        viewer.get("/api/v1/policy").raise_for_status()
    used_at = listed(hub, "screen")["last_used_at"]
    assert (used_at, writes) == ("2026-09-21T14:15:00Z", [])

    hub.run(60)
    hub.restart()

    assert listed(hub, "screen")["last_used_at"] == used_at


def test_hubs_that_share_a_database_keep_a_tokens_latest_use(tmp_path, postgres):
    url = postgres.new_database()
    with clocked_hub(tmp_path / "a", database=url) as one, clocked_hub(tmp_path / "b", database=url) as other:
        secret = one.post("/api/v1/tokens", name="apps", role="agent", environments=["prod"])["token"]
        other.hub.reload()
        other.now += 100
        for each in (other, one):
            each.client(secret).get("/api/v1/policy").raise_for_status()
            each.hub.token_store.save_uses()

        assert listed(one, "apps")["last_used_at"] == "2026-09-21T14:15:00Z"


def test_the_tokens_of_an_earlier_release_keep_their_rights(tmp_path):
    file = restored(Path(__file__).parents[1] / "faults" / "schemas" / "0002.sql", tmp_path)
    execute(file, f"INSERT INTO tokens VALUES ('{_hashed('dummy-old-token')}', 'autopilot', 'operator', 1)")

    with clocked_hub(tmp_path) as hub:
        old = hub.client("dummy-old-token")

        assert flip(old, service="new").json()["actor"] == "autopilot (token)"
        limits = {(*each["services"], *each["environments"], each["expires_at"]) for each in hub.get("/api/v1/tokens")}
        assert limits == {("*", "*", None)}
        assert old.delete("/api/v1/tokens/autopilot (token)").status_code == 200


def test_the_pages_offer_a_scoped_operator_only_what_is_allowed(hub, team):
    chat = holder(hub, "chat on call", services=["chat"])
    hub.run(20, traffic(retries=40))
    storm = f"/storms/{hub.get('/api/v1/storms')[0]['id']}"
    own, wide = hub.flip()["id"], hub.flip("tight", scope={"target": CHAT.target})["id"]
    silence = hub.post("/api/v1/silences", scope={"service": "chat"}, seconds=60, reason="test")["id"]
    buttons = {f'id="undo-{own}"', f'id="extend-{own}"', f'id="undo-{wide}"', f'id="end-{silence}"'}
    buttons |= {'id="flip-button">', "data-acknowledge", 'id="silence-form"'}

    def offered(client, path):
        return {button for button in buttons if button in client.get(path).raise_for_status().text}

    assert offered(hub.api, storm) == buttons
    assert offered(chat, storm) == buttons - {f'id="undo-{wide}"'}
    assert offered(chat, "/maintenance") == buttons - {f'id="undo-{wide}"', "data-acknowledge"}
    assert offered(chat, "/") == {f'id="undo-{own}"', f'id="extend-{own}"'}
    assert offered(team, storm) == offered(team, "/") == set()
    assert "change this switch. Ask someone who can: the holder of the token “chat on call”" in team.get(storm).text


def test_the_commands_create_and_list_a_scoped_token(hub, stormwatch_command, monkeypatch):
    monkeypatch.setenv("STORMWATCH_TOKEN", OPERATOR_TOKEN)
    limits = ("--service", "payments-*", "--service", "cart", "--environment", "prod", "--for", "30d")
    with served(hub.app) as url:
        secret = stormwatch_command("token", "create", "team", "--role", "operator", *limits, "--hub", url).out.strip()
        listing = stormwatch_command("token", "list", "--hub", url).out
        _, results = check_hubs(HubAddress(url, secret))

    assert "for payments-* or cart in prod, and expires at 2026-10-21T14:13:20Z. No use of it" in listing
    assert "never expires. It was last used at 2026-09-21T14:13:20Z." in listing
    assert "operator: it can flip switches. It is only for payments-* or cart in prod." in results[1].text


@pytest.mark.parametrize("action", ["silence", "acknowledge"])
def test_quieting_ones_own_storm_does_not_keep_another_teams_from_paging(tmp_path, upstream, action):
    """Both call one target, so the two storms are one incident."""
    other = CHAT._replace(service="search")
    with paging.paging_hub(tmp_path, paging.receiver("webhook", upstream, services=["search"])) as hub:
        chat, storm = holder(hub, services=["chat"]), hub.storm()
        silence = {"scope": {"service": "chat"}, "seconds": 3600, "reason": "test"}
        path, body = ("silences", silence) if action == "silence" else (f"storms/{storm['id']}/ack", {})
        chat.post(f"/api/v1/{path}", json=body).raise_for_status()

        hub.run(40, paging.STORM, traffic(other, retries=40, errors=0.04))

        theirs = next(each for each in hub.get("/api/v1/storms") if each["service"] == "search")
        assert (theirs["silenced_by"], theirs["acknowledged_by"]) == (None, None)
        assert upstream.received


def test_a_team_that_is_sent_to_another_teams_storm_is_led_to_its_own(hub):
    hub.run(20, traffic(retries=40), traffic(CHAT._replace(service="search"), retries=40))
    ids = {each["service"]: each["id"] for each in hub.get("/api/v1/storms")}

    for name, is_in_it in (("billing", False), ("chat", True)):
        team = holder(hub, name, services=[name])
        refusal = team.post(f"/api/v1/storms/{ids['search']}/ack", json={})

        assert (refusal.status_code, f"stormwatch ack {ids['chat']}" in refusal.text) == (403, is_in_it)
        assert ("is in this incident too" in team.get(f"/storms/{ids['search']}").text) == is_in_it


@pytest.mark.parametrize(("kind", "more"), [("switches", {"level": "tight"}), ("silences", {})])
def test_one_team_cannot_use_up_the_places_of_the_others(hub, team, monkeypatch, kind, more):
    monkeypatch.setattr(f"stormwatch.hub.{kind}.manager.MAX_{kind.upper()}", 6)

    def add(client, service, number):
        scope = {"environment": "prod", "service": service, "target": f"db-{number}"}
        return client.post(f"/api/v1/{kind}", json={"scope": scope, "seconds": 60, "reason": "test"} | more).status_code

    assert [add(team, "payments-api", number) for number in range(4)] == [201, 201, 201, 409]
    assert add(holder(hub, "chat", services=["chat"]), "chat", 0) == 201
    assert [add(hub.api, "search", number) for number in range(3)] == [201, 201, 409]
