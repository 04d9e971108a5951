"""Secrets planted in spans, log lines and an app's requests reach nothing that a hub shows, sends or keeps."""

import json
import signal
import sqlite3
import time
import zlib
from contextlib import closing, suppress
from urllib.parse import urlencode

import httpx
import pytest

from stormwatch.link.connection import HubAddress
from tests.support import logs, traces
from tests.support.app import app, sender  # noqa: F401
from tests.support.forked_hub import TOKEN
from tests.support.paging import receiver, write_config
from tests.support.upstream import running_upstream
from tests.support.waiting import eventually

SECRET = "hunter" + "secret"
URL = f"http://{SECRET}:{SECRET}@stock:8080/items?key={SECRET}#{SECRET}"


def pairs(**attributes):
    return [{"key": key.replace("__", "."), "value": {"stringValue": value}} for key, value in attributes.items()]


def planted_spans(start, seconds):
    anywhere = pairs(
        url__query=SECRET,
        http__request__header__authorization=f"Bearer {SECRET}",
        gen_ai__input__messages=SECRET,
        http__request__body=SECRET,
        enduser__id=SECRET,
    )
    spans = traces.storm(start, seconds)
    for resource, _, span in spans:
        resource["attributes"][1:] = pairs(process__command_line=f"app --password={SECRET}")
        kept = [each for each in span["attributes"] if each["key"] not in ("url.full", "http.route")]
        own = pairs(url__full=URL) if span["kind"] == 3 else pairs(http__target=f"/{SECRET}?key={SECRET}")
        span |= {"name": f"GET /{SECRET}?key={SECRET}", "attributes": kept + own + anywhere}
        if span["kind"] == 3 and span["spanId"] != f"{4:016x}":
            span["status"] = {"code": 2, "message": f"GET {URL} failed"}
            span["events"] = [{"name": "exception", "attributes": pairs(exception__message=URL)}]
    return spans


def planted_lines(now):
    for second in range(now - 15, now):
        for _ in range(10):
            line = logs.ingress_line(second, (502, 502, 200), path=f"/cart?key={SECRET}")
            yield line.replace(" - - ", f" - {SECRET} ").replace('"-"', f'"{URL}"')
    yield logs.ingress_line(now, path=URL)
    yield logs.haproxy_line(now).replace("/x", f"/x?key={SECRET}")
    yield f'{logs.written(now)} INFO httpx HTTP Request: POST {URL} "HTTP/1.1 429 Too Many Requests"'
    yield json.dumps({"time": now, "status": 503, "url": URL, "service": "json", "prompt": SECRET, "body": SECRET})
    yield logs.ingress_line(now, (404,), path=f"/{SECRET}")
    for address in (f"postgresql+psycopg://u:a/{SECRET}@db.test/x", f"https://hooks.test/services/T0/{SECRET}"):
        for second in range(now - 15, now):
            yield from [json.dumps({"time": second, "status": 503, "upstream": address, "attempts": 3})] * 10


def stored_values(file):
    with closing(sqlite3.connect(file)) as connection:
        for (table,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            for value in (value for row in connection.execute(f"SELECT * FROM {table}") for value in row):
                with suppress(zlib.error, TypeError):
                    value = zlib.decompress(value)
                yield repr(value)


@pytest.mark.slow
def test_planted_secrets_go_nowhere(real_hub, app, upstream, tmp_path):  # noqa: F811
    log, unknown = tmp_path / "access.log", tmp_path / "unknown.log"
    log.touch()
    unknown.write_text(f"? {URL} https://hooks.test/{SECRET} Authorization: Bearer {SECRET}\n" * 10)
    tails = f"[[tail]]\nfiles = {json.dumps([str(log), str(unknown)])}\nservice = 'ingress'\nfrom_start = true\n"
    with running_upstream() as pager:
        kinds = [receiver(kind, pager) for kind in ("webhook", "slack", "pagerduty", "alertmanager")]
        hub = real_hub("--config", write_config(tmp_path, tails, *kinds)).start()
        client = httpx.Client(base_url=hub.url, headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60)
        upstream.script = lambda request: 503
        with app.install(hub=hub.url, token=TOKEN, service="app").trace().request():
            for _ in range(3):
                url = URL.replace("stock:8080", upstream.target)
                sender("httpx")(url, json.dumps({"prompt": SECRET}).encode(), {"cookie": SECRET})
        app.stop()
        now, spans = int(time.time()), planted_spans(time.time() - 16, 15)
        log.write_text("".join(f"{line}\n" for line in planted_lines(now)))
        damaged = [(resource, scope, span | {"startTimeUnixNano": SECRET}) for resource, scope, span in spans[:1]]
        protobuf = {"content-type": "application/x-protobuf"}
        replies = [
            client.post("/v1/traces", json=traces.as_otlp(spans[::2] + damaged)),
            client.post("/v1/traces", content=traces.as_protobuf(spans[1::2]), headers=protobuf),
            client.post("/v1/traces", json={"resourceSpans": SECRET}),
            client.get(f"/api/v1/status?key={SECRET}", headers={"Authorization": f"Bearer {SECRET}"}),
        ]
        eventually(lambda: {storm["service"] for storm in hub.ask("/api/v1/storms")} >= {"chat", "ingress"}, 90)
        eventually(lambda: len({request.path for request in pager.received}) == 4 and len(pager.received) >= 8, 90)
        eventually(lambda: any(edge["service"] == "app" for edge in hub.ask("/api/v1/status")["edges"]))
        hub.flip()
        status = hub.ask("/api/v1/status")
        paths = ["/", "/history", "/sources", "/risks", "/metrics"]
        paths += [f"/api/v1/{name}" for name in ("status", "storms", "switches", "policy", "audit")]
        paths += [f"/storms/{storm['id']}{part}" for storm in status["storms"] for part in ("", "/summary.md")]
        paths += [
            f"/edge?{urlencode({key: edge[key] for key in ('environment', 'service', 'target')})}"
            for edge in status["edges"]
        ]
        replies += [client.get(path).raise_for_status() for path in paths]
        hub.kill(signal.SIGTERM)

    assert {edge["source"] for edge in status["edges"]} == {"agent", "otlp", "log"}
    assert "unknown.log were skipped" in hub.log.read_text()
    seen = {
        **{str(reply.url.path) + str(index): reply.text for index, reply in enumerate(replies)},
        "notifications": repr(pager.received),
        "log": hub.log.read_text(),
        **{file.name: "".join(stored_values(file)) for file in hub.data.rglob("*.db")},
    }
    assert all(target in seen["stormwatch.db"] for target in ("stock:8080", "db.test", "hooks.test:443"))
    assert {place: text[text.index(SECRET) - 80 :][:120] for place, text in seen.items() if SECRET in text} == {}


@pytest.mark.slow
def test_a_hub_takes_the_token_beside_a_login(real_hub):
    url = real_hub().start().url
    for token, status in ((TOKEN, 200), ("wrong", 401)):
        headers = HubAddress(url.replace("//", "//ops:hunter@"), token).headers()
        assert httpx.get(f"{url}/api/v1/tokens", headers=headers).status_code == status
