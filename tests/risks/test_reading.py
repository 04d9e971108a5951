"""What is read at a call that succeeds must be what a server then receives when it fails."""

import asyncio
import json
import random
import threading
import time
import uuid
from contextlib import suppress

import botocore.endpoint
import fastapi
import flask
import httpx
import openai
import pytest
import requests
import tenacity
from tenacity import retry, stop_after_attempt

import stormwatch
from stormwatch.agent.layers import call_sites, recorder
from stormwatch.core.retry_layers import UNBOUNDED, FaultKind, Precision, SwitchObstacle, read_layers
from stormwatch.guard.runtime.thread_frames import top_frame_of
from tests.risks.apps import APPS, async_sdk, sdk
from tests.support.app import on_the_wire, run_python, served
from tests.support.waiting import eventually

STATUSES = {FaultKind.SERVER_ERROR: 503, FaultKind.RATE_LIMIT: 429}
ENDLESS = 20


@pytest.fixture(autouse=True)
def _no_limits(monkeypatch):
    monkeypatch.setattr(recorder, "_MOST_READINGS_A_SECOND", 10_000)
    monkeypatch.setattr(botocore.endpoint, "time", type("time", (), {"sleep": staticmethod(lambda seconds: None)}))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


def reported(app):
    """The call sites that the hub was last told of."""
    app.stop()
    (sites,) = read_layers(json.loads([each.layers for each in app.sink.deliveries if each.layers][-1])).values()
    return sites


def worst(app):
    return max(reported(app), key=lambda site: site.severity)


def in_words(site):
    return " × ".join(f"{layer.library} {max(layer.attempts):g}" for layer in site.layers)


def is_waiting(thread_id):
    """Whether a thread that has handed over its work has begun to wait for it, as it would for any real target."""
    frame = top_frame_of(thread_id)
    return frame.f_code.co_name in ("select", "join") or frame.f_back.f_code.co_name in ("result", "join")


def attempts_in_outage(upstream, call, status):
    """The server recovers after ENDLESS requests, so that an endless loop ends."""
    before = len(upstream.received)
    upstream.script = lambda request: status if len(upstream.received) - before < ENDLESS else 200
    with suppress(Exception):
        served(call)
    return len(upstream.received) - before


@pytest.mark.parametrize("name", APPS)
def test_the_worst_case_is_what_an_outage_produces(app, upstream, name):
    expected = APPS[name]
    app.install()
    call = expected.make(upstream.url)
    if "thread" in name or "pool" in name:
        caller = threading.get_ident()
        upstream.script = lambda request: eventually(lambda: is_waiting(caller)) and 200
    assert on_the_wire(upstream, call) == 1
    site = worst(app)
    assert (in_words(site), site.precision) == (expected.layers, expected.precision)

    for fault, status in STATUSES.items():
        stormwatch.uninstall()  # This also fills the budget of `stormwatch.retry`.
        received = attempts_in_outage(upstream, call, status)
        if site.precision is Precision.AT_LEAST:
            assert received > site.under(fault), fault
        else:
            assert received == min(site.under(fault), ENDLESS), fault


@pytest.mark.parametrize(
    ("name", "attempts"),
    [
        ("layers_for_different_faults", 4),
        ("post_is_retried_only_to_connect", 6),
        ("httpx_transport", 4),
        ("status_is_never_raised", 3),
    ],
)
def test_refused_connections_have_a_figure_of_their_own(app, upstream, monkeypatch, name, attempts):
    app.install()
    call = APPS[name].make(upstream.url)
    served(call)
    site, refused = worst(app), []

    def refuse(socket, address):
        refused.append(address)
        raise ConnectionRefusedError

    monkeypatch.setattr("socket.socket.connect", refuse)
    with suppress(Exception):
        served(APPS[name].make(upstream.url))
    assert site.under(FaultKind.CONNECTION) == max(map(site.under, FaultKind)) == len(refused) == attempts


@pytest.mark.parametrize(
    ("stop", "wait"),
    [
        (tenacity.stop_after_delay(10), tenacity.wait_fixed(3)),
        (tenacity.stop_before_delay(10) | stop_after_attempt(50), tenacity.wait_exponential()),
        (tenacity.stop_after_delay(150), tenacity.wait_fixed(1) + tenacity.wait_fixed(1)),
    ],
)
def test_a_time_limit_ends_the_retries(app, upstream, monkeypatch, stop, wait):
    slept, client = [], httpx.Client(verify=False)
    monkeypatch.setattr(tenacity, "time", type("time", (), {"monotonic": staticmethod(lambda: sum(slept))}))

    @retry(stop=stop, wait=wait, sleep=slept.append)
    def fetch():
        client.get(upstream.url).raise_for_status()

    app.install()
    served(fetch)
    site = worst(app)
    upstream.script = lambda request: 503
    with pytest.raises(tenacity.RetryError):
        fetch()
    assert (site.under(FaultKind.SERVER_ERROR), site.precision) == (len(upstream.received) - 1, Precision.ABOUT)


def test_a_deadline_bounds_an_endless_layer(app, upstream):
    endless = retry(wait=tenacity.wait_fixed(100))(async_sdk(upstream.url))

    async def answer():
        async with asyncio.timeout(250):
            await endless()

    app.install()
    served(answer)
    site = worst(app)
    assert (in_words(site), site.timeout) == ("tenacity 3 × OpenAI SDK 2", 250)


def test_timeout_jitter_and_budget(app, upstream):
    @retry(stop=stop_after_attempt(2), wait=tenacity.wait_fixed(1))
    def careless():
        requests.get(upstream.url)

    @retry(stop=stop_after_attempt(2), wait=tenacity.wait_random_exponential())
    def careful():
        requests.get(upstream.url, timeout=(3, 70))

    app.install()
    served(careless)
    stormwatch.limit(target=upstream.target)
    served(careful)
    found = by_function(app, lambda site: (site.timeout, site.layers[0].jitter, site.budget))
    assert found == {"careless": (UNBOUNDED, False, False), "careful": (70, True, True)}


def by_function(app, describe):
    return {site.where.rpartition(".")[2]: describe(site) for site in reported(app)}


@pytest.mark.parametrize("mode", ["enforce", "dry-run"])
def test_a_limit_is_a_budget_only_for_the_retries_that_it_refuses(app, upstream, mode):
    @retry(stop=stop_after_attempt(2))
    def with_tenacity():
        requests.get(upstream.url)

    app.install(mode=mode)
    stormwatch.limit()
    served(with_tenacity)
    served(APPS["loop_over_statuses"].make(upstream.url))
    assert by_function(app, lambda site: site.budget) == {"with_tenacity": mode == "enforce", "fetch": False}


def test_retries_that_a_switch_would_take_for_new_calls(app, upstream):
    @retry(stop=stop_after_attempt(2))
    def new_id():
        body = {"id": str(uuid.uuid4())}
        requests.post(upstream.url, json=body)

    def same_id():
        body = {"id": str(uuid.uuid4())}
        for _ in range(2):
            if requests.post(upstream.url, json=body, headers={"x-time": str(time.time())}).ok:
                break

    @retry(stop=stop_after_attempt(2), wait=tenacity.wait_fixed(60))
    def patient():
        requests.get(upstream.url)

    app.install()
    for call in (new_id, same_id, patient):
        served(call)
    assert by_function(app, lambda site: site.layers[0].obstacle) == {
        "new_id": SwitchObstacle.CHANGING_REQUEST,
        "same_id": None,
        "patient": SwitchObstacle.LONG_WAITS,
    }


def test_a_server_with_no_tracing_reports_the_names_that_its_callers_use(app, upstream):
    asgi, wsgi = fastapi.FastAPI(), flask.Flask("app")

    @asgi.get("/")
    async def in_asgi():
        return requests.get(upstream.url).text

    @wsgi.get("/")
    def in_wsgi():
        return requests.get(upstream.url).text

    async def ask():
        await httpx.ASGITransport(asgi).handle_async_request(httpx.Request("GET", "http://chat.internal:8000/"))

    app.install()
    served(ask)
    for host in ("chat", "10.0.0.7:81"):
        wsgi.test_client().get(base_url=f"http://{host}")
    assert by_function(app, lambda site: site.hosts) == {
        "in_asgi": ("chat.internal:8000",),
        "in_wsgi": ("chat:80", "10.0.0.7:81"),
    }


def test_a_rare_call_site_is_read_at_once_and_a_busy_one_rarely(app, upstream, monkeypatch):
    client, readings, read = httpx.Client(verify=False), [], call_sites.read_call_site
    monkeypatch.setattr(call_sites, "read_call_site", lambda *arguments: readings.append(1) or read(*arguments))

    def fetch():
        client.get(upstream.url).raise_for_status()

    def busy():
        for _ in range(300):
            fetch()

    @retry(stop=stop_after_attempt(7))
    def rare():
        fetch()

    app.install()
    state = random.getstate()
    served(busy)
    assert len(readings) < 40
    served(rare)
    assert random.getstate() == state
    assert sorted(map(in_words, reported(app))) == ["", "tenacity 7"]


def test_no_code_of_the_app_is_run(app, upstream):
    ask, ran = sdk(upstream.url), []

    class Settings:
        @property
        def tries(self):
            return ran.append("tries") or 2

    @retry(stop=stop_after_attempt(2), wait=ran.append, retry=tenacity.retry_if_exception(ran.append))
    def answer(settings):
        for _ in range(settings.tries):
            try:
                return ask()
            except openai.RateLimitError:
                pass
        return None

    app.install()
    served(answer, Settings())
    assert (worst(app).precision, ran) == (Precision.AT_LEAST, ["tries"])


def test_the_readers_are_not_loaded_at_start_and_load_no_library(sink, upstream):
    code = f"""
        import sys, urllib3, stormwatch
        stormwatch.install(hub="{sink.url}", service="chat")
        assert not {{"stormwatch.agent.layers.stack", "stormwatch.core.retry_layers"}} & set(sys.modules)
        before = set(sys.modules)
        urllib3.request("GET", "{upstream.url}")
        new = {{name.partition(".")[0] for name in set(sys.modules) - before}} - sys.stdlib_module_names
        print(new, "stormwatch.agent.layers.stack" in sys.modules)
    """
    assert run_python(code) == "{'stormwatch'} True\n"


def test_a_loop_that_cannot_be_read_is_kept_among_many_worse_call_sites(app, upstream):
    app.install()
    served(APPS["call_in_the_test_of_a_loop"].make(upstream.url))
    for attempts in range(2, 12):
        app.guard.on_ended.__self__._places.clear()  # Each of these stands for a new place in the code.
        served(retry(stop=stop_after_attempt(attempts))(lambda: requests.get(upstream.url)))
    assert list(map(in_words, sorted(reported(app), key=lambda site: site.severity))) == [
        "loop 1",
        *(f"tenacity {attempts}" for attempts in range(5, 12)),
    ]
