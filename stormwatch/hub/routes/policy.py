"""Serves the policy to enforcers by long poll: a request waits until the policy changes or its time is up."""

import asyncio
import json
import math
from contextlib import ExitStack
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse

from stormwatch.core.wire import ENFORCER_HEADER, POLICY_PATH, Sender
from stormwatch.hub.auth.roles import Permission
from stormwatch.hub.hub import Hub
from stormwatch.hub.routes.callers import identify, reporting_limit, require

MAX_WAIT = 60

router = APIRouter()


class PolicyWaiters:
    """The polls that are waiting for the policy to change."""

    def __init__(self) -> None:
        # Each poll waits on a task that ends if its client disconnects. Cancelling that task wakes the poll.
        self._waiting: set[asyncio.Task[None]] = set()
        self._loop: asyncio.AbstractEventLoop | None = None
        self.limit = math.inf

    @property
    def has_room(self) -> bool:
        """Whether another poll may wait. If not, it is answered at once, and its enforcer asks again in a second."""
        return len(self._waiting) < self.limit

    def wake(self) -> None:
        """End the wait of every poll. Any thread may call this."""
        if self._loop is not None and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._wake_all)

    def close(self) -> None:
        """Answer every poll, and let no more wait."""
        self.limit = 0
        self.wake()

    def attach(self) -> None:
        """Remember the running event loop, so that `wake` can reach it from another thread."""
        self._loop = asyncio.get_running_loop()

    async def wait(self, request: Request, seconds: float) -> bool:
        """Wait for `wake`, or for at most `seconds`. Return False if the client disconnected first."""
        watcher = asyncio.create_task(_until_disconnected(request))
        self._waiting.add(watcher)
        try:
            await asyncio.wait([watcher], timeout=seconds)
            return watcher.cancelled() or not watcher.done()
        finally:
            self._waiting.discard(watcher)
            watcher.cancel()

    def _wake_all(self) -> None:
        for watcher in self._waiting:
            watcher.cancel()


@router.get(POLICY_PATH)
async def policy(request: Request, wait: Annotated[float, Query(ge=0, allow_inf_nan=False)] = 0) -> Response:
    hub: Hub = request.app.state.hub
    waiters: PolicyWaiters = request.app.state.waiters
    caller = identify(request)
    sender = _enforcer(request)
    require(caller, Permission.SEND if sender else Permission.SEND | Permission.READ)
    if sender and (limit := reporting_limit(hub, caller)):
        sender = limit.sender(sender)
    # Proxies that compress a reply weaken its ETag.
    their_version = request.headers.get("if-none-match", "").removeprefix("W/").strip('"')[:64]
    waiters.attach()  # This comes before the version is read, so that no change can be missed in between.
    with ExitStack() as stack:
        sender_status = sender and stack.enter_context(hub.senders.polling(sender, their_version))
        if sender:
            hub.senders.used_token(sender, caller.name)
        is_current = their_version == hub.switch_manager.policy.version
        if wait and is_current and waiters.has_room and not hub.cluster.cut_off:
            still_connected = await waiters.wait(request, min(wait, MAX_WAIT))
            if sender_status and not still_connected:
                hub.senders.hung_up(sender_status)
    # The enforcer's policy may be newer than this hub's, so the enforcer should keep it and ask another hub.
    if their_version and hub.cluster.cut_off:
        raise HTTPException(503, "This hub cannot reach its database, so its policy may be out of date.")
    current = hub.switch_manager.policy
    headers = {"ETag": f'"{current.version}"', "Cache-Control": "no-store"}
    if current.version == their_version:
        return Response(status_code=304, headers=headers)
    return JSONResponse(current.to_document(hub.clock()), headers=headers)


def _enforcer(request: Request) -> Sender | None:
    """The enforcer that the request says it comes from, or None if the caller only reads the policy."""
    header = request.headers.get(ENFORCER_HEADER)
    try:
        return Sender.from_document(json.loads(header)) if header else None
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise HTTPException(400, f"{ENFORCER_HEADER} must be a JSON object of text values, with an id.") from error


async def _until_disconnected(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
