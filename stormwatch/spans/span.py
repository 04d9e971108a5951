"""A finished span, and helpers that read its attributes. The span processor and OTLP both produce these."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from stormwatch.core import sums
from stormwatch.core.attempts import Outcome
from stormwatch.core.keys import Process, Service, clean_name
from stormwatch.core.semantics.outcomes import effective_status, outcome_of_status
from stormwatch.core.semantics.retries import MAX_DECLARED_RETRIES

Attributes = Mapping[str, Any]
RAISED_STATUS = "ClientResponseError"
"""aiohttp raises this for a bad status, which is then only in the exception's message."""
JAVA_AWS_SDK = "io.opentelemetry.aws-sdk-2.2"
"""This is the only library whose events matter on a span that succeeded: they can list its failed attempts."""
EVENT_NAMES = ("exception", "HTTP request failure")
"""`read_events` reads only these, so a decoder need not decode the others."""
_AWS_ERROR_MESSAGE = re.compile(r"An error occurred \((\w{1,100})\)")
_MAX_MESSAGE = 400


class SpanKind(IntEnum):
    """OpenTelemetry's kinds of span, with the numbers that OTLP gives them."""

    INTERNAL = 1
    SERVER = 2
    CLIENT = 3
    PRODUCER = 4
    CONSUMER = 5


# On Python 3.11, looking a member up on its enum costs as much as a call.
INTERNAL, SERVER, CLIENT, CONSUMER = SpanKind.INTERNAL, SpanKind.SERVER, SpanKind.CLIENT, SpanKind.CONSUMER


@dataclass(slots=True)
class Span:
    """A finished span, whether it came from the SDK in this process, from OTLP or from a trace file."""

    service: Service
    kind: SpanKind
    name: str
    start: int  # Nanoseconds since the epoch.
    end: int
    attributes: Attributes
    trace_id: int
    span_id: int = 0
    parent_id: int = 0
    remote_parent: bool = False
    error: bool = False
    error_text: str = ""  # From `exception_text` or the status message. It may be private, so it is never stored.
    library: str = ""  # The name of the instrumentation scope.
    sampled: bool = False  # A sampler dropped other spans like this one.
    process: Process | None = None  # This is set only for spans that were exported.
    failed_replies: tuple[Outcome, ...] = ()  # These come from its events, in order.


def read_events(span: Span, events: Iterable[tuple[str, Attributes]]) -> None:
    """Give a span what its events say: the exception that ended it, and the error replies to its attempts."""
    exception = ""
    for name, event in events:
        if name == "exception":
            exception = exception or exception_text(event)
        elif name in EVENT_NAMES and len(span.failed_replies) <= MAX_DECLARED_RETRIES:
            status = integer(first(event, *HTTP_STATUS_NAMES)) or 500
            status = effective_status(status, str(event.get("aws.http.error_message"))[:_MAX_MESSAGE])
            span.failed_replies += (outcome_of_status(status),)
    if span.error and exception:
        span.error_text = exception


def exception_text(event: Attributes) -> str:
    """The type of a recorded exception, and on a second line the start of its message.

    If the type is the same for all errors, the result is the status or the code in the message.
    """
    kind, message = str(event.get("exception.type", "")), str(event.get("exception.message", ""))[:_MAX_MESSAGE]
    if kind.endswith(RAISED_STATUS):
        return message[:3]
    aws_code = _AWS_ERROR_MESSAGE.match(message)
    return aws_code[1] if aws_code else "\n".join([kind, *message.splitlines()[:1]]).strip()


def first(attributes: Attributes, *names: str) -> Any:
    """The value under the first of these names that has one, since conventions have renamed most attributes."""
    for name in names:
        value = attributes.get(name)
        if value is not None and value != "":
            return value
    return None


def integer(value: Any) -> int | None:
    """Read a number that may be written as text, or as the list of texts that a captured header is."""
    if value is None or type(value) is int:
        return value
    if isinstance(value, list | tuple):
        value = value[0] if value else None
    try:
        return int(value)
    except (TypeError, ValueError, OverflowError):
        return None


def declared_count(value: object) -> int:
    """Read a number of attempts to add to the counts. A huge one is ignored, because it would page by itself."""
    count = integer(value)
    return count if count is not None and 0 < count <= MAX_DECLARED_RETRIES else 0


METHOD_NAMES = ("http.request.method", "http.method")
HTTP_STATUS_NAMES = ("http.response.status_code", "http.status_code")


def log_pause(seconds: float) -> float:
    """A pause on the logarithmic scale on which pauses are summed. See `sums.MIN_PAUSE`."""
    return math.log(seconds / sums.MIN_PAUSE) if seconds > sums.MIN_PAUSE else 0.0


def service_of(resource: Attributes) -> Service:
    """The service that a span's resource attributes name."""
    name = first(resource, "service.name") or "unknown_service"
    namespace = first(resource, "service.namespace")
    return Service(
        clean_name(first(resource, "deployment.environment.name", "deployment.environment") or ""),
        clean_name(first(resource, "cloud.region", "k8s.cluster.name") or ""),
        clean_name(f"{namespace}/{name}" if namespace else name),
    )


def process_of(resource: Attributes) -> Process:
    """The process that a span's resource attributes name."""
    # A pod's name is its host name, and a Collector may overwrite `host.name` with its own.
    names = (("service.instance.id",), ("k8s.pod.name", "host.name"), ("process.pid",))
    instance, host, pid = (clean_name(first(resource, *each) or "") for each in names)
    return Process(service_of(resource), instance, host, pid)
