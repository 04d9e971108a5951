"""Puts the API's switches into words, so that the terminal, the web page and notifications say the same thing."""

from collections.abc import Mapping
from typing import Any

from stormwatch.core.phrases import percent
from stormwatch.core.policy import ANY

LEVEL_TITLES = {"tight": "Cut most retries", "no-retries": "Stop retries", "shed": "Shed load"}


def duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{seconds:.0f} s"
    if minutes < 60:
        return f"{minutes} min"
    if minutes >= 48 * 60:
        days, hours = divmod(round(minutes / 60), 24)
        return f"{days} days" + (f" {hours} h" if hours else "")
    return f"{minutes // 60} h" + (f" {minutes % 60} min" if minutes % 60 else "")


def utc(iso: str) -> str:
    """A time from the API, as it is shown to people."""
    return iso.replace("T", " ").replace("Z", " UTC")


def scope_name(scope: Mapping[str, str]) -> str:
    """A scope in words. An empty part matches only an empty name, and is mentioned only if no other is named."""
    named = [f"{part} {name}" for part, name in scope.items() if name not in (ANY, "")]
    return ", ".join(named or [f"no {part}" for part, name in scope.items() if not name]) or "the whole fleet"


def level_name(switch: Mapping[str, Any]) -> str:
    return str(switch["level"]) + (f" {percent(switch['share'])}" if switch.get("share") else "")


def level_title(switch: Mapping[str, Any]) -> str:
    """The words on the button that sets this level."""
    return LEVEL_TITLES[switch["level"]]


def state_sentence(switch: Mapping[str, Any]) -> str:
    if switch["state"] == "on":
        return f"On for {duration(switch['seconds_left'])} more."
    if switch["state"] == "scheduled":
        start = f"in {duration(switch['starts_in_seconds'])}, at {utc(switch['starts_at'])}"
        return f"Not on yet. It starts {start}, and lasts {duration(switch['seconds_left'])}."
    if switch["state"] == "ended":
        return f"Ended at {switch['ended_at']}."
    return f"{switch['state'].capitalize()}: {percent(switch['released'])} of calls may retry again."


def is_enforced(enforcers: Mapping[str, Any]) -> bool:
    """Whether every process in a switch's scope applies it, and no retries there are beyond its reach."""
    return bool(0 < enforcers["enforcing"] == enforcers["total"] and not enforcers.get("unreached"))


def enforced_sentence(enforcers: Mapping[str, Any]) -> str:
    """What to say of a switch for which `is_enforced` is true."""
    if enforcers["total"] == 1:
        return "Enforced: the one process that it covers is applying it."
    return f"Enforced: all {enforcers['total']} processes that it covers are applying it."
