"""Turns the spans that arrive over OTLP into counts, and delivers those as any other sender would."""

import math
import secrets
import threading
from collections import deque
from collections.abc import Callable

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from stormwatch.core.wire import Batch, Delivery, Sender
from stormwatch.hub.auth.reporting import ReportingLimit
from stormwatch.hub.ingest.intake import Intake
from stormwatch.hub.ingest.processes import ProcessTracker
from stormwatch.hub.server.clock import HubClock
from stormwatch.hub.server.health import HubHealth
from stormwatch.otlp.assembler import TraceAssembler
from stormwatch.otlp.decoded import DecodedSpans

_BATCHES_KEPT = 120  # This many seconds of counts are kept while the database is unreachable.


class SpanIntake:
    """Collects spans from OTLP requests, and on each tick turns the ones that are ready into counts."""

    def __init__(self, intake: Intake, health: HubHealth, processes: ProcessTracker, clock: HubClock) -> None:
        self._processes = processes
        self._intake = intake
        self._health = health
        self._clock = clock
        self._assembler = TraceAssembler(should_count=processes.should_count_span)
        self._assembling = threading.Lock()
        # Requests are decoded one at a time. More would use more memory, and starve the routes that set switches.
        self._decoding = threading.Lock()
        self._sender = Sender(f"otlp-{secrets.token_hex(8)}", "otlp")
        self._sequence = 0
        self._unsent: deque[Batch] = deque()

    def take(
        self, decode: Callable[[bytes], DecodedSpans], body: bytes, limit: ReportingLimit | None = None
    ) -> ExportTraceServiceResponse:
        """Decode one request and queue its spans. Any error from `decode` is passed on to the caller."""
        with self._decoding:
            decoded = limit.spans(decode(body)) if limit else decode(body)
            with self._assembling:
                self._assembler.add(decoded.spans, self._clock.steady(), limit.partition if limit else 0)
        self._health.count(records=len(decoded.spans), skipped=len(decoded.rejected))
        reply = ExportTraceServiceResponse()
        if decoded.rejected:
            reply.partial_success.rejected_spans = len(decoded.rejected)
            reply.partial_success.error_message = decoded.rejected[0]
        return reply

    def tick(self, *, stopping: bool = False) -> None:
        """Count the spans that are ready. A hub that is stopping also counts those that still wait for an ancestor."""
        with self._assembling:
            if self._assembler.has_pending:
                self._processes.refresh()
            rows = self._processes.labelled(self._assembler.release(math.inf if stopping else self._clock.steady()))
        if rows:
            self._sequence += 1
            self._unsent.append(Batch(self._sequence, rows))
        if len(self._unsent) > _BATCHES_KEPT:
            self._health.count(dropped=len(self._unsent.popleft().rows))
        if self._unsent:
            now = self._clock()
            self._intake.take([(Delivery(self._sender, now, 0, list(self._unsent)), now)])
            self._unsent.clear()
