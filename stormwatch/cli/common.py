"""Options, output and helpers that several commands share."""

import json
import logging
import re
import signal
import threading
from contextlib import closing
from datetime import datetime
from typing import Annotated, Any

import typer
from rich.console import Console

from stormwatch.core.errors import ExplainedError
from stormwatch.hub.auth.local import local_token
from stormwatch.link.connection import HubAddress, HubConnection

# Names come from other people's spans and logs, so nothing in them is read as markup.
output = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
errors = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

HubOption = Annotated[str, typer.Option("--hub", envvar="STORMWATCH_HUB", metavar="URL", help="The hub to talk to.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
_START = "When to start, with the date and the zone, such as 2030-01-31T22:00Z or 2030-01-31T23:00+01:00. Default: now."
StartOption = Annotated[str | None, typer.Option("--at", metavar="TIME", help=_START)]


class UserError(ExplainedError):
    """A mistake in the user's command or input."""


def hub_address(hub: str) -> HubAddress:
    """Return the hub's address, with the token from the environment or else from this user's own hub."""
    address = HubAddress.resolve(hub)
    return address if address.token else HubAddress(address.given, local_token(address.url.partition(",")[0]))


def ask_hub(hub: str, method: str, path: str, body: object = None) -> Any:
    """Send one request to the hub's API, and return its JSON reply. Raises HubError."""
    with closing(HubConnection(hub_address(hub), timeout=20)) as connection:
        return connection.request(method, path, None if body is None else json.dumps(body).encode())


def start_logging(level: int = logging.INFO) -> None:
    """Send stormwatch's log to standard error, for a command that keeps running."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%dT%H:%M:%S%z")
    logging.getLogger("stormwatch").setLevel(level)


def stop_on_signal() -> threading.Event:
    """Return an event that Ctrl-C or SIGTERM sets."""
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        # The handler may interrupt code that holds the event's lock, so another thread must set the event.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    return stop


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def parse_duration(text: str) -> float:
    """Return the seconds in `90s`, `15m` or `1h30m`. A bare number is refused, because its unit would be a guess."""
    units = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
    part = r"(\d+(?:\.\d+)?) ?([smhd]) ?"
    if not re.fullmatch(f"(?:{part})+", text.strip().lower()):
        raise UserError(f"A duration looks like 90s, 15m or 1h30m, not {text!r}.")
    return sum(float(amount) * units[unit] for amount, unit in re.findall(part, text.lower()))


def parse_start(text: str | None) -> str | None:
    """Return the time of `--at` in ISO 8601. A time with no zone is refused, because its zone would be a guess."""
    if text is None:
        return None
    try:
        time = datetime.fromisoformat(re.sub(r" ?(UTC|Z)$", "Z", text.strip().upper()))
        if time.tzinfo:
            return time.isoformat()
        local = time.astimezone().isoformat()
    except (ValueError, OverflowError):
        raise UserError(f"--at takes a date, a time and a zone, such as 2030-01-31T22:00Z, not {text!r}.") from None
    raise UserError(f"--at needs a zone. Write {time.isoformat()}Z for UTC, or {local} for this machine's time.")
