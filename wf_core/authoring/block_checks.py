"""Refuses Python that would mean something else inside a `when`, a `foreach` or a `repeat` block.

Python runs such a block exactly once, however often the workflow will. So it may not be left early,
and what it does to Python's variables may not be read later, or by its own next round.
"""

from __future__ import annotations

import ast
import inspect
import time
from collections.abc import Iterable, Iterator
from types import FrameType, SimpleNamespace
from typing import Any, Final

from wf_core.authoring import syntax
from wf_core.authoring.placeholders import Block, Bundle, Value, mistake
from wf_core.authoring.python_checks import evaluate, gives_placeholder
from wf_core.values import MISSING
from wf_core.values.annotations import is_record
from wf_core.values.notes import SCALARS

# A variable's parts, by the keys that lead to each.
Contents = dict[tuple[Any, ...], Any]

_MAX_DEPTH: Final = 4
_LEAVING: Final = {
    "when": "Put the rest under `with flow.otherwise():`, and flow.assign() the result in both.",
    "foreach": "Put the rest of the item under flow.when(), and keep() its result.",
    "repeat": "Call the cycle's exit_when().",
}
_VARIABLE: Final = "Make it a flow.variable() before the block, and flow.assign() to it inside."


class BlockChecks:
    """Checks the Python in and around one `with` block of the builder."""

    def __init__(
        self, frame: FrameType, function: syntax.Function, node: ast.With, kind: str
    ) -> None:
        self._frame, self._function, self._node, self._kind = frame, function, node, kind
        self._refuse_leaving()
        self._assigned_attributes = [
            n
            for n in syntax.own_nodes(node.body)
            if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)
        ]
        names = {n.id for n in syntax.own_nodes(node.body) if isinstance(n, ast.Name)}
        self._before = {
            name: self._contents_of(name)
            for name in sorted({*frame.f_locals, *names})
            if syntax.value_named(name, frame) is not MISSING
        }

    def _contents_of(self, name: str) -> Contents:
        """The members of a value that a block might change.

        Of any other object than data, only the attributes that the block assigns to count.
        """
        contents = dict(_contents(syntax.value_named(name, self._frame)))
        if not isinstance(contents[()], Value | Bundle):
            for node in self._assigned_attributes:
                if ast.unparse(node.value) == name:
                    contents[(node.attr,)] = evaluate(node, self._frame)
        return contents

    def _refuse_leaving(self) -> None:
        for node in self._run_once(self._node.body, in_python_loop=False):
            if isinstance(node, ast.Return) and self._is_harmless(node):
                continue
            if isinstance(node, ast.Raise):
                cause = "`raise` would stop the build. Raise the error in a @node function."
            elif isinstance(node, ast.Expr):
                cause = "sleep() would pause only the build. Write flow.wait(seconds)."
            else:
                word = type(node).__name__.lower()
                cause = (
                    f"`{word}` would skip the code after it in every case. {_LEAVING[self._kind]}"
                )
            raise mistake(
                f"Python runs a {self._kind} block once, so {cause}", self._frame, node.lineno
            )

    def _run_once(self, body: Iterable[ast.stmt], *, in_python_loop: bool) -> Iterator[ast.stmt]:
        """The statements that leave the block, or sleep in it."""
        for node in body:
            match node:
                case ast.Return():
                    yield node
                case ast.Break() | ast.Continue() if not in_python_loop:
                    yield node
                case ast.Raise() if node in self._node.body:
                    yield node
                case ast.Expr(ast.Call(func=called)) if evaluate(called, self._frame) is time.sleep:
                    yield node
                case ast.If():
                    yield from self._run_once(self._may_run(node), in_python_loop=in_python_loop)
                case ast.For() | ast.While():
                    yield from self._run_once(node.body, in_python_loop=True)
                case ast.With() | ast.Try():
                    yield from self._run_once(node.body, in_python_loop=in_python_loop)

    def _may_run(self, node: ast.If) -> list[ast.stmt]:
        """Whether a statement can be reached.

        A setting may have decided this `if` already.
        """
        names = (n.id for n in ast.walk(node.test) if isinstance(n, ast.Name))
        uses = (use for name in names for use in syntax.uses_of(name, self._node.body))
        is_assigned = any(isinstance(use.ctx, ast.Store) for use in uses)
        if is_assigned or type(test := evaluate(node.test, self._frame)) not in SCALARS:
            return [*node.body, *node.orelse]
        return node.body if test else node.orelse

    def _is_harmless(self, node: ast.Return) -> bool:
        """Whether a statement that leaves a block can be allowed.

        It skips nothing, and what it gives is refused anyway if it is read outside the block.
        """
        is_last = node is self._node.body[-1] and not any(
            syntax.continuations(self._function, self._node)
        )
        is_step = node.value is None or (
            isinstance(node.value, ast.Call) and gives_placeholder(node.value, self._frame)
        )
        targets = [ast.unparse(i.optional_vars) for i in self._node.items if i.optional_vars]
        if self._kind == "foreach" and node.value is not None:
            return is_last and ast.unparse(node.value) in targets
        return self._kind == "when" and is_last and is_step

    def leave(self, block: Block) -> None:
        self._refuse_new_constants()
        for name, before in self._before.items():
            after = self._contents_of(name)
            # A function that joins a table of handlers is no value of the workflow's.
            after = {p: v for p, v in after.items() if p in before or not inspect.isroutine(v)}
            changed = [
                p
                for p in before | after
                if not _is_same(before.get(p, MISSING), after.get(p, MISSING))
            ]
            targets = filter(None, (item.optional_vars for item in self._node.items))
            if not changed or any(syntax.uses_of(name, targets)):
                continue
            is_carried = self._kind != "when" and any(path in before for path in changed)
            if is_carried and syntax.is_read_first(name, self._node.body):
                self._refuse(name, "no round sees what the one before did to")
            # A value that was made inside the block is refused where it is read, if it must be.
            is_own = all(_is_made_in(block, after.get(path)) for path in changed)
            if not is_own and self._is_read_later(name, before[()] is after[()]):
                self._refuse(name, "in every case, and only once, it would change")

    def _refuse_new_constants(self) -> None:
        """Refuse a variable that only a `when` block assigns.

        Later code would see a variable that `when` first assigns, whether or not it ran.
        """
        for name, value in self._frame.f_locals.items() if self._kind == "when" else ():
            is_new = name not in self._before and type(value) in SCALARS
            if is_new and self._is_read_later(name, is_same_object=False):
                self._refuse(name, "in every case it would set")

    def _is_read_later(self, name: str, is_same_object: bool) -> bool:
        parameters = (a.arg for a in ast.walk(self._function.args) if isinstance(a, ast.arg))
        is_callers = is_same_object and name in parameters
        is_outers = name in self._frame.f_code.co_freevars and not is_same_object
        later = syntax.continuations(self._function, self._node)
        return is_callers or is_outers or any(syntax.is_read_first(name, code) for code in later)

    def _refuse(self, name: str, consequence: str) -> None:
        uses = list(syntax.uses_of(name, self._node.body))
        assigned = [use for use in uses if isinstance(use.ctx, ast.Store)]
        line = next((use.lineno for use in assigned or uses), self._node.lineno)
        remedy = (
            f"{_VARIABLE} To collect results, use keep()." if self._kind == "foreach" else _VARIABLE
        )
        cause = f'Python runs a {self._kind} block once, so {consequence} "{name}". {remedy}'
        raise mistake(cause, self._frame, line)


def _contents(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    yield path, value
    if len(path) == _MAX_DEPTH or isinstance(value, Bundle):
        return
    members: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, dict):
        members = value.items()
    elif isinstance(value, list | tuple | set):
        yield (*path, len), len(value)
        members = () if isinstance(value, set) else enumerate(value)
    elif is_record(value) or isinstance(value, SimpleNamespace):
        members = getattr(value, "__dict__", {}).items()
    for key, member in members:
        yield from _contents(member, (*path, key))


def _is_same(one: Any, other: Any) -> bool:
    """Whether a variable still has its earlier value.

    Two containers are the same here, and their members are compared in their turn.
    """
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if isinstance(one, Value):
        return bool(one._source.parts == other._source.parts)
    return isinstance(one, dict | list | tuple) or (type(one) in SCALARS and bool(one == other))


def _is_made_in(block: Block, value: Any) -> bool:
    value = getattr(value, "payload", value) if isinstance(value, Bundle) else value
    if isinstance(value, Value):
        return block in value._source.blocks
    return isinstance(value, Bundle)
