"""Draws the demo in the terminal: events scroll above a live panel. In a pipe, a line is printed every few seconds."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from stormwatch.core.phrases import number, percent, times
from stormwatch.core.switch_phrases import level_name, state_sentence
from stormwatch.lab.demo.history import WINDOW_SECONDS, CountsWindow, clock
from stormwatch.lab.demo.names import QUESTIONS_A_SECOND
from stormwatch.lab.demo.narration import DemoEvent, Narrator
from stormwatch.lab.demo.summary import seconds

_STYLES = {
    DemoEvent.FAULT: "bold yellow",
    DemoEvent.WARNING: "bold yellow",
    DemoEvent.DETECTED: "bold white on red",
    DemoEvent.COLLAPSE: "bold red",
    DemoEvent.OUTLIVED: "bold red",
    DemoEvent.HEALED: "bold green",
    DemoEvent.RECOVERED: "bold green",
}
_BARS = "▁▂▃▄▅▆▇█"
_FULL_LOAD = 7  # This and the next value are the tops of the charts. A storm levels off near them.
_FULL_WAIT = 12
_WIDEST = 110
_BESIDE_THE_CHARTS = 38  # The labels and figures take this many columns.
_INTRODUCTION = (
    f"Each second, {QUESTIONS_A_SECOND} users ask a chat service a question, and it calls an LLM provider. It retries "
    "in two layers (3 attempts inside 5). Only the provider's fault is scripted."
)
_FIXED_INTRODUCTION = (
    f"Each second, {QUESTIONS_A_SECOND} users ask a chat service a question, and it calls an LLM provider. "
    "@stormwatch.retry keeps its retries within a budget. The provider's fault is the same as without --fixed."
)
_AUTOPILOT_WAITS = "The autopilot gives people two minutes to answer, but acts at once if the service collapses."


class Screen:
    """The demo's output in the terminal."""

    def __init__(self, console: Console, sign_in_url: str, flip_command: str, *, keyboard: bool) -> None:
        self._console = console
        self._sign_in_url = sign_in_url
        self._flip_command = flip_command
        self._keyboard = keyboard
        self._live = Live(console=console, auto_refresh=False, transient=True) if console.is_interactive else None
        self._line_at = 0
        self._autopilot = False

    @contextmanager
    def showing(self, *, fixed: bool = False, autopilot: bool = False) -> Iterator[None]:
        self._autopilot = autopilot
        self._console.print(_FIXED_INTRODUCTION if fixed else _INTRODUCTION, soft_wrap=False)
        self._console.print(Text.assemble("\nWatch it live: ", (self._sign_in_url, "underline"), "\n"))
        with self._live or nullcontext():
            yield

    def say(self, now: int, event: DemoEvent, text: str) -> None:
        label = event.value.upper()
        padding = " " * (11 - len(label))
        head = Text.assemble((f"{clock(now):>5}  ", "dim"), (label, _STYLES.get(event, "bold cyan")), padding)
        self._print_beside(head, text)
        if event is DemoEvent.DETECTED and self._autopilot:
            self._print_beside(Text(" " * len(head)), _AUTOPILOT_WAITS)
        elif event in (DemoEvent.DETECTED, DemoEvent.OUTLIVED):
            enter = "press Enter here, " if self._keyboard else ""
            self._print_beside(Text(" " * len(head)), f"To stop it, {enter}open the kill switch on the page, or run:")
            # The command is never wrapped, so that it can be copied.
            self._console.print(Text(f"  {self._flip_command}", "bold"))

    def complain(self, text: str) -> None:
        self._console.print(Text(text, "yellow"))

    def show(self, narrator: Narrator) -> None:
        if self._live:
            self._live.update(self._panel(narrator), refresh=True)

    def log(self, narrator: Narrator) -> None:
        if not self._live and narrator.now - self._line_at >= WINDOW_SECONDS:
            self._line_at, recent = narrator.now, CountsWindow.last(narrator.history)
            self._console.print(
                f"{clock(narrator.now):>5}  asked {number(recent.asked):>2}/s  attempts "
                f"{number(recent.attempts):>3}/s  "
                f"load {times(recent.load):>5}  answered {percent(recent.success):>5}  wait {seconds(recent.wait):>6}"
            )

    def _print_beside(self, head: Text, text: str) -> None:
        if self._live is None:
            self._console.print(head + Text(text))
        else:
            row = Table.grid()
            row.add_column(no_wrap=True)
            row.add_column(overflow="fold")
            row.add_row(head, Text(text))
            self._console.print(row, soft_wrap=False)

    def _panel(self, narrator: Narrator) -> RenderableType:
        width = min(self._console.width, _WIDEST)
        ends = range(1, narrator.now + 1)[-max(width - _BESIDE_THE_CHARTS, 1) :]
        each = [CountsWindow.last(narrator.history[max(end - 2, 0) : end]) for end in ends]
        recent, top = CountsWindow.last(narrator.history, 3), _FULL_LOAD * QUESTIONS_A_SECOND
        rows = Table.grid(padding=(0, 2))
        rows.add_column(no_wrap=True, width=16)
        rows.add_column(no_wrap=True, width=14, justify="right", style="bold")
        rows.add_column(no_wrap=True)
        rows.add_row("Users ask", f"{number(recent.asked)}/s", _chart([(w.asked, "cyan") for w in each], top))
        rows.add_row(
            "Provider gets",
            Text(f"{times(recent.load)}  {number(recent.attempts):>3}/s", _load_colour(recent)),
            _chart([(w.attempts, _load_colour(w)) for w in each], top),
        )
        rows.add_row("Users wait", seconds(recent.wait), _chart([(w.wait, "cyan") for w in each], _FULL_WAIT))
        rows.add_row(
            "Users answered",
            Text(percent(recent.success), _success_colour(recent)),
            _chart([(w.success, _success_colour(w)) for w in each], 1),
        )
        state, colour = _state(narrator)
        length = "" if math.isinf(narrator.duration) else f" of {clock(narrator.duration)}"
        panel = Panel(
            Group(rows, Text(), Text(self._advice(narrator), no_wrap=False, overflow="fold")),
            title=Text(state, f"bold {colour}"),
            title_align="left",
            subtitle=Text(f"{clock(narrator.now)}{length}, Ctrl-C stops", "dim"),
            subtitle_align="right",
            border_style=colour,
            width=width,
        )
        return Group(Text(), panel)

    def _advice(self, narrator: Narrator) -> str:
        press = "Press Enter" if self._keyboard else "Use the page"
        by_itself = math.isfinite(narrator.duration)
        if narrator.autopilot and narrator.switch and narrator.switch_is_on:
            return narrator.switch["note"] or f"The switch is held until the provider is healthy. {press} to overrule."
        if narrator.autopilot and DemoEvent.DETECTED in narrator.first and DemoEvent.FLIPPED not in narrator.first:
            return _AUTOPILOT_WAITS
        if narrator.switch_is_on:
            if DemoEvent.COLLAPSE in narrator.first and DemoEvent.RECOVERED not in narrator.first:
                return "No retries go out. Calls that began during the storm are still finishing."
            return f"No retries go out. {press} to release the switch."
        if narrator.switch:
            return narrator.switch["note"] or "Each step of the release waits until the provider is healthy."
        if DemoEvent.RELEASED in narrator.first:
            return f"That was the whole demo. {press} to turn the switch on again."
        if DemoEvent.COLLAPSE in narrator.first:
            return f"{press} to switch retries off" + (", or the demo will." if by_itself else ".")
        if DemoEvent.DETECTED in narrator.first:
            return f"{press} to switch retries off, or wait and see what the storm does."
        if narrator.fixed and DemoEvent.FAULT in narrator.first:
            healed = DemoEvent.HEALED in narrator.first
            return "The fault is over." if healed else "Retries stay within their budget, so the provider stays up."
        return "Watch what the provider gets." if DemoEvent.FAULT in narrator.first else "A fault is coming."


def _state(narrator: Narrator) -> tuple[str, str]:
    """Return the panel's title and colour, from the state that the hub reports."""
    storm, switch = narrator.storm, narrator.switch
    if switch:
        return f"Switch {level_name(switch)}. {state_sentence(switch)}", "cyan"
    if storm is None or storm["state"] == "resolved":
        return "No storm", "green"
    if DemoEvent.RELEASED in narrator.first and _load_colour(CountsWindow.last(narrator.history)) == "green":
        return "Released: the hub closes a storm after five calm minutes", "green"
    errors = f"errors over the last minute: {percent(storm['latest']['error_rate'])}"
    return (f"Retry storm; {errors}", "red") if storm["paged_at"] else (f"Warning; {errors}", "yellow")


def _chart(points: Sequence[tuple[float | None, str]], top: float) -> Text:
    def bar(value: float | None) -> str:
        return " " if value is None else _BARS[min(int(value / top * len(_BARS)), len(_BARS) - 1)]

    return Text.assemble(*((bar(value), colour) for value, colour in points))


def _load_colour(window: CountsWindow) -> str:
    load = window.load or 0
    return "green" if load < 1.2 else "yellow" if load < 2 else "red"


def _success_colour(window: CountsWindow) -> str:
    success = 1 if window.success is None else window.success
    return "green" if success >= 0.99 else "yellow" if success >= 0.9 else "red"
