"""Follows an imagined failure outward from a request, and notes each layer that would retry it.

Layers multiply only if the outer one retries what the inner one gives up with. So each kind of fault is followed by
itself, as the classes of error that it has become so far.
"""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum
from types import CodeType, FrameType

from stormwatch.agent.layers.source import may_raise
from stormwatch.core.keys import clean_name
from stormwatch.core.retry_layers import (
    MAX_LAYERS,
    NOT_SEEN_BY_LIMITS,
    UNBOUNDED,
    CallSite,
    FaultKind,
    Layer,
    Precision,
    SwitchObstacle,
    limit_of,
)
from stormwatch.guard.decision.decide import REFUSE_FOR

STATUS_FAULTS = (FaultKind.SERVER_ERROR, FaultKind.RATE_LIMIT)
_STEPS = 64  # Attempts within a time limit are counted one by one up to here, and then estimated.
# An error that is known only as one of these may be of any subclass.
_OPEN_CLASSES = ("Exception", "ClientError")


class Flow(Enum):
    """How code carries on after a failure, other than by raising an error."""

    NEXT = "next"  # With the next statement. Between functions this means that the failure was returned.
    RETURN = "return"
    BREAK = "break"
    CONTINUE = "continue"


Exit = Flow | type[BaseException]
Maybe = bool | None
"""An answer that is None if it cannot be known without running the app's code."""


@dataclass(slots=True)
class LayerSettings:
    """A layer's settings."""

    library: str
    limit: float | None = UNBOUNDED  # The most attempts, or None if that cannot be read.
    where: str = ""
    seconds: float = UNBOUNDED
    stops_before_wait: bool = False  # Whether it gives up rather than begin a wait that would pass its time limit.
    wait: Callable[[int], float] | None = None  # How briefly it may wait after the nth attempt.
    jitter: Maybe = None
    adds: bool = False
    obstacle: SwitchObstacle | None = None
    declares: bool = False  # Whether it tells the guard of each retry, so that the guard need not recognise one.
    budget: bool = False
    precision: Precision = Precision.EXACT
    attempts: dict[FaultKind, float] = field(default_factory=dict)  # A fault that it does not retry is left out.

    def note_doubt(self, retries: Maybe) -> None:
        if retries is None:
            self.precision = Precision.AT_MOST


class StackReading:
    """What has been learnt of one call site so far. Frames are read from the inside out."""

    def __init__(self) -> None:
        self.exits: dict[FaultKind, set[Exit]] = {fault: {Exception, Flow.NEXT} for fault in FaultKind}
        self.policies: list[LayerSettings] = []
        self.timeout: float | None = None
        self.covers_outer_layers = False  # Whether `stormwatch.retry` is in use, whose budget they draw on too.
        self.changes_request = False  # Whether the code so far puts a new id or time in the request each time it runs.
        self.has_read_function = False  # Only the innermost function is known to give its arguments to the request.
        self.noted_in: set[str] = set()  # The attributes in which the functions so far note how the request ended.
        self.status_error: Exit = Exception  # What `raise_for_status` raises.
        self.caller = ""  # The app's function that was read last.
        self.deployment_retries: object = None  # What LiteLLM's deployment asks of the router around it.
        self.loops: set[int] = set()  # The ids of tenacity's objects, and of backoff's frames, that have been read.
        self.clients: set[str] = set()  # The client libraries that have been read. Each has several frames.

    def client(self, *, timeout: float | None, on_timeout: Iterable[Exit], on_connection: Iterable[Exit]) -> None:
        """Begin with an HTTP client, which returns a failed status and raises for the other faults."""
        self.timeout = UNBOUNDED if timeout is None else timeout
        self.exits = {fault: {Flow.NEXT} for fault in STATUS_FAULTS}
        self.exits |= {FaultKind.TIMEOUT: set(on_timeout), FaultKind.CONNECTION: set(on_connection)}
        if timeout is None:
            self.exits[FaultKind.TIMEOUT].clear()

    def add(self, policy: LayerSettings) -> None:
        if not policy.declares:
            if self.changes_request:
                policy.obstacle = SwitchObstacle.CHANGING_REQUEST
            elif policy.wait and policy.wait(1) + policy.wait(2) >= REFUSE_FOR:  # Half of its retries go out, or more.
                policy.obstacle = SwitchObstacle.LONG_WAITS
        policy.budget |= self.covers_outer_layers and is_seen_by_limits(policy)
        self.policies.append(policy)

    def show_response_to(self, code: CodeType | None) -> None:
        """Note that a hook or a lambda gets the response. Only the names that its code uses are known."""
        if code and may_raise(code):
            error = self.status_error if "raise_for_status" in (code.co_name, *code.co_names) else Exception
            for fault in STATUS_FAULTS:
                self.exits[fault] |= {error} if Flow.NEXT in self.exits[fault] else set()

    def retry_all(self, policy: LayerSettings) -> None:
        self.retry(policy, lambda error: True, on_return=True)

    def retry(
        self,
        policy: LayerSettings,
        on_error: Callable[[type[BaseException]], Maybe],
        *,
        on_return: Maybe = False,
        gives_up_with: Exit | None = None,
    ) -> None:
        """Add a layer, given which errors it retries and whether it retries a failure that is returned."""
        answers_of_faults = []
        for fault, exits in self.exits.items():
            answers = {each: on_return if isinstance(each, Flow) else on_error(each) for each in exits}
            answers_of_faults.append(answer := any_of(answers.values()))
            if answer is not False:
                policy.attempts[fault] = policy.limit or 1
                if gives_up_with:
                    self.exits[fault] = {each for each in exits if not answers[each]} | {gives_up_with}
        policy.note_doubt(any_of(answers_of_faults))
        self.add(policy)

    def unreadable(self, library: str, where: str = "") -> None:
        self.retry_all(LayerSettings(library, None, where))

    def may_raise(self, error: type[BaseException], faults: Iterable[FaultKind] = FaultKind) -> None:
        for fault in faults:
            self.exits[fault].add(error)

    def deadline(self, seconds: float) -> None:
        """Note that all the work so far is cancelled after this long."""
        self.timeout = min(self.timeout or UNBOUNDED, seconds)
        for policy in self.policies:
            if seconds < policy.seconds:
                policy.seconds, policy.stops_before_wait = seconds, True
        retried = {fault for policy in self.policies for fault, attempts in policy.attempts.items() if attempts > 1}
        self.may_raise(TimeoutError, {FaultKind.TIMEOUT, *retried})

    def call_site(self, where: str) -> CallSite:
        # This is how long one attempt of the next layer takes. Any fault but a timeout may come at once.
        durations = dict.fromkeys(FaultKind, 0.0)
        if self.timeout is not None and self.timeout < UNBOUNDED:
            durations[FaultKind.TIMEOUT] = self.timeout
        layers = [_layer(policy, durations) for policy in self.policies]
        if len(layers) > MAX_LAYERS:
            layers[MAX_LAYERS - 1] = layers[MAX_LAYERS - 1]._replace(precision=Precision.AT_LEAST)
        retrying = [each for each in self.policies if each.attempts and each.limit != 1]
        budget = bool(retrying) and all(each.budget for each in retrying)
        return CallSite(tuple(reversed(layers[:MAX_LAYERS])), where, self.timeout, budget)


def is_seen_by_limits(policy: LayerSettings) -> bool:
    """Whether a layer's retries draw on stormwatch's budget."""
    return not policy.obstacle and policy.library not in NOT_SEEN_BY_LIMITS


def _layer(policy: LayerSettings, durations: dict[FaultKind, float]) -> Layer:
    """Apply a policy's time limit, and update `durations` for the layer around it."""
    configured = [limit_of(policy.attempts.get(fault, 1)) for fault in FaultKind]
    attempts = []
    for fault, limit in zip(FaultKind, configured, strict=True):
        made, durations[fault] = _within_time(policy, limit, durations[fault])
        attempts.append(made)
    precision, seconds = policy.precision, None
    if policy.seconds < UNBOUNDED and (max(attempts) < max(configured) or max(attempts) == UNBOUNDED):
        precision, seconds = Precision.ABOUT, round(policy.seconds, 1)
    if policy.attempts and (policy.limit is None or (seconds and policy.wait is None)):
        precision, attempts = Precision.AT_LEAST, [1] * len(FaultKind)
    return Layer(
        policy.library, tuple(attempts), policy.where, precision, policy.jitter, seconds, policy.adds, policy.obstacle
    )


def _within_time(policy: LayerSettings, limit: float, duration: float) -> tuple[float, float]:
    """The attempts that a layer makes if each takes this long, and the time that it takes in all."""
    made, elapsed, step = 1, duration, 0.0
    while made < min(limit, _STEPS):
        wait = policy.wait(made) if policy.wait else 0
        if elapsed + wait * policy.stops_before_wait >= policy.seconds:
            return made, elapsed
        made, elapsed, step = made + 1, elapsed + wait + duration, wait + duration
    if made >= limit or elapsed >= policy.seconds:
        return made, elapsed
    more = min(limit - made, (policy.seconds - elapsed) / step if step else UNBOUNDED)
    return limit_of(made + more), min(elapsed + more * step, policy.seconds) if step else elapsed


def short_wait(low: float, high: float) -> float:
    """The wait to assume for a random one. One that can be zero is rarely so several times in a row."""
    return low or high / 4


def any_of(answers: Iterable[Maybe]) -> Maybe:
    given = set(answers)
    return True if True in given else None if None in given else False


def negated(answer: Maybe) -> Maybe:
    return None if answer is None else not answer


def catches(handled: object, error: type[BaseException]) -> Maybe:
    """Whether `except handled` would catch an error of this class."""
    if type(handled) in (tuple, list):
        return any_of(catches(each, error) for each in handled)  # type: ignore[attr-defined]
    if not issubclass(type(handled), type):
        return None
    if handled in error.__mro__:
        return True
    return None if error.__name__ in _OPEN_CLASSES and error in handled.__mro__ else False  # type: ignore[attr-defined]


def errors_of(module: str, *names: str) -> set[Exit]:
    """Those of a loaded module's errors that this version of it has. If it has none, the error may be any."""
    known = vars(sys.modules[module]) if module in sys.modules else {}
    return {known[name] for name in names if name in known} or {Exception}


def function_name(frame: FrameType) -> str:
    module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_qualname.replace(".<locals>", "")
    if module == "__main__":
        module = frame.f_code.co_filename.replace("\\", "/").rpartition("/")[2].removesuffix(".py")
    return clean_name(module if function == "<module>" else f"{module}.{function}")
