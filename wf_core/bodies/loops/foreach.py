"""`wf.foreach`: it checks its arguments, and chooses the kind of loop."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Coroutine, Iterable, Set
from dataclasses import dataclass
from typing import Annotated, Any, Final, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from wf_core.bodies.body import Body
from wf_core.bodies.loops.base import BodyLoop, LoopPlan, LoopResult
from wf_core.bodies.loops.items import Codec
from wf_core.bodies.loops.lists import BodyListLoop, InnerLoop
from wf_core.bodies.loops.output import table_for
from wf_core.bodies.loops.sequences import StoredResults
from wf_core.bodies.loops.sources import Source
from wf_core.bodies.loops.stored import StoredLoop
from wf_core.bodies.scope import Line
from wf_core.bodies.steps import StepTable
from wf_core.data.files import url_of
from wf_core.errors import InvalidWorkflowError, RuleError
from wf_core.handlers.marks import handler_of
from wf_core.journal.keys import digest_of
from wf_core.loops.loop import LoopStep
from wf_core.machine.frames import Link
from wf_core.values import encode_sorted
from wf_core.values.conversion import to_json
from wf_core.values.names import Name
from wf_core.values.paths import Parts, parse_path


@dataclass(frozen=True)
class LoopOptions:
    name: Name
    max_active: PositiveInt | None
    on_error: Literal["fail", "skip", "collect"]
    key: str | None
    max_outstanding: NonNegativeInt | None
    max_failures: NonNegativeInt | None
    max_failure_ratio: Annotated[float, Field(ge=0, le=1)] | None


_OPTIONS: Final = TypeAdapter(LoopOptions)


def start_loop(
    body: Body,
    line: Line,
    items: Any,
    function: Callable[[Any], Any],
    options: LoopOptions,
    into: object,
    version: object,
) -> Coroutine[Any, Any, LoopResult[Any]]:
    try:
        if isinstance(items, Set):
            raise RuleError("a set has another order in each process. Pass sorted(…).")
        if isinstance(items, str | bytes) or not isinstance(items, Iterable):
            raise RuleError(f"its items are a {type(items).__name__}. Pass a list, or a source.")
        if not callable(function):
            raise RuleError(f"its body is a {type(function).__name__}. Pass an async function.")
        if isinstance(items, Source) and options.key is None:
            options = dataclasses.replace(options, key=items.default_key)
        plan = LoopPlan(body.steps.cached(options, lambda: _step(body.steps, options)), function)
        if isinstance(items, Source | StoredResults) or into is not None:
            plan.codec = _codec_of_results(body, function)
        if version is not None:
            plan.version = digest_of(encode_sorted(to_json(version, "version")))
        if into is not None:
            plan.into = url_of(into).rstrip("/")
            plan.table = table_for(plan.into, plan.codec)
    except ValidationError as error:
        fault = error.errors()[0]
        name = fault["loc"][0]
        raise body.host.mistake(line, f"wf.foreach cannot run: {name}: {fault['msg']}.") from None
    except (RuleError, InvalidWorkflowError) as error:
        raise body.host.mistake(line, f"wf.foreach cannot run: {error}") from None
    loop: BodyLoop
    if not isinstance(items, Source | StoredResults):
        loop = BodyListLoop(body, plan, line, list(items))
    elif body.frame.part is None:
        loop = StoredLoop(body, plan, line, items)
    else:
        loop = InnerLoop(body, plan, line, items)
    return body.expect(loop.frame, loop.run())


def _codec_of_results(body: Body, function: Callable[..., Any]) -> Codec:
    """Results are stored by the return hint of the loop's body."""
    while isinstance(function, functools.partial):
        function = function.func
    callee = handler_of(function).callee
    return Codec((callee or body.steps.callee_of(function, body.context.journal.rules)).result)


def _step(steps: StepTable, given: LoopOptions) -> LoopStep:
    options = _OPTIONS.validate_python(dataclasses.asdict(given))
    active, outstanding = options.max_active, options.max_outstanding
    if active is None and outstanding is not None:
        raise RuleError("max_outstanding is for a concurrent loop. Give it max_active too.")
    if active and outstanding and outstanding < active:
        raise RuleError(
            f"max_outstanding ({outstanding}) must be at least max_active ({active}). Raise it, or "
            "leave it out."
        )
    has_limit = (options.max_failures, options.max_failure_ratio) != (None, None)
    if options.on_error == "fail" and has_limit:
        raise RuleError('a limit on failures needs on_error="skip" or "collect".')
    return LoopStep(
        **steps.fields(options.name, "foreach"),
        links={"loop": Link("loop")},
        max_active=active,
        max_outstanding=outstanding or max(active or 1, 1000),
        parks=False,
        handles_failures=options.on_error != "fail",
        max_failures=options.max_failures,
        max_failure_ratio=options.max_failure_ratio,
        key=None if options.key is None else _path_of(options.key),
    )


def _path_of(key: str) -> Parts:
    try:
        return parse_path(key)
    except ValueError as error:
        raise RuleError(f"key: {error}") from None
