"""Another process holds SQLite's write lock, or the disk does not answer."""

import shutil
import sqlite3
import threading
import time
from contextlib import closing, contextmanager

import pytest

from stormwatch.core.wire import Batch, Delivery, Sender, encode_batch
from stormwatch.hub.store import journal, journal_queue
from stormwatch.hub.store import pages as stored_pages
from stormwatch.hub.store.database import StoreError
from stormwatch.hub.store.documents import stored_storms
from stormwatch.link.connection import HubConnection
from stormwatch.link.outbox import deliver
from tests.support.clocked_hub import CHAT, START, clocked_hub, traffic
from tests.support.paging import CALM, STORM, paging_hub, receiver


@contextmanager
def locked(data):
    with closing(sqlite3.connect(data / "stormwatch.db", isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


@contextmanager
def hung(owner, name):
    """Calls to this method do not start until the block ends."""
    method, let_go = getattr(owner, name), threading.Event()

    def waiting(*arguments, **options):
        assert let_go.wait(30), "The test's own thread is waiting for the disk."
        return method(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, waiting)
        try:
            yield
        finally:
            let_go.set()


def saved_attempts(data):
    with closing(sqlite3.connect(data / "stormwatch.db")) as connection:
        entries = connection.execute("SELECT rows FROM journal").fetchall()
    return sum(row.counters["attempts"] for (entry,) in entries for row in journal.unpack(entry))


def send(hub, sequence):
    return hub.hub.take_delivery(Delivery(Sender("one"), hub.now, 0, [Batch(sequence, CALM(int(hub.now)))]))


@pytest.mark.parametrize(
    "fault",
    [lambda hub: locked(hub.settings.data), lambda hub: hung(hub.hub.database, "writing")],
    ids=["lock", "disk"],
)
def test_a_storm_pages_while_no_write_finishes_and_is_saved_afterwards(tmp_path, upstream, caplog, fault):
    with paging_hub(tmp_path, receiver("pagerduty", upstream)) as hub:
        hub.run(55, CALM)  # So that the minute's tidying falls within the fault.
        hub.flip(scope={"service": "elsewhere"}, seconds=5)  # So does this switch's expiry.
        with fault(hub):
            hub.run(12, STORM)

            assert [request.json["event_action"] for request in upstream.received] == ["trigger"]
            assert hub.value("store_failures_total") == 0  # No write was waited for until it gave up.
            health = hub.anonymous.get("/healthz")
            assert (health.status_code, health.json()["status"]) == (200, "degraded")
            assert "holds its lock" in hub.api.get("/").text
            assert "holds its lock" in caplog.text
            assert hub.hub.monitor.history.points(CHAT, int(START), int(START) + 54).total("attempts") == 54 * 20
            [storm] = hub.get("/api/v1/storms")
        hub.hub.finish_writes()
        assert saved_attempts(hub.settings.data) == 55 * 20 + 12 * 60
        hub.run(16, STORM)
        assert hub.get("/healthz") == {"status": "ok"}

        hub.restart()
        hub.run(5, STORM)

        assert [each["id"] for each in hub.get("/api/v1/storms")] == [storm["id"]]
        assert len(upstream.received) == 1
        assert not list((hub.settings.data / journal_queue.FOLDER).iterdir())


def tick(hub, seconds, rows_of):
    """Like `hub.run`, but without waiting for any of the hub's background work."""
    for _ in range(seconds):
        rows = rows_of(int(hub.now))
        hub.now += 1
        hub.hub.take_delivery(Delivery(Sender("one"), hub.now, 0, [Batch(int(hub.now), rows)]))
        hub.hub.cluster.heartbeat()
        hub.hub.tick()


def test_on_postgresql_a_page_opens_while_storms_pages_and_charts_cannot_be_saved(tmp_path, postgres):
    with clocked_hub(tmp_path, database=postgres.new_database()) as hub:
        hub.run(50, CALM)  # So that the minute's tidying falls within the fault.
        with hung(type(stored_storms), "save"), hung(stored_pages, "save"), hung(hub.hub.monitor, "tidy"):
            tick(hub, 15, STORM)
            [page] = hub.hub.pager.outbox.pages.values()
        hub.run(2, STORM)
        hub.restart()
        assert list(hub.hub.pager.outbox.pages) == [page.id]


def test_a_resolve_that_cannot_read_its_charts_holds_up_nothing(tmp_path):
    with clocked_hub(tmp_path) as hub:
        hub.run(15, STORM)
        with hung(hub.hub.monitor.history, "points"):
            tick(hub, 330, CALM)
            [page] = hub.hub.pager.outbox.pages.values()
        assert page.ending.text.startswith("The storm is over. It peaked at")


@pytest.mark.slow
def test_batches_acknowledged_under_a_lock_survive_a_kill_and_count_once(real_hub):
    def send_batch(sequence):
        with closing(HubConnection(hub.address)) as connection:
            return deliver(connection, Sender("one"), [encode_batch(sequence, CALM(int(time.time())))])

    hub = real_hub().start()
    with locked(hub.data):
        assert [send_batch(sequence) for sequence in (1, 2, 2, 3)] == [1, 2, 2, 3]
        hub.kill()
        hub.exit_status()
    hub.start()

    assert send_batch(3) == 3
    assert saved_attempts(hub.data) == 3 * 20


def test_a_spilled_batch_that_was_saved_just_before_a_kill_is_not_saved_again(tmp_path):
    spilled = tmp_path / "hub" / journal_queue.FOLDER
    with clocked_hub(tmp_path / "hub") as hub:
        with locked(hub.settings.data):
            send(hub, 1)
            shutil.copytree(spilled, tmp_path / "copy")
        hub.hub.finish_writes()
        shutil.copytree(tmp_path / "copy", spilled, dirs_exist_ok=True)
        (spilled / "2").write_bytes((spilled / "1").read_bytes()[:-5])

        hub.restart()

        assert (saved_attempts(hub.settings.data), list(spilled.iterdir())) == (20, [])


def test_a_batch_that_is_on_no_disk_yet_is_counted_once_and_not_acknowledged(tmp_path):
    with clocked_hub(tmp_path) as hub:
        with hung(hub.hub.database, "writing"), hung(journal_queue.Path, "write_bytes"):
            assert [send(hub, 1), send(hub, 1)] == [0, 0]
            assert hub.get("/api/v1/status")["totals"]["attempts"] == 20
        hub.hub.finish_writes()

        assert (send(hub, 1), saved_attempts(tmp_path)) == (1, 20)


def test_counts_and_charts_that_the_database_refused_are_saved_later(tmp_path, monkeypatch):
    def refuse(**_):
        raise StoreError("The database is locked.")

    with clocked_hub(tmp_path) as hub:
        with monkeypatch.context() as patch:
            patch.setattr(hub.hub.database, "writing", refuse)
            hub.run(10, traffic())
            hub.run(120)
        hub.run(60)
        hub.restart()

        assert saved_attempts(tmp_path) == 10 * 20
        assert hub.hub.monitor.history.points(CHAT, int(START), int(START) + 60).total("attempts") == 10 * 20
