"""Finds the running functions that are waiting for a request, in its own thread or task and in those that started it.

Only the app's own functions are listed, and those of libraries that are named for retrying. Any other library's loop
may be a server's, which runs the app's code for one user and then for the next.
"""

import gc
import re
import sys
import threading
import time
from collections.abc import Hashable, Iterator
from enum import Enum
from functools import lru_cache, partial
from itertools import chain
from math import inf
from types import AsyncGeneratorType, CodeType, CoroutineType, FrameType, GeneratorType
from typing import Any, NamedTuple
from weakref import ref

from stormwatch.core.bounded import BoundedDict
from stormwatch.guard.runtime.failure_cache import LoopHistory, current_task
from stormwatch.guard.runtime.thread_frames import top_frame_of

REMEMBER_FOR = 60.0
"""A failure makes the guard look at call stacks for this many seconds."""

STARTED_BY = "_stormwatch_started_by"  # This attribute of a thread, or of a pool's work item, holds its `ThreadStart`.

_MAX_KEYS = 512
_MAX_TASKS = 32
_STANDARD_LIBRARY = (threading.__file__.removesuffix("threading.py"), "<frozen ")
_RETRIES = r"(?i)retry|retries|backoff|^tenacity\.|^litellm\.utils\.wrapper"
# A frame of one of these modules marks where an inbound request or a job begins, even if the app's own loop runs it.
_SERVERS = (
    r"(socketserver|http\.server|wsgiref|werkzeug|flask|quart|django\.core\.handlers|bottle|falcon|sanic|litestar"
    r"|fastapi\.(routing|applications)|starlette\.(routing|applications)|aiohttp\.web_\w+|tornado\.web|grpc\._server"
    r"|gunicorn|uvicorn|hypercorn|waitress|celery\.app\.trace|rq|awslambdaric)\."
)
# These functions are at the bottom of the work that a thread was given.
_THREAD_ENTRIES = {("threading", "_bootstrap_inner"), ("concurrent.futures.thread", "run")}
_ANYIO_WORKERS = {
    ("anyio._backends._asyncio", name) for name in ("run", "_run_job")
}  # The name depends on the version.
_WAITS_FOR_WORK = r"threading\.join|concurrent\.futures\._base\.(result|exception|wait|as_completed)"
_SUSPENDED = {
    CoroutineType: ("cr_frame", "cr_await"),
    GeneratorType: ("gi_frame", "gi_yieldfrom"),
    AsyncGeneratorType: ("ag_frame", "ag_await"),
}


class FrameRole(Enum):
    """Whose code a frame runs."""

    APP = "app"
    RETRY_LIBRARY = "retry library"
    SERVER = "server"
    OTHER = "other"


class RunningFunction:
    """One call of a function. It is freed when the function returns, and with it all that the guard noted on it.

    A frame cannot be referred to weakly, its id is reused at once, and holding it would keep the app's data alive. So
    this object is kept in the frame's `f_trace`, which Python uses only while a debugger or a profiler is tracing.
    """

    __slots__ = ("__weakref__", "code", "is_retry_library", "latest", "loop", "notes", "repeated")

    def __init__(self, code: CodeType, *, is_retry_library: bool) -> None:
        self.code = code
        self.is_retry_library = is_retry_library
        self.notes: BoundedDict[Hashable, Any] = BoundedDict(_MAX_KEYS)
        self.latest: object = None  # The last failure that it waited for.
        self.repeated: Hashable = None  # The last request that it repeated with no other failure in between.
        self.loop: LoopHistory | None = None  # This is set once the function has repeated a request.

    def __del__(self) -> None:
        if self.loop:
            self.loop.has_returned = True

    def __call__(self, *event: object) -> None:
        """Ignore the events of a debugger that is attached later."""


class WaitingFunction(NamedTuple):
    """A running function that waits for the request."""

    function: ref[RunningFunction]
    # This is the call that the function has made, and any tasks in between. If two requests share any of these, the
    # function asked for both at once, and it was something further in that sent them one after the other.
    through: frozenset[ref[Any]]
    offset: int  # This is where it is in its bytecode.
    is_innermost: bool  # Whether it is the app's own, and all the code between it and the request is libraries'.
    asked_at: float = inf  # If the request is in another thread, this is when the function started that thread's work.


class CallStack(NamedTuple):
    """The running functions that wait for a request, innermost first."""

    functions: list[WaitingFunction]
    served: bool = False  # Whether a server runs them, for one inbound request or job.


class ThreadStart(NamedTuple):
    """Where a thread, or a piece of work for a pool of threads, was started."""

    thread_id: int
    functions: tuple[WaitingFunction, ...]  # These are known only if that thread had just waited for a failure.


_app_package = ""
_waited_for_failure: BoundedDict[int, float] = BoundedDict(1024)  # These are threads, each with when it last did.
_traced: dict[FrameType, RunningFunction] = {}  # These frames' `f_trace` belongs to a tracer.


def set_app_package(frame: FrameType) -> None:
    """Take the package of this frame's code for the app's own, even if it is installed among libraries."""
    global _app_package
    _app_package = str(frame.f_globals.get("__package__") or "").partition(".")[0]
    _role.cache_clear()


def thread_start() -> ThreadStart:
    """Describe the calling code, which is about to give work to another thread."""
    thread_id, now = threading.get_ident(), time.monotonic()
    if now - _waited_for_failure.get(thread_id, -inf) > REMEMBER_FOR:
        return ThreadStart(thread_id, ())
    waiting = (each._replace(is_innermost=False, asked_at=min(each.asked_at, now)) for each in call_stack().functions)
    return ThreadStart(thread_id, tuple(waiting))


def call_stack(*, for_outcome: bool = False) -> CallStack:
    """Find the functions that wait for the calling code.

    Args:
        for_outcome: The request has ended, so whoever started its thread has had time to begin waiting for it.
    """
    for traced in list(_traced):
        if gc.is_tracked(traced):  # CPython gives a frame to the garbage collector only when its function has returned.
            _traced.pop(traced, None)
    found: list[WaitingFunction] = []
    called: FrameType | None = None
    links: list[object] = []
    met_app = False
    for step in _outward(sys._getframe(1), current_task(), for_outcome):
        if isinstance(step, ThreadStart):
            return CallStack([*found, *step.functions])
        if not isinstance(step, FrameType):
            links.append(step)
            continue
        role = _role(_module(step), step.f_code.co_name, step.f_code.co_filename)
        if role is FrameRole.SERVER:
            return CallStack(found, served=True)
        if role is not FrameRole.OTHER:
            through = frozenset(map(ref, [*links, _running(called)] if called else links))
            found.append(
                WaitingFunction(ref(_running(step)), through, step.f_lasti, role is FrameRole.APP and not met_app)
            )
        if role is FrameRole.APP:
            links, met_app = [], True
        called = step
    return CallStack(found)


def waiting_frames(frame: FrameType) -> Iterator[tuple[FrameType, FrameRole]]:
    """Yield this frame and all that wait for it, each with whose code it runs."""
    for step in _outward(frame, current_task(), for_outcome=True, remember=False):
        if isinstance(step, FrameType):
            yield step, _role(_module(step), step.f_code.co_name, step.f_code.co_filename)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


@lru_cache(maxsize=4096)
def _role(module: str, function: str, filename: str) -> FrameRole:
    name, package = f"{module}.{function}", module.partition(".")[0]
    if package == "stormwatch":
        return FrameRole.OTHER
    if re.match(_SERVERS, name):
        return FrameRole.SERVER
    installed = filename.startswith(_STANDARD_LIBRARY) or "site-packages" in filename or "dist-packages" in filename
    if package == _app_package or not installed:
        return FrameRole.APP
    return FrameRole.RETRY_LIBRARY if re.search(_RETRIES, name) else FrameRole.OTHER


def _running(frame: FrameType) -> RunningFunction:
    known = frame.f_trace if isinstance(frame.f_trace, RunningFunction) else _traced.get(frame)
    if known is None:
        code = frame.f_code
        role = _role(_module(frame), code.co_name, code.co_filename)
        known = RunningFunction(code, is_retry_library=role is FrameRole.RETRY_LIBRARY)
        if frame.f_trace is None and sys.gettrace() is None:
            frame.f_trace = known
        else:
            _traced[frame] = known
    return known


def _outward(frame: FrameType | None, task: Any, for_outcome: bool, remember: bool = True) -> Iterator[object]:
    """Yield a thread's frames from the inside out, with the tasks, futures and frames that wait for them."""
    top_of_task: object = getattr(task.get_coro(), "cr_frame", None) if task else None
    while frame is not None:
        yield frame
        place = (_module(frame), frame.f_code.co_name)
        if frame is top_of_task:
            yield from _awaiting(task)
            if (runner := frame.f_back) is None or not _module(runner).startswith("asyncio."):
                yield task.get_loop()  # A loop such as uvloop has no frames to show that it stands between the two.
        elif place in _ANYIO_WORKERS and (future := frame.f_locals.get("future")):
            yield from _awaiting(future)
            return
        elif place in _THREAD_ENTRIES:
            yield from _beyond_thread(frame.f_locals.get("self"), for_outcome, remember)
            return
        frame = frame.f_back


def _beyond_thread(work: Any, for_outcome: bool, remember: bool) -> Iterator[object]:
    start: ThreadStart | None = getattr(work, STARTED_BY, None)
    if start is None:
        return
    if not for_outcome:
        yield start
        return
    if (future := getattr(work, "future", None)) and _next_waiter([future]):
        beyond = _awaiting(future)
    elif frame := _waiting_for_work(start.thread_id):
        beyond = chain([work], _outward(frame, None, for_outcome, remember))
    else:
        return  # A loop that hands out jobs and does not wait for them cannot be retrying those that fail.
    if remember:
        _waited_for_failure.put(start.thread_id, time.monotonic())
    yield from beyond


def _waiting_for_work(thread_id: int) -> FrameType | None:
    """The frame in which another thread waits for a thread or a future to finish, if it is doing so."""
    frame = None if thread_id == threading.get_ident() else top_frame_of(thread_id)
    while frame is not None and _module(frame).startswith(("threading", "concurrent.futures")):
        if re.fullmatch(_WAITS_FOR_WORK, f"{_module(frame)}.{frame.f_code.co_name}"):
            return frame
        frame = frame.f_back
    return None


def _awaiting(future: Any) -> Iterator[object]:
    """Yield a task or future, then the frames of the task that awaits it, then that task, and so on."""
    waiters = [future]
    while len(waiters) < _MAX_TASKS:
        yield future
        if (future := _next_waiter(waiters)) is None:
            return
        waiters.append(future)
        if hasattr(future, "get_coro"):
            yield from reversed(list(_suspended_frames(future.get_coro())))


def _next_waiter(waiters: list[Any]) -> Any:
    """Find the task, future or task group that the last of these will wake. asyncio keeps that only in callbacks."""
    future = waiters[-1]
    if (asyncio := sys.modules.get("asyncio")) is None:
        return None
    if isinstance(future, asyncio.TaskGroup):
        return getattr(future, "_parent_task", None)
    callbacks = [each for each, _ in getattr(future, "_callbacks", None) or ()]
    for callback in callbacks or getattr(future, "_done_callbacks", []):
        cells = getattr(callback, "__closure__", None) or ()
        held = callback.args if isinstance(callback, partial) else gc.get_referents(*cells)
        for each in (getattr(callback, "__self__", None), *held):
            if isinstance(each, asyncio.Future | asyncio.TaskGroup) and each not in waiters:
                return each
    return None


def _suspended_frames(awaited: object) -> Iterator[FrameType]:
    """Yield the frames of a suspended coroutine, outermost first."""
    while awaited is not None:
        if names := _SUSPENDED.get(type(awaited)):
            if frame := getattr(awaited, names[0]):
                yield frame
            awaited = getattr(awaited, names[1])
        else:  # The step of an async generator has no attribute that leads to the generator.
            awaited = next((each for each in gc.get_referents(awaited) if type(each) in _SUSPENDED), None)
