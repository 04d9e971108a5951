"""`stormwatch risks` prints how far each service could multiply its calls."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from rich.text import Text

from stormwatch.cli.common import HubOption, JsonOption, UserError, ask_hub, output, print_json
from stormwatch.core.phrases import edge_name, plural
from stormwatch.core.risk_phrases import NO_RISKS, ORIGINS, levels_sentence
from stormwatch.link.connection import DEFAULT_HUB, HubAddress

_SHOWN = 30
_COLOURS = {"high": "red", "medium": "yellow", "unknown": "magenta", "low": "green"}


def risks(hub: HubOption = DEFAULT_HUB, as_json: JsonOption = False) -> None:
    """Show how many attempts one call could become, before anything fails.

    Each entry is one service calling one target, and the worst comes first.

    Example: stormwatch risks --hub http://127.0.0.1:9310
    """
    found = ask_hub(hub, "GET", "/api/v1/risks")
    if not isinstance(found, list):
        raise UserError(f"{HubAddress.resolve(hub).url} does not answer like a stormwatch hub. Check --hub.")
    if as_json:
        print_json(found)
        return
    if not found:
        output.print(NO_RISKS)
        return
    levels = levels_sentence(Counter(each["level"] for each in found))
    output.print(f"Risks: {levels}. The worst case is how many attempts one call can become.", style="bold")
    for risk in found[:_SHOWN]:
        _print_risk(risk)
    if len(found) > _SHOWN:
        output.print(f"\n{plural(len(found) - _SHOWN, 'more risk')} not shown; --json has all.")


def _print_risk(risk: Mapping[str, Any]) -> None:
    level = (risk["level"].upper(), f"bold {_COLOURS[risk['level']]}")
    output.print(Text.assemble("\n", level, "  ", (f"{edge_name(risk)}: {risk['figure']}", "bold")))
    origin = f" ({ORIGINS[risk['origin']]})" if risk["origin"] == "configured" else ""
    lines = [
        ("Worst case", risk["text"] + origin),
        *(("", note) for note in risk["notes"]),
        *([("Missing", risk["missing_text"])] if risk["missing"] else []),
        ("Switch works", risk["switch"]["text"]),
        *([("Fix", risk["fix"])] if risk["fix"] else []),
    ]
    for label, text in lines:
        output.print(f"  {label:<14}{text}")
