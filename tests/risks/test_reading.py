"""What is read at a call that succeeds must be what a server then receives when it fails."""

import asyncio
import json
import random
import threading
from contextlib import suppress

import botocore.endpoint
import httpx
import openai
import pytest
import requests
import tenacity
from tenacity import retry, stop_after_attempt

import stormwatch
from stormwatch.agent.layers import call_sites, recorder
from stormwatch.core.retry_layers import UNBOUNDED, FaultKind, Precision, read_layers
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
    return frame.f_code.co_name == "select" or frame.f_back.f_code.co_name == "result"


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
    if name in ("attempt_sent_to_a_thread", "attempt_in_a_pool"):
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
    found = {
        site.where.rpartition(".")[2]: (site.timeout, site.layers[0].jitter, site.budget) for site in reported(app)
    }
    assert found == {"careless": (UNBOUNDED, False, False), "careful": (70, True, True)}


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
