"""A busy hub hears from calm services every few seconds, and its verdicts must be the same as ever.

Each story is played twice to one hub: by agents that obey it, and by agents that report every second regardless.
"""

import random
from dataclasses import replace

import pytest

from stormwatch.core import sums
from stormwatch.core.counts import CounterSet, Row, Source
from stormwatch.core.keys import Edge, Fanout, Route
from stormwatch.core.policy import Scope
from stormwatch.core.semantics import delays
from stormwatch.core.wire import COUNTS_PATH, Sender, decode_delivery, encode_batch, encode_delivery
from stormwatch.hub.state import pace
from stormwatch.link.calm_rows import CalmRowBuffer
from tests.support.clocked_hub import CHAT, clocked_hub, traffic
from tests.support.simulated_calls import EPOCH, Calls, after, between

SECONDS = 125
ONSET = 80
WAYS = ("obeying", "every-second")


def calls(rate, failing=0.002, **mechanics):
    return Calls(SECONDS, rate, failing=failing, **mechanics)


def blip_and_then(failing):
    return lambda time: 1 if ONSET <= time < ONSET + 5 else after(ONSET, failing)(time)


# Each story is a service, with the calls of each of its processes.
STORMS = {
    "everywhere": [calls(8, after(ONSET, 0.7))] * 3,
    "mild": [calls(25, after(ONSET, 0.28))] * 3,
    "in-half": [calls(10, after(ONSET, 0.9)), calls(10)],
    "quiet": [calls(0.8, after(ONSET - 20, 0.9))] * 2,
    "rate-limit": [calls(8, after(ONSET, 0.6), failure=sums.HTTP_429, attempts=1)] * 2,
    "unseen-retries": [calls(10, after(ONSET, 0.8), retries="invisible"), calls(5, retries="invisible")],
    "unlinked": [calls(10, after(ONSET, 0.8), retries="invisible", requests="unlinked")] * 2,
}
CALM = {
    "nothing": [calls(10, 0)] * 2,
    "background": [calls(15, 0.03)] * 3,
    "blip": [calls(10, between(ONSET, ONSET + 5, 1))] * 3,
    # While the large process keeps its successes back, the latest seconds hold nothing but failures.
    **{f"one-process-{start}": [calls(8, after(ONSET + start, 1), attempts=2), calls(110, 0)] for start in range(7)},
    "blip-and-one-process": [calls(6, blip_and_then(1), attempts=2), calls(90, blip_and_then(0), attempts=2)],
}


class Agent:
    """A process's way to the hub, without its thread and its socket."""

    def __init__(self, name, edge, rows, phase):
        self.sender = Sender(name, environment=edge.environment, service=edge.service)
        self.rows, self.calm_rows, self.deliveries = rows, CalmRowBuffer(phase), 0

    def report(self, hub):
        if rows := self.calm_rows.due(self.rows.get(int(hub.now) - 1 - EPOCH, []), hub.now):
            self.deliveries += 1
            yield decode_delivery(encode_delivery(self.sender, hub.now, 0, [encode_batch(self.deliveries, rows)]))


def edge_of(way, story):
    return Edge(way, "", story, f"{story}.example.com:443")


def agents_of(stories, seed):
    chance = random.Random(seed)
    for story, processes in stories.items():
        for number, process in enumerate(processes):
            rows = replace(process, edge=edge_of(WAYS[0], story)).rows(chance.random())
            yield Agent(
                f"{story}-{number}",
                edge_of(WAYS[0], story),
                rows,
                chance.randrange(delays.CALM_INTERVAL) * (number != 1),
            )
            edge = edge_of(WAYS[1], story)
            copies = {second: [moved(row, edge) for row in each] for second, each in rows.items()}
            yield Agent(f"{story}-{number}-again", edge, copies, 0)


def moved(row, edge):
    key = Fanout(edge, row.key.route) if isinstance(row.key, Fanout) else row.key._replace(environment=edge.environment)
    return row._replace(key=key)


@pytest.fixture(scope="module", params=range(2))
def played(request, tmp_path_factory):
    agents = list(agents_of(STORMS | CALM, request.param))
    with pytest.MonkeyPatch.context() as patch, clocked_hub(tmp_path_factory.mktemp("hub"), now=EPOCH + 0.5) as hub:
        patch.setattr(pace, "BUSY_ROWS", 1)
        for _ in range(SECONDS):
            hub.now += 1
            sent = [(agent, delivery) for agent in agents for delivery in agent.report(hub)]
            hub.hub.take_deliveries([(delivery, hub.now) for _, delivery in sent])
            for agent, delivery in sent:
                if agent.sender.environment == WAYS[0]:
                    agent.calm_rows.interval = hub.hub.interval_for(delivery)
            hub.hub.tick()
        patch.undo()
        yield hub, agents


def storms_of(hub, way, story):
    return [storm for storm in hub.hub.monitor.storms.values() if storm.edge == edge_of(way, story)]


@pytest.mark.parametrize("story", STORMS)
def test_a_storm_pages_no_later(played, story):
    [obeying], [every_second] = (storms_of(played[0], way, story) for way in WAYS)
    assert obeying.paged_at <= every_second.paged_at
    assert (obeying.kind, obeying.started_at) == (every_second.kind, every_second.started_at)
    # A baseline is learnt in other parts, so a load that is estimated from one differs a little.
    tolerance = 0.05 if obeying.latest.basis == "ratio" else 0
    assert obeying.latest.amplification == pytest.approx(every_second.latest.amplification, rel=tolerance)
    assert replace(obeying.latest, amplification=0) == replace(every_second.latest, amplification=0)


@pytest.mark.parametrize("story", CALM)
def test_calm_stays_calm(played, story):
    assert [storms_of(played[0], way, story) for way in WAYS] == [[], []]


def test_a_calm_process_reports_seldom_and_one_beside_a_storm_every_second(played):
    deliveries = {agent.sender.id: agent.deliveries for agent in played[1]}
    assert deliveries["nothing-0"] <= 2 + SECONDS / delays.CALM_INTERVAL + 1
    assert {agent.calm_rows.interval for agent in played[1] if agent.sender.id in ("in-half-0", "in-half-1")} == {1}


@pytest.mark.parametrize("story", ["nothing", "background", "in-half", "unlinked"])
def test_windows_charts_and_baselines_are_the_same(played, story):
    hub, edges = played[0], [edge_of(way, story) for way in WAYS]
    monitor, end = hub.hub.monitor, int(hub.now) - delays.CALM_WAIT
    for seconds in (1, 7, 30):
        obeying, every_second = (monitor.recent_rows(seconds, Scope(*edge)) for edge in edges)
        assert len(obeying) == len(every_second) == 2
        for one, other in zip(sorted(obeying, key=is_route), sorted(every_second, key=is_route), strict=True):
            timing = {sums.REQUEST_SECONDS: 0}  # A spread shares this out by requests, and not by their lengths.
            assert one.counters.sums | timing == other.counters.sums | timing
    obeying, every_second = (monitor.history.points(edge, EPOCH, end) for edge in edges)
    for name in (sums.ATTEMPTS, sums.RETRIES, sums.INBOUND):
        assert obeying.counts(name) == every_second.counts(name)
    obeying, every_second = map(monitor.detector.expected_ratio, edges)
    assert obeying == pytest.approx(every_second, rel=0.02)


def is_route(row):
    return isinstance(row.key, Route)


def send(hub, sequence, rows):
    sender = Sender("one", environment=CHAT.environment, service=CHAT.service)
    body = encode_delivery(sender, hub.now, 0, [encode_batch(sequence, rows)])
    return hub.api.post(COUNTS_PATH, content=body, headers={"Content-Type": "application/json"}).json()


def test_only_a_busy_hub_asks_for_an_interval_and_a_switch_on_the_service_shortens_it(tmp_path, monkeypatch):
    with clocked_hub(tmp_path) as hub:
        hub.run(12, traffic())
        assert send(hub, 1, traffic()(int(hub.now))) == {"sequence": 1}
        monkeypatch.setattr(pace, "BUSY_ROWS", 2)
        hub.run(1, traffic())
        assert send(hub, 2, traffic()(int(hub.now))) == {"sequence": 2, "interval": 7}
        assert hub.hub.monitor.recent.wait(hub.now, Scope(*CHAT)) == delays.CALM_WAIT
        hub.flip()
        hub.run(1, traffic())
        assert send(hub, 3, traffic()(int(hub.now))) == {"sequence": 3, "interval": 1}
        hub.run(delays.CALM_WAIT, traffic())
        assert hub.hub.monitor.recent.wait(hub.now, Scope(*CHAT)) == delays.SHORTEST_WAIT


def test_a_spread_survives_a_restart(tmp_path):
    with clocked_hub(tmp_path) as hub:
        second = int(hub.now) - delays.SHORTEST_WAIT
        send(hub, 1, [Row(second, Source.AGENT, CHAT, CounterSet({sums.ATTEMPTS: 10}, spread=[1, 0, 2, 7]))])
        hub.restart()
        windows = [hub.hub.monitor.recent_rows(seconds)[0].counters[sums.ATTEMPTS] for seconds in (1, 2, 3, 4)]
        assert windows == [7, 9, 9, 10]
