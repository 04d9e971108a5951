"""Reads tenacity's strategies for stopping, waiting and retrying. stamina is built on tenacity."""

from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from stormwatch.agent.layers.reading import (
    Exit,
    Flow,
    LayerSettings,
    Maybe,
    StackReading,
    any_of,
    catches,
    errors_of,
    negated,
    short_wait,
)
from stormwatch.core.retry_layers import UNBOUNDED, Precision

_Wait = Callable[[int], float]


def tenacity(frame: FrameType, reading: StackReading) -> None:
    read_retrying(frame.f_locals["self"], reading, sees_results=True)


def stamina(frame: FrameType, reading: StackReading) -> None:
    read_attempt(frame.f_locals["attempt"], reading)


def is_attempt(value: object) -> bool:
    """Whether this is the `attempt` of `for attempt in Retrying(): with attempt:`, or stamina's like of it."""
    return (type(value).__module__, type(value).__name__) in (
        ("tenacity", "AttemptManager"),
        ("stamina._core", "Attempt"),
    )


def read_attempt(attempt: Any, reading: StackReading) -> None:
    read_retrying(getattr(attempt, "_t_attempt", attempt).retry_state.retry_object, reading, sees_results=False)


def read_retrying(retrying: Any, reading: StackReading, *, sees_results: bool) -> None:
    reading.loops.add(id(retrying))
    if not getattr(retrying, "enabled", True):
        return
    policy = LayerSettings("tenacity", where=reading.caller)
    if reading.caller.startswith("langchain_core.runnables.retry."):
        policy.library, policy.where = "LangChain with_retry", ""
    _limit(retrying.stop, policy)
    if type(of_stamina := getattr(retrying.wait, "__self__", None)).__module__ == "stamina._core":
        first, base, longest = of_stamina._wait_initial, of_stamina._wait_exp_base, of_stamina._wait_max  # type: ignore[union-attr]
        spread = of_stamina._wait_jitter  # type: ignore[union-attr]
        policy.library, policy.jitter = "stamina", spread > 0
        policy.wait = lambda nth: min(first * base ** (nth - 1) + short_wait(0, spread), longest)
    else:
        policy.wait, policy.jitter = _wait(retrying.wait)
    ending: Exit | None = None
    if retrying.retry_error_callback:
        ending = Flow.NEXT
    elif not retrying.reraise:
        (ending,) = errors_of("tenacity", "RetryError")
    on_return = _retries(retrying.retry, None) if sees_results else False
    reading.retry(policy, partial(_retries, retrying.retry), on_return=on_return, gives_up_with=ending)


def _kind(strategy: object) -> str:
    """The name of one of tenacity's own strategies. It is empty for the app's, even a subclass."""
    return type(strategy).__name__ if type(strategy).__module__.startswith("tenacity") else ""


def _limit(stop: Any, policy: LayerSettings) -> None:
    stops = [stop]
    for each in stops:
        if _kind(each) == "stop_any":
            stops += each.stops
    readable = True
    for each in stops:
        kind = _kind(each)
        if kind == "stop_after_attempt":
            policy.limit = min(policy.limit or UNBOUNDED, max(each.max_attempt_number, 1))
        elif kind in ("stop_after_delay", "stop_before_delay") and each.max_delay < policy.seconds:
            policy.seconds, policy.stops_before_wait = each.max_delay, kind == "stop_before_delay"
        elif kind in ("", "stop_all"):
            readable = False
    if not readable and policy.limit == policy.seconds == UNBOUNDED:
        policy.limit = None
    elif not readable:
        policy.precision = Precision.AT_MOST


def _wait(wait: Any) -> tuple[_Wait | None, Maybe]:
    """How briefly a strategy may wait, and whether it has jitter."""
    kind = _kind(wait)
    if kind in ("wait_combine", "wait_chain"):
        waits, jitters = zip(*map(_wait, wait.wait_funcs if kind == "wait_combine" else wait.strategies), strict=True)
        if None in waits:
            return None, any_of(jitters)
        if kind == "wait_combine":
            return lambda nth: sum(each(nth) for each in waits), any_of(jitters)
        return lambda nth: waits[min(nth, len(waits)) - 1](nth), any_of(jitters)

    def exponential(nth: int) -> float:
        first = vars(wait).get("multiplier", vars(wait).get("initial"))
        return float(max(vars(wait).get("min", 0), min(first * wait.exp_base ** (nth - 1), wait.max)))

    known: dict[str, tuple[_Wait, bool]] = {
        "wait_none": (lambda nth: 0, False),
        "wait_fixed": (lambda nth: wait.wait_fixed, False),
        "wait_incrementing": (lambda nth: max(min(wait.start + wait.increment * (nth - 1), wait.max), 0), False),
        "wait_exponential": (exponential, False),
        "wait_random": (lambda nth: short_wait(wait.wait_random_min, wait.wait_random_max), True),
        "wait_random_exponential": (lambda nth: short_wait(wait.min, exponential(nth)), True),
        "wait_exponential_jitter": (exponential, True),
    }
    return known.get(kind, (None, None))


def _retries(retry: Any, error: type[BaseException] | None) -> Maybe:
    """Whether a strategy retries an error of this class. With None, whether it retries a failure that is returned."""
    kind = _kind(retry)
    if error is not None and error.__name__ == "TryAgain":
        return True
    if kind == "retry_any":
        return any_of(_retries(each, error) for each in retry.retries)
    if kind == "retry_all":
        return negated(any_of(negated(_retries(each, error)) for each in retry.retries))
    if kind in ("_retry_always", "_retry_never"):
        return kind == "_retry_always"
    if kind.endswith("_result"):
        return None if error is None else False
    if error is None:
        return None if not kind else kind in ("retry_unless_exception_type", "retry_if_not_exception_message")
    if kind == "retry_if_exception_type":
        return catches(retry.exception_types, error)
    if kind in ("retry_if_not_exception_type", "retry_unless_exception_type"):
        return negated(catches(retry.exception_types, error))
    return None
