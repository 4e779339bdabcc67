"""Validates a document, and makes its plan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

from wf_core.documents.compiled import (
    BoundStep,
    ConditionStep,
    ForeachStep,
    ForkStep,
    GatherLink,
    GatherStep,
    Inputs,
    InterruptStep,
    NodeStep,
    SubgraphStep,
    WaitStep,
)
from wf_core.documents.hidden import hidden_at, hidden_in_payload, spread
from wf_core.documents.reads import Reads, compile_check, fields_set
from wf_core.documents.report import ValidationReport
from wf_core.documents.steps import DocumentPlan
from wf_core.documents.validation import analyse
from wf_core.documents.writes import Targets
from wf_core.errors import InvalidWorkflowError, suggest
from wf_core.handlers.marks import Handler, PreparedSubgraph, Reducers
from wf_core.journal.keys import escape
from wf_core.machine.frames import Link, Step
from wf_core.machine.plan import Plan
from wf_core.models import steps as models
from wf_core.models.bindings import InputBinding, OutputBinding, paths_read
from wf_core.models.schemas import SchemaRef
from wf_core.models.workflow import Edge, NodeDef, Workflow
from wf_core.old_formats import fixed_times_in
from wf_core.values import Json, encode_sorted
from wf_core.values.annotations import read_signature
from wf_core.values.hidden import Hidden, below, hidden_by_schema
from wf_core.values.paths import format_path, parse_path
from wf_core.values.schemas import EVERY, Contract, members

Loops = Sequence[models.ForeachNode]
# Says whether a value that its schema has refused is taken all the same.
_Judge = Callable[[Json], bool]


class Library(Protocol):
    """The subgraphs that a run's documents may call, and their plans."""

    subgraphs: Mapping[str, PreparedSubgraph]

    def hidden_output(self, name: str, hidden_input: Hidden) -> Hidden: ...

    def plan(self, name: str, hidden_input: Hidden, hidden_output: Hidden) -> Plan: ...


class Compiler:
    """Its `plan` exists before the steps do, so that a workflow may call itself."""

    def __init__(
        self,
        workflow: Workflow,
        handlers: Mapping[str, Handler],
        reducers: Reducers,
        report: ValidationReport,
        library: Library,
        subgraph: str | None,
        hidden_input: Hidden,
        hidden_output: Hidden,
    ) -> None:
        self._library = library
        self._handlers = handlers
        self._loops_reading_state: set[str] = set()
        self._fixed_times = functools.cache(
            lambda: fixed_times_in(workflow.model_dump_json() if workflow.node_defs else "")
        )
        analysis = analyse(workflow, handlers, reducers, report)
        self._graph, self._regions, self._state = analysis.graph, analysis.regions, analysis.state
        self._check_subgraphs()
        report.raise_for_errors()
        marked = (
            *hidden_by_schema(workflow.state_schema.model_dump()),
            *hidden_by_schema(workflow.input_schema.model_dump()),
            *hidden_input,
            *_sources(workflow, hidden_output),
            *_hidden_answers(workflow),
        )
        self._hidden = spread(marked, analysis, library.hidden_output)
        self._targets = Targets(self._state, reducers, self._hidden)
        declared, output = self._state.members(()), self._output(workflow)
        self.plan = DocumentPlan(
            name=workflow.name,
            subgraph=subgraph,
            input=_contract("input", workflow.input_schema, self._hidden),
            hidden=self._hidden,
            hidden_in_output=output.hidden,
            as_json=workflow.model_dump_json,
            workflow=workflow,
            defaults=self._state.defaults(),
            field_schemas={f: self._targets.schema((f,), declared[f]) for f in self._state.names},
            output=output,
        )

    def compile_steps(self) -> None:
        compiled = self.plan.steps
        compiled.update({id_: self._step(model) for id_, model in self._graph.steps.items()})
        for id_, step in compiled.items():
            step.links.update({o: self._link(e) for o, e in self._graph.edges[id_].items()})
            if isinstance(step, ForeachStep):
                step.items_depend = step.max_active is None and id_ in self._loops_reading_state
        called = set(self.plan.own_calls())
        used = {name: each for name, each in self._handlers.items() if name in called}
        refuse_batches(used)
        refuse_wrong_signatures(used)

    def _check_subgraphs(self) -> None:
        known = self._library.subgraphs
        for step in self._graph.steps.values():
            if not isinstance(step, models.SubgraphNode):
                continue
            name = step.workflow.name
            if name not in known:
                remedy = suggest(name, known) if known else "Pass it in subgraphs."
                message = f'there is no subgraph "{name}". {remedy}'
                self._graph.fault("unknown_subgraph", step, "workflow", message)
            elif isinstance(child := known[name].workflow, Workflow):
                for outcome in sorted(set(child.outcomes) - self._graph.edges[step.id].keys()):
                    message = f'"{name}" can end with "{outcome}", which has no edge. Add one.'
                    self._graph.fault("missing_outcome_edge", step, "", message)

    def _output(self, workflow: Workflow) -> Inputs:
        schema = workflow.output_schema
        if workflow.output:
            return self._inputs("output", workflow.output, schema, ())
        copy = partial(fields_set, fields=[f for f in members(schema.model_dump()) if f != EVERY])
        return Inputs(copy, _contract("output", schema, self._hidden), self._hidden)

    def _link(self, edge: Edge) -> Link:
        target = self.plan.steps.get(edge.to)
        if isinstance(target, GatherStep):
            return GatherLink(edge.outcome, edge.to, gather=target, slot=edge.slot or "")
        returns = any(loop.id == edge.to for loop in self._regions.loops_around(edge.from_))
        return Link(edge.outcome, edge.to, None if returns else target)

    def _inputs(
        self,
        name: str,
        bindings: Sequence[InputBinding],
        schema: SchemaRef,
        loops: Loops,
        judge: _Judge | None = None,
    ) -> Inputs:
        hidden = hidden_in_payload(bindings, self._hidden, loops)
        build = self._reads(loops).payload(bindings)
        return Inputs(build, _contract(name, schema, hidden, judge), hidden)

    def _reads(self, loops: Loops) -> Reads:
        return Reads(loops, self._state.names, self._loops_reading_state)

    def _results(
        self,
        name: str,
        bindings: Sequence[OutputBinding],
        schema: SchemaRef,
        judge: _Judge | None = None,
        *,
        unwraps: bool = False,
    ) -> Json:
        outputs = self._targets.outputs(bindings, unwraps=unwraps)
        return {"outputs": outputs, "result": _contract(name, schema, outputs.hidden, judge)}

    def _step(self, model: models.Node) -> Step:
        loops = self._regions.loops_around(model.id)
        reads = self._reads(loops)
        base: Json = {
            "id": model.id,
            "type": model.type,
            "label": escape(model.id),
            "subgraph": self.plan.subgraph,
        }
        match model:
            case models.NodeUse():
                return self._call(model, loops, base)
            case models.InterruptNode():
                return self._interrupt(model, loops, base)
            case models.SubgraphNode():
                return self._subgraph(model, loops, base)
            case models.AssignNode():
                return self._assign(model, loops, base)
            case models.ForeachNode():
                return self._foreach(model, loops, base)
            case models.ConditionNode():
                return ConditionStep(**base, test=compile_check(model.check, reads))
            case models.ForkNode():
                return ForkStep(**base, branches=list(dict.fromkeys(model.branches)))
            case models.GatherNode():
                return GatherStep(**base, slots=model.slots)
            case models.WaitNode():
                until = reads.path(model.until) if model.until else None
                is_hidden = bool(model.until and hidden_at(model.until, self._hidden, loops))
                return WaitStep(
                    **base, seconds=model.seconds or 0.0, until=until, is_hidden=is_hidden
                )
            case models.EndNode():
                return Step(**base, links={"done": Link(model.outcome, None)})
            case models.JoinNode():
                return Step(**base)

    def _call(self, model: models.NodeUse, loops: Loops, base: Json) -> Step:
        definition = self._graph.definitions.get(model.node) or NodeDef(name=model.node)
        handler = self._handlers[model.node]
        if not model.input and handler.typed and (bare := handler.typed.without_arguments()):
            handler = handler.with_typed(bare)
        takes, may_give = _judges(handler, definition)
        # The builder of version 0.1 wrote such steps. Their whole output stands for the result.
        unwraps = [(each.source, each.target) for each in model.output] == [
            (".", f"state.{model.id}")
        ] and handler.definition in self.plan.workflow.node_defs
        inputs = self._inputs("payload", model.input, definition.input_schema, loops, takes)
        results = self._results(
            "output", model.output, definition.output_schema, may_give, unwraps=unwraps
        )
        return NodeStep(
            **base,
            **results,
            detail=model.node,
            inputs=inputs,
            hidden_in_payload=inputs.hidden,
            hidden_in_output=results["outputs"].hidden,
            handler_name=model.node,
            fixed_times=self._fixed_times,
            handler=handler,
            is_threaded=handler.threaded,
            signature=encode_sorted(model.node) + handler.version,
            retries=(definition.retry or 0) if model.retry is None else model.retry,
            timeout=model.timeout_seconds or definition.timeout_seconds,
            limit=handler.callee.limit if handler.callee else None,
        )

    def _foreach(self, model: models.ForeachNode, loops: Loops, base: Json) -> Step:
        window, policy = model.concurrent, model.item_error
        return ForeachStep(
            **base,
            max_active=window.max_active if window else None,
            max_outstanding=window.max_outstanding if window else 1,
            parks=window is not None and window.interrupt == "park",
            handles_failures=policy.action != "fail",
            max_failures=policy.max_failures,
            max_failure_ratio=policy.max_failure_ratio,
            key=None if model.key is None else parse_path(model.key),
            path=model.over,
            over=self._reads(loops).path(model.over),
            hidden=below(hidden_at(model.over, self._hidden, loops), (EVERY,)),
            collect_to=self._targets.at(policy.collect_to) if policy.collect_to else None,
        )

    def _interrupt(self, model: models.InterruptNode, loops: Loops, base: Json) -> Step:
        inputs = self._inputs("request", model.request, model.request_schema, loops)
        results = self._results("payload", model.resume, model.resume_schema)
        schema = model.resume_schema.model_dump()
        return InterruptStep(
            **base,
            **results,
            inputs=inputs,
            hidden_in_payload=inputs.hidden,
            hidden_in_output=results["outputs"].hidden,
            kind=model.kind,
            outcomes=model.outcomes,
            assignees=model.assignees,
            request_schema=model.request_schema.model_dump(),
            resume_schema=schema,
            needs=[format_path(parse_path(binding.source)) for binding in model.resume],
            signature=encode_sorted([model.kind, sorted(model.outcomes), schema]),
        )

    def _assign(self, model: models.AssignNode, loops: Loops, base: Json) -> Step:
        inputs = self._inputs("payload", model.input, SchemaRef(), loops)
        return BoundStep(
            **base, **self._results("output", model.output, SchemaRef()), inputs=inputs
        )

    def _subgraph(self, model: models.SubgraphNode, loops: Loops, base: Json) -> Step:
        inputs = self._inputs("payload", model.input, model.input_schema, loops)
        results = self._results("output", model.output, model.output_schema)
        plan = self._library.plan(model.workflow.name, inputs.hidden, results["outputs"].hidden)
        return SubgraphStep(**base, **results, detail=model.workflow.name, inputs=inputs, plan=plan)


def _judges(handler: Handler, definition: NodeDef) -> tuple[_Judge | None, _Judge | None]:
    """A handler's hints overrule the schemas that were made from them, but not a document's own."""
    typed, own = handler.typed, handler.definition
    if typed is None or own is None:
        return None, None
    is_own = own.input_schema == definition.input_schema
    may_give = typed.may_give if own.output_schema == definition.output_schema else None
    return typed.takes if is_own else typed.needs_more_than_schema, may_give


def _contract(
    name: str, schema: SchemaRef, hidden: Hidden, judge: _Judge | None = None
) -> Contract:
    return Contract.of(name, schema.model_dump(), hidden, judge)


def _hidden_answers(workflow: Workflow) -> Hidden:
    """The state that gets those fields of an answer which its `resume_schema` hides."""
    return tuple(
        (*parse_path(binding.target)[1:], *inner)
        for step in workflow.nodes
        if isinstance(step, models.InterruptNode)
        for binding in step.resume
        for inner in below(
            hidden_by_schema(step.resume_schema.model_dump()), parse_path(binding.source)
        )
    )


def _sources(workflow: Workflow, hidden_output: Hidden) -> Hidden:
    """The state that a subgraph's output is made from, where its caller hides that output."""
    if not workflow.output:
        return hidden_output
    return tuple(
        parse_path(path)[1:]
        for binding in workflow.output
        if below(hidden_output, parse_path(binding.target))
        for _, path in paths_read(binding)
    )


def refuse_batches(handlers: Mapping[str, Handler]) -> None:
    for name, handler in handlers.items():
        if handler.callee is not None and (handler.callee.batch or handler.callee.job):
            raise InvalidWorkflowError(
                f'The handler "{name}" has batch, which only an `async def` workflow can use. '
                "Write the workflow so, or give this step a handler without batch."
            )


def refuse_wrong_signatures(handlers: Mapping[str, Handler]) -> None:
    for name, handler in handlers.items():
        try:
            signature = read_signature(handler.call, follow_wrapped=False)
        except (TypeError, ValueError):  # Python does not know the signature of every callable.
            continue
        try:
            signature.bind("payload", "ctx")
        except TypeError:
            raise InvalidWorkflowError(
                f'The handler "{name}" takes ({", ".join(signature.parameters)}), but it is called '
                "with (payload, ctx). Give it those two parameters, or mark it @node."
            ) from None
