"""`stormwatch silence` holds back pages for a time, and `stormwatch ack` says who has a storm."""

from typing import Annotated, Any
from urllib.parse import quote

import typer

from stormwatch.cli.common import (
    HubOption,
    JsonOption,
    StartOption,
    ask_hub,
    errors,
    output,
    parse_duration,
    parse_start,
    print_json,
)
from stormwatch.core.phrases import edge_name, plural
from stormwatch.core.policy import ANY
from stormwatch.core.silence_phrases import handling_sentences, silence_sentence
from stormwatch.core.switch_phrases import scope_name
from stormwatch.link.connection import DEFAULT_HUB

_PATH = "/api/v1/silences"

_HELP = """Add, list and end silences. While a silence lasts, storms in its scope are still shown, but page nobody.

Example: stormwatch silence add --for 2h --service chat --reason "database upgrade"
"""
app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help=_HELP)

_Why = Annotated[str, typer.Option(help="Why you are doing this. It goes in the audit log.")]
_Name = Annotated[str, typer.Option(help="Limit the silence to this exact name. * matches any.")]


@app.command()
def add(
    duration: Annotated[str, typer.Option("--for", metavar="DURATION", help="How long, such as 30m or 2h.")],
    reason: _Why,
    environment: _Name = ANY,
    site: _Name = ANY,
    service: _Name = ANY,
    target: _Name = ANY,
    model: _Name = ANY,
    route: _Name = ANY,
    client: _Name = ANY,
    at: StartOption = None,
    yes: Annotated[bool, typer.Option("--yes", help="Allow the silence to cover several environments.")] = False,
    hub: HubOption = DEFAULT_HUB,
    as_json: JsonOption = False,
) -> None:
    """Stop the storms in a scope from paging. One that is still open when the silence ends pages then.

    Example: stormwatch silence add --for 2h --target db:5432 --reason "database upgrade"
    """
    scope = {"environment": environment, "site": site, "service": service, "target": target, "model": model}
    request = {
        "scope": scope | {"route": route, "client": client},
        "reason": reason,
        "starts_at": parse_start(at),
        "seconds": parse_duration(duration),
        "confirm": yes,
    }
    silence = ask_hub(hub, "POST", _PATH, request)
    _show(silence, as_json)
    if not as_json:
        output.print(f"To end it early: stormwatch silence end {silence['id']}")


@app.command("list")
def list_silences(
    ended: Annotated[bool, typer.Option("--ended", help="Show ended silences too.")] = False,
    hub: HubOption = DEFAULT_HUB,
    as_json: JsonOption = False,
) -> None:
    """Show the silences that are in force, and those that have yet to start.

    Example: stormwatch silence list
    """
    silences = ask_hub(hub, "GET", _PATH + ("?ended=true" if ended else ""))
    if as_json:
        print_json(silences)
    elif not silences:
        output.print("Nothing is silenced.")
    else:
        for silence in silences:
            _show(silence, as_json)


@app.command()
def end(
    silence_id: Annotated[str, typer.Argument(metavar="ID", help="Its id, as `stormwatch silence list` shows it.")],
    reason: _Why = "",
    hub: HubOption = DEFAULT_HUB,
    as_json: JsonOption = False,
) -> None:
    """End a silence now, or cancel one that has not started. The storms that it held back page at once.

    Example: stormwatch silence end 3f9a1c07
    """
    _show(ask_hub(hub, "POST", f"{_PATH}/{_in_path(silence_id)}/end", {"reason": reason}), as_json)


def ack(
    storm_id: Annotated[str, typer.Argument(metavar="STORM_ID", help="Its id, as `stormwatch status` shows it.")],
    note: Annotated[str, typer.Option(help="What you are doing about it. Everyone sees this.")] = "",
    hub: HubOption = DEFAULT_HUB,
    as_json: JsonOption = False,
) -> None:
    """Say that you are handling a storm and the rest of its incident.

    The web pages show your name, PagerDuty is told, and the autopilot sets no switch on it for 30 minutes.

    Example: stormwatch ack 3f9a1c07d2e4 --note "calling the provider"
    """
    storm = ask_hub(hub, "POST", f"/api/v1/storms/{_in_path(storm_id)}/ack", {"note": note})
    if as_json:
        print_json(storm)
        return
    output.print(f"Storm {storm['id']}: {edge_name(storm)}", style="bold")
    for sentence in handling_sentences(storm):
        output.print(f"  {sentence}")


def _in_path(name: str) -> str:
    return quote(name, safe="", errors="replace")


def _show(silence: Any, as_json: bool) -> None:
    if as_json:
        print_json(silence)
    else:
        output.print(f"Silence {silence['id']} for {scope_name(silence['scope'])}", style="bold")
        output.print(f"  {silence_sentence(silence)} Added by {silence['actor']}: {silence['reason']}")
        if silence["storms"]:
            output.print(f"  It covers {plural(len(silence['storms']), 'open storm')}.")
    for warning in silence["warnings"]:
        errors.print(f"Warning: {warning}", style="yellow")
