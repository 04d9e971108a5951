"""An app for `benchmarks.soak`. It calls the OpenAI SDK at a steady rate until its standard input closes."""

import itertools
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import openai
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

import stormwatch

CALLS_A_SECOND = 15


def main(service, url, hub=None):
    if service == "chat":
        trace.set_tracer_provider(TracerProvider())
    if hub:
        stormwatch.install(hub=hub, service=service)
    tracer = trace.get_tracer("app")
    client = openai.OpenAI(base_url=url, api_key="dummy", max_retries=0 if service == "gateway" else 2)

    def call(number):
        span = tracer.start_as_current_span("ask", kind=trace.SpanKind.SERVER) if service == "chat" else nullcontext()
        with span, suppress(openai.APIError):
            body = {"model": "m", "messages": [{"role": "user", "content": f"{began} {number}"}]}
            if service == "gateway":  # nginx does not retry a POST.
                client.put("/items", body=body, cast_to=object)
            else:
                client.chat.completions.create(**body)

    with ThreadPoolExecutor(8) as pool:
        closed, began = pool.submit(sys.stdin.read), time.time()
        for number in itertools.takewhile(lambda _: not closed.done(), itertools.count()):
            time.sleep(max(began + number / CALLS_A_SECOND - time.time(), 0))
            pool.submit(call, number)


if __name__ == "__main__":
    main(*sys.argv[1:])
