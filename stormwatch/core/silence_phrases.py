"""Puts silences and acknowledgements into words, so that the terminal and the web pages say the same thing."""

from collections.abc import Mapping
from typing import Any

from stormwatch.core.switch_phrases import duration, utc


def silence_sentence(silence: Mapping[str, Any]) -> str:
    """Say when a silence, as the API gives it, starts and ends."""
    end, left = utc(silence["ends_at"]), duration(silence["seconds_left"])
    if silence["state"] == "pending":
        return (
            f"It starts in {duration(silence['starts_in_seconds'])}, at {utc(silence['starts_at'])}, and lasts {left}."
        )
    if silence["state"] == "active":
        return f"It ends in {left}, at {end}."
    return f"{silence['ended_by']} ended it at {end}." if silence["ended_by"] else f"It ended at {end}."


def acknowledgement_sentence(storm: Mapping[str, Any]) -> str:
    note = f": {storm['acknowledgement_note']}" if storm["acknowledgement_note"] else "."
    return f"{storm['acknowledged_by']} acknowledged it at {utc(storm['acknowledged_at'])}{note}"


def handling_sentences(storm: Mapping[str, Any]) -> list[str]:
    """Say who has acknowledged a storm, and who has silenced it. `storm` is its report in the status."""
    sentences = [acknowledgement_sentence(storm)] if storm.get("acknowledged_by") else []
    if silence := storm.get("silence"):
        until = "" if storm["ended_at"] else f" until {utc(silence['ends_at'])}"
        sentences.append(f"{silence['actor']} silenced its pages{until}: {silence['reason']}")
    return sentences
