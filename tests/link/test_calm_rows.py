"""A sender keeps calm rows back only while the hub asks it to, and loses nothing by merging them."""

import json

import pytest

from stormwatch.core import sums
from stormwatch.core.counts import MAX_SPREAD, CounterSet, Row, Source, by_second, total
from stormwatch.core.keys import Edge
from stormwatch.core.semantics.quotas import QuotaReading
from stormwatch.core.tables import read_table, tables_of
from stormwatch.core.wire import Sender
from stormwatch.detect.traffic.sources import SourceChooser
from stormwatch.link import counts_exporter
from stormwatch.link.calm_rows import CalmRowBuffer
from stormwatch.link.connection import HubAddress
from tests.support.upstream import Reply
from tests.support.waiting import eventually

EDGE = Edge("prod", "", "chat", "api.test:443")


def row(second, attempts=20, source=Source.AGENT, **more):
    return Row(second, source, EDGE, CounterSet({sums.ATTEMPTS: attempts, sums.RETRIES: 0} | more))


def buffer(interval=5):
    calm_rows = CalmRowBuffer(phase=0)
    calm_rows.interval = interval
    calm_rows.drain([], 100)
    return calm_rows


def test_a_hub_that_gives_no_interval_gets_each_row_at_once_and_as_it_is():
    rows = [row(99), row(100)]
    assert buffer(None).due(rows, 101) == rows


def test_calm_seconds_go_together_and_can_be_taken_apart_again():
    calm_rows, rows = buffer(), [row(100, 3), row(101, 9), row(103, 1), row(104, 30)]
    assert [calm_rows.due([each], each.second + 1) for each in rows[:-1]] == [[], [], []]
    [merged] = calm_rows.due(rows[-1:], 105)
    assert (merged.second, merged.counters.spread) == (104, [3, 9, 0, 1, 30])
    assert by_second(merged) == rows


@pytest.mark.parametrize(
    "trouble", [{sums.FAILURES: 3}, {sums.REFUSED_CALLS: 3}, {sums.BREAKER_TRANSITIONS: 1}, {sums.BILLING_ERRORS: 1}]
)
def test_trouble_goes_at_once_and_takes_the_kept_rows_with_it(trouble):
    calm_rows = buffer()
    calm_rows.due([row(100)], 101)
    assert sorted(calm_rows.due([row(101, **trouble)], 102)) == [row(100), row(101, **trouble)]


def test_a_stray_failure_waits_but_keeps_its_own_second():
    calm_rows = buffer()
    assert calm_rows.due([row(100), row(101, failures=1), row(102)], 103) == []
    stray, merged = calm_rows.drain([], 103)
    assert (stray, merged.counters.spread) == (row(101, failures=1), [20, 0, 20])


@pytest.mark.parametrize(("attempts", "sent"), [(12, 0), (11, 1)])
def test_one_retried_call_is_trouble_only_on_a_quiet_edge(attempts, sent):
    assert len(buffer().due([row(100, attempts, failures=1, retries=1)], 101)) == sent


def test_a_backlog_is_merged_and_its_trouble_goes_as_soon_as_it_can():
    calm_rows = buffer()
    assert calm_rows.due([row(100, failures=9)], 101, can_send=False) == []
    assert calm_rows.due([], 102) == [row(100, failures=9)]
    sent = [each for second in range(102, 140) for each in calm_rows.due([row(second)], second + 1, can_send=False)]
    assert [len(each.counters.spread) for each in sent] == [8, MAX_SPREAD, MAX_SPREAD, MAX_SPREAD]


@pytest.mark.parametrize(("remaining", "sent"), [(60, [60]), (10, [90, 10, 90])])
def test_the_readings_of_a_quota_are_merged_only_while_it_is_ample(remaining, sent):
    rows = [row(100), row(101), row(102)]
    for each, left in zip(rows, (90, remaining, 90), strict=True):
        each.counters.quotas = (QuotaReading("", "requests", 100, left, None, 20),)
    assert [each.counters.quotas[0].remaining for each in buffer().drain(rows, 103)] == sent


def test_no_hub_can_make_a_sender_wait_longer():
    assert buffer(3600).due([row(106)], 107) == [row(106)]


def test_a_reader_that_ignores_spreads_gets_the_right_totals():
    rows = [row(second, second - 90, latency_seconds=0.25) for second in range(100, 125)]
    tables = json.loads(json.dumps(tables_of(buffer().drain(rows, 125))))
    read = [each for table in tables for each in read_table({key: table[key] for key in table.keys() - {"spreads"}})]
    assert len(read) == 3
    assert total(each.counters for each in read) == total(each.counters for each in rows)


@pytest.mark.parametrize("spreads", [[[1, 0]], [[-1, 2]], [[0.5, 1]], [[1] * 11], [[1], [1]], ["12"], [[2**60]]])
def test_a_spread_that_makes_no_sense_is_refused(spreads):
    [table] = json.loads(json.dumps(tables_of([row(100)])))
    with pytest.raises(ValueError, match="spread"):
        read_table(table | {"spreads": spreads})


def test_a_log_does_not_displace_agents_that_keep_their_rows_back():
    chooser, calm_rows, counted = SourceChooser(), buffer(), []
    for second in range(100, 160):
        of_agents = [row(second, 1), *calm_rows.due([row(second, 200)], second + 1)]
        counted += chooser.choose([*of_agents, row(second, 221, Source.LOG)] if second > 110 else of_agents)
    assert {each.source for each in counted} == {Source.AGENT}
    assert total(each.counters for each in counted)[sums.ATTEMPTS] == 60 * 201


def test_the_exporter_merges_once_the_hub_asks_and_sends_everything_when_it_closes(sink):
    def script(request):
        return Reply(body=json.dumps(json.loads(sink.script(request).body) | {"interval": 5}).encode())

    sink.server.script = script
    waiting = [[row(101), row(102)], [row(100)]]
    link = counts_exporter.CountsExporter(HubAddress(sink.url), lambda: Sender("one"), waiting.pop, list)
    assert link.flush(60)
    link.close(60)
    eventually(lambda: sink.total()[sums.ATTEMPTS] == 60)
    assert [list(each.counters.spread) for each in sink.rows] == [[], [20, 20]]
