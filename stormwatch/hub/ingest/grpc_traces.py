"""Receives traces over OTLP/gRPC, with the same permissions and limits as /v1/traces. It needs the extra `grpc`."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import grpc
from fastapi import FastAPI, HTTPException, Request

from stormwatch.hub.auth.roles import Permission
from stormwatch.hub.config.file import ConfigError
from stormwatch.hub.config.settings import Settings, host_and_port
from stormwatch.hub.errors import ForbiddenError
from stormwatch.hub.routes.body import MAX_BODY_BYTES
from stormwatch.hub.routes.callers import identify, reporting_limit, require
from stormwatch.hub.routes.ingest_queue import MAX_WAIT_SECONDS, OVERLOADED
from stormwatch.hub.routes.traces import TRACES_PATH
from stormwatch.hub.server.connections import IDLE_SECONDS, REQUEST_SECONDS
from stormwatch.otlp.from_protobuf import decode_protobuf
from stormwatch.otlp.limits import TooLargeError

MAX_CALLS = 1000
MAX_CONNECTIONS = 2000

_EXPORT = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
_CODES = {401: grpc.StatusCode.UNAUTHENTICATED, 403: grpc.StatusCode.PERMISSION_DENIED}
_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_BODY_BYTES),  # The limit also applies after decompression.
    # If the port could be shared, a second hub or a Collector would silently take some of the spans.
    ("grpc.so_reuseport", 0),
    ("grpc.max_allowed_incoming_connections", MAX_CONNECTIONS),
    ("grpc.max_connection_idle_ms", IDLE_SECONDS * 1000),
)


class _TraceService(grpc.GenericRpcHandler):
    """The gRPC handler for OTLP's one method, Export."""

    def __init__(self, app: FastAPI) -> None:
        self._app = app

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        """Choose the handler for a call. gRPC asks as soon as the call arrives, before it waits for a thread."""
        if handler_call_details.method != _EXPORT:
            return None
        # A stream looks the same on the wire, and lets the hub refuse a call before reading its message.
        return grpc.stream_unary_rpc_method_handler(partial(self._export, time.monotonic()))

    def _export(self, arrived: float, messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        hub = self._app.state.hub
        try:
            limit = reporting_limit(hub, require(identify(_as_request(self._app, context)), Permission.SEND))
            if time.monotonic() - arrived > MAX_WAIT_SECONDS:
                hub.health.shed()
                context.abort(grpc.StatusCode.UNAVAILABLE, OVERLOADED)  # Exporters retry after this code.
            reply: bytes = hub.spans.take(decode_protobuf, _read_message(messages, context), limit).SerializeToString()
        except HTTPException as error:
            context.abort(_CODES[error.status_code], error.detail)
        except ForbiddenError as error:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
        except TooLargeError as error:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        except (ValueError, RecursionError) as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"These traces cannot be read: {error}.")
        return reply


@contextmanager
def receiving(app: FastAPI, settings: Settings) -> Iterator[None]:
    """Run the gRPC server until the block ends."""
    with ThreadPoolExecutor(4, "stormwatch-grpc") as threads:
        server = grpc.server(threads, [_TraceService(app)], options=_OPTIONS, maximum_concurrent_rpcs=MAX_CALLS)
        _listen(server, settings)
        server.start()
        try:
            yield
        finally:
            server.stop(2).wait()


def _read_message(messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
    """Read the call's message. The call is cancelled if none comes in time, so that it cannot hold a thread."""
    deadline = threading.Timer(REQUEST_SECONDS, context.cancel)
    deadline.start()
    try:
        return next(messages, b"")
    finally:
        deadline.cancel()


def _listen(server: grpc.Server, settings: Settings) -> None:
    address = host_and_port(settings.host, settings.config.grpc_port)
    try:
        if settings.tls_cert:
            pair = (settings.tls_key or settings.tls_cert).read_bytes(), settings.tls_cert.read_bytes()
            server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            server.add_insecure_port(address)
    except RuntimeError as error:
        raise ConfigError(f"Cannot listen for gRPC on {address}. Choose another grpc_port.") from error


def _as_request(app: FastAPI, context: grpc.ServicerContext) -> Request:
    """Present a gRPC call as an HTTP request, so that the code which checks /v1/traces can check it too."""
    headers = [(key.encode(), value.encode()) for key, value in context.invocation_metadata() if isinstance(value, str)]
    try:
        # grpc has no public way to read the host that was asked for, and the check for a local caller needs it.
        authority = attrgetter("_rpc_event.call_details.host")(context)
    except AttributeError:  # Without the host, no caller counts as local, so every caller needs a token.
        authority = b""
    headers = [(b"host", authority), *headers]
    return Request({"type": "http", "app": app, "method": "POST", "path": TRACES_PATH, "headers": headers})
