"""Runs the demo until its time is up or it is told to stop."""

import signal
import time
from contextlib import suppress
from types import FrameType

from rich.console import Console

from stormwatch.lab.demo import keyboard
from stormwatch.lab.demo.narration import Narrator
from stormwatch.lab.demo.processes import DemoProcesses, running_processes
from stormwatch.lab.demo.screen import Screen
from stormwatch.lab.demo.summary import summary
from stormwatch.link.connection import HubError

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_POLL_SECONDS = 0.1
_OVERTIME_SECONDS = 10  # A frozen process reports no more seconds, and must not keep the demo running.


def run(console: Console, duration: float, listen: str | None, *, fixed: bool = False, autopilot: bool = False) -> None:
    """Raises DemoError if a process cannot start, or stops."""
    for number in _STOP_SIGNALS:
        if not (number is signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN):  # nohup ignores SIGHUP.
            signal.signal(number, _interrupt)
    console.print("Starting a hub, a provider, a chat service and its users...")
    with suppress(KeyboardInterrupt), running_processes(listen, fixed=fixed, autopilot=autopilot) as processes:
        screen = Screen(console, processes.sign_in_url, processes.flip_command, keyboard=keyboard.attended())
        narrator = Narrator(processes, duration, screen.say, fixed=fixed, autopilot=autopilot)
        with suppress(KeyboardInterrupt), keyboard.unechoed(), screen.showing(fixed=fixed, autopilot=autopilot):
            _play(processes, narrator, screen)
        if narrator.history:
            console.print(summary(narrator), soft_wrap=False)


def _play(processes: DemoProcesses, narrator: Narrator, screen: Screen) -> None:
    deadline = time.monotonic() + narrator.duration + _OVERTIME_SECONDS
    last_error = ""
    while narrator.now < narrator.duration and time.monotonic() < deadline:
        pressed = keyboard.enter_pressed(within=_POLL_SECONDS)
        seconds = processes.new_seconds()
        if not (pressed or seconds):
            continue
        narrator.history += seconds
        screen.log(narrator)
        try:
            if pressed:
                narrator.toggle()
            narrator.advance()
            last_error = ""
        except HubError as error:
            if last_error != (last_error := str(error)):
                screen.complain(last_error)
        screen.show(narrator)


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Stop the demo. Further signals are ignored, so that a second Ctrl-C does not cut the clean-up short."""
    for each in _STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    raise KeyboardInterrupt
