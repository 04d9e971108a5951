"""The autopilot on real processes, with nobody present. What it achieved is read from the provider's own record.

Each test takes minutes. Run them with `-s` to see their figures.
"""

import random
import time
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from tests.end_to_end.fleet import Fleet, running_fleet
from tests.end_to_end.provider import Provider
from tests.end_to_end.test_four_apps import ANSWERS_A_SECOND, check_ready, until
from tests.support.paging import receiver
from tests.support.upstream import running_upstream
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slower, pytest.mark.timeout(900)]


class FlakyProvider(Provider):
    """It fails a share of the requests at random, however few there are."""

    failing = 0.0
    _random = random.Random(1)

    def _admits(self, now):
        return self._random.random() >= self.failing


@contextmanager
def unattended(real_hub, folder, provider, wait):
    """Give a hub in the mode act, the provider's server, and the server that receives the pages."""
    with running_upstream(provider) as server, running_upstream() as pager:
        table = f'[autopilot]\nmode = "act"\nwait_seconds = {wait}'
        config = folder / "stormwatch.toml"
        config.write_text(f"{receiver('webhook', pager)}\n{table}")
        hub = real_hub("--config", str(config)).start()
        try:
            yield hub, server, pager
        finally:
            for entry in hub.ask("/api/v1/audit")[::-1]:
                print(entry["at"], entry["actor"], entry["action"], entry["detail"].get("scope"), entry["reason"])


def when(hub, action, timeout=180):
    """Wait until the autopilot has done this, and return the time at which that was seen."""
    eventually(lambda: [each for each in hub.ask("/api/v1/audit") if each["action"] in action.split()], timeout)
    return time.time()


def answers_a_second(record):
    return sum(entry.answered for entry in record.entries) / record.seconds


def show(**records):
    for name, record in records.items():
        print(f"{name}: {record.rate:.1f} requests and {answers_a_second(record):.2f} answers a second")


def test_where_load_is_the_cause_answers_come_back_within_a_minute(real_hub, tmp_path):
    provider = Provider()
    with (
        unattended(real_hub, tmp_path, provider, 120) as (hub, server, _),
        running_fleet(tmp_path, hub.url, server.url) as fleet,
    ):
        until(check_ready, fleet)
        fleet.let_users_in()
        time.sleep(10)

        provider.capacity, fault_at = ANSWERS_A_SECOND, time.time()
        acted_at = when(hub, "switch_set switch_tried")
        time.sleep(70)

        before = provider.record(since=fault_at + 3, until=acted_at)
        after = provider.record(since=acted_at + 50)
        print(f"It acted {acted_at - fault_at:.0f} s after the fault.")
        show(before=before, soon=provider.record(acted_at + 20, acted_at + 40), after=after)
        assert after.requests_per_call == {1}
        assert answers_a_second(after) > max(2 * answers_a_second(before), 0.5)


def test_where_load_is_not_the_cause_its_trial_is_undone_and_costs_little(real_hub, tmp_path):
    provider = FlakyProvider()
    with (
        unattended(real_hub, tmp_path, provider, 30) as (hub, server, _),
        running_fleet(tmp_path, hub.url, server.url) as fleet,
    ):
        until(check_ready, fleet)
        fleet.let_users_in()
        time.sleep(10)

        provider.failing, fault_at = 0.5, time.time()
        tried_at = when(hub, "switch_tried")
        undone_at = when(hub, "switch_released_now")
        time.sleep(fault_at + 300 - time.time())
        provider.failing = 0
        time.sleep(10)

        entries = provider.record(since=fault_at).entries
        calls = {entry.prompt for entry in entries if entry.is_first}
        lost = calls - {entry.prompt for entry in entries if entry.answered}
        # Every app makes at least three attempts, so a call that was lost with fewer was lost to a switch.
        cut_short = [prompt for prompt in lost if sum(entry.prompt == prompt for entry in entries) < 3]
        print(f"The trial lasted {undone_at - tried_at:.0f} s. Of {len(calls)} calls, it cut {len(cut_short)} short.")
        assert undone_at - tried_at <= 30
        assert 0 < len(cut_short) < 0.01 * len(calls)
        assert "switch_kept" not in [each["action"] for each in hub.ask("/api/v1/audit")]


def test_the_overnight_incident_ends_with_the_storm_cut_the_switch_released_and_a_post_mortem(real_hub, tmp_path):
    provider = Provider(refusal=429)
    with unattended(real_hub, tmp_path, provider, 120) as (hub, server, pager), ExitStack() as cleanup:
        fleet = Fleet(tmp_path, cleanup)
        for app in ("llm_gateway", "indexer"):
            fleet.start(app, hub.url, server.url)
        eventually(lambda: len(provider.record().entries) > 100, 120)

        provider.capacity, fault_at = 4, time.time()
        acted_at = when(hub, "switch_set switch_tried")
        time.sleep(90)
        held = provider.record(since=acted_at + 60)
        assert {each["state"] for each in hub.ask("/api/v1/switches")} == {"on"}

        provider.capacity, healed_at = None, time.time()
        eventually(lambda: not hub.ask("/api/v1/switches"), 180)
        print(f"It acted in {acted_at - fault_at:.0f} s, and was off {time.time() - healed_at:.0f} s after the fault.")
        show(storm=provider.record(acted_at - 5, acted_at), held=held)
        assert held.requests_per_call == {1}
        assert answers_a_second(held) > 3

        eventually(lambda: all(storm["ended_at"] for storm in hub.ask("/api/v1/storms")), 400)
        storm = hub.ask("/api/v1/storms")[-1]
        story = httpx.get(f"{hub.url}/storms/{storm['id']}/summary.md").raise_for_status().text
        print(story)
        moments = ["became critical", "accepted the page", "autopilot: Kept", "autopilot: Began to release", "Ended"]
        places = [story.index(moment, story.index("### Timeline")) for moment in moments]
        assert places == sorted(places)
        assert any(b"The autopilot" in request.body for request in pager.received)
