"""Receives deliveries of counts from agents, tailers and gateways."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass

import anyio
import msgspec
from fastapi import APIRouter, HTTPException, Request, Response

from stormwatch.core.wire import COUNTS_PATH, Delivery, decode_delivery
from stormwatch.hub.auth.reporting import ReportingLimit
from stormwatch.hub.auth.roles import Permission
from stormwatch.hub.hub import Hub
from stormwatch.hub.routes.body import decompress
from stormwatch.hub.routes.callers import identify, reporting_limit, require
from stormwatch.hub.routes.common import media_type
from stormwatch.hub.routes.ingest_queue import IngestQueue
from stormwatch.hub.store.database import StoreError

MAX_DELIVERY_BYTES = 16 << 20

_GATHER_SECONDS = 0.1  # A busy hub waits this long before a commit, so that many deliveries can share it.
_BYTES_AT_ONCE = 512 << 10  # A commit is kept short, because it slows everything else that the hub is asked.
_MAX_REFUSAL = 1000  # An agent reads only a short reply.

router = APIRouter()


class _Reply(msgspec.Struct, omit_defaults=True):
    """The acknowledgement of a delivery."""

    sequence: int
    # A sender merges its calm rows only after it has been given an interval, so an older hub never gets a spread.
    interval: int | None = None
    refused: str = ""


@dataclass(slots=True, eq=False)
class _PendingDelivery:
    """A delivery that is waiting to be committed. Its `outcome` becomes the reply, or an error."""

    request: Request
    body: bytes
    at: float
    token_name: str | None
    limit: ReportingLimit | None = None
    refusal: str = ""  # Why some of its rows were left out.
    outcome: _Reply | Exception | None = None


class DeliveryBatcher:
    """Commits the deliveries of many requests together, because one commit for each would be too slow."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self.queue = IngestQueue(hub.health)
        self._waiting: dict[_PendingDelivery, asyncio.Event] = {}
        self._committing: asyncio.Task[None] | None = None
        self._thread = anyio.CapacityLimiter(1)
        self._pause = 0.0

    async def commit(self, pending: _PendingDelivery) -> _Reply:
        """Wait until this delivery is committed, and return the reply to it."""
        done = self._waiting[pending] = asyncio.Event()
        if self._committing is None or self._committing.done():
            self._committing = asyncio.create_task(self._commit_all())
        await done.wait()
        if isinstance(pending.outcome, _Reply):
            return pending.outcome
        raise pending.outcome or AssertionError

    async def _commit_all(self) -> None:
        while self._waiting:
            await asyncio.sleep(self._pause)
            group = list(self._waiting)
            try:
                await anyio.to_thread.run_sync(self._decode_and_commit, group, limiter=self._thread)
            except Exception as error:  # Every delivery needs an outcome in the end, or it would wait for ever.
                for pending in group:
                    pending.outcome = pending.outcome or error
            for pending in group:
                if pending.outcome:
                    self._waiting.pop(pending).set()
            self._pause = _GATHER_SECONDS if len(group) > 1 and group[-1].outcome else 0

    def _decode_and_commit(self, group: list[_PendingDelivery]) -> None:
        """Commit deliveries from the front of the group, up to about _BYTES_AT_ONCE. The rest get no outcome yet."""
        decoded: dict[_PendingDelivery, Delivery] = {}
        size = 0
        for pending in group:
            try:
                body = decompress(pending.request, pending.body, MAX_DELIVERY_BYTES)
                size += len(body)
                delivery = decode_delivery(body)
                if pending.limit:
                    delivery, pending.refusal = pending.limit.delivery(delivery)
                decoded[pending] = delivery
            except ValueError as error:
                pending.outcome = HTTPException(400, f"These counts cannot be read: {error}.")
            except Exception as error:
                pending.outcome = error
            if size > _BYTES_AT_ONCE:
                break
        self._commit(decoded)

    def _commit(self, decoded: Mapping[_PendingDelivery, Delivery]) -> None:
        try:
            sequences = self._hub.take_deliveries([(delivery, pending.at) for pending, delivery in decoded.items()])
        except Exception as error:
            for pending, delivery in decoded.items():
                if isinstance(error, StoreError) or len(decoded) == 1:
                    pending.outcome = error
                else:  # Try each one alone, so that one bad delivery does not fail the others.
                    self._commit({pending: delivery})
        else:
            for pending, delivery in decoded.items():
                self._hub.senders.used_token(delivery.sender, pending.token_name)
                interval = self._hub.interval_for(delivery)
                pending.outcome = _Reply(sequences[delivery.sender.id], interval, pending.refusal[:_MAX_REFUSAL])


async def take_counts(request: Request) -> Response:
    caller = require(identify(request), Permission.SEND)
    # A browser does not let another site send this content type, so a web page cannot post false counts.
    if media_type(request) != "application/json":
        raise HTTPException(415, "Send counts as application/json.")
    batcher: DeliveryBatcher = request.app.state.batcher
    arrived_at = request.app.state.hub.clock()
    limit = reporting_limit(request.app.state.hub, caller)
    async with batcher.queue.admit(request, MAX_DELIVERY_BYTES) as body:
        reply = await batcher.commit(_PendingDelivery(request, body, arrived_at, caller.name, limit))
    return Response(msgspec.json.encode(reply), media_type="application/json")


# This is a plain Starlette route, because FastAPI's own handling would be much of the cost of a delivery.
router.add_route(COUNTS_PATH, take_counts, methods=["POST"])
