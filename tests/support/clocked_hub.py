"""A hub in the test's own process, on a clock that the test moves."""

import itertools
from contextlib import contextmanager

from fastapi.testclient import TestClient

from stormwatch.core import sums
from stormwatch.core.counts import CounterSet, Row, Source
from stormwatch.core.keys import Edge, Fanout, Route
from stormwatch.core.wire import Batch, Delivery, Sender
from stormwatch.hub.config.settings import Settings
from stormwatch.hub.hub import Hub
from stormwatch.hub.server.app import create_app
from stormwatch.hub.server.clock import HubClock

CHAT = Edge("prod", "", "chat", "api.example.com:443", "gpt-4o")
OPERATOR_TOKEN = "dummy-operator-token"
START = 1_790_000_000.0
_sequence = itertools.count(1)


def traffic(edge=CHAT, *, calls=20, retries=0, failures=None, errors=0, source=Source.AGENT, **more):
    """One second of one edge and its service, as a function of the second. By default each retry follows a failure."""
    attempts = calls + retries
    failures = retries if failures is None else failures
    counted = {
        sums.ATTEMPTS: attempts,
        sums.GUARDED: attempts,
        sums.CALLS: calls,
        sums.RETRIES: retries,
        sums.RETRIED_CALLS: min(retries, calls),
        sums.FAILURES: failures,
        sums.FIRST_FAILURES: round(calls * failures / max(attempts, 1)),
        sums.FAILOVERS: 0,
        sums.HTTP_429: 0,
    }
    inbound = {sums.INBOUND: calls, sums.INBOUND_ERRORS: errors}
    return lambda second: [
        Row(second, source, edge, CounterSet(counted | more)),
        Row(second, source, Route(*edge.owner, "POST /chat"), CounterSet(dict(inbound))),
        Row(second, source, Fanout(edge, "POST /chat"), CounterSet({sums.CAUSED: attempts})),
    ]


class _OwnClock(HubClock):
    def read(self, reference):
        """PostgreSQL's clock cannot be moved, so it is not followed."""
        super().read(self.wall)


class ClockedHub:
    def __init__(self, data, now=START, **settings):
        self.now = now
        self.stepped = 0.0  # How far the wall clock has been set from the time that has really passed.
        self.settings = Settings(data, **{"operator_token": OPERATOR_TOKEN} | settings)
        self.start()

    def start(self):
        self.hub = Hub(self.settings, _OwnClock(steady=lambda: self.now, wall=lambda: self.now + self.stepped))
        self.app = create_app(self.hub)
        self.anonymous = self.client()
        self.api = self.client(OPERATOR_TOKEN)

    def restart(self):
        """With no chance to save anything, as after a kill."""
        self.hub.finish_writes()  # A kill would end their threads, which a test cannot do.
        self.hub.cluster.leave()  # As if its lease had run out.
        self.hub.database.close()
        self.start()

    def client(self, token=None, base_url="http://127.0.0.1:9310"):
        return TestClient(self.app, base_url=base_url, headers={"Authorization": f"Bearer {token}"} if token else {})

    def run(self, seconds, *traffics):
        for _ in range(seconds):
            rows = [row for each in traffics for row in each(int(self.now))]
            self.now += 1
            if rows:
                self.hub.take_delivery(
                    Delivery(Sender("feeder", "tailer"), self.now, 0, [Batch(next(_sequence), rows)])
                )
            self.hub.cluster.heartbeat()
            self.hub.tick()
            self.hub.pager.lengths.measuring.finish()
            if self.hub.database.shared:  # Another hub may read what this one has written, however slow the machine.
                self.hub.finish_writes()

    def get(self, path, **params):
        return self.api.get(path, params=params).raise_for_status().json()

    def post(self, path, **body):
        response = self.api.post(path, json=body)
        assert response.is_success, response.text
        return response.json()

    def flip(self, level="no-retries", **body):
        return self.post("/api/v1/switches", **{"level": level, "reason": "test", "scope": {"service": "chat"}} | body)

    def switch(self, switch):
        return self.get(f"/api/v1/switches/{switch['id']}")


@contextmanager
def clocked_hub(data, **settings):
    clocked = ClockedHub(data, **settings)
    try:
        yield clocked
    finally:
        clocked.hub.close()
