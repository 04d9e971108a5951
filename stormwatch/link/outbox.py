"""Keeps numbered batches of counts until the hub has acknowledged them."""

import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from stormwatch.core.counts import Row
from stormwatch.core.wire import COUNTS_PATH, LineTotals, Sender, encode_batch, encode_delivery
from stormwatch.link.connection import HubConnection, HubError

MAX_BYTES = 8 << 20
_MAX_DELIVERY_BYTES = 1 << 20
_MAX_BATCH_ROWS = 1000


class PendingBatch(NamedTuple):
    """An encoded batch of rows that the hub has not acknowledged yet."""

    sequence: int
    rows: int
    encoded: bytes


class Acknowledgement(NamedTuple):
    """The hub's reply to a delivery."""

    sequence: int  # The highest sequence number that it holds from this sender.
    interval: int | None  # If it is busy, how many seconds the sender may leave between calm deliveries.


def numbered_batches(rows: Sequence[Row], after: int) -> Iterator[PendingBatch]:
    """Split rows into encoded batches, whose sequence numbers follow `after`."""
    for sequence, start in enumerate(range(0, len(rows), _MAX_BATCH_ROWS), after + 1):
        part = rows[start : start + _MAX_BATCH_ROWS]
        yield PendingBatch(sequence, len(part), encode_batch(sequence, part))


def next_delivery(waiting: Iterable[PendingBatch]) -> list[PendingBatch]:
    """Return as many of the first batches as fit in one request. A batch that is too large goes alone."""
    chosen: list[PendingBatch] = []
    size = 0
    for batch in waiting:
        size += len(batch.encoded)
        if chosen and size > _MAX_DELIVERY_BYTES:
            break
        chosen.append(batch)
    return chosen


def deliver(
    connection: HubConnection,
    sender: Sender,
    batches: Sequence[bytes],
    dropped_rows: int = 0,
    lines: LineTotals | None = None,
) -> int:
    """Send encoded batches, oldest first. Returns the highest sequence number that the hub holds from this sender."""
    return _post(connection, encode_delivery(sender, time.time(), dropped_rows, batches, lines)).sequence


def _post(connection: HubConnection, body: bytes) -> Acknowledgement:
    reply = connection.request("POST", COUNTS_PATH, body)
    if not isinstance(reply, dict) or not isinstance(reply.get("sequence"), int):
        raise HubError("The hub's reply to counts is not an acknowledgement.")
    if isinstance(refusal := reply.get("refused"), str):
        _warn_once(refusal)
    interval = reply.get("interval")
    return Acknowledgement(reply["sequence"], interval if isinstance(interval, int) else None)


@lru_cache(maxsize=64)
def _warn_once(refusal: str) -> None:
    logging.getLogger("stormwatch").warning("stormwatch: %s", refusal)


class BatchOutbox:
    """A queue of batches for the hub.

    When it is full it drops the oldest, since the newest show whether there is a storm now.
    """

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._waiting: deque[PendingBatch] = deque()
        self._bytes = 0
        self._sequence = 0
        self.dropped_rows = 0

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, rows: Sequence[Row]) -> None:
        for batch in numbered_batches(rows, self._sequence):
            self._sequence = batch.sequence
            self._waiting.append(batch)
            self._bytes += len(batch.encoded)
        while self._bytes > self._max_bytes:
            self.dropped_rows += self._pop().rows

    def send(
        self, connection: HubConnection, sender: Sender, *, last: bool = False, layers: str = ""
    ) -> Acknowledgement:
        """Send the oldest batches in one request.

        If none is waiting, this only tells the hub that the sender is alive.
        """
        chosen = next_delivery(self._waiting)
        encoded = [batch.encoded for batch in chosen]
        body = encode_delivery(sender, time.time(), self.dropped_rows, encoded, last=last, layers=layers)
        try:
            reply = _post(connection, body)
        except HubError as error:
            # The hub would refuse these batches for ever, and they would block the rest.
            if error.status in (400, 413):
                self.dropped_rows += sum(self._pop().rows for _ in chosen)
            raise
        if chosen and reply.sequence < chosen[-1].sequence:
            raise HubError("The hub did not take the counts.")
        for _ in chosen:
            self._pop()
        return reply

    def _pop(self) -> PendingBatch:
        batch = self._waiting.popleft()
        self._bytes -= len(batch.encoded)
        return batch
