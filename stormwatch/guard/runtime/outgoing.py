"""Describes a request that is about to be sent, in the same way for every client library."""

import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

from stormwatch.core.semantics.quotas import CREDENTIAL_HEADERS
from stormwatch.core.semantics.retries import CLIENT_RETRY_HEADERS
from stormwatch.guard.bodies import LLM_PATHS, Body, digest

# Patterns are compiled at first use, because most apps need few of them, and none at start-up.
_compiled = cache(re.compile)
# These headers change between attempts. Any other may say on whose behalf a request is made, so requests that differ in
# one are different requests.
_PER_ATTEMPT_HEADER = (
    r"trace|baggage|request-?id|correlation|newrelic|^content-(type|length)$|^(connection|cookie|sec-websocket-key)$"
    r"|\b(b3|span|datadog|amz-sdk|date|time|timestamp|timeout|deadline|nonce|retry|attempt)\b"
)
_CREDENTIAL_HEADER = r"auth|key|token"
# Digest, OAuth 1 and AWS sign each attempt anew. If the signer is named, the signature adds nothing about who it is.
_SIGNER = r"(?i)\b(username|oauth_consumer_key|credential)="
_PER_SIGNATURE = r'(?i)\b(\w*(nonce|signature|timestamp)|nc|opaque|response)=("[^"]*"|[^,\s]*)|/\d{8}/'
_BOUNDARY = r'boundary="?([^";\s]+)'
_RETRY_HEADERS = {header.name: header for header in CLIENT_RETRY_HEADERS}
IDEMPOTENCY_HEADERS = frozenset(["idempotency-key", "x-idempotency-key", b"idempotency-key", b"x-idempotency-key"])
_ACCOUNT_HEADERS = frozenset([*CREDENTIAL_HEADERS, *map(str.encode, CREDENTIAL_HEADERS)])
NOTED_HEADERS = IDEMPOTENCY_HEADERS.union(_ACCOUNT_HEADERS, _RETRY_HEADERS, map(str.encode, _RETRY_HEADERS))
_IDEMPOTENT_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE", "QUERY"})
_MODEL_CALL = r"(/count_tokens|/moderations|/converse[\w-]*|/invoke[\w-]*|:\w+Content|:\w*[pP]redict)$"
RECENT_URLS = 128  # Caches that are keyed by URL hold this many entries.

Text = str | bytes
Headers = Iterable[tuple[Text, Text]]


class Fingerprint(NamedTuple):
    """Hashes that tell whether two requests to one URL are the same request from the same user."""

    caller: int
    body: int
    anonymous: bool  # Whether the request has no credentials, except perhaps in a cookie.
    proof: int = 0  # This covers the signature and the cookies too. A new one may satisfy a demand for credentials.


NO_FINGERPRINT = Fingerprint(0, 0, True)


@dataclass(slots=True, eq=False, repr=False)
class OutgoingRequest:
    """What the guard needs to know about a request. A client library's adapter fills it in."""

    method: str
    url: str
    size: int | None  # This is the body's size, or None for a stream or a very large body, which cannot be compared.
    fingerprint: Callable[[], Fingerprint]  # This is slow, so it is called only around failures.
    model: str = ""
    ordinal: int = 0  # Which retry the client itself says this is, or 0.
    idempotency_key: str = ""
    protocol: str = "http"  # This is "rpc" for a gRPC call, which only a switch may refuse.
    credential: Text = ""  # It tells the quotas of accounts apart, and never leaves the process.

    def note_header(self, name: Text, value: Text) -> None:
        """Take the credential, the idempotency key or the retry count from a header that is in `NOTED_HEADERS`."""
        if name.lower() in _ACCOUNT_HEADERS:
            self.credential = value
        elif name.lower() in IDEMPOTENCY_HEADERS:
            self.idempotency_key = text(value)
        else:
            self.ordinal = max(self.ordinal, _declared_ordinal(name, value))


NO_REQUEST = OutgoingRequest("", "", None, lambda: NO_FINGERPRINT)


def is_harmless(method: str, url: str, model: str) -> bool:
    """Whether repeating a request cannot make something happen twice. A repeated LLM completion only costs money."""
    if method.upper() in _IDEMPOTENT_METHODS:
        return True
    path = url.partition("?")[0]
    # A model is required here, because another API's /v1/messages may send text messages.
    if model and (path.endswith(LLM_PATHS) or _compiled(_MODEL_CALL).search(path)):
        return True
    return path.endswith("/chat/completions")


def text(value: Text) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


@lru_cache(maxsize=64)
def _declared_ordinal(name: Text, value: Text) -> int:
    return _RETRY_HEADERS[text(name).lower()].ordinal(text(value))


@lru_cache(maxsize=256)
def _may_name_caller(header: str) -> bool:
    """A credential does even if its name is like that of a header for tracing, as `x-datadog-api-key` is."""
    is_credential = header != "sec-websocket-key" and _compiled(_CREDENTIAL_HEADER).search(header)
    return bool(is_credential) or not _compiled(_PER_ATTEMPT_HEADER).search(header)


def fingerprint(headers: Headers, body: Body | Hashable) -> Fingerprint:
    """Hash a request's body and the headers that identify its user, leaving out what changes between attempts."""
    named = {text(name).lower(): text(value) for name, value in headers}
    caller = {name: value for name, value in named.items() if _may_name_caller(name)}
    # A failure's reply may itself set a cookie, so cookies tell callers apart only where there is no other credential.
    if anonymous := not any(map(_compiled(_CREDENTIAL_HEADER).search, caller)):
        caller["cookie"] = named.get("cookie", "")
    if _compiled(_SIGNER).search(authorization := named.get("authorization", "")):
        caller["authorization"] = _compiled(_PER_SIGNATURE).sub("", authorization)
    if isinstance(body, Body):
        boundary = _compiled(_BOUNDARY).search(named.get("content-type", ""))
        body = digest(body, boundary[1].encode() if boundary else b"")
    return Fingerprint(
        hash(frozenset(caller.items())), hash(body), anonymous, hash((authorization, named.get("cookie")))
    )
