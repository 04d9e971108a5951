"""Reads the retries and timeouts of HTTP clients and SDKs, from the local variables of their frames."""

import re
from types import FrameType
from typing import Any

from stormwatch.agent.layers.reading import (
    STATUS_FAULTS,
    Exit,
    Flow,
    LayerSettings,
    StackReading,
    errors_of,
    short_wait,
)
from stormwatch.agent.layers.source import code_of, has_loop
from stormwatch.core.retry_layers import UNBOUNDED, FaultKind

_SDK_NAMES = {"openai": "OpenAI", "anthropic": "Anthropic"}
_SERVER_STATUSES = (500, 502, 503, 504, 529)
# The transports of these packages do not retry, except to connect as often as their pool is told to.
_PLAIN_TRANSPORTS = r"(httpx2?|httpcore2?|httpx_aiohttp|litellm|openai|anthropic|opentelemetry|starlette)\b"
_MAX_TRANSPORTS = 8


def httpx(frame: FrameType, reading: StackReading) -> None:
    package, known = _package(frame), frame.f_locals
    request = known["request"]
    (reading.status_error,) = errors_of(package, "HTTPStatusError")
    reading.client(
        timeout=request.extensions.get("timeout", {}).get("read"),
        on_timeout=errors_of(package, "ReadTimeout"),
        on_connection=errors_of(package, "ConnectError", "ConnectTimeout", "RemoteProtocolError"),
    )
    transports = [known["self"]._transport_for_url(request.url)]
    for transport in transports:
        held = getattr(transport, "__dict__", {}).values()
        transports += [each for each in held if _send_of(each) and len(transports) < _MAX_TRANSPORTS]
    for transport in reversed(transports):
        kind = type(transport)
        if retries := getattr(vars(transport).get("_pool"), "_retries", 0):
            wait = lambda nth: 0 if nth == 1 else 0.5 * 2 ** (nth - 2)  # noqa: E731
            attempts = {FaultKind.CONNECTION: retries + 1}
            reading.add(LayerSettings("httpx transport", wait=wait, jitter=False, declares=True, attempts=attempts))
        if not re.match(_PLAIN_TRANSPORTS, kind.__module__):
            send = _send_of(transport)
            if re.search("(?i)retr|backoff", kind.__name__) or hasattr(send, "__wrapped__") or has_loop(send.__code__):
                reading.unreadable("httpx transport", f"{kind.__module__}.{kind.__name__}")
    for hook in known["self"]._event_hooks["response"]:
        reading.show_response_to(code_of(hook))


def _send_of(transport: object) -> Any:
    return getattr(type(transport), "handle_request", None) or getattr(type(transport), "handle_async_request", None)


def urllib3(frame: FrameType, reading: StackReading) -> None:
    known = frame.f_locals
    retry, method, timeout = known["retries"], known["method"], known["timeout_obj"]
    limits = [each for each in (timeout._read, timeout.total) if type(each) in (int, float)]
    reading.client(
        timeout=min(limits, default=None),
        on_timeout=errors_of("urllib3.exceptions", "ReadTimeoutError"),
        on_connection=errors_of("urllib3.exceptions", "NewConnectionError"),
    )
    listed, repeatable = retry.status_forcelist or (), retry._is_method_retryable(method)
    own_limits = {FaultKind.CONNECTION: retry.connect}
    if repeatable and limits:
        own_limits[FaultKind.TIMEOUT] = retry.read
    gave_up = errors_of("urllib3.exceptions", "MaxRetryError")
    for fault, own in own_limits.items():
        if own is not False and retry.total is not False:
            reading.exits[fault] = set(gave_up)
    for fault, statuses in ((FaultKind.RATE_LIMIT, (429,)), (FaultKind.SERVER_ERROR, _SERVER_STATUSES)):
        is_listed = any(status in listed for status in statuses)
        if repeatable and (is_listed or (retry.total and retry.respect_retry_after_header)):
            own_limits[fault] = retry.status
            if retry.raise_on_status:
                reading.exits[fault] = gave_up | (set() if is_listed else {Flow.NEXT})
    attempts = {
        fault: min((each for each in (retry.total, own) if each is not None), default=UNBOUNDED) + 1
        for fault, own in own_limits.items()
    }
    if max(attempts.values()) > 1:
        factor, longest = retry.backoff_factor, getattr(retry, "backoff_max", 120)
        wait = lambda nth: 0 if nth == 1 else min(factor * 2 ** (nth - 1), longest)  # noqa: E731
        jitter = bool(getattr(retry, "backoff_jitter", 0))
        reading.add(LayerSettings("urllib3 Retry", wait=wait, jitter=jitter, declares=True, attempts=attempts))


def requests(frame: FrameType, reading: StackReading) -> None:
    """requests turns urllib3's errors into its own."""

    def translated(fault: FaultKind, error: Exit) -> set[Exit]:
        if isinstance(error, Flow):
            return {error}
        if fault in STATUS_FAULTS:
            return errors_of("requests.exceptions", "RetryError")
        if error.__name__ == "ReadTimeoutError":
            return errors_of("requests.exceptions", "ReadTimeout")
        return errors_of("requests.exceptions", "ConnectionError")

    (reading.status_error,) = errors_of("requests.exceptions", "HTTPError")
    for fault, exits in reading.exits.items():
        reading.exits[fault] = {new for each in exits for new in translated(fault, each)}
    for hook in frame.f_locals["request"].hooks.get("response", ()):
        reading.show_response_to(code_of(hook))


def aiohttp(frame: FrameType, reading: StackReading) -> None:
    known = frame.f_locals
    limits = [each for each in (known["real_timeout"].total, known["real_timeout"].sock_read) if each]
    reading.client(
        timeout=min(limits, default=None),
        on_timeout={TimeoutError} | errors_of("aiohttp", "SocketTimeoutError", "ServerTimeoutError"),
        on_connection=errors_of("aiohttp", "ClientConnectorError", "ServerDisconnectedError"),
    )
    (error,) = errors_of("aiohttp", "ClientResponseError")
    reading.status_error = error
    if known["self"]._raise_for_status if known.get("raise_for_status") is None else known["raise_for_status"]:
        reading.exits |= {fault: {error} for fault in STATUS_FAULTS}


def stainless_sdk(frame: FrameType, reading: StackReading) -> None:
    """Read an SDK that Stainless generates, such as OpenAI's, Anthropic's or Groq's."""
    package, known = _package(frame), frame.f_locals
    options = known.get("input_options") or known["options"]
    name = _SDK_NAMES.get(package, package)
    wait = lambda nth: 0.75 * min(0.5 * 2 ** (nth - 1), 8)  # noqa: E731
    limit = options.get_max_retries(known["self"].max_retries) + 1
    reading.retry_all(LayerSettings(f"{name} SDK", limit, wait=wait, jitter=True, declares=True))
    raise_as_sdk(package, reading)


def raise_as_sdk(module: str, reading: StackReading) -> None:
    names = {
        FaultKind.SERVER_ERROR: (
            "InternalServerError",
            "ServiceUnavailableError",
            "OverloadedError",
            "BadGatewayError",
        ),
        FaultKind.RATE_LIMIT: ("RateLimitError",),
        FaultKind.TIMEOUT: ("Timeout",) if module.startswith("litellm") else ("APITimeoutError",),
        FaultKind.CONNECTION: (
            "APIConnectionError",
            *(["InternalServerError"] if module.startswith("litellm") else []),
        ),
    }
    module = module if "." in module else f"{module}._exceptions"
    reading.exits = {fault: errors_of(module, *names[fault]) if reading.exits[fault] else set() for fault in FaultKind}


def botocore(frame: FrameType, reading: StackReading) -> None:
    """The limit is read from the handler itself, because it depends on the mode, the service and the version."""
    meta = frame.f_locals["self"].meta
    reading.client(
        timeout=meta.config.read_timeout,
        on_timeout=errors_of("botocore.exceptions", "ReadTimeoutError"),
        on_connection=errors_of("botocore.exceptions", "EndpointConnectionError", "ConnectionClosedError"),
    )
    reading.exits |= {fault: errors_of("botocore.exceptions", "ClientError") for fault in STATUS_FAULTS}
    registered = meta.events._emitter._unique_id_handlers
    handler = registered[f"retry-config-{meta.service_model.service_id.hyphenize()}"]["handler"]
    if standard := getattr(handler, "__self__", None):
        limit = standard._retry_policy._retry_checker._max_attempts_checker._max_attempts
    else:
        limit = handler._checker._max_attempts
    wait = lambda nth: short_wait(0, min(0.05 * 2 ** (nth - 1), 20))  # noqa: E731
    reading.retry_all(LayerSettings("botocore", limit, wait=wait, jitter=True, declares=True, budget=bool(standard)))


def _package(frame: FrameType) -> str:
    return str(frame.f_globals["__name__"]).partition(".")[0]
