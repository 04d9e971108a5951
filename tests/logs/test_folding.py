"""`analyze` folds calm routes into few rows, and must still judge them as a hub judges a tailer's rows."""

import random
from datetime import UTC
from itertools import product

from stormwatch.core.keys import Route
from stormwatch.detect.replay import Replay
from stormwatch.detect.report import status_report
from stormwatch.detect.traffic.folded import FOLDED_ROUTES, by_route
from stormwatch.logs.config import LogsConfig, ReadOptions
from stormwatch.logs.counting import LogCounter
from stormwatch.logs.folding import FoldingCounter
from stormwatch.logs.reader import FormatSet, LogReader
from tests.support.logs import START, ingress_line

ROUTES = ["/" + "".join(letters) for letters in product("abcdefghij", repeat=3)]


def events_of(lines):
    return LogReader(FormatSet(None, LogsConfig()), UTC).read("\n".join(lines), START)


def loop_on(route, second):
    """Five callers each send one failing request four times."""
    return [ingress_line(second, (503,), path=route, caller=f"10.1.{second % 200}.{n}") for n in range(5)] * 4


def busy_site():
    """One route has a client loop, and another moves to the pool `new`, which no count but the route's can show."""
    chance = random.Random(1)
    for second in range(START, START + 240):
        late = second > START + 180
        for number in range(40):
            route = ROUTES[chance.randrange(8)]
            line = ingress_line(second, path=route, caller=f"10.0.{second % 200}.{number}")
            moved = route == ROUTES[1] and (late or chance.random() < 0.2)
            yield line.replace("[shop]", "[new]") if moved else line
        yield from loop_on(ROUTES[2], second) if late else ()


def test_folded_routes_give_the_same_report(analyse):
    lines, replay = list(busy_site()), Replay()
    replay.play(LogCounter(ReadOptions(), LogsConfig()).count(events_of(lines)))
    detector = replay.detector
    unfolded = status_report(
        replay.totals, replay.storms, detector.expected_ratio, records=0, skipped=0, undecided=detector.undecided
    )
    report = analyse(*lines)
    assert {(storm["route"], storm["target"]) for storm in report["storms"]} == {(ROUTES[2], ""), (None, "new")}
    for part in ("storms", "edges", "services", "totals"):
        assert report[part] == unfolded[part]


def test_retries_that_are_spread_over_many_routes_make_no_loop(analyse):
    lines = [line for nth, route in enumerate(ROUTES[:100]) for line in loop_on(route, START + nth)]
    report = analyse(*lines)
    assert report["totals"]["client_retries"] == 1500
    assert not [storm for storm in report["storms"] if storm["kind"] == "client_loop"]


def test_among_too_many_routes_the_failing_one_keeps_its_name():
    lines = [ingress_line(START, path=route, caller=f"10.0.0.{n}") for route in ROUTES[1:] for n in range(2)]
    lines += [line for second in range(START, START + 4) for line in loop_on(ROUTES[0], second)]
    counter = FoldingCounter(ReadOptions(), LogsConfig())
    counter.count(events_of(lines))
    rows = [row for batch in counter.count_routes() for row in batch if isinstance(row.key, Route)]
    assert {row.key.route for row in rows} == {FOLDED_ROUTES, ROUTES[0]}
    folded = dict(pair for row in rows for pair in by_route(row.counters.sums))
    assert (len(folded), sum(folded.values()), folded["other"]) == (500, 1998, 1000)
