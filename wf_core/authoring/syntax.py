"""Reading the source of the user's functions, while the builder runs them."""

from __future__ import annotations

import ast
import builtins
import functools
import itertools
import linecache
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, Final

from wf_core.values import MISSING

Function = ast.FunctionDef | ast.AsyncFunctionDef

_SCOPES: Final = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS: Final = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def function_of(frame: FrameType) -> Function | None:
    """The syntax tree of the function that a stack frame runs.

    None for a lambda or a comprehension, and for code that has no source file.
    """
    code = frame.f_code
    lines = linecache.getlines(code.co_filename, frame.f_globals)
    return _functions_in("".join(lines)).get((code.co_name, code.co_firstlineno))


@functools.lru_cache(maxsize=16)
def _functions_in(source: str) -> dict[tuple[str, int], Function]:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # The file has changed since it was imported, or is a notebook's cell.
        return {}
    return {
        (node.name, min(part.lineno for part in (node, *node.decorator_list))): node
        for node in ast.walk(tree)
        if isinstance(node, Function)
    }


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and all that are inside them, but for the bodies of inner functions."""
    for node in nodes:
        yield node
        if not isinstance(node, _SCOPES):
            yield from own_nodes(ast.iter_child_nodes(node))


def end_of(node: ast.expr | ast.stmt) -> tuple[int, int]:
    return node.end_lineno or 0, node.end_col_offset or 0


def reached_by(frame: FrameType) -> tuple[int, int]:
    """The line and column up to which the frame has run: the end of its current expression."""
    _, line, _, column = _position(frame.f_code, frame.f_lasti)
    return line or frame.f_lineno, sys.maxsize if column is None else column


def _position(code: CodeType, offset: int) -> tuple[int | None, ...]:
    return next(itertools.islice(code.co_positions(), offset // 2, None))


def value_named(name: str, frame: FrameType) -> Any:
    for names in (frame.f_locals, frame.f_globals, vars(builtins)):
        if name in names:
            return names[name]
    return MISSING


def is_read_first(name: str, nodes: Iterable[ast.AST]) -> bool:
    """Whether this code reads the name before it assigns to it."""
    return _reads_first(name, nodes) is True


def _reads_first(name: str, nodes: Iterable[ast.AST]) -> bool | None:
    """Whether the code reads the name first, or assigns to it first.

    None if the code may do neither: an `if` may assign in only one of its branches.
    """
    for node in nodes:
        if isinstance(node, ast.If):
            branches = {_reads_first(name, [node.test, *body]) for body in (node.body, node.orelse)}
            if True in branches or branches == {False}:
                return True in branches
        elif (first := next(uses_of(name, [node]), None)) is not None:
            return isinstance(first.ctx, ast.Load)
    return None


def uses_of(name: str, nodes: Iterable[ast.AST]) -> Iterator[ast.Name]:
    """The reads and assignments of a name, in the order in which Python comes to them."""
    for node in nodes:
        if isinstance(node, ast.Name) and node.id == name:
            yield node
        elif isinstance(node, ast.AugAssign):
            read = ast.parse(ast.unparse(node.target)).body
            yield from (ast.copy_location(use, node) for use in uses_of(name, read))
            yield from uses_of(name, [node.value, node.target])
        elif not _has_own(name, node):
            children = list(ast.iter_child_nodes(node))
            first = getattr(node, "iter" if isinstance(node, ast.For) else "value", None)
            children.sort(key=lambda child: child is not first)
            yield from uses_of(name, children)


def _has_own(name: str, node: ast.AST) -> bool:
    """Whether it is an inner scope with a variable of its own by this name."""
    if isinstance(node, _COMPREHENSIONS):
        return any(uses_of(name, [loop.target for loop in node.generators]))
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        is_parameter = any(isinstance(a, ast.arg) and a.arg == name for a in ast.walk(node.args))
        inner = list(own_nodes(ast.iter_child_nodes(node)))
        is_assigned = any(
            isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Store) for n in inner
        )
        return is_parameter or is_assigned
    return False


def continuations(function: Function, statement: ast.stmt) -> list[list[ast.AST]]:
    """The code that may run after a statement: to the function's end, or round each loop."""
    following: list[ast.AST] = []
    rounds: list[list[ast.AST]] = []
    inner: ast.AST = statement
    while inner is not function:
        outer = _parents_in(function)[inner]
        for field in ("body", "orelse", "finalbody"):
            if inner in (body := getattr(outer, field, [])):
                following += body[body.index(inner) + 1 :]
        if isinstance(outer, ast.For | ast.While):
            start = outer.target if isinstance(outer, ast.For) else outer.test
            rounds.append([*following, start, *outer.body])
        inner = outer
    return [following, *rounds]


@functools.lru_cache(maxsize=64)
def _parents_in(function: Function) -> dict[ast.AST, ast.AST]:
    return {child: node for node in ast.walk(function) for child in ast.iter_child_nodes(node)}
