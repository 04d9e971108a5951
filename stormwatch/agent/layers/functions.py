"""Follows a failure through a function that no reader knows, such as one of the app's own, by reading its source."""

import ast
import builtins
import re
from types import CodeType, FrameType

from stormwatch.agent.layers import tenacity
from stormwatch.agent.layers.loops import LOOPS, loop_policy
from stormwatch.agent.layers.reading import Exit, Flow, LayerSettings, StackReading, catches, errors_of, function_name
from stormwatch.agent.layers.retry_libraries import celery_policy, running_celery_task
from stormwatch.agent.layers.source import (
    UNKNOWN,
    BlockPosition,
    Location,
    blocks_of,
    called_name,
    code_of,
    has_loop,
    locate,
    may_raise,
    names_in,
    nodes_in,
    number_in,
    start_of,
    value_of,
)
from stormwatch.core.retry_layers import HAND_WRITTEN, FaultKind

_SWALLOWS = "(?i)ignor|suppress|swallow|catch|silen|retr|attempt"  # A context manager of such a name may hide an error.
_COLLECTORS = frozenset({"gather", "wait", "as_completed"})
_DEADLINES = ("timeout", "fail_after", "move_on_after")
# A handler that calls one of these may be putting its job back on a queue.
_REQUEUES = frozenset(
    {"put", "put_nowait", "appendleft", "requeue", "nack", "basic_nack", "retry", "apply_async", "delay"}
)
_NOT_A_WORK_QUEUE = "(?i)dead|dlq|error|result"
# Each of these gives a new value every time that it is called.
_CHANGING_VALUES = frozenset(
    {"uuid1", "uuid4", "uuid7", "token_hex", "token_urlsafe", "time", "time_ns", "now", "utcnow"}
)
_NOT_COMPARED = ("headers", "extra_headers", "timeout")  # The guard ignores ids and times in these arguments.
_JUMPS = {ast.Return: Flow.RETURN, ast.Break: Flow.BREAK, ast.Continue: Flow.CONTINUE}


def read_function(frame: FrameType, reading: StackReading) -> None:
    code = frame.f_code
    returns = any(Flow.NEXT in exits for exits in reading.exits.values())
    is_innermost, reading.has_read_function = not reading.has_read_function, True
    if code.co_name.startswith("<") and code.co_name != "<module>":  # A lambda or a comprehension.
        reading.show_response_to(code)
        return
    may_change_request = is_innermost and not _CHANGING_VALUES.isdisjoint(code.co_names)
    if not (returns or code.co_exceptiontable or may_change_request) and _COLLECTORS.isdisjoint(code.co_names):
        return  # It only passes errors on.
    if location := locate(frame):
        _Function(frame, location, reading).read(may_change_request=may_change_request)
    elif has_loop(code) or code.co_name in code.co_names:
        reading.unreadable(HAND_WRITTEN, function_name(frame))
    elif returns or code.co_exceptiontable:
        reading.may_raise(Exception, [fault for fault, exits in reading.exits.items() if exits])


class _Function:
    """One running function. The failure is followed from the running statement, out through the blocks around it."""

    def __init__(self, frame: FrameType, location: Location, reading: StackReading) -> None:
        self._frame, self._location, self._reading = frame, location, reading
        self._caught: dict[FaultKind, set[Exit]] = {fault: set() for fault in FaultKind}  # By the handlers here.
        self._fault = FaultKind.SERVER_ERROR  # The one that is being followed.
        self._repeats: dict[FaultKind, ast.Call] = {}  # A call by which the function tries again without a loop.
        self._in_attempt = False  # Whether the next loop is tenacity's, which has been read already.
        self._branches = 0  # How many `if` blocks and loops lie between the failure and the statement being followed.

    def read(self, *, may_change_request: bool) -> None:
        exits = self._reading.exits
        if _returns_errors(self._location.call):
            for fault in FaultKind:
                exits[fault] |= {Flow.NEXT} if exits[fault] else set()
        if _repeats_its_test(self._location):
            policy = LayerSettings(HAND_WRITTEN, None, function_name(self._frame))
            if any(Flow.NEXT in each for each in exits.values()):
                self._reading.retry(policy, lambda error: False, on_return=True)
        for self._fault in FaultKind:
            self._carry_on(exits[self._fault], [self._location.statement])
        for nth, step in enumerate(self._location.steps):
            for self._fault in FaultKind:
                self._carry_on(exits[self._fault], step.block[step.place + 1 :])
            if may_change_request and _changes_request(self._location.call, self._location.steps[: nth + 1]):
                self._reading.changes_request = True
            self._leave(step)
        self._add_repeats()
        if any(Flow.NEXT in each or Flow.RETURN in each for each in exits.values()):
            self._reading.noted_in |= _attributes_set_after(self._location)
        for fault in FaultKind:
            exits[fault] = {Flow.NEXT if isinstance(each, Flow) else each for each in exits[fault]}

    def _carry_on(self, exits: set[Exit], statements: list[ast.stmt]) -> None:
        if Flow.NEXT in exits:
            exits.remove(Flow.NEXT)
            exits |= self._exits_of(statements)

    def _leave(self, step: BlockPosition) -> None:
        owner = step.owner
        if step.block is not getattr(owner, "body", None):
            return
        if isinstance(owner, ast.Try | ast.TryStar):
            for self._fault in FaultKind:
                self._carry_on(self._reading.exits[self._fault], owner.orelse)
                handlers = [
                    (value_of(each.type, self._frame) if each.type else BaseException, each.body)
                    for each in owner.handlers
                ]
                self._handle(handlers)
        elif isinstance(owner, ast.With | ast.AsyncWith):
            for item in reversed(owner.items):
                self._leave_context(item.context_expr)
        elif isinstance(owner, LOOPS):
            self._leave_loop(owner)

    def _handle(self, handlers: list[tuple[object, list[ast.stmt]]]) -> None:
        exits = self._reading.exits[self._fault]
        errors = [each for each in exits if not isinstance(each, Flow)]
        exits.difference_update(errors)
        for error in errors:
            for handled, body in handlers:
                if (answer := catches(handled, error)) is not False:
                    self._caught[self._fault].add(error)
                    exits |= self._exits_of(body, error)
                if answer:
                    break
            else:
                exits.add(error)

    def _leave_context(self, manager: ast.expr) -> None:
        name, arguments = called_name(manager), getattr(manager, "args", [])
        if re.search(_SWALLOWS, name):
            handled = tuple(value_of(each, self._frame) for each in arguments) if name == "suppress" else UNKNOWN
            for self._fault in FaultKind:
                self._handle([(handled, [])])
        elif name in _DEADLINES and arguments:
            if seconds := number_in(arguments[0], self._frame):
                self._reading.deadline(seconds)
            self._reading.may_raise(TimeoutError, [FaultKind.TIMEOUT])
        elif isinstance(manager, ast.Name) and self._is_loop_variable(manager.id):
            if tenacity.is_attempt(attempt := value_of(manager, self._frame)):
                tenacity.read_attempt(attempt, self._reading)
                self._in_attempt = True
            else:  # It may swallow the error so that its loop tries again, as tenacity's does.
                self._reading.unreadable(HAND_WRITTEN, function_name(self._frame))

    def _is_loop_variable(self, name: str) -> bool:
        loops = [each.owner for each in self._location.steps if isinstance(each.owner, ast.For | ast.AsyncFor)]
        return name in names_in(each.target for each in loops)

    def _leave_loop(self, loop: ast.For | ast.AsyncFor | ast.While) -> None:
        exits = self._reading.exits
        again = [fault for fault in FaultKind if exits[fault] & {Flow.NEXT, Flow.CONTINUE}]
        policies: dict[bool, LayerSettings | None] = {}
        for fault in () if self._in_attempt else again:
            if (caught := bool(self._caught[fault])) not in policies:
                policies[caught] = loop_policy(loop, self._location, self._frame, self._reading.noted_in, caught=caught)
        self._in_attempt = False
        if policy := policies.get(True) or policies.get(False):
            policy.attempts = {fault: policy.limit or 1 for fault in again if policies[bool(self._caught[fault])]}
            self._reading.add(policy)
        for self._fault in FaultKind:
            own = exits[self._fault]
            has_broken = Flow.BREAK in own
            own -= {Flow.NEXT, Flow.CONTINUE, Flow.BREAK}
            own |= self._exits_of(loop.orelse) if self._fault in again else set()
            own |= {Flow.NEXT} if has_broken else set()

    def _add_repeats(self) -> None:
        if not self._repeats:
            return
        policy, where = LayerSettings(HAND_WRITTEN, None), function_name(self._frame)
        call = next(iter(self._repeats.values()))
        if called_name(call) == "retry" and (task := running_celery_task()):
            given = {each.arg: value_of(each.value, self._frame) for each in call.keywords}
            retries = given.get("max_retries", UNKNOWN if None in given else None)
            policy = (
                celery_policy(task, retries, where)
                if type(retries) in (int, type(None))
                else LayerSettings("Celery", None)
            )
            policy.jitter = None if given.get("countdown") is UNKNOWN else False
        policy.where, policy.attempts = where, dict.fromkeys(self._repeats, policy.limit or 1)
        self._reading.add(policy)

    def _exits_of(self, block: list[ast.stmt], handling: Exit | None = None) -> set[Exit]:
        """The ways in which a block may end after a failure. `handling` is the error that its handler has caught."""
        exits: set[Exit] = set()
        for statement in block:
            exits |= (own := self._exits_of_statement(statement, handling)) - {Flow.NEXT}
            if Flow.NEXT not in own:
                return exits
        return exits | {Flow.NEXT}

    def _exits_of_statement(self, statement: ast.stmt, handling: Exit | None) -> set[Exit]:
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            return {Flow.NEXT}
        if isinstance(statement, ast.If) and _is_for_other_statuses(statement.test):
            return self._exits_of(statement.orelse, handling)
        if blocks := [block for _, block in blocks_of(statement)]:
            is_branch = isinstance(statement, (ast.If, ast.Match, *LOOPS))
            self._branches += is_branch
            exits = {each for block in blocks for each in self._exits_of(block, handling)}
            self._branches -= is_branch
            always_runs = isinstance(statement, ast.With | ast.AsyncWith | ast.Try) or (
                isinstance(statement, ast.If) and statement.orelse
            )
            if isinstance(statement, LOOPS):
                exits -= {Flow.BREAK, Flow.CONTINUE}
            return exits if always_runs else exits | {Flow.NEXT}
        calls = [each for each in nodes_in(statement) if isinstance(each, ast.Call) and each is not self._location.call]
        for call in filter(lambda each: self._tries_again(each, handling), calls):
            self._repeats[self._fault] = call
            if called_name(call) == "retry" and running_celery_task():
                return errors_of("celery.exceptions", "Retry")
        if isinstance(statement, ast.Raise):
            return self._raised_by(statement, handling)
        has_response = not self._caught[self._fault]
        if has_response and any(called_name(each) == "raise_for_status" for each in calls):
            return {self._reading.status_error}
        exits = {_JUMPS.get(type(statement), Flow.NEXT)}
        if any(map(self._is_helper, calls)) or isinstance(statement, ast.Assert):
            exits.add(Exception)
        if has_response and any(called_name(each) in ("json", "loads") for each in calls):
            exits |= {ValueError, KeyError}  # The body of an error is not what the app expects.
        return exits

    def _tries_again(self, call: ast.Call, handling: Exit | None) -> bool:
        """Whether a call after a failure is to this same function or to the one that failed, or requeues the job."""
        name, failed = called_name(call), self._location.call
        if start_of(call) < start_of(failed):
            return False
        receiver = getattr(getattr(call.func, "value", None), "id", None)
        if name == self._frame.f_code.co_name and (isinstance(call.func, ast.Name) or receiver in ("self", "cls")):
            return True
        if name == "retry" and running_celery_task():
            return True
        if not (self._caught[self._fault] or self._branches):  # It would be called after a success too.
            return False
        if (helper := self._helper_code(call)) and self._calls_back(helper):
            return True
        if handling is None:
            return ast.dump(call) == ast.dump(failed)
        if (name in _REQUEUES or name == "append") and not re.search(_NOT_A_WORK_QUEUE, ast.unparse(call.func)):
            # Only what the function is working on counts, so that a queue or list of errors is not taken for a retry.
            return bool(names_in(call.args) & names_in([failed])) and (name != "append" or self._is_drained(receiver))
        return isinstance(failed, ast.Call) and ast.dump(call.func) == ast.dump(failed.func)

    def _helper_code(self, call: ast.AST) -> CodeType | None:
        """The code that a call runs, if it is in the same package as this function or in no installed package."""
        code = code_of(value_of(call.func, self._frame)) if isinstance(call, ast.Call) else None
        is_installed = code and re.search(r"[/\\]lib[/\\]python|-packages[/\\]", code.co_filename, re.IGNORECASE)
        return None if code and is_installed and code.co_filename != self._frame.f_code.co_filename else code

    def _calls_back(self, helper: CodeType) -> bool:
        """Whether a helper calls this function, or the function of the app's that has just failed."""
        failed = self._helper_code(self._location.call)
        return any(each and each.co_name in helper.co_names for each in (self._frame.f_code, failed))

    def _is_helper(self, call: ast.Call) -> bool:
        """Whether a call may be to a function of the app's that checks a result, and raises an error of its own."""
        if isinstance(call.func, ast.Name):
            return not hasattr(builtins, call.func.id) and call.func.id != "sleep"
        receiver = getattr(getattr(call.func, "value", None), "id", "")
        return receiver in ("self", "cls") or may_raise(self._helper_code(call))

    def _is_drained(self, name: str | None) -> bool:
        loops = [each.owner for each in self._location.steps if isinstance(each.owner, LOOPS)]
        return name in names_in(each.test if isinstance(each, ast.While) else each.iter for each in loops)

    def _raised_by(self, statement: ast.Raise, handling: Exit | None) -> set[Exit]:
        made = statement.exc.func if isinstance(statement.exc, ast.Call) else statement.exc
        code = self._frame.f_code
        is_local = isinstance(made, ast.Name) and made.id in (*code.co_varnames, *code.co_cellvars)
        if made is None or (is_local and made is statement.exc):
            return {handling} if handling else set(self._caught[self._fault]) or {Exception}
        kind = value_of(made, self._frame)
        return {kind if issubclass(type(kind), type) and issubclass(kind, BaseException) else Exception}


def _returns_errors(call: ast.AST) -> bool:
    """Whether a call waits for tasks or futures, and gives their errors back as results."""
    keywords = [each.arg for each in getattr(call, "keywords", ())]
    return called_name(call) in _COLLECTORS - {"gather"} or "return_exceptions" in keywords


def _repeats_its_test(location: Location) -> bool:
    """Whether the call is in a test such as `while not send():`, or `any(send() for _ in tries)`.

    A plain `while fetch():` stops at a failure.
    """
    match location.call:
        case ast.Call(ast.Name("any"), [ast.GeneratorExp(test, [turns])]):
            return names_in([turns.target]).isdisjoint(names_in([test]))
    loop = location.statement
    return isinstance(loop, ast.While) and not isinstance(
        loop.test, ast.NamedExpr | ast.Call | ast.Await | ast.Constant
    )


def _is_for_other_statuses(test: ast.expr) -> bool:
    """Whether a test is like `response.status_code == 401`, which no failure of the target passes."""
    match test:
        case ast.Compare(ast.Attribute(attr="status" | "status_code"), [ast.Eq() | ast.In()], [given]):
            statuses = [getattr(each, "value", None) for each in getattr(given, "elts", [given])]
            return all(type(each) is int and each < 500 and each != 429 for each in statuses)
    return False


def _changes_request(call: ast.AST, steps: tuple[BlockPosition, ...]) -> bool:
    """Whether a call is given a new id or time, which is made in the call itself or earlier in these blocks."""
    changing: set[str] = set()

    def is_changing(node: ast.AST) -> bool:
        return any(called_name(each) in _CHANGING_VALUES for each in nodes_in(node)) or bool(
            changing & names_in([node])
        )

    for statement in (each for step in reversed(steps) for each in step.block[: step.place]):
        if isinstance(statement, ast.Assign) and is_changing(statement.value):
            changing |= names_in([statement], ast.Store) - {"self"}
    keywords = [each.value for each in getattr(call, "keywords", ()) if each.arg not in _NOT_COMPARED]
    return any(map(is_changing, (*getattr(call, "args", ()), *keywords)))


def _attributes_set_after(location: Location) -> set[str]:
    """The attributes that a function sets once its call has ended, such as `done` in `self.done = True`."""
    nodes = (node for statement in location.steps[-1].block for node in nodes_in(statement))
    stored = (each for each in nodes if isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store))
    return {each.attr for each in stored if start_of(each) >= start_of(location.statement)}
