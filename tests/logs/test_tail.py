"""Following files through rotations and crashes."""

import gzip
import os
import random
import shutil

import pytest

from stormwatch.logs.tail.content import FileContent
from stormwatch.logs.tail.follower import FileFollower
from tests.support import logs

ROTATIONS = ["rename", "rename, gzip", "rename, gzip slowly", "copy", "copy slowly", "copy, gzip slowly"]


def test_it_starts_at_the_end_and_a_saved_position_wins(rig):
    rig.write(5)
    rig.start()
    rig.stop()
    rig.write(3)
    rig.start(from_start=True)

    assert rig.counted() == 3


def test_from_start_reads_what_is_named_and_only_once(rig):
    rig.write(4)
    rig.rotate("rename, gzip")
    rig.write(5)
    rig.start(from_start=True)
    rig.start("*.log", from_start=True)

    assert rig.counted() == 5


def test_the_hub_learns_once_of_lines_that_cannot_be_parsed(rig):
    rig.start()
    rig.write(rig.lines(40) + "not a request\n")
    rig.fault = "unacknowledged"
    rig.step()
    rig.fault = None
    rig.start()
    rig.write("nor this\n")
    rig.counted()

    assert rig.hub.get("/api/v1/status")["read"] == {"records": 40, "skipped": 2}
    assert "stormwatch_input_unparsed_total 2.0" in rig.hub.api.get("/metrics").text
    assert "It could not parse 2 of 42 lines." in rig.hub.api.get("/sources").text


def test_an_apps_other_messages_are_not_reported_as_unparsed(rig):
    rig.start()
    rig.write(logs.text_of("uvicorn-anthropic-asctime") + "the cache is warm\n")
    rig.counted()

    read = rig.hub.get("/api/v1/status")["read"]
    assert (read["records"] > 0, read["skipped"]) == (True, 0)


def test_a_half_written_line_waits(rig):
    line = logs.ingress_line(rig.hub.now, (503, 200))
    rig.write(line[:130])
    rig.start()
    assert rig.counted() == 0

    rig.write(line[130:] + "\n")
    assert rig.counted("attempts") == 2


@pytest.mark.parametrize("running", [True, False], ids=["running", "stopped"])
@pytest.mark.parametrize("pattern", ["access.log", "access.log*"])
@pytest.mark.parametrize("how", ROTATIONS)
def test_rotations_lose_and_repeat_nothing(rig, caplog, how, pattern, running):
    rig.start(pattern)
    rig.write(3)
    rig.step()
    if not running:
        rig.stop()
    for size in (40, 70):  # Each file outgrows the last, so its size gives nothing away.
        rig.write(2)
        rig.rotate(how)
        rig.write(size)
    if not running:
        rig.start(pattern)

    assert rig.counted() == rig.written
    assert "gap" not in caplog.text


@pytest.mark.parametrize("held_open", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_writes_rotations_crashes_and_outages_counts_each_line_once(rig, monkeypatch, seed, held_open):
    if not held_open:
        monkeypatch.setattr(FileContent, "spare_descriptor", FileContent.close)
    chance = random.Random(seed)
    pattern = chance.choice(["access.log", "access.log*"])
    rig.start(pattern)
    actions = [
        *[lambda: rig.write(chance.choice([1, 2, 40]))] * 3,
        *[lambda: rig.step(chance.choice([1, 12, 400]))] * 2,
        lambda: rig.rotate(chance.choice(ROTATIONS)),
        lambda: rig.start(pattern),
        rig.stop,
        lambda: setattr(rig, "fault", chance.choice([None, "away", "unacknowledged"])),
    ]
    for _ in range(70):
        chance.choice(actions)()
    rig.fault = None
    rig.start(pattern)

    assert rig.counted() == rig.written == rig.hub.get("/api/v1/status")["read"]["records"]


def test_a_position_from_when_the_file_was_empty_does_not_read_it_again(rig):
    for _ in range(3):
        rig.start()
        rig.write(2)
        rig.start()
        rig.start()
        rig.rotate("copy")

    assert rig.counted() == 6


def on_first_opening(monkeypatch, name, *, before=lambda: None, after=lambda: None):
    def opening(path):
        if not path.endswith(name):
            return FileContent(path)
        monkeypatch.setattr("stormwatch.logs.tail.follower.FileContent", FileContent)
        before()
        content = FileContent(path)
        after()
        return content

    monkeypatch.setattr("stormwatch.logs.tail.follower.FileContent", opening)


def test_a_rotation_between_listing_files_and_opening_them_repeats_nothing(rig, monkeypatch):
    rig.start()
    rig.rotate("rename")
    rig.write(3)
    rig.rotate("rename")
    os.utime(rig.log, (1, 1))  # It is opened first, while empty, and then takes the name of the next to be opened.
    on_first_opening(monkeypatch, "access.log.1", before=lambda: (rig.write(5), rig.rotate("rename")))

    assert rig.counted() == 8


def test_a_compressed_copy_that_is_empty_when_opened_is_not_read_as_text(rig, monkeypatch):
    rig.start()
    rig.write(40)
    rig.rotate("rename")
    rig.step()
    copy = rig.folder / "access.log.1.gz"
    copy.touch()
    packed = gzip.compress(copy.with_suffix("").read_bytes(), compresslevel=0)
    on_first_opening(monkeypatch, copy.name, after=lambda: copy.write_bytes(packed))

    assert rig.counted() == 40
    assert rig.hub.get("/api/v1/status")["read"] == {"records": 40, "skipped": 0}


def test_a_truncation_between_finding_a_file_and_reading_it_repeats_nothing(rig):
    rig.write(1, rig.folder / "a.log")
    os.utime(rig.folder / "a.log", (1, 1))  # The oldest is read first.
    rig.write(2)
    follower = FileFollower([f"{rig.folder}/*.log"], {}, set(), "utf-8", from_start=True)
    polling = follower.poll(0)
    chunks = [next(polling)]
    rig.rotate("copy")
    rig.write(4)
    chunks += [*polling, *follower.poll(1), *follower.poll(2)]
    follower.close()

    assert sum(chunk.text.count("\n") for chunk in chunks) == 7


def test_a_renamed_file_is_read_for_as_long_as_it_is_written(rig):
    rig.start()
    rig.write(1)
    rig.rotate("rename")
    for pause in (1, 60, 60):
        rig.step(pause)
        rig.write(2, rig.folder / "access.log.1")

    assert rig.counted() == 7


def test_a_file_renamed_to_anything_while_stopped_is_found(rig):
    rig.write(1)
    rig.start(from_start=True)
    rig.stop()
    rig.write(2)
    rig.log.rename(rig.folder / "yesterday")
    rig.write(4)
    rig.start()

    assert rig.counted() == 7


def test_a_file_saved_anew_by_an_editor_is_not_read_again(rig):
    rig.write(3)
    rig.start(from_start=True)
    shutil.copy(rig.log, rig.folder / "draft")
    (rig.folder / "draft").replace(rig.log)
    rig.write(1)

    assert rig.counted() == 4


def test_files_with_the_same_lines_are_each_read(rig):
    line = rig.lines(1)
    rig.start("*.log")
    rig.write(line)
    rig.write(line, rig.folder / "other.log")
    rig.step()
    rig.rotate("rename")
    rig.write(line)

    assert rig.counted() == 3


@pytest.mark.parametrize("running", [True, False], ids=["running", "stopped"])
def test_a_link_can_be_pointed_elsewhere(rig, running):
    link, target = rig.folder / "current", rig.folder / "b" / "0.log"
    target.parent.mkdir()
    link.symlink_to(rig.log)
    rig.start("current")
    if not running:
        rig.stop()
    rig.write(2)
    rig.write(3, target)
    link.unlink()
    link.symlink_to(target)
    if not running:
        rig.start("current")

    assert rig.counted() == 5


def test_new_files_are_read_from_their_start(rig, caplog):
    rig.start("pod-*.log")
    rig.write(2, rig.folder / "pod-a.log")
    rig.step()
    rig.stop()
    rig.write(3, rig.folder / "pod-b.log")
    rig.start("pod-*.log")

    assert rig.counted() == 5
    assert "Waiting for it" in caplog.text


@pytest.mark.parametrize("how", ["truncated", "removed while stopped"])
def test_a_gap_is_reported(rig, caplog, how):
    rig.write(2)
    rig.start(from_start=True)
    rig.write(5)
    if how == "truncated":
        os.truncate(rig.log, 0)
        rig.write(9)
    else:
        rig.stop()
        rig.log.unlink()
        rig.write(9)
        rig.start()

    assert rig.counted() == 11
    assert caplog.text.count(f"gap in {rig.log}") == 1


def test_a_writer_that_keeps_its_offset_after_a_truncation_loses_nothing(rig):
    with rig.log.open("w", buffering=1) as writer:
        rig.start()
        for _ in range(3):
            writer.write(rig.lines(40))
            rig.step()
            rig.rotate("copy")

    assert rig.counted() == 120


def test_many_busy_files_take_turns_and_counts_go_out_between_turns(rig, monkeypatch):
    files = [rig.folder / f"{name}.log" for name in "abcd"]
    monkeypatch.setattr("stormwatch.logs.tail.tailer._READING_SECONDS", -1)  # Time for one file in each step.
    monkeypatch.setattr("stormwatch.logs.tail.grouping._GROUP_SIZE", 1)
    rig.start("*.log")
    for path in files:
        rig.write(1, path)
    rig.step()
    assert rig.hub.get("/api/v1/status")["read"]["records"] == 1

    for _ in range(3):
        rig.write(10, files[0])
        rig.step()
    assert rig.hub.get("/api/v1/status")["read"]["records"] == 4
    assert rig.counted() == rig.written


@pytest.mark.parametrize("junk", [0, 1])
def test_files_that_are_read_together_count_as_they_would_apart(rig, junk):
    rig.start("*.log")
    for name in "abcdefg":
        rig.write(2, rig.folder / f"{name}.log")
    rig.write("not a request\n" * junk, rig.folder / "b.log")

    assert rig.counted() == rig.counted("attempts") == 14
    assert rig.hub.get("/api/v1/status")["read"] == {"records": 14, "skipped": junk}
