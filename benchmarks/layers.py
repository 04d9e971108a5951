"""The CPU that reading retry layers adds to a request, for tenacity and a hand-written loop around the OpenAI SDK.

The cost is too small to show in a comparison of whole requests, so it is timed where it arises.
Run from the repository's root: python -m benchmarks.layers
"""

import time
from statistics import mean, median

import openai
import tenacity

import stormwatch
from benchmarks.pairs import machine, stand_ins
from stormwatch.agent.tracing.process_guard import process_guard

REQUESTS = 10_000
_READING = 100  # A request that costs more microseconds than this had its layers read.


def main():
    with stand_ins() as (hub, server, _):
        stormwatch.install(hub=hub, token="dummy", service="bench")
        client, guard, costs = openai.OpenAI(base_url=server, api_key="dummy"), process_guard.current(), []
        note = guard.on_ended

        def timed(edge):
            time.thread_time()  # The first reading of the clock is slower than the next ones.
            before, started = time.thread_time(), time.thread_time()
            note(edge)
            costs.append((time.thread_time() - started - (started - before)) * 1e6)

        @tenacity.retry(stop=tenacity.stop_after_attempt(3))
        def ask():
            for _ in range(2):
                try:
                    return client.post("/chat/completions", cast_to=str, body={"model": "big"})
                except openai.RateLimitError:
                    time.sleep(1)
            return None

        guard.on_ended, started = timed, time.thread_time()
        for _ in range(REQUESTS):
            ask()
        whole = (time.thread_time() - started) / REQUESTS * 1e6
        stormwatch.uninstall()
    readings = [cost for cost in costs[1:] if cost > _READING]
    print(f"A whole call takes {whole:.0f} µs.")
    print(f"The first request adds {costs[0] / 1000:.1f} ms, to load the readers and parse the app's functions.")
    print(f"{len(readings)} more of {REQUESTS:,} requests were read, and each took {median(readings):.0f} µs.")
    print(f"The last half of the requests add {mean(costs[REQUESTS // 2 :]):.1f} µs on average.")
    print(machine())


if __name__ == "__main__":
    main()
