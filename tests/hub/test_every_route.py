"""Every route, tried by every kind of caller. The requests are all about the service chat in prod."""

import itertools
import json
from dataclasses import replace

import pytest

from stormwatch.core.wire import ENFORCER_HEADER, Sender, encode_batch, encode_delivery
from stormwatch.hub.auth.oidc.people import Identity
from stormwatch.hub.store.roster import RosterEntry
from tests.support import paging, traces
from tests.support.clocked_hub import CHAT, OPERATOR_TOKEN, START, traffic
from tests.support.identity import oidc_config
from tests.support.upstream import running_upstream

ISSUER = "http://127.0.0.1:1"
SCOPE = {"environment": "prod", "service": "chat"}
OWN, OTHER, STAGING = {"services": ["cha*"]}, {"services": ["payments-*"]}, {"environments": ["staging"]}
AGENT = Sender("an-agent", environment="prod", service="chat")

TOKENS = {
    "agent": {"role": "agent"},
    "own agent": {"role": "agent"} | OWN,
    "other agent": {"role": "agent"} | OTHER,
    "staging agent": {"role": "agent"} | STAGING,
    "viewer": {"role": "viewer"},
    "operator": {"role": "operator"},
    "own operator": {"role": "operator"} | OWN,
    "other operator": {"role": "operator"} | OTHER,
    "staging operator": {"role": "operator"} | STAGING,
    "expired": {"role": "operator", "seconds": 1},
    "revoked": {"role": "operator"},
}
PEOPLE = {
    "person viewing": (),
    "own person": ("chat-team",),
    "other person": ("payments-team",),
    "person": ("platform",),
}
UNKNOWN = {"nobody", "wrong token", "expired", "revoked", "session of expired", "session of revoked", "old person"}

MANAGERS = {"operator", "person"}
OWNERS = MANAGERS | {"own operator", "own person", "session of own operator"}
READERS = OWNERS | {"viewer", "person viewing", "other operator", "staging operator", "other person"}
SENDERS = {"agent", "own agent", "operator", "own operator", "session of own operator"}
KNOWN = READERS | {"agent", "own agent", "other agent", "staging agent"}
EVERYONE = KNOWN | UNKNOWN

FLIP = {"level": "tight", "reason": "test", "scope": SCOPE}
SILENCE = {"seconds": 60, "reason": "test", "scope": SCOPE}
COUNTS = encode_delivery(AGENT, START, 0, [encode_batch(1, traffic()(int(START)))])
SPANS = traces.as_otlp(traces.storm(START, 1, 1, 0, {"deployment.environment": "prod"}))
PAGES = "/ /audit /connect /history /maintenance /models /quotas /risks /sources /storms/{storm_id} /edge?service=chat"
LISTS = "audit autopilot risks silences status storms switches"
ITEMS = "silences/{silence_id} storms/{storm_id} switches/{switch_id}"

# A row has a request and who may make it. It may add a body or headers, and the status if that is not a success.
TABLE = [
    *((f"GET {path}", EVERYONE) for path in ("/healthz", "/sign-in", "/runbooks/{name}", "/static/{name}")),
    ("GET /oidc/start", EVERYONE, {}, 502),
    ("GET /oidc/callback", EVERYONE, {}, 400),
    ("POST /sign-in", EVERYONE, {"json": {"token": OPERATOR_TOKEN}}),
    ("POST /sign-out", EVERYONE),
    ("GET /api/v1/whoami", KNOWN),
    ("GET /api/v1/policy", KNOWN),
    ("GET /api/v1/policy", SENDERS, {"headers": {ENFORCER_HEADER: json.dumps(AGENT.to_document())}}),
    ("POST /api/v1/counts", SENDERS, {"content": COUNTS, "headers": {"content-type": "application/json"}}),
    ("POST /v1/traces", SENDERS, {"json": SPANS}),
    *((f"GET {path}", READERS) for path in (*PAGES.split(), "/metrics", "/storms/{storm_id}/summary.md")),
    *((f"GET /api/v1/{path}", READERS) for path in (*LISTS.split(), *ITEMS.split())),
    ("POST /api/v1/switches/preview", READERS, {"json": FLIP}),
    ("POST /api/v1/switches", OWNERS, {"json": FLIP}),
    ("POST /api/v1/switches", MANAGERS, {"json": FLIP | {"scope": {"target": CHAT.target}}}),
    ("POST /api/v1/switches", OWNERS, {"json": FLIP | {"starts_at": "2026-09-22T00:00:00Z"}}),
    ("POST /api/v1/switches/{switch_id}/extend", OWNERS),
    ("POST /api/v1/switches/{switch_id}/release", OWNERS),
    ("POST /api/v1/silences", OWNERS, {"json": SILENCE}),
    ("POST /api/v1/silences", MANAGERS, {"json": SILENCE | {"scope": {"target": CHAT.target}}}),
    ("POST /api/v1/silences/{silence_id}/end", OWNERS),
    ("DELETE /api/v1/silences/{silence_id}", OWNERS),
    ("POST /api/v1/storms/{storm_id}/ack", OWNERS),
    ("POST /api/v1/services/forget", OWNERS, {"json": SCOPE | {"site": "retired"}}),
    ("POST /api/v1/autopilot/pause", MANAGERS),
    ("POST /api/v1/autopilot/resume", MANAGERS),
    ("POST /api/v1/notify/test", MANAGERS),
    ("GET /api/v1/tokens", MANAGERS),
    ("POST /api/v1/tokens", MANAGERS, {"json": {"name": "new", "role": "operator"} | OWN}),
    ("DELETE /api/v1/tokens/{name}", MANAGERS),
    ("GET /api/v1/sessions", MANAGERS),
    ("POST /api/v1/sessions/end", MANAGERS, {"json": {"name": "spare"}}),
]


def routes_of(router):
    for route in router.routes:
        if inner := getattr(route, "original_router", None):
            yield from routes_of(inner)
        else:
            yield from (f"{method} {route.path}" for method in route.methods)


class Trial:
    """A hub that has a storm, with a caller of each kind."""

    def __init__(self, hub):
        self.hub, self._store = hub, hub.hub.token_store
        hub.api.delete("/api/v1/tokens/operator").raise_for_status()
        secrets = {name: hub.post("/api/v1/tokens", name=name, **asked)["token"] for name, asked in TOKENS.items()}
        self._tokens = {token.name: token for token in self._store.tokens()}
        self.callers = {name: {"Authorization": f"Bearer {secret}"} for name, secret in secrets.items()}
        self.callers |= {"nobody": {}, "wrong token": {"Authorization": "Bearer wrong"}}
        self.sign_in()
        hub.api.delete("/api/v1/tokens/revoked").raise_for_status()
        self._storm_id = hub.storm()["id"]

    def sign_in(self):
        def cookie(*holder):
            return {"Cookie": f"stormwatch_session={self._store.open_session(*holder)}"}

        for name in ("own operator", "expired", "revoked"):
            self.callers[f"session of {name}"] = cookie(self._tokens[name])
        for name, groups in PEOPLE.items():
            self.callers[name] = cookie(Identity(ISSUER, name, f"{name} (SSO)", "someone@example.com", groups))
        self.callers["old person"] = cookie(Identity(ISSUER, "old", "old (SSO)", "", ("platform",)), 0)

    def prepare(self, request):
        """Make what the request acts on, and return the request with that thing's id."""
        hub, ids = self.hub, {"storm_id": self._storm_id}
        if "switch_id" in request:
            ids["switch_id"] = hub.post("/api/v1/switches", **FLIP)["id"]
        if "silence_id" in request:
            ids["silence_id"] = hub.post("/api/v1/silences", **SILENCE)["id"]
        if "forget" in request:
            retired = CHAT.owner._replace(site="retired")
            hub.hub.roster._entries[retired] = RosterEntry(retired, hub.now - 3600, "agent", "", retired)
        if "tokens" in request or "sessions" in request:
            for name in ("new", "spare"):
                hub.api.delete(f"/api/v1/tokens/{name}")
            secret = hub.post("/api/v1/tokens", name="spare", role="viewer")["token"]
            self._store.open_session(self._store.by_secret(secret))
        name = "StormwatchDown" if "runbooks" in request else "icon.svg" if "static" in request else "spare"
        return request.format(name=name, **ids).split()

    def statuses(self, client, request, options, more_headers):
        statuses, changed = {}, True
        for name, headers in self.callers.items():
            if changed:
                method, path = self.prepare(request)
            client.cookies.clear()
            headers = headers | more_headers | options.get("headers", {})
            reply = client.request(method, path, **options | {"headers": headers})
            statuses[name], changed = reply.status_code, method != "GET" and reply.is_success
        if request == "POST /sign-out":
            self.sign_in()
        return statuses


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    folder = tmp_path_factory.mktemp("every-route")
    with running_upstream() as receiver, paging.paging_hub(folder, paging.receiver("webhook", receiver)) as hub:
        config = hub.settings.config.model_copy(update={"oidc": oidc_config(ISSUER).oidc})
        hub.settings = replace(hub.settings, config=config)
        hub.restart()
        yield Trial(hub)


def test_every_route_and_every_kind_of_caller_is_in_the_table(trial):
    """If this fails for a route that you added, give it a row in TABLE."""
    assert set(routes_of(trial.hub.app.router)) == {row[0].partition("?")[0] for row in TABLE}
    assert trial.callers.keys() == EVERYONE


def test_each_route_admits_exactly_the_callers_in_its_row(trial):
    wrong = []
    with trial.hub.client() as client:
        for request, allowed, *rest in TABLE:
            options, success = (rest or [{}])[0], rest[1:] or [200, 201]
            for name, status in trial.statuses(client, request, options, {"X-Stormwatch-Page": "1"}).items():
                if status not in (success if name in allowed else [401] if name in UNKNOWN else [403]):
                    wrong.append((request, name, status))

    assert wrong == []


def test_another_site_can_change_nothing_with_a_browsers_cookie(trial):
    changes = {row[0]: (row[2:] or [{}])[0] for row in TABLE if not row[0].startswith("GET")}
    operators = {name: trial.callers[name] for name in ("person", "session of own operator")}

    for (request, options), cookie in itertools.product(changes.items(), operators.values()):
        headers = cookie | options.get("headers", {})
        reply = trial.hub.anonymous.request(*trial.prepare(request), **options | {"headers": headers})
        assert (request, reply.status_code, "hub's own page" in reply.text) == (request, 403, True)
