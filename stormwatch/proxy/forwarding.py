"""Passes each request to its upstream, and the reply back, chunk by chunk. It never sends a request twice."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from stormwatch.agent.tracing.reporter import log_fault
from stormwatch.core.attempts import Outcome
from stormwatch.core.keys import Service
from stormwatch.core.semantics.billing import BILLING_STATUSES
from stormwatch.core.semantics.outcomes import outcome_of_status
from stormwatch.core.semantics.streams import StreamError
from stormwatch.guard.decision.decide import Wait
from stormwatch.guard.runtime.answers import MAX_BODY_BYTES, RecordedReply
from stormwatch.guard.runtime.incoming import BodyEnding, IncomingBody
from stormwatch.proxy import headers
from stormwatch.proxy.enforcer import AdmittedRequest, ProxyEnforcer, ProxyRefusal, status_for
from stormwatch.proxy.requests import RequestBody, describe, note_late_model
from stormwatch.proxy.upstreams import Upstream, climbs, split_path

HEALTH_PATH = "/healthz"
MAX_HEADER_BYTES = 64 << 10
BUFFER_BYTES = 64 << 10
_CONNECT_SECONDS = 10
_FAILURE_BODY_SECONDS = 2
_UPSTREAM_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)


def new_session() -> aiohttp.ClientSession:
    """A client that adds nothing to a request, changes nothing in a reply, and shares nothing between callers."""
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        # The app's own timeout applies: when it hangs up, the request to the upstream is cancelled.
        timeout=aiohttp.ClientTimeout(total=None, connect=_CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        read_bufsize=BUFFER_BYTES,
        max_line_size=MAX_HEADER_BYTES,
        max_field_size=MAX_HEADER_BYTES,
    )
    session._retry_connection = False  # aiohttp would resend a GET whose connection is lost, and has no option for it.
    return session


class Forwarder:
    """Handles the requests that apps send to the proxy."""

    def __init__(
        self,
        service: Service,
        upstreams: Mapping[str, Upstream],
        enforcer: ProxyEnforcer,
        session: aiohttp.ClientSession,
        called_as: Callable[[str], None],
    ) -> None:
        """`called_as` is told the Host header of each request, which is the app's name for the proxy."""
        self._service = service
        self._upstreams = upstreams
        self._enforcer = enforcer
        self._session = session
        self._called_as = called_as
        self.in_flight = 0
        self.draining = False

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self.in_flight += 1
        try:
            return await self._route(request)
        except (ConnectionError, web.RequestPayloadError, aiohttp.http.HttpProcessingError):  # The app is to blame.
            return _cut_off(request)
        except Exception:
            log_fault("the proxy")
            return _cut_off(request)
        finally:
            self.in_flight -= 1

    async def _route(self, request: web.BaseRequest) -> web.StreamResponse:
        name, rest = split_path(request.raw_path)
        if (upstream := self._upstreams.get(name)) is None:
            if request.raw_path == HEALTH_PATH:
                return web.json_response({"status": "ok"})
            known = ", ".join(f"/{name}" for name in self._upstreams)
            return _error(404, f"stormwatch proxy has no upstream here. A path must start with one of these: {known}.")
        if climbs(rest):
            return _error(400, "stormwatch proxy does not pass on a path that has `..` in it.")
        if request.headers.get("Upgrade", "").lower() == "websocket":
            return _error(501, "stormwatch proxy does not carry WebSockets. Connect to the upstream directly.")
        self._called_as(request.headers.get("Host", ""))
        if request.headers.get("Expect", "").lower() == "100-continue" and request.version >= aiohttp.HttpVersion11:
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")

        url, body = upstream.url + rest, RequestBody(request.content, request.content_length)
        await body.read()
        described = describe(request, body, url, self._service, upstream.target)
        verdict = self._enforcer.admit(described)
        while isinstance(verdict, Wait):
            await asyncio.sleep(verdict.seconds)
            verdict = self._enforcer.admit(described, has_waited=True)
        if isinstance(verdict, ProxyRefusal):
            await asyncio.sleep(verdict.pause)
            reply = verdict.reply
            return web.Response(status=reply.status, headers=reply.refusal_headers(), body=reply.body)
        try:
            return await self._forward(request, body, upstream, url, verdict)
        except asyncio.CancelledError:  # The app hung up before any of the reply came, so its timeout ran out.
            self._enforcer.finish(verdict, Outcome.TIMEOUT, cancelled=True)
            raise
        finally:
            self._enforcer.finish(verdict, Outcome.CALLER_LEFT, cancelled=True)

    async def _forward(
        self, request: web.BaseRequest, body: RequestBody, upstream: Upstream, url: str, admitted: AdmittedRequest
    ) -> web.StreamResponse:
        try:
            reply = await self._send(request, body, url, admitted)
        except _UPSTREAM_ERRORS as error:
            outcome = _outcome_of(error)
            self._enforcer.finish(admitted, outcome, error_name=type(error).__name__)
            # The error's own message may quote the URL.
            cause = f"stormwatch proxy got no reply from {upstream.target}: {type(error).__name__}."
            return _error(status_for(outcome), cause)
        async with reply:  # Leaving this before the body has ended closes the connection to the upstream.
            self._enforcer.note_reply(admitted, reply.headers)
            passed = headers.end_to_end(reply.headers)
            if location := passed.get("Location"):
                passed["Location"] = upstream.local_location(location, url)
            if (outcome := outcome_of_status(reply.status)) is Outcome.OK:
                return await self._relay_success(request, reply, passed, admitted)
            copy = RecordedReply(reply.status, "", list(passed.items()))
            self._enforcer.finish(admitted, outcome, copy if outcome.failed else None)
            if may_be_billing := reply.status in BILLING_STATUSES:
                self._enforcer.watch_for_billing(admitted, copy)
            start = await _copy_body(reply, copy) if outcome.failed or may_be_billing else b""
            return await self._relay(request, reply, passed, start=start)

    async def _send(
        self, request: web.BaseRequest, body: RequestBody, url: str, admitted: AdmittedRequest
    ) -> aiohttp.ClientResponse:
        try:
            return await self._session.request(
                request.method,
                URL(url, encoded=True),
                headers=headers.for_upstream(request.headers, may_stream=bool(admitted.request.edge.model)),
                data=body.take(),
                allow_redirects=False,
            )
        finally:
            note_late_model(admitted.request, body, url)

    async def _relay_success(
        self,
        request: web.BaseRequest,
        reply: aiohttp.ClientResponse,
        passed: CIMultiDict[str],
        admitted: AdmittedRequest,
    ) -> web.StreamResponse:
        """Relay a reply with a status of 2xx, whose attempt can still fail in its body."""

        def on_end(how: BodyEnding) -> None:
            if how is None:
                self._enforcer.finish(admitted, Outcome.OK)
            elif isinstance(how, StreamError):
                outcome = outcome_of_status(how.status)
                copy = RecordedReply(reply.status, "", list(passed.items()), how.event)
                self._enforcer.watch_for_billing(admitted, copy)
                self._enforcer.finish(admitted, outcome, copy if outcome.failed else None)
            else:
                self._enforcer.finish(admitted, _outcome_of(how))

        self._enforcer.reply_began(admitted)
        incoming = IncomingBody(reply.headers, on_end, log_fault)
        try:
            return await self._relay(request, reply, passed, incoming=incoming)
        except asyncio.CancelledError as cancelled:
            incoming.end(cancelled)
            raise
        finally:
            incoming.end()

    async def _relay(
        self,
        request: web.BaseRequest,
        reply: aiohttp.ClientResponse,
        passed: CIMultiDict[str],
        *,
        start: bytes = b"",
        incoming: IncomingBody | None = None,
    ) -> web.StreamResponse:
        """Pass on a reply, of which `start` has been read. `incoming` is told first, as the app may retry at once."""
        content = reply.content
        if content.is_eof() and not (content.exception() or self.draining):  # A whole reply takes only one write.
            body = start + content.read_nowait()
            if incoming:
                incoming.feed(body, encoded=True)
                incoming.end()
            return web.Response(status=reply.status, reason=reply.reason, headers=passed, body=body)
        response = web.StreamResponse(status=reply.status, reason=reply.reason, headers=passed)
        if self.draining:
            response.force_close()
        await response.prepare(request)
        chunk = start
        while not content.at_eof() or content.exception():
            await response.write(chunk)
            try:
                chunk = await content.readany()
            except _UPSTREAM_ERRORS as error:
                if incoming:
                    incoming.end(error)
                return _cut_off(request)  # An orderly end would make half a body look whole.
            if incoming:
                incoming.feed(chunk, encoded=True)
        if incoming:
            incoming.end()
        await response.write_eof(chunk)
        return response


async def _copy_body(reply: aiohttp.ClientResponse, copy: RecordedReply) -> bytes:
    """Copy a failure's body before the app sees its status, because an SDK that will retry hangs up without reading.

    Returns what it has read.
    """
    read = b""
    with suppress(*_UPSTREAM_ERRORS):  # `_relay` meets the same error, unless it is only this timeout.
        async with asyncio.timeout(_FAILURE_BODY_SECONDS):
            while len(read) <= MAX_BODY_BYTES and not reply.content.at_eof():
                read += await reply.content.readany()
        copy.keep_body(read, encoded=True)
    return read


def _outcome_of(error: BaseException) -> Outcome:
    return Outcome.TIMEOUT if isinstance(error, TimeoutError | asyncio.CancelledError) else Outcome.DROPPED


def _cut_off(request: web.BaseRequest) -> web.StreamResponse:
    """Close the connection to the app, after what has been written. aiohttp wants a response, which is never sent."""
    if request.transport:
        request.transport.close()
    return web.Response(status=502)


def _error(status: int, message: str) -> web.Response:
    """A reply from the proxy itself, in the shape in which the LLM SDKs expect an error."""
    error = {"type": "stormwatch_proxy", "code": "stormwatch_proxy", "message": message}
    return web.json_response({"type": "error", "error": error}, status=status)
