"""Applies silences and acknowledgements to pages.

A silence ends no storm, so a page that is already out stays open, and is resolved when its storm ends. Until then its
receivers hear nothing. If the silence ends first, they are paged again.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace

from stormwatch.core.keys import Edge, Service
from stormwatch.core.storms import Severity, Storm
from stormwatch.hub.paging.causes import PageCause, of_incidents
from stormwatch.hub.paging.page import EDGE_LABELS, SWITCH_EXPIRING, Page, PageEvent, ReceiverState
from stormwatch.hub.paging.receivers.receiver import Receiver


def unsilenced(
    storms: Iterable[Storm], others: Iterable[PageCause], is_silenced: Callable[[Edge], bool]
) -> Iterator[PageCause]:
    """Yield the causes of the storms, and the `others`, with all that is silenced left out."""
    yield from of_incidents(storm for storm in storms if not storm.silence)
    for cause in others:
        left = [storm for storm in cause.storms if not storm.silence]
        if cause.warning:
            if edges := [edge for edge in cause.warning.edges if not is_silenced(edge)]:
                yield cause._replace(warning=cause.warning._replace(edges=edges))
        elif left or (cause.edge and not is_silenced(cause.edge)):
            yield cause._replace(storms=left)


class OpenStorms:
    """The open storms, arranged so that those of a page can be found."""

    def __init__(self, storms: Iterable[Storm]) -> None:
        self._by_id = {storm.id: storm for storm in storms}
        self._by_incident = defaultdict[str, list[Storm]](list)
        for storm in self._by_id.values():
            self._by_incident[storm.incident_id].append(storm)

    def of(self, page: Page) -> list[Storm]:
        """The storms that a page is about, whether they are silenced or not."""
        named = self._by_id.get(page.labels.get("storm_id", ""))
        storms = [*([named] if named else []), *self._by_incident[page.labels["incident_id"]]]
        needs_critical = page.severity is Severity.CRITICAL and page.alert != SWITCH_EXPIRING
        return [storm for storm in storms if storm.paging or not needs_critical]

    def silenced_owners(self, page: Page) -> set[Service]:
        """The services whose silenced storms keep an incident's page open."""
        return set() if page.alert == SWITCH_EXPIRING else {storm.owner for storm in self.of(page) if storm.silence}


def silenced(page: Page, receivers: Iterable[Receiver]) -> Page:
    """Return the page with these receivers silenced."""
    for receiver in receivers:
        if receiver.name in page.deliveries and not (state := page.state_of(receiver.name)).silenced:
            # A receiver that needs repeats reminds people for as long as its alert fires, so that alert must stop.
            owed = PageEvent.RESOLVE if receiver.repeat_seconds and page.may_have_reached(receiver.name) else state.owed
            page = page.with_state(receiver.name, replace(state, silenced=True, owed=owed))
    return page


def paged_again(page: Page, fresh: Page, receivers: Collection[Receiver]) -> Page:
    """Return the page as it is sent to these receivers, whose silence is over. `fresh` is the page as written now."""
    for receiver in receivers:
        must_close = receiver.tracks_incidents and page.may_have_reached(receiver.name)
        owed, withdrawn = PageEvent.RESOLVE if must_close else None, page.state_of(receiver.name).withdrawn
        page = page.with_state(receiver.name, ReceiverState(owed=owed, withdrawn=withdrawn))
    # Labels may change only while no alert fires with them. They must not name a storm that is still silenced.
    if page.silenced and any(fresh.labels.get(name) != page.labels.get(name) for name in ("storm_id", *EDGE_LABELS)):
        page = replace(page, labels=fresh.labels, subject=fresh.subject)
    return replace(
        page,
        silenced=False,
        summary=fresh.summary,
        description=fresh.description,
        brief=fresh.brief,
        evidence=fresh.evidence,
        updates=page.updates + 1,
        updated_at=fresh.opened_at,
        renewed_at=fresh.opened_at,
    )


def acknowledged(page: Page, storms: Collection[Storm], receivers: Iterable[Receiver]) -> Page:
    """Return the page with an acknowledgement owed to each receiver whose storms have all been acknowledged.

    One that was made before a receiver was paged is not passed on. It would stop a page that nobody has seen.
    """
    for receiver in receivers:
        if receiver.tracks_incidents and receiver.name in page.deliveries:
            own = [storm for storm in storms if receiver.takes(page.severity, storm.owner)]
            own = [storm for storm in own if not storm.silence] or own
            at = min((storm.acknowledgement.at if storm.acknowledgement else 0.0 for storm in own), default=0.0)
            state = page.state_of(receiver.name)
            if state.acknowledged_at is None:
                page = page.with_state(receiver.name, replace(state, acknowledged_at=at))
            elif at > state.acknowledged_at:
                page = page.with_state(receiver.name, replace(state, acknowledged_at=at, owed=PageEvent.ACKNOWLEDGE))
    return page
