"""Works out which pages the current storms and switches need, and what each says when it opens and ends."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from stormwatch.core.keys import Edge, Service
from stormwatch.core.notes import NoteCode
from stormwatch.core.phrases import drill_mark, edge_name, explanation, headline, times
from stormwatch.core.policy import Scope
from stormwatch.core.storms import AutopilotNote, Severity, Storm, StormState
from stormwatch.core.switch_phrases import duration, level_title
from stormwatch.detect.report import Document, iso_time, shares, storm_report, switch_subject
from stormwatch.detect.storms.tracker import ENDING_SECONDS
from stormwatch.detect.tuning import USUAL_ALLOWANCE
from stormwatch.hub.paging.labels import Rules, labels_of
from stormwatch.hub.paging.page import EDGE_LABELS, STORM_ALERTS, SWITCH_EXPIRING, Page, PageOutcome
from stormwatch.hub.paging.provider_warnings import ProviderWarning
from stormwatch.hub.switches.manager import SwitchManager
from stormwatch.hub.switches.switch import Switch, SwitchState

NOTICE_SECONDS = 300
"""A page is sent this long before a switch expires. For a short switch, it is a third of the switch's length."""

_UPDATE_EVERY = 20
_MOST_UPDATES = 10
_LARGE_SHARE = 0.1
_SENDERS_IN_SUMMARY = 4
_CHANGES_TOLD = 3


class PageCause(NamedTuple):
    """The reason that a page should be open. The page's text is written when it opens, and for each update."""

    id: str
    severity: Severity
    storms: list[Storm]  # The page is named after the first storm.
    switch: Switch | None = None
    edge: Edge | None = None  # If a switch has kept any storm from starting, the page is named after this edge.
    warning: ProviderWarning | None = None  # A cause that has this has no storms.

    @property
    def owners(self) -> list[Service]:
        if self.warning:
            return [edge.owner for edge in self.warning.edges]
        return [self.edge.owner] if self.edge else [storm.owner for storm in self.storms]

    def is_current(self, now: float) -> bool:
        """Whether a page sent now would still be true. It may not be, after a long outage of the hub or a receiver."""
        return bool(self.edge or self.warning) or any(_is_current(storm, now) for storm in self.storms)


def of_incidents(storms: Iterable[Storm]) -> Iterator[PageCause]:
    """Yield one cause for each incident. It is critical if any of the incident's storms is paging."""
    incidents = defaultdict(list)
    for storm in sorted(storms, key=_precedence):
        incidents[storm.incident_id].append(storm)
    for incident_id, members in incidents.items():
        if members[0].paging:
            yield PageCause(incident_id, Severity.CRITICAL, [storm for storm in members if storm.paging])
        else:
            yield PageCause(f"{incident_id}-warning", Severity.WARNING, members)


def of_warning(warning: ProviderWarning) -> PageCause:
    return PageCause(warning.id, Severity.WARNING, [], warning=warning)


def of_switches(
    storms: Collection[Storm],
    manager: SwitchManager,
    open_pages: Iterable[Page],
    is_silenced: Callable[[Edge], bool],
    now: float,
) -> Iterator[PageCause]:
    """Yield a cause for each switch that is about to expire while it holds back all or part of a storm.

    The storm never ended, so it will not page again when the retries return. This page gives that warning instead.
    """
    switches = manager.live.values()
    lasting = [switch for switch in switches if _lasts(switch, now)]
    paged = {page.id: page for page in open_pages if page.alert == SWITCH_EXPIRING}
    for switch in switches:
        page_id = f"switch-{switch.id}"
        was_paged = paged.pop(page_id, None)
        is_trial = switch.autopilot and switch.autopilot.on_trial  # Its storm's own page is still open.
        if switch.state is SwitchState.RELEASING or is_trial or _lasts(switch, now):
            continue
        successors = [other for other in lasting if other.level.strictness >= switch.level.strictness]
        holds_back = was_paged or manager.is_refusing(switch)
        at_risk = [
            storm
            for storm in storms
            if (holds_back or storm.state is StormState.CONTAINED) and switch.covers(storm)
            if not any(other.covers(storm) for other in successors)
        ]
        if at_risk:
            yield PageCause(page_id, Severity.CRITICAL, sorted(at_risk, key=_precedence), switch)
        elif holds_back:
            # A switch that was set before the trouble began holds back a storm that the detector has never seen.
            edges = (
                [_edge_of(was_paged)] if was_paged and "storm_id" not in was_paged.labels else manager.held_back(switch)
            )
            if left := [edge for edge in edges if not any(other.scope.covers(edge) for other in successors)]:
                yield PageCause(page_id, Severity.CRITICAL, [], switch, min(left, key=is_silenced))
    # A page stays open after its switch expires. Resolving it would silence the pager just as the storm returns.
    for page in paged.values():
        if now >= (page.deadline or 0):
            uncovered = [storm for storm in storms if storm.id == page.labels.get("storm_id")]
            if uncovered and not any(other.covers(uncovered[0]) for other in lasting):
                yield PageCause(page.id, Severity.CRITICAL, uncovered)


def new_page(cause: PageCause, rules: Rules, now: float) -> Page:
    """Write the page for a cause."""
    if cause.warning:
        return cause.warning.page(rules, now)
    if cause.switch and cause.edge:
        return _page_without_storm(cause.id, cause.switch, cause.edge, rules, now)
    storm, switch = cause.storms[0], cause.switch
    report = storm_report(storm)
    labels = {
        "alertname": SWITCH_EXPIRING if switch else STORM_ALERTS[storm.kind],
        "severity": cause.severity.value,
        "kind": storm.kind.value,
        **dict(zip(EDGE_LABELS, storm.edge, strict=True)),
        "route": storm.route,
        "client": storm.client,
        "incident_id": storm.incident_id,
        "storm_id": storm.id,
        "switch_id": switch.id if switch else None,
        **labels_of(storm.service, rules),
    }
    if switch:
        summary, sentences = _expiry_notice(drill_mark(report) + edge_name(report), switch, now)
        brief = tuple(sentences)
    else:
        summary, brief = headline(report), _brief(report, len(cause.storms))
        if storm.incident and len(storm.incident.senders) > 1:
            summary += f". Largest senders: {shares(storm.incident.senders[:_SENDERS_IN_SUMMARY])}"
        sentences = [f"It began at {report['started_at']}.", storm.latest.note]
        if done := [note.text for note in _autopilot_changes(cause)]:
            sentences += done[-_CHANGES_TOLD:]
            brief = (*brief[:2], done[-1])
        if storm.standing:
            sentences.append("It has been mild for an hour, so it is now only a warning.")
        sentences += explanation([report, *map(storm_report, cause.storms[1:])])
    if len(cause.storms) > 1:
        sentences.insert(0, f"This is one of {len(cause.storms):,} storms.")
    if storm.is_drill:
        sentences.insert(0, "This is a drill, with simulated traffic.")
    # Prometheus treats an empty label as a missing one.
    present = {name: value for name, value in labels.items() if value}
    description = " ".join(filter(None, sentences))
    deadline, subject = switch.expires_at if switch else None, f"{drill_mark(report)}{edge_name(report)}"
    return Page(
        cause.id,
        present,
        summary,
        description,
        now,
        storm.latest,
        deadline,
        subject=subject,
        facts=_facts(cause),
        brief=brief,
    )


def _brief(storm: Document, storms: int) -> tuple[str, ...]:
    """Three short lines about a storm: since when, why, and what to do."""
    began = f"It began at {storm['started_at'][11:19]} UTC" + (
        f", and shows in {storms:,} places." if storms > 1 else "."
    )
    incident = storm["incident"]
    if not incident:
        return began, storm["latest"]["note"]
    if incident["switches"]:
        first = incident["switches"][0]
        advice = f"Try first: “{level_title(first)}” on {switch_subject(Scope(**first['scope']))}."
    elif incident["out_of_reach"]:
        advice = "No switch can stop it yet. The link says what would change that."
    else:
        advice = storm["latest"]["note"] or "No switch is suggested. The runbook says what to do."
    return began, incident["origin"]["text"], advice


def _page_without_storm(page_id: str, switch: Switch, edge: Edge, rules: Rules, now: float) -> Page:
    labels = {
        "alertname": SWITCH_EXPIRING,
        "severity": Severity.CRITICAL.value,
        **{name: value for name, value in zip(EDGE_LABELS, edge, strict=True) if value},
        "incident_id": page_id,
        "switch_id": switch.id,
        **labels_of(edge.service, rules),
    }
    subject = drill_mark(edge._asdict()) + edge_name(edge._asdict())
    summary, sentences = _expiry_notice(subject, switch, now)
    return Page(
        page_id,
        labels,
        summary,
        " ".join(sentences),
        now,
        deadline=switch.expires_at,
        subject=subject,
        brief=tuple(sentences),
    )


def _expiry_notice(subject: str, switch: Switch, now: float) -> tuple[str, list[str]]:
    """Return the summary of a page about an expiring switch, and the sentences of its description."""
    left = switch.expires_at - now
    when = f"expires in {duration(left)}" if left >= 1 else "has expired"
    return f"{subject}: the switch holding this storm {when}", [
        f"From {iso_time(switch.expires_at)}, retries come back even if the target is still failing.",
        f"{switch.actor} set the switch to {switch.level}, with this reason: {switch.reason}",
    ]


def _edge_of(page: Page) -> Edge:
    return Edge(*(page.labels.get(name, "") for name in EDGE_LABELS))


def updated_page(page: Page, cause: PageCause, rules: Rules, now: float) -> Page | None:
    """Return the page with its text written afresh, if there is something new that would change what people do."""
    if now - max(page.opened_at, page.updated_at) < _UPDATE_EVERY or not page.facts:
        return None
    news = set(_facts(cause)).difference(page.facts)
    if not any(page.updates < _MOST_UPDATES or fact.startswith("autopilot:") for fact in news):
        return None
    fresh = new_page(cause, rules, now)
    return replace(
        page,
        summary=fresh.summary,
        description=fresh.description,
        brief=fresh.brief,
        facts=tuple(sorted({*page.facts, *fresh.facts})),
        updates=page.updates + 1,
        updated_at=now,
    )


def _facts(cause: PageCause) -> tuple[str, ...]:
    """Keys for what matters about a critical incident. Each is told once, so shares that waver send nothing."""
    incident = cause.storms[0].incident if cause.storms else None
    if incident is None or cause.switch or cause.severity is not Severity.CRITICAL:
        return ()
    senders, storming = incident.senders, {storm.service for storm in cause.storms}
    facts = [f"storming:{each.service}" for each in senders if each.service in storming and each.share >= _LARGE_SHARE]
    if senders and (len(senders) == 1 or senders[0].share - senders[1].share >= _LARGE_SHARE):
        facts.append(f"largest:{senders[0].service}")
    facts += [f"autopilot:{note.at}" for note in _autopilot_changes(cause)[-1:]]
    return (*facts, "switch" if incident.switches else "no_switch")


def _autopilot_changes(cause: PageCause) -> list[AutopilotNote]:
    """What the autopilot has done to switches in this incident, oldest first."""
    notes = dict.fromkeys(note for storm in cause.storms for note in storm.autopilot if note.switch_id)
    return sorted(notes, key=lambda note: note.at)


def ending_of(
    page: Page, storm: Storm | None, open_storms: Iterable[Storm], length_of: Callable[[Storm], int | None]
) -> tuple[PageOutcome, str]:
    """Return how a page ends, and the sentence that says so. `storm` is the one that the page is named after.

    `length_of` gives the seconds that a storm's incident lasted, without the calm at its end, or None if unknown.
    """
    if storm is None:
        return PageOutcome.UNKNOWN, "The hub has no record of this storm any more."
    if page.severity is Severity.WARNING and any(_takes_over(other, storm) for other in open_storms):
        return PageOutcome.ESCALATED, "The storm has become critical, and has a page of its own."
    if storm.is_open and page.alert == SWITCH_EXPIRING:
        return PageOutcome.RESOLVED, "The switch was extended, replaced or released. The storm is still open."
    if storm.is_open and storm.standing:
        return PageOutcome.STANDING, "The storm has been mild for an hour. It will page again if it grows."
    if storm.is_open:
        return PageOutcome.ESCALATED, "The storm has joined another incident, which has a page of its own."
    if storm.latest.note_code == NoteCode.IGNORED:
        return PageOutcome.UNKNOWN, NoteCode.IGNORED.sentence
    if storm.state is StormState.UNKNOWN:
        return PageOutcome.UNKNOWN, f"No data has come since {iso_time(storm.ended_at)}. It may not have recovered."
    seconds, peak = length_of(storm), storm.peak_amplification
    facts = [f"lasted {duration(seconds)}"] if seconds else []
    facts += [f"peaked at {times(peak)} load"] if peak else []
    return PageOutcome.RESOLVED, "The storm is over." + (f" It {', and '.join(facts)}." if facts else "")


def _precedence(storm: Storm) -> tuple[object, ...]:
    """Return a sort key that puts first the storm that its page should be named after."""
    return not storm.paging, storm.id != storm.incident_id, storm.paged_at or storm.started_at, storm.id


def _is_current(storm: Storm, now: float) -> bool:
    if storm.paged_at is not None and now - storm.paged_at < ENDING_SECONDS:
        return True
    if storm.was_silenced and storm.state is StormState.UNKNOWN:
        return True  # A silence held back its page, and nothing shows that it has recovered.
    if storm.state is not StormState.ACTIVE or not storm.paging:
        return storm.state is not StormState.UNKNOWN
    # A storm stays open for five calm minutes. After an outage the hub has not seen those minutes yet, so look at the
    # latest figures instead of the state.
    latest = storm.latest
    excess = max((latest.amplification or 1) - 1, (latest.rate_limited_share or 0) * (1 + USUAL_ALLOWANCE))
    return bool(latest.flaps) or excess > USUAL_ALLOWANCE


def _lasts(switch: Switch, now: float) -> bool:
    """Whether the switch is on, and is not yet close enough to its expiry to need a page."""
    notice = min(NOTICE_SECONDS, (switch.expires_at - switch.created_at) / 3)
    return switch.state is SwitchState.ON and switch.expires_at - now > notice


def _takes_over(other: Storm, storm: Storm) -> bool:
    """Whether `other` pages in place of this warning. A long warning that grows ends, and a new storm starts."""
    grew_out = other.edge == storm.edge and other.paged_at == storm.ended_at
    return other.paging and (other.incident_id == storm.incident_id or grew_out)
