"""`stormwatch session` shows who is signed in to the web UI, and signs them out."""

from typing import Annotated

import typer

from stormwatch.cli.common import HubOption, JsonOption, ask_hub, output, print_json
from stormwatch.core.phrases import plural
from stormwatch.link.connection import DEFAULT_HUB

_PATH = "/api/v1/sessions"

_HELP = """List and end the sessions of the browsers that are signed in to the hub.

Example: stormwatch session end someone@example.com
"""
app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help=_HELP)


@app.command("list")
def list_sessions(hub: HubOption = DEFAULT_HUB, as_json: JsonOption = False) -> None:
    """Show who is signed in, and until when.

    Example: stormwatch session list
    """
    sessions = ask_hub(hub, "GET", _PATH)
    if as_json:
        print_json(sessions)
    else:
        lines = [f"until {each['expires_at']}  {each['role']:<8}  {each['name']}" for each in sessions]
        output.print("\n".join(lines) or "Nobody is signed in.")


@app.command()
def end(
    name: Annotated[str, typer.Argument(metavar="NAME", help="An e-mail address, or a name from the list.")] = "",
    everyone: Annotated[bool, typer.Option("--all", help="Sign out everyone.")] = False,
    hub: HubOption = DEFAULT_HUB,
) -> None:
    """Sign someone out of every browser. They can sign in again, unless their access has been taken away.

    Example: stormwatch session end someone@example.com
    """
    ended = ask_hub(hub, "POST", f"{_PATH}/end", {"name": name, "all": everyone})["ended"]
    output.print(f"The hub ended {plural(ended, 'session')}.")
