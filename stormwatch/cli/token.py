"""`stormwatch token` manages the tokens that give access to the hub."""

from typing import Annotated, Any
from urllib.parse import quote

import typer

from stormwatch.cli.common import HubOption, JsonOption, ask_hub, errors, output, parse_duration, print_json
from stormwatch.core.access_scope import AccessScope
from stormwatch.core.policy import ANY
from stormwatch.hub.auth.roles import Role
from stormwatch.link.connection import DEFAULT_HUB

_PATH = "/api/v1/tokens"

_HELP = """Create, list and revoke the tokens that give access to the hub.

Example: stormwatch token create prod-apps --role agent
"""
app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help=_HELP)

_Name = Annotated[str, typer.Argument(metavar="NAME", help="Who or what holds it. The audit log shows this name.")]
_Patterns = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATTERN", help="Limit it to the names that match, such as 'payments-*'. You can repeat this."
    ),
]
_For = Annotated[str | None, typer.Option("--for", metavar="DURATION", help="Make it expire after this, such as 30d.")]


@app.command()
def create(
    name: _Name,
    role: Annotated[Role, typer.Option(help="An agent sends counts, a viewer reads, and an operator does everything.")],
    service: _Patterns = None,
    environment: _Patterns = None,
    duration: _For = None,
    hub: HubOption = DEFAULT_HUB,
    as_json: JsonOption = False,
) -> None:
    """Create a token and print it. It cannot be shown again.

    With --service or --environment, an operator can act only on those services, and an agent can report only for them.

    Example: stormwatch token create payments-on-call --role operator --service 'payments-*' --for 30d
    """
    seconds = None if duration is None else parse_duration(duration)
    request = {"name": name, "role": role, "services": service, "environments": environment, "seconds": seconds}
    made = ask_hub(hub, "POST", _PATH, {key: value for key, value in request.items() if value is not None})
    if as_json:
        print_json(made)
    else:
        errors.print(f"Copy the {role} token {name!r} now. It is shown only this once:")
        print(made["token"])


@app.command("list")
def list_tokens(hub: HubOption = DEFAULT_HUB, as_json: JsonOption = False) -> None:
    """Show each token's role, scope, expiry and last use.

    Example: stormwatch token list
    """
    tokens = ask_hub(hub, "GET", _PATH)
    if as_json:
        print_json(tokens)
    else:
        for token in tokens:
            output.print(f"{token['created_at']}  {token['role']:<8}  {token['name']}")
            output.print(f"  {_details(token)}")


def _details(token: dict[str, Any]) -> str:
    scope = AccessScope(tuple(token.get("environments", [ANY])), tuple(token.get("services", [ANY])))
    expiry = f"{'expired' if token['expired'] else 'expires'} at {at}" if (at := token.get("expires_at")) else None
    use = f"It was last used at {at}." if (at := token.get("last_used_at")) else "No use of it has been recorded."
    return f"It is for {scope}, and {expiry or 'never expires'}. {use}"


@app.command()
def revoke(
    name: _Name,
    yes: Annotated[bool, typer.Option("--yes", help="Revoke it even if it is the last operator's token.")] = False,
    hub: HubOption = DEFAULT_HUB,
) -> None:
    """Revoke a token, and sign out the browsers that used it.

    Example: stormwatch token revoke prod-apps
    """
    ask_hub(hub, "DELETE", f"{_PATH}/{quote(name, safe='', errors='replace')}" + ("?confirm=true" if yes else ""))
    output.print(f"The token {name!r} is revoked.")
