"""The kill switch from end to end: the real command, a real hub, and apps in processes of their own."""

import json
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack
from functools import partial

import pytest

from tests.support.waiting import eventually

APP = """
import itertools, sys, openai, stormwatch, tenacity
from unittest.mock import patch
patch("stormwatch.agent.tracing.installed_guard.FIRST_POLICY_TIMEOUT", 60).start()  # A busy machine is slow.
client = openai.OpenAI(base_url=sys.argv[1], api_key="dummy", max_retries=2)
stormwatch.install(service="chat")

@tenacity.retry(stop=tenacity.stop_after_attempt(5), reraise=True)
def ask(model, question):
    client.chat.completions.create(model=model, messages=[{"role": "user", "content": f"question {question}"}])

questions = itertools.count()
print("ready", flush=True)
for line in sys.stdin:
    model, calls = line.split()
    for _ in range(int(calls)):
        try:
            ask(model, next(questions))
        except openai.InternalServerError:
            pass
    print("done", flush=True)
"""
FLIP = ("--reason", "the provider is failing", "--environment", "prod", "--model", "gpt-4o")


@pytest.fixture
def start_app(hub_process, upstream, monkeypatch):
    """Each app is a function from a model to the requests that one call puts on the server."""
    upstream.script = lambda request: 503
    monkeypatch.setenv("STORMWATCH_HUB", hub_process.url)

    def start(environment):
        monkeypatch.setenv("STORMWATCH_ENVIRONMENT", environment)
        command = [sys.executable, "-c", APP, upstream.url]
        process = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        stack.callback(process.kill)
        assert process.stdout.readline() == "ready\n"

        def requests_per_call(model="gpt-4o", calls=2):
            before = len(upstream.received)
            print(model, calls, file=process.stdin, flush=True)
            assert process.stdout.readline() == "done\n"
            return (len(upstream.received) - before) / calls

        requests_per_call.process = process
        return requests_per_call

    with ExitStack() as stack:
        yield start


@pytest.fixture
def flip(hub_process, stormwatch_command, monkeypatch):
    """`stormwatch switch set`, which waits for the apps to confirm however busy the machine is."""
    monkeypatch.setattr("stormwatch.cli.switch._ENFORCERS_WAIT", 60)
    return partial(stormwatch_command, "switch", "set", "--hub", hub_process.url)


def all_confirm(flip):
    """A release leaves no switch to ask about, so a switch on an unused model stands witness."""
    witness = flip("tight", "--reason", "witness", "--model", "unused", "--json").json
    assert witness["enforcers"]["pending"] == 0


@pytest.mark.slow
def test_the_switch_stops_stacked_retries_in_its_scope_alone(hub_process, upstream, start_app, flip):
    prod, staging = start_app("prod"), start_app("staging")
    assert prod() == staging() == 15
    eventually(lambda: len(hub_process.status()["edges"]) == 2)

    unconfirmed = hub_process.cli("switch", "set", "tight", "--reason", "both", "--service", "chat", input="")
    assert unconfirmed.returncode == 2
    assert "--yes" in unconfirmed.stderr

    assert "Enforced: the one process that it covers is applying it." in flip("no-retries", *FLIP).out
    assert (prod(), prod("gpt-4o-mini"), staging()) == (1, 15, 15)

    [switch] = hub_process.cli_json("switch", "list")
    tight = hub_process.cli_json("switch", "set", "tight", *FLIP)
    hub_process.cli_json("switch", "release", switch["id"], "--now")
    all_confirm(flip)
    chance = iter(([200] * 7 + [503]) * 100)
    upstream.script = lambda request: next(chance)
    assert 1 < prod(calls=80) <= 1.1
    upstream.script = lambda request: 503
    assert prod(calls=10) <= 1.1

    hub_process.cli_json("switch", "release", tight["id"], "--now")
    all_confirm(flip)
    assert prod() == 15

    received = Counter(request.json["model"] for request in upstream.received)
    eventually(lambda: hub_process.status()["totals"]["attempts"] == received.total())
    assert 'stormwatch_refused_total{environment="prod"' in hub_process.get("/metrics").text


@pytest.mark.slow
def test_killing_the_hub_loses_no_switch(hub_process, start_app, flip):
    running = start_app("prod")
    switch = flip("no-retries", *FLIP, "--json").json

    hub_process.kill()
    assert running() == 1
    hub_process.start()

    assert [each["id"] for each in hub_process.cli_json("switch", "list")] == [switch["id"]]
    assert hub_process.get("/api/v1/audit").json()[0]["actor"] == "operator"
    newcomer = start_app("prod")
    assert newcomer(calls=1) == 1

    def enforcers():
        return hub_process.get(f"/api/v1/switches/{switch['id']}").json()["enforcers"]["text"]

    eventually(lambda: enforcers() == "enforced by 2 of 2 running app processes.")
    newcomer.process.kill()
    eventually(
        lambda: enforcers() == "enforced by 1 of 1 running app process.", timeout=25
    )  # Silence alone would take 30 s.


def test_the_commands_say_what_happened(hub_process, stormwatch_command, monkeypatch):
    monkeypatch.setenv("STORMWATCH_HUB", hub_process.url)
    assert stormwatch_command("switch", "list").out == "No switch is on.\n"

    assert "cost is unknown" in stormwatch_command("switch", "set", "tight", *FLIP, "--preview").out
    flipped = stormwatch_command("switch", "set", "shed", "--share", "30%", "--for", "10m", "--reason", "[bold]x")
    assert "nothing enforces this scope" in flipped.out
    assert "matches no known calls" in flipped.err
    assert "shed 30% for the whole fleet" in flipped.out
    assert "[bold]x" in flipped.out

    [switch] = stormwatch_command("switch", "list", "--json").json
    assert "On for 1 h 10 min more" in stormwatch_command("switch", "extend", switch["id"], "--for", "1h").out
    assert "10% of calls may retry again" in stormwatch_command("switch", "release", switch["id"]).out

    for arguments, cause in [
        (("release", "../tokens"), "nothing at this path"),
        (("list", "--hub", f"{hub_process.url}/v1/traces"), "Check the hub's address"),
        (("release", "0"), "no switch '0'"),
        (("extend", switch["id"], "--for", "10"), "A duration looks like"),
        (("set", "shed", "--reason", "x", "--share", "half"), "takes a percentage"),
        (("set", "shed", "--reason", "x"), "needs the share"),
    ]:
        result = stormwatch_command("switch", *arguments)
        assert (result.status, cause in result.err) == (2, True), result.err

    viewer = stormwatch_command("token", "create", "wall screen", "--role", "viewer").out.strip()
    assert "viewer    wall screen" in stormwatch_command("token", "list").out
    with monkeypatch.context() as as_viewer:
        as_viewer.setenv("STORMWATCH_TOKEN", viewer)
        assert json.loads(stormwatch_command("status", "--json").out)["schema"] == 1
        assert "may not do this. Use an operator's token" in stormwatch_command("switch", "set", "tight", *FLIP).err
    assert stormwatch_command("token", "revoke", "wall screen").status == 0
    monkeypatch.setenv("STORMWATCH_TOKEN", viewer)
    assert "may have been revoked" in stormwatch_command("status").err

    hub_process.kill()
    away = stormwatch_command("switch", "set", "tight", *FLIP)
    assert (away.status, away.err.startswith("Cannot reach the hub")) == (2, True)
    assert "`stormwatch serve`" in away.err
