"""A workflow engine: concurrent yet deterministic, and resumed without paying twice."""

from typing import TYPE_CHECKING

from wf_core.lazy import lazy_exports

if TYPE_CHECKING:
    from wf_core import flow
    from wf_core.authoring.files import load_workflow
    from wf_core.authoring.nodes import node
    from wf_core.errors import PermanentError, RetryAfter, StopRun, WorkflowExecutionError
    from wf_core.handlers import PreparedSubgraph, threaded
    from wf_core.machine.frames import ExecutionFrame
    from wf_core.machine.limits import RunLimits
    from wf_core.machine.work import InterruptRequest
    from wf_core.models.bindings import (
        InputExpressionBinding,
        InputPathBinding,
        InputValueBinding,
        OutputBinding,
    )
    from wf_core.models.reducers import (
        ReducerDefinition,
        ReducerRef,
        ReducerSpec,
        SiblingWritePolicy,
    )
    from wf_core.models.results import Answer, NodeResult
    from wf_core.models.schemas import SchemaRef, StateField, StateSchema
    from wf_core.models.steps import (
        AssignNode,
        ConditionNode,
        EndNode,
        ForeachConcurrentPolicy,
        ForeachItemErrorPolicy,
        ForeachNode,
        ForkNode,
        GatherNode,
        InterruptNode,
        JoinNode,
        NodeUse,
        SubgraphNode,
        WaitNode,
        WorkflowRef,
    )
    from wf_core.models.workflow import END, Edge, NodeDef, Workflow
    from wf_core.runtime.api import (
        execute_workflow,
        execute_workflow_async,
        execute_workflow_result_async,
        resume_workflow,
        resume_workflow_async,
        resume_workflow_result_async,
    )
    from wf_core.runtime.context import RuntimeContext
    from wf_core.runtime.run_state import RunState, TraceEntry, dump_run_state, load_run_state
    from wf_core.storage.format import RunStatus
    from wf_core.storage.stores import RunStore
    from wf_core.validation import validate_workflow
    from wf_core.validation.report import ValidationReport
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            ".authoring.files": "load_workflow",
            ".authoring.nodes": "node",
            ".": "flow",
            ".errors": "PermanentError RetryAfter StopRun WorkflowExecutionError",
            ".handlers": "PreparedSubgraph threaded",
            ".machine.frames": "ExecutionFrame",
            ".machine.limits": "RunLimits",
            ".machine.work": "InterruptRequest",
            ".models.bindings": (
                "InputExpressionBinding InputPathBinding InputValueBinding OutputBinding"
            ),
            ".models.reducers": "ReducerDefinition ReducerRef ReducerSpec SiblingWritePolicy",
            ".models.results": "Answer NodeResult",
            ".models.schemas": "SchemaRef StateField StateSchema",
            ".models.steps": (
                "AssignNode ConditionNode EndNode ForeachConcurrentPolicy "
                "ForeachItemErrorPolicy ForeachNode ForkNode GatherNode InterruptNode "
                "JoinNode NodeUse SubgraphNode WaitNode WorkflowRef"
            ),
            ".models.workflow": "END Edge NodeDef Workflow",
            ".runtime.api": (
                "execute_workflow execute_workflow_async execute_workflow_result_async "
                "resume_workflow resume_workflow_async resume_workflow_result_async"
            ),
            ".runtime.context": "RuntimeContext",
            ".runtime.run_state": "RunState TraceEntry dump_run_state load_run_state",
            ".storage.format": "RunStatus",
            ".storage.stores": "RunStore",
            ".validation": "validate_workflow",
            ".validation.report": "ValidationReport",
        },
    )

__all__ = [
    "END",
    "Answer",
    "AssignNode",
    "ConditionNode",
    "Edge",
    "EndNode",
    "ExecutionFrame",
    "ForeachConcurrentPolicy",
    "ForeachItemErrorPolicy",
    "ForeachNode",
    "ForkNode",
    "GatherNode",
    "InputExpressionBinding",
    "InputPathBinding",
    "InputValueBinding",
    "InterruptNode",
    "InterruptRequest",
    "JoinNode",
    "NodeDef",
    "NodeResult",
    "NodeUse",
    "OutputBinding",
    "PermanentError",
    "PreparedSubgraph",
    "ReducerDefinition",
    "ReducerRef",
    "ReducerSpec",
    "RetryAfter",
    "RunLimits",
    "RunState",
    "RunStatus",
    "RunStore",
    "RuntimeContext",
    "SchemaRef",
    "SiblingWritePolicy",
    "StateField",
    "StateSchema",
    "StopRun",
    "SubgraphNode",
    "TraceEntry",
    "ValidationReport",
    "WaitNode",
    "Workflow",
    "WorkflowExecutionError",
    "WorkflowRef",
    "dump_run_state",
    "execute_workflow",
    "execute_workflow_async",
    "execute_workflow_result_async",
    "flow",
    "load_run_state",
    "load_workflow",
    "node",
    "resume_workflow",
    "resume_workflow_async",
    "resume_workflow_result_async",
    "threaded",
    "validate_workflow",
]
