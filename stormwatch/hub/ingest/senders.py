"""Tracks the senders (agents, tailers and gateways) that are connected, and the policy that each one holds."""

import threading
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import msgspec

from stormwatch.core.wire import Delivery, LineTotals, Sender

MAX_SENDERS = 50_000
SILENT_SECONDS = 30
# An exiting process drops its poll and then sends its last counts. Those do not mean that it is back.
_FINAL_FLUSH_SECONDS = 3
_REMEMBERED_SECONDS = 3600
_SHORT_LIFE_SECONDS = 120
# The limit is for each service, because a worker that forks for each job makes thousands of senders.
_SHORT_LIVED_REMEMBERED = 10


@dataclass(slots=True)
class SenderStatus:
    """What the hub knows of one sender. Hubs exchange these fields by name, so never rename one."""

    sender: Sender
    heard_at: float
    version: str | None = None  # The version of the policy that it holds, or None if it has never asked for one.
    polls: int = 0  # How many of its polls for the policy are open.
    left_at: float | None = None  # When it hung up on a poll, unless it has been back since.
    dropped_rows: int = 0
    lag: float = 0  # The age of the newest counts in its last delivery.
    lines: LineTotals | None = None
    first_heard_at: float = 0
    exited: bool = False  # Its latest delivery said that it was the last.
    token: str = ""  # The name of the token that it last used.
    revoked: bool = False  # That token was revoked while it was connected.
    layers: str = ""  # Its encoded retry layers.

    def is_here(self, now: float) -> bool:
        """Whether the sender is connected: it is polling, or it was heard recently and has not left."""
        heard_lately = self.left_at is None and now - self.heard_at < SILENT_SECONDS
        return not self.revoked and (self.polls > 0 or (heard_lately and not self.exited))


class SenderRegistry:
    """The senders that are connected to this hub or another, and those that were recently."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._local: dict[str, SenderStatus] = {}
        self._remote: list[SenderStatus] = []  # The senders that are connected to other hubs.
        self.dropped_rows = 0  # The total for all senders, including those that have been forgotten.
        self.on_layers: Callable[[Delivery], object] = id  # It is given each delivery that has retry layers.

    def delivered(self, delivery: Delivery, lag: float = 0) -> LineTotals:
        """Record a delivery, and return how many of its lines are new.

        A tailer reports running totals, so a delivery that arrives twice adds nothing the second time.
        """
        status, lines = self._heard(delivery.sender), delivery.lines or LineTotals()
        with self._lock:
            before = status.lines or LineTotals()
            known_dropped = max(status.dropped_rows, lines.acknowledged_dropped_rows)
            self.dropped_rows += max(delivery.dropped_rows - known_dropped, 0)
            status.dropped_rows = max(delivery.dropped_rows, status.dropped_rows)
            if delivery.lines:  # Totals never go back, even if a tailer restored from a backup repeats an old delivery.
                status.lines = max(lines, before)
        status.lag, status.exited, status.layers = lag, delivery.last, delivery.layers or status.layers
        if delivery.layers:
            self.on_layers(delivery)
        if status.left_at is not None and status.heard_at - status.left_at > _FINAL_FLUSH_SECONDS:
            status.left_at = None
        return LineTotals(
            max(lines.read - max(before.read, lines.acknowledged_read), 0),
            max(lines.skipped - max(before.skipped, lines.acknowledged_skipped), 0),
        )

    @contextmanager
    def polling(self, sender: Sender, version: str) -> Iterator[SenderStatus]:
        """Record a poll for as long as it is open.

        By polling with a version, an enforcer confirms that it applies it.
        """
        status = self._heard(sender)
        status.version, status.left_at = version, None
        status.polls += 1
        try:
            yield status
        finally:
            status.polls -= 1
            status.heard_at = self._clock()

    def used_token(self, sender: Sender, name: str | None) -> None:
        """Record the token with which a sender has just been let in."""
        if status := self._local.get(sender.id):
            status.token, status.revoked = name or "", False

    def notice_revoked(self, valid_names: Container[str]) -> None:
        """Disconnect the senders whose tokens are gone. Their requests are refused before they can say who they are."""
        now = self._clock()
        for status in self._own():
            if status.token and status.token not in valid_names and status.is_here(now):
                status.revoked = True

    def hung_up(self, status: SenderStatus) -> None:
        if status.polls == 1:  # If it has another poll open, it has already reconnected.
            status.left_at = self._clock()

    def all(self) -> list[SenderStatus]:
        """Every sender that any hub remembers, each listed once."""
        if not self._remote:
            return self._own()
        # A sender may deliver to one hub and poll another. Only the poll says what it enforces.
        ordered = sorted([*self._remote, *self._own()], key=lambda each: (each.polls > 0, each.heard_at))
        merged: dict[str, SenderStatus] = {}
        for status in ordered:
            if (other := merged.setdefault(status.sender.id, status)) is status:
                continue
            heard_at, lag = max(other.heard_at, status.heard_at), max(other.lag, status.lag)
            version = other.version if status.version is None else status.version
            layers = status.layers or other.layers
            merged[status.sender.id] = replace(status, heard_at=heard_at, lag=lag, version=version, layers=layers)
        return list(merged.values())

    def packed(self) -> bytes:
        """This hub's own senders, encoded for other hubs to pass to `set_remote`."""
        own, now = self._own(), self._clock()
        # The processes of a service mostly have the same retry layers, so only one of them carries those.
        carriers = {each.layers: each for each in sorted(own, key=lambda each: (each.is_here(now), each.heard_at))}
        repeats = {id(each) for each in own if each.layers} - set(map(id, carriers.values()))
        return msgspec.msgpack.encode([replace(each, layers="") if id(each) in repeats else each for each in own])

    def set_remote(self, packed_by_other_hubs: Iterable[bytes]) -> None:
        lists = (msgspec.msgpack.decode(packed, type=list[SenderStatus]) for packed in packed_by_other_hubs)
        self._remote = [status for each in lists for status in each]

    def shift(self, seconds: float) -> None:
        """Move the senders' times after the hub's clock was stepped by this many seconds."""
        with self._lock:
            for status in self._local.values():
                status.heard_at += seconds
                status.first_heard_at += seconds

    def here(self) -> list[SenderStatus]:
        """The senders that are connected now."""
        now = self._clock()
        return [status for status in self.all() if status.is_here(now)]

    def forget_old(self) -> None:
        now = self._clock()
        with self._lock:
            remembered = _REMEMBERED_SECONDS if len(self._local) < MAX_SENDERS / 2 else SILENT_SECONDS
            self._local = {
                key: each for key, each in self._local.items() if each.polls or now - each.heard_at < remembered
            }
            self._forget_short_lived(now)

    def _own(self) -> list[SenderStatus]:
        with self._lock:
            return list(self._local.values())

    def _forget_short_lived(self, now: float) -> None:
        """Of the senders that ran briefly and have gone, keep only the latest few for each service."""
        gone: defaultdict[object, list[SenderStatus]] = defaultdict(list)
        for each in self._local.values():
            short_lived = each.heard_at - each.first_heard_at < _SHORT_LIFE_SECONDS
            # A sender is kept for a while after it goes, or its late OTLP spans would be counted a second time.
            short_lived = short_lived and now - each.heard_at > SILENT_SECONDS
            # A sender that has totals is kept, or they would be counted again if it came back.
            if short_lived and not (each.is_here(now) or each.dropped_rows or each.lines):
                gone[each.sender.owner, each.sender.kind].append(each)
        for alike in gone.values():
            for each in sorted(alike, key=lambda each: each.heard_at)[:-_SHORT_LIVED_REMEMBERED]:
                del self._local[each.sender.id]

    def _heard(self, sender: Sender) -> SenderStatus:
        """Note that a sender was heard just now, and return its status. Past MAX_SENDERS, a new one is not stored."""
        now = self._clock()
        with self._lock:
            status = self._local.get(sender.id) or SenderStatus(sender, now, first_heard_at=now)
            if len(self._local) < MAX_SENDERS:
                self._local[sender.id] = status
        status.sender, status.heard_at = sender, now
        return status
