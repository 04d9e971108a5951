"""The callback's hooks in the order a proxy runs them, for what is hard to provoke in the real one."""

import asyncio
import sys
from types import ModuleType

import httpx
import pytest

import stormwatch
from stormwatch.agent.integrations.routing import RoutedRequest
from stormwatch.agent.litellm import _LiteLLMHooks
from tests.support.app import expected_fault

DEPLOYMENT = {"model_info": {"id": "1"}, "litellm_params": {"model": "maker/big"}}
COOLDOWNS = "litellm.router_utils.cooldown_cache"


def serve(hooks, upstream):
    """One request with three tries, each of which fetches a token first. Returns the attempts that it made."""

    async def attempt(client, number):
        [chosen] = await hooks.async_filter_deployments("chat", [DEPLOYMENT])
        await hooks.async_pre_call_deployment_hook(chosen | chosen["litellm_params"], None)
        await client.post(upstream.url + "/token")
        hooks.log_pre_api_call("big", [], {})
        await client.post(upstream.url + "/rerank", json={"try": number})
        await hooks.async_post_call_failure_deployment_hook({}, LookupError(), None)

    async def request():
        await hooks.async_pre_call_hook(None, None, {}, "rerank")
        async with httpx.AsyncClient(verify=False) as client:
            for number in range(3):
                try:
                    await attempt(client, number)
                except LookupError:
                    continue

    upstream.received.clear()
    upstream.script = lambda request: 200 if request.path == "/token" else 503
    asyncio.run(request())
    return len(upstream.received) // 2


def test_only_the_providers_request_is_an_attempt_on_the_model(app, upstream):
    app.install()
    hooks = _LiteLLMHooks()
    assert serve(hooks, upstream) == 3
    app.sink.switch("no-retries", model="big")
    assert serve(hooks, upstream) == 1
    counts = app.counts(model="big")
    assert (counts["attempts"], counts["calls"], counts["refused_retries"]) == (4, 2, 2)
    assert (app.sink.total(model="")["calls"], app.sink.total()["inbound"]) == (4, 2)


def test_dry_run_counts_what_it_would_refuse(app, upstream):
    app.install(mode="dry-run").sink.switch("no-retries")
    assert serve(_LiteLLMHooks(), upstream) == 3
    assert app.counts()["would_refuse"] == 2


def test_it_does_nothing_after_uninstall_and_says_so_in_mode_observe(app, upstream, monkeypatch, caplog):
    app.install().sink.switch("no-retries")
    hooks = _LiteLLMHooks()
    stormwatch.uninstall()
    assert serve(hooks, upstream) == 3
    monkeypatch.setenv("STORMWATCH_HUB", app.sink.url)
    monkeypatch.setenv("STORMWATCH_MODE", "observe")
    assert serve(_LiteLLMHooks(), upstream) == 3
    assert "does nothing in mode observe" in caplog.text


@pytest.mark.parametrize("name", ["allow", "choose", "adjust_context", "_adjust_attempt"])
def test_a_fault_lets_the_attempts_through(app, upstream, monkeypatch, name):
    app.install().sink.switch("no-retries")
    monkeypatch.setattr(RoutedRequest, name, lambda *args: 1 / 0)
    with expected_fault():
        assert serve(_LiteLLMHooks(), upstream) == 3


def test_a_changed_cooldown_cache_is_reported(app, monkeypatch):
    module = ModuleType(COOLDOWNS)
    module.CooldownCache = type("CooldownCache", (), {"add_deployment_to_cooldown": lambda self, event: None})
    monkeypatch.setitem(sys.modules, COOLDOWNS, module)
    app.install()
    _LiteLLMHooks()
    app.sink.polled_by(unguarded="litellm")
