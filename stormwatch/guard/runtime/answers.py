"""Keeps copies of failures. A refused retry is answered with one, so that the app sees an error that it knows."""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from stormwatch.core.semantics.billing import error_text
from stormwatch.core.semantics.retries import retry_after_seconds

MAX_BODY_BYTES = 32 << 10
SHOULD_RETRY = "x-should-retry"  # The OpenAI and Anthropic SDKs obey this header.
_REFUSED = "stormwatch-refused"
_NOTE = "stormwatch refused this retry, under a kill switch or a limit. The error is that of the last attempt."
_NOT_COPIED = frozenset({"content-length", "transfer-encoding", "set-cookie", SHOULD_RETRY})


@dataclass(slots=True, eq=False, repr=False)
class RecordedReply:
    """A copy of a failed HTTP response.

    The body is recorded as the app reads it. If the app leaves it unread, or it is too long, the copy's body is empty.
    A 2xx reply that failed in its body is copied with the error alone, so that the app does not use any part twice.
    """

    status: int
    reason: str
    headers: list[tuple[str, str]]
    body: bytes = b""
    encoded: bool = False  # Whether the body is still compressed as its Content-Encoding header says.
    # If the body broke off, reading the copy's body raises this.
    read_error: "RecordedError | None" = None
    # It undoes a Content-Encoding that the standard library cannot, and never raises.
    decode: Callable[[bytes, str], bytes] | None = None
    _read: bytearray = field(default_factory=bytearray)
    _on_body: Callable[[str], None] | None = None

    def note(self, chunk: bytes) -> None:
        """Record one chunk of the body."""
        self._read += chunk[: MAX_BODY_BYTES + 1 - len(self._read)]

    def finish(self, *, encoded: bool) -> None:
        """Keep the recorded chunks as the body, now that the app has read them all."""
        self.keep_body(self._read, encoded=encoded)
        self._read.clear()

    def keep_body(self, body: bytes | bytearray, *, encoded: bool) -> None:
        """Keep a body that has been read whole."""
        if len(body) <= MAX_BODY_BYTES:
            self.body, self.encoded = bytes(body), encoded
            if on_body := self._on_body:
                self._on_body = None
                on_body(self.text())

    def when_read(self, on_body: Callable[[str], None]) -> None:
        """Call `on_body` with the body's text, now or once the app has read it. It must not raise."""
        if self.body:
            on_body(self.text())
        else:
            self._on_body = on_body

    def text(self) -> str:
        encoding = self.header("content-encoding").lower() if self.encoded else ""
        if self.decode and encoding in ("br", "zstd"):
            return error_text(self.decode(self.body, encoding), "")
        return error_text(self.body, encoding)

    def recording(self, chunks: Iterable[bytes], *, encoded: bool) -> Iterator[bytes]:
        """Pass a body's chunks on to the app, and record them on the way."""
        for chunk in chunks:
            self.note(chunk)
            yield chunk
        self.finish(encoded=encoded)

    def header(self, wanted: str) -> str:
        return next((value for name, value in self.headers if name.lower() == wanted), "")

    def retry_after(self) -> float | None:
        return retry_after_seconds(self.header, time.time())

    def refusal_headers(self) -> list[tuple[str, str]]:
        """The headers of this reply when it answers a refused request. They tell an SDK not to retry."""
        dropped = _NOT_COPIED if self.encoded else _NOT_COPIED | {"content-encoding"}
        kept = [(name, value) for name, value in self.headers if name.lower() not in dropped]
        length = [] if self.read_error else [("content-length", str(len(self.body)))]
        return [*kept, *length, (SHOULD_RETRY, "false"), (_REFUSED, "true")]


class RecordedError:
    """A copy of an exception, without the traceback and the request, which would keep the app's data alive."""

    def __init__(self, error: BaseException, note: str = _NOTE) -> None:
        self._note = note
        self._class, self._args = type(error), error.args
        self.name = type(error).__name__
        self._attributes: dict[str, Any] = {**vars(error)}
        if "_request" in self._attributes:
            self._attributes["_request"] = None

    def copy(self) -> BaseException:
        # `__init__` is skipped, because an exception's constructor need not accept its own `args`.
        error = self._class.__new__(self._class, *self._args)
        error.args = self._args
        vars(error).update(self._attributes)
        error.__notes__ = [self._note]
        return error


Answer = RecordedReply | RecordedError


def unavailable(retry_after: int, cause: str = "A kill switch is on.") -> RecordedReply:
    """Make a 503 for a refusal that has no earlier failure to copy."""
    error = {"type": "stormwatch_refused", "code": "stormwatch_refused", "message": cause}
    headers = [("content-type", "application/json"), ("retry-after", str(retry_after))]
    return RecordedReply(503, "Service Unavailable", headers, json.dumps({"type": "error", "error": error}).encode())
