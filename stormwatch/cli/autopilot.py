"""`stormwatch autopilot` shows what the autopilot does, and pauses and resumes it."""

from typing import Annotated, Any

import typer

from stormwatch.cli.common import HubOption, JsonOption, ask_hub, output, print_json
from stormwatch.link.connection import DEFAULT_HUB

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None)

_PATH = "/api/v1/autopilot"
_Reason = Annotated[str, typer.Option(help="Why. This goes in the audit log.")]


@app.callback()
def _about() -> None:
    """See or pause the autopilot, which cuts the retries of a storm that nobody is handling.

    Example: stormwatch autopilot pause --reason "a load test"
    """


@app.command()
def status(
    storms: Annotated[int, typer.Option(min=1, max=10_000, help="How many of the latest storms to read.")] = 100,
    hub: HubOption = DEFAULT_HUB,
    as_json: JsonOption = False,
) -> None:
    """Show the autopilot's mode, and what it did or would have done about past storms.

    Example: stormwatch autopilot status --storms 1000
    """
    report = ask_hub(hub, "GET", _PATH)
    notes: dict[tuple[str, str], Any] = {}
    for storm in ask_hub(hub, "GET", f"/api/v1/storms?limit={storms}"):  # The storms of an incident share notes.
        notes |= {(note["at"], note["text"]): note | {"storm_id": storm["id"]} for note in storm["autopilot"]}
    oldest_first = sorted(notes.values(), key=lambda note: note["at"])
    if as_json:
        return print_json(report | {"notes": oldest_first})
    for note in oldest_first:
        output.print(f"{note['at']}  storm {note['storm_id']}  {note['text']}")
    return _print_state(report)


@app.command()
def pause(reason: _Reason = "", hub: HubOption = DEFAULT_HUB) -> None:
    """Stop the autopilot on every hub, until someone resumes it. A trial is undone, and its other switches stay on.

    Example: stormwatch autopilot pause --reason "a load test"
    """
    _print_state(ask_hub(hub, "POST", f"{_PATH}/pause", {"reason": reason}))


@app.command()
def resume(reason: _Reason = "", hub: HubOption = DEFAULT_HUB) -> None:
    """Let a paused autopilot work again.

    Example: stormwatch autopilot resume
    """
    _print_state(ask_hub(hub, "POST", f"{_PATH}/resume", {"reason": reason}))


def _print_state(report: Any) -> None:
    output.print(f"Autopilot: {report['text']}")
    if report["switches"]:
        output.print(f"Its switches: {', '.join(report['switches'])}. See `stormwatch switch list`.")
