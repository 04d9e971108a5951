"""Tells whether a hand-written loop retries, and reads its limit if that is plain. Any other limit is unknown.

A loop retries if a failure changes its course: it would have stopped after a success. A loop over items, or one that
polls, takes its next turn either way.
"""

import ast
import re
from collections.abc import Iterable
from types import FrameType
from typing import Any

from stormwatch.agent.layers.reading import LayerSettings, Maybe, function_name
from stormwatch.agent.layers.source import (
    Location,
    called_name,
    end_of,
    names_in,
    nodes_in,
    number_in,
    start_of,
    value_of,
)
from stormwatch.core.retry_layers import HAND_WRITTEN, UNBOUNDED

LOOPS = (ast.For, ast.AsyncFor, ast.While)
_Loop = ast.For | ast.AsyncFor | ast.While
_ASSIGNMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.NamedExpr)
_NAMES_AN_ATTEMPT = r"(?i)attempt|tr(y|ies|ial)|timeout"
_STATUS_ATTRIBUTES = frozenset({"status", "status_code", "ok", "is_success", "is_error", "is_server_error"})
_WAYS_OUT = (ast.Raise, ast.Return, ast.Break)
# For each way to compare a counter with its limit, these are the attempts that it allows beyond the limit.
_GOES_ON: dict[type, int] = {ast.Lt: 0, ast.LtE: 1}
_GIVES_UP: dict[type, int] = {ast.GtE: 0, ast.Eq: 0, ast.Gt: 1}
_NOTES_AN_ITEM = frozenset({"append", "add", "extend"})
_TAKES_AN_ITEM = frozenset({"pop", "popleft", "remove"})


def loop_policy(
    loop: _Loop, location: Location, frame: FrameType, noted_in: set[str], *, caught: bool
) -> LayerSettings | None:
    """Read a loop that goes on after a failure, or return None if it is no retry loop.

    Args:
        noted_in: The attributes in which the functions that the loop calls note how the request ended.
        caught: The failure is an error that this function catches. Otherwise it is a result, such as a response.
    """
    shape = _LoopShape(loop, location, noted_in)
    if not shape.retries(caught=caught):
        return None
    limit = shape.limit(frame)
    if not (caught or shape.tests_status()) or (shape.varies_request() and not shape.numbers_attempts()):
        if not caught and isinstance(loop, ast.For) and shape.varies_request():
            return None
        limit = None  # It may be polling, paging, or trying one model after another.
    sleeps = [number_in(each.args[0], frame) for each in shape.calls if called_name(each) == "sleep" and each.args]
    shortest = None if None in sleeps else min((each or 0 for each in sleeps), default=0)
    wait = None if shortest is None else lambda nth: shortest
    return LayerSettings(HAND_WRITTEN, limit, function_name(frame), wait=wait, jitter=shape.jitter())


class _LoopShape:
    """A loop around a running call."""

    def __init__(self, loop: _Loop, location: Location, noted_in: set[str]) -> None:
        self._loop, self._call, self._steps, self._noted_in = loop, location.call, location.steps, noted_in
        self._nodes = [each for statement in loop.body for each in nodes_in(statement)]
        self._test = [loop.test] if isinstance(loop, ast.While) else []
        self.calls = [each for each in self._nodes if isinstance(each, ast.Call) and each is not self._call]
        self._handlers = [each for each in self._nodes if isinstance(each, ast.ExceptHandler)]
        in_handlers = {each for handler in self._handlers for each in nodes_in(handler)}
        began = start_of(location.statement)
        self._after = [each for each in self._nodes if isinstance(each, ast.stmt) and start_of(each) >= began]
        self._unless_caught = [each for each in self._after if each not in in_handlers]
        self._on_success = self._statements_skipped_by_error()
        self._outcome = self._outcome_names(location.statement)
        self._ifs = [each for each in self._nodes if isinstance(each, ast.If | ast.Match)]
        self._checks = [each for each in self._ifs if each in self._after and self._is_about_outcome(_test_of(each))]

    def retries(self, *, caught: bool) -> bool:
        if self._outcome & names_in(self._test) or any(map(self._reads_note, self._test)):
            return True
        inner = [each for each in self._nodes if isinstance(each, LOOPS)]
        ways_out = [
            each
            for each in self._unless_caught
            if isinstance(each, ast.Return) or (isinstance(each, ast.Break) and not _is_in(each, inner))
        ]
        if ways_out and any(
            isinstance(node, ast.Break | ast.Return | ast.Continue) for each in self._checks for node in nodes_in(each)
        ):
            return True
        unrelated = [each for each in self._ifs if each in self._after and each not in self._checks]
        return caught and (any(not _is_in(each, unrelated) for each in ways_out) or self._advances_only_on_success())

    def limit(self, frame: FrameType) -> float | None:
        loop = self._loop
        if isinstance(loop, ast.While):
            return self._counted_limit(loop, frame) or self._no_limit()
        turns: Any = loop.iter
        turns = turns.args[0] if called_name(turns) == "enumerate" else turns
        if called_name(turns) == "count":
            first = number_in(turns.args[0], frame) if turns.args else 0
            return (
                len(turns.args) < 2 and not turns.keywords and self._gives_up_after(first, frame)
            ) or self._no_limit()
        if called_name(turns) == "range":
            bounds = [value_of(each, frame) for each in turns.args]
            if not all(type(each) is int for each in bounds):
                return None
            numbers = range(*bounds)
            return min(len(numbers), (numbers.step == 1 and self._gives_up_after(numbers.start, frame)) or UNBOUNDED)
        return len(items) if type(items := value_of(turns, frame)) in (tuple, list, range) else None

    def varies_request(self) -> bool:
        """Whether the call is given the variable of a `for` loop, or something made from it."""
        if isinstance(self._loop, ast.While):
            return False
        return bool(self._derived_from(names_in([self._loop.target]), self._nodes) & names_in([self._call]))

    def numbers_attempts(self) -> bool:
        target = getattr(self._loop, "target", None)
        return target is not None and any(re.search(_NAMES_AN_ATTEMPT, name) for name in names_in([target]))

    def tests_status(self) -> bool:
        """Whether the loop looks at a response's status, and not at its content, as one that polls does."""
        tests = [each for test in (*self._test, *map(_test_of, self._checks)) for each in nodes_in(test)]
        return any(isinstance(each, ast.Attribute) and each.attr in _STATUS_ATTRIBUTES for each in tests) and not any(
            isinstance(each, ast.Constant) and isinstance(each.value, str) for each in tests
        )

    def jitter(self) -> Maybe:
        if any(
            re.search("(?i)rand|jitter|uniform", name)
            for name in (*names_in(self.calls), *map(called_name, self.calls))
        ):
            return True
        waits = [each for each in self.calls if re.search("(?i)sleep|wait|delay|backoff|pause", called_name(each))]
        return None if any(called_name(each) != "sleep" for each in waits) else False

    def _statements_skipped_by_error(self) -> list[ast.stmt]:
        skipped: list[ast.stmt] = []
        for owner, block, place in self._steps:
            if owner is self._loop:
                break
            skipped += block[place + 1 :]
            if isinstance(owner, ast.Try) and owner.handlers and block is owner.body:
                return skipped + owner.orelse
        return []

    def _outcome_names(self, statement: ast.stmt) -> set[str]:
        """The variables that show how the call ended: its result, a list of failures, and flags."""
        own = [
            each.optional_vars
            for step in self._steps
            for each in getattr(step.owner, "items", ())
            if each.optional_vars
        ]
        names = names_in([statement, *own], ast.Store) | {each.name for each in self._handlers if each.name}
        noting = [each for each in self.calls if called_name(each) in _NOTES_AN_ITEM and _is_in(each, self._handlers)]
        names = self._derived_from(names | names_in(each.func for each in noting), self._after)
        checks = [each for each in self._after if isinstance(each, ast.If) and names & names_in([each.test])]
        conditional = [node for each in (*self._on_success, *self._handlers, *checks) for node in nodes_in(each)]
        flags = [each for each in conditional if isinstance(each, ast.Assign) and isinstance(each.value, ast.Constant)]
        return names | names_in(flags, ast.Store)

    @staticmethod
    def _derived_from(names: set[str], nodes: Iterable[ast.AST]) -> set[str]:
        for each in sorted((each for each in nodes if isinstance(each, _ASSIGNMENTS)), key=start_of):
            if each.value and names & names_in([each.value]):
                names = names | names_in([each], ast.Store)
        return names

    def _is_about_outcome(self, test: ast.expr) -> bool:
        # A thread has no result, so any variable may show how it ended.
        joins_thread = called_name(self._call) == "join" and not getattr(self._call, "args", ())
        return (
            joins_thread
            or self._call in nodes_in(test)
            or self._reads_note(test)
            or bool(self._outcome & names_in([test]))
        )

    def _reads_note(self, test: ast.expr) -> bool:
        return any(isinstance(each, ast.Attribute) and each.attr in self._noted_in for each in nodes_in(test))

    def _advances_only_on_success(self) -> bool:
        """Whether a `while` loop stays at the same item after a failure."""
        if not self._test:
            return False
        before = [
            each for each in self._nodes if isinstance(each, _ASSIGNMENTS) and end_of(each) <= start_of(self._call)
        ]
        inputs = names_in([self._call, *self._test, *before], ast.Load) - names_in(before, ast.Store)
        calls = [node for each in self._on_success for node in nodes_in(each) if isinstance(node, ast.Call)]
        taken = [each.func for each in calls if called_name(each) in _TAKES_AN_ITEM]
        return bool(inputs & (names_in(self._on_success, ast.Store) | names_in(taken)) - {"self", *self._outcome})

    def _no_limit(self) -> float | None:
        """Unbounded, if nothing but the call's outcome can end the loop. A counter, a clock or a helper may end it."""
        changing = names_in(self._loop.body, ast.Store) | names_in([getattr(self._loop, "target", ast.Pass())])
        deciding = [each for each in self._ifs if any(isinstance(node, _WAYS_OUT) for node in nodes_in(each))]
        for test in (*self._test, *map(_test_of, deciding)):
            if self._call in nodes_in(test):
                continue
            asks = any(isinstance(each, ast.Call) and called_name(each) != "isinstance" for each in nodes_in(test))
            if asks or (names_in([test]) & changing) - self._outcome or self._counters() & names_in([test]):
                return None
        if self._advances_only_on_success():
            return None
        helpers = [
            each
            for each in self.calls
            if _is_in(each, self._handlers)
            and re.search("(?i)next|retr|check|raise|attempt|backoff", called_name(each))
        ]
        return None if helpers else UNBOUNDED

    def _counters(self) -> set[str]:
        return names_in((each for each in self._nodes if isinstance(each, ast.AugAssign)), ast.Store)

    def _gives_up_after(self, first: float | None, frame: FrameType) -> float | None:
        """Read a `for` loop that counts up from `first`, and whose handler has `if attempt >= LIMIT: raise`."""
        for test in self._giving_up_tests():
            match test:
                case ast.Compare(ast.Name(name), [operator], [bound]) if name == getattr(self._loop.target, "id", ""):  # type: ignore[union-attr]
                    extra, last = _GIVES_UP.get(type(operator)), number_in(bound, frame)
                    if extra is not None and first is not None and last is not None and last >= first:
                        return last - first + extra + 1
        return None

    def _giving_up_tests(self) -> list[ast.expr]:
        """The tests that can end the loop, and that every failure passes through."""
        handler = self._handlers[0].body if len(self._handlers) == 1 and not self._checks_result() else []
        tests = []
        for statement in handler:
            if any(isinstance(each, ast.Continue) for each in nodes_in(statement)):
                break
            if isinstance(statement, ast.If) and isinstance(statement.body[-1], _WAYS_OUT):
                tests.append(statement.test)
        return tests

    def _counted_limit(self, loop: ast.While, frame: FrameType) -> float | None:
        """Read a counter that starts at a constant, and that one `tries += 1` raises for every failure.

        It is tested as `while tries < LIMIT:`, or in the handler as `if tries >= LIMIT: raise`.
        """
        test = loop.test
        parts = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]
        for part in (*parts, *self._giving_up_tests()):
            match part:
                case ast.Compare(ast.Name(name), [operator], [bound]):
                    extra = (_GOES_ON if part in parts else _GIVES_UP).get(type(operator))
                    first, last, step = self._value_before(name), number_in(bound, frame), self._increment(name)
                    if extra is not None and first is not None and last is not None and step:
                        tests_first = part not in parts and start_of(part) < start_of(step)
                        return max(last - first + extra + tests_first, 1)
        return None

    def _value_before(self, name: str) -> int | None:
        _, block, place = next(each for each in self._steps if each.block[each.place] is self._loop)
        match [each for each in block[:place] if name in names_in([each], ast.Store)][-1:]:
            case [ast.Assign([ast.Name()], ast.Constant(int(value)))]:
                return value
        return None

    def _increment(self, name: str) -> ast.stmt | None:
        """The one statement that adds 1 to a variable, if every failure passes through it."""
        match [each for each in self._nodes if isinstance(each, _ASSIGNMENTS) and name in names_in([each], ast.Store)]:
            case [ast.AugAssign(ast.Name(), ast.Add(), ast.Constant(1)) as step]:
                skips = any(isinstance(each, ast.Continue) and start_of(each) < start_of(step) for each in self._nodes)
                in_only_handler = len(self._handlers) == 1 and step in self._handlers[0].body
                if not skips and (step in self._loop.body or (in_only_handler and not self._checks_result())):
                    return step
        return None

    def _checks_result(self) -> bool:
        """Whether the loop may also go round again without an error."""
        return any(not _is_in(each, self._handlers) for each in self._checks)


def _test_of(branch: ast.If | ast.Match) -> ast.expr:
    return branch.test if isinstance(branch, ast.If) else branch.subject


def _is_in(node: ast.AST, holders: Iterable[ast.AST]) -> bool:
    return any(node in nodes_in(each) for each in holders)
