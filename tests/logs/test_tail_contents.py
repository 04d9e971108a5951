"""What a tailer makes of the lines that it follows."""

from datetime import timedelta, timezone

import pytest

from stormwatch.logs.config import LogError
from tests.support import logs
from tests.support.tail_rig import Rig


def test_a_split_line_survives_a_crash_between_its_parts(rig):
    line, prefix = logs.ingress_line(rig.hub.now, (503, 200)), f"{logs.written(rig.hub.now)} stdout"
    rig.start()
    rig.write(f"{prefix} P {line[:60]}\n")
    rig.step()
    rig.start()
    rig.write(f"{prefix} F {line[60:]}\n")

    assert rig.counted("attempts") == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
def test_a_csv_is_read_by_a_header_from_before_the_position(rig, encoding):
    with rig.log.open("w", encoding=encoding, buffering=1) as file:
        file.write("time,status,attempts\n" + f"{rig.hub.now},200,1\n" * 3)
        rig.start(encoding=encoding)
        file.write(f"{rig.hub.now},200,4\n")

    assert rig.counted("attempts") == 4


def test_a_csv_keeps_its_header_through_a_truncation(rig):
    rig.write("time,status,attempts\n")
    rig.start(from_start=True)
    rig.rotate("copy")
    rig.write(f"{rig.hub.now},200,4\n")

    assert rig.counted("attempts") == 4


def test_a_tailer_that_starts_during_a_storm_does_not_doubt_it(rig, caplog):
    rig.start()
    rig.write(f"{logs.ingress_line(rig.hub.now, (503, 200))}\n" * 200)

    assert rig.counted("retries") == 200
    assert "filtered" not in caplog.text


def test_a_breakers_state_survives_a_crash(rig):
    rig.start()
    for _ in range(2):
        rig.write("Server api/s1 is DOWN, reason: Layer4 timeout\n")
        rig.step()
        rig.start()

    assert rig.counted("breaker_transitions") == 1


@pytest.mark.parametrize("name", ["litellm-info-text", "litellm-payloads", "uvicorn-openai-default-format"])
def test_an_apps_lines_are_joined_across_crashes(rig, name):
    lines = logs.text_of(name).splitlines(keepends=True)
    step = len(lines) // 7
    for start in range(0, len(lines), step):
        rig.start(timezone="UTC")
        rig.write("".join(lines[start : start + step]))
        rig.step(0)
    rig.step(10**8)

    assert (rig.counted(), rig.counted("attempts")) == (
        logs.truth_of(name)["inbound"],
        logs.truth_of(name).get("attempts"),
    )


@pytest.mark.parametrize("age", [150, 3600, 86_400])
@pytest.mark.parametrize("line", [logs.haproxy_line, lambda second, _: logs.ingress_line(second, (503, 503, 200))])
def test_a_backlog_is_counted_and_pages_nobody(rig, line, age):
    rig.start(timezone="UTC")
    rig.write("".join(line(rig.hub.now - age - 60 + n // 20, 2) + "\n" for n in range(1200)))

    assert rig.counted("retries") == 2400
    assert rig.storms() == []


SDK_CALL = "".join(
    f"INFO:{line}\n"
    for line in (
        'httpx:HTTP Request: POST https://llm.example/v1/chat/completions "HTTP/1.1 503 Service Unavailable"',
        "openai._base_client:Retrying request to /chat/completions in 0.000000 seconds",
        'httpx:HTTP Request: POST https://llm.example/v1/chat/completions "HTTP/1.1 200 OK"',
    )
)


def test_lines_with_no_time_page_as_they_arrive_but_not_as_a_backlog(rig):
    rig.write(SDK_CALL * 500)
    rig.start(from_start=True)
    assert (rig.counted("retries"), rig.storms()) == (500, [])

    for _ in range(15):
        rig.write(SDK_CALL * 20)
        rig.step()
    assert [storm["severity"] for storm in rig.storms()] == ["critical"]


@pytest.mark.parametrize(
    "line",
    [
        lambda now, zone: logs.haproxy_line(now, 2, zone),
        lambda now, zone: f"time={logs.written(now, '%H:%M:%S', zone)} status=503 upstream=api attempts=3",
    ],
    ids=["dated", "dateless"],
)
def test_a_clock_in_another_zone_does_not_hide_a_storm(rig, caplog, line):
    rig.start()
    for _ in range(20):
        rig.write((line(rig.hub.now, timezone(-timedelta(hours=9, minutes=30))) + "\n") * 20)
        rig.step()

    assert [storm["severity"] for storm in rig.storms()] == ["critical"]
    assert "runs at UTC-09:30" in caplog.text


def test_it_says_what_it_cannot_read_or_see(rig, caplog):
    rig.start()
    rig.write("something else\n" * 9 + logs.combined_line(rig.hub.now) + "\n")

    assert rig.counted() == 1
    assert "something else" in caplog.text
    assert "not visible in this format" in caplog.text


def test_no_query_is_saved(rig):
    rig.start()
    rig.fault = "away"
    rig.write(
        logs.ingress_line(rig.hub.now, path="/pay?key=hunter2") + "\n" + SDK_CALL.replace("ions", "ions?key=hunter2")
    )
    rig.step()

    saved = b"".join(path.read_bytes() for path in rig.folder.parent.glob("positions.db*"))
    assert b"llm.example" in saved
    assert b"hunter2" not in saved


def test_positions_are_neither_shared_nor_silently_replaced(rig):
    rig.start()
    with pytest.raises(LogError, match="Another tail"):
        Rig(rig.folder, rig.hub).start()

    rig.stop()
    (rig.folder.parent / "positions.db").write_text("not a database" * 99)
    with pytest.raises(LogError, match="cannot be used"):
        rig.start()
