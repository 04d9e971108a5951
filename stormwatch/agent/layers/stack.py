"""Walks the call stack of a request, and gives each frame to the reader that knows its library."""

import re
import sys
from collections.abc import Callable
from functools import lru_cache
from types import FrameType
from typing import NamedTuple

from stormwatch.agent.layers import clients, retry_libraries, tenacity
from stormwatch.agent.layers.functions import read_function
from stormwatch.agent.layers.inbound import called_as
from stormwatch.agent.layers.reading import StackReading, function_name, is_seen_by_limits
from stormwatch.agent.tracing.process_guard import process_guard
from stormwatch.core.keys import Edge
from stormwatch.core.retry_layers import HAND_WRITTEN, CallSite, Precision, SwitchObstacle
from stormwatch.guard.runtime.call_stack import FrameRole, waiting_frames
from stormwatch.guard.runtime.failure_cache import running_loops
from stormwatch.guard.runtime.limit_registry import limit_registry


class _Reader(NamedTuple):
    """Reads the frames whose `module:function` fits a pattern."""

    pattern: str
    library: str
    read: Callable[[FrameType, StackReading], None]
    once: bool = False  # Whether only its innermost frame counts. A client calls itself to follow a redirect.


_READERS = (
    _Reader(r"httpx2?\._client:_send_handling_redirects", "httpx", clients.httpx, once=True),
    _Reader(r"urllib3\.connectionpool:urlopen", "urllib3", clients.urllib3, once=True),
    _Reader(r"requests\.adapters:send", "requests", clients.requests, once=True),
    _Reader(r"aiohttp\.client:_request", "aiohttp", clients.aiohttp, once=True),
    _Reader(r"botocore\.client:_make_api_call", "botocore", clients.botocore, once=True),
    _Reader(r"\w+\._base_client:_?request(_with_retries)?", "SDK", clients.stainless_sdk, once=True),
    _Reader(r"litellm\.utils:wrapper(_async)?", "LiteLLM", retry_libraries.litellm, once=True),
    _Reader(r"litellm\.router:async_function_with_retries", "LiteLLM Router", retry_libraries.litellm_router),
    _Reader(r"tenacity(\._?asyncio)?:__call__", "tenacity", tenacity.tenacity),
    _Reader(r"stamina\._core:a?sync_(gen_)?inner", "stamina", tenacity.stamina),
    _Reader(r"backoff\._a?sync:retry", "backoff", retry_libraries.backoff),
    _Reader(r"langgraph\.pregel\._?retry:a?run_with_retry", "LangGraph RetryPolicy", retry_libraries.langgraph),
    _Reader(r"celery\.app\.autoretry:run", "Celery", retry_libraries.celery_autoretry),
    _Reader(r"stormwatch\.agent\.api\.retry:_attempts(_async)?", "stormwatch.retry", retry_libraries.stormwatch_retry),
    _Reader(r"asyncio\.tasks:wait_for", "asyncio", retry_libraries.wait_for),
    _Reader(r"concurrent\.futures\._base:result", "futures", retry_libraries.future_result),
    _Reader(r"threading:join", "threading", retry_libraries.thread_join),
)
_HTTP_CLIENTS = frozenset({"httpx", "urllib3", "aiohttp", "botocore"})
# The other frames of these packages pass a failure on as it is, or the readers above speak for them.
_PASSED_OVER = (
    r"(httpx2?|httpcore2?|urllib3|requests|aiohttp|botocore|openai|anthropic|litellm|tenacity|stamina|backoff|langgraph"
    r"|celery|grpc|stormwatch|opentelemetry|anyio|starlette|fastapi|wrapt|_?pytest|pluggy)\b|\w+\._base_client"
)


def read_call_site(edge: Edge, innermost: FrameType) -> tuple[CallSite, int]:
    """Read the layers around a request. Also return how far out the app's own code begins, or 0 if it was not found."""
    reading, where, depth = StackReading(), "", 0
    frames = list(waiting_frames(innermost))
    for nth, (frame, role) in enumerate(frames):
        if role is FrameRole.SERVER:
            break
        is_app, inner_layers = role is FrameRole.APP, len(reading.policies)
        reader = _reader_of(str(frame.f_globals.get("__name__")), frame.f_code.co_name, is_app)
        if reader is None or (reader.once and reader.library in reading.clients):
            continue
        if reader.once:
            reading.clients.add(reader.library)
        elif reader.library == HAND_WRITTEN:
            reading.caller = function_name(frame)
            if is_app and not where and not frame.f_code.co_name.startswith("<l"):
                where, depth = reading.caller, nth
        try:
            reader.read(frame, reading)
        except Exception:  # This version of the library keeps its settings elsewhere.
            reading.unreadable(reader.library, reading.caller if reader.library == HAND_WRITTEN else "")
        for policy in reading.policies[inner_layers:]:
            if policy.library == HAND_WRITTEN and role is FrameRole.OTHER:
                policy.obstacle = SwitchObstacle.LIBRARY_LOOP
    _read_loops_out_of_sight(reading)
    if _HTTP_CLIENTS.isdisjoint(reading.clients):  # gRPC keeps its retry policy in C, where it cannot be read.
        reading.unreadable("client")
        reading.policies.insert(0, reading.policies.pop())
    own_limits = limit_registry.own_limits(edge)
    if own_limits and own_limits.budget is not None and process_guard.current().limits.enforce:
        for policy in reading.policies:
            policy.budget |= is_seen_by_limits(policy)
    host = called_as(frame for frame, role in frames if role is FrameRole.SERVER)
    return reading.call_site(where)._replace(hosts=(host,) if host else ()), depth


def _read_loops_out_of_sight(reading: StackReading) -> None:
    """Read the retry loops that a task inherited, though nothing shows that they wait for it, as under anyio."""
    for loop in reversed(running_loops()):
        retrying, frame = getattr(loop, "retrying", None), getattr(loop, "frame", None)
        if (retrying or frame) is None or id(retrying or frame) in reading.loops:
            continue
        before, reading.caller = len(reading.policies), ""
        reading.may_raise(Exception)
        try:
            if frame:
                retry_libraries.backoff(frame, reading)
            else:
                tenacity.read_retrying(retrying, reading, sees_results=True)
        except Exception:
            reading.unreadable("backoff" if frame else "tenacity")
        for policy in reading.policies[before:]:
            policy.precision = Precision.AT_MOST


@lru_cache(maxsize=4096)
def _reader_of(module: str, function: str, is_app: bool) -> _Reader | None:
    if known := next((each for each in _READERS if re.fullmatch(each.pattern, f"{module}:{function}")), None):
        return known
    if not is_app and (module.partition(".")[0] in sys.stdlib_module_names or re.match(_PASSED_OVER, module)):
        return None
    return _Reader("", HAND_WRITTEN, read_function)
