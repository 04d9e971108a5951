"""Guards httpx and httpx2, and so the OpenAI and Anthropic SDKs.

The patch point is above the transport, where instrumentors patch, so a refused request makes no span. It is below
redirects, authentication and the app's hooks, so those work on a refusal as on any response.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Hashable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import lru_cache, partial
from types import ModuleType
from typing import Any

from stormwatch.core import sums
from stormwatch.core.attempts import Outcome
from stormwatch.core.semantics.outcomes import outcome_of_status
from stormwatch.core.semantics.retries import SDK_RETRY_COUNT
from stormwatch.guard.bodies import Body, comparable_size, digest, model_in_body
from stormwatch.guard.patches.httpcore import PoolGuard, pool_guard
from stormwatch.guard.patches.httpx_transports import ADDS_HEADERS, RESENDS, GuardBeneath, ResendWatcher
from stormwatch.guard.patches.llm_sdks import EXTENSION
from stormwatch.guard.patches.patching import Function, PatchPoint
from stormwatch.guard.runtime.adapter import Count, is_network_error
from stormwatch.guard.runtime.answers import MAX_BODY_BYTES, SHOULD_RETRY, Answer, RecordedError, RecordedReply
from stormwatch.guard.runtime.incoming import IncomingBody
from stormwatch.guard.runtime.outgoing import NOTED_HEADERS, RECENT_URLS, Fingerprint, OutgoingRequest, fingerprint
from stormwatch.guard.runtime.request_guard import RequestGuard

_STEPS = ("connect", "read", "write", "pool")
_PIECE_BYTES = 16  # A small compressed body can hold gigabytes, so it is decoded a piece at a time.
_url_text = lru_cache(maxsize=RECENT_URLS, typed=True)(str)


def patch_points(request_guard: RequestGuard, httpx: ModuleType) -> list[PatchPoint]:
    adapter = _HttpxAdapter(httpx)
    # This request is not sent. Describing it raises if httpx has renamed a private field, and httpx is then left
    # unpatched.
    adapter.describe(httpx.Request("GET", "http://localhost/"))

    stock_transports = (httpx.HTTPTransport, httpx.AsyncHTTPTransport)

    def pool_guard_for(client: Any, request: Any) -> PoolGuard | None:
        try:
            transport = client._transport_for_url(request.url) if client._mounts else client._transport
            if type(transport) in stock_transports:
                return None
            if getattr(transport, "__dict__", {}).get(ADDS_HEADERS):
                return GuardBeneath(request_guard, adapter, httpx, request.url)
            return ResendWatcher(request_guard, transport, request)
        except Exception:
            request_guard.telemetry.log_fault("the guard")
            return None

    def guard(original: Function) -> Function:
        def send(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
            transmit, between = partial(original, self, request, *args, **kwargs), pool_guard_for(self, request)
            if between is None and pool_guard.get() is None:
                return request_guard.send(adapter, request, transmit)
            with _guarding_pools(between):
                return (
                    transmit() if isinstance(between, GuardBeneath) else request_guard.send(adapter, request, transmit)
                )

        return send

    def guard_async(original: Function) -> Function:
        async def send(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
            transmit, between = partial(original, self, request, *args, **kwargs), pool_guard_for(self, request)
            if between is None and pool_guard.get() is None:
                return await request_guard.send_async(adapter, request, transmit)
            with _guarding_pools(between):
                if isinstance(between, GuardBeneath):
                    return await transmit()
                return await request_guard.send_async(adapter, request, transmit)

        return send

    return [
        PatchPoint(httpx.Client, "_send_single_request", ("self", "request"), guard),
        PatchPoint(httpx.AsyncClient, "_send_single_request", ("self", "request"), guard_async),
    ]


@contextmanager
def _guarding_pools(between: PoolGuard | None) -> Iterator[None]:
    token = pool_guard.set(between)
    try:
        yield
    finally:
        with suppress(ValueError):  # The garbage collector can close an abandoned coroutine in another context.
            pool_guard.reset(token)


class _RecordingStream:
    """Wraps the body of a failed response, and records it as the app reads it."""

    def __init__(self, stream: Any, reply: RecordedReply) -> None:
        self._stream = stream
        self._reply = reply

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __iter__(self) -> Iterator[bytes]:
        return self._reply.recording(self._stream, encoded=True)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = aiter(self._stream)
        try:
            async for chunk in chunks:
                self._reply.note(chunk)
                yield chunk
        finally:
            if isinstance(chunks, AsyncGenerator):
                await chunks.aclose()
        self._reply.finish(encoded=True)

    def close(self) -> None:
        self._stream.close()

    async def aclose(self) -> None:
        await self._stream.aclose()


class _FollowedStream:
    """Wraps the body of a successful response, and tells the guard what the app reads from it and how that ends."""

    def __init__(self, stream: Any, body: IncomingBody) -> None:
        self._stream = stream
        self._body = body

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __iter__(self) -> Iterator[bytes]:
        return self._body.following(self._stream, encoded=True)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = aiter(self._stream)
        try:
            async for chunk in chunks:
                self._body.feed(chunk, encoded=True)
                yield chunk
        except BaseException as error:
            self._body.end(error)
            raise
        finally:
            self._body.end()
            if isinstance(chunks, AsyncGenerator):
                await chunks.aclose()

    def close(self) -> None:
        self._body.end()
        self._stream.close()

    async def aclose(self) -> None:
        self._body.end()
        await self._stream.aclose()


class _BrokenStream:
    """The body of a copy of a response that broke off. Reading it raises the same error."""

    def __init__(self, error: RecordedError) -> None:
        self._error = error

    def __iter__(self) -> Iterator[bytes]:
        raise self._error.copy()

    def __aiter__(self) -> AsyncIterator[bytes]:
        raise self._error.copy()


class _HttpxAdapter:
    """The `ClientAdapter` for httpx and httpx2."""

    def __init__(self, httpx: ModuleType) -> None:
        self._httpx = httpx
        self._in_memory = httpx.ByteStream
        self._recording, self._followed, self._broken = (
            type(kind.__name__, (kind, httpx.SyncByteStream, httpx.AsyncByteStream), {})
            for kind in (_RecordingStream, _FollowedStream, _BrokenStream)
        )

    def describe(self, request: Any) -> OutgoingRequest:
        """Describe a request from httpx's private fields.

        The public views rebuild the URL and copy the headers each time, which `benchmarks/guard.py` shows as a large
        part of the guard's cost. `patch_points` checks that the fields exist.
        """
        url, headers, stream = _url_text(request.url._uri_reference), request.headers._list, request.stream
        call = request.extensions.get(EXTENSION)
        if isinstance(stream, self._in_memory):
            body = stream._stream
            size, model = comparable_size(len(body)), call.model if call else model_in_body(url, body)
        else:
            body, length = stream, request.headers.get("content-length") if hasattr(stream, "fields") else None
            size, model = comparable_size(int(length)) if length else None, call.model if call else ""
        outgoing = OutgoingRequest(request.method, url, size, partial(_fingerprint, headers, body), model)
        outgoing.ordinal = request.extensions.get(RESENDS, 0)
        for _, name, value in headers:
            if name in NOTED_HEADERS:
                outgoing.note_header(name, value)
        return outgoing

    def set_deadline(self, request: Any, seconds: float, headers: dict[str, str]) -> Function:
        """Cap the timeouts.

        The transport keeps them while the body is read, but the request gets its own back, because the app may send it
        again.
        """
        before = request.extensions, request.headers
        given = request.extensions.get("timeout") or {}
        timeouts = {step: seconds if given.get(step) is None else min(given[step], seconds) for step in _STEPS}
        request.extensions = {**request.extensions, "timeout": timeouts}
        if headers:
            request.headers = request.headers.copy()
            request.headers.update(headers)

        def restore() -> None:
            request.extensions, request.headers = before

        return restore

    def status(self, response: Any) -> int:
        return int(response.status_code)

    def record(self, response: Any) -> RecordedReply:
        headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in response.headers.raw]
        reply = RecordedReply(response.status_code, response.reason_phrase, headers, decode=self._decode)
        try:
            reply.keep_body(response.content, encoded=False)
        except self._httpx.ResponseNotRead:  # The body is recorded as the app reads it.
            response.stream = self._recording(response.stream, reply)
        return reply

    def _decode(self, body: bytes, encoding: str) -> bytes:
        """The start of a compressed body. httpx asks only for the encodings that it can decode."""
        pieces = (body[at : at + _PIECE_BYTES] for at in range(0, len(body), _PIECE_BYTES))
        try:
            response = self._httpx.Response(200, headers={"content-encoding": encoding}, content=pieces)
            return bytes(next(response.iter_bytes(MAX_BODY_BYTES), b""))
        except Exception:  # The app meets the same error when it reads the body.
            return b""

    def follow(self, response: Any, body: IncomingBody) -> None:
        if response.is_closed:  # A transport has read it already, or has made it in memory.
            body.feed(getattr(response, "_content", b""), encoded=False)
            body.end()
        else:
            response.stream = self._followed(response.stream, body)

    def outcome(self, error: Exception) -> Outcome | None:
        # Beneath a transport the errors are httpcore's, whose classes have the same names as those of httpx.
        names = {kind.__name__ for kind in type(error).__mro__}
        if not names.isdisjoint(("UnsupportedProtocol", "LocalProtocolError")):
            return None
        if not names.isdisjoint(("TimeoutException", "TimeoutError")):
            return Outcome.TIMEOUT
        return Outcome.DROPPED if isinstance(error, self._httpx.TransportError) or is_network_error(error) else None

    def timeout(self, request: Any) -> Any:
        return self._httpx.ReadTimeout("The request was cancelled.")

    def rebuild(self, request: Any, answer: Answer) -> Any:
        if isinstance(answer, RecordedError):
            error: Any = answer.copy()
            if isinstance(error, self._httpx.RequestError):
                error.request = request
            return error
        response = self._httpx.Response(
            answer.status,
            headers=[(name.encode("latin-1"), value.encode("latin-1")) for name, value in answer.refusal_headers()],
            stream=self._broken(answer.read_error) if answer.read_error else self._in_memory(answer.body),
            request=request,
            extensions={"reason_phrase": answer.reason.encode()},
        )
        response.elapsed = timedelta()
        return response

    def stop_retrying(self, request: Any, response: Any, count: Count) -> None:
        if response is None:
            return
        advice = response.headers.get(SHOULD_RETRY)
        if advice == "true" or (advice != "false" and outcome_of_status(response.status_code).failed):
            response.headers[SHOULD_RETRY] = "false"
            call = request.extensions.get(EXTENSION)
            if call.retries_left if call else SDK_RETRY_COUNT in request.headers:
                count(sums.MARKED)


def _fingerprint(headers: list[tuple[bytes, bytes, bytes]], body: Any) -> Fingerprint:
    return fingerprint([(name, value) for _, name, value in headers], body if isinstance(body, Body) else _form(body))


def _form(stream: Any) -> Hashable:
    """Describe a multipart body without its boundary, which is new each time.

    Files are compared only by name, unless they are in memory.
    """

    def content(field: Any) -> object:
        value = field.file if hasattr(field, "file") else field.value
        return digest(value) if isinstance(value, Body) else None

    fields = getattr(stream, "fields", ())
    return tuple((field.name, getattr(field, "filename", None), content(field)) for field in fields)
