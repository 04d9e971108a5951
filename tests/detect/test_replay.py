"""A file reaches the verdict that a live hub would have."""

import random
from dataclasses import replace

from stormwatch.core import sums
from stormwatch.core.counts import Source
from stormwatch.detect.replay import Replay
from tests.support.simulated_calls import EDGE, EPOCH, Calls, between, play

ROWS = Calls(420, 4, failing=between(50, 100, 0.8)).rows()
FLAT = [row for second in sorted(ROWS) for row in ROWS[second]]


def replayed(*batches):
    replay = Replay()
    for batch in batches:
        replay.play(batch)
    return replay


def test_rows_in_any_order_give_the_live_verdict():
    replay = replayed(random.Random(0).sample(FLAT, len(FLAT)))
    assert [replace(storm, cost=None) for storm in replay.storms] == play(ROWS, seconds=range(420)).storms != []
    assert (replay.first_second, replay.last_second) == (EPOCH + min(ROWS), EPOCH + max(ROWS))


def test_batches_that_split_a_second_lose_nothing():
    whole, split = replayed(FLAT), replayed(*(FLAT[start : start + 100] for start in range(0, len(FLAT), 100)))
    assert split.totals.edges == whole.totals.edges
    assert [(storm.id, storm.state) for storm in split.storms] == [(storm.id, storm.state) for storm in whole.storms]


def test_the_same_traffic_in_a_log_is_not_counted_again():
    logged = [row._replace(source=Source.LOG) for row in FLAT]
    attempts = sum(row.counters[sums.ATTEMPTS] for row in FLAT)
    assert replayed(logged + FLAT).totals.edges[EDGE].counters[sums.ATTEMPTS] == attempts


def test_a_gap_of_years_is_skipped():
    later = [row._replace(second=row.second + 10**8) for row in FLAT]
    assert [storm.paged_at is not None for storm in replayed(FLAT + later).storms] == [True, True]
