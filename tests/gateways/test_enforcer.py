import threading
import time
from contextlib import contextmanager

import pytest

from stormwatch.core.policy import Policy
from stormwatch.core.wire import Shortfall
from stormwatch.gateways import enforcer
from stormwatch.gateways.enforcer import GatewayEnforcer
from stormwatch.gateways.gateway import GatewayError
from stormwatch.link.connection import HubAddress
from tests.gateways.rigs import PLACE
from tests.support.sink import rule
from tests.support.waiting import eventually


class Remembering:
    """A gateway that holds whatever it was last given."""

    kind = "nginx"

    def __init__(self):
        self.held, self.away, self.refuses = None, False, False

    def call_sites(self):
        return {}

    def enforce(self, measures):
        if self.away or (self.refuses and measures):
            raise GatewayError("Cannot reach\nnginx.")
        self.held = [(measure.rule.level, measure.released) for measure in measures]
        return []

    def count(self, now):
        return []


@pytest.fixture
def gateway():
    return Remembering()


@pytest.fixture
def start(gateway, tmp_path):
    return lambda owner=PLACE.owner: GatewayEnforcer(gateway, owner, tmp_path / "data" / "policy.json")


@contextmanager
def running(one, sink, monkeypatch):
    monkeypatch.setattr(enforcer, "_CHECK_SECONDS", 0.02)
    stop = threading.Event()
    thread = threading.Thread(target=one.run, args=(HubAddress(sink.url), stop))
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_a_version_is_acknowledged_only_while_the_gateway_holds_it(start, gateway, sink, monkeypatch):
    gateway.away = True
    sink.publish(rule("no-retries"))
    with running(start(), sink, monkeypatch):
        eventually(lambda: len(sink.polls) > 3)
        sender = sink.polls[-1][0]
        assert (sender.kind, sender.gateway, sender.trouble) == ("gateway", "nginx", "Cannot reach nginx.")
        assert {held for _, held in sink.polls} == {""}

        gateway.away = False
        sink.acknowledged()
        assert gateway.held == [("no-retries", 0)]

        gateway.away = True
        eventually(lambda: sink.polls[-1][0].trouble and sink.polls[-1][1] == "")
        gateway.held, gateway.away = None, False  # It has restarted.
        eventually(lambda: gateway.held and sink.polls[-1][1] == sink.policy.version)

    assert gateway.held == [("no-retries", 0)]


def test_releasing_a_switch_that_was_never_applied_is_obeyed(start, gateway, sink, monkeypatch):
    """Versions come from the content, so the hub goes back to the very one that was last acknowledged."""
    gateway.refuses, calm = True, sink.policy
    with running(start(), sink, monkeypatch):
        sink.acknowledged()
        sink.publish(rule("no-retries"))
        eventually(lambda: sink.polls[-1][0].trouble)

        sink.policy = calm

        eventually(lambda: sink.polls[-1][1] == calm.version and not sink.polls[-1][0].trouble)


def test_with_the_hub_away_a_new_process_takes_a_switch_through_its_ramp(start, gateway):
    start().take(Policy("1", (rule("no-retries", seconds=100),)))
    later, now, steps = start(), time.monotonic(), []

    for seconds in (0, 105, 120, 135, 150):
        later.check(now + seconds)
        steps.append([released for _, released in gateway.held])

    assert steps == [[0], [0.1], [0.25], [0.5], []]


def test_a_switch_that_expired_while_it_was_stopped_is_undone(start, gateway, monkeypatch):
    start().take(Policy("1", (rule("no-retries", seconds=100),)))
    an_hour_on = time.time() + 3600
    monkeypatch.setattr(time, "time", lambda: an_hour_on)

    start().check(time.monotonic())

    assert gateway.held == []


@pytest.mark.parametrize("saved", [None, b"", b"[]", b'{"saved_at": "x", "policy": {}}', b"\xff"])
def test_with_no_policy_known_the_gateway_is_left_alone(start, gateway, tmp_path, saved):
    if saved is not None:
        (tmp_path / "data").mkdir()
        (tmp_path / "data" / "policy.json").write_bytes(saved)

    start().check(time.monotonic())

    assert gateway.held is None


def test_a_policy_that_cannot_be_saved_is_still_applied(start, gateway, tmp_path, caplog):
    (tmp_path / "data").touch()

    start().take(Policy("1", (rule("no-retries"),)))

    assert (gateway.held, "cannot be saved" in caplog.text) == ([("no-retries", 0)], True)


@pytest.mark.parametrize(
    ("scope", "applied", "said"),
    [
        ({"service": "edge", "model": ""}, True, ()),
        ({"service": "chat"}, False, ()),
        ({"environment": "staging"}, False, ()),
        ({"model": "gpt-4o"}, False, (Shortfall("cannot see a request's model", False, ("1",)),)),
    ],
)
def test_only_what_it_can_tell_apart_is_applied(start, gateway, scope, applied, said):
    one = start()

    one.take(Policy("1", (rule("no-retries", **scope),)))

    assert (bool(gateway.held), one.sender.shortfalls) == (applied, said)


def test_a_mesh_serves_every_service(start, gateway):
    start(PLACE.owner._replace(service="*")).take(Policy("1", (rule("tight", service="chat"),)))

    assert gateway.held == [("tight", 0)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nginx", "--folder", "."], "has no http.conf"),
        (["envoy", "--admin", "ftp://127.0.0.1"], "--admin takes an address"),
        (["envoy", "--admin", "127.0.0.1:1", "--service", "*"], "--service takes the name"),
        (["haproxy", "--socket", "127.0.0.1:99999"], "no valid port"),
    ],
)
def test_bad_options_are_named(stormwatch_command, sink, arguments, cause):
    result = stormwatch_command("gateway", *arguments, "--hub", sink.url)

    assert (result.status, cause in result.err) == (2, True)


def test_a_hub_that_refuses_the_token_stops_it_at_the_start(stormwatch_command, upstream):
    upstream.script = lambda request: 401

    assert stormwatch_command("gateway", "command", "--service", "x", "--hub", upstream.url, "--", "true").status == 2
