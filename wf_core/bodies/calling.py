"""From a function that a body calls to the step and the call that stand for it."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Coroutine
from types import MethodType
from typing import Any, Final

from wf_core.bodies import functions
from wf_core.bodies.batching import BatchedCall
from wf_core.bodies.body import Body
from wf_core.bodies.calls import BodyCall
from wf_core.bodies.results import VALUE
from wf_core.bodies.scope import Line
from wf_core.bodies.steps import StepTable, unbound
from wf_core.bodies.unrecorded import origin_of_thread
from wf_core.compiler.plan import CallStep
from wf_core.compiler.redaction import hidden_by_schema
from wf_core.errors import InvalidWorkflowError
from wf_core.handlers import marks
from wf_core.handlers.callees import Callee
from wf_core.handlers.marks import Handler, handler_of, is_users_wrapper
from wf_core.machine.hiding import hidden_by_hint
from wf_core.values import Json, encode_sorted

# Code in here calls a handler for the user: one that is a loop's body, or one that is `threaded`.
_CALLS_FOR_USERS: Final = (marks.__file__, __file__.removesuffix("calling.py"))


def call_handler(
    body: Body,
    callee: Callee,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Json,
    line: Line,
    *,
    is_blocking: bool,
) -> Coroutine[Any, Any, Any]:
    """Call a `@node` function that the body has called by its name."""
    if line[0].startswith(_CALLS_FOR_USERS):
        line = body.line
    if is_blocking:
        refuse_on_thread_of_body(callee.name)
        name = callee.name
        cause = f"{name}() is not async, so this call would not be recorded."
        raise body.host.mistake(line, f"{cause} Write `await wf.call({name}, …)`.")
    step = step_of(body.steps, callee, is_threaded=False)
    if type(function) is not MethodType:
        function = callee.function or function
    return _new_call(body, step, callee, function, line).start(args, kwargs)


def refuse_on_thread_of_body(name: str) -> None:
    """Refuse a call of a handler on a thread that a body has started. It cannot be recorded."""
    origin = origin_of_thread()
    if origin is not None and isinstance(origin.body, Body):
        raise origin.body.host.mistake(
            origin.line or origin.body.line,
            f"{name}() is called on a thread that the body has started here, so each resume would "
            f"call it again. Write `await wf.call({name}, …)`.",
        )


def call_any(
    body: Body, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Json, line: Line
) -> Coroutine[Any, Any, Any]:
    """Call any function. One that is not known to be async runs on a thread."""
    while isinstance(function, functools.partial):
        args, kwargs = function.args + args, function.keywords | kwargs
        function = function.func
    if not callable(function):
        if inspect.iscoroutine(function):
            function.close()
        cause = (
            f"wf.call was given a {type(function).__name__}. Write `wf.call(function, argument)`."
        )
        raise body.host.mistake(line, cause)
    handler = handler_of(function)
    callee = handler.callee
    if callee is None:
        is_old = body.host.context.journal.first_version < 3
        try:
            callee = body.steps.cached(
                functions.cache_key(function),
                lambda: functions.describe(function, in_format_2=is_old),
            )
        except InvalidWorkflowError as error:
            raise body.host.mistake(line, str(error)) from None
    if callee.is_source:
        cause = f"{callee.name}() is a source."
        raise body.host.mistake(line, f"{cause} Write `wf.foreach({callee.name}(…), …)`.")
    if callee.batch and is_users_wrapper(function):
        cause = f"wf.call was given a wrapper around {callee.name}(), so no batch could be formed."
        raise body.host.mistake(line, f"{cause} Put that decorator below @node.")
    step = step_of(body.steps, callee, is_threaded=not handler.is_async)
    has_defaults = any(getattr(function, name, None) for name in ("__defaults__", "__kwdefaults__"))
    if handler.callee is None and callee.signature is not None and has_defaults:
        # Each closure has defaults of its own.
        callee = dataclasses.replace(callee, signature=functions.signature_of(function))
    return _new_call(body, step, callee, function, line).start(args, kwargs)


def _new_call(
    body: Body, step: CallStep, callee: Callee, function: Callable[..., Any], line: Line
) -> BodyCall:
    return (BatchedCall if callee.batch else BodyCall)(body, step, callee, function, line)


def step_of(steps: StepTable, callee: Callee, *, is_threaded: bool) -> CallStep:
    return steps.cached((callee.step_key, is_threaded), _new_step, steps, callee, is_threaded)


def _new_step(steps: StepTable, callee: Callee, is_threaded: bool) -> CallStep:
    result = hidden_by_hint(callee.result)
    return CallStep(
        **steps.fields(callee.name, "node"),
        **unbound(hidden_by_schema(callee.input_schema), tuple((VALUE, *path) for path in result)),
        handler_name=callee.name,
        handler=Handler(_is_never_called, threaded=is_threaded),
        signature=encode_sorted(callee.name) + callee.version,
        retries=callee.retries,
        timeout=callee.timeout,
        limit=callee.limit,
        batch=callee.batch,
    )


def _is_never_called(*_arguments: object) -> None:
    raise TypeError("A body's call brings its own function.")
