"""A workflow engine: concurrent yet deterministic, and resumed without paying twice."""

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any


def lazy_exports(owner: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """Make a module's `__getattr__`, which imports each name when it is first used.

    `homes` lists the names that each module or package supplies. This function is not public.
    """
    home_of = {name: home for home, names in homes.items() for name in names.split()}

    def load(name: str) -> Any:
        if name not in home_of:
            raise AttributeError(f"module {owner!r} has no attribute {name!r}")
        home = import_module(home_of[name], owner)
        is_there = name in vars(home) or (home.__name__ != owner and hasattr(home, name))
        value = getattr(home, name) if is_there else import_module(f"{home.__name__}.{name}")
        setattr(sys.modules[owner], name, value)
        return value

    return load


if TYPE_CHECKING:
    from wf_core.authoring.bodies import workflow
    from wf_core.authoring.files import load_workflow
    from wf_core.authoring.nodes import node
    from wf_core.authoring.openai_batch import OpenAIBatch
    from wf_core.bodies.api import ask, call, files, foreach, read, wait
    from wf_core.bodies.file import File
    from wf_core.bodies.loops.base import LoopResult
    from wf_core.bodies.questions import Reply
    from wf_core.documents.report import ValidationReport
    from wf_core.documents.validation import validate_workflow
    from wf_core.errors import PermanentError, RetryAfter, StopRun, WorkflowExecutionError
    from wf_core.handlers.jobs import BatchJob
    from wf_core.handlers.marks import NodeResult, PreparedSubgraph, threaded
    from wf_core.handlers.policies import RateLimit
    from wf_core.journal.progress import RunStatus
    from wf_core.machine.frames import ExecutionFrame
    from wf_core.machine.limits import RunLimits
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
    from wf_core.questions.answers import Answer, InterruptRequest
    from wf_core.runtime.api import (
        execute_workflow,
        execute_workflow_async,
        execute_workflow_result_async,
        resume_workflow,
        resume_workflow_async,
        resume_workflow_result_async,
    )
    from wf_core.runtime.context import RuntimeContext, context
    from wf_core.runtime.run_state import RunState, TraceEntry, dump_run_state, load_run_state
    from wf_core.storage.stores import RunStore
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            ".authoring.bodies": "workflow",
            ".authoring.files": "load_workflow",
            ".authoring.nodes": "node",
            ".bodies.api": "ask call files foreach read wait",
            ".bodies.loops.base": "LoopResult",
            ".bodies.questions": "Reply",
            ".documents.report": "ValidationReport",
            ".documents.validation": "validate_workflow",
            ".errors": "PermanentError RetryAfter StopRun WorkflowExecutionError",
            ".handlers.marks": "NodeResult PreparedSubgraph threaded",
            ".bodies.file": "File",
            ".handlers.jobs": "BatchJob",
            ".handlers.policies": "RateLimit",
            ".authoring.openai_batch": "OpenAIBatch",
            ".journal.progress": "RunStatus",
            ".machine.frames": "ExecutionFrame",
            ".machine.limits": "RunLimits",
            ".models.bindings": (
                "InputExpressionBinding InputPathBinding InputValueBinding OutputBinding"
            ),
            ".models.reducers": "ReducerDefinition ReducerRef ReducerSpec SiblingWritePolicy",
            ".models.schemas": "SchemaRef StateField StateSchema",
            ".models.steps": (
                "AssignNode ConditionNode EndNode ForeachConcurrentPolicy ForeachItemErrorPolicy "
                "ForeachNode ForkNode GatherNode InterruptNode JoinNode NodeUse SubgraphNode "
                "WaitNode WorkflowRef"
            ),
            ".models.workflow": "END Edge NodeDef Workflow",
            ".questions.answers": "Answer InterruptRequest",
            ".runtime.api": (
                "execute_workflow execute_workflow_async execute_workflow_result_async "
                "resume_workflow resume_workflow_async resume_workflow_result_async"
            ),
            ".runtime.context": "RuntimeContext context",
            ".runtime.run_state": "RunState TraceEntry dump_run_state load_run_state",
            ".storage.stores": "RunStore",
        },
    )

__all__ = [
    "END",
    "Answer",
    "AssignNode",
    "BatchJob",
    "ConditionNode",
    "Edge",
    "EndNode",
    "ExecutionFrame",
    "File",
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
    "LoopResult",
    "NodeDef",
    "NodeResult",
    "NodeUse",
    "OpenAIBatch",
    "OutputBinding",
    "PermanentError",
    "PreparedSubgraph",
    "RateLimit",
    "ReducerDefinition",
    "ReducerRef",
    "ReducerSpec",
    "Reply",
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
    "ask",
    "call",
    "context",
    "dump_run_state",
    "execute_workflow",
    "execute_workflow_async",
    "execute_workflow_result_async",
    "files",
    "foreach",
    "load_run_state",
    "load_workflow",
    "node",
    "read",
    "resume_workflow",
    "resume_workflow_async",
    "resume_workflow_result_async",
    "threaded",
    "validate_workflow",
    "wait",
    "workflow",
]
