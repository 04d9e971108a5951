"""Gathers the sources page: which processes send counts, and whether each can apply a switch."""

from dataclasses import fields

from stormwatch.core.phrases import edge_name, plural
from stormwatch.core.policy import Level, Mode
from stormwatch.core.wire import Sender
from stormwatch.detect.report import Document
from stormwatch.hub.hub import Hub
from stormwatch.hub.ingest.senders import SILENT_SECONDS, SenderStatus
from stormwatch.hub.switches.reach import ENFORCING_KINDS
from stormwatch.hub.views.blind_spots import blind_spots, reading_trouble
from stormwatch.hub.views.search import page_of, search

_SENDER_FIELDS = [part.name for part in fields(Sender)]


def sources(hub: Hub, query: str, page: int) -> Document:
    now = hub.clock()
    version = hub.switch_manager.policy.version
    found = [_sender(status, version, now) for status in hub.senders.all()] + _otlp(hub, now)
    found.sort(key=lambda each: (not each["fault"], not each["here"], each["service"], each["environment"], each["id"]))
    return {
        "page": page_of(search(found, query, lambda each: f"{edge_name(each)} {each['kind']} {each['host']}"), page),
        "spots": search(blind_spots(hub), query),
        "connected": sum(source["here"] for source in found),
        "enforcing": sum(source["enforces"] for source in found),
    }


def _sender(status: SenderStatus, version: str, now: float) -> Document:
    sender, here = status.sender, status.is_here(now)
    enforces, reach = _reach(status, version) if here else (False, "No: it is not connected.")
    problems = [f"A switch cannot stop retries made through: {sender.unguarded}."] if sender.unguarded else []
    if status.dropped_rows:
        problems.append(f"It dropped {status.dropped_rows:,} rows of counts that it could not send.")
    if (lines := status.lines) and lines.skipped:
        problems.append(f"It could not parse {lines.skipped:,} of {plural(lines.read + lines.skipped, 'line')}.")
    fault = ""
    if status.revoked:
        fault = "Token revoked or expired"
        problems = [f"Its token, {status.token}, was revoked or has expired. Give it a new one.", *problems]
    elif here and (trouble := reading_trouble(status)):
        fault, problems = "Not reading", [trouble, *problems]
    entry = _entry(now - status.heard_at, here, enforces, reach)
    return {name: getattr(sender, name) for name in _SENDER_FIELDS} | entry | {"problems": problems, "fault": fault}


def _reach(status: SenderStatus, version: str) -> tuple[bool, str]:
    """Return whether a connected process can apply a switch, and the sentence that says so."""
    sender = status.sender
    if sender.kind not in ENFORCING_KINDS:
        return False, "No: it only reports counts."
    if sender.mode != Mode.ENFORCE:
        return False, f"No: its mode is {sender.mode}, not enforce."
    if status.version != version:
        return False, "Not yet: it has not fetched the latest switches."
    return True, "Yes." if sender.highest_level == Level.SHED else f"Yes, up to the level {sender.highest_level}."


def _otlp(hub: Hub, now: float) -> list[Document]:
    """Return a row for each service that sends OTLP. The hub cannot tell one service's exporters apart."""
    with hub.monitor.lock:
        heard = dict(hub.monitor.totals.spans_heard_at)
    return [
        service._asdict()
        | {"id": "/".join(service), "kind": "OTLP", "host": "", "mode": Mode.OBSERVE, "problems": [], "fault": ""}
        | _entry(now - heard_at, now - heard_at < SILENT_SECONDS, False, "No: it only sends spans.")
        for service, heard_at in heard.items()
    ]


def _entry(silent_for: float, here: bool, enforces: bool, reach: str) -> Document:
    return {"silent_for": silent_for, "here": here, "enforces": enforces, "reach": reach, "target": "", "model": ""}
