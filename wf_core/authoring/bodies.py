"""`@wf.workflow`: an `async def` as a workflow."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from wf_core.bodies.body import Body
from wf_core.bodies.scope import current
from wf_core.errors import InvalidWorkflowError, WorkflowExecutionError
from wf_core.handlers.signatures import Parameters, hints_of, named_parameters
from wf_core.identity.code import keep_source
from wf_core.models.workflow import END, Origin, Workflow
from wf_core.runtime.api import execute_workflow_async
from wf_core.values.annotations import read_signature


def workflow(function: Callable[..., Awaitable[Any]]) -> Workflow:
    """Make an `async def` a workflow. Its parameters are the input, and its result the output.

    The function runs from its start on each resume. Each handler that it awaits is recorded, and
    is not called again.
    """
    code, name = inspect.unwrap(function).__code__, function.__name__
    where = f"{code.co_filename}:{code.co_firstlineno}"
    if not inspect.iscoroutinefunction(inspect.unwrap(function)):
        raise InvalidWorkflowError(
            f"{where}: {name} is not async. Write `async def`, and `await` the handlers that it "
            "calls. If it uses `wf_core.flow`, the changelog says how to upgrade it."
        )
    keep_source(function)
    given = Parameters(named_parameters(function), hints_of(function), name)
    # No registry has this handler, so the document alone cannot be run by mistake.
    step = {"id": name, "type": "node", "node": f"the Python code of {name}"}
    made = Workflow.model_validate(
        {
            "name": name,
            "input_schema": given.schema,
            "start": name,
            "nodes": [step],
            "edges": [{"from": name, "outcome": "ok", "to": END}],
        }
    )
    call = functools.partial(_call, function)
    made._origin = Origin(locate=lambda _path: where, input=given, body=function, call=call)
    return made


async def _call(function: Callable[..., Awaitable[Any]], /, *args: Any, **kwargs: Any) -> Any:
    """Inside a body, the function is a helper of that body. Elsewhere it is a run of its own."""
    if isinstance(current.get(), Body):
        return await function(*args, **kwargs)
    returned = []

    @functools.wraps(function)
    async def keeping_result(**given: Any) -> Any:
        returned.append(await function(**given))
        return returned[-1]

    arguments = dict(read_signature(function).bind(*args, **kwargs).arguments)
    run = await execute_workflow_async(workflow(keeping_result), arguments)
    if run.interrupt is not None:
        raise WorkflowExecutionError(
            f'"{run.workflow_name}" asks the question "{run.interrupt.kind}". To answer it, pass '
            "this error's `run` to wf.resume_workflow_async.",
            run,
        )
    return returned[-1]
