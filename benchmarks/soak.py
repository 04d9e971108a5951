"""Runs a hub, two Python apps, nginx with a tailer, and the proxy together, through storms, flips and kills.

It compares the hub's stored totals with what the servers received, and shows each process's memory after each round.
Run from the repository's root, with nginx installed: python -m benchmarks.soak [--rounds N]
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
from sqlalchemy import select

from benchmarks.pairs import machine
from stormwatch.hub.store import schema, timeline
from stormwatch.hub.store.database import Database
from tests.support.gateways import running_nginx
from tests.support.hub import running_hub
from tests.support.upstream import running_upstream
from tests.support.waiting import free_port

FAILING_SHARE = 0.6
ROUND_SECONDS = 480  # A storm must have time to resolve before the next begins.
SETTLE_SECONDS = 200  # The hub stores a minute once no more counts can come for it.
RECEIVER = '[[receivers]]\nname = "on-call"\nkind = "webhook"\nurl = "{url}"\nsecret = "{secret}"\n'
SWITCHED = ("chat", "worker", "search")


class Program:
    """A process that can be killed and started again."""

    def __init__(self, log, *arguments):
        self._command, self._log = [sys.executable, "-m", *map(str, arguments)], log
        self.start()

    def start(self):
        with self._log.open("a") as log:
            self.process = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=log, stderr=log)

    def kill(self):
        self.process.kill()
        self.process.communicate()


class Fleet:
    """The servers, and every process that calls or watches them."""

    def __init__(self, folder, stack):

        self.folder, self.failing, chance = folder, False, random.Random(1)

        def answer(request):
            return 503 if self.failing and chance.random() < FAILING_SHARE else 200

        def server():
            return stack.enter_context(running_upstream(answer))

        self.servers = {service: [server()] for service in SWITCHED} | {"gateway": [server(), server()]}
        self.receiver = stack.enter_context(running_upstream())
        config = folder / "stormwatch.toml"
        config.write_text(RECEIVER.format(url=self.receiver.url, secret="whsec_" + "dummy" * 8))
        self.hub = hub = stack.enter_context(running_hub(folder, "--config", config))
        nginx = stack.enter_context(running_nginx(folder, self.servers["gateway"]))
        self.programs, proxy = {}, f"127.0.0.1:{free_port()}"
        stack.callback(lambda: [program.kill() for program in self.programs.values() if program.process.poll() is None])
        tail = ("tail", nginx.logs[0], "--from-start", "--data", folder / "tail", "--service", "gateway")
        self._start("tailer", "stormwatch", *tail, "--hub", hub.url)
        forward = ("proxy", "--listen", proxy, "--upstream", f"llm={self.servers['search'][0].url}")
        self._start("proxy", "stormwatch", *forward, "--service", "search", "--hub", hub.url)
        time.sleep(5)
        for service in ("chat", "worker"):
            self._start(service, "benchmarks.soak_app", service, self.servers[service][0].url, hub.url)
        self._start("search", "benchmarks.soak_app", "search", f"http://{proxy}/llm")
        self._start("gateway", "benchmarks.soak_app", "gateway", nginx.url)

    def _start(self, name, *arguments):
        self.programs[name] = Program(self.folder / f"{name}.log", *arguments)

    def crash(self, name):
        program = self.hub if name == "hub" else self.programs[name]
        program.kill()
        time.sleep(3)
        program.start()
        time.sleep(12)  # Senders hold counts while the hub is down, and the next kill would lose those too.

    def received(self, service):
        """The attempts and the retries that a service's servers have received. Each call has a body of its own."""
        bodies = [request.body for server in self.servers[service] for request in list(server.received)]
        return Counter(attempts=len(bodies), retries=len(bodies) - len(set(bodies)))

    def megabytes(self):
        processes = {"hub": self.hub} | {name: self.programs[name] for name in ("chat", "worker", "tailer", "proxy")}
        return {
            name: round(psutil.Process(each.process.pid).memory_info().rss / 1e6) for name, each in processes.items()
        }

    def stored(self):
        """What the hub has stored for each service's edges."""
        totals = {service: Counter() for service in self.servers}
        with closing(Database(self.hub.data / "stormwatch.db")) as database, database.reading() as connection:
            keys = {tuple(json.loads(each)) for each in connection.scalars(select(schema.timeline.c.subject))}
            for key, _, sums in timeline.blocks(connection, (key for key in keys if len(key) == 5), 0, 10**9):
                totals[key[2]].update({name: round(sum(sums.get(name, ()))) for name in ("attempts", "retries")})
        return totals


def play_round(fleet, crashes):
    """Calm, a storm, a switch, recovery, and calm again. The processes are killed while the switch is on."""
    ends = time.time() + ROUND_SECONDS
    time.sleep(30)
    fleet.failing = True
    time.sleep(45)
    storms = {storm["service"] for storm in fleet.hub.status()["storms"] if storm["ended_at"] is None}
    switches = [
        fleet.hub.cli_json("switch", "set", "no-retries", "--service", each, "--reason", "soak") for each in SWITCHED
    ]
    for name in crashes:
        fleet.crash(name)
    time.sleep(2)
    before = {service: fleet.received(service) for service in SWITCHED}
    time.sleep(20)
    switched = sum((fleet.received(service) - before[service] for service in SWITCHED), Counter())
    fleet.failing = False
    for switch in switches:
        fleet.hub.cli_json("switch", "release", switch["id"], "--now")
    time.sleep(max(ends - time.time(), 0))
    print(f"  storms seen in: {', '.join(sorted(storms))}; killed: {', '.join(crashes) or 'nothing'}")
    print(f"  under the switch, the servers got {switched['retries']} retries in {switched['attempts']} attempts")
    print(f"  MB: {fleet.megabytes()}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4, help=f"of {ROUND_SECONDS} s each")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        fleet = Fleet(Path(folder), stack)
        for number in range(1, options.rounds + 1):
            print(f"Round {number}")
            # Only the first round kills, so that the later ones show whether memory grows.
            play_round(fleet, ("hub", "tailer", "proxy", "worker") if number == 1 else ())
        for service in fleet.servers:
            fleet.programs[service].process.communicate()
        time.sleep(SETTLE_SECONDS)
        for service, stored in fleet.stored().items():
            print(f"{service:8} the servers received {dict(fleet.received(service))}, the hub stored {dict(stored)}")
        for event in (request.json for request in fleet.receiver.received):
            page = event["data"]
            print(event["timestamp"], event["type"], page["id"], f"update {page['update']}", page["summary"])
        print("Tracebacks in the logs:", sum(log.read_text().count("Traceback") for log in Path(folder).glob("*.log")))
    print(machine())


if __name__ == "__main__":
    main()
