"""Receives traces over OTLP/HTTP, from apps in any language."""

import anyio
from fastapi import APIRouter, HTTPException, Request, Response
from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message

from stormwatch.hub.auth.roles import Permission
from stormwatch.hub.routes.body import decompress
from stormwatch.hub.routes.callers import identify, reporting_limit, require
from stormwatch.hub.routes.common import TheHub, media_type
from stormwatch.otlp.from_json import decode_json_request
from stormwatch.otlp.from_protobuf import decode_protobuf
from stormwatch.otlp.limits import TooLargeError

TRACES_PATH = "/v1/traces"
_JSON = "application/json"
_PROTOBUF = "application/x-protobuf"

router = APIRouter()


@router.post(TRACES_PATH)
async def take_traces(request: Request, hub: TheHub) -> Response:
    if media_type(request) not in (_JSON, _PROTOBUF):
        raise HTTPException(415, f"Send OTLP as {_PROTOBUF} or {_JSON}.")
    decode = decode_protobuf if media_type(request) == _PROTOBUF else decode_json_request
    limit = reporting_limit(hub, require(identify(request), Permission.SEND))

    def take(body: bytes) -> Message:
        try:
            return hub.spans.take(decode, decompress(request, body), limit)
        except TooLargeError as error:
            raise HTTPException(413, str(error)) from error
        except (ValueError, RecursionError) as error:
            raise HTTPException(400, f"These traces cannot be read: {error}.") from error

    async with request.app.state.span_queue.admit(request) as body:
        reply = await anyio.to_thread.run_sync(take, body, limiter=request.app.state.span_threads)
    return otlp_response(request, reply)


def otlp_response(request: Request, message: Message, status: int = 200) -> Response:
    """Reply in the encoding that the request used, as OTLP requires."""
    if media_type(request) == _PROTOBUF:
        return Response(message.SerializeToString(), status, media_type=_PROTOBUF)
    return Response(MessageToJson(message, indent=None), status, media_type=_JSON)
