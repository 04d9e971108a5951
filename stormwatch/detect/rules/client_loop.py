"""Finds *client loops*: callers that keep repeating failed requests to one route of a service.

The service sees only that its inbound traffic has multiplied. The test in `excess.py` is run on the repeats, against
the other requests. Some repeats are coincidence, and `callers.py` estimates how many.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import sub

from stormwatch.core import sums
from stormwatch.core.keys import OTHER, Edge, Route
from stormwatch.core.notes import NoteCode
from stormwatch.core.storms import Evidence, Severity, Storm, StormKind
from stormwatch.detect.rules import excess
from stormwatch.detect.rules.callers import COLUMNS, ClientTraffic
from stormwatch.detect.rules.excess import WINDOWS, ExtraLoad, windows
from stormwatch.detect.storms.signal_tracker import SignalReading, SignalStormTracker
from stormwatch.detect.storms.tracker import STATE_SECONDS
from stormwatch.detect.traffic.recent import FAILING_SECONDS, PREVENTED, ServiceTraffic
from stormwatch.detect.traffic.series import HORIZON
from stormwatch.detect.tuning import Tuning

HANDFUL = 50  # A few people who press reload can make this many repeats.
_MIN_GROUP_SIZE = 4  # The repeats of one call are spread over seconds, so their scatter understates the group size.
_REQUESTS_FOR_FIGURES = 100
# A loop pages only if it reaches one of these, because one stuck client is no reason to wake anyone.
_SHARE_OF_SERVICE = 0.05
_RETRIES_A_SECOND = 10

_RetriesByClient = dict[str, list[float]]
"""For each client, its retries in each second of a window."""


class ClientLoopTracker(SignalStormTracker):
    """Tracks the repeats that all clients send to one route, and the storm that they amount to."""

    kind = StormKind.CLIENT_LOOP

    def __init__(self, route: Route, service: ServiceTraffic, tuning: Tuning) -> None:
        super().__init__(Edge(*route.owner, ""), route.route, service, tuning.green_below)
        self._allowance = tuning.allowances(self._edge, route.route)[self.kind]
        self._clients: dict[str, ClientTraffic] = {}

    def add(self, client: str, second: int, counted: Mapping[str, float], spread: Sequence[int]) -> None:
        self.heard_at = max(self.heard_at, second)
        if client not in self._clients:
            self._clients[client] = ClientTraffic(second - max(len(spread) - 1, 0))
        self._clients[client].add(second, counted, spread)
        for name in (sums.INBOUND, sums.CLIENT_RETRIES, sums.CLIENT_FAILURES, sums.REFUSED_RETRIES):
            if amount := counted.get(name):
                self._counts.add(name, second, amount, spread)
        if counted.get(sums.CLIENT_FAILURES):
            self._counts.add(FAILING_SECONDS, second, counted.get(sums.REQUEST_SECONDS, 0))
        if refused := counted.get(sums.REFUSED_RETRIES, 0) + counted.get(sums.REFUSED_CALLS, 0):
            self._counts.add(PREVENTED, second, refused)

    def totals(self, span: range) -> dict[str, float]:
        """Return the sums of all clients together."""
        clients = self._clients.values()
        return {name: sum(client.counts.total(name, span) for client in clients) for name in COLUMNS}

    def forget_client(self, client: str) -> bool:
        """Forget one client, and return whether any other is left."""
        self._clients.pop(client, None)
        return bool(self._clients)

    def forget_idle(self, now: int) -> None:
        super().forget_idle(now)
        for client in self._clients.values():
            client.counts.forget_idle(now)
        self._clients = {name: client for name, client in self._clients.items() if sums.INBOUND in client.counts}

    def _read_signal(self, now: int) -> SignalReading | None:
        doubted = None
        for window in filter(self._may_exceed, windows(self._span_to_search(self._history, now))):
            if self._is_failing(window) and (reading := self._read_window(window)):
                if reading.severity is Severity.CRITICAL or (self.storm and self.storm.paging):
                    return reading
                doubted = doubted or reading
        return doubted

    def _measure(self, storm: Storm, now: int) -> Evidence:
        history, total = self._history, self._counts.total
        span = range(max(history.start, storm.started_at), history.stop)
        span = next((part for part in windows(span) if total(sums.INBOUND, part) >= _REQUESTS_FOR_FIGURES), span)
        load = self._repeats(span).amplification()
        usual_rate = sum(client.usual_rate for client in self._clients.values())
        if load and usual_rate and storm.latest.note_code == NoteCode.MAY_BE_A_CROWD:
            # When every request from one address fails, they all look like repeats. The true load cannot be more than
            # the growth in traffic.
            load = max(min(load, total(sums.INBOUND, span) / len(span) / usual_rate), 1)
        return replace(storm.latest, basis="callers", amplification=load, error_rate=self._service.error_rate(now))

    def _refusals(self, span: range) -> tuple[float, float]:
        total = self._counts.total
        return total(PREVENTED, span), total(sums.INBOUND, span) - total(sums.CLIENT_RETRIES, span)

    def _still_sent(self, storm: Storm, most_seconds: int) -> tuple[float, float]:
        span, total = self._history[-STATE_SECONDS:], self._counts.total
        if total(sums.INBOUND, span) < _REQUESTS_FOR_FIGURES:
            span = self._history[-min(WINDOWS[0], most_seconds) :]
        retries = max(total(sums.CLIENT_RETRIES, span) - total(sums.REFUSED_RETRIES, span), 0)
        return retries, max(total(sums.INBOUND, span) - total(PREVENTED, span) - retries, 0)

    @property
    def _history(self) -> range:
        return range(max(self.heard_at + 1 - HORIZON, self.last_storm_ended_at), self.heard_at + 1)

    def _may_exceed(self, window: range) -> bool:
        """Whether the window's totals are high enough to be worth the full test."""
        retries = self._counts.total(sums.CLIENT_RETRIES, window)
        return retries > HANDFUL and retries > self._allowance * (self._counts.total(sums.INBOUND, window) - retries)

    def _is_failing(self, window: range) -> bool:
        """Whether failures pass the test and are still going on. The repeats of a blip outlast its failures."""
        failures, total = self._failures(window), self._counts.total
        if not failures.is_still_above(self._allowance, window) or not self._exceeds(failures):
            return False
        span = excess.since_failures_began(window, total(sums.CLIENT_FAILURES, window), total(FAILING_SECONDS, window))
        return self._exceeds(self._against_other_requests(span, self._failures(span).extra).against_busiest(window))

    def _read_window(self, window: range) -> SignalReading | None:
        """Test the certain retries, which can page. If they do not pass, test the possible ones, which only warn."""
        certain, possible = self._retries_by_client(window)
        for by_client, doubt in ((certain, None), (possible, NoteCode.MAY_BE_A_CROWD)):
            retries = [sum(second) for second in zip([0.0] * len(window), *by_client.values(), strict=True)]
            load = self._against_other_requests(window, retries)
            if sum(retries) > HANDFUL and self._exceeds(load):
                stretch = load.worst_stretch(self._allowance)
                note = doubt or (None if self._is_large(load.during(stretch)) else NoteCode.SMALL_SHARE)
                started_at = self._repeats(self._history).onset(stretch, self._allowance)
                severity = Severity.WARNING if note else Severity.CRITICAL
                return SignalReading(severity, started_at, stretch[-1], _main_client(by_client), note)
        return None

    def _retries_by_client(self, window: range) -> tuple[_RetriesByClient, _RetriesByClient]:
        """Return the repeats that are certainly retries, and those that possibly are. Declared retries are in both."""
        found: tuple[_RetriesByClient, _RetriesByClient] = ({}, {})
        for name, client in self._clients.items():
            if client.counts.total(sums.CLIENT_RETRIES, window):
                retries = client.counts.each_second(sums.CLIENT_RETRIES, window)
                inferred = client.counts.each_second(sums.INFERRED_CLIENT_RETRIES, window)
                for by_client, share in zip(found, client.true_retry_shares(window), strict=True):
                    by_client[name] = list(map(sub, retries, ((1 - share) * count for count in inferred)))
        return found

    def _repeats(self, span: range) -> ExtraLoad:
        return self._against_other_requests(span, self._counts.each_second(sums.CLIENT_RETRIES, span))

    def _against_other_requests(self, span: range, extra: Sequence[float]) -> ExtraLoad:
        return ExtraLoad(span, extra, self._counts.each_second(sums.INBOUND, span)).against_the_rest()

    def _failures(self, span: range) -> ExtraLoad:
        """Return the failures as callers saw them, which include refusals, and timeouts that the service cannot see."""
        counts, history, repeats = self._counts, self._history, self._repeats(span)
        seen = ExtraLoad(span, counts.each_second(sums.CLIENT_FAILURES, span), repeats.base)
        share_seen = counts.total(sums.CLIENT_FAILURES, history) / max(counts.total(sums.CLIENT_RETRIES, history), 1)
        return excess.with_unseen_failures(seen.plus(counts.each_second(PREVENTED, span)), repeats.extra, share_seen)

    def _is_large(self, load: ExtraLoad) -> bool:
        retries, requests = sum(load.extra), self._service.counts.total(sums.INBOUND, load.span)
        return retries >= min(_SHARE_OF_SERVICE * requests, _RETRIES_A_SECOND * len(load.span))

    def _exceeds(self, load: ExtraLoad) -> bool:
        return load.exceeds(self._allowance, _group_size)


def _group_size(load: ExtraLoad) -> float:
    return min(max(excess.group_size_by_scatter(load), _MIN_GROUP_SIZE), excess.MAX_GROUP_SIZE)


def _main_client(by_client: _RetriesByClient) -> str | None:
    """Return the client that makes more than half of the retries, if there is one and it has a name."""
    totals = {client: sum(retries) for client, retries in by_client.items()}
    client = max(totals, key=totals.__getitem__)
    return client if client not in ("", OTHER) and 2 * totals[client] > sum(totals.values()) else None
