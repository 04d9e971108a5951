"""States, endings, standing storms and restarts."""

import json
import random
import re
from copy import deepcopy
from dataclasses import asdict

import pytest

from stormwatch.core import sums
from stormwatch.core.counts import CounterSet, Row, Source
from stormwatch.core.keys import Fanout, Route
from stormwatch.core.storms import StormState
from stormwatch.detect.detector import Detector
from tests.support.memory import tracing_memory
from tests.support.simulated_calls import EDGE, EPOCH, Calls, after, between, delayed, failing_for, play


def states(verdict):
    return [(second, storm.state) for second, storm in verdict.changes if storm.paged_at]


def shifted(rows, seconds):
    return {
        second + seconds: [row._replace(second=row.second + seconds) for row in batch] for second, batch in rows.items()
    }


@pytest.mark.parametrize(
    "mechanics", [{}, {"retries": "invisible"}, {"attempts": 1, "failure": sums.HTTP_429}], ids=str
)
def test_a_storm_ends_after_five_calm_minutes_and_the_next_pages_again(mechanics):
    calls = Calls(600, 5, failing=lambda time: 0.8 * (90 <= time < 180 or time >= 540), **mechanics)
    first, second = play(calls.rows()).storms
    assert first.state is StormState.RESOLVED
    assert first.ended_at - EPOCH == pytest.approx(480, abs=15)
    assert second.paging
    assert second.started_at - EPOCH == pytest.approx(540, abs=3)


@pytest.mark.parametrize("bout", [20, 60])
def test_a_storm_that_keeps_returning_pages_once(bout):
    verdict = play(Calls(900, failing=lambda time: 0.6 * (time % (120 + bout) < bout)).rows())
    assert [state for _, state in states(verdict)] == [StormState.ACTIVE]


def test_a_mild_storm_on_a_quiet_edge_does_not_end_by_luck():
    assert [storm.paging for storm in play(Calls(3600, 0.3, failing=failing_for(1.5, 3)).rows()).storms] == [True]


@pytest.mark.parametrize("retries", ["declared", "invisible"])
def test_a_switch_contains_a_storm_for_as_long_as_retries_are_wanted(retries):
    calls = Calls(1050, 4, failing=between(90, 700, 0.7), cut=between(150, 600, True, False), retries=retries)
    seconds, seen = zip(*states(play(calls.rows())), strict=True)
    assert seen == (StormState.ACTIVE, StormState.CONTAINED, StormState.ACTIVE, StormState.RESOLVED)
    assert seconds[1:] == pytest.approx((158, 608, 1000), abs=15)


def test_a_switch_that_cures_the_overload_stays_contained_until_the_end():
    verdict = play(Calls(420, failing=between(0, 70, 0.7), cut=after(50, True, False)).rows())
    assert [state for _, state in states(verdict)] == [StormState.ACTIVE, StormState.CONTAINED, StormState.RESOLVED]


def test_silence_is_unknown_and_does_not_count_as_calm():
    rows = Calls(1400, lambda second: 0 if 60 <= second < 1000 else 3, failing=between(0, 60, 0.8)).rows()
    seconds, seen = zip(*states(play(rows, seconds=range(1400))), strict=True)
    assert seen == (StormState.ACTIVE, StormState.UNKNOWN, StormState.ACTIVE, StormState.RESOLVED)
    assert seconds[3] > 1265


def test_a_storm_silent_for_hours_is_closed_as_unknown_and_pages_the_next_night():
    night = Calls(60, failing=0.8).rows()
    first, second = play(night | shifted(night, 86_400)).storms
    assert (first.state, first.ended_at, first.paging) == (StormState.UNKNOWN, EPOCH + 59, False)
    assert second.paging


def test_a_long_mild_storm_stands_and_does_not_hide_a_worse_one():
    calls = Calls(4300, 2, failing=after(4200, failing_for(3, 5), failing_for(1.5, 5)), attempts=5)
    calls.failure = sums.HTTP_429
    verdict = play(calls.rows())
    standing, worse = verdict.storms
    stood_at = next(second for second, storm in verdict.changes if storm.standing)
    assert stood_at - (standing.paged_at - EPOCH) == pytest.approx(3600, abs=15)
    assert 4200 < worse.paged_at - EPOCH < 4240
    assert [storm.id for storm in verdict.detector.open_storms()] == [worse.id]


def restarted(before, rows, at, until):
    detector = Detector()
    detector.restore(before.storms, json.loads(json.dumps(before.detector.baselines())))
    replayed = {second: batch for second, batch in rows.items() if second >= at - 900}
    return play(delayed(replayed, lambda second: max(at - second, 0)), detector, seconds=range(at, until))


@pytest.mark.parametrize("retries", ["declared", "invisible"])
@pytest.mark.parametrize("restart_at", [150, 300, 520])
def test_a_restart_pages_nobody_again(retries, restart_at):
    rows = Calls(650, 4, failing=between(100, 200, 0.9), retries=retries).rows()
    before = play(rows, seconds=range(restart_at))
    later = restarted(before, rows, restart_at, 650)
    assert {(storm.id, storm.paged_at) for storm in before.storms + later.storms} == {
        (before.storms[0].id, before.storms[0].paged_at)
    }
    assert not any(storm.state is StormState.UNKNOWN for _, storm in later.changes)
    assert later.detector.expected_ratio(EDGE) == pytest.approx(1, abs=0.03)


def test_a_restored_baseline_finds_a_hidden_storm_with_no_calm_to_learn_from():
    calm = play(Calls(90, retries="invisible").rows())
    storm = shifted(Calls(40, failing=0.8, retries="invisible").rows(), 5000)
    assert play(storm).storms == []
    assert len(restarted(calm, storm, 5000, 5040).pages) == 1


def test_replayed_rows_are_not_learnt_twice():
    rows = Calls(90).rows()
    before = play(rows)
    (learnt,) = restarted(before, rows, 90, 91).detector.baselines()
    assert learnt["routes"][0]["requests"] < 10 * 65


def test_rows_may_come_early_split_and_in_any_order_and_are_never_changed():
    rows = Calls(150, failing=after(100, 0.7)).rows()
    halves = [
        row._replace(counters=CounterSet({name: amount / 2 for name, amount in row.counters.sums.items()}))
        for batch in rows.values()
        for row in batch * 2
    ]
    random.Random(0).shuffle(halves)
    untouched = deepcopy(halves)
    detector = Detector()
    detector.add(halves)
    (storm,), (expected,) = play({}, detector, seconds=range(150)).storms, play(rows).storms
    assert halves == untouched
    assert (storm.id, storm.paged_at) == (expected.id, expected.paged_at)
    assert re.fullmatch("[0-9a-f]{16}", storm.id)


def test_edges_are_judged_apart():
    sick = [Calls(40, 5, failing=0.9, edge=EDGE._replace(site=site)).rows() for site in ("east", "west")]
    healthy = Calls(40, 50, edge=EDGE._replace(site="north")).rows()
    storms = play({second: [row for rows in (*sick, healthy) for row in rows.get(second, ())] for second in healthy})
    assert sorted(storm.site for storm in storms.storms) == ["east", "west"]


@pytest.mark.parametrize("seed", range(5))
def test_counts_that_contradict_each_other_never_stop_the_detector(seed):
    draw, detector, now = random.Random(seed), Detector(), EPOCH
    keys = (EDGE, Route(*EDGE.owner, "/"), Fanout(EDGE, "/"))
    buckets = sorted(name for name in sums.KNOWN if ":" in name)
    names = sorted(sums.KNOWN.difference(buckets))
    for _ in range(300):
        now += draw.choice([1] * 40 + [20, 20, 200, 2000])
        for key in keys:
            counted = {
                name: draw.choice((0, 1, 30, 1e12)) for name in draw.sample(names, 25) + draw.sample(buckets, 25)
            }
            second = now + draw.choice((0, 0, 0, -40, -2000, 50))
            detector.add([Row(second, draw.choice(list(Source)), key, CounterSet(counted))])
        for storm in detector.judge(now):
            assert storm.started_at <= now
            json.dumps(asdict(storm), allow_nan=False)
    json.dumps(detector.baselines(), allow_nan=False)


def test_dead_edges_are_forgotten():
    def churn(minutes):
        for minute in minutes:
            edge = EDGE._replace(service=f"job-{minute}")
            counted = {sums.ATTEMPTS: 1, sums.INBOUND: 1, sums.CAUSED: 1}
            keys = (edge, Route(*edge.owner, "/"), Fanout(edge, "/"))
            detector.add(Row(EPOCH + 60 * minute, Source.AGENT, key, CounterSet(counted)) for key in keys)
            detector.judge(EPOCH + 60 * minute)
        return held()

    detector = Detector()
    with tracing_memory(__file__) as held:
        early, late = churn(range(100)), churn(range(100, 1000))
    assert late < 2 * early
