"""A provider on loopback that fails every request, and records each one."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from aiohttp import ClientSession, web

from stormwatch.core.semantics.retries import CLIENT_RETRY_HEADERS
from stormwatch.lab.check.faults import Fault, error_body, failing_stream

HUB_PATH = "/no-stormwatch-hub"
"""An agent in the command is sent here, since a real hub would see an outage and its switch could hide retries."""

_LARGEST_BODY = 256 << 20
_ASKS_FOR_STREAM = re.compile(rb'"stream"\s*:\s*true')


@dataclass
class ReceivedAttempt:
    """One request that the provider received."""

    request: str  # Its method and path.
    waited: float | None  # Seconds since the previous attempt failed. It is None for the first.
    declared_retry: int  # Which retry its headers say that it is, or 0.
    ended_at: float | None = None


class FailingProvider:
    """Fails every request in the same way, whatever its path."""

    def __init__(self, fault: Fault, retry_after: int, limit: int) -> None:
        self.attempts: list[ReceivedAttempt] = []
        self.last_heard_at = time.monotonic()
        self._fault = fault
        self._retry_after = retry_after
        self._limit = limit

    @property
    def is_over_limit(self) -> bool:
        return len(self.attempts) > self._limit

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[str]:
        """Listen on a free port, and give the provider's URL."""
        app = web.Application(client_max_size=_LARGEST_BODY)
        app.router.add_route("*", "/{path:.*}", self._receive)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            await runner.cleanup()

    async def _receive(self, request: web.Request) -> web.StreamResponse:
        if request.path.startswith(HUB_PATH):
            raise web.HTTPNotFound
        if self.is_over_limit:  # The verdict is in, so a loop with no wait must not spin while it is being ended.
            await asyncio.Future()
        self.last_heard_at = now = time.monotonic()
        waited = now - (self.attempts[-1].ended_at or now) if self.attempts else None
        declared = max(header.ordinal(request.headers.get(header.name, "")) for header in CLIENT_RETRY_HEADERS)
        attempt = ReceivedAttempt(f"{request.method} {request.rel_url.raw_path}", waited, declared)
        self.attempts.append(attempt)
        try:
            return await self._fail(request)
        finally:
            self.last_heard_at = attempt.ended_at = time.monotonic()

    async def _fail(self, request: web.Request) -> web.StreamResponse:
        body = await request.read()
        anthropic = "anthropic-version" in request.headers
        if self._fault is Fault.TIMEOUT:
            await asyncio.Future()  # aiohttp cancels this when the client hangs up.
        if self._fault.sends_retry_after:
            error, headers = error_body(self._fault, anthropic=anthropic), {"Retry-After": str(self._retry_after)}
            return web.json_response(error, status=int(self._fault), headers=headers)
        # The connection is cut too, so that the reply also fails for a client that reads no events.
        streams = _ASKS_FOR_STREAM.search(body) or "event-stream" in request.headers.get("accept", "")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream" if streams else "application/json"})
        await response.prepare(request)
        await response.write(failing_stream(request.path, anthropic=anthropic) if streams else b'{"id": "1", ')
        if request.transport:
            request.transport.close()
        return response


async def wait_for_pending_requests(url: str) -> None:
    """Return once the provider has read the requests that were already waiting, by sending one more behind them."""
    async with ClientSession() as session, session.get(url + HUB_PATH):
        pass
