"""Files that are parsed together must give the counts that each one's own reader would."""

import json
import os
from collections import Counter
from contextlib import closing
from itertools import count

import pytest

from stormwatch.core import sums
from stormwatch.core.wire import decode_delivery, encode_delivery
from stormwatch.logs.config import LogsConfig, TailConfig
from stormwatch.logs.reader import LogReader
from stormwatch.logs.tail.tailer import Tailer
from tests.support.logs import START, combined_line, haproxy_line, ingress_line, written

_ids = count()


def nginx(now):
    return ingress_line(now, (503, 200), path=f"/cart/{next(_ids)}")


def haproxy(now):
    return haproxy_line(now, 1).replace("/x", f"/x/{next(_ids)}")


def envoy(now, *, cluster="outbound|80||stock", status=200, upstream_ms="4", request_id=None):
    number = next(_ids) if request_id is None else request_id
    return (
        f'[{written(now)}] "GET /stock/{number} HTTP/1.1" {status} - via_upstream - "-" 0 12 5 {upstream_ms} "-" '
        f'"shop/4" "{number}" "{cluster[:2]}.shop" "10.0.0.1:80" {cluster} 10.0.0.9:1 10.0.0.1:80 10.0.0.9:2 - default'
    )


def own_json(now, retries):
    return json.dumps({"time": now, "status": 200, "path": f"/j/{next(_ids)}", "upstream": "db", "retries": retries})


def tailed(folder, seconds):
    """The sums of each series, and the totals of lines. Each of `seconds` maps a file's name to its new lines."""
    folder.mkdir()
    now, counted, totals = START, Counter(), []

    def send(sender, batches, dropped_rows, lines):
        totals.append(lines[:2])
        for batch in decode_delivery(encode_delivery(sender, now, dropped_rows, batches, lines)).batches:
            for second, _, key, counters in batch.rows:
                counted.update({(second, key, name): amount for name, amount in counters.sums.items()})
        return 10**9

    tail = TailConfig(files=[f"{folder}/*.log"], timezone="UTC")
    with closing(Tailer(tail, LogsConfig(), folder / "journal.db", send, lambda: now)) as tailer:
        for age, name in enumerate(sorted({name for files in seconds for name in files})):
            (folder / f"{name}.log").touch()
            os.utime(folder / f"{name}.log", (START + age, START + age))  # New files are read oldest first.
        for files in [{}, {}, *seconds]:
            for name, lines in files.items():
                with (folder / f"{name}.log").open("a") as file:
                    file.writelines(f"{line}\n" for line in lines)
            tailer.step()
            now += 1
    return counted, totals[-1]


def beside_others(*seconds):
    """Add four ordinary files to each second."""
    return [files | {name: [nginx(START)] for name in "wxyz"} for files in seconds]


SHARED = [nginx(START), nginx(START + 1), nginx(START + 2)]
SPLIT = nginx(START)
CASES = {
    "formats": [{"a": [haproxy(START)], "b": [envoy(START)], "c": ["junk"], "d": [nginx(START), "junk"]}] * 2,
    "a sidecar among gateways": [
        {"a": [envoy(START, cluster="inbound|80||")], "b": [envoy(START)]},
        {"a": [envoy(START)], "b": [envoy(START)]},
    ],
    "an upstream log among access logs": [
        {"a": [envoy(START)], "b": [envoy(START, cluster="cart", upstream_ms="-", status=status, request_id=7)]}
        for status in (503, 200)
    ],
    "a count that never varies": [{"a": [own_json(START, 3) for _ in range(6)], "b": [own_json(START, 0)]}],
    "a header": [{"a": ["time,status,attempts", f"{START},200,2"], "b": [f"{START},200,3"]}, {"a": [f"{START},200,4"]}],
    "half a line": [
        {"a": [f"{written(START)} stdout P {SPLIT[:60]}"], "b": [f"{written(START)} stdout F {nginx(START)}"]},
        {"a": [f"{written(START)} stdout F {SPLIT[60:]}"]},
    ],
    "a copy": [{"a": SHARED, "b": SHARED}],
    "a late copy": [{"a": SHARED}, {"b": SHARED}],
    "lines written twice": [{"a": [line for _ in range(20) for line in [nginx(START)] * 2]}],
    "a caller's retry in another file": [{"a": [combined_line(START, 503)]}, {"b": [combined_line(START + 1)]}],
}


@pytest.mark.parametrize("case", CASES)
def test_files_count_together_as_they_do_apart(tmp_path, monkeypatch, case):
    seconds = beside_others(*CASES[case])
    together, lines = tailed(tmp_path / "together", seconds)
    monkeypatch.setattr("stormwatch.logs.tail.grouping._FEWEST_JOINED", 1000)
    apart, lines_apart = tailed(tmp_path / "apart", seconds)
    assert dict(together) == pytest.approx(dict(apart))
    assert lines == lines_apart


def test_many_files_of_several_formats_take_a_few_parses(tmp_path, monkeypatch):
    parses, parse = [], LogReader.parse
    monkeypatch.setattr(LogReader, "parse", lambda reader, text: parses.append(text) or parse(reader, text))
    formats = [nginx, haproxy, envoy] * 20
    seconds = [{f"server{nth}": [line(START)] for nth, line in enumerate(formats)} for _ in range(3)]
    counted, lines = tailed(tmp_path / "logs", seconds)
    assert sum(amount for (_, _, name), amount in counted.items() if name == sums.INBOUND) == lines[0] == 180
    assert len(parses) < 10
