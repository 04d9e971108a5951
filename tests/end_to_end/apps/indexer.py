"""A batch worker that summarises five documents a second through the gateway, with five attempts for each."""

import itertools
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
from tenacity import retry, stop_after_attempt, wait_exponential

import stormwatch

stormwatch.install()

gateway = httpx.Client(
    base_url=f"http://127.0.0.1:{sys.argv[1]}", headers={"authorization": "Bearer indexer"}, timeout=180
)


@retry(stop=stop_after_attempt(5), wait=wait_exponential(min=4, max=10))
def summarise(document):
    body = {"model": "large-model", "messages": [{"role": "user", "content": document}]}
    return gateway.post("/v1/chat/completions", json=body).raise_for_status()


began = time.monotonic()
with ThreadPoolExecutor(200) as workers:
    for number in itertools.count():
        time.sleep(max(began + number / 5 - time.monotonic(), 0))
        workers.submit(summarise, f"document {number}")
