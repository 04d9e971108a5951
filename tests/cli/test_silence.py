import json
from datetime import UTC, datetime, timedelta, timezone

import pytest

from stormwatch.cli.common import UserError, parse_start
from tests.support.browser import served
from tests.support.clocked_hub import OPERATOR_TOKEN, traffic


@pytest.fixture
def run(hub, stormwatch_command, monkeypatch):
    with served(hub.app) as address:
        monkeypatch.setenv("STORMWATCH_HUB", address)
        monkeypatch.setenv("STORMWATCH_TOKEN", OPERATOR_TOKEN)
        yield stormwatch_command


def test_a_storm_is_silenced_and_acknowledged_from_the_terminal(hub, run):
    assert run("silence", "list").out == "Nothing is silenced.\n"
    hub.run(12, traffic(retries=40))
    [storm] = hub.get("/api/v1/storms")

    made = json.loads(run("silence", "add", "--for", "2h", "--service", "chat", "--reason", "[b]Upgrade", "--json").out)
    assert "acknowledged it at" in run("ack", storm["id"], "--note", "On it").out

    assert "It ends in 2 h" in run("silence", "list").out
    status = run("status").out
    assert status.startswith("1 retry storm.")
    assert all(words in status for words in (f"id {storm['id']}", "UTC: On it", "UTC: [b]Upgrade"))
    assert "ended it at" in run("silence", "end", made["id"]).out
    assert json.loads(run("silence", "list", "--json").out) == []
    assert (run("ack", "nothing").status, run("silence", "end", "nothing").status) == (2, 2)


def test_a_switch_and_a_silence_start_at_the_time_given(hub, run):
    start = datetime.fromtimestamp(hub.now + 7200, UTC)
    at = ("--at", start.astimezone(timezone(timedelta(hours=-8))).isoformat(), "--for", "1h", "--reason", "Upgrade")
    said = f"starts in 2 h, at {start:%Y-%m-%d %H:%M:%S} UTC, and lasts 1 h."

    switch = run("switch", "set", "no-retries", *at).out

    assert (said in switch, "To cancel it" in switch, "nforced" in switch) == (True, True, False)
    assert said in run("silence", "add", *at).out


@pytest.mark.parametrize("text", ["2030-01-31T22:00Z", "2030-01-31 22:00:00 UTC", "2030-01-31t23:00+01:00"])
def test_a_start_is_read_in_its_zone(text):
    assert datetime.fromisoformat(parse_start(text)) == datetime(2030, 1, 31, 22, tzinfo=UTC)


@pytest.mark.parametrize(
    ("text", "advice"),
    [("2030-01-31 22:00", "Write 2030-01-31T22:00:00Z for UTC"), ("22:00Z", "a date"), ("", "a date")],
)
def test_a_start_that_would_need_a_guess_is_refused(text, advice):
    with pytest.raises(UserError, match=advice):
        parse_start(text)
