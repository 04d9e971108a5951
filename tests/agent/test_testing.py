"""`stormwatch.testing`, as a user's suite would use it."""

import asyncio
import sys
import time

import anthropic
import backoff
import httpx
import pytest
import requests
import stamina
import tenacity
import urllib3

import stormwatch
from stormwatch.testing import at_most_attempts, no_waits, reset
from tests.support.app import SDK_ERRORS, SDKS, asker, retrying, run
from tests.support.retries import failing, sent
from tests.support.upstream import Reply

pytestmark = pytest.mark.usefixtures("app", "slept")


@pytest.fixture
def slept(monkeypatch):
    """The waits of a hand-written loop. They are all the time that passes."""
    waits = []
    monkeypatch.setattr("stormwatch.testing.monotonic", lambda: sum(waits))
    return waits


@pytest.mark.parametrize("failure", [429, "timeout"])
@pytest.mark.parametrize("sdk", SDKS)
def test_stacked_layers_fail_the_test_and_one_layer_passes_it(upstream, sdk, failure):
    stacked = retrying(asker(sdk, upstream))
    with (
        pytest.raises(AssertionError, match="at most 3 attempts, but 15 were made"),
        at_most_attempts(3, target=upstream.url, failure=failure),
    ):
        run(stacked)
    with at_most_attempts(3, failure=failure), pytest.raises(SDK_ERRORS):
        run(stormwatch.retry(target="provider")(stacked))
    assert not upstream.received


def test_it_shows_the_worst_case_and_leaves_budgets_and_breakers_as_they_were(upstream, get):
    call = stormwatch.retry(target="shop", attempts=40)(get)
    with pytest.raises(AssertionError, match="40 were made"), at_most_attempts(39):
        sent(upstream, call)
    assert call().status_code == 200


def test_a_block_that_never_meets_the_dependency_fails(upstream, get):
    with (
        pytest.raises(AssertionError, match=f"nothing was tested.*{upstream.target}"),
        at_most_attempts(3, target="db"),
    ):
        get()


def test_an_endless_loop_is_ended(get):
    with pytest.raises(AssertionError, match="went on past"), at_most_attempts(3):
        tenacity.retry(get)()


@pytest.mark.parametrize("caught", [Exception, BaseException])
@pytest.mark.parametrize(("wait", "most_seconds"), [(0.1, 3), (1, 6), (10, 40)])
def test_an_endless_loop_that_sleeps_is_ended_soon_after_the_limit(get, slept, wait, most_seconds, caught):
    def ask():
        while len(slept) < 100:
            try:
                return get()
            except caught:
                slept.append(wait)
        return None

    tracer = sys.gettrace()
    with pytest.raises(AssertionError, match="at most 3 attempts, but they went on past"), at_most_attempts(3):
        ask()
    assert sum(slept) <= most_seconds
    assert sys.gettrace() is tracer


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_an_endless_loop_in_a_task_group_is_ended(upstream, slept, caught):
    async def ask():
        async with httpx.AsyncClient() as client:
            while len(slept) < 100:
                try:
                    return (await client.get(upstream.url)).raise_for_status()
                except caught:
                    slept.append(1)
        return None

    async def main():
        async with asyncio.TaskGroup() as group:
            group.create_task(ask())

    with pytest.raises(AssertionError, match="went on past"), at_most_attempts(3):
        asyncio.run(main())
    assert sum(slept) <= 6


def test_the_apps_own_error_is_not_hidden(get):
    with pytest.raises(httpx.HTTPStatusError), at_most_attempts(3):
        get()


def test_no_layer_waits(upstream, monkeypatch):
    upstream.script = lambda request: Reply(503, headers={"retry-after": "19"})
    session = requests.Session()
    session.mount("http://", requests.adapters.HTTPAdapter(max_retries=urllib3.Retry(1)))
    loops = [
        stormwatch.retry(target="db", wait_initial=19),
        tenacity.retry(wait=tenacity.wait_fixed(19)),
        stamina.retry(on=TimeoutError, wait_initial=19, wait_max=19),
        backoff.on_exception(backoff.constant, TimeoutError, interval=19, jitter=None),
    ]
    started = time.monotonic()
    with no_waits():
        assert [loop(failing(TimeoutError()))() for loop in loops] == ["done"] * 4
        assert sent(upstream, session.get, upstream.url) == 2
        assert sent(upstream, asker("openai", upstream)) == 3
        with pytest.raises(anthropic.InternalServerError):
            asyncio.run(asker("anthropic-async", upstream)())
    assert time.monotonic() - started < 19
    slept = []
    tenacity.retry(wait=tenacity.wait_fixed(19), sleep=slept.append)(failing(TimeoutError()))()
    assert slept == [19]


def test_reset_closes_breakers(upstream, get):
    upstream.script = lambda request: 503
    call = stormwatch.retry(target="shop", attempts=1)(get)
    assert sent(upstream, call, calls=25) == 20
    reset()
    assert sent(upstream, call) == 1
