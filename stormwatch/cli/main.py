"""The `stormwatch` command. Each command imports what it needs when it runs, so that `switch set` starts quickly."""

import sys
from typing import Annotated, Any

import typer

from stormwatch.cli import autopilot, gateway, notify, session, silence, switch, token
from stormwatch.cli.analyze import analyze
from stormwatch.cli.backup import backup
from stormwatch.cli.check import check
from stormwatch.cli.common import errors
from stormwatch.cli.demo import demo
from stormwatch.cli.doctor import doctor
from stormwatch.cli.export import export
from stormwatch.cli.forget import forget
from stormwatch.cli.proxy import proxy
from stormwatch.cli.risks import risks
from stormwatch.cli.serve import serve
from stormwatch.cli.simulate import simulate
from stormwatch.cli.status import status
from stormwatch.cli.tail import tail
from stormwatch.core.errors import ExplainedError
from stormwatch.core.version import __version__
from stormwatch.link.connection import HubError

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    demo,
    analyze,
    serve,
    status,
    risks,
    silence.ack,
    forget,
    tail,
    proxy,
    check,
    simulate,
    export,
    backup,
    doctor,
):
    app.command()(command)
app.add_typer(switch.app, name="switch")
app.add_typer(silence.app, name="silence")
app.add_typer(autopilot.app, name="autopilot")
app.add_typer(gateway.app, name="gateway")
app.add_typer(token.app, name="token")
app.add_typer(session.app, name="session")
app.add_typer(notify.app, name="notify")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"stormwatch {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """See retry storms while error dashboards are still green, and switch them off.

    Example: stormwatch demo
    """


def _keep_examples_whole(command: Any) -> None:
    """Mark each example in the help as text that must not be wrapped, so that it can be pasted."""
    command.help = (command.help or "").replace("Example: ", "\b\nExample: ")
    for subcommand in getattr(command, "commands", {}).values():
        _keep_examples_whole(subcommand)


def main() -> None:
    command = typer.main.get_command(app)
    _keep_examples_whole(command)
    try:
        command(prog_name="stormwatch")
    except (ExplainedError, HubError) as error:
        errors.print(str(error))
        if isinstance(error, HubError) and isinstance(error.__cause__, ConnectionRefusedError):
            errors.print("Start it with `stormwatch serve`, or name another with --hub or STORMWATCH_HUB.")
        sys.exit(2)
