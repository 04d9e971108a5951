"""The ways in which the provider of `stormwatch check` can fail, in OpenAI's and Anthropic's formats."""

import json
from enum import StrEnum
from typing import Any

_MESSAGE = "stormwatch check made this request fail."
_MODEL = "stormwatch-check"


class Fault(StrEnum):
    """How every request fails."""

    THROTTLED = "429"
    UNAVAILABLE = "503"
    TIMEOUT = "timeout"
    STREAM = "stream"

    @property
    def sends_retry_after(self) -> bool:
        return self in (Fault.THROTTLED, Fault.UNAVAILABLE)


def error_body(fault: Fault, *, anthropic: bool) -> dict[str, Any]:
    throttled = fault is Fault.THROTTLED
    if anthropic:
        kind = "rate_limit_error" if throttled else "overloaded_error"
        return {"type": "error", "error": {"type": kind, "message": _MESSAGE}}
    kind, code = ("requests", "rate_limit_exceeded") if throttled else ("server_error", None)
    return {"error": {"message": _MESSAGE, "type": kind, "param": None, "code": code}}


def failing_stream(path: str, *, anthropic: bool) -> bytes:
    """Server-sent events that begin an answer and then report an error."""
    error = error_body(Fault.STREAM, anthropic=anthropic)
    events: list[dict[str, Any]]
    if anthropic:
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": "1", "type": "message", "role": "assistant", "model": _MODEL, "content": [], "usage": usage}
        events = [
            {"type": "message_start", "message": message},
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
            {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Hello"}},
            error,
        ]
    elif path.endswith("/responses"):
        response = {"id": "1", "object": "response", "created_at": 0, "model": _MODEL, "output": []}
        events = [
            {"type": "response.created", "sequence_number": 0, "response": response},
            {"type": "error", "sequence_number": 1, "code": "server_error", "message": _MESSAGE, **error},
        ]
    else:
        choice = {"index": 0, "delta": {"role": "assistant", "content": "Hello"}, "finish_reason": None}
        events = [
            {"id": "1", "object": "chat.completion.chunk", "created": 0, "model": _MODEL, "choices": [choice]},
            error,
        ]
    return "".join(map(_server_sent_event, events)).encode()


def _server_sent_event(event: dict[str, Any]) -> str:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"
