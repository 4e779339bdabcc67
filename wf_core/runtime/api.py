"""Running and resuming a workflow from Python."""

from __future__ import annotations

from typing import Any, Unpack

from wf_core.handlers.marks import Registry
from wf_core.models.workflow import Workflow
from wf_core.runtime.invocation import ExecuteOptions, Invocation, ResumeOptions
from wf_core.runtime.run_state import RunState
from wf_core.values import Json


def execute_workflow(
    workflow: Workflow | Json,
    workflow_input: Any,
    registry: Registry = (),
    **options: Unpack[ExecuteOptions],
) -> RunState:
    """Run until the workflow ends or asks a question, making one handler call at a time.

    With a `store` the run is saved as it goes, and a run that the store already holds is resumed.
    """
    return Invocation.to_execute(workflow, workflow_input, registry, options).run_sync()


def resume_workflow(
    workflow: Workflow | Json,
    run: RunState,
    registry: Registry = (),
    **options: Unpack[ResumeOptions],
) -> RunState:
    """Go on with an interrupted or failed run, repeating no recorded call. `run` is not changed."""
    return Invocation.to_resume(workflow, run, registry, options).run_sync()


async def execute_workflow_async(
    workflow: Workflow | Json,
    workflow_input: Any,
    registry: Registry = (),
    **options: Unpack[ExecuteOptions],
) -> RunState:
    """As `execute_workflow`, with calls overlapping up to the node-call budget."""
    invocation = Invocation.to_execute(workflow, workflow_input, registry, options)
    return await invocation.run_async(raising=True)


async def resume_workflow_async(
    workflow: Workflow | Json,
    run: RunState,
    registry: Registry = (),
    **options: Unpack[ResumeOptions],
) -> RunState:
    """As `resume_workflow`, with calls overlapping up to the node-call budget."""
    invocation = Invocation.to_resume(workflow, run, registry, options)
    return await invocation.run_async(raising=True)


async def execute_workflow_result_async(
    workflow: Workflow | Json,
    workflow_input: Any,
    registry: Registry = (),
    **options: Unpack[ExecuteOptions],
) -> RunState:
    """As `execute_workflow_async`, but a run that fails is returned."""
    invocation = Invocation.to_execute(workflow, workflow_input, registry, options)
    return await invocation.run_async(raising=False)


async def resume_workflow_result_async(
    workflow: Workflow | Json,
    run: RunState,
    registry: Registry = (),
    **options: Unpack[ResumeOptions],
) -> RunState:
    """As `resume_workflow_async`, but a run that fails is returned."""
    invocation = Invocation.to_resume(workflow, run, registry, options)
    return await invocation.run_async(raising=False)
