"""Celery, LangGraph and LiteLLM: what is read at a call that succeeds must be what an outage produces."""

import json
import textwrap
import uuid
from collections import Counter
from typing import TypedDict

import celery
import celery.app.trace
import openai
import pytest
import requests
from celery.worker.request import Request

from stormwatch.core.retry_layers import FaultKind, Precision, read_layers
from tests.risks.apps import async_sdk, sdk
from tests.risks.test_reading import attempts_in_outage, in_words, worst
from tests.support.app import run_python, served
from tests.support.litellm_proxy import offline


def automatic(queue, url):
    @queue.task(autoretry_for=[OSError], retry_kwargs={"max_retries": 4}, shared=False)
    def fetch():
        requests.get(url).raise_for_status()

    return fetch


def by_hand(queue, url):
    ask = sdk(url)

    @queue.task(bind=True, shared=False)
    def summarise(self):
        try:
            ask()
        except openai.APIError as error:
            raise self.retry(exc=error, countdown=1) from error

    return summarise


def never(queue, url):
    @queue.task(max_retries=9, shared=False)
    def fetch():
        requests.get(url).raise_for_status()

    return fetch


@pytest.mark.parametrize(
    ("make", "layers"), [(automatic, "Celery 5"), (by_hand, "Celery 4 × OpenAI SDK 3"), (never, "")]
)
def test_celery(app, upstream, make, layers):
    app.install()
    queue = celery.Celery(broker="memory://", backend="cache+memory://", set_as_current=False)
    queue.conf.task_default_queue = name = uuid.uuid4().hex
    messages, task = queue.connection().SimpleQueue(name), queue.tasks[make(queue, upstream.url).name]
    task.__trace__ = celery.app.trace.build_tracer(task.name, task, app=queue)

    def work():
        task.delay()
        while messages.qsize():
            Request(messages.get_nowait(), app=queue, task=task).execute()

    work()
    site = worst(app)
    assert in_words(site) == layers
    assert attempts_in_outage(upstream, work, 503) == site.under(FaultKind.SERVER_ERROR)


class State(TypedDict):
    answer: str


@pytest.mark.parametrize(
    ("is_async", "retry_on", "layers"),
    [
        (False, {}, "LangGraph RetryPolicy 4 × OpenAI SDK 3"),
        (True, {}, "LangGraph RetryPolicy 4 × OpenAI SDK 2"),
        (False, {"retry_on": [KeyError]}, "LangGraph RetryPolicy 1 × OpenAI SDK 3"),
    ],
)
def test_langgraph(app, upstream, monkeypatch, is_async, retry_on, layers):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    from langgraph.graph import START, StateGraph
    from langgraph.types import RetryPolicy

    ask = (async_sdk if is_async else sdk)(upstream.url)

    def think(state):
        return {"answer": ask().id}

    async def think_async(state):
        return {"answer": (await ask()).id}

    policy = RetryPolicy(max_attempts=4, initial_interval=0, jitter=False, **retry_on)
    builder = StateGraph(State).add_node("think", think_async if is_async else think, retry_policy=policy)
    graph = builder.add_edge(START, "think").compile()

    def call():
        return (graph.ainvoke if is_async else graph.invoke)({"answer": ""})

    app.install()
    served(call)
    site = worst(app)
    assert in_words(site) == layers
    assert attempts_in_outage(upstream, call, 503) == site.under(FaultKind.SERVER_ERROR)


def test_a_graph_that_may_send_a_caught_failure_round_again_is_unknown(app, upstream, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    from langgraph.graph import END, START, StateGraph

    ask = sdk(upstream.url)

    def think(state):
        try:
            return {"answer": ask().id}
        except openai.APIError:
            return {"answer": ""}

    builder = StateGraph(State).add_node("think", think).add_edge(START, "think")
    graph = builder.add_conditional_edges("think", lambda state: END if state["answer"] else "think").compile()
    app.install()
    served(graph.invoke, {"answer": ""})
    site = worst(app)
    assert (in_words(site), site.precision) == ("LangGraph edge 1 × OpenAI SDK 3", Precision.AT_LEAST)


LITELLM_APP = """
    import asyncio, os, sys, litellm, openai, stormwatch.agent.install, tenacity

    sys.modules["stormwatch.agent.install"].EXIT_TIMEOUT = 30  # A busy machine must not pass for a hub that hangs.

    stormwatch.install(service="llm")
    litellm.suppress_debug_info = True
    where = {"api_base": os.environ["PROVIDER"], "api_key": "dummy"}
    deployments = [{"model_name": "routed", "litellm_params": {"model": "openai/routed", **where}}]
    router = litellm.Router(deployments, num_retries=3, disable_cooldowns=True)

    unavailable = tenacity.retry_if_exception_type(litellm.ServiceUnavailableError)

    @tenacity.retry(stop=tenacity.stop_after_attempt(2), retry=unavailable, reraise=True)
    async def stacked(messages):
        await litellm.acompletion("openai/stacked", messages, num_retries=1, **where)

    async def plain(messages):
        litellm.completion("anthropic/plain", messages, num_retries=2, **where)

    async def routed(messages):
        await router.acompletion("routed", messages)

    async def main():
        for prompt in ("calm", "outage"):
            for call in (stacked, plain, routed):
                try:
                    await call([{"role": "user", "content": prompt}])
                except openai.APIError:
                    pass
            stormwatch.uninstall()

    asyncio.run(main())
"""


@pytest.mark.slower
def test_litellm(sink, upstream, tmp_path):
    upstream.script = lambda request: 503 if b"outage" in request.body else 200
    (path := tmp_path / "llm.py").write_text(textwrap.dedent(LITELLM_APP))
    waits = {"INITIAL_RETRY_DELAY": "0.01", "MAX_RETRY_DELAY": "0.02", "JITTER": "0.01"}
    env = offline() | waits | {"LITELLM_MODE": "PRODUCTION", "STORMWATCH_HUB": sink.url, "PROVIDER": upstream.url}
    run_python(f"import runpy; runpy.run_path({str(path)!r})", **env)
    reported = read_layers(json.loads([each.layers for each in sink.deliveries if each.layers][-1]))
    read = {edge.model: site.under(FaultKind.SERVER_ERROR) for edge, (site,) in reported.items()}
    received = Counter(each.json["model"] for each in upstream.received if each.status == 503)
    assert read == received == {"stacked": 6, "plain": 3, "routed": 4}
