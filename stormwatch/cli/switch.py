"""`stormwatch switch` turns kill switches on and off."""

import sys
import time
from typing import Annotated, Any
from urllib.parse import quote

import typer

from stormwatch.cli.common import (
    HubOption,
    JsonOption,
    StartOption,
    UserError,
    ask_hub,
    errors,
    output,
    parse_duration,
    parse_start,
    print_json,
)
from stormwatch.core.phrases import percent
from stormwatch.core.policy import ANY, Level
from stormwatch.core.switch_phrases import enforced_sentence, is_enforced, level_name, scope_name, state_sentence
from stormwatch.link.connection import DEFAULT_HUB, HubError

_PATH = "/api/v1/switches"
_ENFORCERS_WAIT = 3.0

_HELP = """Turn on, list, extend and release kill switches. A kill switch stops apps from retrying.

Example: stormwatch switch set tight --service chat --reason "provider is overloaded"
"""
app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help=_HELP)

_SHARE = "With shed, refuse this percentage of new calls."
_STATUS = "With shed at a gateway, answer refused requests with this HTTP status. Default: 503."
_Id = Annotated[str, typer.Argument(metavar="ID", help="The switch's id, as `stormwatch switch list` shows it.")]
_For = Annotated[str, typer.Option("--for", metavar="DURATION", help="How long, such as 90s, 15m or 1h.")]
_Why = Annotated[str, typer.Option(help="Why you are doing this. It goes in the audit log.")]
_Name = Annotated[str, typer.Option(help="Limit the switch to this exact name. * matches any.")]
_GatewayName = Annotated[str, typer.Option(help="Limit the switch to this exact name. Only gateways can apply this.")]


@app.command("set")
def flip(
    level: Annotated[Level, typer.Argument(metavar="LEVEL", help="tight, no-retries or shed.")],
    reason: _Why,
    environment: _Name = ANY,
    site: _Name = ANY,
    service: _Name = ANY,
    target: _Name = ANY,
    model: _Name = ANY,
    route: _GatewayName = ANY,
    client: _GatewayName = ANY,
    share: Annotated[str | None, typer.Option(metavar="PERCENT", help=_SHARE)] = None,
    status: Annotated[int | None, typer.Option(metavar="CODE", help=_STATUS)] = None,
    duration: _For = "1h",
    at: StartOption = None,
    yes: Annotated[bool, typer.Option("--yes", help="Allow the switch to cover several environments.")] = False,
    preview: Annotated[bool, typer.Option("--preview", help="Show what it would do, and change nothing.")] = False,
    hub: HubOption = DEFAULT_HUB,
    as_json: JsonOption = False,
) -> None:
    """Turn on a kill switch, which cuts retries at once, or from the time that you give with --at.

    The level `no-retries` allows no retries. `tight` allows 2 for every 100 successes. `shed` allows none, and also
    refuses the share of new calls that you give with --share.

    Example: stormwatch switch set no-retries --service chat --model gpt-4o --reason "provider is overloaded"
    """
    scope = {"environment": environment, "site": site, "service": service, "target": target, "model": model}
    request = {
        "level": level,
        "scope": scope | {"route": route, "client": client},
        "reason": reason,
        "seconds": parse_duration(duration),
        "share": None if share is None else _parse_share(share),
        "status": status,
    }
    if at is not None:  # A hub that cannot schedule a switch refuses this key, and does not turn the switch on now.
        request["starts_at"] = parse_start(at)
    expected = ask_hub(hub, "POST", f"{_PATH}/preview", request)
    if expected.get("refusal") and preview:
        errors.print(f"Warning: {expected['refusal']}", style="yellow")
    for warning in expected["warnings"]:
        errors.print(f"Warning: {warning}", style="yellow")
    if preview and as_json:
        return print_json(expected)
    (errors if as_json else output).print(f"Preview: {expected['text']}")
    if preview:
        return None
    if not yes and len(expected["environments"]) > 1 and sys.stdin.isatty():
        names = ", ".join(map(repr, expected["environments"]))
        yes = typer.confirm(f"This reaches several environments: {names}. Turn it on in all of them?", err=True)
    switch = _wait_for_enforcers(hub, ask_hub(hub, "POST", _PATH, request | {"confirm": yes}))
    _show(switch | {"warnings": switch["warnings"] if as_json else []}, as_json)
    if not as_json and switch["state"] == "scheduled":
        output.print(f"To cancel it: stormwatch switch release {switch['id']}")
    elif not as_json:
        output.print("In 20 s, `stormwatch switch list` says whether it helped.")
        output.print(f"To undo it: stormwatch switch release {switch['id']} --now")
    return None


@app.command("list")
def list_switches(
    ended: Annotated[bool, typer.Option("--ended", help="Show ended switches too.")] = False,
    hub: HubOption = DEFAULT_HUB,
    as_json: JsonOption = False,
) -> None:
    """Show the switches that are on or scheduled, how many processes apply them, and whether they helped.

    Example: stormwatch switch list
    """
    switches = ask_hub(hub, "GET", _PATH + ("?ended=true" if ended else ""))
    if as_json:
        print_json(switches)
    elif not switches:
        output.print("No switch is on.")
    else:
        for switch in switches:
            _show(switch, as_json)


@app.command()
def extend(
    switch_id: _Id, duration: _For = "1h", reason: _Why = "", hub: HubOption = DEFAULT_HUB, as_json: JsonOption = False
) -> None:
    """Keep a switch on for longer. If it was being released, it goes fully on again.

    Example: stormwatch switch extend 3f9a1c07 --for 1h
    """
    # The revision stops the switch being extended twice if the request is repeated at another hub.
    change = {
        "seconds": parse_duration(duration),
        "reason": reason,
        "revision": ask_hub(hub, "GET", _path_of(switch_id))["revision"],
    }
    _show(_wait_for_enforcers(hub, ask_hub(hub, "POST", f"{_path_of(switch_id)}/extend", change)), as_json)


@app.command()
def release(
    switch_id: _Id,
    now: Annotated[bool, typer.Option("--now", help="Allow all retries at once. Use this to undo a switch.")] = False,
    reason: _Why = "",
    hub: HubOption = DEFAULT_HUB,
    as_json: JsonOption = False,
) -> None:
    """Turn a switch off in steps. 10, 25, 50, then 100% of calls may retry. Each step waits for a healthy target.

    A switch that has not started is cancelled.

    Example: stormwatch switch release 3f9a1c07
    """
    switch = ask_hub(hub, "POST", f"{_path_of(switch_id)}/release", {"now": now, "reason": reason})
    _show(_wait_for_enforcers(hub, switch), as_json)
    if switch["note"] and not as_json:
        output.print(f"To release it anyway: stormwatch switch release {switch['id']} --now")


def _path_of(switch_id: str) -> str:
    return f"{_PATH}/{quote(switch_id, safe='', errors='replace')}"


def _parse_share(text: str) -> float:
    try:
        return float(text.removesuffix("%")) / 100
    except ValueError as error:
        raise UserError(f"--share takes a percentage, such as 30, not {text!r}.") from error


def _wait_for_enforcers(hub: str, switch: Any) -> Any:
    """Wait a few seconds for every process to confirm a change, and return the switch as it then stands."""
    deadline = time.monotonic() + _ENFORCERS_WAIT
    while switch["enforcers"] and switch["enforcers"]["pending"] and time.monotonic() < deadline:
        time.sleep(0.05)
        try:
            switch = ask_hub(hub, "GET", _path_of(switch["id"]))
        except HubError:  # The change was made, so the user must still be told that it was.
            break
    return switch


def _show(switch: Any, as_json: bool) -> None:
    if as_json:
        print_json(switch)
        return
    output.print(f"Switch {switch['id']}: {level_name(switch)} for {scope_name(switch['scope'])}", style="bold")
    output.print(f"  {state_sentence(switch)} Set by {switch['actor']} at {switch['created_at']}: {switch['reason']}")
    if change := switch.get("last_change"):
        output.print(f"  {change['text']}")
    if enforcers := switch["enforcers"]:
        if is_enforced(enforcers):
            output.print(f"  {enforced_sentence(enforcers)}", style="green")
        else:
            output.print(f"  Fleet: {enforcers['text']}", style="red")
    if now := switch["now"]:
        retries = "unknown" if now["retries_per_second"] is None else f"{now['retries_per_second']:,.1f}"
        rates = (
            f"attempts {now['attempts_per_second']:,.1f}, retries {retries}, refused {now['refused_per_second']:,.1f}"
        )
        output.print(f"  Per second now: {rates}. {percent(now['calls_failing'])} of calls get no answer.")
        if now.get("dry_run"):
            output.print(f"  {now['dry_run']}")
    verdict = switch["verdict"] and switch["verdict"]["text"]
    if verdict and switch["ended_at"]:
        verdict = f"Its last verdict: {verdict}"
    for line in (verdict, switch["note"], *switch["warnings"]):
        if line:
            output.print(f"  {line}")
