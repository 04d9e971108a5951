"""Follows the demo and describes what happens. It also starts the fault and, in a timed demo, works the switch."""

import math
from collections.abc import Callable
from enum import Enum
from typing import Protocol

from stormwatch.core.phrases import headline, percent, times
from stormwatch.core.switch_phrases import level_name
from stormwatch.detect.report import Document
from stormwatch.lab.demo import schedule
from stormwatch.lab.demo.capacity import HEALTHY_WORK_SECONDS, WORKERS
from stormwatch.lab.demo.history import WINDOW_SECONDS, CountsWindow, SecondCounts
from stormwatch.lab.demo.names import QUESTIONS_A_SECOND

_COLLAPSED_BELOW = 0.5
_STORM_LOAD = 2.5
_LASTING_SECONDS = 10
_RECOVERED_FROM = 0.95
_RECENT_SECONDS = 3
_OUTLIVED_AFTER = 10
# The hub says within this time whether a switch helped. Until then the demo avoids changing anything.
_VERDICT_SECONDS = 25
_HOLD_SECONDS = 5  # The demo releases the switch once users have been recovered for this long.
_RELEASE_WITH_SECONDS_LEFT = 20


class DemoEvent(Enum):
    """Something that the demo announces. Its value is the label on the screen."""

    FAULT = "fault"
    WARNING = "warning"
    DETECTED = "detected"  # The demo's hub has no receiver, so nobody is paged.
    COLLAPSE = "collapse"
    HEALED = "healed"
    OUTLIVED = "storm"
    AUTOPILOT = "autopilot"
    FLIPPED = "switch"
    ENFORCED = "enforced"
    VERDICT = "verdict"
    RECOVERED = "recovered"
    RELEASING = "releasing"
    RELEASED = "released"


class Controls(Protocol):
    """What the narrator can read from, and do to, the running demo."""

    def storm(self) -> Document | None: ...

    def switches(self) -> list[Document]: ...

    def flip(self) -> None: ...

    def release(self, switch_id: str) -> None: ...

    def set_work_seconds(self, seconds: float) -> None: ...


class Narrator:
    """Follows the demo's state and announces each event once. Times are whole seconds since the users began."""

    def __init__(
        self,
        controls: Controls,
        duration: float,
        say: Callable[[int, DemoEvent, str], None],
        *,
        fixed: bool = False,
        autopilot: bool = False,
    ) -> None:
        """If the duration is infinite, and the autopilot is not acting, the user works the switch."""
        self.duration = duration
        self.fixed = fixed  # The service uses stormwatch.retry, so the demo turns on no switch.
        self.autopilot = autopilot  # The hub's autopilot works the switch, so the demo does not.
        self.history: list[SecondCounts] = []
        # For each event, this holds the seconds that led up to its first occurrence.
        self.first: dict[DemoEvent, CountsWindow] = {}
        self.under_switch: CountsWindow | None = None  # These are the last seconds before the first release.
        self.errors_when_detected: float | None = None  # This is the error rate as the hub saw it.
        self.storm: Document | None = None
        self.switch: Document | None = None
        self._switches: list[Document] = []
        self._controls = controls
        self._say = say
        self._announced: set[tuple[object, ...]] = set()

    @property
    def now(self) -> int:
        return len(self.history)

    @property
    def switch_is_on(self) -> bool:
        return self.switch is not None and self.switch["state"] == "on"

    def since(self, event: DemoEvent) -> float:
        """Return the seconds since the event first happened, or minus infinity if it has not happened."""
        return self.now - self.first[event].end if event in self.first else -math.inf

    def advance(self) -> None:
        """Act on the latest `history` and the hub's state. If this raises HubError, the next call catches up."""
        self._script_the_fault()
        self._follow_the_storm()
        self._follow_the_switch()
        self._follow_the_users()
        if not (self.fixed or self.autopilot) and (self._is_time_to_flip() or self._is_time_to_release()):
            self.toggle()

    def toggle(self) -> None:
        """Release the switches that are on. If none is on, turn one on."""
        self._follow_the_switch()
        if self.switch_is_on:
            for switch in self._switches:
                if switch["state"] == "on":
                    self._controls.release(switch["id"])
        else:
            self._controls.flip()
        self._follow_the_switch()

    def _script_the_fault(self) -> None:
        if DemoEvent.FAULT not in self.first:
            if self.now >= schedule.CALM_SECONDS:
                capacity = QUESTIONS_A_SECOND * (1 - schedule.shortfall(self.duration))
                self._controls.set_work_seconds(WORKERS / capacity)
                text = f"The provider slows: it can serve {capacity:.1f} a second, and users ask {QUESTIONS_A_SECOND}."
                self._announce(DemoEvent.FAULT, text)
        elif DemoEvent.HEALED not in self.first and (
            # The autopilot meets the fault at its worst, so that any recovery is its own doing.
            (DemoEvent.COLLAPSE in self.first and not self.autopilot)
            or self.since(DemoEvent.FLIPPED) >= _VERDICT_SECONDS
            or (self.fixed and self.now >= schedule.end_of_a_fault_withstood(self.duration))
        ):
            self._controls.set_work_seconds(HEALTHY_WORK_SECONDS)
            capacity = WORKERS / HEALTHY_WORK_SECONDS
            self._announce(
                DemoEvent.HEALED, f"The fault is over: the provider can serve {capacity:.0f} a second again."
            )

    def _follow_the_storm(self) -> None:
        self.storm = storm = self._controls.storm()
        if storm and storm["paged_at"]:
            if DemoEvent.DETECTED not in self.first:
                self.errors_when_detected = storm["when_paged"]["error_rate"]
            text = f"{headline(storm, 'when_paged')}. With a receiver set up, this would page."
            self._announce(DemoEvent.DETECTED, text, storm["id"])
        elif storm:
            self._announce(DemoEvent.WARNING, headline(storm), storm["id"])
        for note in storm["autopilot"] if storm and self.autopilot else ():
            self._announce(DemoEvent.AUTOPILOT, note["text"], note["at"], note["text"])

    def _follow_the_switch(self) -> None:
        self._switches = self._controls.switches()
        before, was_on = self.switch, self.switch_is_on
        self.switch = switch = max(self._switches, key=lambda each: each["state"] == "on", default=None)
        released = DemoEvent.RELEASING in self.first or DemoEvent.RELEASED in self.first
        if was_on and not released and self.since(DemoEvent.FLIPPED) > 0:
            self.under_switch = CountsWindow.last(self.history, since=self.first[DemoEvent.FLIPPED].end)
        if switch is None:
            if before:
                self._announce(DemoEvent.RELEASED, "The switch is off, and retries are allowed again.", self.now)
        elif not self.switch_is_on:
            if was_on or not before:
                self._announce(
                    DemoEvent.RELEASING, "Retries come back for 10%, 25%, 50%, then all of the calls.", self.now
                )
        else:
            if not was_on:
                self._announce(DemoEvent.FLIPPED, switch["note"] or f"{level_name(switch)} is on.", self.now)
            if (enforcers := switch["enforcers"])["enforcing"]:
                text = (
                    f"{enforcers['enforcing']} of {enforcers['total']} processes apply it, with no restart or new code."
                )
                self._announce(DemoEvent.ENFORCED, text, switch["id"])
            if verdict := switch["verdict"]:
                self._announce(DemoEvent.VERDICT, verdict["text"], switch["id"], verdict["code"])

    def _follow_the_users(self) -> None:
        recent = CountsWindow.last(self.history, _RECENT_SECONDS)
        if recent.success is None or DemoEvent.FAULT not in self.first:
            return
        figures = f"{percent(recent.success)} of users get an answer, at {times(recent.load)} load"
        if recent.success < _COLLAPSED_BELOW and not self._may_be_a_stall(recent):
            self._announce(DemoEvent.COLLAPSE, f"Only {figures}.")
            if (healthy := self.since(DemoEvent.HEALED)) >= _OUTLIVED_AFTER and DemoEvent.FLIPPED not in self.first:
                self._announce(
                    DemoEvent.OUTLIVED, f"{healthy} s after the fault, {figures}. Retries are now the outage."
                )
        elif recent.success >= _RECOVERED_FROM and DemoEvent.COLLAPSE in self.first:
            self._announce(DemoEvent.RECOVERED, f"{figures}.")

    def _may_be_a_stall(self, recent: CountsWindow) -> bool:
        """Whether the failures may come from a stall of this machine, which is brief and does not multiply the load."""
        lasting = (CountsWindow.last(self.history, _LASTING_SECONDS).success or 0) < _COLLAPSED_BELOW
        return not lasting and (recent.load or 0) < _STORM_LOAD

    def _is_time_to_flip(self) -> bool:
        left = self.duration - self.now
        needed = DemoEvent.DETECTED in self.first and DemoEvent.FLIPPED not in self.first
        if not needed or math.isinf(left) or left < WINDOW_SECONDS:
            return False
        return self.since(DemoEvent.HEALED) >= schedule.OUTLIVE_SECONDS or left <= schedule.RECOVERY_SECONDS

    def _is_time_to_release(self) -> bool:
        left = self.duration - self.now
        if math.isinf(left) or left < _RELEASE_WITH_SECONDS_LEFT or DemoEvent.RELEASING in self.first:
            return False
        well_since = DemoEvent.RECOVERED if DemoEvent.COLLAPSE in self.first else DemoEvent.HEALED
        judged = DemoEvent.VERDICT in self.first or self.since(DemoEvent.FLIPPED) >= _VERDICT_SECONDS
        return self.switch_is_on and judged and self.since(well_since) >= _HOLD_SECONDS

    def _announce(self, event: DemoEvent, text: str, *occasion: object) -> None:
        """Announce an event, unless it has already been announced with the same `occasion`."""
        if (key := (event, *occasion)) not in self._announced:
            self._announced.add(key)
            self.first.setdefault(event, CountsWindow.last(self.history))
            self._say(self.now, event, text)
