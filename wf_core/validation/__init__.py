"""From a document to a report of all its faults."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from wf_core.handlers.marks import Handler, Reducers, Registry, by_name
from wf_core.models.workflow import Workflow
from wf_core.state.fields import StateFields
from wf_core.validation.dataflow import Dataflow
from wf_core.validation.declarations import check_schemas, check_state_fields
from wf_core.validation.document import read_document
from wf_core.validation.graph import Graph
from wf_core.validation.regions import Regions, check_reachable
from wf_core.validation.report import ValidationReport


@dataclass(frozen=True)
class Analysis:
    """What validation learns about a workflow, which a plan is then made from."""

    graph: Graph
    regions: Regions
    state: StateFields


def analyse(
    workflow: Workflow,
    handlers: Mapping[str, Handler] | None,
    reducers: Reducers | None,
    report: ValidationReport,
) -> Analysis:
    graph = Graph(workflow, None if workflow._origin.body else handlers, report)
    regions = Regions(graph)
    state = StateFields(workflow.state_schema)
    check_reachable(graph)
    check_schemas(graph, state)
    check_state_fields(graph, state, reducers)
    Dataflow(graph, regions, state).check()
    return Analysis(graph, regions, state)


def validate_workflow(
    workflow: Workflow | Mapping[str, Any], registry: Registry | None = None
) -> ValidationReport:
    """Report every fault of a workflow, or of data offered as one.

    With a registry, its handlers are checked against the steps that call them.
    """
    report = ValidationReport()
    document = read_document(workflow, report)
    if document:
        handlers = None if registry is None else by_name(registry)
        analyse(document, handlers, None, report)
    return report
