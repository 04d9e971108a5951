"""Reads the settings of retry libraries and frameworks. Functions that the app gave them are never called."""

import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from types import FrameType
from typing import Any

from stormwatch.agent.layers.clients import raise_as_sdk
from stormwatch.agent.layers.reading import Flow, LayerSettings, Maybe, StackReading, catches, errors_of, short_wait
from stormwatch.core.retry_layers import UNBOUNDED, FaultKind, SwitchObstacle

# LangGraph's default policy takes these for bugs, and does not retry them.
_BUGS = (ValueError, TypeError, ArithmeticError, ImportError, LookupError, NameError, RuntimeError, OSError)
_LITELLM_RETRIES = ("completion", "acompletion", "responses", "aresponses")


def backoff(frame: FrameType, reading: StackReading) -> None:
    known = frame.f_locals
    reading.loops.add(id(frame))
    limit, seconds, jitter = known["max_tries_value"], known["max_time_value"], known["jitter"]
    policy = LayerSettings("backoff", limit or UNBOUNDED, reading.caller, UNBOUNDED if seconds is None else seconds)
    policy.jitter = jitter is not None
    if longest := _backoff_wait(known["wait_gen"], known["wait_gen_kwargs"]):
        is_full = getattr(jitter, "__name__", "") == "full_jitter"
        policy.wait = (lambda nth: short_wait(0, longest(nth))) if is_full else longest
    if "exception" in known:
        certainly: Maybe = True if getattr(known["giveup"], "__module__", "") == "backoff._decorator" else None
        ending = None if known.get("raise_on_giveup", True) else Flow.NEXT
        handled = known["exception"]
        reading.retry(policy, lambda error: catches(handled, error) and certainly, gives_up_with=ending)
    else:
        reading.retry(policy, lambda error: False, on_return=None)


def _backoff_wait(generator: Any, options: dict[str, Any]) -> Callable[[int], float] | None:
    if not all(type(value) in (int, float, type(None)) for value in options.values()):
        return None
    base, factor, longest = options.get("base", 2), options.get("factor", 1), options.get("max_value") or UNBOUNDED
    waits: dict[str, Callable[[int], float]] = {
        "constant": lambda nth: options.get("interval", 1),
        "expo": lambda nth: min(factor * base ** (nth - 1), longest),
        "fibo": lambda nth: min(round(1.618**nth / 2.236), longest),
    }
    return waits.get(generator.__name__) if getattr(generator, "__module__", "") == "backoff._wait_gen" else None


def langgraph(frame: FrameType, reading: StackReading) -> None:
    """A node may have several policies, of which the first that matches an error applies."""
    known = frame.f_locals
    if seconds := getattr(known.get("resolved_timeout"), "run_timeout_secs", None):
        reading.deadline(seconds)
        reading.may_raise(Exception)
    if Flow.NEXT in reading.exits[FaultKind.CONNECTION] and _has_conditional_edge(known["task"]):
        # The node catches its errors, so the graph may send the call round again.
        reading.retry(LayerSettings("LangGraph edge", None, reading.caller), lambda error: False, on_return=True)
        reading.policies[-1].obstacle = SwitchObstacle.LIBRARY_LOOP
    given: Any = known["retry_policy"] or ()
    if not (policies := [given] if hasattr(given, "max_attempts") else given):
        return
    merged = LayerSettings("LangGraph RetryPolicy", where=reading.caller, jitter=all(each.jitter for each in policies))
    first = policies[0]
    merged.wait = lambda nth: min(first.initial_interval * first.backoff_factor ** (nth - 1), first.max_interval)
    for fault, exits in reading.exits.items():
        for error in (each for each in exits if not isinstance(each, Flow)):
            for policy in policies:
                if (answer := _langgraph_retries(policy.retry_on, error)) is not False:
                    merged.attempts[fault] = max(merged.attempts.get(fault, 1), policy.max_attempts)
                    merged.note_doubt(answer)
                if answer:
                    break
    reading.add(merged)


def _has_conditional_edge(task: Any) -> bool:
    return any(getattr(getattr(each, "func", None), "__name__", "") == "_route" for each in task.writers)


def _langgraph_retries(retry_on: Any, error: type[BaseException]) -> Maybe:
    if getattr(retry_on, "__name__", "") == "default_retry_on":
        return issubclass(error, ConnectionError) or error.__name__ == "HTTPError" or not issubclass(error, _BUGS)
    return catches(tuple(retry_on) if isinstance(retry_on, Sequence) else retry_on, error)


def celery_autoretry(frame: FrameType, reading: StackReading) -> None:
    known = frame.f_locals
    task, retried, excepted = known["task"], known["autoretry_for"], known.get("dont_autoretry_for", ())
    if task.request.called_directly:
        return
    policy = celery_policy(task, known["retry_kwargs"].get("max_retries"), reading.caller)
    policy.jitter = bool(known["retry_backoff"] and known["retry_jitter"])
    excepted = (excepted, *errors_of("celery.exceptions", "Retry", "Ignore"))
    reading.retry(policy, lambda error: False if catches(excepted, error) else catches(retried, error))


def celery_policy(task: Any, max_retries: int | None, where: str) -> LayerSettings:
    retries = task.max_retries if max_retries is None else max_retries
    return LayerSettings("Celery", UNBOUNDED if retries is None else retries + 1, where, declares=True)


def running_celery_task() -> Any:
    """The task that a worker is running in this thread, or None."""
    state = sys.modules.get("celery._state")
    return state.get_current_worker_task() if state else None


def litellm(frame: FrameType, reading: StackReading) -> None:
    """After the SDK beneath it has given up, LiteLLM makes `num_retries` more attempts with that SDK's retries off."""
    known = frame.f_locals
    options, retries = known["kwargs"], known["kwargs"].get("num_retries")
    raise_as_sdk("litellm.exceptions", reading)
    if retries is None or (not retries and frame.f_code.co_name == "wrapper"):
        retries = vars(sys.modules["litellm"]).get("num_retries")
    is_routed = any("model_group" in (options.get(name) or ()) for name in ("metadata", "litellm_metadata"))
    if is_routed:
        reading.deployment_retries = options.get("num_retries")
    elif known["original_function"].__name__ in _LITELLM_RETRIES and (
        "tenacity" in sys.modules or find_spec("tenacity")
    ):
        if options.get("retry_policy"):
            reading.unreadable("LiteLLM retry_policy")
        elif retries:
            reading.retry_all(LayerSettings("LiteLLM", retries + 1, wait=lambda nth: 0, jitter=False, adds=True))


def litellm_router(frame: FrameType, reading: StackReading) -> None:
    known = frame.f_locals
    if known["self"].retry_policy or known.get("model_group_retry_policy"):
        reading.unreadable("LiteLLM Router retry_policy")
        return
    retries = known["num_retries"]
    if known.get("request_num_retries") is None and type(reading.deployment_retries) is int:
        retries = reading.deployment_retries
    reading.retry_all(LayerSettings("LiteLLM Router", retries + 1, wait=lambda nth: 0, jitter=True))


def stormwatch_retry(frame: FrameType, reading: StackReading) -> None:
    """The decorator stops every layer inside it from retrying."""
    settings = frame.f_locals["run"]._settings
    reading.policies, reading.covers_outer_layers = [], True
    policy = LayerSettings("stormwatch.retry", settings.attempts, reading.caller, jitter=True, declares=True)
    policy.wait = lambda nth: settings.wait_initial
    reading.retry_all(policy)


def wait_for(frame: FrameType, reading: StackReading) -> None:
    if (seconds := frame.f_locals["timeout"]) is not None:
        reading.deadline(seconds)


def thread_join(frame: FrameType, reading: StackReading) -> None:
    """A thread's error stays in that thread, and whoever joins it carries on."""
    reading.exits = {fault: {Flow.NEXT} if exits else set() for fault, exits in reading.exits.items()}


def future_result(frame: FrameType, reading: StackReading) -> None:
    """A thread's work goes on after its caller has stopped waiting, so this is not a deadline."""
    if frame.f_locals["timeout"] is not None:
        reading.may_raise(TimeoutError)
