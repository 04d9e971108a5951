"""A real hub over HTTP: the fleet that one core holds, and how the hub answers while it is sent more than it can take.

    python -m benchmarks.overload fleet [--edges 30000] [--storms 0.01] [--seconds 60] [--postgresql 3]
    python -m benchmarks.overload saturated

Both run if neither is named. `benchmarks/fleet.py` describes the agents. Each also keeps a poll for the policy open.
The hubs are tied to the last core, or to one core each if there are enough. Everything else uses the first.
"""

import argparse
import asyncio
import gzip
import json
import logging
import multiprocessing
import os
import random
import re
import statistics
import tempfile
import threading
import time
from collections import Counter, deque
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path

import httpx
import psutil

from benchmarks import flip, otlp
from benchmarks.fleet import EDGES, Fleet
from stormwatch.core.wire import COUNTS_PATH, ENFORCER_HEADER, POLICY_PATH, encode_delivery
from stormwatch.hub.server.connections import room_for_connections
from stormwatch.link.backoff import Backoff
from stormwatch.link.policy_poller import WAIT
from tests.support.hub import running_hub
from tests.support.postgres import running_postgres

LONGEST_SECONDS = 300
WARM_UP_SECONDS = 50  # By then the storms are open and the baselines are being learnt.
_START_SECONDS = 20  # The agents start over this long, as in a rolling deploy.
_OTLP_CONNECTIONS = 100
_REFRESH_SECONDS = 1.5  # An open page fetches itself again after this long.
_CORES = sorted(os.sched_getaffinity(0))


class Connection:
    """A bare HTTP client, so that the senders cost little."""

    def __init__(self, port: int) -> None:
        self._port, self._streams = port, None

    async def request(self, line: str, headers: str, body: bytes = b"") -> tuple[int, bytes]:
        self._streams = reader, writer = self._streams or await asyncio.open_connection("127.0.0.1", self._port)
        writer.write(
            f"{line} HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body
        )
        head = await reader.readuntil(b"\r\n\r\n")
        length = re.search(rb"content-length: (\d+)", head)
        return int(head.split()[1]), await reader.readexactly(int(length[1])) if length else b""

    async def post(self, path: str, content_type: str, body: bytes) -> tuple[int, bytes]:
        return await self.request(f"POST {path}", f"Content-Type: {content_type}\r\nContent-Encoding: gzip\r\n", body)


class Load:
    """The agents of a fleet, and exporters of spans if they are wanted. It runs in a process of its own."""

    def __init__(self, ports: list[int], fleet: Fleet, *, with_spans: bool) -> None:
        self._ports, self._fleet = ports, fleet
        self._spans = deque(gzip.compress(body, 1) for body in otlp.batches(30)[0]) if with_spans else None
        self._outboxes = [[] for _ in fleet.senders]
        self._wakes = [None for _ in fleet.senders]
        self._statuses, self._waits = Counter(), []

    def run(self, commands) -> None:
        os.sched_setaffinity(0, _CORES[:1])
        room_for_connections()
        asyncio.run(self._run(commands))

    async def _run(self, commands) -> None:
        numbers = range(len(self._fleet.senders))
        jobs = [self._count(), *map(self._deliver, numbers), *map(self._poll, numbers)]
        jobs += map(self._export, range(_OTLP_CONNECTIONS if self._spans else 0))
        running = asyncio.gather(*jobs)
        while await asyncio.to_thread(commands.poll, LONGEST_SECONDS) and not running.done():
            commands.recv()
            commands.send((self._statuses, self._waits))
            self._statuses, self._waits = Counter(), []
        running.result()

    async def _count(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            await asyncio.sleep(1 - time.time() % 1)
            for number, batches in enumerate(self._fleet.batches(time.time() + 0.01)):
                if batches and (wake := self._wakes[number]):  # Each agent has its own moment in the second.
                    self._outboxes[number] += batches
                    loop.call_later(0.9 * number / len(self._wakes), wake.set)

    async def _deliver(self, number: int) -> None:
        await asyncio.sleep(_START_SECONDS * number / len(self._wakes))
        connection, backoff = Connection(self._ports[number % len(self._ports)]), Backoff("", longest=10)
        wake = self._wakes[number] = asyncio.Event()
        while await wake.wait():
            wake.clear()
            if not (batches := self._outboxes[number][:]):
                continue
            began, body = time.monotonic(), encode_delivery(self._fleet.senders[number], time.time(), 0, batches)
            status, reply = await connection.post(COUNTS_PATH, "application/json", gzip.compress(body, 1))
            self._statuses["counts", status] += 1
            if status == 200:
                del self._outboxes[number][: len(batches)]
                self._fleet.acknowledged(number, json.loads(reply).get("interval"))
                self._waits.append(time.monotonic() - began)
                backoff.succeeded()
            else:
                await asyncio.sleep(backoff.failed(OSError(status)))

    async def _poll(self, number: int) -> None:
        await asyncio.sleep(_START_SECONDS * number / len(self._wakes))
        connection, version = Connection(self._ports[number % len(self._ports)]), ""
        sender = json.dumps(self._fleet.senders[number].to_document())
        while True:
            headers = f'{ENFORCER_HEADER}: {sender}\r\nIf-None-Match: "{version}"\r\n'
            status, reply = await connection.request(f"GET {POLICY_PATH}?wait={WAIT}", headers)
            if status == 200:
                version = json.loads(reply)["version"]
            elif status != 304:
                await asyncio.sleep(1)

    async def _export(self, number: int) -> None:
        await asyncio.sleep(_START_SECONDS + number / _OTLP_CONNECTIONS)
        connection = Connection(self._ports[0])
        while True:
            self._spans.rotate(-1)
            status, _ = await connection.post("/v1/traces", "application/x-protobuf", self._spans[-1])
            self._statuses["spans", status] += 1
            await asyncio.sleep(0.2 if status == 200 else 1)


@contextmanager
def loaded(fleet: Fleet, *, postgresql: int = 0, with_spans: bool = False):
    """Run hubs under the fleet's load. The block begins after the warm-up, and its figures are printed at its end."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        os.sched_setaffinity(0, _CORES[:1])
        running, server = [], stack.enter_context(running_postgres()) if postgresql else None
        arguments = ("--database", server.new_database()) if server else ()
        for number in range(postgresql or 1):
            os.sched_setaffinity(0, [_CORES[max(len(_CORES) - 1 - number, min(len(_CORES) - 1, 1))]])
            (place := Path(folder, str(number))).mkdir()
            running.append(stack.enter_context(running_hub(place, *arguments)))
        os.sched_setaffinity(0, _CORES[:1])
        ours, theirs = multiprocessing.Pipe()
        load = Load([hub.port for hub in running], fleet, with_spans=with_spans)
        process = multiprocessing.Process(target=load.run, args=(theirs,), daemon=True)
        process.start()
        stack.callback(process.kill)
        time.sleep(WARM_UP_SECONDS)
        ours.send("report")
        ours.recv()
        began, before = time.monotonic(), [cpu_seconds(hub.process) for hub in running]
        database_before = cpu_seconds(server.process) if server else 0
        yield running[0]
        ours.send("report")
        (statuses, waits), seconds = ours.recv(), time.monotonic() - began
        for kind in sorted({kind for kind, _ in statuses}):
            taken, refused = (statuses[kind, status] / seconds for status in (200, 503))
            print(f"  requests with {kind}: {taken:,.0f} a second taken, {refused:,.0f} turned away")
        print(f"  a delivery is acknowledged in: {spread_of(waits)}")
        for hub, cpu in zip(running, before, strict=True):
            memory = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{hub.process.pid}/status").read_text())[1]
            print(
                f"  a hub used {(cpu_seconds(hub.process) - cpu) / seconds:.2f} cores and {int(memory) / 1024:.0f} MB"
            )
        if server:
            print(f"  PostgreSQL used {(cpu_seconds(server.process) - database_before) / seconds:.2f} cores")
        process.kill()
        storms = [storm for storm in running[0].get("/api/v1/storms?limit=10000").json() if storm["paged_at"]]
        waited = [seconds_between(storm["started_at"], storm["paged_at"]) for storm in storms]
        print(f"  {len(storms)} storms paged" + (f", after: {spread_of(waited)}" if len(storms) > 1 else ""))


@contextmanager
def browsing(hub, paths: list[str]):
    """Keep a page open at each path. Each is fetched again and again, as a browser does."""
    stop, waits = threading.Event(), {path: [] for path in paths}

    def browse(path: str) -> None:
        with httpx.Client(base_url=hub.url, timeout=60) as client:
            while not stop.wait(_REFRESH_SECONDS * random.uniform(0.9, 1.1)):
                waits[path].append(seconds_of(lambda: client.get(path).raise_for_status()))

    threads = [threading.Thread(target=browse, args=(path,)) for path in paths]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    for path, seconds in waits.items():
        print(f"  {path[:24]} answers in: {spread_of(seconds)}")


def cpu_seconds(process) -> float:
    """The CPU time of a process and its children."""
    parent = psutil.Process(process.pid)
    return sum(sum(each.cpu_times()[:4]) for each in (parent, *parent.children()))


def seconds_of(work) -> float:
    started = time.monotonic()
    work()
    return time.monotonic() - started


def seconds_between(first: str, last: str) -> float:
    return (datetime.fromisoformat(last) - datetime.fromisoformat(first)).total_seconds()


def spread_of(seconds: list[float]) -> str:
    p99 = statistics.quantiles(seconds, n=100, method="inclusive")[98]
    return f"median {statistics.median(seconds):.2f} s, 99th percentile {p99:.2f} s, slowest {max(seconds):.2f} s"


def hold_fleet(options: argparse.Namespace) -> None:
    print(f"{options.edges:,} busy edges in {options.edges // EDGES:,} processes, {options.storms:.0%} in a storm:")
    with loaded(Fleet(options.edges, options.storms), postgresql=options.postgresql) as hub:
        time.sleep(options.seconds / 2)
        print(f"  /metrics answers in {seconds_of(lambda: hub.get('/metrics')):.1f} s")
        time.sleep(options.seconds / 2)


def saturate(options: argparse.Namespace) -> None:
    print("10,000 busy edges whose agents report every second, more OTLP than the hub can take, and six browsers:")
    with loaded(Fleet(10_000, every_second=True), with_spans=True) as hub:
        storm = hub.get("/api/v1/storms?limit=1").json()[0]["id"]
        with browsing(hub, ["/", "/", "/", "/?q=api-5", f"/storms/{storm}", "/sources"]):
            print(f"  flip to enforced in 200 more agents: {flip.summary(flip.time_flips(hub, 200, options.flips))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", nargs="?", choices=["fleet", "saturated"])
    parser.add_argument("--edges", type=int, default=30_000)
    parser.add_argument("--storms", type=float, default=0.01, help="The share of edges in a storm, at most 0.1.")
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--flips", type=int, default=8)
    parser.add_argument("--postgresql", type=int, default=0, metavar="HUBS", help="Run so many hubs on PostgreSQL.")
    options = parser.parse_args()
    logging.disable()  # Each agent would say that the hub has turned it away.
    if options.case != "saturated":
        hold_fleet(options)
    if options.case != "fleet":
        saturate(options)


if __name__ == "__main__":
    main()
