"""What the demo does and says, given what it measures, and the provider's queues."""

import io
import math
import random
from collections import Counter

import pytest
from rich.console import Console

from stormwatch.lab.demo import schedule
from stormwatch.lab.demo.capacity import HEALTHY_WORK_SECONDS, Capacity
from stormwatch.lab.demo.history import SecondCounts
from stormwatch.lab.demo.narration import DemoEvent, Narrator
from stormwatch.lab.demo.screen import Screen
from stormwatch.lab.demo.summary import summary
from stormwatch.link.connection import HubError

CALM = SecondCounts(asked=20, attempts=20, answered=20, waited=10)
RETRYING = SecondCounts(asked=20, attempts=50, answered=20, waited=40)
COLLAPSED = SecondCounts(asked=20, attempts=120, failed=20, waited=240)
EVIDENCE = {"basis": "retries", "amplification": 2.5, "error_rate": 0.002}
EDGE = {"environment": "", "site": "", "service": "chat", "target": "llm:80", "model": "m"}
PAGED = {"id": "a", "state": "active", "paged_at": "then", "latest": EVIDENCE, "when_paged": EVIDENCE, **EDGE}


class World:
    """Stands in for the stage: paged at 25 s, collapsed from 50 s, and well 12 s after a flip."""

    def __init__(self, duration, *, switch_works=True, heals_by_itself=False, away=(), autopilot=False):
        self.story = Narrator(self, duration, lambda now, moment, text: self.said.append(moment), autopilot=autopilot)
        self.said, self.speeds, self.live = [], [], []
        self.flipped_at = self.released_at = math.inf
        self._switch_works, self._heals_by_itself, self._away = switch_works, heals_by_itself, away

    def play(self, until):
        while self.story.now < until:
            self.story.history.append(self._second(self.story.now))
            try:
                self.story.advance()
            except HubError:
                assert self.story.now in self._away
        return self

    def summary(self):
        console = Console(file=io.StringIO(), width=100)
        console.print(summary(self.story))
        return console.file.getvalue()

    def _second(self, now):
        flipped_at = self.flipped_at if self._switch_works else math.inf
        if now < 15 or now >= flipped_at + 12 or (self._heals_by_itself and now >= 56):
            return CALM
        return RETRYING if now < 50 or flipped_at < 50 else COLLAPSED

    def storm(self):
        if self.story.now in self._away:
            raise HubError("away")
        notes = [{"at": "then", "text": "It set a switch."}] if self.live else []
        return PAGED | {"autopilot": notes} if self.story.now >= 25 else None

    def switches(self):
        return [] if self.story.now >= self.released_at + 45 else [dict(switch) for switch in self.live]

    def flip(self):
        self.flipped_at = self.story.now
        switch = {"id": "s", "level": "no-retries", "state": "on", "note": "", "verdict": None, "released": 0.1}
        self.live.append({**switch, "seconds_left": 60, "enforcers": {"enforcing": 1, "total": 1}})

    def release(self, switch_id):
        self.released_at = self.story.now
        self.live[0]["state"] = "releasing"

    def set_work_seconds(self, seconds):
        self.speeds.append(seconds)


def test_with_time_enough_the_demo_flips_after_the_fault_and_releases_after_recovery():
    world = World(180).play(180)
    names = "FAULT DETECTED COLLAPSE HEALED OUTLIVED FLIPPED ENFORCED RECOVERED RELEASING RELEASED"
    assert [moment.name for moment in world.said] == names.split()
    assert world.speeds == [pytest.approx(16 / 19.2), HEALTHY_WORK_SECONDS]
    assert "Detected at 0:25, with errors at 0.2%, 27 s before the service collapsed." in world.summary()
    assert "outlived its fault by 14 s" in world.summary()
    assert "recovered 15 s after the flip" in world.summary()


def test_with_no_duration_the_switch_is_left_to_the_user():
    world = World(math.inf).play(300)
    assert not world.live
    assert "The switch was not flipped." in world.summary()
    world.story.toggle()
    world.play(600)
    assert DemoEvent.RECOVERED in world.said
    assert world.released_at == math.inf


def test_a_flip_by_the_user_is_not_repeated_and_the_fault_still_ends():
    world = World(180).play(30)
    world.flip()
    world.play(180)
    assert len(world.live) == 1
    assert world.speeds[-1] == HEALTHY_WORK_SECONDS
    assert "before any collapse" in world.summary()
    assert "recovered" not in world.summary()


def test_a_switch_that_does_nothing_gets_no_credit_and_is_not_released():
    world = World(180, switch_works=False).play(180)
    assert "had not recovered" in world.summary()
    assert "until the switch" not in world.summary()
    assert world.released_at == math.inf


def test_a_storm_that_ends_by_itself_is_not_said_to_have_needed_the_switch():
    world = World(180, heals_by_itself=True).play(180)
    assert DemoEvent.OUTLIVED not in world.said
    assert "outlived" not in world.summary()
    assert "after the flip" not in world.summary()


@pytest.mark.parametrize(("seconds", "collapse"), [(3, False), (6, True)])
def test_failures_with_no_rise_in_load_are_a_collapse_only_if_they_last(seconds, collapse):
    world = World(180).play(10)
    for _ in range(seconds):
        world.story.history.append(SecondCounts(asked=20, attempts=22, failed=20, waited=40))
        world.story.advance()
    assert (DemoEvent.COLLAPSE in world.said) == collapse


def test_the_story_goes_on_after_the_hub_was_away():
    assert World(180, away=range(20, 30)).play(180).said == World(180).play(180).said


@pytest.mark.parametrize("duration", [1, 4, 5, 6, 20, 26, 30, 31, 45, 60, 75, 100, 120, 600])
def test_any_duration_is_drawn_and_summed_up_with_only_what_happened(duration):
    world = World(duration).play(duration)
    text = world.summary()
    assert ("When detected" in text) == (duration >= 25)
    assert ("With the switch" in text) == ("Before the switch" in text) == bool(world.live) == (duration >= 30)
    assert ("Users recovered" in text) == (DemoEvent.RECOVERED in world.said)
    assert "unknown" not in text
    assert 0 < schedule.shortfall(duration) <= 0.15

    for width in (20, 80, 300):
        console = Console(file=io.StringIO(), width=width, force_terminal=True, force_interactive=True, _environ={})
        screen = Screen(console, "link", "command", keyboard=True)
        with screen.showing():
            screen.show(world.story)
        assert "Ctrl-C stops" in console.file.getvalue() or width == 20


def outcomes(rate, work_seconds=HEALTHY_WORK_SECONDS):
    """Of 100 s of even arrivals, how many a second get each status within the service's timeout."""
    capacity = Capacity(random.Random(1))
    capacity.work_seconds = work_seconds
    fates = [(at, *capacity.admit(at)) for at in (n / rate for n in range(100 * rate))]
    counts = Counter(status if ready_at - at <= 2 else "late" for at, status, ready_at in fates)
    return {fate: count / 100 for fate, count in counts.items()}


def test_a_healthy_provider_serves_twice_the_users():
    assert outcomes(39) == {200: 39}


def test_a_slow_provider_turns_away_what_it_has_no_room_for():
    assert outcomes(30, work_seconds=0.8) == {200: pytest.approx(20, abs=0.3), 429: pytest.approx(10, abs=0.3)}


def test_a_healthy_provider_answers_almost_nobody_in_time_under_a_storms_load():
    assert outcomes(120)["late"] > 118


def test_with_the_autopilot_the_demo_works_no_switch_and_ends_the_fault_only_after_the_cut():
    world = World(180, autopilot=True).play(until=100)
    assert (world.live, DemoEvent.COLLAPSE in world.said, DemoEvent.HEALED in world.said) == ([], True, False)

    world.flip()
    world.play(until=180)

    assert (world.said.count(DemoEvent.AUTOPILOT), DemoEvent.HEALED in world.said) == (1, True)
    assert world.live[0]["state"] == "on"
