"""Lists the places in which a storm would be missed now, each with its remedy."""

from collections import defaultdict
from collections.abc import Iterator

from stormwatch.core import sums
from stormwatch.core.counts import Source
from stormwatch.core.keys import Edge, Service
from stormwatch.core.notes import HIDE_RETRIES, NoteCode
from stormwatch.core.phrases import plural
from stormwatch.core.switch_phrases import duration
from stormwatch.detect import notes
from stormwatch.detect.report import Document
from stormwatch.detect.traffic.totals import RunningTotal
from stormwatch.hub.hub import Hub
from stormwatch.hub.ingest.senders import SenderStatus
from stormwatch.hub.state.monitor import Monitor

LATELY_SECONDS = 600
_FIXED_AFTER = 60  # A source that has sent counts for this long without reporting its blind spot has been put right.
_FEWEST_SKIPPED = 5
_RETIRED = "If the service was retired, forget it."


def blind_spots(hub: Hub) -> list[Document]:
    """Return the services that have stopped, then the logs that cannot be read, then the retries that are hidden."""
    now = hub.clock()
    stopped = list(_stopped(hub, now))
    named = {service_of(spot) for spot in stopped}

    def hidden_retries() -> list[Document]:
        with hub.monitor.lock:
            return list(_hidden_retries(hub.monitor, now))

    hidden = hub.monitor.for_viewers("hidden retries", hidden_retries)
    return stopped + list(_unread(hub)) + [spot for spot in hidden if service_of(spot) not in named]


def service_of(document: Document) -> Service:
    return Service(*(document[part] for part in Service._fields))


def reading_trouble(status: SenderStatus) -> str:
    """Why a tailer is not reading its log, or "" if it is."""
    if status.sender.kind == "tailer" and status.sender.trouble:
        return status.sender.trouble
    if (lines := status.lines) and lines.skipped >= _FEWEST_SKIPPED and lines.skipped > lines.read:
        return "Most of its log's lines cannot be parsed."
    return ""


def _spot(service: Service, code: str, text: str, remedy: str, targets: tuple[str, ...] = ()) -> Document:
    return {**service._asdict(), "code": code, "text": text, "remedy": remedy, "targets": list(targets)}


def _stopped(hub: Hub, now: float) -> Iterator[Document]:
    for entry, revoked in hub.roster.stopped():
        silence = duration(now - entry.heard_at)
        if revoked:
            remedy = f"Give its {entry.kind} a new token in STORMWATCH_TOKEN. {_RETIRED}"
            yield _spot(
                entry.service, "revoked", "It cannot report, because its token was revoked or has expired.", remedy
            )
        elif entry.kind == "otlp":
            remedy = f"Unless it is idle, check the app and its exporter. {_RETIRED}"
            yield _spot(entry.service, "stopped", f"It has sent no spans for {silence}.", remedy)
        else:
            sender = f"its {entry.kind}" + (f", last seen on {entry.host}," if entry.host else "")
            remedy = f"Check that {sender} is running and can reach the hub. {_RETIRED}"
            yield _spot(entry.service, "stopped", f"It has not reported for {silence}.", remedy)


def _unread(hub: Hub) -> Iterator[Document]:
    remedy = "Check the path, the permissions and the format that the tailer was given."
    troubles = {(each.sender.owner, trouble) for each in hub.senders.here() if (trouble := reading_trouble(each))}
    for owner, trouble in sorted(troubles):
        yield _spot(owner._replace(service=owner.service or "a tailer"), "log_unread", trouble, remedy)


def _hidden_retries(monitor: Monitor, now: float) -> Iterator[Document]:
    targets: defaultdict[tuple[Service, NoteCode], set[str]] = defaultdict(set)
    traced = set()  # Another source shows these services' retries, so it does not matter that their logs hide them.
    for edge, running in monitor.totals.edges.items():
        if now - running.heard_at > LATELY_SECONDS:
            continue
        if code := why_hidden(monitor, edge):
            targets[edge.owner, code].add(edge.target)
        elif running.source is not Source.LOG and running.counters[sums.ATTEMPTS]:
            traced.add(edge.owner)
    for service, running in monitor.totals.services.items():
        is_watched = now - running.heard_at <= LATELY_SECONDS and service not in traced
        if is_watched and (code := service_hides_retries(monitor, service)):
            targets.setdefault((service, code), set())
    for (service, code), names in sorted(targets.items()):
        calls = next(iter(names)) if len(names) == 1 else plural(len(names), "target")
        text = f"Its retries to {calls} cannot be seen." if names else "Its retries cannot be seen."
        yield _spot(service, code.value, text, code.sentence, tuple(sorted(names)))


def why_hidden(monitor: Monitor, edge: Edge) -> NoteCode | None:
    """The note that says why an edge's retries cannot be seen, or None if they can. The caller holds the lock."""
    running = monitor.totals.edges.get(edge)
    if running is None:
        return None
    lacks_retries = running.counters[sums.ATTEMPTS] and sums.RETRIES not in running.counters.sums
    if lacks_retries and monitor.detector.expected_ratio(edge) is None:
        return _reported(running) or NoteCode.RETRIES_UNKNOWN
    return _reported(running)


def service_hides_retries(monitor: Monitor, service: Service) -> NoteCode | None:
    """The same for a service whose log shows its requests but not where they went. The caller holds the lock."""
    running = monitor.totals.services.get(service)
    return _reported(running) if running else None


def _reported(running: RunningTotal) -> NoteCode | None:
    """The blind spot for retries that the source still reports, if any."""
    if not running.blind_at or running.heard_at - running.blind_at > _FIXED_AFTER:
        return None
    return next((note.code for note in notes.blind_spots(running.counters) if note.code in HIDE_RETRIES), None)
