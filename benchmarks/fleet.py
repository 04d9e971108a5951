"""A large fleet of agents for the hub's benchmarks.

Each process is a service of its own, with 10 edges and 4 routes. It calls each edge about 20 times a second, and one
attempt in 1,000 fails and is retried. In a storm, 70% of an edge's attempts fail. No process has more than one storm,
so that as many processes as possible must report every second.

The agent's own code counts the attempts, decides when to report, and encodes the batches. To keep the load cheap to
make, that is done for 50 model processes, and each of the others sends a model's batches under its own names.
"""

import random
from dataclasses import replace

from stormwatch.core import sums
from stormwatch.core.attempts import NANOSECONDS, Attempt, Outcome
from stormwatch.core.counts import CountsBuffer, Row, Source
from stormwatch.core.keys import Edge, Route, Service
from stormwatch.core.version import __version__
from stormwatch.core.wire import Sender
from stormwatch.link.calm_rows import CalmRowBuffer
from stormwatch.link.outbox import numbered_batches
from stormwatch.spans.callers import CallerRequest
from stormwatch.spans.inbound import InboundRequest
from stormwatch.spans.matcher import RetryMatcher
from stormwatch.spans.root_state import RootSpanState
from stormwatch.spans.span import SERVER

EDGES = 10
ROUTES = 4
MODELS = 50
_CYCLE = 20  # A model's traffic repeats after this many seconds.
_TEAMS = 70  # The services of one team call the same targets.
_FAILING_IN_A_STORM = 0.7
_MOST_ATTEMPTS = 4
_OWNER = Service("prod", "", "service-<number>")


class ModelProcess:
    def __init__(self, number: int, failing: float, *, storming: bool) -> None:
        self._chance = random.Random(number)
        self._failing = [_FAILING_IN_A_STORM if storming else failing] + [failing] * (EDGES - 1)
        self._counts = CountsBuffer(Source.AGENT)
        self._matcher = RetryMatcher(self._counts)
        self._cycle = [self._serve(second) for second in range(_CYCLE)]
        self._sequence = 0
        self.calm_rows = CalmRowBuffer(phase=number)

    def batches(self, now: float) -> list[bytes]:
        """What the process adds to its outbox at this moment."""
        second = int(now) - 1
        rows = self.calm_rows.due([row._replace(second=second) for row in self._cycle[second % _CYCLE]], now)
        batches = list(numbered_batches(rows, self._sequence))
        self._sequence += len(batches)
        return [batch.encoded for batch in batches]

    def _serve(self, second: int) -> list[Row]:
        for route in range(ROUTES):
            for _ in range(self._chance.randint(15, 25)):
                root, start = RootSpanState(SERVER), second * NANOSECONDS
                end = start
                for edge in range(route, EDGES, ROUTES):
                    end = self._call(root, edge, end)
                caller = CallerRequest(False, False, None, 0, self._chance.getrandbits(63), None, "")
                name = Route(*_OWNER, f"GET /{route}")
                self._matcher.request(
                    root, InboundRequest(name, start, end, True, False, f"{_OWNER.service}:80", caller)
                )
        rows = [row for row in self._counts.drain() if row.second == second]
        for row in rows:
            if isinstance(row.key, Edge):
                row.counters.sums[sums.GUARDED] = row.counters[sums.ATTEMPTS]
        return rows

    def _call(self, root: RootSpanState, number: int, end: int) -> int:
        edge, chance = Edge(*_OWNER, f"api-{number}.team-<team>.example:443"), self._chance
        for _ in range(_MOST_ATTEMPTS):
            start = end + int(chance.uniform(0.005, 0.02) * NANOSECONDS)
            end = start + int(chance.lognormvariate(-3.6, 0.5) * NANOSECONDS)
            outcome = Outcome.SERVER_ERROR if chance.random() < self._failing[number] else Outcome.OK
            self._matcher.attempt(
                root, Attempt(edge, "http", "GET", start, end, outcome, trace_id=chance.getrandbits(128))
            )
            if outcome is Outcome.OK:
                break
        return end


class Fleet:
    """`storms` is the share of edges in a storm. `every_second` makes agents that ignore a request to report less."""

    def __init__(self, edges: int, storms: float = 0.01, failing: float = 0.001, *, every_second: bool = False) -> None:
        stormy = round(storms * EDGES * MODELS)
        self._models = [ModelProcess(number, failing, storming=number < stormy) for number in range(MODELS)]
        self._every_second = every_second
        sender = Sender("", "agent", "", __version__, *_OWNER, mode="enforce", pid="1")
        self.senders = [
            replace(sender, id=f"agent-{number}", host=f"pod-{number}", service=f"service-{number}")
            for number in range(edges // EDGES)
        ]

    def batches(self, now: float) -> list[list[bytes]]:
        """For each process, what it adds to its outbox. Call this once a second."""
        of_models = [model.batches(now) for model in self._models]
        return [
            [
                batch.replace(b"<number>", b"%d" % number).replace(b"<team>", b"%d" % (number % _TEAMS))
                for batch in of_models[number % MODELS]
            ]
            for number in range(len(self.senders))
        ]

    def acknowledged(self, number: int, interval: int | None) -> None:
        if number < MODELS and not self._every_second:
            self._models[number].calm_rows.interval = interval
