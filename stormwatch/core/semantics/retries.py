"""Reads the headers in which a client declares a retry, and those in which a server asks it to wait."""

import re
from collections.abc import Callable
from email.utils import mktime_tz, parsedate_tz
from typing import NamedTuple

MAX_DECLARED_RETRIES = 100
"""A request that declares a later retry than this is still a retry, and is taken to be this one."""

MAX_RETRY_AFTER = 31 * 86_400
"""A longer wait is cut to this many seconds, because a server can send a number too large to store."""

RETRY_AFTER_HEADERS = ("retry-after-ms", "retry-after")


class RetryHeader(NamedTuple):
    """A request header in which the sender numbers its attempts.

    The regexes are written so that Python, polars, nginx, HAProxy and Envoy all read them alike.
    """

    name: str
    first: int  # The number that a first attempt has: 0 or 1.
    before: str = ""  # A regex for the text before the number.
    after: str = ""
    # An app that passes its caller's headers on would send such a header with its own first attempts. So it is read
    # only on requests that arrive at a service, and never by the guard, on a client span or in a sidecar.
    set_by_proxy: bool = False

    @property
    def identifier(self) -> str:
        """The name as nginx's variables and most logs spell it."""
        return self.name.replace("-", "_")

    @property
    def number_pattern(self) -> str:
        """A regex for a whole value. Its one group is the number."""
        return f"{self.before}([0-9]{{1,9}}){self.after}"

    @property
    def retry_pattern(self) -> str:
        """A regex for a whole value that declares a retry, for gateways."""
        return f"{self.before}(?:[{self.first + 1}-9]|[1-9][0-9]{{1,8}}){self.after}"

    def ordinal(self, value: str) -> int:
        """Which retry of its call this value declares. The result is 0 for a first attempt or an unreadable value."""
        match = re.fullmatch(self.number_pattern, value.strip())
        return capped_ordinal(int(match[1]) - self.first) if match else 0


SDK_RETRY_COUNT = "x-stainless-retry-count"
"""The OpenAI and Anthropic SDKs send this header."""

RETRY_HEADERS = (
    RetryHeader(SDK_RETRY_COUNT, first=0),
    RetryHeader("x-retry-count", first=0),
    RetryHeader("grpc-previous-rpc-attempts", first=0),
    RetryHeader("x-envoy-attempt-count", first=1, set_by_proxy=True),
    RetryHeader("amz-sdk-request", first=1, before=".*attempt=", after="(?:;.*)?"),
)

CLIENT_RETRY_HEADERS = tuple(header for header in RETRY_HEADERS if not header.set_by_proxy)
"""The headers that declare a retry on a request that is leaving an app."""


def capped_ordinal(declared: int) -> int:
    """A number of ten digits or more is something else, such as a timestamp, so it declares no retry."""
    return min(declared, MAX_DECLARED_RETRIES) if 0 < declared < 10**9 else 0


def retry_after_seconds(header: Callable[[str], str], now: float) -> float | None:
    """How long a reply asks its client to wait, or None if it does not ask.

    `header` gives the value of one of the reply's headers by its lower-case name, or an empty string. A date is
    compared with the reply's own Date header if it has one, because the server's clock may differ from `now`.
    """
    milliseconds, value = (header(name).strip() for name in RETRY_AFTER_HEADERS)
    if _is_number(milliseconds):
        seconds = float(milliseconds) / 1000
    elif _is_number(value):
        seconds = float(value)
    elif (until := timestamp_of_date(value)) is not None:
        seconds = max(until - (timestamp_of_date(header("date")) or now), 0)
    else:
        return None
    return min(seconds, MAX_RETRY_AFTER)


def _is_number(text: str) -> bool:
    return text.replace(".", "", 1).isdecimal()


def timestamp_of_date(date: str) -> float | None:
    try:
        parts = parsedate_tz(date)
        return None if parts is None else mktime_tz(parts)
    except (ValueError, OverflowError):
        return None
