"""Reads a request that an app has sent to the proxy, in bounded memory, and describes it without its secrets."""

import zlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from aiohttp import StreamReader, web

from stormwatch.core.keys import Edge, Service, edge_of
from stormwatch.core.semantics.edges import model_in_url
from stormwatch.core.semantics.likeness import Likeness, likeness_of_request
from stormwatch.core.semantics.quotas import CREDENTIAL_HEADERS
from stormwatch.core.semantics.retries import CLIENT_RETRY_HEADERS
from stormwatch.guard.bodies import model_in_body
from stormwatch.guard.runtime.outgoing import fingerprint
from stormwatch.proxy.headers import trace_id_in

MAX_HELD_BYTES = 4 << 20
"""A body up to this size is read whole before it is sent on. A larger one is streamed, and known only by its start."""

_START_BYTES = 64 << 10
_END_BYTES = 512


@dataclass(slots=True, eq=False, repr=False)
class ProxiedRequest:
    """What is known about a request. What outlives it holds only hashes of its URL, body and credentials."""

    edge: Edge
    key: int  # This is equal for requests that have the same caller, method, URL, body and credentials.
    cookies: int  # The key leaves cookies out if there is another credential, since a failure's reply may set one.
    proof: int  # This covers the signature too, which the key leaves out because each attempt has its own.
    declared: int = 0  # Which retry the client says that this is, or 0.
    trace_id: int = 0
    comparable: bool = True  # Whether it has a body, and the key covers all of it.
    purpose: int = 0  # This is equal for requests of which one may be the fallback of another. 0 means unknown.
    likeness: Likeness | None = None  # Only a request with no body has one, because its URL says all that it asks.
    credential: str = ""  # It tells the quotas of accounts apart, and is cleared once the request ends.


class RequestBody:
    """A request's body. `read` holds it whole if it is small enough, and otherwise holds only its start."""

    def __init__(self, content: StreamReader, length: int | None) -> None:
        self._content = content
        self._length = length
        self.held = b""
        self.is_whole = False
        self.end = b""  # The last bytes that have been streamed.

    async def read(self) -> None:
        limit = MAX_HELD_BYTES if (self._length or 0) <= MAX_HELD_BYTES else _START_BYTES
        chunks, size = [], 0
        while size <= limit and (chunk := await self._content.readany()):
            chunks.append(chunk)
            size += len(chunk)
        self.held, self.is_whole = b"".join(chunks), size <= limit

    def take(self) -> bytes | AsyncIterator[bytes] | None:
        """Hand the body over to be sent. It is not kept, because the reply may stream for minutes."""
        held, self.held = self.held, b""
        return (held or None) if self.is_whole else self._chunks(held)

    async def _chunks(self, chunk: bytes) -> AsyncIterator[bytes]:
        while chunk:
            self.end = (self.end + chunk[-_END_BYTES:])[-_END_BYTES:]
            yield chunk
            chunk = await self._content.readany()


def describe(request: web.BaseRequest, body: RequestBody, url: str, service: Service, target: str) -> ProxiedRequest:
    """Describe a request whose body has been read, and that is to be sent to `url`."""
    headers, compared = request.headers, body.held if body.is_whole else body.held[:_START_BYTES]
    sent = fingerprint(headers.items(), compared)
    size = len(compared) if body.is_whole else request.content_length
    model = model_in_body(url, body.held) or model_in_url(url)
    trace_id = purpose = trace_id_in(headers)
    if model and not trace_id:  # A fallback asks another model the same question.
        purpose = hash((request.remote, zlib.crc32(compared.replace(model.encode(errors="replace"), b""))))
    return ProxiedRequest(
        edge_of(service, target, model),
        key=hash((request.remote, request.method, url, size, sent.body, sent.caller)),
        cookies=hash(tuple(headers.getall("Cookie", ()))),
        proof=sent.proof,
        declared=max(
            (each.ordinal(headers[each.name]) for each in CLIENT_RETRY_HEADERS if each.name in headers), default=0
        ),
        trace_id=trace_id,
        comparable=body.is_whole and bool(compared),
        purpose=purpose,
        likeness=None if compared else likeness_of_request(request.method, url),
        credential=next((headers[name] for name in CREDENTIAL_HEADERS if name in headers), ""),
    )


def note_late_model(request: ProxiedRequest, body: RequestBody, url: str) -> None:
    """Complete a request whose streamed body names its model only at the end, as the OpenAI SDK's does."""
    if model := model_in_body(url, body.end):
        request.edge = edge_of(request.edge.owner, request.edge.target, model)
