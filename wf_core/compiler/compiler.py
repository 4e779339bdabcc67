"""Validates a workflow and its subgraphs, and makes their plans."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from wf_core.compiler.built import fixed_times_in, is_built_call
from wf_core.compiler.conditions import compile_check
from wf_core.compiler.handler_checks import refuse_batches, refuse_misspelt, refuse_wrong_signatures
from wf_core.compiler.plan import (
    BoundStep,
    CallStep,
    ConditionStep,
    Contract,
    ForeachStep,
    ForkStep,
    GatherStep,
    Inputs,
    InterruptStep,
    Link,
    Plan,
    Step,
    SubgraphStep,
    WaitStep,
    escape,
)
from wf_core.compiler.reads import Reads, fields_set
from wf_core.compiler.redaction import Hidden, below, hidden_at, hidden_in_payload
from wf_core.compiler.spreading import spread
from wf_core.compiler.writes import Targets
from wf_core.errors import suggest
from wf_core.handlers.discovery import handlers_in
from wf_core.handlers.marks import Handler, PreparedSubgraph, Reducers, Registry, by_name
from wf_core.models import steps as models
from wf_core.models.bindings import InputBinding, OutputBinding, paths_read
from wf_core.models.schemas import SchemaRef
from wf_core.models.workflow import Edge, NodeDef, Workflow
from wf_core.state.fields import StateFields
from wf_core.validation import analyse
from wf_core.validation.document import read_document
from wf_core.validation.report import ValidationReport
from wf_core.values import Json, encode_sorted
from wf_core.values.paths import parse_path
from wf_core.values.schemas import EVERY, Schema, members

Subgraphs = Mapping[str, PreparedSubgraph]
Loops = Sequence[models.ForeachNode]
# Says whether a value that its schema has refused is taken all the same.
_Judge = Callable[[Json], bool]


def compile_plan(
    workflow: Workflow | Json,
    registry: Registry,
    reducers: Reducers | None = None,
    subgraphs: Subgraphs | None = None,
) -> Plan:
    """Validate a workflow and its subgraphs, and make the plan that a session runs.

    Raises `InvalidWorkflowError` with every fault of the first workflow that has any.
    """
    library = _Library(subgraphs or {}, reducers or {})
    compiler = _Compiler(workflow, registry, library.reducers, library, None, (), ())
    compiler.compile_steps()
    compilers = [compiler]
    while library.pending:
        compilers.append(library.pending.popleft())
        compilers[-1].compile_steps()
    called = {step.handler_name for step in compiler.plan.calls()}
    for each in compilers:
        each.check_handlers(called)
    return compiler.plan


class _Library:
    """The subgraphs' plans. A plan exists before its steps do, so a workflow may call itself."""

    def __init__(self, subgraphs: Subgraphs, reducers: Reducers) -> None:
        self.subgraphs = subgraphs
        self.reducers = reducers
        self.pending: deque[_Compiler] = deque()
        self._plans: dict[tuple[str, Hidden, Hidden], Plan] = {}
        self._being_made: set[str] = set()

    def hidden_output(self, name: str, hidden_input: Hidden) -> Hidden:
        """What a subgraph gives back that is hidden, by its own marks or by its caller's."""
        if name in self._being_made:  # It calls itself, so anything hidden may come back anywhere.
            return ((),) if hidden_input else ()
        self._being_made.add(name)
        plan = self.plan(name, hidden_input, ())
        self._being_made.remove(name)
        return plan.output.hidden

    def plan(self, name: str, hidden_input: Hidden, hidden_output: Hidden) -> Plan:
        # Whole fields are hidden, so that a workflow that calls itself has finitely many plans.
        hidden_input, hidden_output = (
            tuple(sorted({path[:1] for path in hidden})) for hidden in (hidden_input, hidden_output)
        )
        key = (name, hidden_input, hidden_output)
        if key not in self._plans:
            child = self.subgraphs[name]
            reducers = {**self.reducers, **(child.reducers or {})}
            self.pending.append(_Compiler(child.workflow, child.registry, reducers, self, *key))
            self._plans[key] = self.pending[-1].plan
        return self._plans[key]


class _Compiler:
    def __init__(
        self,
        document: Workflow | Json,
        registry: Registry,
        reducers: Reducers,
        library: _Library,
        name: str | None,
        hidden_input: Hidden,
        hidden_output: Hidden,
    ) -> None:
        report = ValidationReport(subject=f'The subgraph "{name}"' if name else "The workflow")
        workflow = read_document(document, report)
        if workflow is None:
            raise report.as_error()
        self._library = library
        self._fixed_times = fixed_times_in(workflow)
        self._called: set[str] = set()
        origin = workflow._origin
        self._handlers = by_name(registry)
        analysis = analyse(workflow, self._handlers, reducers, report)
        self._graph, self._regions, self._state = analysis.graph, analysis.regions, analysis.state
        self._check_subgraphs()
        report.raise_for_errors()
        inputs = StateFields(workflow.input_schema)
        marked = (
            *self._state.hidden(),
            *inputs.hidden(),
            *hidden_input,
            *_sources(workflow, hidden_output),
            *_hidden_answers(workflow),
        )
        self._hidden = spread(marked, analysis, library.hidden_output)
        self._targets = Targets(self._state, reducers, self._hidden)
        declared = self._state.members(())
        judge = None if origin.input is None else origin.input.overrules_schema
        self.plan = Plan(
            workflow=workflow,
            subgraph=name,
            input=_contract("input", workflow.input_schema, self._hidden, judge),
            hidden=self._hidden,
            defaults=self._state.defaults(),
            field_schemas={f: self._targets.schema((f,), declared[f]) for f in self._state.names},
            output=self._output(workflow),
        )

    def compile_steps(self) -> None:
        compiled = self.plan.steps
        if self.plan.body is not None:
            name, subgraph = self.plan.workflow.start, self.plan.subgraph
            compiled[name] = Step(id=name, type="body", label=escape(name), subgraph=subgraph)
            self.plan.overrides = self._handlers
            return
        compiled.update({id_: self._step(model) for id_, model in self._graph.steps.items()})
        for id_, step in compiled.items():
            step.links.update({o: self._link(e) for o, e in self._graph.edges[id_].items()})

    def check_handlers(self, called: set[str]) -> None:
        """Refuse handlers that are misspelt or have the wrong parameters.

        `called` has the handlers of all the run's workflows, which may share a registry.
        """
        if self.plan.body is not None:
            own = handlers_in(self.plan.body)
            refuse_misspelt(self._handlers, own, called | own.keys())
        used = {name: each for name, each in self._handlers.items() if name in self._called}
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
            return Link(edge.outcome, edge.to, gather=target, slot=edge.slot or "")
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
        return Reads(loops, self._state.names)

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
                collect_to = model.item_error.collect_to
                return ForeachStep(
                    **base,
                    model=model,
                    over=reads.path(model.over),
                    key=None if model.key is None else parse_path(model.key),
                    hidden=below(hidden_at(model.over, self._hidden, loops), (EVERY,)),
                    collect_to=self._targets.at(collect_to) if collect_to else None,
                )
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

    def _call(self, model: models.NodeUse, loops: Loops, base: Json) -> CallStep:
        self._called.add(model.node)
        definition = self._graph.definitions.get(model.node) or NodeDef(name=model.node)
        handler = self._handlers[model.node]
        if not model.input and handler.typed and (bare := handler.typed.without_arguments()):
            handler = handler.with_typed(bare)
        takes, may_give = _judges(handler, definition)
        unwraps = is_built_call(self.plan.workflow, model, handler)
        return CallStep(
            **base,
            **self._results(
                "output", model.output, definition.output_schema, may_give, unwraps=unwraps
            ),
            inputs=self._inputs("payload", model.input, definition.input_schema, loops, takes),
            handler_name=model.node,
            fixed_times=self._fixed_times,
            handler=handler,
            signature=encode_sorted(model.node) + handler.version,
            retries=(definition.retry or 0) if model.retry is None else model.retry,
            timeout=model.timeout_seconds or definition.timeout_seconds,
            limit=handler.callee.limit if handler.callee else None,
        )

    def _interrupt(self, model: models.InterruptNode, loops: Loops, base: Json) -> Step:
        form = [model.kind, sorted(model.outcomes), model.resume_schema.model_dump()]
        return InterruptStep(
            **base,
            **self._results("payload", model.resume, model.resume_schema),
            inputs=self._inputs("request", model.request, model.request_schema, loops),
            model=model,
            signature=encode_sorted(form),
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
        return SubgraphStep(**base, **results, inputs=inputs, plan=plan)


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
    document = schema.model_dump()
    is_open = document in ({}, {"type": "object"})
    compiled = None if is_open else Schema(document, (), hidden)
    return Contract(name, compiled, judge)


def _hidden_answers(workflow: Workflow) -> Hidden:
    """The state that gets those fields of an answer which its `resume_schema` hides."""
    return tuple(
        (*parse_path(binding.target)[1:], *inner)
        for step in workflow.nodes
        if isinstance(step, models.InterruptNode)
        for binding in step.resume
        for inner in below(
            tuple(StateFields(step.resume_schema).hidden()), parse_path(binding.source)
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
