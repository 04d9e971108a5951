"""Starts a hub and its web server, and runs them until the process is told to stop."""

import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from threading import Event
from typing import Any

import uvicorn
from fastapi import FastAPI
from filelock import FileLock, Timeout

from stormwatch.core.errors import ExplainedError
from stormwatch.hub.auth.local import advertising_token
from stormwatch.hub.config.settings import Settings
from stormwatch.hub.hub import Hub
from stormwatch.hub.ingest.prometheus.polling import polling
from stormwatch.hub.server.app import create_app
from stormwatch.hub.server.background import running_threads
from stormwatch.hub.server.connections import IDLE_SECONDS, limited_protocol, room_for_connections


class StartError(ExplainedError):
    """The hub cannot start. The message is written for the user."""


_COLLECT_EVERY = 60


class _Server(uvicorn.Server):
    """A uvicorn server that answers the waiting policy polls before it shuts down."""

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        app: Any = self.config.app
        app.state.waiters.close()  # Otherwise each open poll would delay the exit.
        await super().shutdown(sockets)


def serve(settings: Settings, on_listening: Callable[[str], None]) -> None:
    """Run a hub. `on_listening` is called with its URL once it is ready for requests."""
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(settings))
        settings = replace(settings, port=listener.getsockname()[1])  # The system chooses the port if it was 0.
        hub = _open_hub(settings, stack)
        app = create_app(hub)
        config = _configure(app, settings)
        # uvicorn raises the signal again once it has stopped. The default handler would then skip the last save.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        stack.enter_context(advertising_token(settings.port, settings.data))
        stack.enter_context(hub.ticking())
        if settings.config.tail:
            from stormwatch.hub.ingest.tailing import tailing  # This loads polars, which is slow.

            stack.enter_context(tailing(hub))
        stack.enter_context(polling(hub))
        if settings.config.grpc_port:
            stack.enter_context(_grpc(app, settings))
        tune_interpreter()
        stack.enter_context(running_threads("stormwatch-gc", _collect_young_cycles))
        on_listening(settings.url_on(settings.host))
        _Server(config).run([listener])


def tune_interpreter() -> None:
    """Set Python's thread switching and garbage collection so that heavy input does not delay replies."""
    # While a thread is decoding, the event loop waits this long for the GIL after each write to a socket.
    sys.setswitchinterval(0.0005)
    # Collect rarely. Millions of rows are made and freed with no cycles, and a full collection stops every thread.
    # The first threshold is above what one second's rows take, so that they are gone before a collection meets them.
    gc.freeze()
    gc.set_threshold(250_000, 10, 40)


def _collect_young_cycles(stop: Event) -> None:
    """A quiet hub would take over an hour to reach the threshold for a collection, and would grow all that time."""
    while not stop.wait(_COLLECT_EVERY):
        gc.collect(1)


def _open_hub(settings: Settings, stack: ExitStack) -> Hub:
    """Lock the data folder and open the hub. Both are closed with `stack`."""
    data = settings.data
    try:
        data.mkdir(mode=0o700, parents=True, exist_ok=True)
        stack.enter_context(FileLock(data / "hub.lock", timeout=3))  # The previous hub may still be stopping.
        return stack.enter_context(closing(Hub(settings)))
    except Timeout as error:
        raise StartError(f"Another hub is using the data folder {data}. Give each its own with --data.") from error
    except OSError as error:
        raise StartError(f"Cannot use the data folder {data}: {error.strerror}. See --data.") from error


def _configure(app: FastAPI, settings: Settings) -> uvicorn.Config:
    room = room_for_connections()
    # A waiting poll is never closed to make room for a new connection, so polls must not take all the room.
    app.state.waiters.limit = room * 3 // 4
    config = uvicorn.Config(
        app,
        http=limited_protocol(room, app.state.hub.health),
        ws="none",
        log_level=logging.WARNING,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=IDLE_SECONDS,
        timeout_graceful_shutdown=2,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )
    try:
        config.load()
    except OSError as error:
        raise StartError(f"--tls-cert and --tls-key must be a certificate and its key, in PEM: {error}.") from error
    return config


def _grpc(app: FastAPI, settings: Settings) -> AbstractContextManager[None]:
    try:
        from stormwatch.hub.ingest.grpc_traces import receiving
    except ImportError as error:
        raise StartError("grpc_port needs an extra: pip install 'stormwatch[grpc]'") from error
    return receiving(app, settings)


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        where = f"{settings.host}:{settings.port}"
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise StartError(f"Cannot listen on {where}: {cause}. Choose another address with --listen.") from error
    # Accepted connections inherit this. Without it, each reply waits 40 ms between its head and its body.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
