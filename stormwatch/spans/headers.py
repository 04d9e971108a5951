"""Reads the headers about retries and quotas from a span, if its instrumentation was set to capture them."""

from collections.abc import Iterable, Mapping

from stormwatch.core.attempts import NANOSECONDS
from stormwatch.core.semantics.quotas import is_quota_header
from stormwatch.core.semantics.retries import (
    CLIENT_RETRY_HEADERS,
    RETRY_AFTER_HEADERS,
    RETRY_HEADERS,
    RetryHeader,
    retry_after_seconds,
)
from stormwatch.spans.span import Attributes, Span, first

_RESPONSE_HEADER = "http.response.header."


def header_attributes(direction: str, header: str) -> tuple[str, str]:
    """The attributes that may hold an HTTP header. Python's instrumentations spell it with underscores."""
    return f"http.{direction}.header.{header}", f"http.{direction}.header.{header.replace('-', '_')}"


def _by_attribute(headers: Iterable[RetryHeader]) -> dict[str, RetryHeader]:
    return {
        attribute: header
        for header in headers
        for attribute in (
            *header_attributes("request", header.name),
            f"rpc.request.metadata.{header.name}",
            f"rpc.grpc.request.metadata.{header.name}",
        )
    }


CLIENT_SPAN_HEADERS = _by_attribute(CLIENT_RETRY_HEADERS)
SERVER_SPAN_HEADERS = _by_attribute(RETRY_HEADERS)
RETRY_AFTER_NAMES = frozenset(name for header in RETRY_AFTER_HEADERS for name in header_attributes("response", header))


def declared_ordinal(attributes: Attributes, headers: Mapping[str, RetryHeader]) -> int | None:
    """Which retry the request's headers say that it is, or None if it has none of these headers."""
    found = (
        headers[name].ordinal(value) for name in attributes if name in headers for value in _values(attributes[name])
    )
    return max(found, default=None)


def retry_after_of(span: Span) -> float | None:
    """How many seconds the reply asked its client to wait, or None if the span does not say."""

    def header(name: str) -> str:
        # The instrumentation of httpx splits a value at its commas, even the one in a date.
        return ", ".join(_values(first(span.attributes, *header_attributes("response", name)) or ()))

    return retry_after_seconds(header, span.end / NANOSECONDS)


def quota_header_in(attribute: str) -> str:
    """The name of the header about quotas that an attribute holds, or an empty string."""
    if not (isinstance(attribute, str) and attribute.startswith(_RESPONSE_HEADER)):
        return ""
    header = attribute.removeprefix(_RESPONSE_HEADER).replace("_", "-").lower()
    return header if is_quota_header(header) else ""


def captured_headers(attributes: Attributes, wanted: Iterable[tuple[str, str]]) -> dict[str, str]:
    """The values of some headers, each of which is given as its attribute and its own name."""
    return {header: ", ".join(_values(attributes[attribute])) for attribute, header in wanted}


def _values(captured: object) -> Iterable[str]:
    """A captured header is usually a list of values, but some tracers record a single one."""
    return map(str, captured if isinstance(captured, list | tuple) else (captured,))
