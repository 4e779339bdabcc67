"""Refuses Python that would mean something else in the builder: `try`, `is` and `isinstance`.

The function runs once, on placeholders. No placeholder is told that it is tested with `is`, and no
step knows that it is inside `try`. So these checks read the source of each function that adds one.
"""

from __future__ import annotations

import ast
import contextlib
import enum
import functools
import inspect
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, Final

from wf_core.authoring import syntax
from wf_core.authoring.nodes import NodeFunction
from wf_core.authoring.placeholders import Value, is_engines, mistake
from wf_core.errors import InvalidWorkflowError
from wf_core.handlers.marks import handler_of
from wf_core.values import MISSING
from wf_core.values.annotations import member_hint, outer_classes
from wf_core.values.notes import SCALARS

_CANNOT_CATCH: Final = (
    "a step fails when the workflow runs, long after this code has, so {} cannot see that. Catch "
    "the error inside the @node function, or use retry= or the loop's on_error."
)
_CANNOT_TEST: Final = (
    "this is not known until the workflow runs, so {} cannot test it. Write "
    "`with flow.when(value == None):` or another comparison, or test it in a @node function."
)


@dataclass(frozen=True)
class _Facts:
    """What in one function may need to be refused."""

    tries: list[ast.Try | ast.TryStar]
    withs: list[ast.With]
    tests: list[tuple[ast.expr, ast.Compare | ast.Call | ast.Match]]
    assignments: list[ast.Assign]
    parameters: set[str]


@functools.lru_cache(maxsize=256)
def _facts_of(function: syntax.Function) -> _Facts:
    nodes = list(syntax.own_nodes(function.body))
    tests: list[tuple[ast.expr, ast.Compare | ast.Call | ast.Match]] = []
    for node in nodes:
        match node:
            case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                tests.append((node, node))
            case ast.Call(func=ast.Name("isinstance" | "type"), args=[_, *_]):
                tests.append((node, node))
            case ast.Match():
                tests.append((node.subject, node))
    return _Facts(
        [node for node in nodes if isinstance(node, ast.Try | ast.TryStar)],
        [node for node in nodes if isinstance(node, ast.With)],
        tests,
        [node for node in nodes if isinstance(node, ast.Assign)],
        {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)},
    )


def _always_raises(handler: ast.ExceptHandler) -> bool:
    """Whether an `except` block only raises again.

    It may log the error first. If it does more, it is there to handle a step's failure.
    """
    *before, last = handler.body
    logs = ("print", "debug", "info", "warning", "error", "exception", "critical")
    calls = (node.value if isinstance(node, ast.Expr) else node for node in before)
    return isinstance(last, ast.Raise) and all(
        isinstance(call, ast.Call) and ast.unparse(call.func).rpartition(".")[2] in logs
        for call in calls
    )


def with_at(frame: FrameType) -> tuple[syntax.Function, ast.With] | None:
    """The `with` statement that the frame is entering, if its source is known."""
    function = syntax.function_of(frame)
    if function is None:
        return None
    for node in reversed(_facts_of(function).withs):
        if node.lineno <= frame.f_lineno <= syntax.end_of(node.items[-1].context_expr)[0]:
            return function, node
    return None


def evaluate(node: ast.expr, frame: FrameType) -> Any:
    """What a name, or a part of one, is now. It runs no user's code, and else gives `MISSING`."""
    match node:
        case ast.Constant():
            return node.value
        case ast.Name():
            return syntax.value_named(node.id, frame)
        case ast.Attribute() if (owner := evaluate(node.value, frame)) is not MISSING:
            return inspect.getattr_static(owner, node.attr, MISSING)
        case ast.Subscript() if type(key := evaluate(node.slice, frame)) in SCALARS:
            owner = evaluate(node.value, frame)
            if type(owner) is dict:
                return owner.get(key, MISSING)
        case ast.UnaryOp(ast.Not()) if type(value := evaluate(node.operand, frame)) in SCALARS:
            return not value
        case ast.Compare(ops=[ast.Eq() | ast.NotEq() as op], comparators=[right]):
            one, other = evaluate(node.left, frame), evaluate(right, frame)
            if {type(one), type(other)} <= SCALARS:
                return (one == other) == isinstance(op, ast.Eq)
    return MISSING


def _hint_of(node: ast.expr, frame: FrameType) -> Any:
    """The type of an expression that gives a placeholder. For any other, it is `MISSING`."""
    value = evaluate(node, frame)
    if isinstance(value, Value):
        return value._source.hint
    match node:
        case (
            ast.Attribute(value=owner, attr=key)
            | ast.Subscript(value=owner, slice=ast.Constant(str(key) | int(key)))
        ):
            hint = _hint_of(owner, frame)
            if hint is not MISSING:
                return member_hint(hint, key)
        case ast.NamedExpr():
            return _hint_of(node.value, frame)
        case ast.Call() if callable(function := evaluate(node.func, frame)):
            typed = handler_of(function).typed
            if isinstance(typed, NodeFunction):
                return typed.result_hint
    return MISSING


def _is_assigned_since(tested: ast.expr, frame: FrameType, facts: _Facts) -> bool:
    """Whether the variable got its placeholder only after it was tested."""
    return isinstance(value := evaluate(tested, frame), Value) and any(
        syntax.end_of(tested) < syntax.end_of(node) <= syntax.reached_by(frame)
        and ast.unparse(node.targets[0]) == ast.unparse(tested)
        and evaluate(node.value, frame) is value
        for node in facts.assignments
    )


def gives_placeholder(node: ast.expr, frame: FrameType) -> bool:
    return _hint_of(node, frame) is not MISSING


class PythonChecks:
    """Watches the workflow's function, and the helpers that it calls, as they add steps."""

    def __init__(self, workflow: CodeType) -> None:
        self._workflow = workflow
        # How far each frame's tests have been checked.
        self._checked: dict[FrameType, tuple[int, int]] = {}
        self._tries_with_steps: set[tuple[FrameType, ast.AST]] = set()

    def users_frames(self) -> list[FrameType]:
        """The stack frames of the user's code.

        From the innermost out to the workflow's function.
        """
        frames, frame = [], inspect.currentframe()
        while frame is not None:
            if not is_engines(frame):
                frames.append(frame)
            if frame.f_code is self._workflow:
                return frames
            frame = frame.f_back
        return frames[:1]

    def before_step(self, *, can_fail: bool) -> None:
        for frame in self.users_frames():
            function = syntax.function_of(frame)
            if function is not None:
                self._check_tests(frame, _facts_of(function), syntax.reached_by(frame))
                if can_fail:
                    self._check_catching(frame, _facts_of(function))

    def at_end(self) -> None:
        """Check what each function did after its last step."""
        for frame in list(self._checked):
            function = syntax.function_of(frame)
            if function is not None:
                self._check_tests(frame, _facts_of(function), syntax.reached_by(frame))
        self._checked.clear()

    def _check_catching(self, frame: FrameType, facts: _Facts) -> None:
        def is_in(body: list[ast.stmt]) -> bool:
            return bool(body) and body[0].lineno <= frame.f_lineno <= (body[-1].end_lineno or 0)

        for node in facts.tries:
            if is_in(node.body):
                self._tries_with_steps.add((frame, node))
                if any(not _always_raises(handler) for handler in node.handlers):
                    raise mistake(_CANNOT_CATCH.format("`except`"), frame, node.lineno)
            elif is_in(node.finalbody) and (frame, node) in self._tries_with_steps:
                raise mistake(_CANNOT_CATCH.format("`finally`"), frame, node.lineno)
        for block in facts.withs:
            for made in (item.context_expr for item in block.items if is_in(block.body)):
                if isinstance(made, ast.Call) and evaluate(made.func, frame) is contextlib.suppress:
                    raise mistake(_CANNOT_CATCH.format("suppress()"), frame, block.lineno)

    def _check_tests(self, frame: FrameType, facts: _Facts, reached: tuple[int, int]) -> None:
        """Refuse `is`, `isinstance` and `match` on a placeholder.

        Only what has run since the last step is checked, as the variables are now as then.
        """
        checked = self._checked.get(frame, (0, 0))
        self._checked[frame] = reached
        for expression, test in facts.tests:
            if checked < syntax.end_of(expression) <= reached and (
                error := self._fault_in(test, frame, facts)
            ):
                raise error

    def _fault_in(
        self, test: ast.Compare | ast.Call | ast.Match, frame: FrameType, facts: _Facts
    ) -> InvalidWorkflowError | None:
        if isinstance(test, ast.Match):
            tested, word = test.subject, "`match`"
        elif isinstance(test, ast.Compare):
            tested, word = test.left, "`is`"
        else:
            tested, word = test.args[0], f"{ast.unparse(test.func)}()"
        hint = _hint_of(tested, frame)
        if hint is MISSING or _is_assigned_since(tested, frame, facts):
            return None
        classes = outer_classes(hint)
        # A helper may ask whether it was given an argument, or a list instead of a placeholder.
        is_helpers_parameter = (
            frame.f_code is not self._workflow and ast.unparse(tested) in facts.parameters
        )
        if isinstance(test, ast.Compare):
            other = evaluate(test.comparators[0], frame)
            may_be_none = type(None) in classes or (object in classes and not is_helpers_parameter)
            is_wrong = may_be_none if other is None else isinstance(other, bool | enum.Enum)
        else:
            is_wrong = len(classes) > 1 or not is_helpers_parameter
        return mistake(_CANNOT_TEST.format(word), frame, test.lineno) if is_wrong else None
