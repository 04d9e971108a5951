"""The background thread that sends counts to the hub: every second, or less often while they are calm."""

import queue
import threading
import time
from collections.abc import Callable

from stormwatch.core import forks
from stormwatch.core.counts import Row
from stormwatch.core.semantics import delays
from stormwatch.core.wire import Sender
from stormwatch.link.backoff import Backoff
from stormwatch.link.calm_rows import CalmRowBuffer
from stormwatch.link.connection import HubAddress, HubConnection
from stormwatch.link.outbox import BatchOutbox
from stormwatch.link.stall import stall_flag_of

INTERVAL = 1.0
HEARTBEAT = 5.0
REPEAT_LAYERS = 60.0  # Retry layers are sent when they change, and this often for a hub that has not heard them.
_STALLED_WAIT = 0.02  # This is long enough to write the counts to the socket, where a hung hub finds them if it wakes.
_MAX_REPLY_BYTES = 16 << 10


class CountsExporter:
    """Collects counts on a thread of its own, and keeps them until the hub has acknowledged them."""

    def __init__(
        self,
        address: HubAddress,
        sender: Callable[[], Sender],
        collect: Callable[[], list[Row]],
        collect_due: Callable[[], list[Row]] | None = None,
        layers: Callable[[], str] = str,
    ) -> None:
        """A flush calls `collect`, which must return every row.

        Otherwise `collect_due` is called each second, and may keep some rows for later. `layers` returns the
        sender's encoded retry layers.
        """
        self._connection = HubConnection(address, max_reply=_MAX_REPLY_BYTES)
        self._sender = sender
        self._collect = collect
        self._collect_due = collect_due or collect
        self._layers, self._layers_sent, self._next_layers = layers, "", 0.0
        self._calm_rows = CalmRowBuffer()
        self._outbox = BatchOutbox()
        self._backoff = Backoff("Counts are kept, up to a limit, until it is back.", longest=10.0)
        self._next_try = self._next_heartbeat = 0.0
        self._flushes: queue.SimpleQueue[threading.Event] = queue.SimpleQueue()
        self._closing = False
        self._last = False
        self._stall = stall_flag_of(address)
        self._thread = threading.Thread(target=self._run, name="stormwatch-counts", daemon=True)
        forks.start_thread(self._thread)

    def flush(self, timeout: float, *, last: bool = False) -> bool:
        """Send now, and return whether the hub got everything in time. `last` tells it that the process is ending."""
        self._last = last
        if not self._thread.is_alive():
            return not self._outbox
        done = threading.Event()
        self._flushes.put(done)
        if done.wait(min(timeout, _STALLED_WAIT) if self._stall else timeout):
            self._last = False  # The process may live on after all.
            return not self._outbox
        if timeout >= INTERVAL:
            self._stall.set()
        return False

    def dropped(self, rows: int) -> None:
        """Tell the hub of rows that were lost before they could be collected."""
        self._outbox.dropped_rows += rows

    def close(self, timeout: float) -> None:
        self.flush(timeout, last=True)
        self._closing = True
        self._flushes.put(threading.Event())

    def _run(self) -> None:
        while True:
            try:
                flush = self._flushes.get(timeout=INTERVAL)
            except queue.Empty:
                flush = None
            self._connection.park_if_inherited()
            if self._closing:
                self._connection.close()
                return
            try:
                can_send = time.monotonic() >= self._next_try
                if flush:  # A flush ignores the backoff after a failure.
                    self._outbox.add(self._calm_rows.drain(self._collect(), time.time()))
                else:
                    self._outbox.add(self._calm_rows.due(self._collect_due(), time.time(), can_send=can_send))
                if flush or can_send:
                    self._send(at_once=flush is not None)
            except Exception as error:  # The thread must outlive any fault.
                self._next_try = time.monotonic() + self._backoff.failed(error)
                self._layers_sent = ""  # The hub may be restarting.
            if flush is not None:
                flush.set()

    def _send(self, *, at_once: bool) -> None:
        """Send the waiting batches, or a heartbeat if one is due. A flush (`at_once`) needs no heartbeat."""
        now = time.monotonic()
        while self._outbox or (now >= self._next_heartbeat and not at_once):
            layers = self._layers()
            due = layers != self._layers_sent or now >= self._next_layers
            reply = self._outbox.send(self._connection, self._sender(), last=self._last, layers=layers if due else "")
            self._calm_rows.interval = reply.interval
            if due:
                self._layers_sent, self._next_layers = layers, now + REPEAT_LAYERS
            self._backoff.succeeded()
            self._stall.clear()
            self._next_heartbeat = now + HEARTBEAT + min(reply.interval or 0, delays.CALM_INTERVAL)
