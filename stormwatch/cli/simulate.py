"""`stormwatch simulate` plays a simulated storm, or calm traffic that looks like one."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from stormwatch.cli.common import HubOption, JsonOption, UserError, parse_duration
from stormwatch.cli.log_options import ConfigOption, tuning
from stormwatch.core.keys import clean_name
from stormwatch.core.policy import Level
from stormwatch.link.connection import DEFAULT_HUB


class FileFormat(StrEnum):
    """What `simulate --out` writes: spans as OTLP/JSON, or an nginx log."""

    OTLP = "otlp"
    NGINX = "nginx"


def simulate(
    name: Annotated[str | None, typer.Argument(metavar="[SCENARIO]", help="Leave out to list the scenarios.")] = None,
    rate: Annotated[float | None, typer.Option(help="How many requests or jobs arrive each second.")] = None,
    duration: Annotated[str | None, typer.Option("--for", metavar="DURATION", help="How long, such as 15m.")] = None,
    seed: Annotated[int, typer.Option(help="The same seed always gives the same run.")] = 1,
    traffic: Annotated[Path | None, typer.Option(metavar="CSV", help="Replay rows of `second,requests`.")] = None,
    switch_at: Annotated[str | None, typer.Option(metavar="DURATION", help="Turn a switch on after this long.")] = None,
    level: Annotated[Level, typer.Option(help="The level of the switch that --switch-at turns on.")] = Level.NO_RETRIES,
    autopilot: Annotated[bool, typer.Option("--autopilot", help="Let the autopilot act, and compare.")] = False,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write spans or a log for `analyze`.")] = None,
    format: Annotated[FileFormat, typer.Option(help="The format of the --out file.")] = FileFormat.OTLP,
    force: Annotated[bool, typer.Option("--force", help="Replace the --out file if it exists.")] = False,
    live: Annotated[bool, typer.Option("--live", help="Send it to the hub as a drill. This pages people.")] = False,
    environment: Annotated[str, typer.Option(envvar="STORMWATCH_ENVIRONMENT", help="The environment to report.")] = "",
    hub: HubOption = DEFAULT_HUB,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Simulate a retry storm, or calm traffic that looks like one. Print the result, write a file, or drill a hub.

    Example: stormwatch simulate overnight-429 --switch-at 3m
    """
    from stormwatch.cli import simulation

    if name is None:
        return simulation.list_scenarios(as_json)
    if live and out:
        raise UserError("Give --live or --out, not both.")
    if autopilot and live:
        raise UserError("In a drill, your hub's own autopilot acts as its config says. Leave out --autopilot.")
    if autopilot and (out or switch_at):
        raise UserError("--autopilot sets its own switches and prints the result, so leave out --switch-at and --out.")
    if (live or out) and (as_json or config):
        raise UserError("--json and --config do not apply with --out or --live, which print no verdict.")
    if (force or format is not FileFormat.OTLP) and not out:
        raise UserError("--format and --force are for --out, so give that too.")
    seconds, flip_at = (None if text is None else parse_duration(text) for text in (duration, switch_at))
    scenario, setting = simulation.checked_run(name, rate, seconds, traffic)
    options = simulation.SimulationOptions(scenario, setting, seed, clean_name(environment), flip_at, level)
    if live:
        return simulation.drill(options, hub)
    if out:
        return simulation.write(options, out, as_log=format is FileFormat.NGINX, force=force)
    if autopilot:
        return simulation.print_rehearsal(options, config, as_json)
    return simulation.print_analysis(options, tuning(config), as_json)
