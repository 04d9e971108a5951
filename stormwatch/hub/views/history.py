"""Gathers the history of storms and the audit log."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time

from stormwatch.core.phrases import edge_name
from stormwatch.core.storms import Storm, StormKind
from stormwatch.core.switch_phrases import scope_name
from stormwatch.detect.report import Document, storm_report
from stormwatch.hub.hub import Hub
from stormwatch.hub.store import audit
from stormwatch.hub.store.documents import stored_storms
from stormwatch.hub.switches.audit_wording import worded_entry
from stormwatch.hub.views.search import ScannedPage, matches, scan
from stormwatch.web.render import standing_of

_KINDS = {kind.value: kind.value.replace("_", " ") for kind in StormKind}
_TOPICS = {
    "switch": "Switches",
    "silence": "Silences",
    "storm": "Acknowledgements",
    "token": "Tokens",
    "service": "Services",
    "autopilot": "Pauses of the autopilot",
}
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


def history(hub: Hub, query: str, day: str, kind: str, skip: int) -> Document:
    """Return a page of the storms that match the query, are of this kind, and were open on this day."""
    span = _span_of(day or query)

    def keep(storm: Storm) -> Document | None:
        report = storm_report(hub.monitor.storms.get(storm.id, storm))
        said = [edge_name(report), report["client"], report["id"], report["incident_id"], standing_of(report)]
        said += [
            report["kind"],
            _KINDS[report["kind"]],
            _as_shown(report["started_at"]),
            span and _date_in(day or query),
        ]
        return report if kind in ("", report["kind"]) and matches(" ".join(filter(None, said)), query) else None

    with hub.database.reading() as connection:
        found = scan(lambda limit, skipped: stored_storms.latest(connection, limit, skipped, span), keep, skip)
        # A storm is found by its id however old it is.
        if not found.rows and (storm := stored_storms.by_id(connection, query.strip())) and (report := keep(storm)):
            found = ScannedPage([report], None)
    return {"found": found, "kinds": _KINDS, "is_filtered": bool(query or day or kind or skip)}


def audit_log(hub: Hub, query: str, day: str, topic: str, skip: int) -> Document:
    """Return a page of the audit log's entries that match the query, are on this topic, and were made on this day."""
    span = _span_of(day or query)

    def keep(stored: tuple[int, audit.AuditEntry]) -> Document | None:
        entry = worded_entry(*stored)
        scope = scope_name(entry["detail"]["scope"]) if "scope" in entry["detail"] else ""
        said = " ".join((entry["what"], scope, _as_shown(entry["at"]), entry["actor"], entry["reason"]))
        return entry if entry["action"].startswith(topic) and matches(said, query) else None

    with hub.database.reading() as connection:
        found = scan(lambda limit, skipped: audit.latest(connection, limit, skip=skipped, span=span), keep, skip)
    return {"found": found, "topics": _TOPICS}


def _date_in(text: str) -> str:
    return found[0] if (found := _DATE.search(text)) else ""


def _span_of(text: str) -> tuple[int, int] | None:
    """The first and last second of the UTC day that the text names, or None if it names none."""
    with suppress(ValueError):
        start = int(datetime.combine(date.fromisoformat(_date_in(text)), time(), UTC).timestamp())
        return start, start + 86_399
    return None


def _as_shown(iso: str) -> str:
    """A time as the API gives it, and as the pages show it."""
    return f"{iso} UTC"
