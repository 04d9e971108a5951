from tests.support.autopilot import collapsed
from tests.support.browser import served
from tests.support.clocked_hub import OPERATOR_TOKEN


def test_its_notes_are_read_and_it_is_paused_from_the_terminal(hub, stormwatch_command, monkeypatch):
    hub.run(15, collapsed(hub))
    with served(hub.app) as address:
        monkeypatch.setenv("STORMWATCH_HUB", address)
        monkeypatch.setenv("STORMWATCH_TOKEN", OPERATOR_TOKEN)

        for command in (("status",), ("autopilot", "status")):
            assert "would have set no-retries on every call of chat" in stormwatch_command(*command).out
        assert "paused it" in stormwatch_command("autopilot", "pause", "--reason", "a load test").out
        report = stormwatch_command("autopilot", "status", "--json").json
        assert (report["paused"]["reason"], report["notes"][0]["action"]) == ("a load test", "would_cut")
        assert "mode shadow" in stormwatch_command("autopilot", "resume").out


def test_a_rehearsal_shows_what_it_did_beside_the_same_run_without_it(stormwatch_command):
    run = stormwatch_command("simulate", "quota-downgrade", "--autopilot", "--rate", "8", "--for", "70s", "--json")

    simulation = run.json["simulation"]
    assert [each["action"] for each in simulation["autopilot"]][:2] == ["cut", "kept"]
    assert simulation["timeline"][-1]["goodput"] > 1 > simulation["timeline"][-1]["goodput_without_autopilot"]
    for other in (("--live",), ("--switch-at", "1m")):
        assert stormwatch_command("simulate", "quota-downgrade", "--autopilot", *other).status == 2
