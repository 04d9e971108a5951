"""`stormwatch demo` runs a real retry storm on this machine."""

import math
import os
from typing import Annotated

import typer

from stormwatch.cli.common import UserError, output, parse_duration

_FOR = "Run unattended for this long, such as 3m, and turn the kill switch on automatically. Default: until Ctrl-C."
_LISTEN = "Where the hub listens. Default: 127.0.0.1:9310, or a free port if that is taken."
_FIXED = "Run the same fault against a service that uses @stormwatch.retry, to show the lasting fix."
_AUTOPILOT = "Leave the storm to the hub's autopilot, which sets the switch and releases it."


def demo(
    duration: Annotated[str | None, typer.Option("--for", metavar="TIME", help=_FOR)] = None,
    listen: Annotated[str | None, typer.Option(metavar="HOST:PORT", help=_LISTEN)] = None,
    fixed: Annotated[bool, typer.Option("--fixed", help=_FIXED)] = False,
    autopilot: Annotated[bool, typer.Option("--autopilot", help=_AUTOPILOT)] = False,
) -> None:
    """Watch a real retry storm on this machine, and switch it off.

    Example: stormwatch demo --for 3m
    """
    if os.name != "posix":
        raise UserError("The demo needs Linux or macOS. On Windows, run it under WSL.")
    from stormwatch.lab.demo.run import run

    seconds = math.inf if duration is None else parse_duration(duration)
    if seconds < 1:
        raise UserError(f"--for takes 1s or more, not {duration!r}. Use 3m to see the whole demo.")
    run(output, seconds, listen, fixed=fixed, autopilot=autopilot)
