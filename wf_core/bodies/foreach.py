"""`wf.foreach`: it checks its arguments, and chooses the kind of loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Coroutine, Iterable, Set
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from wf_core.bodies import functions
from wf_core.bodies.body import Body
from wf_core.bodies.list_loop import InnerLoop, ListLoop
from wf_core.bodies.loop_result import LoopResult
from wf_core.bodies.loops import BodyLoop, LoopPlan
from wf_core.bodies.output import table_for
from wf_core.bodies.scope import Line
from wf_core.bodies.sequences import StoredResults
from wf_core.bodies.sources import Source
from wf_core.bodies.steps import StepTable, read_nothing
from wf_core.bodies.stored_items import Codec
from wf_core.bodies.stored_loop import StoredLoop
from wf_core.compiler.plan import ForeachStep, Link
from wf_core.data.files import url_of
from wf_core.errors import InvalidWorkflowError, RuleError
from wf_core.handlers.marks import handler_of
from wf_core.journal.keys import digest_of
from wf_core.models.steps import ForeachNode
from wf_core.values import Json, encode_sorted
from wf_core.values.conversion import to_json
from wf_core.values.paths import parse_path


@dataclass(frozen=True)
class LoopOptions:
    name: str
    max_active: int | None
    on_error: str
    key: str | None
    max_outstanding: int | None
    max_failures: int | None
    max_failure_ratio: float | None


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
        plan = LoopPlan(body.steps.cached(options, lambda: _step(body.steps, options)), function)
        if isinstance(items, Source | StoredResults) or into is not None:
            plan.codec = _codec_of_results(body.steps, function)
        if version is not None:
            plan.version = digest_of(encode_sorted(to_json(version, "version")))
        if into is not None:
            plan.into = url_of(into).rstrip("/")
            plan.table = table_for(plan.into, plan.codec)
    except ValidationError as error:
        fault = error.errors()[0]
        name = {"action": "on_error"}.get(last := str(fault["loc"][-1]), last)
        raise body.host.mistake(line, f"wf.foreach cannot run: {name}: {fault['msg']}.") from None
    except (RuleError, InvalidWorkflowError) as error:
        raise body.host.mistake(line, f"wf.foreach cannot run: {error}") from None
    loop: BodyLoop
    if not isinstance(items, Source | StoredResults):
        loop = ListLoop(body, plan, line, list(items))
    elif body.frame.part is None:
        loop = StoredLoop(body, plan, line, items)
    else:
        loop = InnerLoop(body, plan, line, items)
    return body.expect(loop, loop.run())


def _codec_of_results(steps: StepTable, function: Callable[..., Any]) -> Codec:
    """Results are stored by the return hint of the loop's body."""
    while isinstance(function, functools.partial):
        function = function.func
    callee = handler_of(function).callee or steps.cached(
        functions.cache_key(function), lambda: functions.describe(function)
    )
    return Codec(callee.result)


def _step(steps: StepTable, options: LoopOptions) -> ForeachStep:
    model: Json = {"id": options.name, "over": "state.items", "as": "item", "key": options.key}
    # A body gets the failures either way, so it needs no field to collect them in.
    model["item_error"] = {
        "action": "skip" if options.on_error == "collect" else options.on_error,
        "max_failures": options.max_failures,
        "max_failure_ratio": options.max_failure_ratio,
    }
    active, outstanding = options.max_active, options.max_outstanding
    if active is not None:
        window = {"max_active": active, "max_outstanding": outstanding or max(active, 1000)}
        model |= {"mode": "concurrent", "concurrent": window}
    elif outstanding is not None:
        raise RuleError("max_outstanding is for a concurrent loop. Give it max_active too.")
    return ForeachStep(
        **steps.fields(options.name, "foreach"),
        links={"loop": Link("loop", None)},
        model=ForeachNode.model_validate(model),
        over=read_nothing,
        key=None if options.key is None else parse_path(options.key),
        hidden=(),
        collect_to=None,
    )
