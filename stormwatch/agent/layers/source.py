"""Finds the statement that a frame is running, and works out simple values in it without running any of its code."""

import ast
import dis
import inspect
import linecache
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType
from typing import Any, NamedTuple

UNKNOWN: Any = object()
"""The value of an expression that cannot be worked out."""

_JUMPS_BACK = {number for name, number in dis.opmap.items() if "BACKWARD" in name and "NO_INTERRUPT" not in name}
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_MAX_PLACES = 1024


class BlockPosition(NamedTuple):
    """A statement's place in the block that holds it."""

    owner: ast.AST
    block: list[ast.stmt]
    place: int


class Location(NamedTuple):
    """Where a frame is in its function."""

    steps: tuple[BlockPosition, ...]  # The first is the running statement, and each later one holds the one before.
    call: ast.AST  # The call that is running or, if that is not known, its statement.

    @property
    def statement(self) -> ast.stmt:
        return self.steps[0].block[self.steps[0].place]


def has_loop(code: CodeType) -> bool:
    return not _JUMPS_BACK.isdisjoint(code.co_code[::2])


def may_raise(code: CodeType | None) -> bool:
    return bool(code and ("raise_for_status" in code.co_names or dis.opmap["RAISE_VARARGS"] in code.co_code[::2]))


def code_of(function: Any) -> CodeType | None:
    """The code of a plain function or a method, or None for anything else."""
    function = function.__func__ if type(function) in (MethodType, staticmethod, classmethod) else function
    return function.__code__ if type(function) is FunctionType else None


def locate(frame: FrameType) -> Location | None:
    """Returns None if the function's source is missing, or has changed since it was loaded."""
    return _locate(frame.f_code, frame.f_code.co_filename, frame.f_lasti)


@lru_cache(maxsize=_MAX_PLACES)
def _locate(code: CodeType, filename: str, offset: int) -> Location | None:
    line, end_line, column, end_column = next(islice(code.co_positions(), offset // 2, None))
    if line is None or (owner := _parse(code, filename)) is None:
        return None
    steps: list[BlockPosition] = []
    while step := _step_at(owner, (line, 10_000 if column is None else column)):
        steps.insert(0, step)
        owner = step.block[step.place]
    if not steps:
        return None
    calls = (each for each in nodes_in(owner) if isinstance(each, ast.Call))
    return Location(tuple(steps), next((each for each in calls if end_of(each) == (end_line, end_column)), owner))


def _step_at(owner: ast.AST, position: tuple[int, int]) -> BlockPosition | None:
    for holder, block in blocks_of(owner):
        for place, statement in enumerate(block):
            if start_of(statement) <= position and (position[0], 0) <= end_of(statement):
                following = block[place + 1 : place + 2]
                if not following or position < start_of(following[0]):
                    return BlockPosition(holder, block, place)
    return None


@lru_cache(maxsize=_MAX_PLACES)
def _parse(code: CodeType, filename: str) -> ast.AST | None:
    """Parse only the function's own lines, because a whole file can take long enough to stall an event loop."""
    lines, first, is_module = linecache.getlines(filename), code.co_firstlineno, code.co_name == "<module>"
    if not is_module:
        lines = lines[first - 1 : max(end or 0 for _, end, _, _ in code.co_positions())]
    if not lines:
        return None
    is_indented = not is_module and lines[0][0].isspace()
    before = "" if is_module else "\n" * (first - 1 - is_indented) + "if 1:\n" * is_indented
    try:  # Escapes are blanked out, because the parser would warn the app of any that is invalid.
        tree: Any = ast.parse(before + re.sub(r"\\[^\n]", "__", "".join(lines)))
    except SyntaxError:
        return None
    if is_module:
        return tree  # type: ignore[no-any-return]
    body = tree.body[0].body if is_indented and tree.body else tree.body
    return next((each for each in body if getattr(each, "name", None) == code.co_name), None)


def blocks_of(owner: ast.AST) -> Iterator[tuple[ast.AST, list[ast.stmt]]]:
    """Yield the blocks directly in a statement, each with the node that has it."""
    for holder in (owner, *getattr(owner, "handlers", ()), *getattr(owner, "cases", ())):
        for name in ("body", "orelse", "finalbody"):
            if block := getattr(holder, name, None):
                yield holder, block


def start_of(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset


def end_of(node: Any) -> tuple[int, int]:
    return node.end_lineno, node.end_col_offset


@lru_cache(maxsize=8 * _MAX_PLACES)
def nodes_in(root: ast.AST) -> tuple[ast.AST, ...]:
    """A node and all beneath it, but for the bodies of the functions and classes that it defines."""
    nodes = [root]
    for node in nodes:
        if not isinstance(node, _SCOPES):
            nodes += ast.iter_child_nodes(node)
    return tuple(nodes)


def names_in(roots: Iterable[ast.AST], context: type = ast.expr_context) -> set[str]:
    """The variables in some code. With `ast.Store`, those that it assigns to, or to a part of."""
    names = set()
    for node in (each for root in roots for each in nodes_in(root)):
        if isinstance(getattr(node, "ctx", None), context):
            while isinstance(node, ast.Attribute | ast.Subscript):
                node = node.value
            if isinstance(node, ast.Name):
                names.add(node.id)
    return names


def called_name(call: ast.AST) -> str:
    """The last part of the name that is called: `sleep` for `time.sleep(1)`."""
    function = call.func if isinstance(call, ast.Call) else None
    return str(getattr(function, "attr", None) or getattr(function, "id", ""))


def value_of(node: ast.AST | None, frame: FrameType) -> Any:
    """The value of a constant, a variable, a stored attribute, or a sum of those. No property or method is called."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return _variable(name, frame)
        case ast.Tuple(parts) | ast.List(parts) if not any(isinstance(each, ast.Starred) for each in parts):
            return tuple(value_of(each, frame) for each in parts)
        case ast.Attribute(owner, name):
            return _attribute(value_of(owner, frame), name)
        case ast.Subscript(owner, ast.Constant(key)) if type(mapping := value_of(owner, frame)) is dict:
            return mapping.get(key, UNKNOWN)
        case ast.BinOp(left, ast.Add() | ast.Sub() as operator, right):
            first, second = number_in(left, frame), number_in(right, frame)
            if first is not None and second is not None:
                return first + second if isinstance(operator, ast.Add) else first - second
    return UNKNOWN


def number_in(node: ast.AST | None, frame: FrameType) -> float | None:
    value = value_of(node, frame)
    return value if type(value) in (int, float) else None


def _variable(name: str, frame: FrameType) -> Any:
    code = frame.f_code
    if name not in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
        return frame.f_globals.get(name, frame.f_builtins.get(name, UNKNOWN))
    # Before Python 3.13, reading `f_locals` would change the dictionary that the function has had from `locals()`.
    return frame.f_locals.get(name, UNKNOWN) if {"locals", "vars"}.isdisjoint(code.co_names) else UNKNOWN


def _attribute(owner: Any, name: str) -> Any:
    found = UNKNOWN if owner is UNKNOWN else inspect.getattr_static(owner, name, UNKNOWN)
    if (
        type(found) is MemberDescriptorType or type(found).__name__ == "_tuplegetter"
    ):  # A slot, or a named tuple's field.
        return found.__get__(owner)
    return found
