"""An LLM gateway that passes each request on to the provider, and retries it three times with no delay."""

import os
import sys

import httpx
import uvicorn
from fastapi import FastAPI, Request, Response
from opentelemetry import trace
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
from opentelemetry.sdk.trace import TracerProvider

import stormwatch

trace.set_tracer_provider(TracerProvider())
stormwatch.install()

app = FastAPI()
FastAPIInstrumentor.instrument_app(app, exclude_spans=["receive", "send"])
provider = httpx.AsyncClient(base_url=os.environ["OPENAI_BASE_URL"], timeout=240)


@app.post("/v1/chat/completions")
async def complete(request: Request):
    body, headers = await request.json(), {"authorization": request.headers["authorization"]}
    for _ in range(4):
        reply = await provider.post("/chat/completions", json=body, headers=headers)
        if reply.is_success:
            break
    return Response(reply.content, reply.status_code, media_type="application/json")


uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning", timeout_keep_alive=600)
