"""Placeholders for what a workflow will compute, as the builder hands them to the user's code."""

from __future__ import annotations

import inspect
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, ClassVar, Final, NoReturn, TypedDict

from wf_core.authoring import conditions
from wf_core.errors import InvalidWorkflowError, RuleError, suggest
from wf_core.models.workflow import Fallback
from wf_core.values import MISSING, Json, encode, look_up, schemas
from wf_core.values.annotations import (
    Classes,
    Field,
    field_named,
    member_hint,
    outer_classes,
    union_of,
)
from wf_core.values.conversion import ANY_STORABLE, to_json
from wf_core.values.paths import Parts, format_path

# The mistakes of the workflow that is being built, in case the user's own code catches one.
mistakes_made: ContextVar[list[InvalidWorkflowError]] = ContextVar("mistakes_made")

_SHOWN_AS: Final = "<placeholder for "


def is_engines(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__", "")).startswith(("wf_core.", "contextlib"))


def users_line() -> str:
    """The innermost line of the stack that is not the engine's own."""
    frame = inspect.currentframe()
    while frame and is_engines(frame):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "<unknown>"


def mistake(message: str, frame: FrameType | None = None, line: int = 0) -> InvalidWorkflowError:
    """An error at the user's current line, or at this line of this frame."""
    where = users_line() if frame is None else f"{frame.f_code.co_filename}:{line}"
    mistakes_made.get([]).append(error := InvalidWorkflowError(f"{where}: {message}"))
    return error


@dataclass(eq=False)
class Block:
    """A `with` block. What is made inside it can be read only while it is `visible`."""

    kind: str
    loop_id: str | None = None
    concurrent: bool = False
    visible: bool = True


@dataclass(frozen=True)
class Source:
    """Where a value will be, the blocks that it was made in, and its type if that is known."""

    parts: Parts
    blocks: tuple[Block, ...]
    # The workflow's own, which `member` adds to.
    fallbacks: dict[str, Fallback]
    schema: Json = field(default_factory=dict)
    pointer: Parts = ()
    outcome: Value | None = None
    # The type hint of each thing that is put there. A variable gains one with each assignment.
    hints: list[Any] = field(default_factory=list)

    @property
    def hint(self) -> Any:
        return union_of(self.hints)

    @property
    def path(self) -> str:
        for block in self.blocks:
            if not block.visible:
                raise mistake(
                    f"this value was made inside a {block.kind} block, and may not exist here. "
                    + _WAYS_OUT[block.kind]
                )
        return format_path(self.parts)

    def member(self, key: str) -> Source:
        """Where a field or an element of this value will be.

        A field goes by its name or by an alias, whichever its JSON has.
        """
        declared = (field_named(cls, key) for cls in outer_classes(self.hint))
        found = next(filter(None, declared), None)
        if found is None:
            return self._member(key)
        known = schemas.members(self.schema, self.pointer)
        source = self._member(next((k for k in (key, *found.keys) if k in known), key))
        fallback = Fallback(format_path(self.parts), found.keys, _fixed_default(found))
        self.fallbacks[format_path(source.parts)] = fallback
        return source

    def _member(self, key: str) -> Source:
        inner = look_up(self.schema, self.pointer)
        known = schemas.members(self.schema, self.pointer)
        names = [name for name in known if name != schemas.EVERY]
        is_open = schemas.EVERY in known and look_up(self.schema, known[schemas.EVERY]) is not False
        kind = schemas.keyword(self.schema, self.pointer, "type")
        if key not in known and not is_open and (names or kind not in (MISSING, "object", "array")):
            remedy = suggest(key, names) if names else "Work on it inside a handler."
            raise mistake(f'{self.parts[-1]} has no field "{key}". {remedy}')
        pointer = known.get(key) or known.get(schemas.EVERY)
        schema = self.schema if pointer and inner is not MISSING else {}
        index = None if key == schemas.EVERY else int(key) if key.isdecimal() else key
        hints = [member_hint(self.hint, index)]
        parts = (*self.parts, key)
        return replace(
            self, parts=parts, schema=schema, pointer=pointer or (), outcome=None, hints=hints
        )


def _fixed_default(found: Field) -> Any:
    if found.make_default is None or not found.has_fixed_default or found.is_excluded:
        return MISSING
    try:
        return to_json(found.make_default(), "the default", ANY_STORABLE)
    except RuleError:  # Such as a client. Reading that field then fails, and names it.
        return MISSING


_WAYS_OUT = {
    "foreach": "Pass it out with keep(), and read the loop's results.",
    "when": "Make a flow.variable() before the block, and flow.assign() to it inside.",
    "branch": "A branch's results can be read after its parallel block.",
}


class _Unknown:
    """Refuses what Python would otherwise do with it, once, while the workflow is built."""

    def __bool__(self) -> NoReturn:
        raise mistake(
            "this is not known until the workflow runs, so `if`, `while`, `and`, `or` and `not` "
            "cannot test it. Write `with flow.when(…):`, and combine tests with &, | and ~."
        )

    def __and__(self, other: object) -> Condition:
        return Condition({"op": "and", "args": [check_of(self), check_of(other)]})

    def __or__(self, other: object) -> Condition:
        return Condition({"op": "or", "args": [check_of(self), check_of(other)]})

    def __invert__(self) -> Condition:
        return Condition({"op": "not", "arg": check_of(self)})


class Condition(_Unknown):
    """A test that is made when the workflow runs. Join tests with `&`, `|` and `~`."""

    def __init__(self, check: Json) -> None:
        self._check = check


class Value(_Unknown):
    """A result that does not exist yet. Pass it on, read its fields, or compare it."""

    _source: Source

    def __init__(self, source: Source) -> None:
        object.__setattr__(self, "_source", source)

    def __setattr__(self, *_args: object) -> NoReturn:
        raise mistake("`=` cannot change a result's field. Write flow.assign(result.field, …).")

    __setitem__ = __setattr__

    def __repr__(self) -> str:
        return f"{_SHOWN_AS}{format_path(self._source.parts)}>"

    def __getattr__(self, name: str) -> Value:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: str | int) -> Value:
        if not isinstance(key, str) and (type(key) is not int or key < 0):
            self._compute()
        return Value(self._source.member(str(key)))

    def _compare(self, op: str, other: object) -> Condition:
        if isinstance(other, Value):
            right = {"path": other._source.path}
        else:
            right = {"value": literal(other, ANY_STORABLE)}
        hints = self._source.hint, hint_of(other)
        try:
            return Condition(conditions.comparison(op, self._source.path, right, hints))
        except RuleError as error:
            raise mistake(str(error)) from None

    def __eq__(self, other: object) -> Condition:  # type: ignore[override]
        return self._compare("eq", other)

    def __ne__(self, other: object) -> Condition:  # type: ignore[override]
        return self._compare("ne", other)

    def __lt__(self, other: object) -> Condition:
        return self._compare("lt", other)

    def __le__(self, other: object) -> Condition:
        return self._compare("le", other)

    def __gt__(self, other: object) -> Condition:
        return self._compare("gt", other)

    def __ge__(self, other: object) -> Condition:
        return self._compare("ge", other)

    def __iter__(self) -> NoReturn:
        raise mistake(
            "this is not known until the workflow runs, so Python cannot loop over it or unpack "
            "it. Write `with flow.foreach(…) as each:`."
        )

    def _compute(self, *_args: object, **_kwargs: object) -> NoReturn:
        raise mistake(
            "this is not known until the workflow runs, so Python cannot compute with it or put "
            "it into text. Pass it to a @node function, and do that there."
        )

    __call__ = __len__ = __str__ = __format__ = __contains__ = __int__ = __float__ = _compute
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _compute
    __rtruediv__ = __floordiv__ = __mod__ = __neg__ = __abs__ = __round__ = __await__ = _compute
    __hash__ = __index__ = __pow__ = __delitem__ = __delattr__ = _compute


class Bundle:
    """Holds placeholders, but is not one itself."""

    _remedy: ClassVar[str]

    def _refuse(self, *_args: object) -> NoReturn:
        raise mistake(self._remedy)

    __bool__ = __eq__ = __ne__ = __iter__ = __str__ = _refuse
    __hash__ = object.__hash__


def check_of(test: object) -> Json:
    if isinstance(test, Value):
        try:
            return conditions.truth(test._source.path, test._source.hint)
        except RuleError as error:
            raise mistake(str(error)) from None
    if not isinstance(test, Condition):
        raise mistake(
            f"{test!r} is known already, so it is no condition. Compare a result, as in "
            "`summary.score < 0.8`, or use a plain `if`."
        )
    return test._check


def hint_of(value: object) -> Any:
    """The type that a value will have when the workflow runs."""
    if isinstance(value, Value):
        return value._source.hint
    if type(value) is list:
        return list[union_of(map(hint_of, value))]  # type: ignore[misc]
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return TypedDict("Fields", {key: hint_of(member) for key, member in value.items()})  # type: ignore[operator]
    return type(value)


def literal(value: object, named: Classes) -> Any:
    if isinstance(value, Bundle):
        raise mistake(value._remedy)
    if inspect.iscoroutine(value):
        value.close()
        raise mistake(f"{value.__name__}() is not a handler. Mark it @node.")
    try:
        converted = to_json(value, "this value", named)
    except RuleError as error:
        raise mistake(str(error)) from None
    if _SHOWN_AS.encode() in encode(converted):
        raise mistake(
            "this text was made from a value that is not known until the workflow runs. Pass the "
            "value to a @node function, and make the text there."
        )
    return converted


def binding_of(target: str, value: object, named: Classes = frozenset()) -> Json:
    """The input binding that passes a value to a step.

    `named` are the classes in the hint that will take the value.
    """
    expression = _expression(value, named)
    if expression["kind"] in ("path", "literal"):
        del expression["kind"]
        return {"target": target, **expression}
    return {"target": target, "expression": expression}


def _expression(value: object, named: Classes) -> Json:
    if isinstance(value, Value):
        return {"kind": "path", "path": value._source.path}
    if isinstance(value, dict) and _holds_values(value):
        return {"kind": "object", "fields": {k: _expression(v, named) for k, v in value.items()}}
    if isinstance(value, list | tuple) and _holds_values(value):
        return {"kind": "array", "items": [_expression(member, named) for member in value]}
    return {"kind": "literal", "value": literal(value, named)}


def _holds_values(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_values, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Value | Bundle) or inspect.iscoroutine(value)
